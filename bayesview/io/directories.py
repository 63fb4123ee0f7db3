"""Reading of a directory of landmark files into one record."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from bayesview.data import limits
from bayesview.data.concatenation import concatenate_views
from bayesview.data.name_columns import join_names
from bayesview.data.names import format_names
from bayesview.data.views import UNTRACKED_LABEL, Views
from bayesview.io import detection, discovery
from bayesview.io.options import NoDetectionsError, NoLandmarksError, ReadOptions, Report, get_file_stem

_COPY_SUFFIX = re.compile(r"( - copy| copy| \(\d+\))+$", re.IGNORECASE)


def read_directory(options: ReadOptions) -> tuple[Views, list[Report]]:
    """Read the directory `options.path`. Return its views, and the reports on it and on each file."""
    with detection.add_path_to_errors(options.path):
        files, unsupported_files = discovery.find_landmark_files(options.path)
    side_files = discovery.find_side_files(files)
    records, reports = _read_files([file for file in files if file not in side_files], options)
    unread_files = [*unsupported_files, *(file for file in reports if file not in records)]
    if side_files := side_files | _remove_copies(records):
        options.report.omissions.append(
            f"Side files and copies are not read: {format_names(sorted(side_files))}."
        )
    with detection.add_path_to_errors(options.path):
        _check_unread_files(unread_files, list(records), options)
        stem_counts = Counter((file.parent, get_file_stem(file)) for file in records)
        label_counts = Counter(label for file in records for label in reports[file].local_labels)
        labeled_records = {}
        for file, views in records.items():
            name = get_file_stem(file) if stem_counts[file.parent, get_file_stem(file)] == 1 else file.name
            shared_labels = {label for label in reports[file].local_labels if label_counts[label] > 1}
            labeled_records[(options.path / file).as_posix()] = _label_views(views, file, name, shared_labels)
        views = concatenate_views(labeled_records, options.exact_names)
    if flipped := [file for file in records if records[file].y_axis not in (None, views.y_axis)]:
        options.report.omissions.append(f"To point {views.y_axis}, y is negated in {format_names(flipped)}.")
    is_unlabeled = np.all(views.labels == UNTRACKED_LABEL)
    return replace(views, labels=None) if is_unlabeled else views, [options.report, *reports.values()]


def _read_files(files: list[Path], options: ReadOptions) -> tuple[dict[Path, Views], dict[Path, Report]]:
    """Read `files`, which are relative to `options.path`. One without landmarks has only a report."""
    records, reports, point_count = {}, {}, 0
    for file, frames in discovery.group_frames(
        files, lambda file: detection.is_openpose_file(options.path / file)
    ):
        reports[file] = Report()
        file_options = replace(options, path=options.path / file, report=reports[file])
        try:
            records[file] = views = (
                detection.read_frames(frames, file_options) if frames else detection.read_file(file_options)
            )
        except NoLandmarksError as error:
            if isinstance(error, NoDetectionsError) or file.suffix.lower() in discovery.GENERIC_SUFFIXES:
                continue
            raise
        with detection.add_path_to_errors(options.path):
            limits.check_point_count(1, point_count := point_count + len(views) * len(views.points))
    return records, reports


def _remove_copies(records: dict[Path, Views]) -> set[Path]:
    """Remove the `records` that repeat another with the same stem, as an export does, and return them."""
    originals: dict[tuple[Path, str, tuple[int, ...]], Views] = {}
    copies = set()
    for file, views in sorted(records.items(), key=lambda item: len(get_file_stem(item[0]))):
        original = originals.setdefault(
            (file.parent, _COPY_SUFFIX.sub("", get_file_stem(file)), views.shape), views
        )
        if original is not views and np.allclose(original, views, equal_nan=True):
            copies.add(file)
            del records[file]
    return copies


def _check_unread_files(unread_files: list[Path], read_files: list[Path], options: ReadOptions) -> None:
    """Report `unread_files`, or raise ValueError if one is in a subdirectory without `read_files`."""
    if not read_files:
        raise ValueError("the directory has no file with landmarks in a supported format.")
    stems = {file.parent / get_file_stem(file) for file in read_files}
    subdirectories = {file.parts[0] for file in read_files}
    unread_files = [file for file in unread_files if file.parent / get_file_stem(file) not in stems]
    for file in unread_files:
        if len(file.parts) > 1 and file.parts[0] not in subdirectories:
            raise ValueError(f"{file} has no landmarks in a supported format, so its object would be lost.")
    names = [
        path.name
        for path in sorted(options.path.iterdir())
        if path.is_dir() and path.name not in subdirectories
    ]
    unread_files += [Path(name) for name in names if not name.startswith(discovery.IGNORED_PREFIXES)]
    if unread_files:
        options.report.omissions.append(f"No landmarks are read from {format_names(unread_files)}.")


def _label_views(views: Views, file: Path, unique_name: str, shared_labels: set[str]) -> Views:
    """Label `views` by the top subdirectory of `file`, or else by their own labels, or else by its stem.

    Animals that are seen together stay distinct, as do the `shared_labels`, which are automatic.
    """
    stem, subdirectory = get_file_stem(file), file.parts[0] if len(file.parts) > 1 else ""
    has_several_animals, names = False, views.ids
    if views.recordings is not None and len(set(views.recordings)) > 1:
        frames = pd.Series(names[~np.isnan(views.coords).all((1, 2))], dtype=object)
        has_several_animals = not frames.str.replace(r"#[^#/]*$", "", regex=True).is_unique
    is_unnamed = len(shared_labels) == 1 and np.all(views.labels == min(shared_labels))
    if views.labels is None or is_unnamed or (subdirectory and not has_several_animals):
        labels = np.full(len(views), UNTRACKED_LABEL if has_several_animals else subdirectory or stem, object)
        if views.labels is not None and len(set(views.labels)) > 1:
            names = join_names(views.labels, names)
    else:
        prefixes = dict.fromkeys(shared_labels, file.with_name(stem).as_posix()) | {UNTRACKED_LABEL: ""}
        labels = views.labels.astype(object)
        labels = join_names(np.array([prefixes.get(label, subdirectory) for label in labels], object), labels)
    prefix = "/".join((*file.parts[1:-1], unique_name))
    ids = [prefix] if len(views) == 1 else [f"{prefix}/{name}" for name in names]
    return replace(views, labels=labels, ids=np.array(ids, object))
