"""The integral of a program's density over the site `shape`, given its other latents.

With f the log density, g its gradient and H = L L' minus its Hessian at a shape M0, draw

    M = M0 + H^-1 g + L'^-1 e,    e ~ N(0, I),    log weight = f(M) + |e|^2 / 2 + log det(2 pi H^-1) / 2.

The weight is an unbiased estimate of the integral. If f is quadratic, it is the integral for any M0 and e.
The functions here take one draw, and are written to be mapped by `map_last_axis`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier
from scipy.linalg import helmert

from bayesview.geometry.algebra import rsqrt
from bayesview.inference import tuning
from bayesview.inference.programs.structure import Linearity, Structure

ShapeTerms = Callable[[Array, Array], tuple[Array, Array]]
"""The log prior and the log likelihood, as a function of the shape (k, 3) and the views."""


class _Cholesky(NamedTuple):
    """The factor L of a symmetric matrix, as its columns from the diagonal down."""

    columns: list[Array]

    @classmethod
    def factorize(cls, matrix: Array) -> "_Cholesky":
        """Return the factor of `matrix`. A negative pivot is negated, so it always exists."""
        columns = []
        for _ in range(len(matrix)):
            pivot = jnp.abs(matrix[0, 0])
            columns.append(column := optimization_barrier(matrix[0] * rsqrt(pivot)))
            matrix = optimization_barrier(matrix[1:, 1:] - column[1:, None] * column[1:])
        return cls(columns)

    def compute_log_volume(self) -> Array:
        """Return log det(2 pi H^-1) / 2."""
        diagonal = jnp.stack([column[0] for column in self.columns])
        groups = (diagonal**2 / (2 * np.pi)).reshape(3, -1)  # One logarithm serves three pivots.
        return -jnp.log(groups[0] * groups[1] * groups[2]).sum() / 2

    def solve_lower(self, right: Array) -> Array:
        """Return L^-1 `right` (n, m)."""
        rows = []
        for column in self.columns:
            rows.append(right[0] / column[0])
            right = right[1:] - column[1:, None] * rows[-1]
        return jnp.stack(rows)

    def solve_upper(self, right: Array) -> Array:
        """Return L'^-1 `right` (n, m)."""
        solution = right[-1:] / self.columns[-1][0]
        for index in reversed(range(len(right) - 1)):
            column = self.columns[index]
            solution = jnp.concatenate([(right[index] - column[1:] @ solution)[None] / column[0], solution])
        return solution


class _DenseCurvature:
    """Any H, as the Hessian of `compute_terms` at `shape`."""

    def __init__(self, compute_terms: ShapeTerms, shape: Array, views: Array) -> None:
        hessian = jax.hessian(lambda shape: -jnp.add(*compute_terms(shape, views)))(shape)
        self.factor = _Cholesky.factorize(hessian.reshape(shape.size, -1))
        self.log_volume = self.factor.compute_log_volume()

    def solve(self, gradient: Array, noise: Array | float = 0.0) -> Array:
        """Return H^-1 `gradient` + L'^-1 `noise`, in the shape of `gradient`."""
        whitened = self.factor.solve_lower(gradient.reshape(-1, 1)) + jnp.reshape(noise, (-1, 1))
        return self.factor.solve_upper(whitened).reshape(gradient.shape)

    def compute_gain(self, gradient: Array) -> Array:
        """Return g' H^-1 g / 2."""
        return (self.factor.solve_lower(gradient.reshape(-1, 1)) ** 2).sum() / 2


class _SeparableCurvature:
    """An H that is one 3 x 3 matrix for every contrast, and another for the centroid, at a shape of zero."""

    def __init__(self, compute_terms: ShapeTerms, views: Array, is_translation_invariant: bool) -> None:
        point_count = views.shape[1]
        contrasts = helmert(point_count)[:3].T

        def measure_curvature(index: int) -> Array:
            compute_gradient = jax.grad(lambda shape: -compute_terms(shape, views)[index])
            return contrasts.T @ jax.jvp(compute_gradient, (0 * contrasts,), (contrasts,))[1]

        prior = measure_curvature(0)
        self.contrast = _Cholesky.factorize(prior + measure_curvature(1))
        self.centroid = _Cholesky.factorize(prior) if is_translation_invariant else self.contrast
        self.log_volume = (
            point_count - 1
        ) * self.contrast.compute_log_volume() + self.centroid.compute_log_volume()

    def solve(self, gradient: Array) -> Array:
        """Return H^-1 `gradient` (k, 3)."""
        return jnp.add(
            *(factor.solve_upper(factor.solve_lower(part)) for factor, part in self._split(gradient))
        ).T

    def compute_gain(self, gradient: Array) -> Array:
        """Return g' H^-1 g / 2."""
        contrasts, centroid = (
            (factor.solve_lower(part) ** 2).sum() for factor, part in self._split(gradient)
        )
        return (contrasts + len(gradient) * centroid) / 2

    def _split(self, gradient: Array) -> list[tuple[_Cholesky, Array]]:
        mean = gradient.mean(0)
        return [(self.contrast, (gradient - mean).T), (self.centroid, mean[:, None])]


def integrate_shape(
    compute_terms: ShapeTerms, views: Array, structure: Structure, noise: Array | None
) -> Array:
    """Return the log weight of the draw with this standard normal `noise` (k, 3), near the mode.

    Without `noise` it is Laplace's approximation with the H of a zero shape, which is cheaper, and exact if f
    is quadratic.
    """

    def compute_density(shape: Array) -> Array:
        return jnp.add(*compute_terms(shape, views))

    is_exact, compute_gradient = structure.linearity is Linearity.EXACT, jax.grad(compute_density)
    # With views of zero, a nonlinear mean adds no second derivative to H.
    shape, probe_views = jnp.zeros((views.shape[1], 3)), views if is_exact else 0 * views
    initial: _DenseCurvature | _SeparableCurvature = (
        _SeparableCurvature(compute_terms, probe_views, structure.is_translation_invariant)
        if structure.is_separable
        else _DenseCurvature(compute_terms, shape, probe_views)
    )
    if not is_exact:
        shape = initial.solve(compute_gradient(shape))
        for _ in range(tuning.PROGRAM_SHAPE_STEPS):
            gradient, multiply_hessian = jax.linearize(compute_gradient, shape)
            direction = initial.solve(gradient)
            slope, bend = (gradient * direction).sum(), -(multiply_hessian(direction) * direction).sum()
            # A line search on the quadratic model, which is trusted only to double a step.
            shape = shape + direction * (slope / jnp.maximum(bend, slope / 2 + 1e-300))
    value, gradient = jax.value_and_grad(compute_density)(shape)
    if noise is None:
        return value + initial.log_volume + (initial.compute_gain(gradient) if is_exact else 0)
    curvature = _DenseCurvature(compute_terms, shape, views)
    return (
        compute_density(shape + curvature.solve(gradient, noise))
        + (noise**2).sum() / 2
        + curvature.log_volume
    )
