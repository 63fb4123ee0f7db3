"""Classifiers of Procrustes coordinates: tuned two-covariance PLDA, and three from scikit-learn."""

from collections.abc import Callable
from functools import partial

import numpy as np
from individual_tasks import IndividualSplit, LabeledViews
from scipy.special import log_softmax, softmax
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from bayesview.inference.population.recordings import Membership, compute_ranks

Predictor = Callable[[np.ndarray], np.ndarray]
"""Maps targets (n, k, 2) to probabilities (n, objects)."""


def fit_procrustes(sample: np.ndarray, removes_size: bool) -> Predictor:
    """Return the map from views to coordinates (n, 2k) aligned with the mean of `sample`, gaps filled."""
    complete = sample[~np.isnan(sample).any((1, 2))] @ [1, 1j]
    complete -= complete.mean(1, keepdims=True)
    values, vectors = np.linalg.eigh(complete.T @ complete.conj() / len(complete))
    mean = vectors[:, -1] * np.sqrt(values[-1])

    def align(views: np.ndarray) -> np.ndarray:
        z = views @ [1, 1j]
        centroid = np.nanmean(mean + 0 * z, 1, keepdims=True)
        z = z - np.nanmean(z, 1, keepdims=True)
        overlap = np.nansum(z.conj() * (mean - centroid), 1, keepdims=True)
        factor = overlap / (np.nansum(np.abs(z) ** 2, 1, keepdims=True) if removes_size else np.abs(overlap))
        return np.where(np.isnan(z), mean, factor * z + centroid).view(float)

    return align


def fit_plda_scores(
    stored: LabeledViews, sample: LabeledViews, removes_size: bool, shrinkage: float
) -> Predictor:
    """Return the log likelihoods of targets under the individuals in `stored`, learned from `sample`."""
    align = fit_procrustes(sample.views, removes_size)

    def compute_means(part: LabeledViews) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        features, (_, index, counts) = (
            align(part.views),
            np.unique(part.labels, return_inverse=True, return_counts=True),
        )
        means = np.stack([features[index == row].mean(0) for row in range(len(counts))])
        return means, features - means[index], counts

    def shrink(covariance: np.ndarray, share: float) -> np.ndarray:
        return (1 - share) * covariance + share * np.trace(covariance) / len(covariance) * np.eye(
            len(covariance)
        )

    means, residuals, _ = compute_means(sample)
    whitener = np.linalg.inv(
        np.linalg.cholesky(shrink(residuals.T @ residuals / (len(residuals) - len(means)), shrinkage))
    )
    between, rotation = np.linalg.eigh(whitener @ shrink(np.cov(means.T), 0.2) @ whitener.T)
    origin, axes = means.mean(0), whitener.T @ rotation
    means, _, counts = compute_means(stored)
    uncertainty = 1 / (1 / between + counts[:, None])
    centers, precision = (means - origin) @ axes * counts[:, None] * uncertainty, 1 / (1 + uncertainty)
    constants = (np.log(precision) - precision * centers**2).sum(1)

    def score(targets: np.ndarray) -> np.ndarray:
        x = (align(targets) - origin) @ axes
        return (constants - x**2 @ precision.T) / 2 + x @ (precision * centers).T

    return score


def fit_plda(split: IndividualSplit) -> Predictor:
    """Return PLDA, with the alignment, shrinkage and temperature that best predict held-out recordings."""
    stored, trials = split.stored, []
    members = Membership.from_groups(*(np.unique(values, return_inverse=True)[1] for values in stored[1:]))
    ranks = compute_ranks(members.recording_owners)[members.recordings]
    folds = [ranks == rank for rank in np.unique(ranks)[:5]]
    owners = np.concatenate([members.owners[fold] for fold in folds])
    for settings in ((size, share) for size in (False, True) for share in (0.001, 0.01, 0.1, 0.3)):
        parts = [(stored.take(~fold), stored.views[fold]) for fold in folds]
        scores = np.concatenate(
            [fit_plda_scores(rest, split.population or rest, *settings)(views) for rest, views in parts]
        )
        for factor in np.geomspace(1e-3, 1.6, 40):
            trials.append(
                (-log_softmax(factor * scores, 1)[np.arange(len(owners)), owners].mean(), factor, settings)
            )
    _, factor, settings = min(trials)
    score = fit_plda_scores(stored, split.population or stored, *settings)
    return lambda targets: softmax(factor * score(targets), 1)


def fit_classifier(classifier: object, split: IndividualSplit) -> Predictor:
    """Return the scikit-learn `classifier`, fitted to the Procrustes coordinates of the stored views."""
    align = fit_procrustes(split.stored.views, False)
    fitted = clone(classifier).fit(align(split.stored.views), split.stored.labels)
    return lambda targets: fitted.predict_proba(align(targets))


PEERS: dict[str, Callable[[IndividualSplit], Predictor]] = {
    "PLDA": fit_plda,
    "LDA": partial(fit_classifier, LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")),
    "SVM": partial(
        fit_classifier,
        make_pipeline(StandardScaler(), CalibratedClassifierCV(SVC(C=10), cv=3, ensemble=False)),
    ),
    "extra trees": partial(fit_classifier, ExtraTreesClassifier(100, random_state=0)),
}
