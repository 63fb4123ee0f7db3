"""Nearest-neighbor search that uses lower bounds to skip expensive distances."""

from bisect import insort
from collections.abc import Callable

import numpy as np

from bayesview import validation
from bayesview.backend.types import FloatArray

MAX_PAIRS = 10**7  # Pairs of a target and a stored view in one call.


def resolve_exact_count(target_count: int, stored_count: int, nearest: int | None) -> int:
    """Return `nearest`, or `stored_count` if it is None. Raise if there are over `MAX_PAIRS` pairs."""
    validation.check_limit(
        target_count * stored_count, MAX_PAIRS, "pairs of views", "Store or compare fewer views per call."
    )
    return stored_count if nearest is None else validation.validate_count(nearest, "nearest")


def solve_nearest(
    lower_bounds: FloatArray, solve_pair: Callable[[int], float], exact_count: int
) -> FloatArray:
    """Call `solve_pair(index)` in order of `lower_bounds` until the `exact_count` smallest are known.

    Unsolved entries of the result keep their lower bounds, which exceed those solved distances.
    """
    distances, solved = np.array(lower_bounds, float), [-np.inf]
    for index in np.argsort(lower_bounds, kind="stable").tolist():
        if len(solved) > exact_count and lower_bounds[index] > solved[exact_count]:
            break
        distances[index] = solve_pair(index)
        insort(solved, distances[index])
    return distances
