"""The proposal of `shape_space`: a Gaussian over the shape M for each earlier draw of M and the poses.

Given the poses, the rows of M are N(rows of U H^-1, H^-1), as in `density.gram`. That is far narrower than a
ridge of the posterior, such as the length of a rod, along which the poses must change with the shape. Ridges
lie in the six entries x of the first three rows. So for x each view is linearized in a small rotation w of
its camera, which is then integrated out under a Gaussian prior of precision `damping`:

    precision of x = H - sum over views of K J^-1 K',    K = d^2 / dx dw,    J = d^2 / dw^2 + damping

The center of that prior is jittered by its own spread. If the views were linear in w, the mixture would then
be the posterior for any `damping`. The functions run inside kernels, with the draws last.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesview.backend.types import Tensor
from bayesview.geometry.algebra import cross, dot, materialize
from bayesview.geometry.factorizations import factorize_cholesky, invert_lower
from bayesview.inference import tuning
from bayesview.inference.integrate.shape_starts import invert_cholesky

_ROWS, _COLUMNS = np.tril_indices(3)  # Of the entries of x.
_SIZE = len(_ROWS)


class PoseStatistics(NamedTuple):
    """Sums over the views, for each draw."""

    information: Tensor  # (k, 3, draws): U
    precision: Tensor  # (3, 3, draws): H
    absorbed: Tensor  # (6, 7, draws): K J^-1 times K', then times the gradient in w.

    @classmethod
    def from_prior(cls, shapes: Tensor) -> "PoseStatistics":
        """Return the statistics of no views, for `shapes` (k, 3, draws)."""
        count = shapes.shape[-1]
        identity = jnp.broadcast_to(jnp.eye(3)[..., None], (3, 3, count))
        return cls(jnp.zeros_like(shapes), identity, jnp.zeros((_SIZE, _SIZE + 1, count)))


class _Gaussian(NamedTuple):
    """For each draw, the log density `constant` + `linear` . y - y' `precision` y / 2 of some rows y."""

    mean: Tensor
    scale: Tensor
    precision: Tensor
    linear: Tensor
    constant: Tensor  # Without the factors of 2 pi.


class ShapeMixture(NamedTuple):
    """Gaussian densities of a lower triangular shape. The components are the first axis."""

    weight: Tensor  # Not normalized.
    mean: Tensor  # (components, k, 3)
    leading_scale: Tensor  # (components, 6, 6): x deviates by a standard normal row times this matrix.
    scale: Tensor  # (components, 3, 3): the same for each later row.
    coefficients: Tensor  # (components, features): of the log density in `_compute_features`.

    @classmethod
    def create_empty(cls, count: int, row_count: int) -> "ShapeMixture":
        """Return `count` components of zero weight, for shapes of `row_count` rows."""
        feature_count = _SIZE + _SIZE**2 + 3 * (row_count - 3) + 9 + 1
        shapes = (), (row_count, 3), (_SIZE, _SIZE), (3, 3), (feature_count,)
        return cls._make(jnp.zeros((count, *shape)) for shape in shapes)


