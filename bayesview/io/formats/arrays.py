"""Selection of the landmark array, and of its axis order, among the arrays of a file."""

from collections.abc import Iterator
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesview import validation
from bayesview.data import limits
from bayesview.data.names import format_name
from bayesview.data.views import Views, record
from bayesview.io.containers import CELL_ARRAY_SUFFIX, ArrayFile, NamedArrays
from bayesview.io.options import MAX_LISTED_CHOICES, ReadOptions

_AxisOrder = tuple[str, ...]

_STANDARD_ORDER = ("view", "point", "coord")
_VIEWS_LAST_ORDERS = (("coord", "point", "view"), ("point", "coord", "view"))


class _Candidate(NamedTuple):
    """One interpretation of the array `name`. It is selected by default only if `is_conventional`."""

    name: str
    axes: _AxisOrder
    coords: NDArray[Any]  # (views, points, dimensions)
    is_conventional: bool

    @property
    def qualified_name(self) -> str:
        """The value of `variable` that selects both the array and its axis order."""
        return f"{self.name}[{','.join(self.axes)}]"


def read_arrays(file: ArrayFile, options: ReadOptions) -> Views:
    """Read the views in `file`, with names from sibling arrays called `labels`, `ids` and `points`."""
    arrays, is_matlab = file
    candidates = list(_iter_candidates(arrays, is_matlab))
    if not candidates:
        contents = ", ".join(
            f"{name} {array.shape}" for name, array in list(arrays.items())[:MAX_LISTED_CHOICES]
        )
        raise ValueError(
            f"no numeric array has a shape like (views, points, {options.dimensions}) "
            f"or (points, {options.dimensions}). It contains {contents or 'no arrays'}."
        )
    # In the Hopkins 155 files, y is in pixels and x is the same tracks rescaled.
    is_hopkins = {"x", "y", "s"} <= arrays.keys() and arrays["y"].ndim == 3
    selected = _select_candidate(candidates, options.variable or ("y" if is_hopkins else None), options)
    view_count, point_count, dimensions = selected.coords.shape
    options.check_dimensions(dimensions)
    limits.check_point_count(view_count, point_count)
    struct_prefix = selected.name[: selected.name.partition("+")[0].rfind(".") + 1]

    def read_sibling_names(length: int, *array_names: str, dtype_kinds: str = "USiuf") -> list[str] | None:
        for name in array_names:
            array = arrays.get(struct_prefix + name)
            if array is not None and array.ndim == 1 and array.dtype.kind in dtype_kinds:
                if len(array) == length:
                    if (is_missing := (array != array) | (np.char.strip(array.astype(str)) == "")).any():
                        raise ValueError(f"entry {is_missing.argmax()} of '{name}' is missing.")
                    return [format_name(value) for value in array.tolist()]
                if "view" in selected.axes and name != "y":
                    raise ValueError(
                        f"'{name}' has {len(array)} entries, but {selected.qualified_name} requires {length}."
                    )
        return None

    ids = read_sibling_names(view_count, "ids") or ([options.file_stem] if view_count == 1 else None)
    labels = read_sibling_names(view_count, "labels", "y")
    point_names = read_sibling_names(point_count, "points", dtype_kinds="US")
    return record(np.array(selected.coords, dtype=float), labels, ids, point_names)


def _select_candidate(candidates: list[_Candidate], variable: str | None, options: ReadOptions) -> _Candidate:
    """Return the one of `candidates` that `variable` names, or else the only conventional one."""
    for candidate in candidates:
        if candidate.qualified_name == variable:
            return candidate
    conventional = [candidate for candidate in candidates if candidate.is_conventional]
    eligible_names = (
        {variable}
        if variable
        else {candidate.name for candidate in conventional if candidate.coords.shape[2] == options.dimensions}
    )
    matches = [candidate for candidate in conventional if candidate.name in eligible_names]
    if len(matches) == 1:
        return matches[0]
    if not variable and not matches and conventional:
        options.check_dimensions(conventional[0].coords.shape[2])
    names = [candidate.name for candidate in conventional]
    raise options.build_variable_error(
        [
            candidate.name if names.count(candidate.name) == 1 else candidate.qualified_name
            for candidate in (matches or conventional or candidates)[: MAX_LISTED_CHOICES + 1]
        ]
    )


def _iter_candidates(arrays: NamedArrays, is_matlab: bool) -> Iterator[_Candidate]:
    """Yield each valid combination of an array in `arrays` and an axis order."""
    numeric = {name: array for name, array in arrays.items() if array.dtype.kind in "iuf" and array.size}
    for names in list(_find_coordinate_groups(numeric)):
        if numeric.keys() >= set(names):
            limits.check_point_count(numeric[names[0]].size, 1)
            stacked = np.stack([numeric.pop(name) for name in names], -1)
            for axes in [("point",)] if stacked.ndim == 2 else permutations(("point", "view")):
                if (coords := _to_standard_order(stacked, (*axes, "coord"))) is not None:
                    yield _Candidate("+".join(names), axes, coords, True)
    for name, array in numeric.items():
        orders = permutations({2: _STANDARD_ORDER[1:], 3: _STANDARD_ORDER}.get(array.ndim, ()))
        coords_by_order = {
            axes: coords
            for axes in orders
            if axes and (coords := _to_standard_order(array, axes)) is not None
        }
        conventional_orders = _select_conventional_orders(
            list(coords_by_order), is_matlab, name.endswith(CELL_ARRAY_SUFFIX)
        )
        for axes, coords in coords_by_order.items():
            yield _Candidate(name.removesuffix(CELL_ARRAY_SUFFIX), axes, coords, axes in conventional_orders)


def _select_conventional_orders(
    orders: list[_AxisOrder], is_matlab: bool, is_cell_array: bool
) -> list[_AxisOrder]:
    """Return the `orders` that are conventional for the file type, or all of them if none is."""
    views_first = [axes for axes in orders if axes[0] == "view"]
    if is_cell_array:
        return views_first
    if is_matlab:
        return [axes for axes in orders if axes in (_STANDARD_ORDER, *_VIEWS_LAST_ORDERS)] or orders
    return (
        [axes for axes in orders if axes in (_STANDARD_ORDER, _STANDARD_ORDER[1:])] or views_first or orders
    )


def _find_coordinate_groups(arrays: NamedArrays) -> Iterator[list[str]]:
    """Yield groups of names in `arrays`, such as track_x and track_y, with one coordinate in each array."""
    for name, array in arrays.items():
        for index, letter in enumerate(name):
            if letter in "xX" and array.ndim <= 2:
                axis_letters = "xyz" if letter == "x" else "XYZ"
                names = [name[:index] + axis + name[index + 1 :] for axis in axis_letters]
                names = [sibling for sibling in names if sibling in arrays]
                names = [sibling for sibling in names if arrays[sibling].shape == array.shape]
                if len(names) > 1 and names[1][index] in "yY":
                    yield names


def _to_standard_order(array: NDArray[Any], axes: _AxisOrder) -> NDArray[Any] | None:
    """Transpose `array` from `axes` to (views, points, dimensions), or return None if its shape is invalid.

    A homogeneous third coordinate, which is always 1, is dropped.
    """
    if "view" not in axes:
        array, axes = array[None], ("view", *axes)
    coords = array.transpose([axes.index(axis) for axis in _STANDARD_ORDER])
    if coords.shape[1] < validation.MIN_POINTS or coords.shape[2] not in (2, 3):
        return None
    if coords.shape[2] == 3 and ((coords[..., 2] == 1) | np.isnan(coords[..., 2])).all():
        return coords[..., :2]
    return coords
