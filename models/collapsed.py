"""The model of `unknown_shape` with the shape integrated out, so that only poses are latent."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from bayesview.backend.types import Tensor
from bayesview.density.gram import compute_log_noise_density, compute_log_shape_integral, compute_statistics
from bayesview.geometry.points import get_contrast_matrix
from bayesview.models.poses import uniform_cameras


class CollapsedViews(dist.Distribution):
    """The contrasts (r, `num_rows`, 2) of one Gaussian shape under `cameras` (r, 2, 3), with `noise` (r,)."""

    support = dist.constraints.independent(dist.constraints.real, 3)
    pytree_data_fields = ("cameras", "noise", "scale")

    def __init__(self, cameras: Array, noise: Array, scale: float, num_rows: int) -> None:
        self.cameras, self.noise, self.scale = cameras, noise, scale
        super().__init__(event_shape=(len(cameras), num_rows, 2))

    def sample(self, key: Tensor, sample_shape: tuple[int, ...] = ()) -> Array:
        """Sample a shape, project it and add noise."""
        shape_key, noise_key = jax.random.split(key)
        shape = self.scale * jax.random.normal(shape_key, (*sample_shape, 1, self.event_shape[1], 3))
        noise = self.noise[:, None, None] * jax.random.normal(noise_key, self.shape(sample_shape))
        return shape @ self.cameras.mT + noise

    def log_prob(self, value: Tensor, intermediates: object = None) -> Array:
        """Return the normalized log density of the contrasts `value`."""
        views, num_rows = value / self.noise[:, None, None], self.event_shape[1]
        information, precision = compute_statistics(views, self.scale / self.noise, self.cameras)
        scatter = jnp.moveaxis(information.mT @ information, (-2, -1), (0, 1))
        integral = compute_log_shape_integral(scatter, precision, num_rows)
        return integral + compute_log_noise_density(views) - 2 * num_rows * jnp.log(self.noise).sum()


def collapsed(
    noise: float | Array,
    scale: float,
    views: Array | None = None,
    *,
    num_views: int = 3,
    num_points: int = 8,
    known_position: bool = False,
) -> None:
    """Model views of one unknown shape, with the shape integrated out. Use float64 at low noise.

    The latent site is `quaternion` and the observed one `contrasts`. It also records `camera` and `views`.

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

    Examples
    --------
    >>> from numpyro import handlers
    >>> from bayesview import models
    >>> with handlers.trace() as sites, handlers.seed(rng_seed=0):
    ...     models.collapsed(noise=0.1, scale=1.0)
    >>> "shape" in sites, sites["contrasts"]["value"].shape
    (False, (3, 7, 2))
    """
    if views is not None:
        num_views, num_points, _ = views.shape
    contrasts = jnp.array(get_contrast_matrix(num_points, known_position).copy())
    with numpyro.plate("view", num_views):
        cameras = uniform_cameras()
    observed = numpyro.sample(
        "contrasts",
        CollapsedViews(cameras, jnp.broadcast_to(noise, num_views), scale, len(contrasts)),
        obs=None if views is None else contrasts @ views,
    )
    numpyro.deterministic("views", contrasts.T @ observed)
