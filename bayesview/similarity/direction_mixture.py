"""Gaussian mixtures over a vector x and a unit direction u, for adaptive importance sampling.

    q(x, u) = sum_c weight_c * integral of N((x, r u); mean_c, covariance_c) r^(n - 1) dr

A *point* is the concatenation of x and u, and n is the length of u. A draw is a Gaussian one whose last n
coordinates are then normalized, so the density integrates the Gaussian along a ray.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from bayesview.backend.types import FloatArray
from bayesview.inference.weights import compute_effective_size

_MAX_COMPONENTS = 12  # Enough for the two mirror modes of a pose, each a ring or a curved ridge.
_DRAWS_PER_DIMENSION = 6  # The effective draws that a component needs, for each dimension of its covariance.
_EM_STEPS = 8  # The components are seeded apart, and the next round corrects a rough fit.
_INFLATION = 1.15  # Of fitted covariances, since a proposal that is too narrow has heavy-tailed weights.


class DirectionMixture(NamedTuple):
    """A mixture whose points end in a unit vector of length `direction_size`."""

    weight: FloatArray  # (components,), summing to 1
    mean: FloatArray  # (components, size)
    covariance: FloatArray  # (components, size, size)
    direction_size: int

    def draw_points(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Return `count` points, with each component's share stratified."""
        source = np.searchsorted(np.cumsum(self.weight)[:-1], (np.arange(count) + rng.random()) / count)
        points, factors = (
            rng.standard_normal((count, self.mean.shape[1])),
            np.linalg.cholesky(self.covariance),
        )
        for index, factor in enumerate(factors):
            points[source == index] = self.mean[index] + points[source == index] @ factor.T
        directions = points[:, -self.direction_size :]
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        return points

    def compute_log_density(self, points: FloatArray) -> FloatArray:
        """Return the log density of `points`, with respect to volume in x and to area on the sphere."""
        whitening, size = np.linalg.inv(np.linalg.cholesky(self.covariance)), self.direction_size
        ray = points[:, -size:] @ whitening[..., -size:].mT
        origin = points[:, :-size] @ whitening[..., :-size].mT - self.mean[:, None] @ whitening.mT
        length = np.linalg.norm(ray, axis=-1)
        nearest = -(origin * ray).sum(-1) / length
        miss = ((origin + (nearest / length)[..., None] * ray) ** 2).sum(-1)
        log_integrals = _integrate_ray(nearest, size) - size * np.log(length) - miss / 2
        log_scales = np.log(np.diagonal(whitening, axis1=1, axis2=2) / np.sqrt(2 * np.pi)).sum(1)
        return logsumexp(log_integrals + (log_scales + np.log(self.weight))[:, None], 0)

    def blend(self, other: "DirectionMixture", share: float) -> "DirectionMixture":
        """Return the mixture that draws from `other` with the probability `share`."""
        weight = np.append((1 - share) * self.weight, share * other.weight)
        mean, covariance = (np.concatenate(pair) for pair in zip(self[1:3], other[1:3], strict=True))
        return DirectionMixture(weight, mean, covariance, self.direction_size)


def fit_mixture(
    points: FloatArray, weights: FloatArray, direction_size: int, rng: np.random.Generator
) -> DirectionMixture:
    """Fit `points` with normalized `weights` by EM, with as many components as they can support."""
    size, is_used = points.shape[1], weights > 1e-4 * weights.mean()
    points, weights = points[is_used], weights[is_used] / weights[is_used].sum()
    count = int(np.clip(compute_effective_size(weights) / (_DRAWS_PER_DIMENSION * size), 1, _MAX_COMPONENTS))
    distances = np.ones((1, len(points)))
    for _ in range(count):  # The seeding of k-means++.
        odds = weights * (distances[1:].min(0) + 1e-30 if len(distances) > 1 else 1)
        center = points[rng.choice(len(points), p=odds / odds.sum())]
        distances = np.vstack([distances, ((points - center) ** 2).sum(1)])
    shares = 1.0 * (distances[1:].argmin(0) == np.arange(count)[:, None])
    for _ in range(_EM_STEPS if count > 1 else 1):
        shares = shares[shares @ weights > 1e-6] * weights
        mass = shares.sum(1)
        shares /= mass[:, None]
        deviations = points - (mean := shares @ points)[:, None]
        covariance = (deviations * shares[..., None]).mT @ deviations
        # A component with few draws borrows the pooled covariance. The ridge keeps a sphere of n = 1 regular.
        trust = 1 / (1 + size * (shares**2).sum(1))[:, None, None]
        pooled = np.tensordot(mass, covariance, 1)
        covariance = trust * covariance + (1 - trust) * pooled
        covariance += (1e-3 * np.trace(pooled) / size + 1e-14) * np.eye(size)
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        log_scales = np.log(mass)
        log_scales += np.log(np.diagonal(whitening, axis1=1, axis2=2)).sum(1)
        shares = softmax(log_scales[:, None] - ((deviations @ whitening.mT) ** 2).sum(-1) / 2, 0)
    return DirectionMixture(mass / mass.sum(), mean, _INFLATION * covariance, direction_size)


def _integrate_ray(nearest: FloatArray, size: int) -> FloatArray:
    """Return the log of the integral of r^(`size` - 1) exp(-(r - `nearest`)^2 / 2) over r > 0."""
    return np.interp(np.arcsinh(nearest), *_tabulate_ray_integral(size)) - np.minimum(nearest, 0) ** 2 / 2


@cache
def _tabulate_ray_integral(size: int) -> tuple[FloatArray, FloatArray]:
    """Tabulate `_integrate_ray` less its quadratic term, by the trapezoidal rule in log r, to about 1e-4."""
    nodes = np.linspace(-18, 18, 4001)
    nearest = np.sinh(nodes)
    root = np.sqrt(nearest**2 + 4 * size)
    mode = np.where(nearest > 0, (nearest + root) / 2, 2 * size / (root + np.abs(nearest)))
    step = 0.4 / np.sqrt(mode**2 + size)
    radius = mode * np.exp(step * np.arange(-60, 24)[:, None])
    exponent = np.where(nearest > 0, -((radius - nearest) ** 2) / 2, radius * (nearest - radius / 2))
    return nodes, logsumexp(size * np.log(radius) + exponent, 0) + np.log(step)
