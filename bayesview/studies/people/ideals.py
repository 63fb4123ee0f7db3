"""Log odds that the left view is the less distorted, for the ideals that are not classifiers of views.

The difference of two distortions of one view has the same distribution under both answers, up to sign.
So their precision-weighted mean is sufficient, and is itself a view with Gaussian noise. An ideal's log
odds are the difference between the log likelihoods of that mean under the two answers.
"""

import numpy as np
from scipy.special import i0e, logsumexp, roots_legendre

from bayesview import validation
from bayesview.backend.batching import split_range
from bayesview.backend.types import FloatArray
from bayesview.geometry.points import center_points, enumerate_orders, permute_points
from bayesview.observers.classic import log_template_densities

_MAX_LEARNING_TRIALS = 20_000  # The learning ideal's cost is quadratic in the number of trials.
_MAX_BATCH_ELEMENTS = 2**20
_QUADRATURE_NODE_COUNT = 48


def compute_weighted_means(
    pairs: FloatArray, target_sd: float, distractor_sd: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the precision-weighted means (2, m, k, d) of `pairs` (2, m, k, d), and their noises (m,).

    The first mean assumes that the left view has `target_sd`, and the second that the right view does.
    """
    weight = (distractor_sd**2 / (target_sd**2 + distractor_sd**2))[:, None, None]
    return weight * pairs + (1 - weight) * pairs[::-1], target_sd * np.sqrt(weight.ravel())


def compute_known_pose_log_odds(means: FloatArray, noises: FloatArray, clean_views: FloatArray) -> FloatArray:
    """Return the log odds (m,) for `means` (2, m, k, 2), given the undistorted `clean_views` (m, k, 2)."""
    left_error, right_error = ((means - clean_views) ** 2).sum((2, 3))
    return (right_error - left_error) / (2 * noises**2)


def compute_3d_log_odds(
    means: FloatArray, noises: FloatArray, shape: FloatArray, correspondence: str
) -> FloatArray:
    """Return the 3D/3D ideal's log odds (m,) for `means` (2, m, k, 3) of `shape` in an unknown pose."""
    standardized = center_points(means) / noises[:, None, None]
    log_integrals = [
        integrate_over_rotations(standardized.mT @ shape[order] / noises[:, None, None])
        for order in enumerate_orders(len(shape), correspondence)
    ]
    left, right = logsumexp(log_integrals, 0) - (standardized**2).sum((2, 3)) / 2
    return left - right


def integrate_over_rotations(matrices: FloatArray) -> FloatArray:
    """Return log E[exp(tr(R' F))] over uniform rotations R, for each F in `matrices` (..., 3, 3).

    This is the normalizer of the matrix Fisher distribution. Wood's reduction leaves an integral over one
    cosine, which Gauss-Legendre quadrature evaluates where exp(-rate * (1 - cosine)) exceeds exp(-30).
    """
    first, second, third = np.moveaxis(np.linalg.svd(matrices, compute_uv=False), -1, 0)[..., None]
    rate = second + third * np.sign(np.linalg.det(matrices))[..., None]
    nodes, weights = roots_legendre(_QUADRATURE_NODE_COUNT)
    max_versine = 2 / np.maximum(rate / 15, 1)
    versine = max_versine * (nodes + 1) ** 2 / 4
    bessel_terms = i0e((first - second) * versine / 2) * i0e((first + second) * (1 - versine / 2))
    integrand = bessel_terms * np.exp(-rate * versine)
    return (first + rate)[..., 0] + np.log((integrand * max_versine * (nodes + 1) / 4) @ weights)


def compute_learning_log_odds(
    pairs: FloatArray, target_sd: float, distractor_sd: FloatArray, stored: FloatArray, correspondence: str
) -> FloatArray:
    """Return the learning 2D/2D ideal's log odds (m,) for `pairs` (2, m, k, 2), in trial order.

    Its templates are the `stored` views (r, k, 2) and the mean of each earlier trial's pair.
    """
    validation.check_limit(
        len(distractor_sd), _MAX_LEARNING_TRIALS, "trials of the learning ideal", "Remove it from observers."
    )
    means, noises = compute_weighted_means(center_points(pairs), target_sd, distractor_sd)
    templates = np.concatenate([center_points(stored), center_points(pairs.mean(0))])
    template_variances = np.concatenate([np.zeros(len(stored)), (target_sd**2 + distractor_sd**2) / 4])
    order_count = len(enumerate_orders(stored.shape[1], correspondence))
    log_likelihood = np.empty(means.shape[:2])
    for rows in split_range(len(noises), _MAX_BATCH_ELEMENTS // (len(templates) * order_count)):
        template_counts = len(stored) + np.arange(rows.start, rows.stop).repeat(order_count)[:, None]
        max_count = template_counts.max()
        variance = noises[rows].repeat(order_count)[:, None] ** 2 + template_variances[:max_count]
        for side in range(2):
            views = permute_points(means[side, rows], correspondence)
            # The density counts k points, but a centered view has k - 1 independent ones.
            log_density = log_template_densities(views, templates[:max_count], variance) + np.log(variance)
            log_density = np.where(np.arange(max_count) < template_counts, log_density, -np.inf)
            log_likelihood[side, rows] = logsumexp(log_density.reshape(-1, order_count * max_count), 1)
    return log_likelihood[0] - log_likelihood[1]
