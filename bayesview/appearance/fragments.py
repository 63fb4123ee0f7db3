"""Informative fragments: patches of the stored images, detected anywhere in a view."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr
from sklearn.ensemble import AdaBoostClassifier

from bayesview import validation
from bayesview.appearance.base import ImageSimilarity, resolve_labels
from bayesview.appearance.patches import extract_patches, sample_patches
from bayesview.appearance.preprocessing import normalize_exposure, resize_to_square
from bayesview.appearance.types import ImageBatch, RealArray
from bayesview.backend.threads import map_threads
from bayesview.backend.types import BoolArray, FloatArray, IndexArray
from bayesview.data.settings import check_name
from bayesview.io.images import Image, convert_images, convert_to_gray, resize_image

_MAX_TRAINING_IMAGES = 600
_PATCH_SIZE = 8  # Every fragment is resampled to this many pixels per side.


class Fragments(ImageSimilarity):
    """The presence of informative fragments, after Ullman, Vidal-Naquet and Sali.

    A fragment is present if its maximum normalized correlation with the image exceeds a threshold, which
    maximizes its mutual information with an object. Its weight is the square root of its log odds ratio.

    Parameters
    ----------
    count : int
        Number of fragments to select.
    selection : {"information", "boosting"}
        "information" cycles through the objects, and takes the candidate of largest minimum information
        gain over any one already selected. "boosting" takes those that AdaBoost uses.
    candidates : int
        Number of candidates sampled from the stored images.
    sizes : tuple of float
        Side lengths of the candidates, as fractions of the image.
    random_state : int
        Seed for sampling the candidates.

    Attributes
    ----------
    sizes_, information_ : ndarray of shape (fragments,)
        The side length of each selected fragment, and its mutual information in bits.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.appearance import Fragments
    >>> images = np.random.default_rng(0).random((4, 32, 32))
    >>> Fragments(2, candidates=8, sizes=(0.3,)).fit(images, [0, 0, 1, 1]).sizes_.tolist()
    [0.3, 0.3]
    """

    def __init__(
        self,
        count: int = 300,
        *,
        selection: str = "information",
        candidates: int = 1200,
        sizes: tuple[float, ...] = (0.2, 0.3, 0.45, 0.65),
        random_state: int = 0,
    ) -> None:
        self.count, self.selection, self.candidates = count, selection, candidates
        self.sizes, self.random_state = sizes, random_state

    def describe(self, image: Image) -> RealArray:
        """Return each fragment's weight times a soft sign of its presence in `image`."""
        margins = _compute_max_correlations(image, self.fragments_, self.sizes_) - self.thresholds_
        return self.weights_ * np.tanh(margins / 0.1)

    def _fit_extractor(self, X: ImageBatch, y: ArrayLike | None) -> None:
        check_name(self.selection, ("information", "boosting"), "selection")
        if not all(0 < size <= 1 for size in self.sizes) or not len(self.sizes):
            raise ValueError(
                f"sizes must be one or more fractions of the image in (0, 1], not {self.sizes!r}."
            )
        images, rng = convert_images(X), np.random.default_rng(self.random_state)
        labels = validation.validate_labels(resolve_labels(X, y), len(images))
        count = validation.validate_count(self.count, "count")
        rows = rng.permutation(len(images))[:_MAX_TRAINING_IMAGES]
        images, labels = [resize_to_square(images[row], self._image_size) for row in rows], labels[rows]
        fragments, sizes = self._sample_candidates(images, rng)
        scores = np.array(
            map_threads(lambda image: _compute_max_correlations(image, fragments, sizes), images)
        )
        membership = labels == np.unique(labels)[:, None]
        thresholds, information, best_objects = _fit_thresholds(scores, membership)
        is_present = scores > thresholds
        if self.selection == "boosting" and len(membership) > 1:
            selected = _select_by_boosting(is_present, membership, count)
            selected = selected if len(selected) else information.argsort()[-count:]
        else:
            selected = _select_max_min(is_present, membership, min(count, len(sizes)))
        self.weights_ = _compute_weights(is_present[:, selected], membership[best_objects[selected]].T)
        self.fragments_, self.thresholds_ = fragments[selected], thresholds[selected]
        self.sizes_, self.information_ = sizes[selected], information[selected]

    def _sample_candidates(
        self, images: list[Image], rng: np.random.Generator
    ) -> tuple[RealArray, FloatArray]:
        """Return standardized patches (candidates, pixels) of `images`, and the relative size of each."""
        count_per_size = -(-validation.validate_count(self.candidates, "candidates") // len(self.sizes))
        patches = [
            sample_patches(
                [_rescale_image(image, size) for image in images], _PATCH_SIZE, count_per_size, rng
            )
            for size in self.sizes
        ]
        return _standardize_patches(np.concatenate(patches)), np.repeat(self.sizes, count_per_size)


def _rescale_image(image: Image, size: float) -> Image:
    """Return the luma of `image` at the scale where the fraction `size` spans `_PATCH_SIZE` pixels."""
    image_size = round(_PATCH_SIZE / size)
    return resize_image(convert_to_gray(normalize_exposure(image)), image_size, image_size)


def _standardize_patches(patches: RealArray) -> RealArray:
    """Center and scale `patches` so that dot products are correlations. Low-contrast ones shrink to zero."""
    patches = patches - patches.mean(1, keepdims=True)
    return patches / np.sqrt((patches**2).sum(1, keepdims=True) + 1e-4 * patches.shape[1])


def _compute_max_correlations(image: Image, fragments: RealArray, sizes: FloatArray) -> RealArray:
    """Return the maximum over positions in `image` of the correlation with each of `fragments`."""
    correlations = np.empty(len(sizes), np.float32)
    for size in np.unique(sizes):
        patches = extract_patches(np.pad(_rescale_image(image, size), 1, "edge"), _PATCH_SIZE)
        correlations[sizes == size] = (_standardize_patches(patches) @ fragments[sizes == size].T).max(0)
    return correlations


def _compute_mutual_information(outcomes: list[BoolArray], membership: BoolArray) -> RealArray:
    """Return the mutual information (objects, fragments), in bits, with `membership` (objects, images).

    `outcomes` are mutually exclusive and exhaustive indicators, each of shape (images, fragments).
    """
    indicators, image_count = membership.astype(np.float32), membership.shape[1]
    nats = entr(indicators.mean(1, keepdims=True)) + entr(1 - indicators.mean(1, keepdims=True))
    for outcome in outcomes:
        positives, total = indicators @ outcome.astype(np.float32), outcome.sum(0)
        nats = nats + entr(total / image_count) - entr(positives / image_count)
        nats = nats - entr((total - positives) / image_count)
    return nats / np.log(2)


def _fit_thresholds(scores: RealArray, membership: BoolArray) -> tuple[RealArray, RealArray, IndexArray]:
    """Return, for each column of `scores`, the threshold, bits and object of maximum mutual information."""
    levels = np.quantile(scores, 1 - np.geomspace(0.5 / len(membership), 0.6, 12), axis=0)
    bits = np.array(
        [_compute_mutual_information([scores > level, scores <= level], membership) for level in levels]
    )
    best_levels, columns = bits.max(1).argmax(0), np.arange(scores.shape[1])
    return levels[best_levels, columns], bits.max((0, 1)), bits[best_levels, :, columns].argmax(1)


def _select_max_min(is_present: BoolArray, membership: BoolArray, count: int) -> IndexArray:
    """Greedily select `count` fragments, each of largest minimum gain over those selected for its object."""
    outcomes = [is_present, ~is_present]
    marginal = _compute_mutual_information(outcomes, membership)
    gains, selected = marginal.copy(), []
    for label in np.arange(count) % len(membership):
        selected.append(best := gains[label].argmax())
        joint_outcomes = [first & second[:, [best]] for first in outcomes for second in outcomes]
        joint = _compute_mutual_information(joint_outcomes, membership[[label]])[0]
        gains[label] = np.minimum(gains[label], joint - marginal[label, best])
        gains[:, best] = -np.inf
    return np.array(selected)


def _select_by_boosting(is_present: BoolArray, membership: BoolArray, count: int) -> IndexArray:
    """Return the fragments that one-versus-rest AdaBoost uses, with `count` stumps in total."""
    booster = AdaBoostClassifier(n_estimators=max(count // len(membership), 1), random_state=0)
    return np.flatnonzero(sum(booster.fit(is_present, row).feature_importances_ != 0 for row in membership))


def _compute_weights(is_present: BoolArray, is_member: BoolArray) -> FloatArray:
    """Return sqrt(|log odds ratio|) of `is_present` given `is_member`, both (images, fragments)."""
    positive_odds, negative_odds = (
        ((is_present & group).sum(0) + 0.5) / ((~is_present & group).sum(0) + 0.5)
        for group in (is_member, ~is_member)
    )
    return np.sqrt(np.abs(np.log(positive_odds / negative_odds)))
