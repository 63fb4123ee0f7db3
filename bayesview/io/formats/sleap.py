"""Readers for SLEAP's labels (.slp), analysis files (.h5) and tables. Its scores are not probabilities."""

import json
from collections import Counter
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayesview.data import limits
from bayesview.data.name_columns import join_names
from bayesview.data.names import format_name
from bayesview.data.tracks import build_tracked_views
from bayesview.data.views import Views
from bayesview.io.formats import long_table, wide_table
from bayesview.io.hdf5 import Hdf5File
from bayesview.io.options import NoDetectionsError, ReadOptions
from bayesview.io.table_parser import Table

_ANALYSIS_AXES = ["track", "frame", "node", "xy"]
_MATLAB_AXES = '["track", "xy", "node", "frame"]'  # The order in a file that does not state it.


def matches_header(table: Table) -> bool:
    """Return whether `table` is a wide or long table with SLEAP's key columns."""
    if long_table.matches_header(table):
        return {"frame_idx", "node", "instance_score"} <= set(table.column_names)
    return None not in map(table.find_column, ("track", "frame_idx")) and wide_table.matches_header(table)


def read_table(table: Table, options: ReadOptions) -> Views:
    """Read one view for each instance in `table`."""
    reader = long_table if long_table.matches_header(table) else wide_table
    return reader.read_table(table, options, ignores_scores=True)


def read_analysis(file: Hdf5File, options: ReadOptions) -> Views:
    """Read one view for each frame in which a track of `file` has a point."""
    dataset, point_names = file.root["tracks"], file.read_names("node_names")
    axes = json.loads(dataset.attrs.get("dims", _MATLAB_AXES))
    if "dims" not in dataset.attrs and dataset.shape[1:3] != (2, len(point_names)):
        axes = ["frame", "node", "xy", "track"]
    coords = file.read_array(dataset).transpose([axes.index(axis) for axis in _ANALYSIS_AXES])
    options.check_dimensions(coords.shape[3])
    track_names = _make_unique(file.read_names("track_names") or [""] * len(coords))
    if len(track_names) != len(coords) or len(point_names) != coords.shape[2]:
        raise ValueError(
            f"its {len(track_names)} tracks and {len(point_names)} nodes "
            f"do not match the shape {dataset.shape}."
        )
    tracks, frames = np.nonzero(~np.isnan(coords).all((2, 3)))
    if not len(frames):
        raise NoDetectionsError("it has no instances.")
    coords = coords[tracks, frames].astype(float)
    return build_tracked_views(
        coords, point_names, options.report.local_labels, frames.astype(str), track_names[tracks]
    ).sort_by_name()


def read_labels(file: Hdf5File, options: ReadOptions) -> Views:
    """Read one view for each instance in `file`. A user's instance replaces its prediction."""
    options.check_dimensions(2)
    metadata = json.loads(file.root["metadata"].attrs["json"])
    instances = _read_instances(file)
    if instances.empty:
        raise NoDetectionsError("it has no instances.")
    skeletons = {f"skeletons[{index}]": index for index in sorted(set(instances["skeleton"]))}
    skeleton_index = options.select_part(skeletons)[0]
    instances, skeleton = (
        instances[instances["skeleton"] == skeleton_index],
        metadata["skeletons"][skeleton_index],
    )
    point_names = [
        metadata["nodes"][node["id"]]["name"] for node in skeleton.get("nx_graph", skeleton)["nodes"]
    ]
    if (instances["point_id_end"] - instances["point_id_start"] != len(point_names)).any():
        raise ValueError(f"an instance does not have the {len(point_names)} points of its skeleton.")
    limits.check_point_count(len(instances), len(point_names))
    coords = np.full((len(instances), len(point_names), 2), np.nan)
    for instance_type, name in enumerate(("points", "pred_points")):
        if (is_type := instances["instance_type"].to_numpy() == instance_type).any():
            starts = instances["point_id_start"].to_numpy(np.intp)[is_type]
            points = file.read_array(file.root[name])[starts[:, None] + np.arange(len(point_names))]
            coords[is_type] = np.where(
                points["visible"][..., None], np.stack([points["x"], points["y"]], -1), np.nan
            )
    if file.root["metadata"].attrs["format_id"] < 1.1:
        coords -= 0.5  # The origin then was the corner of a pixel, not its center.
    track_names = _make_unique([json.loads(entry)[1] for entry in file.read_names("tracks_json")])
    video_names = _make_unique([_get_video_name(entry) for entry in file.read_names("videos_json")])
    frames = instances["frame_idx"].to_numpy(np.intp).astype(str)
    tracks = np.append(track_names, "")[instances["track"].to_numpy(np.intp)]  # No track is -1.
    videos = (video_names if len(video_names) > 1 else np.array([""]))[instances["video"].to_numpy(np.intp)]
    frames = join_names(videos, frames)
    return build_tracked_views(
        coords, point_names, options.report.local_labels, frames, tracks, videos
    ).sort_by_name()


def _read_instances(file: Hdf5File) -> pd.DataFrame:
    """Return the instances of `file` with their frames, without the predictions that a user replaced."""
    instances, frames = (pd.DataFrame(file.read_array(file.root[name])) for name in ("instances", "frames"))
    instances = instances.merge(frames, on="frame_id", validate="many_to_one")
    is_user = instances["instance_type"] == 0
    has_user_instance = is_user.groupby([instances["frame_id"], instances["track"]]).transform("any")
    is_replaced = instances["instance_id"].isin(instances["from_predicted"][is_user])
    return instances[is_user | ~(is_replaced | (has_user_instance & (instances["track"] >= 0)))]


def _get_video_name(description: str) -> str:
    filename = np.ravel(json.loads(description)["backend"].get("filename", ""))[0]  # Images give a list.
    return PureWindowsPath(filename).stem or "video"


def _make_unique(names: list[Any]) -> NDArray[Any]:
    """Number the repeats among `names`: two tracks or videos with one name are still distinct."""
    counts: Counter[str] = Counter()
    unique_names = []
    for name in map(format_name, names):
        counts[name] += bool(name)
        unique_names.append(f"{name}#{counts[name]}" if counts[name] > 1 else name)
    return np.array(unique_names, dtype=object)
