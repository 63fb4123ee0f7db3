"""The evidence of complete views of one unknown shape in the isotropic world, and draws of their poses.

    P(T) = integral of p(T | I, A_2, ..., A_r) dA_2 ... dA_r

One view has a closed form. A few views get a mixture at the modes of their relative poses. For flat or
rod-like shapes, and wherever the mixture fails, an integral over the shape adds what it misses. Many views
take that integral alone. Views are in the standard units of `density.gram`.
"""

from typing import NamedTuple

import numpy as np

from bayesview.backend.trees import put_rows, take_rows
from bayesview.backend.types import BoolArray, FloatArray
from bayesview.density.gram import (
    compute_log_single_view,
)
from bayesview.density.relative_poses import GRAM_DENSITY, build_gram_data, decode_cameras, order_views
from bayesview.inference import tuning
from bayesview.inference.estimate import (
    Estimate,
    Method,
    PoseDraws,
    Status,
    StoppingCriterion,
    compute_rounding_error,
)
from bayesview.inference.integrate import mixture as mixtures
from bayesview.inference.integrate.proposal import Mixture
from bayesview.inference.integrate.relative_poses import integrate_by_mixture
from bayesview.inference.integrate.shape_space import integrate_shapes
from bayesview.inference.integrate.split_integral import integrate_split


class Evidence(NamedTuple):
    """The evidence of each problem, and the proposal that was adapted to its poses if it has few views."""

    estimate: Estimate
    mixture: Mixture | None  # Over the relative poses of the views in the order of `order_views`.
    is_covered: BoolArray  # Whether draws from `mixture` represent the posterior of the poses.


def estimate_evidence(
    views: FloatArray,
    gains: FloatArray,
    criterion: StoppingCriterion,
    seed: int,
    precision_tol: float,
) -> Evidence:
    """Return log P(T) of each set of `views` (problems, r, rows, 2) with `gains` (r,).

    `precision_tol` selects the float type. It does not vary with `criterion`, for fewer compilations.
    """
    problem_count, view_count = views.shape[:2]
    mixture, is_covered = None, np.zeros(problem_count, bool)
    if view_count < 2:
        value = compute_log_single_view(views, gains.sum()).sum(1)
        return Evidence(Estimate.from_closed_form(value), None, is_covered)
    rounding = compute_rounding_error((views**2).sum((1, 2, 3)), np.dtype(float))
    criterion = criterion._replace(tol=np.maximum(criterion.tol, tuning.ROUNDING_TOL_FACTOR * rounding))
    if view_count <= tuning.GRAM_MAX_VIEWS:
        result, mixture, bias = integrate_by_mixture(views, gains, criterion, seed, precision_tol)
        is_covered = (result.status == Status.CONVERGED) & (
            bias <= np.maximum(criterion.tol, tuning.GRAM_TOLERATED_BIAS)
        )
        if len(rows := np.flatnonzero(~is_covered & (result.status != Status.NEGLIGIBLE))):
            row_views, row_mixture, rough, row_criterion = take_rows(
                (views, mixture, result.value, criterion), rows
            )
            integral, missed = integrate_split(row_views, gains, row_mixture, rough, row_criterion, seed)
            put_rows(result, rows, Estimate.from_integral(integral, Method.SHAPE_SPACE, row_criterion))
            is_covered[rows] = missed < tuning.SPLIT_MAX_MISSED_FRACTION
    else:
        result = Estimate.from_integral(
            integrate_shapes(views, gains, criterion, seed)[0], Method.SHAPE_SPACE, criterion
        )
    error = np.where(rounding < tuning.ROUNDING_MAX_ERROR, np.maximum(result.error, rounding), np.inf)
    return Evidence(result._replace(error=error), mixture, is_covered)


def decode_modes(views: FloatArray, gains: FloatArray, mixture: Mixture) -> FloatArray:
    """Return the cameras (problems, components, r, 2, 3) of `views` at the means of their `mixture`."""
    return decode_cameras(np.nan_to_num(mixture.mean.astype(float)), order_views(views, gains))


def draw_poses(views: FloatArray, gains: FloatArray, size: int, seed: int) -> PoseDraws:
    """Return weighted poses of one object's `views` (r, rows, 2), with an effective `size` if possible."""
    if len(views) == 1:
        return PoseDraws(np.tile(np.eye(2, 3), (size, 1, 1, 1)), np.full(size, 1 / size))
    criterion, modes = StoppingCriterion.from_tol(tuning.GRAM_DRAW_TOL, 1), None
    if len(views) <= tuning.GRAM_MAX_VIEWS:
        _, mixture, is_covered = estimate_evidence(
            views[None], gains, criterion, seed, tuning.FLOAT32_MAX_TOL
        )
        assert mixture
        if is_covered[0]:
            order = order_views(views[None], gains)
            data = build_gram_data(views[order], gains[order])
            ((points, weights),) = mixtures.draw_weighted_points(
                GRAM_DENSITY, data, mixture, tuning.GRAM_BUDGET, size, seed + 1
            )
            return PoseDraws(decode_cameras(points[None], order)[0], weights)
        modes = decode_modes(views[None], gains, mixture)
    criterion = StoppingCriterion.from_tol(size**-0.5, 1)
    return take_rows(integrate_shapes(views[None], gains, criterion, seed, size + size // 4, modes)[1], 0)
