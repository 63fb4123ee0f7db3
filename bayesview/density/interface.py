"""The interface between densities and integrators."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesview.backend.types import BoolArray, Tensor


class Space(NamedTuple):
    """The coordinates of a point: (azimuth, slant, roll) of each camera, then unbounded coordinates."""

    mirrored: bool  # Whether the density is unchanged when pi is added to every azimuth and roll.
    unbounded: int = 0  # The number of coordinates after the cameras'.

    def is_periodic(self, size: int) -> BoolArray:
        """Return which of `size` coordinates are angles."""
        return (np.arange(size) % 3 != 1) & (np.arange(size) < size - self.unbounded)


class Density(NamedTuple):
    """An unnormalized log density over poses, prior included.

    `log_density(points, data)` is elementwise: `points` is (d, ...), and each array of `data` has its own
    axes first, then axes that broadcast against those of `points`. Data that vary by draw and are shared
    by all problems are an optional third argument.
    """

    log_density: Callable[..., Tensor]
    space: Space
