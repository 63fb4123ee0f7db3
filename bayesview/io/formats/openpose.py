"""Reader for OpenPose's JSON, in which each file is one frame."""

from typing import Any

import msgspec
import numpy as np

from bayesview.data.tracks import build_tracked_views
from bayesview.data.views import Views
from bayesview.io.options import NoDetectionsError, ReadOptions

_PARTS = ("pose", "face", "hand_left", "hand_right")


class _Frame(msgspec.Struct):
    people: list[dict[str, Any]]


def read_people(document: dict[str, Any], options: ReadOptions) -> Views:
    """Read one view for each person in `document`."""
    return read_frames({options.file_stem: document}, options)


def read_frames(documents: dict[str, Any], options: ReadOptions) -> Views:
    """Read the `documents` of one video, by frame name. `options.variable` selects a face or a hand.

    The order of a frame's people is not an identity. Only a `person_id` of 0 or more is a track.
    """
    part, width = options.select_variable(_PARTS, default="pose"), options.dimensions + 1
    rows, frames, tracks = [], [], []
    other_parts: set[str] = set()
    for frame, document in documents.items():
        for person in msgspec.convert(document, _Frame).people:
            values = {name: _get_keypoints(person, name, options.dimensions) for name in _PARTS}
            other_parts.update(name for name in _PARTS[1:] if any(values[name]))
            person_id = np.ravel(msgspec.convert(person.get("person_id", -1), int | tuple[int]))[0]
            rows.append(values[part])
            frames.append(frame)
            tracks.append(str(person_id) if person_id >= 0 else "")
    if not rows:
        raise NoDetectionsError("it has no people.")
    if not any(rows) and options.dimensions == 3:
        options.check_dimensions(2)
    for frame, row in zip(frames, rows, strict=True):
        if not row or len(row) != len(rows[0]) or len(row) % width:
            raise ValueError(
                f"a person in {frame} has {len(row)} numbers for {part}, not {width} for each point."
            )
    if empty_count := len(documents) - len(set(frames)):
        options.report.omissions.append(f"{empty_count:,} of {len(documents):,} frames have no people.")
    if other_parts and options.variable is None:
        choices = " or ".join(f'variable="{name}"' for name in sorted(other_parts))
        options.report.omissions.append(f"Only the body is read. For other points, pass {choices}.")
    keypoints = np.array(rows).reshape(len(rows), -1, width)
    options.mask_low_scores(keypoints[..., :-1], keypoints[..., -1])
    return build_tracked_views(keypoints[..., :-1], None, options.report.local_labels, frames, tracks)


def _get_keypoints(person: dict[str, Any], part: str, dimensions: int) -> list[float]:
    """Return the flat coordinates and scores of `part` of `person`. Version 1.0 has no suffix _2d."""
    default = person.get(f"{part}_keypoints", []) if dimensions == 2 else []
    return msgspec.convert(person.get(f"{part}_keypoints_{dimensions}d", default), list[float], strict=False)
