"""log P(V | T) when views do not identify their points: a sum over assignments.

    P(V | T) = sum_h P(h | T) mean_o P(V_o | T_h)

A hypothesis h is a joint order of an object's stored views, and o is an order of the target. Hypotheses are
found by adding one view at a time. The scheduler treats each term as a pair, so bounds exclude most terms.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from bayesview.backend.batching import split_range
from bayesview.backend.threads import track_progress
from bayesview.backend.trees import concatenate_rows, take_rows
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.geometry.points import (
    MAX_UNORDERED_POINTS,
    enumerate_orders,
    get_contrast_matrix,
    permute_points,
)
from bayesview.inference import tuning
from bayesview.inference.estimate import Estimate, StoppingCriterion, sum_estimates
from bayesview.inference.scheduler import Query, estimate_relevant_pairs
from bayesview.inference.scorers.interface import PairBounds, PairScorer, Scorer
from bayesview.inference.scorers.isotropic import IsotropicScorer
from bayesview.world import World

CORRESPONDENCES = "known", "reversal", "unknown"
"""Each allows all orders of the previous one."""


class TooManyAssignmentsError(Exception):
    """The assignments of the stored views' points are too many to enumerate."""


def get_relative_correspondence(world: World) -> str:
    """Return the correspondence of a target's points with those of a stored view, whose order may be open."""
    return max(world.correspondences, key=CORRESPONDENCES.index)


def is_enumerable(correspondence: str, num_points: int) -> bool:
    """Return whether the orders of one view can be enumerated. Raise if they cannot be sampled either."""
    if correspondence == "unknown" and num_points > tuning.ORDER_MAX_POINTS:
        raise ValueError(
            f"With correspondence='unknown' a view may have at most {tuning.ORDER_MAX_POINTS} points, "
            f"not {num_points}."
        )
    return correspondence != "unknown" or num_points <= MAX_UNORDERED_POINTS


class Hypotheses(NamedTuple):
    """Each object's hypotheses, as arrays (objects, slots) that are padded with a weight of zero."""

    columns: IndexArray  # The scorer's column of each hypothesis.
    log_weight: FloatArray  # log P(h | T)

    @classmethod
    def create_identity(cls, object_count: int) -> "Hypotheses":
        """Return one hypothesis for each object."""
        return cls(np.arange(object_count)[:, None], np.zeros((object_count, 1)))


def fit_hypotheses(
    objects: Sequence[FloatArray], world: World, gains: tuple[float, float], tol: float, seed: int
) -> tuple[IsotropicScorer, Hypotheses, Estimate]:
    """Return a scorer of the hypotheses of the standard views in `objects`, their weights, and log P(T).

    `gains` are those of stored views and of targets. It may raise `TooManyAssignmentsError`.
    """
    num_points = objects[0].shape[1] + (not world.known_position)
    kinds = world.correspondences[0], get_relative_correspondence(world)
    if not is_enumerable(kinds[1], num_points):
        raise TooManyAssignmentsError
    stored_orders, target_orders = (len(enumerate_orders(num_points, kind)) for kind in kinds)
    found = [
        _search_hypotheses(views, world, gains[0], tol, seed)
        for views in track_progress(objects, "Matching points", len(objects))
    ]
    counts = np.array([len(hypotheses) for hypotheses in found])
    _check_assignment_count(counts.max() * target_orders)
    scorer = IsotropicScorer([views for hypotheses in found for views in hypotheses], *gains, tol, seed)
    slots = np.arange(counts.max())
    columns = (np.cumsum(counts) - counts)[:, None] + np.minimum(slots, counts[:, None] - 1)
    terms = take_rows(scorer.log_evidence, columns).add_offset(np.where(slots < counts[:, None], 0, -np.inf))
    total = sum_estimates(terms, 1, tol)
    # The first view's order defines the shape's, so only the other views have a prior over orders.
    log_prior = -np.log(stored_orders) * np.array([max(len(views) - 1, 0) for views in objects])
    return scorer, Hypotheses(columns, terms.value - total.value[:, None]), total.add_offset(log_prior)


def sum_over_assignments(
    scorer: Scorer, pairs: PairScorer, hypotheses: Hypotheses, shape: tuple[int, int], query: Query | None
) -> Estimate:
    """Return log P(V | T) (targets, objects) from `pairs`, whose rows have the `shape` (targets, orders)."""
    (target_count, order_count), (object_count, slot_count) = shape, hypotheses.columns.shape
    term_count, policy = order_count * slot_count, scorer.policy
    if query is None:
        # Every sum must be accurate, so each is scheduled as a posterior over its own terms.
        query = Query(np.zeros(term_count), np.full(target_count * object_count, np.nan))
        share = tuning.CORRESPONDENCE_DROPPED_SHARE
        policy = policy._replace(min_stake=0, coarse_tol=0, negligible_share=share, dropped_mass=share)
    else:
        query = query._replace(log_prior=np.repeat(query.log_prior, term_count))
    # The errors of an object's terms may add in full, so they share its allowances.
    policy = policy._replace(
        min_stake=policy.min_stake / term_count, negligible_share=policy.negligible_share / term_count
    )
    terms = estimate_relevant_pairs(
        _Terms(pairs, hypotheses, shape, len(query.log_prior)), query, scorer.tol, policy
    )
    terms = Estimate._make(leaf.reshape(target_count, object_count, term_count) for leaf in terms)
    return sum_estimates(terms, 2, scorer.tol).add_offset(-np.log(order_count))


