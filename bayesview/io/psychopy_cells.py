"""The cells of PsychoPy's data files, which are not quite CSV.

PsychoPy quotes a cell that has a comma or a newline, but does not escape the quotes inside any cell.
"""

import csv
import re
from collections.abc import Callable, Iterator, Sequence

import pandas as pd

from bayesview.data.limits import MAX_TITLE_LINES

_DELIMITERS = ",;\t|"
_MAX_RECORD_LINES = 50  # The lines that a record with unescaped quotes may span.
_MAX_RECORD_QUOTES = 1000  # Bounds the quadratic cost of splitting such a record.


def parse_cells(text: str, is_expected: Callable[[str], bool]) -> tuple[pd.DataFrame, str]:
    """Return the stripped cells of `text`, indexed by line number, and the delimiter.

    The header is the first line with a name that `is_expected`, or else the first line.
    """
    lines = re.findall(r".*\n|.+", text)
    candidates = (
        ([cell.strip(' "\n') for cell in line.split(delimiter)], index, delimiter)
        for index, line in enumerate(lines[: MAX_TITLE_LINES + 1])
        for delimiter in _DELIMITERS
    )

    def rank_candidate(candidate: tuple[list[str], int, str]) -> tuple[bool, int, int]:
        names, index, _ = candidate
        return (
            any(is_expected(name) and not set(name) & set(_DELIMITERS) for name in names),
            -index,
            len(names),
        )

    _, header_index, delimiter = max(candidates, key=rank_candidate)
    header = [name.strip() for name in next(csv.reader([lines[header_index]], delimiter=delimiter), [])]
    rows = dict(_iterate_rows(lines, header_index + 1, delimiter, header))
    cells = pd.DataFrame(list(rows.values()), list(rows), header, dtype=object)
    return cells.loc[:, cells.columns != ""], delimiter


def _iterate_rows(
    lines: Sequence[str], index: int, delimiter: str, header: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each record from `lines[index]` on, padded like `header`."""
    width = len(header)
    while index < len(lines):
        cells, line_count = _read_record(lines, index, delimiter, width)
        cells = [cell.strip() for cell in cells]
        cause = f"line {index + 1} has {len(cells)} fields, but the header has {width}"
        if any(cells[width:]):
            raise ValueError(f"{cause}.")
        if any(cells) and any(header[len(cells) :]) and not lines[index + line_count - 1].endswith("\n"):
            raise ValueError(f"{cause}. The file appears to be truncated.")
        if any(cells) and cells != header:
            yield index + 1, (cells + [""] * width)[:width]
        index += line_count


def _read_record(lines: Sequence[str], index: int, delimiter: str, width: int) -> tuple[list[str], int]:
    """Return the cells of the record at `lines[index]`, which should be `width`, and its number of lines."""
    reader = csv.reader(map(lines.__getitem__, range(index, len(lines))), delimiter=delimiter, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        cells = None
    record_lines = lines[index : index + reader.line_num]
    # A stray quote can pair with one in a later record, and hide the records between them.
    if len(record_lines) > 1 and all(line.count(delimiter) >= width - 1 for line in record_lines):
        cells = None
    if cells is None or (len(cells) != width and '"' in lines[index]):
        for line_count in range(1, _MAX_RECORD_LINES + 1):
            record = "".join(lines[index : index + line_count]).removesuffix("\n")
            if record.count('"') > _MAX_RECORD_QUOTES:
                break
            if unescaped_cells := _split_unescaped(record, delimiter, width):
                return list(unescaped_cells), line_count
            if cells is not None:
                break
    if cells is None:
        raise ValueError(f"line {index + 1} has an unmatched quote, or is truncated.")
    return cells, reader.line_num


def _split_unescaped(record: str, delimiter: str, width: int) -> tuple[str, ...] | None:
    """Split `record` into `width` cells with the fewest unpaired quotes, or return None if none fit."""
    tokens = record.split(delimiter)
    closing_ends = [end for end, token in enumerate(tokens, 1) if token.endswith('"')]
    # By the number of tokens consumed: the count of cells with unpaired quotes, and the cells.
    parses: dict[int, tuple[int, tuple[str, ...]]] = {0: (0, ())}
    for _ in range(width):
        previous, parses = parses, {}
        for start, (cost, cells) in previous.items():
            is_opening = start < len(tokens) and tokens[start].startswith('"')
            for end in {start + 1, *(closing_ends if is_opening else ())}:
                cell = delimiter.join(tokens[start:end])
                is_quoted = is_opening and cell.endswith('"') and (end > start + 1 or "\n" in cell)
                if start < end <= len(tokens) and (is_quoted or "\n" not in cell):
                    parse = cost + cell.count('"') % 2, (*cells, cell[1:-1] if is_quoted else cell)
                    parses[end] = min(parse, parses.get(end, parse))
    return parses[len(tokens)][1] if len(tokens) in parses else None
