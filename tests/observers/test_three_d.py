"""The public interface and invariances of the 3D observers."""

import pickle
import warnings
from contextlib import nullcontext
from dataclasses import replace

import jax
import joblib
import numpy as np
import pytest
from helpers import assert_probabilities_within_tolerance, move_randomly, render_views
from scipy.optimize import least_squares
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import cross_val_score, learning_curve

import bayesview as bv
from bayesview.backend.threads import get_thread_count
from bayesview.observers import three_d

LEARNERS = [bv.BayesObserver, bv.MAPObserver, bv.ErrorBarObserver]


@pytest.mark.parametrize("observer_class", LEARNERS)
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_probabilities_are_invariant_to_batch_order_pose_and_unit(rng, scene, world, observer_class, unit):
    expected = observer_class(world).fit(scene.views, scene.labels).predict_proba(scene.targets)
    order, subset = rng.permutation(len(scene.views)), rng.permutation(len(scene.targets))[:5]
    observer = observer_class(bv.World(0.3 * unit, unit)).fit(
        unit * move_randomly(rng, scene.views)[order], scene.labels[order]
    )
    actual = observer.predict_proba(unit * move_randomly(rng, scene.targets)[subset])
    np.testing.assert_allclose(actual, expected[subset], atol=1e-6)


@pytest.mark.parametrize("observer_class", LEARNERS)
def test_results_are_identical_after_pickling_and_for_any_n_jobs(scene, world, observer_class):
    first, second = (observer_class(world, n_jobs=n).fit(scene.views, scene.labels) for n in (None, 1))
    values = first.log_likelihood(scene.targets[:3])
    assert values.dtype == np.float64
    np.testing.assert_array_equal(
        values, pickle.loads(pickle.dumps(second)).log_likelihood(scene.targets[:3])
    )


def test_new_sizes_do_not_recompile_or_change_jax_config(world):
    def fit_and_score(objects, targets):
        scene = world.simulate(objects, num_views=1, num_targets=1)
        bv.BayesObserver(world).fit(scene.views, scene.labels).log_likelihood(scene.targets[:targets])

    fit_and_score(20, 20)
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
    fit_and_score(7, 3)
    fit_and_score(13, 11)
    assert not [event for event in events if "compile" in event]
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("observer_class", LEARNERS)
def test_partial_fit_equals_fit(scene, world, observer_class):
    incremental = observer_class(world)
    for rows in np.split(np.arange(len(scene.views))[::-1], [1, 5]):
        incremental.partial_fit(scene.views[rows], scene.labels[rows])
    batch = observer_class(world).fit(scene.views, scene.labels)
    np.testing.assert_allclose(
        incremental.predict_proba(scene.targets), batch.predict_proba(scene.targets), atol=1e-9
    )


@pytest.mark.parametrize("observer_class", LEARNERS)
def test_object_without_views_has_the_prior_likelihood(scene, world, observer_class):
    observer = observer_class(world).partial_fit(scene.views[:3], ["a"] * 3, classes=["a", "b"])
    log_evidence = bv.BayesObserver(world).fit(scene.targets[-1:], [0]).log_evidence_
    assert observer.log_likelihood(scene.targets[-1:])[0, 1] == pytest.approx(log_evidence[0])


@pytest.mark.parametrize(("n_jobs", "expected"), [(None, 5), (1, 1), (3, 3), (-1, joblib.cpu_count())])
def test_n_jobs_overrides_the_joblib_config(monkeypatch, scene, world, n_jobs, expected):
    counts, build_gallery = [], three_d.build_gallery
    monkeypatch.setattr(
        three_d, "build_gallery", lambda *args: counts.append(get_thread_count()) or build_gallery(*args)
    )
    with joblib.parallel_config(n_jobs=5):
        bv.BayesObserver(world, n_jobs=n_jobs).fit(scene.views[:1], [0])
    assert counts == [expected]


def test_estimate_reports_method_and_status_of_each_pair(scene, world):
    observer = bv.MAPObserver(world).partial_fit(scene.views[:3], ["a"] * 3, classes=["a", "b"])
    estimate = observer.estimate_log_likelihood(scene.targets[:2])
    np.testing.assert_array_equal(estimate[:2], observer.log_likelihood(scene.targets[:2], return_error=True))
    assert estimate.method.tolist() == [["sphere", "closed_form"]] * 2
    assert (estimate.status == "converged").all()
    observer = bv.KnownShapeObserver(world, tol=1e-12).fit(scene.shapes[:1], [0])
    with pytest.warns(ConvergenceWarning, match="1 of 1 log likelihoods did not reach tol=1e-12"):
        assert observer.estimate_log_likelihood(scene.targets[:1]).status.item() == "not_converged"


