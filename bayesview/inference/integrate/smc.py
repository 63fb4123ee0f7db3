"""Tempered sequential Monte Carlo for a NumPyro program (Del Moral, Doucet and Jasra, 2006).

    log p(V | T) = sum_t log E[p(V | z)^(b[t + 1] - b[t])],   z ~ p(z | T) p(V | z)^b[t]

The power b of the new views V rises from 0 to 1. Each step reweights, resamples and moves the latents z by
Hamiltonian Monte Carlo. A population consists of *runs*, which share powers and step sizes but no particles.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import brentq
from scipy.special import logsumexp, softmax

from bayesview.backend.batching import map_padded_batches
from bayesview.backend.compilation import compile_kernel
from bayesview.backend.types import BoolArray, FloatArray, IndexArray
from bayesview.backend.vectorization import map_last_axis
from bayesview.inference import tuning
from bayesview.inference.integrate.hamiltonian import Move, MoveNoise, move_particles
from bayesview.inference.programs.contract import check_prior_draws
from bayesview.inference.programs.density import Program, ShapeGaussian
from bayesview.inference.programs.kernels import ViewTerms, evaluate_positions, sample_positions
from bayesview.inference.weights import compute_effective_size, resample_systematic

_LOG_ZERO = -1e300  # A finite stand-in for log(0), so that differences of log weights are not NaN.


class Population(NamedTuple):
    """Equally weighted draws of a program's latents given `views`."""

    views: FloatArray  # (r, k, 2)
    positions: FloatArray  # (runs, particles, coordinates). Particles with a common ancestor are adjacent.
    log_evidence: FloatArray  # (runs,)
    owners: IndexArray | None = None  # (r,): each view's object, if a position has several
    belief: ShapeGaussian | None = None  # Replaces the prior of the object.
    fixed_columns: tuple[int, ...] = ()  # Coordinates that are resampled, but never moved.


class FirstStep(NamedTuple):
    """Each particle's latents of a new view, drawn at a `power` of its likelihood."""

    latents: FloatArray  # (particles, view_size)
    power: float


class SMCDiagnostics(NamedTuple):
    """Statistics of one tempering pass. The field names are variables of a posterior's `sample_stats`."""

    num_temperatures: int
    acceptance_rate: float  # Of the last Hamiltonian trajectory.
    weights_ess: float  # The minimum over steps and runs of the effective sample size.
    gradients: int  # Evaluations, each of one view at one particle.


def from_prior(
    program: Program, run_count: int, particle_count: int, rng: np.random.Generator, object_count: int = 1
) -> Population:
    """Return `run_count` runs of `particle_count` prior draws of the latents of `object_count` objects."""
    count, view, shared_size = (
        run_count * particle_count,
        np.zeros((program.num_points, 2)),
        program.shared_size,
    )
    objects = [sample_positions(program, view, count, rng)[:, : program.object_size]]
    for _ in range(object_count - 1):
        objects.append(
            sample_positions(program, view, count, rng, objects[0][:, :shared_size])[
                :, shared_size : program.object_size
            ]
        )
    owners = None if object_count == 1 else np.zeros(0, int)
    return Population(
        view[None][:0], np.hstack(objects).reshape(run_count, particle_count, -1), np.zeros(run_count), owners
    )


def select_object(program: Program, population: Population, index: int) -> Population:
    """Return the views and the coordinates of object `index`. The shared latents become fixed."""
    if population.owners is None:
        return population
    objects, rows = program.split_position(population.positions, len(population.views))
    is_own = population.owners == index
    positions = np.concatenate([objects[:, :, index], rows[:, :, is_own].reshape(*rows.shape[:2], -1)], -1)
    return Population(
        population.views[is_own],
        positions,
        population.log_evidence,
        fixed_columns=tuple(range(program.shared_size)),
    )


def extend_population(
    program: Program,
    start: Population,
    views: FloatArray,
    rng: np.random.Generator,
    final_moves: int = tuning.SMC_FINAL_MOVES,
    owners: Sequence[int] | IndexArray = (),
    first_step: FirstStep | None = None,
    state_count: int = 1,
) -> tuple[Population, SMCDiagnostics]:
    """Return `start` conditioned also on `views` (n, k, 2), of the objects `owners` if it has several.

    The evidence alone needs no `final_moves`. With a `first_step`, `start` already has its power of one view.
    Each particle then gives `state_count` adjacent ones, a move apart.
    """
    run_count, size, _ = start.positions.shape
    sampler = _Sampler(program, start, views, owners, rng, first_step)
    log_evidence, step_count, min_ess = start.log_evidence, int(bool(first_step)), float(size)
    move_count = 1
    if start.owners is not None:
        move_count, final_moves = tuning.SMC_SHARED_MOVES, final_moves * tuning.SMC_SHARED_FINAL_FACTOR
    while sampler.power < 1:
        for _ in range(move_count if step_count else 0):
            sampler.move_particles()
        step_count += 1
        log_means, ancestors, ess = resample_runs(sampler.raise_power(run_count, step_count), size, rng)
        log_evidence, sampler.positions, min_ess = (
            log_evidence + log_means,
            sampler.positions[ancestors],
            min(min_ess, ess),
        )
    states = [sampler.positions.copy()]
    for _ in range(final_moves + state_count - 1):
        sampler.move_particles()
        states.append(sampler.positions.copy())
    positions = np.stack(states[-state_count:], 1).reshape(run_count, size * state_count, -1)
    end = start._replace(
        views=sampler.views, positions=positions, log_evidence=log_evidence, owners=sampler.owners
    )
    return end, SMCDiagnostics(step_count, sampler.acceptance_rate, min_ess, sampler.gradient_count)


