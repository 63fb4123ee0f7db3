"""The evidence of one object's views in the plain world, as a function that JAX can transform.

    P(T; x) = sum_n w_n p(T | A_n; x) / p(T0 | A_n; x0),    x = (T, noise, scale)

The *anchor* x0 is x rounded to a fine grid. The engine's kernels draw poses A_n there, with weights w_n that
sum to an estimate of P(T0; x0). Only the ratio depends on x, and it is a closed form. So the estimate is
smooth within each cell of the grid, with the exact derivatives that Hamiltonian Monte Carlo needs.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from bayesview import validation
from bayesview.backend import device
from bayesview.backend.types import PyTree
from bayesview.density.gram import build_measurement_matrix
from bayesview.geometry.algebra import compute_adjugate, dot
from bayesview.inference import tuning
from bayesview.inference.integrate.relative_poses import sample_mixture_traced
from bayesview.inference.integrate.shape_space import sample_poses_traced

_CELL_WIDTH = 0.25
"""The anchor's grid, times the square root of the number of views or points. Moving to the edge of a cell
adds about 0.1 to the variance of the log weights."""

_MAX_MIXTURE_ERROR = 0.1  # Above it, as for flat shapes and rods, the shape is sampled too.
_MAX_LOG_WEIGHT_RANGE = 50.0  # A draw this far below the heaviest does not matter anywhere in the cell.


Arguments: TypeAlias = tuple[Array, Array, Array]  # The views, the noise of each, and the scale.


class _Draws(NamedTuple):
    cameras: Array  # (draws, r, 2, 3)
    log_weights: Array  # (draws,)
    bias: Array  # The nats that their mean may miss without their variance showing it.


def estimate_log_evidence(
    views: ArrayLike,
    noise: ArrayLike,
    scale: ArrayLike,
    *,
    known_position: bool = False,
    num_draws: int = 2048,
    key: Array | None = None,
) -> tuple[Array, Array]:
    """Estimate log P(views) of one object in the plain world, with its shape and poses integrated out.

    This is `BayesObserver(World(noise, scale)).log_evidence_` as a pure JAX function with a fixed budget. It
    works under `jax.jit`, `jax.vmap` and `jax.grad`, in float32 or float64, and inside a NumPyro model.

    Parameters
    ----------
    views : array of shape (r, k, 2)
        The object's views, with no missing point.
    noise : float, or array of shape (r,)
        The standard deviation of an image coordinate, in all views or in each.
    scale : float
        The prior standard deviation of a coordinate of the shape.
    known_position : bool, default False
        Whether image positions are known. If not, the density is that of the k - 1 contrasts of each view.
    num_draws : int, default 2048
        The number of weighted draws, rounded up to a multiple of 1,024. Four times as many halve the error.
    key : JAX random key, optional
        The seed of the draws. By default it is fixed.

    Returns
    -------
    log_evidence, standard_error : Array
        Scalars, in nats. `log_evidence` has first derivatives in `views`, `noise` and `scale`. It is NaN for
        traced arguments that are not finite, or not positive.

    Examples
    --------
    >>> import jax
    >>> import bayesview as bv
    >>> views = bv.World(noise=0.3, scale=1.0).simulate(1, num_views=1).views
    >>> slope = jax.grad(lambda scale: bv.estimate_log_evidence(views, 0.3, scale)[0])
    >>> bool(slope(0.5) > 0 > slope(2.0))
    True
    """
    views, noise, scale = _validate_arguments(views, noise, scale)
    draw_count = validation.validate_count(num_draws, "num_draws")
    draw_count += -draw_count % tuning.GRAM_BUDGET.draw_count
    seed = jnp.uint32(0) if key is None else jax.random.bits(key, dtype="uint32")
    estimator = _build_estimator(bool(known_position), draw_count, views.shape, views.dtype)
    return estimator((views, noise, scale), seed)


def _validate_arguments(views: Any, noise: Any, scale: Any) -> Arguments:
    """Return the arguments as arrays of the default float type. Traced values cannot be checked."""
    if (
        not isinstance(views, jax.core.Tracer)
        and not np.isfinite(validation.validate_numbers(views, "views")).all()
    ):
        raise ValueError("views must be finite. For missing points (NaN), use BayesObserver.log_evidence_.")
    for name, values in (("noise", noise), ("scale", scale)):
        for value in jax.tree.leaves(values):
            if not isinstance(value, jax.core.Tracer):
                for entry in np.ravel(value).tolist():
                    validation.validate_positive(entry, name)
    views, noise, scale = (jnp.asarray(values, float) for values in (views, noise, scale))
    if views.ndim != 3 or not len(views) or views.shape[1] < validation.MIN_POINTS or views.shape[2] != 2:
        raise ValueError(
            f"views must have the shape (r, k, 2) of one object, with k >= {validation.MIN_POINTS}, not "
            f"{views.shape}. For several objects, use jax.vmap."
        )
    if noise.shape not in ((), (len(views),)) or scale.shape:
        raise ValueError(
            f"noise must have the shape () or ({len(views)},) and scale the shape (), "
            f"not {noise.shape} and {scale.shape}."
        )
    return views, jnp.broadcast_to(noise, len(views)), scale


@lru_cache(maxsize=32)
def _build_estimator(
    known_position: bool, draw_count: int, shape: tuple[int, ...], dtype: np.dtype
) -> Callable[[Arguments, Array], tuple[Array, Array]]:
    """Return `_estimate` for views of this `shape` and `dtype`. It computes in float64 if the backend can.

    It is lowered here with its gradient, because a caller's transformations would use the caller's precision.
    """

    def compute_all(arguments: Arguments, seed: Array) -> tuple[tuple[Array, Array], Arguments]:
        estimate = jax.value_and_grad(partial(_estimate, known_position, draw_count), has_aux=True)
        (value, error), gradients = estimate(jax.tree.map(lambda x: x.astype(float), arguments), seed)
        error = jnp.hypot(error, jnp.finfo(dtype).eps * value)
        return jax.tree.map(lambda x: x.astype(dtype), ((value, error), gradients))

    specifications = tuple(jax.ShapeDtypeStruct(shape[:count], dtype) for count in (3, 1, 0))
    platforms = sorted({jax.export.default_export_platform(), "cpu"})
    with jax.enable_x64(device.supports_float64()), jax.default_matmul_precision("highest"):
        export = jax.export.export(jax.jit(compute_all), platforms=platforms)
        exported = export(specifications, jax.ShapeDtypeStruct((), "uint32"))
    call = jax.custom_jvp(jax.jit(jax.custom_batching.sequential_vmap(exported.call)))
    call.defjvp(_refuse_second_derivative)

    def push_forward(primals: tuple[Arguments, Array], tangents: tuple[Arguments, Array]) -> PyTree:
        (value, error), gradients = call(*primals)
        slope = sum(
            (gradient * tangent).sum() for gradient, tangent in zip(gradients, tangents[0], strict=True)
        )
        return (value, error), (slope, jnp.zeros_like(error))

    estimator = jax.custom_jvp(lambda arguments, seed: call(arguments, seed)[0])
    estimator.defjvp(push_forward)
    return estimator


def _refuse_second_derivative(*_: PyTree) -> PyTree:
    raise ValueError(
        "estimate_log_evidence has only first derivatives. Take finite differences of its gradient."
    )


def _estimate(
    known_position: bool, draw_count: int, arguments: Arguments, seed: Array
) -> tuple[Array, Array]:
    views, noise, scale = arguments
    rows = views if known_position else _compute_contrasts(views)
    standard, gains = rows / noise[:, None, None], scale / noise
    # The last term is NaN unless `scale` is positive.
    log_volume = -rows[0].size * jnp.log(noise).sum() + 0 * jnp.log(scale)
    if len(views) == 1:
        return _compute_log_densities(standard, gains, jnp.eye(2, 3)[None, None])[0] + log_volume, jnp.zeros(
            ()
        )
    cameras, log_ratios, bias = _sample_at_anchor(
        draw_count, *jax.lax.stop_gradient((rows, noise, scale)), seed
    )
    value, error = _average_weights(log_ratios + _compute_log_densities(standard, gains, cameras), bias)
    return value + log_volume, error


def _compute_contrasts(views: Array) -> Array:
    """Return orthonormal contrasts (r, k - 1, 2) of `views`, by a Householder reflection."""
    centered = views - views.mean(1, keepdims=True)
    return centered[:, 1:] + centered[:, :1] / (math.sqrt(views.shape[1]) - 1)


def _compute_log_densities(views: Array, gains: Array, cameras: Array) -> Array:
    """Return log p(T | A) of `density.gram` for `cameras` (draws, r, 2, 3).

    It sums the squared residuals of the best shape, so that no large terms cancel.
    """
    stacked = (gains[:, None, None, None] * jnp.moveaxis(cameras, 0, -1)).reshape(-1, 3, len(cameras))
    matrix = build_measurement_matrix(views)
    precision = jnp.einsum("ian,ibn->abn", stacked, stacked) + jnp.eye(3)[..., None]
    size = precision[0, 0] + precision[1, 1] + precision[2, 2]  # Dividing by it avoids overflow.
    cofactors, determinant = compute_adjugate(precision / size)
    covariance = jnp.array(cofactors) / (determinant * size)
    shapes = dot(jnp.einsum("ki,ian->akn", matrix, stacked)[:, None], covariance[:, :, None])
    residuals = matrix[..., None] - dot(shapes[:, :, None], stacked.swapaxes(0, 1))
    log_determinant = jnp.log(determinant) + 3 * jnp.log(size)
    squares = (residuals**2).sum((0, 1)) + (shapes**2).sum((0, 1))
    return -(squares + len(matrix) * log_determinant + views.size * math.log(2 * math.pi)) / 2


def _sample_at_anchor(draw_count: int, rows: Array, noise: Array, scale: Array, seed: Array) -> _Draws:
    """Return draws at the anchor of the arguments, whose log weights are less log p(T0 | A_n; x0)."""
    view_step, row_step = (_CELL_WIDTH / count**0.5 for count in rows.shape[:2])
    noise = jnp.exp(_round_to_step(jnp.log(noise), view_step))
    gains = jnp.exp(_round_to_step(jnp.log(scale), row_step)) / noise
    views = _round_to_step(rows / noise[:, None, None], view_step)
    cameras, log_weights, bias = _sample_poses(views, gains, draw_count, seed)
    is_used = log_weights > log_weights.max() - _MAX_LOG_WEIGHT_RANGE  # The others may have no valid camera.
    cameras = jnp.where(is_used[:, None, None, None], cameras, jnp.eye(2, 3))
    log_ratios = jnp.where(is_used, log_weights - _compute_log_densities(views, gains, cameras), -np.inf)
    return _Draws(cameras, log_ratios, bias)


def _sample_poses(views: Array, gains: Array, draw_count: int, seed: Array) -> _Draws:
    """Return draws from the mixture at the modes, or from the integral over the shape if that is better."""

    def sample_shapes() -> _Draws:
        cameras, log_weights = sample_poses_traced(
            views, gains, draw_count // tuning.SHAPE_DRAWS_PER_ROUND, seed
        )
        return _Draws(cameras.astype(float), log_weights, jnp.zeros(()))

    if len(views) > tuning.GRAM_MAX_VIEWS:
        return sample_shapes()
    round_count = draw_count // tuning.GRAM_BUDGET.draw_count
    first = _Draws(*sample_mixture_traced(views, gains, round_count, jax.random.key(seed)))
    if len(views) == 2:  # They have no rings of poses, and `shape_space` follows their ridge badly.
        return first
    value, error = _average_weights(first.log_weights, first.bias)

    def select_better() -> _Draws:
        second = sample_shapes()
        second_value, second_error = _average_weights(second.log_weights, second.bias)
        # Each method errs by missing mass, so the other confirms a precise mixture with the higher value.
        is_confirmed = (value > second_value) & (error**2 - first.bias**2 < _MAX_MIXTURE_ERROR**2)
        is_kept = is_confirmed | ((error < second_error) & ~(value < second_value - 3 * second_error))
        return jax.tree.map(
            partial(jnp.where, is_kept), first._replace(bias=first.bias * ~is_confirmed), second
        )

    return jax.lax.cond(error < _MAX_MIXTURE_ERROR, lambda: first, select_better)


def _average_weights(log_weights: Array, bias: Array) -> tuple[Array, Array]:
    """Return the log of the mean weight, and its standard error, which includes the possible `bias`."""
    variance = jnp.maximum((jax.nn.softmax(log_weights) ** 2).sum() - 1 / len(log_weights), 0)
    value = jax.nn.logsumexp(log_weights) - math.log(len(log_weights))
    return value, jnp.sqrt(tuning.ERROR_INFLATION**2 * variance + bias**2)


def _round_to_step(values: Array, step: float) -> Array:
    return jnp.round(values / step) * step
