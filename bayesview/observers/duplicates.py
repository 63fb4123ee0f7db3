"""Removal of stored views that repeat another view of their object.

A duplicate is no further evidence. If it is kept, it predicts its held-out original perfectly, so that
tuning and calibration see no errors, and a learned noise tends to zero.
"""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from bayesview.backend.types import FloatArray, IndexArray
from bayesview.geometry.points import center_points

MAX_DUPLICATE_DISTANCE = 0.05
"""The distance between near-duplicates, relative to the median distance to the nearest other object.

It covers rounding and recompression, and is too small to change which object is nearest to a target.
"""

_RELATIVE_PRECISION = 1e-9  # Views that are recovered from distances have rounding errors well below this.
_MARGIN_SAMPLE_SIZE = 100


def find_distinct_views(views: FloatArray) -> IndexArray:
    """Return the rows of one object's `views` (r, k, 2) that equal no earlier one up to rounding."""
    if len(views) < 2:
        return np.arange(len(views))
    step = _RELATIVE_PRECISION * np.fmax.reduce(np.abs(views), None) or 1.0
    keys = np.nan_to_num(np.rint(views / step), nan=0.5) + 0.0  # Adding 0 turns -0 into 0.
    first_rows = {key.tobytes(): row for row, key in reversed(list(enumerate(keys)))}
    return np.array(sorted(first_rows.values()))


def drop_near_duplicates(object_views: Sequence[FloatArray]) -> list[FloatArray]:
    """Return each object's complete views (r, k, 2), without the near-duplicates of earlier ones."""
    if len(object_views) < 2:
        return list(object_views)
    vectors = [center_points(views).reshape(len(views), -1) for views in object_views]
    stacked = np.concatenate(vectors)
    class_indices = np.repeat(np.arange(len(vectors)), list(map(len, vectors)))
    margins = [
        cdist(stacked[[row]], stacked)[0, class_indices != class_indices[row]].min()
        for row in range(0, len(stacked), len(stacked) // _MARGIN_SAMPLE_SIZE + 1)
    ]
    radius = MAX_DUPLICATE_DISTANCE * np.median(margins)
    distinct_views = []
    for views, points in zip(object_views, vectors, strict=True):
        is_kept = np.ones(len(views), bool)
        tree = KDTree(points)
        for row in np.flatnonzero(tree.query_ball_point(points, radius, return_length=True) > 1):
            if is_kept[row]:
                neighbors = tree.query_ball_point(points[row], radius)
                is_kept[neighbors] = np.equal(neighbors, row)
        distinct_views.append(views[is_kept])
    return distinct_views
