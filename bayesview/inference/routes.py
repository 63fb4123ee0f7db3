"""Which scorer serves each kind of target, and how targets in the user's units reach it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesview.backend.batching import split_range
from bayesview.backend.trees import concatenate_rows, take_rows
from bayesview.backend.types import FloatArray, IndexArray, PyTree
from bayesview.geometry.points import enumerate_orders, permute_points
from bayesview.inference import correspondences, tuning
from bayesview.inference.correspondences import Hypotheses
from bayesview.inference.designs.camera_set import CameraSetScorer
from bayesview.inference.designs.problem import DesignProblem
from bayesview.inference.designs.scorer import DesignScorer
from bayesview.inference.estimate import Estimate
from bayesview.inference.problem import Problem, ProgramProblem, ViewKind
from bayesview.inference.reconstruction import ShapeEstimates
from bayesview.inference.saved_fits import SavedFits
from bayesview.inference.scheduler import Query, estimate_all_pairs, estimate_relevant_pairs
from bayesview.inference.scorers.gaussian import GaussianScorer
from bayesview.inference.scorers.interface import DenseScorer, Scorer
from bayesview.inference.scorers.isotropic import IsotropicScorer
from bayesview.inference.scorers.known_shape import SphereScorer, WeightedSphereScorer
from bayesview.inference.scorers.program import ProgramScorer
from bayesview.inference.scorers.sampled_orders import SampledOrdersScorer
from bayesview.inference.stored_objects import GaussianObject, find_fits, fit_objects
from bayesview.inference.units import Units


class Route(NamedTuple):
    """A scorer, and how targets in the user's units reach it."""

    scorer: Scorer | DenseScorer
    convert: Callable[[FloatArray], tuple[PyTree, FloatArray]]  # To the standard form and log volumes.
    correspondence: str = "known"  # That of targets.
    hypotheses: Hypotheses | None = None  # Set if a scheduled scorer's pairs are terms of a sum.
    log_evidence: Estimate | None = None  # Set if it was computed to `tol` when the route was built.

    def estimate(self, targets: FloatArray, query: Query | None) -> Estimate:
        """Return log P(V | T) (targets, objects) in the user's units."""
        scorer, order_count = self.scorer, len(enumerate_orders(targets.shape[1], self.correspondence))
        if isinstance(scorer, DenseScorer):
            estimate = partial(self._estimate_dense, scorer)
            return correspondences.average_over_orders(estimate, targets, self.correspondence, scorer.tol)
        width = order_count * self.hypotheses.columns.size if self.hypotheses else scorer.object_count
        parts = [
            self._estimate_scheduled(scorer, targets[rows], select_query_rows(query, rows))
            for rows in split_range(len(targets), scorer.policy.max_pairs // width)
        ]
        return parts[0] if len(parts) == 1 else concatenate_rows(parts)

    def _estimate_dense(self, scorer: DenseScorer, targets: FloatArray) -> Estimate:
        standard, log_volume = self.convert(targets)
        return scorer.estimate_all(standard).add_offset(log_volume[:, None])

    def _estimate_scheduled(self, scorer: Scorer, targets: FloatArray, query: Query | None) -> Estimate:
        permuted = permute_points(targets, self.correspondence) if self.hypotheses else targets
        order_count, (standard, log_volume) = len(permuted) // len(targets), self.convert(permuted)
        pairs, log_volume = scorer.bind_targets(standard), log_volume[::order_count]
        if query:
            query = query._replace(log_rival=query.log_rival - log_volume + np.log(order_count))
        if self.hypotheses:
            shape = len(targets), order_count
            result = correspondences.sum_over_assignments(scorer, pairs, self.hypotheses, shape, query)
        elif query:
            result = estimate_relevant_pairs(pairs, query, scorer.tol, scorer.policy)
        else:
            result = estimate_all_pairs(pairs, (len(targets), scorer.object_count), scorer.tol)
        return result.add_offset(log_volume[:, None])


def build_posterior_route(
    problem: Problem | ProgramProblem,
    kind: int,
    tol: float,
    previous: Route | None,
    saved: SavedFits | None = None,
) -> Route:
    """Return the route that integrates over each object's posterior, reusing `previous` and `saved` fits."""
    old, seed, saved = previous and previous.scorer, problem.seed, saved or SavedFits()
    scorer: Scorer
    if isinstance(problem, ProgramProblem):
        scorer = ProgramScorer.from_views(problem, tol, old if isinstance(old, ProgramScorer) else None)
        return Route(scorer, keep_units)
    if isinstance(problem, DesignProblem):
        return Route(DesignScorer(problem.sampler, tol), keep_units)
    if kind == ViewKind.GENERAL:
        world, views, fits = problem.resolved_world, problem.weighted_views, saved.object_fits
        if isinstance(old, GaussianScorer) and (old.world.world, old.tol, old.seed) == (
            world.world,
            tol,
            seed,
        ):
            fits = find_fits(old.objects, views)
        stored_tol = tuning.GAUSSIAN_STORED_SHARE * tol
        objects = fit_objects(world, views, stored_tol, seed, tuning.GAUSSIAN_COARSE_STORED_TOL, fits)
        return Route(GaussianScorer(world, objects, tol, seed), problem.convert_to_weighted)
    if problem.world.correspondences == ("known", "known"):
        old = old if isinstance(old, IsotropicScorer) else None
        scorer = IsotropicScorer(
            problem.standard_views, *problem.gains, tol, seed, old, saved.isotropic_objects or ()
        )
        return Route(scorer, problem.convert_to_contrasts, log_evidence=scorer.log_evidence)
    try:
        scorer, hypotheses, log_evidence = correspondences.fit_hypotheses(
            problem.standard_views, problem.world, problem.gains, tol, seed
        )
    except correspondences.TooManyAssignmentsError:
        return Route(SampledOrdersScorer(problem, tol), problem.convert_to_points)
    correspondence = correspondences.get_relative_correspondence(problem.world)
    return Route(scorer, problem.convert_to_contrasts, correspondence, hypotheses, log_evidence)


def build_shape_route(problem: Problem, kind: int, tol: float, estimates: ShapeEstimates) -> Route:
    """Return the route that integrates over only the target's pose, given each object's shape `estimates`."""
    correspondence, units = problem.world.correspondence, Units.from_target_noise(problem.world)
    if estimates.is_framed and problem.world.target_cameras:
        cameras = np.array(problem.world.target_cameras)
        return Route(
            CameraSetScorer(estimates.shapes, estimates.covariances, cameras, units, tol),
            keep_units,
            correspondence,
        )
    if estimates.covariances is None:
        if not correspondences.is_enumerable(correspondence, problem.num_points):
            return Route(SampledOrdersScorer(problem, tol, estimates.shapes), problem.convert_to_points)
        if kind == ViewKind.ISOTROPIC:
            return Route(
                SphereScorer(estimates.shapes, units, tol), problem.convert_to_points, correspondence
            )
        has_uniform_pose = not any(problem.resolved_world.parameters[:4])
        if has_uniform_pose and estimates.has_shape.all():
            return Route(WeightedSphereScorer(estimates.shapes, units, tol), problem.convert_to_weighted)
        tol = max(tol, tuning.GAUSSIAN_MIN_TOL)
    world = problem.resolved_world
    objects = [
        GaussianObject.from_shape(
            world, *take_rows((estimates.shapes, estimates.covariances, estimates.mean_directions), index)
        )
        if has_shape
        else GaussianObject(world, world.prior)
        for index, has_shape in enumerate(estimates.has_shape)
    ]
    hypotheses = None if correspondence == "known" else Hypotheses.create_identity(len(objects))
    scorer = GaussianScorer(world, objects, tol, problem.seed)
    return Route(scorer, problem.convert_to_weighted, correspondence, hypotheses)


def keep_units(targets: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Convert `targets` for a scorer that works in the user's units."""
    return targets, np.zeros(len(targets))


def select_query_rows(query: Query | None, rows: slice | IndexArray) -> Query | None:
    """Return the `query` of the targets `rows`."""
    return query and query._replace(log_rival=query.log_rival[rows])
