"""The ideal observer of grayscale images."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from bayesview import validation
from bayesview.backend.types import FloatArray
from bayesview.inference.estimate import AccuracyMode, Estimate
from bayesview.observers.base import Observer, compute_log_prior
from bayesview.observers.parameter_types import Priors


class PixelObserver(Observer):
    """The ideal observer if a target is a stored image plus Gaussian pixel noise, after Tjan and Legge.

    If the stored images have random poses, the mean over them is a Monte Carlo integral over pose.

    Parameters
    ----------
    noise
        The standard deviation of each pixel of a target.
    priors
        The prior of each object: None for equal, a mapping by label, or weights in sorted order.

    Attributes
    ----------
    images_
        (n, height, width): the stored images.
    classes_
        The objects' labels, sorted.

    Examples
    --------
    >>> import numpy as np
    >>> import bayesview as bv
    >>> images = np.array([np.eye(3), 1 - np.eye(3)])
    >>> bv.PixelObserver(0.5).fit(images, ["a", "b"]).predict(images[1:] + 0.2).tolist()
    ['b']
    """

    def __init__(self, noise: float, *, priors: Priors = None) -> None:
        self.noise, self.priors = noise, priors

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Store noiseless images.

        Parameters
        ----------
        X
            (n, height, width): the images.
        y
            (n,): the object of each image.

        Returns
        -------
        PixelObserver
            This observer.
        """
        validation.validate_positive(self.noise, "noise")
        images = _validate_images(X, None).copy()
        classes, class_indices = np.unique(validation.validate_labels(y, len(images)), return_inverse=True)
        self.log_prior_ = compute_log_prior(self.priors, classes)
        self.images_, self._class_indices, self.classes_ = images, class_indices, classes
        self.n_features_in_ = images.shape[1]
        return self

    def _estimate_likelihoods(self, X: ArrayLike, mode: AccuracyMode) -> Estimate:
        mean_image = self.images_.mean(0)
        targets, stored = (
            ((images - mean_image) / self.noise).reshape(len(images), -1)
            for images in (_validate_images(X, mean_image.shape), self.images_)
        )
        # The log likelihood of each stored image, relative to that of the mean image.
        log_ratios = targets @ stored.T - (stored**2).sum(1) / 2
        masks = (self._class_indices == index for index in range(len(self.classes_)))
        log_sums = np.stack([logsumexp(log_ratios[:, mask], axis=1) for mask in masks], 1)
        log_baseline = -(targets**2 + np.log(2 * np.pi * self.noise**2)).sum(1) / 2
        value = log_sums - np.log(np.bincount(self._class_indices)) + log_baseline[:, None]
        return Estimate.from_closed_form(value)


def _validate_images(X: ArrayLike, image_shape: tuple[int, ...] | None) -> FloatArray:
    """Return `X` as finite images (n, height, width), of `image_shape` unless that is None."""
    images = validation.validate_numbers(X, "images")
    if images.ndim != 3 or not images.size or image_shape not in (None, images.shape[1:]):
        raise ValueError(
            f"images must have shape (n, {', '.join(map(str, image_shape or ('height', 'width')))}), "
            f"not {images.shape}."
        )
    if not (is_finite := np.isfinite(images)).all():
        raise ValueError(f"images must be finite, but {(~is_finite).sum()} pixels are NaN or infinite.")
    return images
