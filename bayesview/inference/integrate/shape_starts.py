"""Starting shapes for `shape_space`, from the metric constraints of Tomasi and Kanade (1992).

In the basis of the views' singular vectors, the first three rows of a shape are a lower triangular L, and
those of view i, divided by its gain, are P_i = L A_i'. Orthonormal cameras A_i give equations that are linear
in Q = inverse(L L'):

    solid:   P_i' Q P_i = I
    planar:  tr(Q P_i P_i') - det(P_i)^2 det(Q) = 1,   for the first two rows alone

Starts are drawn from the least-squares posterior of each system, so that they follow any ridge that the views
leave open, and from a broad distribution for rods and high noise.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.transform import Rotation

from bayesview.backend.types import FloatArray, Tensor
from bayesview.density.gram import build_measurement_matrix, compute_statistics
from bayesview.density.relative_poses import GramData, compute_log_likelihood
from bayesview.geometry.algebra import Matrix, get_namespace
from bayesview.geometry.rotations import angles_to_cameras
from bayesview.inference import tuning
from bayesview.inference.integrate import sphere
from bayesview.inference.modes.bundle_adjustment import reconstruct_shapes, run_bundle_adjustment
from bayesview.inference.modes.gram_search import take_em_step

_ROWS, _COLUMNS = np.triu_indices(3)


def generate_starting_shapes(
    views: FloatArray, gains: FloatArray, modes: FloatArray | None, row_count: int, count: int, seed: int
) -> FloatArray:
    """Return lower triangular shapes (problems, rows, 3, `count`) for `views` (problems, r, rows, 2).

    `views` are in the basis of their singular vectors, and their `row_count` rows are padded with zeros.
    The last third of the starts are at the cameras `modes` (problems, modes, r, 2, 3), if there are any.
    """
    starts = np.zeros((len(views), views.shape[2], 3, count))
    starts[:, :3] = _draw_leading_rows(views[:, :, :3] / gains[:, None, None], gains.max(), count, seed)
    if modes is not None:
        information, precision = compute_statistics(views[:, None], gains, modes)
        return _insert_optima(starts, np.linalg.solve(precision, information.mT).mT)
    # Views that do not fit one shape have modes that differ in the other rows too.
    noise_level = np.sqrt(row_count) + np.sqrt(2 * len(gains))
    is_misfit = np.sqrt((views[:, :, 3] ** 2).sum((1, 2))) > tuning.SHAPE_START_MISFIT * noise_level
    if is_misfit.any():
        starts[is_misfit] = _insert_optima(
            starts[is_misfit], _find_local_optima(views[is_misfit], gains, seed)
        )
    return starts


def generate_starts_traced(views: Tensor, gains: Tensor, count: int) -> Tensor:
    """Like `generate_starting_shapes` for one problem's `views` (r, rows, 2), under JAX's transformations."""
    top = views[None, :, :3] / gains[:, None, None]
    starts = (
        jnp.zeros((views.shape[1], 3, count)).at[:3].set(_draw_leading_rows(top, gains.max(), count, 0)[0])
    )
    if len(views) > tuning.SHAPE_START_MAX_SEARCHED_VIEWS:
        return starts
    # Expectation-maximization from random cameras finds the modes of views that do not fit one shape.
    size = tuning.SHAPE_START_SEARCH_FACTOR * len(range(0, count, 3))
    cameras = Rotation.random(len(views) * size, rng=0).as_matrix()[:, :2].reshape(size, -1, 3)
    matrix = build_measurement_matrix(views * gains[:, None, None])
    data = GramData((matrix.T @ matrix)[..., None], gains[:, None] ** 2, views.shape[1])
    cameras = jax.lax.fori_loop(
        0, tuning.SHAPE_START_SEARCH_STEPS, lambda _, x: take_em_step(x, data), np.moveaxis(cameras, 0, -1)
    )
    best = jnp.argsort(-compute_log_likelihood(cameras, data))[: len(range(0, count, 3))]
    information, precision = compute_statistics(
        views, gains, jnp.moveaxis(cameras, -1, 0)[best].reshape(len(best), -1, 2, 3)
    )
    return _insert_optima(starts, jnp.linalg.solve(precision, information.mT).mT[::-1])


def _insert_optima(starts: Tensor, shapes: Tensor) -> Tensor:
    """Return two thirds of `starts`, then copies of `shapes` (..., optima, rows, 3) made triangular."""
    xp, index = get_namespace(shapes), np.arange(starts.shape[-1])
    shapes = xp.tril(shapes @ xp.linalg.qr(shapes[..., :3, :].mT)[0])
    signs = xp.copysign(1, xp.diagonal(shapes, axis1=-2, axis2=-1))
    optima = xp.moveaxis(shapes * signs[..., None, :], -3, -1)
    return xp.concatenate([starts[..., index % 3 > 0], optima[..., index[::3] // 3 % optima.shape[-1]]], -1)


def _find_local_optima(views: FloatArray, gains: FloatArray, seed: int) -> FloatArray:
    """Return shapes (problems, optima, rows, 3): the best fit, and fits that add its worst view last."""
    best, count = reconstruct_shapes(views, gains, 1.0, seed), tuning.SHAPE_START_OPTIMA
    residuals = ((views - gains[:, None, None] * best.shape[:, None] @ best.cameras.mT) ** 2).sum((2, 3))
    rows, worst, closest = np.arange(len(views)), residuals.argmax(1), residuals.argmin(1)
    # A copy of another view replaces the worst one, since all problems share their gains.
    others = views.copy()
    others[rows, worst] = views[rows, closest] * (gains[worst] / gains[closest])[:, None, None]
    fit = reconstruct_shapes(others, gains, 1.0, seed)
    frames = sphere.compute_principal_frame(gains[worst, None, None] * fit.shape)
    angles = sphere.generate_starting_angles(frames, views[rows, worst], count)
    cameras = fit.cameras[:, None].repeat(count, 1)
    cameras[rows, :, worst] = angles_to_cameras(angles) @ frames.axes[:, None].mT
    cameras[:, -1] = best.cameras
    fits = run_bundle_adjustment(
        views.repeat(count, 0), gains, 1.0, np.concatenate(cameras), tuning.SHAPE_START_FIT_STEPS
    )
    return fits.shape.reshape(len(views), count, -1, 3)


def _draw_leading_rows(top: FloatArray, gain: float, count: int, seed: int) -> FloatArray:
    """Return L (problems, 3, 3, `count`) for the matrices P in `top` (problems, r, 3, 2)."""
    xp = get_namespace(top)
    rng, size, view_count = np.random.default_rng(seed), count // 3, top.shape[1]
    # Uniformly distributed cameras would give the rows of L these lengths.
    lengths = xp.sqrt(3 * (top**2).mean((1, 3)) + (1e-3 / gain) ** 2)
    x, y = xp.moveaxis(top / lengths[:, None, :, None], -1, 0)
    noise = 1 / (gain * lengths[:, 0])

    a, b = xp.concatenate([x, y, x], 1), xp.concatenate([x, y, y], 1)
    design = a[..., _ROWS] * b[..., _COLUMNS] + (_ROWS != _COLUMNS) * a[..., _COLUMNS] * b[..., _ROWS]
    response = np.repeat([1.0, 1.0, 0.0], view_count)
    xx, xy, xz, yy, yz, zz = _draw_coefficients(design, response, 1.0 * (_ROWS == _COLUMNS), noise, size, rng)
    solid = _factorize_inverse([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]])

    gram = x[..., :2, None] * x[..., None, :2] + y[..., :2, None] * y[..., None, :2]
    design = xp.stack([gram[..., 0, 0], 2 * gram[..., 0, 1], gram[..., 1, 1], -xp.linalg.det(gram)], -1)
    xx, xy, yy, _ = _draw_coefficients(
        design, np.ones(view_count), np.array([1.0, 0, 1, 1]), noise, size, rng
    )
    zero = xp.zeros_like(xx)
    planar = _factorize_inverse([[xx, xy, zero], [xy, yy, zero], [zero, zero, zero + 1]])

    spreads = np.geomspace(*tuning.SHAPE_START_DISTORTIONS, count - 2 * size)
    distortions = spreads * rng.standard_normal((3, 3, len(spreads))) * np.tri(3)[..., None]
    broad = np.where(np.eye(3, dtype=bool)[..., None], np.exp(distortions), distortions)
    starts = xp.concatenate([solid, planar, np.broadcast_to(broad, (len(top), *broad.shape))], -1)
    return starts * lengths[:, :, None, None]


def invert_cholesky(matrix: Matrix, min_pivot: float) -> Matrix:
    """Return the inverse (3, 3, ...) of the Cholesky factor of `matrix`, with pivots from `min_pivot` up."""
    xp = get_namespace(matrix[0][0])

    def invert_pivot(pivot: FloatArray) -> FloatArray:
        return 1 / xp.sqrt(xp.maximum(xp.abs(pivot), min_pivot))

    a = invert_pivot(matrix[0][0])
    p, q = matrix[1][0] * a, matrix[2][0] * a
    b = invert_pivot(matrix[1][1] - p**2)
    r = (matrix[2][1] - p * q) * b
    c = invert_pivot(matrix[2][2] - q**2 - r**2)
    return xp.array([[a, 0 * a, 0 * a], [-p * a * b, b, 0 * a], [(p * r * b - q) * a * c, -r * b * c, c]])


def _factorize_inverse(metric: Matrix) -> FloatArray:
    """Return the lower triangular L (problems, 3, 3, draws) for which L L' is the inverse of `metric`."""
    reversed_inverse = invert_cholesky([row[::-1] for row in metric[::-1]], tuning.SHAPE_START_MIN_PIVOT)
    return reversed_inverse[::-1, ::-1].transpose(2, 1, 0, 3)


def _draw_coefficients(
    design: FloatArray,
    response: FloatArray,
    prior_mean: FloatArray,
    min_noise: FloatArray,
    count: int,
    rng: np.random.Generator,
) -> FloatArray:
    """Return overdispersed draws (coefficients, problems, `count`) of a Bayesian linear regression."""
    xp, identity, normal = get_namespace(design), np.eye(len(prior_mean)), design.mT @ design
    response = response - design @ prior_mean
    variance = min_noise**2
    for _ in range(2):  # The second pass uses the residual variance of the first.
        covariance = xp.linalg.inv(normal / xp.maximum(variance, 1e-10)[:, None, None] + identity)
        mean = covariance @ (design.mT @ response[..., None]) / xp.maximum(variance, 1e-10)[:, None, None]
        residual = response - (design @ mean)[..., 0]
        variance = min_noise**2 + (residual**2).sum(1) / max(design.shape[1] - len(identity), 1)
    draws = np.geomspace(*tuning.SHAPE_START_DISPERSIONS, count) * rng.standard_normal((len(identity), count))
    root = xp.linalg.cholesky((covariance + covariance.mT) / 2 + 1e-14 * identity)
    return (prior_mean[:, None] + mean + root @ draws).swapaxes(0, 1)
