"""log P(V | T) of groups of targets V, given each individual's stored views T, in the linearized world.

Given T an identity is Gaussian, so a target is too. Individuals with about as much stored evidence can share
one posterior covariance, and then a target needs one factorization for all of them.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import exprel

from bayesview.backend.threads import map_threads
from bayesview.backend.trees import take_rows
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.density.outliers import UNUSUAL_SIZE_VARIANCE, ZOOM_PROBABILITY
from bayesview.inference.population import tuning
from bayesview.inference.population.linear import (
    PosedViews,
    get_dispersion_spreads,
    get_rotation_spreads,
    get_sides,
    linearize_views,
    project_postures,
    split_views,
)
from bayesview.inference.population.messages import (
    Messages,
    ViewPrecisions,
    compute_frame_weights,
    renumber,
    split_by_index,
    sum_rows,
)
from bayesview.inference.population.recordings import Membership
from bayesview.world.population import PopulationWorld


class Identities(NamedTuple):
    """Gaussian beliefs about the identities of individuals."""

    means: FloatArray  # (objects, 3k + 1)
    classes: IndexArray  # (objects,): rows of `covariances`
    covariances: FloatArray  # (classes, 3k + 1, 3k + 1)


def compute_recording_messages(world: PopulationWorld, posed: PosedViews, recordings: IndexArray) -> Messages:
    """Return the message about identity of each of the `recordings` of `posed`."""
    weights = compute_frame_weights(world, recordings)
    return (
        ViewPrecisions.from_posed(world, posed)
        .sum_by(recordings, weights)
        .marginalize(world.session_covariance)
    )


def infer_identities(
    world: PopulationWorld, posed: PosedViews, membership: Membership, classes: IndexArray
) -> Identities:
    """Return each individual's posterior mean, and the mean posterior covariance in each of the `classes`.

    An individual with no view keeps the prior.
    """
    prior, counts = world.identity_covariance, np.bincount(classes)
    means, covariances = np.zeros((len(classes), len(prior))), np.repeat(prior[None], len(counts), 0)
    for rows in split_by_index(world, membership.owners):
        members, owners = membership.take(rows), np.unique(membership.owners[rows])
        recordings = compute_recording_messages(world, take_rows(posed, rows), members.recordings)
        means[owners], posteriors = recordings.sum_by(members.recording_owners).compute_posterior(prior)
        for index, posterior in zip(classes[owners], posteriors, strict=True):
            covariances[index] += (posterior - prior) / counts[index]
    return Identities(means, classes, covariances)


def compute_log_evidences(
    world: PopulationWorld, posed: PosedViews, membership: Membership, object_count: int
) -> FloatArray:
    """Return log P(T) (object_count,) of each individual's views in `posed`, in the user's units."""
    weights = compute_frame_weights(world, membership.recordings)
    result = sum_rows(compute_log_constants(world, posed) * weights, membership.owners, object_count)
    for rows in split_by_index(world, membership.owners):
        members = membership.take(rows)
        recordings = compute_recording_messages(world, take_rows(posed, rows), members.recordings)
        objects = recordings.sum_by(members.recording_owners).marginalize(world.identity_covariance)
        result[np.unique(membership.owners[rows])] += objects.constant
    return result


def assign_classes(world: PopulationWorld, membership: Membership, object_count: int) -> IndexArray:
    """Return classes (object_count,) of individuals with similar evidence, as many as `PAIR_WORK` allows."""
    frame_counts = np.bincount(membership.recordings)
    evidence = np.bincount(membership.recording_owners, frame_counts / (frame_counts + 1), object_count)
    class_count = max(int(tuning.PAIR_WORK / (2 * world.means.shape[1]) ** 3), tuning.MIN_CLASSES)
    if class_count >= object_count:
        return np.arange(object_count)
    logs = np.log(evidence[evidence > 0])
    edges = np.linspace(logs.min(), logs.max(), class_count + 1)[1:-1]
    return renumber(np.where(evidence > 0, np.searchsorted(edges, np.log(evidence + 1e-100)), -1))


def score_groups(
    world: PopulationWorld, identities: Identities, posed: PosedViews, groups: IndexArray
) -> FloatArray:
    """Return log P(V | T) (groups, objects) of each of the `groups` of `posed`, in the user's units."""
    is_single = np.bincount(groups)[groups] == 1
    result = np.empty((groups.max() + 1, len(identities.means)))
    singles, others = np.flatnonzero(is_single), np.flatnonzero(~is_single)

    def score_singles(rows: slice) -> None:
        result[groups[singles[rows]]] = _score_views(world, identities, take_rows(posed, singles[rows]))

    def score_tracks(rows: IndexArray) -> None:
        index = groups[others[rows]]
        messages = compute_recording_messages(world, take_rows(posed, others[rows]), renumber(index))
        result[np.unique(index)] = score_messages(identities, messages)

    map_threads(score_singles, split_views(world, len(singles)))
    map_threads(score_tracks, split_by_index(world, groups[others]) if len(others) else [])
    constants = compute_log_constants(world, posed) * compute_frame_weights(world, groups)
    return result + sum_rows(constants, groups)[:, None]


