"""Reader for the TPS files of tpsDig and geomorph."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from bayesview.backend.types import FloatArray
from bayesview.data import limits
from bayesview.data.placeholders import mask_placeholders
from bayesview.data.views import Views, record
from bayesview.io.options import ReadOptions
from bayesview.io.text import Text, is_number, parse_point_lines

SIGNATURE = re.compile(r"^[ \t]*LM3?[ \t]*=", re.IGNORECASE | re.MULTILINE)

_DIMENSIONS_BY_KEY = {"LM": 2, "LM3": 3}
_VARIABLES = ("pixels", "ID", "pixels,ID")


@dataclass
class _Specimen:
    """The block of a TPS file that starts with LM= or LM3= on `line_number`."""

    line_number: int
    dimensions: int
    point_count: int
    name: str  # The text after the count, if any.
    point_line_indices: list[int] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)


def read_specimens(text: Text, options: ReadOptions) -> Views:
    """Read one view per specimen in `text`.

    `options.variable` may be "pixels" to ignore SCALE, "ID" to take any IDs as labels, or both.
    """
    lines = text.split_lines()
    choices = [] if options.variable is None else options.select_variable(_VARIABLES).split(",")
    specimens = _parse_specimens(lines)
    largest = max(specimens, key=lambda specimen: specimen.point_count)
    for specimen in specimens:
        if len(specimen.point_line_indices) != specimen.point_count:
            raise ValueError(
                f"line {specimen.line_number} declares {specimen.point_count} landmarks, "
                f"but {len(specimen.point_line_indices)} follow."
            )
    digitized = [specimen for specimen in specimens if specimen.point_count]
    if not digitized:
        raise ValueError(
            f"none of its {len(specimens)} specimens has landmarks. Curves and outlines are ignored."
        )
    for specimen in digitized:
        options.check_dimensions(specimen.dimensions)
        if specimen.point_count != largest.point_count:
            raise ValueError(
                f"the specimen at line {specimen.line_number} has {specimen.point_count} landmarks, but that "
                f"at line {largest.line_number} has {largest.point_count}. Mark missing ones with -1 -1."
            )
    limits.check_point_count(len(specimens), largest.point_count, len(digitized) * largest.point_count)
    line_indices = [index for specimen in digitized for index in specimen.point_line_indices]
    points = parse_point_lines(lines, line_indices, options.dimensions)
    points[(points == -1).all(-1)] = np.nan
    coords = np.full((len(specimens), largest.point_count, options.dimensions), np.nan)
    options.report.placeholder_count += mask_placeholders(points.reshape(-1, *coords.shape[1:]))
    scales = None if "pixels" in choices else _parse_scales(digitized)
    is_digitized = [specimen.point_count > 0 for specimen in specimens]
    factors = 1 if scales is None else scales[:, None, None]
    coords[is_digitized] = points.reshape(-1, *coords.shape[1:]) * factors
    views = record(coords, *_derive_labels_and_ids(specimens, "ID" in choices, options))
    return replace(
        views, unit="pixels" if scales is None else "scaled", y_axis="up" if options.dimensions == 2 else None
    )


def _parse_specimens(lines: list[str]) -> list[_Specimen]:
    """Split `lines` into specimens, without parsing their coordinates."""
    specimens: list[_Specimen] = []
    section = ""
    for index, line in enumerate(lines):
        key, separator, value = line.partition("=")
        if not separator:
            if section in _DIMENSIONS_BY_KEY and line.strip():
                specimens[-1].point_line_indices.append(index)
            elif specimens and section not in ("POINTS", "COMMENT") and is_number(line.strip().split(" ")[0]):
                raise ValueError(f"line {index + 1} has coordinates that follow neither LM= nor POINTS=.")
            continue
        section, value = key.strip().upper(), value.strip()
        if section in _DIMENSIONS_BY_KEY:
            if not (match := re.fullmatch(r"(\d{1,18})(?:\s+(?!.*=)(.*))?", value)):
                raise ValueError(f"line {index + 1}: {section} = '{value[:40]}' is not a landmark count.")
            specimens.append(_Specimen(index + 1, _DIMENSIONS_BY_KEY[section], int(match[1]), match[2] or ""))
        elif specimens:
            specimens[-1].fields[section] = value
    return specimens


def _parse_scales(specimens: list[_Specimen]) -> FloatArray | None:
    """Return the SCALE of each of `specimens`, or None if none has one."""
    unscaled = [specimen for specimen in specimens if not specimen.fields.get("SCALE")]
    if len(unscaled) == len(specimens):
        return None
    if unscaled:
        raise ValueError(
            f"the specimen at line {unscaled[0].line_number} has no SCALE, although others have one, so the "
            'units differ. Add it, or pass variable="pixels" to leave all unscaled.'
        )
    scales = [specimen.fields["SCALE"].replace(",", ".") for specimen in specimens]
    for specimen, scale in zip(specimens, scales, strict=True):
        if not (is_number(scale) and 0 < float(scale) < np.inf):
            raise ValueError(
                f"the specimen at line {specimen.line_number} has SCALE = '{scale[:40]}', not a number > 0."
            )
    return np.array(scales, dtype=float)


def _derive_labels_and_ids(
    specimens: list[_Specimen], keeps_counter: bool, options: ReadOptions
) -> tuple[list[str] | None, list[str]]:
    """Return labels from the ID of `specimens`, unless it is a counter, and ids from IMAGE or ID."""
    names = [specimen.fields.get("ID", "") for specimen in specimens]
    if not keeps_counter and _is_counter(names, start=0):
        labels = [specimen.name for specimen in specimens]
    else:
        labels = names = [name or specimen.name for name, specimen in zip(names, specimens, strict=True)]
    if not keeps_counter and _is_counter(names, start=1):
        if 1 < len(set(names)) < len(names):
            raise ValueError(
                "its IDs count from 1 several times, so they are either counters of joined files or the "
                'numbers of replicated specimens. Pass variable="ID" if they identify specimens.'
            )
        options.report.local_labels = set(names)
    if any(labels) and not all(labels):
        line_number = specimens[labels.index("")].line_number
        raise ValueError(f"the specimen at line {line_number} has no ID, although others have one.")
    images = [specimen.fields.get("IMAGE", "") for specimen in specimens]
    default_ids = list(map(str, range(len(specimens)))) if len(specimens) > 1 else [options.file_stem]
    ids = next(ids for ids in (images, names, default_ids) if len(set(ids) - {""}) == len(ids))
    return labels if all(labels) else None, ids


def _is_counter(names: list[str], start: int) -> bool:
    """Return whether `names` count from `start`, in a file that may be reordered, thinned or joined."""
    if not all(re.fullmatch(r"0|[1-9]\d{0,8}|", name) for name in names) or not any(names):
        return False
    numbers = np.array([int(name) for name in names if name])
    if numbers.min() != start:
        return False
    is_unique = len(set(numbers)) == len(numbers)
    # Each joined file restarts the count. Replicates of a numbered specimen, as in 0 0 1 1, do not.
    is_restarted = numbers[0] == start and (numbers[1:][np.diff(numbers) <= 0] == start).all()
    return bool(is_unique or is_restarted) and (start == 0 or numbers.max() == len(set(numbers)))
