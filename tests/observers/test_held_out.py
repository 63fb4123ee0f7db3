"""Comparison of worlds by leave-one-out prediction of stored views."""

import pickle
from dataclasses import replace
from functools import partial

import arviz_stats
import numpy as np
import pytest
from helpers import move_randomly

import bayesview as bv


def test_loo_is_an_evidence_ratio_and_ranks_the_true_noise_first(scene, world):
    views, labels = scene.views[:10], scene.labels[:10]  # The last object has one view, so loo skips it.
    observers = {noise: bv.BayesObserver(bv.World(noise, 1.0)).fit(views, labels) for noise in (0.3, 0.1)}
    results = {str(noise): observer.loo() for noise, observer in observers.items()}
    assert list(arviz_stats.compare(results).index) == ["0.3", "0.1"]
    reduced = bv.BayesObserver(world).fit(np.delete(views[:9], [0, 3, 6], 0), labels[:9:3].repeat(2))
    assert results["0.3"].elpd_i["view"].values.tolist() == list(range(9))
    assert results["0.3"].elpd_i[::3].values == pytest.approx(
        observers[0.3].log_evidence_[:3] - reduced.log_evidence_, abs=0.15
    )


@pytest.mark.slow
def test_loo_of_a_program_matches_that_of_the_equivalent_world(world):
    scene, program = world.simulate(1, num_points=5, num_views=2), partial(bv.models.unknown_shape, 0.3, 1.0)
    expected, actual = (
        bv.BayesObserver(model, tol=0.1).fit(scene.views, scene.labels).loo() for model in (world, program)
    )
    assert actual.elpd_i.values == pytest.approx(expected.elpd_i.values, abs=0.4)


def test_loo_rejects_a_gallery_of_single_views(scene, world):
    with pytest.raises(ValueError, match="at least two"):
        bv.BayesObserver(world).fit(scene.views[::3], scene.labels[::3]).loo()


@pytest.mark.parametrize(
    ("settings", "transform"),
    [
        ({"known_position": True}, lambda x: x),
        ({"noise": 3.0, "scale": 10.0}, lambda x: 10 * x),
        ({}, np.flipud),
    ],
    ids=["position", "units", "views"],
)
def test_compare_refuses_densities_of_different_things(scene, world, settings, transform):
    views = scene.views[:2]
    first = bv.BayesObserver(world).fit(views, [0, 0]).loo()
    second = bv.BayesObserver(replace(world, **settings)).fit(transform(views), [0, 0]).loo()
    with pytest.raises(ValueError, match=r"Cannot compare.*over contrasts \(unknown position\)"):
        arviz_stats.compare({"first": first, "second": second})


def test_compare_accepts_moved_views_after_pickling(rng, scene, world):
    first, second = (
        bv.BayesObserver(world).fit(views, [0, 0]).loo()
        for views in (scene.views[:2], move_randomly(rng, scene.views[:2]))
    )
    table = arviz_stats.compare({"first": first, "second": pickle.loads(pickle.dumps(second))})
    assert table["elpd_diff"].abs().max() < 0.01
    assert f"elpd {first.elpd:.2f}" in str(first)


@pytest.mark.slow
def test_compare_ranks_a_program_only_with_worlds_of_its_space(world):
    scene = world.simulate(1, num_points=5, num_views=2)
    known = replace(world, known_position=True)
    results = {
        name: bv.BayesObserver(model, tol=0.5).fit(scene.views, scene.labels).loo()
        for name, model in {"unknown": world, "known": known, "program": known.model}.items()
    }
    assert len(arviz_stats.compare({name: results[name] for name in ("known", "program")})) == 2
    with pytest.raises(ValueError, match="Cannot compare"):
        arviz_stats.compare({name: results[name] for name in ("unknown", "program")})
