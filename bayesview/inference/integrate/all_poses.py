"""The evidence of a few views in a rich world, as an integral over all their poses x:

    P(views) = integral of p(views, x) dx

It is estimated by adaptive importance sampling from a mixture at the modes, with a larger budget on failure.
"""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.special import logsumexp

from bayesview.backend.trees import concatenate_rows, put_rows, take_rows
from bayesview.backend.types import FloatArray
from bayesview.density.latents import LatentLayout, ViewProblem, build_density
from bayesview.inference import tuning
from bayesview.inference.estimate import LogIntegral, StoppingCriterion
from bayesview.inference.integrate.mixture import draw_weighted_points, integrate_mixture
from bayesview.inference.integrate.proposal import (
    Mixture,
    build_mixture,
    compute_laplace_mass,
    sum_laplace_masses,
)
from bayesview.inference.modes import search
from bayesview.inference.precision import allows_float32, map_precisions
from bayesview.inference.tuning import SamplingBudget


def approximate_evidence(
    layout: LatentLayout, problem: ViewProblem, starts: search.InitialPoses
) -> FloatArray:
    """Return the Laplace approximation to each row's log evidence, at the modes that `starts` reach."""
    optima = search.optimize_starts(layout, problem, starts, tuning.JOINT_LAPLACE_STEPS)
    return sum_laplace_masses(search.build_modes(optima), layout.space)


def integrate_all_poses(
    layout: LatentLayout,
    problem: ViewProblem,
    criterion: StoppingCriterion,
    seed: int,
    budgets: Sequence[SamplingBudget],
    extra_starts: search.InitialPoses | None = None,
) -> tuple[LogIntegral, list[Mixture | None]]:
    """Return the log evidence of each row of `problem`, and its adapted mixture if it was sampled.

    A row takes the first of `budgets` that meets its `criterion`. Every search includes the `extra_starts`.
    """
    count = len(criterion.tol)
    result, rows = LogIntegral.create_empty(count), np.arange(count)
    mixtures: list[Mixture | None] = [None] * count
    for budget in budgets:
        batch, starts = take_rows((problem, extra_starts), rows)
        optima = search.search_modes(layout, batch, budget.start_count, budget.step_count, seed, starts)
        modes = search.build_modes(optima)
        if not layout.size:
            return LogIntegral(modes.log_density.max(1), np.zeros(count)), mixtures
        log_mass = logsumexp(compute_laplace_mass(modes), axis=1)
        is_negligible = log_mass + tuning.JOINT_PRUNE_MARGIN < criterion.prune_threshold[rows]
        put_rows(result, rows[is_negligible], take_rows(LogIntegral(log_mass, 0 * log_mass), is_negligible))
        rows, batch, modes = take_rows((rows, batch, modes), ~is_negligible)
        if not len(rows):
            break
        mixture, missed_mass = build_mixture(modes, budget.component_count, layout.space, seed)
        max_missed = budget.max_missed_mass * np.maximum(
            criterion.tol[rows] / tuning.JOINT_MISSED_MASS_TOL, 1
        )
        if (is_ready := (missed_mass < max_missed) | (budget is budgets[-1])).any():
            ready, batch, mixture = take_rows((rows, batch, mixture), is_ready)
            integrate = partial(_integrate_rows, layout, budget, seed)
            integral, mixture = map_precisions(
                integrate, criterion.tol[ready], batch, mixture, take_rows(criterion, ready)
            )
            put_rows(result, ready, integral)
            for index, row in enumerate(ready):
                mixtures[row] = take_rows(mixture, [index])
        if not len(rows := rows[criterion.is_unmet_by(result)[rows]]):
            break
    return result, mixtures


def _integrate_rows(
    layout: LatentLayout,
    budget: SamplingBudget,
    seed: int,
    problem: ViewProblem,
    mixture: Mixture,
    criterion: StoppingCriterion,
) -> tuple[LogIntegral, Mixture]:
    arguments = build_density(layout), problem, mixture, budget, criterion, seed
    return integrate_mixture(*arguments, max_batch_size=1, dtype=problem.views.dtype), mixture


def draw_weighted_poses(
    layout: LatentLayout,
    problem: ViewProblem,
    mixtures: Sequence[Mixture | None],
    effective_size: int,
    seed: int,
) -> list[tuple[FloatArray, FloatArray]]:
    """Return points (n, d) and weights from each problem's mixture, up to a sample of `effective_size`."""
    samples = [(np.empty((effective_size, 0)), np.full(effective_size, 1 / effective_size))] * len(mixtures)
    counts = np.array([mixture.weight.shape[1] if mixture else 0 for mixture in mixtures])
    dtypes = np.where(allows_float32(problem, np.inf), "float32", "float64")
    budgets = {budget.component_count: budget for budget in tuning.JOINT_BUDGETS}
    for budget, dtype in itertools.product(budgets.values(), np.unique(dtypes)):
        if len(rows := np.flatnonzero((counts == budget.component_count) & (dtypes == dtype))):
            mixture = concatenate_rows(filter(None, (mixtures[row] for row in rows.tolist())))
            arguments = take_rows(problem, rows), mixture, budget
            drawn = draw_weighted_points(
                build_density(layout), *arguments, effective_size, seed, np.dtype(dtype)
            )
            for row, sample in zip(rows, drawn, strict=True):
                samples[row] = sample
    return samples
