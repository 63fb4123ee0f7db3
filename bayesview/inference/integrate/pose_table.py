"""log P(V | T) in the isotropic world, as an average over a table of draws of the stored poses.

    P(V | T) = E[p(V | A, B)],    A ~ P(stored poses | T),    B uniform
    rows of V | A, B  ~  N(B mean_j, I + B covariance B')

Each row of the table is paired with one draw of B from a proposal that is adapted to the pair, so the cost
does not depend on the number of stored views. Pages of the table are drawn while any pair needs them. A
target that fits badly moves the posterior of A away from the table, and its standard error then shows it.

Lengths are in units of the target's noise. Inside a batch, arrays end in the axes (pairs, draws).
"""

import itertools
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from bayesview.backend import device
from bayesview.backend.batching import LaunchShape, fill_rows, pad_rows, update_rows
from bayesview.backend.compilation import compile_kernel
from bayesview.backend.trees import move_batch_last, take_rows
from bayesview.backend.types import FloatArray, Tensor
from bayesview.geometry.algebra import dot, multiply_symmetric, sum_terms
from bayesview.geometry.rotations import quaternion_to_camera_entries
from bayesview.inference import tuning
from bayesview.inference.estimate import (
    LogIntegral,
    StoppingCriterion,
    compute_rounding_error,
    compute_upper_bound,
)
from bayesview.inference.integrate import rotation_proposal as rotations
from bayesview.inference.integrate.rotation_proposal import RotationProposal, RotationSample
from bayesview.inference.integrate.table_pages import Page, Statistics, Summary, build_pages

_BLOCKS_PER_PAGE = tuning.TABLE_PAGE_SIZE // tuning.TABLE_BLOCK_SIZE


class Pairs(NamedTuple):
    """The pairs of one launch."""

    owner: Tensor  # (pairs,): the index of the object
    inside: Tensor  # (pairs, rows, 2): the target in that object's row basis
    outside: Tensor  # (pairs, 2, 2): the scatter matrix of the target's remainder
    row_count: Tensor  # (pairs,): the target's rows, before the change of basis
    criterion: StoppingCriterion  # Of the integral without the constant -row_count * log(2 pi).
    max_draws: Tensor  # (pairs,)
    max_misfit: Tensor  # (pairs,): a value this many nats below the typical one is not trusted


class _State(NamedTuple):
    factor: Tensor  # (pairs, 2, 4, 4): of the proposal's scatter matrices
    fraction: Tensor  # (pairs, 1)
    typical_value: Tensor  # (pairs,): of a target that shows the object
    absorbed: Tensor  # (pairs,): the fraction of a misfit that other stored poses might absorb
    integral: LogIntegral
    mean_square: Tensor  # Of the means of groups of weights, divided by the squared integral.
    draw_count: Tensor
    is_active: Tensor
    upper_bound: Tensor  # Heuristic.


def select_launch_shapes(row_count: int) -> tuple[LaunchShape, LaunchShape]:
    """Return the sizes of a launch in pairs and in objects, for tables whose shapes have `row_count` rows."""
    divisor = -(-row_count // tuning.TABLE_MIN_ROWS)
    return tuning.TABLE_LAUNCH.select(divisor), tuning.TABLE_OBJECT_LAUNCH.select(divisor)


def integrate_table(
    draw_page: Callable[[int, Tensor], Statistics], pairs: Pairs, gain: float, seed: int, dtype: np.dtype
) -> tuple[LogIntegral, FloatArray]:
    """Return log P(V | T) of `pairs`, which may miss their criterion, and a heuristic upper bound on each.

    `draw_page(index, is_needed)` returns a page of draws for the objects that still have active pairs.
    """
    pair_count, (launch, object_launch) = len(pairs.owner), select_launch_shapes(pairs.inside.shape[1])
    (tol, threshold), offset = pairs.criterion, -pairs.row_count * np.log(2 * np.pi)
    is_needed = np.arange(object_launch.capacity) <= pairs.owner.max()
    reference = np.zeros((object_launch.capacity, pairs.inside.shape[1], 3), dtype)
    with device.use_precision(dtype):
        pairs = pairs._replace(criterion=StoppingCriterion(tol, threshold - offset))
        pairs = jax.device_put(pad_rows(pairs, launch.capacity))
        for index in itertools.count():
            statistics = draw_page(index, is_needed)
            page, summary = build_pages(
                object_launch.batch_size, is_needed, statistics, gain, reference, index == 0
            )
            if not index:
                standard = _get_draws(
                    tuning.TABLE_ADAPTATION_STEPS, tuning.TABLE_ADAPTATION_DRAWS, dtype, seed, 0
                )
                state, reference = (
                    _start_pairs(launch.batch_size, pair_count, pairs, page, summary, standard),
                    summary.shape,
                )
            standard = _get_draws(_BLOCKS_PER_PAGE, tuning.TABLE_BLOCK_SIZE, dtype, seed, index + 1)
            state, is_needed = _score_page(launch.batch_size, pairs, page, state, standard)
            if not (is_needed := jax.device_get(is_needed)).any():
                break
        (value, error), upper = take_rows(
            jax.device_get((state.integral, state.upper_bound)), slice(pair_count)
        )
    return LogIntegral(value + offset, error.astype(float)), upper + offset


@lru_cache(maxsize=256)
def _get_draws(block_count: int, draw_count: int, dtype: np.dtype, *seed: int) -> Tensor:
    return jax.device_put(rotations.generate_rotation_draws(block_count, draw_count, *seed).astype(dtype))


def _load_block(page: Page, owner: Tensor, block: Tensor, draw_count: int) -> Page:
    """Return the first `draw_count` draws of `block` of each `owner`, with the axes (..., pairs, draws)."""
    blocks = jax.tree.map(lambda leaf: leaf[owner, block, ..., :draw_count], page)
    # A CPU vectorizes no loop with a fused gather. On a GPU the copy would cost more than the arithmetic.
    blocks = blocks if device.is_accelerator() else optimization_barrier(blocks)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -2), blocks)


