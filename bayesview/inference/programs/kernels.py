"""Prior draws and densities of a program on one view, for any number of positions."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesview.backend.batching import map_padded_batches
from bayesview.backend.compilation import compile_kernel
from bayesview.backend.types import FloatArray, Tensor
from bayesview.backend.vectorization import map_last_axis
from bayesview.inference import tuning
from bayesview.inference.programs.density import Program


class ViewTerms(NamedTuple):
    """The log densities of one view at each position."""

    object_prior: Tensor  # Of all latents outside the plate.
    view_prior: Tensor
    likelihood: Tensor  # At the given power.
    slope: Tensor  # Of `likelihood`, with respect to the power.


def sample_positions(
    program: Program, view: FloatArray, count: int, rng: np.random.Generator, given: FloatArray | None = None
) -> FloatArray:
    """Return `count` prior draws of a position for one `view` that start with `given` (count, n)."""
    kernel = partial(_sample_positions, program, view)
    given = None if given is None or not given.shape[1] else given
    return map_padded_batches(kernel, tuning.SMC_BATCH_SIZE, rng.integers(2**62, size=count), given)


def evaluate_positions(
    program: Program, view: FloatArray, positions: FloatArray, power: float = 1.0
) -> ViewTerms:
    """Return the terms of one `view` at each of `positions` (count, d)."""
    kernel = partial(_evaluate_positions, program, view, np.float64(power))
    return map_padded_batches(kernel, tuning.SMC_BATCH_SIZE, positions)


def compute_view_terms(
    program: Program, view: Array, power: Array, object_latents: Array, view_latents: Array
) -> ViewTerms:
    """Inside a kernel, return the terms of one `view` at one position."""
    terms, slopes = jax.jvp(
        lambda power: program.evaluate_view(object_latents, view_latents, view, power, program.target_count)[
            0
        ],
        (power,),
        (jnp.ones_like(power),),
    )
    return ViewTerms(terms.shared + terms.object, terms.view, terms.likelihood, slopes.likelihood)


@partial(compile_kernel, static_argnums=0)
def _sample_positions(program: Program, view: Array, seeds: Array, given: Array | None) -> Array:
    return jax.vmap(program.sample_position, (0, None, 0))(jax.vmap(jax.random.key)(seeds), view, given)


@partial(compile_kernel, static_argnums=0)
def _evaluate_positions(program: Program, view: Array, power: Array, positions: Array) -> ViewTerms:
    program.check_state()
    return map_last_axis(
        partial(compute_view_terms, program, view, power), *jnp.split(positions.T, [program.object_size])
    )
