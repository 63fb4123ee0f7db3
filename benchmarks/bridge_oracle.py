"""The evidence of `plain_oracle`, fast enough for thousands of cases. It imports nothing from bayesview.

Tempered SMC draws the poses from their posterior p / Z. A mixture q is fitted to half of the particles, and
bridge sampling (Meng and Wong, 1996) between the other half and draws from q solves

    n_q E_q[b] = n_p E_p[1 - b],    b = n_p p / (n_p p + n_q Z q).

Each term is bounded, so mass that q lacks is counted by the particles in it, and does not bias Z downward.
Poses are unit quaternions (4, r - 1, draws), scalar first, relative to the first view. Charts are gnomonic.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from numpy.typing import ArrayLike
from plain_oracle import Array, Estimate, estimate_log_mean
from scipy.linalg import helmert
from scipy.optimize import brentq
from scipy.special import expit, gammaln

_PARTICLE_COUNT, _COMPONENT_COUNT, _BLOCK_SIZE = 1024, 16, 256  # A block is the draws of one component.
_DEGREES_OF_FREEDOM = 5  # Odd, as is the dimension or its successor, so that the density needs no logarithm.
_REFLECT_DEPTH = np.array([1, -1, -1, 1], "f4")[:, None, None]
_NOISE_POOL_SIZE = 2**16
_GROUP_SIZE = 64  # Adjacent posterior draws share chains and ancestors, so errors come from groups of them.


class _Data(NamedTuple):
    """The sufficient statistics of views, in units of the noise."""

    gram: Array  # (2r, 2r)
    row_count: float
    prior_precision: float
    leading_row: Array  # (2r,): the data along their first left singular vector

    @classmethod
    def from_rows(cls, rows: Array, noise: float) -> "_Data":
        return cls(rows.T @ rows, float(len(rows)), noise**2, np.linalg.svd(rows)[0][:, 0] @ rows)


class _Mixture(NamedTuple):
    center: jax.Array  # (4, r - 1, components)
    factor: jax.Array  # (components, d, d): of the scale matrix


def estimate_log_evidence(
    views: ArrayLike, noise: float, *, tol: float = 0.012, effort: int = 1, seed: int = 0
) -> Estimate:
    """Return log P(`views`) for the views (r, k, 2) of one object of scale 1, with r > 1.

    `effort` is the number of independent SMC runs. Draws are added until the standard error is below `tol`,
    or until they cost about as much as those runs.
    """
    rows = np.concatenate(helmert(np.shape(views)[1]) @ views, 1) / noise
    data, rng = _Data.from_rows(rows, noise), np.random.default_rng(seed)
    constant = -((rows**2).sum() + rows.size * np.log(2 * np.pi * noise**2)) / 2
    with jax.enable_x64():
        pool = _generate_noise_pool(3 * len(views) - 3)
        runs = [_sample_tempered(data, pool, rng.integers(2**31)) for _ in range(effort)]
        training, held_out = (np.concatenate(half, -1) for half in zip(*runs, strict=True))
        mixtures = [
            _fit_mixture(training[..., index], rng.random(_COMPONENT_COUNT))
            for index in rng.permutation(training.shape[-1]).reshape(effort, -1)
        ]

        def compute_log_weights(poses: jax.Array) -> Array:
            densities = [_evaluate_mixture(mixture, poses) for mixture in mixtures]
            return np.array(_evaluate_likelihood(data, poses)) - np.log(np.mean(densities, 0, float) + 1e-300)

        posterior = np.array([compute_log_weights(part) for part in np.split(held_out, effort, -1)])
        proposed: list[Array] = []
        for _ in range(4):
            for mixture in 2 * mixtures:
                offset = rng.integers(_NOISE_POOL_SIZE)
                proposed.append(compute_log_weights(_sample_mixture(mixture, pool, offset)))
            value, error = _solve_bridge(posterior.reshape(-1, _GROUP_SIZE), np.concatenate(proposed))
            if error <= tol:
                break
    # Particles that overweight a minor mode bias the bridge downward, but not the plain mean of the weights.
    direct = estimate_log_mean(np.concatenate(proposed))
    if direct.value > value + 3 * direct.error:
        value, error = direct
    return Estimate(float(value + constant), error)


def _solve_bridge(posterior: Array, proposed: Array) -> Estimate:
    """Return log Z from log(p / q) at `posterior` draws (groups, draws) and at `proposed` draws."""
    effective_size = posterior.size / 4  # Any value is valid, and the true one is the most efficient.
    log_ratio = np.log(len(proposed) / effective_size)

    def compute_terms(value: float) -> tuple[Array, Array]:
        return expit(proposed - value - log_ratio), expit(value + log_ratio - posterior).mean(1)

    def compute_imbalance(value: float) -> float:
        first, second = compute_terms(value)
        return first.sum() - effective_size * second.mean()

    center = np.median(posterior)
    value = brentq(compute_imbalance, center - 800, center + 800, xtol=1e-4)
    variance = sum(terms.var() / terms.mean() ** 2 / len(terms) for terms in compute_terms(value))
    return Estimate(value, float(np.sqrt(variance)))


@cache
def _generate_noise_pool(size: int) -> dict[str, jax.Array]:
    """Return random numbers that kernels slice at random offsets, which is far cheaper than drawing them."""
    rng, count = np.random.default_rng(size), _NOISE_POOL_SIZE + _COMPONENT_COUNT * _BLOCK_SIZE
    normal = rng.standard_normal((size + size // 3, count))
    # Half of the moves change only one view, which can then change mode while the others stay.
    is_moved = np.arange(size // 3)[:, None] == rng.integers(size // 3, size=count)
    gain = rng.choice([-1, 1], count) * 0.03 ** rng.random(count) * (is_moved | (rng.random(count) < 0.5))
    student = normal[:size] / np.sqrt(rng.chisquare(_DEGREES_OF_FREEDOM, count) / _DEGREES_OF_FREEDOM)
    # A move about the long axis either spins and perhaps flips one view, or stretches the shape.
    is_selected = np.arange(size // 3 + 1)[:, None] == rng.integers(3 * (size // 3 + 1) // 2, size=count)
    is_flipped = is_selected & (rng.random(count) < 0.5)
    pool = {
        "normal": normal,
        "gain": gain,
        "student": student,
        "exponential": rng.exponential(size=count),
        "spin": is_selected * rng.standard_cauchy(count) * np.where(is_flipped, 1, 0.2),
        "flip": 1.0 - 2 * is_flipped,
        "stretch": ~is_selected.any(0) * rng.standard_normal(count) * 0.01 ** rng.random(count),
    }
    return jax.device_put(pool)


def _multiply(p: jax.Array, q: jax.Array) -> list[jax.Array]:
    """Return the Hamilton product of the quaternions `p` and `q` (4, ...)."""
    (a, b, c, d), (w, x, y, z) = p, q
    return [
        a * w - b * x - c * y - d * z,
        a * x + b * w + c * z - d * y,
        a * y - b * z + c * w + d * x,
        a * z + b * y - c * x + d * w,
    ]


def _divide(p: jax.Array, q: jax.Array) -> list[jax.Array]:
    return _multiply(p, [q[0], -q[1], -q[2], -q[3]])


def _rotate(vectors: jax.Array, poses: jax.Array) -> jax.Array:
    """Return `poses` after the rotations with the gnomonic coordinates `vectors` (3, ...)."""
    scale = 1 / jnp.sqrt(1 + sum(entry**2 for entry in vectors))
    return jnp.stack([scale * entry for entry in _multiply([1, *vectors], poses)])


def _build_cameras(poses: jax.Array) -> list[list]:
    """Return the 2r rows of the cameras."""
    rows: list[list] = [[1, 0, 0], [0, 1, 0]]
    for w, x, y, z in poses.swapaxes(0, 1):
        rows.append([1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)])
        rows.append([2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)])
    return rows


@jax.jit
def _evaluate_likelihood(data: _Data, poses: jax.Array) -> jax.Array:
    """Return log p(views | `poses`) less its constant, with the shape integrated out."""
    (gram, row_count, variance, _), rows = data, _build_cameras(poses)
    images = [
        [sum(gram[i, j] * row[a] for j, row in enumerate(rows)) for a in range(3)] for i in range(len(rows))
    ]

    def contract(others: list[list], a: int, b: int) -> jax.Array:
        return sum(row[min(a, b)] * other[max(a, b)] for row, other in zip(rows, others, strict=True))

    h = [[contract(rows, a, b) + variance * (a == b) for b in range(3)] for a in range(3)]
    cofactors = [
        [h[a - 2][b - 2] * h[a - 1][b - 1] - h[a - 2][b - 1] * h[a - 1][b - 2] for b in range(3)]
        for a in range(3)
    ]
    determinant = sum(h[0][b] * cofactors[0][b] for b in range(3))
    explained = sum(cofactors[a][b] * contract(images, a, b) for a in range(3) for b in range(3))
    log_determinant = jnp.log(determinant.astype("f4")) - 3 * jnp.log(variance)
    return (explained / determinant - row_count * log_determinant) / 2


def _draw_long_axis(data: _Data, poses: jax.Array, normal: jax.Array) -> jax.Array:
    """Return a draw (3, draws) of the shape's row that `leading_row` shows, given `poses`."""
    rows = _build_cameras(poses)
    table = [
        [sum(row[a] * row[b] for row in rows) + data.prior_precision * (a == b) for b in range(3)]
        + [sum(row[a] * entry for row, entry in zip(rows, data.leading_row, strict=True))]
        for a in range(3)
    ]
    for a in range(3):  # Gaussian elimination, then back substitution.
        for b in range(a + 1, 3):
            table[b] = [y - x * table[a][b] / table[a][a] for x, y in zip(table[a], table[b], strict=True)]
    axis: dict[int, jax.Array] = {}
    for a in (2, 1, 0):
        remainder = table[a][3] - sum(table[a][b] * axis[b] for b in axis)
        axis[a] = (remainder + normal[a] * jnp.sqrt(table[a][a])) / table[a][a]
    return jnp.stack([axis[a] for a in range(3)])