def resample_runs(
    log_weights: FloatArray, size: int, rng: np.random.Generator
) -> tuple[FloatArray, IndexArray, float]:
    """Return each run's log mean weight, `size` flat indices a run, and the least effective size."""
    run_count, count = log_weights.shape
    # A run whose particles are all impossible gets equal weights, and an evidence of zero.
    weights = softmax(np.maximum(log_weights, _LOG_ZERO), 1)
    ancestors = (
        resample_systematic(weights, size, rng.random(run_count)) + count * np.arange(run_count)[:, None]
    )
    return logsumexp(log_weights, 1) - np.log(count), ancestors.ravel(), compute_effective_size(weights).min()


def _find_next_power(slopes: FloatArray, power: float) -> float:
    """Return the power that keeps `SMC_RETAINED_ESS`, given d log likelihood / d power, `slopes`."""

    def compute_ess(log_increment: float) -> float:
        weights = softmax(np.maximum(np.exp(log_increment) * slopes, _LOG_ZERO), 1)
        return compute_effective_size(weights).mean()

    # Any increment removes the particles of zero likelihood, so the baseline is the size at a tiny one.
    low, high = np.log(tuning.SMC_MIN_POWER), np.log(1 - power)
    target_ess = tuning.SMC_RETAINED_ESS * compute_ess(low)
    if compute_ess(high) >= target_ess:
        return 1.0
    root = brentq(lambda x: compute_ess(x) - target_ess, low, high, xtol=tuning.SMC_LOG_INCREMENT_TOL)
    return min(power + np.exp(root), 1.0)


