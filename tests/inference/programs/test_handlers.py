"""Each handler and primitive of NumPyro gives the closed-form evidence, or an error that names it."""

import re
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import ROOT
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import CircularReparam, LocScaleReparam
from scipy.stats import multivariate_normal, norm

import bayesview as bv
from bayesview.inference.programs.contract import check_program

NOISE = 0.5
VIEWS = np.random.default_rng(0).normal(size=(3, 2)) + NOISE * np.random.default_rng(1).normal(size=(2, 3, 2))
PRIOR = dist.Normal().expand([3, 2]).to_event(2)
LINEAR_LAYER = (lambda key, shape: (shape, jax.random.normal(key)), lambda gain, inputs: gain * inputs)


def sample_template(prior=PRIOR, **options):
    return numpyro.sample("template", prior, **options)


def observe_points(mean, views, noise=NOISE):
    numpyro.sample("points", dist.Normal(mean, noise).to_event(2), obs=views)


def build_program(template=sample_template, observe=observe_points, outer=nullcontext, **plate_options):
    """Return a program of a Gaussian 2D template and noise, unless an argument replaces one of its parts."""

    def program(views):
        mean = template()
        with outer(), numpyro.plate("view", len(views), **plate_options):
            observe(mean, views)

    return program


def compute_evidence(views=VIEWS, mean=0.0, scale=1.0, noise=NOISE):
    """Return the log evidence of `views` if each coordinate of the template is Normal(`mean`, `scale`)."""
    covariance = scale**2 + noise**2 * np.eye(len(views))
    return multivariate_normal(cov=covariance).logpdf((views - mean).reshape(len(views), -1).T).sum()


def sample_shifted_template():
    return sample_template() + numpyro.sample("shift", dist.Normal())


def sample_near_one():
    return numpyro.sample("shift", dist.Normal(1.0, 1e-9))


def observe_shifted_points(mean, views):
    observe_points(mean + numpyro.sample("shift", dist.Normal())[..., None, None], views)


def observe_each_point(mean, views, **options):
    numpyro.sample("points", dist.Normal(mean, NOISE).to_event(1), obs=views, **options)


def observe_in_point_plate(mean, views, subsample_size=None, **options):
    with numpyro.plate("point", 3, subsample_size, dim=-1):
        observe_each_point(numpyro.subsample(mean, 1), numpyro.subsample(views, 1), **options)


def observe_in_outer_point_plate(views):
    with numpyro.plate("point", 3, dim=-1):
        mean = sample_template(dist.Normal().expand([2]).to_event(1))
        with numpyro.plate("view", len(views), dim=-2):
            observe_each_point(mean, views)


def observe_in_object_plate(mean, views):
    with numpyro.plate("object", 3, dim=-2):
        observe_points(mean, views)


def observe_by_factor(mean, views):
    numpyro.factor("points", dist.Normal(mean, NOISE).log_prob(views).sum((-1, -2)))


def observe_by_condition(mean, views):
    handlers.condition(observe_points, {"points": views})(mean, None)


def observe_with_blocked_site(mean, views):
    observe_points(mean, views)
    with handlers.block(hide=["hidden"]):
        numpyro.sample("hidden", dist.Normal(mean.sum()), obs=5.0)


def sample_in_plate_stack():
    with numpyro.plate_stack("coordinate", [3, 2]):
        return sample_template(dist.Normal())


def apply_module():
    return numpyro.module("layer", LINEAR_LAYER, ())(sample_template())


def sample_in_scan():
    return scan(lambda carry, _: (carry, sample_template(dist.Normal(jnp.zeros(2)))), 0.0, None, length=3)[1]


def sample_in_cond():
    return cond(True, lambda _: sample_template(), lambda _: sample_template(), None)


def sample_collapsed():
    with handlers.collapse():
        numpyro.sample("auxiliary", dist.Normal(numpyro.sample("location", dist.Normal()), 1), obs=0.0)
    return sample_template()


def sample_population(views):
    """Three objects of one category, which all observe the same `views`."""
    mean = numpyro.sample("category_mean", dist.Normal().expand([views.shape[1], 3]).to_event(2))
    with numpyro.plate("object", 3, dim=-2):
        shape = numpyro.sample("shape", dist.Normal(mean, 0.2).to_event(2))
        with numpyro.plate("view", len(views), dim=-1):
            clean = shape @ bv.models.uniform_cameras().mT
            numpyro.sample("views", bv.models.SeenPoints(clean, NOISE), obs=views)


