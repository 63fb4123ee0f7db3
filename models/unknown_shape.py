"""P(M | T): the shape and the poses are both latent."""

from collections.abc import Sequence

import numpyro
import numpyro.distributions as dist
from jax import Array

from bayesview.models.known_shape import known_shape


def unknown_shape(
    noise: float | Array,
    scale: float,
    views: Array | None = None,
    *,
    num_views: int = 3,
    num_points: int = 8,
    known_position: bool = False,
    correspondence: Sequence[str] = ("known",),
) -> None:
    """Model orthographic views of a shape whose coordinates are independent N(0, scale^2).

    It has the sites of `known_shape`, and the latent site `shape` (k, 3).

    Parameters
    ----------
    noise
        The standard deviation of an image coordinate: a scalar, or one value per view (r,).
    scale
        The prior standard deviation of a coordinate of the shape.
    views
        The views (r, k, 2) to condition on, or None to sample them.
    num_views, num_points
        The sizes r and k when `views` is None.
    known_position
        Whether image positions are known. If not, only the k - 1 contrasts of a view are observed.
    correspondence
        "known", "reversal" or "unknown": one value, or one per view. The last two add the site `order`.

    Examples
    --------
    >>> from numpyro import handlers
    >>> from bayesview import models
    >>> with handlers.trace() as sites, handlers.seed(rng_seed=0):
    ...     models.unknown_shape(noise=0.1, scale=1.0)
    >>> sites["shape"]["value"].shape, sites["views"]["value"].shape
    ((8, 3), (3, 8, 2))
    """
    num_points = num_points if views is None else views.shape[1]
    shape = numpyro.sample("shape", dist.Normal(0, scale).expand([num_points, 3]).to_event(2))
    known_shape(
        shape, noise, views, num_views=num_views, known_position=known_position, correspondence=correspondence
    )
