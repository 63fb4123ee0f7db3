"""Which stored views count as rigid, and the rigid world's answers to wrong views, other sizes and tracks."""

from unittest.mock import Mock

import numpy as np
import pytest
from helpers import hide_points
from population_helpers import make_population
from scipy.spatial.transform import Rotation

import bayesview as bv
from bayesview.inference.learning.rigidity import find_inconsistent_views, measure_deformation
from bayesview.inference.population import selection
from bayesview.inference.population.tuning import MIN_DEFORMATION_Z_SCORE, SPECIES_MAX_DISSIMILARITY


def render_rigid(rng, shapes, view_count, noise):
    cameras = Rotation.random(len(shapes) * view_count, rng=rng).as_matrix()[:, :2]
    views = shapes.repeat(view_count, 0) @ cameras.mT
    return views + noise * rng.standard_normal(views.shape), np.arange(len(shapes)).repeat(view_count)


@pytest.mark.parametrize("seed", range(12))
def test_rigid_views_show_no_deformation_and_no_inconsistency(seed):
    rng = np.random.default_rng(seed)
    point_count, view_count = rng.integers(6, 20), rng.integers(3, 9)
    shapes = rng.standard_normal((point_count, 3)) * (seed % 2) * 5 + rng.standard_normal(
        (30, point_count, 3)
    )
    noise = 0.1 * np.where(np.arange(point_count) == 2, 1 + 4 * (seed % 3 == 0), 1)[:, None]
    views, labels = render_rigid(rng, shapes, view_count, noise)
    views = hide_points(rng, views * 2 ** rng.random((len(views), 1, 1)), 0.1 * (seed % 4 == 0))
    assert measure_deformation(np.split(views, 30)).z_score < MIN_DEFORMATION_Z_SCORE
    views[0, 0] += 100
    assert not find_inconsistent_views(views, labels).any()


def test_population_shows_deformation():
    views = make_population().simulate(20, num_views=6).views
    assert measure_deformation(np.split(views, 20)).z_score > MIN_DEFORMATION_Z_SCORE


@pytest.mark.parametrize("fault", ["order", "label"])
def test_wrong_view_is_found_in_most_galleries(rng, fault):
    found = []
    for _ in range(20):
        views, labels = render_rigid(rng, rng.standard_normal((12, 8, 3)), 3, 0.05)
        views[0] = views[0, ::-1].copy() if fault == "order" else views[-1] @ [[0, 1], [-1, 0]]
        found.append(np.flatnonzero(find_inconsistent_views(views, labels)).tolist())
    assert found.count([0]) >= 16
    assert found.count([0]) + found.count([]) == 20


def test_reversed_view_is_named_and_excluded(rng):
    shapes = rng.standard_normal((12, 8, 3))
    (views, labels), (targets, _) = (render_rigid(rng, x, 3, 0.05) for x in (shapes, shapes[:1]))
    views[0] = views[0, ::-1].copy()
    with pytest.warns(UserWarning, match="view 0 of object 0"):
        observer = bv.BayesObserver().fit(views, labels)
    assert observer.excluded_views_.tolist() == [0]
    assert observer.predict_proba(targets)[:, 0].min() > 0.99
    assert observer.novel_proba(targets).max() < 0.5


@pytest.mark.slow
def test_look_alikes_of_another_size_are_named_or_refused(rng):
    shapes = rng.standard_normal((8, 3)) + 0.15 * rng.standard_normal((5, 8, 3))
    shapes *= np.linspace(0.9, 1.1, 5)[:, None, None]
    observer = bv.BayesObserver().fit(*render_rigid(rng, shapes, 3, 0.02))
    targets, labels = render_rigid(rng, shapes, 2, 0.02)
    assert observer.score(1.2 * targets, labels) == 1
    for factor in (0.01, 10):
        with pytest.raises(ValueError, match=r"times the size of the stored views.*unit"):
            observer.predict(factor * targets)


@pytest.mark.slow
def test_rigid_track_pools_distinct_views_and_not_copies():
    world = bv.World(0.6, 1.0)
    scene = world.simulate(6, num_targets=12)
    observer, groups = bv.BayesObserver(world, tol=0.2).fit(scene.views, scene.labels), np.arange(72) // 4
    single, pooled = (observer.predict_proba(scene.targets, tracks) for tracks in (None, groups))
    assert np.mean(pooled.argmax(1) == scene.target_labels) > np.mean(single.argmax(1) == scene.target_labels)
    copies = observer.predict_proba(scene.targets[:6].repeat(9, 0), np.arange(54) // 9)
    assert copies[::9] == pytest.approx(single[:6], abs=0.1)
    assert observer.novel_proba(scene.targets, groups=groups).mean() < 0.1


@pytest.mark.parametrize("noise", [0.1, 0.6])
def test_track_probabilities_match_the_full_likelihoods_and_skip_them_when_certain(noise, monkeypatch):
    world = bv.World(noise, 1.0)
    scene = world.simulate(4, num_targets=6)
    observer, groups = bv.BayesObserver(world, tol=0.1).fit(scene.views, scene.labels), np.arange(24) // 3
    targets = scene.targets.copy()
    targets[:2] = scene.targets[[6, 12]]  # The first track shows three objects.
    expected = np.exp(observer.predict_log_proba(targets, groups))
    monkeypatch.setattr(observer, "log_likelihood", spy := Mock(wraps=observer.log_likelihood))
    assert observer.predict_proba(targets, groups) == pytest.approx(expected, abs=1e-3)
    assert noise > 0.1 or len(spy.call_args.args[0]) == 3


def simulate_mice(rng, movement, noise):
    """Return 30 overhead views of each of 5 look-alikes, whose first three of 8 points move together."""
    shapes = rng.standard_normal((8, 3)) * [30, 12, 6] + rng.normal(0, 3, (5, 1, 8, 3))
    shapes = shapes + rng.normal(0, movement, (5, 30, 1, 1)) * np.eye(8, 3).dot(np.ones((3, 3)) - np.eye(3))
    angles = np.column_stack([rng.uniform(0, 360, 150), rng.normal(0, 15, 150)])
    cameras = Rotation.from_euler("zx", angles, degrees=True).as_matrix()[:, :2]
    return shapes.reshape(150, 8, 3) @ cameras.mT + rng.normal(0, noise, (150, 8, 2))


@pytest.mark.parametrize("seed", range(3))
def test_many_views_of_moving_look_alikes_get_a_population_without_a_rigid_fit(seed, monkeypatch):
    monkeypatch.setattr(selection, "build_gallery", Mock(side_effect=AssertionError))
    views, labels = simulate_mice(np.random.default_rng(seed), 5, 0.7), np.arange(150) // 30
    observer = bv.BayesObserver().fit(views, labels, groups=np.arange(150) // 10)
    assert isinstance(observer.world_, bv.PopulationWorld)


@pytest.mark.parametrize("seed", range(6))
def test_unrelated_shapes_are_not_look_alikes(seed):
    rng = np.random.default_rng(seed)
    shapes = rng.standard_normal((8, rng.integers(6, 20), 3)) * [1, 1, rng.uniform(0.2, 1)]
    views, _ = render_rigid(rng, shapes, 12, rng.uniform(0.02, 0.3))
    assert measure_deformation(np.split(views, 8)).dissimilarity > SPECIES_MAX_DISSIMILARITY
    assert (
        measure_deformation(np.split(simulate_mice(rng, 0, 1), 5)).dissimilarity < SPECIES_MAX_DISSIMILARITY
    )
