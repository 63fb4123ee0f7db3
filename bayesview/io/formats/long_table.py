"""Reader for long tables, which have one row for each point of each view."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from bayesview.backend.types import FloatArray, IndexArray
from bayesview.data import limits, name_columns
from bayesview.data.name_columns import NameColumn, combine_codes, has_duplicate_pairs
from bayesview.data.tracks import rank_repeats
from bayesview.data.views import Views, record
from bayesview.io import table_keys
from bayesview.io.options import ReadOptions
from bayesview.io.table_parser import ParsedColumns, Table

_SCORE_NAMES = (*table_keys.SCORE_NAMES, *table_keys.VISIBILITY_NAMES)
_SCORE_COLUMN = re.compile(rf"((is|(key)?point|landmark|node)[ _.-]?)?(?P<name>{'|'.join(_SCORE_NAMES)})s?")
_OPTIONAL_ROLES = ("video", "session", "time")  # These may instead describe the digitizing of each point.


def find_missing_columns(table: Table) -> list[str]:
    """Return the required columns that `table` lacks. A table of only coordinates needs no `point`."""
    names = {name.replace(" ", "_") for name in table.column_names}
    has_point = names & set(table_keys.KEY_ALIASES["point"]) or names <= {"x", "y", "z", "", *_SCORE_NAMES}
    return ([] if has_point else ["point"]) + [axis for axis in "xy" if axis not in names]


def matches_header(table: Table) -> bool:
    """Return whether `table` has all required columns."""
    return not find_missing_columns(table)


def read_table(table: Table, options: ReadOptions, ignores_scores: bool = False) -> Views:
    """Read the views in `table`. Views and points keep their order if it is consistent, else are sorted."""
    numeric_columns = table.find_columns("x", "y", "z")
    options.check_dimensions(3 if "z" in numeric_columns else 2)
    matches = {index: _SCORE_COLUMN.fullmatch(name) for index, name in enumerate(table.column_names)}
    score_columns = {index: match["name"] for index, match in matches.items() if match and not ignores_scores}
    score_names = list(score_columns.values())
    key_columns = table_keys.find_key_columns(table, *table_keys.KEY_ALIASES)
    flag_columns = [index for index, name in score_columns.items() if name != "likelihood"]
    columns = table_keys.read_detections(
        table, key_columns, [*numeric_columns.values(), *score_columns], flag_columns
    )
    if not key_columns:
        row_count = len(columns.values)
        coords = _mask_undetected_points(columns.values, score_names, np.zeros(row_count, np.intp), options)
        return replace(record(coords[None], ids=[options.file_stem]), unit=table.get_unit())
    if "point" not in columns.keys:
        raise ValueError(f"line {columns.line_numbers[0]} has no point.")
    columns.check_complete("object", "view", "point")
    view_indices, view_keys = _index_views(columns, "track" in key_columns, options)
    points = name_columns.pool_points(columns.keys["point"], view_indices, options.exact_names)
    first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(view_indices), prepend=-1))
    limits.check_point_count(len(first_rows), len(points.names), len(view_indices))
    coords = np.full((len(first_rows), len(points.names), options.dimensions), np.nan)
    row_coords = _mask_undetected_points(columns.values, score_names, view_indices, options)
    coords[view_indices, points.codes] = row_coords
    names = {role: column.expand(first_rows) for role, column in view_keys.items()}
    if not options.exact_names:
        name_columns.check_split_views(view_keys, view_indices, points)
    id_role = next((role for role in ("view", "time", "object", "track") if role in names), "")
    ids = names.get(id_role, np.full(len(coords), options.file_stem, dtype=object))
    views = table_keys.build_views(table, coords, points.names.tolist(), names, ids, options)
    return views if (view_indices[1:] >= view_indices[:-1]).all() else views.sort_by_name()


def _index_views(
    columns: ParsedColumns, has_track_column: bool, options: ReadOptions
) -> tuple[IndexArray, dict[str, NameColumn]]:
    """Return each row's view index, by first appearance, and the key columns that describe whole views."""
    points = columns.keys["point"]
    view_keys = {role: column for role, column in columns.keys.items() if role in ("object", "track", "view")}
    view_indices = np.zeros(len(points.codes), np.intp)
    for role, column in view_keys.items():
        if role == "view" and not options.exact_names:
            column = view_keys[role] = _merge_view_spellings(column, view_indices, points)
        view_indices = combine_codes(view_indices, column.codes)
    for role in _OPTIONAL_ROLES:
        if role in columns.keys:
            finer_indices = combine_codes(view_indices, columns.keys[role].codes)
            if finer_indices.max() == view_indices.max() or has_duplicate_pairs(view_indices, points.codes):
                view_indices, view_keys[role] = finer_indices, columns.keys[role]
    if has_track_column and "view" in view_keys and has_duplicate_pairs(view_indices, points.codes):
        # A frame may have several untracked instances. They are separable only if each lists every point.
        is_untracked = view_keys["track"].expand() == "" if "track" in view_keys else np.True_
        ranks = rank_repeats(combine_codes(view_indices, points.codes)) * is_untracked
        finer_indices = combine_codes(view_indices, ranks)
        if (np.bincount(finer_indices)[finer_indices[ranks > 0]] == len(points.names)).all():
            view_indices = finer_indices
    if has_duplicate_pairs(view_indices, points.codes):
        row = int(pd.Index(combine_codes(view_indices, points.codes)).duplicated().argmax())
        hint = "" if "view" in view_keys else " To distinguish views, add a column named view."
        raise columns.build_duplicate_error(row, hint)
    return view_indices, view_keys


def _merge_view_spellings(views: NameColumn, object_indices: IndexArray, points: NameColumn) -> NameColumn:
    """Merge the spellings of each name in `views`, if some name has rows for only part of the `points`."""
    if np.bincount(views.codes).min() >= len(points.names):
        return views
    return views.merge_spellings(combine_codes(object_indices, points.codes))


def _mask_undetected_points(
    values: FloatArray, score_names: list[str], view_indices: IndexArray, options: ReadOptions
) -> FloatArray:
    """Return the coordinates in `values`, with NaN where one of its columns `score_names` marks a point."""
    coords = values[:, : options.dimensions]
    for name, scores in zip(score_names, values.T[options.dimensions :], strict=True):
        # A `score` that never varies within a view is a rating of the specimen, not of its points.
        is_rating = name == "score" and (pd.Series(scores).groupby(view_indices).nunique() <= 1).all()
        scores = np.where((coords == 0).all(1), scores, np.nan) if is_rating else scores
        table_keys.apply_scores(coords, scores, name, options)
    return coords
