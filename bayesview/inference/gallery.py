"""log P(V | T) of targets V given each object's stored views T, in the user's units, in any world.

    P(V | T) = integral of P(V | M) P(M | T) over the shape M

A `Representation` says what stands for P(M | T). A `Gallery` keeps a route for each kind of target.
"""

from collections.abc import Callable
from enum import Enum, auto

import jax
import numpy as np
from scipy.special import expit, logsumexp

from bayesview.backend.trees import put_rows, take_rows
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.inference import reconstruction, tuning
from bayesview.inference.designs.problem import DesignProblem
from bayesview.inference.designs.scorer import DesignScorer
from bayesview.inference.estimate import Estimate, Status, sum_estimates
from bayesview.inference.problem import Problem, ProgramProblem, ViewKind
from bayesview.inference.reconstruction import ShapeEstimates
from bayesview.inference.routes import (
    Route,
    build_posterior_route,
    build_shape_route,
    keep_units,
    select_query_rows,
)
from bayesview.inference.saved_fits import EncodedFits, SavedFits
from bayesview.inference.scheduler import Query
from bayesview.inference.scorers.gaussian import GaussianScorer
from bayesview.inference.scorers.interface import DenseScorer
from bayesview.inference.scorers.isotropic import IsotropicScorer
from bayesview.inference.scorers.known_shape import PriorScorer
from bayesview.inference.scorers.program import ProgramScorer
from bayesview.inference.stored_objects import GaussianObject


class Representation(Enum):
    """What is stored of each object's shape."""

    POSTERIOR = auto()
    MAP = auto()
    MAXIMUM_LIKELIHOOD = auto()
    ERROR_BARS = auto()  # The MAP shape, with a covariance for each point.
    KNOWN = auto()  # The true shape.


