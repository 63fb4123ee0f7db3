"""The generalized Hough transform: keypoint matches vote for a stored view and its pose."""

from itertools import product

import numpy as np

from bayesview.appearance.keypoints import Keypoints, convert_to_xy
from bayesview.backend.trees import concatenate_rows
from bayesview.backend.types import FloatArray, IndexArray

BINS_PER_MATCH = 16
_BIN_OFFSETS = np.array(list(product((0, 1), repeat=4)))  # (BINS_PER_MATCH, 4): rotation, scale, x, y


class KeypointIndex:
    """The concatenated keypoints of all stored views, and the center and extent of each view's outline."""

    def __init__(self, keypoints: list[Keypoints], outlines: list[FloatArray]) -> None:
        self.keypoints = concatenate_rows(keypoints)
        self.view_indices = np.repeat(np.arange(len(keypoints)), [len(view.positions) for view in keypoints])
        self.centers = np.array([outline.mean(0) @ [1, 1j] for outline in outlines])
        self.extents = np.array([np.ptp(outline, axis=0).max() + 1 for outline in outlines])

    def compute_bins(self, queries: Keypoints, stored_indices: IndexArray) -> tuple[IndexArray, IndexArray]:
        """Return the bins (matches, 16) of `queries` matched to `stored_indices`, and the view of each bin.

        A bin spans 30 degrees, one octave, and a quarter of the object's extent in x and y. A match votes
        for the two nearest bins in each dimension.
        """
        views, stored_positions = self.view_indices[stored_indices], self.keypoints.positions[stored_indices]
        scale_rotations = queries.axes / self.keypoints.axes[stored_indices]
        centers = queries.positions + scale_rotations * (self.centers[views] - stored_positions)
        rotation_bins = (np.floor(np.angle(scale_rotations) * 6 / np.pi)[:, None] + _BIN_OFFSETS[:, 0]) % 12
        octaves = np.floor(np.log2(np.abs(scale_rotations)))[:, None] + _BIN_OFFSETS[:, 1]
        cell_sizes = 0.25 * self.extents[views, None] * 2**octaves
        cells = np.floor(convert_to_xy(centers[:, None] / cell_sizes)) + _BIN_OFFSETS[:, 2:]
        indices = np.broadcast_arrays(
            views[:, None], rotation_bins, octaves % 32, *np.moveaxis(cells % 4096, -1, 0)
        )
        shape = (len(self.extents), 12, 32, 4096, 4096)
        keys, bins = np.unique(
            np.ravel_multi_index(tuple(np.array(indices, int)), shape), return_inverse=True
        )
        return bins.reshape(-1, BINS_PER_MATCH), np.unravel_index(keys, shape)[0]