def linearize_views(
    key: Tensor, views: Tensor, gains: Tensor, max_gain: Tensor, cameras: Tensor, shapes: Tensor, gram: Tensor
) -> Tensor:
    """Return `PoseStatistics.absorbed` of `views` (r, k, 2), times `gains`, with `cameras` (r, 2, 3, draws).

    `gram` is M'M of `shapes` (k, 3, draws), and `max_gain` is that of all the problem's views.
    """
    uniform = jax.random.uniform(key, (3, len(gains), shapes.shape[-1]), "f4")
    powers = np.resize(tuning.SHAPE_DAMPING_POWERS, shapes.shape[-1]).astype("f4")
    damping = materialize(
        tuning.SHAPE_MIN_DAMPING * (1 + max_gain**2 * jnp.trace(gram)).astype("f4") ** powers
    )
    weights, (first, second) = gains[:, None] ** 2, jnp.moveaxis(cameras, 0, 2)
    rotation = materialize(jnp.stack([first, second, jnp.stack(cross(first, second))], 1))  # Transposed.
    # The rest is in each camera's frame, with the axes (..., r, draws).
    overlap = jnp.einsum("rka,kcn->carn", views, shapes, precision="highest")
    overlap = materialize(dot(rotation[:, :, None], overlap[:, None]))
    moment = materialize(dot(gram[:, :, None, None], rotation[:, None]))
    (xx, _, _), (_, yy, _), (xz, yz, zz) = materialize(weights * dot(rotation[:, :, None], moment[:, None]))
    gradient = jnp.stack([yz - overlap[2, 1], overlap[2, 0] - xz, overlap[0, 1] - overlap[1, 0]])
    gradient += jnp.sqrt(12 * damping) * (uniform - 0.5)
    curvature = [[zz + damping], [0 * zz, zz + damping], [-xz, -yz, xx + yy + damping]]
    whitening = materialize(invert_cholesky(curvature, 1.0))

    x, y, z = materialize(weights * dot(rotation[:, :, None], shapes[:3].swapaxes(0, 1)[:, None, :, None]))
    coupling = jnp.stack([-z[:, None] * second, z[:, None] * first, x[:, None] * second - y[:, None] * first])
    table = materialize(
        jnp.concatenate([*(coupling[:, row, : row + 1] for row in range(3)), gradient[:, None]], 1)
    )
    table = materialize(dot(whitening.swapaxes(0, 1)[:, :, None], table))
    terms = [table[axis, :, view] for axis in range(3) for view in range(len(gains))]
    return dot([term[:_SIZE, None] for term in terms], terms)


def build_mixture(
    weight: Tensor, shapes: Tensor, statistics: PoseStatistics, is_free: Tensor
) -> ShapeMixture:
    """Return a component of this `weight` for each of `shapes` (k, 3, draws), with its poses' `statistics`.

    Entries where `is_free` (k, 3) is zero stay zero.
    """
    leading = _fit_leading_rows(shapes, statistics, is_free[_ROWS, _COLUMNS, None])
    later = _fit_later_rows(statistics, is_free[3:, 0].sum())
    fields = leading.linear, -leading.precision / 2, later.linear, -later.precision / 2
    coefficients = [field.reshape(-1, len(weight)) for field in (*fields, leading.constant + later.constant)]
    arrays = _join_rows(leading.mean, later.mean), leading.scale, later.scale, jnp.concatenate(coefficients)
    return ShapeMixture(weight, *(jnp.moveaxis(array, -1, 0) for array in arrays))


def _fit_leading_rows(shapes: Tensor, statistics: PoseStatistics, is_used: Tensor) -> _Gaussian:
    """Return the density of x, one Gauss-Newton step from `shapes`. `is_used` (6, 1) marks free entries."""
    information, precision, absorbed = statistics
    gradient = (information[:3] - dot(shapes[:3].swapaxes(0, 1)[:, :, None], precision))[_ROWS, _COLUMNS]
    gradient = materialize((gradient - absorbed[:, _SIZE]) * is_used)
    blocks = precision[_COLUMNS[:, None], _COLUMNS] * (_ROWS[:, None] == _ROWS)[..., None]
    precision = blocks - absorbed[:, :_SIZE]
    precision = materialize(jnp.where(is_used[:, None] * is_used, precision, np.eye(_SIZE)[..., None]))
    scale = materialize(jnp.moveaxis(invert_lower(factorize_cholesky(jnp.moveaxis(precision, -1, 0))), 0, -1))
    mean = materialize(shapes[_ROWS, _COLUMNS] + dot(scale, materialize(dot(scale.swapaxes(0, 1), gradient))))
    linear = materialize(dot(precision, mean))
    return _Gaussian(
        mean, scale, precision, linear, -jnp.log(jnp.diagonal(scale).prod(-1)) - dot(linear, mean) / 2
    )