def test_refitting_known_shapes_replaces_them(scene, world):
    observer = bv.KnownShapeObserver(world)
    assert observer.fit(scene.shapes[:2], [0, 1]).predict(scene.targets[:1]) == 0
    assert observer.fit(scene.shapes[:2], [1, 0]).predict(scene.targets[:1]) == 1


def test_failed_partial_fit_preserves_state(scene, world):
    observer = bv.MAPObserver(world).fit(scene.views, scene.labels)
    with pytest.raises(ValueError, match="all text or all numbers"):
        observer.partial_fit(scene.views[:1], ["new"])
    assert observer.classes_.tolist() == list(range(6))
    assert len(observer.views_) == len(scene.views)


def test_observer_works_with_scikit_learn_tools(world):
    scene = bv.World(0.05, 1.0).simulate(4, num_views=4, num_targets=0)
    observer = bv.BayesObserver(world).set_params(world__noise=0.05)
    assert observer.world == replace(world, noise=0.05)
    assert clone(observer).get_params()["world__noise"] == 0.05
    assert cross_val_score(observer, scene.views, scene.labels, cv=4).min() == 1
    _, _, scores = learning_curve(observer, scene.views, scene.labels, train_sizes=[3, 12], cv=4)
    assert scores.mean(1).tolist() == [0.25, 1]


def test_posterior_is_prior_times_likelihood(scene, world):
    labels = np.array(list("abcdef"))[scene.labels]
    priors = dict(zip("fedcba", [0, 1, 2, 3, 4, 50], strict=True))
    observer = bv.BayesObserver(world, priors=priors).fit(scene.views, labels)
    expected = np.exp(observer.log_likelihood(scene.targets)) * [50, 4, 3, 2, 1, 0]
    expected /= expected.sum(1)[:, None]
    np.testing.assert_allclose(np.exp(observer.predict_log_proba(scene.targets)), expected, atol=1e-6)
    assert_probabilities_within_tolerance(observer.predict_proba(scene.targets), expected, observer.tol)


@pytest.mark.parametrize("prior", [True, False])
def test_reconstruction_matches_scipy_least_squares(scene, world, prior):
    views = scene.views[:3]

    def compute_residuals(x):
        shape, rotations = x[:24].reshape(8, 3), Rotation.from_rotvec(x[24:].reshape(3, 3)).as_matrix()
        return np.append((views - shape @ (scene.cameras[:3] @ rotations).mT) / 0.3, prior * shape)

    best = least_squares(
        compute_residuals, np.append(scene.shapes[0], np.zeros(9)), xtol=1e-12, ftol=1e-12
    ).x[:24]
    actual = bv.MAPObserver(world, shape_prior=prior).fit(views, [0] * 3).shapes_[0]
    np.testing.assert_allclose(pdist(actual), pdist(best.reshape(8, 3)), atol=0.01)


@pytest.mark.parametrize(
    ("noise", "num_views"), [pytest.param(0.02, 2, marks=pytest.mark.slow), (0.1, 3), (0.6, 3)]
)
def test_noise_and_scale_are_learned(noise, num_views):
    scene = bv.World(40 * noise, 40.0).simulate(60, num_views=num_views, num_targets=0)
    learned = bv.MAPObserver().fit(scene.views, scene.labels).world_
    assert learned.noise == pytest.approx(40 * noise, rel=0.1)
    assert learned.scale == pytest.approx(40, rel=0.1)


def test_learned_high_noise_maximizes_the_evidence():
    scene = bv.World(0.6, 1.0).simulate(60, num_targets=0)
    learned = bv.BayesObserver(bv.World()).fit(scene.views, scene.labels)
    for factor in (0.96, 1.04):
        other = bv.BayesObserver(bv.World(factor * learned.world_.noise, learned.world_.scale))
        assert other.fit(scene.views, scene.labels).log_evidence_.sum() < learned.log_evidence_.sum()


def test_learned_world_is_invariant_to_order_pose_and_unit(rng, scene):
    order = rng.permutation(len(scene.views))
    first = bv.BayesObserver().fit(scene.views, scene.labels)
    second = bv.BayesObserver().fit(1e-6 * move_randomly(rng, scene.views)[order], scene.labels[order])
    assert second.world_.noise == pytest.approx(1e-6 * first.world_.noise)
    np.testing.assert_allclose(
        second.predict_proba(1e-6 * scene.targets), first.predict_proba(scene.targets), atol=1e-6
    )


