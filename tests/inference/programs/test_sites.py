"""Shared sites, discrete sites and targets, against closed forms."""

from functools import partial
from itertools import product

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from program_examples import assert_within_error, fit_observer, get_evidence, latent_noise, score_targets
from scipy.special import expit, gammaln, logsumexp
from scipy.stats import multivariate_normal, norm

import bayesview as bv
from bayesview.inference.programs.contract import check_program


def category(views):
    """Templates vary round a category's mean, and every variance is over an unknown precision."""
    sd = numpyro.sample("precision", dist.Gamma(4.0, 4.0)) ** -0.5
    mean = numpyro.sample("category_mean", dist.Normal(0, sd).expand(views.shape[1:]).to_event(2))
    template = numpyro.sample("template", dist.Normal(mean, 0.5 * sd).to_event(2))
    with numpyro.plate("view", len(views)):
        numpyro.sample("points", dist.Normal(template, 0.5 * sd).to_event(2), obs=views)


def compute_category_evidence(views, labels):
    covariance = 1 + 0.25 * np.equal.outer(labels, labels) + 0.25 * np.eye(len(labels))
    columns, shape = views.reshape(len(views), -1), 4 + views.size / 2
    rate = 4 + (columns * np.linalg.solve(covariance, columns)).sum() / 2
    log_determinant = columns.shape[1] * np.linalg.slogdet(2 * np.pi * covariance)[1]
    return gammaln(shape) - gammaln(4) + 4 * np.log(4) - shape * np.log(rate) - log_determinant / 2


def test_shared_sites_match_closed_form(rng):
    labels, templates = np.array([0, 0, 1, 2, 2]), rng.normal(size=(3, 2)) + 0.5 * rng.normal(size=(3, 3, 2))
    views = templates[labels] + 0.5 * rng.normal(size=(5, 3, 2))
    targets = templates[1] + np.array([0.5, 2])[:, None, None] * rng.normal(
        size=(2, 3, 2)
    )  # The second is far.
    observer = bv.BayesObserver(category, shared_sites=("category_mean", "precision"), tol=0.06).fit(
        views, labels
    )
    stored = compute_category_evidence(views, labels)
    joint = [
        [compute_category_evidence(np.r_[views, x[None]], [*labels, i]) for i in range(4)] for x in targets
    ]
    expected = np.subtract(joint, stored)
    assert_within_error((observer.log_evidence_.sum(), np.linalg.norm(observer.log_evidence_error_)), stored)
    assert_within_error(score_targets(observer, targets), expected[:, :3], max_error=0.06)
    log_odds = expected[:1, 3] - logsumexp(expected[:1, :3], 1) + np.log(3)
    assert observer.novel_proba(targets[:1], prior=0.5) == pytest.approx(expit(log_odds), abs=0.06)

    weights = np.linalg.solve(1 + 0.25 * np.equal.outer(labels, labels) + 0.25 * np.eye(5), np.ones(5))
    mean = observer.posterior(1, chains=2, draws=500).posterior["category_mean"].mean(("chain", "draw"))
    np.testing.assert_allclose(mean, np.tensordot(weights, views, 1), atol=0.08)


@pytest.mark.slow
def test_shared_noise_matches_quadrature_over_plain_worlds():
    scene = bv.World(0.25, 1.0).simulate(3, num_points=6, num_views=3, num_targets=1)
    scores, targets = np.arange(-3, 3.01, 0.2), scene.targets[:2]
    plain = [
        bv.BayesObserver(bv.World(0.3 * np.exp(x / 2), 1.0)).fit(scene.views, scene.labels) for x in scores
    ]
    log_weights = np.array([one.log_evidence_.sum() for one in plain]) + np.log(0.2 * norm.pdf(scores))
    joint = np.array([one.log_likelihood(targets) for one in plain]) + log_weights[:, None, None]
    observer = bv.BayesObserver(latent_noise, shared_sites=("noise",), tol=0.15).fit(
        scene.views, scene.labels
    )
    assert_within_error(score_targets(observer, targets), logsumexp(joint, 0) - logsumexp(log_weights))
    evidence = observer.log_evidence_.sum(), np.linalg.norm(observer.log_evidence_error_)
    assert_within_error(evidence, logsumexp(log_weights))


@pytest.mark.slow
def test_loo_with_shared_sites_uses_all_other_views(rng):
    labels, views = np.array([0, 0, 1]), rng.normal(size=(3, 2)) + 0.7 * rng.normal(size=(3, 3, 2))
    observer = bv.BayesObserver(category, shared_sites=("category_mean", "precision")).fit(views, labels)
    held_out = [compute_category_evidence(np.delete(views, i, 0), np.delete(labels, i)) for i in range(2)]
    np.testing.assert_allclose(
        observer.loo().elpd_i, compute_category_evidence(views, labels) - np.array(held_out), atol=0.16
    )


