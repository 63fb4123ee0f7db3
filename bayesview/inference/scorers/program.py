"""log P(V | T) in the world of a NumPyro program. A pair takes the first method that meets its tolerance.

1. If the shape integrates out, Z(T, V) / Z(T) from two integrals over the other latents.
2. Sequential Monte Carlo from the particles of the object.
3. With shared latents, the same with moves of every object, so that the target can move those latents far.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesview.backend.threads import map_threads
from bayesview.backend.trees import concatenate_rows, put_rows, take_rows
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.inference import tuning
from bayesview.inference.estimate import Estimate, LogIntegral, Status, StoppingCriterion
from bayesview.inference.integrate.collapsed_program import CollapsedIntegral, CollapsedProgram
from bayesview.inference.problem import ProgramProblem
from bayesview.inference.programs.particles import (
    EstimateStore,
    ParticleRatio,
    ParticleStore,
    PointEstimate,
    compute_heuristic_bound,
    fit_round,
    refine_ratios,
)
from bayesview.inference.scorers.interface import PairBounds, SchedulingPolicy


class _StoredObject(NamedTuple):
    store: ParticleStore
    store_index: int = 0  # Among the objects of `store`.
    collapsed_evidence: Estimate | None = None  # (1,), if the shape integrates out to the tolerance


class ProgramScorer:
    """Stored `objects` in the world of `problem`. Use one of the three constructors."""

    policy = SchedulingPolicy(
        negligible_share=tuning.PROGRAM_NEGLIGIBLE_SHARE, max_pairs=tuning.PROGRAM_MAX_PAIRS
    )

    def __init__(self, problem: ProgramProblem, objects: Sequence[_StoredObject], tol: float) -> None:
        self.problem, self.objects, self.tol, self.object_count = problem, objects, tol, len(objects)
        self.collapsed = CollapsedProgram(problem.program, problem.structure, problem.seed)
        fit_round([one.store for one in objects if not one.collapsed_evidence], 0)

    @classmethod
    def from_views(
        cls, problem: ProgramProblem, tol: float, previous: "ProgramScorer | None" = None
    ) -> "ProgramScorer":
        """Return the scorer of the objects' posteriors, which reuses the unchanged objects of `previous`."""
        program, site, seed = problem.program, problem.structure.rotation, problem.seed
        if program.shared_size:
            # The last object has no views, and stands for a new one.
            store = ParticleStore(program, site, [*problem.views, problem.views[0][:0]], seed)
            return cls(problem, [_StoredObject(store, index) for index in range(len(problem.views))], tol)
        known = {}
        if previous and (previous.problem.program, previous.problem.seed, previous.tol) == (
            program,
            seed,
            tol,
        ):
            known = {one.store.views.tobytes(): one for one in previous.objects}
        keys = [np.array(views, float).tobytes() for views in problem.views]
        missing = {key: views for key, views in zip(keys, problem.views, strict=True) if key not in known}
        known.update(zip(missing, _fit_objects(problem, list(missing.values()), tol), strict=True))
        return cls(problem, [known[key] for key in keys], tol)

    @classmethod
    def from_estimates(
        cls, problem: ProgramProblem, estimates: Sequence[PointEstimate | None], tol: float
    ) -> "ProgramScorer":
        """Return the scorer of objects that are known by their `estimates`, or else only by the prior."""
        program, site = problem.program, problem.structure.rotation
        objects = [
            _StoredObject(EstimateStore(program, site, one, problem.seed))
            if one
            else _fit_objects(problem, [problem.views[0][:0]], tol)[0]
            for one in estimates
        ]
        return cls(problem, objects, max(tol, tuning.GAUSSIAN_MIN_TOL))

    def create_new_object_scorer(self) -> "ProgramScorer":
        """Return the scorer of one object that has no stored views, given the shared latents' posterior."""
        if self.problem.program.shared_size:
            return ProgramScorer(
                self.problem, [_StoredObject(self.objects[0].store, self.object_count)], self.tol
            )
        return self.from_estimates(self.problem, [None], self.tol)

    @cached_property
    def log_evidence(self) -> Estimate:
        """The log evidence (objects,), computed on first use. With shared latents only its sum is defined.

        That sum is then divided in proportion to the objects' numbers of views, as is its variance.
        """
        if self.problem.program.shared_size:
            store = self.objects[0].store
            total = refine_ratios(
                [ParticleRatio(store)], StoppingCriterion.from_tol(self.tol * self.object_count**0.5, 1)
            )
            shares = np.bincount(store.owners, minlength=self.object_count) / len(store.owners)
            return take_rows(total, np.zeros(len(shares), int))._replace(
                value=total.value * shares, error=total.error * shares**0.5
            )
        result = concatenate_rows(
            [one.collapsed_evidence or Estimate.create_empty(1) for one in self.objects]
        )
        rows = np.flatnonzero(result.status == Status.NOT_COMPUTED)
        ratios = [ParticleRatio(self.objects[row].store) for row in rows.tolist()]
        put_rows(result, rows, refine_ratios(ratios, StoppingCriterion.from_tol(self.tol, len(rows))))
        return result

    def bind_targets(self, targets: FloatArray) -> "_ProgramPairs":
        """Return the scorer of the pairs with `targets` (targets, points, 2)."""
        return _ProgramPairs(
            np.array([[_Pair(self.collapsed, one, view) for one in self.objects] for view in targets])
        )