class _Sampler:
    """The positions of all runs, and Markov kernels that leave their tempered posterior invariant."""

    def __init__(
        self,
        program: Program,
        start: Population,
        views: FloatArray,
        owners: Sequence[int] | IndexArray,
        rng: np.random.Generator,
        first_step: FirstStep | None,
    ) -> None:
        self.program, self.rng, self.views, self.belief = (
            program,
            rng,
            np.concatenate([start.views, views]),
            start.belief,
        )
        self.owners = None if start.owners is None else np.append(start.owners, owners)
        self.new_views, self.power = (
            range(len(start.views), len(self.views)),
            first_step.power if first_step else tuning.SMC_MIN_POWER,
        )
        self.step_size, self.acceptance_rate, self.redraw_rate = (
            tuning.SMC_INITIAL_STEP_SIZE,
            1.0,
            float(program.view_size > 0 and not first_step),
        )
        positions, self.gradient_count = start.positions.reshape(-1, start.positions.shape[2]), 0
        self.positions = np.pad(positions, ((0, 0), (0, len(views) * program.view_size)))
        self.object_columns, self.view_columns = program.split_position(
            np.arange(self.positions.shape[1]), len(self.views)
        )
        self.discrete = {
            int(column): latent.support
            for latent, columns in program.get_columns().items()
            for column in (self.object_columns[:, columns].ravel() if latent.support else ())
            if latent.support and column not in start.fixed_columns
        }
        self.is_moving = ~np.isin(np.arange(self.positions.shape[1]), [*start.fixed_columns, *self.discrete])
        for index in self.new_views:
            self.positions[:, self.view_columns[index]] = (
                first_step.latents if first_step else self._sample_view_latents(index)
            )
        if not first_step:
            terms = self._evaluate_new_views()
            check_prior_draws(
                terms.object_prior + terms.view_prior,
                terms.likelihood,
                self._run_trajectories(0).has_finite_gradient,
                views,
            )

    def raise_power(self, run_count: int, step_count: int) -> FloatArray:
        """Take step number `step_count` of the power, and return its log weights (runs, particles)."""
        _, _, previous, slopes = np.sum(self._evaluate_new_views(), 1).reshape(4, run_count, -1)
        # The first particles are prior draws, whatever a program's own path gives at a power near 0.
        previous = np.maximum(previous, _LOG_ZERO) if step_count > 1 else 0
        self.power = 1.0 if step_count == tuning.SMC_MAX_STEPS else _find_next_power(slopes, self.power)
        return self._evaluate_new_views().likelihood.sum(0).reshape(run_count, -1) - previous

    def move_particles(self) -> None:
        """Redraw each new view's latents and each discrete latent, then run Hamiltonian trajectories."""
        if self.redraw_rate > tuning.SMC_MIN_REDRAW_ACCEPTANCE:
            self.redraw_rate = max(map(self._redraw_view_latents, self.new_views))
        for column, support in self.discrete.items():
            proposals = self.positions.copy()
            proposals[:, column] = self.rng.choice(support, len(proposals))
            kernel = partial(_evaluate_density, self.program, self._get_density_arguments())
            current, proposed = (
                map_padded_batches(kernel, tuning.SMC_BATCH_SIZE, x) for x in (self.positions, proposals)
            )
            self.positions = np.where(
                self._accept_proposals(proposed, current)[:, None], proposals, self.positions
            )
        if self.is_moving.any():
            move = self._run_trajectories(self.step_size)
            self.positions, self.acceptance_rate = move.position, float(move.acceptance_rate.mean())
            factor = np.exp(
                tuning.SMC_ADAPTATION_RATE * (self.acceptance_rate - tuning.SMC_TARGET_ACCEPTANCE)
            )
            self.step_size = min(self.step_size * factor, tuning.SMC_MAX_STEP_SIZE)

    def _evaluate_new_views(self) -> ViewTerms:
        """Return the terms (new views, particles) at the current positions."""
        return ViewTerms._make(
            np.stack(
                [self._evaluate_view(i, self.positions[:, self.view_columns[i]]) for i in self.new_views], 1
            )
        )

    def _redraw_view_latents(self, view_index: int) -> float:
        """Make an independence Metropolis step, which can reach any mode. Return its acceptance rate."""
        columns, proposals = self.view_columns[view_index], self._sample_view_latents(view_index)
        current, proposed = (
            self._evaluate_view(view_index, x).likelihood for x in (self.positions[:, columns], proposals)
        )
        is_accepted = self._accept_proposals(proposed, current)
        self.positions[np.ix_(is_accepted, columns)] = proposals[is_accepted]
        return float(is_accepted.mean())

    def _accept_proposals(self, proposed: FloatArray, current: FloatArray) -> BoolArray:
        """Return the outcomes of Metropolis tests of log densities. A NaN is a rejection."""
        return proposed > current - self.rng.standard_exponential(len(current))

    def _get_view_context(self, view_index: int) -> tuple[Program, FloatArray, FloatArray]:
        """Return the program for view `view_index` alone, that view, and the latents of its object."""
        program = self.program.with_target(view_index >= len(self.views) - self.program.target_count)
        owner = 0 if self.owners is None else self.owners[view_index]
        return program, self.views[view_index], self.positions[:, self.object_columns[owner]]

    def _sample_view_latents(self, view_index: int) -> FloatArray:
        """Return prior draws of the latents of view `view_index`, given each particle's object."""
        program, view, objects = self._get_view_context(view_index)
        return sample_positions(program, view, len(objects), self.rng, objects)[:, program.object_size :]

    def _evaluate_view(self, view_index: int, latents: FloatArray) -> ViewTerms:
        """Return the terms (particles,) of one new view at its `latents`."""
        program, view, objects = self._get_view_context(view_index)
        return evaluate_positions(program, view, np.hstack([objects, latents]), self.power)

    def _get_density_arguments(self) -> tuple:
        """Return the arguments of `compute_terms` after the position, at the current power."""
        powers = np.where(np.arange(len(self.views)) < self.new_views.start, 1, self.power)
        return self.views, powers, self.owners, self.belief

    def _run_trajectories(self, step_size: float) -> Move:
        kernel = partial(
            _run_trajectories,
            self.program,
            self._get_density_arguments(),
            np.float64(step_size),
            self.is_moving,
        )
        move = map_padded_batches(
            kernel, tuning.SMC_BATCH_SIZE, self.positions, MoveNoise.draw(self.rng, *self.positions.shape)
        )
        self.gradient_count += len(self.views) * int(move.step_count.sum())
        return move


def _bind_density(program: Program, arguments: tuple) -> Callable[[Array], Array]:
    return lambda position: jnp.add(*program.compute_terms(position, *arguments))


@partial(compile_kernel, static_argnums=0)
def _evaluate_density(program: Program, arguments: tuple, positions: Array) -> Array:
    return map_last_axis(_bind_density(program, arguments), positions.T)


@partial(compile_kernel, static_argnums=0)
def _run_trajectories(
    program: Program, arguments: tuple, step_size: Array, is_moving: Array, positions: Array, noise: MoveNoise
) -> Move:
    return move_particles(_bind_density(program, arguments), positions, noise, step_size, is_moving)
