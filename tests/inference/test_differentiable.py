"""`estimate_log_evidence` against the references, the engine and brute force, under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import estimate_evidence_by_monte_carlo, move_randomly
from numpyro.infer import MCMC, NUTS
from scipy.linalg import helmert
from scipy.special import softmax
from scipy.stats import norm

import bayesview as bv

estimate_with_gradients = jax.jit(
    jax.vmap(jax.value_and_grad(bv.estimate_log_evidence, (0, 1, 2), has_aux=True))
)


def list_reference_cases(reference):
    """Yield the views, noise and log evidence of each stored object, alone and with each target."""
    for case in reference("predictive"):
        yield np.array(case["training"]), case["noise"], case["log_evidence"]
        for target in case["targets"]:
            views = np.array([*case["training"], target["view"]])
            yield views, case["noise"], case["log_evidence"] + target["log_p"]


def compute_engine_evidence(views, noise, scale=1.0, tol=0.01, **settings):
    """Return the engine's log evidence of each object in `views` (objects, r, k, 2)."""
    observer = bv.BayesObserver(bv.World(noise, scale, **settings), tol=tol)
    return observer.fit(np.concatenate(views), np.arange(len(views)).repeat(views.shape[1])).log_evidence_


def assert_within_error(estimate, expected, expected_error):
    value, error = np.asarray(estimate)
    np.testing.assert_array_less(np.abs(value - expected), 4 * np.hypot(error, expected_error))
    assert np.median(error) < 0.05


@pytest.mark.parametrize(
    "shape", [(2, 8), *(pytest.param(x, marks=pytest.mark.slow) for x in [(2, 20), (3, 8), (6, 8)])]
)
def test_values_match_references_under_jit_vmap_and_grad(reference, shape):
    cases = [case for case in list_reference_cases(reference) if case[0].shape[:2] == shape]
    views, noise, expected = map(np.array, zip(*cases, strict=True))
    (value, error), (_, noise_slope, scale_slope) = estimate_with_gradients(views, noise, 1 + 0 * noise)
    assert value.dtype == np.float32
    assert_within_error((value, error), expected, 0.005)
    # The estimate is smooth, so its own finite differences give its gradient.
    step = 0.002
    high, low = (estimate_with_gradients(views, noise * x, x + 0 * noise)[0][0] for x in (1 + step, 1 - step))
    slope = noise * noise_slope + scale_slope
    assert np.isclose((high - low) / (2 * step), slope, rtol=0.01, atol=0.05).mean() > 0.75


def test_single_view_has_closed_form(rng):
    views = rng.normal(size=(1, 5, 2))
    for known_position, rows in ((True, views), (False, helmert(5) @ views)):
        value, error = bv.estimate_log_evidence(views, 0.3, 2.0, known_position=known_position)
        assert (value, error) == pytest.approx((norm.logpdf(rows, 0, np.hypot(0.3, 2)).sum(), 0), abs=1e-4)


def test_second_derivatives_raise():
    with pytest.raises(ValueError, match="only first derivatives"):
        jax.hessian(lambda noise: bv.estimate_log_evidence(np.ones((1, 5, 2)), noise, 1.0)[0])(0.3)


@pytest.mark.slow
@pytest.mark.parametrize("enable_x64", [False, True])
def test_gradients_match_finite_differences_of_brute_force(rng, enable_x64):
    views = bv.World(0.6, 1.0).simulate(1, num_points=4, num_views=2).views
    arguments, step = (views, np.array([0.5, 0.8]), 1.3), 1e-4
    with jax.enable_x64(enable_x64):
        (value, error), gradients = jax.value_and_grad(bv.estimate_log_evidence, (0, 1, 2), has_aux=True)(
            *arguments, num_draws=65_536
        )
        assert value.dtype == (np.float64 if enable_x64 else np.float32)

    def integrate(*arguments):
        # One seed gives common random numbers, so the differences are accurate.
        return estimate_evidence_by_monte_carlo(np.random.default_rng(0), *arguments, draws=200_000)

    assert_within_error((value, error), *integrate(*arguments))
    for index, gradient in enumerate(gradients):
        direction = rng.normal(size=gradient.shape)
        high, low = (
            integrate(*arguments[:index], arguments[index] + x * direction, *arguments[index + 1 :])[0]
            for x in (step, -step)
        )
        expected = (high - low) / (2 * step)
        assert (np.asarray(gradient) * direction).sum() == pytest.approx(expected, rel=0.03, abs=0.05)


