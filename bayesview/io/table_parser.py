"""Typed columns from delimited text or from a DataFrame. pandas parses the text."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayesview.backend.types import FloatArray, IndexArray
from bayesview.data import limits
from bayesview.data.name_columns import NameColumn
from bayesview.data.names import format_name
from bayesview.data.views import normalize_unit
from bayesview.io.text import NumberParser, Text, is_number

_DEEPLABCUT_HEADER_ROWS = {"scorer", "individuals", "bodyparts"}  # Their cells may be numeric names.
_CELLS_PER_CHUNK, _MIN_CHUNK_ROWS = 500_000, 200  # The first bounds memory, and the second pandas' overhead.
_UNIT_SUFFIX = re.compile(r"(?<=[xyz]) ?[(\[](px|pixels?|[mcuµμ]?m)[)\]]$", re.IGNORECASE)
_LEVEL_NAMES = {  # Of unnamed column levels, by their number.
    2: ("bodyparts", "coords"),
    3: ("scorer", "bodyparts", "coords"),
    4: ("scorer", "individuals", "bodyparts", "coords"),
}
_MISSING_VALUES = ("", "NA", "NaN", "nan")  # Those that pandas parses. `NumberParser` knows more.
_Chunks = Iterator[pd.DataFrame]
_BOOLEAN_VALUES = dict.fromkeys(
    ("false", "f", "no", "n", "missing", "absent", "undetected", "not detected"), "0"
)
_BOOLEAN_VALUES |= dict.fromkeys(("true", "t", "yes", "y"), "1")


class ParsedColumns(NamedTuple):
    """Selected columns of a table."""

    line_numbers: IndexArray  # (rows,), from 1
    keys: dict[str, NameColumn]  # By role, such as "object" or "view". A column of empty cells is omitted.
    values: FloatArray  # (rows, numeric columns)

    def check_complete(self, *roles: str) -> None:
        """Raise ValueError if the column of one of `roles` has an empty cell."""
        for role in roles:
            if role in self.keys and (is_empty := (self.keys[role].names == "")[self.keys[role].codes]).any():
                raise ValueError(f"line {self.line_numbers[is_empty.argmax()]} has no {role}.")

    def build_duplicate_error(self, row: int, hint: str = "") -> ValueError:
        """Build the error for `row`, whose keys equal those of an earlier row."""
        keys = ", ".join(f"{role} '{column.expand(row)}'" for role, column in self.keys.items())
        return ValueError(
            f"line {self.line_numbers[row]} is a duplicate row: {keys} is on an earlier line.{hint}"
        )


class Table:
    """A table whose `header_rows` are any title rows, followed by the row of column names."""

    _decimal = "."  # The decimal separator that pandas is given.

    def __init__(self, header_rows: list[list[str]], has_decimal_comma: bool = False) -> None:
        self.header_rows, self._has_decimal_comma = header_rows, has_decimal_comma
        self.header = [_UNIT_SUFFIX.sub("", cell) for cell in header_rows[-1]]
        self.column_names = [cell.lower() for cell in self.header]

    def get_unit(self) -> str | None:
        """Return the unit that the header states, as in "x (mm)", or None."""
        units = {normalize_unit(unit) for cell in self.header_rows[-1] for unit in _UNIT_SUFFIX.findall(cell)}
        if len(units) > 1:
            raise ValueError(f"its columns have different units: {', '.join(sorted(map(str, units)))}.")
        return next(iter(units), None)

    def find_column(self, *names: str) -> int | None:
        """Return the index of the first of `names` that is in the header, where _ also matches a space."""
        column_names = [re.sub("[ -]", "_", name) for name in self.column_names]
        for name in names:
            if column_names.count(name) > 1:
                raise ValueError(f"the header has two columns named {name}.")
            if name in column_names:
                return column_names.index(name)
        return None

    def find_columns(self, *names: str) -> dict[str, int]:
        """Map each of `names` that is in the header to its index."""
        return {name: column for name in names if (column := self.find_column(name)) is not None}

    def read_columns(
        self, key_columns: dict[str, int], numeric_columns: Sequence[int], flag_columns: Collection[int] = ()
    ) -> ParsedColumns:
        """Parse `key_columns` as names and `numeric_columns` as floats. A table can be read only once.

        Those of `numeric_columns` that are in `flag_columns` may hold booleans, and other text is NaN.
        """
        parser = NumberParser(self._has_decimal_comma)
        line_numbers, values = [], []
        keys: dict[str, list[NameColumn]] = {role: [] for role in key_columns}
        for chunk in self._iter_chunks(key_columns.values(), numeric_columns):
            line_numbers.append(chunk.index.to_numpy(np.int32))
            for role, column in key_columns.items():
                keys[role].append(NameColumn.from_values(chunk[column]))
            values.append(np.empty((len(chunk), len(numeric_columns))))
            for index, column in enumerate(numeric_columns):
                values[-1][:, index] = self._parse_numbers(chunk[column], parser, column in flag_columns)
        if not sum(map(len, line_numbers)):
            raise ValueError("the file has a header but no rows, so it is empty.")
        parser.check_decimal_separator()
        merged_keys = {role: NameColumn.concatenate(keys.pop(role)) for role in key_columns}
        for codes, names in merged_keys.values():
            if "\n" in "".join(names):
                line_number = np.concatenate(line_numbers)[np.array(["\n" in name for name in names])[codes]][
                    0
                ]
                raise ValueError(f"line {line_number} has an unmatched quote, or a line break in a name.")
            if names[codes[-1]].lower() in ("total", "sum"):
                raise ValueError(f"line {np.concatenate(line_numbers)[-1]} is a row of totals. Delete it.")
        return ParsedColumns(
            np.concatenate(line_numbers),
            {role: column for role, column in merged_keys.items() if column.names.any()},
            np.concatenate(values),
        )

    def _parse_numbers(self, cells: pd.Series, parser: NumberParser, is_flag: bool) -> NDArray[Any]:
        """Convert `cells` to floats. `parser` handles, or reports, what pandas did not parse as finite."""
        if cells.dtype.kind in "iuf" and not np.isinf(values := cells.to_numpy(float, na_value=np.nan)).any():
            if not is_flag:
                parser.record_parsed_values(values, self._decimal)
            return values
        strings = cells.astype(object).where(cells.notna(), "").astype(str)
        if is_flag:
            strings = strings.str.strip().str.lower().str.replace(",", ".").replace(_BOOLEAN_VALUES)
            return np.asarray(pd.to_numeric(strings, errors="coerce"), dtype=float)
        name = self.header[cells.name]
        return parser.parse_cells(strings.tolist(), lambda row: f"line {cells.index[row]}: {name} =")

    def _iter_chunks(self, key_columns: Collection[int], numeric_columns: Sequence[int]) -> _Chunks:
        """Yield the data rows, indexed by line number, with columns that are numbered from 0."""
        raise NotImplementedError


class FrameTable(Table):
    """The table of `frame`, laid out as `to_csv` writes it. An index without a name is omitted."""

    def __init__(self, frame: pd.DataFrame) -> None:
        columns, index = frame.columns, frame.index
        header_rows = [list(map(format_name, names)) for _, names in columns.to_frame(index=False).items()]
        if columns.nlevels > 1:
            default_names = _LEVEL_NAMES.get(columns.nlevels, columns.names)
            level_names = default_names if None in columns.names else columns.names
            titles = [[str(name), *[""] * (index.nlevels - 1)] for name in level_names]
        else:
            is_included = index.name is not None or not pd.api.types.is_integer_dtype(index)
            names = ["" if name is None or name in columns else str(name) for name in index.names]
            titles = [names if is_included else []]
        super().__init__([title + row for title, row in zip(titles, header_rows, strict=True)])
        arrays = [index.get_level_values(level).array for level in range(len(titles[0]))]
        arrays += [column.array for _, column in frame.items()]
        self._frame = pd.DataFrame(dict(enumerate(arrays)), pd.RangeIndex(1, len(frame) + 1), copy=False)

    def _iter_chunks(self, key_columns: Collection[int], numeric_columns: Sequence[int]) -> _Chunks:
        yield self._frame


class TextTable(Table):
    """An interpretation of `text` as a table with `delimiter`, whose header is line `header_index`."""

    def __init__(self, text: Text, rows: list[list[str]], header_index: int, delimiter: str) -> None:
        super().__init__(rows[: header_index + 1], has_decimal_comma=delimiter == ";")
        self._text, self._delimiter = text, delimiter
        if delimiter == ";" and any("," in line for line in text.first_lines[header_index + 1 :][:1]):
            self._decimal = ","
        self._width = max(map(len, rows[header_index:])) + 1  # A value in a spare column reveals a long row.

    def _iter_chunks(self, key_columns: Collection[int], numeric_columns: Sequence[int]) -> _Chunks:
        self._check_first_and_last_lines(numeric_columns)
        first_line_number = len(self.header_rows) + 1
        # Without key columns, a row of NA must remain distinct from a blank row.
        missing_values = dict.fromkeys(numeric_columns if key_columns else (), _MISSING_VALUES)
        try:
            with self._text.open_at_line(len(self.header_rows)) as stream:
                for chunk in pd.read_csv(
                    stream,
                    sep=self._delimiter,
                    decimal=self._decimal,
                    names=range(self._width),
                    index_col=False,
                    dtype=dict.fromkeys(key_columns, object),
                    na_values={column: missing_values.get(column, ("",)) for column in range(self._width)},
                    keep_default_na=False,
                    skipinitialspace=True,
                    skip_blank_lines=False,
                    low_memory=False,
                    chunksize=max(_CELLS_PER_CHUNK // self._width, _MIN_CHUNK_ROWS),
                ):
                    chunk.index += first_line_number
                    yield self._select_data_rows(chunk, numeric_columns[0])
        except pd.errors.ParserError as error:
            if match := re.search(r"line (\d+), saw (\d+)", str(error)):
                raise self._build_row_error(int(match[1]) + first_line_number - 1, int(match[2])) from None
            if match := re.search(r"EOF inside string starting at row (\d+)", str(error)):
                raise ValueError(
                    f"line {int(match[1]) + first_line_number} has an unmatched quote."
                ) from None
            raise

    def _check_first_and_last_lines(self, numeric_columns: Sequence[int]) -> None:
        """Raise ValueError if there is data above the header, or the rows are too short for the header."""
        for line_number, cells in enumerate(self.header_rows[:-1], 1):
            if (
                len(cells) == len(self.header)
                and _DEEPLABCUT_HEADER_ROWS.isdisjoint(map(str.lower, cells))
                and all(is_number(cells[column]) for column in numeric_columns[:2])
            ):
                raise ValueError(f"line {line_number} contains coordinates, but is above the header.")
        line_count, last_line = self._text.count_lines(), self._text.last_line
        limits.check_cell_count(line_count * self._width, self._text.byte_count)
        cells = _split_line(last_line, self._delimiter)
        if any(cells) and 1 < len(cells) < len(self.header) and '"' not in last_line:
            raise self._build_row_error(line_count, len(cells), " The file appears to be truncated.")

    def _select_data_rows(self, chunk: pd.DataFrame, numeric_column: int) -> pd.DataFrame:
        """Return `chunk` without blank rows, or the header rows that concatenated files repeat."""
        is_extra = chunk.iloc[:, len(self.header) :].notna().to_numpy()
        # A row with a number is data, which spares most rows the other checks.
        has_number = chunk[numeric_column].notna() & (chunk[numeric_column].dtype.kind in "iuf")
        other_rows = chunk[~has_number]
        is_present = other_rows.notna().to_numpy()
        is_data = is_present.any(1)
        header_rows = set(map(_normalize_row, self.header_rows))
        codes, names = NameColumn.from_values(other_rows[0])
        is_candidate = pd.Index(names).isin({row[0] for row in self.header_rows if row})[codes]
        for row in np.flatnonzero(is_data & is_candidate):
            is_data[row] = _normalize_row(other_rows.iloc[row]) not in header_rows
        for line_number in other_rows.index[is_data & ~is_present[:, 1:].any(1)]:
            if self._delimiter not in (line := self._text.get_line(line_number - 1)) and not is_number(line):
                raise self._build_row_error(line_number, 1)
        for row in np.flatnonzero(is_extra.any(1) & ~chunk.index.isin(other_rows.index[~is_data]))[:1]:
            raise self._build_row_error(
                chunk.index[row], len(self.header) + np.flatnonzero(is_extra[row])[-1] + 1
            )
        return chunk if is_data.all() else chunk.drop(other_rows.index[~is_data])

    def _build_row_error(self, line_number: int, field_count: int, hint: str = "") -> ValueError:
        return ValueError(
            f"line {line_number} has {field_count} fields, but the header has {len(self.header)}.{hint}"
        )


def iter_candidate_tables(text: Text) -> Iterator[Table]:
    """Yield a table of `text` for each possible header line and delimiter, with the space last."""
    for delimiters in (",;\t|", " "):
        rows = {
            delimiter: [_split_line(line, delimiter) for line in text.first_lines] for delimiter in delimiters
        }
        for header_index in range(min(len(text.first_lines), limits.MAX_TITLE_LINES + 1)):
            for delimiter in delimiters:
                if len(rows[delimiter][header_index]) > 1:
                    yield TextTable(text, rows[delimiter], header_index, delimiter)


def _normalize_row(cells: Iterable[object]) -> str:
    """Return a key that is equal for the `cells` of a row as split by `csv` and as parsed by pandas."""
    names = ("" if name in _MISSING_VALUES else name for name in map(format_name, cells))
    return "\0".join(names).rstrip("\0")


def _split_line(line: str, delimiter: str) -> list[str]:
    """Split `line` into stripped cells. With the wrong `delimiter`, a cell may exceed the csv size limit."""
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return list(map(str.strip, cells))
    return []
