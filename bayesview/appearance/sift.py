"""Lowe's recognizer: SIFT keypoints in one index, with Hough voting for each stored view's pose."""

import zlib
from collections.abc import Hashable, Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import binom
from sklearn.utils.validation import check_is_fitted

from bayesview import validation
from bayesview.appearance.base import ImageSimilarity, resolve_labels
from bayesview.appearance.hough import BINS_PER_MATCH, KeypointIndex
from bayesview.appearance.keypoints import (
    Keypoints,
    compute_convex_hull,
    convert_to_xy,
    detect_keypoints,
    find_nearest_neighbors,
)
from bayesview.appearance.preprocessing import compute_border_color
from bayesview.appearance.types import ImageBatch
from bayesview.backend.threads import map_threads
from bayesview.backend.trees import take_rows
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.io.extras import cv2
from bayesview.io.images import Image, convert_image, convert_images

_NEIGHBOR_COUNT = 16
_MAX_SCENE_KEYPOINTS = 10_000


class SiftFeatures(NamedTuple):
    """The features of one image."""

    keypoints: Keypoints
    outline: FloatArray  # (vertices, 2): the convex hull of the pixels that differ from the border color
    checksum: int  # CRC-32 of the pixels, so that identical images get distance 0.


class Detection(NamedTuple):
    """An object in a scene. Coordinates are x and y in pixels, with y down.

    Attributes
    ----------
    label
        The object's label.
    view : int
        Index of the stored image that matched.
    centre : ndarray of shape (2,)
        Center of the bounding box of `outline`.
    outline : ndarray of shape (vertices, 2)
        The stored image's outline, mapped into the scene.
    transform : ndarray of shape (2, 3)
        The affine map from the stored image to the scene.
    matches : ndarray of shape (matches, 2, 2)
        The position of each inlier match in the stored image and in the scene.
    """

    label: Hashable
    view: int
    centre: FloatArray
    outline: FloatArray
    transform: FloatArray
    matches: FloatArray


