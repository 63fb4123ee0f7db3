"""The Laplace approximation to the posterior of each object's poses x and shape.

    log P(views) = log p(views, mode) + log det(curvature / (2 pi))^(-1/2)

It is fast and approximate: it serves to learn a world and to detect outliers, never to score a target.
"""

from typing import NamedTuple

import jax
import numpy as np

from bayesview.backend.batching import split_range
from bayesview.backend.threads import map_threads
from bayesview.backend.trees import concatenate_rows, move_batch_first, move_batch_last, take_rows
from bayesview.backend.types import FloatArray
from bayesview.density import gaussian
from bayesview.density.latents import LatentLayout, ViewProblem, encode_cameras
from bayesview.inference import tuning
from bayesview.inference.modes import search
from bayesview.inference.modes.linearization import PoseHypothesis, linearize_poses
from bayesview.inference.modes.pose_optimizer import optimize_poses
from bayesview.inference.modes.search import InitialPoses


class LaplaceFit(NamedTuple):
    """The approximation for each problem. Every array has a leading axis of problems."""

    cameras: FloatArray  # (r, 2, 3), times the sizes
    log_evidence: FloatArray
    shape: FloatArray  # (3, k)
    point_covariances: FloatArray  # (3, 3, k): the block-diagonal part of the shape's covariance
    loadings: FloatArray  # (3, n, k): the factor of its low-rank part
    direction_variances: FloatArray  # (r,): summed over both tangent axes
    log_size_variances: FloatArray  # (r,)
    squares: FloatArray  # (r, k): each point's squared residual over its noise variance
    degrees_of_freedom: FloatArray  # (r, k): the expectation of `squares`, from 0 to 2
    deletion_scores: FloatArray  # (r, k): each point's squared standardized leave-one-out residual


def find_best_cameras(
    layout: LatentLayout,
    problem: ViewProblem,
    seed: int,
    cameras: FloatArray | None = None,
    marginal: bool = True,
    compiled: bool = True,
    start_count: int = tuning.LAPLACE_START_COUNT,
) -> FloatArray:
    """Return the cameras (problems, r, 2, 3) of the highest mode, with any `cameras` as an extra start."""
    extra_starts = None if cameras is None else InitialPoses.from_cameras(cameras[:, None], problem)
    budget = start_count, tuning.LAPLACE_SEARCH_STEPS
    optima = search.search_modes(layout, problem, *budget, seed, extra_starts, marginal, compiled)
    return search.select_optima(layout, problem, optima, np.arange(1)).cameras[:, 0]


def fit_laplace(
    layout: LatentLayout, problem: ViewProblem, cameras: FloatArray, max_steps: int, marginal: bool = True
) -> LaplaceFit:
    """Return the approximation after up to `max_steps` optimizer steps from `cameras` (problems, r, 2, 3)."""
    index, points = np.arange(len(cameras)), encode_cameras(layout, cameras, problem.belief.alignment)
    start = PoseHypothesis(points, np.full(len(index), -1), 1.0 * problem.weights.any(-1))
    if max_steps:
        start = optimize_poses(layout, problem, index, start, max_steps, marginal).hypothesis

    def fit_batch(rows: slice) -> LaplaceFit:
        batch = jax.tree.map(np.ascontiguousarray, move_batch_last(take_rows((start, problem), rows)))
        return move_batch_first(_compute_fit(layout, *batch))

    batch_size = tuning.LAPLACE_BATCH_ELEMENTS // (problem.weights[0].size * layout.num_views)
    return concatenate_rows(map_threads(fit_batch, split_range(len(cameras), batch_size)))


def _compute_fit(layout: LatentLayout, hypothesis: PoseHypothesis, data: ViewProblem) -> LaplaceFit:
    """Return the approximation at `hypothesis`, with the batch axis last."""
    linear = linearize_poses(layout, True, hypothesis, data)
    normal, cameras, weights = linear.normal, linear.poses.cameras, linear.poses.weights
    inverse, cross_block, jacobian, curvature = move_batch_first(
        (linear.inverse_tril, linear.whitened_cross, linear.pose_jacobian, linear.quadratic.curvature)
    )

    # factor' factor is the posterior covariance of the globals, and then of the rotations and log sizes.
    curvature_tril, split = gaussian.compute_cholesky(curvature), inverse.shape[1]
    pose_factor = np.linalg.solve(curvature_tril, jacobian.mT)
    rows = [inverse, 0 * cross_block], [-pose_factor @ cross_block.mT @ inverse, pose_factor]
    factor = np.ascontiguousarray(move_batch_last(np.block(list(map(list, rows)))))
    coupling = [
        np.concatenate([a[:-1], b]) for a, b in zip(normal.coupling, linear.motion_coupling, strict=True)
    ]
    loadings = np.ascontiguousarray(gaussian.compute_loadings(normal.whitener, coupling, factor))
    point_covariances = gaussian.invert_precisions(normal.precision)

    view_factor = factor[:, split:].reshape(len(factor), layout.num_views, 4, -1)
    image_factor = np.einsum("ria...,amk...->rimk...", cameras, loadings)
    image_factor += np.einsum("rick...,mrc...->rimk...", linear.motions, view_factor)
    if not layout.known_position:
        positions = factor[:, split - 2 * layout.num_views : split].swapaxes(0, 1)
        image_factor += positions.reshape(layout.num_views, 2, len(factor), 1, -1)
    # The residual's covariance [[a, b], [b, c]] is the noise's minus that of the fitted projection.
    image_covariances = np.einsum("rimk...,rjmk...->ijrk...", image_factor, image_factor)
    image_covariances += np.einsum("arik...,arjk...->ijrk...", normal.loads, normal.loads)
    (a, b), (_, c) = np.eye(2)[..., None, None, None] - weights * image_covariances
    x, y = linear.residuals.swapaxes(0, 1) * np.sqrt(weights)
    degrees_of_freedom, ridge = (weights > 0) * np.maximum(a + c, 0), tuning.LEVERAGE_RIDGE
    a, c = a + ridge, c + ridge

    rotations = view_factor[:, :, :3]
    log_volume = np.log(np.sqrt(2 * np.pi) / curvature_tril.diagonal(0, 1, 2)).sum(1)
    return LaplaceFit(
        cameras,
        linear.quadratic.log_density + log_volume,
        linear.shape,
        point_covariances,
        loadings,
        (rotations**2).sum((0, 2)) - ((rotations * linear.poses.directions).sum(2) ** 2).sum(0),
        (view_factor[:, :, -1] ** 2).sum(0),
        x**2 + y**2,
        degrees_of_freedom,
        (c * x**2 - 2 * b * x * y + a * y**2) / np.maximum(a * c - b**2, ridge**2),
    )
