"""log P(V | T) where the orders of the points are too many to enumerate.

Runs of `integrate.orders` take in the stored views T, and each has an unbiased estimate of P(T). Each further
run picks a *parent* among those, in proportion to that estimate, and takes in a target V. P(V | T) is the
mean of their estimates, and its standard error is the jackknife's over parents. Rounds of runs are added
until it meets the tolerance, or the budget is spent.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from bayesview.backend.threads import map_threads
from bayesview.backend.trees import concatenate_rows, take_rows
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.geometry.points import center_points, get_contrast_matrix
from bayesview.inference import evidence, tuning
from bayesview.inference.correspondences import CORRESPONDENCES, get_relative_correspondence
from bayesview.inference.estimate import Estimate, LogIntegral, Method, Status, StoppingCriterion
from bayesview.inference.integrate.orders import OrderProblem, Particles, anneal_views, draw_uniform
from bayesview.inference.problem import Problem
from bayesview.inference.scorers.interface import PairBounds, SchedulingPolicy
from bayesview.inference.units import Units
from bayesview.inference.weights import compute_effective_size, draw_indices

_RUNS = np.arange(tuning.ORDER_RUN_COUNT)


class Runs(NamedTuple):
    """Runs along the first axis."""

    particles: Particles
    log_estimate: FloatArray
    parent: IndexArray  # Runs with different parents are independent.


class SampledOrdersObject:
    """An object of `problem` with stored `views` (r, k, 2), or with none and a known `shape` (k, 3)."""

    def __init__(
        self, problem: Problem, views: FloatArray, tol: float, shape: FloatArray | None = None
    ) -> None:
        world, counts, self.seed, self.tol = problem.world, [len(views), 1], problem.seed, tol
        self.kinds, self.target_units = (
            (world.correspondences[0], get_relative_correspondence(world)),
            Units.from_target_noise(world),
        )
        self.views = _standardize_points(views, Units.from_stored_noise(world), self.kinds[0])
        self.contrasts = get_contrast_matrix(problem.num_points, world.known_position)
        mean, precision = np.zeros((problem.num_points, 3)), 1.0
        if shape is not None:
            mean = (shape if world.known_position else center_points(shape)) / world.require("scale")
            limits = np.multiply(tuning.ORDER_KNOWN_RANGE, problem.gains[1] ** 2)
            precision = float(np.clip(tuning.ORDER_KNOWN_PRECISION, *limits))
        # The kernel has a slot for a target after the stored views.
        codes = np.repeat([CORRESPONDENCES.index(kind) for kind in self.kinds], counts)
        self.problem = OrderProblem(
            np.repeat(problem.gains, counts), codes, float(len(self.contrasts)), mean, precision
        )
        self.is_ordered = (
            len(views) < 2 or self.kinds[0] == "known"
        )  # One view only names the shape's points.
        # Two unordered views leave far more orders open than there are particles to be parents.
        self.has_parents = self.is_ordered or len(views) >= tuning.ORDER_MIN_SOLID_VIEWS
        self._rounds: list[Runs] = []

    def prepare(self) -> None:
        """Compute all that the runs of targets share, so that threads can then run those."""
        _ = self.pool if self.has_parents else self.log_evidence

    @cached_property
    def log_evidence(self) -> LogIntegral:
        """The log evidence of the stored views, to a share of the tolerance if the budget allows."""
        tol = tuning.ORDER_EVIDENCE_TOL_SHARE * self.tol
        if not self.is_ordered:
            return _add_rounds(lambda index: self._get_round(index)[1:], tol)
        rows, criterion = self.contrasts @ self.views[None], StoppingCriterion.from_tol(tol, 1)
        result = evidence.estimate_evidence(rows, self.problem.gains[:-1], criterion, self.seed, tol)
        return take_rows(result.estimate.integral, 0)

    @cached_property
    def pool(self) -> Runs:
        """The runs given the stored views, as many as it takes to have enough effective parents."""
        min_size = np.clip(tuning.ORDER_PARENT_VARIANCE / self.tol**2, *tuning.ORDER_PARENT_COUNTS)
        return collect_runs(self._get_round, min_size)

    def run_target(self, target: FloatArray, index: int) -> Runs:
        """Return round `index` of the runs that estimate the density of `target` (k, 2) in standard units."""
        rng, count = np.random.default_rng([self.seed, index, 1]), len(self.views)
        view = _standardize_points(target[None], self.target_units, self.kinds[1])
        if not self.has_parents:
            start = draw_uniform(np.concatenate([self.views, view]), self.problem.codes, rng)
            particles, log_joint = anneal_views(self.problem, start, 0, count + 1, rng)
            return Runs(particles, log_joint - self.log_evidence.value, index * len(_RUNS) + _RUNS)
        parent = draw_indices(rng, softmax(self.pool.log_estimate), len(_RUNS))
        stored, new = take_rows(self.pool.particles, parent), draw_uniform(view, self.problem.codes[-1:], rng)
        start = Particles._make(
            np.concatenate([x[:, :, :-1], y], 2) for x, y in zip(stored, new, strict=True)
        )
        return Runs(*anneal_views(self.problem, start, count, count + 1, rng), parent)

    def _get_round(self, index: int) -> Runs:
        """Return round `index` of the runs given the stored views. If `is_ordered`, their estimates are 1."""
        while len(self._rounds) <= index:
            rng, count = np.random.default_rng([self.seed, len(self._rounds)]), len(self.views)
            particles = draw_uniform(np.pad(self.views, ((0, 1), (0, 0), (0, 0))), self.problem.codes, rng)
            log_estimate = np.zeros(len(_RUNS))
            if not self.is_ordered:
                ends = range(min(count, tuning.ORDER_MAX_JOINT_VIEWS), count + 1)
                for start, stop in zip([0, *ends], ends, strict=False):
                    particles, log_ratio = anneal_views(self.problem, particles, start, stop, rng)
                    log_estimate += log_ratio
            elif count > 1:
                rows, size = self.contrasts @ self.views, len(_RUNS) * tuning.ORDER_RUN_SIZE
                cameras, weights = evidence.draw_poses(
                    rows, self.problem.gains[:-1], size, int(rng.integers(2**31))
                )
                particles.cameras[:, :, :-1] = cameras[
                    draw_indices(rng, weights, size).reshape(len(_RUNS), -1)
                ]
            self._rounds.append(Runs(particles, log_estimate, len(self._rounds) * len(_RUNS) + _RUNS))
        return self._rounds[index]


class SampledOrdersScorer:
    """The `Scorer` of the stored objects of `problem`, or else of known `shapes` (objects, k, 3)."""

    policy = SchedulingPolicy(tuning.SCHEDULER_COSTLY_MIN_STAKE, tuning.SCHEDULER_COSTLY_NEGLIGIBLE_SHARE)

    def __init__(self, problem: Problem, tol: float, shapes: FloatArray | None = None) -> None:
        self.tol = max(tol, tuning.ORDER_MIN_TOL)
        if shapes is None:
            self.objects = [SampledOrdersObject(problem, views, self.tol) for views in problem.views]
        else:
            self.objects = [SampledOrdersObject(problem, problem.views[0][:0], self.tol, x) for x in shapes]
        self.object_count = len(self.objects)

    @property
    def log_evidence(self) -> Estimate:
        """The log evidence (objects,) of the stored views."""
        integrals = map_threads(lambda one: one.log_evidence, self.objects, "Matching points")
        return Estimate.from_integral(
            LogIntegral(*np.transpose(integrals)), Method.SMC, StoppingCriterion.from_tol(self.tol, 1)
        )

    def bind_targets(self, targets: FloatArray) -> "_Pairs":
        """Return the scorer of the pairs with `targets` (targets, k, 2), which are in the user's units."""
        map_threads(SampledOrdersObject.prepare, self.objects, "Matching points")
        return _Pairs(self.objects, targets)


