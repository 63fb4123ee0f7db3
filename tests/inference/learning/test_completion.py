"""Learning a world from stored views, and the answers of an observer that is given no world."""

import warnings

import numpy as np
import pytest
from helpers import compute_overconfidence, hide_points, move_randomly
from real_data import simulate_occluded_split
from scipy.spatial.distance import pdist
from sklearn.exceptions import ConvergenceWarning

import bayesview as bv
from bayesview.inference.learning.completion import complete_world


def learn_simulated_world(object_count=30, missing_fraction=0.0, **settings):
    scene = bv.World(0.05, 1.0, **settings).simulate(
        object_count, num_points=8, num_targets=0, random_state=3
    )
    views = hide_points(np.random.default_rng(0), scene.views, missing_fraction)
    return complete_world(bv.World.learned(), [views[scene.labels == i] for i in np.unique(scene.labels)], 0)


@pytest.fixture(scope="module")
def clean_scene():
    return bv.World(0.05, 1.0).simulate(6, num_targets=1, random_state=2)


@pytest.fixture(scope="module")
def observer(clean_scene):
    return bv.BayesObserver().fit(clean_scene.views, clean_scene.labels)


def test_plain_world_selects_no_extension():
    world = learn_simulated_world()
    assert (world.point_noise, world.concentration, world.extra_noise) == (1, 0, 0)
    assert 0 < world.size_spread < 0.01
    assert world.shape_prior == "independent"
    assert (world.noise, world.scale) == pytest.approx((0.05, 1), rel=0.12)


def test_size_spread_is_recovered_with_missing_points():
    world = learn_simulated_world(60, 0.2, size_spread=0.25)
    assert (world.noise, world.scale, world.size_spread) == pytest.approx((0.05, 1, 0.25), rel=0.2)
    assert f"size_spread={world.size_spread}" in repr(world)


def test_point_noise_is_recovered():
    expected = np.array([1, 1, 5, 1, 1, 1, 1, 1])
    world = learn_simulated_world(point_noise=expected)
    assert world.noise * np.array(world.point_noise) == pytest.approx(0.05 * expected, rel=0.4)


def test_concentration_is_recovered():
    assert learn_simulated_world(concentration=15.0).concentration == pytest.approx(15, rel=0.35)


def test_mean_shape_is_recovered(rng):
    mean = rng.standard_normal((8, 3))
    world = learn_simulated_world(shape_prior=bv.ShapePrior(mean, 0.15**2))
    assert pdist(world.scale * world.shape_prior.mean) == pytest.approx(pdist(mean), abs=0.15)
    assert world.scale * world.shape_prior.spread == pytest.approx(0.15, rel=0.25)


def test_random_walk_covariance_is_recovered():
    expected = np.minimum.outer(np.arange(1, 9), np.arange(1, 9))
    world = learn_simulated_world(60, shape_prior=bv.ShapePrior.from_covariance(expected))
    covariance = world.scale**2 * world.shape_prior.covariance[::3, ::3]
    difference_variances = np.diag(covariance)[0] + np.diag(covariance)[1:] - 2 * covariance[0, 1:]
    assert difference_variances == pytest.approx(np.arange(1, 8), rel=0.4)


@pytest.mark.parametrize("magnitude", [1, 5, 2000])
def test_target_outlier_does_not_change_the_class(rng, clean_scene, observer, magnitude):
    targets = clean_scene.targets.copy()
    targets[np.arange(6), rng.integers(8, size=6)] += magnitude * rng.standard_normal((6, 2))
    assert observer.predict_proba(targets).diagonal().min() > 0.9
    assert observer.novel_proba(targets).max() < 0.5


def test_target_posterior_identifies_the_outlier(clean_scene, observer):
    target = clean_scene.targets[0] + 3 * (np.arange(8) == 5)[:, None]
    probabilities = observer.target_posterior(target, chains=1).posterior["stray"].mean(("chain", "draw"))
    assert probabilities.values == pytest.approx(np.eye(8)[5], abs=0.01)


