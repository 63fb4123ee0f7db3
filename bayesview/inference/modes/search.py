"""Multi-start search for the local maxima of log p(views, x) over the poses x, in a rich world.

Starts come from resection against the prior mean, and from factorization with the missing points imputed.
Each mode gets the Laplace approximation N(x; mode, curvature^-1).
"""

from typing import NamedTuple, Self, TypeVar

import jax
import numpy as np

from bayesview.backend.trees import move_batch_last, take_rows
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.density import latents
from bayesview.density.gaussian import compute_cholesky, compute_point_variances
from bayesview.density.latents import LatentLayout, ViewProblem
from bayesview.geometry.factorizations import invert_lower
from bayesview.inference import tuning
from bayesview.inference.modes import starts
from bayesview.inference.modes.linearization import PoseHypothesis
from bayesview.inference.modes.newton import Mode
from bayesview.inference.modes.pose_optimizer import PoseIterate, optimize_poses
from bayesview.inference.modes.resection import resect_view

T = TypeVar("T")


class InitialPoses(NamedTuple):
    """Starting cameras for each problem, with the outlier assignments of a `PoseHypothesis`."""

    cameras: FloatArray  # (problems, starts, r, 2, 3), times the sizes
    outlier_index: IndexArray  # (problems, starts)
    inlier_mask: FloatArray  # (problems, starts, r)

    @classmethod
    def from_cameras(cls, cameras: FloatArray, problem: ViewProblem) -> Self:
        """Return starts at `cameras` with no outliers."""
        inlier_mask = np.broadcast_to(problem.weights.any(-1)[:, None], cameras.shape[:3]).astype(float)
        return cls(cameras, np.full(cameras.shape[:2], -1), inlier_mask)


def _concatenate_starts(*trees: T) -> T:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, 1), *trees)


def optimize_starts(
    layout: LatentLayout,
    problem: ViewProblem,
    initial: InitialPoses,
    max_steps: int,
    marginal: bool = True,
    compiled: bool = True,
) -> PoseIterate:
    """Return the optima (problems, starts, ...) that `optimize_poses` reaches from `initial`."""
    problem_count, start_count = axes = initial.cameras.shape[:2]
    points = latents.encode_cameras(layout, initial.cameras, problem.belief.alignment[:, None])
    start = take_rows(PoseHypothesis(points, *initial[1:]), tuple(np.indices(axes).reshape(2, -1)))
    problem_index = np.repeat(np.arange(problem_count), start_count)
    optima = optimize_poses(layout, problem, problem_index, start, max_steps, marginal, compiled)
    return jax.tree.map(lambda leaf: leaf.reshape(*axes, *leaf.shape[1:]), optima)


def select_optima(
    layout: LatentLayout, problem: ViewProblem, optima: PoseIterate, ranks: IndexArray
) -> InitialPoses:
    """Return the cameras of each problem's `optima` with these `ranks`, where rank 0 has the least cost."""
    order = np.argsort(optima.cost, axis=1, kind="stable")[:, ranks]
    points, *outliers = take_rows(optima.hypothesis, (np.arange(len(order))[:, None], order))
    data = jax.tree.map(lambda leaf: leaf[..., None, :], move_batch_last(problem))
    cameras = latents.decode_poses(layout, points.T, data).cameras
    return InitialPoses(np.moveaxis(cameras, (-1, -2), (0, 1)), *outliers)


