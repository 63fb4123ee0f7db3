"""The integral of a `Density` p that is nearly one Gaussian g, inside a kernel.

    Z = Z_g (1 + E_q[(p(x) + p(-x)) / 2 - g(x)) / q(x)] / Z_g),    x measured from the mode

Importance sampling estimates only what the Gaussian misses, and antithetic pairs cancel the skew. A few
hundred draws then do the work of thousands.
"""

from functools import lru_cache, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from scipy.stats import multivariate_t

from bayesview.backend.batching import update_rows
from bayesview.backend.trees import move_batch_last, take_rows
from bayesview.backend.types import PyTree, Tensor
from bayesview.density.interface import Density
from bayesview.geometry.algebra import sum_terms
from bayesview.inference import tuning
from bayesview.inference.estimate import LogIntegral
from bayesview.inference.integrate.proposal import compute_laplace_mass, generate_standard_draws
from bayesview.inference.modes.newton import Mode


class AntitheticDraws(NamedTuple):
    """Blocks of standard t draws, of which the second half are the negatives of the first."""

    points: Tensor  # (blocks, d, 2 * pairs)
    inverse_density: Tensor  # (blocks, pairs): 1 / q, with the Gaussian's mass as the unit
    gaussian_weight: Tensor  # (blocks, pairs): g / q


@lru_cache(maxsize=16)
def get_antithetic_draws(size: int, dtype: np.dtype, seed: int) -> AntitheticDraws:
    """Return the draws for `size` coordinates on the device. Call it inside `use_precision(dtype)`."""
    block_count, pair_count = tuning.SINGLE_MODE_BLOCKS, tuning.SINGLE_MODE_PAIRS
    rounds = generate_standard_draws(size, block_count * pair_count // tuning.MIXTURE_ROUNDS_PER_LAUNCH, seed)
    draws = rounds[:, :-1].mT.reshape(block_count, pair_count, size)
    student = multivariate_t(np.zeros(3), df=tuning.MIXTURE_DEGREES_OF_FREEDOM)
    log_density = student.logpdf(draws.reshape(-1, 3)).reshape(block_count, pair_count, -1).sum(-1)
    inverse_density = np.exp(-log_density - size / 2 * np.log(2 * np.pi))
    arrays = np.hstack([draws, -draws]).mT, inverse_density, np.exp(-(draws**2).sum(-1) / 2) * inverse_density
    return AntitheticDraws._make(jax.device_put(np.ascontiguousarray(array, dtype)) for array in arrays)


def integrate_single_mode(
    density: Density,
    data: PyTree,
    mode: Mode,
    tol: Tensor,
    is_active: Tensor,
    draws: AntitheticDraws,
    batch_size: int,
) -> LogIntegral:
    """Add blocks of `draws` at each active `mode` until its error is within `tol`, or is projected not to be.

    The error is infinite for inactive rows, and for a mode too wide to be told from its depth reflection.
    """
    size = mode.position.shape[1]
    block_count, pair_count = draws.inverse_density.shape
    angles = np.flatnonzero(density.space.is_periodic(size))
    is_active &= (mode.scale_tril[:, angles] ** 2).sum(-1).min(-1) < tuning.SINGLE_MODE_MAX_WIDTH**2

    def add_block(carry: tuple[Tensor, Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        index, sums, error, is_active = carry
        points, inverse_density, gaussian_weight = optimization_barrier(take_rows(draws, index))

        def add_batch(batch_sums: Tensor, rows: Tensor) -> Tensor:
            batch = move_batch_last(take_rows((data, mode), rows))
            batch_data, (position, scale_tril, peak) = optimization_barrier(
                jax.tree.map(lambda leaf: leaf[..., None], batch)
            )
            offsets = optimization_barrier(
                [sum_terms(scale_tril[i, j] * points[j] for j in range(i + 1)) for i in range(size)]
            )
            log_ratios = (
                density.log_density(
                    [x + offset for x, offset in zip(position, offsets, strict=True)], batch_data
                )
                - peak
            )
            is_inside = reduce(jnp.maximum, (jnp.abs(offsets[i]) for i in angles)) < np.pi
            ratios = optimization_barrier(
                jnp.exp(jnp.where(is_inside & (log_ratios < np.inf), log_ratios, -np.inf))
            )
            excess = sum_terms(jnp.split(ratios, 2, -1)) * (inverse_density / 2) - gaussian_weight
            return batch_sums + jnp.stack(
                [excess.sum(-1), (excess**2).sum(-1), jnp.full(len(rows), pair_count)], -1
            )

        sums = update_rows(add_batch, sums, is_active, batch_size)
        mean, mean_square, count = sums[:, 0] / sums[:, 2], sums[:, 1] / sums[:, 2], sums[:, 2]
        variance = jnp.maximum(mean_square - mean**2, tuning.SINGLE_MODE_MIN_VARIANCE) / count
        error = jnp.where(
            is_active, tuning.ERROR_INFLATION * jnp.sqrt(variance) / jnp.maximum(1 + mean, 1e-9), error
        )
        return (
            index + 1,
            sums,
            error,
            is_active & (error > tol) & ((index + 1) * (error / tol) ** 2 < block_count),
        )

    start = 0, jnp.zeros((len(tol), 3)), jnp.full(len(tol), np.inf), is_active
    _, sums, error, _ = jax.lax.while_loop(lambda carry: carry[3].any(), add_block, start)
    correction = jnp.log(jnp.maximum(1 + sums[:, 0] / jnp.maximum(sums[:, 2], 1), 1e-9))
    return LogIntegral(compute_laplace_mass(mode) + np.log(1 + density.space.mirrored) + correction, error)
