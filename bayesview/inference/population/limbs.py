"""The evidence of limb lengths, which are steady in 3D but not linear in the coordinates.

A projected length has a sharp upper limit and a long lower tail. Its normal score, the Gaussian quantile of
its rank among the stored views, resolves the first and compresses the second. The scores then follow a
Gaussian hierarchy of individuals, recordings and frames, as in two-covariance PLDA.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist
from scipy.special import ndtr

from bayesview.backend.types import FloatArray, IndexArray
from bayesview.inference.population import tuning
from bayesview.inference.population.messages import sum_rows
from bayesview.inference.population.recordings import Membership
from bayesview.world.population import LimbModel


def fit_limbs(views: FloatArray, membership: Membership) -> LimbModel:
    """Return the model of the steadiest pairs of points in `views` (n, k, 2)."""
    pairs = _select_pairs(views)
    log_lengths = _measure_log_lengths(views, pairs)
    usual = _compute_quantiles(log_lengths - np.nanmedian(log_lengths, 1, keepdims=True), 0.7)
    quantiles = _compute_quantiles(_remove_sizes(log_lengths, usual), ndtr(_get_levels())).T
    model = LimbModel(pairs, usual, quantiles, np.stack([np.eye(len(pairs)) / 3] * 3))
    # The second pass imputes hidden lengths with the covariances of the first.
    for _ in range(1 + np.isnan(log_lengths).any()):
        scores, owners = _compute_scores(model, views)[0], membership.recording_owners
        recordings = _average_rows(scores, membership.recordings)
        objects = _average_rows(recordings, owners)
        deviations = objects, recordings - objects[owners], scores - recordings[membership.recordings]
        counts = len(objects), len(recordings) - len(objects), len(scores) - len(recordings)
        covariances = []
        for rows, count, share in zip(deviations, counts, tuning.LIMB_SHRINKAGE, strict=True):
            covariance = rows.T @ rows / max(count, 1)
            ridge = share * covariance.diagonal().mean() + tuning.MIN_VARIANCE
            covariances.append((1 - share) * covariance + ridge * np.eye(len(pairs)))
        model = model._replace(covariances=np.stack(covariances))
    return model


class LimbGallery(NamedTuple):
    """The limbs of stored individuals, and last of a new one."""

    model: LimbModel
    means: FloatArray  # (objects + 1, pairs): the posterior mean of each one's normal scores
    classes: IndexArray  # (objects + 1,): rows of `covariances`
    covariances: FloatArray  # (classes, pairs, pairs): the posterior covariance, by the number of recordings

    @classmethod
    def from_views(
        cls, model: LimbModel, views: FloatArray, membership: Membership, count: int
    ) -> "LimbGallery":
        """Return the gallery of `count` individuals with these stored `views`."""
        (identity, session, frame), owners = model.covariances, membership.recording_owners
        recordings = _average_rows(_compute_scores(model, views)[0], membership.recordings)
        within = session + frame * np.mean(1 / np.bincount(membership.recordings))
        counts, classes = np.unique(np.bincount(owners, minlength=count + 1), return_inverse=True)
        gains = identity @ np.linalg.inv(counts[:, None, None] * identity + within)
        means = sum_rows(recordings, owners, count + 1)
        for index, gain in enumerate(gains):
            means[classes == index] = means[classes == index] @ gain.T
        return cls(model, means, classes, gains @ within)

    def score_targets(self, targets: FloatArray, groups: IndexArray) -> FloatArray:
        """Return Student t log densities (groups, objects + 1), scaled by the share of visible pairs."""
        scores, visible_shares = (_average_rows(x, groups) for x in _compute_scores(self.model, targets))
        frame_counts, nu = (
            np.minimum(np.bincount(groups), tuning.MAX_EFFECTIVE_FRAMES),
            tuning.LIMB_DEGREES_OF_FREEDOM,
        )
        result, (_, session, frame) = np.empty((len(scores), len(self.means))), self.model.covariances
        for frame_count in np.unique(frame_counts):
            for index, covariance in enumerate(self.covariances):
                rows, columns = frame_counts == frame_count, self.classes == index
                whitener = np.linalg.inv(np.linalg.cholesky(covariance + session + frame / frame_count))
                squares = cdist(scores[rows] @ whitener.T, self.means[columns] @ whitener.T, "sqeuclidean")
                log_kernel = (nu + len(frame)) / 2 * np.log1p(squares / nu)
                result[np.ix_(rows, columns)] = np.log(whitener.diagonal()).sum() - log_kernel
        return result * visible_shares[:, None]


def _average_rows(values: FloatArray, index: IndexArray) -> FloatArray:
    return (sum_rows(values, index).T / np.bincount(index)).T


def _get_levels() -> FloatArray:
    return np.linspace(-tuning.LIMB_MAX_SCORE, tuning.LIMB_MAX_SCORE, tuning.LIMB_LEVELS)


def _compute_quantiles(values: FloatArray, levels: FloatArray | float) -> FloatArray:
    """Return the quantiles of each column of `values` without its NaNs, or 0 if it has nothing else."""
    return np.nanquantile(np.where(np.isnan(values).all(0), 0, values), levels, axis=0)


def _measure_log_lengths(views: FloatArray, pairs: IndexArray) -> FloatArray:
    """Return the log lengths (n, pairs) of `pairs` in `views`, with NaN if hidden or zero."""
    z = views @ [1, 1j]
    lengths = np.abs(z[:, pairs[:, 0]] - z[:, pairs[:, 1]])
    return np.log(np.where(lengths > 0, lengths, np.nan))


def _select_pairs(views: FloatArray) -> IndexArray:
    """Return the edges of a few minimum spanning trees, whose cost is how unsteady the upper lengths are."""
    views, k = views[:: len(views) // tuning.LIMB_MAX_VIEWS + 1], views.shape[1]
    pairs = np.transpose(np.triu_indices(k, 1))
    lengths = np.exp(_measure_log_lengths(views, pairs))
    median, upper = _compute_quantiles(
        lengths / np.sqrt(np.nanvar(views, 1).sum(-1, keepdims=True)), np.array([0.5, 0.9])
    )
    costs, selected = np.zeros((k, k)), []
    costs[*pairs.T] = np.where(upper > 0, (upper - median) / np.sqrt(upper + 1e-100) + 1e-9, 0)
    for _ in range(tuning.LIMB_TREES):
        selected.append(np.transpose(minimum_spanning_tree(costs).nonzero()))
        costs[*np.sort(selected[-1]).T] = 0
    return np.concatenate(selected)[: tuning.LIMB_MAX_PAIRS].astype(int)


def _remove_sizes(log_lengths: FloatArray, usual: FloatArray) -> FloatArray:
    """Subtract each view's log size: a robust mean of its `log_lengths` less the `usual` ones."""
    is_visible = ~np.isnan(log_lengths)
    residuals, weights = np.nan_to_num(log_lengths - usual), np.exp(2 * usual) * is_visible
    sizes = _compute_quantiles((log_lengths - usual).T, 0.5)[:, None]
    for _ in range(tuning.LIMB_SIZE_STEPS):
        errors = residuals - sizes
        # A pair can be foreshortened but not lengthened, so those above the fit count double.
        robust = weights * (1 + (errors > 0)) / (1 + (errors / tuning.LIMB_SIZE_TOLERANCE) ** 2)
        sizes += (robust * errors).sum(1, keepdims=True) / (robust.sum(1, keepdims=True) + 1e-100)
    return log_lengths - sizes


def _compute_scores(model: LimbModel, views: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the normal scores (n, pairs), hidden ones at their conditional mean, and the share seen."""
    log_lengths = _remove_sizes(_measure_log_lengths(views, model.pairs), model.log_lengths)
    columns = zip(log_lengths.T, model.quantiles, strict=True)
    scores = np.column_stack([np.interp(column, knots, _get_levels()) for column, knots in columns])
    is_hidden = np.isnan(scores)
    if is_hidden.any():
        scores, precision = np.nan_to_num(scores), np.linalg.inv(model.covariances.sum(0))
        for row in np.flatnonzero(is_hidden.any(1)):
            hidden = is_hidden[row]
            scores[row, hidden] = -np.linalg.solve(
                precision[hidden][:, hidden], precision[hidden] @ scores[row]
            )
    return scores, 1 - is_hidden.mean(1)
