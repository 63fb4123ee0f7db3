"""The first step of tempering in one new view V, taken by adaptive importance sampling.

    E[p(V | s, u)^b | T] = mean over particles s, each with one draw u, of p(u | s) p(V | s, u)^b / q(u)

Most of the information in a view is about its own latents u, so drawing those from a mixture q that is fitted
to them replaces most steps of tempering. The power b rises while one q serves all particles. It reaches 1 if
the view says little about the object. The pose in u is relative to each particle's shape, aligned to the
others.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial.transform import Rotation

from bayesview.backend import device
from bayesview.backend.batching import split_range
from bayesview.backend.compilation import compile_kernel
from bayesview.backend.trees import concatenate_rows, take_rows
from bayesview.backend.types import FloatArray, Tensor
from bayesview.backend.vectorization import map_last_axis
from bayesview.density.interface import Space
from bayesview.geometry.points import center_points, compute_procrustes_mean, solve_procrustes
from bayesview.geometry.rotations import angles_to_quaternion, cameras_to_angles, multiply_quaternions
from bayesview.inference import tuning
from bayesview.inference.integrate.proposal import (
    Mixture,
    adapt_mixture,
    generate_standard_draws,
    sample_mixture,
)
from bayesview.inference.programs.charts import Standardization, assemble_latents, extract_unbounded
from bayesview.inference.programs.contract import check_prior_draws
from bayesview.inference.programs.density import Program
from bayesview.inference.programs.kernels import (
    ViewTerms,
    compute_view_terms,
    evaluate_positions,
    sample_positions,
)
from bayesview.inference.programs.structure import RotationSite
from bayesview.inference.weights import compute_effective_size


class AlignedParticles(NamedTuple):
    """Draws of an object's latents, each with the rotation and the reflection that align its shape."""

    latents: Tensor  # (particles, object_size)
    frame: (
        Tensor  # (particles, 4): the quaternion that takes a camera from the common frame to the particle's
    )
    roll: Tensor  # (particles,): pi for a reflected particle, and otherwise 0


