"""Pages of a pose table: weighted draws of an object's stored poses A, with the shape's posterior given each.

    rows of M | A, T  ~  N(rows of U H^-1, H^-1),    with U and H as in `density.gram`

Each draw is rotated to match a common reference shape. The target's pose is uniform, so that changes no
expectation, but it lets one proposal for that pose serve all draws. Arrays have their draws last.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from bayesview.backend.batching import fill_rows
from bayesview.backend.compilation import compile_kernel
from bayesview.backend.trees import take_rows
from bayesview.backend.types import Tensor
from bayesview.density.relative_poses import GRAM_DENSITY, GramData, compute_precision, decode_camera_rows
from bayesview.geometry.algebra import Matrix, compute_adjugate, cross, dot, rsqrt, sum_terms
from bayesview.inference import tuning
from bayesview.inference.integrate.mixture import sample_round
from bayesview.inference.integrate.proposal import Mixture
from bayesview.inference.weights import thin_draws


class Statistics(NamedTuple):
    """The statistics of weighted draws of each object's stored poses."""

    information: Tensor  # (objects, rows, 3, draws): U, in the object's row basis
    precision: Tensor  # (objects, 3, 3, draws): H
    weights: Tensor  # (objects, draws)


class Page(NamedTuple):
    """The shape's posterior, in units of the target's noise, in blocks of draws."""

    mean: Tensor  # (objects, blocks, rows, 3, draws)
    covariance: Tensor  # (objects, blocks, 3, 3, draws)
    log_weight: Tensor  # (objects, blocks, draws). The weights of a page have mean 1.


class Summary(NamedTuple):
    """The moments of a page."""

    shape: Tensor  # (objects, rows, 3): the mean
    pose_variance: Tensor  # (objects,): the variance between draws, summed over all coordinates of the mean
    point_variance: Tensor  # (objects,): the trace of the covariance within a draw


