"""The integral of `density.relative_poses` for a few views, by one launch per chunk of problems.

    P(T) = integral of p(T | I, A_2, ..., A_r) dA_2 ... dA_r

Views that plainly show one solid, rigid shape have a single mode, which factorization finds. Any views can be
integrated by a mixture at the modes of a wider search. Views are in the standard units of `density.gram`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from bayesview.backend import device
from bayesview.backend.batching import LaunchShapes, fill_rows, pad_rows, split_for_launches
from bayesview.backend.compilation import compile_kernel
from bayesview.backend.threads import map_threads
from bayesview.backend.trees import concatenate_rows, move_batch_first, put_rows, take_rows
from bayesview.backend.types import BoolArray, FloatArray, IndexArray, Tensor
from bayesview.density.gram import compute_log_noise_density
from bayesview.density.relative_poses import (
    GRAM_DENSITY,
    GramData,
    build_gram_data,
    decode_camera_rows,
    order_views,
)
from bayesview.geometry.algebra import get_namespace, materialize
from bayesview.geometry.rotations import cameras_to_angles, cameras_to_rotations
from bayesview.inference import tuning
from bayesview.inference.estimate import (
    Estimate,
    LogIntegral,
    Method,
    Status,
    StoppingCriterion,
    compute_rounding_error,
)
from bayesview.inference.integrate.mixture import MixtureState, initialize_state, run_rounds, sample_round
from bayesview.inference.integrate.proposal import Mixture, adapt_mixture, build_mixture, compute_laplace_mass
from bayesview.inference.integrate.single_mode import (
    AntitheticDraws,
    get_antithetic_draws,
    integrate_single_mode,
)
from bayesview.inference.modes.gram_search import generate_perturbations, repeat_last, search_gram_modes
from bayesview.inference.modes.newton import Mode, maximize_newton
from bayesview.inference.modes.starts import factorize_gram, generate_starting_cameras

T = TypeVar("T")


class MixtureResult(NamedTuple):
    """The result of `integrate_by_mixture` for each problem."""

    estimate: Estimate
    mixture: Mixture  # Over the relative poses of the views in the order of `order_views`.
    bias: FloatArray  # The nats that the estimate may miss without its error showing it.


class _Problems(NamedTuple):
    data: GramData
    criterion: StoppingCriterion  # Of the integral without the `offset`, with room for `rounding`.
    offset: FloatArray  # log N(T; 0, I)
    rounding: FloatArray
    eigenvalues: FloatArray  # (problems, 2r): of the Gram matrix, in units of the largest noise, descending
    factor: FloatArray  # (problems, 2r, 2r): of that matrix
    width: FloatArray  # About that of a mode, in radians.
    noise_level: FloatArray  # About the largest eigenvalue that noise alone gives.


def select_item_size(views: FloatArray, gains: FloatArray, tol: float) -> IndexArray:
    """Return the bytes (problems,), 4 or 8, of the narrowest float whose rounding is well within `tol`.

    The typical size of `views` (problems, r, rows, 2) decides, so that one world compiles few kernels.
    """
    expected = tuning.FLOAT32_POWER_MARGIN * 2 * views.shape[2] * (1 + gains**2).sum()
    error = compute_rounding_error(np.maximum((views**2).sum((1, 2, 3)), expected), np.dtype(np.float32))
    return np.where(error < tuning.FLOAT32_TOL_FRACTION * min(tol, tuning.FLOAT32_MAX_TOL), 4, 8)


def integrate_by_mixture(
    views: FloatArray,
    gains: FloatArray,
    criterion: StoppingCriterion,
    seed: int,
    precision_tol: float,
) -> MixtureResult:
    """Return log P(T) of each set of `views` (problems, r, rows, 2) with `gains` (r,).

    `precision_tol` selects the float type. It does not vary with `criterion`, for fewer compilations.
    A rod-like or flat shape, whose `bias` calls for another integral, gets a looser tolerance.
    """
    launch, budget, view_count = tuning.GRAM_LAUNCH.select(), tuning.GRAM_BUDGET, len(gains)

    def integrate_launch(problems: _Problems, criterion: StoppingCriterion, _: np.dtype) -> MixtureResult:
        count, is_degenerate = len(problems.width), _is_degenerate(problems)
        is_loosened = is_degenerate & (criterion.tol < tuning.GRAM_DEGENERATE_BIAS)
        tol = problems.criterion.tol * np.where(is_loosened, tuning.GRAM_DEGENERATE_TOL_FACTOR, 1)
        problems = problems._replace(criterion=problems.criterion._replace(tol=tol))
        starts = generate_starting_cameras(problems.factor, budget.start_count, seed)
        perturbations = generate_perturbations(budget.start_count, view_count, seed)
        inputs = jax.device_put(pad_rows((*problems[:2], starts, problems.width), launch.capacity))
        state, omitted = _start_mixtures(launch.batch_size, count, perturbations, *inputs)
        state = run_rounds(GRAM_DENSITY, budget, launch.batch_size, inputs[0], inputs[1], state, seed)
        state, omitted = take_rows(jax.device_get((state, omitted)), slice(count))
        estimate = Estimate.from_integral(
            _restore_offset(state.integral, problems), Method.MIXTURE, criterion
        )
        is_pruned = state.round_count == 0
        estimate.method[is_pruned], estimate.status[is_pruned] = Method.LAPLACE, Status.NEGLIGIBLE
        is_degenerate |= _is_slow_rod(problems, state.round_count)
        bias = np.maximum(tuning.GRAM_DEGENERATE_BIAS * is_degenerate, tuning.GRAM_OMITTED_BIAS * omitted)
        return MixtureResult(estimate, state.mixture, bias)

    return _map_launches(integrate_launch, tuning.GRAM_LAUNCH, views, gains, criterion, precision_tol)


def sample_mixture_traced(
    views: Tensor, gains: Tensor, round_count: int, key: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return cameras (draws, r, 2, 3) of `views` (r, rows, 2), log weights of mean P(T), and the bias.

    This is one problem of `integrate_by_mixture` with exactly `round_count` rounds after the adaptation,
    under JAX's transformations.
    """
    budget, view_count, size, dof = (
        tuning.GRAM_BUDGET,
        len(gains),
        3 * len(gains) - 3,
        tuning.MIXTURE_DEGREES_OF_FREEDOM,
    )
    problems = _build_problems(views[None], gains, StoppingCriterion.from_tol(1.0, 1), views.dtype)
    starts = generate_starting_cameras(problems.factor, budget.start_count, 0)
    perturbations = jnp.asarray(generate_perturbations(budget.start_count, view_count, 0))
    modes = search_gram_modes(problems.data, starts, perturbations, problems.width)
    mixture, omitted = build_mixture(modes, budget.component_count, GRAM_DENSITY.space)

    def run_round(mixture: Mixture, key: Tensor) -> tuple[Mixture, tuple[Tensor, Tensor]]:
        # Each camera has a t distribution: three normal variates over the root mean square of `dof` more.
        normal = jax.random.normal(key, (3 + dof + 1, view_count - 1, budget.draw_count), "f4").astype(
            views.dtype
        )
        standard = (normal[:3] / jnp.sqrt((normal[3:-1] ** 2).mean(0))).swapaxes(0, 1).reshape(size, -1)
        standard = jnp.concatenate([standard, jax.scipy.special.ndtr(normal[-1, :1])])
        points, weights, log_mean = sample_round(GRAM_DENSITY, problems.data, mixture, materialize(standard))
        adapted = adapt_mixture(GRAM_DENSITY.space, mixture, points, weights, standard[-1])
        return adapted, (points[:, 0], jnp.log(weights[0] * budget.draw_count) + log_mean)

    keys = jax.random.split(key, tuning.MIXTURE_ADAPTED_ROUNDS + round_count)
    points, log_weights = take_rows(jax.lax.scan(run_round, mixture, keys)[1], slice(-round_count, None))
    rows, _ = decode_camera_rows(materialize(points.swapaxes(0, 1).reshape(size, -1)))
    entries = jnp.stack(jnp.broadcast_arrays(*(entry for row in rows for entry in row)), -1)
    cameras = entries.reshape(-1, view_count, 2, 3)[:, jnp.argsort(order_views(views[None], gains)[0])]
    bias = jnp.maximum(
        tuning.GRAM_DEGENERATE_BIAS * _is_degenerate(problems), tuning.GRAM_OMITTED_BIAS * omitted
    )
    return cameras, log_weights.ravel() + problems.offset, bias[0]