GAUSSIAN = build_program()
SHIFTED = build_program(sample_shifted_template)
WITH_PARAM = build_program(lambda: numpyro.param("template", jnp.zeros((3, 2))))
WITH_GAIN = build_program(lambda: numpyro.param("gain", 1.0) * sample_template())
WIDE = build_program(lambda: sample_template(dist.Normal(jnp.ones((3, 2)), 2.0).to_event(2)))
OBJECT_PLATE = partial(numpyro.plate, "object", 3, dim=-2)
EVIDENCE = compute_evidence()

# The first word of each key is the handler or primitive.
SUPPORTED = {
    "sample": (GAUSSIAN, EVIDENCE),
    "sample rng_key": (build_program(lambda: sample_template(rng_key=jax.random.key(0))), EVIDENCE),
    "sample sample_shape": (
        build_program(partial(sample_template, dist.Normal(), sample_shape=(3, 2))),
        EVIDENCE,
    ),
    "seed": (handlers.seed(GAUSSIAN, 0), EVIDENCE),
    "seed inner": (build_program(lambda: handlers.seed(sample_template, 0)()), EVIDENCE),
    "block": (build_program(observe=observe_with_blocked_site), EVIDENCE),
    "block fixed": (
        handlers.block(handlers.substitute(SHIFTED, {"shift": 1.0}), hide=["shift"]),
        compute_evidence(mean=1.0),
    ),
    "block seed": (
        build_program(lambda: sample_template() + handlers.block(handlers.seed(sample_near_one, 0))()),
        compute_evidence(mean=1.0),
    ),
    "condition": (build_program(observe=observe_by_condition), EVIDENCE),
    "condition per-view latent": (
        handlers.condition(build_program(observe=observe_shifted_points), {"shift": np.array(1.0)}),
        compute_evidence(mean=1.0) + len(VIEWS) * norm.logpdf(1.0),
    ),
    "do": (handlers.do(SHIFTED, {"shift": 1.0}), compute_evidence(mean=1.0)),
    "do per-view latent": (
        handlers.do(build_program(observe=observe_shifted_points), {"shift": np.array(1.0)}),
        compute_evidence(mean=1.0),
    ),
    "infer_config": (handlers.infer_config(GAUSSIAN, lambda _: {"enumerate": "parallel"}), EVIDENCE),
    "lift": (handlers.lift(WITH_PARAM, PRIOR), EVIDENCE),
    "mask": (
        build_program(observe=handlers.mask(observe_in_point_plate, np.array([True, True, False])), dim=-2),
        compute_evidence(VIEWS[:, :2]),
    ),
    "reparam": (
        handlers.reparam(WIDE, {"template": LocScaleReparam(0)}),
        compute_evidence(mean=1.0, scale=2.0),
    ),
    # N(x; m, s)^(1/4) = N(x; m, 2 s) * 2 * (2 pi s^2)^(3/8).
    "scale": (
        build_program(observe=handlers.scale(observe_points, 0.25)),
        compute_evidence(noise=2 * NOISE) + VIEWS.size * np.log(2 * (2 * np.pi * NOISE**2) ** (3 / 8)),
    ),
    "scope": (build_program(handlers.scope(sample_template, "object")), EVIDENCE),
    "scope hide_types": (handlers.scope(GAUSSIAN, "object", hide_types=["plate"]), EVIDENCE),
    "substitute": (handlers.substitute(WITH_GAIN, {"gain": 2.0}), compute_evidence(scale=2.0)),
    "module": (
        handlers.substitute(build_program(apply_module), {"layer$params": 2.0}),
        compute_evidence(scale=2.0),
    ),
    "trace": (handlers.trace(GAUSSIAN), EVIDENCE),
    "deterministic": (
        build_program(lambda: numpyro.deterministic("double", 2 * sample_template())),
        compute_evidence(scale=2.0),
    ),
    "factor": (build_program(observe=observe_by_factor), EVIDENCE),
    "get_mask": (build_program(lambda: sample_template() * (numpyro.get_mask() is None)), EVIDENCE),
    "plate": (observe_in_outer_point_plate, EVIDENCE),
    "plate_stack": (build_program(sample_in_plate_stack), EVIDENCE),
    "subsample": (build_program(observe=observe_in_point_plate, dim=-2), EVIDENCE),
}

