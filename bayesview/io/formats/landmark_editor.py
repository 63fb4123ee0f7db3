"""Reader for the .pts files of IDAV Landmark Editor."""

import re

from bayesview.data.views import Views, record
from bayesview.io.options import ReadOptions
from bayesview.io.text import Text, parse_point_lines

SIGNATURE = re.compile(r"\A\s*Version +1[.,]0\s*\n\s*(\d{1,18})\s*\n", re.IGNORECASE)


def read_pts(text: Text, options: ReadOptions) -> Views:
    """Read the shape in `text`. Its point names, such as S000 and C001-004, are counters."""
    options.check_dimensions(3)
    lines = text.split_lines()
    _, count_index, *line_indices = (index for index, line in enumerate(lines) if line.strip())
    if len(line_indices) != int(lines[count_index]) or not line_indices:
        raise ValueError(f"it declares {int(lines[count_index])} points, but {len(line_indices)} follow.")
    coordinate_lines = [" ".join(line.split()[1:]) for line in lines]
    return record(parse_point_lines(coordinate_lines, line_indices, 3)[None], ids=[options.file_stem])
