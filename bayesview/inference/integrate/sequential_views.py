"""Draws of the poses of many views in a rich world, by sequential Monte Carlo over the views:

    P(V_1, ..., V_r) = P(V_1, ..., V_m) * product over i > m of P(V_i | V_1, ..., V_i-1)

Each step weights the draws by one more view and resamples them. Gibbs sweeps restore their diversity.
"""

from itertools import islice

import numpy as np
from scipy.special import logsumexp, softmax

from bayesview.backend.trees import concatenate_rows, take_rows
from bayesview.backend.types import FloatArray
from bayesview.density.gaussian import compute_centroid_weights
from bayesview.density.latents import (
    LatentLayout,
    ShapeBelief,
    compute_log_normal,
    decode_cameras,
    extract_sizes,
)
from bayesview.geometry.rotations import cameras_to_directions, concentrate_cameras, orthonormalize_cameras
from bayesview.inference import tuning
from bayesview.inference.beliefs import (
    CommonFrame,
    PoseSamples,
    condition_on_poses,
    draw_shapes,
    extract_directions,
)
from bayesview.inference.estimate import LogIntegral
from bayesview.inference.integrate import new_view, sphere
from bayesview.inference.resolved_world import ResolvedWorld, StandardizedViews
from bayesview.inference.weights import compute_effective_size, draw_indices


def draw_new_view_poses(
    resolved: ResolvedWorld,
    layout: LatentLayout,
    view: StandardizedViews,
    beliefs: ShapeBelief,
    summary: ShapeBelief,
    effective_size: int,
    seed: int,
) -> tuple[FloatArray, FloatArray]:
    """Return poses (rounds * draws, d) of a new `view`, cycling through `beliefs`, and their log weights."""
    problem = resolved.build_problem(view, concatenate_rows([take_rows(summary, None)]))
    mixture = new_view.build_proposal(layout, problem, seed)
    rounds, max_count = [], tuning.SEQUENTIAL_MAX_OVERSAMPLING * effective_size // new_view.ROUND_SIZE
    for drawn in islice(new_view.iter_pose_rounds(layout, problem, mixture, beliefs, seed), max_count):
        rounds.append(drawn)
        points, log_weights = concatenate_rows(rounds)
        if compute_effective_size(softmax(log_weights)) > effective_size:
            break
    return points, log_weights


def extend_draws(
    resolved: ResolvedWorld, stored: StandardizedViews, draws: PoseSamples, rng: np.random.Generator
) -> tuple[PoseSamples, LogIntegral]:
    """Extend `draws` from the first of the `stored` views to all. Also return log P(the rest | the first)."""
    layout, (draw_count, swept_count) = resolved.build_layout(1, frame="absolute"), draws.cameras.shape[:2]
    value = variance = 0.0
    for count in range(swept_count, len(stored.views)):
        shapes, draws = condition_on_poses(resolved, take_rows(stored, slice(count)), draws, rng)
        frame, view = (
            CommonFrame.from_shapes(resolved, shapes),
            take_rows(stored, (None, slice(count, count + 1))),
        )
        beliefs, seed = frame.build_beliefs(resolved, shapes, draws), int(rng.integers(2**31))
        summary, size = frame.summarize_beliefs(resolved, beliefs).belief, tuning.SEQUENTIAL_EFFECTIVE_SIZE
        points, log_weights = draw_new_view_poses(resolved, layout, view, beliefs, summary, size, seed)
        weights = softmax(log_weights)
        value += logsumexp(log_weights) - np.log(len(weights))
        ancestor_size = compute_effective_size(weights.reshape(-1, draw_count).sum(0))
        variance += tuning.SEQUENTIAL_VARIANCE_INFLATION * (1 / ancestor_size - 1 / draw_count)
        index = rng.permutation(draw_indices(rng, weights, draw_count))
        beliefs, draws = take_rows((beliefs, draws), index % draw_count)
        cameras = decode_cameras(layout, points[index], resolved.build_problem(view, beliefs))
        _, added = condition_on_poses(resolved, view, PoseSamples(cameras, None), rng, beliefs.shape)
        draws = PoseSamples(*(np.concatenate(pair, 1) for pair in zip(draws, added, strict=True)))
        if count + 1 >= min(tuning.SEQUENTIAL_SWEEP_GROWTH * swept_count, len(stored.views)):
            swept_count = count + 1
            draws = run_gibbs_sweep(resolved, take_rows(stored, slice(swept_count)), draws, rng)
    return draws, LogIntegral(np.array(value), np.sqrt(np.array(max(variance, 0))))


def run_gibbs_sweep(
    resolved: ResolvedWorld, stored: StandardizedViews, draws: PoseSamples, rng: np.random.Generator
) -> PoseSamples:
    """Update `draws`: sample the shape, then each view's rotation, size and position given the shape."""
    shapes = draw_shapes(condition_on_poses(resolved, stored, draws, rng)[0], rng)[:, None]
    views, weights = stored.views.mT, stored.weights[..., None]
    centroid_weights = compute_centroid_weights(stored.weights, resolved.known_position)[:, None]
    whitened_shapes, whitened_views = (np.sqrt(weights) * (x - centroid_weights @ x) for x in (shapes, views))
    sizes = extract_sizes(draws.cameras)
    cameras = draws.cameras / sizes[..., None, None]

    frames = sphere.compute_principal_frame(whitened_shapes * sizes[..., None, None])
    proposed = sphere.draw_cameras(frames, whitened_views, tuning.SEQUENTIAL_SPHERE_TOL, rng)[1]
    if concentration := resolved.parameters.concentration:
        # Sample the mean direction, then correct the uniform-prior proposal by a Metropolis step.
        direction_sums = resolved.prior.direction_sum + extract_directions(cameras).sum(1)
        norms = np.linalg.norm(direction_sums, axis=1)
        uniform = orthonormalize_cameras(rng.standard_normal((len(norms), 2, 3)))
        concentrated = concentrate_cameras(uniform, direction_sums / norms[:, None], concentration * norms)
        change = cameras_to_directions(proposed) - cameras_to_directions(cameras)
        log_ratio = concentration * (change * cameras_to_directions(concentrated)[:, None]).sum(-1)
        proposed = np.where((np.log(rng.random(sizes.shape)) < log_ratio)[..., None, None], proposed, cameras)
    cameras = proposed

    if spread := resolved.parameters.size_spread:
        # The proposal is the likelihood, which is Gaussian in the size, times a Gaussian fit to the prior.
        projections = whitened_shapes @ cameras.mT
        precision = (projections**2).sum((-2, -1)) + spread**-2
        mean = ((projections * whitened_views).sum((-2, -1)) + spread**-2) / precision
        proposed = mean + rng.standard_normal(mean.shape) / np.sqrt(precision)
        new, old = (
            compute_log_normal(np.log(x), spread**2) - np.log(x) - compute_log_normal(x - 1, spread**2)
            for x in (np.maximum(proposed, 1e-30), sizes)
        )
        sizes = np.where(np.log(rng.random(sizes.shape)) < new - old, proposed, sizes)
    cameras = cameras * sizes[..., None, None]
    errors = rng.standard_normal(draws.positions.shape) / np.sqrt(weights.sum(1))
    errors *= not resolved.known_position
    return PoseSamples(cameras, (centroid_weights @ (views - shapes @ cameras.mT))[..., 0, :] + errors)
