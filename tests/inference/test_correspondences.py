"""Unknown correspondences, compared with brute-force enumeration."""

from dataclasses import replace
from itertools import permutations, product

import jax
import numpy as np
import pytest
from helpers import assert_probabilities_within_tolerance
from numpyro.infer.util import log_density
from scipy.special import logsumexp, softmax

import bayesview as bv

ORDERS = {
    "known": lambda k: [tuple(range(k))],
    "reversal": lambda k: [tuple(range(k)), tuple(range(k))[::-1]],
    "unknown": lambda k: list(permutations(range(k))),
}


def enumerate_log_evidence(views, kinds, plain):
    """Return log P(views) as the mean over every order of every view but the first."""
    choices = list(product(*(ORDERS[kind](views.shape[1]) for kind in ["known", *kinds[1:]])))
    sets = np.array(
        [[view[list(order)] for view, order in zip(views, orders, strict=True)] for orders in choices]
    )
    observer = bv.BayesObserver(plain, tol=0.1).fit(
        np.concatenate(sets), np.repeat(range(len(sets)), len(views))
    )
    return logsumexp(observer.log_evidence_) - np.log(len(sets))


@pytest.mark.parametrize(
    ("kind", "stored_kind", "num_points", "num_views"),
    [
        ("reversal", "reversal", 6, 3),
        pytest.param("unknown", "known", 5, 2, marks=pytest.mark.slow),
        ("unknown", "unknown", 4, 2),
        ("unknown", "unknown", 6, 1),
    ],
)
def test_sums_over_assignments_match_enumeration(kind, stored_kind, num_points, num_views):
    plain = bv.World(0.1, 1.0)
    world = replace(plain, correspondence=kind, stored_correspondence=stored_kind)
    scene = world.simulate(1, num_points=num_points, num_views=num_views, num_targets=1)
    observer = bv.BayesObserver(world).fit(scene.views, scene.labels)
    stored = enumerate_log_evidence(scene.views, [stored_kind] * num_views, plain)
    joint = enumerate_log_evidence(
        np.concatenate([scene.views, scene.targets]), [stored_kind] * num_views + [kind], plain
    )
    assert observer.log_evidence_[0] == pytest.approx(stored, abs=0.1)
    assert observer.log_likelihood(scene.targets)[0, 0] == pytest.approx(joint - stored, abs=0.15)


@pytest.mark.parametrize("kind", [bv.BayesObserver, bv.MAPObserver])
def test_seven_permuted_points_are_recognized(kind):
    world = bv.World(0.03, 1.0, correspondence="unknown", stored_correspondence="known")
    scene = world.simulate(3, num_points=7, num_targets=1)
    assert kind(world).fit(scene.views, scene.labels).score(scene.targets, scene.target_labels) == 1


@pytest.mark.parametrize("observer_class", [bv.BayesObserver, bv.ErrorBarObserver])
def test_reversal_averages_both_orders_for_each_object(observer_class):
    plain = bv.World(0.3, 1.0)
    world = replace(plain, correspondence="reversal", stored_correspondence="known")
    scene = world.simulate(3, num_targets=1)
    observer, ordered = (observer_class(one).fit(scene.views, scene.labels) for one in (world, plain))
    expected = np.logaddexp(*(ordered.log_likelihood(scene.targets[:, ::step]) for step in (1, -1))) - np.log(
        2
    )
    assert observer.log_likelihood(scene.targets) == pytest.approx(expected, abs=0.01)
    assert_probabilities_within_tolerance(
        observer.predict_proba(scene.targets), softmax(expected, axis=1), observer.tol
    )


def test_program_permutes_points_by_its_order_site(rng):
    world, views = bv.World(0.3, 1.0, correspondence="unknown"), rng.standard_normal((2, 4, 2))
    latent = {"shape": rng.standard_normal((4, 3)), "quaternion": rng.standard_normal((2, 4))}
    restored = np.stack(
        [view[np.argsort(ORDERS["unknown"](4)[i])] for view, i in zip(views, (5, 9), strict=True)]
    )
    with jax.enable_x64(True):
        shuffled, _ = log_density(world.model, (views,), {}, latent | {"order": np.array([5, 9])})
        plain, _ = log_density(bv.World(0.3, 1.0).model, (restored,), {}, latent)
    assert float(shuffled) == pytest.approx(float(plain) - 2 * np.log(24))


def test_simulated_targets_are_reversed_with_probability_half():
    scene = bv.World(1e-6, 1.0, correspondence="reversal", stored_correspondence="known").simulate(
        200, num_targets=1
    )
    shapes = scene.shapes - scene.shapes.mean(1, keepdims=True)
    np.testing.assert_allclose(scene.views, shapes[scene.labels] @ scene.cameras.mT, atol=1e-4)
    forward, backward = (
        np.abs(scene.targets - shapes[:, ::step] @ scene.target_cameras.mT).max((1, 2)) < 1e-4
        for step in (1, -1)
    )
    assert (forward ^ backward).all()
    assert 0.35 < forward.mean() < 0.65


def test_unsupported_correspondences_raise(scene):
    with pytest.raises(ValueError, match="at most 12 points, not 13"):
        bv.BayesObserver(bv.World(0.1, 1.0, correspondence="unknown")).fit(np.eye(13, 2)[None], [0])
    with pytest.raises(ValueError, match="stored views in one order"):
        bv.MAPObserver(bv.World(0.1, 1.0, correspondence="reversal")).fit(scene.views, scene.labels)


def test_strong_2d_observer_matches_bayes_without_correspondences():
    world = bv.World(0.05, 1.0, correspondence="reversal")
    scene = world.simulate(8, num_points=6, num_views=2, num_targets=1)
    strong = bv.Strong2DObserver(bv.BayesObserver(world))
    strong.fit(bv.distances(scene.views, scene.views), scene.labels, anchors=scene.views)
    expected = bv.BayesObserver(world).fit(scene.views, scene.labels).predict_proba(scene.targets)
    np.testing.assert_allclose(
        strong.predict_proba(bv.distances(scene.targets, scene.views)), expected, atol=1e-6
    )


def test_ordered_target_is_summed_over_the_open_order_of_stored_views():
    world = bv.World(0.1, 1.0, stored_correspondence="reversal")
    scene = world.simulate(1, num_points=6, num_views=2, num_targets=1)
    forward, backward = (
        bv.BayesObserver(world).fit(scene.views[:, ::step], scene.labels).log_likelihood(scene.targets)
        for step in (1, -1)
    )
    assert forward == pytest.approx(backward, abs=0.15)
