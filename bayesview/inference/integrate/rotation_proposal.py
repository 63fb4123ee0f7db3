"""A mixture of two angular central Gaussians (Tyler, 1987) over the quaternion q of a target's pose.

    density(q) / uniform density = sum_c fraction_c det(S_c)^(-1/2) (q' S_c^-1 q / q'q)^-2

It spans sharp peaks, rings and the uniform distribution, and has no coordinate singularity. The functions run
inside kernels. Arrays have their own axes first, then the pairs, then the draws or the two components.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from scipy.special import ndtri
from scipy.stats import qmc

from bayesview.backend.types import FloatArray, Tensor
from bayesview.geometry.algebra import (
    Vector,
    compute_adjugate,
    cross,
    dot,
    multiply_symmetric,
    rsqrt,
    sum_terms,
)
from bayesview.geometry.rotations import quaternion_to_camera_entries
from bayesview.inference import tuning

_LOWER = np.tril_indices(4)
_ENTRY = (0, 1, 3, 6), (1, 2, 4, 7), (3, 4, 5, 8), (6, 7, 8, 9)  # Indices into `_LOWER`.


class RotationProposal(NamedTuple):
    """One mixture for each pair."""

    scatter: Tensor  # (4, 4, pairs, 2)
    fraction: Tensor  # (pairs, 1): the weight of the first component


class RotationSample(NamedTuple):
    """Draws (pairs, draws) from a `RotationProposal`."""

    quaternion: Vector  # Not normalized.
    density: Tensor  # Relative to the uniform distribution.
    terms: Vector  # Proportional to each component's term of the density.
    distances: Vector  # q' S^-1 q for each component.


def generate_rotation_draws(block_count: int, draw_count: int, *seed: int) -> FloatArray:
    """Return scrambled Sobol points (blocks, 5, draws): four standard normal rows and a uniform one.

    Each block is shuffled, or its points would correlate with the Sobol points behind a table's rows.
    """
    rng = np.random.default_rng(seed)
    uniform = (
        qmc.Sobol(5, rng=rng).random(block_count * draw_count).reshape(block_count, draw_count, 5) + 2.0**-31
    )
    uniform = np.stack([rng.permutation(block).T for block in uniform])
    return np.concatenate([ndtri(uniform[:, :4]), uniform[:, 4:]], 1)


def initialize_rotations(overlap: Tensor, moment: Tensor, variance: Tensor) -> RotationProposal:
    """Return components at the two best separated poses of a shape M, for a view V with noise `variance`.

    `overlap` is V'M (2, 3, pairs, 1), and `moment` is M'M (3, 3, pairs, 1).
    """

    def compute_roll_terms(pose: Tensor) -> tuple[Tensor, Tensor]:
        first, second = pose[4:7], pose[7:10]
        return dot(first, overlap[0]) + dot(second, overlap[1]), dot(first, overlap[1]) - dot(
            second, overlap[0]
        )

    poses = jnp.asarray(_build_lattice())
    direction, terms = poses[10:], compute_roll_terms(poses)
    depth = dot(direction, [dot(row, direction) for row in moment])
    scores = optimization_barrier(jnp.sqrt(dot(terms, terms)) + depth / 2)
    best = scores.argmax(-1)
    is_far = dot(direction, optimization_barrier(direction[:, best, None])) < tuning.TABLE_PEAK_SEPARATION
    peaks = optimization_barrier(
        poses[:, jnp.stack([best, jnp.where(is_far, scores, -np.inf).argmax(-1)], -1)]
    )
    half_roll = jnp.arctan2(*compute_roll_terms(peaks)[::-1]) / 2
    start = jnp.cos(half_roll) * peaks[:4] + jnp.sin(half_roll) * _compute_tangents(peaks[:4])[2]

    def take_step(_: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Take a damped Gauss-Newton step on the quaternion. Also return its tangent covariance."""
        quaternion = state[0]
        first, second = quaternion_to_camera_entries(quaternion)
        rotation = optimization_barrier(jnp.array([first, second, cross(first, second)]))
        products = multiply_symmetric(rotation, [[dot(row, axis) for row in moment] for axis in rotation])
        (xx, _, xz), (_, yy, yz), (_, _, zz) = products
        x, y, z = rotation
        gradient = [yz - dot(z, overlap[1]), dot(z, overlap[0]) - xz, dot(x, overlap[1]) - dot(y, overlap[0])]
        gradient, (xx, yy, zz, xz, yz) = optimization_barrier((gradient, (xx, yy, zz, xz, yz)))
        damping = jnp.sqrt(dot(gradient, gradient)) / 2 + tuning.TABLE_MIN_CURVATURE * variance
        normal = [[zz + damping, 0 * zz, -xz], [0 * zz, zz + damping, -yz], [-xz, -yz, xx + yy + damping]]
        cofactors, determinant = compute_adjugate(optimization_barrier(jnp.array(normal) / normal[2][2]))
        inverse = optimization_barrier(jnp.array(cofactors) / (determinant * normal[2][2]))
        step = optimization_barrier(dot(inverse, jnp.stack(gradient)[:, None]))
        quaternion = optimization_barrier(quaternion + dot(step[:, None], _compute_tangents(quaternion)) / 2)
        return quaternion * rsqrt(dot(quaternion, quaternion)), (
            variance * inverse + step[:, None] * step
        ) / 4

    center, covariance = jax.lax.fori_loop(
        0, tuning.TABLE_PEAK_STEPS, take_step, (start, jnp.zeros((3, 3, *half_roll.shape)))
    )
    tangents = optimization_barrier(_compute_tangents(center))
    spread = dot(
        tangents[:, :, None], optimization_barrier(dot(covariance[:, :, None], tangents[:, None]))[:, None]
    )
    return RotationProposal(
        center[:, None] * center + spread, jnp.full(variance.shape, tuning.TABLE_FIRST_FRACTION)
    )