REFUSED = {
    "block": (handlers.block(SHIFTED, hide=["shift"]), "handlers.block"),
    "block seeded": (handlers.seed(handlers.block(SHIFTED, hide=["shift"]), 0), "handlers.block"),
    "collapse": (build_program(sample_collapsed), "NumPyro's collapse"),
    "condition": (handlers.condition(SHIFTED, {"shift": 1.0}), "'shift' under handlers.condition"),
    "lift": (
        handlers.lift(
            build_program(observe=lambda mean, views: observe_points(mean + numpyro.param("shift"), views)),
            dist.Normal(),
        ),
        "'shift' under handlers.lift",
    ),
    "mask": (handlers.mask(GAUSSIAN, False), "'template' is masked .by handlers.mask"),
    "mask method": (build_program(partial(sample_template, PRIOR.mask(False))), "'template' is masked"),
    "mask nested": (
        build_program(partial(sample_template, dist.Normal().mask(np.eye(3, 2, dtype=bool)).to_event(2))),
        "'template' is masked",
    ),
    "reparam learned": (
        handlers.reparam(WIDE, {"template": LocScaleReparam()}),
        "numpyro.param under handlers.reparam",
    ),
    "reparam improper": (
        handlers.reparam(
            build_program(partial(sample_template, dist.VonMises(0.0, 1.0))), {"template": CircularReparam()}
        ),
        "handlers.reparam has an improper prior",
    ),
    "replay": (
        handlers.replay(
            SHIFTED, {"shift": {"type": "sample", "is_observed": False, "value": 1.0, "infer": {}}}
        ),
        "'shift' has a fixed value under handlers.replay",
    ),
    "scale": (handlers.scale(GAUSSIAN, 2.0), "'template' is scaled by handlers.scale"),
    "scope": (handlers.scope(GAUSSIAN, "object"), "renamed under handlers.scope"),
    "substitute": (handlers.substitute(SHIFTED, {"shift": 1.0}), "fixed value under handlers.substitute"),
    "uncondition": (handlers.uncondition(GAUSSIAN), "handlers.uncondition"),
    "sample obs_mask": (
        build_program(observe=partial(observe_in_point_plate, obs_mask=np.ones(3, bool)), dim=-2),
        "'points_unobserved' is masked.*obs_mask",
    ),
    "sample point mass": (build_program(partial(sample_template, dist.Delta(1.0))), "Delta"),
    "sample in jit": (build_program(lambda: jax.jit(lambda: sample_template())()), "JAX transformation"),
    "sample in vmap": (
        build_program(lambda: jax.vmap(lambda mean: sample_template(dist.Normal(mean)))(jnp.zeros((3, 2)))),
        "JAX transformation",
    ),
    "sample broadcast": (
        build_program(observe=lambda mean, views: observe_points(jnp.stack([mean] * 4)[:, None], views)),
        "'points'.* counts them repeatedly",
    ),
    "param": (WITH_GAIN, "'gain' is a numpyro.param"),
    "factor": (
        build_program(lambda: numpyro.factor("penalty", -(sample_template().sum() ** 2))),
        "numpyro.factor 'penalty' is outside",
    ),
    "plate subsampled points": (
        build_program(observe=partial(observe_in_point_plate, subsample_size=2), dim=-2),
        "'point' has size=3 and subsample_size=2",
    ),
    "plate subsampled views": (
        build_program(observe=lambda mean, views: observe_points(mean, views[:1]), subsample_size=1),
        "'view' has size=3 and subsample_size=1",
    ),
    "plate of objects": (sample_population, "'object' encloses the plate 'view'"),
    "plate of factors": (build_program(observe=observe_by_factor, outer=OBJECT_PLATE), "'object' encloses"),
    "plate of copies": (
        build_program(
            observe=lambda mean, views: observe_points(mean, jnp.stack([views] * 3)), outer=OBJECT_PLATE
        ),
        "'object' encloses",
    ),
    "plate inner": (
        build_program(observe=observe_in_object_plate),
        r"plates \['object', 'view'\].* repeatedly",
    ),
    "plate_stack": (
        build_program(outer=partial(numpyro.plate_stack, "object", [2], -2)),
        "'object_0' encloses",
    ),
    "mutable": (build_program(lambda: numpyro.primitives.mutable("state", 1.0)), "numpyro.mutable"),
    "module": (build_program(apply_module), "numpyro.module"),
    "prng_key": (build_program(lambda: jax.random.normal(numpyro.prng_key())), "numpyro.prng_key"),
    "scan": (build_program(sample_in_scan), "NumPyro's scan"),
    "scan in plate": (build_program(observe=lambda *_: sample_in_scan()), "NumPyro's scan"),
    "cond": (build_program(sample_in_cond), "NumPyro's cond"),
    "cond in plate": (build_program(observe=lambda *_: sample_in_cond()), "NumPyro's cond"),
}


