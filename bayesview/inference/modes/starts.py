"""Starting cameras from the factorization of Tomasi and Kanade (1992).

    measurement matrix (k, 2r) = shape (k, 3) @ stacked cameras (2r, 3)' + noise

Its leading right singular vectors give the cameras up to a 3 x 3 matrix, which orthonormal rows determine.
"""

import numpy as np

from bayesview.backend.types import FloatArray
from bayesview.geometry.algebra import get_namespace
from bayesview.geometry.rotations import orthonormalize_cameras
from bayesview.inference import tuning

_ROWS, _COLUMNS = np.triu_indices(3)
_ENTRY_INDEX = np.array([[0, 1, 2], [1, 3, 4], [2, 4, 5]])  # Of a symmetric matrix, among those entries.


def factorize_gram(gram: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the descending eigenvalues of `gram` (..., 2r, 2r), and a factor F with F F' = `gram`."""
    xp = get_namespace(gram)
    values, vectors = xp.linalg.eigh(gram)
    values, vectors = xp.maximum(values[..., ::-1], 0), vectors[..., ::-1]
    return values, fix_signs(vectors) * xp.sqrt(values)[..., None, :]


def fix_signs(vectors: FloatArray) -> FloatArray:
    """Return the column `vectors` with canonical signs, independent of rounding in the eigensolver."""
    return (
        vectors
        * get_namespace(vectors).copysign(1, np.cos(np.arange(vectors.shape[-2])) @ vectors)[..., None, :]
    )


def solve_ridge_shapes(cameras: FloatArray, rows: FloatArray, ridge: float) -> FloatArray:
    """Regress `rows` (problems, 2r, n) on `cameras` (problems, count, r, 2, 3): (problems, count, 3, n)."""
    stacked = cameras.reshape(*cameras.shape[:2], -1, 3)
    return np.asarray(np.linalg.solve(stacked.mT @ stacked + ridge * np.eye(3), stacked.mT @ rows[:, None]))


def generate_starting_cameras(factor: FloatArray, count: int, seed: int) -> FloatArray:
    """Return cameras (problems, count, r, 2, 3) from the `factor` (problems, 2r, columns) of each problem.

    The first start is the factorization. Later ones have increasing perturbations, to reach the other modes
    of flat or elongated shapes and of inconsistent views.
    """
    xp = get_namespace(factor)
    problem_count, row_count, column_count = factor.shape
    size = xp.sqrt((factor[..., :3] ** 2).sum((1, 2), keepdims=True) / row_count)
    factor = factor / xp.maximum(size, 1e-150)
    affine = (factor[..., :3] @ _solve_metric_upgrade(factor[..., :3]))[:, None]
    if count > 1:
        rng, strength = np.random.default_rng(seed), np.sqrt(np.linspace(0, 1, count))[:, None, None]
        # Each minor singular vector may be the depth, in proportion to its norm relative to the third.
        norms = xp.linalg.norm(factor, axis=1, keepdims=True)
        minor = factor[..., 2:] / xp.maximum(norms[..., 2:3], 1e-9) * np.sqrt(row_count / 3)
        mixing = rng.standard_normal((count, column_count - 2, 3)) * tuning.START_MIXING_SCALES
        linear = np.eye(3) + tuning.START_LINEAR_SCALE * strength * rng.standard_normal((count, 3, 3))
        jitter = rng.standard_normal((count, row_count, 3)) * tuning.START_JITTER_SCALES
        jitter[::2] = 0
        affine = affine @ linear + minor[:, None] @ (strength * mixing) + strength * jitter
    return orthonormalize_cameras(affine.reshape(problem_count, count, -1, 2, 3))


def _solve_metric_upgrade(affine: FloatArray) -> FloatArray:
    """Return the 3 x 3 matrix that brings `affine` cameras (problems, 2r, 3) closest to orthonormal rows."""
    xp = get_namespace(affine)
    # Uniformly distributed cameras would have orthogonal columns of this norm.
    scales = np.sqrt(affine.shape[1] / 3) / xp.maximum(xp.linalg.norm(affine, axis=1, keepdims=True), 1e-9)
    x, y = (affine * scales)[:, ::2], (affine * scales)[:, 1::2]
    a, b = xp.concatenate([x, y, x], 1), xp.concatenate([x, y, y], 1)
    design = a[..., _ROWS] * b[..., _COLUMNS] + (_ROWS != _COLUMNS) * a[..., _COLUMNS] * b[..., _ROWS]
    expected, ridge = np.repeat([1.0, 1.0, 0.0], x.shape[1]), tuning.START_METRIC_RIDGE
    right_side = expected @ design + ridge * (_ROWS == _COLUMNS)
    entries = xp.linalg.solve(design.mT @ design + ridge * np.eye(6), right_side[..., None])
    values, vectors = xp.linalg.eigh(entries[:, _ENTRY_INDEX, 0])
    values = xp.maximum(values, tuning.START_MIN_METRIC_EIGENVALUE)
    return scales.mT * (vectors * xp.sqrt(values)[:, None]) @ vectors.mT


def generate_ambiguous_cameras(cameras: FloatArray, factor: FloatArray, seed: int) -> FloatArray:
    """Return cameras that fit a flat or elongated shape as well as `cameras` (problems, count, r, 2, 3).

    Random views are reflected in the plane of the shape. In every second set they also rotate about its
    major axis.
    """
    _, count, view_count = cameras.shape[:3]
    shape = solve_ridge_shapes(cameras, factor, tuning.START_AMBIGUITY_RIDGE)
    axes = np.linalg.eigh(shape @ shape.mT)[1]
    return cameras @ axes[:, :, None] @ generate_flips(count, view_count, seed)


def generate_flips(count: int, view_count: int, seed: int) -> FloatArray:
    """Return the transforms (count, r, 3, 3) of `generate_ambiguous_cameras`, in the principal frame."""
    rng = np.random.default_rng(seed)
    is_changed = rng.random((count, view_count)) < rng.uniform(*tuning.START_FLIP_RATE_RANGE, (count, 1))
    is_changed[np.arange(count), np.arange(count) // 2 % view_count] = True
    is_rotated = (np.arange(count) % 2 == 1)[:, None] & is_changed
    angle = is_rotated * rng.uniform(-np.pi, np.pi, (count, view_count))
    sign = np.where(is_rotated, rng.choice([-1, 1], (count, view_count)), 1 - 2 * is_changed)
    transform = np.zeros((count, view_count, 3, 3))
    transform[..., 0, 0], transform[..., 0, 1] = sign * np.cos(angle), -np.sin(angle)
    transform[..., 1, 0], transform[..., 1, 1] = sign * np.sin(angle), np.cos(angle)
    transform[..., 2, 2] = 1
    return transform
