"""log P(V | T) for a target that fits an object of many views badly, from shifted draws of the stored poses.

    P(V | T) = E[p(T, V | S A, B) / p(T | A)],    A ~ P(stored poses | T),    B uniform

Such a target moves the stored poses to where no draw A lies. So S rotates each stored camera, in its own
frame, by as much as the target rotates it in the best fit. That map preserves the uniform prior, so the
average stays exact. B is drawn as if the shape of the joint fit were known. Views are in the standard units
of `density.gram`.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import log_expit, logsumexp, softmax

from bayesview.backend.batching import split_range
from bayesview.backend.trees import concatenate_rows, put_rows, take_rows
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.density.gram import build_measurement_matrix, compute_log_noise_density
from bayesview.geometry.algebra import compute_adjugate
from bayesview.geometry.rotations import (
    angles_to_cameras,
    cameras_to_directions,
    cameras_to_rotations,
    orthonormalize_cameras,
)
from bayesview.inference import tuning
from bayesview.inference.estimate import LogIntegral, StoppingCriterion
from bayesview.inference.integrate import sphere
from bayesview.inference.integrate.shape_space import integrate_shapes
from bayesview.inference.modes.bundle_adjustment import Reconstruction, run_bundle_adjustment


class _JointModes(NamedTuple):
    """One or two local optima of the joint fit for each target."""

    owner: IndexArray  # (modes,): the index of the target
    shape: FloatArray  # (modes, k, 3)
    shift: FloatArray  # (modes, r, 2, 3): the top rows of S
    boundary: FloatArray  # (modes, 2, 3): the mode's share of B is sigmoid(<boundary, B>), or 1 if this is 0.


def integrate_shifted_draws(
    views: FloatArray, gains: FloatArray, targets: FloatArray, criterion: StoppingCriterion, seed: int
) -> LogIntegral:
    """Return log P(V | T) of `targets` (m, k, 2) for one object's `views` (r, k, 2), toward `criterion`.

    `gains` (r + 1,) ends with the target's. The errors are infinite if there are few `views`, or if a stored
    pose has several modes or a wide one, since no one rotation then suits all draws.
    """
    if len(views) < tuning.SHIFT_MIN_VIEWS:
        return LogIntegral.create_empty(len(targets))
    no_tolerance = StoppingCriterion.from_tol(np.inf, 1)
    draws = take_rows(integrate_shapes(views[None], gains[:-1], no_tolerance, seed, tuning.SHIFT_DRAWS)[1], 0)
    mean = np.tensordot(draws.weight, draws.cameras, 1)
    if np.linalg.norm(cameras_to_directions(mean), axis=-1).min() < tuning.SHIFT_MIN_RESULTANT:
        return LogIntegral.create_empty(len(targets))
    start = orthonormalize_cameras(mean)[None]
    fit = take_rows(run_bundle_adjustment(views[None], gains[:-1], 1.0, start, tuning.SHIFT_FIT_STEPS), 0)
    # The axes are (r, 3, 3 * draws) in each page, so that one matrix product shifts a view's draws.
    pages = [
        cameras_to_rotations(draws.cameras[rows]).transpose(1, 2, 3, 0).reshape(len(views), 3, -1)
        for rows in split_range(len(draws.weight), tuning.SHIFT_PAGE_SIZE)
    ]
    log_stored = np.concatenate(
        [_integrate_shape(views[None], gains[:-1], page[None, :, :2])[0] for page in pages]
    )

    def integrate_batch(rows: slice) -> LogIntegral:
        modes, batch = _find_joint_modes(views, gains, fit, targets[rows]), take_rows(criterion, rows)
        result, log_ratios = LogIntegral.create_empty(len(batch.tol)), np.empty((len(batch.tol), 0))
        for index, page in enumerate(pages):
            if not (is_active := batch.is_unmet_by(result)).any():
                break
            active = take_rows(modes, is_active[modes.owner])
            terms = np.full((len(is_active), page.shape[-1] // 3), -np.inf)
            log_joint = _sample_joint(views, gains, targets[rows][active.owner], active, page, (seed, index))
            np.logaddexp.at(terms, active.owner, log_joint)
            log_ratios = np.concatenate([log_ratios, terms], 1)
            used = slice(log_ratios.shape[1])
            put_rows(
                result,
                is_active,
                _average_ratios(log_ratios[is_active] - log_stored[used], draws.weight[used]),
            )
        return result

    batches = split_range(len(targets), tuning.SHIFT_BATCH_VIEWS // (len(views) + views.shape[1]))
    value, error = concatenate_rows(map(integrate_batch, batches))
    return LogIntegral(value + compute_log_noise_density(targets[:, None]), error)


def _find_joint_modes(
    views: FloatArray, gains: FloatArray, fit: Reconstruction, targets: FloatArray
) -> _JointModes:
    """Return the optima reached from the stored views' `fit` and the two best poses of each of `targets`."""
    frame = sphere.compute_principal_frame(gains[-1] * fit.shape)
    starts = angles_to_cameras(sphere.generate_starting_angles(frame, targets, 3)[:, :2]) @ frame.axes.T
    owner = np.arange(len(targets)).repeat(2)
    joint = run_bundle_adjustment(
        _append_target(views, targets[owner]),
        gains,
        1.0,
        _append_target(fit.cameras, starts.reshape(-1, 2, 3)),
        tuning.SHIFT_FIT_STEPS,
    )
    other = np.arange(len(owner)) ^ 1
    gap, difference = (joint.cost - joint.cost[other]) / 2, joint.cameras[:, -1] - joint.cameras[other, -1]
    is_distinct = (difference**2).sum((1, 2)) > tuning.SHIFT_MIN_SEPARATION**2
    has_both = is_distinct & (np.abs(gap) < tuning.SHIFT_NEGLIGIBLE_MODE)
    shift = joint.cameras[:, :-1] @ cameras_to_rotations(fit.cameras).mT
    modes = _JointModes(
        owner, joint.shape, shift, tuning.SHIFT_SHARPNESS * has_both[:, None, None] * difference
    )
    return take_rows(modes, has_both | (gap < 0) | ((gap == 0) & (other % 2 == 1)))


