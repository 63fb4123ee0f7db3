"""The NumPyro programs of the plain world: their densities and their draws."""

import jax
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.util import log_density
from scipy.stats import kstest, multivariate_normal, norm

import bayesview as bv
from bayesview.backend.compilation import compile_kernel
from bayesview.density.gram import compute_statistics
from bayesview.geometry.points import get_contrast_matrix
from bayesview.geometry.rotations import quaternion_to_camera


@pytest.mark.parametrize("known_position", [False, True])
@pytest.mark.parametrize("stored_noise", [None, 0.05])
def test_collapsed_density_marginalizes_shape(rng, known_position, stored_noise):
    # For any shape, p(T | A) = p(T, M | A) / p(M | T, A).
    world = bv.World(0.2, 1.5, stored_noise, known_position)
    views, quaternions, shape = (rng.standard_normal(size) for size in ((3, 5, 2), (3, 4), (5, 3)))
    noise = np.array([stored_noise or 0.2] * 2 + [0.2])

    @compile_kernel
    def evaluate_models(latents):
        plain, _ = log_density(world.model, (views,), {"num_targets": 1}, latents)
        collapsed, _ = log_density(
            bv.models.collapsed, (noise, 1.5, views), {"known_position": known_position}, latents
        )
        return plain, collapsed, quaternion_to_camera(latents["quaternion"])

    with jax.enable_x64(True):
        plain, collapsed, cameras = jax.device_get(
            evaluate_models({"quaternion": quaternions, "shape": shape})
        )
    contrasts = get_contrast_matrix(5, known_position)
    information, precision = compute_statistics(
        contrasts @ views / noise[:, None, None], 1.5 / noise, cameras
    )
    covariance = np.linalg.inv(precision)
    log_conditional = multivariate_normal(cov=1.5**2 * covariance).logpdf(
        contrasts @ shape - 1.5 * information @ covariance
    )
    log_centroid_prior = 0 if known_position else norm(0, 1.5).logpdf(shape.sum(0) / np.sqrt(5)).sum()
    assert float(collapsed) == pytest.approx(
        float(plain) - log_conditional.sum() - log_centroid_prior, abs=1e-7
    )


def test_simulated_views_are_projections_plus_noise():
    scene = bv.World(noise=0.2, scale=2.0, stored_noise=0).simulate(300, num_points=5, num_targets=2)
    shapes = scene.shapes - scene.shapes.mean(1, keepdims=True)
    np.testing.assert_allclose(scene.views, shapes[scene.labels] @ scene.cameras.mT, atol=1e-12)
    residuals = get_contrast_matrix(5) @ (
        scene.targets - shapes[scene.target_labels] @ scene.target_cameras.mT
    )
    assert kstest(residuals.ravel(), norm(0, 0.2).cdf).pvalue > 0.001
    assert kstest(scene.shapes.ravel(), norm(0, 2).cdf).pvalue > 0.001


def test_simulation_is_reproducible_and_prefix_stable(world):
    small, large = world.simulate(3, random_state=5), world.simulate(70, random_state=5)
    np.testing.assert_array_equal(small.targets, large.targets[: len(small.targets)])
    assert len(np.unique(large.shapes[:, 0, 0])) == 70
    assert not np.allclose(small.shapes, world.simulate(3, random_state=6).shapes)


def test_plain_and_collapsed_models_sample_same_distribution():
    def sample_inner_products(model, seed):
        predictive = Predictive(model, num_samples=3000, parallel=True)
        views = np.asarray(
            compile_kernel(lambda key: predictive(key, 0.3, 1.0)["views"])(jax.random.key(seed))
        )
        return (views[:, 0] * views[:, 1]).sum((1, 2))

    assert (
        kstest(
            sample_inner_products(bv.models.unknown_shape, 0), sample_inner_products(bv.models.collapsed, 1)
        ).pvalue
        > 0.001
    )


def test_nuts_recovers_pose_of_known_shape(scene):
    @compile_kernel
    def compute_mean_camera(key):
        mcmc = MCMC(NUTS(bv.models.known_shape), num_warmup=200, num_samples=200, progress_bar=False)
        mcmc.run(key, scene.shapes[0], 0.3, scene.views[:1])
        return mcmc.get_samples()["camera"].mean(0)[0]

    assert np.abs(compute_mean_camera(jax.random.key(0)) - scene.cameras[0]).max() < 0.5


def test_collapsed_gradient_is_finite_at_identity_poses(scene):
    def compute_log_joint(latents):
        return log_density(bv.models.collapsed, (0.3, 1.0, scene.views[:3]), {}, latents)[0]

    gradient = compile_kernel(jax.grad(compute_log_joint))({"quaternion": np.tile([1.0, 0, 0, 0], (3, 1))})
    assert np.isfinite(gradient["quaternion"]).all()


def test_model_of_incomplete_world_raises():
    with pytest.raises(ValueError, match="noise"):
        handlers.seed(bv.World().model, 0)()
