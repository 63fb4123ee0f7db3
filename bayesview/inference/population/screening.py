"""Stored views that do not show their individual: their points are out of order, or their label is wrong."""

import numpy as np

from bayesview.backend.trees import take_rows
from bayesview.backend.types import BoolArray
from bayesview.inference.population import tuning
from bayesview.inference.population.calibration import UNCALIBRATED, compute_log_odds
from bayesview.inference.population.linear import PosedViews
from bayesview.inference.population.messages import Messages, split_by_index
from bayesview.inference.population.recordings import Membership
from bayesview.inference.population.scoring import Identities, compute_recording_messages, score_groups
from bayesview.world.population import PopulationWorld


def find_foreign_views(
    world: PopulationWorld, posed: PosedViews, membership: Membership
) -> tuple[BoolArray, BoolArray]:
    """Return which of `posed` fit no individual, and which are in a recording of another than their label.

    An individual needs three recordings for one of them to be the odd one.
    """
    is_disordered = posed.dispersion > tuning.MAX_DISPERSION * np.median(posed.dispersion)
    is_mislabeled = np.zeros(len(is_disordered), bool)
    rows = np.flatnonzero(~is_disordered & (np.bincount(membership.recording_owners)[membership.owners] > 2))
    for batch in split_by_index(world, membership.owners[rows]) if len(rows) else []:
        members = membership.take(rows[batch])
        messages = compute_recording_messages(world, take_rows(posed, rows[batch]), members.recordings)
        for owner in range(members.owners.max() + 1):
            recordings = np.flatnonzero(members.recording_owners == owner)
            while len(recordings) > 2:
                index, identities = _hold_out_worst_recording(world, take_rows(messages, recordings))
                suspect = rows[batch][members.recordings == recordings[index]]
                shape = score_groups(world, identities, take_rows(posed, suspect), 0 * suspect)
                # The limbs are not scored, so the shape takes their weight too.
                log_odds = compute_log_odds(
                    world.calibration or UNCALIBRATED, np.stack([shape] * 2, -1), np.array([len(suspect)])
                )
                if log_odds[0, -1] < tuning.MISLABEL_LOG_ODDS:
                    break
                is_mislabeled[suspect] = True
                recordings = np.delete(recordings, index)
    return is_disordered, is_mislabeled


def _hold_out_worst_recording(world: PopulationWorld, messages: Messages) -> tuple[int, Identities]:
    """Return the message that agrees least with the rest, and the identities of the rest and of no one."""
    prior, total = world.identity_covariance, messages.sum_by(np.zeros(len(messages.shift), int))
    mean = prior @ np.linalg.solve(np.eye(len(prior)) + total.precision[0] @ prior, total.shift[0])
    scores = messages.shift - messages.precision @ mean
    # A score is measured against its own variance, so that long recordings are not suspected more.
    index = int(
        (
            np.vecdot(scores @ prior, scores) / np.einsum("nij,ij->n", messages.precision, prior).clip(1e-100)
        ).argmax()
    )
    means, covariances = Messages(*map(np.subtract, total, take_rows(messages, [index]))).compute_posterior(
        prior
    )
    return index, Identities(np.vstack([means, 0 * means]), np.arange(2), np.stack([covariances[0], prior]))
