"""Two cheap quadrature rules for the integral of `sphere`, each with an error that says when it fails.

    E[I0(kappa(n)) exp(n'Dn / 2)],   kappa(n)^2 = |B|^2 - |B'n|^2 + 2 n . (B1 x B2)

`overlap` (3, 2, batch) is B = M'V, and `spread` (3, batch) the diagonal of D, in the principal frame.
"""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.integrate import lebedev_rule
from scipy.special import i0e

from bayesview.backend.types import FloatArray, Tensor
from bayesview.geometry.algebra import Matrix, Vector, cross, dot, evaluate_polynomial, rsqrt, sum_terms
from bayesview.inference import tuning
from bayesview.inference.estimate import LogIntegral

# A hexagonal grid of four rings, in the coordinates of two axes that are 60 degrees apart.
_A, _B = np.array([(a, b) for a in range(-4, 5) for b in range(-4, 5) if a * a + a * b + b * b <= 13]).T
_GRID = tuning.PEAK_GRID_SPACING * np.stack([_A + _B / 2, np.sqrt(0.75) * _B])[..., None]
_PHASES = 2 * np.pi * (_A - _B) / 3
# The weights of the total, of the outermost ring, and of the lowest frequency that the grid aliases.
_GRID_WEIGHTS = np.array(
    [np.ones(len(_A)), _A**2 + _A * _B + _B**2 >= 12, np.cos(_PHASES), np.sin(_PHASES)], "f4"
)


@cache
def _fit_bessel_series(degree: int) -> list[float]:
    fit = Chebyshev.interpolate(lambda t: i0e(3 / t - 3) / np.sqrt(t), degree, [0, 1])
    return [float(x) for x in fit.convert(kind=Polynomial, domain=[0, 1], window=[-1, 1]).coef]


def compute_scaled_bessel(x: Tensor, degree: int) -> Tensor:
    """Return I0(`x`) exp(-`x`), as sqrt(t) times a polynomial in t = 3 / (3 + x).

    The error is under 1e-6 at `degree` 16, and under 1e-4 at 9.
    """
    root = rsqrt(1 + x / 3)
    return evaluate_polynomial(_fit_bessel_series(degree), 2 * root**2 - 1) * root


def estimate_lebedev_error(degree: int, sharpness: FloatArray) -> FloatArray:
    """Return an empirical error bound of `integrate_lebedev`. `sharpness` is the larger of D and |B|."""
    return 3e-4 + 4 * np.exp(-((degree + 1) ** 2) / (2 * sharpness + 1e-9))


def integrate_lebedev(degree: int, overlap: Tensor, spread: Tensor) -> Tensor:
    """Return the log integral by the Lebedev rule of `degree`, for an integrand with no narrow peak."""
    nodes, weights = (array.astype(np.float32)[..., None] for array in lebedev_rule(degree))
    (first, second), spread = overlap.astype(np.float32).swapaxes(0, 1), spread.astype(np.float32)
    squared_norm = dot(first, first) + dot(second, second)
    kappa_squared = squared_norm - dot(first, nodes) ** 2 - dot(second, nodes) ** 2
    kappa = jnp.sqrt(jnp.maximum(kappa_squared + 2 * dot(cross(first, second), nodes), 0))
    log_scale = jnp.sqrt(squared_norm) + spread[1] / 2
    terms = jnp.exp(kappa + dot(spread, nodes**2) / 2 - log_scale) * compute_scaled_bessel(kappa, 9) * weights
    return log_scale.astype(float) + jnp.log(terms.sum(0) / (4 * np.pi))


