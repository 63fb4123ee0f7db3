"""Reader for wide tables: one row per view, and one column per coordinate."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesview.backend.types import FloatArray
from bayesview.data import limits
from bayesview.data.name_columns import combine_codes
from bayesview.data.names import generate_numeric_names, normalize_spelling
from bayesview.data.views import Views
from bayesview.io.options import ReadOptions
from bayesview.io.table_keys import (
    SCORE_NAMES,
    VISIBILITY_NAMES,
    apply_scores,
    build_views,
    find_key_columns,
    read_detections,
)
from bayesview.io.table_parser import ParsedColumns, Table

AXES = ("x", "y", "z", *SCORE_NAMES, *VISIBILITY_NAMES)
ColumnLayout = dict[str, dict[str, int]]  # Column indices by point name, and then by axis.

_AXIS_SUFFIX = re.compile(
    rf"(?P<point>.*[^ ._:/(\[-])[ ._:/(\[-]{{1,3}}(?P<axis>{'|'.join(AXES)})[)\]]?", re.IGNORECASE
)
_AXIS_PREFIX = re.compile(rf"(?P<axis>{'|'.join(AXES)})(?:[ ._:-]|(?=\d+$))(?P<point>.+)", re.IGNORECASE)
_JOINED_AXIS = re.compile(rf"(?P<point>.+?)(?P<axis>{'|'.join(AXES)})", re.IGNORECASE)
_BOX_NAME = re.compile(r"bbox|bounding.?box", re.IGNORECASE)  # A detector's box is not a landmark.


class CoordinateColumn(NamedTuple):
    """A column that contains one of the `AXES` of one point."""

    column_index: int
    point_name: str
    axis: str


def matches_header(table: Table) -> bool:
    """Return whether the header of `table` has x and y columns for at least two points."""
    pairs = {(column.point_name.lower(), column.axis) for column in _find_coordinate_columns(table)}
    return sum((point_name, "y") in pairs for point_name, axis in pairs if axis == "x") >= 2


def read_table(table: Table, options: ReadOptions, ignores_scores: bool = False) -> Views:
    """Read the views in `table`, sorted by label and id if it has a column of ids."""
    if {"x", "y"} <= set(table.column_names):
        raise ValueError("the columns x and y name no point, although other columns do. Rename them.")
    if "inst0.track" in table.column_names:
        raise ValueError("each row has all the instances of a frame. Export one instance per row.")
    coordinate_columns = [
        column
        for column in _find_coordinate_columns(table)
        if not (ignores_scores and column.axis == "score")
    ]
    layout = build_layout(coordinate_columns, options)
    point_names = list(layout)
    key_columns = find_key_columns(table, "object", "track", "video", "session", "view")
    if "view" not in key_columns and (id_column := table.find_column("id", "name", "file")) is not None:
        key_columns["view"] = id_column
    if not key_columns and table.header[0] == "":  # The row names of R, or an unnamed index of pandas.
        key_columns["row"] = 0
    columns, coords = read_points(table, key_columns, [layout], point_names, options)
    columns.check_complete("object", "view")
    keys = {role: column.expand() for role, column in columns.keys.items()}
    if "view" in keys:
        # A frame may have several instances without a track.
        check_unique_views(columns, keys.get("track", "") == "" if "track" in key_columns else False)
        return build_views(table, coords[0], point_names, keys, keys["view"], options).sort_by_name()
    ids = keys.get("object", keys.get("track", keys.get("row")))
    if ids is None or not (ids.all() and pd.Index(ids).is_unique):
        ids = generate_numeric_names(coords.shape[1])
    return build_views(table, coords[0], point_names, keys, ids, options)


def _find_coordinate_columns(table: Table) -> list[CoordinateColumn]:
    """Return the columns of `table` that have names like nose_x, x1 or noseX."""
    columns, column_names = [], set(table.column_names)
    for index, name in enumerate(table.header):
        match = _AXIS_SUFFIX.fullmatch(name) or _AXIS_PREFIX.fullmatch(name)
        # Without a separator, both x and y are required, which excludes names like "index" and "day".
        if not match and (match := _JOINED_AXIS.fullmatch(name)):
            match = match if {f"{match['point'].lower()}{axis}" for axis in "xy"} <= column_names else None
        if match and not _BOX_NAME.fullmatch(match["point"]):
            columns.append(CoordinateColumn(index, match["point"], match["axis"].lower()))
    return columns


def build_layout(columns: Iterable[CoordinateColumn], options: ReadOptions) -> ColumnLayout:
    """Group `columns` by point, and check that every point has exactly one column for each coordinate."""
    layout: ColumnLayout = {}
    first_spellings: dict[str, str] = {}
    for column_index, point_name, axis in columns:
        key = point_name if options.exact_names else normalize_spelling(point_name)
        axes = layout.setdefault(first_spellings.setdefault(key, point_name), {})
        if axes.setdefault(axis, column_index) != column_index:
            raise ValueError(f"the header has two columns for {axis} of point '{point_name}'.")
    layout = {point_name: axes for point_name, axes in layout.items() if axes.keys() & {"x", "y"}}
    dimensions = 3 if any("z" in axes for axes in layout.values()) else 2
    for point_name, axes in layout.items():
        if missing_axes := set(AXES[:dimensions]) - axes.keys():
            raise ValueError(f"the header has no column for {min(missing_axes)} of point '{point_name}'.")
    options.check_dimensions(dimensions)
    return layout


def read_points(
    table: Table,
    key_columns: dict[str, int],
    layouts: Sequence[ColumnLayout],
    point_names: Sequence[str],
    options: ReadOptions,
) -> tuple[ParsedColumns, FloatArray]:
    """Parse `key_columns`, and the coordinates (layouts, rows, points, dimensions) of each of `layouts`.

    A point is NaN if its layout lacks it, or if its score marks it as undetected.
    """
    limits.check_point_count(len(layouts), len(point_names), sum(map(len, layouts)))
    axis_by_column = {
        column: axis for layout in layouts for axes in layout.values() for axis, column in axes.items()
    }
    flag_columns = {column for column, axis in axis_by_column.items() if axis not in AXES[:4]}
    numeric_columns = sorted(axis_by_column, key=lambda column: column in flag_columns)
    columns = read_detections(table, key_columns, numeric_columns, flag_columns)
    limits.check_point_count(len(columns.line_numbers) * len(layouts), len(point_names))
    values = dict(zip(numeric_columns, columns.values.T, strict=True))
    coords = np.full((len(layouts), len(columns.line_numbers), len(point_names), options.dimensions), np.nan)
    index_by_name = {name: index for index, name in enumerate(point_names)}
    for layout_coords, layout in zip(coords, layouts, strict=True):
        for name, axes in layout.items():
            point_coords = layout_coords[:, index_by_name[name]]
            for index, axis in enumerate(AXES[: options.dimensions]):
                point_coords[:, index] = values[axes[axis]]
            for axis in axes.keys() - set(AXES[:3]):
                apply_scores(point_coords, values[axes[axis]], axis, options)
    return columns._replace(values=np.empty((0, 0))), coords


def check_unique_views(columns: ParsedColumns, is_exempt: ArrayLike = False) -> None:
    """Raise ValueError if a row of `columns` has the keys of an earlier one, unless it `is_exempt`."""
    view_indices = combine_codes(*(column.codes for column in columns.keys.values()))
    if (is_duplicate := pd.Index(view_indices).duplicated() & ~np.asarray(is_exempt)).any():
        raise columns.build_duplicate_error(int(is_duplicate.argmax()))
