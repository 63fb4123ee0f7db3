"""Calibration of scores to log odds, fitted on stored views that were held out from those scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp

from bayesview.backend.types import FloatArray, IndexArray

_WEIGHT_PRIOR_STD = 10.0  # In nats of log odds.
_MIN_HELD_OUT_VIEWS = 20  # With fewer, and fewer than objects, a fitted calibration is mostly its prior.
# The prior of a match's effect, in standard deviations of a mismatch's log squared distance, is log-uniform
# from performance at chance to performance without errors.
MIN_MATCH_EFFECT, _MAX_MATCH_EFFECT, _EFFECT_COUNT = 0.05, 20, 24
_DEFAULT_GAMMA_SHAPE = 5.0  # That of squared distances in 10 dimensions. It has the weight of 2 distances.
_BISECTION_STEPS = 30


class Calibration(NamedTuple):
    """A map from scores (views, objects, sources) to log odds that is monotonic in each source.

    It is a weighted sum of a linear, a logarithmic and a saturating function of each object's gap to the
    highest score. The gap of the true object is heavy-tailed, which a single temperature cannot model.
    """

    gap_scale: FloatArray  # (sources,): the mean gap to the highest score
    weights: FloatArray  # (3 * sources,)
    loss: float  # The mean log loss on the held-out views.

    def __call__(self, scores: FloatArray) -> FloatArray:
        """Return the log odds (views, objects) for `scores`."""
        return _compute_gap_features(scores, self.gap_scale) @ self.weights


def compute_class_ranks(class_indices: IndexArray) -> IndexArray:
    """Return, for each view, the number of earlier views that have its entry in `class_indices`.

    Views of equal rank are held out together. Holding out a single view would leave the true object with
    fewer views than the others, and make the observer underconfident.
    """
    counts = np.bincount(class_indices)
    return np.argsort(np.argsort(class_indices, kind="stable")) - (np.cumsum(counts) - counts)[class_indices]


def assign_folds(class_indices: IndexArray, fold_count: int) -> IndexArray:
    """Return the fold, below `fold_count`, that holds out each view, or -1 for an object's only view."""
    has_other_views = np.bincount(class_indices)[class_indices] > 1
    return np.where(has_other_views, compute_class_ranks(class_indices) % fold_count, -1)


def fit_calibration(scores: FloatArray, class_indices: IndexArray) -> Calibration:
    """Return the calibration under which the held-out `scores` best predict the true `class_indices`.

    A score is -inf for an object that a view could not be scored against. If no view is usable, scores are
    scaled so that the mean gap is one nat.
    """
    is_scored, gaps = np.isfinite(scores.sum(-1)), _compute_gaps(scores)
    is_usable = is_scored[np.arange(len(class_indices)), class_indices] & (is_scored.sum(1) > 1)
    source_count = scores.shape[-1]
    gap_scale = gaps[is_scored].sum(0) / max(is_scored.sum(), 1) + 1e-12
    if not is_usable.any():
        weights = np.repeat([1.0, 0, 0], source_count) / source_count
        return Calibration(gap_scale, weights, np.inf)
    features, is_scored = _compute_gap_features(scores[is_usable], gap_scale), is_scored[is_usable]
    is_true_class = np.arange(is_scored.shape[1]) == class_indices[is_usable, None]

    def compute_loss_and_gradient(weights: FloatArray) -> tuple[float, FloatArray]:
        log_probabilities = log_softmax(np.where(is_scored, features @ weights, -1e300), axis=1)
        # A broad Gaussian prior keeps the weights finite if the scores separate the classes.
        prior_gradient = weights / _WEIGHT_PRIOR_STD**2
        loss = prior_gradient @ weights / 2 - log_probabilities[is_true_class].sum()
        gradient = np.tensordot(np.exp(log_probabilities) - is_true_class, features, 2) + prior_gradient
        return loss / len(features), gradient / len(features)

    # Positive weights preserve the order of the scores, even if those perform at chance.
    weight_count = features.shape[-1]
    result = minimize(
        compute_loss_and_gradient,
        np.ones(weight_count),
        jac=True,
        method="L-BFGS-B",
        bounds=[(1e-6, None)] * weight_count,
    )
    return Calibration(gap_scale, result.x, float(result.fun))