def _append_target(stored: FloatArray, targets: FloatArray) -> FloatArray:
    return np.concatenate([np.broadcast_to(stored, (len(targets), *stored.shape)), targets[:, None]], 1)


def _sample_joint(
    views: FloatArray,
    gains: FloatArray,
    targets: FloatArray,
    modes: _JointModes,
    page: FloatArray,
    seed: tuple[int, int],
) -> FloatArray:
    """Return log p(T, V | S A, B) / q(B) (modes, draws) for each A in `page`, less log N(T, V; 0, I)."""
    draw_count = page.shape[-1] // 3
    # The uncertainty of the shape adds to the noise.
    deviation = np.sqrt(1 + tuning.SHIFT_SHAPE_VARIANCE * gains[-1] ** 2 / (gains[:-1] ** 2).sum())
    shapes, scaled = modes.shape * gains[-1] / deviation, targets / deviation
    log_marginal, cameras = sphere.draw_camera_sets(
        sphere.compute_principal_frame(shapes), scaled, draw_count, np.random.default_rng(seed)
    )
    residual = scaled.mT[..., None] - shapes[:, None] @ cameras
    log_proposal = -(residual**2).sum((1, 2)) / 2 - views.shape[1] * np.log(2 * np.pi) - log_marginal
    log_share = log_expit(np.einsum("mac,macd->md", modes.boundary, cameras))
    log_share *= np.abs(modes.boundary).sum((1, 2))[:, None] > 0
    shifted = np.concatenate([modes.shift @ page, cameras.reshape(len(shapes), 1, 2, -1)], 1)
    return _integrate_shape(_append_target(views, targets), gains, shifted) + log_share - log_proposal


def _integrate_shape(views: FloatArray, gains: FloatArray, cameras: FloatArray) -> FloatArray:
    """Return the log shape integral (sets, draws) of `density.gram` for `cameras` (sets, r, 2, 3 * draws)."""
    stacked = (gains[:, None, None] * cameras).reshape(len(views), 2 * len(gains), -1)
    information = (build_measurement_matrix(views) @ stacked).reshape(*views.shape[::2], 3, -1)
    factors = stacked.reshape(*stacked.shape[:2], 3, -1), information
    precision, scatter = (np.einsum("mrid,mrjd->ijmd", factor, factor) for factor in factors)
    adjugate, determinant = compute_adjugate(precision + np.eye(3)[..., None, None])
    return ((scatter * adjugate).sum((0, 1)) / determinant - views.shape[2] * np.log(determinant)) / 2


def _average_ratios(log_ratios: FloatArray, weights: FloatArray) -> LogIntegral:
    """Return the log of the mean of exp(`log_ratios`) (targets, draws) under `weights`, with its error."""
    weights = np.maximum(weights / weights.sum(), 1e-300)
    terms = log_ratios + np.log(weights)
    error = tuning.SHAPE_ERROR_FACTOR * np.linalg.norm(softmax(terms, axis=1) - weights, axis=1)
    return LogIntegral(logsumexp(terms, axis=1), error)
