"""SIFT keypoints, and nearest-neighbor search on their descriptors.

A position is the complex number x + iy, in pixels with y down. A keypoint's axis is the complex number
whose modulus is its size and whose argument is its orientation. The ratio of the axes of two matched
keypoints is therefore a "scale rotation": the linear part of a similarity transformation.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayesview.appearance.preprocessing import normalize_l2
from bayesview.appearance.types import ComplexArray, RealArray
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.io.extras import cv2
from bayesview.io.images import Image, convert_to_gray


class Keypoints(NamedTuple):
    """The keypoints of one image."""

    positions: ComplexArray  # (keypoints,)
    axes: ComplexArray  # (keypoints,)
    descriptors: RealArray  # (keypoints, 128), of unit norm


def detect_keypoints(image: Image, contrast_threshold: float = 0.015, max_count: int = 3000) -> Keypoints:
    """Return up to `max_count` keypoints of `image`, with RootSIFT (Arandjelovic and Zisserman)."""
    luma = convert_to_gray(image)
    pixels = np.round(luma * (255 / max(luma.max(), 1e-6))).astype(np.uint8)
    detector = cv2.SIFT_create(max_count, contrastThreshold=contrast_threshold)
    points, descriptors = detector.detectAndCompute(pixels, None)
    x, y, sizes, angles = (
        np.array([(*point.pt, point.size, point.angle) for point in points]).reshape(-1, 4).T
    )
    descriptors = np.sqrt(descriptors) if points else np.zeros((0, 128), np.float32)
    return Keypoints(x + 1j * y, sizes * np.exp(1j * np.radians(angles)), normalize_l2(descriptors, 1))


def compute_descriptor_distances(first: RealArray, second: RealArray) -> RealArray:
    """Return the Euclidean distances between the unit-norm rows of `first` and of `second`."""
    return np.sqrt(np.maximum(2 - 2 * first @ second.T, 0))


def find_nearest_neighbors(queries: RealArray, stored: RealArray, count: int) -> tuple[IndexArray, RealArray]:
    """Return the indices and distances (queries, up to `count`) of the nearest `stored` descriptors.

    The search uses randomized k-d trees, and so is approximate.
    """
    count = min(count, len(stored))
    if not count or not len(queries):
        return np.zeros((len(queries), count), int), np.zeros((len(queries), count))
    # OpenCV's generator is local to a thread, so seeding it in a new one leaves the caller's state alone.
    with ThreadPoolExecutor(1, initializer=cv2.setRNGSeed, initargs=(0,)) as pool:
        index = pool.submit(cv2.flann_Index, stored, {"algorithm": 1, "trees": 4}).result()
    indices, squared_distances = index.knnSearch(queries, count, params={"checks": 256})
    return indices.astype(int), np.sqrt(squared_distances)


def convert_to_xy(positions: ComplexArray) -> FloatArray:
    """Convert complex `positions` to real coordinates (..., 2)."""
    return np.stack([np.real(positions), np.imag(positions)], -1)


def compute_convex_hull(points: ArrayLike) -> FloatArray:
    """Return the vertices (vertices, 2) of the convex hull of `points` (points, 2)."""
    return cv2.convexHull(np.asarray(points, np.float32))[:, 0].astype(float)


def find_first_occurrences(values: ArrayLike, axis: int | None = None) -> IndexArray:
    """Return the increasing indices at which each distinct element, or slice along `axis`, first occurs."""
    return np.sort(np.unique(np.asarray(values), axis=axis, return_index=True)[1])
