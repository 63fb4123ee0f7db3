"""Validation of the distance matrices that strongly 2D observers take, as arrays or as DataFrames."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_array

from bayesview.backend.types import FloatArray, IndexArray
from bayesview.data.names import format_names
from bayesview.observers.calibration import compute_class_ranks
from bayesview.observers.duplicates import MAX_DUPLICATE_DISTANCE
from bayesview.similarity.embedding import MAX_SELF_DISTANCE

NameArray = NDArray[np.object_]

_TRIANGLE_PROBE_SIZE = 64  # The side of the block that is tested before a whole matrix is copied.
_MAX_MARGIN_ROWS = 500


class DistinctViews(NamedTuple):
    """The rows and columns of a distance matrix that are not duplicates, and the stored view of each."""

    rows: IndexArray
    columns: IndexArray
    row_views: IndexArray
    column_views: IndexArray


def get_column_names(X: object) -> NameArray | None:
    """Return the column names of `X` as strings, or None unless it is a DataFrame."""
    return _convert_to_strings(X.columns) if isinstance(X, pd.DataFrame) else None


def match_columns(X: Any, names: NameArray | None) -> Any:
    """Return `X` with its columns in the order of `names`, if it is a DataFrame and `names` is not None.

    If either side has pandas' default names 0, 1, ... and the other does not, they are matched by index.
    """
    if names is None or (columns := get_column_names(X)) is None:
        return X
    if (order := _find_permutation(columns, names)) is not None:
        return X.iloc[:, order]
    if _are_default_names(columns) or _are_default_names(names):
        return X
    missing, unknown = Counter(names) - Counter(columns), Counter(columns) - Counter(names)
    cause = (
        f"it lacks [{format_names(list(missing))}], and also has [{format_names(list(unknown))}]"
        if missing or unknown
        else "they are in another order, and some are repeated"
    )
    raise ValueError(f"The column names of X must be those of the stored views, but {cause}.")


def align_stored_table(X: Any, y: Any) -> tuple[Any, Any]:
    """Order the columns of a square DataFrame `X`, and a Series `y`, like its rows if they share names."""
    if not isinstance(X, pd.DataFrame):
        return X, y
    row_names = _convert_to_strings(X.index)
    order = _find_permutation(_convert_to_strings(X.columns), row_names)
    # A matrix with a zero diagonal is in order, whatever its names: one axis may have default ones.
    if order is not None and np.nan_to_num(np.diagonal(X.to_numpy())).any():
        X = X.iloc[:, order]
    # An integer index is often left over from shuffling, and names nothing.
    if isinstance(y, pd.Series) and not pd.api.types.is_integer_dtype(y.index):
        view_names = X.index if len(X) >= X.shape[1] else X.columns
        order = _find_permutation(_convert_to_strings(y.index), _convert_to_strings(view_names))
        y = y if order is None else y.iloc[order]
    return X, y


def convert_distances(X: ArrayLike) -> NDArray[Any]:
    """Return `X` as a dense, real array of two or more axes, with NaN for masked entries."""
    X = np.ma.filled(X.astype(float), np.nan) if isinstance(X, np.ma.MaskedArray) else X
    return np.asarray(check_array(X, allow_nd=True, ensure_all_finite=False, input_name="distances"))


def fill_triangle(matrix: NDArray[Any]) -> tuple[NDArray[Any], bool]:
    """Return `matrix`, made symmetric if it gives each pair's distance once, and whether it does.

    The other entry of each pair must then be zero or NaN.
    """
    if matrix.shape[0] != matrix.shape[1]:
        return matrix, False
    for size in (_TRIANGLE_PROBE_SIZE, len(matrix)):
        is_given = np.abs(matrix[:size, :size]) > 0
        is_given[np.diag_indices(len(is_given))] = False
        if (is_given & is_given.swapaxes(0, 1)).any():
            return matrix, False
    if not is_given.any():
        return matrix, False
    filled = np.fmax(matrix, matrix.swapaxes(0, 1))
    filled[np.diag_indices(len(filled))] = np.nan_to_num(filled[np.diag_indices(len(filled))])
    return filled, True


def select_distinct_views(distances: FloatArray, class_indices: IndexArray) -> DistinctViews:
    """Drop the near-duplicates in `distances` (rows, columns, similarities), and sort the other views.

    They are sorted by their mean distance, so that folds and samples do not depend on the input's order.
    `class_indices` has an entry for each view of the longer axis.
    """
    if len(distances) > distances.shape[1]:
        transposed = select_distinct_views(distances.swapaxes(0, 1), class_indices)
        return DistinctViews(
            transposed.columns, transposed.rows, transposed.column_views, transposed.row_views
        )
    means = distances.mean((0, 1))
    combined = distances @ (1 / np.where(means > 0, means, 1))
    row_views = _identify_rows(combined)
    row_classes, row_keys = class_indices[row_views], combined.mean(1)
    column_keys = row_keys if len(combined) == len(class_indices) else combined.mean(0)
    rows, columns = (np.argsort(keys, kind="stable") for keys in (row_keys, column_keys))

    sample = rows[:: len(rows) // _MAX_MARGIN_ROWS + 1]
    margins = combined[sample].min(1, where=row_classes[sample, None] != class_indices, initial=np.inf)
    radius = MAX_DUPLICATE_DISTANCE * np.nan_to_num(np.median(margins), posinf=0)
    is_duplicate = (combined <= radius) & (row_classes[:, None] == class_indices)
    is_duplicate[np.arange(len(rows)), row_views] = False
    is_kept = np.ones(len(class_indices), bool)
    for row in rows[is_duplicate.any(1)[rows]]:
        if is_kept[row_views[row]]:
            is_kept &= ~is_duplicate[row]
    # Copies of a view that has no row are recognized by their equal columns, which are now adjacent.
    is_tied = np.isclose(column_keys[columns[1:]], column_keys[columns[:-1]], rtol=1e-9, atol=0)
    has_row = np.isin(np.arange(len(is_kept)), row_views)
    for first, second in zip(columns[:-1][is_tied], columns[1:][is_tied], strict=True):
        if not has_row[second] and class_indices[first] == class_indices[second]:
            is_kept[second] &= not np.allclose(combined[:, first], combined[:, second], rtol=1e-9, atol=0)

    rows = rows[is_kept[row_views[rows]] & (compute_class_ranks(row_views)[rows] == 0)]
    columns = columns[is_kept[columns]]
    return DistinctViews(rows, columns, row_views[rows], columns)


def _identify_rows(distances: FloatArray) -> IndexArray:
    """Return the column of the view in each row of `distances`, which has no more rows than columns."""
    rows = np.arange(len(distances))
    row_views = rows if len(rows) == distances.shape[1] else distances.argmin(1)
    if (ratio := distances[rows, row_views].max() / (distances.max() or 1)) > MAX_SELF_DISTANCE:
        raise ValueError(
            "X must hold distances, which are zero between a view and itself, but one such entry is "
            f"{ratio:.0%} of the maximum. Are these similarities?"
        )
    return row_views


def _convert_to_strings(names: Sequence[object]) -> NameArray:
    return np.array(list(map(str, names)), object)


def _are_default_names(names: NameArray) -> bool:
    return names.tolist() == list(map(str, range(len(names))))


def _find_permutation(names: NameArray, expected: NameArray) -> IndexArray | slice | None:
    """Return the indices that turn `names` into `expected`, or None if there are none or several."""
    if np.array_equal(names, expected):
        return slice(None)
    if len(names) == len(expected) == len(set(names)) and set(names) == set(expected):
        return np.asarray(pd.Index(names).get_indexer(expected))
    return None
