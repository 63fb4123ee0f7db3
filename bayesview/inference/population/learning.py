"""Learning a `PopulationWorld` from stored views, and calibrating it on recordings held out in turn."""

from dataclasses import replace

import numpy as np

from bayesview.backend.threads import track_progress
from bayesview.backend.trees import concatenate_rows, take_rows
from bayesview.backend.types import BoolArray, FloatArray, IndexArray
from bayesview.inference.population import tuning
from bayesview.inference.population.calibration import HeldOutScores, fit_calibration
from bayesview.inference.population.em import compute_chance_share, fit_covariances, initialize_world
from bayesview.inference.population.gallery import PopulationGallery
from bayesview.inference.population.limbs import fit_limbs
from bayesview.inference.population.linear import PosedViews
from bayesview.inference.population.messages import renumber
from bayesview.inference.population.poses import fit_poses
from bayesview.inference.population.recordings import (
    Membership,
    compute_ranks,
    split_lone_recordings,
    thin_groups,
)
from bayesview.world.population import PopulationWorld


def learn_population(views: FloatArray, membership: Membership) -> PopulationWorld:
    """Return the calibrated world of `views` (n, k, 2)."""
    membership = split_lone_recordings(membership)
    rows = select_sample(membership, tuning.LEARNING_MAX_COORDINATES // views[0].size)
    views, membership = views[rows], membership.take(rows)
    start, posed = initialize_world(views, membership)

    def fit_world(rows: BoolArray) -> PopulationWorld:
        subset, members = take_rows(posed, rows), membership.take(rows)
        return replace(
            fit_covariances(start, subset, members), limbs=fit_limbs(views[rows] + 0 * subset.points, members)
        )

    folds = [
        fold | _select_strangers(membership, index) for index, fold in enumerate(assign_folds(membership))
    ]
    held_out, folds = [], [*folds, np.zeros(len(views), bool)]
    for is_held_out in track_progress(folds, "Learning the population", len(folds)):
        world = fit_world(~is_held_out)
        if is_held_out.any():
            held_out += _score_fold(
                world, views, posed.rescale(world.scale / start.scale), membership, is_held_out
            )
    # Single views of an individual are often of one moment, and then a held-out one shares its chance modes.
    share = 0 if world.has_sessions else compute_chance_share(world, len(views))
    return replace(world, calibration=fit_calibration(concatenate_rows(held_out), np.sqrt(1 - share)))


def select_sample(membership: Membership, max_views: int) -> IndexArray:
    """Return the rows of about `max_views` views at most: fewer frames first, then fewer individuals."""
    frame_count = np.clip(max_views // (membership.recordings.max() + 1), *tuning.LEARNING_FRAME_RANGE)
    is_kept = thin_groups(membership.recordings, int(frame_count))
    is_kept &= thin_groups(membership.recording_owners, tuning.LEARNING_MAX_RECORDINGS)[membership.recordings]
    # Individuals with one recording say nothing about sessions, so they are the first to go.
    order = np.argsort(np.bincount(membership.recording_owners) < 2, kind="stable")
    totals = np.bincount(membership.owners, is_kept)[order].cumsum()
    owners = order[: max(np.searchsorted(totals, max_views, "right"), tuning.KERNEL_MIN_OBJECTS)]
    return np.flatnonzero(is_kept & np.isin(membership.owners, owners))


def assign_folds(membership: Membership) -> list[BoolArray]:
    """Return masks of the views to hold out. Each has recordings of one rank, as that is often one day."""
    owners = membership.recording_owners
    counts, folds = np.bincount(owners), []
    fold_count = min(counts.max(), tuning.MAX_FOLDS)
    for fold in range(min(fold_count, tuning.MAX_FITTED_FOLDS)):
        folds.append((compute_ranks(owners) % fold_count == fold) & (counts[owners] > 1))
        if np.sum(folds) >= tuning.MIN_HELD_OUT_RECORDINGS:
            break
    return [fold[membership.recordings] for fold in folds]


def _select_strangers(membership: Membership, fold_index: int) -> BoolArray:
    """Return the views of any individuals that a fold leaves out wholly, to calibrate novelty."""
    candidates = np.flatnonzero(np.bincount(membership.recording_owners) > 1)
    has_enough = len(candidates) >= tuning.MIN_OBJECTS_FOR_STRANGERS
    return np.isin(membership.owners, candidates[fold_index :: tuning.MAX_FOLDS]) & has_enough


def _score_fold(
    world: PopulationWorld,
    views: FloatArray,
    posed: PosedViews,
    membership: Membership,
    is_held_out: BoolArray,
) -> list[HeldOutScores]:
    """Score the held-out recordings, as views and as tracks, against two galleries of the other recordings.

    One gallery has few recordings of each individual, so that there are errors to calibrate on.
    """
    rows = np.flatnonzero(is_held_out)
    recordings = renumber(membership.recordings[rows])
    rows = rows[thin_groups(np.zeros(recordings.max() + 1, int), tuning.MAX_HELD_OUT_RECORDINGS)[recordings]]
    targets, members = views[rows], Membership(membership.owners[rows], renumber(membership.recordings[rows]))
    target_poses, frame_counts = fit_poses(world, targets), np.bincount(members.recordings)
    singles = np.flatnonzero(thin_groups(members.recordings, tuning.HELD_OUT_FRAMES))
    # Frames of one recording are worth the square root of their number.
    single_counts = np.bincount(members.recordings[singles])[members.recordings[singles]]
    stored, object_count, result = np.flatnonzero(~is_held_out), membership.owners.max() + 1, []
    recordings = renumber(membership.recordings[stored])
    ranks = compute_ranks(membership.take(stored).recording_owners)[recordings]
    mask = np.where(np.append(np.isin(np.arange(object_count), membership.owners[stored]), True), 0, -np.inf)[
        :, None
    ]
    for subset in (stored, stored[ranks <= ranks.max() // tuning.SMALL_GALLERY_DIVISOR]):
        subset_members = Membership(membership.owners[subset], renumber(membership.recordings[subset]))
        gallery = PopulationGallery(
            world, views[subset], take_rows(posed, subset), subset_members, object_count
        )
        scores = gallery.score_sources(
            targets[singles], take_rows(target_poses, singles), np.arange(len(singles))
        )
        result.append(
            HeldOutScores(
                scores + mask, members.owners[singles], np.ones(len(singles), int), single_counts**-0.5 / 2
            )
        )
        if frame_counts.max() > 1:
            scores = gallery.score_sources(targets, target_poses, members.recordings)
            result.append(
                HeldOutScores(scores + mask, members.recording_owners, frame_counts, (frame_counts > 1) / 2)
            )
    return result
