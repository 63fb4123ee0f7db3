"""Reader for COCO keypoint annotations, and for a detector's list of results."""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from bayesview.backend.types import FloatArray
from bayesview.data.tracks import build_tracked_views
from bayesview.data.views import Views, record
from bayesview.io.options import ReadOptions

_Id = int | str | None


class _Category(msgspec.Struct):
    id: _Id
    name: _Id = None
    keypoints: tuple[str | int, ...] = ()


class _Image(msgspec.Struct):
    id: int | str
    file_name: str = ""
    video_id: _Id = None
    vid_id: _Id = None  # PoseTrack
    seq_id: _Id = None


class _Identity(msgspec.Struct):
    """The fields in which annotation tools and trackers name an individual, in order of precedence."""

    identity: _Id = None
    individual: _Id = None
    individual_id: _Id = None
    animal_id: _Id = None
    track_id: _Id = None
    person_id: _Id = None
    instance_id: _Id = None
    object_id: _Id = None


class _Annotation(_Identity):
    id: _Id = None
    image_id: int | str = ""
    category_id: _Id = None
    video_id: _Id = None
    attributes: _Identity | list[Any] | None = None  # CVAT
    idx: int | float | list[Any] | None = None  # AlphaPose's track, which is 0 without tracking.
    keypoints: list[float | None] | None = None
    keypoint_scores: list[float | None] | None = None
    keypoints_visible: list[float | bool | None] | None = None

    def get_track(self) -> str:
        """Return the name of the annotated individual, or "" if it has none. Trackers write -1 for none."""
        sources = [self, self.attributes] if isinstance(self.attributes, _Identity) else [self]
        names = (getattr(source, name) for name in _Identity.__struct_fields__ for source in sources)
        alphapose_track = self.idx if isinstance(self.idx, int) and self.idx > 0 else None
        return _find_first_name([*(name for name in names if name != -1), alphapose_track])


class _Dataset(msgspec.Struct):
    annotations: list[_Annotation]
    categories: list[_Category] = []
    images: list[_Image] = []


def matches_document(document: object) -> bool:
    """Return whether the JSON `document` has annotations, or is a list of detections."""
    if isinstance(document, list):
        return any(isinstance(entry, dict) and "keypoints" in entry for entry in document)
    return isinstance(document, dict) and "annotations" in document


def read_keypoints(document: Any, options: ReadOptions) -> Views:
    """Read one view per annotation in `document` that has keypoints, labeled by track or else category."""
    options.check_dimensions(2)
    document = {"annotations": document} if isinstance(document, list) else document
    dataset = msgspec.convert(document, _Dataset, strict=False)
    annotations, categories = _select_annotations(dataset, options)
    point_names = categories[next(iter(annotations.values())).category_id].keypoints
    coords = _extract_coordinates(annotations, len(point_names), options)
    for view, annotation in zip(coords, annotations.values(), strict=True):
        if (names := categories[annotation.category_id].keypoints) != point_names:
            view[:] = view[list(map(names.index, point_names))]

    declared_images = {image.id: image for image in dataset.images}
    ids, tracks, videos, labels = [], [], [], []
    for index, annotation in annotations.items():
        image = declared_images.get(annotation.image_id) or _Image(annotation.image_id)
        ids.append(f"{image.file_name or image.id}#{index if annotation.id is None else annotation.id}")
        tracks.append(annotation.get_track())
        # A tracker numbers the tracks of each video anew, and a video's frames share a directory.
        directory = (
            "" if annotation.track_id is None else image.file_name.replace("\\", "/").rpartition("/")[0]
        )
        videos.append(
            _find_first_name([annotation.video_id, image.video_id, image.vid_id, image.seq_id, directory])
        )
        labels.append(str(categories[annotation.category_id].name))
    if not any(tracks):
        options.report.local_labels = set(filter(str.isdecimal, labels))
        return record(coords, labels if all(labels) else None, ids, point_names or None)
    if len(set(zip(tracks, labels, strict=True))) > len(set(tracks)):  # Each category numbers its own tracks.
        tracks = [track and f"{label}/{track}" for track, label in zip(tracks, labels, strict=True)]
    return build_tracked_views(coords, point_names or None, options.report.local_labels, ids, tracks, videos)


def _find_first_name(values: Iterable[_Id]) -> str:
    return next((str(value) for value in values if value not in (None, "")), "")


def _select_annotations(
    dataset: _Dataset, options: ReadOptions
) -> tuple[dict[int, _Annotation], dict[_Id, _Category]]:
    """Return the annotations of `dataset` that are read, by index, and the categories by id."""
    annotations = {index: entry for index, entry in enumerate(dataset.annotations) if entry.keypoints}
    if not annotations:
        raise ValueError(f"none of its {len(dataset.annotations)} annotations has keypoints.")
    if omitted_count := len(dataset.annotations) - len(annotations):
        options.report.omissions.append(
            f"{omitted_count:,} annotations have no keypoints, and are not views."
        )
    if empty_images := {image.id for image in dataset.images} - {
        entry.image_id for entry in dataset.annotations
    }:
        options.report.omissions.append(f"{len(empty_images):,} images have no annotations.")
    declared = {category.id: category for category in dataset.categories}
    categories = {
        entry.category_id: declared.get(entry.category_id) or _Category(entry.category_id)
        for entry in annotations.values()
    }
    for category in categories.values():
        category.name = _find_first_name([category.name, category.id])
    if (
        options.variable is not None
        or len({frozenset(category.keypoints) for category in categories.values()}) > 1
    ):
        name = options.select_variable(dict.fromkeys(str(category.name) for category in categories.values()))
        annotations = {
            index: entry for index, entry in annotations.items() if categories[entry.category_id].name == name
        }
    return annotations, categories


def _extract_coordinates(
    annotations: dict[int, _Annotation], point_count: int, options: ReadOptions
) -> FloatArray:
    """Return the coordinates of `annotations`, with NaN for undetected points. `point_count` may be 0."""
    point_count = point_count or len(next(iter(annotations.values())).keypoints or ()) // 3
    for index, annotation in annotations.items():
        if (value_count := len(annotation.keypoints or ())) != 3 * point_count:
            raise ValueError(
                f"annotations[{index}] has {value_count} numbers, "
                f"not x, y and v for each of {point_count} points."
            )
    keypoints = np.array([annotation.keypoints for annotation in annotations.values()], dtype=float)
    coords, flags = np.split(keypoints.reshape(-1, point_count, 3), [2], axis=2)
    flags = np.nan_to_num(flags[..., 0])
    if (flags % 1).any():  # Detectors write a confidence in place of the visibility flag.
        options.mask_low_scores(coords, flags)
    coords[flags <= 0] = np.nan
    for view, (index, annotation) in zip(coords, annotations.items(), strict=True):
        for scores in filter(None, (annotation.keypoint_scores, annotation.keypoints_visible)):
            if len(scores) != point_count:
                raise ValueError(f"annotations[{index}] has {len(scores)} scores for {point_count} points.")
            options.mask_low_scores(view, np.array(scores, dtype=float))
    return coords
