"""Sizes of targets that lie beyond the priors of a rigid world with outliers."""

import numpy as np

from bayesview.backend.types import FloatArray
from bayesview.geometry.points import measure_radii
from bayesview.inference import tuning


def check_target_sizes(targets: FloatArray, stored: FloatArray, size_spread: float) -> None:
    """Raise ValueError if the `targets` (m, k, 2) are in another unit than the `stored` views (n, k, 2)."""

    target_sizes, stored_sizes = (
        measure_radii(views[:: len(views) // tuning.UNIT_CHECK_MAX_VIEWS + 1])[1]
        for views in (targets, stored)
    )
    target_sizes, stored_sizes = (
        np.log(target_sizes[target_sizes > 0]),
        np.log(stored_sizes[stored_sizes > 0]),
    )
    if not (len(target_sizes) and len(stored_sizes)):
        return
    size, margin = np.median(target_sizes), np.log(tuning.UNIT_CHECK_RATIO) + size_spread
    if not stored_sizes.min() - margin < size < stored_sizes.max() + margin:
        raise ValueError(
            f"The targets are {np.exp(size - np.median(stored_sizes)):.3g} times the size of the stored "
            "views, so they are in another unit, such as normalized coordinates against pixels. Convert "
            "them, or allow any size with World.learned(size_spread=3)."
        )


def mask_remote_points(targets: FloatArray) -> FloatArray:
    """Return `targets` (m, k, 2) with NaN for points that are farther out than any stray point's prior.

    Otherwise a new object of a huge size would explain such a point best.
    """
    distances, sizes = measure_radii(targets)
    is_remote = (distances > tuning.REMOTE_POINT_RATIO * sizes[:, None]) & (sizes[:, None] > 0)
    return np.where(is_remote[..., None], np.nan, targets)
