"""The HMAX model: alternating layers of template matching and max pooling."""

import numpy as np
from numpy.typing import ArrayLike

from bayesview import validation
from bayesview.appearance.base import ImageSimilarity
from bayesview.appearance.patches import extract_patches, sample_patches
from bayesview.appearance.preprocessing import normalize_exposure, normalize_l2
from bayesview.appearance.types import ImageBatch, RealArray
from bayesview.io.extras import cv2
from bayesview.io.images import Image, convert_images, convert_to_gray, resize_image

_PATCH_SIZES = (3, 5, 7)  # In C1 units.


class HMAX(ImageSimilarity):
    """C2 responses of Riesenhuber and Poggio's HMAX, with Serre's sampled patches.

    S1 applies Gabor filters at 4 orientations and 8 scales. C1 pools them over neighboring positions and
    pairs of scales. S2 has Gaussian units tuned to patches of C1, and C2 pools each over all positions and
    scales. A `KernelDensityObserver` supplies the view-tuned units.

    Parameters
    ----------
    patches : int
        Number of S2 patches, rounded up to a multiple of 3.
    random_state : int
        Seed for sampling the patches from the stored images.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.appearance import HMAX
    >>> HMAX(patches=6).fit([np.tri(32), np.eye(32)]).stored_.shape
    (2, 6)
    """

    def __init__(self, patches: int = 600, *, random_state: int = 0) -> None:
        self.patches, self.random_state = patches, random_state

    def describe(self, image: Image) -> RealArray:
        """Return the C2 response of `image` to each patch."""
        bands, responses = _compute_c1_bands(image), []
        for size, patches in zip(_PATCH_SIZES, self.patches_, strict=True):
            windows = np.concatenate([extract_patches(band, size) for band in bands])
            cross_terms = (windows**2).sum(1)[:, None] - 2 * windows @ patches.T
            min_squared_distances = cross_terms.min(0) + (patches**2).sum(1)
            responses.append(np.exp(-min_squared_distances / (0.2 * size**2)))
        return np.concatenate(responses)

    def _fit_extractor(self, X: ImageBatch, y: ArrayLike | None) -> None:
        images, rng = convert_images(X), np.random.default_rng(self.random_state)
        count_per_size = -(-validation.validate_count(self.patches, "patches") // len(_PATCH_SIZES))
        selected = [images[index] for index in rng.permutation(len(images))[:count_per_size]]
        bands = [band for bands in self._map_images(_compute_c1_bands, selected) for band in bands]
        self.patches_ = [sample_patches(bands, size, count_per_size, rng) for size in _PATCH_SIZES]


def _compute_c1_bands(image: Image) -> list[RealArray]:
    """Return the four C1 scale bands of `image`, each (rows, columns, orientations)."""
    kernels = [cv2.getGaborKernel((7, 7), 1.8, index * np.pi / 4, 4.5, 0.5, 0) for index in range(4)]
    kernels = [normalize_l2(kernel - kernel.mean()) for kernel in kernels]
    luma, bands = convert_to_gray(normalize_exposure(image)), []
    for band_size in (112, 80, 56, 40):
        pooled = []
        for size in (band_size, round(band_size / 1.19)):
            level = resize_image(luma, size, size)
            s1 = np.dstack([np.abs(cv2.filter2D(level, -1, kernel)) for kernel in kernels])
            pooled.append(cv2.resize(cv2.dilate(s1, np.ones((7, 7))), (band_size // 4, band_size // 4)))
        bands.append(np.sqrt(np.maximum(*pooled)))
    return bands
