"""The rules for the integral over a known shape's pose agree with finer rules and with Monte Carlo."""

import numpy as np
import pytest
from helpers import sample_cameras
from scipy.integrate import lebedev_rule
from scipy.special import i0e, logsumexp, softmax

from bayesview.density.gram import compute_log_noise_density
from bayesview.inference.integrate import sphere

AXIS_SCALES = [(1, 1, 1), (0.15, 1, 1), (0.1, 0.15, 1)]


def generate_pairs(rng, count, axis_scales, noise, correlation):
    """Return shapes, and views of other shapes that have this `correlation` with them."""
    shapes, others = rng.standard_normal((2, count, 7, 3)) * axis_scales / noise
    viewed = correlation * shapes + np.sqrt(1 - correlation**2) * others
    return shapes, viewed @ sample_cameras(rng, count).mT + rng.standard_normal((count, 7, 2))


@pytest.mark.parametrize("axis_scales", AXIS_SCALES)
@pytest.mark.parametrize("noise", [0.001, 0.1, 0.3])
@pytest.mark.parametrize("correlation", [0, 0.9, 1])
def test_cheap_rules_match_finest_rule(rng, axis_scales, noise, correlation):
    shapes, views = generate_pairs(rng, 300, axis_scales, noise, correlation)
    frames = sphere.compute_principal_frame(shapes)
    coarse, fine = (sphere.integrate_sphere(frames, views, tol).value for tol in (0.002, 5e-5))
    assert np.abs(coarse - fine).max() < 0.01


@pytest.mark.parametrize("axis_scales", AXIS_SCALES)
def test_high_noise_matches_dense_lebedev_rule(rng, axis_scales):
    shapes, views = generate_pairs(rng, 200, axis_scales, 0.8, 0.9)
    directions, weights = lebedev_rule(131)
    overlap = shapes.mT @ views
    area = np.cross(overlap[..., 0], overlap[..., 1])
    kappa = np.sqrt(
        (overlap**2).sum((1, 2))[:, None] - ((overlap.mT @ directions) ** 2).sum(1) + 2 * area @ directions
    )
    projected_norms = (shapes**2).sum((1, 2))[:, None] - ((shapes @ directions) ** 2).sum(1)
    exponent = kappa + np.log(i0e(kappa)) - projected_norms / 2
    expected = logsumexp(exponent, 1, weights / (4 * np.pi)) + compute_log_noise_density(views[:, None])
    actual = sphere.integrate_sphere(sphere.compute_principal_frame(shapes), views, 0.002).value
    assert actual == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("axis_scales", [*AXIS_SCALES, (0, 1, 1), (0, 0, 1)])
@pytest.mark.parametrize("noise", [1e-4, 0.1, 1])
def test_randomized_rule_is_unbiased(rng, axis_scales, noise):
    shapes, views = generate_pairs(rng, 1000, axis_scales, noise, 1)
    frames = sphere.compute_principal_frame(shapes)
    estimates, _ = sphere.draw_cameras(frames, views, np.inf, rng)
    ratios = np.exp(estimates - sphere.integrate_sphere(frames, views, 0.002).value)
    assert ratios.std() < 0.06
    assert ratios.mean() == pytest.approx(1, abs=0.001 + 4 * ratios.std() / np.sqrt(len(ratios)))


def test_draw_cameras_accepts_infinite_tolerance(rng):
    shapes, cameras = 100 * rng.standard_normal((20, 7, 3)), sample_cameras(rng, 20)
    _, drawn = sphere.draw_cameras(sphere.compute_principal_frame(shapes), shapes @ cameras.mT, np.inf, rng)
    assert drawn == pytest.approx(cameras, abs=0.1)


@pytest.mark.parametrize(("shape_scale", "view_scale"), [(0, 0), (0, 1), (10, 0)])
def test_draw_cameras_returns_orthonormal_rows_for_zero_input(rng, shape_scale, view_scale):
    shapes, views = generate_pairs(rng, 20, 1, 1, 1)
    frames = sphere.compute_principal_frame(shape_scale * shapes)
    _, drawn = sphere.draw_cameras(frames, view_scale * views, np.inf, rng)
    assert drawn @ drawn.mT == pytest.approx(np.tile(np.eye(2), (20, 1, 1)))


@pytest.mark.parametrize("axis_scales", AXIS_SCALES[:2])
def test_drawn_cameras_have_posterior_moments(rng, axis_scales):
    shapes, views = generate_pairs(rng, 1, axis_scales, 0.2, 1)
    _, drawn = sphere.draw_cameras(sphere.compute_principal_frame(shapes), views.repeat(20_000, 0), 0.01, rng)
    cameras = sample_cameras(rng, 1_000_000)
    weights = softmax(-((views - shapes @ cameras.mT) ** 2).sum((1, 2)) / 2)
    mean = np.tensordot(weights, cameras, 1)
    deviation = np.sqrt(np.tensordot(weights, (cameras - mean) ** 2, 1))
    assert (np.abs(drawn.mean(0) - mean) < 4 * deviation * np.sqrt(weights @ weights + 1 / 20_000)).all()
    assert drawn.std(0) == pytest.approx(deviation, rel=0.15)
