"""Discovery of the landmark files in a directory, without the side files that trackers write."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bayesview.data import limits
from bayesview.data.names import argsort_naturally
from bayesview.io.options import get_file_stem

LANDMARK_SUFFIXES = (".csv", ".tsv", ".npy", ".npz", ".mat", ".json", ".tps", ".pts", ".fcsv", ".slp", ".nts")
GENERIC_SUFFIXES = (".txt", ".dat", ".dta", ".xlsx", ".xlsm", ".h5", ".hdf5", ".nwb", ".nc")
"""The suffixes of files that are read if they hold landmarks, but may hold notes or other data."""

UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".numbers", ".rds", ".rda", ".rdata", ".parquet", ".feather", ".pkl")
IGNORED_PREFIXES = (".", "~$", "__MACOSX")  # Hidden files, Office lock files and macOS zip metadata.

_NOTES_STEM = re.compile(r"(read_?me|licen[cs]e|notes?|changelog|citation)\b.*", re.IGNORECASE)
_DERIVED_SUFFIX = re.compile(
    r"(?i)([-_. ](filtered|skeleton)|_(meta|full|assemblies|temporal_norm|pixel_error|pca_\w+_error))+$"
)
_DEEPLABCUT_STEM = re.compile(
    r"(?P<video>.+?)((DLC|DeepCut)_.*shuffle\d+_.*?\d|_superanimal_.+?)"
    r"(?P<tracker>_(el|bx|sk|tr))?(?P<derived>(_filtered|_skeleton|_meta|_full)*)"
)
_SLEAP_EXPORT_STEM = re.compile(r"(?P<project>.+?)(\.\d{3}_.*)?\.analysis")
# OpenPose numbers a video's frames with 12 digits. It also appends _keypoints to the name of any image.
_FRAME_NAME = re.compile(
    r"(?P<video>.*?)[._]?(?P<frame>\d{12}(?=_)|\d{4,9}(?=\.)|(?:(?<=frame)|(?<=frame_))\d{1,9})(_keypoints)?\.json"
)
_TRACKER_SUFFIXES = (".slp", ".csv", ".h5", ".nwb")  # The first is preferred to its exports.


def sort_paths(paths: list[Path]) -> list[Path]:
    """Return `paths` in natural order."""
    return [paths[index] for index in argsort_naturally([path.as_posix() for path in paths])] if paths else []


def is_landmark_name(name: str) -> bool:
    """Return whether a file called `name` is read as part of its directory."""
    name = name.lower().removesuffix(".gz")
    is_generic = name.endswith(GENERIC_SUFFIXES) and not _NOTES_STEM.fullmatch(name)
    return (is_generic or name.endswith(LANDMARK_SUFFIXES)) and not name.startswith(IGNORED_PREFIXES)


def describes_many_images(file: Path) -> bool:
    """Return whether `file` is TPS, a SLEAP project or DeepLabCut's output, which images often accompany."""
    return file.suffix.lower() in (".tps", ".slp") or bool(_DEEPLABCUT_STEM.fullmatch(file.stem))


def find_landmark_files(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the files under `directory` that may hold landmarks, and its data files of unsupported types.

    Both lists hold relative paths in natural order.
    """
    files, unsupported_files, byte_count = [], [], 0
    for file in walk_directory(directory):
        if file.name.lower().endswith(UNSUPPORTED_SUFFIXES):
            unsupported_files.append(file.relative_to(directory))
        elif is_landmark_name(file.name):
            files.append(file.relative_to(directory))
            byte_count += file.stat().st_size
            limits.check_byte_count(byte_count)
            if len(files) > limits.MAX_FILES:
                raise ValueError(f"the directory is over the limit of {limits.MAX_FILES:,} files.")
    if not files:
        raise ValueError(
            f"the directory has no file that ends in {', '.join(LANDMARK_SUFFIXES + GENERIC_SUFFIXES)}."
        )
    return sort_paths(files), sort_paths(unsupported_files)


def walk_directory(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the non-hidden files under `directory`, unless it is a symlink to one of its `ancestors`."""
    if (resolved := directory.resolve()) in ancestors:
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            if not entry.name.startswith(IGNORED_PREFIXES):
                if entry.is_dir():
                    yield from walk_directory(Path(entry), ancestors | {resolved})
                else:
                    yield Path(entry)


def find_side_files(files: list[Path]) -> set[Path]:
    """Return those of `files` that a tracker derived or exported from another of them."""
    stems = {(file.parent, get_file_stem(file)) for file in files}
    projects = {(file.parent, get_file_stem(file)) for file in files if file.suffix.lower() == ".slp"}
    labeled_directories = {file.parent for file in files if file.name.startswith("CollectedData_")}
    side_files: set[Path] = set()
    versions: dict[tuple[Path, str], list[tuple[tuple[object, ...], Path]]] = {}
    for file in files:
        stem, suffix = get_file_stem(file), file.suffix.lower()
        suffix_rank = (*_TRACKER_SUFFIXES, suffix).index(suffix)
        export, source = _SLEAP_EXPORT_STEM.fullmatch(stem), _DERIVED_SUFFIX.sub("", stem)
        if match := _DEEPLABCUT_STEM.fullmatch(stem):
            if match["derived"] in ("", "_filtered"):
                rank = (not match["tracker"], bool(match["derived"]), suffix_rank)
                versions.setdefault((file.parent, match["video"]), []).append((rank, file))
            else:
                side_files.add(file)
        elif (
            (source != stem and not stems.isdisjoint({(file.parent, source), (file.parent.parent, source)}))
            or (stem.endswith("_skeleton") and (file.parent, f"{source}_filtered") in stems)
            or (export and (file.parent, export["project"]) in projects)
            or (stem.startswith("machinelabels") and file.parent in labeled_directories)
        ):
            side_files.add(file)
        elif suffix in _TRACKER_SUFFIXES:
            versions.setdefault((file.parent, stem), []).append(((suffix_rank,), file))
    return side_files | {file for candidates in versions.values() for _, file in sorted(candidates)[1:]}


def group_frames(files: list[Path], is_frame: Callable[[Path], bool]) -> Iterator[tuple[Path, list[str]]]:
    """Yield each of `files` with no frames, except that a video is one path with the names of its frames.

    A video is a run of numbered JSON files whose first `is_frame`.
    """
    runs: dict[Path, dict[Path, int]] = {}
    for file in files:
        match = _FRAME_NAME.fullmatch(file.name)
        video = file.with_name(f"{match['video'] or 'frames'}.*") if match else file
        runs.setdefault(video, {})[file] = int(match["frame"]) if match else 0
    for video, frames in runs.items():
        # Numbered photographs have irregular gaps, whereas a video has lost at most a few frames.
        steps = np.diff(list(frames.values()))
        if len(steps) and np.median(steps) == steps.min() and is_frame(next(iter(frames))):
            yield video, [file.name for file in frames]
        else:
            yield from ((file, []) for file in frames)
