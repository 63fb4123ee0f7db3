"""Expectation-maximization updates of a world's settings, under the Gaussians of `laplace`.

    new variance = sum of squared posterior means / degrees of freedom that the views determine

That is MacKay's update. It has the fixed point of EM, and converges fast even if the views determine little.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.linalg import block_diag

from bayesview.backend.types import BoolArray, FloatArray
from bayesview.density.latents import KNOWN_DIRECTION_WEIGHT, compute_log_direction_prior, extract_sizes
from bayesview.geometry.points import center_points
from bayesview.inference import tuning
from bayesview.inference.beliefs import extract_directions
from bayesview.inference.learning.laplace import LaplaceFit
from bayesview.world import ShapePrior, World


class WorldFit(NamedTuple):
    """A candidate world and its fit to a sample of views."""

    template: World  # The user's world, with None for the settings to learn.
    world: World
    views: FloatArray  # (objects, r, k, 2), padded with NaN
    fit: LaplaceFit
    log_evidence: float

    @property
    def view_mask(self) -> BoolArray:
        """Which views (objects, r) are not padding."""
        return np.any(~np.isnan(self.views[..., 0]), axis=-1)

    @property
    def prior(self) -> ShapePrior:
        """The shape prior of `world`."""
        return self.world.get_shape_prior(self.views.shape[2])

    @property
    def noise(self) -> float:
        """The noise of `world`."""
        return self.world.require("noise")

    @property
    def scale(self) -> float:
        """The scale of `world`."""
        return self.world.require("scale")


Settings: TypeAlias = dict[str, Any]
"""Keyword arguments of `World`, and optionally a `size_gauge` by which to divide the views' sizes."""

Update: TypeAlias = Callable[[WorldFit], Settings]


def update_noise(state: WorldFit) -> Settings:
    """Update `noise`."""
    ratio = state.fit.squares.sum() / max(state.fit.degrees_of_freedom.sum(), 1e-9)
    return {"noise": state.template.noise or max(state.noise * np.sqrt(ratio), tuning.EM_MIN_NOISE)}


def update_point_noise(state: WorldFit) -> Settings:
    """Update `point_noise`, and set `noise` to that of the median point."""
    counts, prior_count = state.fit.degrees_of_freedom.sum((0, 1)), tuning.EM_POINT_NOISE_PRIOR_COUNT
    squares = state.fit.squares.sum((0, 1)) * (np.array(state.world.point_noise) * state.noise) ** 2
    median_variance = np.median(((squares + 1e-30) / (counts + 1e-30))[counts >= np.median(counts)])
    point_noise = np.sqrt((squares + prior_count * median_variance) / (counts + prior_count))
    noise = state.template.noise or max(np.median(point_noise), tuning.EM_MIN_NOISE)
    return {"noise": noise, "point_noise": point_noise / np.median(point_noise)}


def update_scale(state: WorldFit) -> Settings:
    """Update `scale`, unless it is fixed or a learned shape prior absorbs it."""
    world, fit, prior, gain = state.world, state.fit, state.prior, state.scale / state.noise
    has_learned_prior = state.template.shape_prior is None and isinstance(world.shape_prior, ShapePrior)
    if state.template.scale or has_learned_prior:
        return {}
    # The geometric mean of the views' sizes is 1 by definition.
    gauge = np.exp(np.log(extract_sizes(fit.cameras))[state.view_mask].mean())
    max_ratio = tuning.EM_MAX_SCALE_RATIO
    if prior.mean.any():
        shapes, mean = center_points(fit.shape.mT), center_points(gain * prior.mean)
        ratio = 1.0 if world.size_spread else (shapes * mean).sum((1, 2)).mean() / (mean**2).sum()
        # Over-relaxation undoes the shrinkage of the shapes toward the prior mean.
        shrinkage = min(1 + 1 / (gain * prior.spread) ** 2 / fit.cameras.shape[1], tuning.EM_MAX_SHRINKAGE)
        ratio = max(ratio, 1 / max_ratio) ** shrinkage**tuning.EM_RELAXATION_EXPONENT
    else:
        squares = (fit.shape**2).sum() + (fit.loadings**2).sum() + np.einsum("naak->", fit.point_covariances)
        ratio = np.sqrt(squares / fit.shape.size) / (gain * prior.size)
    ratio = float(np.clip(ratio, 1 / max_ratio, max_ratio))
    return {"scale": state.scale * ratio * gauge, "size_gauge": gauge}


