"""Adaptive importance sampling of any `Density` over a few poses.

    Z = sum_t a_t Z_t / sum_t a_t,    Z_t = mean_i p(x_ti) / q_t(x_ti),    x_ti ~ q_t

Round t draws from the mixture q_t, and then adapts it. The round weights a_t are fixed in advance, so the
estimate is unbiased. All problems share their random numbers, so no result depends on the other problems.
"""

import itertools
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from numpy.typing import DTypeLike
from scipy.special import softmax

from bayesview.backend.batching import map_batches, update_rows
from bayesview.backend.compilation import compile_kernel
from bayesview.backend.trees import concatenate_rows, move_batch_first, move_batch_last, put_rows, take_rows
from bayesview.backend.types import FloatArray, PyTree, Tensor
from bayesview.density.interface import Density
from bayesview.geometry.algebra import get_namespace
from bayesview.inference import tuning
from bayesview.inference.estimate import LogIntegral, StoppingCriterion
from bayesview.inference.integrate.proposal import (
    Mixture,
    adapt_mixture,
    generate_standard_draws,
    sample_mixture,
)
from bayesview.inference.tuning import SamplingBudget
from bayesview.inference.weights import compute_effective_size


class MixtureState(NamedTuple):
    """The progress of each problem."""

    mixture: Mixture
    integral: LogIntegral
    round_count: Tensor
    is_active: Tensor


def initialize_state(mixture: Mixture, is_active: Tensor) -> MixtureState:
    """Return the state before the first round."""
    zeros = get_namespace(mixture.weight).zeros_like(mixture.weight[:, 0])
    return MixtureState(mixture, LogIntegral(zeros - np.inf, zeros + np.inf), zeros + 0, is_active)


@lru_cache(maxsize=64)
def get_standard_draws(size: int, draw_count: int, dtype: np.dtype, *seed: int) -> Tensor:
    """Return `generate_standard_draws` on the device. Call it inside `use_precision(dtype)`."""
    return jax.device_put(generate_standard_draws(size, draw_count, *seed).astype(dtype))


def weigh_points(
    density: Density, data: PyTree, points: Tensor, proposal: Tensor, shared: PyTree = ()
) -> Tensor:
    """Return the log weights (problems, draws) of `points` (d, problems, draws) of the density `proposal`."""
    data = optimization_barrier(jax.tree.map(lambda leaf: leaf[..., None], move_batch_last(data)))
    return density.log_density(points, data, *shared) - jnp.log(proposal)


def sample_round(
    density: Density, data: PyTree, mixture: Mixture, standard: Tensor, shared: PyTree = ()
) -> tuple[Tensor, Tensor, Tensor]:
    """Return points (d, problems, draws), their normalized weights, and the log of the mean weight."""
    points, proposal = sample_mixture(density.space, mixture, standard[:-1])
    log_weights = weigh_points(density, data, points, proposal, shared)
    log_weights = optimization_barrier(jnp.where(jnp.abs(log_weights) < np.inf, log_weights, -1e30))
    maximum = log_weights.max(-1)
    weights = optimization_barrier(jnp.exp(log_weights - maximum[:, None]))
    total = weights.sum(-1)
    return points, optimization_barrier(weights / total[:, None]), maximum + jnp.log(total / weights.shape[1])


def run_rounds(
    density: Density,
    budget: SamplingBudget,
    batch_size: int,
    data: PyTree,
    criterion: StoppingCriterion,
    state: MixtureState,
    seed: int,
) -> MixtureState:
    """Run rounds on the device until no problem in `state` is active. Only that flag is read back."""
    size, dtype = state.mixture.mean.shape[-1], state.mixture.mean.dtype
    for launch in itertools.count():
        standard = get_standard_draws(size, budget.draw_count, dtype, seed, launch)
        state, is_any_active = _run_launch(density, budget, batch_size, data, criterion, state, standard)
        if not jax.device_get(is_any_active):
            break
    return state