def integrate_peak(overlap: Tensor, spread: Tensor) -> LogIntegral:
    """Return the log integral by a small grid on one peak. The error is infinite if there may be another."""
    first, second = overlap.swapaxes(0, 1)

    def take_newton_step(_: int, axis: Vector) -> Vector:
        (u, v), (p, q), (a, b, c) = _expand_exponent(first, second, spread, axis)
        inverse = 1 / (a * c - b**2)
        x, y = (c * p - b * q) * inverse, (a * q - b * p) * inverse
        return _normalize_vector([n + x * s + y * t for n, s, t in zip(axis, u, v, strict=True)])

    # The start is the axis of the best affine camera.
    start = _normalize_vector([x * d for x, d in zip(cross(first, second), spread, strict=True)])
    axis = jnp.stack(jax.lax.fori_loop(0, tuning.PEAK_NEWTON_STEPS, take_newton_step, start))

    (u, v), (p, q), (a, b, c) = _expand_exponent(first, second, spread, axis)
    u_scale, v_scale = rsqrt(a), rsqrt(c - b**2 / a)
    u, v = [u_scale * s for s in u], [v_scale * (t - b / a * s) for s, t in zip(u, v, strict=True)]
    area, decrement = u_scale * v_scale, (u_scale * p) ** 2 + (v_scale * (q - b / a * p)) ** 2
    # The first row of the best camera along the axis, times kappa.
    projection = dot(first, axis)
    resultant = [x - projection * n + y for x, n, y in zip(first, axis, cross(second, axis), strict=True)]
    peak_kappa = jnp.sqrt(dot(resultant, resultant))
    log_scale = peak_kappa + dot(spread, axis**2) / 2

    nodes = [n + _GRID[0] * s + _GRID[1] * t for n, s, t in zip(axis, u, v, strict=True)]
    inverse_norm = rsqrt(dot(nodes, nodes))
    projections = inverse_norm * (dot(first, nodes) ** 2 + dot(second, nodes) ** 2)
    squared_norm = dot(first, first) + dot(second, second)
    kappa_squared = squared_norm + inverse_norm * (2 * dot(cross(first, second), nodes) - projections)
    kappa = jnp.sqrt(jnp.maximum(kappa_squared, 1))
    exponent = kappa + inverse_norm**2 * dot(spread, [x**2 for x in nodes]) / 2 - log_scale
    # The remaining terms do not cancel, so float32 suffices. The series is that of I0 for a large kappa.
    exponent, inverse_norm, root = exponent.astype("f4"), inverse_norm.astype("f4"), rsqrt(kappa.astype("f4"))
    terms = jnp.exp(exponent) * root * (1 + root**2 / 8 * (1 + 0.5625 * root**2)) * inverse_norm**3
    mass, boundary_mass, *aliases = jnp.matmul(_GRID_WEIGHTS, terms, precision="highest").astype(float)
    cell_area = area * tuning.PEAK_GRID_SPACING**2 * np.sqrt(0.75)
    value = log_scale + jnp.log(mass * cell_area / (2 * np.pi) ** 1.5 / 2)
    # The aliases are the errors of grids with a third of the nodes. This grid's error is about their cube.
    error = 1e-4 + boundary_mass / mass + (dot(aliases, aliases) / mass**2) ** 1.25

    row, variance = [x / peak_kappa for x in resultant], dot(u, u) + dot(v, v)
    is_face_on = axis[1] ** 2 + axis[2] ** 2 < area**2 / variance
    is_valid = _is_only_peak(overlap, spread, (row, cross(axis, row)), is_face_on) & jnp.isfinite(value)
    is_valid &= (decrement < tuning.PEAK_MAX_DECREMENT) & (variance < tuning.PEAK_MAX_VARIANCE)
    checked_error: Tensor = jnp.where(is_valid & (peak_kappa > tuning.PEAK_MIN_KAPPA), error, np.inf)
    return LogIntegral(value, checked_error)


def _normalize_vector(vector: Vector) -> Vector:
    inverse = rsqrt(dot(vector, vector) + 1e-300)
    return [x * inverse for x in vector]


def _expand_exponent(
    first: Vector, second: Vector, spread: Vector, axis: Vector
) -> tuple[Matrix, Vector, Vector]:
    """Return two tangents at `axis`, and in their basis the exponent's gradient and negated Hessian."""
    azimuthal = _normalize_vector([-axis[1], axis[0] + 1e-30, 0 * axis[0]])
    tangents, area = (azimuthal, cross(axis, azimuthal)), cross(first, second)
    x, y = dot(first, axis), dot(second, axis)
    inverse = rsqrt(dot(first, first) + dot(second, second) - x**2 - y**2 + 2 * dot(area, axis))
    xs, ys = ([dot(column, tangent) for tangent in tangents] for column in (first, second))
    slopes = [(dot(area, tangents[i]) - x * xs[i] - y * ys[i]) * inverse for i in range(2)]  # Of kappa.
    spread_gradient = [d * n for d, n in zip(spread, axis, strict=True)]
    radial = (dot(area, axis) - x**2 - y**2) * inverse + dot(spread_gradient, axis)

    def compute_curvature(i: int, j: int) -> Tensor:
        spread_term = sum_terms(d * a * b for d, a, b in zip(spread, tangents[i], tangents[j], strict=True))
        kappa_term = (xs[i] * xs[j] + ys[i] * ys[j] + slopes[i] * slopes[j]) * inverse
        return kappa_term - spread_term + (i == j) * radial

    gradient = [slopes[i] + dot(spread_gradient, tangents[i]) for i in range(2)]
    return tangents, gradient, [compute_curvature(*index) for index in ((0, 0), (0, 1), (1, 1))]


def _is_only_peak(overlap: Tensor, spread: Tensor, camera: Matrix, is_face_on: Tensor) -> Tensor:
    """Return whether the peak at `camera` is the only one with appreciable mass.

    With the Lagrange multipliers L of its orthonormal rows, a change E of the camera lowers the exponent
    by exactly (tr E D E' + tr E' L E) / 2. A flat shape loses least by its mirror pose, which negates the
    camera's first column, and a long one by a rotation about its axis.
    """
    gradients = [[overlap[axis, i] - spread[axis] * camera[i][axis] for axis in range(3)] for i in range(2)]
    (a, b), (_, c) = ([dot(row, gradient) for gradient in gradients] for row in camera)
    min_multiplier = (a + c) / 2 - jnp.sqrt(((a - c) / 2) ** 2 + b**2)
    curvature = spread[0] + min_multiplier
    has_no_mirror = 2 * curvature * (camera[0][0] ** 2 + camera[1][0] ** 2) > tuning.PEAK_MIN_MIRROR_GAP
    has_no_mirror |= is_face_on & (curvature > tuning.PEAK_MIN_FACE_ON_CURVATURE)
    return (curvature > 0) & has_no_mirror & (spread[1] + min_multiplier > tuning.PEAK_MIN_AXIAL_CURVATURE)
