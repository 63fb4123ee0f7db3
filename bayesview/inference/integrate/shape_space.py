"""The evidence of several views of one unknown shape, as an integral over the shape.

    P(T) = integral of N(M; 0, I) prod_i P(T_i | M) dM

Given the shape M the views are independent, and `sphere_sampler` estimates each factor without bias,
whatever modes its pose has. The outer integral is by population Monte Carlo (Cappé et al., 2004): each
round's proposal is a `shape_mixture`, with a component for each weighted draw of earlier rounds.

Rotating or reflecting a shape changes nothing, so shapes are lower triangular in the basis of the views'
singular vectors. Views are in the standard units of `density.gram`. In the kernel the draws come last.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from bayesview.backend import device
from bayesview.backend.batching import pad_rows, split_range_evenly
from bayesview.backend.compilation import compile_kernel
from bayesview.backend.threads import map_threads
from bayesview.backend.trees import concatenate_rows, take_rows
from bayesview.backend.types import FloatArray, Tensor
from bayesview.density.gram import build_measurement_matrix, compute_log_noise_density
from bayesview.geometry.algebra import compute_adjugate, cross, dot, materialize, rsqrt
from bayesview.inference import tuning
from bayesview.inference.estimate import LogIntegral, PoseDraws, StoppingCriterion
from bayesview.inference.integrate import shape_mixture
from bayesview.inference.integrate.shape_mixture import PoseStatistics, ShapeMixture
from bayesview.inference.integrate.shape_starts import (
    generate_starting_shapes,
    generate_starts_traced,
    invert_cholesky,
)
from bayesview.inference.integrate.sphere_sampler import UNIFORM_COUNT, sample_pose
from bayesview.inference.modes.starts import fix_signs
from bayesview.inference.weights import compute_effective_size

_DRAWS = tuning.SHAPE_DRAWS_PER_ROUND
_POPULATION = _DRAWS + tuning.SHAPE_EXTRAPOLATED_PER_ROUND


class _Problem(NamedTuple):
    views: Tensor  # (padded r, padded k, 2), times their gains.
    log_noise_density: Tensor  # log N(T; 0, I)
    starts: Tensor  # (padded k, 3, population)
    criterion: StoppingCriterion
    max_rounds: Tensor  # Zero for a problem that pads a launch.


class _Settings(NamedTuple):
    """What all problems of a call share."""

    gains: Tensor  # (padded r,), zero for padding.
    is_free: Tensor  # (padded k, 3): the entries of a shape that are not fixed at zero.
    min_warm_up: Tensor
    min_rounds: Tensor
    seed: Tensor
    restart_count: Tensor = 0  # The last starts, which replace as many extrapolated shapes in every round.


class _State(NamedTuple):
    step: Tensor
    round_count: Tensor  # The rounds since the warm-up, which count toward the estimate.
    is_counted: Tensor  # Whether the warm-up has ended.
    mixture: ShapeMixture
    log_sums: Tensor  # (2,): of the weights and of their squares.
    round_sums: Tensor  # (2,): of the rounds' weights and of their squares.
    cameras: Tensor  # (rounds, padded r, 2, 3, population): a ring buffer.
    log_weights: Tensor  # (rounds, draws)


def integrate_shapes(
    views: FloatArray,
    gains: FloatArray,
    criterion: StoppingCriterion,
    seed: int,
    draw_count: int = 0,
    modes: FloatArray | None = None,
) -> tuple[LogIntegral, PoseDraws]:
    """Return log P(T) of each set of `views` (problems, r, k, 2) with `gains` (r,), and draws of its poses.

    The draws have `cameras` (problems, `draw_count`, r, 2, 3) and `weight` (problems, `draw_count`). Rounds
    are added until `criterion` is met or the budget is spent. No result depends on the other problems.
    `modes` (problems, count, r, 2, 3) are the cameras at the modes of the poses, if a search has found them.
    """
    problem_count, view_count, row_count, _ = views.shape
    view_capacity, row_capacity = (
        _round_up(view_count, *tuning.SHAPE_VIEW_CAPACITIES),
        min(
            _round_up(row_count, *tuning.SHAPE_ROW_CAPACITIES), row_count + -row_count % tuning.SHAPE_ROW_STEP
        ),
    )
    draw_rounds, multiplier = -(-draw_count // _DRAWS), device.get_batch_multiplier()
    ratio = tuning.SHAPE_BUFFER_RATIO
    buffer_rounds = _round_up(draw_rounds, max(tuning.SHAPE_BUFFER_VIEWS // view_capacity, ratio), ratio)
    memory = view_capacity * buffer_rounds + 2 * row_capacity
    capacity = max(
        min(multiplier * tuning.SHAPE_LAUNCH_MEMORY // memory, multiplier * tuning.SHAPE_LAUNCH_SIZE), 1
    )
    warm_up = np.clip(int(tuning.SHAPE_WARM_UP_SCALE / view_count**0.5), *tuning.SHAPE_MIN_WARM_UP)
    settings = _Settings(
        gains=np.pad(gains, (0, view_capacity - view_count)),
        is_free=np.tri(row_capacity, 3) * (np.arange(row_capacity) < row_count)[:, None],
        min_warm_up=warm_up if modes is None else np.minimum(warm_up, tuning.SHAPE_WARM_UP_FROM_MODES),
        min_rounds=max(draw_rounds, tuning.SHAPE_MIN_ROUNDS),
        seed=int(seed),
        restart_count=0 if modes is None else modes.shape[1],
    )

    def run_launch(rows: slice) -> tuple[LogIntegral, PoseDraws]:
        count = rows.stop - rows.start
        batch = pad_rows(_build_problems(*take_rows((views, modes, criterion), rows), settings), capacity)
        batch.max_rounds[count:] = 0
        with device.enable_float64():
            estimate, buffers = _run_launch(buffer_rounds, multiplier > 1, settings, batch)
        draws = PoseDraws(np.empty((count, 0, view_count, 2, 3)), np.empty((count, 0)))
        if draw_count:
            draws = _read_draws(take_rows(jax.device_get(buffers), slice(count)), view_count, draw_count)
        return take_rows(jax.device_get(estimate), slice(count)), draws

    launches = split_range_evenly(problem_count, capacity, 1 if multiplier == 1 else capacity)
    return concatenate_rows(map_threads(run_launch, launches))


def sample_poses_traced(
    views: Tensor, gains: Tensor, round_count: int, seed: Tensor
) -> tuple[Tensor, Tensor]:
    """Return cameras (draws, r, 2, 3) of `views` (r, k, 2), and log weights whose mean weight is P(T).

    This is one problem of `integrate_shapes` with exactly `round_count` rounds, under JAX's transformations.
    """
    view_count, row_count, _ = views.shape
    matrix = build_measurement_matrix(views / gains[:, None, None])
    rotated = jnp.linalg.svd(matrix, full_matrices=False)[0].T @ views
    rotated = jnp.pad(rotated, ((0, 0), (0, max(row_count, 3) - rotated.shape[1]), (0, 0)))
    padding = (0, -view_count % tuning.SHAPE_VIEWS_PER_STEP)
    is_free = np.tri(rotated.shape[1], 3) * (np.arange(rotated.shape[1]) < row_count)[:, None]
    settings = _Settings(jnp.pad(gains, padding), is_free, tuning.SHAPE_MIN_WARM_UP[1], round_count, seed)
    problem = _Problem(
        views=jnp.pad(rotated * gains[:, None, None], (padding, (0, 0), (0, 0))),
        log_noise_density=compute_log_noise_density(views),
        starts=generate_starts_traced(rotated, gains, _POPULATION) * is_free[..., None],
        criterion=StoppingCriterion(np.array(np.inf), np.array(-np.inf)),
        max_rounds=round_count,
    )
    _, (_, cameras, log_weights) = _integrate_problem(round_count, settings, problem)
    round_weights = np.maximum(np.arange(round_count) / tuning.SHAPE_EQUAL_ROUNDS, 1) ** 2
    cameras = jnp.moveaxis(cameras[:, :view_count, ..., :_DRAWS], -1, 1).reshape(-1, view_count, 2, 3)
    return cameras, log_weights.ravel() - np.log(round_weights.mean())


def _round_up(count: int, size: int, factor: int) -> int:
    """Return the least `size * factor**n` that is at least `count`."""
    return size if count <= size else _round_up(count, size * factor, factor)


def _build_problems(
    views: FloatArray, modes: FloatArray | None, criterion: StoppingCriterion, settings: _Settings
) -> _Problem:
    """Return `views` (problems, r, k, 2) padded, in their singular vectors' basis, with their starts."""
    gains = settings.gains[: views.shape[1]]
    matrix = build_measurement_matrix(views / gains[:, None, None])
    # Rows beyond the first 2r are zero in this basis.
    rotated = fix_signs(np.linalg.svd(matrix, full_matrices=False)[0]).mT[:, None] @ views
    padded = np.zeros((len(views), len(settings.gains), len(settings.is_free), 2))
    padded[:, : len(gains), : rotated.shape[2]] = rotated
    starts = generate_starting_shapes(
        padded[:, : len(gains)], gains, modes, views.shape[2], _POPULATION, settings.seed
    )
    budget = tuning.SHAPE_MAX_ROUNDS * np.clip((tuning.SHAPE_REFERENCE_TOL / criterion.tol) ** 2, 1, 100)
    return _Problem(
        views=padded * settings.gains[:, None, None],
        log_noise_density=compute_log_noise_density(views),
        starts=starts * settings.is_free[..., None],
        criterion=criterion,
        max_rounds=budget.astype(int) + settings.min_rounds,
    )


