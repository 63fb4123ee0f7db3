"""An observer that is given no world, on individuals that deform."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import compute_overconfidence, hide_points, move_randomly
from population_helpers import get_groups, make_population
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

import bayesview as bv
from bayesview.data.views import record
from bayesview.inference.learning.rigidity import measure_deformation
from bayesview.inference.population import initialization, tuning
from bayesview.inference.population.recordings import Membership, detect_recordings
from bayesview.inference.population.selection import select_population

FRAME_COUNT, STORED_COUNT = 6, 16


@pytest.fixture(scope="module")
def scene():
    world = make_population(identity=0.03)
    return world.simulate(2 * STORED_COUNT, num_views=4, num_targets=4, num_frames=FRAME_COUNT)


def split_scene(scene, is_first=True):
    """Return the stored views, labels and groups of half of the individuals, and those of their targets."""
    parts = []
    for views, labels in ((scene.views, scene.labels), (scene.targets, scene.target_labels)):
        rows = (labels < STORED_COUNT) == is_first
        parts.append((views[rows], labels[rows] % STORED_COUNT, get_groups(views[rows], FRAME_COUNT)))
    return parts


@pytest.fixture(scope="module")
def observer(scene):
    return bv.BayesObserver().fit(*split_scene(scene)[0])


def test_learned_population_is_calibrated_and_near_the_true_one(scene, observer):
    stored, (targets, labels, groups) = split_scene(scene)
    assert isinstance(observer.world_, bv.PopulationWorld)
    ideal = bv.BayesObserver(make_population(identity=0.03)).fit(*stored)
    assert observer.score(targets, labels) > ideal.score(targets, labels) - 0.15
    for tracks in (None, groups):
        probabilities = observer.predict_proba(targets, tracks)
        assert abs(compute_overconfidence(probabilities, labels)[0]) < 0.08
        assert np.mean((probabilities.argmax(1) != labels) & (probabilities.max(1) > 0.99)) <= 0.01


def test_group_gets_one_verdict_in_any_order(rng, scene, observer):
    targets, _, groups = split_scene(scene)[1]
    probabilities, order = observer.predict_proba(targets, groups), rng.permutation(len(targets))
    assert np.ptp(probabilities.reshape(-1, FRAME_COUNT, STORED_COUNT), 1).max() == 0
    names = [("video", str(group)) for group in groups[order]]
    assert observer.predict_proba(targets[order], names) == pytest.approx(probabilities[order], abs=1e-6)
    assert observer.predict(targets, groups).tolist() == probabilities.argmax(1).tolist()
    assert np.exp(observer.predict_log_proba(targets)) == pytest.approx(observer.predict_proba(targets))


def test_copies_of_a_frame_are_no_evidence(scene, observer):
    targets = split_scene(scene)[1][0][::FRAME_COUNT]
    repeated = observer.predict_proba(targets.repeat(50, 0), get_groups(targets.repeat(50, 0), 50))
    assert repeated[::50] == pytest.approx(observer.predict_proba(targets), abs=1e-6)


def test_position_and_roll_change_nothing(rng, scene, observer):
    targets = hide_points(rng, split_scene(scene)[1][0][:40], 0.1)
    expected = observer.predict_proba(targets)
    assert observer.predict_proba(move_randomly(rng, targets)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("factor", [0.002, 1.2, 10])
def test_targets_of_another_size_are_named(scene, observer, factor):
    targets, labels, groups = split_scene(scene)[1]
    probabilities = observer.predict_proba(factor * targets, groups)
    assert (
        np.mean(probabilities.argmax(1) == labels)
        > np.mean(observer.predict(targets, groups) == labels) - 0.15
    )
    assert np.mean((probabilities.argmax(1) != labels) & (probabilities.max(1) > 0.99)) <= 0.02


def test_stray_point_counts_as_hidden(scene, observer):
    hidden, stray = (split_scene(scene)[1][0][:30].copy() for _ in range(2))
    hidden[:, 3], stray[:, 3] = np.nan, 2000
    assert observer.predict_proba(stray) == pytest.approx(observer.predict_proba(hidden), abs=1e-4)


def test_empty_targets_get_the_prior_and_no_name(scene, observer):
    targets = split_scene(scene)[1][0][:3].copy()
    targets[0], targets[1, 2:] = np.nan, np.nan
    assert observer.predict_proba(targets)[0] == pytest.approx(1 / STORED_COUNT)
    assert observer.predict_proba(targets)[1].max() < 0.3
    assert np.isnan(observer.predict(targets, [0, 1, 1])[0])
    assert not np.isnan(observer.predict(targets, [0, 1, 0])[0])


def test_new_individuals_are_novel(scene, observer):
    known, new = (split_scene(scene, is_first)[1] for is_first in (True, False))
    novelty = [observer.novel_proba(views, 0.5, groups) for views, _, groups in (known, new)]
    assert roc_auc_score(np.repeat([0, 1], len(known[0])), np.concatenate(novelty)) > 0.85
    assert novelty[0].mean() < 0.35 < 0.65 < novelty[1].mean()


def test_saved_world_serves_other_individuals_in_another_unit(scene, observer, tmp_path):
    observer.save(tmp_path / "observer.bayesview")
    loaded, own_targets = bv.load(tmp_path / "observer.bayesview"), split_scene(scene)[1][0][:20]
    assert loaded.predict_proba(own_targets) == pytest.approx(observer.predict_proba(own_targets))
    (views, labels, groups), (targets, target_labels, tracks) = split_scene(scene, False)
    others = clone(bv.BayesObserver(loaded.world_)).fit(views / 100, labels, groups)
    assert np.mean(others.predict(targets / 100, tracks) == target_labels) > 0.8


def test_record_brings_its_recordings_and_point_names(scene):
    (views, labels, groups), (targets, _, _) = split_scene(scene)
    stored = record(views[:144], labels[:144], points=list("abcdefghij"), recordings=groups[:144])
    fitted = bv.BayesObserver().fit(stored)
    assert fitted.world_.has_sessions
    reordered = bv.BayesObserver(fitted.world_).fit(stored.reorder_points(list("jihgfedcba")))
    assert reordered.predict_proba(targets[:9]) == pytest.approx(fitted.predict_proba(targets[:9]))


def test_partial_fit_equals_fit(scene, observer):
    (views, labels, groups), (targets, _, _) = split_scene(scene)
    parts = bv.BayesObserver(observer.world_)
    for rows in (slice(100), slice(100, None)):
        parts.partial_fit(views[rows], labels[rows], groups=groups[rows])
    assert parts.predict_proba(targets[:9]) == pytest.approx(observer.predict_proba(targets[:9]))


def test_disordered_view_and_mislabeled_recording_are_excluded():
    world = make_population(identity=0.06)
    scene = world.simulate(6, num_views=4, num_targets=2, num_frames=2)
    views, labels = scene.views.copy(), scene.labels.copy()
    views[3], labels[10:12] = views[3, ::-1].copy(), 4
    with pytest.warns(UserWarning, match="view 3 of object 0, view 10 of object 4, view 11 of object 4"):
        fitted = bv.BayesObserver(world).fit(views, labels, get_groups(views, 2))
    assert fitted.excluded_views_.tolist() == [3, 10, 11]
    assert fitted.score(scene.targets, scene.target_labels) == 1


def test_posterior_covers_the_true_shape():
    world = make_population()
    scene = world.simulate(8, num_views=2, num_targets=1)
    fitted, scores = bv.BayesObserver(world).fit(scene.views, scene.labels), []
    for label, shape in enumerate(scene.shapes):
        distances = fitted.posterior(label, chains=1, draws=200).posterior["distance"][0].values
        scores.append((distances.mean(0) - pdist(shape)) / distances.std(0))
    assert np.std(scores) == pytest.approx(1, abs=0.3)
    hidden = np.where(np.arange(10)[:, None] == 4, np.nan, scene.targets[0])
    tree = fitted.target_posterior(hidden, chains=2, draws=200)
    assert {"prior", "posterior_predictive", "prior_predictive", "log_likelihood"} <= set(tree.children)
    points = tree.posterior["points"].values.reshape(-1, 10, 2)[:, 4]
    assert (np.abs(points.mean(0) - scene.targets[0, 4]) < 3 * points.std(0)).all()
    assert points.std(0).max() < 0.15 * world.scale


def test_recordings_are_detected_from_the_order_of_frames(rng):
    walks = 30 * rng.standard_normal((3, 1, 6, 2)) + rng.standard_normal((3, 20, 6, 2)).cumsum(1)
    assert detect_recordings(np.concatenate(walks)).tolist() == np.repeat([0, 1, 2], 20).tolist()
    assert detect_recordings(rng.standard_normal((60, 6, 2))).tolist() == list(range(60))


@pytest.mark.parametrize(
    ("groups", "message"),
    [([0, 1], "3 views.*not 2"), ([0, None, 1], r"groups\[1\] is missing"), (3, "shape")],
)
def test_invalid_groups_raise(scene, observer, groups, message):
    with pytest.raises(ValueError, match=message):
        observer.predict_proba(scene.targets[:3], groups)


def test_world_of_other_points_raises(scene, observer):
    with pytest.raises(ValueError, match="10 points, but the views have 9"):
        bv.BayesObserver(observer.world_).fit(scene.views[:, :9], scene.labels)


def test_flat_individuals_are_learned_and_named_from_either_side(monkeypatch):
    solid = make_population(identity=0.03)
    world = replace(solid, means=solid.means * [1, 1, 0], concentration=2000.0)
    scene = world.simulate(8, num_views=4, num_targets=4, num_frames=FRAME_COUNT)
    assert 0.4 < np.mean(np.linalg.det(scene.cameras[..., :2]) < 0) < 0.6
    # The sign of the metric is a matter of chance for such views, so this takes the flat branch.
    monkeypatch.setattr(initialization, "_estimate_metric", lambda affine: -np.eye(3))
    fitted = bv.BayesObserver().fit(scene.views, scene.labels, get_groups(scene.views, FRAME_COUNT))
    assert pdist(fitted.world_.scale * fitted.world_.mean) == pytest.approx(pdist(50 * world.mean), abs=4)
    assert fitted.score(scene.targets, scene.target_labels) > 0.6


@pytest.mark.filterwarnings("ignore:.*stored views do not fit")
def test_wild_points_and_nearly_empty_views_do_not_change_the_world(scene, observer):
    views, labels, groups = (values[:192].copy() for values in split_scene(scene)[0])
    views[::9, 3], views[1::7, 2:] = 1e5, np.nan
    world = bv.BayesObserver().fit(views, labels, groups).world_
    assert pdist(world.scale * world.mean) == pytest.approx(
        pdist(observer.world_.scale * observer.world_.mean), abs=10
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*stored views do not fit")
def test_trial_keeps_the_rigid_world_for_unrelated_objects_in_perspective(rng):
    shapes, rotations = rng.standard_normal((4, 1, 10, 3)), Rotation.random(80, rng=rng).as_matrix()
    points = np.concatenate(shapes @ rotations.reshape(4, 20, 3, 3))
    views = points[..., :2] / (1 + points[..., 2:] / 8) + 0.005 * rng.standard_normal((80, 10, 2))
    assert measure_deformation(np.split(views, 4)).z_score > tuning.MIN_DEFORMATION_Z_SCORE
    assert select_population(views, Membership(np.arange(80) // 20, np.arange(80))) is None
