"""Selection and ordering of an object's stored views, by farthest-point sampling in the Procrustes distance

    d(a, b)^2 = 1 - |a* b|^2 / (|a|^2 |b|^2),

where a and b are centered views as complex vectors, over the points that both show.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from bayesview.backend.batching import split_range
from bayesview.backend.trees import concatenate_rows, take_rows
from bayesview.backend.types import BoolArray, FloatArray, IndexArray
from bayesview.geometry.points import center_visible_points
from bayesview.inference import tuning
from bayesview.inference.resolved_world import StandardizedViews


def compute_procrustes_distances(views: FloatArray) -> FloatArray:
    """Return the distances (r, r) between `views` (r, k, 2). It is 1 for under three shared points."""
    z, mask = np.nan_to_num(center_visible_points(views) @ [1, 1j]), 1.0 * ~np.isnan(views[..., 0])
    counts, sums = mask @ mask.T, z @ mask.T
    means = sums / np.maximum(counts, 1)
    squares = np.abs(z) ** 2 @ mask.T - (sums.conj() * means).real
    overlap = np.abs(z @ z.conj().T - means * sums.T.conj()) ** 2 / np.maximum(squares * squares.T, 1e-300)
    return np.where(counts < 3, 1, np.sqrt(np.clip(1 - overlap, 0, 1)))


def sample_farthest_views(views: FloatArray, max_count: int) -> tuple[IndexArray, IndexArray, FloatArray]:
    """Return up to `max_count` indices into `views` (r, k, 2), each the farthest from the earlier ones.

    Also return the nearest earlier view of each, and the distance to it. The result is invariant to the
    order, positions, rolls and unit of the views.
    """
    squares = (np.nan_to_num(center_visible_points(views)) ** 2).sum(-1)
    visible_counts = (~np.isnan(views[..., 0])).sum(1)
    hashes = np.round(squares @ np.cos(np.arange(squares.shape[1])) / (squares.sum(1) + 1e-300), 9)
    order = np.lexsort((squares.sum(1), hashes, -visible_counts))
    candidate_count = min(len(order), tuning.KEY_VIEWS_MAX_CANDIDATES)
    order = order[np.linspace(0, len(order) - 1, candidate_count).astype(int)]
    distances = np.round(compute_procrustes_distances(views[order]), 6)
    weights = visible_counts[order] / max(visible_counts.max(), 1)
    if len(order) > tuning.KEY_VIEWS_MIN_RECORDING:
        neighbor_distances = np.partition(distances, 2, axis=1)[:, 2]
        max_distance = tuning.KEY_VIEWS_ISOLATION_RATIO * np.median(neighbor_distances) + 1e-6
        weights = weights * np.where(neighbor_distances > max_distance, tuning.KEY_VIEWS_ISOLATED_WEIGHT, 1)
    first = int((weights**tuning.KEY_VIEWS_FIRST_EXPONENT * (distances.mean(1) + 1e-9)).argmax())
    selected, neighbors = [first], [first]
    while len(selected) < min(max_count, len(order)):
        scores = weights * distances[selected].min(0)
        scores[selected] = -1
        neighbors.append(selected[distances[selected, scores.argmax()].argmin()])
        selected.append(int(scores.argmax()))
    return order[selected], order[neighbors], np.append(1.0, distances[neighbors, selected][1:])


def select_key_views(
    views: FloatArray, spacing: float, known_position: bool = False, max_count: int = tuning.KEY_VIEWS_MAX
) -> IndexArray:
    """Return the indices of up to `max_count` of `views` (r, k, 2) that are at least `spacing` apart."""
    visible = ~np.isnan(views[..., 0])
    informative = np.flatnonzero(visible.sum(1) > (not known_position))
    if not len(informative):
        return informative
    count = min(max_count, tuning.KEY_VIEWS_MAX_SPACED) if spacing else max_count
    sampled, _, distances = sample_farthest_views(views[informative], count)
    selected = informative[sampled[distances >= spacing]].tolist()
    # A point needs two views to have a depth, so a view that supplies one is added however close it is.
    for _ in range(max_count - len(selected)):
        scores = visible @ (1.0 * (visible[selected].sum(0) < 2)) * (visible.sum(1) > 2)
        scores[selected] = 0
        if not scores.any() or visible[selected].all():
            break
        selected.append(int(scores.argmax()))
    return _order_by_overlap(selected, visible)


def _order_by_overlap(rows: list[int], visible: BoolArray) -> IndexArray:
    """Reorder `rows` where necessary, so that each view shares enough points with the earlier ones."""
    order, remaining = rows[:1], rows[1:]
    while remaining:
        overlaps = visible[remaining] @ np.minimum(visible[order].sum(0), 2)
        min_overlap = min(tuning.KEY_VIEWS_OVERLAP_FRACTION * overlaps.max(), tuning.KEY_VIEWS_FULL_OVERLAP)
        order.append(remaining.pop(int((overlaps >= min_overlap).argmax())))
    return np.array(order)


def stack_by_view_count(
    objects: Sequence[StandardizedViews], max_size: int
) -> Iterator[tuple[IndexArray, StandardizedViews]]:
    """Yield indices and stacks of up to `max_size` of `objects` with equal, nonzero view counts."""
    counts = np.array([len(stored.views) for stored in objects])
    for count in np.unique(counts[counts > 0]):
        rows = np.flatnonzero(counts == count)
        for part in split_range(len(rows), max_size):
            yield rows[part], concatenate_rows(take_rows(objects[row], None) for row in rows[part])
