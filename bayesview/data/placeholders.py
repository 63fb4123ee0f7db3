"""Detection of the coordinates that programs and people write in place of a missing point."""

import numpy as np

from bayesview.backend.types import FloatArray

_SENTINELS = (-999, 9999, -9999, 99999, -99999)
_NEGATIVE_SENTINELS = (-1, -9, -99, -100, -1000)  # Placeholders only among pixel coordinates.
_MIN_SCALED_SENTINEL = 999  # A sentinel that was multiplied by a scale is still large,
_MIN_SENTINEL_RATIO = 3  # and is this many times the largest real coordinate.
_MAX_EXCEPTION_FRACTION = 0.01  # Of real coordinates that may be 0 or negative, as at an image's border.
_MIN_PIXEL_EXTENT = 20
_MIN_ORIGIN_MARGIN = 10  # Pixels between both axes and all other points, for a lone (0, 0) to be an outlier.


def mask_placeholders(coords: FloatArray) -> int:
    """Set the placeholders in `coords` (views, points, dimensions) to NaN in place, and return their count.

    A placeholder has one magnitude on every axis. Since 0 and -1 are also ordinary coordinates, they are
    placeholders only if the other points show that they are not.
    """
    _spread_sentinels(coords)
    is_candidate = np.ones(coords.shape[:2], bool)
    for axis in range(1, coords.shape[2]):
        is_candidate &= np.abs(coords[..., axis]) == np.abs(coords[..., 0])
    points = coords[is_candidate]
    magnitudes = np.abs(points[:, 0])
    is_origin, is_negative_sentinel = magnitudes == 0, np.isin(points, _NEGATIVE_SENTINELS).all(-1)
    if not (is_origin | is_negative_sentinel | (magnitudes >= _MIN_SCALED_SENTINEL)).any():
        return 0
    is_placeholder = np.isin(points[:, 0], _SENTINELS)
    other_values = coords[~is_candidate & ~np.isnan(coords[..., 0])]
    extent = np.abs(other_values).max(initial=0)
    max_exception_count = _MAX_EXCEPTION_FRACTION * other_values.size
    if extent:
        is_placeholder |= magnitudes >= max(_MIN_SCALED_SENTINEL, _MIN_SENTINEL_RATIO * extent)
    if extent > _MIN_PIXEL_EXTENT and (other_values < 0).sum() <= max_exception_count:
        is_placeholder |= is_negative_sentinel
    # One landmark may be the origin, as after registration, but two cannot be.
    view_indices = np.nonzero(is_candidate)[0]
    origin_counts = np.bincount(view_indices[is_origin], minlength=len(coords))
    is_blank = (origin_counts > 1) & (origin_counts == (~np.isnan(coords[..., 0])).sum(1))
    has_lost_points = (origin_counts[~is_blank] > 1).any() and (
        other_values == 0
    ).sum() <= max_exception_count
    # Nor is it the origin in only a minority of views, if every other point is far from both axes.
    has_lost_points |= (
        bool(extent) and other_values.min() >= _MIN_ORIGIN_MARGIN and is_origin.sum() < len(coords) / 2
    )
    is_placeholder |= is_origin & (is_blank[view_indices] | has_lost_points)
    points[is_placeholder] = np.nan
    coords[is_candidate] = points
    return int(is_placeholder.sum())


def _spread_sentinels(coords: FloatArray) -> None:
    """Copy each sentinel in `coords` that far exceeds all other values to the other axes of its point."""
    is_sentinel = np.isin(coords, _SENTINELS)
    if is_sentinel.any():
        extent = np.nanmax(np.abs(coords[~is_sentinel]), initial=0)
        views, points, axes = np.nonzero(is_sentinel & (np.abs(coords) >= _MIN_SENTINEL_RATIO * extent))
        coords[views, points] = coords[views, points, axes, None]