class Sift(ImageSimilarity):
    """SIFT keypoints that are matched against all stored images and vote for a pose, after Lowe.

    The distance is 1 / sqrt(1 + v), where v is the maximum vote in any Hough bin of the stored view.
    `detect` locates several objects in a cluttered scene.

    Parameters
    ----------
    ratio : float
        Threshold of the ratio test in `detect`: a match's distance must be less than `ratio` times the
        smallest distance to a keypoint of another object.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.appearance import Sift
    >>> images = np.random.default_rng(0).random((2, 16, 16)).repeat(4, 1).repeat(4, 2)
    >>> scene = np.pad(images[1], 20)
    >>> [detection.label for detection in Sift().fit(images, ["a", "b"]).detect(scene)]
    ['b']
    """

    def __init__(self, ratio: float = 0.8) -> None:
        self.ratio = ratio

    # The number of keypoints varies, so the features are records where the base class has arrays.
    def describe(self, image: Image) -> SiftFeatures:  # type: ignore[override]
        """Return the features of `image`, which may have any size."""
        is_foreground = np.abs(np.atleast_3d(image - compute_border_color(image))).max(-1) > 0.1 * image.max()
        pixels = np.argwhere(is_foreground if is_foreground.any() else ~is_foreground)[:, ::-1]
        return SiftFeatures(detect_keypoints(image), compute_convex_hull(pixels), zlib.crc32(image.tobytes()))

    def represent(self, views: ImageBatch) -> list[SiftFeatures]:  # type: ignore[override]
        """Return the features of each of `views`, without resizing them."""
        return map_threads(self.describe, convert_images(views), "Describing")

    def fit(self, X: ImageBatch, y: ArrayLike | None = None) -> Self:
        """Store the images `X` with labels `y`. Without labels, each image is a separate object."""
        count, labels = len(super().fit(X).stored_), resolve_labels(X, y)
        self.labels_ = np.arange(count) if labels is None else validation.validate_labels(labels, count)
        return self

    def compare(self, targets: list[SiftFeatures], stored: list[SiftFeatures]) -> FloatArray:  # type: ignore[override]
        """Return the distances (targets, stored). The i-th neighbor votes with weight 1 - (d_i / d_16)^2."""
        # The search is approximate, and depends on the order of the views in its index.
        order = np.argsort([view.checksum for view in stored], kind="stable")
        index, votes = _build_index([stored[row] for row in order]), np.zeros((len(targets), len(stored)))
        offsets = np.cumsum([len(target.keypoints.positions) for target in targets])[:-1]
        queries = np.concatenate([target.keypoints.descriptors for target in targets])
        all_neighbors, all_distances = find_nearest_neighbors(
            queries, index.keypoints.descriptors, _NEIGHBOR_COUNT
        )
        for target_votes, target, neighbors, distances in zip(
            votes, targets, np.split(all_neighbors, offsets), np.split(all_distances, offsets), strict=True
        ):
            if neighbors.size:
                query_rows = np.arange(len(neighbors)).repeat(neighbors.shape[1])
                weights = (1 - (distances / (distances[:, -1:] + 1e-9)) ** 2).ravel()
                bins, bin_views = index.compute_bins(
                    take_rows(target.keypoints, query_rows), neighbors.ravel()
                )
                np.maximum.at(
                    target_votes, bin_views, np.bincount(bins.ravel(), weights.repeat(BINS_PER_MATCH))
                )
        is_identical = np.equal.outer([view.checksum for view in targets], [view.checksum for view in stored])
        return np.where(is_identical, 0, 1 / np.sqrt(1 + votes[:, np.argsort(order)]))

    def detect(self, image: ArrayLike) -> list[Detection]:
        """Locate the stored objects in a scene.

        Parameters
        ----------
        image : array_like of shape (height, width) or (height, width, channels)
            The scene.

        Returns
        -------
        list of Detection
            In order of decreasing number of matches. An object may have several instances.
        """
        check_is_fitted(self)
        index, scene = (
            _build_index(self.stored_),
            detect_keypoints(convert_image(image), max_count=_MAX_SCENE_KEYPOINTS),
        )
        neighbors, distances = find_nearest_neighbors(
            scene.descriptors, index.keypoints.descriptors, _NEIGHBOR_COUNT
        )
        if not neighbors.size:
            return []
        labels = self.labels_[index.view_indices[neighbors]]
        other_distances = np.where(labels != labels[:, :1], distances, distances[:, -1:]).min(
            1, keepdims=True
        )
        rows, ranks = np.nonzero(
            distances < validation.validate_positive(self.ratio, "ratio") * other_distances
        )
        if not len(rows):
            return []
        candidates = self._verify_bins(index, scene, take_rows(scene, rows), neighbors[rows, ranks])
        detections: list[Detection] = []
        for candidate in sorted(candidates, key=lambda candidate: -len(candidate.matches)):
            if not any(_is_duplicate(candidate, detection) for detection in detections):
                detections.append(candidate)
        return detections

    def _verify_bins(
        self, index: KeypointIndex, scene: Keypoints, queries: Keypoints, stored_indices: IndexArray
    ) -> Iterator[Detection]:
        """Yield a detection for each bin of `queries` and `stored_indices` with a significant affine fit."""
        bins, bin_views = index.compute_bins(queries, stored_indices)
        all_matches = convert_to_xy(
            np.stack([index.keypoints.positions[stored_indices], queries.positions], 1)
        )
        scene_xy, visited = convert_to_xy(scene.positions), set()
        for bin_index in np.flatnonzero(np.bincount(bins.ravel()) >= 3):
            view, rows = bin_views[bin_index], np.flatnonzero((bins == bin_index).any(1))
            matches = all_matches[rows]
            for side in (0, 1):  # A position with two orientations or two matches counts once.
                matches = matches[np.unique(matches[:, side].round(), axis=0, return_index=True)[1]]
            if len(matches) < 3 or rows.tobytes() in visited:
                continue
            visited.add(rows.tobytes())
            scale = np.median(np.abs(queries.axes[rows] / index.keypoints.axes[stored_indices[rows]]))
            if (fit := _fit_affine(matches, scale, index.extents[view])) is None:
                continue
            transform, inliers = fit
            outline = self.stored_[view].outline @ transform[:, :2].T + transform[:, 2]
            box_min, box_max = outline.min(0), outline.max(0)
            trial_count = ((scene_xy >= box_min) & (scene_xy <= box_max)).all(1).sum()
            # Lowe's probability that a keypoint matches this view by chance in position, orientation and
            # scale. Any three matches have an exact affine fit, so one inlier is discounted. His prior of
            # 0.01 is divided among the stored views.
            match_probability = np.mean(index.view_indices == view) * 0.25**2 * (30 / 360) * 0.5
            p_value = binom.sf(len(inliers) - 2, max(trial_count, len(inliers)), match_probability)
            if p_value < 0.02 * 0.01 / len(self.stored_) and len(inliers) > 3:
                label = self.labels_[[view]].tolist()[0]
                yield Detection(label, int(view), (box_min + box_max) / 2, outline, transform, inliers)


def _fit_affine(matches: FloatArray, scale: float, extent: float) -> tuple[FloatArray, FloatArray] | None:
    """Return the RANSAC map and inliers of `matches`, or None if it reflects or contradicts `scale`."""
    source, target = np.ascontiguousarray(matches.swapaxes(0, 1))
    transform, inlier_mask = cv2.estimateAffine2D(source, target, ransacReprojThreshold=0.04 * scale * extent)
    if transform is None or not np.isfinite(transform).all() or np.linalg.det(transform[:, :2]) <= 0:
        return None
    if np.abs(np.log(np.linalg.svd(transform[:, :2])[1] / scale + 1e-12)).max() > 0.5:
        return None
    return transform, matches[inlier_mask[:, 0] > 0]


def _is_duplicate(candidate: Detection, accepted: Detection) -> bool:
    """Return whether `candidate` reuses the keypoints of `accepted`, or lies in it with the same label."""
    positions, outline = candidate.matches[:, 1], accepted.outline.astype(np.float32)
    shared_fraction = (positions[:, None] == accepted.matches[:, 1]).all(-1).any(1).mean()
    inside_fraction = np.mean([cv2.pointPolygonTest(outline, tuple(xy), False) >= 0 for xy in positions])
    return bool(shared_fraction > 0.3 or (inside_fraction >= 0.5 and candidate.label == accepted.label))


def _build_index(stored: list[SiftFeatures]) -> KeypointIndex:
    return KeypointIndex([view.keypoints for view in stored], [view.outline for view in stored])
