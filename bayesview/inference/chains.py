"""Equally weighted draws from P(M, poses | views), by importance resampling of the poses.

    poses ~ P(poses | views), with the shape integrated out;    M ~ P(M | poses, views), which is Gaussian

Each function is one independent chain, and also returns the importance weights for diagnostics.
"""

from typing import NamedTuple, TypeVar

import numpy as np
from scipy.special import softmax

from bayesview.backend.trees import concatenate_rows, move_batch_first, move_batch_last, take_rows
from bayesview.backend.types import BoolArray, FloatArray, IndexArray
from bayesview.density import gaussian, gram
from bayesview.density.latents import LatentLayout, ViewProblem, decode_cameras, decode_poses
from bayesview.geometry.points import center_points
from bayesview.inference import evidence, stored_objects, tuning
from bayesview.inference.beliefs import PoseSamples, condition_on_poses, draw_shapes
from bayesview.inference.estimate import StoppingCriterion
from bayesview.inference.integrate import all_poses, new_view, sequential_views
from bayesview.inference.modes.joint_starts import append_targets, generate_joint_starts
from bayesview.inference.resolved_world import ResolvedWorld, StandardizedViews
from bayesview.inference.stored_objects import GaussianObject, SampledObject
from bayesview.inference.weights import draw_indices

T = TypeVar("T")


class Chain(NamedTuple):
    """Draws of a shape and the cameras of its standard views, and the weights they were resampled by."""

    shapes: FloatArray  # (draws, rows, 3)
    cameras: FloatArray  # (draws, views, 2, 3)
    weights: FloatArray


class PoseChain(NamedTuple):
    """Draws in the user's units, for the stored views and then any target."""

    shapes: FloatArray  # (draws, points, 3)
    cameras: FloatArray  # (draws, views, 2, 3)
    orders: IndexArray | None  # (draws, views, points): the shape's point at each point of a view, if open
    weights: FloatArray  # Of the particles or runs that the draws were resampled from.


class TargetChain(NamedTuple):
    """Draws in the user's units. The target is `shapes @ cameras.mT + positions + noise`."""

    shapes: FloatArray  # (draws, points, 3)
    cameras: FloatArray  # (draws, 2, 3), times the size
    positions: FloatArray  # (draws, 2)
    noise: FloatArray  # (draws, points): the standard deviation of each point if it is not an outlier
    is_outlier: BoolArray  # (draws, points)
    outlier_noise: FloatArray  # (draws, points): the standard deviation of an outlier's error, or else 0
    orders: IndexArray | None = None  # (draws, 1, points): the shape's point at each of the target's


def draw_isotropic_chain(views: FloatArray, gain: float, count: int, seed: int) -> Chain:
    """Return `count` draws given one object's standard `views` (views, rows, 2) in the isotropic world."""
    rng, gains = np.random.default_rng(seed), np.full(len(views), gain)
    cameras, weights = evidence.draw_poses(views, gains, 2 * count, seed)
    cameras = cameras[draw_indices(rng, weights, count)]
    return Chain(gram.draw_shapes(rng, *gram.compute_statistics(views, gains, cameras)), cameras, weights)