@pytest.mark.parametrize(
    ("world", "sites", "message"),
    [
        (category, ("mean",), r"'mean', but the latent sites outside the plate 'view' are \['precision'"),
        (category, "category_mean", "depends on a latent that is not shared"),
        (category, ("precision", "category_mean", "template"), "all objects are alike"),
        (category, 3, "must be a sequence of site names"),
        (bv.World(0.3, 1.0), ("noise",), "names sites of a NumPyro program"),
        (None, ("noise",), "names sites of a NumPyro program"),
    ],
)
def test_invalid_shared_sites_are_rejected(rng, world, sites, message):
    with pytest.raises(ValueError, match=message):
        bv.BayesObserver(world, shared_sites=sites).fit(rng.normal(size=(2, 3, 2)), [0, 1])


def switching(views, is_target):
    """An object has one of two spreads. A view may be negated, and a target has one of three noises."""
    spread = 0.5 + numpyro.sample("is_large", dist.Bernoulli(0.3))
    template = numpyro.sample("template", dist.Normal(0.5, spread).expand(views.shape[1:]).to_event(2))
    with numpyro.plate("view", len(views)):
        sign, noise = 1 - 2 * numpyro.sample("is_negated", dist.Bernoulli(0.2)), np.full(len(views), 0.5)
        if is_target.any():
            noise = jnp.where(is_target, 0.4 * numpyro.sample("level", dist.DiscreteUniform(1, 3)), noise)
        numpyro.sample(
            "points", dist.Normal(sign[:, None, None] * template, noise[:, None, None]).to_event(2), obs=views
        )


def list_switching_terms(views, target_count):
    """Return the log joint density of `views` with each value of (is_large, *is_negated, *level)."""
    terms, view_count = {}, len(views)
    for is_large, *flags in product((0, 1), *[(0, 1)] * view_count, *[(1, 2, 3)] * target_count):
        signs, levels = 1 - 2 * np.array(flags[:view_count]), 0.4 * np.array(flags[view_count:])
        covariance = (0.5 + is_large) ** 2 + np.diag(np.r_[[0.5] * (view_count - target_count), levels] ** 2)
        log_prior = np.log(
            [0.3 if is_large else 0.7, *np.where(signs < 0, 0.2, 0.8), 3.0**-target_count]
        ).sum()
        columns = signs * views.reshape(view_count, -1).T
        terms[is_large, *flags] = (
            log_prior + multivariate_normal(np.full(view_count, 0.5), covariance).logpdf(columns).sum()
        )
    return terms


def test_discrete_sites_and_targets_match_enumeration(rng):
    views = np.array([1, -1, 1])[:, None, None] * rng.normal(0.3, 0.8, (3, 2)) + 0.5 * rng.normal(
        size=(3, 3, 2)
    )
    stored, joint = list_switching_terms(views[:2], 0), list_switching_terms(views, 1)
    observer, totals = (
        fit_observer(switching, [views[:2]], 0.04),
        [logsumexp([*x.values()]) for x in (stored, joint)],
    )
    assert_within_error(get_evidence(observer), totals[0], max_error=0.04)
    assert_within_error(score_targets(observer, views[2:]), totals[1] - totals[0], max_error=0.04)
    draws = observer.target_posterior(views[2], 0, chains=2, draws=1000).posterior.mean(("chain", "draw"))
    expected = np.exp(np.array([*joint.values()]) - totals[1]) @ np.array([*joint])
    np.testing.assert_allclose(
        [draws["is_large"], *draws["is_negated"], draws["level"][2]], expected, atol=0.07
    )


def build_marked_program(views, is_target, object_offset=lambda _: 0, view_offset=lambda _: 0):
    center = numpyro.sample("center", dist.Normal()) + object_offset(is_target)
    with numpyro.plate("view", len(views)):
        numpyro.sample("x", dist.Normal(center + view_offset(is_target)), obs=views[:, 0, 0])


def add_object_site(is_target):
    return numpyro.sample("offset", dist.Normal()) if is_target.any() else 0


def add_many_flags(is_target):
    return numpyro.sample("flags", dist.Bernoulli(0.5).expand([14]).to_event(1)).sum(-1)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"object_offset": add_object_site}, "'offset' depends on is_target"),
        ({"view_offset": np.sum}, "independent and identically distributed"),
        ({"view_offset": add_many_flags}, "16,384 joint values"),
    ],
)
def test_unsupported_sites_are_rejected(extra, message):
    with pytest.raises(ValueError, match=message):
        check_program(partial(build_marked_program, **extra), 3)