def average_over_orders(
    estimate: Callable[[FloatArray], Estimate], targets: FloatArray, correspondence: str, tol: float = 0.0
) -> Estimate:
    """Average the likelihoods (targets, objects) of `estimate` over every order of `targets`' points."""
    order_count = len(enumerate_orders(targets.shape[1], correspondence))
    if order_count == 1:
        return estimate(targets)

    def average_batch(rows: slice) -> Estimate:
        terms = estimate(permute_points(targets[rows], correspondence))
        terms = Estimate._make(leaf.reshape(-1, order_count, leaf.shape[1]) for leaf in terms)
        return sum_estimates(terms, 1, tol).add_offset(-np.log(order_count))

    size = tuning.CORRESPONDENCE_MAX_PERMUTED_VIEWS // order_count
    return concatenate_rows(map(average_batch, split_range(len(targets), size)))


class _Terms:
    """The weighted terms (targets, objects, orders, slots) of `pairs`, reshaped to rows of `width`."""

    def __init__(self, pairs: PairScorer, hypotheses: Hypotheses, shape: tuple[int, int], width: int) -> None:
        self.pairs, self.hypotheses, self.width = pairs, hypotheses, width
        self.shape = shape[0], len(hypotheses.columns), shape[1], hypotheses.columns.shape[1]

    def bound_pairs(self) -> PairBounds:
        def expand(leaf: np.ndarray) -> np.ndarray:
            return leaf.reshape(self.shape[0], self.shape[2], -1)[:, :, self.hypotheses.columns].swapaxes(
                1, 2
            )

        upper, approximation = jax.tree.map(expand, self.pairs.bound_pairs())
        log_weight = self.hypotheses.log_weight[:, None]
        weighted = PairBounds(upper + log_weight, approximation and approximation.add_offset(log_weight))
        return jax.tree.map(lambda leaf: leaf.reshape(-1, self.width), weighted)

    def tighten_bounds(self, rows: IndexArray, columns: IndexArray) -> FloatArray:
        *pairs, log_weight = self._locate(rows, columns)
        return self.pairs.tighten_bounds(*pairs) + log_weight

    def estimate_pairs(self, rows: IndexArray, columns: IndexArray, criterion: StoppingCriterion) -> Estimate:
        rows, columns, log_weight = self._locate(rows, columns)
        criterion = criterion._replace(prune_threshold=criterion.prune_threshold - log_weight)
        return self.pairs.estimate_pairs(rows, columns, criterion).add_offset(log_weight)

    def _locate(self, rows: IndexArray, columns: IndexArray) -> tuple[IndexArray, IndexArray, FloatArray]:
        """Return the scorer's row and column, and the log weight, of each term."""
        target, owner, order, slot = np.unravel_index(rows * self.width + columns, self.shape)
        return target * self.shape[2] + order, *take_rows(self.hypotheses, (owner, slot))


def _search_hypotheses(views: FloatArray, world: World, gain: float, tol: float, seed: int) -> FloatArray:
    """Return standard `views` in each joint order that has posterior mass: (hypotheses, views, rows, 2)."""
    if (correspondence := world.correspondences[0]) == "known":
        return views[None]
    contrasts = get_contrast_matrix(views.shape[1] + (not world.known_position), world.known_position)
    hypotheses, tol = views[None, :1], max(tol, tuning.CORRESPONDENCE_SEARCH_TOL)
    for view_count, view in enumerate(views[1:], 2):
        candidates = contrasts @ permute_points(contrasts.T @ view[None], correspondence)
        _check_assignment_count(term_count := len(hypotheses) * len(candidates))
        is_last = view_count == len(views)
        dropped = tuning.SCHEDULER_DROPPED_MASS if is_last else tuning.CORRESPONDENCE_INTERIM_DROPPED_MASS
        scorer = IsotropicScorer(list(hypotheses), gain, gain, tol, seed)
        weighted = Hypotheses(np.arange(len(hypotheses))[None], scorer.log_evidence.value[None])
        (log_mass,) = estimate_relevant_pairs(
            _Terms(scorer.bind_targets(candidates), weighted, (1, len(candidates)), term_count),
            Query(np.zeros(term_count), np.array([-np.inf])),
            tol,
            scorer.policy._replace(coarse_tol=0, negligible_share=dropped / term_count, dropped_mass=dropped),
        ).value
        order = np.argsort(log_mass)
        kept = np.sort(order[np.cumsum(softmax(log_mass[order])) > dropped])
        new, old = np.divmod(kept, len(hypotheses))
        hypotheses = np.concatenate([hypotheses[old], candidates[new, None]], 1)
    return hypotheses


def _check_assignment_count(count: int) -> None:
    if count > tuning.CORRESPONDENCE_MAX_ASSIGNMENTS:
        raise TooManyAssignmentsError
