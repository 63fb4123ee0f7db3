"""Priors of a target's outliers: in its noise, its size and a single point."""

import numpy as np

from bayesview.backend.types import FloatArray

EXTRA_NOISE_SPREAD = 1.5
"""The standard deviation of the logarithm of a target's extra noise."""

UNUSUAL_SIZE_VARIANCE = 1.0
"""The additional variance of the log size of a target whose size is an outlier."""

ZOOM_PROBABILITY = 0.1
"""In a population, the probability that a recording of targets has such a size."""


def compute_outlier_scales(noise: float, size: float) -> FloatArray:
    """Return the equally likely standard deviations of an outlier point, from 3 `noise` to 100 `size`."""
    return np.geomspace(3 * noise, 100 * max(size, noise), 6)