def integrate_if_single_mode(
    views: FloatArray, gains: FloatArray, criterion: StoppingCriterion, seed: int, precision_tol: float
) -> Estimate:
    """Like `integrate_by_mixture`, but far cheaper, and with an infinite error unless one mode serves."""
    launch, view_count, row_count = tuning.SINGLE_MODE_LAUNCH.select(), len(gains), views.shape[2]
    # Few rows leave little to misfit, so other modes are then nearly as good.
    caution = max(tuning.SINGLE_MODE_REFERENCE_ROWS / row_count, 1) ** 1.5

    def integrate_launch(problems: _Problems, _: StoppingCriterion, dtype: np.dtype) -> LogIntegral:
        result, eigenvalues = LogIntegral.create_empty(len(problems.width)), problems.eigenvalues
        misfit = eigenvalues[:, 3] - tuning.SINGLE_MODE_USUAL_NOISE * problems.noise_level
        lead = eigenvalues[:, 2] - eigenvalues[:, 3]
        is_solid = lead > caution * tuning.SINGLE_MODE_MIN_LEAD * np.maximum(misfit, problems.noise_level / 4)
        is_solid &= lead**2 > caution * tuning.SINGLE_MODE_MIN_THICKNESS * eigenvalues[:, 0]
        if not is_solid.any():
            return result
        problems = take_rows(problems, is_solid)
        cameras = generate_starting_cameras(problems.factor, 1, seed)[:, 0]
        starts = cameras_to_angles(cameras[:, 1:] @ cameras_to_rotations(cameras[:, :1]).mT).reshape(
            len(cameras), -1
        )
        inputs = (
            problems.data,
            problems.criterion.tol,
            starts,
            problems.width,
            _compute_rigid_density(problems),
        )
        draws = get_antithetic_draws(3 * view_count - 3, dtype, seed)
        integral = _integrate_single_modes(
            launch.batch_size, len(starts), draws, *pad_rows(inputs, launch.capacity)
        )
        put_rows(
            result,
            is_solid,
            _restore_offset(take_rows(jax.device_get(integral), slice(len(starts))), problems),
        )
        return result

    integral = _map_launches(
        integrate_launch, tuning.SINGLE_MODE_LAUNCH, views, gains, criterion, precision_tol
    )
    return Estimate.from_integral(integral, Method.SINGLE_MODE, criterion)


