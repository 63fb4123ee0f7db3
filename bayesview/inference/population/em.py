"""Expectation-maximization of a population's means and covariances, at fixed poses.

For a level of the hierarchy with the covariance C, let a = C^-1 E[x | views] be the score of each of its n
vectors x, and F the covariance of a under the model. Then the expected scatter is

    sum E[x x' | views] = n C + C sum (a a' - F) C.

The covariances are first sums of smooth kernels. Those then center inverse Wishart priors on free matrices.
"""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans

from bayesview.backend.threads import map_threads
from bayesview.backend.trees import take_rows
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.geometry.points import center_points, center_visible_points
from bayesview.inference.population import tuning
from bayesview.inference.population.initialization import (
    KernelCovariance,
    estimate_mean_shape,
    mask_gross_errors,
)
from bayesview.inference.population.linear import PosedViews, get_rotation_spreads, get_sides, linearize_views
from bayesview.inference.population.messages import (
    ViewPrecisions,
    compute_frame_weights,
    split_by_index,
    sum_rows,
)
from bayesview.inference.population.poses import fit_poses, refine_poses, search_poses
from bayesview.inference.population.recordings import Membership
from bayesview.world.population import PopulationWorld


class Statistics(NamedTuple):
    """Sums over the vectors of each level: identity, session, then each posture."""

    counts: FloatArray  # (levels,)
    score: FloatArray  # (levels, 3k + 1): a
    squares: FloatArray  # (levels, 3k + 1, 3k + 1): a a'
    information: FloatArray  # (levels, 3k + 1, 3k + 1): F
    posture_precision: FloatArray  # (postures, 3k + 1, 3k + 1): of the views, given identity and session


def initialize_world(views: FloatArray, membership: Membership) -> tuple[PopulationWorld, PosedViews]:
    """Return a world with kernel covariances for `views` (n, k, 2), and the views posed in it."""
    points = center_visible_points(mask_gross_errors(views))
    radii = np.sqrt(np.nanmean((points**2).sum(-1), 1))
    mean = estimate_mean_shape(points / radii[:, None, None])
    levels, has_sessions = (
        [KernelCovariance.from_shape(mean)] * 3,
        np.bincount(membership.recordings).max() > 1,
    )

    def build_covariances() -> tuple[FloatArray, FloatArray, FloatArray]:
        identity, session, posture = (level.build_matrix() for level in levels)
        return identity, session * has_sessions, posture[None]

    concentration = 0.0 if mean[:, 2].any() else tuning.MAX_CONCENTRATION
    world = PopulationWorld(mean[None], *build_covariances(), np.ones(1), np.median(radii), concentration)
    posed = search_poses(world, points / world.scale)
    # The approximation of Banerjee et al. (2005). The poses had no prior, so it errs on the low side.
    cosines = posed.rotation[:, 2, 2] * get_sides(world, posed.rotation[:, 2, 2])
    cosine = np.clip(cosines.mean(), 0, 1 - 1 / tuning.MAX_CONCENTRATION)
    world = replace(world, concentration=cosine * (3 - cosine**2) / (1 - cosine**2))
    rows = membership.select_objects(tuning.KERNEL_MAX_VIEWS, tuning.KERNEL_MIN_OBJECTS)
    world, posed = _rescale(world, take_rows(posed, rows), np.median(posed.log_size))
    for step in range(tuning.KERNEL_STEPS):
        posed = refine_poses(world, posed, 1)[0] if step % 2 else posed
        statistics = compute_statistics(world, posed, membership.take(rows))
        levels = [*map(KernelCovariance.update, levels, statistics.squares, statistics.information)]
        world = _replace_covariances(world, *build_covariances())
        world, posed = _update_means(world, posed, statistics)
    return _split_postures(world, fit_poses(world, views))


