"""The prior over the permutation of a view's points."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from bayesview.geometry.points import MAX_UNORDERED_POINTS, enumerate_orders


def sample_point_order(shape: Array, correspondence: Sequence[str]) -> Array:
    """Return the points of `shape` (k, 3), permuted for each view of the enclosing plate.

    The site `order` is uniform over the permutations that a view's `correspondence` allows. It is omitted
    if every correspondence is known. If they are too many to list, the points are sorted by the uniform site
    `order_keys` instead.
    """
    if set(correspondence) == {"known"}:
        return shape
    if "unknown" in correspondence and len(shape) > MAX_UNORDERED_POINTS:
        keys = numpyro.sample("order_keys", dist.Uniform().expand([len(shape)]).to_event(1))
        identity, kinds = np.arange(len(shape)), np.array(correspondence)[:, None]
        is_reversed = (kinds == "reversal") & (keys[..., :1] < 0.5)
        ordered = jnp.where(is_reversed, identity[::-1], identity)
        return jnp.asarray(shape)[jnp.where(kinds == "unknown", jnp.argsort(keys), ordered)]
    allowed = {kind: enumerate_orders(len(shape), kind) for kind in set(correspondence)}
    orders = max(allowed.values(), key=len)
    # The identity is always the first permutation, and the reversal the last.
    is_endpoint = np.isin(np.arange(len(orders)), [0, len(orders) - 1])
    weights = {"known": np.arange(len(orders)) == 0, "reversal": is_endpoint, "unknown": np.ones(len(orders))}
    probabilities = np.array([weights[kind] / weights[kind].sum() for kind in correspondence])
    order = numpyro.sample("order", dist.Categorical(probabilities))
    return jnp.asarray(shape)[jnp.array(orders.copy())[order]]
