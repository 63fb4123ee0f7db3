"""Individuals of one species, which deform between views and between recordings."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from bayesview.backend.types import Tensor
from bayesview.density.outliers import UNUSUAL_SIZE_VARIANCE, ZOOM_PROBABILITY
from bayesview.geometry.points import get_contrast_matrix
from bayesview.geometry.rotations import concentrate_cameras, quaternion_to_camera


def population(
    means: Tensor,
    weights: Tensor,
    identity_modes: Tensor,
    session_modes: Tensor,
    posture_covariances: Tensor,
    views: Array | None = None,
    *,
    recordings: Tensor,
    is_target: Tensor,
    scale: float,
    concentration: float,
    is_two_sided: bool,
    degrees_of_freedom: float,
) -> None:
    """Model the views of one individual. `PopulationWorld.model` calls this with the world's settings.

    The latent sites are `identity`; `session` and `zoomed` for each recording; and `posture`, `precision`,
    `quaternion` and `log_size` for each view. A view's own deviation in shape is integrated out. It observes
    `contrasts`, the k - 1 orthonormal contrasts of the views, and records `shape`, `camera` and `views`.

    Parameters
    ----------
    means, weights
        The mean shape (postures, k, 3) and the probability of each posture.
    identity_modes, session_modes
        Square roots (3k + 1, modes) of the covariances between individuals and between recordings.
    posture_covariances
        The scale matrix (postures, 3k + 1, 3k + 1) of a view's own deviation.
    views
        The complete views (r, k, 2) to condition on, or None to sample them.
    recordings, is_target
        The index (r,) of each view's recording, and whether it is a target. A recording of targets may be
        zoomed, which adds 1 to the variance of its log size.
    scale, concentration, degrees_of_freedom
        As in `PopulationWorld`.
    is_two_sided
        Whether half of the views are from behind, which the site `reversed` marks.

    Examples
    --------
    >>> import numpy as np
    >>> from numpyro import handlers
    >>> import bayesview as bv
    >>> mean, unit = np.random.default_rng(0).standard_normal((1, 8, 3)), 0.001 * np.eye(25)
    >>> with handlers.trace() as sites, handlers.seed(rng_seed=0):
    ...     bv.PopulationWorld(mean, unit, unit, unit[None], np.ones(1)).model(num_views=3)
    >>> sites["views"]["value"].shape
    (3, 8, 2)
    """
    point_count, view_count = means.shape[1], len(recordings)
    contrast_matrix = get_contrast_matrix(point_count)

    def sample_deviation(name: str, modes: Tensor) -> Array:
        return numpyro.sample(name, dist.Normal().expand([modes.shape[1]]).to_event(1)) @ modes.T

    identity = sample_deviation("identity", identity_modes)
    shape = jnp.tensordot(weights, means, 1) + identity[:-1].reshape(3, -1).T
    numpyro.deterministic("shape", scale * jnp.exp(identity[-1]) * shape)
    target_counts = np.bincount(recordings, is_target)
    with numpyro.plate("recording", len(target_counts)):
        session = sample_deviation("session", session_modes)
        is_zoomed = numpyro.sample("zoomed", dist.Bernoulli(ZOOM_PROBABILITY * (target_counts > 0)))
        zoom = is_zoomed * numpyro.sample("zoom", dist.Normal(0, np.sqrt(UNUSUAL_SIZE_VARIANCE)))
    shared = identity + session.at[:, -1].add(zoom)[recordings]
    with numpyro.plate("view", view_count):
        posture = numpyro.sample("posture", dist.Categorical(jnp.asarray(weights)))
        precision = numpyro.sample("precision", dist.Gamma(degrees_of_freedom / 2, degrees_of_freedom / 2))
        cameras = quaternion_to_camera(numpyro.sample("quaternion", dist.Normal().expand([4]).to_event(1)))
        if concentration:
            cameras = concentrate_cameras(cameras, np.array([0, 0, 1.0]), concentration)
        if is_two_sided:
            is_reversed = numpyro.sample("reversed", dist.Bernoulli(0.5))
            cameras = jnp.where(is_reversed[:, None, None], cameras * np.array([-1, 1, -1]), cameras)
        numpyro.deterministic("camera", cameras)
        covariance = jnp.asarray(posture_covariances)[posture] / precision[:, None, None]
        log_size = numpyro.sample("log_size", dist.Normal(shared[:, -1], jnp.sqrt(covariance[:, -1, -1])))

        # The view's own deviation in shape, given that in size.
        slope = covariance[:, :-1, -1] / covariance[:, -1:, -1]
        mean = jnp.asarray(means)[posture].mT.reshape(view_count, -1) + shared[:, :-1]
        mean += slope * (log_size - shared[:, -1])[:, None]
        covariance = covariance[:, :-1, :-1] - slope[:, :, None] * covariance[:, -1:, :-1]
        design = jnp.einsum("r,ck,ria->rciak", scale * jnp.exp(log_size), contrast_matrix, cameras)
        design = design.reshape(view_count, -1, 3 * point_count)
        contrasts = numpyro.sample(
            "contrasts",
            dist.MultivariateNormal(jnp.einsum("rij,rj->ri", design, mean), design @ covariance @ design.mT),
            obs=None if views is None else (contrast_matrix @ views).reshape(view_count, -1),
        )
    numpyro.deterministic("views", contrast_matrix.T @ contrasts.reshape(view_count, -1, 2))