class _Pairs:
    def __init__(self, objects: list[SampledOrdersObject], targets: FloatArray) -> None:
        self.objects, self.targets = objects, targets
        self._rounds: dict[tuple[int, int, int], tuple[FloatArray, IndexArray]] = {}

    def bound_pairs(self) -> PairBounds:
        shape = len(self.targets), len(self.objects)
        rows, columns = np.indices(shape).reshape(2, -1)
        first = self.estimate_pairs(rows, columns, StoppingCriterion.from_tol(np.inf, len(rows)))
        first = Estimate._make(leaf.reshape(shape) for leaf in first)
        first.status[:] = Status.NEGLIGIBLE
        return PairBounds(_compute_bound(first.integral), first)

    def tighten_bounds(self, rows: IndexArray, columns: IndexArray) -> FloatArray:
        return np.full(len(rows), np.inf)

    def estimate_pairs(self, rows: IndexArray, columns: IndexArray, criterion: StoppingCriterion) -> Estimate:
        tasks = list(zip(rows.tolist(), columns.tolist(), *criterion, strict=True))
        integral = LogIntegral(
            *np.transpose(map_threads(lambda task: self._integrate(*task), tasks, "Matching points"))
        )
        estimate = Estimate.from_integral(integral, Method.SMC, criterion)
        is_negligible = _compute_bound(integral) < criterion.prune_threshold
        estimate.status[is_negligible & (estimate.status == Status.NOT_CONVERGED)] = Status.NEGLIGIBLE
        return estimate

    def _integrate(self, row: int, column: int, tol: float, prune_threshold: float) -> LogIntegral:
        stored = self.objects[column]
        shared_error = 0.0 if stored.has_parents else stored.log_evidence.error

        def get_round(index: int) -> tuple[FloatArray, IndexArray]:
            if (key := (row, column, index)) not in self._rounds:
                self._rounds[key] = stored.run_target(self.targets[row], index)[1:]
            return self._rounds[key]

        return _add_rounds(get_round, tol, prune_threshold, shared_error)


