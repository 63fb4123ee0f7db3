"""The frame of an embedding: the isometry from embedded vectors to views, and its fit to anchors."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import null_space

from bayesview import validation
from bayesview.backend.types import FloatArray
from bayesview.similarity.embedding import DistanceError, Embedding


class UndeterminedFrameError(DistanceError):
    """The distances, labels and anchors given so far do not determine the frame."""


class Isometry(NamedTuple):
    """view = vector @ axes + offset, with the view's coordinates flattened."""

    axes: FloatArray  # (d, 2k), with orthonormal rows
    offset: FloatArray  # (2k,)

    def map_to_views(self, vectors: FloatArray) -> FloatArray:
        """Return the views (n, k, 2) of `vectors` (n, d)."""
        return (vectors @ self.axes + self.offset).reshape(len(vectors), -1, 2)

    def compute_null_directions(self, known_position: bool) -> FloatArray:
        """Return an orthonormal basis (u, 2k) of the directions orthogonal to the span of the stored views.

        Translations are excluded if the stored views share one centroid and `known_position` is false,
        since they then carry no evidence.
        """
        translations = np.tile(np.eye(2), len(self.offset) // 2) / np.sqrt(len(self.offset) / 2)
        is_centered = not known_position and np.abs(self.axes @ translations.T).max(initial=0) < 0.02
        return null_space(np.concatenate([self.axes, translations]) if is_centered else self.axes).T


def compute_polar_factor(matrix: FloatArray) -> FloatArray:
    """Return the matrices (..., d, D) with orthonormal rows that are nearest to `matrix`."""
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return left @ right


def validate_anchors(anchors: ArrayLike, view_count: int) -> FloatArray:
    """Return `anchors` as an array (view_count, k, 2), with NaN for unknown coordinates."""
    anchors = validation.validate_points(anchors, "anchors", allow_missing=True)
    if len(anchors) != view_count:
        raise ValueError(
            f"anchors must have one entry, NaN if unknown, for each of {view_count} views, "
            f"not {len(anchors)}."
        )
    return anchors


def fit_frame_to_anchors(embedding: Embedding, anchors: FloatArray) -> Isometry:
    """Return the isometry that best maps `embedding` to the known coordinates in `anchors` (n, k, 2)."""
    vectors, coordinates = embedding.vectors, anchors.reshape(len(anchors), -1)
    dimension = vectors.shape[1]
    # Coordinates that are known in the same views share a mask, and are fitted together.
    masks, mask_indices = np.unique(~np.isnan(coordinates), axis=1, return_inverse=True)
    axes = np.empty((dimension, coordinates.shape[1]))
    for mask_index, is_known in enumerate(masks.T):
        centered = vectors[is_known] - vectors[is_known].sum(0) / max(is_known.sum(), 1)
        rank = np.linalg.matrix_rank(centered, tol=1e-7 * embedding.rms_distance) if centered.size else 0
        if rank < dimension or not is_known.any():
            raise UndeterminedFrameError(
                f"The anchors do not determine the frame. The stored views span {dimension} dimensions, so "
                f"every coordinate must be known in {dimension + 1} affinely independent views; one is "
                f"known in {min(rank + 1, is_known.sum())}."
            )
        columns = mask_indices.ravel() == mask_index
        values = coordinates[is_known][:, columns]
        values = values - values.mean(0)
        # With a single mask, the orthogonal Procrustes solution is the least-squares one.
        axes[:, columns] = (
            centered.T @ values if masks.shape[1] == 1 else np.linalg.lstsq(centered, values)[0]
        )
    axes = compute_polar_factor(axes)
    differences = coordinates - vectors @ axes
    offset = np.nanmean(differences, 0)
    residuals = np.sqrt(np.nansum((differences - offset) ** 2, 1))
    tolerance = (
        0.02 * embedding.rms_distance
        + 4 * np.sqrt(dimension) * embedding.misfit
        + 1e-12 * np.abs(offset).max()
    )
    if residuals.max() > tolerance:
        raise DistanceError(
            f"The anchors contradict the distances: anchors[{residuals.argmax()}] has a residual of "
            f"{residuals.max():.3g}, above the tolerance of {tolerance:.3g}. Check that the anchors have "
            "the order and unit of the distances."
        )
    return Isometry(axes, offset)
