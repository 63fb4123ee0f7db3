"""Each view's pose, size, posture, dispersion and stray points, fitted once for an unknown individual."""

from functools import cache

import numpy as np
from scipy.spatial.transform import Rotation

from bayesview.backend.threads import map_threads
from bayesview.backend.trees import concatenate_rows, put_rows, take_rows
from bayesview.backend.types import FloatArray
from bayesview.geometry.points import center_visible_points
from bayesview.geometry.rotations import cameras_to_rotations
from bayesview.inference.population import tuning
from bayesview.inference.population.linear import (
    PosedViews,
    get_dispersion_spreads,
    get_rotation_spreads,
    get_sides,
    linearize_views,
    project_postures,
    split_views,
    whiten_vectors,
)
from bayesview.world.population import PopulationWorld, compute_square_root


def fit_poses(world: PopulationWorld, views: FloatArray) -> PosedViews:
    """Return the most probable linearization of each of `views` (n, k, 2)."""
    posed = search_poses(world, center_visible_points(views) / world.scale)
    rows = np.arange(len(views))
    for round_index in range(tuning.MAX_STRAYS + 1):
        part, stray_scores = refine_poses(world, take_rows(posed, rows), tuning.POSE_STEPS)
        put_rows(posed, rows, part)
        has_stray = stray_scores.max(1) > tuning.STRAY_THRESHOLD
        if round_index == tuning.MAX_STRAYS or not len(rows := rows[has_stray]):
            break
        posed.points[rows, stray_scores[has_stray].argmax(1)] = np.nan
        put_rows(posed, rows, search_poses(world, posed.points[rows]))
    return posed


@cache
def _get_direction_grid() -> FloatArray:
    """Return complex cameras (directions, 3), row 1 + i row 2, on a Fibonacci lattice from z to -z."""
    index = np.arange(tuning.DIRECTION_COUNT)
    polar, azimuth = np.arccos(1 - 2 * index / (len(index) - 1)), index * np.pi * (3 - np.sqrt(5))
    rotations = Rotation.from_euler("ZY", np.stack([azimuth, polar], -1)).as_matrix()
    return rotations[:, :, 0] + 1j * rotations[:, :, 1]


def search_poses(world: PopulationWorld, points: FloatArray) -> PosedViews:
    """Return the best pose of the mean shape in each of `points` (n, k, 2), on a grid of directions.

    The metric is the population's covariance between points, averaged over the axes. It is the same at every
    roll, so the roll and the size have a closed form.
    """
    k, grid, nu = points.shape[1], _get_direction_grid(), world.degrees_of_freedom
    total = world.identity_covariance + world.session_covariance + world.posture_covariance
    metric = np.einsum("aiaj->ij", total[:-1, :-1].reshape(3, k, 3, k)) / 3 + tuning.FLAT_VARIANCE
    grams = (grid[:, :, None] * grid[:, None].conj()).real.reshape(-1, 9).T
    cosines = np.cross(grid.real, grid.imag)[:, 2]
    log_prior = world.concentration * cosines * get_sides(world, cosines)

    def search_batch(rows: slice) -> PosedViews:
        batch, count = center_visible_points(points[rows]), rows.stop - rows.start
        patterns, pattern_index = np.unique(~np.isnan(batch[..., 0]), axis=0, return_inverse=True)
        pairs = patterns[:, :, None] & patterns[:, None]
        precision = (np.linalg.inv(np.where(pairs, metric, np.eye(k))) * pairs)[pattern_index]
        batch, mean = (
            np.nan_to_num(batch),
            np.nan_to_num(center_visible_points(world.mean + 0 * batch[..., :1])),
        )
        norms = (mean.mT @ precision @ mean).reshape(count, 9) @ grams + 1e-100
        weighted = precision @ batch
        overlaps = (mean.mT @ weighted @ [1, 1j]) @ grid.conj().T
        energy = (weighted * batch).sum((1, 2))[:, None]
        # The squared residual in the units of the shape, after the view is scaled to fit it.
        squares = norms * np.maximum(energy * norms / (np.abs(overlaps) ** 2 + 1e-100) - 1, 0)
        best = ((nu + 2 * k) / 2 * np.log(nu + squares) - log_prior).argmin(1)
        factor = (overlaps / norms)[np.arange(count), best]
        cameras = grid[best] * np.exp(1j * np.angle(factor))[:, None]
        rotation = cameras_to_rotations(np.stack([cameras.real, cameras.imag], 1))
        log_size = np.log(np.abs(factor) + (factor == 0))
        return PosedViews(points[rows], rotation, log_size, np.zeros(count, int), np.ones(count))

    return concatenate_rows(map(search_batch, split_views(world, len(points))))


