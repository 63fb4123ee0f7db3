"""The stored individuals of a `PopulationWorld`, and the scores of targets against them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.special import logsumexp

from bayesview.backend.trees import put_rows, take_rows
from bayesview.backend.types import BoolArray, FloatArray, IndexArray
from bayesview.geometry.points import get_contrast_matrix, has_extent
from bayesview.inference.estimate import Estimate, Method, Status
from bayesview.inference.population import tuning
from bayesview.inference.population.calibration import UNCALIBRATED, compute_log_odds, compute_novelty
from bayesview.inference.population.limbs import LimbGallery
from bayesview.inference.population.linear import PosedViews, split_views
from bayesview.inference.population.messages import compute_frame_weights, renumber, sum_rows
from bayesview.inference.population.poses import fit_poses, perturb_poses, score_postures
from bayesview.inference.population.recordings import Membership, thin_groups
from bayesview.inference.population.scoring import (
    assign_classes,
    compute_log_evidences,
    infer_identities,
    score_groups,
)
from bayesview.inference.population.screening import find_foreign_views
from bayesview.world.population import PopulationWorld


class PopulationGallery:
    """`object_count` individuals, with the stored `views` (n, k, 2) and their `posed` form."""

    def __init__(
        self,
        world: PopulationWorld,
        views: FloatArray,
        posed: PosedViews,
        membership: Membership,
        object_count: int,
    ) -> None:
        self.world, self.views, self.posed, self.membership = world, views, posed, membership
        self.object_count, self.calibration = object_count, world.calibration or UNCALIBRATED
        # One more individual, which has no views, stands for a new one.
        self._identities = infer_identities(
            world, posed, membership, assign_classes(world, membership, object_count + 1)
        )
        self._limbs = world.limbs and LimbGallery.from_views(
            world.limbs, _mask_strays(views, posed), membership, object_count
        )

    @classmethod
    def from_views(
        cls, world: PopulationWorld, views: FloatArray, membership: Membership, object_count: int
    ) -> tuple["PopulationGallery", BoolArray]:
        """Return the gallery of `views`, and which of them it leaves out as not showing their individual."""
        rows = np.flatnonzero(thin_groups(membership.recordings, tuning.MAX_FRAMES))
        posed, members = (
            fit_poses(world, views[rows]),
            Membership(membership.owners[rows], membership.recordings[rows]),
        )
        spread = np.sqrt(
            (world.identity_covariance + world.session_covariance + world.posture_covariance)[-1, -1]
        )
        if abs(offset := np.median(posed.log_size)) > tuning.MAX_SIZE_Z_SCORE * spread:
            # The world was learned in another unit, or at another distance.
            world = replace(world, scale=world.scale * np.exp(offset))
            posed = posed.rescale(np.exp(offset))
        is_disordered, is_mislabeled = find_foreign_views(world, posed, members)
        is_excluded = np.isin(membership.recordings, members.recordings[is_mislabeled])
        is_excluded[rows[is_disordered]] = True
        kept = ~is_excluded[rows]
        members = Membership(members.owners[kept], renumber(members.recordings[kept]))
        return cls(world, views[rows[kept]], take_rows(posed, kept), members, object_count), is_excluded

    def compute_log_odds(
        self, targets: FloatArray, groups: IndexArray, log_prior: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return calibrated log odds (groups, objects), and the log Bayes factor (groups,) of a new one."""
        log_odds, novelty = np.zeros((groups.max() + 1, self.object_count + 1)), np.zeros(groups.max() + 1)
        rows = np.flatnonzero(has_extent(targets))
        if len(rows):
            rows = rows[thin_groups(groups[rows], tuning.MAX_FRAMES)]
            present, index = np.unique(groups[rows], return_inverse=True)
            scores = self.score_sources(targets[rows], fit_poses(self.world, targets[rows]), index)
            log_odds[present] = compute_log_odds(self.calibration, scores, np.bincount(index))
            novelty[present] = compute_novelty(
                self.calibration, log_odds[present], log_prior, np.bincount(index)
            )
        return log_odds[:, :-1], novelty

    def score_sources(self, targets: FloatArray, posed: PosedViews, groups: IndexArray) -> FloatArray:
        """Return the log likelihoods (groups, objects + 1, 2) of the shape and of the limbs of `targets`."""
        shape = score_groups(self.world, self._identities, posed, groups)
        limbs = self._limbs.score_targets(_mask_strays(targets, posed), groups) if self._limbs else 0 * shape
        return np.stack([shape, limbs], -1)

    def estimate_likelihoods(self, targets: FloatArray) -> Estimate:
        """Return log P(V | T) (targets, objects), in which each individual has its own covariance."""
        result, rows = (
            Estimate.from_closed_form(np.zeros((len(targets), self.object_count))),
            has_extent(targets),
        )
        if rows.any():
            posed, groups = fit_poses(self.world, targets[rows]), np.arange(rows.sum())

            def evaluate(offsets: FloatArray) -> FloatArray:
                stored, moved = (perturb_poses(self.world, x, offsets) for x in (self.posed, posed))
                identities = infer_identities(
                    self.world, stored, self.membership, np.arange(self.object_count)
                )
                return score_groups(self.world, identities, moved, groups) + offsets[-1] ** 2 / 2

            put_rows(
                result, rows, _estimate_with_error(evaluate, self._compute_missed_postures(posed)[:, None])
            )
        return result

    @cached_property
    def log_evidence(self) -> Estimate:
        """The log evidence (objects,) of the stored views that are used."""
        owners, weights = (
            self.membership.owners,
            compute_frame_weights(self.world, self.membership.recordings),
        )
        counts = np.bincount(owners, weights, self.object_count)

        def evaluate(offsets: FloatArray) -> FloatArray:
            stored = perturb_poses(self.world, self.posed, offsets)
            return (
                compute_log_evidences(self.world, stored, self.membership, self.object_count)
                + counts * offsets[-1] ** 2 / 2
            )

        missed = sum_rows(weights * self._compute_missed_postures(self.posed), owners, self.object_count)
        return _estimate_with_error(evaluate, missed)

    def _compute_missed_postures(self, posed: PosedViews) -> FloatArray:
        """Return how many nats each view's density lacks, for having only one of the postures."""
        batches = split_views(self.world, len(posed.points))
        scores = np.concatenate([score_postures(self.world, take_rows(posed, rows)) for rows in batches])
        return np.asarray(logsumexp(scores, 1) - scores[np.arange(len(scores)), posed.posture])


def _estimate_with_error(evaluate: Callable[[FloatArray], FloatArray], missed: FloatArray) -> Estimate:
    """Return `evaluate` at zero offsets. Its error is how far it moves when the linearization does.

    The offsets are the vertices of a simplex that has the mean and covariance of a standard normal.
    """
    value, vertices = evaluate(np.zeros(5)), np.sqrt(6) * get_contrast_matrix(6).T
    variance = np.mean([(evaluate(offsets) - value) ** 2 for offsets in vertices], 0)
    codes = (np.full(value.shape, code, np.int8) for code in (Method.LAPLACE, Status.CONVERGED))
    return Estimate(value + missed, np.sqrt(variance + missed**2), *codes)


def _mask_strays(views: FloatArray, posed: PosedViews) -> FloatArray:
    return views + 0 * posed.points
