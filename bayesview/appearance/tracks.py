"""Tracking of SIFT keypoints through a video. One keypoint's track is called a train."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from bayesview import validation
from bayesview.appearance.keypoints import (
    Keypoints,
    compute_descriptor_distances,
    convert_to_xy,
    detect_keypoints,
    find_first_occurrences,
)
from bayesview.appearance.preprocessing import normalize_l2
from bayesview.appearance.types import ComplexArray, RealArray
from bayesview.backend.threads import map_threads
from bayesview.backend.trees import concatenate_rows, put_rows, take_rows
from bayesview.backend.types import BoolArray, IndexArray
from bayesview.data.views import Views, record
from bayesview.io.images import Image, Images, convert_image
from bayesview.io.video import read_frames

Video: TypeAlias = str | PathLike[str] | Images | Iterable[ArrayLike]
"""A video file, a directory of frames, or a sequence of images."""

_CONTRAST_THRESHOLD = 0.008  # A tenth of Lowe's: tracking rejects the spurious keypoints that noise adds.
_MAX_FRAME_GAP = 2  # The maximum difference in frame index between consecutive observations of a train.
_MAX_DESCRIPTOR_DISTANCE = 0.5  # From the train's mean descriptor.
_NEIGHBOR_COUNT = 10  # Of the motion coherence test.
_FRAME_BATCH_SIZE = 16  # Frames in memory at once.


@dataclass(frozen=True, eq=False)
class Tracks:
    """The trains of keypoints in a video. `len` counts the trains, and indexing selects a subset.

    Attributes
    ----------
    descriptors : ndarray of shape (trains, 128)
        The mean descriptor of each train, of unit norm.
    first, last : ndarray of shape (trains,)
        The first and last frame in which each train was observed.
    train, frame : ndarray of shape (observations,)
        The train and frame index of each observation, sorted by frame.
    position, axis : complex ndarray of shape (observations,)
        x + iy in pixels, and size * exp(i * orientation).
    num_frames : int
        The length of the video.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.appearance import track
    >>> image = np.random.default_rng(0).random((16, 16)).repeat(4, 0).repeat(4, 1)
    >>> tracks = track([image] * 3)
    >>> tracks.views("wall", points=5).coords.shape, len(tracks.moving())
    ((3, 5, 2), 0)
    """

    descriptors: RealArray
    first: IndexArray
    last: IndexArray
    train: IndexArray
    frame: IndexArray
    position: ComplexArray
    axis: ComplexArray
    num_frames: int

    def __len__(self) -> int:
        return len(self.descriptors)

    def __getitem__(self, index: int | slice | list[int] | IndexArray | BoolArray) -> Self:
        """Select trains by `index`. They keep their original order."""
        trains = np.unique(np.arange(len(self))[index])
        is_selected = np.isin(self.train, trains)
        return replace(
            self,
            **{name: getattr(self, name)[trains] for name in ("descriptors", "first", "last")},
            **{name: getattr(self, name)[is_selected] for name in ("frame", "position", "axis")},
            train=np.searchsorted(trains, self.train[is_selected]),
        )

    def moving(self, pixels: float = 5) -> Self:
        """Select the trains that move, which removes the background of a static camera.

        Parameters
        ----------
        pixels : float
            Minimum displacement from a train's first position. Its longest single step is subtracted,
            because that may be a mismatch to a similar keypoint.

        Returns
        -------
        Tracks
            The selected trains.
        """
        order = np.argsort(self.train, kind="stable")
        trains, positions = self.train[order], self.position[order]
        starts = np.flatnonzero(np.diff(trains, prepend=-1))
        step_lengths = np.abs(np.diff(positions, prepend=0))
        step_lengths[starts] = 0
        max_displacements = np.maximum.reduceat(np.abs(positions - positions[starts][trains]), starts)
        return self[max_displacements - np.maximum.reduceat(step_lengths, starts) >= pixels]

    def get_keypoints(self, frame: int) -> tuple[IndexArray, Keypoints]:
        """Return the trains observed in `frame`, and their keypoints with the trains' mean descriptors."""
        rows = slice(*np.searchsorted(self.frame, [frame, frame + 1]))
        trains = self.train[rows]
        return trains, Keypoints(self.position[rows], self.axis[rows], self.descriptors[trains])

    def views(self, label: Hashable = None, *, points: int = 30) -> Views:
        """Convert the most frequently observed trains to one landmark view per frame.

        Parameters
        ----------
        label : hashable, optional
            The object label of every view.
        points : int
            Number of trains.

        Returns
        -------
        Views
            Coordinates of shape (num_frames, points, 2), with NaN where a train was not observed.
        """
        order = np.argsort(-np.bincount(self.train, minlength=len(self)), kind="stable")
        first_rows = np.unique(self.train, return_index=True)[1][order]
        # SIFT returns a position twice if it has two orientations. Keep one train for each.
        starts = np.column_stack([convert_to_xy(self.position[first_rows]), self.frame[first_rows]])
        order = order[find_first_occurrences(starts, axis=0)]
        if len(order) < validation.validate_count(points, "points", validation.MIN_POINTS):
            raise ValueError(f"points={points} exceeds the number of distinct trains, {len(order)}.")
        selected, coordinates = self[order[:points]], np.full((self.num_frames, points, 2), np.nan)
        coordinates[selected.frame, selected.train] = convert_to_xy(selected.position)
        return record(coordinates, None if label is None else [label] * self.num_frames)


