"""Newton's method for the modes of many small densities at once, inside a kernel.

    x <- x + t L L' grad f(x),    (L L')^-1 = -hess f(x) + min_curvature * I,    t by line search

Derivatives are finite differences along the columns of the current L. So they stay accurate however narrow a
mode is, need only the density, and compile many times faster than automatic second derivatives.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from bayesview.backend.types import IndexArray, Tensor
from bayesview.geometry.algebra import dot, rsqrt, sum_terms
from bayesview.inference import tuning
from bayesview.inference.estimate import compute_rounding_error


class Mode(NamedTuple):
    """The Gaussian approximation at a local maximum."""

    position: Tensor  # (d,)
    scale_tril: Tensor  # (d, d): L
    log_density: Tensor  # At `position`.


def maximize_newton(
    log_density: Callable[[Tensor], Tensor], start: Tensor, width: Tensor, step_count: Tensor
) -> Mode:
    """Take up to `step_count` steps from `start` (d, batch), toward modes of about this `width`.

    `log_density` maps points (d, any, batch) to values (any, batch). The batch axis stays last.
    """
    size, batch_size = start.shape
    first, second, pair_index = _build_stencil(size)
    lengths = np.array(tuning.NEWTON_STEP_LENGTHS)[:, None]

    def take_step(mode: Mode) -> Mode:
        rounding = compute_rounding_error(jnp.abs(jnp.nan_to_num(mode.log_density, neginf=0)), start.dtype)
        spacing = jnp.clip(
            tuning.NEWTON_STENCIL_PER_ROUNDING * jnp.sqrt(rounding),
            *tuning.NEWTON_STENCIL_RANGE[start.dtype.name],
        )
        axes = spacing * jnp.concatenate([mode.scale_tril, -mode.scale_tril, 0 * mode.scale_tril[:, :1]], 1)
        offsets = axes[:, first] + axes[:, second]
        penalty = tuning.NEWTON_MIN_CURVATURE / 2 * dot(offsets, offsets)
        values = optimization_barrier(log_density(mode.position[:, None] + offsets) - penalty)
        center, forward, backward = values[0], values[1 : size + 1], values[size + 1 : 2 * size + 1]
        mixed = forward[:, None] + forward - values[pair_index] - center
        curvature = jnp.where(np.eye(size, dtype=bool)[..., None], 2 * center - forward - backward, mixed)
        scale_tril, gradient = _whiten(
            mode.scale_tril, (forward - backward) / (2 * spacing), curvature / spacing**2
        )
        step = sum_terms(scale_tril[:, j] * gradient[j] for j in range(size))
        step = step / jnp.maximum(1, reduce(jnp.maximum, jnp.abs(step)))
        length, value = select_best(
            lengths, optimization_barrier(log_density(mode.position[:, None] + lengths * step[:, None]))
        )
        return Mode(mode.position + length * step, scale_tril, value)

    def advance(state: tuple[Tensor, Mode, Tensor]) -> tuple[Tensor, Mode, Tensor]:
        count, old, is_done = state
        new = take_step(old)
        volume_ratio = reduce(
            jnp.multiply, (new.scale_tril[i, i] / old.scale_tril[i, i] for i in range(size))
        )
        is_converged = new.log_density - old.log_density < tuning.NEWTON_MIN_GAIN
        is_converged &= jnp.abs(volume_ratio - 1) < tuning.NEWTON_MAX_VOLUME_CHANGE
        # A finished row is frozen, so that its result does not depend on the other rows.
        mode = jax.tree.map(partial(jnp.where, is_done), old, new)
        return count + 1, mode, is_done | is_converged | (count + 1 >= jnp.nan_to_num(step_count))

    scale_tril = jnp.eye(size)[..., None] * jnp.broadcast_to(width, start.shape)
    state = 0, Mode(start, scale_tril, jnp.full(batch_size, -jnp.inf)), jnp.zeros(batch_size, bool)
    return jax.lax.while_loop(lambda state: ~state[2].all(), advance, state)[1]


def select_best(candidates: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first of `candidates` with the highest of `scores`, and that score."""
    best, maximum = candidates[0], scores[0]
    for candidate, score in zip(candidates[1:], scores[1:], strict=True):
        best, maximum = (
            jnp.where(score > maximum, candidate, best),
            jnp.where(score > maximum, score, maximum),
        )
    return best, maximum


def _build_stencil(size: int) -> tuple[IndexArray, IndexArray, IndexArray]:
    """Return each stencil point as two indices into (axes, -axes, 0), and the index of axis i + axis j."""
    rows, columns = np.tril_indices(size, -1)
    first = np.concatenate([[2 * size], np.arange(2 * size), rows])
    second = np.concatenate([np.full(2 * size + 1, 2 * size), columns])
    pair_index = np.zeros((size, size), int)
    pair_index[rows, columns] = 2 * size + 1 + np.arange(len(rows))
    return first, second, pair_index + pair_index.T


def _whiten(scale_tril: Tensor, gradient: Tensor, curvature: Tensor) -> tuple[Tensor, Tensor]:
    """Return `scale_tril` and `gradient` in axes where `curvature` is the identity, by Cholesky's method.

    Pivots are raised where the curvature is not positive definite, so that steps still increase the density.
    """
    size = len(scale_tril)
    table = jnp.concatenate([gradient[None], scale_tril, curvature]).swapaxes(0, 1)
    columns: list[Tensor] = []
    for j in reversed(range(size)):
        column, coupling = table[j], table[j, size + 1 : size + 1 + j]
        diagonal = [jnp.maximum(jnp.abs(table[i, size + 1 + i]), 1e-3) for i in range(j + 1)]
        pivot = reduce(jnp.maximum, (coupling[i] ** 2 / diagonal[i] for i in range(j)), diagonal[j])
        columns.insert(0, column[: size + 1] * rsqrt(pivot))
        table = table[:j, :-1] - column[:-1] * (coupling / pivot)[:, None]
    table = jnp.stack(columns, 1)
    gradient, scale_tril = table[0], table[1:]
    # Where the curvature is positive definite, its minimum already keeps every axis this short.
    longest = reduce(jnp.maximum, jnp.abs(scale_tril))
    shrinkage = 1 / jnp.maximum(1, longest * tuning.NEWTON_MIN_CURVATURE**0.5)
    return scale_tril * shrinkage, gradient * shrinkage
