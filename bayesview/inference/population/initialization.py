"""The starting point of learning: a mean shape by factorization, and covariances from smooth kernels."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from bayesview.backend.types import FloatArray
from bayesview.geometry.points import center_points, measure_radii
from bayesview.geometry.rotations import cameras_to_directions, orthonormalize_cameras
from bayesview.inference.population import tuning


def mask_gross_errors(views: FloatArray) -> FloatArray:
    """Return `views` (n, k, 2) with NaN for points far beyond their usual radius."""
    radii, sizes = measure_radii(views)
    ratios = np.nan_to_num(radii / np.where(sizes > 0, sizes, np.inf)[:, None])
    is_gross = ratios > tuning.GROSS_ERROR_RATIO * np.maximum(np.median(ratios, 0), 1)
    return np.where(is_gross[..., None], np.nan, views)


def estimate_mean_shape(points: FloatArray) -> FloatArray:
    """Return a shape (k, 3) of unit radius, seen on average along z, for centered `points` of unit radius.

    It is Tomasi and Kanade's factorization. If no solid explains the third factor, because the metric is not
    positive definite, that factor is a deformation, and the shape is the flat Procrustes mean.
    """
    is_hidden, z = np.isnan(points), np.nan_to_num(points) @ [1, 1j]
    flat = _compute_procrustes_mean(z)
    images = (z @ flat.conj() / (~is_hidden[..., 0] @ np.abs(flat) ** 2 + 1e-100))[:, None] * flat
    filled = np.where(is_hidden, np.stack([images.real, images.imag], -1), points)
    for _ in range(tuning.FACTORIZATION_STEPS if is_hidden.any() else 1):
        matrix = center_points(filled).mT.reshape(-1, points.shape[1])
        basis = np.linalg.eigh(matrix.T @ matrix)[1][:, -3:]
        affine = (matrix @ basis).reshape(-1, 2, 3)
        filled = np.where(is_hidden, basis @ affine.mT + filled.mean(1, keepdims=True), points)
    values, axes = np.linalg.eigh(_estimate_metric(affine))
    if values[0] <= 0:
        # Views from behind are mirror images, which would cancel the others in the mean.
        sides = np.sign(np.linalg.det(affine[..., 1:]))
        z = center_points(filled) @ [1, 1j]
        flat = _compute_procrustes_mean(
            np.where(sides[:, None] * np.sign(sides.sum() + 0.5) < 0, z.conj(), z)
        )
        shape = np.stack([flat.real, flat.imag, 0 * flat.real], -1)
    else:
        values = np.maximum(values, values[1] / tuning.MAX_ELONGATION**2)
        direction = cameras_to_directions(orthonormalize_cameras(affine @ axes * np.sqrt(values))).mean(0)
        shape = Rotation.align_vectors([0, 0, 1.0], direction + 1e-12)[0].apply(
            basis @ axes / np.sqrt(values)
        )
        roll = np.angle((z @ (shape @ [1, -1j, 0])).sum())  # So that x and y are those of the usual view.
        shape = Rotation.from_euler("z", roll).apply(shape)
    shape = center_points(shape)
    return shape / np.sqrt((shape**2).sum(1).mean())


def _compute_procrustes_mean(views: np.ndarray) -> np.ndarray:
    """Return the mean (k,), of unit norm, of centered complex `views` (n, k), at their usual roll."""
    mean = np.linalg.eigh(views.T @ views.conj())[1][:, -1]
    return np.asarray(mean * np.exp(1j * np.angle((views @ mean.conj()).sum())))


def _estimate_metric(affine: FloatArray) -> FloatArray:
    """Return the Q (3, 3) for which A Q A' is nearest to a multiple of I, over the cameras A in `affine`."""
    cameras = affine[:, 0] + 1j * affine[:, 1]
    norms = np.sqrt((np.abs(cameras) ** 2).mean(0)) + 1e-100
    cameras, (i, j) = cameras / norms, np.triu_indices(3)
    anisotropy = cameras[:, i] * cameras[:, j] * (2 - (i == j))
    trace = (cameras[:, i] * cameras[:, j].conj()).real.mean(0) * (2 - (i == j))
    normal, metric = (anisotropy.conj().T @ anisotropy).real, np.empty((3, 3))
    metric[i, j] = metric[j, i] = np.linalg.solve(normal + 1e-9 * np.trace(normal) * np.eye(6), trace)
    return metric / np.outer(norms, norms)


class KernelCovariance(NamedTuple):
    """A covariance of (deviation, log size) in which points that are near in the mean shape move together."""

    kernels: FloatArray  # (lengths, k, k)
    kernel_variances: FloatArray  # (3, lengths): for each axis
    point_variances: FloatArray  # (3, k)
    size_variance: float

    @classmethod
    def from_shape(cls, mean: FloatArray) -> "KernelCovariance":
        """Return the initial covariance for the `mean` shape (k, 3)."""
        lengths, variance = np.array(tuning.KERNEL_LENGTHS), tuning.INITIAL_VARIANCE
        kernels = np.exp(-cdist(mean, mean, "sqeuclidean") / (2 * lengths[:, None, None] ** 2))
        variances = np.full((3, len(lengths)), variance), np.full((3, len(mean)), variance)
        return cls(kernels, *variances, tuning.INITIAL_SIZE_VARIANCE)

    def build_matrix(self) -> FloatArray:
        """Return the matrix (3k + 1, 3k + 1)."""
        matrix = block_diag(*np.tensordot(self.kernel_variances, self.kernels, 1), 0)
        return matrix + np.diag(np.append(self.point_variances, self.size_variance) + tuning.MIN_VARIANCE)

    def update(self, squares: FloatArray, information: FloatArray) -> "KernelCovariance":
        """Return MacKay's update, given the summed `squares` of the scores and their expected `information`.

        Each variance is shrunk toward that of the other axes, and each point's toward that of all points.
        """

        def contract(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
            k = self.kernels.shape[1]
            blocks = np.einsum("aiaj->aij", matrix[:-1, :-1].reshape(3, k, 3, k))
            by_kernel = np.tensordot(blocks, self.kernels, ((1, 2), (1, 2)))
            return by_kernel * self.kernel_variances, blocks.diagonal(0, 1, 2) * self.point_variances

        def shrink(total: FloatArray, count: FloatArray, prior: FloatArray) -> FloatArray:
            return (total + tuning.POOLING_COUNT * prior) / (count + tuning.POOLING_COUNT)

        (by_kernel, by_point), (kernel_counts, point_counts) = contract(squares), contract(information)
        by_kernel, by_point = by_kernel * self.kernel_variances, by_point * self.point_variances
        kernel_prior = by_kernel.sum(0) / np.maximum(kernel_counts.sum(0), 1e-9)
        point_prior = shrink(
            by_point.sum(0), point_counts.sum(0), by_point.sum() / max(point_counts.sum(), 1e-9)
        )
        size = self.size_variance
        return KernelCovariance(
            self.kernels,
            shrink(by_kernel, kernel_counts, kernel_prior),
            shrink(by_point, point_counts, point_prior),
            (size**2 * squares[-1, -1] + tuning.PRIOR_SIZE_VARIANCE) / (size * information[-1, -1] + 1),
        )
