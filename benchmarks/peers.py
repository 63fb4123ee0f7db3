"""Baselines that do not use the package's engine: rotation grids, and general-purpose samplers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC, NUTS
from scipy.linalg import helmert
from scipy.spatial.transform import Rotation

import bayesview as bv
from bayesview.geometry.rotations import quaternion_to_camera
from bayesview.models.collapsed import CollapsedViews

_UPPER_TRIANGLE = np.triu_indices(3)


def build_rotation_grid(count: int) -> jax.Array:
    """Return the features (12, `count`) of Alexa's super-Fibonacci rotations, in float32."""
    index = np.arange(count) + 0.5
    inner, outer = np.sqrt(index / count), np.sqrt(1 - index / count)
    a, b = 2 * np.pi * index / np.sqrt(2), 2 * np.pi * index / 1.533751168755204
    quaternions = np.stack([inner * np.sin(a), inner * np.cos(a), outer * np.sin(b), outer * np.cos(b)], 1)
    cameras = Rotation.from_quat(quaternions).as_matrix()[:, :2]
    projections = (cameras.mT @ cameras)[:, *_UPPER_TRIANGLE] * np.where(
        _UPPER_TRIANGLE[0] == _UPPER_TRIANGLE[1], 1, 2
    )
    return jnp.asarray(np.concatenate([cameras.reshape(-1, 6), projections], 1).T, jnp.float32)


@partial(jax.jit, static_argnums=2)
def _compute_log_mean_exp(features: jax.Array, grid: jax.Array, block_size: int) -> jax.Array:
    """Return log mean exp(`features` @ `grid`) of each row, in blocks of columns that fit the cache."""
    blocks = grid.reshape(len(grid), -1, block_size).swapaxes(0, 1)
    block_sums = jax.lax.map(lambda columns: jax.nn.logsumexp(features @ columns, axis=1), blocks)
    return jax.nn.logsumexp(block_sums, axis=0) - np.log(grid.shape[1])


def integrate_on_grid(
    shapes: np.ndarray, views: np.ndarray, noise: float, grid: jax.Array, block_size: int
) -> np.ndarray:
    """Return log P(V | M) of pairs of `shapes` (n, k, 3) and `views` (n or 1, k, 2), by a matrix product."""
    contrasts = helmert(shapes.shape[1])
    shapes, views = contrasts @ shapes / noise, contrasts @ views / noise
    features = np.concatenate(
        [(views.mT @ shapes).reshape(-1, 6), -(shapes.mT @ shapes)[:, *_UPPER_TRIANGLE] / 2], 1
    )
    constant = -(views**2).sum((1, 2)) / 2 - len(contrasts) * np.log(2 * np.pi * noise**2)
    return np.asarray(_compute_log_mean_exp(features.astype(np.float32), grid, block_size)) + constant


