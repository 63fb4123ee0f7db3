"""Each built-in world and its program give the same values, and every 3D observer takes the program."""

import numpy as np
import pytest
from program_examples import assert_within_error, flattened, get_evidence, score_targets, turntable

import bayesview as bv

PRIOR = bv.ShapePrior(
    np.random.default_rng(0).normal(size=(5, 3)), 0.3, np.random.default_rng(1).normal(0, 0.3, (1, 5, 3))
)
WORLDS = {
    "plain": {},
    "stored_noise": {"stored_noise": 0.1},
    "known_position": {"known_position": True},
    "reversal": {"correspondence": "reversal"},
    "unknown": {"correspondence": "unknown", "stored_correspondence": "known"},
    "sizes": {"size_spread": 0.2},
    "point_noise": {"point_noise": (1, 2, 0.5, 1, 1)},
    "shape_prior": {"shape_prior": PRIOR},
    "concentration": {"concentration": 3.0, "direction": (1, 0, 1)},
    "outliers": {"outliers": 0.2},
    "extra_noise": {"extra_noise": 0.3},
    "all": {
        "size_spread": 0.1,
        "shape_prior": PRIOR,
        "concentration": 2.0,
        "outliers": 0.1,
        "extra_noise": 0.1,
    },
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "outliers")) for name in [*WORLDS, "missing"]],
)
def test_world_and_its_program_agree(name):
    world = bv.World(0.4, 1.0, **WORLDS.get(name, {}))
    scene = world.simulate(2, num_points=4 if name == "unknown" else 5, num_views=2, num_targets=1)
    if name == "missing":
        scene.views[0, 1] = scene.targets[1, 3] = np.nan
    expected, actual = (
        bv.BayesObserver(x, tol=0.08).fit(scene.views[:2], [0, 0]) for x in (world, world.model)
    )
    assert_within_error(get_evidence(actual), *get_evidence(expected))
    assert_within_error(score_targets(actual, scene.targets), *score_targets(expected, scene.targets))


def compute_distances(shapes):
    return np.linalg.norm(shapes[:, None] - shapes[:, :, None], axis=-1)


@pytest.mark.parametrize(
    ("observer_class", "parameters"),
    [
        (bv.MAPObserver, {}),
        pytest.param(bv.MAPObserver, {"shape_prior": False}, marks=pytest.mark.slow),
        pytest.param(bv.ErrorBarObserver, {}, marks=pytest.mark.slow),
    ],
)
def test_point_estimates_match_those_of_the_world(observer_class, parameters):
    world = bv.World(0.2, 1.0)
    scene = world.simulate(2, num_points=6, num_views=3, num_targets=1)
    expected, actual = (
        observer_class(x, **parameters).fit(scene.views, scene.labels) for x in (world, world.model)
    )
    np.testing.assert_allclose(
        compute_distances(actual.shapes_), compute_distances(expected.shapes_), atol=0.01
    )
    if observer_class is bv.ErrorBarObserver:
        traces = (np.trace(x.covariances_, axis1=2, axis2=3) for x in (actual, expected))
        np.testing.assert_allclose(*traces, rtol=0.3)
        # The covariances are themselves sampled, so the likelihoods agree only roughly.
        np.testing.assert_allclose(
            *(x.log_likelihood(scene.targets) for x in (actual, expected)), rtol=0.1, atol=0.2
        )
    else:
        known = bv.KnownShapeObserver(world).fit(actual.shapes_, [0, 1])
        assert_within_error(
            score_targets(actual, scene.targets), known.log_likelihood(scene.targets), max_error=0.02
        )


@pytest.mark.slow
@pytest.mark.parametrize("program", [flattened, turntable])
def test_three_observers_name_objects_in_a_users_world(program, tmp_path):
    scene = bv.simulate_program(program, 3, num_targets=1)
    for observer_class in (bv.BayesObserver, bv.MAPObserver, bv.ErrorBarObserver):
        observer = observer_class(program, tol=0.2).fit(scene.views, scene.labels)
        probabilities = observer.predict_proba(scene.targets)
        assert probabilities.argmax(1).tolist() == [0, 1, 2]
        assert (observer.novel_proba(scene.targets) < 0.5).all()
        observer.save(tmp_path / "observer")
        assert (
            bv.load(tmp_path / "observer", own=[program]).predict_proba(scene.targets).tolist()
            == probabilities.tolist()
        )
