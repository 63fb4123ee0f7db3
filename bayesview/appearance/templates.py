"""Whole-image template matching, and distances between precomputed embeddings."""

import numpy as np
from sklearn.utils import Tags

from bayesview import validation
from bayesview.appearance.base import ImageSimilarity
from bayesview.appearance.preprocessing import normalize_l2
from bayesview.appearance.types import ImageBatch, RealArray
from bayesview.backend.types import FloatArray
from bayesview.io.images import Image, Images, convert_to_gray


class Pixels(ImageSimilarity):
    """The Euclidean distance between 128 x 128 images. A grayscale image has three equal channels.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.appearance import Pixels
    >>> Pixels().fit([np.zeros((128, 128))]).transform([np.ones((128, 128))]).tolist()
    [[128.0]]
    """

    def represent(self, views: ImageBatch) -> RealArray:
        """Return the pixels (images, 128, 128, channels), with one channel if all `views` are grayscale."""
        return np.stack(np.broadcast_arrays(*self._map_images(np.atleast_3d, views)))

    def compare(self, targets: RealArray, stored: RealArray) -> FloatArray:
        """Return the distances (targets, stored), with squared differences averaged over channels."""
        shape = np.broadcast_shapes(targets.shape[1:], stored.shape[1:])
        targets, stored = (np.broadcast_to(pixels, (len(pixels), *shape)) for pixels in (targets, stored))
        return super().compare(targets, stored) / np.sqrt(shape[-1])


class Correlation(ImageSimilarity):
    """sqrt(2 - 2 r), for the normalized correlation r of intensities. It is invariant to gain and offset.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.appearance import Correlation
    >>> image = np.tri(64)
    >>> Correlation().fit([image]).transform([0.5 * image + 0.2, 1 - image]).round(3).tolist()
    [[0.0], [2.0]]
    """

    _image_size = 64

    def describe(self, image: Image) -> RealArray:
        """Return the intensities of `image`, with zero mean and unit norm."""
        return normalize_l2(convert_to_gray(image) - convert_to_gray(image).mean())


class Embedded(ImageSimilarity):
    """The Euclidean distance between precomputed embeddings, such as a network's, scaled to unit norm.

    Views are an array (images, features), or an `Images` record with `embeddings`.

    Examples
    --------
    >>> from bayesview.appearance import Embedded
    >>> Embedded().fit([[1, 0], [0, 1]]).transform([[5, 0]]).round(3).tolist()
    [[0.0, 1.414]]
    """

    def represent(self, views: ImageBatch) -> RealArray:
        """Return the embeddings of `views`, scaled to unit norm."""
        embeddings = views.embeddings if isinstance(views, Images) else views
        if isinstance(views, Images) and embeddings is None:
            raise ValueError(f"{views!r} has no embeddings. Add an embeddings.npz to the image directory.")
        vectors = validation.validate_numbers(embeddings, "embeddings")
        if vectors.ndim != 2 or not vectors.size:
            raise ValueError(f"embeddings must have shape (images, length), not {vectors.shape}.")
        if len(invalid_rows := np.flatnonzero(~np.isfinite(vectors).all(1))):
            raise ValueError(f"embeddings must be finite, but embeddings[{invalid_rows[0]}] is not.")
        return normalize_l2(vectors / (np.abs(vectors).max(1, keepdims=True) + 1e-300), 1)

    def compare(self, targets: RealArray, stored: RealArray) -> FloatArray:
        """Return the Euclidean distances (targets, stored)."""
        if targets.shape[1] != stored.shape[1]:
            raise ValueError(
                f"Embeddings have length {targets.shape[1]} in targets, but {stored.shape[1]} in stored."
            )
        return super().compare(targets, stored)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = True, False
        return tags

    def _are_images(self, views: object) -> bool:
        return False
