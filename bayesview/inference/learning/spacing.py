"""The Procrustes distance above which the frames of a recording have independent errors.

Two views of a rigid body form a (k, 4) matrix of rank 3, so

    (least singular value)^2 ~ noise^2 chi2(k - 4).

Errors that are correlated in time make it smaller for close views than for distant ones: an F test.
"""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from bayesview.backend.trees import take_rows
from bayesview.backend.types import FloatArray
from bayesview.geometry.points import center_visible_points
from bayesview.inference import tuning
from bayesview.inference.learning.view_selection import sample_farthest_views


def estimate_view_spacing(objects: Sequence[FloatArray]) -> float:
    """Return the largest distance at which the views (r, k, 2) of `objects` have correlated errors."""
    subset = objects[:: len(objects) // tuning.SPACING_MAX_OBJECTS + 1]
    pairs = [_measure_neighbor_pairs(views) for views in subset if len(views) > 2]
    distances, squares, counts, far_flags = np.concatenate([np.empty((4, 0)), *pairs], 1)
    if not (is_far := far_flags > 0).any():
        return tuning.SPACING_MIN
    variance = np.median(squares[is_far] / stats.chi2.median(counts[is_far]))
    for spacing in np.sort(distances[~is_far])[::-1][:: len(distances) // tuning.SPACING_MAX_TESTS + 1]:
        is_near = ~is_far & (distances <= spacing) & (distances >= spacing / 2)
        ratio = squares[is_near].sum() / counts[is_near].sum() / (variance + 1e-300)
        # A median has about half the efficiency of a mean.
        degrees_of_freedom = counts[is_near].sum(), counts[is_far].sum() / 2
        if stats.f.cdf(ratio / tuning.SPACING_VARIANCE_RATIO, *degrees_of_freedom) < tuning.SPACING_P_VALUE:
            return max(float(spacing) * tuning.SPACING_HEADROOM, tuning.SPACING_MIN)
    return tuning.SPACING_MIN


def _measure_neighbor_pairs(views: FloatArray) -> FloatArray:
    """Return rows of distance, squared residual, degrees of freedom, and whether the distance is large."""
    sample = sample_farthest_views(views, tuning.KEY_VIEWS_MAX_SPACED)
    selected, neighbors, distances = take_rows(sample, slice(1, None))
    matrices = np.concatenate([views[selected], views[neighbors]], -1)
    is_shared = ~np.isnan(matrices).any(-1)
    matrices = np.nan_to_num(center_visible_points(np.where(is_shared[..., None], matrices, np.nan)))
    squares, counts = np.linalg.svd(matrices, compute_uv=False)[:, -1] ** 2, is_shared.sum(1) - 4
    is_far = distances >= distances[counts > 0].max(initial=0) / 2
    return np.array([distances, squares, counts, is_far])[:, counts > 0]