def _split_postures(world: PopulationWorld, posed: PosedViews) -> tuple[PopulationWorld, PosedViews]:
    """Return `world` with as many postures as `posed` can determine, at the k-means of their deviations."""
    view_count, k, _ = posed.points.shape
    count = min(view_count // (tuning.VIEWS_PER_POSTURE * 2 * k), tuning.MAX_POSTURES)
    if count < 2:
        return world, posed
    linear = linearize_views(world, posed)
    residual = linear.residual - posed.log_size[:, None] * linear.projection
    residual += np.matvec(linear.nuisance[..., :3], linear.rotation_mean / get_rotation_spreads(world))
    # Dividing by the dispersion keeps a few wild views from taking a cluster.
    weights = 1 / np.maximum(posed.dispersion, 1)
    deviations = linear.apply_transpose(residual)[:, :-1]
    clusters = KMeans(count, n_init=1, random_state=0).fit(deviations, sample_weight=weights)
    return replace(
        world,
        means=world.means + clusters.cluster_centers_.reshape(count, 3, k).mT,
        weights=(np.bincount(clusters.labels_, minlength=count) + 1) / (view_count + count),
        posture_covariances=np.repeat(world.posture_covariances, count, 0),
    ), posed._replace(posture=clusters.labels_.astype(int))


def fit_covariances(start: PopulationWorld, posed: PosedViews, membership: Membership) -> PopulationWorld:
    """Return the world that EM reaches from `start`, whose covariances also center the priors."""
    world, dimension = start, posed.points[0].size
    priors = np.stack([start.identity_covariance, start.session_covariance, start.posture_covariance])
    prior_counts = dimension * np.array(tuning.PRIOR_COUNTS)[:, None, None]
    for step in range(tuning.EM_STEPS):
        if step and len(world.weights) > 1 and step % 2 == tuning.EM_STEPS % 2:
            posed = refine_poses(world, posed, 1)[0]
        statistics = compute_statistics(world, posed, membership)
        current = np.stack([world.identity_covariance, world.session_covariance, *world.posture_covariances])
        counts = statistics.counts[:, None, None]
        scatter = counts * current + current @ (statistics.squares - statistics.information) @ current
        scatter = (scatter + scatter.mT) / 2
        pooled_scatter, pooled_counts = (np.add.reduceat(x, [0, 1, 2]) for x in (scatter, counts))
        identity, session, posture = (pooled_scatter + prior_counts * priors) / (pooled_counts + prior_counts)
        extra = tuning.POSTURE_PRIOR_COUNT * dimension
        postures = (
            (scatter[2:] + extra * posture) / (counts[2:] + extra) if len(counts) > 3 else posture[None]
        )
        weights = statistics.counts[2:] + 1
        world = replace(
            _replace_covariances(world, identity, session, postures), weights=weights / weights.sum()
        )
        world, posed = _update_means(world, posed, statistics)
    return _discount_identity(world, membership.recordings.max() + 1)


def compute_chance_share(world: PopulationWorld, recording_count: int) -> float:
    """Return the share of the identity's covariance that `recording_count` recordings may show by chance.

    With few recordings for each coordinate, some modes only seem steady within individuals.
    """
    return float(min(tuning.DISCOUNT_RATE * 2 * world.means.shape[1] / recording_count, tuning.MAX_DISCOUNT))


def _discount_identity(world: PopulationWorld, recording_count: int) -> PopulationWorld:
    """Move a share of the identity's covariance to the level below it, which keeps the total."""
    moved = compute_chance_share(world, recording_count) * world.identity_covariance
    return _replace_covariances(
        world,
        world.identity_covariance - moved,
        world.session_covariance + moved * world.has_sessions,
        world.posture_covariances + moved * (not world.has_sessions),
    )


def compute_statistics(world: PopulationWorld, posed: PosedViews, membership: Membership) -> Statistics:
    """Return the statistics of the E step."""
    weights, posture_count = compute_frame_weights(world, membership.recordings), len(world.weights)
    identity, session = world.identity_covariance, world.session_covariance

    def compute_batch(rows: IndexArray) -> Statistics:
        batch, members = take_rows(posed, rows), membership.take(rows)
        views, owners = ViewPrecisions.from_posed(world, batch), members.recording_owners
        index = members.recordings if world.has_sessions else members.owners
        recordings = views.sum_by(index, weights[rows]).marginalize(session)
        objects = (recordings.sum_by(owners) if world.has_sessions else recordings).marginalize(identity)
        means, covariances = objects.shift @ identity, identity - identity @ objects.precision @ identity
        scores, information = [objects.shift, objects.shift[:0]], [objects.precision.sum(0), 0 * session]
        if world.has_sessions:
            precision, means, covariances = recordings.precision, means[owners], covariances[owners]
            scores[1] = recordings.shift - np.matvec(precision, means)
            information[1] = (precision - precision @ covariances @ precision).sum(0)
            gain = np.eye(len(session)) - session @ precision
            means, covariances = means + scores[1] @ session, gain @ (covariances @ gain.mT + session)
        linear, precision = views.linear, views.precision
        residual = linear.residual - linear.apply(means[index, None])[:, 0]
        view_scores = linear.apply_transpose(np.matvec(precision, residual))
        explained = precision - precision @ linear.project(covariances, index) @ precision
        scaled = view_scores * np.sqrt(batch.dispersion)[:, None]
        sums = [scores[0].sum(0), scores[1].sum(0), *sum_rows(view_scores, batch.posture, posture_count)]
        scores += [scaled[batch.posture == posture] for posture in range(posture_count)]
        return Statistics(
            np.array([len(level) for level in scores], float),
            np.stack(sums),
            np.stack([level.T @ level for level in scores]),
            np.stack([*information, *linear.lift(explained, batch.posture, posture_count, batch.dispersion)]),
            linear.lift(precision, batch.posture, posture_count, np.ones(len(rows))),
        )

    def sum_batches(batches: list[IndexArray]) -> Statistics:
        return reduce(_add_statistics, map(compute_batch, batches))

    batches = split_by_index(world, membership.owners)
    shares = [batches[start :: tuning.EM_TASKS] for start in range(min(tuning.EM_TASKS, len(batches)))]
    return reduce(_add_statistics, map_threads(sum_batches, shares))


def _add_statistics(first: Statistics, second: Statistics) -> Statistics:
    return Statistics(*map(np.add, first, second))


def _replace_covariances(
    world: PopulationWorld, identity: FloatArray, session: FloatArray, postures: FloatArray
) -> PopulationWorld:
    return replace(
        world, identity_covariance=identity, session_covariance=session, posture_covariances=postures
    )


def _rescale(
    world: PopulationWorld, posed: PosedViews, log_factor: float
) -> tuple[PopulationWorld, PosedViews]:
    """Move `log_factor` from the log sizes of `posed` to the scale of `world`."""
    return replace(world, scale=world.scale * np.exp(log_factor)), posed.rescale(np.exp(log_factor))


def _update_means(
    world: PopulationWorld, posed: PosedViews, statistics: Statistics
) -> tuple[PopulationWorld, PosedViews]:
    """Take a damped Newton step in the common mean, and one in the differences between postures."""
    identity, postures, unit = (
        world.identity_covariance,
        world.posture_covariances,
        np.eye(len(statistics.score[0])),
    )
    common = np.linalg.solve(
        identity @ statistics.information[0] + tuning.MEAN_PRIOR_COUNT * unit, identity @ statistics.score[0]
    )
    own = np.linalg.solve(
        postures @ statistics.posture_precision + unit, postures @ statistics.score[2:, :, None]
    )
    own = own[..., 0] - world.weights @ own[..., 0]
    means = world.means * np.exp(own[:, -1:, None]) + (common + own)[:, :-1].reshape(len(own), 3, -1).mT
    # At fixed poses the depth drifts along the bas-relief ambiguity, so it keeps its extent.
    means[..., 2] *= world.mean[:, 2].std() / ((world.weights @ means[..., 2]).std() + 1e-100)
    return _rescale(replace(world, means=center_points(means)), posed, common[-1])