def _move_about_long_axis(data: _Data, poses: jax.Array, take_noise: Callable) -> jax.Array:
    """Take Metropolis steps that keep each view's image of one drawn row of the shape.

    They follow the rings, mirror poses and length of a rod, which steps between particles cannot. The other
    rows decide them. The image of a uniformly rotated row of length a has the density 1 / (a |depth|).
    """
    gram = data.gram - jnp.outer(data.leading_row, data.leading_row)
    remainder = data._replace(gram=gram, row_count=data.row_count - 1)
    axis = optimization_barrier(_draw_long_axis(data, poses, take_noise("normal", 0)))
    frames = jnp.concatenate([jnp.zeros_like(poses[:, :1]).at[0].set(1), poses], 1)
    x, y, depth = optimization_barrier(_divide(_multiply(frames, [0, *axis]), frames)[1:])

    def evaluate(poses: jax.Array, depth: jax.Array) -> jax.Array:
        square = x[0] ** 2 + y[0] ** 2 + depth[0] ** 2
        volume = jnp.sqrt(square) * reduce(jnp.multiply, 1 / jnp.sqrt(square * depth**2))
        return _evaluate_likelihood(remainder, poses) + jnp.log(volume) - data.prior_precision * square / 2

    def take_step(index: jax.Array, state: tuple) -> tuple:
        poses, depth, value = state
        squares = depth**2 + take_noise("stretch", index) * (x[0] ** 2 + y[0] ** 2 + x[1] ** 2 + y[1] ** 2)
        new_depth = optimization_barrier(jnp.sign(depth) * take_noise("flip", index) * jnp.sqrt(squares))
        old, new = (jnp.stack([x, y, z]) / jnp.sqrt(x**2 + y**2 + z**2) for z in (depth, new_depth))
        old, new = optimization_barrier((old, new))
        arc = _multiply([0, *(old + new)], [0, *old])
        turns = optimization_barrier(jnp.stack(_multiply(arc, [1, *(take_noise("spin", index) * old)])))
        proposal = optimization_barrier(_divide(_multiply(turns[:, 1:], poses), turns[:, :1]))
        proposal = optimization_barrier(jnp.stack(proposal) / jnp.sqrt(sum(q**2 for q in proposal)))
        new_value = optimization_barrier(evaluate(proposal, new_depth))
        is_accepted = value - new_value < take_noise("exponential", index)
        return jax.tree.map(partial(jnp.where, is_accepted), (proposal, new_depth, new_value), state)

    return jax.lax.fori_loop(1, 2 * len(depth) + 1, take_step, (poses, depth, evaluate(poses, depth)))[0]