def integrate_mixture(
    density: Density,
    data: PyTree,
    mixture: Mixture,
    budget: SamplingBudget,
    criterion: StoppingCriterion,
    seed: int,
    shared: Callable[[int], PyTree] | None = None,
    max_batch_size: int = tuning.MIXTURE_MAX_BATCH_SIZE,
    dtype: DTypeLike = np.float64,
) -> LogIntegral:
    """Return each problem's integral in `dtype`, with one launch per round. Adapts `mixture` in place.

    `shared(round_index)` supplies data that vary by draw, such as draws of the stored poses.
    """
    state = initialize_state(mixture, np.ones(len(mixture.mean), bool))
    for index in itertools.count():
        if not len(rows := np.flatnonzero(state.is_active)):
            break
        settings = density, budget, seed, index, (shared(index),) if shared else (), max_batch_size, dtype
        put_rows(state, rows, _map_round(*settings, *take_rows((data, criterion, state), rows))[0])
    return state.integral


def draw_round(
    density: Density,
    data: PyTree,
    mixture: Mixture,
    budget: SamplingBudget,
    seed: int,
    index: int,
    shared: PyTree = (),
    max_batch_size: int = 1,
    dtype: DTypeLike = np.float64,
) -> tuple[FloatArray, FloatArray]:
    """Return the points (problems, draws, d) of round `index`, and their log weights (problems, draws)."""
    count, mixture = len(mixture.mean), jax.tree.map(lambda leaf: leaf.astype(float), mixture)
    # A problem that meets this criterion is not adapted.
    state = initialize_state(mixture, np.ones(count, bool))._replace(round_count=np.full(count, 1e9))
    settings = density, budget, seed, index, shared, max_batch_size, dtype
    sample = _map_round(*settings, data, StoppingCriterion.from_tol(np.inf, count), state)[1]
    points, weights, log_mean = (np.asarray(x, float) for x in sample)
    return points.mT, np.log(np.maximum(weights * budget.draw_count, 1e-300)) + log_mean[:, None]