def draw_shape_chain(world: ResolvedWorld, views: StandardizedViews, count: int, seed: int) -> Chain:
    """Return `count` draws given weighted `views`, with shapes (count, points, 3) in the user's units."""
    rng, (stored,) = (
        np.random.default_rng(seed),
        stored_objects.fit_objects(world, [views], tuning.POSTERIOR_TOL, seed),
    )
    assert isinstance(stored, SampledObject)
    if stored.is_joint:
        layout, problem = world.build_layout(len(views.views)), world.build_problem(take_rows(views, None))
        ((points, weights),) = all_poses.draw_weighted_poses(
            layout, problem, [stored.fit.mixture], 2 * count, seed + 1
        )
        poses = PoseSamples(decode_cameras(layout, points[draw_indices(rng, weights, count)], problem), None)
    else:
        sweeps = concatenate_rows(
            stored.get_round_poses(index + 1) for index in range(-(-count // new_view.ROUND_SIZE))
        )
        poses, weights = take_rows(sweeps, slice(count)), np.full(count, 1 / count)
    shapes = world.noise * draw_shapes(condition_on_poses(world, views, poses, rng)[0], rng)
    return Chain(shapes if world.known_position else center_points(shapes), poses.cameras, weights)


def draw_target_chain(
    world: ResolvedWorld, views: StandardizedViews, view: FloatArray, count: int, seed: int
) -> tuple[TargetChain, FloatArray]:
    """Return `count` draws given an object's stored `views` and a target `view` (points, 2), and weights."""
    rng, new = np.random.default_rng(seed), world.standardize_views(view[None, None], remove_roll=False)
    if not world.count_contrasts(new.weights).all():
        raise ValueError(
            f"target has {(new.weights > 0).sum()} visible points: too few points to have a pose."
        )
    (stored,) = stored_objects.fit_objects(world, [views], tuning.POSTERIOR_STORED_TOL, seed)
    if isinstance(stored, SampledObject) and stored.is_joint:
        layout, joined = (
            world.build_layout(len(views.views) + 1, target=True),
            append_targets(take_rows(views, None), new),
        )
        problem, starts = (
            world.build_problem(joined),
            generate_joint_starts(world, joined, stored.fit.draws.cameras[None]),
        )
        criterion = StoppingCriterion.from_tol(tuning.POSTERIOR_TOL, 1)
        _, mixtures = all_poses.integrate_all_poses(
            layout, problem, criterion, seed, tuning.JOINT_BUDGETS, starts
        )
        ((latents, weights),) = all_poses.draw_weighted_poses(layout, problem, mixtures, 2 * count, seed + 1)
        index, problem = draw_indices(rng, weights, count), _repeat_first(problem, count)
    else:
        layout = world.build_layout(1, target=True, frame="absolute")
        if isinstance(stored, GaussianObject):
            beliefs = _repeat_first(take_rows(stored.belief, None), new_view.ROUND_SIZE)
        else:
            beliefs = stored.compute_beliefs(0)
        latents, log_weights = sequential_views.draw_new_view_poses(
            world, layout, new, beliefs, stored.summary.belief, 2 * count, seed
        )
        index = draw_indices(rng, weights := softmax(log_weights), count)
        problem = world.build_problem(
            _repeat_first(new, count), take_rows(beliefs, index % new_view.ROUND_SIZE)
        )
    chain = _draw_given_poses(world, layout, problem, latents[index], rng)
    centroid = 0 if world.known_position else np.nanmean(view, 0)
    return chain._replace(positions=chain.positions + centroid), weights


def _repeat_first(tree: T, count: int) -> T:
    return take_rows(tree, np.zeros(count, int))


def _draw_given_poses(
    world: ResolvedWorld,
    layout: LatentLayout,
    problem: ViewProblem,
    latents: FloatArray,
    rng: np.random.Generator,
) -> TargetChain:
    """Draw the outlier, then the positions and the shape, given the poses that `latents` encode."""
    data = move_batch_last(problem)
    poses = decode_poses(layout, latents.T, data)
    cameras, weights = move_batch_first((poses.cameras, poses.weights.copy()))
    count, _, num_points = weights.shape
    target_weights, outlier_variance = weights[:, -1].copy(), np.zeros((count, num_points))
    if layout.outliers:
        arguments = data.belief.shape, poses.cameras, data.views, poses.weights, layout.known_position
        log_ratios = gaussian.compute_log_density(*arguments, data.parameters.outlier_variances)[1].reshape(
            -1, count
        )
        prior_odds = world.parameters.outliers / (1 - world.parameters.outliers) / len(log_ratios)
        logits = np.append(log_ratios + np.log(prior_odds), np.zeros((1, count)), 0)
        level, point = np.divmod((logits + rng.gumbel(size=logits.shape)).argmax(0), num_points)
        outlier_variance[np.arange(count), point] = np.append(world.parameters.outlier_variances, 0)[level]
        weights[:, -1] = target_weights / (1 + target_weights * outlier_variance)
    shapes, draws = condition_on_poses(
        world,
        StandardizedViews(problem.views, weights),
        PoseSamples(cameras, None),
        rng,
        problem.belief.shape,
    )
    is_visible = problem.weights[0, -1] > 0
    extra_variance = (1 / target_weights[:, is_visible] - 1 / world.weights[is_visible]).mean(
        1, keepdims=True
    )
    return TargetChain(
        world.noise * draw_shapes(shapes, rng),
        cameras[:, -1],
        world.noise * draws.positions[:, -1],
        world.noise * np.sqrt(1 / world.weights + np.maximum(extra_variance, 0)),
        is_visible & (outlier_variance > 0),
        world.noise * np.sqrt(outlier_variance),
    )
