"""Appearance manifolds and robust coefficients."""

import numpy as np
import pytest
from synthetic_images import render_can, render_turntable

import bayesview as bv
from bayesview.appearance import Eigenspace


def test_pose_interpolates_between_stored_angles():
    angles = np.arange(0, 360, 8.0)
    images, labels = render_turntable(2, angles)
    eigenspace = Eigenspace().fit(bv.Images(images, labels, np.arange(90), np.tile(angles, 2)))
    expected = np.array([3, 101, 204, 357])
    np.testing.assert_allclose(
        eigenspace.pose([render_can(1, angle) for angle in expected]), expected, atol=1
    )
    with pytest.raises(ValueError, match="needs stored images with labels and angles"):
        Eigenspace().fit(images).pose(images[:1])


def test_robust_coefficients_tolerate_occlusion():
    images = render_turntable(8, [0])[0]
    occluded = np.array(images)
    occluded[:, :, :52] = 255
    standard_error, robust_error = (
        np.diag(Eigenspace(robust=robust).fit(images).transform(occluded)).mean() for robust in (False, True)
    )
    assert robust_error < standard_error / 5
