"""The generator of the reference values: against the stored values, closed forms and Monte Carlo."""

import numpy as np
import pytest
import reference_cases
from helpers import estimate_evidence_by_monte_carlo, render_views
from plain_oracle import estimate_log_evidence, integrate_known_shape
from scipy.linalg import helmert
from scipy.stats import norm


def list_indices(count, quick):
    return [pytest.param(index, marks=[] if index in quick else pytest.mark.slow) for index in range(count)]


@pytest.mark.parametrize("index", list_indices(60, quick=(0, 11, 30, 45)))
def test_quadrature_reproduces_stored_values(reference, index):
    case = reference("known")[index]
    differences, _ = reference_cases.compare_cases(reference_cases.solve_known_case(case), case)
    assert np.abs(differences).max() < 1e-6


@pytest.mark.parametrize("index", list_indices(26, quick=(3, 22)))
def test_sampler_reproduces_stored_values(reference, index):
    case = reference("predictive")[index]
    case["targets"] = case["targets"][::3]  # One view of the object, and one of an unrelated object.
    solution = reference_cases.solve_predictive_case(case, tol=0.015, seed=index)
    differences, errors = reference_cases.compare_cases(solution, case)
    # Stored values are rounded to five decimals, which matters where the error is 0.
    np.testing.assert_array_less(np.abs(differences), 4 * errors + 1e-5)


def test_point_shape_has_the_density_of_noise(rng):
    view = rng.standard_normal((5, 2))
    expected = norm.logpdf(helmert(5) @ view, 0, 0.7).sum()
    assert integrate_known_shape(view, np.zeros((5, 3)), 0.7).value == pytest.approx(expected)


def test_evidence_matches_monte_carlo_with_unequal_noise(rng):
    views, noise = render_views(rng, 1.5 * rng.standard_normal((4, 3)), 3, 1.0), [0.8, 0.8, 1.2]
    expected, expected_error = estimate_evidence_by_monte_carlo(rng, views, noise, 1.5, draws=50_000)
    value, error = estimate_log_evidence(views, noise, 1.5, tol=0.01)
    assert error <= 0.01
    assert value == pytest.approx(expected, abs=4 * np.hypot(error, expected_error))


@pytest.mark.parametrize(("name", "points_key"), [("known", "shape"), ("predictive", "training")])
def test_generated_cases_have_the_stored_design(reference, rng, name, points_key):
    def describe_case(case):
        targets = [(target["relation"], np.shape(target["view"])) for target in case["targets"]]
        return case["kind"], case["noise"], np.shape(case[points_key]), targets

    generated = getattr(reference_cases, f"generate_{name}_cases")(rng)
    assert list(map(describe_case, generated)) == list(map(describe_case, reference(name)))