def _map_launches(
    integrate: Callable[[_Problems, StoppingCriterion, np.dtype], T],
    shapes: LaunchShapes,
    views: FloatArray,
    gains: FloatArray,
    criterion: StoppingCriterion,
    precision_tol: float,
) -> T:
    """Return `integrate` of all problems, in launches of these `shapes` that each have one float type."""
    sizes = select_item_size(views, gains, precision_tol)
    groups = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
    launches = [group[rows] for group in groups for rows in split_for_launches(len(group), shapes)]

    def run_launch(rows: IndexArray) -> T:
        dtype, launch_criterion = np.dtype(f"f{sizes[rows[0]]}"), take_rows(criterion, rows)
        with device.use_precision(dtype):
            return integrate(
                _build_problems(views[rows], gains, launch_criterion, dtype), launch_criterion, dtype
            )

    return take_rows(
        concatenate_rows(map_threads(run_launch, launches)), np.argsort(np.concatenate(launches))
    )


def _build_problems(
    views: FloatArray, gains: FloatArray, criterion: StoppingCriterion, dtype: np.dtype
) -> _Problems:
    xp = get_namespace(views)
    problem_count, view_count, row_count, _ = views.shape
    order = order_views(views, gains)
    views, offset = views[np.arange(problem_count)[:, None], order], compute_log_noise_density(views)
    data = build_gram_data(views, gains[order])
    scales = xp.repeat(gains.min() / data.weights, 2, 1)
    eigenvalues, factor = factorize_gram(data.gram * scales[:, None] * scales[..., None])
    rounding = compute_rounding_error((views**2).sum((1, 2, 3)), dtype)
    tol = xp.sqrt(xp.maximum(criterion.tol**2 - rounding**2, criterion.tol**2 / 4))
    width = (
        eigenvalues[:, 0] * (gains.max() / gains.min()) ** 2 / view_count + tuning.GRAM_MIN_SHARPNESS
    ) ** -0.5
    noise_level = np.full(problem_count, (np.sqrt(row_count) + np.sqrt(2 * view_count)) ** 2)
    criterion = StoppingCriterion(tol, criterion.prune_threshold - offset)
    return _Problems(data, criterion, offset, rounding, eigenvalues, factor, width, noise_level)


def _restore_offset(integral: LogIntegral, problems: _Problems) -> LogIntegral:
    return LogIntegral(integral.value + problems.offset, np.hypot(integral.error, problems.rounding))


