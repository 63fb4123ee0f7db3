"""Construction of parametric descriptions from landmarks and from blobs."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import Delaunay

from bayesview import validation
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.structure.blobs import Blobs
from bayesview.structure.descriptions import Description

MAX_PARTS = 60


def describe_landmarks(points: ArrayLike) -> Description:
    """Build a description that is invariant to point order, translation, scale and in-plane rotation.

    The relation "apart" holds for every pair. Its parameters are the log distance and the signed distance
    of the centroid from the pair's line. The relation "beside" holds for Delaunay edges, with the distance
    as its parameter. Distances are in RMS radii, with an offset so that close pairs do not dominate.

    Parameters
    ----------
    points : array_like of shape (points, 2)
        Landmarks. Rows with NaN are omitted.

    Returns
    -------
    Description
        Its parts are named by their row indices in `points`.

    Examples
    --------
    >>> from bayesview.structure import describe_landmarks
    >>> describe_landmarks([[0, 0], [1, 0], [0, 2]])
    Description(3 parts, attributes [], tuples {'apart': 6, 'beside': 6})
    """
    rows, points = extract_visible_points(points)
    pairs, edges = np.argwhere(~np.eye(len(points), dtype=bool)), find_delaunay_edges(points)
    (start, end), lengths = (points @ [1, 1j])[pairs.T], _compute_lengths(points, pairs)
    centroid_offsets = (start.conj() * end).imag / (lengths + 0.3)
    return Description(
        rows.tolist(),
        {"apart": rows[pairs], "beside": rows[edges]},
        parameters={
            "apart": np.c_[np.log(lengths + 0.2), 0.36 * centroid_offsets],
            "beside": _compute_lengths(points, edges),
        },
        spreads={"apart": 0.12, "beside": 0.17},
    )


def describe_blobs(blobs: Blobs) -> Description:
    """Build a description with one part for each blob.

    Parameters
    ----------
    blobs : Blobs
        The result of `find_blobs`.

    Returns
    -------
    Description
        The attribute "look" holds `blobs.attributes`. The relation "beside" holds for Delaunay edges,
        with the distance in RMS radii as its parameter.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.structure import describe_blobs, find_blobs
    >>> describe_blobs(find_blobs(np.random.default_rng(0).random((32, 32)), nodes=3))
    Description(3 parts, attributes ['look'], tuples {'beside': 6})
    """
    return describe_nodes(blobs.centres, blobs.attributes)


def describe_nodes(centers: FloatArray, attributes: FloatArray) -> Description:
    """Return `describe_blobs` of the nodes with `centers` (nodes, 2) and `attributes` (nodes, features)."""
    points = _standardize_points(centers)
    edges = find_delaunay_edges(points)
    return Description(
        len(points),
        {"beside": edges},
        attributes={"look": attributes},
        parameters={"beside": _compute_lengths(points, edges)},
        spreads={"look": 0.06, "beside": 0.17},
    )


def extract_visible_points(points: ArrayLike) -> tuple[IndexArray, FloatArray]:
    """Validate `points` (points, 2). Return the indices of the rows without NaN, and those standardized."""
    points = validation.validate_numbers(points, "points")
    if points.ndim != 2 or points.shape[1] != 2:
        raise ValueError(f"points must have shape (k, 2), not {points.shape}.")
    if np.isinf(points).any():
        raise ValueError(f"points[{np.isinf(points).any(1).argmax()}] has an infinite coordinate.")
    rows = np.flatnonzero(~np.isnan(points).any(1))
    validation.check_limit(len(rows), MAX_PARTS, "points", "Match a subset of the points.")
    return rows, _standardize_points(points[rows])


def find_delaunay_edges(points: FloatArray) -> IndexArray:
    """Return the Delaunay edges (edges, 2) of `points` in both directions. Qhull joggles collinear input."""
    simplices: Sequence[Sequence[int]] = [range(len(points))]
    if len(points) > 3 and points.any():
        simplices = Delaunay(points, qhull_options="QJ").simplices.tolist()
    edges = {edge for simplex in simplices for edge in permutations(simplex, 2)}
    return np.array(sorted(edges), int).reshape(-1, 2)


def _standardize_points(points: FloatArray) -> FloatArray:
    """Center `points` on their centroid and scale them to an RMS radius of 1."""
    if not len(points):
        return points
    points = points - points[0]  # Coincident points then become exactly zero.
    points = points - points.mean(0)
    return points / (np.sqrt((points**2).sum(1).mean()) or 1)


def _compute_lengths(points: FloatArray, edges: IndexArray) -> FloatArray:
    return np.linalg.norm(points[edges[:, 1]] - points[edges[:, 0]], axis=1)