def select_best_scores(candidates: Sequence[FloatArray], class_indices: IndexArray) -> int:
    """Return the index of the held-out scores in `candidates` with the least calibrated loss.

    If none can be calibrated, return the middle index.
    """
    losses = [fit_calibration(scores, class_indices).loss for scores in candidates]
    return int(np.argmin(losses)) if np.isfinite(losses).any() else len(candidates) // 2


def can_cross_validate(class_indices: IndexArray) -> bool:
    """Return whether enough of the views in `class_indices` can be held out to fit a calibration."""
    counts = np.bincount(class_indices)
    return len(counts) == 1 or counts[counts > 1].sum() >= min(len(counts), _MIN_HELD_OUT_VIEWS)


def fit_mismatch_shape(squares: FloatArray, class_indices: IndexArray) -> float:
    """Return the gamma shape of the squared distances `squares` (views, objects) to other objects."""
    mismatches = squares[np.arange(squares.shape[1]) != class_indices[:, None]].reshape(len(squares), -1)
    ratios = (mismatches + 1e-300) / (mismatches + 1e-300).mean(1, keepdims=True)
    return float((ratios.size - len(ratios) + 2) / (((ratios - 1) ** 2).sum() + 2 / _DEFAULT_GAMMA_SHAPE))


def calibrate_by_mismatches(
    scores: FloatArray, squares: FloatArray, shape: float, min_effect: float = MIN_MATCH_EFFECT
) -> FloatArray:
    """Return log odds for `scores` (targets, objects), where no stored view could be held out.

    A target's squared distances `squares` to the wrong objects are modeled as gamma variables of `shape`
    and an unknown scale. That to the true object has a scale that is smaller by an unknown effect, of at
    least `min_effect`. With both integrated out, this gives the probability that the highest score is the
    true object's. Each row of `scores` is scaled to yield this probability, so its order is unchanged.
    """
    fractions = (squares + 1e-300) / (squares + 1e-300).sum(1, keepdims=True)
    log_odds = np.full(scores.shape, -np.inf)
    for effect in np.geomspace(min_effect, _MAX_MATCH_EFFECT, _EFFECT_COUNT) / np.sqrt(shape):
        log_ratios = shape * (effect - scores.shape[1] * np.log1p(fractions * np.expm1(effect)))
        log_odds = np.logaddexp(log_odds, log_ratios)
    is_best = np.arange(scores.shape[1]) == scores.argmax(1)[:, None]

    def compute_best_logit(values: FloatArray) -> FloatArray:
        return values[is_best] - logsumexp(np.where(is_best, -np.inf, values), axis=1)

    gaps, expected = _compute_gaps(scores), compute_best_logit(log_odds)
    gaps /= gaps.max(1, keepdims=True) + 1e-300
    log_slope, step = np.full(len(scores), 2.0), 5.0  # The slope ranges from exp(-8) to exp(12).
    for _ in range(_BISECTION_STEPS):
        log_slope += step * np.sign(expected - compute_best_logit(-np.exp(log_slope)[:, None] * gaps))
        step /= 2
    return -np.exp(log_slope)[:, None] * gaps


def _compute_gaps(scores: FloatArray) -> FloatArray:
    return np.maximum(scores.max(1, keepdims=True), -1e300) - scores


def _compute_gap_features(scores: FloatArray, gap_scale: FloatArray) -> FloatArray:
    gaps = np.nan_to_num(_compute_gaps(scores) / gap_scale, posinf=0)
    return -np.concatenate([gaps, np.log1p(4 * gaps) / 2, gaps / (gaps + 0.05) / 4], -1)
