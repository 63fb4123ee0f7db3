"""Sampled orders of points, against enumeration and against permanents."""

import numpy as np
import pytest
from helpers import estimate_log_mean, move_randomly, sample_cameras
from scipy.special import gammaln

import bayesview as bv
from bayesview.inference import correspondences


def assert_within_error(actual, expected, max_error):
    error = np.hypot(actual[1], expected[1])
    np.testing.assert_array_less(np.abs(actual[0] - expected[0]), 4 * error)
    assert np.max(error) < max_error


def compute_log_permanents(log_matrices):
    """Return the log permanent of each of the matrices (k, k, n), by a sum over subsets of the columns."""
    peaks = log_matrices.max(1)
    matrices, sums = np.exp(log_matrices - peaks[:, None]), {0: 1.0}
    for row in matrices:
        extended = {}
        for subset, value in sums.items():
            for column in (column for column in range(len(row)) if not subset >> column & 1):
                key = subset | 1 << column
                extended[key] = extended.get(key, 0) + value * row[column]
        sums = extended
    return np.log(np.maximum(*sums.values(), 1e-300)) + peaks.sum(0)


def integrate_permanents(means, covariances, view):
    """Return log P(`view`) and its error, if its unordered points are Gaussian given each draw of a pose.

    `means` is (draws, k, 2) and `covariances` (draws, 2, 2). The density is that of the contrasts.
    """
    residuals = (view - view.mean(0))[:, None] - (means - means.mean(1, keepdims=True))[:, None]
    squares = np.einsum("nija,nab,nijb->ijn", residuals, np.linalg.inv(covariances), residuals, optimize=True)
    constant = (len(view) - 1) * np.linalg.slogdet(2 * np.pi * covariances)[1] / 2 + gammaln(len(view) + 1)
    return estimate_log_mean(compute_log_permanents(-squares / 2) - constant)


@pytest.mark.parametrize(
    ("noise", "num_points", "num_views", "settings"),
    [
        (0.2, 4, 2, {}),
        pytest.param(0.05, 5, 3, {}, marks=pytest.mark.slow),
        pytest.param(0.1, 7, 3, {"stored_correspondence": "known"}, marks=pytest.mark.slow),
        pytest.param(
            0.1, 5, 3, {"stored_correspondence": "reversal", "known_position": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_sampling_matches_enumeration(monkeypatch, noise, num_points, num_views, settings):
    world = bv.World(noise, 1.0, correspondence="unknown", **settings)
    scene = world.simulate(1, num_points=num_points, num_views=num_views, num_targets=1)

    def estimate_both(is_expected_method):
        observer = bv.BayesObserver(world, tol=0.1).fit(scene.views, scene.labels)
        value, error, method, _ = observer.estimate_log_likelihood(scene.targets)
        assert is_expected_method(method.item())
        return np.append(value, observer.log_evidence_), np.append(error, observer.log_evidence_error_)

    expected = estimate_both(lambda method: method != "smc")
    monkeypatch.setattr(correspondences, "MAX_UNORDERED_POINTS", 0)
    assert_within_error(estimate_both(lambda method: method == "smc"), expected, 0.15)


@pytest.mark.slow
def test_twelve_points_match_permanents(rng):
    world = bv.World(0.5, 1.0, correspondence="unknown")
    scene, cameras = world.simulate(1, num_points=12, num_views=1, num_targets=1), sample_cameras(rng, 12_000)
    known = bv.KnownShapeObserver(world, tol=0.05).fit(scene.shapes, [0])
    covariances = np.tile(0.5**2 * np.eye(2), (len(cameras), 1, 1))
    expected = integrate_permanents(scene.shapes @ cameras.mT, covariances, scene.targets[0])
    assert_within_error(known.log_likelihood(scene.targets, return_error=True), expected, 0.15)

    # One stored view leaves the shape's points Gaussian, with their prior in depth.
    variance = 0.5**2 / (1 + 0.5**2)
    means = (1 - variance) * scene.views @ cameras[..., :2].mT
    covariances += cameras * [variance, variance, 1] @ cameras.mT
    observer = bv.BayesObserver(world).fit(scene.views, scene.labels)
    expected = integrate_permanents(means, covariances, scene.targets[0])
    assert_within_error(observer.log_likelihood(scene.targets, return_error=True), expected, 0.08)


@pytest.mark.slow
def test_twelve_points_at_low_noise_match_their_true_order(rng):
    """At this noise one order has all the mass, so each unordered view costs log 12!."""
    plain, world = bv.World(0.003, 1.0), bv.World(0.003, 1.0, correspondence="unknown")
    scene = plain.simulate(1, num_points=12, num_views=3, num_targets=1)
    ordered = bv.BayesObserver(plain).fit(scene.views, scene.labels)
    views, targets = (
        move_randomly(rng, np.stack([*map(rng.permutation, x)])) for x in (scene.views, scene.targets)
    )
    observer = bv.BayesObserver(world, tol=0.3).fit(views, scene.labels)
    value, error = ordered.log_likelihood(scene.targets, return_error=True)
    assert_within_error(
        observer.log_likelihood(targets, return_error=True), (value - gammaln(13), error), 0.31
    )
    expected = ordered.log_evidence_ - 2 * gammaln(13), ordered.log_evidence_error_
    assert_within_error((observer.log_evidence_, observer.log_evidence_error_), expected, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("observer_class", [bv.BayesObserver, bv.MAPObserver])
def test_twelve_permuted_points_are_recognized(observer_class):
    world = bv.World(0.05, 1.0, correspondence="unknown", stored_correspondence="known")
    scene = world.simulate(2, num_points=12, num_targets=1)
    observer = observer_class(world, tol=0.2).fit(scene.views, scene.labels)
    assert (observer.predict_proba(scene.targets)[[0, 1], scene.target_labels] > 0.99).all()


def test_simulated_orders_of_twelve_points_are_uniform():
    world = bv.World(1e-6, 1.0, correspondence="unknown", stored_correspondence="known")
    scene = world.simulate(600, num_points=12, num_views=1, num_targets=1)
    shapes = scene.shapes - scene.shapes.mean(1, keepdims=True)
    np.testing.assert_allclose(scene.views, shapes @ scene.cameras.mT, atol=1e-4)
    distances = np.linalg.norm(shapes @ scene.target_cameras.mT - scene.targets[:, :1], axis=-1)
    assert distances.min(1).max() < 1e-4
    assert np.bincount(distances.argmin(1)) == pytest.approx(np.full(12, 50), abs=25)
