"""Operations on sets of corresponding points."""

from functools import cache
from itertools import permutations

import numpy as np
from scipy.linalg import helmert

from bayesview.backend.types import BoolArray, FloatArray, IndexArray, Tensor
from bayesview.geometry.algebra import get_namespace
from bayesview.geometry.rotations import cameras_to_rotations, orthonormalize_cameras

MAX_UNORDERED_POINTS = 7
"""The most points per view whose k! permutations are enumerated."""


@cache
def get_contrast_matrix(num_points: int, known_position: bool = False) -> FloatArray:
    """Return orthonormal rows (k - 1, k) that remove the centroid, or the identity if `known_position`."""
    return np.eye(num_points) if known_position else helmert(num_points)


def compute_contrasts(points: Tensor) -> Tensor:
    """Return `get_contrast_matrix(k) @ points` for `points` (..., k, d), in time and memory linear in k."""
    counts = np.arange(1.0, points.shape[-2])[:, None]
    return (points[..., :-1, :].cumsum(-2) - counts * points[..., 1:, :]) / np.sqrt(counts * (counts + 1))


def expand_contrasts(contrasts: Tensor) -> Tensor:
    """Return the centered points (..., k, d) that have `contrasts` (..., k - 1, d)."""
    counts = np.arange(1.0, contrasts.shape[-2] + 1)[:, None]
    scaled = contrasts / np.sqrt(counts * (counts + 1))
    concatenate, zero = get_namespace(scaled).concatenate, 0 * scaled[..., :1, :]
    suffix_sums = scaled[..., ::-1, :].cumsum(-2)[..., ::-1, :]
    return concatenate([suffix_sums, zero], -2) - concatenate([zero, counts * scaled], -2)


@cache
def enumerate_orders(num_points: int, correspondence: str) -> IndexArray:
    """Return the permutations (orders, k) that `correspondence` allows, the identity first."""
    if correspondence != "unknown":
        identity = np.arange(num_points)
        return np.stack([identity, identity[::-1]] if correspondence == "reversal" else [identity])
    if num_points > MAX_UNORDERED_POINTS:
        raise ValueError(
            f"With correspondence={correspondence!r} this observer sums over all permutations, so a view "
            f"may have at most {MAX_UNORDERED_POINTS} points, not {num_points}."
        )
    return np.array(list(permutations(range(num_points))))


def permute_points(views: FloatArray, correspondence: str) -> FloatArray:
    """Return each of `views` (m, k, 2) in each order that `correspondence` allows: (m * orders, k, 2)."""
    return views[:, enumerate_orders(views.shape[1], correspondence)].reshape(-1, *views.shape[1:])


def center_points(points: FloatArray) -> FloatArray:
    """Return `points` (..., k, d) with their centroid at the origin."""
    return points - points.mean(-2, keepdims=True)


def center_visible_points(points: FloatArray) -> FloatArray:
    """Return `points` (..., k, d) with the centroid of the non-NaN points at the origin."""
    is_visible = ~np.isnan(points)
    total = np.where(is_visible, points, 0).sum(-2, keepdims=True)
    return points - total / np.maximum(is_visible.sum(-2, keepdims=True), 1)


def has_extent(views: FloatArray) -> BoolArray:
    """Return whether each of `views` (n, k, d) has two distinct points without NaN."""
    coordinates = np.ascontiguousarray(np.moveaxis(views, 0, -1))  # Reductions are fast over leading axes.
    coordinates = np.where(np.isnan(coordinates).any(1, keepdims=True), np.nan, coordinates)
    return np.asarray((np.fmax.reduce(coordinates) > np.fmin.reduce(coordinates)).any(0))


def normalize_roll(views: FloatArray) -> FloatArray:
    """Return `views` (..., k, 2) rotated about the origin to a canonical angle, whatever their roll."""
    z = views[..., 0] + 1j * views[..., 1]
    z = z * np.exp(-1j * np.angle((z * np.abs(z) ** 2).sum(-1, keepdims=True)))
    return np.stack([z.real, z.imag], -1)


def align_shapes(shapes: FloatArray, reference: FloatArray) -> FloatArray:
    """Return `shapes` (..., k, d), each rotated or reflected about the origin to fit `reference`."""
    return shapes @ solve_procrustes(shapes, reference)


def solve_procrustes(shapes: FloatArray, reference: FloatArray) -> FloatArray:
    """Return the orthogonal matrices Q (..., d, d) that minimize |`shapes` Q - `reference`|."""
    left, _, right = np.linalg.svd(shapes.mT @ reference)
    return left @ right


def compute_procrustes_mean(shapes: FloatArray, step_count: int) -> FloatArray:
    """Return the mean (k, d) of `shapes` (n, k, d) after `step_count` alignments, starting from the first."""
    mean = shapes[0]
    for _ in range(step_count):
        mean = align_shapes(shapes, mean).mean(0)
    return mean


def select_most_complete_view(views: FloatArray) -> FloatArray:
    """Return the first of `views` (r, k, 2) with the fewest missing points."""
    return views[np.isnan(views).sum((1, 2)).argmin()]


def orient_to_view(shapes: FloatArray, view: FloatArray) -> FloatArray:
    """Return `shapes` (..., k, 3), each rotated so that its projection along z fits `view` (k, 2)."""
    is_visible = ~np.isnan(view[:, 0])
    pseudoinverse = np.linalg.pinv(center_points(shapes[..., is_visible, :]), rcond=1e-3)
    cameras = orthonormalize_cameras((pseudoinverse @ center_points(view[is_visible])).mT)
    return shapes @ cameras_to_rotations(cameras).mT


def compute_max_overlap(targets: FloatArray, views: FloatArray) -> FloatArray:
    """Return the inner products (m, n) of `targets` and `views`, each maximized over image rotations."""
    first, second = (points[..., 0] + 1j * points[..., 1] for points in (targets, views))
    return np.abs(first @ second.conj().T)


def compute_column_basis(matrices: FloatArray, rank: int) -> FloatArray:
    """Return the leading left singular vectors (..., k, `rank`), zeroed beyond the numerical rank."""
    vectors, values, _ = np.linalg.svd(matrices, full_matrices=False)
    return (vectors * (values > 1e-10 * values[..., :1])[..., None, :])[..., :rank]


def measure_radii(views: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each point's distance (n, k) from its view's median, and the median (n,) of those distances.

    Both are 0 for a view with under four points, where one stray point would move the medians.
    """
    views = np.where((~np.isnan(views[..., :1])).sum(1, keepdims=True) > 3, views, 0)
    distances = np.linalg.norm(views - np.nanmedian(views, 1, keepdims=True), axis=-1)
    return distances, np.nanmedian(distances, 1)
