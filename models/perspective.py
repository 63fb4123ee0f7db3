"""Views under perspective projection."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from bayesview.models.poses import uniform_cameras
from bayesview.models.visible import SeenPoints

MAX_MAGNIFICATION = 10.0
"""The limit on a point's magnification: a Gaussian shape can extend behind the pinhole."""


def perspective(
    noise: float,
    scale: float,
    distance: float,
    views: Array | None = None,
    *,
    num_views: int = 3,
    num_points: int = 8,
) -> None:
    """Model views of a Gaussian shape through a pinhole camera that is aimed at its centroid.

    The image has the shape's units at the centroid's depth, and an unknown translation. The latent sites are
    `shape` and `quaternion`, and the observed site is `views`.

    Parameters
    ----------
    noise
        The standard deviation of an image coordinate.
    scale
        The prior standard deviation of a coordinate of the shape.
    distance
        The distance from the pinhole to the centroid. At infinity this is `unknown_shape`.
    views
        The views (r, k, 2) to condition on, with NaN for missing points, or None to sample them.
    num_views, num_points
        The sizes r and k when `views` is None.

    Examples
    --------
    >>> from numpyro import handlers
    >>> from bayesview import models
    >>> with handlers.trace() as sites, handlers.seed(rng_seed=0):
    ...     models.perspective(noise=0.1, scale=1.0, distance=6.0)
    >>> sites["views"]["value"].shape
    (3, 8, 2)
    """
    if views is not None:
        num_views, num_points, _ = views.shape
    shape = numpyro.sample("shape", dist.Normal(0, scale).expand([num_points, 3]).to_event(2))
    shape = shape - shape.mean(0)
    with numpyro.plate("view", num_views):
        cameras = uniform_cameras()
        depth_toward_camera = shape @ jnp.cross(cameras[:, 0], cameras[:, 1])[..., None]
        relative_depth = jnp.maximum(1 - depth_toward_camera / distance, 1 / MAX_MAGNIFICATION)
        projection = shape @ cameras.mT / relative_depth
        numpyro.sample("views", SeenPoints(projection, noise), obs=views)
