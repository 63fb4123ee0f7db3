"""The density of views given their poses, with the shape integrated out.

Everything is in standard units: each view is divided by its noise and the shape by its scale, so
view i is `gain[i] * M @ A[i].T + N(0, I)`, with `gain = scale / noise` and rows of M N(0, I). Define

    H = I + sum gain[i]^2 A[i]' A[i]        (the precision, 3 x 3)
    U = sum gain[i] T[i] A[i]               (the information, k x 3)

Then the rows of M given views and poses are N(row of U H^-1, H^-1), and

    log p(T | A) = log N(T; 0, I) + tr(U'U H^-1) / 2 - (k / 2) log det H.
"""

import jax.numpy as jnp
import numpy as np

from bayesview.backend.types import FloatArray, Tensor
from bayesview.geometry.algebra import Matrix, compute_adjugate, dot, sum_terms


def compute_log_shape_integral(scatter: Matrix, precision: Matrix, num_rows: Tensor) -> Tensor:
    """Return log p(T | A) - log N(T; 0, I), from `scatter` = U'U, `precision` = H and `num_rows` = k."""
    cofactors, determinant = compute_adjugate(precision)
    explained = sum_terms(dot(a, b) for a, b in zip(scatter, cofactors, strict=True))
    return (explained / determinant - num_rows * jnp.log(determinant)) / 2


def compute_statistics(views: Tensor, gains: Tensor, cameras: Tensor) -> tuple[Tensor, Tensor]:
    """Return U and H of `views` (..., r, k, 2) with `gains` (r,) and `cameras` (..., r, 2, 3)."""
    stacked = (gains[:, None, None] * cameras).reshape(*cameras.shape[:-3], 2 * len(gains), 3)
    return build_measurement_matrix(views) @ stacked, np.eye(3) + stacked.mT @ stacked


def build_measurement_matrix(views: Tensor) -> Tensor:
    """Return `views` (..., r, k, 2) as one matrix (..., k, 2r), which has rank 3 without noise."""
    return views.swapaxes(-3, -2).reshape(*views.shape[:-3], views.shape[-2], 2 * views.shape[-3])


def compute_log_noise_density(views: FloatArray) -> FloatArray:
    """Return log N(T; 0, I) of each set of `views` (..., r, k, 2)."""
    return -(views**2 + np.log(2 * np.pi)).sum((-3, -2, -1)) / 2


def compute_log_single_view(views: FloatArray, gain: float) -> FloatArray:
    """Return log P(V) of `views` (..., k, 2), each of a new shape. It does not depend on the pose."""
    marginal_sd = np.sqrt(1 + gain**2)
    log_jacobian = -2 * views.shape[-2] * np.log(marginal_sd)
    return compute_log_noise_density(views[..., None, :, :] / marginal_sd) + log_jacobian


def draw_shapes(rng: np.random.Generator, information: FloatArray, precision: FloatArray) -> FloatArray:
    """Draw one shape (..., k, 3) from each posterior with this `information` U and `precision` H."""
    covariance_factor = np.linalg.inv(np.linalg.cholesky(precision))
    return (information @ covariance_factor.mT + rng.standard_normal(information.shape)) @ covariance_factor
