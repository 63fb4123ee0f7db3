"""Independent values of the plain world's densities, in NumPy and SciPy. It imports nothing from bayesview.

View i is M A_i' + noise * N(0, I), where the camera A_i is the top two rows of a uniform rotation.
Densities are in nats, over the k - 1 orthonormal contrasts of a view's points.

    log P(V | M) = log E_A N(V; M A', noise^2)                               `integrate_known_shape`
    log P(views) = log E_A prod_rows N(row; 0, scale^2 A A' + noise^2 I)     `estimate_log_evidence`

In the second line A (2r, 3) stacks the cameras, and the coordinates of M are N(0, scale^2).
log P(V | T) is the difference of two such values.

Poses are unit quaternions (4, r - 1, draws), scalar first. The prior of M is isotropic, so the first camera
is fixed to the identity, and a reflection in depth leaves the likelihood unchanged.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.linalg import helmert
from scipy.optimize import brentq
from scipy.special import gammaln, i0e, logsumexp, roots_legendre, softmax

Array = NDArray[np.float64]

_CONJUGATE = np.array([1, -1, -1, -1])[:, None, None]
_REFLECT_DEPTH = np.array([1, -1, -1, 1])[:, None, None]
_DEGREES_OF_FREEDOM = 6  # Of each Student-t component: its tails cover ridges that curve away.
_PRIOR_FRACTION = 0.05  # Of the proposal. It bounds the weights where the posterior is diffuse.
_BLOCK_SIZE = 8192  # Importance draws evaluated at once.


class Estimate(NamedTuple):
    """A log density and its standard error, in nats."""

    value: float
    error: float


def integrate_known_shape(view: ArrayLike, shape: ArrayLike, noise: float) -> Estimate:
    """Return log P(`view` | `shape`) for a view (k, 2) and a shape (k, 3), by dense quadrature.

    The roll integrates to a Bessel function. Viewing directions use a Gauss-Legendre by trapezoid rule,
    and the error is the difference from a rule with three quarters as many nodes along each axis.
    """
    view, shape = (helmert(len(points)) @ points / noise for points in map(np.asarray, (view, shape)))
    cross = view.T @ shape
    normal = np.cross(*cross)

    def integrate_directions(ring_count: int) -> float:
        heights, weights = roots_legendre(ring_count)
        azimuths = np.pi * np.arange(2 * ring_count) / ring_count
        circle, ring_integrals = np.stack([np.cos(azimuths), np.sin(azimuths)]), []
        for height in heights:
            directions = np.vstack([np.sqrt(1 - height**2) * circle, np.full(len(azimuths), height)])
            # `overlap` is the largest inner product of the view and the projection over rolls.
            squared_overlap = (cross**2).sum() - ((cross @ directions) ** 2).sum(0) + 2 * normal @ directions
            overlap = np.sqrt(np.maximum(squared_overlap, 0))
            exponent = overlap + (directions * (shape.T @ shape @ directions)).sum(0) / 2
            peak = exponent.max()
            is_relevant = exponent > peak - 50
            terms = np.exp(exponent[is_relevant] - peak) * i0e(overlap[is_relevant])
            ring_integrals.append(peak + np.log(terms.sum() / len(azimuths)))
        return float(logsumexp(ring_integrals, b=weights / 2))

    # A peak is about 1 / norm radians wide, so the aliasing error is about exp(-2 (ring_count / norm)^2).
    ring_count = int(64 + 4 * max(np.linalg.norm(shape, 2), np.linalg.norm(view, 2)))
    fine, coarse = integrate_directions(ring_count), integrate_directions(3 * ring_count // 4)
    constant = -((view**2).sum() + (shape**2).sum()) / 2 - len(view) * np.log(2 * np.pi * noise**2)
    return Estimate(float(fine + constant), abs(fine - coarse))


def estimate_log_evidence(
    views: ArrayLike,
    noise: ArrayLike,
    scale: float = 1.0,
    *,
    tol: float = 0.005,
    seed: int = 0,
    particle_count: int = 1000,
    max_draws: int = 1_000_000,
) -> Estimate:
    """Return log P(`views`) for the views (r, k, 2) of one object, with one `noise` or one per view.

    Tempered SMC with `particle_count` particles locates the posterior of the poses. Importance sampling from
    a mixture fitted to it then runs until the standard error is below `tol`, or `max_draws` is reached.
    The error cannot reveal a mode that no particle found: compare seeds, or raise `particle_count`.
    """
    rng, likelihood = np.random.default_rng(seed), _Likelihood(np.asarray(views, float), noise, scale)
    if not likelihood.pose_count:
        return Estimate(likelihood.evaluate(np.zeros((4, 0, 1))).item(), 0.0)
    poses = _sample_tempered(rng, likelihood, particle_count)
    mixture = _Mixture(rng, poses, component_count=12)
    # Refitting to importance draws corrects the masses that SMC gave to the modes.
    for _ in range(3):
        poses, log_weights = mixture.sample(rng, likelihood, _BLOCK_SIZE)
        # Truncation keeps a few large weights from collapsing the components (Ionides, 2008).
        mixture.update(poses, np.minimum(softmax(log_weights), _BLOCK_SIZE**-0.5))
    # The proposal is now fixed, so the mean of the weights is unbiased.
    log_weights = np.zeros(0)
    while True:
        log_weights = np.append(log_weights, mixture.sample(rng, likelihood, _BLOCK_SIZE)[1])
        estimate = estimate_log_mean(log_weights)
        if estimate.error <= tol or len(log_weights) >= max_draws:
            return estimate


def estimate_log_mean(log_weights: Array) -> Estimate:
    """Return the log of the mean of independent weights, given `log_weights`."""
    value = logsumexp(log_weights) - np.log(len(log_weights))
    return Estimate(float(value), float(np.exp(log_weights - value).std() / np.sqrt(len(log_weights))))


class _Likelihood:
    """log p(`views` | poses), with the shape integrated out by Woodbury's identity."""

    def __init__(self, views: Array, noise: ArrayLike, scale: float) -> None:
        column_noise = np.repeat(np.broadcast_to(noise, len(views)), 2)
        rows = np.concatenate(helmert(views.shape[1]) @ views, 1) / column_noise
        self.pose_count, self.row_count = len(views) - 1, len(rows)
        self.gains, self.gram = scale / column_noise, rows.T @ rows
        self.constant = -(self.gram.trace() + len(rows) * np.log(2 * np.pi * column_noise**2).sum()) / 2

    def evaluate(self, poses: Array) -> Array:
        """Return the log likelihood (draws,) of `poses`."""
        w, x, y, z = poses
        cameras = np.empty((3, len(self.gains), poses.shape[-1]))
        cameras[:, :2] = np.eye(3, 2)[..., None]
        cameras[:, 2::2] = 0.5 - y * y - z * z, x * y - w * z, x * z + w * y
        cameras[:, 3::2] = x * y + w * z, 0.5 - x * x - z * z, y * z - w * x
        cameras[:, 2:] *= 2
        cameras *= self.gains[:, None]
        precision = np.einsum("ian,jan->ijn", cameras, cameras) + np.eye(3)[..., None]
        scatter = np.einsum("ian,jan->ijn", cameras, self.gram @ cameras)
        adjugate = np.stack([_cross(precision[i - 2], precision[i - 1]) for i in range(3)])
        determinant = (adjugate[0] * precision[0]).sum(0)
        explained = np.einsum("ijn,ijn->n", adjugate, scatter) / determinant
        return self.constant + (explained - self.row_count * np.log(determinant)) / 2


