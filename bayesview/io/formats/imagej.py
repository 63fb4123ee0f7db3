"""Reader for ImageJ's Results table of measured points."""

from dataclasses import replace

import numpy as np

from bayesview.data.name_columns import NameColumn, join_names
from bayesview.data.views import Views, record
from bayesview.io.options import ReadOptions
from bayesview.io.table_keys import find_key_columns
from bayesview.io.table_parser import Table

_VIEW_COLUMNS = ("label", "ch", "slice", "frame", "counter")


def matches_header(table: Table) -> bool:
    """Return whether `table` has X and Y, no point names, and ImageJ's row numbers or measurements."""
    names = set(table.column_names)
    has_row_numbers = table.header[0] == "" and ("X" in table.header or "label" in names)
    is_measurement = {"x", "y"} <= names and (has_row_numbers or bool(names & {"slice", "area", "mean"}))
    return is_measurement and "z" not in names and not find_key_columns(table, "point")


def read_table(table: Table, options: ReadOptions) -> Views:
    """Read one view for each image, slice and counter in `table`, with its points in order."""
    options.check_dimensions(2)
    key_columns = find_key_columns(table, "object", "view")
    key_columns = {
        role: column
        for role, column in key_columns.items()
        if table.column_names[column] not in _VIEW_COLUMNS
    }
    key_columns |= table.find_columns(*_VIEW_COLUMNS)
    columns = table.read_columns(key_columns, [table.column_names.index(axis) for axis in "xy"])
    names = {role: column.expand() for role, column in columns.keys.items()}
    if "label" in names:  # The image's title is followed by the names of the selection and the slice.
        titles = np.array([label.partition(":")[0] for label in names["label"]], dtype=object)
        has_selection_per_point = len(columns.keys["label"].names) == len(titles)
        names["label"] = titles if has_selection_per_point else names["label"]
    row_count = len(columns.values)
    views = NameColumn.from_values(
        join_names(*names.values()) if names else np.full(row_count, options.file_stem)
    )
    counts = np.bincount(views.codes)
    if counts.min() < max(counts.max(), 2):
        raise ValueError(
            f"the image '{views.names[counts.argmin()]}' has {counts.min()} points, "
            f"and the most is {counts.max()}. "
            "Without a column named point, every image must have the same points in the same order."
        )
    order = np.argsort(views.codes, kind="stable").reshape(len(counts), -1)
    labels = names["object"][order[:, 0]] if "object" in names else None
    return replace(record(columns.values[order], labels, views.names), y_axis="down")
