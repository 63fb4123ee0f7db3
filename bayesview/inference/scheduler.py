"""Which pairs of targets and objects to estimate, and to what tolerance.

An error e in log P(V | T) moves that object's posterior probability p by e p (1 - p). So a pair gets

    tolerance = min(tol * max(1, min_stake / stake), coarse_tol),    stake = p (1 - p),

and the stake is larger where the pair decides the odds against a rival hypothesis. Every round is one call
of the scorer: each target's best pair, then all pairs that the bounds do not exclude, then refinement.
Every decision depends only on the pairs of one target.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logsumexp

from bayesview.backend.trees import put_rows, take_rows
from bayesview.backend.types import BoolArray, FloatArray, IndexArray
from bayesview.inference import tuning
from bayesview.inference.estimate import AccuracyMode, Estimate, Method, Status, StoppingCriterion
from bayesview.inference.scorers.interface import PairScorer, SchedulingPolicy

_MIN_LOG = -1e300  # Replaces -inf where it would be subtracted from itself.


class Query(NamedTuple):
    """The posterior that estimates will be used for."""

    log_prior: FloatArray  # (objects,)
    log_rival: FloatArray  # (targets,): log prior plus log likelihood of one more hypothesis. NaN if unknown.

    @classmethod
    def from_accuracy(
        cls, accuracy: AccuracyMode, log_prior: FloatArray, target_count: int
    ) -> "Query | None":
        """Return the query that gives this `accuracy`, or None if every pair needs the full tolerance."""
        log_rival = np.nan if accuracy is AccuracyMode.LEADING else -np.inf
        return None if accuracy is AccuracyMode.ALL else cls(log_prior, np.full(target_count, log_rival))


def estimate_all_pairs(pairs: PairScorer, shape: tuple[int, int], tol: float) -> Estimate:
    """Return log P(V | T) (targets, objects), every value to `tol`."""
    rows, columns = np.indices(shape).reshape(2, -1)
    estimate = pairs.estimate_pairs(rows, columns, StoppingCriterion.from_tol(tol, len(rows)))
    return Estimate._make(leaf.reshape(shape) for leaf in estimate)


def estimate_relevant_pairs(
    pairs: PairScorer, query: Query, tol: float, policy: SchedulingPolicy
) -> Estimate:
    """Return log P(V | T) (targets, objects), each value as accurate as its stake in `query` requires."""
    coarse_tol, bounds = max(tol, policy.coarse_tol), _Bounds(pairs, query.log_prior, policy)
    best_columns = bounds.select_best()
    best_rows, best_tol = np.arange(len(best_columns)), np.where(np.isnan(query.log_rival), tol, coarse_tol)
    best, is_open = bounds.approximate_decided_pairs(best_columns, query.log_rival)
    if is_open.any():
        criterion = StoppingCriterion(best_tol, np.full_like(best_tol, -np.inf))
        put_rows(
            best, is_open, pairs.estimate_pairs(*take_rows((best_rows, best_columns, criterion), is_open))
        )

    survivors = _Survivors(pairs, query.log_prior, *bounds.find_survivors(best_columns, best))
    is_best = survivors.columns == best_columns[survivors.rows]
    put_rows((survivors.estimate, survivors.tol), is_best, (best, best_tol))
    log_total, pending = bounds.bound_total(best_columns, best), np.flatnonzero(~is_best)
    log_negligible = np.log(policy.negligible_share)
    if len(leading := survivors.select_leading_in_crowded_rows(pending)):
        survivors.update(leading, coarse_tol, log_total + log_negligible)
        log_total = np.maximum(log_total, survivors.sum_rows(_discount_error(survivors.estimate)))
        is_excluded = survivors.bound <= bounds.find_threshold(log_total)[survivors.rows]
        pending = np.flatnonzero(np.isinf(survivors.tol) & ~is_excluded)
    survivors.update(pending, coarse_tol, log_total + log_negligible)

    for slack in tuning.SCHEDULER_REFINEMENT_SLACKS:
        index, needed_tol = survivors.find_inaccurate(query.log_rival, tol, policy)
        error = np.minimum(survivors.tol[index], survivors.estimate.error[index])
        is_refinable = slack * needed_tol < _convert_to_relative(error)
        if not is_refinable.any():
            break
        needed_tol = np.minimum(needed_tol[is_refinable], max(tol, tuning.SCHEDULER_COARSE_TOL))
        survivors.update(index[is_refinable], needed_tol, np.full_like(log_total, -np.inf))
    survivors.excuse_harmless_errors(query.log_rival, tol, policy)

    result = bounds.create_result()
    index, estimate = survivors.rows * len(query.log_prior) + survivors.columns, survivors.estimate
    if len(leading):
        index, estimate = take_rows((index, estimate), estimate.status != Status.NOT_COMPUTED)
    put_rows(Estimate._make(leaf.reshape(-1) for leaf in result), index, estimate)
    return result


class _Bounds:
    """Upper bounds (targets, objects) on log prior plus log likelihood."""

    def __init__(self, pairs: PairScorer, log_prior: FloatArray, policy: SchedulingPolicy) -> None:
        self.pairs, self.log_prior, self.policy = pairs, log_prior, policy
        upper, self.approximation = pairs.bound_pairs()
        self.upper, self.is_tight = np.add(upper, log_prior, order="C"), np.zeros(upper.shape, bool)
        # Strict bounds drop mass, so the pairs share the limit. Half is kept for errors in log P(T).
        divisor = 2 * np.isfinite(log_prior).sum() if self.approximation is None else 1
        self.log_allowance = np.log(policy.dropped_mass / divisor)

    def select_best(self) -> IndexArray:
        """Return the column (targets,) that is likely to have the most mass."""
        if self.approximation is not None:
            return (self.approximation.value + self.log_prior).argmax(1)
        self._tighten_above(self.upper.max(1) - self.policy.tighten_margin)
        return np.where(self.is_tight, self.upper, -np.inf).argmax(1)

    def approximate_decided_pairs(
        self, best_columns: IndexArray, log_rival: FloatArray
    ) -> tuple[Estimate, BoolArray]:
        """Return the approximations of the best pairs, and which of them need an integral.

        A pair needs none if a calibrated screen leaves no mass to the other objects and to `log_rival`.
        """
        if self.approximation is None or not self.policy.is_calibrated:
            return Estimate.create_empty(len(best_columns)), np.ones(len(best_columns), bool)
        best = take_rows(self.approximation, (np.arange(len(best_columns)), best_columns))
        others = np.where(
            np.arange(len(self.log_prior)) == best_columns[:, None], log_rival[:, None], self.upper
        )
        lead = best.value + self.log_prior[best_columns] - logsumexp(np.maximum(others, _MIN_LOG), 1)
        return best, ~(lead > tuning.SCHEDULER_DECIDED_MARGIN - self.log_allowance)

    def bound_total(self, best_columns: IndexArray, best: Estimate) -> FloatArray:
        """Return a likely lower bound (targets,) on the log of the total mass, given the `best` pairs."""
        log_mass = _discount_error(best) + self.log_prior[best_columns]
        if self.approximation is None or not self.policy.is_calibrated:
            return log_mass
        masses = self.approximation.value + self.log_prior - tuning.SCHEDULER_APPROXIMATION_MARGIN
        masses[np.arange(len(masses)), best_columns] = log_mass
        # No pair is trusted to have more mass than the best one proved to have.
        return np.asarray(logsumexp(np.minimum(masses, log_mass[:, None]).clip(_MIN_LOG), 1))

    def find_threshold(self, log_total: FloatArray) -> FloatArray:
        """Return the bound (targets,) below which pairs are excluded, given the `log_total` of all masses."""
        limit = np.maximum(log_total + self.log_allowance, _MIN_LOG)
        if not self.policy.is_calibrated:
            return limit
        ascending = np.sort(self.upper, 1)
        totals = np.exp(np.clip(ascending - limit[:, None], -700, 1)).cumsum(1)
        return np.nextafter(np.where(totals < 1, ascending, _MIN_LOG).max(1), np.inf)

    def find_survivors(
        self, best_columns: IndexArray, best: Estimate
    ) -> tuple[IndexArray, IndexArray, FloatArray]:
        """Return the rows, columns and bounds of the `best` pairs and of those that they do not exclude."""
        best_pairs, log_prior = (np.arange(len(best_columns)), best_columns), self.log_prior[best_columns]
        threshold = self.find_threshold(self.bound_total(best_columns, best))
        if self.approximation is None:
            self._tighten_above(threshold)
        elif not self.policy.is_calibrated:
            # A heuristic that was too low for the best object may be as low for the others.
            excess = best.value + log_prior - np.maximum(self.upper[best_pairs], _MIN_LOG)
            self.upper += np.maximum(excess, 0)[:, None] + tuning.SCHEDULER_HEURISTIC_MARGIN
        self.upper[best_pairs] = np.inf
        index = np.flatnonzero(self.upper >= threshold[:, None])
        return *self._unravel(index), self.upper.reshape(-1)[index]

    def create_result(self) -> Estimate:
        """Return the estimates (targets, objects) that excluded pairs keep."""
        if self.approximation is None:
            return Estimate.create_empty(self.upper.shape, Method.BOUND)
        return Estimate._make(leaf.copy() for leaf in self.approximation)

    def _unravel(self, index: IndexArray) -> tuple[IndexArray, IndexArray]:
        rows = index // len(self.log_prior)  # NumPy vectorizes this division, but not divmod.
        return rows, index - rows * len(self.log_prior)

    def _tighten_above(self, threshold: FloatArray) -> None:
        index = np.flatnonzero((self.upper >= np.maximum(threshold, _MIN_LOG)[:, None]) & ~self.is_tight)
        if len(index):
            (rows, columns), upper = self._unravel(index), self.upper.reshape(-1)
            tight = self.pairs.tighten_bounds(rows, columns) + self.log_prior[columns]
            upper[index], self.is_tight.reshape(-1)[index] = np.minimum(upper[index], tight), True


class _Survivors:
    """The pairs that no bound excludes, sorted by row. Every row has at least one."""

    def __init__(
        self,
        pairs: PairScorer,
        log_prior: FloatArray,
        rows: IndexArray,
        columns: IndexArray,
        bound: FloatArray,
    ) -> None:
        self.pairs, self.rows, self.columns, self.bound = pairs, rows, columns, bound
        self.log_prior, self.row_starts = log_prior[columns], np.searchsorted(rows, np.arange(rows[-1] + 1))
        self.estimate = Estimate.create_empty(len(rows))
        self.tol = np.full(len(rows), np.inf)  # The tolerance that was last requested.

    def update(self, index: IndexArray, tol: FloatArray | float, log_negligible: FloatArray) -> None:
        """Estimate the pairs `index` to `tol`, unless their mass is below `log_negligible` (targets,)."""
        if len(index):
            rows, self.tol[index] = self.rows[index], tol
            criterion = StoppingCriterion(self.tol[index], log_negligible[rows] - self.log_prior[index])
            put_rows(self.estimate, index, self.pairs.estimate_pairs(rows, self.columns[index], criterion))

    def sum_rows(self, log_likelihood: FloatArray) -> FloatArray:
        """Return the log of each row's sum of prior times likelihood."""
        log_mass = log_likelihood + self.log_prior
        peak = np.maximum(np.maximum.reduceat(log_mass, self.row_starts), _MIN_LOG)
        # The floor keeps exp away from its slow path for underflow.
        return peak + np.log(
            np.add.reduceat(np.exp(np.maximum(log_mass - peak[self.rows], -700)), self.row_starts)
        )

    def select_leading_in_crowded_rows(self, index: IndexArray) -> IndexArray:
        """Return the pairs among `index` with the highest bounds, in rows that have very many."""
        is_crowded = np.diff(self.row_starts, append=len(self.rows)) > tuning.SCHEDULER_CROWDED_COUNT
        index = index[is_crowded[self.rows[index]]] if is_crowded.any() else index[:0]
        rows = self.rows[index]
        ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
        return index[np.lexsort((-self.bound[index], rows))[ranks < tuning.SCHEDULER_CROWDED_BATCH]]

    def find_inaccurate(
        self, log_rival: FloatArray, tol: float, policy: SchedulingPolicy
    ) -> tuple[IndexArray, FloatArray]:
        """Return the non-negligible pairs with an error above `tol`, and the tolerance of their stakes."""
        value, error, _, status = self.estimate
        log_total = self.sum_rows(value)
        log_share = value + self.log_prior - log_total[self.rows]
        is_relevant = (log_share >= np.log(policy.negligible_share)) & (status >= Status.CONVERGED)
        index = np.flatnonzero(is_relevant & ~(error <= tol))
        log_odds = np.nan_to_num(log_total - log_rival)  # An unknown rival may be at even odds.
        share = np.exp(log_share[index])
        stake = share * np.maximum(1 - share, (expit(log_odds) * expit(-log_odds))[self.rows[index]])
        return index, tol * np.maximum(policy.min_stake / np.maximum(stake, 1e-30), 1)

    def excuse_harmless_errors(self, log_rival: FloatArray, tol: float, policy: SchedulingPolicy) -> None:
        """Keep the status `NOT_CONVERGED` only for errors that move a probability by more than is allowed."""
        if (is_unconverged := self.estimate.status == Status.NOT_CONVERGED).any():
            index, needed_tol = self.find_inaccurate(log_rival, tol, policy)
            index, needed_tol = take_rows((index, needed_tol), is_unconverged[index])
            relative_error = _convert_to_relative(self.estimate.error[index])
            self.estimate.status[is_unconverged] = Status.NEGLIGIBLE
            self.estimate.status[index] = np.where(
                relative_error <= needed_tol, Status.CONVERGED, Status.NOT_CONVERGED
            )


def _convert_to_relative(error: FloatArray) -> FloatArray:
    """Return the relative error of a mass whose logarithm has this `error`. Small ones are about equal."""
    return np.where(error < tuning.PRUNE_MAX_ERROR, error, np.expm1(np.fmin(error, 5)))


def _discount_error(estimate: Estimate) -> FloatArray:
    """Return each value less three standard errors, or less 1 nat if that is higher."""
    return estimate.value - np.fmin(3 * estimate.error, 1)
