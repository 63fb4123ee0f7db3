"""Recognition in video by trains of keypoints, after Delponte, Noceti, Odone and Verri."""

from collections.abc import Iterator, Sequence
from os import PathLike
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from bayesview import validation
from bayesview.appearance.hough import BINS_PER_MATCH, KeypointIndex
from bayesview.appearance.keypoints import (
    Keypoints,
    compute_descriptor_distances,
    convert_to_xy,
    find_first_occurrences,
    find_nearest_neighbors,
)
from bayesview.appearance.tracks import Tracks, Video, track
from bayesview.appearance.types import RealArray
from bayesview.backend.threads import map_threads
from bayesview.backend.trees import take_rows
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.io.saving import Saveable

_MAX_KEYFRAMES = 72  # Per stored video.
_MIN_KEYFRAME_TRAINS = 3
_NEIGHBOR_COUNT, _VOTING_NEIGHBOR_COUNT = 8, 3  # Stored trains retrieved per train, and those that vote.
_MAX_VOTE_DISTANCE = 0.5  # Between descriptors, for a first-stage match or a Hough vote.
_MAX_MATCH_DISTANCE = 0.6  # Between descriptors, for a match that a pose predicts.
_MAX_DISTANCE_RATIO = 1.15  # A match has zero weight from this multiple of the distance to another object.
_MAX_POSES, _MAX_POSES_PER_OBJECT = 20, 2  # Verified per frame.
_WINDOW_RADIUS = 4  # Frames on each side whose matches contribute to a frame's score.


class _PoseMatch(NamedTuple):
    """One object's pose in one frame, and the matches that support it."""

    object_index: int
    center: complex
    scale_rotation: complex
    extent: float
    trains: IndexArray  # (matches,)
    weights: FloatArray  # (matches,), each at most 1