def _is_degenerate(problems: _Problems) -> BoolArray:
    """Return which shapes are rod-like or flat. Their poses form rings and curved ridges, if over two."""
    first, second, third = (problems.eigenvalues[:, :3] / problems.noise_level[:, None]).T
    is_rod = second < get_namespace(first).minimum(
        first / tuning.GRAM_ROD_ELONGATION, tuning.GRAM_ROD_THICKNESS
    )
    is_flat = (third < tuning.GRAM_FLAT_THICKNESS) & (second > tuning.GRAM_FLAT_WIDTH)
    return (is_rod | is_flat) & (problems.data.weights.shape[1] > 2)


def _is_slow_rod(problems: _Problems, round_count: FloatArray) -> BoolArray:
    """Return which shapes are somewhat elongated, and have rings that made their mixture converge slowly."""
    usual_count = tuning.GRAM_SLOW_ROUNDS * (tuning.GRAM_SLOW_TOL / problems.criterion.tol) ** 2
    is_slow = round_count > np.maximum(usual_count, tuning.GRAM_BUDGET.min_rounds)
    is_elongated = problems.eigenvalues[:, 0] > tuning.GRAM_SLOW_ELONGATION * problems.eigenvalues[:, 1]
    return is_slow & is_elongated & (problems.data.weights.shape[1] > 2)


def _compute_rigid_density(problems: _Problems) -> FloatArray:
    """Return the least log density of a mode that explains about as much as the best rank-3 fit does."""
    (gram, weights, row_count), eigenvalues = problems.data, problems.eigenvalues
    view_count = weights.shape[1]
    power = (np.diagonal(gram, axis1=1, axis2=2) / np.repeat(weights, 2, 1)).sum(1)
    shrinkage = 1.5 * eigenvalues.sum(1) / weights.min(1) / view_count
    log_determinant = 3 * np.log(1 + weights.sum(1) * 2 / 3)
    best = (power - eigenvalues[:, 3:].sum(1) - shrinkage - row_count * log_determinant) / 2
    return best - tuning.SINGLE_MODE_CAMERA_COST * view_count


@partial(compile_kernel, static_argnums=0)
def _integrate_single_modes(
    batch_size: int,
    problem_count: int,
    draws: AntitheticDraws,
    data: GramData,
    tol: Tensor,
    starts: Tensor,
    width: Tensor,
    min_log_density: Tensor,
) -> LogIntegral:
    def maximize_batch(rows: Tensor) -> Mode:
        batch_data, start, batch_width = repeat_last(take_rows((data, starts, width), rows), 1)
        log_density = partial(GRAM_DENSITY.log_density, data=batch_data)
        return move_batch_first(maximize_newton(log_density, start, batch_width, tuning.SINGLE_MODE_STEPS))

    is_given = np.arange(len(tol)) < problem_count
    modes = fill_rows(
        maximize_batch, is_given, min(tuning.SINGLE_MODE_SEARCH_BATCH_FACTOR * batch_size, len(tol))
    )
    is_rigid = is_given & (modes.log_density > min_log_density)
    return integrate_single_mode(GRAM_DENSITY, data, modes, tol, is_rigid, draws, batch_size)


@partial(compile_kernel, static_argnums=0)
def _start_mixtures(
    batch_size: int,
    problem_count: int,
    perturbations: Tensor,
    data: GramData,
    criterion: StoppingCriterion,
    starts: Tensor,
    width: Tensor,
) -> tuple[MixtureState, Tensor]:
    """Return a mixture on each problem's modes, and the fraction of their mass that it omits.

    A problem whose modes are far below its threshold is inactive, and has their Laplace approximation.
    """
    budget = tuning.GRAM_BUDGET

    def start_batch(rows: Tensor) -> tuple[MixtureState, Tensor]:
        modes = search_gram_modes(take_rows(data, rows), starts[rows], perturbations, width[rows])
        mixture, omitted = build_mixture(modes, budget.component_count, GRAM_DENSITY.space)
        log_mass = jax.nn.logsumexp(compute_laplace_mass(modes), 1)
        state = initialize_state(
            mixture, ~(log_mass + tuning.GRAM_PRUNE_MARGIN < criterion.prune_threshold[rows])
        )
        return state._replace(integral=state.integral._replace(value=log_mass)), omitted

    return fill_rows(start_batch, np.arange(len(width)) < problem_count, batch_size)
