"""The Euclidean distance between views."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from bayesview import validation
from bayesview.backend.types import FloatArray
from bayesview.data.views import (
    Views,
    convert_coordinates,
    extract_coordinates,
    get_coordinate_system,
    get_point_names,
)


def distances(targets: ArrayLike | Views, views: ArrayLike | Views) -> FloatArray:
    """Compute the Euclidean distance of each target from each view, with both flattened to vectors.

    Nothing is centered or aligned. Differences are taken before squares, so the result is exact to
    rounding at any distance from the origin.

    Parameters
    ----------
    targets, views
        Landmarks (m, k, 2) and (n, k, 2), or images of one shape. The points of two `Views` records are
        matched by name. No value may be NaN.

    Returns
    -------
    ndarray
        (m, n): the distances.

    Examples
    --------
    >>> import numpy as np
    >>> import bayesview as bv
    >>> bv.distances(np.zeros((1, 2, 2)), [[[0, 0], [3, 4]], [[1, 0], [0, 0]]])
    array([[5., 1.]])
    """
    if isinstance(targets, Views):
        targets = convert_coordinates(targets, get_coordinate_system(views), uses_position=True)
        targets = extract_coordinates(targets, "targets", get_point_names(views))
    targets = validation.validate_numbers(targets, "targets")
    views = validation.validate_numbers(views, "views")
    if targets.ndim < 3 or targets.shape[1:] != views.shape[1:] or not (targets.size and views.size):
        raise ValueError(
            f"targets and views must be stacks of views of one shape, such as (m, points, 2) and "
            f"(n, points, 2), not {targets.shape} and {views.shape}."
        )
    for name, values in (("targets", targets), ("views", views)):
        if not (is_finite := np.isfinite(values)).all():
            raise ValueError(
                f"Distances need complete views, but {name} has {(~is_finite).sum()} values that are "
                "missing (NaN) or infinite."
            )
    return cdist(targets.reshape(len(targets), -1), views.reshape(len(views), -1))
