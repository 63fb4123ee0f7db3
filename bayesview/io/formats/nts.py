"""Reader for NTSYS's rectangular matrices (.nts), which Landmark Editor writes as .dta."""

import re

import numpy as np

from bayesview.data.views import Views, record
from bayesview.io.options import ReadOptions
from bayesview.io.text import NumberParser, Text

# Comments, and then the matrix type, the counts with the position of their labels, and the missing value.
_HEADER = re.compile(
    r"""(?:\s*+["'].*+)*+\s*+1[ \t]+(?P<rows>\d{1,9})(?P<row_labels>[LBE]?)"""
    r"[ \t]+(?P<columns>\d{1,9})(?P<column_labels>L?)"
    r"[ \t]+(?:0|1[ \t]+(?P<missing>-?[\d.]+|NA))(?:[ \t]+dim *= *(?P<dimensions>\d))?[ \t]*\n",
    re.IGNORECASE,
)


def matches_text(text: Text) -> bool:
    """Return whether `text` starts with a matrix header, which is not itself a row of a plain matrix."""
    match = _HEADER.match(text.prefix)
    is_marked = match and re.search("[\"'a-zA-Z]", match[0])
    return bool(
        match
        and (is_marked or len(match[0].split()) != len(text.prefix[match.end() :].partition("\n")[0].split()))
    )


def read_specimens(text: Text, options: ReadOptions) -> Views:
    """Read one specimen from each row of the matrix in `text`, or a single one with a point in each row."""
    content = str(text)
    header = _HEADER.match(content)
    assert header is not None
    row_count, column_count = int(header["rows"]), int(header["columns"])
    label_position = header["row_labels"].upper()
    tokens = re.sub(r"""(?m)^\s*["'].*""", "", content[header.end() :]).split()
    expected_count = row_count * (column_count + bool(label_position)) + column_count * bool(
        header["column_labels"]
    )
    if len(tokens) != expected_count or not row_count * column_count:
        raise ValueError(
            f"its header declares {expected_count:,} labels and numbers, but {len(tokens):,} follow."
        )
    row_labels = tokens[:row_count] if label_position == "L" else None
    tokens = tokens[-row_count * (column_count + (label_position in ("B", "E"))) :]
    if label_position in ("B", "E"):
        label_slice = slice(0 if label_position == "B" else column_count, None, column_count + 1)
        row_labels = tokens[label_slice]
        del tokens[label_slice]
    parser = NumberParser(decimal_comma=True)
    values = parser.parse_cells(tokens, lambda index: f"row {index // column_count + 1}:")
    parser.check_decimal_separator()
    if header["missing"]:
        values[values == parser.parse_cells([header["missing"]], lambda _: "the missing value")[0]] = np.nan
    dimensions = int(header["dimensions"] or (column_count if column_count <= 3 else options.dimensions))
    options.check_dimensions(dimensions)
    if column_count == dimensions:
        return record(values.reshape(1, -1, dimensions), ids=[options.file_stem], points=row_labels)
    if column_count % dimensions:
        raise ValueError(f"its rows of {column_count} numbers are not points of {dimensions} coordinates.")
    is_unique = row_labels is not None and len(set(row_labels)) == row_count
    ids = row_labels if is_unique else [options.file_stem] if row_count == 1 else None
    return record(values.reshape(row_count, -1, dimensions), row_labels, ids)
