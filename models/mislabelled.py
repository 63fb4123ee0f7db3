"""Views in which some points have the wrong label, and so are outliers."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from bayesview.models.poses import uniform_cameras


def mislabelled(
    noise: float,
    scale: float,
    share: float,
    views: Array | None = None,
    *,
    spread: float | None = None,
    likelihood_power: float | Array = 1.0,
    num_views: int = 3,
    num_points: int = 8,
) -> None:
    """Model orthographic views of a Gaussian shape in which any point may be an outlier.

    Integrating out the image position would need a sum over all subsets of outliers, so it stays latent, as
    the site `offset`: the centroid of the visible points minus that of their true positions. The mixture
    already gives `offset` its density. Its prior is only a proposal, which the likelihood cancels.
    The site `stray_probability` (r, k) is each point's probability of being an outlier, given the latents.

    Parameters
    ----------
    noise
        The standard deviation of an inlier's image coordinates.
    scale
        The prior standard deviation of a coordinate of the shape.
    share
        The probability that a point is an outlier. With 0 this is `unknown_shape`.
    views
        The views (r, k, 2) to condition on, with NaN for missing points, or None to sample them.
    spread
        The standard deviation of an outlier about the object's centroid. The default is `2 * scale`.
    likelihood_power
        Set by the sampler. A value below 1 adds noise to every point, up to a constant factor. Under a plain
        power of the likelihood every point would start as an outlier, with no gradient toward the inliers.
    num_views, num_points
        The sizes r and k when `views` is None.

    Examples
    --------
    >>> from numpyro import handlers
    >>> from bayesview import models
    >>> with handlers.trace() as sites, handlers.seed(rng_seed=0):
    ...     models.mislabelled(noise=0.1, scale=1.0, share=0.05)
    >>> sites["views"]["value"].shape
    (3, 8, 2)
    """
    if views is not None:
        num_views, num_points, _ = views.shape
    spread, power = 2 * scale if spread is None else spread, likelihood_power
    shape = numpyro.sample("shape", dist.Normal(0, scale).expand([num_points, 3]).to_event(2))
    with numpyro.plate("view", num_views):
        projection = (shape - shape.mean(0)) @ uniform_cameras().mT
        if views is None:
            is_outlier = numpyro.sample("stray", dist.Bernoulli(share).expand([num_points, 1]).to_event(2))
            points = dist.Normal(jnp.where(is_outlier, 0, projection), jnp.where(is_outlier, spread, noise))
            observed = numpyro.sample("points", points.to_event(2))
            numpyro.deterministic("views", observed - observed.mean(-2, keepdims=True))
            return
        is_visible = ~jnp.isnan(views).any(-1)
        visible_count = jnp.maximum(is_visible.sum(-1), 1)
        offset_sd = jnp.sqrt((noise**2 + scale**2 + spread**2) / visible_count)
        offset_prior = dist.Normal(jnp.zeros(2), offset_sd[:, None]).to_event(1)
        offset = numpyro.sample("offset", offset_prior)
        residuals = jnp.where(is_visible[..., None], views - projection, 0)
        residuals += (offset - residuals.sum(-2) / visible_count[:, None])[:, None]
        log_inlier = jnp.log1p(-share) + _compute_log_gaussian(residuals, noise**2, power)
        outlier_variance = noise**2 + power * (spread**2 - noise**2)
        log_outlier = jnp.log(share) + _compute_log_gaussian(projection + residuals, outlier_variance, power)
        log_mixture = jnp.logaddexp(log_inlier, log_outlier)
        outlier_probability = jnp.where(is_visible, jnp.exp(log_outlier - log_mixture), share)
        numpyro.deterministic("stray_probability", outlier_probability)
        # `visible_count` is the Jacobian from the points to their orthonormal contrasts and their centroid.
        log_density = (is_visible * log_mixture).sum(-1) + jnp.log(visible_count)
        log_density -= power * offset_prior.log_prob(offset)
        numpyro.factor("contrasts", jnp.where(is_visible.any(-1), log_density, 0))


def _compute_log_gaussian(points: Array, variance: float | Array, power: float | Array) -> Array:
    """Return log(N(`points`; 0, `variance` / `power`) / `power`) for `points` (..., 2)."""
    return -jnp.log(2 * jnp.pi * variance) - power * (points**2).sum(-1) / (2 * variance)
