"""The isometry that distances leave undetermined, and learning it without anchors."""

import numpy as np
import pytest
from scipy.stats import ortho_group

import bayesview as bv
from bayesview.geometry.points import get_contrast_matrix


def fit_unanchored(observer, views, labels):
    return bv.Strong2DObserver(observer).fit(bv.distances(views, views), labels)


def simulate_scene(object_count, view_count, point_count=8, noise=0.1, target_count=2):
    """Return a plain world, and a scene that is drawn from it."""
    world = bv.World(noise, 1.0)
    return world, world.simulate(
        object_count, num_points=point_count, num_views=view_count, num_targets=target_count, random_state=0
    )


@pytest.mark.parametrize("similarity", [bv.similarity.Euclidean(), bv.similarity.Weighted()], ids=repr)
def test_distance_preserving_isometry_changes_decisions(similarity):
    world, scene = simulate_scene(10, 3, target_count=4)
    weights = similarity.represent(np.ones((1, 8, 2))).ravel()
    isometry = weights[:, None] * ortho_group(16, seed=0).rvs() / weights
    views, targets = (
        (points.reshape(-1, 16) @ isometry).reshape(-1, 8, 2) for points in (scene.views, scene.targets)
    )
    np.testing.assert_allclose(
        similarity.fit(views).transform(targets), similarity.fit(scene.views).transform(scene.targets)
    )
    bayes = bv.BayesObserver(world).fit(scene.views, scene.labels)
    assert bayes.score(scene.targets, scene.target_labels) == 1
    assert bv.MAPObserver(world).fit(views, scene.labels).score(targets, scene.target_labels) < 0.8


def test_plain_world_is_invariant_to_the_undetermined_rotations(scene, world):
    mixing = get_contrast_matrix(8).T @ ortho_group(7, seed=0).rvs() @ get_contrast_matrix(8)
    transformed = bv.BayesObserver(world).fit(mixing @ scene.views[..., ::-1], scene.labels)
    expected = bv.BayesObserver(world).fit(scene.views, scene.labels).log_likelihood(scene.targets[:3])
    assert transformed.log_likelihood(mixing @ scene.targets[:3, :, ::-1]) == pytest.approx(
        expected, abs=0.25
    )


@pytest.mark.parametrize(
    "translation_std", [0.3, *(pytest.param(std, marks=pytest.mark.slow) for std in (0, 1e-6, 0.03, 50))]
)
def test_frame_is_learned_from_centered_and_translated_views(rng, translation_std):
    world, scene = simulate_scene(60, 4)
    views, targets = (
        points + translation_std * rng.standard_normal((len(points), 1, 2))
        for points in (scene.views, scene.targets)
    )
    observer = fit_unanchored(bv.BayesObserver(world), views, scene.labels)
    assert observer.observer_.views_.shape == scene.views.shape
    assert observer.frame_.agreeing >= 3
    assert observer.frame_.noise == pytest.approx(0.1, rel=0.1)
    assert observer.frame_.error < 0.4
    assert observer.score(bv.distances(targets, views), scene.target_labels) >= 0.99


@pytest.mark.slow
def test_high_noise_on_few_points_is_not_classified_as_translation():
    world, scene = simulate_scene(100, 3, point_count=6, noise=0.3, target_count=10)
    observer = fit_unanchored(bv.MAPObserver(world), scene.views, scene.labels)
    assert not observer.frame_.shifted
    baseline = bv.MAPObserver(world).fit(scene.views, scene.labels).score(scene.targets, scene.target_labels)
    assert observer.score(bv.distances(scene.targets, scene.views), scene.target_labels) > baseline - 0.04


def test_noiseless_stored_views_determine_the_frame_exactly():
    world = bv.World(0.2, 1.0, stored_noise=0)
    scene = world.simulate(40, num_targets=1)
    observer = fit_unanchored(bv.MAPObserver(world), scene.views, scene.labels)
    expected = bv.MAPObserver(world).fit(scene.views, scene.labels).predict_proba(scene.targets)
    np.testing.assert_allclose(
        observer.predict_proba(bv.distances(scene.targets, scene.views)), expected, atol=0.02
    )


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ((100, 1, 8), "only one view of each object"),
        ((12, 2, 12), "too few objects"),
        ((20, 2, 12), "too few objects"),
        pytest.param((10, 3, 8), "too few objects", marks=pytest.mark.slow),
        ((4, 3, 12), "too few objects"),
        ((100, 4, 4), "at least 5 points"),
    ],
)
def test_undetermined_frame_raises(counts, message):
    world, scene = simulate_scene(*counts)
    with pytest.raises(ValueError, match=message):
        fit_unanchored(bv.BayesObserver(world), scene.views, scene.labels)


@pytest.mark.slow
def test_shuffled_labels_raise(rng):
    world, scene = simulate_scene(40, 4, point_count=6)
    with pytest.raises(ValueError, match="do not determine the frame"):
        fit_unanchored(bv.BayesObserver(world), scene.views, rng.permutation(scene.labels))


@pytest.mark.parametrize(
    "observer", [bv.ErrorBarObserver(), bv.BayesObserver(bv.World(0.1, correspondence="reversal"))]
)
def test_observers_that_depend_on_point_identity_require_anchors(scene, observer):
    with pytest.raises(ValueError, match="identity of the points is undetermined"):
        fit_unanchored(observer, scene.views, scene.labels)


@pytest.mark.slow
def test_partial_fit_retains_views_until_the_frame_is_determined():
    world, scene = simulate_scene(30, 4, point_count=6)
    distances, observer = bv.distances(scene.views, scene.views), bv.Strong2DObserver(bv.BayesObserver(world))
    observer.partial_fit(distances[:8, :8], scene.labels[:8])
    with pytest.raises(ValueError, match="too few objects"):
        observer.predict(distances[8:, :8])
    observer.partial_fit(distances[8:], scene.labels[8:])
    assert observer.score(bv.distances(scene.targets, scene.views), scene.target_labels) > 0.9
