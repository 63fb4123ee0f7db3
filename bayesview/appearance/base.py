"""The base class of similarities between images."""

from collections.abc import Callable
from typing import Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import euclidean_distances

from bayesview import validation
from bayesview.appearance.preprocessing import resize_to_square
from bayesview.appearance.types import ImageBatch, RealArray
from bayesview.backend.threads import map_threads
from bayesview.backend.types import FloatArray
from bayesview.io.images import Image, Images, argsort_images, convert_images
from bayesview.similarity import Similarity

T = TypeVar("T")


class ImageSimilarity(Similarity):
    """The base class of similarities between images of any size and dtype.

    A subclass defines `describe`, and overrides `compare` unless the distance between its features is
    Euclidean.

    Attributes
    ----------
    stored_ : ndarray of shape (stored, ...)
        The features of the stored images.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.appearance import ImageSimilarity
    >>> class MeanIntensity(ImageSimilarity):
    ...     def describe(self, image):
    ...         return image.mean()
    >>> MeanIntensity().fit([np.zeros((8, 8))]).transform([np.ones((8, 8))]).tolist()
    [[1.0]]
    """

    _image_size = 128  # Side of the square that `describe` receives, in pixels.

    def describe(self, image: Image) -> RealArray:
        """Compute the features of one image.

        Parameters
        ----------
        image : ndarray of shape (size, size) or (size, size, 3)
            A square float32 image with values in [0, 1].

        Returns
        -------
        ndarray
            Features, of the same shape for every image.
        """
        raise NotImplementedError

    def represent(self, views: ImageBatch) -> RealArray:
        """Return the float32 features (images, ...) of `views`."""
        return np.stack(self._map_images(self.describe, views)).astype(np.float32)

    def compare(self, targets: RealArray, stored: RealArray) -> FloatArray:
        """Return the Euclidean distances (targets, stored) between two results of `represent`."""
        targets, stored = (np.reshape(features, (len(features), -1)) for features in (targets, stored))
        mean = stored.mean(0, dtype=float)  # Centering avoids cancellation in the expanded squares.
        return euclidean_distances(targets - mean, stored - mean)

    def fit(self, X: ImageBatch, y: ArrayLike | None = None) -> Self:
        """Fit the feature extractor, if it has parameters, and store the features of `X`.

        Parameters
        ----------
        X : array_like, list of array_like or Images
            The images to store.
        y : array_like of shape (images,), optional
            The object in each image. The default is the `labels` of an `Images` record.

        Returns
        -------
        self
        """
        if type(self)._fit_extractor is not ImageSimilarity._fit_extractor:
            # Extractors sample images by index, so they get them in an order that depends only on content.
            images, labels = convert_images(X), resolve_labels(X, y)
            order = argsort_images(images)
            self._fit_extractor(
                X[order] if isinstance(X, Images) else [images[index] for index in order],
                None if labels is None else validation.validate_labels(labels, len(images))[order],
            )
        return super().fit(X, y)

    def fit_transform(self, X: ImageBatch, y: ArrayLike | None = None, **_: object) -> FloatArray:
        """Call `fit(X, y)`, and return the pairwise distances (images, images) within `X`."""
        return self.fit(X, y).compare(self.stored_, self.stored_)

    def _are_images(self, views: object) -> bool:
        return True

    def _fit_extractor(self, X: ImageBatch, y: ArrayLike | None) -> None:
        """Estimate from `X` and `y` any parameters that `describe` needs."""

    def _map_images(self, function: Callable[[Image], T], views: ImageBatch) -> list[T]:
        """Apply `function` to each of `views`, resized to `_image_size`, on a thread pool."""
        return map_threads(
            lambda image: function(resize_to_square(image, self._image_size)),
            convert_images(views),
            "Describing",
        )


def resolve_labels(X: ImageBatch, y: ArrayLike | None) -> ArrayLike | None:
    """Return `y`, or else the labels of the record `X`, or else None."""
    return getattr(X, "labels", None) if y is None else y
