"""Readers for the `movement` package's xarray datasets, and for the tables that xarray makes of them."""

from dataclasses import replace
from typing import Any

import pandas as pd

from bayesview.data.views import Views
from bayesview.io.formats import long_table
from bayesview.io.options import ReadOptions
from bayesview.io.table_keys import find_key_columns
from bayesview.io.table_parser import FrameTable, Table

_DIMENSIONS = ("individual", "individuals", "time", "keypoint", "keypoints")
_SCORE_NAMES = {"deeplabcut": "likelihood", "lightningpose": "likelihood", "sleap": "ignored"}  # By software.


def matches_dataset(dataset: Any) -> bool:
    """Return whether the xarray `dataset` has positions over a dimension named space."""
    return "position" in dataset and "space" in dataset["position"].dims


def read_dataset(dataset: Any, options: ReadOptions) -> Views:
    """Read one view for each time of each individual in `dataset`."""
    software, variables = (
        str(dataset.attrs.get("source_software", "")).lower(),
        dataset["position"].to_dataset("space"),
    )
    if other_dimensions := set(variables.dims) - set(_DIMENSIONS):
        raise ValueError(f"position has the extra dimensions {sorted(other_dimensions)}. Select from them.")
    if "confidence" in dataset:
        variables[_SCORE_NAMES.get(software, "confidence")] = dataset["confidence"]
    frame = variables.to_dataframe([name for name in _DIMENSIONS if name in variables.dims]).reset_index()
    is_named = not {"individual", "individuals"}.isdisjoint(frame.columns)
    views = long_table.read_table(FrameTable(frame if is_named else frame.assign(track="")), options)
    is_in_pixels = software in _SCORE_NAMES and options.dimensions == 2
    return replace(views, unit="pixels", y_axis="down") if is_in_pixels else views


def matches_header(table: Table) -> bool:
    """Return whether `table` has a row for each coordinate, as `Dataset.to_dataframe` gives."""
    return {"space", "position"} <= set(table.column_names) and bool(find_key_columns(table, "point"))


def read_table(table: Table, options: ReadOptions) -> Views:
    """Gather the coordinates of each point in `table` into one row, and read the result as a long table."""
    roles = find_key_columns(table, "object", "time", "point") | {"space": table.column_names.index("space")}
    value_columns = list(table.find_columns("position", "confidence").values())
    columns = table.read_columns(roles, value_columns)
    columns.check_complete(*roles)
    keys = {table.column_names[roles[role]]: column.expand() for role, column in columns.keys.items()}
    rows = pd.DataFrame(columns.values, pd.MultiIndex.from_frame(pd.DataFrame(keys)))
    if "space" not in keys or not rows.index.is_unique:
        raise ValueError("each row must have a distinct time, individual, keypoint and space.")
    frame = rows[0].unstack("space").reindex(rows.index.droplevel("space").unique())
    if len(value_columns) > 1:
        frame["confidence"] = rows[1].groupby(frame.index.names).min()
    return long_table.read_table(FrameTable(frame), options)