def _load_pairs(pairs: Pairs, rows: Tensor) -> Pairs:
    """Return these `rows` of `pairs`, with the axes (..., pairs, 1)."""
    return optimization_barrier(
        jax.tree.map(lambda leaf: leaf[..., None], move_batch_last(take_rows(pairs, rows)))
    )


def _compute_weights(block: Page, pairs: Pairs, sample: RotationSample) -> tuple[Tensor, Tensor]:
    """Return the importance weights (pairs, draws) divided by their maximum, and the log of that maximum."""
    camera, entries = quaternion_to_camera_entries(sample.quaternion), ((0, 0), (0, 1), (1, 1))

    def square_residual(mean: Tensor, point: Tensor) -> list[Tensor]:
        residual = [point[a] - dot(camera[a], mean) for a in range(2)]
        return [residual[a] * residual[b] for a, b in entries]

    if len(block.mean) <= tuning.TABLE_MAX_UNROLLED_ROWS:
        scatter = [
            sum_terms(terms) for terms in zip(*map(square_residual, block.mean, pairs.inside), strict=True)
        ]
    else:
        scatter = [
            terms.sum(0) for terms in square_residual(block.mean.swapaxes(0, 1), pairs.inside.swapaxes(0, 1))
        ]
    sxx, sxy, syy = (inside + pairs.outside[entry] for inside, entry in zip(scatter, entries, strict=True))
    covariance = [[block.covariance[min(i, j), max(i, j)] for j in range(3)] for i in range(3)]
    (cxx, cxy), (_, cyy) = multiply_symmetric(
        camera, [[dot(row, axis) for row in covariance] for axis in camera]
    )
    cxx, cyy = cxx + 1, cyy + 1
    determinant = cxx * cyy - cxy * cxy
    distance = (cyy * sxx - 2 * cxy * sxy + cxx * syy) / determinant
    log_weights = (
        block.log_weight - (distance + pairs.row_count * jnp.log(determinant)) / 2 - jnp.log(sample.density)
    )
    log_weights = optimization_barrier(jnp.where(log_weights < np.inf, log_weights, -1e30))
    maximum = log_weights.max(-1, keepdims=True)
    return optimization_barrier(jnp.exp(log_weights - maximum)), maximum[:, 0]


@partial(compile_kernel, static_argnums=0)
def _start_pairs(
    batch_size: int, pair_count: int, pairs: Pairs, page: Page, summary: Summary, standard: Tensor
) -> _State:
    """Initialize each pair's proposal, and adapt it once for each row of `standard`."""
    moments = jnp.einsum("ora,orb->oab", summary.shape, summary.shape)

    def start_batch(rows: Tensor) -> _State:
        batch, owner = _load_pairs(pairs, rows), pairs.owner[rows]
        shape, pose_variance, point_variance = take_rows(summary, owner)
        overlap = (pairs.inside[rows][..., None] * shape[:, :, None]).sum(1)
        variance = 1 + (pose_variance / pairs.row_count[rows] + point_variance) / 3
        inputs = jax.tree.map(
            lambda leaf: leaf[..., None], move_batch_last((overlap, moments[owner], variance))
        )

        def adapt(index: Tensor, proposal: RotationProposal) -> RotationProposal:
            factor, draws = optimization_barrier(
                (rotations.factorize_scatter(proposal.scatter), standard[index])
            )
            sample = rotations.sample_rotations(factor, proposal.fraction, draws)
            weights, _ = _compute_weights(
                _load_block(page, owner, index % _BLOCKS_PER_PAGE, draws.shape[1]), batch, sample
            )
            return rotations.adapt_rotations(proposal, sample, weights)

        proposal = rotations.initialize_rotations(*optimization_barrier(inputs))
        scatter, fraction = jax.lax.fori_loop(0, len(standard), adapt, proposal)
        spread = (pose_variance + point_variance) / 3
        absorbed, zeros = (
            jnp.maximum(spread / (spread + tuning.TABLE_ABSORBING_SPREAD), tuning.TABLE_MIN_ABSORBED),
            jnp.zeros(len(rows)),
        )
        # The expected residual, the spread of the shape, and the cost of locating three angles.
        typical_value = -pairs.row_count[rows] * (1 + jnp.log1p(point_variance / 3))
        typical_value -= 1.5 * jnp.log1p(jnp.trace(moments, 0, 1, 2)[owner] / variance)
        factor = rotations.factorize_scatter(scatter).transpose(2, 3, 0, 1)
        return _State(
            factor,
            fraction,
            typical_value,
            absorbed,
            LogIntegral(zeros - 1e30, zeros),
            zeros,
            zeros,
            zeros == 0,
            zeros,
        )

    return fill_rows(start_batch, np.arange(len(pairs.owner)) < pair_count, batch_size)


