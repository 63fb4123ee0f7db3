"""A posed view as a linear-Gaussian observation of x = (3D deviation from its posture's mean, log size):

    residual = H x + nuisance (position and rotation)

Coordinates are flattened axis by axis: (2k,) in the image, and (3k + 1,) for x. H is never formed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from bayesview.backend.batching import split_range
from bayesview.backend.types import BoolArray, FloatArray, IndexArray
from bayesview.geometry.points import center_visible_points
from bayesview.inference.population import tuning
from bayesview.world.population import PopulationWorld


class PosedViews(NamedTuple):
    """Views with the values at which they are linearized. Every array has a leading axis of views."""

    points: FloatArray  # (k, 2): in units of the world's scale, NaN if hidden or stray
    rotation: FloatArray  # (3, 3): the camera's rows, then the viewing direction
    log_size: FloatArray
    posture: IndexArray
    dispersion: FloatArray  # The factor on the posture's covariance that gives it heavy tails.

    def rescale(self, factor: float) -> "PosedViews":
        """Return these views for a world whose scale is `factor` times as large."""
        return self._replace(points=self.points / factor, log_size=self.log_size - np.log(factor))


class LinearViews(NamedTuple):
    """The linearization of posed views. Hidden coordinates are 0."""

    cameras: FloatArray  # (views, 2, 3)
    residual: FloatArray  # (views, 2k)
    projection: FloatArray  # (views, 2k): the image of the posture's mean, and the column of H for the size
    nuisance: FloatArray  # (views, 2k, 5): the effect of a standard normal rotation (3) and position (2)
    rotation_mean: FloatArray  # (views, 3): the prior mean of the rotation about the camera's axes
    is_visible: BoolArray  # (views, 2k)

    def apply(self, latents: FloatArray) -> FloatArray:
        """Return H x (views, m, 2k) for `latents` (views or 1, m, 3k + 1)."""
        images = self.cameras[:, None] @ latents[..., :-1].reshape(*latents.shape[:2], 3, -1)
        images = images.reshape(*images.shape[:2], -1) + latents[..., -1:] * self.projection[:, None]
        return images * self.is_visible[:, None]

    def apply_transpose(self, vectors: FloatArray) -> FloatArray:
        """Return H' v (views, 3k + 1) for `vectors` (views, 2k) that are 0 where hidden."""
        lifted = (self.cameras.mT @ vectors.reshape(len(vectors), 2, -1)).reshape(len(vectors), -1)
        return np.column_stack([lifted, np.vecdot(vectors, self.projection)])

    def project(self, covariances: FloatArray, index: IndexArray | None = None) -> FloatArray:
        """Return H C H' (views, 2k, 2k), where C is `covariances`, or its row `index` for each view."""
        if index is None:
            covariances, index = covariances[None], np.zeros(len(self.cameras), int)
        count, size = self.residual.shape
        k, products = size // 2, self._multiply_cameras()
        blocks = np.empty((count, 4, k * k))
        for row in np.unique(index):
            source = covariances[row, :-1, :-1].reshape(3, k, 3, k).swapaxes(1, 2).reshape(9, -1)
            blocks[index == row] = (products[index == row].reshape(-1, 9) @ source).reshape(-1, 4, k * k)
        border = covariances[index, -1]
        border[:, -1] /= 2
        pair = np.stack([self.projection, self.apply(border[:, None])[:, 0]], -1)
        result = pair @ np.ascontiguousarray(pair.mT[:, ::-1])
        result.reshape(count, 2, k, 2, k)[...] += blocks.reshape(count, 2, 2, k, k).swapaxes(2, 3)
        return result

    def lift(self, matrices: FloatArray, index: IndexArray, count: int, weights: FloatArray) -> FloatArray:
        """Return the `count` sums by `index` of `weights` times H' M H, for `matrices` M (views, 2k, 2k)."""
        k, products = matrices.shape[1] // 2, self._multiply_cameras() * weights[:, None, None]
        result = np.zeros((count, 3 * k + 1, 3 * k + 1))
        blocks = matrices.reshape(-1, 2, k, 2, k).swapaxes(2, 3).reshape(-1, 4, k * k)
        border = self.apply_transpose(np.matvec(matrices, self.projection)) * weights[:, None]
        for row in np.unique(index):
            total = products[index == row].reshape(-1, 9).T @ blocks[index == row].reshape(-1, k * k)
            result[row, :-1, :-1] = total.reshape(3, 3, k, k).swapaxes(1, 2).reshape(3 * k, -1)
            result[row, -1] = result[row, :, -1] = border[index == row].sum(0)
        return result

    def add_nuisance(self, covariances: FloatArray) -> FloatArray:
        """Return `covariances` (views, 2k, 2k) plus those of the nuisance, and the identity where hidden."""
        result = self.nuisance @ np.ascontiguousarray(self.nuisance.mT)
        result += covariances
        view, coordinate = np.nonzero(~self.is_visible)
        result[view, coordinate, :] = result[view, :, coordinate] = 0
        result[view, coordinate, coordinate] = 1
        return result

    def invert(self, covariances: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the precisions of the visible coordinates with the nuisance, and their log determinants."""
        result, log_determinants = self.add_nuisance(covariances), np.empty(len(covariances))
        for index, matrix in enumerate(result):
            factor = _factorize(matrix)
            log_determinants[index] = -2 * np.log(factor.diagonal()).sum()
            inverse_factor = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
            result[index] = inverse_factor.T @ inverse_factor
        view, coordinate = np.nonzero(~self.is_visible)
        result[view, coordinate, coordinate] = 0
        return result, log_determinants

    def _multiply_cameras(self) -> FloatArray:
        """Return the Kronecker product (views, 4, 9) of each camera with itself."""
        return np.einsum("nia,njb->nijab", self.cameras, self.cameras).reshape(-1, 4, 9)


def whiten_vectors(covariances: FloatArray, vectors: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return L^-1 v for `vectors` (n, m, d), and log det L, where L L' = `covariances` (overwritten)."""
    whitened, pivots = np.empty(vectors.shape), np.empty(covariances.shape[:2])
    for index, matrix in enumerate(covariances):
        factor = _factorize(matrix)
        whitened[index], pivots[index] = lapack.dtrtrs(factor, vectors[index].T, True)[0].T, factor.diagonal()
    return whitened, np.log(pivots).sum(1)


def _factorize(matrix: FloatArray) -> FloatArray:
    """Return the lower Cholesky factor of `matrix`, in its memory. NumPy's batched call is 3 times slower."""
    factor, status = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
    if status:
        raise np.linalg.LinAlgError(f"A view's covariance is not positive definite, at row {status}.")
    return factor


def split_views(world: PopulationWorld, count: int) -> Iterator[slice]:
    """Yield slices of `count` views, each few enough to hold a latent covariance for every view."""
    return split_range(count, tuning.BATCH_ELEMENTS // world.identity_covariance.size)


def get_rotation_spreads(world: PopulationWorld) -> FloatArray:
    """Return the prior standard deviations (3,) of the linearized rotation: two tilts, then the roll."""
    return (np.array([world.concentration, world.concentration, 0]) + 1 / tuning.FLAT_VARIANCE) ** -0.5


def get_sides(world: PopulationWorld, cosines: FloatArray) -> FloatArray:
    """Return the z of the prior's nearest mode, 1 or -1, for viewing directions whose z are `cosines`."""
    return np.where(world.is_flat & (cosines < 0), -1.0, 1.0)


def get_dispersion_spreads(world: PopulationWorld, linear: LinearViews) -> FloatArray:
    """Return the posterior standard deviation of each view's log dispersion. Pose and size take 6 terms."""
    return np.sqrt(2 / (world.degrees_of_freedom + np.maximum(linear.is_visible.sum(1) - 6, 0)))


def linearize_views(world: PopulationWorld, posed: PosedViews) -> LinearViews:
    """Return the linearization of `posed` at the means of their postures."""
    count, is_visible = len(posed.points), np.tile(~np.isnan(posed.points[..., 0]), 2)
    shapes = np.nan_to_num(center_visible_points(world.means[posed.posture] + 0 * posed.points[..., :1]))
    x, y, z = np.moveaxis(posed.rotation @ shapes.mT, 1, 0)
    projection, zero, one = np.hstack([x, y]), 0 * z, is_visible[:, : z.shape[1]]
    jacobian = np.hstack([np.stack([zero, z, -y, one, zero], -1), np.stack([-z, zero, x, zero, one], -1)])
    # The rotation that would take the viewing direction to the prior's mode z, to first order.
    spreads = get_rotation_spreads(world)
    rotation_mean = np.cross(posed.rotation[:, :, 2], [0, 0, world.concentration]) * spreads**2
    rotation_mean *= get_sides(world, posed.rotation[:, 2, 2:])
    log_size = posed.log_size[:, None]
    residual = np.nan_to_num(center_visible_points(posed.points)).mT.reshape(count, -1) * np.exp(-log_size)
    residual += (log_size - 1) * projection - np.matvec(jacobian[..., :3], rotation_mean)
    nuisance = jacobian * np.append(spreads, [np.sqrt(tuning.FLAT_VARIANCE)] * 2)
    return LinearViews(posed.rotation[:, :2], residual, projection, nuisance, rotation_mean, is_visible)


def project_postures(world: PopulationWorld, posed: PosedViews, linear: LinearViews) -> FloatArray:
    """Return the covariance (views, 2k, 2k) of each view's own deviation."""
    covariances = linear.project(world.posture_covariances, posed.posture)
    covariances *= posed.dispersion[:, None, None]
    return covariances
