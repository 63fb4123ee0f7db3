"""The method of Broyden, Fletcher, Goldfarb and Shanno, for many starts at once, inside a kernel.

    x <- x + t C grad f(x),    C = the running estimate of (-hess f)^-1

A step costs d + 1 values of the density, where a Newton step costs d^2 / 2. So it serves to find which modes
exist when the density is costly, and `newton` then measures them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesview.backend.types import Tensor
from bayesview.inference import tuning


class _State(NamedTuple):
    position: Tensor  # (d, starts)
    value: Tensor
    gradient: Tensor
    covariance: Tensor  # (d, d, starts): C
    step: Tensor  # (d, starts): the next to try


def maximize_quasi_newton(
    log_density: Callable[[Tensor], Tensor], start: Tensor, step_count: int
) -> tuple[Tensor, Tensor]:
    """Take `step_count` steps from `start` (d, starts), and return the positions and their log densities.

    `log_density` maps float64 points (d, any, starts) to values (any, starts).
    """
    size, spacing = len(start), tuning.QUASI_NEWTON_SPACING
    identity, offsets = np.eye(size)[..., None], spacing * np.eye(size, size + 1, 1)[..., None]

    def take_step(index: Tensor, old: _State) -> _State:
        position = old.position + old.step
        values = log_density(position[:, None] + offsets)
        gradient = (values[1:] - values[0]) / spacing
        is_better = (values[0] > old.value) & jnp.isfinite(gradient).all(0)
        change = old.gradient - gradient
        curvature, image = (change * old.step).sum(0), (old.covariance * change).sum(1)
        mixed = old.step[:, None] * image
        update = (
            (1 + (change * image).sum(0) / curvature) * old.step[:, None] * old.step
            - mixed
            - mixed.swapaxes(0, 1)
        ) / curvature
        # Without positive curvature along an accepted step, the estimate was too narrow.
        covariance = jnp.where(
            curvature > tuning.QUASI_NEWTON_MIN_CURVATURE,
            old.covariance + update,
            old.covariance * (1 + is_better),
        )
        initial = identity * tuning.QUASI_NEWTON_FIRST_STEP / (jnp.sqrt((gradient**2).sum(0)) + 1)
        covariance = jnp.where(index == 0, initial, jnp.where(is_better, covariance, old.covariance))
        step = (covariance * gradient).sum(1)
        step /= jnp.maximum(1, jnp.abs(step).max(0) / tuning.QUASI_NEWTON_MAX_STEP)
        new = _State(position, values[0], gradient, covariance, step)
        return jax.tree.map(
            lambda new, old: jnp.where(is_better, new, old),
            new,
            old._replace(step=old.step * tuning.QUASI_NEWTON_BACKTRACK),
        )

    initial = _State(start, jnp.full(start.shape[1], -np.inf), 0 * start, identity + 0 * start, 0 * start)
    end = jax.lax.fori_loop(0, step_count, take_step, initial)
    return end.position, end.value