def _fit_later_rows(statistics: PoseStatistics, row_count: Tensor) -> _Gaussian:
    """Return the density of the `row_count` rows after the third: their conditional posterior, widened.

    Along a ridge on which the cameras converge, the variance of the depths grows, which x alone cannot show.
    """
    information, scale = statistics.information[3:], materialize(invert_cholesky(statistics.precision, 1.0))
    white = materialize(dot(information.swapaxes(0, 1)[:, :, None], scale.swapaxes(0, 1)))
    mean = materialize(dot(white.swapaxes(0, 1)[:, :, None], scale))
    # The inverse trace of the covariance is below every eigenvalue of the precision.
    covariance = materialize(dot(scale[:, :, None], scale[:, None]))
    trace = jnp.trace(covariance)
    anisotropy = 1.5 * (covariance**2).sum((0, 1)) / trace**2 - 0.5  # From 0 for a sphere to 1 for a line.
    reduction = np.resize(tuning.SHAPE_WIDENINGS, mean.shape[-1]) * anisotropy / trace
    reduction /= jnp.sqrt(jnp.maximum(row_count / tuning.SHAPE_WIDENED_ROWS, 1))
    precision = materialize(statistics.precision - reduction * np.eye(3)[..., None])
    scale, linear = materialize(invert_cholesky(precision, 1e-3)), information - reduction * mean
    constant = -row_count * jnp.log(scale[0, 0] * scale[1, 1] * scale[2, 2]) - (linear * mean).sum((0, 1)) / 2
    return _Gaussian(mean, scale, precision, linear, constant)


def sample_mixture(key: Tensor, mixture: ShapeMixture, is_free: Tensor, count: int) -> Tensor:
    """Return shapes (k, 3, `count`) from `mixture`, which are zero where `is_free` (k, 3) is."""
    uniform = jax.random.uniform(key, (is_free.size - 2, count), "f4", 1e-7)
    cumulative = jnp.cumsum(mixture.weight)
    source = (cumulative[:-1, None] < uniform[0] * cumulative[-1]).sum(0)
    leading, later = jnp.split(materialize(jax.scipy.special.ndtri(uniform[1:])), [_SIZE])
    mean, leading_scale, scale = materialize([jnp.moveaxis(field[source], 0, -1) for field in mixture[1:4]])
    deviation = _join_rows(dot(leading, leading_scale), dot(later.reshape(3, -1, 1, count), scale))
    return (mean + deviation) * is_free[..., None]


def evaluate_mixture(mixture: ShapeMixture, shapes: Tensor) -> Tensor:
    """Return the log density of `mixture` at `shapes` (k, 3, draws), without its factors of 2 pi."""
    log_weight = jnp.log(mixture.weight / mixture.weight.sum())
    terms = (
        jnp.matmul(mixture.coefficients, _compute_features(shapes), precision="highest") + log_weight[:, None]
    )
    top = terms.max(0)
    return top + jnp.log(jnp.exp(jnp.maximum(terms - top, -50).astype("f4")).sum(0))


def _compute_features(shapes: Tensor) -> Tensor:
    """Return x, x x', the later rows, their 3 x 3 Gram matrix and 1, as one array (features, draws)."""
    leading, later = shapes[_ROWS, _COLUMNS], shapes[3:]
    gram = (later[:, :, None] * later[:, None]).sum(0)
    fields = leading, leading[:, None] * leading, later, gram, jnp.ones_like(leading[0])
    return jnp.concatenate([field.reshape(-1, shapes.shape[-1]) for field in fields])


def _join_rows(leading: Tensor, later: Tensor) -> Tensor:
    """Return shapes (k, 3, draws) from x (6, draws) and the `later` rows."""
    index = np.zeros((3, 3), int)
    index[_ROWS, _COLUMNS] = np.arange(_SIZE)
    return jnp.concatenate([leading[index] * np.tri(3)[..., None], later])
