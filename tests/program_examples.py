"""Programs as users write them, and independent estimates of their evidence."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import logsumexp

import bayesview as bv
from bayesview.inference.integrate.smc import extend_population, from_prior
from bayesview.inference.programs.contract import check_program


def sample_shape(views, spread=1.0):
    return numpyro.sample("shape", dist.Normal(0, spread).expand([views.shape[1], 3]).to_event(2))


def observe_points(views, clean, noise):
    numpyro.sample("views", bv.models.SeenPoints(clean, noise), obs=views)


def flattened(views, spread=(1, 1, 0.2)):
    shape = sample_shape(views, np.array(spread))
    with numpyro.plate("view", len(views)):
        observe_points(views, shape @ bv.models.uniform_cameras().mT, 0.3)


def latent_noise(views):
    noise, shape = numpyro.sample("noise", dist.LogNormal(np.log(0.3), 0.5)), sample_shape(views)
    with numpyro.plate("view", len(views)):
        observe_points(views, shape @ bv.models.uniform_cameras().mT, noise)


def concentrated_quaternions(views):
    """The scalar is last, and the camera is the first two columns of the rotation."""
    shape = sample_shape(views)
    with numpyro.plate("view", len(views)):
        raw = numpyro.sample("rotation", dist.Normal(np.array([0, 0, 0, 4.0])).to_event(1))
        x, y, z, w = (raw / jnp.linalg.norm(raw, axis=-1, keepdims=True)).T
        first = jnp.stack([1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)], -1)
        second = jnp.stack([2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)], -1)
        observe_points(views, shape @ numpyro.deterministic("camera", jnp.stack([first, second], 1)).mT, 0.3)


def turntable(views):
    """The camera turns about the vertical axis, and its position is known."""
    shape = sample_shape(views)
    with numpyro.plate("view", len(views)):
        angle = numpyro.sample("angle", dist.Normal(0.3, 0.5))
        first = jnp.stack([jnp.cos(angle), 0 * angle, jnp.sin(angle)], -1)
        camera = numpyro.deterministic("camera", jnp.stack([first, 0 * first + np.eye(3)[1]], 1))
        numpyro.sample("views", dist.Normal(shape @ camera.mT, 0.3).to_event(2), obs=views)


def estimate_by_tempering(model, views, particle_count=512):
    """Return log P(`views`) and its error from prior draws, without collapsing or a proposal."""
    program, rng = check_program(model, views.shape[1]), np.random.default_rng(1)
    log_values = extend_population(program, from_prior(program, 16, particle_count, rng), views, rng, 0)[
        0
    ].log_evidence
    value = logsumexp(log_values) - np.log(16)
    return value, np.exp(log_values - value).std() / np.sqrt(15)


def fit_observer(program, objects, tol, **parameters):
    """Return an observer of `objects`, a list of arrays of views. An object may have no views."""
    classes = np.arange(len(objects))
    labels = np.repeat(classes, [len(views) for views in objects])
    observer = bv.BayesObserver(program, tol=tol, **parameters)
    return observer.partial_fit(np.concatenate(objects), labels, classes=classes)


def get_evidence(observer):
    return observer.log_evidence_, observer.log_evidence_error_


def score_targets(observer, targets):
    return observer.log_likelihood(targets, return_error=True)


def assert_within_error(estimate, expected, expected_error=0.0, max_error=0.15):
    """Assert agreement within four standard errors, which must not exceed `max_error`."""
    value, error = estimate
    combined_error = np.hypot(error, expected_error)
    assert combined_error.max() <= max_error
    np.testing.assert_array_less(np.abs(value - expected), 4 * combined_error + 1e-9)