@pytest.mark.parametrize("magnitude", [pytest.param(3, marks=pytest.mark.slow), 2000])
def test_stored_outlier_is_masked(clean_scene, magnitude):
    views = clean_scene.views.copy()
    views[4, 2] += magnitude
    corrupted = bv.BayesObserver().fit(views, clean_scene.labels)
    assert (corrupted.world_.noise, corrupted.world_.scale) == pytest.approx((0.05, 1), rel=0.25)
    assert corrupted.predict_proba(clean_scene.targets).diagonal().min() > 0.99


@pytest.mark.slow
def test_near_duplicates_do_not_narrow_the_posterior(rng, clean_scene, observer):
    copies = np.repeat(clean_scene.views, 300, 0) + 0.002 * rng.standard_normal((5400, 8, 2))
    duplicated = bv.BayesObserver().fit(move_randomly(rng, copies), np.repeat(clean_scene.labels, 300))
    assert duplicated.world_.noise == pytest.approx(observer.world_.noise, rel=0.05)
    actual, expected = (
        float(fitted.posterior(0, chains=1).posterior["distance"].std("draw").mean())
        for fitted in (duplicated, observer)
    )
    assert actual == pytest.approx(expected, rel=0.2)


def test_too_many_points_raise_before_fitting(rng):
    with pytest.raises(ValueError, match=r"1,001 points.*limit"):
        bv.BayesObserver().fit(rng.standard_normal((2, 1001, 2)), [0, 0])
    with pytest.raises(ValueError, match=r"100,000 points.*limit"):
        bv.BayesObserver(bv.World(1, 1)).fit(rng.standard_normal((2, 100_000, 2)), [0, 0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"stored_noise": 0.1}, r"stored_noise=0\.1"), ({"correspondence": "reversal"}, "='reversal'")],
)
def test_unlearnable_noise_error_names_the_setting(clean_scene, settings, message):
    with pytest.raises(ValueError, match=rf"{message}.*World\(noise="):
        complete_world(bv.World(**settings), [clean_scene.views[:3]], 0)


@pytest.mark.slow
def test_confidence_matches_accuracy_with_hidden_points_and_unknown_sizes():
    splits = [simulate_occluded_split(seed) for seed in range(100, 130)]
    # A few of the 9,000 pairs may exhaust the sampling budget. Each warning starts with their number.
    with warnings.catch_warnings(record=True, action="always", category=ConvergenceWarning) as records:
        probabilities = [bv.BayesObserver().fit(x.views, x.labels).predict_proba(x.targets) for x in splits]
    counts = [int(str(one.message).split()[0]) for one in records if one.category is ConvergenceWarning]
    assert sum(counts) < 10
    truth = np.concatenate([split.truth for split in splits])
    assert abs(compute_overconfidence(np.concatenate(probabilities), truth)[0]) < 0.03


@pytest.mark.slow
def test_similar_objects_are_distinguished_from_one_direction(rng):
    shapes = np.tile(rng.standard_normal((8, 3)), (6, 1, 1))
    shapes[:, -1] += 0.1 * rng.standard_normal((6, 3))
    views = shapes[:, None, :, :2] + 0.001 * rng.standard_normal((6, 3, 8, 2))
    world = bv.World(0.001, 1.0, size_spread=0.02, concentration=200, outliers=0.02, extra_noise=0.0005)
    observer = bv.BayesObserver(world).fit(np.concatenate(views[:, :2]), np.arange(6).repeat(2))
    assert observer.predict_proba(views[:, 2]).diagonal().min() > 0.9


def test_new_member_of_the_stored_population_is_novel(rng):
    shapes = rng.standard_normal((8, 3)) + 0.2 * rng.standard_normal((7, 8, 3))
    scene = bv.World(0.02, 1.0).simulate(shapes=shapes, num_targets=2)
    novelty = bv.BayesObserver().fit(scene.views[:9], scene.labels[:9]).novel_proba(scene.targets)
    assert novelty[:6].max() < 0.05
    assert np.median(novelty[6:]) > 0.95