@partial(jax.jit, static_argnums=3)
def sample_nuts_shapes(key: jax.Array, views: jax.Array, noise: float, draws: int) -> jax.Array:
    """Return shapes (`draws`, k, 3) given `views`, from four NUTS chains with 500 warm-up steps each."""

    def run_chain(key: jax.Array) -> jax.Array:
        mcmc = MCMC(NUTS(bv.models.unknown_shape), num_warmup=500, num_samples=draws // 4, progress_bar=False)
        mcmc.run(key, noise, 1.0, views)
        return mcmc.get_samples()["shape"]

    return jnp.concatenate(jax.lax.map(run_chain, jax.random.split(key, 4)))


def sample_uniform_poses(count: int, shape: tuple[int, int], noise: float) -> jax.Array:
    """Return the features (features, `count`) of uniform poses, for view sets of this `shape` (r, k)."""
    upper = np.triu_indices(2 * shape[0])

    def compute_features(seed: int) -> np.ndarray:
        rotations = Rotation.random(2**14 * shape[0], rng=seed).as_matrix()
        cameras = rotations[:, :2].reshape(2**14, -1, 3) / noise
        precision = np.eye(3) + cameras.mT @ cameras
        hat = (cameras @ np.linalg.solve(precision, cameras.mT))[:, *upper] / (1 + (upper[0] == upper[1]))
        return np.column_stack([hat, (1 - shape[1]) / 2 * np.linalg.slogdet(precision)[1]]).astype(np.float32)

    return jnp.asarray(np.concatenate([compute_features(seed) for seed in range(count // 2**14)]).T)


def integrate_uniform_poses(sets: np.ndarray, noise: float, poses: jax.Array) -> np.ndarray:
    """Return log P(views) of `sets` (n, r, k, 2): the collapsed density averaged over `poses`."""
    matrix = np.concatenate((helmert(sets.shape[2]) @ sets).swapaxes(0, 1), 2) / noise
    gram = (matrix.mT @ matrix)[:, *np.triu_indices(matrix.shape[2])]
    features = np.column_stack([gram, np.ones(len(gram))]).astype(np.float32)
    constant = -(matrix**2 + np.log(2 * np.pi * noise**2)).sum((1, 2)) / 2
    return np.asarray(_compute_log_mean_exp(features, poses, 4096)) + constant


def _compute_collapsed_density(quaternions: jax.Array, views: jax.Array, noise: float) -> jax.Array:
    """Return log p(`views` | `quaternions`), with the shape integrated out and the first camera fixed."""
    cameras = jnp.concatenate([jnp.eye(2, 3)[None], quaternion_to_camera(quaternions.reshape(-1, 4))])
    contrasts = helmert(views.shape[1]) @ views
    return CollapsedViews(cameras, jnp.full(len(views), noise), 1.0, contrasts.shape[1]).log_prob(contrasts)


@partial(jax.jit, static_argnums=3)
def integrate_by_smc(key: jax.Array, views: jax.Array, noise: float, particles: int = 2048) -> jax.Array:
    """Return log P(`views`) by BlackJAX's adaptive tempering with random-walk moves. It needs float64."""
    import blackjax

    def propose_position(key: jax.Array, position: jax.Array) -> jax.Array:
        size_key, direction_key = jax.random.split(key)
        step_size = noise * 0.1 * (10 / noise) ** jax.random.uniform(size_key) ** 2
        return position + step_size * jax.random.normal(direction_key, position.shape)

    metropolis_kernel = blackjax.rmh.build_kernel()
    smc = blackjax.adaptive_tempered_smc(
        lambda position: -(position**2).sum() / 2,
        partial(_compute_collapsed_density, views=views, noise=noise),
        lambda key, state, density: metropolis_kernel(key, state, density, propose_position),
        blackjax.rmh.init,
        {},
        blackjax.smc.resampling.systematic,
        0.7,
        num_mcmc_steps=40,
    )

    def run_step(carry: tuple) -> tuple:
        key, step_key = jax.random.split(carry[0])
        state, info = smc.step(step_key, carry[1])
        return key, state, carry[2] + info.log_likelihood_increment

    start = smc.init(jax.random.normal(key, (particles, 4 * len(views) - 4)))
    return jax.lax.while_loop(lambda carry: carry[1][2] < 1, run_step, (key, start, 0.0))[2]


def integrate_by_nested_sampling(views: np.ndarray, noise: float, seed: int) -> float:
    """Return log P(`views`) by dynesty with 500 live points, over Euler angles."""
    import dynesty

    contrasts = helmert(views.shape[1]) @ views / noise
    matrix, (count, row_count, _) = np.concatenate(contrasts, 1), contrasts.shape
    gram, constant = (
        matrix.T @ matrix,
        -row_count * count * np.log(2 * np.pi * noise**2) - (matrix**2).sum() / 2,
    )

    def transform_unit_cube(cube: np.ndarray) -> np.ndarray:
        result = 2 * np.pi * cube
        result[1::3] = np.arccos(2 * cube[1::3] - 1)
        return result

    def compute_log_likelihood(angles: np.ndarray) -> float:
        rotations = Rotation.from_euler("ZYZ", angles.reshape(-1, 3)).as_matrix()
        stacked = np.concatenate([np.eye(2, 3), *rotations[:, :2]]) / noise
        precision = np.eye(3) + stacked.T @ stacked
        explained = np.trace(np.linalg.solve(precision, stacked.T @ gram @ stacked))
        return float(constant + (explained - row_count * np.log(np.linalg.det(precision))) / 2)

    dimension = 3 * count - 3
    periodic = [index for index in range(dimension) if index % 3 != 1]
    sampler = dynesty.NestedSampler(
        compute_log_likelihood,
        transform_unit_cube,
        dimension,
        500,
        sample="rwalk",
        periodic=periodic,
        rstate=np.random.default_rng(seed),
    )
    sampler.run_nested(print_progress=False)
    return float(sampler.results.logz[-1])


def compute_gram_bounds(stored: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the residual (m, objects) of a rank-3 fit to `stored` (objects, r, k, 2) and each target."""
    contrasts = helmert(targets.shape[1])
    matrices = np.concatenate((contrasts @ stored).swapaxes(0, 1), 2)
    size = matrices.shape[2]
    result = []
    grams = np.zeros((len(matrices), size + 2, size + 2))
    grams[:, :size, :size] = matrices.mT @ matrices
    for target in contrasts @ targets:
        grams[:, size:, :size], grams[:, size:, size:] = target.T @ matrices, target.T @ target
        result.append(np.linalg.eigvalsh(grams)[:, :-3].sum(1))
    return np.array(result)
