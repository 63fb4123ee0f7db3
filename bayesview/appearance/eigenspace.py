"""Appearance manifolds in a space of principal components."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import CubicSpline
from sklearn.decomposition import PCA
from sklearn.utils.validation import check_is_fitted

from bayesview import validation
from bayesview.appearance.base import ImageSimilarity, resolve_labels
from bayesview.appearance.preprocessing import normalize_l2
from bayesview.appearance.types import ImageBatch, RealArray
from bayesview.backend.batching import split_range
from bayesview.backend.threads import map_threads
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.io.images import Image, convert_to_gray

_SAMPLES_PER_VIEW = 21  # Points on each stored view's segment of the manifold.
_MAX_BATCH_ELEMENTS = 2**22  # Of one table of distances to those points.
_INLIER_FRACTION, _TRIMMING_ITERATIONS = 0.5, 3  # Of the robust fit.


class Eigenspace(ImageSimilarity):
    """Leading principal components of grayscale images of unit energy, after Murase and Nayar.

    If the stored `Images` record has one turntable angle per image, a periodic spline interpolates each
    object's views. The distance from a stored view is then the distance from the segment of the spline
    whose angles are nearest to that view's.

    Parameters
    ----------
    components : int
        Maximum number of principal components.
    robust : bool
        Whether to estimate coefficients from inlier pixels only, after Leonardis and Bischof.
    random_state : int
        Seed of the randomized PCA solver.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.appearance import Eigenspace
    >>> images = np.random.default_rng(0).random((3, 32, 32))
    >>> Eigenspace(components=2).fit(images).transform(0.5 * images).argmin(1).tolist()
    [0, 1, 2]
    """

    manifold_: RealArray  # (stored, samples, components)
    angles_: FloatArray | None  # (stored, samples), in degrees
    _image_size = 32

    def __init__(self, components: int = 20, *, robust: bool = False, random_state: int = 0) -> None:
        self.components, self.robust, self.random_state = components, robust, random_state

    def describe(self, image: Image) -> RealArray:
        """Return the principal-component coefficients of `image`."""
        pixels = _normalize_pixels(image)
        return self._fit_robust_coefficients(pixels) if self.robust else self.axes_ @ (pixels - self.mean_)

    def transform(self, X: ImageBatch) -> FloatArray:
        """Return the distances (images, stored) of `X` from each stored view's segment of the manifold."""
        return self._find_nearest_samples(X)[0]

    def pose(self, X: ImageBatch) -> FloatArray:
        """Estimate turntable angles from the nearest point on any object's manifold.

        Parameters
        ----------
        X : array_like, list of array_like or Images
            The target images.

        Returns
        -------
        ndarray of shape (images,)
            Angles in degrees, in [0, 360).
        """
        distances, samples = self._find_nearest_samples(X)
        if self.angles_ is None:
            raise ValueError(
                "pose needs stored images with labels and angles, but angles_ is None. "
                "Fit an Images record such as read_coil returns."
            )
        views = distances.argmin(1)
        return self.angles_[views, samples[np.arange(len(views)), views]] % 360

    def fit(self, X: ImageBatch, y: ArrayLike | None = None) -> Self:
        """Fit the principal components of `X` and, if it has angles, a manifold for each label in `y`."""
        super().fit(X, y)
        self.manifold_, self.angles_ = self.stored_[:, None], None
        angles, labels = getattr(X, "angles", None), resolve_labels(X, y)
        if angles is not None and np.ndim(angles) == 1 and labels is not None:
            self._interpolate_manifolds(np.asarray(angles, float) % 360, labels)
        return self

    def _fit_extractor(self, X: ImageBatch, y: ArrayLike | None) -> None:
        pixels = np.array(self._map_images(_normalize_pixels, X), float)
        max_components = validation.validate_count(self.components, "components")
        if not np.ptp(pixels, axis=0).any():
            raise ValueError(
                f"X needs two images that differ after normalization, but all {len(pixels)} are equal."
            )
        pca = PCA(min(max_components, len(pixels) - 1, pixels.shape[1]), random_state=self.random_state)
        pca.fit(pixels)
        self.mean_, self.axes_ = pca.mean_, pca.components_

    def _interpolate_manifolds(self, angles: FloatArray, labels: ArrayLike) -> None:
        """Set `manifold_` and `angles_` from a periodic spline over `angles` for each of `labels`."""
        self.manifold_, labels = np.repeat(self.manifold_, _SAMPLES_PER_VIEW, 1), np.asarray(labels)
        self.angles_ = np.zeros((len(angles), _SAMPLES_PER_VIEW))
        offsets = np.linspace(-0.5, 0.5, _SAMPLES_PER_VIEW)
        for label in np.unique(labels):
            rows = np.flatnonzero(labels == label)
            knots, knot_rows, knot_indices = np.unique(angles[rows], return_index=True, return_inverse=True)
            knots = np.append(knots, knots[0] + 360)
            spline = CubicSpline(knots, self.stored_[rows[[*knot_rows, knot_rows[0]]]], bc_type="periodic")
            intervals = np.diff(knots)
            widths = np.where(offsets < 0, intervals[knot_indices - 1, None], intervals[knot_indices, None])
            self.angles_[rows] = angles[rows, None] + offsets * widths
            self.manifold_[rows] += spline(self.angles_[rows]) - spline(angles[rows])[:, None]

    def _find_nearest_samples(self, X: ImageBatch) -> tuple[FloatArray, IndexArray]:
        """Return the distance and index (images, stored) of each segment's nearest sample to each of `X`."""
        check_is_fitted(self)
        targets, samples = self.represent(X), np.concatenate(self.manifold_)

        def search_batch(rows: slice) -> tuple[FloatArray, IndexArray]:
            distances = self.compare(targets[rows], samples).reshape(-1, *self.manifold_.shape[:2])
            return distances.min(-1), distances.argmin(-1)

        batches = split_range(len(targets), _MAX_BATCH_ELEMENTS // len(samples))
        distances, indices = zip(*map_threads(search_batch, batches), strict=True)
        return np.concatenate(distances), np.concatenate(indices)

    def _fit_robust_coefficients(self, pixels: RealArray) -> RealArray:
        """Fit `pixels` by trimmed least squares from nine initial subsets, and return the best coefficients.

        The subsets are the whole image and eight half planes. The gain is a free parameter, because an
        occluder changes the image's energy.
        """
        basis, angles, size = (
            np.vstack([self.mean_, self.axes_]).T,
            np.arange(8) * np.pi / 4,
            self._image_size,
        )
        coordinates = np.indices((size, size)).reshape(2, -1) - (size - 1) / 2
        half_planes = np.column_stack([np.cos(angles), np.sin(angles)]) @ coordinates > 0
        inliers = np.vstack([np.ones(len(pixels), bool), half_planes])
        # Pixels that are dark in every stored image fit any hypothesis, so the quantile excludes them.
        is_foreground = self.mean_ > 0.15 * self.mean_.max()
        for _ in range(_TRIMMING_ITERATIONS):
            masked_basis = basis.T * inliers[:, None]
            normal_matrices = masked_basis @ basis + 1e-4 * np.eye(basis.shape[1])
            coefficients = np.linalg.solve(normal_matrices, masked_basis @ pixels[:, None])[..., 0]
            reconstructions = coefficients @ basis.T
            errors = np.abs(reconstructions - pixels)
            inliers = errors <= np.quantile(errors[:, is_foreground], _INLIER_FRACTION, axis=1, keepdims=True)
        # Select by description length: errors are relative to the gain, and an outlier has a fixed cost.
        gains = np.linalg.norm(reconstructions, axis=1) + 1e-9
        best = np.minimum(errors / gains[:, None], 0.3 / size).sum(1).argmin()
        return self.axes_ @ (basis @ coefficients[best] / gains[best] - self.mean_)


def _normalize_pixels(image: Image) -> RealArray:
    return normalize_l2(convert_to_gray(image).ravel())
