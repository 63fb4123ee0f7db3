"""Reader for the ibug .pts format, which lists the points of one view between braces."""

import re

from bayesview.data.views import Views, record
from bayesview.io.options import ReadOptions
from bayesview.io.text import Text, parse_point_lines

SIGNATURE = re.compile(r"^[ \t]*n_points[ \t]*:[ \t]*(\d{1,18})", re.IGNORECASE | re.MULTILINE)


def read_pts(text: Text, options: ReadOptions) -> Views:
    """Read the view in `text`, without offsetting or scaling its coordinates."""
    lines = [line.strip() for line in text.split_lines()]
    if "{" not in lines or "}" not in lines:
        raise ValueError("the points must lie between a line '{' and a line '}'. The file may be truncated.")
    if (list_count := lines.count("{")) > 1:
        raise ValueError(f"it has {list_count} lists of points. Save each view in a separate file.")
    line_indices = [index for index in range(lines.index("{") + 1, lines.index("}")) if lines[index]]
    declared_count = next(int(match[1]) for line in lines if (match := SIGNATURE.match(line)))
    if len(line_indices) != declared_count or not line_indices:
        raise ValueError(f"n_points is {declared_count}, but {len(line_indices)} points follow.")
    options.check_dimensions(3 if len(lines[line_indices[0]].split()) == 3 else 2)
    return record(parse_point_lines(lines, line_indices, options.dimensions)[None], ids=[options.file_stem])
