"""Reader for StereoMorph's shape files, whose tags resemble XML but are not valid XML."""

import re
from dataclasses import replace

from bayesview.data.views import Views, normalize_unit, record
from bayesview.io.options import ReadOptions
from bayesview.io.text import Text, parse_point_lines

SIGNATURE = re.compile(r"^\s*<shapes\b", re.MULTILINE)
_MATRIX_TAG = re.compile(r"\s*<(landmarks(?:\.scaled|\.pixel)?) +type=matrix([^>]*)>\s*")


def read_landmarks(text: Text, options: ReadOptions) -> Views:
    """Read the landmarks in `text`: any scaled ones, unless `options.variable` is "pixels"."""
    lines = text.split_lines()
    tags = {
        match[1]: (index, match[2])
        for index, line in enumerate(lines)
        if (match := _MATRIX_TAG.fullmatch(line))
    }
    if not tags:
        raise ValueError("it has no matrix of landmarks. Curves are ignored.")
    name = next(name for name in ("landmarks", "landmarks.scaled", "landmarks.pixel") if name in tags)
    if options.variable is not None and "landmarks.pixel" in tags:
        options.select_variable(["pixels"])  # Raises for any other value.
        name = "landmarks.pixel"
    start, attributes = tags[name][0] + 1, dict(re.findall(r"([\w.]+)=(\w+)", tags[name][1]))
    end = next((index for index in range(start, len(lines)) if lines[index].lstrip().startswith("<")), start)
    line_indices = [index for index in range(start, end) if lines[index].strip()]
    line_indices = line_indices[attributes.get("colnames") == "TRUE" :]
    if str(len(line_indices)) != attributes.get("nrow") or not line_indices:
        raise ValueError(
            f"line {start} declares {attributes.get('nrow')} landmarks, but {len(line_indices)} follow."
        )
    options.check_dimensions(dimensions := int(attributes.get("ncol", 0)))
    point_names = None
    if attributes.get("rownames") == "TRUE":
        point_names = []
        for index in line_indices:
            point_name, *cells = lines[index].strip().rsplit(maxsplit=dimensions)
            point_names.append(point_name)
            lines[index] = " ".join(cells)
    views = record(
        parse_point_lines(lines, line_indices, dimensions)[None], ids=[options.file_stem], points=point_names
    )
    if name == "landmarks.pixel":
        return replace(views, unit="pixels", y_axis="down")
    unit = re.search(r"<scaling\.units[^>]*>([^<]*)<", str(text))
    return replace(views, unit=unit and normalize_unit(unit[1]), y_axis="up" if dimensions == 2 else None)
