"""Rotations, alignment and unrolled algebra, against NumPy and SciPy."""

import jax
import numpy as np
import pytest
from helpers import sample_cameras
from scipy.spatial.transform import Rotation
from scipy.stats import kstest

from bayesview.geometry import algebra, points, rotations


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


def test_sincos_is_exact_to_rounding():
    angles = np.linspace(-50, 50, 10_001)
    np.testing.assert_allclose(algebra.sincos(angles), [np.sin(angles), np.cos(angles)], atol=1e-14)


def test_angles_round_trip_including_poles(rng):
    poles = np.array([np.eye(2, 3), [[0, 1, 0], [1, 0, 0]], [[0, 1, 0], [0, 0, 1]]], float)
    original = np.concatenate([sample_cameras(rng, 100), poles])
    angles = rotations.cameras_to_angles(original)
    np.testing.assert_allclose(rotations.angles_to_cameras(angles), original, atol=1e-9)
    entries = np.array(rotations.angles_to_camera_entries(angles.T)[0])
    np.testing.assert_allclose(np.moveaxis(entries, -1, 0), original, atol=1e-9)


def test_angle_prior_integrates_to_one():
    slant = np.linspace(-20, 20, 4001)
    _, density = rotations.angles_to_camera_entries([0 * slant, slant, 0 * slant])
    assert np.trapezoid(density, slant) * (2 * np.pi) ** 2 == pytest.approx(1)


def test_quaternions_agree_with_scipy_and_are_uniform(rng):
    quaternions = rng.standard_normal((2000, 4))
    cameras = np.asarray(rotations.quaternion_to_camera(quaternions))
    np.testing.assert_allclose(
        cameras, Rotation.from_quat(quaternions, scalar_first=True).as_matrix()[:, :2], atol=1e-12
    )
    assert kstest(rotations.cameras_to_directions(cameras)[:, 2], "uniform", (-1, 2)).pvalue > 0.001


def test_orthonormalize_cameras_returns_proper_polar_factor(rng):
    affine = rng.standard_normal((50, 2, 3))
    left, _, right = np.linalg.svd(affine, full_matrices=False)
    np.testing.assert_allclose(rotations.orthonormalize_cameras(affine), left @ right, atol=1e-5)
    degenerate = np.array([np.zeros((2, 3)), [[1, 0, 0], [2, 0, 0]], [[1, 0, 0], [0, -1, 0]]])
    np.testing.assert_allclose(
        np.linalg.det(rotations.cameras_to_rotations(rotations.orthonormalize_cameras(degenerate))), 1
    )


def test_align_shapes_inverts_rotation_and_reflection(rng):
    shape = rng.standard_normal((7, 3))
    mirrored = shape @ Rotation.random(5, rng=rng).as_matrix() * [1, 1, -1]
    np.testing.assert_allclose(points.align_shapes(mirrored, shape), np.tile(shape, (5, 1, 1)), atol=1e-12)
