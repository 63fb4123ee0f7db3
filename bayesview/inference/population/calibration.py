"""From log likelihoods to log odds, by logistic regression on held-out recordings.

    log odds = sum over shape and limbs of (a * gap + b * compressed gap),

where a gap is the log likelihood less that of the best stored individual. Real errors have heavier tails than
the world's, so large gaps mean less than they claim. The sources share the views, so neither counts in full.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_expit, log_softmax, logsumexp

from bayesview.backend.trees import concatenate_rows, take_rows
from bayesview.backend.types import BoolArray, FloatArray, IndexArray
from bayesview.inference.population import tuning
from bayesview.world.population import PopulationCalibration

UNCALIBRATED = PopulationCalibration(np.array([1.0, 0, 0, 0]), 1.0, np.array([[1.0, 0]] * 2))
"""Bayes' rule for the world alone."""


class HeldOutScores(NamedTuple):
    """Scores of views and tracks that were held out of the world and of the stored individuals."""

    scores: (
        FloatArray  # (n, objects + 1, 2): of shape and limbs. The last object is a new one. -inf if absent.
    )
    owners: IndexArray  # (n,)
    frame_counts: IndexArray  # (n,)
    weights: FloatArray  # (n,): how many independent trials each row is worth

    @property
    def is_known(self) -> BoolArray:
        """Whether each row's individual is among the stored."""
        return np.isfinite(self.scores[np.arange(len(self.owners)), self.owners, 0])


def compute_log_odds(
    calibration: PopulationCalibration, scores: FloatArray, frame_counts: IndexArray
) -> FloatArray:
    """Return the log odds (n, objects + 1) for `scores` (n, objects + 1, 2) of `frame_counts` views."""
    factors = calibration.track_factor ** (1 - 1 / np.maximum(frame_counts, 1))
    return _compute_features(scores) @ calibration.weights * factors[:, None]


def compute_novelty(
    calibration: PopulationCalibration, log_odds: FloatArray, log_prior: FloatArray, frame_counts: IndexArray
) -> FloatArray:
    """Return the log Bayes factor of a new individual, the last column of `log_odds`, against the stored."""
    slope, offset = calibration.novelty.T @ [1 / frame_counts, 1 - 1 / frame_counts]
    return np.asarray(slope * (log_odds[:, -1] - logsumexp(log_odds[:, :-1] + log_prior, 1)) + offset)


def fit_calibration(held_out: HeldOutScores, factor: float) -> PopulationCalibration:
    """Return the calibration that best predicts the owners in `held_out`, its weights times `factor`."""
    scores, owners, frame_counts, weights = take_rows(held_out, held_out.is_known)
    features = _compute_features(scores)[:, :-1]
    is_stored, track_shares = np.isfinite(scores[:, :-1, 0]), 1 - 1 / frame_counts
    targets = np.arange(is_stored.shape[1]) == owners[:, None]
    means, spreads = np.array(tuning.CALIBRATION_MEANS), np.array(tuning.CALIBRATION_SPREADS)

    def compute_loss(parameters: FloatArray) -> tuple[float, FloatArray]:
        factors = np.exp(parameters[-1] * track_shares)[:, None]
        log_odds = features @ parameters[:-1] * factors
        log_probabilities = log_softmax(np.where(is_stored, log_odds, -1e300), 1)
        errors = weights[:, None] * (np.exp(log_probabilities) - targets)
        gradient = np.append(
            np.tensordot(errors * factors, features, 2), np.vecdot(errors, log_odds) @ track_shares
        )
        deviations = (parameters - means) / spreads
        loss = deviations @ deviations / 2 - weights @ log_probabilities[targets]
        return loss, gradient + deviations / spreads

    bounds = [(tuning.CALIBRATION_MIN_WEIGHT, None), (0, None), (0, None), (0, None), (None, None)]
    fitted = minimize(compute_loss, means, jac=True, method="L-BFGS-B", bounds=bounds).x
    calibration = UNCALIBRATED._replace(weights=factor * fitted[:-1], track_factor=float(np.exp(fitted[-1])))
    return calibration._replace(novelty=_fit_novelty(calibration, held_out))


def _fit_novelty(calibration: PopulationCalibration, held_out: HeldOutScores) -> FloatArray:
    """Return the slopes and offsets that best tell strangers from known individuals, at equal prior odds."""
    if held_out.is_known.all():  # Each row stands for a stranger too, without its own individual.
        scores = held_out.scores.copy()
        scores[np.arange(len(scores)), held_out.owners] = -np.inf
        held_out = concatenate_rows([held_out, held_out._replace(scores=scores)])
    is_stored, is_known = np.isfinite(held_out.scores[:, :-1, 0]), held_out.is_known
    log_prior = np.where(is_stored, -np.log(is_stored.sum(1, keepdims=True)), -np.inf)
    log_odds = compute_log_odds(calibration, held_out.scores, held_out.frame_counts)
    factors = compute_novelty(calibration, log_odds, log_prior, held_out.frame_counts)
    totals, shares = np.bincount(is_known, held_out.weights), 1 / held_out.frame_counts
    weights = held_out.weights * totals.min() / totals[is_known.astype(int)]
    # Laplace's rule of succession: even if no trial failed, the next may.
    signs, doubt = 1 - 2 * is_known, 1 / (weights.sum() + 2)

    def compute_loss(parameters: FloatArray) -> float:
        slope, offset = parameters.reshape(2, 2).T @ [shares, 1 - shares]
        margins = signs * (slope * factors + offset)
        deviations = (parameters.reshape(2, 2) - UNCALIBRATED.novelty) / tuning.NOVELTY_SPREADS
        return float((deviations**2).sum() / 2 - weights @ (log_expit(margins) - doubt * margins))

    bounds = [(tuning.CALIBRATION_MIN_WEIGHT, None), (None, None)] * 2
    fitted = minimize(compute_loss, UNCALIBRATED.novelty.ravel(), method="L-BFGS-B", bounds=bounds)
    return np.reshape(fitted.x, (2, 2))


def _compute_features(scores: FloatArray) -> FloatArray:
    gaps = np.where(np.isfinite(scores), scores - scores[:, :-1].max(1, keepdims=True), 0)
    return np.concatenate([gaps, tuning.GAP_SCALE * np.arcsinh(gaps / tuning.GAP_SCALE)], -1)