def draw_weighted_points(
    density: Density,
    data: PyTree,
    mixture: Mixture,
    budget: SamplingBudget,
    size: int,
    seed: int,
    dtype: DTypeLike = np.float64,
) -> list[tuple[FloatArray, FloatArray]]:
    """Return points (draws, d) for each problem, and weights of this effective `size` if possible."""
    rounds: list[list[PyTree]] = [[] for _ in mixture.mean]
    samples, rows = {}, list(range(len(rounds)))
    for index in range(tuning.MIXTURE_MAX_DRAWS_PER_EFFECTIVE * size // budget.draw_count + 1):
        drawn = draw_round(density, *take_rows((data, mixture), rows), budget, seed, index, dtype=dtype)
        for row, *sample in zip(rows, *drawn, strict=True):
            rounds[row].append(sample)
            points, log_weights = concatenate_rows(rounds[row])
            weights = softmax(log_weights)
            samples[row] = points[weights > 1e-200], weights[weights > 1e-200]
        if not (rows := [row for row in rows if compute_effective_size(samples[row][1]) < size]):
            break
    return list(samples.values())


def get_round_draws(size: int, budget: SamplingBudget, seed: int, index: int) -> FloatArray:
    """Return the standard draws (`size` + 1, draws) of round `index`."""
    launch, row = divmod(index, tuning.MIXTURE_ROUNDS_PER_LAUNCH)
    return generate_standard_draws(size, budget.draw_count, seed, launch)[row]


def _map_round(
    density: Density,
    budget: SamplingBudget,
    seed: int,
    index: int,
    shared: PyTree,
    max_batch_size: int,
    dtype: DTypeLike,
    data: PyTree,
    criterion: StoppingCriterion,
    state: MixtureState,
) -> tuple[MixtureState, tuple[FloatArray, FloatArray, FloatArray]]:
    """Return `_run_round` of round `index` for any number of problems, with the problems first."""
    _, component_count, size = state.mixture.mean.shape
    batch_size = tuning.MIXTURE_BATCH_ELEMENTS // (budget.draw_count * component_count)
    return map_batches(
        _run_round,
        int(np.clip(batch_size, 1, max_batch_size)),
        data,
        criterion,
        state,
        static=(density,),
        shared=(budget, get_round_draws(size, budget, seed, index), shared),
        dtype=dtype,
        batches_per_launch=tuning.MIXTURE_BATCHES_PER_LAUNCH,
    )


def _run_round(
    density: Density, budget: SamplingBudget, standard: Tensor, shared: PyTree, *batch: PyTree
) -> tuple[MixtureState, tuple[Tensor, Tensor, Tensor]]:
    """Return the next state of each problem in `batch`, and its `sample_round`, with the problems last."""
    data, criterion, state = move_batch_first(batch)
    points, *rest = sample = sample_round(density, data, state.mixture, standard, shared)
    state = _advance_state(density, budget, criterion, state, *sample, standard[-1])
    return move_batch_last((state, (points.swapaxes(0, 1), *rest)))


@partial(compile_kernel, static_argnums=(0, 1, 2))
def _run_launch(
    density: Density,
    budget: SamplingBudget,
    batch_size: int,
    data: PyTree,
    criterion: StoppingCriterion,
    state: MixtureState,
    standard: Tensor,
) -> tuple[MixtureState, Tensor]:
    """Run a round for each row of `standard` (rounds, d + 1, draws), on the active problems."""

    def run_round(carry: tuple[Tensor, MixtureState]) -> tuple[Tensor, MixtureState]:
        index, state = carry
        draws = optimization_barrier(standard[index])

        def update_batch(batch: MixtureState, rows: Tensor) -> MixtureState:
            sample = sample_round(density, take_rows(data, rows), batch.mixture, draws)
            return _advance_state(density, budget, take_rows(criterion, rows), batch, *sample, draws[-1])

        return index + 1, update_rows(update_batch, state, state.is_active, batch_size)

    _, state = jax.lax.while_loop(
        lambda carry: (carry[0] < len(standard)) & carry[1].is_active.any(), run_round, (0, state)
    )
    return state, state.is_active.any()


def _advance_state(
    density: Density,
    budget: SamplingBudget,
    criterion: StoppingCriterion,
    state: MixtureState,
    points: Tensor,
    weights: Tensor,
    log_mean: Tensor,
    uniform: Tensor,
) -> MixtureState:
    """Add the result of `sample_round` to `state`, adapt its mixture, and decide whether to continue."""
    count, (old_value, old_error) = state.round_count + 1, state.integral
    fraction = jnp.minimum(tuning.MIXTURE_NEWEST_ROUND_WEIGHT / (count + tuning.MIXTURE_ROUND_OFFSET), 1)
    old_value, log_mean = old_value + jnp.log1p(-fraction), log_mean + jnp.log(fraction)
    value, share = jnp.logaddexp(old_value, log_mean), jax.nn.sigmoid(log_mean - old_value)
    variance = tuning.ERROR_INFLATION**2 * jnp.maximum((weights**2).sum(-1) - 1 / weights.shape[1], 1e-12)
    integral = LogIntegral(
        value,
        jnp.sqrt(
            ((1 - share) * jnp.minimum(old_error, tuning.MIXTURE_MAX_CARRIED_ERROR)) ** 2
            + share**2 * variance
        ),
    )

    max_rounds = budget.max_rounds * jnp.clip(
        (tuning.MIXTURE_REFERENCE_TOL / criterion.tol) ** 2, 1, tuning.MIXTURE_MAX_BUDGET_FACTOR
    )
    shortfall = jnp.maximum(integral.error / criterion.tol, 1) ** 2
    is_promising = (count * shortfall < max_rounds) & (integral.error < tuning.MIXTURE_MAX_PROJECTED_ERROR)
    has_budget = jnp.where(budget.stops_early, is_promising, count < max_rounds)
    is_early = (count < budget.min_rounds) & (criterion.tol <= budget.single_round_tol)
    is_active = is_early | (criterion.is_unmet_by(integral) & has_budget)
    is_adapted = is_active & (
        (count <= tuning.MIXTURE_ADAPTED_ROUNDS) | (count % tuning.MIXTURE_ADAPTATION_PERIOD == 0)
    )
    adapt = partial(adapt_mixture, density.space, state.mixture, points, weights, uniform)
    mixture = jax.lax.cond(is_adapted.any(), adapt, lambda: state.mixture)
    mixture = jax.tree.map(
        lambda new, old: jnp.where(jnp.expand_dims(is_adapted, range(1, old.ndim)), new, old),
        mixture,
        state.mixture,
    )
    return MixtureState(mixture, integral, count, is_active)
