"""log P(V | T) in any linear-Gaussian world, and for views with missing points.

    P(V | T) = E_{poses | T} E_A[P(V | A, poses, T)] = P(T, V) / P(T)

Given all poses the shape integrates out. The first form averages over a table of draws of the stored poses.
Where that is unreliable or misses its criterion, the second integrates over all poses at once. No strict
bound holds, so every pair is screened by a Laplace approximation under its object's summary. Lengths are in
units of the noise.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

from bayesview.backend.batching import split_range
from bayesview.backend.device import get_batch_multiplier
from bayesview.backend.threads import map_threads
from bayesview.backend.trees import concatenate_rows, put_rows, take_rows
from bayesview.backend.types import BoolArray, FloatArray, IndexArray
from bayesview.density.latents import LatentLayout, ShapeBelief, ViewProblem
from bayesview.inference import tuning
from bayesview.inference.estimate import Estimate, LogIntegral, Method, Status, StoppingCriterion
from bayesview.inference.integrate import all_poses, new_view
from bayesview.inference.modes.joint_starts import append_targets, generate_joint_starts
from bayesview.inference.modes.search import InitialPoses
from bayesview.inference.precision import map_precisions
from bayesview.inference.resolved_world import ResolvedWorld, StandardizedViews
from bayesview.inference.scorers.interface import PairBounds, SchedulingPolicy, split_by_group
from bayesview.inference.stored_objects import GaussianObject, SampledObject, refine_objects

_Objects: TypeAlias = NDArray[Any]
"""The `GaussianObject` or `SampledObject` of each pair."""

_Step = Callable[[IndexArray, IndexArray, _Objects, StoppingCriterion, Estimate], Estimate]
"""Improves the estimates of one batch, given its rows, columns, objects and criterion."""


class GaussianScorer:
    """`objects` of a resolved `world`, each given as a Gaussian shape or learned from stored views."""

    policy = SchedulingPolicy(
        min_stake=tuning.SCHEDULER_COSTLY_MIN_STAKE,
        negligible_share=tuning.SCHEDULER_COSTLY_NEGLIGIBLE_SHARE,
        dropped_mass=tuning.GAUSSIAN_SCREENED_MASS,
        coarse_tol=tuning.JOINT_LAPLACE_ERROR,
        max_pairs=tuning.GAUSSIAN_MAX_PAIRS,
        is_calibrated=True,
    )

    def __init__(
        self, world: ResolvedWorld, objects: Sequence[GaussianObject | SampledObject], tol: float, seed: int
    ) -> None:
        self.world, self.objects, self.tol, self.seed = world, objects, tol, seed
        self.object_count = len(objects)
        self.summaries = jax.tree.map(lambda *leaves: np.stack(leaves), *(one.summary for one in objects))
        self._refined: dict[tuple[int, float], SampledObject] = {}
        # Given shapes with equally many modes of variation share a batch. A learned object has its own.
        self.table_groups = np.array(
            [
                -1 - one.belief.shape.modes.shape[1] if isinstance(one, GaussianObject) else i
                for i, one in enumerate(objects)
            ]
        )
        # The number of stored views, or 0 if there is no joint integral.
        self.joint_groups = np.array(
            [
                len(one.stored_views.views) if isinstance(one, SampledObject) and one.is_joint else 0
                for one in objects
            ]
        )
        # Where the stored poses leave the shape uncertain, few of their draws suit any one target.
        flexibility = np.sqrt((self.summaries.belief.shape.modes**2).sum((1, 2)).mean(1))
        self.is_flexible = flexibility > tuning.GAUSSIAN_MAX_TABLE_FLEXIBILITY

    @property
    def log_evidence(self) -> Estimate:
        """The log evidence (objects,) of the stored views, which is computed to `tol` on first use."""
        objects = self.get_objects(np.arange(self.object_count), np.full(self.object_count, self.tol))
        integral = LogIntegral(*np.transpose([one.log_evidence for one in objects]))
        sampler = np.where(self.joint_groups > 0, Method.MIXTURE, Method.SMC)
        method = np.where(integral.error == 0, Method.CLOSED_FORM, sampler)
        return Estimate.from_integral(integral, method, StoppingCriterion.from_tol(self.tol, 1))

    def bind_targets(self, targets: StandardizedViews) -> "_GaussianPairs":
        """Return the scorer of the pairs with `targets`."""
        return _GaussianPairs(self, targets)

    def get_objects(self, columns: IndexArray, tols: FloatArray) -> list[GaussianObject | SampledObject]:
        """Return the objects `columns`, each fitted accurately enough for a pair with that entry of `tols`.

        The accuracies are on a fixed ladder, so that no fit depends on which pairs asked for it.
        """
        levels = np.floor(np.log2(np.clip(tols / self.tol, 1, 2**20)))
        keys = list(zip(columns.tolist(), tuning.GAUSSIAN_STORED_SHARE * self.tol * 2**levels, strict=True))
        pending = {
            (column, tol): one
            for column, tol in keys
            if isinstance(one := self.objects[column], SampledObject)
            and one.is_joint
            and one.log_evidence.error > tol
            and (column, tol) not in self._refined
        }
        if pending:
            refined = refine_objects(list(pending.values()), np.array([tol for _, tol in pending]))
            self._refined.update(zip(pending, refined, strict=True))
        return [self._refined.get(key) or self.objects[key[0]] for key in keys]


class _GaussianPairs:
    def __init__(self, scorer: GaussianScorer, targets: StandardizedViews) -> None:
        self.scorer, self.world, self.targets, self.seed = scorer, scorer.world, targets, scorer.seed
        self.layout = self.world.build_layout(1, target=True, frame="absolute")
        table_bytes = new_view.ROUND_SIZE * sum(
            8 * np.size(leaf) for leaf in jax.tree.leaves(self.world.prior)
        )
        self.get_table = lru_cache(tuning.GAUSSIAN_CACHE_BYTES // table_bytes + 2)(
            SampledObject.compute_beliefs
        )
        counts = (targets.weights > 0).sum(1)
        self.is_sparse = counts < min(tuning.GAUSSIAN_MIN_TABLE_POINTS, targets.weights.shape[1])

    def bound_pairs(self) -> PairBounds:
        shape = len(self.targets.views), self.scorer.object_count

        def screen_batch(part: slice) -> FloatArray:
            return self._screen_pairs(*np.divmod(np.arange(part.start, part.stop), shape[1]))

        batches = split_range(shape[0] * shape[1], tuning.GAUSSIAN_SCREEN_BATCH * get_batch_multiplier())
        laplace = np.concatenate(map_threads(screen_batch, batches, "Screening objects")).reshape(shape)
        slack = (self.targets.weights > 0) @ self.scorer.summaries.log_density_margin.T
        return PairBounds(laplace + tuning.GAUSSIAN_SCREEN_SLACK * slack, Estimate.from_laplace(laplace))

    def tighten_bounds(self, rows: IndexArray, columns: IndexArray) -> FloatArray:
        return np.full(len(rows), np.inf)

    def estimate_pairs(self, rows: IndexArray, columns: IndexArray, criterion: StoppingCriterion) -> Estimate:
        scorer, result = self.scorer, Estimate.create_empty(len(rows))
        is_coarse = criterion.tol >= tuning.JOINT_LAPLACE_ERROR
        criterion = criterion._replace(
            tol=criterion.tol.clip(0, max(scorer.tol, tuning.SCHEDULER_COARSE_TOL))
        )
        objects = np.array(scorer.get_objects(columns, criterion.tol), object)
        view_counts, table_groups = scorer.joint_groups[columns], scorer.table_groups[columns]
        # Each refit of an object has tables of its own.
        table_groups = np.where(table_groups < 0, table_groups, [id(one) for one in objects])

        def run_step(step: _Step, is_selected: BoolArray, groups: IndexArray, batch_size: int) -> None:
            def run_batch(index: IndexArray) -> None:
                put_rows(result, index, step(*take_rows((rows, columns, objects, criterion, result), index)))

            selected, batch_size = np.flatnonzero(is_selected), batch_size * get_batch_multiplier()
            map_threads(
                run_batch,
                [selected[x] for x in split_by_group(groups, selected, batch_size)],
                "Scoring views",
            )

        def find_pending() -> BoolArray:
            return np.isin(result.status, (Status.NOT_COMPUTED, Status.NOT_CONVERGED)) & (view_counts > 0)

        uses_table = (view_counts == 0) | ~(scorer.is_flexible[columns] | self.is_sparse[rows])
        run_step(self._average_over_table, uses_table, table_groups, tuning.GAUSSIAN_TABLE_BATCH)
        run_step(
            self._approximate_jointly, find_pending() & is_coarse, view_counts, tuning.GAUSSIAN_LAPLACE_BATCH
        )
        run_step(self._integrate_jointly, find_pending(), view_counts, tuning.GAUSSIAN_JOINT_BATCH)
        return result

    def _average_over_table(
        self,
        rows: IndexArray,
        columns: IndexArray,
        objects: _Objects,
        criterion: StoppingCriterion,
        _current: Estimate,
    ) -> Estimate:
        """Integrate over the target's pose, averaging over draws of the stored poses if there are any."""
        if isinstance(first := objects[0], GaussianObject):
            problem = self._build_problem(
                rows, concatenate_rows(take_rows(one.belief, None) for one in objects)
            )
            summary = take_rows(self.scorer.summaries.belief, columns)
            integral = new_view.integrate_given_belief(self.layout, problem, summary, criterion, self.seed)
            return Estimate.from_integral(integral, Method.MIXTURE, criterion)

        def get_beliefs(index: int) -> ShapeBelief:
            return self.get_table(first, index if first.is_joint else index % tuning.GAUSSIAN_CHAIN_SWEEPS)

        mixture = new_view.build_proposal(self.layout, self._build_summary_problem(rows, columns), self.seed)
        problem, rounds = (
            self._build_problem(rows, None),
            0 if first.is_joint else tuning.GAUSSIAN_CHAIN_ROUNDS,
        )
        integral, _ = new_view.integrate_over_beliefs(
            self.layout, problem, mixture, get_beliefs, criterion, self.seed, rounds
        )
        return Estimate.from_integral(integral, Method.POSE_TABLE, criterion)

    def _approximate_jointly(
        self,
        rows: IndexArray,
        columns: IndexArray,
        objects: _Objects,
        _criterion: StoppingCriterion,
        _current: Estimate,
    ) -> Estimate:
        """Approximate log P(T, V) - log P(T) without sampling."""
        layout, problem, starts, stored = self._build_joint_problem(rows, objects, tuning.JOINT_LAPLACE_DRAWS)
        both = map_precisions(partial(all_poses.approximate_evidence, layout), np.inf, problem, starts)
        # Each approximation can miss a mode that the other finds. A value that is too high gets refined.
        value = np.maximum(
            both - stored.value, self._screen_pairs(rows, columns) - tuning.JOINT_SCREEN_DISCOUNT
        )
        integral = LogIntegral(value, np.full(len(rows), tuning.JOINT_LAPLACE_ERROR))
        return Estimate.from_integral(integral, Method.LAPLACE, StoppingCriterion.from_tol(np.inf, len(rows)))

    def _integrate_jointly(
        self,
        rows: IndexArray,
        _: IndexArray,
        objects: _Objects,
        criterion: StoppingCriterion,
        current: Estimate,
    ) -> Estimate:
        """Estimate log P(T, V) - log P(T), and return the better of that and the `current` estimate."""
        layout, problem, starts, stored = self._build_joint_problem(rows, objects, tuning.JOINT_START_DRAWS)

        def integrate_rows(
            problem: ViewProblem, criterion: StoppingCriterion, starts: InitialPoses
        ) -> LogIntegral:
            settings = self.seed + 1, tuning.JOINT_BUDGETS, starts
            return all_poses.integrate_all_poses(layout, problem, criterion, *settings)[0]

        joint_criterion = criterion.derive_joint(stored)
        both = map_precisions(integrate_rows, joint_criterion.tol, problem, joint_criterion, starts)
        ratio = LogIntegral(both.value - stored.value, np.hypot(both.error, stored.error))
        result = _select(
            (both.error == 0) & (ratio.value < criterion.prune_threshold),
            Estimate.from_laplace(ratio.value),
            Estimate.from_integral(ratio, Method.MIXTURE, criterion),
        )
        # Both methods err by missing mass, so an earlier estimate is kept only if it is not lower.
        is_better = (current.error < ratio.error) & (current.value > ratio.value - 3 * current.error)
        return _select(is_better, current, result)

    def _screen_pairs(self, rows: IndexArray, columns: IndexArray) -> FloatArray:
        return new_view.approximate_integrals(self.layout, self._build_summary_problem(rows, columns))

    def _build_joint_problem(
        self, rows: IndexArray, objects: _Objects, draw_count: int
    ) -> tuple[LatentLayout, ViewProblem, InitialPoses, LogIntegral]:
        """Return each pair's problem over all poses, its starts from `draw_count` draws, and log P(T)."""
        fields = [(one.stored_views, one.log_evidence, one.fit.draws.cameras[:draw_count]) for one in objects]
        stored_views, stored, cameras = jax.tree.map(lambda *leaves: np.array(leaves), *fields)
        views = append_targets(stored_views, take_rows(self.targets, (rows[:, None],)))
        layout = self.world.build_layout(views.weights.shape[1], target=True)
        return (
            layout,
            self.world.build_problem(views),
            generate_joint_starts(self.world, views, cameras),
            stored,
        )

    def _build_problem(self, rows: IndexArray, belief: ShapeBelief | None) -> ViewProblem:
        return self.world.build_problem(take_rows(self.targets, (rows[:, None],)), belief)

    def _build_summary_problem(self, rows: IndexArray, columns: IndexArray) -> ViewProblem:
        return self._build_problem(rows, take_rows(self.scorer.summaries.belief, columns))


def _select(condition: BoolArray, if_true: Estimate, if_false: Estimate) -> Estimate:
    return jax.tree.map(lambda *leaves: np.where(condition, *leaves), if_true, if_false)
