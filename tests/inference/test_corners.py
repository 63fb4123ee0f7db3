"""Pairs of the plain world on which one integrator alone misses mass, against independent values."""

import warnings

import numpy as np
import plain_oracle
import pytest
from corners import estimate_case, generate_case
from helpers import render_views
from scipy.linalg import helmert
from sklearn.exceptions import ConvergenceWarning

import bayesview as bv
from bayesview.inference.estimate import StoppingCriterion
from bayesview.inference.integrate.relative_poses import integrate_by_mixture
from bayesview.inference.integrate.split_integral import integrate_split

SLOW = pytest.mark.slow


# Each is a case of `benchmarks/corners.py` with seed 0, and the value and error of `bridge_oracle`.
@pytest.mark.parametrize(
    ("kind", "index", "target", "expected", "expected_error"),
    [
        pytest.param("rod", 78, 1, 11.563, 0.007, id="mirror pose beside the single mode"),
        pytest.param("rod", 24, 0, 8.669, 0.015, id="two shapes fit the stored views"),
        pytest.param("rod", 34, 2, -17.876, 0.007, id="rings at high noise"),
        pytest.param("rod", 65, 2, 6.401, 0.013, id="uncertain length", marks=SLOW),
        pytest.param("rod", 63, 0, 10.145, 0.008, id="close views of a rod", marks=SLOW),
        pytest.param("rod", 93, 1, -1.237, 0.006, id="close views of a thin rod", marks=SLOW),
        pytest.param("rod", 81, 2, 16.615, 0.007, id="two stored views of a rod", marks=SLOW),
        pytest.param("few_points", 2, 2, -6.479, 0.014, id="three points", marks=SLOW),
    ],
)
def test_hard_pair_matches_oracle(kind, index, target, expected, expected_error):
    case = generate_case(kind, 0, index)
    (value,), (error,), _ = estimate_case(case._replace(targets=case.targets[[target]]), 0)
    assert value == pytest.approx(expected, abs=3 * np.hypot(error, expected_error))


def test_split_integral_recovers_the_mass_that_a_mixture_misses(rng):
    views = render_views(rng, rng.standard_normal((7, 3)), 3, 0.3)[None] / 0.3
    gains, criterion = np.full(3, 1 / 0.3), StoppingCriterion.from_tol(0.02, 1)
    estimate, mixture, _ = integrate_by_mixture(views, gains, criterion, 0, 0.04)
    expected = plain_oracle.estimate_log_evidence(0.3 * helmert(8).T @ views[0], 0.3, tol=0.01)
    fractions = []
    for factor in (1, 0.3):
        narrowed = mixture._replace(scale_tril=factor * mixture.scale_tril)
        (value, error), missed = integrate_split(views, gains, narrowed, estimate.value, criterion, 0)
        assert error <= 0.02
        assert value - views.size * np.log(0.3) == pytest.approx(expected.value, abs=4 * np.hypot(0.02, 0.01))
        fractions.append(missed)
    assert fractions[0] < 0.04 < 0.2 < fractions[1]


@SLOW
def test_errors_cover_the_variation_between_seeds_with_six_points():
    world = bv.World(0.1, 1.0)
    scene = world.simulate(10, num_points=6, num_views=3, num_targets=2, random_state=0)
    observers = (bv.BayesObserver(world, random_state=seed) for seed in range(7, 12))
    runs = [one.fit(scene.views, scene.labels).log_likelihood(scene.targets, True) for one in observers]
    values, errors = np.swapaxes(runs, 0, 1)
    expected = np.median(values, 0)
    expected[0, 1] = -109.242  # From an independent oracle. Version 0.1.0 was 1.5 lower with seed 11.
    np.testing.assert_array_less(np.abs(values - expected), np.maximum(6 * errors, 0.3))


@SLOW
@pytest.mark.parametrize("observer_class", [bv.BayesObserver, bv.ErrorBarObserver])
@pytest.mark.parametrize("noise", [1e-6, 1e-7])
def test_very_low_noise_keeps_the_true_object(observer_class, noise):
    world = bv.World(noise, 1.0)
    scene = world.simulate(5, num_targets=4, random_state=1)
    # Rounding alone can exceed tol here, and no other warning may arise.
    with warnings.catch_warnings(record=True, action="always") as caught:
        predicted = observer_class(world).fit(scene.views, scene.labels).predict(scene.targets)
    assert {warning.category for warning in caught} <= {ConvergenceWarning}
    np.testing.assert_array_equal(predicted, scene.target_labels)
