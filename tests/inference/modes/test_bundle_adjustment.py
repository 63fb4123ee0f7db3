"""Bundle adjustment in the plain world."""

import tracemalloc

import numpy as np
import pytest
from helpers import sample_cameras
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from bayesview.inference.modes.bundle_adjustment import NO_PRIOR, reconstruct_shapes, run_bundle_adjustment


@pytest.mark.parametrize("prior_weight", [1.0, NO_PRIOR])
def test_cost_matches_scipy_for_unequal_gains(rng, prior_weight):
    gains, shape, cameras = np.array([3.0, 5, 10, 30]), rng.standard_normal((7, 3)), sample_cameras(rng, 4)
    views = gains[:, None, None] * shape @ cameras.mT + rng.standard_normal((4, 7, 2))

    def compute_residuals(x):
        rotated = gains[:, None, None] * cameras @ Rotation.from_rotvec(x[21:].reshape(4, 3)).as_matrix()
        return np.append(views - x[:21].reshape(7, 3) @ rotated.mT, np.sqrt(prior_weight) * x[:21])

    expected = 2 * least_squares(compute_residuals, np.append(shape, np.zeros(12))).cost
    assert reconstruct_shapes(views[None], gains, prior_weight, 0).cost[0] == pytest.approx(
        expected, rel=1e-5
    )


def test_step_memory_is_linear_in_the_view_count(rng):
    cameras = sample_cameras(rng, 1, 2000)
    views = 10 * rng.standard_normal((7, 3)) @ cameras.mT + rng.standard_normal((1, 2000, 7, 2))
    tracemalloc.start()
    try:
        run_bundle_adjustment(views, np.full(2000, 10.0), 1.0, cameras, 2)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10_000 * 2000  # A dense normal matrix would take 144,000 bytes per view.
