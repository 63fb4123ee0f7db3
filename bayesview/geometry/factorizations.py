"""Factorizations of stacks of small matrices (..., d, d), for use inside kernels.

They replace `jnp.linalg`. On a CPU its LAPACK calls wait for XLA's thread pool, and deadlock when kernels of
several threads fill that pool. On a GPU each is a library call that synchronizes the stream.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from bayesview.backend import device
from bayesview.backend.types import Tensor
from bayesview.geometry.algebra import compute_adjugate, cross, dot, rsqrt

_SQUARINGS = 4  # Eigenvalues in the ratio 4 : 3 then have powers in the ratio 100 : 1.


def invert_lower(matrix: Tensor) -> Tensor:
    """Return the inverses of lower triangular NumPy or JAX matrices, by forward substitution."""
    if isinstance(matrix, np.ndarray):
        # For many small matrices this is several times faster than LAPACK's general inverse.
        lower = np.moveaxis(matrix, (-2, -1), (0, 1)).copy()
        inverse = np.zeros_like(lower)
        for i, row in enumerate(lower):
            inverse[i, i] = 1 / row[i]
            inverse[i, :i] = -np.einsum("j...,jk...->k...", row[:i], inverse[:i, :i]) / row[i]
        return np.moveaxis(inverse, (0, 1), (-2, -1))
    lower, index = _move_batch_last(matrix), np.arange(matrix.shape[-1])[:, None, None]

    def substitute(j: Tensor, inverse: Tensor) -> Tensor:
        column = lower[:, j, None]
        row, column = optimization_barrier((inverse[j] / column[j], column))
        return jnp.where(index == j, row, inverse - (index > j) * column * row)

    identity = jnp.broadcast_to(jnp.eye(len(lower))[..., None], lower.shape)
    return _run_columns(substitute, identity, matrix.shape)


def factorize_cholesky(matrix: Tensor) -> Tensor:
    """Return lower Cholesky factors. The last entry is NaN for a matrix that is not positive definite."""
    index = np.arange(matrix.shape[-1])[:, None]

    def eliminate(j: Tensor, table: Tensor) -> Tensor:
        # Columns before j hold the factor, and the others the Schur complement.
        column = table[:, j]
        column = optimization_barrier(jnp.where(index >= j, column * rsqrt(column[j]), 0))
        return jnp.where(index == j, column[:, None], table - (index > j) * column[:, None] * column)

    return _run_columns(eliminate, _move_batch_last(matrix), matrix.shape)


def estimate_principal_axes(moment: Tensor) -> Tensor:
    """Return orthonormal columns near the eigenvectors, ascending, of the covariance `moment` (..., 3, 3)."""

    def find_leading_axis(matrix: Tensor) -> Tensor:
        for _ in range(_SQUARINGS):
            matrix = optimization_barrier(matrix / (matrix[0, 0] + matrix[1, 1] + matrix[2, 2]))
            matrix = dot(matrix[:, :, None], matrix[:, None])
        return normalize(dot(optimization_barrier(matrix), (0.48, 0.6, 0.64)))  # Any generic vector serves.

    def normalize(vector: Tensor) -> Tensor:
        return optimization_barrier(vector * rsqrt(dot(vector, vector)))

    matrix = (
        _move_batch_last(moment / jnp.trace(moment, 0, -2, -1)[..., None, None]) + 1e-5 * np.eye(3)[..., None]
    )
    longest, shortest = find_leading_axis(matrix), find_leading_axis(jnp.array(compute_adjugate(matrix)[0]))
    middle = normalize(jnp.array(cross(longest, shortest + np.array([[1e-4], [0], [0]]))))
    axes = jnp.stack([jnp.array(cross(middle, longest)), middle, longest], 1)
    return jnp.moveaxis(axes, -1, 0).reshape(moment.shape)


def _move_batch_last(matrix: Tensor) -> Tensor:
    """Return `matrix` as a contiguous array (d, d, batch), which a CPU vectorizes."""
    size = matrix.shape[-1]
    return optimization_barrier(matrix.reshape(-1, size * size).T.ravel()).reshape(size, size, -1)


def _run_columns(step: Callable[[Tensor, Tensor], Tensor], start: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Apply `step` for each column to `start` (d, d, batch), and return the result with this `shape`."""
    result = jax.lax.fori_loop(0, len(start), step, start, unroll=device.is_accelerator())
    return optimization_barrier(jnp.moveaxis(result, -1, 0).ravel()).reshape(shape)
