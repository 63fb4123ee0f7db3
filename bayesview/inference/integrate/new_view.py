"""The integral over the pose x of one new view V of an object with stored views T:

    P(V | T) = mean over draws n of p(V, x_n | belief_n) / proposal(x_n)

Each belief is the Gaussian posterior of the shape given one draw of the stored poses, so the cost does not
depend on the number of stored views. If V is much more informative on those poses than T, the error is large.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np
from numpy.typing import DTypeLike

from bayesview.backend.device import use_precision
from bayesview.backend.trees import move_batch_last, put_rows, take_rows
from bayesview.backend.types import FloatArray
from bayesview.density.latents import LatentLayout, ShapeBelief, ViewProblem, build_density, get_batch_size
from bayesview.inference import tuning
from bayesview.inference.estimate import LogIntegral, StoppingCriterion
from bayesview.inference.integrate.mixture import draw_round, integrate_mixture
from bayesview.inference.integrate.proposal import Mixture, build_mixture
from bayesview.inference.modes import search
from bayesview.inference.modes.newton import Mode
from bayesview.inference.modes.pose_optimizer import PoseIterate, optimize_poses
from bayesview.inference.precision import allows_float32, compute_power, map_precisions
from bayesview.inference.tuning import SamplingBudget

ROUND_SIZE = tuning.NEW_VIEW_DRAW_COUNT
"""The number of beliefs in one round."""

_BUDGET = tuning.NEW_VIEW_BUDGET
_TABLE_BUDGET = _BUDGET._replace(single_round_tol=tuning.NEW_VIEW_SINGLE_ROUND_TOL)
_RETRY_BUDGET = tuning.NEW_VIEW_RETRY_BUDGET


def approximate_integrals(layout: LatentLayout, problem: ViewProblem) -> FloatArray:
    """Return the Laplace approximation to the log integral of each row of `problem`, after a short search."""

    def compute_log_masses(optima: PoseIterate) -> FloatArray:
        log_det = np.linalg.slogdet(optima.quadratic.curvature / (2 * np.pi))[1]
        return np.asarray(optima.log_peak - np.nan_to_num(log_det, False, 0, 0, 0) / 2)

    def approximate_rows(problem: ViewProblem) -> FloatArray:
        starts = search.generate_resection_starts(layout, problem, 2)
        optima = search.optimize_starts(layout, problem, starts, tuning.GAUSSIAN_SCREEN_FIRST_STEPS)
        log_masses = compute_log_masses(optima)
        # The larger a view is in noises, the more a valley curves, and the less of it a quadratic model sees.
        radius = np.sqrt(compute_power(problem) / np.maximum((problem.weights > 0).sum((1, 2)), 1))
        gain = optima.decrease * np.maximum(radius / tuning.GAUSSIAN_SCREEN_LINEAR_RADIUS, 1)[:, None]
        could_lead = log_masses + tuning.GAUSSIAN_SCREEN_LOOKAHEAD * gain > log_masses.max(1, keepdims=True)
        index = np.nonzero(could_lead & (gain > tuning.POSE_MAX_TRUSTED_DECREASE))
        if len(index[0]):
            hypotheses = take_rows(optima.hypothesis, index)
            optima = optimize_poses(layout, problem, index[0], hypotheses, tuning.GAUSSIAN_SCREEN_LATER_STEPS)
            log_masses[index] = compute_log_masses(optima)
        return np.logaddexp.reduce(log_masses, 1)

    return map_precisions(approximate_rows, np.inf, problem)


def build_proposal(
    layout: LatentLayout, problem: ViewProblem, seed: int, budget: SamplingBudget = _BUDGET
) -> Mixture:
    """Return a mixture at the modes of each row of `problem`."""

    def search_rows(problem: ViewProblem) -> Mode:
        return search.build_modes(
            search.search_modes(layout, problem, budget.start_count, budget.step_count, seed)
        )

    return build_mixture(
        map_precisions(search_rows, np.inf, problem), budget.component_count, layout.space, seed
    )[0]


def integrate_given_belief(
    layout: LatentLayout, problem: ViewProblem, summary: ShapeBelief, criterion: StoppingCriterion, seed: int
) -> LogIntegral:
    """Return log P(V | belief) for each row of `problem`, whose belief is an exact Gaussian.

    The modes are sought under each belief's `summary`, which has the same shapes in every world.
    """

    def integrate_rows(
        budget: SamplingBudget, problem: ViewProblem, summary: ShapeBelief, criterion: StoppingCriterion
    ) -> LogIntegral:
        batch_size = get_batch_size(problem) // tuning.NEW_VIEW_MIN_BATCH_DRAWS if budget is _BUDGET else 1
        mixture = build_proposal(layout, problem._replace(belief=summary), seed, budget)
        arguments = build_density(layout), problem, mixture, budget, criterion, seed
        return integrate_mixture(*arguments, None, max(batch_size, 1), problem.views.dtype)

    arguments = criterion.tol, problem, summary, criterion
    result = map_precisions(partial(integrate_rows, _BUDGET), *arguments)
    if len(rows := np.flatnonzero(criterion.is_unmet_by(result))):
        put_rows(
            result, rows, map_precisions(partial(integrate_rows, _RETRY_BUDGET), *take_rows(arguments, rows))
        )
    return result


def integrate_over_beliefs(
    layout: LatentLayout,
    problem: ViewProblem,
    mixture: Mixture,
    get_beliefs: Callable[[int], ShapeBelief],
    criterion: StoppingCriterion,
    seed: int,
    max_rounds: int,
) -> tuple[LogIntegral, Mixture]:
    """Return log P(V | T) for one object, given `get_beliefs(round_index)`, and the adapted `mixture`.

    A `max_rounds` above the default budget's also disables early termination of unpromising rows.
    """
    budget = _TABLE_BUDGET
    if max_rounds > budget.max_rounds:
        budget = budget._replace(max_rounds=max_rounds, stops_early=False)

    def integrate_rows(
        problem: ViewProblem, mixture: Mixture, criterion: StoppingCriterion
    ) -> tuple[LogIntegral, Mixture]:
        def put_round(index: int) -> ShapeBelief:
            return _put_beliefs(get_beliefs(index), problem.views.dtype)

        arguments = build_density(layout), _drop_belief(problem), mixture, budget, criterion, seed
        batch_size = _get_table_batch_size(problem)
        return integrate_mixture(*arguments, put_round, batch_size, problem.views.dtype), mixture

    return map_precisions(integrate_rows, criterion.tol, problem, mixture, criterion)


def iter_pose_rounds(
    layout: LatentLayout, problem: ViewProblem, mixture: Mixture, beliefs: ShapeBelief, seed: int
) -> Iterator[tuple[FloatArray, FloatArray]]:
    """Adapt `mixture` to one problem, then yield rounds of a point for each of `beliefs`, and log weights."""
    dtype = np.float32 if allows_float32(problem, np.inf)[0] else np.float64
    shared, batch_size = _put_beliefs(beliefs, dtype), _get_table_batch_size(problem)
    arguments = build_density(layout), _drop_belief(problem), mixture, _TABLE_BUDGET
    criterion = StoppingCriterion.from_tol(tuning.SEQUENTIAL_ADAPTATION_TOL, 1)
    integrate_mixture(*arguments, criterion, seed, lambda _: shared, batch_size, dtype)
    for index in itertools.count(_TABLE_BUDGET.max_rounds):
        yield take_rows(draw_round(*arguments, seed, index, (shared,), batch_size, dtype), 0)


def _get_table_batch_size(problem: ViewProblem) -> int:
    return max(get_batch_size(problem) // tuning.NEW_VIEW_MIN_BATCH_BELIEFS, 1)


def _drop_belief(problem: ViewProblem) -> ViewProblem:
    """Remove the belief that the draws override, so that its shape is not part of the kernel's signature."""
    return problem._replace(belief=jax.tree.map(lambda _: None, problem.belief))


def _put_beliefs(beliefs: ShapeBelief, dtype: DTypeLike) -> ShapeBelief:
    """Copy `beliefs` to the device, with the trailing axes (1, draws)."""
    with use_precision(dtype):
        return jax.device_put(
            jax.tree.map(
                lambda leaf: np.ascontiguousarray(leaf[..., None, :], dtype), move_batch_last(beliefs)
            )
        )