def update_size_spread(state: WorldFit) -> Settings:
    """Update `size_spread`, if it is learned and sizes vary."""
    if state.template.size_spread is not None or not state.world.size_spread:
        return {}
    log_sizes = np.log(extract_sizes(state.fit.cameras))[state.view_mask]
    count = (1 - state.fit.log_size_variances[state.view_mask] / state.world.size_spread**2).sum()
    squares = ((log_sizes - log_sizes.mean() * (state.template.scale is None)) ** 2).sum()
    return {"size_spread": float(np.clip(np.sqrt(squares / max(count, 1e-3)), *tuning.EM_SIZE_SPREAD_RANGE))}


def update_direction(state: WorldFit) -> Settings:
    """Update `direction`, and `concentration` by a grid search."""
    mask, fit = state.view_mask, state.fit
    counts, sums = mask.sum(1), (extract_directions(fit.cameras) * mask[..., None]).sum(1).T
    # The uncertainty of the directions shortens the expectation of their sum.
    shortening = (np.minimum(fit.direction_variances, tuning.EM_MAX_DIRECTION_VARIANCE) * mask).sum(1) / 2
    direction, prior_sum = np.array([0.0, 0, 1]), np.zeros((3, 1))
    if state.prior.is_isotropic:
        shortening *= 1 - 1 / counts
    else:
        direction = sums.sum(1) / (np.linalg.norm(sums.sum(1)) + 1e-300)
        prior_sum = KNOWN_DIRECTION_WEIGHT * direction[:, None]
    sums = sums * np.maximum(1 - shortening / (np.linalg.norm(sums, axis=0) + 1e-9), 0)
    grid = np.geomspace(*tuning.EM_CONCENTRATION_GRID)
    scores = compute_log_direction_prior(grid[:, None], prior_sum, sums, counts).sum(1)
    # Single views under an isotropic prior give a flat score. Rounding then selects the least value.
    return {"concentration": grid[np.round(scores, 6).argmax()], "direction": direction}


def update_population_prior(state: WorldFit) -> Settings:
    """Update a `shape_prior` that has a mean."""
    (deviations, posterior_sum), covariance = _compute_shape_moments(state), state.prior.covariance
    count = len(deviations)
    explained = count * covariance - posterior_sum
    # Generalized least squares. The ridge fixes the position and orientation of the mean.
    shift = np.linalg.solve(explained + tuning.EM_MEAN_RIDGE * count * covariance, deviations.sum(0))
    deviations = deviations - explained @ shift / count
    scatter = deviations.T @ deviations * count / (count - 1)
    ratio = np.trace(np.linalg.solve(covariance, scatter)) / np.trace(np.linalg.solve(covariance, explained))
    moments = (scatter + np.clip(ratio, *tuning.EM_COVARIANCE_RATIO_RANGE) * posterior_sum) / count
    return _fit_prior(state, state.prior.mean + (covariance @ shift).reshape(-1, 3), moments, count - 1)


def update_correlated_prior(state: WorldFit) -> Settings:
    """Update an isotropic `shape_prior` with a zero mean and correlated points."""
    (deviations, posterior_sum), size = _compute_shape_moments(state), state.views.shape[2]
    moments = np.einsum("iaja->ij", (deviations.T @ deviations + posterior_sum).reshape(size, 3, size, 3))
    if not state.template.known_position:
        # The centroid is unobserved, so it gets the median variance of the contrasts.
        moments = center_points(center_points(moments).T)
        moments += np.linalg.eigvalsh(moments)[size // 2] / size
    moments /= moments.diagonal().mean()  # The world's scale holds the size.
    return _fit_prior(state, np.zeros((size, 3)), moments, 3 * len(deviations))


def _compute_shape_moments(state: WorldFit) -> tuple[FloatArray, FloatArray]:
    """Return the shapes minus the prior mean (objects, 3k), and the sum of their posterior covariances."""
    fit, unit = state.fit, state.noise / state.scale
    loadings = fit.loadings.transpose(0, 2, 3, 1).reshape(-1, fit.shape[0].size)
    covariance = loadings.T @ loadings + block_diag(*fit.point_covariances.sum(0).transpose(2, 0, 1))
    return (unit * fit.shape.mT - state.prior.mean).reshape(len(fit.shape), -1), unit**2 * covariance


def _fit_prior(state: WorldFit, mean: FloatArray, moments: FloatArray, count: int) -> Settings:
    """Fit a prior to `moments`, with no variance below the sampling variance of its `mean`."""
    min_variance = float((state.noise / state.scale) ** 2 / len(state.views))
    return {"shape_prior": ShapePrior.from_moments(mean, moments, count, min_variance)}
