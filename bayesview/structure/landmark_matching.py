"""Point correspondences between two views of a rigid 3D object."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from bayesview import validation
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.structure.builders import describe_landmarks, extract_visible_points, find_delaunay_edges
from bayesview.structure.descriptions import Description
from bayesview.structure.learning import learn_description
from bayesview.structure.random_descriptions import LikeliestMatch

_MIN_PAIRS = 8  # Needed to estimate the residual covariance of an affine fit.
_DEGREES_OF_FREEDOM = 2  # Of the Student's t distribution that weights the residuals.
_MIN_RESIDUAL_SD = 0.005  # In RMS radii.
_REWEIGHTING_ITERATIONS = 12
# The maximum of squared distance (in RMS radii) times candidate pairs, for pairing unmatched points.
# Unrelated points pass it in one match out of eight.
_MAX_OUTLIER_COST = 0.25


def match_landmarks(
    first: ArrayLike, second: ArrayLike, *, rounds: int = 3, budget: int | None = None
) -> LikeliestMatch:
    """Find the point correspondences between two views of a rigid 3D object.

    The first search uses `describe_landmarks`. Each refinement round fits an affine map to the current
    pairs. Its residuals lie along the epipolar lines, so the round describes the points by their mapped
    positions, whitened by the residual covariance, and searches again. Finally, unmatched points that
    are closer than chance would explain are paired.

    Parameters
    ----------
    first, second : array_like of shape (points, 2)
        Landmarks in any order. The point counts may differ, and rows with NaN are ignored.
    rounds : int
        Maximum number of refinement rounds.
    budget : int, optional
        Maximum number of nodes per search, as in `RandomDescription.likeliest`.

    Returns
    -------
    LikeliestMatch
        `mapping` is from row indices of `first` to those of `second`. The other fields are those of the
        last search.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.structure import match_landmarks
    >>> points = np.random.default_rng(0).normal(size=(5, 2))
    >>> match_landmarks(points, 40 * points[::-1]).mapping
    {0: 4, 1: 3, 2: 2, 3: 1, 4: 0}
    """
    rounds = validation.validate_count(rounds, "rounds", 0)
    (source_rows, source), (target_rows, target) = (
        extract_visible_points(first),
        extract_visible_points(second),
    )
    model = learn_description([describe_landmarks(first)])
    best, transformed = model.likeliest(describe_landmarks(second), budget=budget), None
    for _ in range(rounds):
        if len(previous_mapping := best.mapping) < _MIN_PAIRS:
            break
        pairs = np.array(list(previous_mapping.items()))
        rows, columns = np.searchsorted(source_rows, pairs[:, 0]), np.searchsorted(target_rows, pairs[:, 1])
        transformed, whitening = _fit_robust_affine(source, target, rows, columns)
        model = learn_description(
            [_describe_positions(source_rows, source, transformed @ whitening)], surprise=5
        )
        best = model.likeliest(_describe_positions(target_rows, target, target @ whitening), budget=budget)
        if best.mapping == previous_mapping:
            break
    if transformed is None:
        return best
    pairs = np.array(list(best.mapping.items())).reshape(-1, 2)
    free_sources, free_targets = ~np.isin(source_rows, pairs[:, 0]), ~np.isin(target_rows, pairs[:, 1])
    rows, columns = _pair_outliers(transformed[free_sources], target[free_targets])
    outlier_pairs = zip(
        source_rows[free_sources][rows].tolist(), target_rows[free_targets][columns].tolist(), strict=True
    )
    return best._replace(mapping=dict(sorted([*best.mapping.items(), *outlier_pairs])))


def _fit_robust_affine(
    source: FloatArray, target: FloatArray, rows: IndexArray, columns: IndexArray
) -> tuple[FloatArray, FloatArray]:
    """Fit `source[rows]` to `target[columns]` by IRLS. Return the mapped `source` and a whitening matrix."""
    design, weights = np.c_[source, np.ones(len(source))], np.ones((len(rows), 1))
    for _ in range(_REWEIGHTING_ITERATIONS):
        transformed = design @ np.linalg.lstsq(design[rows] * weights, target[columns] * weights)[0]
        residuals = target[columns] - transformed[rows]
        variances, axes = np.linalg.eigh((residuals * weights).T @ (residuals * weights) / (len(rows) - 3))
        whitening = axes / np.sqrt(variances + _MIN_RESIDUAL_SD**2)
        squared_norms = ((residuals @ whitening) ** 2).sum(1, keepdims=True)
        weights = np.sqrt((_DEGREES_OF_FREEDOM + 2) / (_DEGREES_OF_FREEDOM + squared_norms))
    return transformed, whitening


def _describe_positions(names: IndexArray, points: FloatArray, positions: FloatArray) -> Description:
    """Describe parts by whitened `positions`, and the Delaunay edges of `points` by their differences."""
    edges = find_delaunay_edges(points)
    return Description(
        names.tolist(),
        {"beside": names[edges]},
        attributes={"position": positions},
        parameters={"beside": positions[edges[:, 1]] - positions[edges[:, 0]]},
        spreads={"position": 2, "beside": 1.5},
    )


def _pair_outliers(source: FloatArray, target: FloatArray) -> tuple[IndexArray, IndexArray]:
    """Return the indices of the `source` and `target` points that pair below `_MAX_OUTLIER_COST`."""
    costs = cdist(source, target, "sqeuclidean") * (len(source) * len(target))
    rows, columns = linear_sum_assignment(np.minimum(costs, _MAX_OUTLIER_COST))
    is_close = costs[rows, columns] < _MAX_OUTLIER_COST
    return rows[is_close], columns[is_close]
