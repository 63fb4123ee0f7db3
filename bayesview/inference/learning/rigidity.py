"""Tests of rigidity that need no pose search. Any m views of a rigid body form a (k, 2m) matrix of rank 3, so

    residual of the rank-3 fit ~ independent noise, with (k - 4)(2m - 3) degrees of freedom.

Deformation correlates that residual between points. A view with a wrong label, or with its points out of
order, makes it large.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.stats import chi2

from bayesview.backend.batching import split_range
from bayesview.backend.types import BoolArray, FloatArray, IndexArray
from bayesview.geometry.points import center_visible_points
from bayesview.inference import tuning


class RigidFit(NamedTuple):
    """Rank-3 fits of sets of m views. Points that are hidden in any view of a set are left out of it."""

    residuals: FloatArray  # (sets, k, 2m - 3)
    basis: FloatArray  # (sets, k, 4): orthonormal columns that span what the fit absorbs
    counts: IndexArray  # (sets,): the degrees of freedom, which may be negative
    is_shared: BoolArray  # (sets, k)

    @property
    def variances(self) -> FloatArray:
        """Each set's estimate of the noise variance, whose median is unbiased, or NaN if it has none."""
        return np.asarray((self.residuals**2).sum((1, 2)) / chi2.median(self.counts))


def fit_rigid(sets: FloatArray, weights: FloatArray | float = 1.0) -> RigidFit:
    """Return the fits of `sets` (sets, m, k, 2), in which each point is multiplied by its `weights`."""
    matrices = sets.swapaxes(1, 2).reshape(len(sets), sets.shape[2], -1)
    is_shared = np.asarray(~np.isnan(matrices).any(-1))
    scales = np.expand_dims(is_shared * weights, -1)
    constant = scales / np.maximum(np.linalg.norm(scales, axis=1, keepdims=True), 1e-100)
    matrices = np.nan_to_num(matrices) * scales
    vectors, values, _ = np.linalg.svd(matrices - constant @ (constant.mT @ matrices), full_matrices=False)
    basis = np.concatenate([vectors[..., :3] * is_shared[..., None], constant], -1)
    counts = (is_shared.sum(1) - 4) * (matrices.shape[2] - 3)
    return RigidFit(vectors[..., 3:] * values[:, None, 3:], basis, counts, is_shared)


class Deformation(NamedTuple):
    """What rigid fits of the stored views leave unexplained."""

    z_score: float  # Of the correlation of the residuals between points.
    relative_size: float  # The median residual, over the radius of the views.
    separation: float  # A held-out view's misfit to the nearest other object, over that to its own.
    dissimilarity: float  # Its misfit to the median other object, over the radius of the views.


