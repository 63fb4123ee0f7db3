"""Each method of the isotropic scorer, against the others and against the independent oracle."""

import numpy as np
import plain_oracle
import pytest
from helpers import render_views, sample_cameras

import bayesview as bv
from bayesview.inference import tuning
from bayesview.inference.estimate import Status, StoppingCriterion
from bayesview.inference.evidence import estimate_evidence
from bayesview.inference.integrate.relative_poses import integrate_if_single_mode


def estimate_carefully(views, gains):
    return estimate_evidence(views, gains, StoppingCriterion.from_tol(0.025, len(views)), 1, 0.04).estimate


def test_single_mode_matches_mixture(rng):
    views = np.array([render_views(rng, shape, 4, 0.1) for shape in rng.standard_normal((150, 7, 3))]) / 0.1
    gains = np.full(4, 10.0)
    single = integrate_if_single_mode(views, gains, StoppingCriterion.from_tol(0.037, 150), 0, 0.04)
    is_served = single.status == Status.CONVERGED
    assert is_served.mean() > 0.6
    expected = estimate_carefully(views[is_served], gains)
    differences = single.value[is_served] - expected.value
    assert np.sqrt(np.mean(differences**2)) < 0.04
    assert (np.abs(differences) < 3 * np.hypot(single.error[is_served], expected.error)).mean() > 0.97


@pytest.mark.parametrize("row_count", [3, 4])
def test_single_mode_declines_unrelated_views_with_other_modes(rng, row_count):
    shapes = rng.standard_normal((1500, 2, row_count, 3))[:, [0, 0, 0, 1]]
    views = 10 * shapes @ sample_cameras(rng, 1500, 4).mT + rng.standard_normal((1500, 4, row_count, 2))
    gains = np.full(4, 10.0)
    single = integrate_if_single_mode(views, gains, StoppingCriterion.from_tol(0.037, 1500), 0, 0.04)
    served = np.flatnonzero(single.status == Status.CONVERGED)[:150]
    assert len(served) < 150
    if len(served):
        assert np.abs(single.value[served] - estimate_carefully(views[served], gains).value).max() < 0.2


@pytest.mark.parametrize("noise", [0.3, 0.5, 1.0])
def test_table_matches_joint_integral_within_stated_errors(monkeypatch, noise):
    world = bv.World(noise, 1.0)
    scene = world.simulate(6, num_targets=5, random_state=11)
    table = bv.BayesObserver(world).fit(scene.views, scene.labels).estimate_log_likelihood(scene.targets)
    monkeypatch.setattr(tuning, "TABLE_MAX_MISFIT", -np.inf)
    observer = bv.BayesObserver(world, random_state=1).fit(scene.views, scene.labels)
    joint, is_table = observer.estimate_log_likelihood(scene.targets), table.method == "pose_table"
    assert "pose_table" not in joint.method
    assert is_table.sum() >= 30
    scores = ((table.value - joint.value) / np.hypot(table.error, joint.error))[is_table]
    assert np.sqrt(np.mean(scores**2)) < 1.1
    assert np.abs(scores).max() < 4.5


def test_table_is_not_trusted_for_targets_that_fit_badly():
    # For some of these pairs the table's weights look well behaved, yet it is over 1 nat too low.
    world = bv.World(0.3, 1.0)
    scene = world.simulate(10, num_targets=50, random_state=3)
    observer = bv.BayesObserver(world).fit(scene.views, scene.labels)
    estimate = observer.estimate_log_likelihood(scene.targets[::25])
    misfit = np.median(estimate.value.max(1)) - estimate.value
    assert (misfit > 30).sum() > 30
    assert "pose_table" not in estimate.method[misfit > 30]


@pytest.mark.parametrize(("noise", "method"), [(0.1, "single_mode"), (0.5, "pose_table")])
def test_matching_pair_matches_oracle(noise, method):
    world = bv.World(noise, 1.0)
    scene = world.simulate(1, num_targets=1, random_state=2)
    estimate = bv.BayesObserver(world).fit(scene.views, scene.labels).estimate_log_likelihood(scene.targets)
    joint, stored = (
        plain_oracle.estimate_log_evidence(views, noise, tol=0.01)
        for views in (np.concatenate([scene.views, scene.targets]), scene.views)
    )
    assert (estimate.method.item(), estimate.status.item()) == (method, "converged")
    error = np.linalg.norm([estimate.error.item(), joint[1], stored[1]])
    assert estimate.value.item() == pytest.approx(joint[0] - stored[0], abs=3 * error)


@pytest.mark.parametrize("noise", [0.15, 0.3, 0.5])
def test_probabilities_match_full_likelihoods_for_strangers_too(noise):
    world = bv.World(noise, 1.0)
    scene = world.simulate(16, num_targets=1, random_state=5)
    observer = bv.BayesObserver(world).fit(scene.views[:30], scene.labels[:30])
    expected = np.exp(observer.predict_log_proba(scene.targets))
    allowed = 6 * observer.tol * np.maximum(expected * (1 - expected), tuning.ISOTROPIC_MIN_STAKE)
    np.testing.assert_array_less(np.abs(observer.predict_proba(scene.targets) - expected), allowed)


@pytest.mark.parametrize("point_count", [8, 30])
def test_noiseless_stored_views_match_the_limit_of_low_stored_noise(point_count):
    scene = bv.World(0.01, 1.0, stored_noise=0).simulate(
        20, num_points=point_count, num_views=2, num_targets=1, random_state=1
    )

    def score_matching_pairs(stored_noise):
        observer = bv.BayesObserver(bv.World(0.01, 1.0, stored_noise=stored_noise))
        pairs = zip(scene.views.reshape(20, 2, point_count, 2), scene.targets, strict=True)
        return [observer.fit(views, [0, 0]).log_likelihood([target]).item() for views, target in pairs]

    np.testing.assert_allclose(score_matching_pairs(0), score_matching_pairs(0.01 / 30), atol=0.15)


@pytest.mark.parametrize("noise", [1e-6, 1e-8])
def test_errors_cover_at_the_limit_of_float64(rng, noise):
    shapes, cameras = rng.standard_normal((10, 1, 8, 3)), sample_cameras(rng, 10, 4)
    residuals = rng.standard_normal((10, 4, 8, 2))

    def estimate_scaled_evidence(noise):
        views = shapes @ cameras.mT / noise + residuals
        estimate = estimate_carefully(views, np.full(4, 1 / noise))
        # At a low noise, the evidence falls by one log gain for each of the 24 + 9 fitted parameters.
        return estimate.value - 33 * np.log(noise), estimate.error

    (value, error), (expected, _) = map(estimate_scaled_evidence, (noise, 1e-4))
    assert np.isfinite(error).all() == (noise == 1e-6)
    assert (np.abs(value - expected) < 3 * error + 0.05).all()
