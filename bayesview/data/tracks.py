"""Labels, view names and recordings from the frames, tracks and videos of a tracker's detections."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayesview.backend.types import FloatArray
from bayesview.data.name_columns import NameColumn, combine_codes, join_names
from bayesview.data.views import UNTRACKED_LABEL, Views, record

_AUTOMATIC_NAME = re.compile(r"(track(let)?|individual|ind|animal|person|id)?[ _=-]?\d+", re.IGNORECASE)
_COUNTER_NAME = re.compile(r"(track_)?(0|[1-9]\d*)")
_NO_TRACK_NAMES = ("-1", "nan", "<na>", "n/a", "none", "null")
_FLOAT_SUFFIX = re.compile(r"(?<=\d)\.0$")  # pandas writes an integer column with gaps as floats.


def build_tracked_views(
    coords: FloatArray,
    point_names: Iterable[object] | None,
    local_labels: set[str],
    frames: Any,
    tracks: Any,
    videos: Any = "",
    objects: NDArray[Any] | None = None,
) -> Views:
    """Build the record of the detections `coords`, in their given order.

    `frames`, `tracks` and `videos` are strings, one for each detection or one for all. The track "" is
    none. `objects` are the labels if the file states them; otherwise the tracks are. Automatic labels,
    which identify nothing outside their file, are added to `local_labels`.
    """
    frames, tracks, videos = (
        np.broadcast_to(np.asarray(names, dtype=object), len(coords)) for names in (frames, tracks, videos)
    )
    frame_codes, (track_codes, track_names), (video_codes, video_names) = (
        pd.factorize(frames)[0],
        pd.factorize(tracks),
        pd.factorize(videos),
    )
    is_untracked = (track_names == "")[track_codes]
    labels = objects
    if objects is None and not is_untracked.all():
        # Every video has a track_0, and they are different animals.
        is_automatic = np.array([bool(_AUTOMATIC_NAME.fullmatch(name)) for name in track_names])[track_codes]
        labels = join_names(np.where(is_automatic & (len(video_names) > 1), videos, ""), tracks)
        labels[is_untracked] = UNTRACKED_LABEL
        local_labels.update(labels[is_automatic])
    label_codes = np.zeros(len(coords), np.intp) if labels is None else pd.factorize(labels)[0]

    ids, ranks = frames.copy(), rank_repeats(combine_codes(label_codes, frame_codes, video_codes))
    if len(video_names) > 1 and rank_repeats(combine_codes(label_codes, frame_codes)).any():
        ids = join_names(videos, frames)
    ids[ranks > 0] += np.array([f"#{rank + 1}" for rank in ranks[ranks > 0]], dtype=object)

    recordings = join_names(videos, tracks)
    if objects is not None:
        recordings = join_names(np.where(objects == tracks, "", objects), recordings)
    # A video without tracks, and with one detection in each frame, shows one animal.
    has_several_animals = np.isin(video_codes, video_codes[(ranks > 0) | ~is_untracked])
    is_single = is_untracked & has_several_animals
    recordings[is_single] += f"/{UNTRACKED_LABEL}/" + ids[is_single]
    return record(coords, labels, ids, point_names, recordings)


def normalize_tracks(tracks: NameColumn) -> NameColumn:
    """Return `tracks` with "" for each mark of no track, such as -1 or NaN, and with 7.0 as 7."""
    names = [_FLOAT_SUFFIX.sub("", name) for name in tracks.names]
    names = ["" if name.lower() in _NO_TRACK_NAMES else name for name in names]
    if all(map(_COUNTER_NAME.fullmatch, set(names) - {"", "NA"})):  # Among typed names, NA may be initials.
        names = ["" if name == "NA" else name for name in names]
    return NameColumn(tracks.codes, np.array(names, dtype=object)).merge_equal_names()


def find_corrected_rows(keys: dict[str, NameColumn], is_prediction: NDArray[Any]) -> NDArray[Any]:
    """Return which rows are tracked predictions whose `keys` a user's row also has."""
    codes = combine_codes(*(column.codes for column in keys.values()))
    return is_prediction & (keys["track"].expand() != "") & np.isin(codes, codes[~is_prediction])


def rank_repeats(codes: NDArray[Any]) -> NDArray[Any]:
    """Return the number of earlier occurrences of each of `codes`, which count up by first appearance."""
    if codes[-1] == len(codes) - 1:
        return np.zeros(len(codes), np.intp)
    return np.asarray(pd.Series(codes).groupby(codes).cumcount())
