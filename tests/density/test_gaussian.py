"""The linear-Gaussian density, against a dense covariance matrix."""

import numpy as np
import pytest
from helpers import sample_cameras
from scipy.linalg import block_diag, helmert
from scipy.stats import multivariate_normal

from bayesview.backend.trees import move_batch_last, take_rows
from bayesview.density.gaussian import GaussianShape, compute_cholesky, compute_log_density


def compute_dense_log_density(shape, cameras, views, weights, known_position):
    """Stack the coordinates by axis and then by point, and take each view's contrasts."""
    point_count, modes = weights.shape[1], shape.modes.swapaxes(0, 1).reshape(shape.modes.shape[1], -1)
    covariance = np.einsum("kab,kl->akbl", np.linalg.inv(shape.precision.T), np.eye(point_count))
    covariance = covariance.reshape(3 * point_count, -1) + modes.T @ modes
    projection = np.kron(cameras.reshape(-1, 3), np.eye(point_count))
    noise = np.diag(np.repeat(1 / np.where(weights > 0, weights, 1), 2, 0).ravel())
    rows = [np.eye(point_count)[visible] for visible in np.repeat(weights > 0, 2, 0)]
    contrasts = block_diag(*(x if known_position else helmert(len(x)) @ x for x in rows))
    covariance = contrasts @ (projection @ covariance @ projection.T + noise) @ contrasts.T
    return multivariate_normal(cov=covariance).logpdf(contrasts @ (views - cameras @ shape.mean).ravel())


@pytest.mark.parametrize("known_position", [False, True])
def test_density_and_outlier_update_match_the_dense_gaussian(rng, known_position):
    factors = rng.standard_normal((5, 3, 4))
    shape = GaussianShape(
        rng.standard_normal((3, 5)), (factors @ factors.mT).T, rng.standard_normal((3, 2, 5))
    )
    cameras, views, weights = (
        sample_cameras(rng, 3),
        rng.standard_normal((3, 2, 5)),
        rng.uniform(1, 4, (3, 5)),
    )
    weights[0, 1] = views[0, :, 1] = 0
    batch = move_batch_last(take_rows((shape, cameras, views, weights), None))
    value, changes = compute_log_density(*batch, known_position, np.array([[7.0]]))
    assert value[0] == pytest.approx(
        compute_dense_log_density(shape, cameras, views, weights, known_position)
    )

    weights[-1, 3] = 1 / (1 / weights[-1, 3] + 7)
    expected = compute_dense_log_density(shape, cameras, views, weights, known_position)
    assert value[0] + changes[0, 3, 0] == pytest.approx(expected)


def test_cholesky_accepts_a_singular_matrix():
    matrix = np.outer([1.0, 2, 3], [1, 2, 3])
    tril = compute_cholesky(matrix)
    np.testing.assert_allclose(tril @ tril.T, matrix, atol=1e-9)
