"""log P(V | T) = log mean_runs Z(T, V) - log mean_runs Z(T), by sequential Monte Carlo in any program.

A run tempers in the stored views, which gives Z(T), and then a target, which gives Z(T, V). Runs are added in
rounds. The error is the jackknife's over all runs.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bayesview.backend.threads import map_threads
from bayesview.backend.types import FloatArray
from bayesview.inference import tuning
from bayesview.inference.estimate import Estimate, LogIntegral, Method, Status, StoppingCriterion
from bayesview.inference.integrate.smc import (
    FirstStep,
    Population,
    extend_population,
    from_prior,
    resample_runs,
    select_object,
)
from bayesview.inference.integrate.view_proposal import (
    AlignedParticles,
    ViewProposal,
    align_particles,
    find_reference_shape,
)
from bayesview.inference.programs.density import Program, ShapeGaussian
from bayesview.inference.programs.structure import RotationSite


class ParticleStore:
    """The particles of the rounds needed so far, given the stored views of one or more `objects`.

    Objects are in one store if they have shared latents. `site` holds a view's rotation.
    """

    def __init__(
        self, program: Program, site: RotationSite | None, objects: Sequence[FloatArray], seed: int
    ) -> None:
        self.program, self.site, self.seed, self.object_count = program, site, seed, len(objects)
        self.views = np.concatenate(objects, dtype=float)
        self.owners = np.repeat(np.arange(len(objects)), [len(views) for views in objects])
        self.rounds: list[tuple[Population, int]] = []  # Each with its number of gradient evaluations.
        self.state_count = tuning.PROGRAM_STATES if len(objects) == 1 else tuning.PROGRAM_SHARED_STATES
        self._references: dict[int, FloatArray] = {}
        self._aligned: dict[tuple[int, int], AlignedParticles] = {}

    def create_rng(self, round_index: int, *targets: FloatArray) -> np.random.Generator:
        """Return a generator that depends only on the seed, `round_index`, the stored views and `targets`."""
        digests = (zlib.crc32(views.tobytes()) for views in (self.views, *targets))
        return np.random.default_rng([self.seed, round_index, *digests])

    def add_round(self) -> None:
        """Draw the particles of the next round."""
        size = tuning.PROGRAM_ROUND_SIZES[len(self.rounds)] * tuning.PROGRAM_STATES
        self.rounds.append(self._draw_population(size, self.create_rng(len(self.rounds))))

    def get_aligned_particles(self, index: int, round_index: int) -> AlignedParticles:
        """Return the latents of object `index` in a round, aligned to its shapes in the first round."""
        if (index, round_index) not in self._aligned:
            positions = select_object(self.program, self.rounds[round_index][0], index).positions
            latents = positions.reshape(-1, positions.shape[2])[:, : self.program.object_size]
            if self.site and not round_index:
                self._references[index] = find_reference_shape(self.program, latents)
            self._aligned[index, round_index] = align_particles(
                self.program, latents, self._references.get(index)
            )
        return self._aligned[index, round_index]

    def _draw_population(self, size: int, rng: np.random.Generator) -> tuple[Population, int]:
        if not len(self.views):
            return from_prior(self.program, tuning.PROGRAM_RUNS, size, rng, self.object_count), 0
        start = from_prior(
            self.program, tuning.PROGRAM_RUNS, size // self.state_count, rng, self.object_count
        )
        population, diagnostics = extend_population(
            self.program, start, self.views, rng, owners=self.owners, state_count=self.state_count
        )
        return population, diagnostics.gradients


class PointEstimate(NamedTuple):
    """What stands for the posterior of an object's latents."""

    latents: FloatArray  # (object_size,)
    belief: ShapeGaussian | None = None  # Of the shape. The other latents are fixed.


class EstimateStore(ParticleStore):
    """Particles that are drawn from one object's `estimate`, and so have no stored views."""

    def __init__(
        self, program: Program, site: RotationSite | None, estimate: PointEstimate, seed: int
    ) -> None:
        super().__init__(program, site, [np.zeros((0, program.num_points, 2))], seed)
        self.estimate = estimate

    def _draw_population(self, size: int, rng: np.random.Generator) -> tuple[Population, int]:
        (latents, belief), columns = self.estimate, self.program.get_shape_columns()
        positions, is_fixed = np.tile(latents, (tuning.PROGRAM_RUNS, size, 1)), np.ones(len(latents), bool)
        if belief:
            noise = rng.standard_normal((tuning.PROGRAM_RUNS, size, *belief.mean.shape))
            shapes = belief.mean + np.einsum("kij,...kj->...ki", np.linalg.inv(belief.whitening), noise)
            positions[..., columns], is_fixed[columns] = shapes.reshape(tuning.PROGRAM_RUNS, size, -1), False
        fixed_columns = tuple(np.flatnonzero(is_fixed).tolist())
        return Population(
            self.views, positions, np.zeros(tuning.PROGRAM_RUNS), None, belief, fixed_columns
        ), 0


