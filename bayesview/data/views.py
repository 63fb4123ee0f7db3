"""The record of landmark coordinates with their labels, view names and point names."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from bayesview import validation
from bayesview.backend.types import FloatArray
from bayesview.data.names import (
    argsort_naturally,
    format_labels,
    format_names,
    generate_numeric_names,
    match_spellings,
    to_name_array,
)

UNTRACKED_LABEL = "untracked"
"""The label of a detection that has no track, in a file where others have one. It is not an object."""

_Input = TypeVar("_Input")
_METERS_PER_UNIT = {"m": 1.0, "cm": 1e-2, "mm": 1e-3, "um": 1e-6, "in": 0.0254}


class CoordinateSystem(NamedTuple):
    """The `unit` and `y_axis` of a `Views` record. None is unknown, and is compatible with any value."""

    unit: str | None = None
    y_axis: Literal["up", "down"] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Views:
    """Landmark views, or 3D shapes, as read from a file. Observers accept it instead of an array.

    Indexing by an integer, a slice, a boolean mask or an index array selects views and returns a `Views`.

    Attributes
    ----------
    coords : ndarray of shape (views, points, 2), or (views, points, 3) for shapes
        Coordinates, with NaN for a missing point.
    labels : ndarray of shape (views,), or None
        The object of each view. None if the file has no labels.
    ids : ndarray of shape (views,)
        The name of each view.
    points : tuple of str
        The name of each point.
    named : bool
        False if the file has no point names. `points` then counts from 1, and points are matched by index.
    unit : str or None
        The unit of `coords`: "pixels", a length such as "mm", or "scaled" for TPS. None if unknown.
    recordings : ndarray of shape (views,), or None
        The recording of each view: one object's track in one video. Recordings of different files differ,
        and a view without a track is its own recording. None if the file has no tracks.
    y_axis : {"up", "down"} or None
        The direction in the image in which y increases. None if unknown, and for shapes.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview import Views
    >>> labels, ids = np.array(["cup", "jug"]), np.array(["front", "side"])
    >>> views = Views(np.zeros((2, 3, 2)), labels, ids, ("rim", "handle", "base"))
    >>> views[views.labels == "jug"]
    Views(1 of jug; points rim, handle, base; 0% missing)
    """

    coords: FloatArray
    labels: NDArray[Any] | None
    ids: NDArray[Any]
    points: tuple[str, ...]
    named: bool = True
    unit: str | None = None
    recordings: NDArray[Any] | None = None
    y_axis: Literal["up", "down"] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `coords`."""
        return self.coords.shape

    def __len__(self) -> int:
        return len(self.coords)

    def __repr__(self) -> str:
        missing_fraction = np.isnan(self.coords).sum() / max(self.coords.size, 1)
        return (
            f"Views({len(self):,}{format_labels(self.labels)}; "
            f"points {format_names(self.points)}; {missing_fraction:.0%} missing)"
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.coords, dtype=dtype, copy=copy)

    def __getitem__(self, index: Any) -> Self:
        """Select views by `index`: an integer, a slice, a boolean mask or an index array."""
        rows = np.atleast_1d(np.arange(len(self))[index])
        labels = None if self.labels is None else self.labels[rows]
        recordings = None if self.recordings is None else self.recordings[rows]
        return replace(
            self, coords=self.coords[rows], labels=labels, ids=self.ids[rows], recordings=recordings
        )

    def sort_by_name(self) -> Self:
        """Return a copy that is sorted by `labels` and then by `ids`, in natural order (2 before 10)."""
        return self[
            argsort_naturally(self.ids) if self.labels is None else argsort_naturally(self.labels, self.ids)
        ]

    def reorder_points(self, points: Sequence[str]) -> Self:
        """Return a copy whose point axis follows the names in `points`, with NaN for absent ones."""
        current_names = match_spellings(self.points, points)
        if unknown_names := sorted(set(current_names) - set(points)):
            absent_names = sorted(set(points) - set(current_names))
            cause = f"lack {absent_names[:8]} and also have" if absent_names else "also have"
            raise ValueError(
                f"These views have {len(self.points)} points that differ from the {len(points)} points "
                f"of the stored views: they {cause} {unknown_names[:8]}."
            )
        index_by_name = {name: index for index, name in enumerate(points)}
        coords = np.full((len(self), len(points), self.shape[-1]), np.nan)
        coords[:, [index_by_name[name] for name in current_names]] = self.coords
        return replace(self, coords=coords, points=tuple(points))


def record(
    coords: FloatArray,
    labels: Iterable[object] | None = None,
    ids: Iterable[object] | None = None,
    points: Iterable[object] | None = None,
    recordings: ArrayLike | None = None,
) -> Views:
    """Build a validated `Views` from a reader's `coords`. `ids` count from 0 by default, `points` from 1."""
    point_names = tuple(
        (generate_numeric_names(coords.shape[1], 1) if points is None else to_name_array(points)).tolist()
    )
    if duplicates := [name for name, count in Counter(point_names).items() if count > 1]:
        raise ValueError(f"two points are named '{duplicates[0]}'.")
    view_ids = generate_numeric_names(len(coords)) if ids is None else to_name_array(ids)
    if len(infinite_indices := np.argwhere(np.isinf(coords))):
        view_index, point_index, _ = infinite_indices[0]
        raise ValueError(f"point '{point_names[point_index]}' of view '{view_ids[view_index]}' is infinite.")
    return Views(
        np.ascontiguousarray(mask_partial_points(coords)),
        None if labels is None else to_name_array(labels),
        view_ids,
        point_names,
        named=points is not None,
        recordings=None if recordings is None else np.asarray(recordings, dtype=object),
    )