def _sample_tempered(rng: np.random.Generator, likelihood: _Likelihood, count: int) -> Array:
    """Return `count` posterior draws of the poses, by raising the likelihood's power from 0 to 1."""
    poses, power = _sample_uniform(rng, likelihood.pose_count, count), 0.0
    log_likelihood = likelihood.evaluate(poses)
    while power < 1:
        increment = _find_power_increment(log_likelihood, 1 - power)
        thresholds = (np.arange(count) + rng.random()) / count
        index = np.searchsorted(softmax(increment * log_likelihood).cumsum()[:-1], thresholds)
        poses, log_likelihood = poses[..., index], log_likelihood[index]
        power = 1.0 if increment == 1 - power else power + increment
        for _ in range(4 * likelihood.pose_count * (3 if power == 1 else 1)):
            proposals = _propose_poses(rng, poses)
            proposed = likelihood.evaluate(proposals)
            is_accepted = power * (log_likelihood - proposed) < rng.standard_exponential(count)
            poses = np.where(is_accepted, proposals, poses)
            log_likelihood = np.where(is_accepted, proposed, log_likelihood)
    return poses


def _find_power_increment(log_likelihood: Array, max_increment: float) -> float:
    """Return the increment of the power, up to `max_increment`, that keeps 75% of the effective size."""

    def compute_excess(increment: float) -> float:
        return float(1 / (softmax(increment * log_likelihood) ** 2).sum() - 0.75 * len(log_likelihood))

    return max_increment if compute_excess(max_increment) >= 0 else brentq(compute_excess, 0, max_increment)