@partial(compile_kernel, static_argnums=0)
def _score_page(
    batch_size: int, pairs: Pairs, page: Page, state: _State, standard: Tensor
) -> tuple[_State, Tensor]:
    """Add each block of `page` to the pairs that are still active. Also return which objects need more."""

    def score_block(index: Tensor, state: _State) -> _State:
        draws = optimization_barrier(standard[index])

        def score_batch(batch: _State, rows: Tensor) -> _State:
            sample = rotations.sample_rotations(
                optimization_barrier(batch.factor).transpose(2, 3, 0, 1), batch.fraction, draws
            )
            block = _load_block(page, pairs.owner[rows], index, draws.shape[1])
            return _advance_state(
                batch, take_rows(pairs, rows), *_compute_weights(block, _load_pairs(pairs, rows), sample)
            )

        return update_rows(score_batch, state, state.is_active, batch_size)

    state = jax.lax.fori_loop(0, len(standard), score_block, state)
    return state, (state.is_active & (pairs.owner == np.arange(len(page.mean))[:, None])).any(1)


def _advance_state(state: _State, pairs: Pairs, weights: Tensor, log_scale: Tensor) -> _State:
    """Add a block of `weights` times exp(`log_scale`) to `state`, and decide which pairs need another."""
    # Repeats of one draw of the stored poses share a group, so the groups are independent.
    groups = sum_terms(jnp.split(weights, tuning.TABLE_GROUP_SIZE, -1)) / tuning.TABLE_GROUP_SIZE
    draw_count = state.draw_count + weights.shape[1]
    fraction, old_value = weights.shape[1] / draw_count, state.integral.value
    value = jnp.logaddexp(old_value + jnp.log1p(-fraction), log_scale + jnp.log(fraction * groups.mean(-1)))
    mean_square = (1 - fraction) * state.mean_square * jnp.exp(2 * (old_value - value))
    mean_square += fraction * (groups**2).mean(-1) * jnp.exp(2 * (log_scale - value))
    misfit = jnp.maximum(state.typical_value - value, 0)
    inflation = tuning.TABLE_ERROR_INFLATION + tuning.TABLE_INFLATION_PER_MISFIT * jnp.minimum(
        misfit, tuning.TABLE_MAX_INFLATED_MISFIT
    )
    variance = inflation**2 * jnp.maximum(mean_square - 1, 0) * tuning.TABLE_GROUP_SIZE / draw_count
    # Residuals are formed before they are squared, so rounding grows as the root of the target's power.
    rounding = compute_rounding_error(
        jnp.sqrt((pairs.inside**2).sum((1, 2)) * jnp.abs(value)) + jnp.abs(value), weights.dtype
    )
    # A large misfit can favor stored poses that no row of the table is near, so the error is then unknown.
    integral = LogIntegral(
        value, jnp.where(misfit < pairs.max_misfit, jnp.sqrt(variance + rounding**2), np.inf)
    )
    absorbed = state.absorbed * misfit - (1 - state.absorbed) * tuning.TABLE_TAIL_COST
    upper = value + tuning.TABLE_PRUNE_MARGIN + jnp.maximum(absorbed, 0)
    upper = jnp.minimum(upper, compute_upper_bound(integral))
    shortfall = (integral.error / pairs.criterion.tol) ** 2
    has_budget = (draw_count * shortfall < tuning.TABLE_PROJECTION_SLACK * pairs.max_draws) & (
        draw_count < pairs.max_draws
    )
    is_active = (shortfall > 1) & ~(upper < pairs.criterion.prune_threshold) & has_budget
    return state._replace(
        integral=integral,
        mean_square=mean_square,
        draw_count=draw_count,
        is_active=is_active,
        upper_bound=upper,
    )
