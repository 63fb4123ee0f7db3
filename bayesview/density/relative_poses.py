"""The Gram density of `density.gram` as a function of the relative poses of r views.

    log p(T | A) + log p(A) - log N(T; 0, I) = tr(A'GA H^-1) / 2 - (rows / 2) log det H + log p(A)

A (2r, 3) stacks the cameras, of which the first is fixed at the identity, and G is the Gram matrix of the
views times their gains. So the cost does not depend on the number of points.
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from bayesview.backend.types import FloatArray, IndexArray, Tensor
from bayesview.density.gram import build_measurement_matrix, compute_log_shape_integral
from bayesview.density.interface import Density, Space
from bayesview.geometry.algebra import Matrix, dot, get_namespace, multiply_symmetric
from bayesview.geometry.rotations import (
    angles_to_camera_entries,
    angles_to_cameras,
    cameras_to_angles,
    cameras_to_rotations,
)


class GramData(NamedTuple):
    """The sufficient statistics of r views."""

    gram: Tensor  # (2r, 2r), of the views times their gains
    weights: Tensor  # (r,): the squared gains
    row_count: Tensor


def order_views(views: FloatArray, gains: FloatArray) -> IndexArray:
    """Return an order (problems, r) of `views` (problems, r, rows, 2) that avoids the poles of the angles.

    The first view is the one least like any other under rotations and reflections of the image. It has the
    highest of the `gains`, so that H loses no digits.
    """
    xp = get_namespace(views)
    matrix = build_measurement_matrix(views / gains[:, None, None])
    gram = matrix.mT @ matrix
    (a, b), (c, d) = ((gram[:, i::2, j::2] for j in range(2)) for i in range(2))
    overlap = xp.maximum(xp.hypot(a + d, b - c), xp.hypot(a - d, b + c))
    norms = xp.diagonal(overlap, axis1=1, axis2=2)
    distances = xp.where(
        np.eye(len(gains), dtype=bool), np.inf, norms[:, None] + norms[..., None] - 2 * overlap
    )
    first = xp.where(gains == gains.max(), distances.min(-1) + 1e-6 * norms, -np.inf).argmax(1)
    return xp.argsort(-distances[np.arange(len(views)), first], axis=1, stable=True)


def build_gram_data(views: FloatArray, gains: FloatArray) -> GramData:
    """Return the statistics of `views` (problems, r, rows, 2) with `gains` (problems, r)."""
    matrix = build_measurement_matrix(views * gains[..., None, None])
    return GramData(matrix.mT @ matrix, gains**2, np.full(len(views), float(views.shape[2])))


def encode_cameras(cameras: FloatArray, order: IndexArray) -> FloatArray:
    """Return the points (problems, count, 3r - 3) of `cameras` (problems, count, r, 2, 3) in this `order`."""
    cameras = np.take_along_axis(cameras, order[:, None, :, None, None], 2)
    relative = cameras[:, :, 1:] @ cameras_to_rotations(cameras[:, :, :1]).mT
    return cameras_to_angles(relative).reshape(*cameras.shape[:2], -1)


def decode_cameras(points: FloatArray, order: IndexArray) -> FloatArray:
    """Return cameras for which `encode_cameras` gives `points`. The first in `order` is the identity."""
    cameras = np.insert(angles_to_cameras(points.reshape(*points.shape[:2], -1, 3)), 0, np.eye(2, 3), 2)
    return np.take_along_axis(cameras, np.argsort(order)[:, None, :, None, None], 2)


def decode_camera_rows(points: Tensor) -> tuple[Matrix, Tensor]:
    """Return the 2r rows of A at `points` (3r - 3, ...), and the prior density there."""
    cameras = [angles_to_camera_entries(points[i : i + 3]) for i in range(0, len(points), 3)]
    rows = [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]] + [row for camera, _ in cameras for row in camera]
    return rows, reduce(jnp.multiply, (prior for _, prior in cameras))


def compute_precision(rows: Matrix, weights: Tensor) -> Matrix:
    """Return H for the camera `rows` and the squared gains `weights` (r, ...)."""
    columns = list(zip(*rows, strict=True))
    weighted = [[weights[i // 2] * entry for i, entry in enumerate(column)] for column in columns]
    products = multiply_symmetric(columns, weighted)
    return [[entry + 1 if i == j else entry for j, entry in enumerate(row)] for i, row in enumerate(products)]


def compute_log_likelihood(rows: Matrix, data: GramData) -> Tensor:
    """Return log p(T | A) - log N(T; 0, I) for the camera `rows`."""
    columns, indices = list(zip(*rows, strict=True)), range(len(rows))
    gram = [[data.gram[min(i, j), max(i, j)] for j in indices] for i in indices]
    scatter = multiply_symmetric(columns, [[dot(row, column) for row in gram] for column in columns])
    return compute_log_shape_integral(scatter, compute_precision(rows, data.weights), data.row_count)


def _compute_log_density(points: Tensor, data: GramData) -> Tensor:
    rows, prior = decode_camera_rows(points)
    return compute_log_likelihood(rows, data) + jnp.log(prior)


GRAM_DENSITY = Density(_compute_log_density, Space(mirrored=True))
