"""Detection of blobs and ridges."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from synthetic_images import render_gaussians

from bayesview.structure import find_blobs


def test_find_blobs_recovers_position_scale_and_orientation():
    blobs = find_blobs(render_gaussians([(60, 70, 8, 8, 0, 1), (170, 100, 40, 5, 0.5, 1)], (192, 256)))
    blob, ridge = (blobs[cdist([center], blobs.centres).argmin()] for center in ((60, 70), (170, 100)))
    assert np.r_[blob.centres[0], ridge.centres[0]] == pytest.approx([60, 70, 170, 100], abs=2)
    assert blob.scales == pytest.approx(8, rel=0.15)
    assert ridge.angles == pytest.approx(0.5, abs=0.05)
    assert blob.elongations < 1.2 < 3 < ridge.elongations
    assert not blob.ridges
    assert blobs.ridges.any()


def test_ridge_has_more_mass_than_step_edge_of_equal_contrast():
    y, x = np.indices((128, 128))
    image = render_gaussians([(30, 64, 3, 14, 0, 0.4)]) + 0.4 * (x + 3 * np.sin(y / 12) > 90)
    assert find_blobs(image).centres[0] == pytest.approx((30, 64), abs=2)