def search_modes(
    layout: LatentLayout,
    problem: ViewProblem,
    start_count: int,
    max_steps: int,
    seed: int,
    extra_starts: InitialPoses | None = None,
    marginal: bool = True,
    compiled: bool = True,
) -> PoseIterate:
    """Optimize about `start_count` starts and any `extra_starts`, then as many ambiguities of the best."""
    if layout.num_views == 1:
        initial = generate_resection_starts(layout, problem, start_count)
        return optimize_starts(layout, problem, initial, max_steps, marginal, compiled)
    matrix, sizes = _impute_views(layout, problem)
    factor = starts.factorize_gram(matrix.mT @ matrix)[1]

    cameras = starts.generate_starting_cameras(factor, start_count, seed)
    cameras = _align_to_prior(layout, problem, cameras, matrix, seed)
    initial = InitialPoses.from_cameras(cameras * sizes[:, None, :, None, None], problem)
    initial.inlier_mask[:, ::2, -1] *= not layout.outliers
    if layout.frame != "fixed":
        initial.cameras[:, 1::2] = _resect_each_view(layout, problem, start_count // 2, seed)
    initial = _concatenate_starts(initial, extra_starts) if extra_starts else initial
    optima = optimize_starts(layout, problem, initial, max_steps, marginal, compiled)
    if layout.outliers and (point_count := problem.weights.shape[2]) <= tuning.SEARCH_MAX_SWEPT_POINTS:
        # Which point is the outlier can change all poses, so no score at the current ones ranks the points.
        initial = select_optima(layout, problem, optima, np.zeros(point_count, int))
        initial.outlier_index[:] = np.arange(point_count)
        optima = _concatenate_starts(
            optima, optimize_starts(layout, problem, initial, max_steps, marginal, compiled)
        )

    parent_count = max(start_count // tuning.SEARCH_STARTS_PER_PARENT, 1)
    ranks = np.random.default_rng(seed).integers(parent_count, size=start_count)
    parents = select_optima(layout, problem, optima, ranks)
    sizes = latents.extract_sizes(parents.cameras)[..., None, None]
    cameras = starts.generate_ambiguous_cameras(parents.cameras / sizes, factor, seed)
    initial = parents._replace(cameras=_align_to_prior(layout, problem, cameras, matrix, seed) * sizes)
    return _concatenate_starts(
        optima, optimize_starts(layout, problem, initial, max_steps, marginal, compiled)
    )


def build_modes(optima: PoseIterate) -> Mode:
    """Return the Laplace approximation at each of `optima`."""
    points, curvature = optima.hypothesis.point, optima.quadratic.curvature
    # Reversing the coordinates makes the factor of the inverse lower triangular.
    factor = compute_cholesky(curvature[..., ::-1, ::-1].astype(float))
    scale_tril = invert_lower(factor).mT[..., ::-1, ::-1]
    return Mode(np.nan_to_num(points.astype(float)), scale_tril, optima.log_peak)


def generate_resection_starts(layout: LatentLayout, problem: ViewProblem, count: int) -> InitialPoses:
    """Return starts for problems of one view, by resection against the mean of each belief.

    `count` starts are inliers. If `layout.outliers`, two more allow an unusual size and direction, and two
    more exclude each of the worst-fitting points.
    """
    weights = problem.weights[:, 0]
    weights = weights / (1 + weights * compute_point_variances(problem.belief.shape))
    max_usual = tuning.RESECTION_MAX_SIZE_Z_SCORE * problem.parameters.size_spread

    def build_starts(
        cameras: FloatArray, log_size: FloatArray, is_inlier: bool, index: IndexArray | int = -1
    ) -> InitialPoses:
        scaled = cameras * np.exp(layout.sizes * log_size)[:, None, None, None]
        initial = InitialPoses.from_cameras(scaled[:, :, None], problem)
        initial.inlier_mask[:], initial.outlier_index.T[:] = is_inlier, index
        return initial

    cameras, log_size, deletion_scores = resect_view(problem, weights, count, layout.known_position)
    parts = [build_starts(cameras, log_size.clip(-max_usual, max_usual), True)]
    if not layout.outliers:
        return parts[0]
    parts.append(build_starts(cameras[:, :2], log_size, False))
    for index in np.argsort(-deletion_scores, axis=1, kind="stable").T[: tuning.RESECTION_OUTLIER_COUNT]:
        other_weights = weights * (np.arange(weights.shape[1]) != index[:, None])
        cameras, log_size, _ = resect_view(problem, other_weights, 2, layout.known_position)
        # Under the mixture prior, a start must lie in a narrow inlier mode to find it.
        is_usual = np.abs(log_size) < max_usual + tuning.RESECTION_LOG_SIZE_ERROR
        parts.append(build_starts(cameras, np.where(is_usual, 0, log_size), False, index))
    return _concatenate_starts(*parts)


def _resect_each_view(layout: LatentLayout, problem: ViewProblem, count: int, seed: int) -> FloatArray:
    """Return cameras (problems, count, r, 2, 3): random combinations of each view's two best resections."""
    problem_count, view_count = problem.weights.shape[:2]
    rows = np.arange(problem_count).repeat(view_count)
    views, weights = (x.reshape(-1, 1, *x.shape[2:]) for x in (problem.views, problem.weights))
    singles = ViewProblem(
        take_rows(problem.belief, rows), views, weights, take_rows(problem.parameters, rows)
    )
    cameras = generate_resection_starts(layout._replace(outliers=False), singles, 2).cameras
    choices = np.random.default_rng(seed).integers(2, size=(count, view_count))
    choices[0] = 0
    return cameras.reshape(problem_count, view_count, 2, 2, 3)[:, np.arange(view_count), choices]


def _impute_views(layout: LatentLayout, problem: ViewProblem) -> tuple[FloatArray, FloatArray]:
    """Return the size-normalized views (problems, k, 2r), completed by a rank-3 fit, and their sizes."""
    problem_count, view_count, _, point_count = problem.views.shape
    visible, sizes = problem.weights > 0, np.ones((problem_count, view_count))
    if layout.sizes:
        present, variance = visible.any(-1), problem.parameters.size_spread[:, None] ** 2
        logs = present * np.log((problem.views**2).sum((2, 3)) / np.maximum(visible.sum(-1) - 1, 1) + 1) / 2
        logs -= logs.sum(1, keepdims=True) / np.maximum(present.sum(1, keepdims=True), 1)
        sizes = np.exp(present * logs * variance / (variance + tuning.IMPUTATION_SIZE_VARIANCE / point_count))
    matrix = (problem.views.astype(float) / sizes[..., None, None]).reshape(problem_count, -1, point_count).mT
    is_observed, imputed = np.repeat(visible, 2, 1).mT, matrix
    for shrinkage in () if is_observed.all() else tuning.IMPUTATION_SHRINKAGE_SCHEDULE:
        offset = imputed.mean(1, keepdims=True) * (not layout.known_position)
        centered = imputed - offset
        values, vectors = (x[..., -3:] for x in np.linalg.eigh(centered.mT @ centered))
        factors = values / (np.abs(values) + shrinkage * values[:, -1:] + 1e-30)
        imputed = np.where(is_observed, matrix, offset + centered @ (vectors * factors[:, None]) @ vectors.mT)
    return imputed - imputed.mean(1, keepdims=True) * (not layout.known_position), sizes


def _align_to_prior(
    layout: LatentLayout, problem: ViewProblem, cameras: FloatArray, matrix: FloatArray, seed: int
) -> FloatArray:
    """Rotate `cameras` (problems, count, r, 2, 3) so that their shape for `matrix` matches a prior draw."""
    if layout.frame == "fixed":
        return cameras
    prior = problem.belief.shape
    shapes = starts.solve_ridge_shapes(cameras, matrix.mT, tuning.SEARCH_SHAPE_RIDGE)
    normal_draws = np.random.default_rng(seed).standard_normal(shapes.shape[1:])
    prior_draws = prior.mean[:, None] + normal_draws * np.sqrt(compute_point_variances(prior))[:, None, None]
    left, _, right = np.linalg.svd(shapes @ prior_draws.mT)
    left[:, 2::4, :, 2] *= -1  # A flat shape is close to its mirror image, so some starts are reflected.
    return cameras @ (left @ right)[:, :, None]
