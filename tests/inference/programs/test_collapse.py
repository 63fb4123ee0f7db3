"""Programs whose shape integrates out are recognized, and give the values of methods that do not collapse."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from program_examples import (
    assert_within_error,
    concentrated_quaternions,
    estimate_by_tempering,
    fit_observer,
    flattened,
    get_evidence,
    latent_noise,
    observe_points,
    sample_shape,
    score_targets,
    turntable,
)
from scipy.special import logsumexp
from scipy.stats import norm

import bayesview as bv
from bayesview.inference.programs.contract import check_program
from bayesview.inference.programs.structure import Linearity, analyze_program

PERSPECTIVE = partial(bv.models.perspective, noise=0.2, scale=1.0, distance=4.0)


def build_program(prior=dist.Normal, transform=lambda shape: shape, noise=lambda shape: 0.3):
    def program(views):
        shape = numpyro.sample("shape", prior(0, 1).expand([views.shape[1], 3]).to_event(2))
        with numpyro.plate("view", len(views)):
            observe_points(views, transform(shape) @ bv.models.uniform_cameras().mT, noise(shape))

    return program


def correlated_points(views):
    steps = sample_shape(views)
    with numpyro.plate("view", len(views)):
        observe_points(views, jnp.cumsum(steps, 0) @ bv.models.uniform_cameras().mT, 0.4)


def find_structure(program):
    return analyze_program(check_program(program, 5), np.random.default_rng(0).standard_normal((5, 2)))


@pytest.mark.parametrize(
    ("program", "linearity", "is_separable", "rotation_count", "has_mirror"),
    [
        (partial(flattened, spread=(1, 0.2, 1)), Linearity.EXACT, True, 1, True),
        (concentrated_quaternions, Linearity.EXACT, True, 0, False),
        (correlated_points, Linearity.EXACT, False, 3, True),
        (PERSPECTIVE, Linearity.APPROXIMATE, True, 3, False),
    ],
)
def test_structure_is_recognized(program, linearity, is_separable, rotation_count, has_mirror):
    structure = find_structure(program)
    assert structure.rotation
    assert (structure.linearity, structure.is_separable) == (linearity, is_separable)
    assert (structure.symmetry.rotation_count, structure.symmetry.has_mirror) == (rotation_count, has_mirror)


@pytest.mark.parametrize(
    "program",
    [
        build_program(prior=dist.Laplace),
        build_program(transform=jnp.abs),
        pytest.param(build_program(transform=lambda shape: shape + shape**3), marks=pytest.mark.slow),
        pytest.param(build_program(noise=lambda shape: 0.1 + 0.1 * shape.std()), marks=pytest.mark.slow),
        pytest.param(partial(bv.models.mislabelled, 0.3, 1.0, 0.001), marks=pytest.mark.slow),
    ],
)
def test_non_gaussian_program_is_not_collapsed(program):
    assert find_structure(program).linearity is Linearity.NONE


def integrate_turntable(views):
    """Return log P(`views`) for up to three views, on a grid of angles."""
    grid, view_count = np.linspace(-2.7, 3.3, 61), len(views)
    angles = np.stack(np.meshgrid(*[grid] * view_count), -1).reshape(-1, view_count)

    def compute_log_density(covariance, columns):
        quadratic = np.einsum("...ij,ij", np.linalg.inv(covariance), columns @ columns.T)
        return -(columns.shape[1] * np.linalg.slogdet(2 * np.pi * covariance)[1] + quadratic) / 2

    horizontal = compute_log_density(
        np.cos(angles[:, None] - angles[..., None]) + 0.09 * np.eye(view_count), views[..., 0]
    )
    log_weights = (norm.logpdf(angles, 0.3, 0.5) + np.log(0.1)).sum(1)
    return logsumexp(horizontal + log_weights) + compute_log_density(
        1 + 0.09 * np.eye(view_count), views[..., 1]
    )


def test_turntable_matches_quadrature():
    scene = bv.simulate_program(turntable, 2, num_points=5, num_views=2, num_targets=1)
    objects = scene.views.reshape(2, 2, 5, 2)
    observer, stored = fit_observer(turntable, objects, 0.02), list(map(integrate_turntable, objects))
    joint = [
        [integrate_turntable(np.r_[views, target[None]]) for views in objects] for target in scene.targets
    ]
    assert_within_error(get_evidence(observer), stored, max_error=0.02)
    estimate = observer.estimate_log_likelihood(scene.targets)
    assert (estimate.method == "mixture").all()
    assert_within_error((estimate.value, estimate.error), np.subtract(joint, stored), max_error=0.02)
    assert score_targets(observer, scene.targets[1:])[0].tolist() == estimate.value[1:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize("program", [flattened, concentrated_quaternions, correlated_points, PERSPECTIVE])
def test_collapsed_evidence_matches_tempering(program, has_missing):
    scene = bv.simulate_program(program, 2, num_points=5, num_views=3, num_targets=0)
    objects = np.stack([scene.views[:3], scene.views[1:4]])  # The second has a view of another object.
    objects[:, 1, 2] = np.nan if has_missing else objects[:, 1, 2]
    observer = fit_observer(program, objects, 0.05)
    assert all(one.collapsed_evidence for one in observer._gallery._get_route(1).scorer.objects)
    assert_within_error(
        get_evidence(observer), *np.transpose([estimate_by_tempering(program, x) for x in objects])
    )


@pytest.mark.slow
def test_latent_noise_matches_quadrature_over_plain_worlds():
    """Tempering is too noisy here to be the reference: the noise and the shape form a funnel."""
    scene = bv.simulate_program(latent_noise, 2, num_points=5, num_views=3, num_targets=0)
    objects, scores = np.stack([scene.views[:3], scene.views[1:4]]), np.arange(-4, 4.1, 0.5)
    values, errors = np.moveaxis(
        [get_evidence(fit_observer(bv.World(0.3 * np.exp(x / 2), 1.0), objects, 0.04)) for x in scores], 1, 0
    )
    expected = logsumexp(values + np.log(0.5 * norm.pdf(scores))[:, None], 0)
    assert_within_error(
        get_evidence(fit_observer(latent_noise, objects, 0.05)), expected, errors.mean(0), 0.05
    )