def _read_draws(buffers: Sequence[Tensor], view_count: int, draw_count: int) -> PoseDraws:
    """Return the last `draw_count` draws in each problem's ring `buffers`."""
    round_count, cameras, log_weights = buffers
    slots = (round_count[:, None] - 1 - np.arange(-(-draw_count // _DRAWS))) % log_weights.shape[1]
    rows = np.arange(len(slots))[:, None]
    cameras = np.moveaxis(cameras[rows, slots, :view_count, ..., :_DRAWS], -1, 2).astype(float, order="C")
    weight = softmax(log_weights[rows, slots].reshape(len(slots), -1)[:, :draw_count], axis=1)
    return PoseDraws(cameras.reshape(len(slots), -1, view_count, 2, 3)[:, :draw_count], weight)


@partial(compile_kernel, static_argnums=(0, 1))
def _run_launch(buffer_rounds: int, is_vectorized: bool, settings: _Settings, problems: _Problem) -> Tensor:
    """Integrate `problems`: all at once if `is_vectorized`, or else in turn, which suits a CPU's cache."""
    integrate = partial(_integrate_problem, buffer_rounds, settings)
    return jax.vmap(integrate)(problems) if is_vectorized else jax.lax.map(integrate, problems)


def _integrate_problem(buffer_rounds: int, settings: _Settings, problem: _Problem) -> Tensor:
    view_capacity, row_capacity, _ = problem.views.shape
    size = tuning.SHAPE_MIXTURE_ROUNDS * _POPULATION

    def is_unfinished(state: _State) -> Tensor:
        estimate, count = _compute_estimate(state), state.round_count
        has_failed = (count >= tuning.SHAPE_FAILURE_ROUNDS) & ~(estimate.error < tuning.SHAPE_FAILURE_ERROR)
        is_met = ~problem.criterion.is_unmet_by(estimate)
        needs_more = (count < settings.min_rounds) | ~(is_met | has_failed)
        return needs_more & (count < problem.max_rounds)

    state = _State(
        step=jnp.array(0),
        round_count=jnp.array(0),
        is_counted=jnp.array(False),
        mixture=ShapeMixture.create_empty(size, row_capacity),
        log_sums=jnp.full(2, -jnp.inf),
        round_sums=jnp.zeros(2),
        cameras=jnp.zeros((buffer_rounds, view_capacity, 2, 3, _POPULATION), "f4"),
        log_weights=jnp.zeros((buffer_rounds, _DRAWS)),
    )
    state = jax.lax.while_loop(is_unfinished, partial(_run_round, settings, problem), state)
    return _compute_estimate(state), (state.round_count, state.cameras, state.log_weights)


def _compute_estimate(state: _State) -> LogIntegral:
    (log_total, log_squares), (total, squares) = state.log_sums, state.round_sums
    variance = jnp.exp(log_squares - 2 * log_total) - squares / total**2 / _DRAWS
    error = (tuning.SHAPE_ERROR_FACTOR + 1 / state.round_count) * jnp.sqrt(jnp.maximum(variance, 1e-6))
    return LogIntegral(log_total - jnp.log(total * _DRAWS), error)


def _run_round(settings: _Settings, problem: _Problem, state: _State) -> _State:
    """Draw and weight a population of shapes, and add their conditional posteriors to the mixture."""
    key, is_first = jax.random.fold_in(jax.random.key(settings.seed), state.step), state.step == 0
    shapes = _draw_shapes(key, state.mixture, settings.is_free)
    is_restart = (np.arange(_POPULATION) >= _POPULATION - settings.restart_count) | is_first
    shapes = jnp.where(is_restart, problem.starts, shapes)
    gram = (shapes[:, :, None] * shapes[:, None]).sum(0)
    slot = state.round_count % len(state.cameras)
    log_likelihood, statistics, cameras = _sample_poses(
        key, settings.gains, problem.views, shapes, gram, state.cameras, slot
    )
    log_proposal = jnp.where(is_first, 0, shape_mixture.evaluate_mixture(state.mixture, shapes))
    log_likelihood += problem.log_noise_density
    log_weight = (
        log_likelihood
        + _evaluate_prior(shapes, statistics.precision.mean(-1), settings.is_free)
        - log_proposal
    )
    log_weight = jnp.where(jnp.isnan(log_weight), -jnp.inf, log_weight)
    weight, power = _temper_weights(log_weight, is_first)
    components = shape_mixture.build_mixture(weight, shapes, statistics, settings.is_free)

    # Later rounds count for more, so that one outlying weight fades. A fixed schedule adds no bias.
    round_weight = state.is_counted * jnp.maximum(state.round_count / tuning.SHAPE_EQUAL_ROUNDS, 1) ** 2
    log_weight = log_weight[:_DRAWS] + jnp.log(round_weight)
    is_adapted = (state.step + 1 >= settings.min_warm_up) & (power >= tuning.SHAPE_ADAPTED_POWER)
    # During the warm-up, the worse the proposal was, the faster its components lose their weight.
    retention = jnp.where(state.is_counted, 1, power**tuning.SHAPE_RETENTION_EXPONENT) * (state.step > 1)
    older = state.mixture._replace(weight=state.mixture.weight * retention)
    return _State(
        step=state.step + 1,
        round_count=state.round_count + state.is_counted,
        is_counted=state.is_counted | is_adapted | (state.step + 1 >= tuning.SHAPE_MAX_WARM_UP),
        mixture=jax.tree.map(lambda new, old: jnp.concatenate([new, old[:-_POPULATION]]), components, older),
        log_sums=jnp.logaddexp(state.log_sums, jax.nn.logsumexp(np.array([[1], [2]]) * log_weight, 1)),
        round_sums=state.round_sums + round_weight ** np.array([1, 2]),
        cameras=cameras,
        log_weights=state.log_weights.at[slot].set(log_weight),
    )


def _draw_shapes(key: Tensor, mixture: ShapeMixture, is_free: Tensor) -> Tensor:
    """Return shapes (k, 3, population) from `mixture`. Those after the first `_DRAWS` are extrapolated."""
    shapes = shape_mixture.sample_mixture(key, mixture, is_free, _POPULATION)
    # Only the first three rows have much more variance than their conditional posteriors.
    factors = np.geomspace(*tuning.SHAPE_EXTRAPOLATIONS, tuning.SHAPE_EXTRAPOLATED_PER_ROUND)
    factors = np.concatenate([np.zeros(_DRAWS), factors[1::2], factors[::2]])
    return shapes + (np.arange(len(shapes)) < 3)[:, None, None] * factors * (
        shapes - shapes.mean(-1, keepdims=True)
    )


def _evaluate_prior(shapes: Tensor, precision: Tensor, is_free: Tensor) -> Tensor:
    """Return the log of N(`shapes`; 0, I) times the volume of their orbit, without the proposal's 2 pi.

    A column and its negation are one shape. They share its mass by a sigmoid of the diagonal entry, on the
    scale that `precision` gives that entry, which keeps the integrand smooth where a shape is flat.
    """
    diagonal, is_used = jnp.stack([shapes[i, i] for i in range(3)]), jnp.diagonal(is_free)[:, None]
    sharpness = tuning.SHAPE_REFLECTION_SHARPNESS / jnp.diagonal(invert_cholesky(precision, 1.0))[:, None]
    volume = np.array([[4 * np.pi], [2 * np.pi], [2]]) * jnp.abs(diagonal) ** np.array([[2], [1], [0]])
    fixed_count = 3 * is_free[:, 0].sum() - is_free.sum()
    log_volume = jnp.where(is_used, jnp.log(volume) + jax.nn.log_sigmoid(sharpness * diagonal), 0).sum(0)
    return log_volume - ((shapes**2).sum((0, 1)) + fixed_count * np.log(2 * np.pi)) / 2


def _temper_weights(log_weight: Tensor, is_first: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mixture weights of a population, and the power to which its `log_weight` was tempered."""
    powers = tuning.SHAPE_TEMPERING_RATIO ** np.arange(tuning.SHAPE_TEMPERING_STEPS)
    is_drawn = (np.arange(_POPULATION) < _DRAWS) | is_first
    log_weight = jnp.where(is_drawn, log_weight, -jnp.inf)
    candidates = jnp.exp(jnp.maximum(powers[:, None] * (log_weight - log_weight.max()), -40).astype("f4"))
    index = (compute_effective_size(candidates[:-1]) < tuning.SHAPE_MIN_EFFECTIVE_SIZE).sum()
    weight = candidates[index].astype(float)
    return jnp.where(is_drawn, weight / weight.sum(), 1 / _DRAWS), jnp.asarray(powers)[index]


def _sample_poses(
    key: Tensor, gains: Tensor, views: Tensor, shapes: Tensor, gram: Tensor, cameras: Tensor, slot: Tensor
) -> tuple[Tensor, PoseStatistics, Tensor]:
    """Return log P(T | M) - log N(T; 0, I) of `shapes`, and statistics of poses put in `cameras[slot]`."""
    axes = _compute_principal_axes(gram)
    principal = materialize(dot(shapes.swapaxes(0, 1)[:, :, None], axes.swapaxes(0, 1)))
    spread, size = (principal**2).sum(0), tuning.SHAPE_VIEWS_PER_STEP
    row_powers = (views[:, :3] ** 2).sum((0, 2))
    is_thin = row_powers[2] < tuning.SHAPE_RIDGE_THICKNESS * row_powers[0]
    has_ridges = is_thin | ((gains > 0).sum() <= tuning.GRAM_MAX_VIEWS)

    def add_views(index: Tensor, sums: Tensor) -> Tensor:
        some_views, some_gains = (jax.lax.dynamic_slice_in_dim(x, index * size, size) for x in (views, gains))
        products = jnp.einsum("rka,kcn->carn", some_views, principal, precision="highest").reshape(3, 2, -1)
        spreads = (some_gains[:, None] ** 2 * spread[:, None]).reshape(3, -1)
        view_key, jitter_key = (jax.random.fold_in(key, 2 * index + offset) for offset in range(2))
        uniforms = jax.random.uniform(view_key, (UNIFORM_COUNT, size * _POPULATION), "f4")
        log_integral, camera = sample_pose(
            tuning.SHAPE_NODE_COUNT, tuning.SHAPE_NEWTON_STEPS, products, spreads, uniforms
        )
        rows = [dot([entry.reshape(size, 1, -1) for entry in materialize(row)], axes) for row in camera]
        camera = jnp.stack(materialize(rows), 1)
        scaled = (some_gains[:, None, None, None] * camera).reshape(2 * size, 3, -1)
        arguments = jitter_key, some_views, some_gains, gains.max(), camera, shapes, gram
        statistics = PoseStatistics(
            information=jnp.einsum("rka,racn->kcn", some_views, camera, precision="highest"),
            precision=dot(scaled[:, :, None], scaled[:, None]),
            absorbed=jax.lax.cond(
                has_ridges,
                lambda: shape_mixture.linearize_views(*arguments),
                lambda: jnp.zeros_like(sums[1].absorbed),
            ),
        )
        return (
            sums[0] + jnp.where(some_gains[:, None] > 0, log_integral.reshape(size, -1), 0).sum(0),
            jax.tree.map(jnp.add, sums[1], statistics),
            jax.lax.dynamic_update_slice(sums[2], camera[None].astype("f4"), (slot, index * size, 0, 0, 0)),
        )

    sums = -(gains**2).sum() * spread.sum(0) / 2, PoseStatistics.from_prior(shapes), cameras
    return jax.lax.fori_loop(0, -(-(gains > 0).sum() // size), add_views, sums)


def _compute_principal_axes(gram: Tensor) -> Tensor:
    """Return the eigenvectors of `gram` (3, 3, batch) as the rows of a rotation, the largest eigenvalue last.

    The closed form is that of Smith (1961). LAPACK's routine would be a separate call for each matrix.
    """
    identity = np.eye(3)[..., None]
    deviation = gram - jnp.trace(gram) / 3 * identity
    deviation = materialize(deviation * rsqrt((deviation**2).sum((0, 1)) / 6))
    largest = 2 * jnp.cos(jnp.arccos(jnp.clip(compute_adjugate(deviation)[1] / 2, -1, 1)) / 3)
    adjugate = jnp.array(compute_adjugate(deviation - largest * identity)[0])  # Of rank 1.
    third = jnp.take_along_axis(adjugate, jnp.diagonal(adjugate).argmax(-1)[None, None], 0)[0]
    third = materialize(third * rsqrt(dot(third, third)))
    first = jnp.array(cross(third, np.array([0.36, 0.48, 0.8])))
    first = materialize(first * rsqrt(dot(first, first)))
    second = jnp.array(cross(third, first))
    first_image, second_image = dot(gram, first), dot(gram, second)
    angle = (
        jnp.arctan2(-2 * dot(first, second_image), dot(second, second_image) - dot(first, first_image)) / 2
    )
    sine, cosine = jnp.sin(angle), jnp.cos(angle)
    return materialize(jnp.stack([cosine * first + sine * second, cosine * second - sine * first, third]))