@jax.jit
def _sample_tempered(data: _Data, pool: dict, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return two samples of posterior poses, from disjoint halves of the final particles."""
    count, pose_count = _PARTICLE_COUNT, len(pool["gain"])
    key = jax.random.key(seed)
    multipliers = jax.random.randint(key, (64,), 1, 2**30)

    def take_noise(name: str, index: jax.Array) -> jax.Array:
        offset = (multipliers[index % 61] * (index + 1) >> 7) % _NOISE_POOL_SIZE
        return optimization_barrier(jax.lax.dynamic_slice_in_dim(pool[name], offset, count, -1))

    def move(poses: jax.Array, values: jax.Array, power: jax.Array, stage: jax.Array, sweeps: int) -> tuple:
        """Take Metropolis steps along the rotations between pairs of other particles."""
        first, second = (poses[..., (np.arange(count) * step + 37 * stage) % count] for step in (389, 725))
        direct, mirrored = (jnp.stack(_divide(first, x)) for x in (second, _REFLECT_DEPTH * second))
        steps = jnp.where((direct[0] ** 2 - mirrored[0] ** 2).sum(0) > 0, direct, mirrored)
        steps = (
            steps[1:]
            * jnp.sign(steps[0])
            * np.where(np.arange(3)[:, None, None] < 2, (-1) ** np.arange(count), 1)
        )
        steps = jnp.tile(steps, 2)

        def take_step(index: jax.Array, state: tuple) -> tuple:
            index += 1000 * stage
            step = optimization_barrier(jax.lax.dynamic_slice_in_dim(steps, index * 101 % count, count, -1))
            proposal = optimization_barrier(_rotate(step * take_noise("gain", 2 * index), state[0]))
            value = optimization_barrier(_evaluate_likelihood(data, proposal))
            is_accepted = power * (state[1] - value) < take_noise("exponential", 2 * index + 1)
            return jnp.where(is_accepted, proposal, state[0]), jnp.where(is_accepted, value, state[1])

        return jax.lax.fori_loop(0, sweeps * pose_count, take_step, (poses, values))

    def run_stage(state: tuple) -> tuple:
        poses, values, power, stage = state
        excess = (values - values.max()).astype("f4")

        def bisect(_: int, bounds: jax.Array) -> jax.Array:
            weights = jnp.exp(jnp.maximum(jnp.exp(bounds.mean()).astype("f4") * excess, -30))
            is_small = weights.sum() ** 2 > 0.7 * count * (weights**2).sum()
            return bounds.at[1 - is_small].set(bounds.mean())

        increment = jnp.minimum(
            jnp.exp(jax.lax.fori_loop(0, 8, bisect, jnp.array([-20.0, 1.0]))[0]), 1 - power
        )
        cumulative = jnp.cumsum(jax.nn.softmax(increment * excess)) * count
        ends = (cumulative + jnp.exp(-take_noise("exponential", -stage - 2)[0])).astype(int)
        index = jnp.cumsum(jnp.zeros(count, int).at[ends[:-1]].add(1, mode="drop"))
        return (
            *move(poses[..., index], values[index], power + increment, stage, 4),
            power + increment,
            stage + 1,
        )

    poses = take_noise("normal", jnp.array(999)).reshape(4, pose_count, count)
    poses /= jnp.sqrt((poses**2).sum(0))
    state = poses, _evaluate_likelihood(data, poses), 0.0, 0
    poses, _, _, stage = jax.lax.while_loop(lambda state: state[2] < 1 - 1e-12, run_stage, state)

    is_elongated = (data.leading_row**2).sum() > 0.8 * jnp.trace(data.gram)

    def collect(poses: jax.Array, index: jax.Array) -> tuple:
        poses = jax.lax.cond(
            is_elongated & ((index - stage) % 2 == 0),
            lambda: _move_about_long_axis(
                data, poses, lambda name, i: take_noise(name, 1000 * index + 500 + i)
            ),
            lambda: poses,
        )
        poses, _ = move(poses, _evaluate_likelihood(data, poses), 1.0, index, 2)
        return poses, poses

    samples = jax.lax.scan(collect, poses, stage + np.arange(12))[1].transpose(1, 2, 3, 0)
    training, held_out = samples[:, :, : count // 2, 5::6], samples[:, :, count // 2 :, 4:]
    return training.reshape(4, pose_count, -1), held_out.reshape(4, pose_count, -1)


def _compute_coordinates(center: jax.Array, poses: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """Return d coordinates (components, 2 draws) of `poses` and their reflections, and the prior there."""
    images = optimization_barrier(jnp.concatenate([poses, _REFLECT_DEPTH * poses], -1).astype("f4"))
    coordinates, prior = [], 1.0
    for index in range(poses.shape[1]):
        w, *vector = _divide(images[:, index, None], center[:, index, :, None].astype("f4"))
        w = jnp.where(jnp.abs(w) < 0.01, 0.01, w)
        coordinates += [entry * (1 / w) for entry in vector]
        prior *= (w * w / np.pi) ** 2
    return coordinates, prior


def _evaluate_components(
    mixture: _Mixture, coordinates: list, prior: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return each component's density relative to the `prior`, and 1 + its squared distance over the dof."""
    size, dof = len(coordinates), _DEGREES_OF_FREEDOM
    inverse = jnp.linalg.inv(mixture.factor * dof**0.5)
    peak = jnp.diagonal(inverse, 0, 1, 2).prod(1) * np.exp(gammaln((dof + size) / 2) - gammaln(dof / 2))
    inverse, peak = optimization_barrier((inverse.astype("f4"), (peak / np.pi ** (size / 2)).astype("f4")))
    base = 1 + sum(
        sum(inverse[:, i, j, None] * coordinates[j] for j in range(i + 1)) ** 2 for i in range(size)
    )
    return peak[:, None] / (prior * jnp.sqrt(base) ** (dof + size) + 1e-37), base


@jax.jit
def _evaluate_mixture(mixture: _Mixture, poses: jax.Array) -> jax.Array:
    densities = optimization_barrier(
        _evaluate_components(mixture, *_compute_coordinates(mixture.center, poses))[0]
    )
    return jnp.full(2 * _COMPONENT_COUNT, 0.5 / _COMPONENT_COUNT, "f4") @ densities.reshape(
        2 * _COMPONENT_COUNT, -1
    )


@jax.jit
def _fit_mixture(poses: jax.Array, uniform: jax.Array) -> _Mixture:
    """Seed equally weighted components among `poses` as k-means++ does, and fit them by EM."""
    size, count = 3 * poses.shape[1], poses.shape[2]

    def add_center(distances: jax.Array, threshold: jax.Array) -> tuple:
        cumulative = jnp.cumsum(jnp.sqrt(distances))
        center = poses[..., (cumulative[:-1] < threshold * cumulative[-1]).sum(), None]
        for image in (center, _REFLECT_DEPTH * center):
            distances = jnp.minimum(distances, jnp.abs(1 - sum(poses * image) ** 2).sum(0))
        return distances, center[..., 0]

    distances, centers = jax.lax.scan(add_center, jnp.full(count, 9.0), uniform)
    factor = jnp.sqrt(distances.mean() / size) * jnp.tile(jnp.eye(size), (_COMPONENT_COUNT, 1, 1))

    def update(_: int, mixture: _Mixture) -> _Mixture:
        coordinates, prior = optimization_barrier(_compute_coordinates(mixture.center, poses))
        densities, base = optimization_barrier(_evaluate_components(mixture, coordinates, prior))
        shares = densities / (jnp.tile(sum(densities.reshape(-1, count)), 2) + 1e-37) + 1e-12
        augmented = jnp.stack([*coordinates, jnp.ones_like(base)], 1)
        moments = ((augmented * (shares / base)[:, None]) @ augmented.mT).astype(float)
        moments /= moments[:, -1:, -1:]
        mean, support = moments[:, -1, :-1], shares.sum(1)[:, None, None]
        rate = support / (support + size / 2)
        scatter = rate * (moments[:, :-1, :-1] - mean[:, None] * mean[..., None])
        scatter += (1 - rate) * mixture.factor @ mixture.factor.mT + 1e-6 * np.eye(size) * jnp.trace(
            scatter, 0, 1, 2
        )[:, None, None]
        return _Mixture(
            _rotate(mean.reshape(-1, size // 3, 3).T, mixture.center), jnp.linalg.cholesky(scatter)
        )

    return jax.lax.fori_loop(0, 5, update, _Mixture(jnp.moveaxis(centers, 0, -1), factor))


@jax.jit
def _sample_mixture(mixture: _Mixture, pool: dict, offset: jax.Array) -> jax.Array:
    standard = jax.lax.dynamic_slice_in_dim(pool["student"], offset, _COMPONENT_COUNT * _BLOCK_SIZE, -1)
    vectors = mixture.factor @ standard.reshape(len(standard), _COMPONENT_COUNT, -1).swapaxes(0, 1)
    vectors = optimization_barrier(
        vectors.reshape(_COMPONENT_COUNT, -1, 3, _BLOCK_SIZE).transpose(2, 1, 0, 3)
    )
    return _rotate(vectors, mixture.center[..., None]).reshape(4, len(standard) // 3, -1)
