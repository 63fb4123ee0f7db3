"""Independent values of log P(views) in the richer worlds. Only `World`'s settings come from bayesview.

    log P(views) = log E_poses N(visible contrasts; D mean, D covariance D' + noise covariance)

Given the poses and sizes, the design matrix D projects the shape to all visible contrasts. The poses are
integrated by prior sampling or, at low noise, by tempered SMC followed by importance sampling.

`python benchmarks/oracle.py` writes tests/reference/rich.json.
"""

from typing import Any

import numpy as np
from plain_oracle import Array, Estimate, estimate_log_mean
from reference_cases import REFERENCE_DIRECTORY, Case, write_cases
from scipy.linalg import block_diag, helmert
from scipy.spatial.transform import Rotation
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_t, norm, vonmises_fisher
from sklearn.mixture import GaussianMixture

import bayesview as bv


class DenseOracle:
    """The dense Gaussian model of one object's `views` (r, k, 2). If `has_target`, the last is a target.

    A row of `latents` holds the Euler angles of r rotations, r standardized log sizes, and the standardized
    log of the extra noise. Under an isotropic shape prior the first camera is the identity, and the first
    rotation gives the preferred direction instead.
    """

    def __init__(self, world: bv.World, views: Array, has_target: bool) -> None:
        self.world, self.has_target, (self.view_count, point_count, _) = world, has_target, views.shape
        prior = world.get_shape_prior(point_count)
        self.mean, self.covariance = world.scale * prior.mean, world.scale**2 * prior.covariance
        self.is_isotropic, self.size = prior.is_isotropic, world.scale * prior.size
        blocks = (np.eye(point_count)[is_visible] for is_visible in ~np.isnan(views[..., 0]))
        blocks = (block if world.known_position else helmert(len(block)) @ block for block in blocks)
        self.contrast_matrix = np.kron(block_diag(*blocks), np.eye(2))
        self.contrasts = self.contrast_matrix @ np.nan_to_num(views).ravel()
        noise = np.full((self.view_count, point_count), world.stored_noise or world.noise)
        noise[-1] = world.noise if has_target else noise[-1]
        variances = np.diag(np.repeat(noise * world.point_noise, 2) ** 2)
        self.noise_covariance = self.contrast_matrix @ variances @ self.contrast_matrix.T
        self.is_periodic = np.append(np.tile([1, 0, 1], self.view_count), np.zeros(self.view_count + 1))

    def integrate_over_prior(self, rng: np.random.Generator, draws: int) -> Estimate:
        """Return log P(views) by plain Monte Carlo over `draws` from the prior."""
        return estimate_log_mean(self._compute_log_likelihood(self._sample_prior(rng, draws)))

    def estimate_by_tempering(self, rng: np.random.Generator, draws: int = 150_000) -> Estimate:
        """Return log P(views), at any noise, from `draws` of a mixture fitted to tempered particles."""
        particles = self._sample_tempered(rng)
        training = self._fold_latents(particles, particles)
        for size in (draws // 8, draws // 4, draws):
            count = min(len(training) // 100, 24)
            fit = GaussianMixture(count, reg_covar=1e-6, max_iter=20, tol=0.05, random_state=0).fit(training)
            components = [
                multivariate_t(mean, 1.2 * covariance, df=5, seed=rng)
                for mean, covariance in zip(fit.means_, fit.covariances_, strict=True)
            ]
            counts = (size * (0.7 * fit.weights_ + 0.3 / count)).astype(int)
            latents = np.concatenate([t.rvs(n) for t, n in zip(components, counts, strict=True)])
            log_densities = [component.logpdf(latents).ravel() for component in components]
            log_proposal = logsumexp(log_densities, 0, (counts / len(latents))[:, None])
            log_joint = self._compute_log_likelihood(np.clip(latents, -9, 9)) + self._compute_log_prior(
                latents
            )
            is_in_domain = np.abs(self._fold_latents(latents, particles) - latents).max(1) < 1e-9
            log_weights = np.where(is_in_domain, log_joint - log_proposal, -np.inf)
            training = latents[rng.choice(len(latents), 5000, p=softmax(0.8 * log_weights))]
        # Under an isotropic prior the domain holds one of two mirror images.
        return estimate_log_mean(log_weights + np.log(1 + self.is_isotropic))

    def _sample_tempered(self, rng: np.random.Generator) -> Array:
        """Return posterior draws of the latents, by tempered SMC with differential evolution moves."""
        count = 600 if self.is_isotropic else 3000  # A mean shape gives the poses more modes.
        latents, power = self._sample_prior(rng, count), 0.0
        log_likelihood = self._compute_log_likelihood(latents)
        while power < 1:
            candidates = np.geomspace(1 - power, 1e-9, 200)
            increment = next(
                x for x in candidates if 1 / (softmax(x * log_likelihood) ** 2).sum() > 0.7 * count
            )
            index = rng.choice(count, count, p=softmax(increment * log_likelihood))
            latents, log_likelihood = (
                self._fold_latents(latents[index], latents[index]),
                log_likelihood[index],
            )
            power += increment + 1e-12
            for _ in range(15 if power < 1 else 60):
                is_moved = rng.random(latents.shape) < rng.choice([0.3, 1.0], (count, 1))
                steps = is_moved * 0.02 ** rng.random((count, 1))
                proposals = latents + steps * self._wrap_angles(
                    rng.permutation(latents) - rng.permutation(latents)
                )
                proposed = self._compute_log_likelihood(proposals)
                log_prior_ratio = self._compute_log_prior(proposals) - self._compute_log_prior(latents)
                is_accepted = (
                    np.log(rng.random(count)) < power * (proposed - log_likelihood) + log_prior_ratio
                )
                latents[is_accepted], log_likelihood[is_accepted] = (
                    proposals[is_accepted],
                    proposed[is_accepted],
                )
        return latents

    def _sample_prior(self, rng: np.random.Generator, count: int) -> Array:
        """Return `count` latents: uniform rotations and standard normal scores."""
        angles = rng.uniform(-np.pi, np.pi, (count, self.view_count, 3))
        angles[..., 1] = np.arccos(angles[..., 1] / np.pi)
        return np.hstack([angles.reshape(count, -1), rng.standard_normal((count, self.view_count + 1))])

    def _compute_log_prior(self, latents: Array) -> Array:
        """Return the log density of `latents` under `_sample_prior`."""
        polar = latents[:, 1 : 3 * self.view_count : 3]
        uniform = np.where((polar > 0) & (polar < np.pi), np.abs(np.sin(polar)), 0) / (8 * np.pi**2)
        return np.log(uniform + 1e-300).sum(1) + norm.logpdf(latents[:, 3 * self.view_count :]).sum(1)

    def _compute_log_likelihood(self, latents: Array) -> Array:
        """Return log p(views | `latents`), plus the log ratio of the world's prior to `_sample_prior`'s."""
        blocks = map(self._build_cameras, np.array_split(latents, len(latents) // 256 + 1))
        return np.concatenate(
            [self._compute_log_gaussian(*given) + log_ratio for *given, log_ratio in blocks]
        )

    def _build_cameras(self, latents: Array) -> tuple[Array, Array, Array]:
        """Return the scaled cameras (n, r, 2, 3), the extra noise (n,) and the log prior ratio (n,)."""
        world, count, outliers = self.world, self.view_count, self.world.outliers * self.has_target
        rotations = Rotation.from_euler("ZYZ", latents[:, : 3 * count].reshape(-1, 3)).as_matrix()
        rotations = rotations.mT.reshape(-1, count, 3, 3)
        preferred = np.divide([world.direction], np.linalg.norm(world.direction))
        if self.is_isotropic:
            preferred, rotations[:, 0] = rotations[:, 0, 2].copy(), np.eye(3)
        log_ratio = np.zeros(len(latents))
        if world.concentration:
            peak = 4 * np.pi * vonmises_fisher([0, 0, 1], world.concentration).pdf([0, 0, 1])
            ratios = peak * np.exp(
                world.concentration * ((rotations[:, :, 2] * preferred[:, None]).sum(-1) - 1)
            )
            ratios[:, -1] += outliers * (1 - ratios[:, -1])
            log_ratio += np.log(ratios).sum(1)
        log_sizes = world.size_spread * latents[:, 3 * count : -1]
        if world.size_spread and outliers:
            outlier_sd = np.hypot(world.size_spread, 1)
            log_sizes[:, -1] = outlier_sd * latents[:, -2]
            ratio = norm.pdf(log_sizes[:, -1], 0, world.size_spread) / norm.pdf(
                log_sizes[:, -1], 0, outlier_sd
            )
            log_ratio += np.log(outliers + (1 - outliers) * ratio)
        extra_noise = self.has_target * world.extra_noise * np.exp(1.5 * latents[:, -1])
        return np.exp(log_sizes)[..., None, None] * rotations[:, :, :2], extra_noise, log_ratio

    def _compute_log_gaussian(self, cameras: Array, extra_noise: Array) -> Array:
        """Return the log density of the contrasts given `cameras`, summed over a target's outlier point."""
        point_count, outliers = len(self.mean), self.world.outliers * self.has_target
        projection = np.einsum("jl,nria->nrjila", np.eye(point_count), cameras)
        design = self.contrast_matrix @ projection.reshape(len(cameras), -1, 3 * point_count)
        target_columns = self.contrast_matrix[:, -2 * point_count :]
        covariance = design @ self.covariance @ design.mT + self.noise_covariance
        covariance += extra_noise[:, None, None] ** 2 * (target_columns @ target_columns.T)
        residuals = (self.contrasts - design @ self.mean.ravel())[..., None]
        right_sides = (
            np.concatenate([residuals, target_columns + 0 * residuals], -1) if outliers else residuals
        )
        solved = np.linalg.solve(covariance, right_sides)
        quadratic = (residuals * solved[..., :1]).sum((1, 2))
        log_density = -(quadratic + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
        if not outliers:
            return log_density
        # An outlier point is a rank-2 update of the covariance, for each point and each of six variances.
        products = target_columns.T @ solved
        scores = products[..., 0].reshape(-1, point_count, 2, 1)
        precisions = np.einsum("njajb->njab", products[..., 1:].reshape(-1, point_count, 2, point_count, 2))
        variances = np.geomspace(3 * self.world.noise, 100 * self.size, 6)[:, None, None, None, None] ** 2
        capacitance = np.eye(2) + variances * precisions
        explained = (variances * scores.mT @ np.linalg.solve(capacitance, scores))[..., 0, 0]
        log_factor = logsumexp((explained - np.linalg.slogdet(capacitance)[1]) / 2, (0, 2))
        return log_density + np.logaddexp(
            np.log1p(-outliers), log_factor + np.log(outliers / 6 / point_count)
        )

    def _wrap_angles(self, latents: Array) -> Array:
        return latents - 2 * np.pi * np.round(latents / (2 * np.pi)) * self.is_periodic

    def _fold_latents(self, latents: Array, particles: Array) -> Array:
        """Map `latents` to the period centered on `particles`, and to their mirror image if there are two."""
        if self.is_isotropic:
            axis = np.angle(np.exp(2j * particles[:, 3]).mean()) / 2
            latents, particles = (
                x + np.pi * self.is_periodic * (np.cos(x[:, 3:4] - axis) < 0) for x in (latents, particles)
            )
        center = np.angle(np.exp(1j * particles).mean(0)) * self.is_periodic
        return center + self._wrap_angles(latents - center)


def build_worlds(noise: float, point_count: int) -> dict[str, bv.World]:
    """Return one world for each of the richer settings, and one with all of them, by name."""
    rng = np.random.default_rng(1)
    mean, modes = rng.standard_normal((point_count, 3)), 0.3 * rng.standard_normal((2, point_count, 3))
    steps = np.arange(1, point_count + 1)
    settings: dict[str, dict[str, Any]] = {
        "missing": {},
        "sizes": {"size_spread": 0.3},
        "point noise": {"point_noise": np.geomspace(0.7, 3, point_count)},
        "mean": {"shape_prior": bv.ShapePrior(mean, np.linspace(0.05, 0.2, point_count), modes)},
        "wire": {"shape_prior": bv.ShapePrior.from_covariance(np.minimum.outer(steps, steps))},
        "directions": {"concentration": 4.0},
        "departures": {"outliers": 0.1, "extra_noise": noise / 2},
    }
    combined = {name: value for group in reversed(settings.values()) for name, value in group.items()}
    settings["everything"] = combined | {"direction": (1, 2, 2), "stored_noise": 0.7 * noise}
    return {name: bv.World(noise, 1.0, **group) for name, group in settings.items()}


def simulate_case(
    world: bv.World, point_count: int, view_count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return `view_count` stored views and two targets, the last perturbed. Each has one missing point."""
    scene = world.simulate(1, num_points=point_count, num_views=view_count, num_targets=2, random_state=rng)
    views = np.concatenate([scene.views, scene.targets])
    views[-1, 0] += 6 * world.noise
    views[np.arange(len(views)), 1 + rng.permutation(point_count - 1)[: len(views)]] = np.nan
    return views[:view_count], views[view_count:]


def generate_reference_case(index: int) -> Case:
    """Return entry `index` of rich.json: the views, and log P(T) followed by log P(T, V) of each target."""
    name, world = list(build_worlds(0.1, 7).items())[index]
    rng = np.random.default_rng(index)
    views, targets = simulate_case(world, 7, 2 + index % 2, rng)
    models = [
        DenseOracle(world, views, False),
        *(DenseOracle(world, np.r_[views, [target]], True) for target in targets),
    ]
    views_json, targets_json = (np.where(np.isnan(x), None, x).tolist() for x in (views, targets))
    draws = 2_000_000 if name == "everything" else 150_000  # Its weights have by far the highest variance.
    estimates = [model.estimate_by_tempering(rng, draws) for model in models]
    return {"world": name, "views": views_json, "targets": targets_json, "log_evidences": estimates}


if __name__ == "__main__":
    cases = [generate_reference_case(index) for index in range(len(build_worlds(0.1, 7)))]
    write_cases(REFERENCE_DIRECTORY / "rich.json", cases)