def _propose_poses(rng: np.random.Generator, poses: Array) -> Array:
    """Return a symmetric proposal: a random multiple of the rotation between two other particles."""
    _, pose_count, count = poses.shape
    first, second = poses[..., rng.permutation(count)], poses[..., rng.permutation(count)]
    reflected = _REFLECT_DEPTH * second
    is_closer = (((first * reflected).sum(0) ** 2) - (first * second).sum(0) ** 2).sum(0) > 0
    steps = _log_map(_multiply(first, _CONJUGATE * np.where(is_closer, reflected, second)))
    # A random reflection serves particles in either mirror mode. The random sign gives the symmetry.
    steps[:2] *= rng.choice([-1, 1], count)
    steps += 0.1 * np.abs(steps).mean((0, 1)) * rng.standard_normal(steps.shape)
    steps *= rng.choice([-1, 1], count) * 0.05 ** rng.random(count)
    # Half of the proposals move only one view, which can change mode while the others stay.
    is_selected = np.arange(pose_count)[:, None] == rng.integers(pose_count, size=count)
    steps *= is_selected | (rng.random(count) < 0.5)
    return _multiply(_exp_map(steps), poses)


class _Mixture:
    """Student-t densities over the rotation vectors about their centers, and their reflections in depth."""

    def __init__(self, rng: np.random.Generator, poses: Array, component_count: int) -> None:
        """Seed the centers among `poses` as k-means++ does, and fit the mixture to `poses`."""
        count, centers = poses.shape[-1], [poses[..., :1]]
        images, distances = np.stack([poses, _REFLECT_DEPTH * poses]), np.full(poses.shape[-1], np.inf)
        for _ in range(component_count):
            sines = (1 - (images * centers[-1]).sum(1) ** 2).sum(1).min(0)
            distances = np.minimum(distances, np.maximum(sines, 1e-12))
            centers.append(poses[..., [rng.choice(count, p=distances / distances.sum())]])
        self.centers, self.dimension = centers[:-1], 3 * poses.shape[1]
        width = 2 * np.sqrt(np.median(distances) / self.dimension)
        self.factors = [width * np.eye(self.dimension)] * component_count
        self.masses = np.full(component_count, (1 - _PRIOR_FRACTION) / component_count)
        for _ in range(6):
            self.update(poses, np.ones(count))

    def evaluate(self, poses: Array) -> tuple[Array, Array]:
        """Return each component's rotation vectors and log density relative to the uniform prior.

        The shapes are (components, dimension, 2 draws) and (components, 2 draws): `poses`, then reflected.
        """
        images = np.concatenate([poses, _REFLECT_DEPTH * poses], -1)
        half_sum = (_DEGREES_OF_FREEDOM + self.dimension) / 2
        constant = gammaln(half_sum) - gammaln(_DEGREES_OF_FREEDOM / 2)
        constant -= self.dimension / 2 * np.log(np.pi * _DEGREES_OF_FREEDOM)
        offsets, log_densities = [], []
        for center, factor, mass in zip(self.centers, self.factors, self.masses, strict=True):
            relative = _multiply(images, _CONJUGATE * center)
            vectors = _log_map(relative)
            offsets.append(vectors.reshape(self.dimension, -1))
            # The uniform density of a rotation vector of angle t is sin(t / 2)^2 / (2 pi^2 t^2).
            uniform = ((relative[1:] ** 2).sum(0) + 1e-40) / ((vectors**2).sum(0) + 4e-40) / (2 * np.pi**2)
            squared_distance = ((np.linalg.inv(factor) @ offsets[-1]) ** 2).sum(0)
            log_kernel = -half_sum * np.log1p(squared_distance / _DEGREES_OF_FREEDOM)
            log_scale = constant + np.log(mass / 2) - np.log(factor.diagonal()).sum()
            log_densities.append(log_scale + log_kernel - np.log(uniform.prod(0)))
        return np.array(offsets), np.array(log_densities)

    def update(self, poses: Array, weights: Array) -> None:
        """Make one step of expectation-maximization on `poses` with `weights`."""
        offsets, log_densities = self.evaluate(poses)
        responsibilities = softmax(log_densities.reshape(-1, len(weights)), 0) * weights / weights.sum()
        responsibilities = responsibilities.reshape(log_densities.shape) + 1e-100
        for index, (vectors, shares) in enumerate(zip(offsets, responsibilities, strict=True)):
            shares = shares / shares.sum()
            # Shrink toward the previous fit when few draws support the component.
            rate = 1 / (1 + self.dimension * (shares**2).sum())
            mean = rate * vectors @ shares
            residuals, factor = vectors - mean[:, None], self.factors[index]
            covariance = (1 - 2 / _DEGREES_OF_FREEDOM) * (residuals * shares) @ residuals.T
            self.factors[index] = np.linalg.cholesky(rate * covariance + (1 - rate) * factor @ factor.T)
            self.centers[index] = _multiply(_exp_map(mean.reshape(3, -1, 1)), self.centers[index])
        # Every component keeps some mass, so that minor modes and the ends of ridges stay covered.
        self.masses = (1 - _PRIOR_FRACTION) * (0.8 * responsibilities.sum(1) + 0.2 / len(self.masses))

    def sample(self, rng: np.random.Generator, likelihood: _Likelihood, count: int) -> tuple[Array, Array]:
        """Return `count` poses and their log importance weights for `likelihood`.

        The weights are invariant to reflection, so no draw needs to be reflected.
        """
        *counts, prior_count = rng.multinomial(count, [*self.masses, _PRIOR_FRACTION])
        poses = [_sample_uniform(rng, likelihood.pose_count, prior_count)]
        is_valid = [np.ones(prior_count, bool)]
        for center, factor, size in zip(self.centers, self.factors, counts, strict=True):
            vectors = factor @ rng.standard_normal((self.dimension, size))
            vectors /= np.sqrt(rng.chisquare(_DEGREES_OF_FREEDOM, size) / _DEGREES_OF_FREEDOM)
            vectors = vectors.reshape(3, likelihood.pose_count, size)
            poses.append(_multiply(_exp_map(vectors), center))
            # Angles above pi lie outside the chart. Such draws count, with a weight of zero.
            is_valid.append(((vectors**2).sum(0) < np.pi**2).all(0))
        draws = np.concatenate(poses, -1)
        log_proposal = np.logaddexp(
            logsumexp(self.evaluate(draws)[1].reshape(-1, count), 0), np.log(_PRIOR_FRACTION)
        )
        return draws, np.where(np.concatenate(is_valid), likelihood.evaluate(draws) - log_proposal, -np.inf)