def _fit_objects(problem: ProgramProblem, objects: Sequence[FloatArray], tol: float) -> list[_StoredObject]:
    """Return independent `objects`, each with the evidence of its views if the shape integrates out."""
    collapsed = CollapsedProgram(problem.program, problem.structure, problem.seed)

    def fit_object(views: FloatArray) -> _StoredObject:
        store, evidence = (
            ParticleStore(problem.program, problem.structure.rotation, [views], problem.seed),
            None,
        )
        if collapsed.supports(np.concatenate([views, np.zeros((1, *views.shape[1:]))])):
            criterion = StoppingCriterion.from_tol(
                tuning.PROGRAM_STORED_SHARE * min(tol, tuning.SCHEDULER_COARSE_TOL), 1
            )
            evidence = (
                collapsed.create_integral(views).estimate(criterion)
                if len(views)
                else Estimate.from_closed_form(np.zeros(1))
            )
            is_usable = evidence.error[0] < tuning.MAX_STORED_SHARE * tol
            evidence = evidence._replace(status=np.full(1, Status.CONVERGED, np.int8)) if is_usable else None
        return _StoredObject(store, 0, evidence)

    return map_threads(fit_object, objects, "Fitting objects")


class _Pair:
    """The work so far on one `target` and one `stored` object."""

    def __init__(self, collapsed: CollapsedProgram, stored: _StoredObject, target: FloatArray) -> None:
        self.collapsed, self.evidence = collapsed, stored.collapsed_evidence
        self.views = np.concatenate([stored.store.views, target[None]]) if self.evidence else target[None]
        self.is_collapsed = bool(self.evidence) and collapsed.supports(self.views)
        self.local, self.joint = (
            ParticleRatio(stored.store, stored.store_index, target, flag) for flag in (False, True)
        )

    @cached_property
    def integral(self) -> CollapsedIntegral:
        return self.collapsed.create_integral(self.views, has_target=True)

    def estimate_collapsed(self, criterion: StoppingCriterion) -> Estimate:
        """Return the estimate (1,) from the two collapsed integrals."""
        assert self.evidence
        value, error = self.evidence.integral
        joint = self.integral.estimate(criterion.derive_joint(self.evidence.integral))
        return Estimate.from_integral(
            LogIntegral(joint.value - value, np.hypot(joint.error, error)), joint.method, criterion
        )


class _ProgramPairs:
    def __init__(self, pairs: np.ndarray) -> None:
        self.pairs = pairs  # (targets, objects) of `_Pair`

    def bound_pairs(self) -> PairBounds:
        rows, columns = np.indices(self.pairs.shape).reshape(2, -1)
        first = self.estimate_pairs(rows, columns, StoppingCriterion.from_tol(np.inf, len(rows)))
        first = Estimate._make(leaf.reshape(self.pairs.shape) for leaf in first)
        first.status[:] = Status.NEGLIGIBLE
        return PairBounds(compute_heuristic_bound(first.integral), first)

    def tighten_bounds(self, rows: IndexArray, columns: IndexArray) -> FloatArray:
        return np.full(len(rows), np.inf)

    def estimate_pairs(self, rows: IndexArray, columns: IndexArray, criterion: StoppingCriterion) -> Estimate:
        pairs, result = self.pairs[rows, columns], Estimate.create_empty(len(rows))

        def estimate_collapsed(row: int) -> Estimate:
            estimate = pairs[row].estimate_collapsed(take_rows(criterion, [row]))
            return estimate if np.isfinite(estimate.error[0]) else Estimate.create_empty(1)

        if len(index := np.flatnonzero([pair.is_collapsed for pair in pairs])):
            put_rows(result, index, concatenate_rows(map_threads(estimate_collapsed, index, "Scoring views")))
        index = np.flatnonzero(np.isin(result.status, [Status.NOT_COMPUTED, Status.NOT_CONVERGED]))
        ratios, criterion = [pair.local for pair in pairs[index]], take_rows(criterion, index)
        if pairs[0].local.store.object_count > 1:
            # Reweighting the shared latents fails if the target moves them far, as the first round shows.
            first = refine_ratios(ratios, criterion._replace(tol=criterion.tol + np.inf))
            is_shifted = first.error > np.maximum(criterion.tol, tuning.PROGRAM_MAX_LOCAL_ERROR)
            ratios = [
                pair.joint if flag else pair.local
                for pair, flag in zip(
                    pairs[index], is_shifted & (first.status != Status.NEGLIGIBLE), strict=True
                )
            ]
        sampled = refine_ratios(ratios, criterion)
        is_better = (sampled.status != Status.NOT_CONVERGED) | ~(sampled.error > result.error[index])
        # Both methods err by missing mass, so a value that is plainly lower never replaces a higher one.
        margins = 3 * (np.fmin(sampled.error, 1) + np.fmin(result.error[index], 1))
        is_better &= ~(sampled.value + margins < result.value[index])
        put_rows(result, index[is_better], take_rows(sampled, is_better))
        return result
