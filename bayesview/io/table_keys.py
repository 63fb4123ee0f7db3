"""The columns that identify the views of a long or wide table, and the columns of scores."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayesview.backend.types import FloatArray
from bayesview.data.name_columns import NameColumn, join_names
from bayesview.data.tracks import build_tracked_views, find_corrected_rows, normalize_tracks
from bayesview.data.views import Views, record
from bayesview.io.options import ReadOptions
from bayesview.io.table_parser import ParsedColumns, Table

_FRAME_NAMES = ("frame", "frame_idx", "frame_index", "frame_id", "frame_number")
_MOVEMENT_DEFAULT_NAME = re.compile(r"(id|individual|track)_\d+")
_INDIVIDUAL_NAMES = ("individual", "individuals")

KEY_ALIASES = {
    "object": ("object", *_INDIVIDUAL_NAMES, "specimen", "label", "identity", "animal"),
    "track": ("track", "track_id", "track_name", "tracklet", "person_id"),
    "video": ("recording", "video", "video_id", "video_name", "video_path", "video_file", "sequence"),
    "session": ("session",),
    "view": ("view", "frame", "frame_idx", "image", *_FRAME_NAMES[2:]),
    "time": ("time", "timestamp"),
    "point": ("point", "landmark", "keypoint", "node", "bodypart", "keypoints", "bodyparts", "body_part"),
}
"""The accepted names of each key column, in order of precedence."""

SCORE_NAMES = ("likelihood", "confidence", "conf", "score", "probability", "prob")
VISIBILITY_NAMES = ("visibility", "visible", "vis", "v", "detected", "valid", "present", "found", "missing")


def find_key_columns(table: Table, *roles: str) -> dict[str, int]:
    """Map each of `roles` that has an alias in the header of `table` to its column index."""
    columns = {role: index for role in roles if (index := table.find_column(*KEY_ALIASES[role])) is not None}
    if "track" in columns and "object" in columns and table.column_names[columns["object"]] == "label":
        del columns["object"]  # Beside a track, it is a detector's class.
    return columns


def read_detections(
    table: Table, key_columns: dict[str, int], numeric_columns: Sequence[int], flag_columns: Collection[int]
) -> ParsedColumns:
    """Call `table.read_columns`, normalize any tracks, and omit the predictions that a user corrected."""
    score_column = table.find_column("instance.score", "instance_score", "score")
    if "frame_idx" in table.column_names and score_column is not None and score_column not in numeric_columns:
        key_columns = key_columns | {"score": score_column}  # In SLEAP, a user's instance has no score.
    line_numbers, keys, values = table.read_columns(key_columns, numeric_columns, flag_columns)
    scores = keys.pop("score", None)
    if "track" in keys and (tracks := normalize_tracks(keys.pop("track"))).names.any():
        keys["track"] = tracks
    if scores is None or "track" not in keys:
        return ParsedColumns(line_numbers, keys, values)
    rows = ~find_corrected_rows(keys, ~np.isin(scores.expand(), ("", "nan", "NaN", "NA")))
    keys = {role: NameColumn(codes[rows], names) for role, (codes, names) in keys.items()}
    return ParsedColumns(line_numbers[rows], keys, values[rows])


def apply_scores(coords: FloatArray, scores: FloatArray, name: str, options: ReadOptions) -> None:
    """Set `coords` to NaN in place where `scores`, from a column called `name`, mark an undetected point."""
    scores = 1 - scores if name == "missing" else scores
    # A column v may be a velocity, so it counts only if it holds COCO's flags.
    if name != "v" or np.isin(scores[~np.isnan(scores)], (0, 1, 2)).all():
        options.mask_low_scores(coords, scores, is_likelihood=name == "likelihood")


def build_views(
    table: Table,
    coords: FloatArray,
    point_names: list[str],
    keys: dict[str, NDArray[Any]],
    ids: NDArray[Any],
    options: ReadOptions,
) -> Views:
    """Build the record of `coords` from `table`, given each view's `ids` and its `keys` by role."""
    objects = keys.get("object")
    video_columns = [keys[role] for role in ("session", "video") if role in keys]
    is_sequence = table.find_column(*_FRAME_NAMES, *KEY_ALIASES["time"]) is not None
    if objects is not None:
        has_recordings = bool(video_columns) or (is_sequence and bool(table.find_columns(*_INDIVIDUAL_NAMES)))
    else:  # Without frames, the views of one video may be of several animals.
        has_recordings = "video" in keys and (is_sequence or "recording" in table.column_names)
    if has_recordings or "track" in keys or (is_sequence and "track" in table.column_names):
        videos = join_names(*video_columns) if video_columns else ""
        tracks = keys.get("track", "" if objects is None else objects)
        local_labels = options.report.local_labels
        views = build_tracked_views(coords, point_names, local_labels, ids, tracks, videos, objects)
        if objects is not None and not video_columns:
            local_labels.update(filter(_MOVEMENT_DEFAULT_NAME.fullmatch, set(objects)))
    else:
        ids = ids if pd.Index(ids).is_unique or not video_columns else join_names(*video_columns, ids)
        views = record(coords, objects, ids, point_names)
    return replace(views, unit=table.get_unit())