def compute_log_constants(world: PopulationWorld, posed: PosedViews) -> FloatArray:
    """Return the terms of each view's log density that do not depend on the individual."""
    linear, nu, kappa = linearize_views(world, posed), world.degrees_of_freedom, world.concentration
    dimension, spreads = linear.is_visible.sum(1), get_rotation_spreads(world)
    # The density of the contrasts, in the user's units, with the position's Gaussian made flat.
    units = np.log(tuning.FLAT_VARIANCE * dimension / 2)
    units -= (dimension - 2) * (posed.log_size + np.log(world.scale * np.sqrt(2 * np.pi)))
    # The prior of the rotation, in place of the Gaussian that stood for it.
    cosines = posed.rotation[:, 2, 2] * get_sides(world, posed.rotation[:, 2, 2])
    rotation = kappa * (cosines - 1) - np.log((1 + world.is_flat) * 8 * np.pi**2 * exprel(-2 * kappa))
    rotation -= stats.norm.logpdf(linear.rotation_mean, scale=spreads).sum(1)
    # Laplace's method over the log dispersion.
    dispersion = stats.gamma.logpdf(1 / posed.dispersion, nu / 2, scale=2 / nu) - np.log(posed.dispersion)
    dispersion += np.log(np.sqrt(2 * np.pi) * get_dispersion_spreads(world, linear))
    return np.asarray(units + rotation + dispersion + np.log(world.weights[posed.posture]))


def _score_views(world: PopulationWorld, identities: Identities, posed: PosedViews) -> FloatArray:
    """Score single views in the image's 2k dimensions, which is cheaper than in the 3k + 1 of a message."""
    linear, result = linearize_views(world, posed), np.empty((len(posed.points), len(identities.means)))
    own, nu = project_postures(world, posed, linear), world.degrees_of_freedom
    for index, covariance in enumerate(identities.covariances):
        columns = identities.classes == index
        precision, log_determinant = linear.invert(
            own + linear.project(covariance + world.session_covariance)
        )
        residuals = linear.residual[:, None] - linear.apply(identities.means[None, columns])
        scores, size = residuals @ precision, linear.projection[:, None] @ precision
        size_scores, size_precision = np.vecdot(residuals, size), np.vecdot(size, linear.projection[:, None])
        value = _compute_zoom_gain(size_scores, size_precision) - np.vecdot(residuals, scores) / 2
        # Each individual gets one update of the dispersion, whatever the size, and the gain that it ensures.
        scores -= (size_scores / (size_precision + 1 / UNUSUAL_SIZE_VARIANCE))[..., None] * size
        count = nu + np.einsum("nij,nij->n", precision, own)[:, None]
        ratio = (np.vecdot(scores @ own, scores) + nu / posed.dispersion[:, None]) / count
        result[:, columns] = value + (log_determinant[:, None] + count * (ratio - 1 - np.log(ratio))) / 2
    return result


def score_messages(identities: Identities, messages: Messages) -> FloatArray:
    """Return the log likelihood (messages, objects) of each of `identities`, less the views' constants."""
    result = np.empty((len(messages.shift), len(identities.means)))
    for index, covariance in enumerate(identities.covariances):
        marginal, means = messages.marginalize(covariance), identities.means[identities.classes == index]
        size_score = marginal.shift[:, -1:] - marginal.precision[:, -1] @ means.T
        zoom = _compute_zoom_gain(size_score, marginal.precision[:, -1, -1:])
        result[:, identities.classes == index] = marginal.evaluate(means) + zoom
    return result


def _compute_zoom_gain(score: FloatArray, precision: FloatArray) -> FloatArray:
    """Return what a possible zoom adds to a log likelihood with this `score` and `precision` in log size."""
    ratio = 1 + UNUSUAL_SIZE_VARIANCE * precision
    gain = (UNUSUAL_SIZE_VARIANCE * score**2 / ratio - np.log(ratio)) / 2
    return np.logaddexp(np.log1p(-ZOOM_PROBABILITY), np.log(ZOOM_PROBABILITY) + gain)