class TrainRecognizer(Saveable, BaseEstimator):
    """Detects which stored objects a video shows, and in which frames.

    The first stage matches each train to its nearest stored trains. In the second, those matches vote for
    a stored keyframe and a pose. The keyframe's other trains are then matched at the positions that the
    pose predicts, and count only if neighboring frames have a consistent pose.

    Parameters
    ----------
    threshold : float
        Minimum score at which an object is present. A matched train contributes at most 1.
    stages : {1, 2}
        With 1, the score is the number of trains whose nearest neighbor passes the ratio test.

    Attributes
    ----------
    classes_ : ndarray of shape (objects,)
        The sorted distinct labels.
    tracks_, labels_
        The `Tracks` and the label of each stored video.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.appearance import TrainRecognizer
    >>> image = np.random.default_rng(0).random((16, 20)).repeat(4, 0).repeat(4, 1)
    >>> video = [image[:, left : left + 64] for left in (0, 2, 4, 6)]
    >>> TrainRecognizer().fit([video[:2]], ["wall"]).detect(video[2:])["object"].tolist()
    ['wall']
    """

    def __init__(self, threshold: float = 3.5, *, stages: int = 2) -> None:
        self.threshold, self.stages = threshold, stages

    def fit(self, X: Sequence[Video | Tracks], y: ArrayLike) -> Self:
        """Track and index the stored videos.

        Parameters
        ----------
        X : list
            Videos in any form that `track` accepts, or their `Tracks`.
        y : array_like of shape (videos,)
            The object in each video.

        Returns
        -------
        self
        """
        if isinstance(X, str | PathLike | Tracks):
            raise ValueError(
                f"X must be a list of videos, not a {type(X).__name__}. For a single one, pass [video]."
            )
        labels, videos = validation.validate_labels(y, len(X)), [_resolve_tracks(video) for video in X]
        if not videos:
            raise ValueError("X is empty: at least one video is needed.")
        for label, video in zip(labels.tolist(), videos, strict=True):
            if (max_trains := np.bincount(video.frame, minlength=1).max()) < _MIN_KEYFRAME_TRAINS:
                raise ValueError(
                    f"The video of {label!r} has too few keypoints: at most {max_trains} are tracked in any "
                    f"frame, and {_MIN_KEYFRAME_TRAINS} are needed."
                )
        self.classes_, video_objects = np.unique(labels, return_inverse=True)
        self.tracks_, self.labels_ = videos, labels.copy()
        self._train_objects = video_objects.repeat([len(video) for video in videos])
        self._index_keyframes(videos)
        return self

    def scores(self, video: Video | Tracks) -> pd.DataFrame:
        """Score every stored object in every frame.

        Parameters
        ----------
        video : path, sequence of images or Tracks
            One video.

        Returns
        -------
        DataFrame
            One row per frame and one column per object.
        """
        check_is_fitted(self)
        if self.stages not in (1, 2):
            raise ValueError(f"stages must be 1 or 2, not {self.stages!r}.")
        tracks = _resolve_tracks(video)
        stored = np.concatenate([stored_tracks.descriptors for stored_tracks in self.tracks_])
        score_frames = self._score_by_neighbors if self.stages == 1 else self._score_by_poses
        scores = score_frames(tracks, *find_nearest_neighbors(tracks.descriptors, stored, _NEIGHBOR_COUNT))
        return pd.DataFrame(scores, columns=self.classes_).rename_axis("frame")

    def detect(self, video: Video | Tracks) -> pd.DataFrame:
        """Find the intervals of frames in which an object's score reaches `threshold`.

        Parameters
        ----------
        video : path, sequence of images or Tracks
            One video.

        Returns
        -------
        DataFrame
            One row per interval, with the `object`, the `first` and `last` frame, and the maximum `score`.
        """
        threshold, rows = validation.validate_positive(self.threshold, "threshold"), []
        for label, scores in self.scores(video).items():
            frames = np.flatnonzero(scores >= threshold)
            intervals = np.split(frames, np.flatnonzero(np.diff(frames) > _WINDOW_RADIUS) + 1)
            rows += [(label, run[0], run[-1], scores[run].max()) for run in intervals if len(run)]
        table = pd.DataFrame(rows, columns=["object", "first", "last", "score"])
        return table.sort_values("first", kind="stable", ignore_index=True)

    def _index_keyframes(self, videos: list[Tracks]) -> None:
        """Index the keypoints of up to `_MAX_KEYFRAMES` evenly spaced frames of each of `videos`."""
        keyframes, keyframe_trains, train_count = [], [], 0
        for video in videos:
            frames = np.flatnonzero(np.bincount(video.frame) >= _MIN_KEYFRAME_TRAINS)
            for trains, keypoints in map(video.get_keypoints, frames[:: -(-len(frames) // _MAX_KEYFRAMES)]):
                keyframes.append(keypoints)
                keyframe_trains.append(trains + train_count)
            train_count += len(video)
        self._keyframes = keyframes
        self._keyframe_objects = self._train_objects[[trains[0] for trains in keyframe_trains]]
        self._index = KeypointIndex(keyframes, [convert_to_xy(keyframe.positions) for keyframe in keyframes])
        rows = np.concatenate(keyframe_trains)
        # The incidence matrix (stored trains, keypoints in the index).
        self._incidence = csr_array(
            (np.ones(len(rows)), (rows, np.arange(len(rows)))), (train_count, len(rows))
        )

    def _compute_ratio_limits(
        self, neighbors: IndexArray, distances: RealArray, ratio: float = 1
    ) -> RealArray:
        """Return `ratio` times each train's distance to the nearest other object: (trains, objects).

        Where `neighbors` holds no other object, the limit is the largest of `distances`.
        """
        is_other = self._train_objects[neighbors][..., None] != np.arange(len(self.classes_))
        limits = np.where(is_other, ratio * distances[..., None], np.inf).min(1)
        return np.where(is_other.any(1), limits, distances[:, -1:]) + 1e-6

    def _score_by_neighbors(self, tracks: Tracks, neighbors: IndexArray, distances: RealArray) -> FloatArray:
        """Count the trains in each frame's window that pass the ratio test: (frames, objects)."""
        objects = self._train_objects[neighbors[:, 0]]
        limits = self._compute_ratio_limits(neighbors, distances)[np.arange(len(neighbors)), objects]
        is_matched = distances[:, 0] < np.minimum(0.8 * limits, _MAX_VOTE_DISTANCE)
        frames, first, last = (
            np.arange(tracks.num_frames)[:, None],
            tracks.first[is_matched],
            tracks.last[is_matched],
        )
        is_in_window = (first <= frames + _WINDOW_RADIUS) & (last >= frames - _WINDOW_RADIUS)
        return is_in_window @ np.eye(len(self.classes_))[objects[is_matched]]

    def _score_by_poses(self, tracks: Tracks, neighbors: IndexArray, distances: RealArray) -> FloatArray:
        """Sum each train's best weight over the consistent poses in a frame's window: (frames, objects)."""
        limits = self._compute_ratio_limits(neighbors, distances, _MAX_DISTANCE_RATIO)
        limits = np.minimum(limits, _MAX_MATCH_DISTANCE)

        def match_frame(frame: int) -> dict[int, _PoseMatch]:
            trains, keypoints = tracks.get_keypoints(frame)
            voters = trains, slice(_VOTING_NEIGHBOR_COUNT)
            candidates = self._find_poses(
                trains, keypoints, neighbors[voters], distances[voters], limits[trains]
            )
            return _suppress_overlaps(sorted(candidates, key=lambda match: -match.weights.sum()))

        frame_matches = map_threads(match_frame, range(tracks.num_frames), "Matching")
        scores = np.zeros((tracks.num_frames, len(self.classes_)))
        for frame, matches in enumerate(frame_matches):
            window = range(max(frame - _WINDOW_RADIUS, 0), min(frame + _WINDOW_RADIUS + 1, tracks.num_frames))
            for object_index, match in matches.items():
                max_weights, consistent_count = np.zeros(len(tracks)), 0
                for other_frame in window:
                    other = frame_matches[other_frame].get(object_index)
                    if other and _are_poses_consistent(match, other, abs(other_frame - frame)):
                        np.maximum.at(max_weights, other.trains, other.weights)
                        consistent_count += 1
                scores[frame, object_index] = max_weights.sum() * (consistent_count > 1)
        return scores

    def _find_poses(
        self,
        trains: IndexArray,
        keypoints: Keypoints,
        neighbors: IndexArray,
        distances: RealArray,
        limits: RealArray,
    ) -> Iterator[_PoseMatch]:
        """Yield the refined match of each of the top Hough bins for the `keypoints` of one frame."""
        affinities = 1 - (distances / np.take_along_axis(limits, self._train_objects[neighbors], 1)) ** 2
        rows, ranks = np.nonzero((distances < _MAX_VOTE_DISTANCE) & (affinities > 0))
        pairs, stored_indices = self._incidence[neighbors[rows, ranks]].nonzero()
        if not len(pairs):
            return
        queries, weights = take_rows(keypoints, rows[pairs]), affinities[rows, ranks][pairs]
        bins, bin_keyframes = self._index.compute_bins(queries, stored_indices)
        votes = np.bincount(bins.ravel(), weights.repeat(BINS_PER_MATCH))
        top_bins = np.flatnonzero(votes > 0.4)
        top_bins = top_bins[np.argsort(-votes[top_bins], kind="stable")]
        top_bins = top_bins[find_first_occurrences(bin_keyframes[top_bins])]  # One bin per keyframe.
        objects = self._keyframe_objects[bin_keyframes[top_bins]]
        top_bins = top_bins[pd.Series(objects).groupby(objects).cumcount().to_numpy() < _MAX_POSES_PER_OBJECT]
        for bin_index in top_bins[:_MAX_POSES]:
            voters = np.flatnonzero(bins.ravel() == bin_index) // BINS_PER_MATCH
            source, target = (
                take_rows(self._index.keypoints, stored_indices[voters]),
                take_rows(queries, voters),
            )
            pose = _fit_pose(source, target, weights[voters])
            if match := self._refine_pose(bin_keyframes[bin_index], pose, trains, keypoints, limits):
                yield match

    def _refine_pose(
        self,
        keyframe: int,
        pose: tuple[complex, complex],
        trains: IndexArray,
        keypoints: Keypoints,
        limits: RealArray,
    ) -> _PoseMatch | None:
        """Alternately match `keyframe` to `keypoints` and refit `pose`. Return None below two inliers."""
        stored, object_index = self._keyframes[keyframe], self._keyframe_objects[keyframe]
        center, extent = self._index.centers[keyframe], self._index.extents[keyframe]
        scale_rotation, translation = pose
        offsets = scale_rotation * center + translation - keypoints.positions
        is_inside = np.abs(offsets) < 0.8 * abs(scale_rotation) * extent
        trains, keypoints, limits = take_rows((trains, keypoints, limits[:, object_index]), is_inside)
        distances = compute_descriptor_distances(stored.descriptors, keypoints.descriptors)
        rows, columns = np.nonzero(distances < limits)
        affinities = 1 - (distances[rows, columns] / limits[columns]) ** 2
        # Only positions and axes are needed from here on, so the descriptors are not copied.
        source = Keypoints(stored.positions[rows], stored.axes[rows], np.empty((len(rows), 0)))
        target = Keypoints(keypoints.positions[columns], keypoints.axes[columns], source.descriptors)
        inliers, weights = np.zeros(0, int), np.zeros(0)
        for tolerance in (0.15, 0.08, 0.06):
            if len(inliers):
                scale_rotation, translation = _fit_pose(*take_rows((source, target, weights), inliers))
            predicted = scale_rotation * source.positions + translation
            position_errors = np.abs(predicted - target.positions) / (abs(scale_rotation) * extent)
            axis_errors = np.abs(np.log(target.axes / source.axes / scale_rotation))
            weights = affinities * (1 - (position_errors / tolerance) ** 2) * (axis_errors < 0.45)
            inliers = np.flatnonzero(weights > 0)
            inliers = inliers[np.argsort(-weights[inliers])]
            for positions in (source.positions, target.positions):  # Keep each position's best match.
                inliers = inliers[find_first_occurrences(positions[inliers])]
            if len(inliers) < 2:
                return None
        return _PoseMatch(
            object_index,
            scale_rotation * center + translation,
            scale_rotation,
            abs(scale_rotation) * extent,
            trains[columns[inliers]],
            weights[inliers],
        )


def _resolve_tracks(video: Video | Tracks) -> Tracks:
    return video if isinstance(video, Tracks) else track(video)


def _fit_pose(source: Keypoints, target: Keypoints, weights: RealArray) -> tuple[complex, complex]:
    """Fit the scale rotation and translation from `source` to `target` to their positions and axes."""
    source_mean, target_mean = (
        weights @ keypoints.positions / weights.sum() for keypoints in (source, target)
    )
    source_vectors = np.append(source.positions - source_mean, source.axes)
    target_vectors = np.append(target.positions - target_mean, target.axes)
    weighted_conjugates = np.tile(weights, 2) * source_vectors.conj()
    scale_rotation = np.complex128(
        weighted_conjugates @ target_vectors / (weighted_conjugates @ source_vectors)
    )
    return scale_rotation, target_mean - scale_rotation * source_mean


def _suppress_overlaps(candidates: list[_PoseMatch]) -> dict[int, _PoseMatch]:
    """Keep each object's first of `candidates` in which under half the trains belong to an earlier match."""
    matches: dict[int, _PoseMatch] = {}
    used_trains: list[int] = []
    for match in candidates:
        if match.object_index not in matches and np.isin(match.trains, used_trains).mean() < 0.5:
            matches[match.object_index] = match
            used_trains += match.trains.tolist()
    return matches


def _are_poses_consistent(first: _PoseMatch, second: _PoseMatch, frame_gap: int) -> bool:
    """Return whether an object can move from the `first` pose to the `second` in `frame_gap` frames."""
    displacement = abs(first.center - second.center) / first.extent
    log_scale_rotation = abs(np.log(first.scale_rotation / second.scale_rotation))
    return displacement < 0.2 + 0.1 * frame_gap and log_scale_rotation < 0.25 + 0.05 * frame_gap