@pytest.mark.slow
def test_low_noise_gradients_match_finite_differences_of_the_engine():
    views, noise = bv.World(0.05, 1.0).simulate(4).views.reshape(4, 3, 8, 2), 0.04
    _, (_, *slopes) = estimate_with_gradients(views, np.full(4, noise), np.ones(4))
    factors = np.exp([0.05, -0.05])
    for slope, settings in (
        (noise * slopes[0], [(noise * x, 1) for x in factors]),
        (slopes[1], [(noise, x) for x in factors]),
    ):
        high, low = (compute_engine_evidence(views, *one, tol=0.005) for one in settings)
        np.testing.assert_allclose(slope, (high - low) / 0.1, atol=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("num_views", "num_points", "noise", "known_position"),
    [(3, 8, 1e-4, False), (3, 8, 2.0, False), (2, 3, 0.2, False), (10, 6, 0.2, True)],
)
def test_values_match_the_engine(rng, num_views, num_points, noise, known_position):
    world = bv.World(noise, 1.0, known_position=known_position)
    views = world.simulate(12, num_points=num_points, num_views=num_views).views
    views = move_randomly(rng, views, 1 - known_position).astype("f4").reshape(12, num_views, -1, 2)
    estimate = jax.vmap(
        lambda one, key: bv.estimate_log_evidence(one, noise, 1.0, known_position=known_position, key=key)
    )(views, jax.random.split(jax.random.key(0), 12))
    assert_within_error(estimate, compute_engine_evidence(views, noise, known_position=known_position), 0.01)


@pytest.mark.slow
def test_nuts_infers_the_noise():
    views = bv.World(0.2, 1.0).simulate(3, num_views=2).views.reshape(3, 2, 8, 2)

    def run_model(views):
        noise = numpyro.sample("noise", dist.LogNormal(-1.0, 1.0))
        log_evidence, _ = jax.vmap(lambda one: bv.estimate_log_evidence(one, noise, 1.0))(views)
        numpyro.factor("views", log_evidence.sum())

    mcmc = MCMC(NUTS(run_model), num_warmup=100, num_samples=300, progress_bar=False)
    mcmc.run(jax.random.key(0), views)
    draws, grid = np.log(mcmc.get_samples()["noise"]), np.linspace(-3, 0, 25)
    log_evidence = [compute_engine_evidence(views, np.exp(x), tol=0.04).sum() for x in grid]
    weights = softmax(log_evidence + norm.logpdf(grid, -1, 1))
    mean, deviation = weights @ grid, np.sqrt(np.cov(grid, aweights=weights, ddof=0))
    assert draws.mean() == pytest.approx(mean, abs=0.4 * deviation)
    assert draws.std() == pytest.approx(deviation, rel=0.25)
    assert not mcmc.get_extra_fields()["diverging"].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"views": np.ones((2, 3, 5, 2))}, "use jax.vmap"),
        ({"views": np.full((3, 5, 2), np.nan)}, "views must be finite"),
        ({"noise": 0.0}, "noise"),
        ({"noise": [0.1, 0.2]}, r"noise must have the shape \(\) or \(3,\)"),
        ({"scale": jnp.array(-1.0)}, "scale"),
        ({"num_draws": 0}, "num_draws"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        bv.estimate_log_evidence(**{"views": np.ones((3, 5, 2)), "noise": 0.1, "scale": 1.0} | arguments)


def test_invalid_traced_arguments_give_nan(rng):
    # The first test compiles this shape.
    views, (noise, scale) = rng.normal(size=(18, 2, 8, 2)), np.ones((2, 18))
    views[0, 0, 0], noise[1], scale[2], views[3] = np.nan, -1, -1, 0
    value, _ = estimate_with_gradients(views, noise, scale)[0]
    assert np.isnan(value[:3]).all()
    assert np.isfinite(value[3:]).all()
