"""The space that a program's density is over."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.linalg import helmert

import bayesview as bv
from bayesview.inference.programs.contract import check_program
from bayesview.inference.programs.observations import CONTRASTS, COORDINATES, inspect_observations

VIEWS = np.random.default_rng(0).normal(size=(2, 4, 2))


def build_normal(mean):
    return dist.Normal(mean, 0.3).to_event(2)


def center(points):
    return points - points.mean(-2, keepdims=True)


# Each gives the distribution and the observed value, from the template and the views.
SITES = {
    "seen points": (CONTRASTS, lambda t, v: (bv.models.SeenPoints(t, 0.3), v)),
    "contrasts": (CONTRASTS, lambda t, v: (build_normal(helmert(4) @ t), helmert(4) @ v)),
    "coordinates": (COORDINATES, lambda t, v: (build_normal(t), v)),
    "known seen points": (COORDINATES, lambda t, v: (bv.models.SeenPoints(t, 0.3, True), v)),
    "heavy tails": (COORDINATES, lambda t, v: (dist.Laplace(0 * t).to_event(2), v - t)),
    "centered": (None, lambda t, v: (build_normal(center(t)), center(v))),
    "other units": (None, lambda t, v: (bv.models.SeenPoints(t, 0.3), v / 100)),
    "differences": (None, lambda t, v: (build_normal(t[1:]), jnp.diff(v, axis=1))),
    "some points": (None, lambda t, v: (build_normal(t[1:]), v[:, 1:])),
    "masked": (None, lambda t, v: (dist.Normal(t).mask(np.arange(4)[:, None] > 0).to_event(2), v)),
    "nonlinear": (None, lambda t, v: (build_normal(t), jnp.arcsinh(v))),
}


def find_space(model):
    return inspect_observations(check_program(model, 4), VIEWS).space


def run_model(build_site, views):
    template = numpyro.sample("template", dist.Normal().expand([4, 2]).to_event(2))
    with numpyro.plate("view", len(views)):
        distribution, value = build_site(template, views)
        numpyro.sample("site", distribution, obs=value)


@pytest.mark.parametrize(
    "name",
    [
        x if x in ("seen points", "coordinates", "centered") else pytest.param(x, marks=pytest.mark.slow)
        for x in SITES
    ],
)
def test_space_is_that_of_the_observed_site(name):
    expected, build_site = SITES[name]
    space = find_space(partial(run_model, build_site))
    assert space == expected if expected else space.startswith("a transform")


@pytest.mark.slow
def test_factor_that_ignores_the_position_is_over_contrasts():
    assert find_space(partial(bv.models.mislabelled, 0.3, 1.0, 0.1)) == CONTRASTS


@pytest.mark.slow
def test_replicates_invert_a_nonlinear_observation():
    observer = bv.BayesObserver(partial(run_model, SITES["nonlinear"][1]), tol=0.5).fit(VIEWS, [0, 0])
    tree = observer.posterior(0, chains=1)
    residuals = (
        np.arcsinh(tree.posterior_predictive["views"].values) - tree.posterior["template"].values[:, :, None]
    )
    assert (residuals.mean(), residuals.std()) == pytest.approx((0, 0.3), abs=0.015)
