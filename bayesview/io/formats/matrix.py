"""Reader for a matrix of numbers without a header: one view, or the measurement matrix of a factorization."""

from bayesview.data.views import Views, record
from bayesview.io.options import ReadOptions
from bayesview.io.text import Text, is_number, parse_rows

_COMMENT_PREFIXES = ("#", "%")


def matches_text(text: Text) -> bool:
    """Return whether the first two lines of `text`, apart from comments, have only numbers."""
    rows = list(_split_rows(text.first_lines).values())[:2]
    return len(rows) == 2 and all(
        len(row) > 1 and any(row) and all(is_number(cell) for cell in row if cell) for row in rows
    )


def read_matrix(text: Text, options: ReadOptions) -> Views:
    """Read `text` as one view if it has 2 or 3 columns, or else in the layout `options.variable`."""
    rows = _split_rows(text.split_lines())
    column_count = len(next(iter(rows.values())))
    for line_number, cells in rows.items():
        if len(cells) != column_count:
            raise ValueError(
                f"line {line_number} has {len(cells)} numbers, but the first row has {column_count}."
            )
    values = parse_rows([cell for row in rows.values() for cell in row], list(rows))
    dimensions = options.dimensions
    if column_count <= 3:
        options.check_dimensions(column_count)
        return record(values.reshape(1, -1, dimensions), ids=[options.file_stem])
    layouts = {}  # The axes of the rows, and then those of the columns, with the slowest first.
    if len(rows) % dimensions == 0:
        layouts["[view*coord,point]"] = values.reshape(-1, dimensions, column_count).transpose(0, 2, 1)
        layouts["[coord*view,point]"] = values.reshape(dimensions, -1, column_count).transpose(1, 2, 0)
    if column_count % dimensions == 0:
        layouts["[view,point*coord]"] = values.reshape(len(rows), -1, dimensions)
        layouts["[point,view*coord]"] = values.reshape(len(rows), -1, dimensions).transpose(1, 0, 2)
    if not layouts:
        raise ValueError(
            f"its {len(rows)} rows of {column_count} numbers are not points of {dimensions} coordinates."
        )
    return record(layouts[options.select_variable(layouts)])


def _split_rows(lines: list[str]) -> dict[int, list[str]]:
    """Return the cells of each of `lines` that is neither blank nor a comment, by line number."""
    rows = {}
    for line_number, line in enumerate(lines, 1):
        if line.strip(" \t,;") and not line.lstrip().startswith(_COMMENT_PREFIXES):
            # Between spaces or tabs, a comma is a decimal comma.
            has_commas = "," in line and all(len(cell.split()) <= 1 for cell in line.split(","))
            cells = line.split(";" if ";" in line else "," if has_commas else None)
            rows[line_number] = [cell.strip() for cell in cells]
    return rows