def find_reference_shape(program: Program, latents: FloatArray) -> FloatArray:
    """Return the Procrustes mean (k, 3) of the shapes in `latents` (particles, object_size)."""
    shapes = _extract_shapes(
        program, latents[:: max(len(latents) // tuning.VIEW_PROPOSAL_REFERENCE_DRAWS, 1)]
    )
    return compute_procrustes_mean(shapes, tuning.POSTERIOR_PROCRUSTES_STEPS)


def align_particles(program: Program, latents: FloatArray, reference: FloatArray | None) -> AlignedParticles:
    """Return the particles `latents`, with frames that align their shapes to `reference` if there is one."""
    if reference is None:
        return AlignedParticles(latents, np.tile(np.eye(4)[0], (len(latents), 1)), np.zeros(len(latents)))
    transforms = solve_procrustes(_extract_shapes(program, latents), reference)
    signs = np.sign(np.linalg.det(transforms))
    frames = Rotation.from_matrix(signs[:, None, None] * transforms.mT).as_quat(scalar_first=True)
    return AlignedParticles(latents, frames, np.pi * (signs < 0))


def _extract_shapes(program: Program, latents: FloatArray) -> FloatArray:
    return center_points(latents[:, program.get_shape_columns()].reshape(len(latents), -1, 3))


class ViewProposal:
    """A mixture over the latents of `view`, adapted to it and to `particles`. `site` is its rotation."""

    def __init__(
        self,
        program: Program,
        site: RotationSite | None,
        view: FloatArray,
        particles: AlignedParticles,
        seed: int,
    ) -> None:
        self.program, self.site, self.view, self.seed = program, site, view, seed
        rng, count = np.random.default_rng(seed), tuning.VIEW_PROPOSAL_DRAWS
        particles = take_rows(particles, rng.permutation(len(particles.roll))[:count])
        positions = sample_positions(program, view, count, rng, particles.latents)
        terms = evaluate_positions(program, view, positions)
        check_prior_draws(terms.view_prior[None], terms.likelihood[None], np.ones(count, bool), view[None])
        latents = positions[:, program.object_size :]
        self.standardization = Standardization.from_draws(unbounded := extract_unbounded(latents, site))
        means = ((unbounded - self.standardization.center) / self.standardization.spread)[
            : tuning.VIEW_PROPOSAL_COMPONENTS
        ]
        if site:
            rotations = Rotation.from_quat(site.decode(latents), scalar_first=True)[: len(means)]
            frames = Rotation.from_quat(particles.frame[: len(means)], scalar_first=True)
            cameras = (rotations * frames.inv()).as_matrix()[:, :2] * np.cos(
                particles.roll[: len(means), None, None]
            )
            means = np.hstack([cameras_to_angles(cameras), means])
        component_count, self.size = means.shape
        scale_tril = np.broadcast_to(np.eye(self.size), (1, component_count, self.size, self.size))
        mixture = Mixture(
            np.full((1, component_count), 1 / component_count),
            means[None],
            scale_tril,
            np.zeros((1, component_count)),
        )
        with device.enable_float64():
            arguments = view, self.standardization, particles, self._get_standard_draws(0), mixture
            self.mixture, power = jax.device_get(_adapt_proposal(program, site, *arguments))
        self.power = float(power)

    def draw(
        self, particles: AlignedParticles, round_index: int, rng: np.random.Generator
    ) -> tuple[FloatArray, FloatArray]:
        """Return the view's latents (particles, view_size) for each of `particles`, and their log weights."""
        count, results = tuning.MIXTURE_ROUNDS_PER_LAUNCH * tuning.VIEW_PROPOSAL_DRAWS, []
        for block, rows in enumerate(split_range(len(particles.roll), count)):
            # The draws are ordered by component, so they are assigned to the particles at random.
            standard, order = self._get_standard_draws(1, round_index, block), rng.permutation(count)
            arguments = self.view, self.standardization, take_rows(particles, rows), standard, self.mixture
            with device.enable_float64():
                results.append(
                    jax.device_get(
                        _draw_latents(self.program, self.site, *arguments, order, np.float64(self.power))
                    )
                )
        return concatenate_rows(results)

    def _get_standard_draws(self, *index: int) -> FloatArray:
        return generate_standard_draws(self.size, tuning.VIEW_PROPOSAL_DRAWS, self.seed, *index)


def _get_space(site: RotationSite | None, mixture: Mixture) -> Space:
    return Space(False, mixture.mean.shape[-1] - 3 * bool(site))


def _weigh_points(
    program: Program,
    site: RotationSite | None,
    view: Array,
    standardization: Standardization,
    particles: AlignedParticles,
    points: Array,
    proposal: Array,
    power: Array,
) -> tuple[Array, Array, ViewTerms]:
    """Return the view's latents at `points` (d, draws), log p(u | s) / q(u), and the terms at `power`.

    Draw i is paired with particle i. The sign of a quaternion is drawn, by a hash of the point.
    """

    def evaluate_point(particle: AlignedParticles, point: Array) -> tuple[Array, Array, ViewTerms]:
        latents = standardization.center + standardization.spread * point[3 * bool(site) :]
        log_volume = jnp.log(standardization.spread).sum()
        if site:
            quaternion, density = angles_to_quaternion([point[0], point[1], point[2] + particle.roll])
            sign = jnp.where(point[1] * 2.0**20 - jnp.floor(point[1] * 2.0**20) < 0.5, 1, -1)
            quaternion = sign * jnp.stack(site.encode(multiply_quaternions(quaternion, particle.frame)))
            latents, log_radial = assemble_latents(latents, quaternion, site)
            log_volume += log_radial + jnp.log(2 * density)
        return latents, log_volume, compute_view_terms(program, view, power, particle.latents, latents)

    latents, log_volume, terms = map_last_axis(evaluate_point, jax.tree.map(jnp.transpose, particles), points)
    return latents, log_volume + terms.view_prior - jnp.log(proposal), terms


def _discard_invalid(log_weights: Array) -> Array:
    return jnp.where(jnp.abs(log_weights) < np.inf, log_weights, -1e300)


@partial(compile_kernel, static_argnums=(0, 1))
def _adapt_proposal(
    program: Program,
    site: RotationSite | None,
    view: Array,
    standardization: Standardization,
    particles: AlignedParticles,
    standard: Array,
    mixture: Mixture,
) -> tuple[Mixture, Array]:
    """Return the adapted `mixture` and its power. Each round raises the power as far as its draws allow."""
    program.check_state()
    space, increments = _get_space(site, mixture), np.array(tuning.VIEW_PROPOSAL_POWER_FACTORS)[:, None] - 1

    def run_round(state: tuple[Array, Array, Mixture, Array]) -> tuple[Array, Array, Mixture, Array]:
        index, idle_count, mixture, power = state
        draws = standard[index % len(standard)]
        points, proposal = sample_mixture(space, mixture, draws[:-1])
        shifted = jax.tree.map(lambda leaf: jnp.roll(leaf, index * tuning.VIEW_PROPOSAL_SHIFT, 0), particles)
        _, log_ratio, terms = _weigh_points(
            program, site, view, standardization, shifted, points[:, 0], proposal[0], power
        )
        # At first the power is near 0, and the spread of the slopes sets the size of a step.
        spread = jnp.nanstd(jnp.where(jnp.isfinite(terms.slope), terms.slope, np.nan))
        powers = jnp.minimum(power + increments * jnp.maximum(power, 1 / jnp.fmax(spread, 1e-3)), 1)
        weights = jax.nn.softmax(
            _discard_invalid(log_ratio + terms.likelihood + (powers - power) * terms.slope), -1
        )
        is_usable = compute_effective_size(weights) > tuning.VIEW_PROPOSAL_MIN_ESS * weights.shape[1]
        best = jnp.where(is_usable, np.arange(len(powers)), 0).max()
        mixture = adapt_mixture(space, mixture, points, weights[best, None], draws[-1])
        return index + 1, jnp.where(powers[best, 0] > power, 0, idle_count + 1), mixture, powers[best, 0]

    def is_running(state: tuple[Array, Array, Mixture, Array]) -> Array:
        return (state[0] < tuning.VIEW_PROPOSAL_MAX_ROUNDS) & (state[1] < tuning.VIEW_PROPOSAL_IDLE_ROUNDS)

    return jax.lax.while_loop(
        is_running, run_round, (jnp.array(0), jnp.array(0), mixture, jnp.array(tuning.SMC_MIN_POWER))
    )[2:]


@partial(compile_kernel, static_argnums=(0, 1))
def _draw_latents(
    program: Program,
    site: RotationSite | None,
    view: Array,
    standardization: Standardization,
    particles: AlignedParticles,
    standard: Array,
    mixture: Mixture,
    order: Array,
    power: Array,
) -> tuple[Array, Array]:
    """Return latents (particles, view_size) and log weights. Particle i gets draw `order[i]`."""
    points, proposal = jax.lax.map(
        lambda draws: sample_mixture(_get_space(site, mixture), mixture, draws[:-1]), standard
    )
    points, proposal = (
        jnp.moveaxis(points, 1, 0).reshape(points.shape[1], -1)[:, order],
        proposal.ravel()[order],
    )
    latents, log_ratio, terms = _weigh_points(
        program, site, view, standardization, particles, points, proposal, power
    )
    return latents.T, _discard_invalid(log_ratio + terms.likelihood)
