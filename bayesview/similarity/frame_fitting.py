"""Optimization of a frame, given embedded views that are grouped by object.

In the true frame, the measurement matrix of each object has rank 3 plus noise. `optimize_frames` minimizes
sum_objects |W(frame) - rank3(W(frame))|^2 by alternating projections, and `refine_frame` maximizes the
evidence of rigid Gaussian shapes by stochastic EM.

Frames are `Isometry` records with a leading batch axis. They map to d / 2 rows of (x, y). The first
`row_count` rows are contrasts of the points, and any further row holds the views' translations.
"""

from typing import NamedTuple

import numpy as np

from bayesview.backend.trees import concatenate_rows, put_rows, take_rows
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.density.gram import build_measurement_matrix, draw_shapes
from bayesview.inference.integrate import sphere
from bayesview.inference.modes import bundle_adjustment
from bayesview.similarity.frames import Isometry, compute_polar_factor

NEGLIGIBLE_NOISE = 1e-4
"""Views count as noiseless below this ratio of their noise to their standard deviation."""

_MOMENTUM = 0.85
_EM_ITERATIONS, _EM_BURN_IN = 60, 25
_EM_VIEW_DRAWS = 1500  # Gibbs chains are replicated until each iteration samples about this many poses.


class GroupedVectors(NamedTuple):
    """Embedded views by object, padded with zeros to one number of views."""

    vectors: FloatArray  # (objects, r, d)
    mask: FloatArray  # (objects, r): 1 for a view, 0 for padding

    def map_to_views(self, frames: Isometry) -> FloatArray:
        """Return the views (frames, objects, r, d / 2, 2) in each of `frames`."""
        flat = self.vectors.reshape(-1, self.vectors.shape[-1]) @ frames.axes + frames.offset[:, None]
        return (flat * self.mask.reshape(-1, 1)).reshape(len(flat), *self.mask.shape, -1, 2)

    def fit_frames(self, views: FloatArray) -> Isometry:
        """Return the frames that best reproduce `views`, by solving the orthogonal Procrustes problem."""
        flat = views.reshape(len(views), self.mask.size, -1)
        axes = compute_polar_factor(self.vectors.reshape(self.mask.size, -1).T @ flat)
        return Isometry(axes, flat.sum(1) / self.mask.sum())

    def count_constraints(self, row_count: int) -> float:
        """Return the number of constraints that rank 3 imposes on views of `row_count` contrasts."""
        return float((row_count - 3) * (2 * self.mask.sum(1) - 3).sum())


def group_vectors(
    vectors: FloatArray, class_indices: IndexArray, rng: np.random.Generator, max_objects: int, max_views: int
) -> tuple[GroupedVectors, FloatArray]:
    """Return a centered random sample of the objects that have multiple `vectors`, and the sample's mean."""
    groups = np.split(np.argsort(class_indices, kind="stable"), np.cumsum(np.bincount(class_indices))[:-1])
    groups = [rng.permutation(group)[:max_views] for group in groups if len(group) > 1]
    groups = [groups[index] for index in rng.permutation(len(groups))[:max_objects]]
    mask = np.arange(max(map(len, groups))) < np.array([len(group) for group in groups])[:, None]
    sample, padded = vectors[np.concatenate(groups)], np.zeros((*mask.shape, vectors.shape[1]))
    padded[mask] = sample - sample.mean(0)
    return GroupedVectors(padded, mask.astype(float)), sample.mean(0)


def count_unknowns(dimension: int, row_count: int) -> int:
    """Return the parameter count of an isometry in `dimension`, less rotations that affect no decision."""
    translation_count = dimension - 2 * row_count
    invariance_count = row_count * (row_count - 1) // 2 + 1 + translation_count // 2
    return dimension * (dimension - 1) // 2 + 2 * row_count - invariance_count


def compute_residual_scatter(groups: GroupedVectors, frames: Isometry, row_count: int) -> FloatArray:
    """Return the scatter matrices (frames, row_count, row_count) of the residuals from the rank-3 fits."""
    matrix = build_measurement_matrix(groups.map_to_views(frames)[..., :row_count, :])
    residuals = matrix @ np.linalg.eigh(matrix.mT @ matrix)[1][..., :-3]
    return np.einsum("foic,fojc->fij", residuals, residuals, optimize=True)


def estimate_noise(groups: GroupedVectors, frames: Isometry, row_count: int) -> FloatArray:
    """Return the standard deviation of the noise that each of `frames` implies."""
    sum_squares = np.trace(compute_residual_scatter(groups, frames, row_count), axis1=1, axis2=2)
    unknown_count = count_unknowns(frames.axes.shape[1], row_count)
    return np.sqrt(sum_squares / (groups.count_constraints(row_count) - unknown_count))