@pytest.mark.parametrize("repeats", [1, 3])
def test_unidentifiable_noise_raises(scene, repeats):
    with pytest.raises(ValueError, match=r"cannot determine the noise.*World\(noise="):
        bv.BayesObserver().fit(np.repeat(scene.views[::3], repeats, 0), np.repeat(range(6), repeats))


def test_noiseless_views_raise_without_noise_setting():
    scene = bv.World(0.1, 1.0, stored_noise=0).simulate(5)
    with pytest.raises(ValueError, match=r"show no noise.*World\(noise="):
        bv.BayesObserver().fit(scene.views, scene.labels)


@pytest.mark.parametrize("observer_class", LEARNERS)
@pytest.mark.parametrize("noise", [0.1, 1e-7])
def test_degenerate_objects_give_finite_results(rng, observer_class, noise):
    shape = rng.standard_normal((6, 3))
    objects = [render_views(rng, shape * axes, 2, 0) for axes in ([1, 1, 0], [1, 0, 0], [0, 0, 0])]
    views = np.concatenate([*objects, np.tile(shape[:, :2], (2, 1, 1))])
    # At a noise of 1e-7 the squared coordinates reach 1e14, so float64 rounding alone exceeds tol.
    with pytest.warns(ConvergenceWarning, match="did not reach tol") if noise < 1e-6 else nullcontext():
        observer = observer_class(bv.World(noise, 1.0)).fit(views, np.repeat(range(4), 2))
        assert np.isfinite(observer.log_likelihood(views[::2])).all()
    # A target that is 1,000 times too large may exhaust the budget, and must then say so.
    with warnings.catch_warnings(record=True, action="always") as caught:
        estimate = observer.estimate_log_likelihood([1e3 * shape[:, 1:]])
    assert np.isfinite(estimate.value).all()
    assert [warning.category for warning in caught] == [ConvergenceWarning] * (
        "not_converged" in estimate.status
    )


@pytest.mark.parametrize(
    ("views", "labels", "message"),
    [
        (np.ones((8, 2)), [0] * 8, r"shape \(n, points, 2\)"),
        (np.ones((2, 8, 3)), [0, 0], r"shape \(n, points, 2\)"),
        ([np.ones((8, 2)), np.ones((7, 2))], [0, 0], "same number of points"),
        (np.ones((0, 8, 2)), [], "empty"),
        (np.ones((2, 2, 2)), [0, 0], "at least 3 points"),
        (np.full((2, 8, 2), np.inf), [0, 0], "infinite"),
        (np.full((2, 8, 2), np.nan), [0, 0], "missing"),
        (np.full((2, 8, 2), "a"), [0, 0], "numbers"),
        (np.ones((2, 8, 2)), [0], "labels must have shape"),
        (np.ones((2, 8, 2)), [0, np.nan], "label is missing"),
        (np.ones((2, 8, 2)), None, "Labels"),
    ],
)
def test_invalid_views_raise(world, views, labels, message):
    with pytest.raises(ValueError, match=message):
        bv.BayesObserver(world).fit(views, labels)


def test_invalid_parameters_raise(scene, world):
    for noise in (0, -1, np.inf, np.nan, "0.1"):
        with pytest.raises(ValueError, match="noise must be a finite number > 0"):
            bv.World(noise=noise)
    for observer in (bv.BayesObserver(), bv.KnownShapeObserver(), bv.Strong2DObserver()):
        with pytest.raises(NotFittedError, match="call fit first"):
            observer.predict(scene.targets)
    with pytest.raises(ValueError, match="7 points, but the stored objects have 8"):
        bv.MAPObserver(world).fit(scene.views, scene.labels).predict(scene.targets[:, 1:])
    with pytest.raises(ValueError, match="one entry for each of the 6 objects"):
        bv.MAPObserver(world, priors=[1, 2]).fit(scene.views, scene.labels)
    with pytest.raises(ValueError, match="needs the world's noise"):
        bv.KnownShapeObserver().fit(scene.shapes, range(6))
    with pytest.raises(ValueError, match="n_jobs must be a nonzero integer or None, not 0"):
        bv.MAPObserver(world, n_jobs=0).fit(scene.views, scene.labels)
    with pytest.raises(ValueError, match="world must be a bayesview"):
        bv.MAPObserver("plain").fit(scene.views, scene.labels)
    with pytest.raises(ValueError, match="no setting 'nose'"):
        bv.BayesObserver().set_params(world__nose=1)