@partial(compile_kernel, static_argnums=0)
def draw_statistics(
    batch_size: int, is_needed: Tensor, data: GramData, mixture: Mixture, views: Tensor, standard: Tensor
) -> Statistics:
    """Draw one page from each `mixture` that `is_needed`, with a round for each row of `standard`.

    `views` (objects, rows, 2r) is the measurement matrix times the gains, in the object's row basis.
    """
    group_size = tuning.TABLE_THINNING

    def draw_batch(rows: Tensor) -> Statistics:
        batch_data, batch_mixture = take_rows((data, mixture), rows)

        def draw_round(standard: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            points, weights, log_mean = sample_round(GRAM_DENSITY, batch_data, batch_mixture, standard)
            points = thin_draws(points, weights, group_size, standard[-1, : weights.shape[1] // group_size])
            return points, sum_terms(jnp.split(weights, group_size, -1)), log_mean

        points, weights, log_means = jax.lax.map(draw_round, standard)
        weights = weights * jax.nn.softmax(log_means, 0)[..., None]
        points, weights = optimization_barrier(
            [jnp.moveaxis(leaf, 0, -2).reshape(*leaf.shape[1:-1], -1) for leaf in (points, weights)]
        )
        cameras = decode_camera_rows(points)[0]
        cameras = cameras[:2] + optimization_barrier(cameras[2:])
        columns = views[rows].transpose(2, 0, 1)[..., None]
        information = [
            dot(columns, [jnp.expand_dims(row[a] + 0 * weights, 1) for row in cameras]) for a in range(3)
        ]
        precision = jnp.array(compute_precision(cameras, batch_data.weights.T[..., None]))
        return Statistics(jnp.stack(information, 2), jnp.moveaxis(precision, 2, 0), weights)

    return fill_rows(draw_batch, is_needed, batch_size)


@compile_kernel
def repeat_draws(statistics: Statistics) -> Statistics:
    """Fill a page with fewer, costly draws, such that the repeats of each form one group of a block."""

    def repeat(draws: Tensor) -> Tensor:
        blocks = draws.reshape(*draws.shape[:-1], -1, tuning.TABLE_BLOCK_SIZE // tuning.TABLE_GROUP_SIZE)
        return jnp.tile(blocks, tuning.TABLE_GROUP_SIZE).reshape(*draws.shape[:-1], -1)

    return jax.tree.map(repeat, statistics)


@partial(compile_kernel, static_argnums=0)
def build_pages(
    batch_size: int,
    is_needed: Tensor,
    statistics: Statistics,
    gain: Tensor,
    reference: Tensor,
    is_first: Tensor,
) -> tuple[Page, Summary]:
    """Return the page of each object that `is_needed`, for a target with this `gain`.

    Draws are aligned to the `reference` shapes (objects, rows, 3), or to their own mean if `is_first`.
    """

    def build_batch(rows: Tensor) -> tuple[Page, Summary]:
        information, precision, weights = take_rows(statistics, rows)
        weights = optimization_barrier(weights / weights.mean(-1, keepdims=True))
        cofactors, determinant = compute_adjugate(
            optimization_barrier(precision / precision[:, :1, :1]).transpose(1, 2, 0, 3)
        )
        inverse = optimization_barrier(
            jnp.moveaxis(jnp.array(cofactors) / (determinant * precision[:, 0, 0]), 2, 0)
        )
        mean = _multiply(gain * information, inverse)

        def average(values: Tensor) -> Tensor:
            return jnp.einsum("o...n,on->o...", values, weights) / weights.shape[1]

        def align(_: Tensor, state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
            rotation = _orthogonalize(jnp.einsum("oran,orb->oabn", mean, state[0]))
            aligned = _multiply(mean, rotation)
            return average(aligned), rotation, aligned

        start = jnp.where(is_first, mean[np.arange(len(rows)), ..., weights.argmax(1)], reference[rows])
        shape, rotation, aligned = jax.lax.fori_loop(0, 1 + is_first, align, (start, inverse, mean))
        covariance = _multiply(rotation.swapaxes(1, 2), _multiply(gain**2 * inverse, rotation))
        variances = (
            average(optimization_barrier((aligned - shape[..., None]) ** 2)).sum((1, 2)),
            jnp.trace(average(covariance), 0, 1, 2),
        )
        page = Page(aligned, covariance, jnp.log(weights + 1e-30))
        split = partial(jnp.split, indices_or_sections=weights.shape[1] // tuning.TABLE_BLOCK_SIZE, axis=-1)
        return jax.tree.map(lambda leaf: jnp.stack(split(leaf), 1), page), Summary(shape, *variances)

    return fill_rows(build_batch, is_needed, batch_size)


def _multiply(first: Tensor, second: Tensor) -> Tensor:
    """Return the products of matrices (objects, m, 3, draws) and (objects, 3, 3, draws)."""
    return optimization_barrier(sum_terms(first[:, :, i, None] * second[:, None, i] for i in range(3)))


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Return orthogonal matrices near the polar factors of `matrices` (objects, 3, 3, draws)."""

    def normalize(matrix: Matrix, sign: Tensor = 1) -> Matrix:
        scale = optimization_barrier(sign * rsqrt(sum_terms(dot(row, row) for row in matrix) + 1e-30))
        return [[entry * scale for entry in row] for row in matrix]

    def add(first: Matrix, second: Matrix) -> Matrix:
        return jax.tree.map(jnp.add, first, second)

    def take_newton_step(_: Tensor, matrix: Matrix) -> Matrix:
        cofactors = optimization_barrier([cross(matrix[i - 2], matrix[i - 1]) for i in range(3)])
        return add(
            normalize(matrix), normalize(cofactors, jnp.where(dot(matrix[0], cofactors[0]) < 0, -1, 1))
        )

    # The small identity term determines the rotation about an axis along which the shape has no extent.
    start = add(normalize(matrices.transpose(1, 2, 0, 3)), (1e-3 * np.eye(3)).tolist())
    first, second, third = jnp.array(jax.lax.fori_loop(0, tuning.TABLE_POLAR_STEPS, take_newton_step, start))
    first = optimization_barrier(first * rsqrt(dot(first, first)))
    second = optimization_barrier(second - first * dot(first, second))
    second = optimization_barrier(second * rsqrt(dot(second, second)))
    normal = jnp.stack(cross(first, second))
    rotation = jnp.stack([first, second, normal * jnp.where(dot(normal, third) < 0, -1, 1)])
    return optimization_barrier(jnp.moveaxis(rotation, 2, 0))