class Gallery:
    """The objects of `problem`, represented by their posteriors or, if given, by shape `estimates`."""

    def __init__(
        self,
        problem: Problem | ProgramProblem,
        estimates: ShapeEstimates | None,
        tol: float,
        previous: "Gallery | None" = None,
        saved: SavedFits | None = None,
    ) -> None:
        self.problem, self.estimates, self.tol = problem, estimates, tol
        self.object_count = len(estimates.shapes if estimates else problem.views)
        self._stored_kind = ViewKind.ISOTROPIC if problem.is_isotropic else ViewKind.GENERAL
        self._routes: dict[int, Route] = {}
        self._prior_route: Route | None = None  # Kept for a prior that is costly to sample.
        if estimates is None:
            old = previous._routes.get(self._stored_kind) if previous else None
            self._routes[self._stored_kind] = build_posterior_route(
                problem, self._stored_kind, tol, old, saved
            )

    @property
    def log_evidence(self) -> Estimate:
        """The log evidence (objects,) of the stored views, in the user's units."""
        if isinstance(self.problem, DesignProblem) and self.problem.is_gaussian:
            return self.problem.gaussian_posterior[1]
        scorer = (route := self._get_route(self._stored_kind)).scorer
        assert not isinstance(scorer, DenseScorer)
        return (route.log_evidence or scorer.log_evidence).add_offset(
            self.problem.compute_stored_log_volume()
        )

    def encode_fits(self) -> EncodedFits | None:
        """Return what fitting computed, for `build_gallery`, or None if this kind of gallery is refitted."""
        if type(self) is not Gallery or type(problem := self.problem) is not Problem:
            return None
        saved = SavedFits(None if problem.is_isotropic else problem.key_views, self.estimates)
        route = None if self.estimates else self._routes[self._stored_kind]
        if route and isinstance(route.scorer, GaussianScorer):
            saved = saved._replace(object_fits=[one.fit for one in route.scorer.objects])
        elif route and isinstance(route.scorer, IsotropicScorer) and not route.hypotheses:
            saved = saved._replace(isotropic_objects=route.scorer.objects)
        return saved.encode(problem, self.tol)

    def get_fitted_evidence(self) -> Estimate:
        """Return the log evidences that fitting had to compute to `tol`, of which there may be none."""
        route = self._routes.get(self._stored_kind)
        return (route and route.log_evidence) or Estimate.create_empty(0)

    def get_tolerance(self) -> float:
        """Return the tolerance in force, which is above `tol` where sampling replaces a quadrature."""
        return self._get_route(self._stored_kind).scorer.tol

    def get_shapes(self) -> FloatArray:
        """Return each object's estimated shape, or else its posterior mean: (objects, points, 3)."""
        if self.estimates:
            return self.estimates.shapes
        scorer = self._get_route(ViewKind.GENERAL).scorer
        assert isinstance(scorer, GaussianScorer)
        return scorer.world.noise * scorer.summaries.belief.shape.mean.mT

    def estimate_likelihoods(self, targets: FloatArray, query: Query | None = None) -> Estimate:
        """Return log P(V | T) (targets, objects), as accurate as `query` requires, or all to `tol`."""

        def estimate_kind(kind: int, rows: slice | IndexArray) -> Estimate:
            result = self._get_route(kind).estimate(targets[rows], select_query_rows(query, rows))
            lacks_prior = kind == ViewKind.ISOTROPIC or isinstance(self.problem, DesignProblem)
            if lacks_prior and self.estimates and not self.estimates.has_shape.all():
                put_rows(
                    result, (slice(None), ~self.estimates.has_shape), self.estimate_new_object(targets[rows])
                )
            return result

        return _merge_kinds(self.problem.classify_targets(targets), estimate_kind, self.object_count)

    def estimate_new_object(
        self, targets: FloatArray, min_tol: float = 0.0, is_prior_learned: bool = False
    ) -> Estimate:
        """Return log P(V) (targets, 1) of `targets` as views of an object that is not stored.

        A prior that was learned may have missed that the stored shapes are similar. If they are, and
        `is_prior_learned`, the new object is a member of their population with probability 1/2.
        """

        def estimate_kind(kind: int, rows: slice | IndexArray) -> Estimate:
            route = self._build_prior_route(kind, min_tol, is_prior_learned)
            total = sum_estimates(route.estimate(targets[rows], None), 1, route.scorer.tol)
            return take_rows(total, (slice(None), None)).add_offset(-np.log(route.scorer.object_count))

        return _merge_kinds(self.problem.classify_targets(targets, has_stored_views=False), estimate_kind, 1)

    def estimate_novelty(
        self, targets: FloatArray, log_prior: FloatArray, log_prior_odds: float, is_prior_learned: bool
    ) -> tuple[Estimate, FloatArray]:
        """Return log likelihoods (targets, objects + 1), the last of a new object, and its probability.

        `log_prior` is that of the stored objects, and `log_prior_odds` those of a new object against them.
        """
        new = self.estimate_new_object(targets, tuning.NOVELTY_COARSE_TOL, is_prior_learned)
        stored = self.estimate_likelihoods(targets, Query(log_prior, new.value[:, 0] + log_prior_odds))
        offset, tol = (
            log_prior_odds - logsumexp(stored.value + log_prior, 1),
            max(self.tol, tuning.GAUSSIAN_MIN_TOL),
        )
        is_undecided = np.abs(new.value[:, 0] + offset) < tuning.NOVELTY_DECIDED_LOG_ODDS
        if (rows := is_undecided & (new.error[:, 0] > tol)).any():
            put_rows(new, rows, self.estimate_new_object(targets[rows], 0.0, is_prior_learned))
        probability = expit(new.value[:, 0] + offset)
        new.status[np.fmin(new.error[:, 0], 1e100) * np.sqrt(4 * probability * (1 - probability)) <= tol] = (
            Status.CONVERGED
        )
        return jax.tree.map(lambda *leaves: np.hstack(leaves), stored, new), probability

    def _get_route(self, kind: int) -> Route:
        """Return the route of targets of this `kind`, which is built on first use."""
        if kind not in self._routes:
            if self.estimates and isinstance(self.problem, ProgramProblem):
                scorer = ProgramScorer.from_estimates(self.problem, self.estimates.latents, self.tol)
                self._routes[kind] = Route(scorer, keep_units)
            elif self.estimates and isinstance(self.problem, Problem):
                self._routes[kind] = build_shape_route(self.problem, kind, self.tol, self.estimates)
            else:
                self._routes[kind] = build_posterior_route(self.problem, kind, self.tol, None)
        return self._routes[kind]

    def _build_prior_route(self, kind: int, min_tol: float, is_prior_learned: bool) -> Route:
        """Return a route whose objects are the equally probable priors of a new object."""
        problem = self.problem
        if isinstance(problem, ProgramProblem):
            if self._prior_route is None:
                stored = self._get_route(kind).scorer
                assert isinstance(stored, ProgramScorer)
                self._prior_route = Route(stored.create_new_object_scorer(), keep_units)
            return self._prior_route
        if isinstance(problem, DesignProblem) and problem.has_wires:
            if self._prior_route is None:
                self._prior_route = Route(DesignScorer(problem.create_prior_sampler(), self.tol), keep_units)
            return self._prior_route
        if kind == ViewKind.ISOTROPIC:
            return Route(PriorScorer(problem.gains[1], self.tol), problem.convert_to_contrasts)
        world = problem.resolved_world
        priors = [GaussianObject(world, world.prior)]
        if is_prior_learned and not problem.is_plain and not world.prior.shape.mean.any():
            priors += reconstruction.fit_population(world, self.get_shapes()[problem.has_views])
        tol = max(self.tol, min_tol, tuning.GAUSSIAN_MIN_TOL)
        return Route(GaussianScorer(world, priors, tol, problem.seed), problem.convert_to_weighted)


def _merge_kinds(
    kinds: IndexArray, estimate_kind: Callable[[int, slice | IndexArray], Estimate], column_count: int
) -> Estimate:
    """Return `estimate_kind(kind, rows)` for the targets of each of the `kinds`, in the targets' order."""
    if kinds.min() == kinds.max() != ViewKind.UNINFORMATIVE:
        return estimate_kind(int(kinds[0]), slice(None))
    result = Estimate.from_closed_form(np.zeros((len(kinds), column_count)))
    for kind in (ViewKind.ISOTROPIC, ViewKind.GENERAL):
        if len(rows := np.flatnonzero(kinds == kind)):
            put_rows(result, rows, estimate_kind(kind, rows))
    return result
