"""The richer worlds: shape priors, sizes, preferred directions, missing points and outliers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from bayesview.backend.types import Tensor
from bayesview.density.outliers import EXTRA_NOISE_SPREAD, UNUSUAL_SIZE_VARIANCE
from bayesview.geometry.rotations import concentrate_cameras, quaternion_to_camera
from bayesview.models.visible import SeenPoints


def landmarks(
    noise: Array,
    mean: Tensor,
    spread: Tensor,
    modes: Tensor,
    views: Array | None = None,
    *,
    known_position: bool,
    size_spread: float,
    concentration: float,
    direction: Tensor,
    is_target: Tensor,
    outliers: float,
    strays: Tensor,
    extra_noise: float,
) -> None:
    """Model views in a richer world. `World.model` calls this with the world's settings.

    The latent sites are `shape`, `quaternion`, and any that the settings need. It observes `views`.

    Parameters
    ----------
    noise
        The standard deviation (r, k) of the image coordinates of each point of each view.
    mean, spread, modes
        The shape's prior: its mean (k, 3), each point's standard deviation (k,), and modes (q, k, 3) whose
        coefficients are standard normal.
    views
        The views (r, k, 2) to condition on, with NaN for missing points, or None to sample them.
    known_position
        Whether image positions are known. If not, only the k - 1 contrasts of a view are observed.
    size_spread
        The standard deviation of a view's log size.
    concentration, direction
        The von Mises-Fisher prior of the viewing direction. A `concentration` of 0 makes it uniform.
    is_target
        Which views (r,) are targets. Only those have `outliers` and `extra_noise`.
    outliers
        The probability of each kind of outlier: in the direction, in the size and in one point.
    strays
        The equally likely standard deviations of an outlier point's error.
    extra_noise
        The median of a target's additional, log-normal noise.

    Examples
    --------
    >>> from numpyro import handlers
    >>> import bayesview as bv
    >>> with handlers.trace() as sites, handlers.seed(rng_seed=0):
    ...     bv.World(noise=0.1, scale=1.0, size_spread=0.2).model(num_views=3, num_points=8)
    >>> sites["log_size"]["value"].shape
    (3,)
    """
    view_count, num_points = noise.shape
    if len(modes):
        coefficients = numpyro.sample("modes", dist.Normal().expand([len(modes)]).to_event(1))
        mean = mean + jnp.tensordot(coefficients, modes, 1)
    shape = numpyro.sample("shape", dist.Normal(mean, jnp.asarray(spread)[:, None]).to_event(2))
    outlier_probability = outliers * np.asarray(is_target)
    has_outliers = bool(outlier_probability.any())

    def sample_indicator(name: str) -> Tensor:
        if not has_outliers:
            return np.zeros(view_count)
        return numpyro.sample(name, dist.Bernoulli(outlier_probability))

    with numpyro.plate("view", view_count):
        cameras = quaternion_to_camera(numpyro.sample("quaternion", dist.Normal().expand([4]).to_event(1)))
        if concentration:
            unit_direction = np.divide(direction, np.linalg.norm(direction))
            concentrated = concentrate_cameras(cameras, unit_direction, concentration)
            cameras = jnp.where(sample_indicator("unusual_direction")[:, None, None], cameras, concentrated)
        projection = shape @ numpyro.deterministic("camera", cameras).mT
        if size_spread:
            log_size_sd = jnp.sqrt(size_spread**2 + UNUSUAL_SIZE_VARIANCE * sample_indicator("unusual_size"))
            projection *= jnp.exp(numpyro.sample("log_size", dist.Normal(0, log_size_sd)))[:, None, None]
        variance = noise**2
        if extra_noise and np.any(is_target):
            extra_sd = numpyro.sample("extra_noise", dist.LogNormal(np.log(extra_noise), EXTRA_NOISE_SPREAD))
            variance += (is_target * extra_sd**2)[:, None]
        if has_outliers:
            point = numpyro.sample("stray_point", dist.DiscreteUniform(0, num_points - 1))
            level = numpyro.sample("stray_level", dist.DiscreteUniform(0, len(strays) - 1))
            outlier_variance = sample_indicator("stray") * jnp.asarray(strays)[level] ** 2
            variance += outlier_variance[:, None] * jax.nn.one_hot(point, num_points)
        numpyro.sample("views", SeenPoints(projection, jnp.sqrt(variance), known_position), obs=views)