def collect_runs(get_round: Callable[[int], Runs], min_size: float) -> Runs:
    """Return rounds of runs until their estimates, as weights, have the effective size `min_size`."""
    rounds = []
    for index in range(tuning.ORDER_MAX_ROUNDS):
        rounds.append(get_round(index))
        if compute_effective_size(softmax(np.concatenate([one.log_estimate for one in rounds]))) >= min_size:
            break
    return concatenate_rows(rounds)


def _standardize_points(views: FloatArray, units: Units, correspondence: str) -> FloatArray:
    """Return `views` (r, k, 2) in standard form. Unordered points are sorted, so that no order matters."""
    points = units.standardize_points(views)
    order = np.argsort((points**2).sum(-1), kind="stable")
    return np.take_along_axis(points, order[..., None], -2) if correspondence == "unknown" else points


def _compute_bound(integral: LogIntegral) -> FloatArray:
    """Return values that the true integrals are very likely to be below."""
    return integral.value + np.minimum(tuning.ORDER_BOUND_ERRORS * integral.error, tuning.ORDER_MAX_BOUND)


def _add_rounds(
    get_round: Callable[[int], tuple[FloatArray, IndexArray]],
    tol: float,
    prune_threshold: float = -np.inf,
    shared_error: float = 0.0,
) -> LogIntegral:
    """Return the log of the mean estimate of the runs, from rounds of log estimates and their parents.

    The error includes `shared_error`, which all runs have in common.
    """
    for count in range(1, tuning.ORDER_EXTENDED_ROUNDS + 1):
        log_estimates, parents = concatenate_rows([get_round(index) for index in range(count)])
        is_kept, variance = parents != np.unique(parents)[:, None], np.inf
        if (size := len(is_kept)) > 3:
            left_out = logsumexp(np.where(is_kept, log_estimates, -np.inf), 1) - np.log(is_kept.sum(1))
            # The last factor is the variance of a t distribution, as there may be few parents.
            variance = tuning.ERROR_INFLATION**2 * (size - 1) * left_out.var() * (size - 1) / (size - 3)
        value = logsumexp(log_estimates) - np.log(len(log_estimates))
        integral = LogIntegral(value, np.sqrt(variance + shared_error**2))
        is_reachable = variance * count / tuning.ORDER_EXTENDED_ROUNDS + shared_error**2 <= tol**2
        has_budget = count < tuning.ORDER_MAX_ROUNDS or is_reachable
        if integral.error <= tol or _compute_bound(integral) < prune_threshold or not has_budget:
            break
    return integral