class ParticleRatio:
    """Z(T, V) / Z(T) for a `target` V of object `index` of the `store`, or Z(T) without one.

    Unless `moves_all_objects`, the target only reweights the shared latents, at a cost that other objects do
    not add to.
    """

    def __init__(
        self,
        store: ParticleStore,
        index: int = 0,
        target: FloatArray | None = None,
        moves_all_objects: bool = False,
    ) -> None:
        self.store, self.index, self.target, self.moves_all_objects = store, index, target, moves_all_objects
        self.round_count, self.gradients, self.value, self.error = 0, 0, -np.inf, np.inf
        self._log_terms = np.zeros((2, 0))  # Each run's numerator and denominator, weighted by its size.
        self._proposal: ViewProposal | None = None

    @property
    def is_within_budget(self) -> bool:
        """Whether another round is allowed."""
        return (
            self.round_count < len(tuning.PROGRAM_ROUND_SIZES)
            and self.gradients < tuning.PROGRAM_MAX_GRADIENTS * self.store.object_count
        )

    def add_round(self) -> None:
        """Run one more round, and update the log ratio and its standard error."""
        start, gradients = self.store.rounds[self.round_count]
        log_terms = start.log_evidence, np.zeros(tuning.PROGRAM_RUNS)
        if self.target is not None:
            # The evidence of many objects is too noisy to weight the runs, and says little about one of them.
            start = start._replace(log_evidence=start.log_evidence * (self.store.object_count == 1))
            log_evidence, target_gradients = self._add_target(start, self.target)
            log_terms, gradients = (log_evidence, start.log_evidence), max(gradients, target_gradients)
        self._log_terms = np.concatenate(
            [self._log_terms, np.array(log_terms) + np.log(start.positions.shape[1])], 1
        )
        self.round_count, self.gradients = self.round_count + 1, self.gradients + gradients
        with np.errstate(invalid="ignore"):
            jackknife = np.subtract(*_compute_leave_one_out_sums(self._log_terms))
        self.value = np.subtract(*logsumexp(self._log_terms, 1))
        self.error = jackknife.std() * np.sqrt(len(jackknife) - 1) if np.isfinite(jackknife).all() else np.inf

    def _add_target(self, start: Population, target: FloatArray) -> tuple[FloatArray, int]:
        """Return each run's log evidence with the `target`, and the number of gradient evaluations."""
        store, program, first_step = self.store, self.store.program.with_target(), None
        rng, size = store.create_rng(self.round_count, target), start.positions.shape[1] // store.state_count
        start = start if self.moves_all_objects else select_object(program, start, self.index)
        if 0 < program.view_size <= tuning.VIEW_PROPOSAL_MAX_SIZE:
            particles = store.get_aligned_particles(self.index, self.round_count)
            self._proposal = self._proposal or ViewProposal(
                program, store.site, target, particles, store.seed
            )
            latents, log_weights = self._proposal.draw(particles, self.round_count, rng)
            log_means, ancestors, _ = resample_runs(log_weights.reshape(tuning.PROGRAM_RUNS, -1), size, rng)
            start, first_step = (
                start._replace(log_evidence=start.log_evidence + log_means),
                FirstStep(latents[ancestors], self._proposal.power),
            )
        else:
            ancestors = np.arange(tuning.PROGRAM_RUNS * size) * store.state_count
        positions = start.positions.reshape(-1, start.positions.shape[2])[ancestors].reshape(
            tuning.PROGRAM_RUNS, size, -1
        )
        end, diagnostics = extend_population(
            program, start._replace(positions=positions), target[None], rng, 0, [self.index], first_step
        )
        return end.log_evidence, diagnostics.gradients


def fit_round(stores: Sequence[ParticleStore], round_index: int) -> None:
    """Add round `round_index` to those `stores` that do not have it."""
    missing = dict.fromkeys(one for one in stores if len(one.rounds) == round_index)
    map_threads(ParticleStore.add_round, missing, "Fitting objects")


def refine_ratios(ratios: Sequence[ParticleRatio], criterion: StoppingCriterion) -> Estimate:
    """Add rounds to `ratios` until each has one, and meets `criterion` or exceeds its budget."""
    while True:
        result = LogIntegral(*np.array([(ratio.value, ratio.error) for ratio in ratios]).reshape(-1, 2).T)
        is_negligible = compute_heuristic_bound(result) < criterion.prune_threshold
        is_unmet = ~(result.error <= criterion.tol) & ~is_negligible
        selected = [
            one
            for one, flag in zip(ratios, is_unmet, strict=True)
            if not one.round_count or (flag and one.is_within_budget)
        ]
        if not selected:
            break
        for round_index in sorted({ratio.round_count for ratio in selected}):
            fit_round([ratio.store for ratio in selected if ratio.round_count == round_index], round_index)
        map_threads(ParticleRatio.add_round, selected, "Scoring views")
    estimate = Estimate.from_integral(result, Method.SMC, criterion)
    estimate.status[is_negligible] = Status.NEGLIGIBLE
    return estimate


def compute_heuristic_bound(estimate: LogIntegral) -> FloatArray:
    """Return a value that each true log ratio is probably below."""
    linear = tuning.PROGRAM_MARGIN_LINEAR * np.fmin(estimate.error, 1e100)
    return estimate.value + linear + tuning.PROGRAM_MARGIN_QUADRATIC * np.fmin(estimate.error, 1) ** 2


def _compute_leave_one_out_sums(log_terms: FloatArray) -> FloatArray:
    """Return the log of the sum of all other `log_terms` along the last axis, without cancellation."""
    padded = np.pad(log_terms, ((0, 0), (1, 1)), constant_values=-np.inf)
    before, after = np.logaddexp.accumulate(padded, 1), np.logaddexp.accumulate(padded[:, ::-1], 1)[:, ::-1]
    return np.logaddexp(before[:, :-2], after[:, 2:])
