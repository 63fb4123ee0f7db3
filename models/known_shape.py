"""V = R(M) + N: views of a given shape."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from bayesview.geometry.points import compute_contrasts, expand_contrasts
from bayesview.models.orders import sample_point_order
from bayesview.models.poses import uniform_cameras


def known_shape(
    shape: Array,
    noise: float | Array,
    views: Array | None = None,
    *,
    num_views: int = 1,
    known_position: bool = False,
    correspondence: Sequence[str] = ("known",),
) -> None:
    """Model orthographic views of a given shape in uniform poses.

    The latent site is `quaternion` and the observed one `contrasts`. It also records `camera` and `views`.

    Parameters
    ----------
    shape
        The points (k, 3).
    noise
        The standard deviation of an image coordinate: a scalar, or one value per view (r,).
    views
        The views (r, k, 2) to condition on, or None to sample them.
    num_views
        The number of views when `views` is None.
    known_position
        Whether image positions are known. If not, only the k - 1 contrasts of a view are observed.
    correspondence
        "known", "reversal" or "unknown": one value, or one per view. The last two add the site `order`.

    Examples
    --------
    >>> import numpy as np
    >>> from numpyro import handlers
    >>> from bayesview import models
    >>> with handlers.trace() as sites, handlers.seed(rng_seed=0):
    ...     models.known_shape(np.eye(8, 3), noise=0.1, num_views=3)
    >>> sites["views"]["value"].shape
    (3, 8, 2)
    """
    encode, decode = (jnp.asarray, jnp.asarray) if known_position else (compute_contrasts, expand_contrasts)
    with numpyro.plate("view", num_views if views is None else len(views)):
        projection = encode(sample_point_order(shape, correspondence)) @ uniform_cameras().mT
        observed = numpyro.sample(
            "contrasts",
            dist.Normal(projection, jnp.reshape(noise, (-1, 1, 1))).to_event(2),
            obs=None if views is None else encode(jnp.asarray(views)),
        )
        numpyro.deterministic("views", decode(observed))
