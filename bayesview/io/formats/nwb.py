"""Reader for the PoseEstimation groups of NWB's ndx-pose extension."""

import re
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from bayesview.data.names import format_name
from bayesview.data.views import CoordinateSystem, Views, normalize_unit
from bayesview.io.formats import long_table
from bayesview.io.hdf5 import Hdf5File
from bayesview.io.options import NoDetectionsError, ReadOptions
from bayesview.io.table_parser import FrameTable

# The first version of DeepLabCut's converter joined the names of the individual and the point.
_INDIVIDUAL_PREFIX = re.compile(r"^ind(ividual)?\d+(?=_.)")


def read_poses(file: Hdf5File, options: ReadOptions) -> Views:
    """Read one view for each time of each individual in `file`. `options.variable` selects one group."""
    groups = file.find_groups("neurodata_type", "PoseEstimation")
    is_selected = options.variable is not None and len(groups) > 1
    tables, systems = [], set()
    for path in map(PurePosixPath, [options.select_variable(groups)] if is_selected else groups):
        group, track = groups[str(path)], re.sub("^track=(untracked$)?", "", path.name)  # SLEAP's prefix.
        if len(groups) == 1 and track.startswith("PoseEstimation"):
            track = "".join(file.read_names("general/subject/subject_id"))
        software = "".join(file.read_names(f"{path}/source_software")).lower()
        for name in _list_series(file, group):
            table, system = _read_series(file, group[name], software, options)
            prefix = match[0] if (match := _INDIVIDUAL_PREFIX.match(name)) else ""
            point, video = name.removeprefix(f"{prefix}_"), path.parent.name if len(groups) > 1 else ""
            tables.append(table.assign(video=video, track=prefix or track, point=point))
            systems.add(system)
    if not tables:
        raise NoDetectionsError("it is an NWB file without a PoseEstimationSeries.")
    if len(systems) > 1:
        raise options.build_variable_error(groups)
    return replace(long_table.read_table(FrameTable(pd.concat(tables)), options), **systems.pop()._asdict())


def _list_series(file: Hdf5File, group: Any) -> list[str]:
    """Return the names of the series in `group`, in the order of the nodes of its skeleton."""
    nodes = [node for name in (".", *group) for node in file.read_names(f"{group.name}/{name}/nodes")]
    types = {name: child and format_name(child.attrs.get("neurodata_type")) for name, child in group.items()}
    return [name for name in dict.fromkeys([*nodes, *types]) if types.get(name) == "PoseEstimationSeries"]


def _read_series(
    file: Hdf5File, series: Any, software: str, options: ReadOptions
) -> tuple[pd.DataFrame, CoordinateSystem]:
    """Return the times and coordinates of `series`, which `software` wrote, and their coordinate system."""
    attributes, coords = series["data"].attrs, file.read_array(series["data"]).astype(float)
    coords = coords * attributes.get("conversion", 1) + attributes.get("offset", 0)
    options.check_dimensions(coords.shape[1])
    if "confidence" in series and software != "sleap":
        options.mask_low_scores(coords, file.read_array(series["confidence"]), software == "deeplabcut")
    times = file.read_array(series["timestamps" if "timestamps" in series else "starting_time"])
    if "timestamps" not in series:
        times = times + np.arange(len(coords)) / series["starting_time"].attrs["rate"]
    origin = "".join(file.read_names(f"{series.name}/reference_frame")).lower()
    system = CoordinateSystem(normalize_unit(format_name(attributes.get("unit"))))
    if options.dimensions == 2 and re.search("top|upper|bottom|lower", origin):
        # DeepLabCut's converter writes "bottom left", but leaves the coordinates as they are.
        is_down = software == "deeplabcut" or re.search("top|upper", origin)
        system = system._replace(y_axis="down" if is_down else "up")
    return pd.DataFrame({"frame": times, **dict(zip("xyz", coords.T, strict=False))}), system