def optimize_frames(groups: GroupedVectors, frames: Isometry, row_count: int) -> Isometry:
    """Optimize each of `frames`, with restarts against the usual local minimum: one reflected contrast."""
    frames = _alternate_projections(groups, frames, row_count, 150)
    dimension = frames.offset.shape[1]
    for reflection in ([[1, 0], [0, -1]], [[0, 1], [1, 0]]):
        worst_contrast = np.linalg.eigh(compute_residual_scatter(groups, frames, row_count))[1][..., -1:]
        worst_contrast = np.pad(worst_contrast, ((0, 0), (0, dimension // 2 - row_count), (0, 0)))
        transform = np.eye(dimension) + np.kron(worst_contrast @ worst_contrast.mT, reflection - np.eye(2))
        reflected = Isometry(frames.axes @ transform, 0 * frames.offset)
        candidates = _alternate_projections(groups, reflected, row_count, 60)
        is_better = estimate_noise(groups, candidates, row_count) < estimate_noise(groups, frames, row_count)
        put_rows(frames, is_better, take_rows(candidates, is_better))
    return _alternate_projections(groups, frames, row_count, 60)


def converge_frame(groups: GroupedVectors, frame: Isometry, row_count: int) -> Isometry:
    """Optimize one `frame` until the residual stops decreasing: for noiseless views, to rounding error."""
    noise = np.inf
    for _ in range(40):
        frame = _alternate_projections(groups, frame, row_count, 60)
        previous_noise, noise = noise, estimate_noise(groups, frame, row_count)[0]
        if noise > 0.995 * previous_noise:
            break
    return frame


def refine_frame(
    groups: GroupedVectors, frame: Isometry, row_count: int, rng: np.random.Generator
) -> tuple[Isometry, float]:
    """Maximize the evidence over `frame` by stochastic EM. Return the result and the noise."""
    noise = float(estimate_noise(groups, frame, row_count)[0])
    if noise < NEGLIGIBLE_NOISE * groups.vectors.std():
        return frame, noise
    standardized = groups.map_to_views(frame)[0][..., :row_count, :] / noise
    gain = float(np.sqrt(max((standardized**2).sum() / (2 * row_count * groups.mask.sum()) - 1, 1)))
    shapes = np.empty((len(standardized), row_count, 3))
    for view_count in np.unique(view_counts := groups.mask.sum(1).astype(int)):
        selected = view_counts == view_count
        shapes[selected] = bundle_adjustment.reconstruct_shapes(
            standardized[selected, :view_count], np.full(view_count, gain), 1.0, 0
        ).shape
    shapes = np.tile(shapes, (max(_EM_VIEW_DRAWS // groups.mask.size, 1), 1, 1, 1))
    mask, iterates = groups.mask[..., None, None], []
    for _ in range(_EM_ITERATIONS):
        views = groups.map_to_views(frame)[0]
        standardized = views[..., :row_count, :] / noise
        principal_frames = sphere.compute_principal_frame(gain * shapes[:, :, None])
        cameras = gain * mask * sphere.draw_cameras(principal_frames, standardized, np.inf, rng)[1]
        information, precision = (standardized @ cameras).sum(2), np.eye(3) + (cameras.mT @ cameras).sum(2)
        shapes = draw_shapes(rng, information, precision)
        mean_shapes = np.linalg.solve(precision, information.mT).mT
        views[..., :row_count, :] = noise * (mean_shapes[:, :, None] @ cameras.mT).mean(0)
        frame = groups.fit_frames(views[None])
        iterates.append(frame)
    axes, offset = concatenate_rows(iterates[_EM_BURN_IN:])
    return Isometry(compute_polar_factor(axes.mean(0))[None], offset.mean(0)[None]), noise


def _alternate_projections(
    groups: GroupedVectors, frames: Isometry, row_count: int, iteration_count: int
) -> Isometry:
    """Alternate a rank-3 fit of the first `row_count` rows with a fit of `frames` to it, with momentum."""
    previous, basis = frames, None
    for _ in range(iteration_count):
        extrapolated = frames._replace(axes=frames.axes + _MOMENTUM * (frames.axes - previous.axes))
        views = groups.map_to_views(extrapolated)
        matrix = build_measurement_matrix(views[..., :row_count, :])
        # The leading subspace changes slowly, so one step of subspace iteration tracks it.
        basis = (
            np.linalg.svd(matrix, full_matrices=False)[0][..., :3]
            if basis is None
            else _orthonormalize_columns(matrix @ (matrix.mT @ basis))
        )
        low_rank = basis @ (basis.mT @ matrix)
        views[..., :row_count, :] = low_rank.reshape(*matrix.shape[:-1], -1, 2).swapaxes(-3, -2)
        previous, frames = frames, groups.fit_frames(views)
    return frames


def _orthonormalize_columns(matrices: FloatArray) -> FloatArray:
    """Apply Gram-Schmidt to `matrices`. For many small matrices it is much faster than a batched QR."""
    basis: list[FloatArray] = []
    for column in np.moveaxis(matrices, -1, 0):
        for basis_vector in basis:
            column = column - basis_vector * np.einsum("...i,...i", column, basis_vector)[..., None]
        basis.append(column / np.sqrt(np.einsum("...i,...i", column, column) + 1e-300)[..., None])
    return np.stack(basis, -1)