def track(video: Video, *, min_length: int = 2, max_step: float = 0.1) -> Tracks:
    """Track SIFT keypoints through a video.

    A keypoint extends a train if the two are mutual nearest neighbors in descriptor and position, the
    change in size and orientation is small, and neighboring keypoints move coherently.

    Parameters
    ----------
    video : path, Images or iterable of array_like
        A video file, a directory of frames, or a sequence of images.
    min_length : int
        Minimum number of observations per train.
    max_step : float
        Maximum displacement between observations, as a fraction of the frame's longer side.

    Returns
    -------
    Tracks
        The trains, in order of first appearance.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.appearance import track
    >>> image = np.random.default_rng(0).random((16, 20)).repeat(4, 0).repeat(4, 1)
    >>> track([image[:, left : left + 64] for left in (0, 2, 4)]).num_frames
    3
    """
    min_length = validation.validate_count(min_length, "min_length")
    max_step = validation.validate_positive(max_step, "max_step")
    # The latest keypoint of each active train, with the sum of the train's descriptors.
    active = Keypoints(np.zeros(0, complex), np.zeros(0, complex), np.zeros((0, 128), np.float32))
    active_trains, last_frames, train_count = np.zeros(0, int), np.zeros(0, int), 0
    observations, finished = [], []
    for frame, (keypoints, frame_size) in enumerate(_detect_frame_keypoints(video)):
        active_rows, matched_rows = _link_keypoints(active, keypoints, max_step * frame_size)
        trains = np.zeros(len(keypoints.positions), int)
        new_rows = np.setdiff1d(np.arange(len(trains)), matched_rows)
        trains[matched_rows], trains[new_rows] = (
            active_trains[active_rows],
            train_count + np.arange(len(new_rows)),
        )
        train_count, last_frames[active_rows] = train_count + len(new_rows), frame
        descriptor_sums = active.descriptors[active_rows] + keypoints.descriptors[matched_rows]
        put_rows(
            active, active_rows, take_rows(keypoints, matched_rows)._replace(descriptors=descriptor_sums)
        )
        observations.append((trains, np.full(len(trains), frame), keypoints.positions, keypoints.axes))
        is_active = last_frames > frame - _MAX_FRAME_GAP
        finished.append((active_trains[~is_active], last_frames[~is_active], active.descriptors[~is_active]))
        active = concatenate_rows([take_rows(active, is_active), take_rows(keypoints, new_rows)])
        active_trains = np.append(active_trains[is_active], trains[new_rows])
        last_frames = np.append(last_frames[is_active], np.full(len(new_rows), frame))
    if len(observations) < min_length:
        raise ValueError(f"video has {len(observations)} frames, fewer than min_length={min_length}.")
    finished.append((active_trains, last_frames, active.descriptors))
    finished_trains, last_frames, descriptors = concatenate_rows(finished)
    (trains, frames, positions, axes), order = concatenate_rows(observations), finished_trains.argsort()
    tracks = Tracks(
        descriptors=normalize_l2(descriptors[order], 1),
        first=frames[np.unique(trains, return_index=True)[1]],
        last=last_frames[order],
        train=trains,
        frame=frames,
        position=positions,
        axis=axes,
        num_frames=len(observations),
    )
    return tracks[np.bincount(trains) >= min_length]


def _detect_frame_keypoints(video: Video) -> Iterator[tuple[Keypoints, int]]:
    """Yield the keypoints and the longer side of each frame of `video`, decoding in batches."""

    def process_frame(image: Image) -> tuple[Keypoints, int]:
        return detect_keypoints(image, _CONTRAST_THRESHOLD), max(image.shape[:2])

    if isinstance(video, str | PathLike):
        video = read_frames(video)
    if not isinstance(video := video.images if isinstance(video, Images) else video, Iterable):
        raise ValueError(f"video must be a path or a sequence of images, not a {type(video).__name__}.")
    frames = (convert_image(frame, f"frame {index}") for index, frame in enumerate(video))
    while batch := list(islice(frames, _FRAME_BATCH_SIZE)):
        yield from map_threads(process_frame, batch)


def _link_keypoints(
    active: Keypoints, keypoints: Keypoints, max_step: float
) -> tuple[IndexArray, IndexArray]:
    """Return the indices of the `active` trains and of the `keypoints` that extend them."""
    distances = compute_descriptor_distances(normalize_l2(active.descriptors, 1), keypoints.descriptors)
    rows, columns = np.nonzero(distances < _MAX_DESCRIPTOR_DISTANCE)
    relative_steps = np.abs(keypoints.positions[columns] - active.positions[rows]) / max_step
    axis_changes = np.abs(np.log(keypoints.axes[columns] / active.axes[rows]))
    order = np.argsort(distances[rows, columns] + 0.3 * relative_steps, kind="stable")
    order = order[(relative_steps[order] < 1) & (axis_changes[order] < 0.6)]
    mutual = order[
        np.intersect1d(find_first_occurrences(rows[order]), find_first_occurrences(columns[order]))
    ]
    rows, columns = rows[mutual], columns[mutual]
    is_coherent = _find_coherent_steps(active.positions[rows], keypoints.positions[columns])
    return rows[is_coherent], columns[is_coherent]


def _find_coherent_steps(starts: ComplexArray, ends: ComplexArray) -> BoolArray:
    """Mark the steps from `starts` to `ends` that are short, or that two neighboring steps resemble.

    The other steps are mismatches within a repeated pattern.
    """
    if len(starts) <= _NEIGHBOR_COUNT:
        return np.ones(len(starts), bool)
    steps, points = ends - starts, convert_to_xy(starts)
    distances, neighbors = KDTree(points).query(points, _NEIGHBOR_COUNT + 1)
    is_similar = (np.abs(steps[neighbors] - steps[:, None]) < 1 + 0.4 * np.abs(steps[:, None])) & (
        distances > 0
    )
    return (np.abs(steps) < 3) | (is_similar.sum(1) >= 2)