def get_point_names(X: object) -> tuple[str, ...] | None:
    """Return the point names of `X`, or None if its points are matched by index."""
    return X.points if isinstance(X, Views) and X.named else None


def normalize_unit(name: str) -> str | None:
    """Return the standard symbol of the unit `name`, or None if it is not a unit of length or pixels."""
    name = re.sub("[µμ]|micro", "u", name.strip().lower()).replace("milli", "m").replace("centi", "c")
    name = re.sub(r"met(er|re)s?$", "m", name)
    aliases = {"px": "pixels", "pixel": "pixels", "inch": "in", "inches": "in"}
    return aliases.get(name, name if name in ("pixels", "m", "cm", "mm", "um", "in") else None)


def get_coordinate_system(X: object) -> CoordinateSystem:
    """Return the coordinate system of `X`, which is unknown unless it is a `Views`."""
    return CoordinateSystem(X.unit, X.y_axis) if isinstance(X, Views) else CoordinateSystem()


def get_labels(X: object, y: ArrayLike | None) -> ArrayLike | None:
    """Return `y`, or if it is None the labels of the record `X`, in which every view must have an object."""
    if y is not None or not isinstance(X, Views) or X.labels is None:
        return y
    if X.recordings is not None and (untracked_count := (X.labels == UNTRACKED_LABEL).sum()):
        raise ValueError(
            f"A label is missing: {untracked_count:,} of the stored views have no track. "
            f'Select the others with views[views.labels != "{UNTRACKED_LABEL}"].'
        )
    return X.labels


def convert_coordinates(views: _Input, system: CoordinateSystem, uses_position: bool = False) -> _Input:
    """Return the record `views` in the unit and y direction of `system`. An array is returned unchanged.

    Reversing y moves the origin by the unknown image height, so it is an error if `uses_position`.
    """
    if not isinstance(views, Views):
        return views
    factors = np.ones(views.shape[-1])
    if views.unit and system.unit and views.unit != system.unit:
        if not {views.unit, system.unit} <= _METERS_PER_UNIT.keys():
            raise ValueError(
                f"These views have the unit '{views.unit}', but the stored views have '{system.unit}'. "
                'To leave TPS and StereoMorph files unscaled, read them with variable="pixels".'
            )
        factors *= _METERS_PER_UNIT[views.unit] / _METERS_PER_UNIT[system.unit]
    if views.y_axis and system.y_axis and views.y_axis != system.y_axis:
        if uses_position:
            raise ValueError(
                f"The y axis of these views points {views.y_axis}, but that of the stored views points "
                f"{system.y_axis}, and positions are compared. Pass an array with y = image height - y."
            )
        factors[1] *= -1
    if (factors == 1).all():
        return views
    unit, y_axis = (
        views.unit and (system.unit or views.unit),
        views.y_axis and (system.y_axis or views.y_axis),
    )
    return replace(views, coords=views.coords * factors, unit=unit, y_axis=y_axis)


def mask_partial_points(coords: FloatArray) -> FloatArray:
    """Set all coordinates of a point to NaN if any of them is NaN, without modifying `coords`."""
    is_missing = np.isnan(coords)
    return np.where(is_missing.any(-1, keepdims=True), np.nan, coords) if is_missing.any() else coords


def extract_coordinates(
    X: ArrayLike,
    name: str,
    points: Sequence[str] | None = None,
    num_points: int | None = None,
    allow_missing: bool = False,
    dimensions: int = 2,
) -> FloatArray:
    """Return validated coordinates (views, points, `dimensions`) from `X`, an array or a `Views`.

    A `Views` with named points is reordered to match `points`; other input is matched by index, and must
    have `num_points` points. NaN is allowed only if `allow_missing`. Errors refer to `X` as `name`.
    """
    if points and isinstance(X, Views) and get_point_names(X):
        X = X.reorder_points(points)
    coords = validation.validate_points(X, name, dimensions, allow_missing=True)
    expected_count = len(points) if points and num_points is None else num_points
    if expected_count not in (None, coords.shape[1]):
        raise ValueError(
            f"{name} have {coords.shape[1]} points, but the stored objects have {expected_count}."
        )
    if allow_missing:
        return mask_partial_points(coords)
    if len(missing_indices := np.argwhere(np.isnan(coords))):
        view_index, point_index, _ = missing_indices[0]
        if isinstance(X, Views):
            object_clause = "" if X.labels is None else f" of object '{X.labels[view_index]}'"
            cause = f"View '{X.ids[view_index]}'{object_clause} is missing point '{X.points[point_index]}'"
        else:
            cause = f"{name}[{view_index}] has a missing (NaN) coordinate, at point {point_index}"
        raise ValueError(f"{cause}. This observer needs every point; BayesObserver does not.")
    return coords