def refine_poses(world: PopulationWorld, posed: PosedViews, step_count: int) -> tuple[PosedViews, FloatArray]:
    """Select each view's posture, then take `step_count` Gauss-Newton steps from `posed`.

    Also return each point's squared standardized leave-one-out residual (n, k).
    """

    def refine_batch(rows: slice) -> tuple[PosedViews, FloatArray]:
        batch = take_rows(posed, rows)
        batch = batch._replace(posture=score_postures(world, batch).argmax(1))
        for _ in range(step_count):
            batch, stray_scores = _step_poses(world, batch)
        return batch, stray_scores

    return concatenate_rows(map_threads(refine_batch, split_views(world, len(posed.points))))


def _get_shared_covariance(world: PopulationWorld) -> FloatArray:
    """Return the covariance of identity plus session, with any size."""
    covariance = world.identity_covariance + world.session_covariance
    covariance[-1, -1] += tuning.FLAT_VARIANCE
    return covariance


def score_postures(world: PopulationWorld, posed: PosedViews) -> FloatArray:
    """Return the log posterior (views, postures) of each posture, up to a constant for each view."""
    scores, nu = np.zeros((len(posed.points), len(world.weights))), world.degrees_of_freedom
    if len(world.weights) == 1:
        return scores
    for posture, covariance in enumerate(world.posture_covariances + _get_shared_covariance(world)):
        linear = linearize_views(world, posed._replace(posture=np.full(len(scores), posture)))
        residual = linear.residual - posed.log_size[:, None] * linear.projection
        whitened, log_root = whiten_vectors(
            linear.add_nuisance(linear.project(covariance)), residual[:, None]
        )
        log_kernel = (nu + linear.is_visible.sum(1) - 4) / 2 * np.log1p((whitened**2).sum((1, 2)) / nu)
        scores[:, posture] = np.log(world.weights[posture]) - log_root - log_kernel
    return scores


def perturb_poses(world: PopulationWorld, posed: PosedViews, offsets: FloatArray) -> PosedViews:
    """Move `posed` by `offsets` (5,) posterior standard deviations: in rotation (3), size and dispersion."""

    def perturb_batch(rows: slice) -> PosedViews:
        batch = take_rows(posed, rows)
        linear, spreads = linearize_views(world, batch), np.append(get_rotation_spreads(world), 0)
        shared = linear.project(_get_shared_covariance(world))
        precision, _ = linear.invert(shared + project_postures(world, batch, linear))
        spreads[-1] = np.sqrt(tuning.FLAT_VARIANCE)
        design = np.concatenate([linear.nuisance[..., :3], spreads[-1] * linear.projection[..., None]], -1)
        covariance = np.eye(4) - design.mT @ precision @ design
        steps = (spreads * (compute_square_root(covariance) @ offsets[:4])).clip(
            -tuning.MAX_TURN, tuning.MAX_TURN
        )
        return batch._replace(
            rotation=Rotation.from_rotvec(steps[:, :3]).as_matrix() @ batch.rotation,
            log_size=batch.log_size + steps[:, 3],
            dispersion=batch.dispersion * np.exp(offsets[4] * get_dispersion_spreads(world, linear)),
        )

    return concatenate_rows(map_threads(perturb_batch, split_views(world, len(posed.points))))


def _step_poses(world: PopulationWorld, posed: PosedViews) -> tuple[PosedViews, FloatArray]:
    linear, nu, k = linearize_views(world, posed), world.degrees_of_freedom, posed.points.shape[1]
    own = project_postures(world, posed, linear)
    precision, _ = linear.invert(linear.project(_get_shared_covariance(world)) + own)
    residual = linear.residual - posed.log_size[:, None] * linear.projection
    score = np.matvec(precision, residual)
    turn = linear.rotation_mean + get_rotation_spreads(world) * np.vecmat(score, linear.nuisance[..., :3])
    turn /= np.maximum(np.linalg.norm(turn, axis=1, keepdims=True) / tuning.MAX_TURN, 1)
    growth = tuning.FLAT_VARIANCE * np.vecdot(score, linear.projection)
    # MacKay's update, under the prior that makes the deviation Student t.
    squares = posed.dispersion * np.vecdot(score, np.matvec(own, score))
    updated = posed._replace(
        rotation=Rotation.from_rotvec(turn).as_matrix() @ posed.rotation,
        log_size=posed.log_size + np.log1p(growth.clip(-tuning.MAX_GROWTH, tuning.MAX_GROWTH)),
        dispersion=(nu + squares) / (nu + np.einsum("nij,nij->n", precision, own)),
    )

    (a, c), (x, y) = np.hsplit(precision.diagonal(0, 1, 2), 2), np.hsplit(score, 2)
    b = precision.diagonal(k, 1, 2)
    deletion = (c * x**2 - 2 * b * x * y + a * y**2) / np.maximum(a * c - b**2, 1e-100)
    # A similarity transform, two tilts and the point itself take 8 degrees of freedom.
    redundancy = np.maximum(linear.is_visible.sum(1, keepdims=True) - 8, 0)
    others = (nu + np.maximum(np.vecdot(score, residual)[:, None] - deletion, 0)) / (nu + redundancy)
    return updated, deletion / others * (redundancy > 0)
