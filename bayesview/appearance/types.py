"""Type aliases for images and their features."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayesview.io.images import Images

RealArray: TypeAlias = NDArray[np.floating]
"""Float32 or float64."""

ComplexArray: TypeAlias = NDArray[np.complexfloating]

ImageBatch: TypeAlias = Images | ArrayLike | Sequence[ArrayLike]
"""A stack of images, a list of images of any sizes, or an `Images` record."""