def factorize_scatter(scatter: Tensor) -> Tensor:
    """Return the Cholesky factors of `scatter` (4, 4, pairs, 2), with the pivots kept positive."""
    columns: list[Tensor] = []
    floor, position = 4 * jnp.finfo(scatter.dtype).eps * jnp.trace(scatter), np.arange(4)[:, None, None]
    for j in range(4):
        column = scatter[j] - sum(earlier[j] * earlier for earlier in columns)
        pivot = jnp.maximum(column[j], floor)
        columns.append(
            optimization_barrier(jnp.where(position > j, column, (position == j) * pivot) * rsqrt(pivot))
        )
    return jnp.stack(columns, 1)


def sample_rotations(factor: Tensor, fraction: Tensor, standard: Tensor) -> RotationSample:
    """Transform `standard` draws (5, draws), given the Cholesky `factor` of each scatter matrix."""
    inverse = optimization_barrier(1 / jnp.stack([factor[i, i] for i in range(4)]))
    peak = optimization_barrier(inverse.prod(0) * jnp.concatenate([fraction, 1 - fraction], -1))
    factors, is_first = [factor[..., c, None] for c in range(2)], standard[4] < fraction
    quaternion = optimization_barrier(
        [jnp.where(is_first, *(dot(one[i, : i + 1], standard[: i + 1]) for one in factors)) for i in range(4)]
    )
    distances = []
    for c, one in enumerate(factors):
        whitened: list[Tensor] = []
        for i in range(4):
            whitened.append(
                (quaternion[i] - sum(one[i, j] * whitened[j] for j in range(i))) * inverse[i, :, c, None]
            )
        distances.append(dot(whitened, whitened))
    terms = [peak[:, c, None] / distance**2 for c, distance in enumerate(distances)]
    return RotationSample(quaternion, sum_terms(terms) * dot(quaternion, quaternion) ** 2, terms, distances)


def adapt_rotations(proposal: RotationProposal, sample: RotationSample, weights: Tensor) -> RotationProposal:
    """Take one weighted step of Tyler's estimator, shrunk toward `proposal` by the effective sample size."""
    weights = weights * optimization_barrier(
        weights.sum(-1, keepdims=True) / (weights**2).sum(-1, keepdims=True)
    )
    counts = [weights * term / sum_terms(sample.terms) for term in sample.terms]
    scaled = [4 * count / distance for count, distance in zip(counts, sample.distances, strict=True)]
    (counts, scaled), quaternion = optimization_barrier((counts, scaled)), sample.quaternion
    products = [x * quaternion[i] * quaternion[j] for i, j in zip(*_LOWER, strict=True) for x in scaled]
    sums = optimization_barrier(jnp.concatenate(products + counts)) @ jnp.ones(weights.shape[-1])
    sums, prior = sums.reshape(-1, 2, len(weights)).mT, tuning.TABLE_PRIOR_DRAWS
    scatter = sums[np.array(_ENTRY)] + prior * proposal.scatter
    fraction = (sums[-1, :, :1] + prior * proposal.fraction) / (sums[-1].sum(-1, keepdims=True) + prior)
    limit = tuning.TABLE_MIN_FRACTION
    return RotationProposal(scatter / jnp.trace(scatter), jnp.clip(fraction, limit, 1 - limit))


def _compute_tangents(quaternion: Tensor) -> Tensor:
    """Return the derivatives (3, 4, ...) of `quaternion` under rotations about the camera's axes."""
    w, x, y, z = quaternion
    return jnp.array([[-x, w, -z, y], [-y, z, w, -x], [-z, -y, x, w]])


def _build_lattice() -> FloatArray:
    """Return a Fibonacci lattice of poses: quaternion, camera and direction (4 + 6 + 3, count)."""
    index = np.arange(tuning.TABLE_DIRECTION_COUNT) + 0.5
    half_polar, azimuth = np.arccos(1 - 2 * index / len(index)) / 2, np.pi * (1 + 5**0.5) * index
    sine = np.sin(half_polar)
    quaternion = [np.cos(half_polar), sine * np.cos(azimuth), sine * np.sin(azimuth), 0 * sine]
    first, second = quaternion_to_camera_entries(quaternion)
    return np.array([*quaternion, *first, *second, *cross(first, second)])
