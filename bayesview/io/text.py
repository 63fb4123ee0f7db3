"""Decoding of text files, and parsing of numbers with a decimal point or a decimal comma."""

import io
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
from charset_normalizer import from_bytes

from bayesview.backend.types import FloatArray, IndexArray
from bayesview.data.limits import MAX_TITLE_LINES
from bayesview.io.options import NoLandmarksError

_MISSING_TO_NAN = dict.fromkeys(("", "na", "n/a", "#n/a", "<na>", "null", "none"), "nan")
_PREFIX_LENGTH = 10_000  # Leading bytes that are searched for the signature of a format.
_THOUSANDS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def decode_text(content: bytes) -> str:
    """Decode `content` as UTF-8, UTF-16 or Windows-1252, and normalize its line endings to LF."""
    candidates = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=0.5)
    decoded = min(candidates, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None)
    if decoded is None:
        raise NoLandmarksError(
            "this is not a text file, nor a supported binary format. Save it as CSV in UTF-8."
        )
    text = unicodedata.normalize("NFC", str(decoded)).replace("\N{ZERO WIDTH NO-BREAK SPACE}", "")
    if not text or text.isspace():
        raise NoLandmarksError("the file is empty.")
    if (null_index := text.find("\0")) >= 0:
        line_number = text.count("\n", 0, null_index) + 1
        raise NoLandmarksError(
            f"line {line_number} has a null byte, so this is damaged or is not a text file."
        )
    # Slicer writes CR inside rows, so CR is a line terminator only in a file without LF.
    return text.replace("\r", "" if text.find("\n", 0, -1) >= 0 else "\n")


class Text:
    """The decoded `content` of a file. It is held as UTF-8, which pandas parses without a copy."""

    def __init__(self, content: str) -> None:
        self._stream = io.BytesIO(content.encode())
        self.byte_count = len(self._stream.getvalue())
        self.prefix = content[:_PREFIX_LENGTH]
        self.last_line = content[content.rfind("\n") + 1 :]
        # Any title lines, the header, and some rows.
        self.first_lines = [line.decode().rstrip("\n") for line in islice(self._stream, 2 * MAX_TITLE_LINES)]

    def __str__(self) -> str:
        return self._stream.getvalue().decode()

    def split_lines(self) -> list[str]:
        """Return all lines, without their terminators."""
        return str(self).split("\n")

    def count_lines(self) -> int:
        """Return the number of lines, including an empty one after a final line feed."""
        return self._stream.getvalue().count(b"\n") + 1

    def get_line(self, index: int) -> str:
        """Return line `index`, counted from 0."""
        return self._stream.getvalue()[self._line_offsets[index] : self._line_offsets[index + 1]].decode()

    def open_at_line(self, index: int) -> io.BytesIO:
        """Return the stream at the start of `first_lines[index]`. Closing it frees the content."""
        self._stream.seek(sum(len(line.encode()) + 1 for line in self.first_lines[:index]))
        return self._stream

    @cached_property
    def _line_offsets(self) -> IndexArray:
        is_line_feed = np.frombuffer(self._stream.getvalue(), np.uint8) == ord("\n")
        return np.r_[0, np.flatnonzero(is_line_feed) + 1, self.byte_count]


class NumberParser:
    """A parser for the numeric cells of one file, in batches, which requires a single decimal separator.

    With `decimal_comma`, 1,234 means 1.234. Without it, another cell must show that the comma is decimal.
    """

    def __init__(self, decimal_comma: bool) -> None:
        self._has_decimal_comma = decimal_comma
        self._has_decimal_point = False
        self._first_comma_cell = ""  # Its location and value, for the error message.

    def parse_cells(self, cells: Sequence[str], format_location: Callable[[int], str]) -> FloatArray:
        """Parse `cells`, with NaN for missing values. Errors call `format_location` with a cell's index."""
        text = unicodedata.normalize("NFKC", "\n".join(cells)).lower().replace("\N{MINUS SIGN}", "-")
        self._has_decimal_point |= "." in text
        if "," in text:
            index = text.count("\n", 0, text.index(","))
            self._first_comma_cell = self._first_comma_cell or f"{format_location(index)} '{cells[index]}'"
            self._has_decimal_comma |= any(
                "," in cell and not _THOUSANDS_PATTERN.fullmatch(cell.strip()) for cell in cells
            )
        tokens = list(map(str.strip, text.replace(",", ".").split("\n")))
        try:
            values = np.fromiter(map(float, map(_MISSING_TO_NAN.get, tokens, tokens)), float, len(cells))
        except ValueError:
            index = [is_number(_MISSING_TO_NAN.get(token, token)) for token in tokens].index(False)
            raise ValueError(f"{format_location(index)} '{cells[index][:40]}' is not a number.") from None
        if (is_infinite := np.isinf(values)).any():
            index = int(is_infinite.argmax())
            raise ValueError(f"{format_location(index)} '{cells[index][:40]}' is infinite.")
        return values

    def record_parsed_values(self, values: FloatArray, decimal: str) -> None:
        """Take into account `values` of the same file, which were parsed with the separator `decimal`."""
        if (values != np.trunc(values))[~np.isnan(values)].any():
            self._has_decimal_point |= decimal == "."
            self._first_comma_cell = self._first_comma_cell or ("a number" if decimal == "," else "")

    def check_decimal_separator(self) -> None:
        """Raise ValueError if a comma in the cells parsed so far could be a thousands separator."""
        if self._first_comma_cell and (self._has_decimal_point or not self._has_decimal_comma):
            raise ValueError(
                f"{self._first_comma_cell} may have a decimal comma or a thousands separator. "
                "Save numbers with a decimal point and no digit grouping."
            )


def is_number(token: str) -> bool:
    """Return whether `token` parses as a float, with a decimal point or a decimal comma."""
    try:
        float(token.replace(",", "."))
    except ValueError:
        return False
    return True


def parse_point_lines(lines: Sequence[str], line_indices: Sequence[int], dimensions: int) -> FloatArray:
    """Parse `lines` at `line_indices`, each of space-separated coordinates, to (points, `dimensions`)."""
    cells = []
    for index in line_indices:
        if len(tokens := lines[index].split()) != dimensions:
            raise ValueError(
                f"line {index + 1} must have {dimensions} coordinates, not '{lines[index][:40]}'."
            )
        cells += tokens
    return parse_rows(cells, [index + 1 for index in line_indices])


def parse_rows(cells: Sequence[str], row_numbers: Sequence[int], decimal_comma: bool = True) -> FloatArray:
    """Parse all the numeric `cells` of a file to a matrix with a row for each of `row_numbers`."""
    parser, width = NumberParser(decimal_comma), len(cells) // len(row_numbers)
    values = parser.parse_cells(cells, lambda index: f"line {row_numbers[index // width]}:")
    parser.check_decimal_separator()
    return values.reshape(-1, width)
