"""Concatenation of records that may differ in their points, unit and y direction."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesview.data import limits
from bayesview.data.name_columns import pool_point_lists
from bayesview.data.names import to_name_array
from bayesview.data.views import CoordinateSystem, Views, convert_coordinates


def concatenate_views(records: Mapping[str, Views], exact_names: bool = False) -> Views:
    """Join `records`, whose keys name them in errors, in the first known unit and y direction.

    The result has labels if all `records` do. If any has recordings, each view of the others is its own.
    """
    system = CoordinateSystem(
        next((views.unit for views in records.values() if views.unit), None),
        next((views.y_axis for views in records.values() if views.y_axis), None),
    )
    point_names, is_named, indices_by_record = _merge_points(records, exact_names)
    view_count = sum(map(len, records.values()))
    limits.check_point_count(
        view_count, len(point_names), sum(len(views) * len(views.points) for views in records.values())
    )
    coords = np.full((view_count, len(point_names), next(iter(records.values())).shape[2]), np.nan)
    has_recordings = any(views.recordings is not None for views in records.values())
    recordings, start = np.empty(view_count, object), 0
    for name, views in records.items():
        rows = slice(start, start := start + len(views))
        try:
            coords[rows, indices_by_record[name]] = convert_coordinates(views, system).coords
        except ValueError:
            first_name = next(name for name, views in records.items() if views.unit)
            raise ValueError(
                f"the units of {first_name} ({system.unit}) and {name} ({views.unit}) differ. "
                'Pass variable="pixels" to leave TPS and StereoMorph files unscaled.'
            ) from None
        if views.recordings is not None:
            recordings[rows] = views.recordings
        elif has_recordings:
            recordings[rows] = [f"{name}:{index}" for index in range(len(views))]
    labels = [views.labels.tolist() for views in records.values() if views.labels is not None]
    return Views(
        coords,
        to_name_array(label for part in labels for label in part) if len(labels) == len(records) else None,
        to_name_array(name for views in records.values() for name in views.ids.tolist()),
        point_names,
        is_named,
        system.unit,
        recordings if has_recordings else None,
        system.y_axis,
    )


def _merge_points(
    records: Mapping[str, Views], exact_names: bool
) -> tuple[tuple[str, ...], bool, dict[str, NDArray[Any]]]:
    """Return the pooled points of `records`, whether they are named, and each record's indices in them."""
    named = {name: views.points for name, views in records.items() if views.named}
    longest_count = max((len(views.points) for views in records.values() if not views.named), default=0)
    point_names = tuple(str(index + 1) for index in range(longest_count))
    indices_by_record: dict[str, NDArray[Any]] = {}
    is_named = not all(set(point_names).issuperset(points) for points in named.values())
    if is_named:
        point_names, indices_by_record = _pool_named_points(named, exact_names)
    for name, views in records.items():
        if name in indices_by_record:
            continue
        # Slicer's numbers show which points were deleted.
        has_gaps = views.named or views.points != point_names[: len(views.points)]
        if len(views.points) == len(point_names) and not views.named:
            indices_by_record[name] = np.arange(len(point_names))
        elif not is_named and has_gaps and set(point_names).issuperset(views.points):
            indices_by_record[name] = np.array(views.points, dtype=int) - 1
        else:
            raise ValueError(
                f"{name} has {len(views.points)} points, but other files have {len(point_names)}. "
                "Points without names are matched by position."
            )
    return point_names, is_named, indices_by_record


def _pool_named_points(
    points_by_record: Mapping[str, tuple[str, ...]], exact_names: bool
) -> tuple[tuple[str, ...], dict[str, NDArray[Any]]]:
    """Return the union of `points_by_record`, and each record's indices in it."""
    counts = list(map(len, points_by_record.values()))
    points = pool_point_lists(list(points_by_record.values()), exact_names, sorts_conflicts=False)
    indices_by_record = dict(
        zip(points_by_record, np.split(points.codes, np.cumsum(counts)[:-1]), strict=True)
    )
    is_seen = np.zeros(len(points.names), bool)
    for name, indices in indices_by_record.items():
        if is_seen.any() and not is_seen[indices].any():
            raise ValueError(
                f"{name} has no point in common with the files before it: "
                f"it has {list(points_by_record[name][:4])}, "
                f"and they have {points.names[is_seen][:4].tolist()}."
            )
        is_seen[indices] = True
    return tuple(points.names), indices_by_record
