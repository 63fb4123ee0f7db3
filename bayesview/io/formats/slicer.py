"""Readers for 3D Slicer's markups, as .fcsv, JSON or a table. All convert to the LPS coordinate system."""

import csv
import re
from dataclasses import replace
from itertools import count
from typing import Any, Literal

import msgspec
import numpy as np

from bayesview.backend.types import FloatArray
from bayesview.data.views import Views, normalize_unit, record
from bayesview.io.options import ReadOptions
from bayesview.io.table_parser import Table
from bayesview.io.text import Text, parse_rows

FCSV_SIGNATURE = re.compile(r'^"?# *(Markups fiducial file|columns *= *id,x)', re.IGNORECASE | re.MULTILINE)

_NUMBERED_LABEL = re.compile(r"(?P<prefix>.*[-_]|)(?P<number>\d{1,9})")
_NODE_NAME = re.compile(r"(F|OC|CC|Markups\w*?)(_\d+)?[-_]|.*(curve|semi).*", re.IGNORECASE)
_SIGNS_TO_LPS = {"LPS": (1, 1, 1), "1": (1, 1, 1), "RAS": (-1, -1, 1), "0": (-1, -1, 1)}
_DEFAULT_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID"
# Position statuses undefined, preview and skipped. The status is the field after the named columns.
_UNPLACED_STATUSES = ("0", "1", "3")


class _ControlPoint(msgspec.Struct, rename="camel"):
    label: str = ""
    position: tuple[float, float, float] | str | None = None
    position_status: Literal["defined", "undefined", "preview", "missing"] = "defined"


class _Markup(msgspec.Struct, rename="camel"):
    control_points: list[_ControlPoint] = []
    coordinate_system: str = "LPS"
    coordinate_units: str | tuple[str, str, str] = "mm"


class _MarkupsFile(msgspec.Struct):
    markups: list[_Markup]


def matches_header(table: Table) -> bool:
    """Return whether `table` has the columns of an exported control point table."""
    return any({"label", *axes} <= set(table.column_names) for axes in ("lps", "ras"))


def read_table(table: Table, options: ReadOptions) -> Views:
    """Read the shape in the control point `table`, whose column names give the coordinate system."""
    options.check_dimensions(3)
    system = "lps" if "l" in table.column_names else "ras"
    label_column, *numeric_columns = table.find_columns("label", *system, "defined").values()
    columns = table.read_columns({"point": label_column}, numeric_columns, numeric_columns[3:])
    coords = np.where((columns.values[:, 3:] == 0).any(1, keepdims=True), np.nan, columns.values[:, :3])
    point_labels = columns.keys["point"].expand().tolist() if columns.keys else [""] * len(coords)
    return _build_shape(coords, point_labels, system, options)


def read_markups(document: dict[str, Any], options: ReadOptions) -> Views:
    """Read the shape in the markups JSON `document`. `options.variable` selects one of several markups."""
    options.check_dimensions(3)
    file = msgspec.convert(document, _MarkupsFile, strict=False)
    markups = {f"markups[{index}]": item for index, item in enumerate(file.markups) if item.control_points}
    if not markups:
        raise ValueError("it has no control points.")
    markup = markups[options.select_variable(markups)]
    coords = np.full((len(markup.control_points), 3), np.nan)
    for index, point in enumerate(markup.control_points):
        if point.position_status == "defined" and point.position:
            if isinstance(point.position, str):
                raise ValueError(
                    f"control point {index + 1} has position '{point.position[:40]}', not three numbers."
                )
            coords[index] = point.position
    point_labels = [point.label for point in markup.control_points]
    shape = _build_shape(coords, point_labels, markup.coordinate_system, options)
    units = markup.coordinate_units
    unit = units if isinstance(units, str) else units[0]
    return replace(shape, unit=normalize_unit(unit) or unit)


def read_fcsv(text: Text, options: ReadOptions) -> Views:
    """Read the shape in the fiducial list `text`."""
    options.check_dimensions(3)
    lines = text.split_lines()
    metadata, rows = {}, {}
    start = next(index for index, line in enumerate(lines) if FCSV_SIGNATURE.match(line))
    for line_number, line in enumerate(lines[start:], start + 1):
        cells = [cell.strip() for cell in next(csv.reader([line]), [])]
        if cells and cells[0].startswith("#"):
            key, _, value = ",".join(cells).strip("#, ").lower().partition("=")
            metadata[key.strip()] = value.strip()
        elif any(cells):
            rows[line_number] = cells
    column_names = metadata.get("columns", _DEFAULT_COLUMNS).split(",")
    column_count = len(column_names)
    if column_names[1:4] != ["x", "y", "z"] or "label" not in column_names:
        raise ValueError(f"the columns must be {_DEFAULT_COLUMNS}, not '{metadata['columns'][:80]}'.")
    if not rows:
        raise ValueError("it has no control points.")
    label_column = column_names.index("label")
    for line_number, cells in rows.items():
        if len(cells) <= label_column:
            raise ValueError(
                f"line {line_number} has {len(cells)} fields, but the header has {column_count}."
            )
    coords = parse_rows([cell for cells in rows.values() for cell in cells[1:4]], list(rows), False)
    statuses = ["".join(cells[column_count : column_count + 1]) for cells in rows.values()]
    coords[np.isin(statuses, _UNPLACED_STATUSES)] = np.nan
    point_labels = [cells[label_column] for cells in rows.values()]
    return _build_shape(coords, point_labels, metadata.get("coordinatesystem", "RAS"), options)


def _build_shape(
    coords: FloatArray, point_labels: list[str], coordinate_system: str, options: ReadOptions
) -> Views:
    """Build a record of `coords` (points, 3). Automatic `point_labels`, like skull7-3, are not names."""
    if coordinate_system.upper() not in _SIGNS_TO_LPS:
        raise ValueError(f"the coordinate system must be RAS or LPS, not '{coordinate_system[:40]}'.")
    coords = coords * _SIGNS_TO_LPS[coordinate_system.upper()]
    matches = [_NUMBERED_LABEL.fullmatch(label) for label in point_labels]
    prefixes = {match["prefix"] for match in matches if match}
    file_prefix = re.compile(rf"{re.escape(options.file_stem)}[-_]")
    automatic_prefixes = {*filter(_NODE_NAME.fullmatch, prefixes), *filter(file_prefix.match, prefixes)}
    numbers = np.array([int(match["number"]) for match in matches if match])
    is_unique = len(set(point_labels) - {""}) == len(point_labels)
    if all(matches) and prefixes == {""} and is_unique:  # Slicer never generates bare numbers.
        coords, numbers = coords[np.argsort(numbers)], np.sort(numbers)
        is_complete = (numbers == np.arange(len(numbers)) + 1).all()
        return record(coords[None], ids=[options.file_stem], points=None if is_complete else numbers)
    shape = record(coords[None], ids=[options.file_stem])
    if all(matches) and len(prefixes) == 1 and (np.diff(numbers) > 0).all():
        # The numbers show which points were deleted, should other files have more points.
        return replace(shape, points=tuple(map(str, numbers)))
    if not is_unique or (all(matches) and (len(prefixes) == 1 or automatic_prefixes)):
        return shape
    ordinals = count(1)
    point_names = [
        f"#{next(ordinals)}" if match and match["prefix"] in automatic_prefixes else label
        for label, match in zip(point_labels, matches, strict=True)
    ]
    return record(coords[None], ids=[options.file_stem], points=point_names)