def measure_deformation(objects: Sequence[FloatArray]) -> Deformation:
    """Return the evidence that `objects`, each given by its views (r, k, 2), are not rigid."""
    rng, k = np.random.default_rng(0), objects[0].shape[1]
    objects = [views for views in objects if len(views) > 1]
    objects = objects[:: len(objects) // tuning.RIGIDITY_MAX_PAIRS + 1]
    limit = -(-tuning.RIGIDITY_MAX_PAIRS // max(len(objects), 1))
    # Each object's most complete views are paired round a ring, in which two views make one pair.
    rings = [x[np.argsort(np.isnan(x).sum((1, 2)) + rng.random(len(x)))[: max(limit, 2)]] for x in objects]
    views, ends = np.concatenate([np.empty((0, k, 2)), *rings]), np.cumsum([0, *map(len, rings)])
    index = np.array(
        [
            (row, start + (row + 1 - start) % (end - start))
            for start, end in pairwise(ends)
            for row in range(start, end - (end - start == 2))
        ],
        int,
    ).reshape(-1, 2)
    index = index[(~np.isnan(views[index]).any((1, 3))).sum(1) >= tuning.RIGIDITY_MIN_POINTS]
    if len(objects) < 2 or len(pairs := views[index]) < tuning.RIGIDITY_MIN_PAIRS:
        return Deformation(0.0, 0.0, np.inf, np.inf)
    is_disjoint = np.triu((index[:, None, :, None] != index[:, None]).all((2, 3)))
    size = np.sqrt(np.median(fit_rigid(pairs).variances / np.nanvar(pairs, 2).sum(-1).mean(1)))
    z_score = _test_correlation(pairs, is_disjoint, rng) if size > tuning.NOISE_MIN_RATIO else 0.0
    return Deformation(z_score, size, *_measure_separation(objects[: tuning.RIGIDITY_MAX_OBJECTS]))


def _test_correlation(pairs: FloatArray, is_disjoint: BoolArray, rng: np.random.Generator) -> float:
    """Return a z score for the mean squared cosine between the residuals of `pairs` (n, 2, k, 2).

    Only pairs that share no view count, which `is_disjoint` (n, n) marks. The null distribution comes from
    independent noise, less what the same fits would absorb.
    """

    def normalize(residuals: FloatArray) -> FloatArray:
        return residuals / np.maximum(np.linalg.norm(residuals, axis=1, keepdims=True), 1e-100)

    def compute_statistic(residuals: FloatArray) -> float:
        return float(((residuals @ residuals.T)[is_disjoint] ** 2).sum())

    # Unequal noises of the points would also align the residuals, so they are equalized first.
    weights, pseudocount = np.ones(pairs.shape[2]), 1 / pairs.shape[2]
    for _ in range(tuning.RIGIDITY_WEIGHT_STEPS):
        fit = fit_rigid(pairs, weights)
        residuals = normalize(fit.residuals[..., 0])
        expected = ((fit.is_shared - (fit.basis**2).sum(-1)) / fit.counts[:, None]).sum(0)
        weights = weights * np.sqrt((expected.clip(0) + pseudocount) / ((residuals**2).sum(0) + pseudocount))
    noises = (fit.is_shared * rng.standard_normal(residuals.shape) for _ in range(tuning.RIGIDITY_NULL_DRAWS))
    null = [compute_statistic(normalize(x - np.matvec(fit.basis, np.vecmat(x, fit.basis)))) for x in noises]
    excess = compute_statistic(residuals) - tuning.RIGIDITY_MIN_EFFECT * np.mean(null)
    return float(excess / (np.std(null) + 1e-100))


def _measure_separation(objects: Sequence[FloatArray]) -> tuple[float, float]:
    """Return the `separation` and `dissimilarity` of a `Deformation`."""
    size, ratios, misfits = min(*map(len, objects), 3), [], []
    for start in range(-(-tuning.RIGIDITY_HELD_OUT_VIEWS // len(objects))):
        sets = np.stack([x[(start + np.arange(size) * len(x) // size) % len(x)] for x in objects])
        trials = np.repeat(sets[None], len(sets), 0)
        trials[:, :, 0] = sets[:, None, 0]
        variances = fit_rigid(np.concatenate(trials)).variances.reshape(len(sets), -1)
        others = np.fmin.reduce(variances + np.diag(np.full(len(sets), np.inf)), 1)
        ratios += np.sqrt(others / (variances.diagonal() + 1e-200)).tolist()
        misfits += variances[np.isfinite(variances) & ~np.eye(len(sets), dtype=bool)].tolist()
    squared_radius = np.nanmean(center_visible_points(np.concatenate(objects)) ** 2) * 2
    separation = np.median([ratio for ratio in ratios if np.isfinite(ratio)] or [0.0])
    return float(separation), float(np.sqrt(np.median(misfits or [np.inf]) / squared_radius))


def find_inconsistent_views(views: FloatArray, owners: IndexArray) -> BoolArray:
    """Return which `views` (n, k, 2) fit no rigid body with the other views that have their `owners`.

    Each view is paired with a few others. One stray point does not count, since it can be masked alone.
    """
    is_inconsistent, order = np.zeros(len(views), bool), np.argsort(owners, kind="stable")
    counts = np.bincount(owners)
    starts, sizes = (counts.cumsum() - counts)[owners[order], None], counts[owners[order], None]
    partner_count = tuning.CONSISTENCY_PARTNERS
    offsets = -(-np.arange(1, partner_count + 1) * (sizes - 1) // partner_count)
    partners = order[starts + (np.arange(len(order))[:, None] - starts + offsets) % sizes]
    rows, partners = order[sizes[:, 0] > 2], partners[sizes[:, 0] > 2]
    if len(rows) < tuning.CONSISTENCY_MIN_VIEWS or views.shape[1] < tuning.RIGIDITY_MIN_POINTS:
        return is_inconsistent
    pairs = np.stack(np.broadcast_arrays(rows[:, None], partners), -1)
    batches = split_range(len(pairs), tuning.LAPLACE_BATCH_ELEMENTS // (partner_count * views[0].size))
    variances = np.concatenate([fit_rigid(views[np.concatenate(pairs[x])]).variances for x in batches])
    variances = variances.reshape(len(rows), -1)
    if np.isnan(variances).all():
        return is_inconsistent
    best, typical = np.fmin.reduce(variances, 1), np.nanmedian(variances)
    floor = tuning.NOISE_MIN_RATIO**2 * np.nanmedian(center_visible_points(views) ** 2)
    for index in np.flatnonzero(best > tuning.CONSISTENCY_MIN_RATIO * max(typical, floor)):
        # The other views of a noisier object, or of one that does not fit at all, raise the reference.
        others = best[(owners[rows] == owners[rows[index]]) & (rows != rows[index]) & ~np.isnan(best)]
        reference = max(typical, floor, np.median(others) if len(others) else np.inf)
        trials = np.repeat(views[None, [rows[index], *partners[index]]], views.shape[1], 0)
        trials[np.arange(len(trials)), 0, np.arange(len(trials))] = np.nan
        variance = np.fmin.reduce(fit_rigid(trials).variances)
        is_inconsistent[rows[index]] = variance > tuning.CONSISTENCY_JOINT_RATIO * reference
    return is_inconsistent