def _sample_uniform(rng: np.random.Generator, pose_count: int, count: int) -> Array:
    quaternions = rng.standard_normal((4, pose_count, count))
    return quaternions / np.linalg.norm(quaternions, axis=0)


def _cross(a: Array, b: Array) -> Array:
    """Return the cross product of `a` and `b` along the first axis."""
    return np.stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)])


def _multiply(p: Array, q: Array) -> Array:
    """Return the Hamilton product of the quaternions `p` and `q` (4, ...)."""
    scalar = p[0] * q[0] - p[1] * q[1] - p[2] * q[2] - p[3] * q[3]
    return np.concatenate([scalar[None], p[0] * q[1:] + q[0] * p[1:] + _cross(p[1:], q[1:])])


def _exp_map(vectors: Array) -> Array:
    """Return the quaternions (4, ...) of rotation `vectors` (3, ...)."""
    angles = np.sqrt((vectors**2).sum(0, keepdims=True) + 1e-40)
    return np.concatenate([np.cos(angles / 2), np.sin(angles / 2) / angles * vectors])


def _log_map(quaternions: Array) -> Array:
    """Return the rotation vectors (3, ...), of angle at most pi, of `quaternions` (4, ...)."""
    sines = np.sqrt((quaternions[1:] ** 2).sum(0) + 1e-40)
    angles = 2 * np.arctan2(sines, np.abs(quaternions[0]))
    return np.copysign(angles / sines, quaternions[0]) * quaternions[1:]
