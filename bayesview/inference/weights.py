"""Importance weights w: their effective sample size, and systematic resampling (Kitagawa, 1996).

    ESS = (sum_i w_i)^2 / sum_i w_i^2
    index_j = min {i : w_0 + ... + w_i > (j + offset) / count * sum(w)},   j = 0, ..., count - 1

Weights are non-negative, lie along the last axis and need not be normalized.
"""

import numpy as np

from bayesview.backend.types import FloatArray, IndexArray, Tensor

_MAX_COMPARED_WEIGHTS = (
    32  # In a kernel, comparing with this many is one fused loop, and faster than a search.
)


def compute_effective_size(weights: Tensor) -> Tensor:
    """Return the effective sample size (...,) of NumPy or JAX `weights` (..., draws)."""
    return weights.sum(-1) ** 2 / (weights**2).sum(-1)


def resample_systematic(weights: Tensor, count: int, offset: Tensor) -> Tensor:
    """Return sorted indices (..., count) in proportion to NumPy or JAX `weights` (..., draws).

    `offset` is uniform on [0, 1): a scalar, or one value (...,) per row. In a kernel, `count` is static.
    """
    xp = weights.__array_namespace__()
    cumulative = xp.cumsum(weights, axis=-1)
    offset = xp.broadcast_to(xp.asarray(offset, dtype=cumulative.dtype), weights.shape[:-1])
    ranks = xp.broadcast_to(xp.arange(count, dtype=cumulative.dtype), (*offset.shape, count))
    thresholds = (ranks + offset[..., None]) / count * cumulative[..., -1:]
    if xp is not np and weights.shape[-1] <= _MAX_COMPARED_WEIGHTS:
        return (cumulative[..., None, :-1] <= thresholds[..., None]).sum(-1)
    search = xp.vectorize(lambda row, at: xp.searchsorted(row, at, side="right"), signature="(n),(m)->(m)")
    return search(cumulative[..., :-1], thresholds)


def draw_indices(rng: np.random.Generator, weights: FloatArray, count: int) -> IndexArray:
    """Return `count` systematically resampled indices into `weights` (draws,), in random order.

    Duplicates stay adjacent, so that autocorrelation diagnostics detect a small number of distinct draws.
    """
    order = rng.permutation(len(weights))
    return order[resample_systematic(weights[order], count, rng.random())]


def thin_draws(values: Tensor, weights: Tensor, group_size: int, uniform: Tensor) -> Tensor:
    """Keep one of every `group_size` draws of JAX `values` (..., draws), in proportion to `weights`.

    Group j holds draws j, j + n, j + 2n, ..., for n = draws / `group_size`, and `uniform` (n,) selects
    within it. Unlike resampling this is elementwise, and never duplicates a draw.
    """
    xp = values.__array_namespace__()
    members, member_weights = (xp.split(array, group_size, -1) for array in (values, weights))
    remainder, selected = uniform * sum(member_weights), members[0]
    for member, previous_weight in zip(members[1:], member_weights, strict=False):
        remainder = remainder - previous_weight
        selected = xp.where(remainder > 0, member, selected)
    return selected
