"""Train/test splits of public landmark data sets, which are read from the directory `BAYESVIEW_DATA`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.io import loadmat
from scipy.spatial.transform import Rotation

import bayesview as bv
from bayesview.backend.types import FloatArray, IndexArray

TRACK_DATASETS = ("hotel", "dinosaur", "hopkins")
_MISSING_MAGNITUDE = 1998  # The 3D landmark files mark a missing coordinate by this absolute value.


class Split(NamedTuple):
    """Stored views and targets, with the index of each one's object."""

    views: FloatArray  # (stored views, points, 2)
    labels: IndexArray  # (stored views,)
    targets: FloatArray  # (targets, points, 2)
    truth: IndexArray  # (targets,)


def get_data_directory() -> Path:
    """Return the data directory, from the environment variable `BAYESVIEW_DATA`."""
    return Path(os.environ["BAYESVIEW_DATA"])


def iter_rigid_bodies(dataset_name: str) -> Iterator[FloatArray]:
    """Yield the complete tracks (frames, points, 2) of each rigid body in `dataset_name` with at least 20."""
    if dataset_name == "hotel":
        path = get_data_directory() / "hotel_klt_tracks/tracks.mat"
        bodies = [bv.read_views(path, variable="track_x+track_y[point,view]").coords]
    elif dataset_name == "dinosaur":
        table = np.loadtxt(get_data_directory() / "oxford_dinosaur/rotdino.M_inliers.txt")
        tracks = np.where(table == 0, np.nan, table).reshape(36, 2, -1).mT
        bodies = [tracks[start : start + 7] for start in range(30)]
    else:
        paths = sorted((get_data_directory() / "hopkins155").glob("*_truth.mat"))
        sequences = [(bv.read_views(path).coords, loadmat(path)["s"].ravel()) for path in paths]
        bodies = [
            tracks[:, body_ids == body_id]
            for tracks, body_ids in sequences
            for body_id in np.unique(body_ids)
        ]
    complete_tracks = (tracks[:, ~np.isnan(tracks).any((0, 2))] for tracks in bodies)
    return (tracks for tracks in complete_tracks if tracks.shape[1] >= 20)


def sample_confusable_split(
    tracks: FloatArray,
    early_frames: bool,
    rng: np.random.Generator,
    object_count: int = 8,
    targets_per_object: int = 4,
) -> Split:
    """Sample objects of 6 to 10 points from `tracks` (frames, points, 2), which differ in one point.

    Stores the first, middle and last frames of the sequence or, if `early_frames`, of its first fifth.
    """
    shared_count = rng.integers(5, 10)
    shared_points, other_points = np.split(rng.permutation(tracks.shape[1]), [shared_count])
    object_tracks = np.stack([tracks[:, [*shared_points, point]] for point in other_points[:object_count]])
    last_stored = max((len(tracks) - 1) // 5, 2) if early_frames else len(tracks) - 1
    stored_frames = [0, last_stored // 2, last_stored]
    held_out_frames = np.setdiff1d(np.arange(last_stored if early_frames else 0, len(tracks)), stored_frames)
    target_frames = np.stack(
        [rng.choice(held_out_frames, targets_per_object, replace=False) for _ in object_tracks]
    )
    labels = np.arange(object_count)
    return Split(
        np.concatenate(object_tracks[:, stored_frames]),
        labels.repeat(3),
        np.concatenate(object_tracks[labels[:, None], target_frames]),
        labels.repeat(targets_per_object),
    )


def load_fly_split(store_first_half: bool = True) -> Split:
    """Split the recording of two flies in half. The stored half is the first if `store_first_half`."""
    views = bv.read_views(get_data_directory() / "formats/sleap/centered_pair_predictions.analysis.csv")
    track_names, frame_counts = np.unique(views.labels, return_counts=True)
    views = views[np.isin(views.labels, track_names[frame_counts > 50])]
    is_stored = (views.ids.astype(int) < 50) == store_first_half
    labels = np.unique(views.labels, return_inverse=True)[1]
    return Split(views.coords[is_stored], labels[is_stored], views.coords[~is_stored], labels[~is_stored])


def load_shapes(dataset_name: str) -> FloatArray:
    """Load the shapes (individuals, points, 3) of `dataset_name`, "mouse_skulls" or "brains"."""
    shapes = bv.read_shapes(get_data_directory() / f"landmarks3d/{dataset_name}.csv").coords
    return np.where(np.abs(shapes) == _MISSING_MAGNITUDE, np.nan, shapes)


def render_split(
    shapes: FloatArray, noise: float, rng: np.random.Generator, targets_per_object: int = 2
) -> Split:
    """Render two stored views and `targets_per_object` targets of each of `shapes`, in uniform poses."""
    rotations = Rotation.random(len(shapes) * (2 + targets_per_object), rng=rng)
    cameras = rotations.as_matrix()[:, :2].reshape(len(shapes), -1, 2, 3)
    views = shapes[:, None] @ cameras.mT
    views += noise * rng.standard_normal(views.shape)
    labels = np.arange(len(shapes))
    return Split(
        np.concatenate(views[:, :2]),
        labels.repeat(2),
        np.concatenate(views[:, 2:]),
        labels.repeat(targets_per_object),
    )