@pytest.mark.parametrize(
    "name", [name if name == "seed" else pytest.param(name, marks=pytest.mark.slow) for name in SUPPORTED]
)
def test_supported_program_matches_closed_form(name):
    program, expected = SUPPORTED[name]
    observer = bv.BayesObserver(program, tol=0.05).fit(VIEWS, [0, 0])
    (error,) = observer.log_evidence_error_
    assert error <= 0.05
    assert observer.log_evidence_ == pytest.approx([expected], abs=4 * error)


@pytest.mark.parametrize("name", REFUSED)
def test_refused_program_error_names_cause(name):
    program, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        check_program(program, 3)


def test_every_handler_and_primitive_is_tested_and_documented():
    primitives = {
        name for name in numpyro.__all__ if getattr(numpyro, name) in vars(numpyro.primitives).values()
    }
    expected = {*handlers.__all__, *primitives, "mutable", "scan", "cond"}
    assert expected <= {name.split()[0] for name in SUPPORTED | REFUSED}
    first_column = re.findall(r"^\| (.*?) \|", (ROOT / "docs" / "programs.md").read_text(), re.MULTILINE)
    assert expected <= set(re.findall(r"`(\w+)`", " ".join(first_column)))


@pytest.mark.slow
def test_scoped_site_has_closed_form_posterior():
    observer = bv.BayesObserver(SUPPORTED["scope"][0], tol=0.3).fit(VIEWS, [0, 0])
    draws = observer.posterior(0, chains=1, draws=1000).posterior["object.template"]
    precision = 1 + len(VIEWS) / NOISE**2
    expected = VIEWS.sum(0) / NOISE**2 / precision
    np.testing.assert_allclose(draws.mean(("chain", "draw")), expected, atol=4 / np.sqrt(500 * precision))


def sample_object(views):
    shape = numpyro.sample("shape", dist.Normal().expand([views.shape[1], 3]).to_event(2))
    with numpyro.plate("view", len(views)):
        clean = shape @ bv.models.uniform_cameras().mT
        numpyro.sample("views", dist.Normal(clean, NOISE).to_event(2), obs=views)


@pytest.mark.slow
def test_simulation_ignores_inner_seed():
    actual, expected = (bv.simulate_program(x, 2) for x in (handlers.seed(sample_object, 0), sample_object))
    np.testing.assert_array_equal(actual.shapes, expected.shapes)
    assert not np.allclose(*actual.shapes)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (sample_population, r"'shape' must have the shape \(8, 3\).*\['object'\]"),
        (handlers.do(sample_object, {"shape": np.eye(8, 3)}), "'shape' .*handlers.do"),
        (handlers.condition(sample_object, {"shape": np.eye(8, 3)}), "'shape' .*handlers.condition"),
        (handlers.scale(sample_object, 2.0), "'shape' .*handlers.scale"),
        (lambda views: numpyro.factor("penalty", 1.0), "'penalty' is a numpyro.factor"),
        (lambda views: numpyro.plate("point", 8, 2), "subsample_size=2"),
    ],
)
def test_simulation_error_names_cause(program, message):
    with pytest.raises(ValueError, match=message):
        bv.simulate_program(program, 2)
