"""The evidence of a few views whose mixture q over the poses A may miss mass, split between two integrals.

    P(T) = E_q[min(w, c)] + integral of p(T, M, A) max(1 - c / w, 0) dM dA,    w = p(T, A) / q(A)

The first term has bounded weights, so cheap draws measure it. The second is what q covers badly, such as the
rings of a rod, and takes the costly draws of `shape_space`. Those in turn cover close views badly, where q
is good. The sum is unbiased for any q and c, and only mass that both methods miss can make it low.
"""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from bayesview.backend.batching import map_padded_batches
from bayesview.backend.compilation import compile_kernel
from bayesview.backend.trees import take_rows
from bayesview.backend.types import FloatArray, IndexArray, Tensor
from bayesview.density.gram import compute_log_noise_density
from bayesview.density.relative_poses import (
    GRAM_DENSITY,
    GramData,
    build_gram_data,
    decode_cameras,
    encode_cameras,
    order_views,
)
from bayesview.inference import tuning
from bayesview.inference.estimate import LogIntegral, StoppingCriterion
from bayesview.inference.integrate.mixture import get_round_draws, sample_round, weigh_points
from bayesview.inference.integrate.proposal import Mixture, evaluate_mixture
from bayesview.inference.integrate.shape_space import integrate_shapes

_DRAW_COUNT = tuning.GRAM_BUDGET.draw_count


class SplitIntegral(NamedTuple):
    """The result of `integrate_split` for each problem."""

    integral: LogIntegral
    missed_fraction: FloatArray  # The second term's share.


class _RunningMean:
    """For each problem, the mean of independent terms in batches of `_DRAW_COUNT`."""

    def __init__(self, problem_count: int) -> None:
        self.batch_count, self.total, self.squares = np.zeros((3, problem_count))

    def add_batch(self, rows: IndexArray, terms: FloatArray) -> None:
        """Add `terms` (rows, draws) to the problems in `rows`."""
        self.batch_count[rows] += 1
        self.total[rows] += terms.mean(1)
        self.squares[rows] += (terms**2).mean(1)

    @property
    def mean(self) -> FloatArray:
        return self.total / np.maximum(self.batch_count, 1)

    @property
    def variance(self) -> FloatArray:
        """The variance of `mean`."""
        count = np.maximum(self.batch_count, 1)
        return np.maximum(self.squares / count - self.mean**2, 0) / (count * _DRAW_COUNT)


def integrate_split(
    views: FloatArray,
    gains: FloatArray,
    mixture: Mixture,
    rough: FloatArray,
    criterion: StoppingCriterion,
    seed: int,
) -> SplitIntegral:
    """Return log P(T) of each set of `views` (problems, r, rows, 2) with `gains` (r,).

    `mixture` is over the views in the order of `order_views`, and `rough` (problems,) is its own estimate.
    """
    count, order, offset = len(views), order_views(views, gains), compute_log_noise_density(views)
    mixture = Mixture._make(leaf.astype(float) for leaf in mixture)
    proposal = build_gram_data(views[np.arange(count)[:, None], order], gains[order]), mixture
    modes, batch_size = decode_cameras(np.nan_to_num(mixture.mean), order), tuning.SPLIT_BATCH_SIZE
    # Terms are in units of the higher of the two methods' first estimates, which also sets c.
    covered, missed, log_unit = _RunningMean(count), _RunningMean(count), rough.copy()
    factor = np.clip((tuning.SHAPE_REFERENCE_TOL / criterion.tol) ** 2, 1, tuning.MIXTURE_MAX_BUDGET_FACTOR)
    max_batches, max_rounds = factor * tuning.SPLIT_MAX_BATCHES, factor * tuning.SPLIT_MAX_ROUNDS
    log_limit = np.log(tuning.SPLIT_MAX_WEIGHT)

    def add_missed(rows: IndexArray, index: int) -> None:
        no_tolerance = StoppingCriterion.from_tol(np.inf, len(rows))
        (value, _), draws = integrate_shapes(
            views[rows], gains, no_tolerance, seed + index, _DRAW_COUNT, modes[rows]
        )
        if not index:
            log_unit[:] = np.fmax(log_unit, value)
        points = encode_cameras(draws.cameras, order[rows])
        log_weights = map_padded_batches(_weigh_points, batch_size, *take_rows(proposal, rows), points)
        # A weight is NaN where q is undefined, and the first term then has none of that mass.
        log_weights = np.where(np.isnan(log_weights), np.inf, log_weights + (offset - log_unit)[rows, None])
        excess = np.maximum(log_weights - log_limit, 0)
        scale = _DRAW_COUNT * np.exp(np.minimum(value - log_unit[rows], tuning.SPLIT_MAX_LOG_RATIO))
        missed.add_batch(rows, -np.expm1(-excess) * draws.weight * scale[:, None])

    def add_covered(rows: IndexArray, index: int) -> None:
        standard = get_round_draws(mixture.mean.shape[-1], tuning.GRAM_BUDGET, seed + 1, index)
        log_weights = map_padded_batches(
            lambda *batch: _draw_log_weights(*batch, standard), batch_size, *take_rows(proposal, rows)
        )
        covered.add_batch(rows, np.exp(np.minimum(log_weights + (offset - log_unit)[rows, None], log_limit)))

    rows = np.arange(count)
    add_missed(rows, 0)
    for index in itertools.count():
        add_covered(rows, index)
        allowed = tuning.SPLIT_COVERED_SHARE * np.minimum(criterion.tol, 1) * (covered.mean + missed.mean)
        if not len(rows := rows[((covered.variance > allowed**2) & (index < max_rounds))[rows]]):
            break
    rows = np.arange(count)
    for index in itertools.count(1):
        total = covered.mean + missed.mean
        error = np.sqrt(covered.variance + tuning.SPLIT_ERROR_FACTOR**2 * missed.variance) / total
        integral = LogIntegral(log_unit + np.log(total), error)
        is_active = criterion.is_unmet_by(integral) & (index < max_batches)
        if not len(rows := rows[is_active[rows]]):
            break
        add_missed(rows, index)
    return SplitIntegral(integral, missed.mean / total)


@compile_kernel
def _draw_log_weights(data: GramData, mixture: Mixture, standard: Tensor) -> Tensor:
    """Return log w (problems, draws) at the draws from `mixture` that `standard` gives."""
    _, weights, log_mean = sample_round(GRAM_DENSITY, data, mixture, standard)
    return jnp.log(weights * _DRAW_COUNT) + log_mean[:, None]


@compile_kernel
def _weigh_points(data: GramData, mixture: Mixture, points: Tensor) -> Tensor:
    """Return log w (problems, draws) at `points` (problems, draws, d)."""
    points = optimization_barrier(jnp.moveaxis(points, -1, 0))
    return weigh_points(GRAM_DENSITY, data, points, evaluate_mixture(GRAM_DENSITY.space, mixture, points))
