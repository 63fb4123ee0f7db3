"""Hamiltonian Monte Carlo moves of a batch of particles, in one launch.

Symmetries spread the particles far wider than any one mode, so their covariance is no mass matrix. The mean
squared gradient, which equals the mean curvature, is.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier

from bayesview.backend.types import Tensor
from bayesview.backend.vectorization import map_last_axis
from bayesview.inference import tuning


class MoveNoise(NamedTuple):
    """The random numbers of one move."""

    momentum: Tensor  # (particles, trajectories, d): standard normal
    jitter: Tensor  # (particles, trajectories): factors of the step size
    threshold: Tensor  # (particles, trajectories): standard exponential

    @classmethod
    def draw(cls, rng: np.random.Generator, count: int, size: int) -> "MoveNoise":
        """Return the numbers for `count` particles with `size` coordinates."""
        shape = count, len(tuning.SMC_TRAJECTORY_LENGTHS)
        momentum = rng.standard_normal((*shape, size), np.float32)
        return cls(momentum, rng.uniform(*tuning.SMC_STEP_JITTER, shape), rng.standard_exponential(shape))


class Move(NamedTuple):
    """The result of one move for each particle."""

    position: Tensor  # (particles, d)
    acceptance_rate: Tensor
    step_count: Tensor  # Evaluations of the gradient.
    has_finite_gradient: Tensor  # At the start.


class _Point(NamedTuple):
    position: Array  # (d, particles)
    log_density: Array
    gradient: Array


def move_particles(
    log_density: Callable[[Array], Array],
    positions: Array,
    noise: MoveNoise,
    step_size: Array,
    is_moving: Array,
) -> Move:
    """Inside a kernel, run each of `SMC_TRAJECTORY_LENGTHS` on the coordinates where `is_moving` (d,).

    A `step_size` of 0 only evaluates the gradient.
    """

    @jax.jit
    def evaluate(position: Array) -> _Point:
        return _Point(position, *map_last_axis(jax.value_and_grad(log_density), position))

    start, noise = evaluate(_move_particles_last(positions)), jax.tree.map(_move_particles_last, noise)
    scales = jnp.where(is_moving, 1 / jnp.sqrt(jnp.nanmean(start.gradient**2, 1) + 1e-300), 0)
    width = jnp.nanmedian(jnp.where(is_moving, start.position.std(1) / scales, np.nan))
    step_counts = jnp.ceil(np.array(tuning.SMC_TRAJECTORY_LENGTHS) * width / step_size)
    step_counts = jnp.nan_to_num(step_counts).clip(*tuning.SMC_LEAPFROG_STEPS).astype(int) * (step_size > 0)

    def run_trajectory(old: _Point, inputs: tuple[MoveNoise, Array]) -> tuple[_Point, Array]:
        (initial, jitter, threshold), step_count = inputs
        lengths, initial = optimization_barrier((step_size * scales[:, None] * jitter, initial.astype(float)))

        def push(momentum: Array, point: _Point) -> Array:
            return momentum + jnp.where(lengths > 0, lengths * point.gradient / 2, 0)

        def take_step(_: int, state: tuple[_Point, Array]) -> tuple[_Point, Array]:
            momentum = push(state[1], state[0])
            point = evaluate(state[0].position + lengths * momentum)
            return point, push(momentum, point)

        new, momentum = jax.lax.fori_loop(0, step_count, take_step, (old, initial))
        is_accepted = new.log_density - old.log_density + (initial**2 - momentum**2).sum(0) / 2 > -threshold
        return jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), new, old), is_accepted

    end, is_accepted = jax.lax.scan(run_trajectory, start, (noise, step_counts))
    step_count = jnp.full(len(positions), 1 + step_counts.sum())
    return Move(
        end.position.T, is_accepted.astype(float).mean(0), step_count, jnp.isfinite(start.gradient).all(0)
    )


def _move_particles_last(array: Array) -> Array:
    """Move the first axis last. The array is flattened, or XLA would keep its order in memory."""
    moved = jnp.moveaxis(array, 0, -1)
    return optimization_barrier(moved.ravel()).reshape(moved.shape)
