"""The standard form of complete views in the isotropic world.

    standard view = C round(roll(V - centroid) / noise),    gain = scale / noise,
    log p(V) = log p(standard view) - 2 (rows of C) log(noise)

The rows of C are orthonormal contrasts. The evidence does not depend on a view's position or roll, on the
order of the views, or on the unit of length. The standard form removes all four and rounds far below the
noise, so that equivalent inputs become the same bits and get the same Monte Carlo error.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bayesview.backend.batching import split_range_evenly
from bayesview.backend.types import FloatArray, IndexArray, Tensor
from bayesview.geometry.points import center_points, compute_contrasts, normalize_roll
from bayesview.inference import tuning
from bayesview.world import World


def round_to_grid(points: FloatArray) -> FloatArray:
    """Round `points`, in units of the noise, to multiples of `STANDARD_GRID`."""
    return np.round(points / tuning.STANDARD_GRID) * tuning.STANDARD_GRID


def round_mantissa(ratios: Tensor) -> FloatArray:
    """Round dimensionless `ratios` of any magnitude to `STANDARD_MANTISSA_BITS` bits."""
    mantissa, exponent = np.frexp(ratios)
    bits = tuning.STANDARD_MANTISSA_BITS
    return np.ldexp(np.round(mantissa * 2**bits), exponent - bits)


class Units(NamedTuple):
    """The conversion of one kind of view, stored or target, to standard form."""

    noise: float
    known_position: bool

    @classmethod
    def from_target_noise(cls, world: World) -> "Units":
        """Return the units of the targets of `world`."""
        return cls(world.require("noise"), world.known_position)

    @classmethod
    def from_stored_noise(cls, world: World) -> "Units":
        """Return the units of the stored views of `world`. A `stored_noise` of 0 becomes a negligible one."""
        noise, scale = world.require("noise"), world.require("scale")
        floor = max(tuning.STANDARD_MIN_NOISE_RATIO * noise, tuning.STANDARD_MIN_NOISE_TO_SCALE * scale)
        return cls(world.require("stored_noise") or min(noise, floor), world.known_position)

    def compute_gain(self, scale: float) -> float:
        """Return `scale` in units of the noise."""
        return float(round_mantissa(scale / self.noise))

    def center_and_scale(self, points: FloatArray) -> FloatArray:
        """Return `points` (..., points, axes) in units of the noise, centered unless `known_position`."""
        return (points if self.known_position else center_points(points)) / self.noise

    def standardize_points(self, views: FloatArray) -> FloatArray:
        """Return `views` (..., points, 2) in standard form, before the contrasts are taken."""
        return round_to_grid(normalize_roll(self.center_and_scale(views)))

    def compute_contrasts(self, points: FloatArray) -> FloatArray:
        """Return the contrasts (..., rows, axes) of `points` (..., points, axes)."""
        return points if self.known_position else compute_contrasts(points)

    def standardize(self, views: FloatArray) -> FloatArray:
        """Return the standard form (..., rows, 2) of `views` (..., points, 2)."""
        return self.compute_contrasts(self.standardize_points(views))

    def standardize_set(self, views: FloatArray) -> FloatArray:
        """Return the standard form of each object's `views` (..., views, points, 2), sorted by norm."""
        points = self.standardize_points(views)
        order = np.lexsort((np.abs(points).sum((-2, -1)), (points**2).sum((-2, -1))))
        return self.compute_contrasts(np.take_along_axis(points, order[..., None, None], -3))

    def compute_log_volume(self, num_points: int) -> float:
        """Return the log Jacobian from standard to user units, for one view of `num_points`."""
        return float(-2 * (num_points - (not self.known_position)) * np.log(self.noise))


def stack_by_count(
    objects: Sequence[FloatArray], max_size: int, max_views: float = np.inf
) -> Iterator[tuple[IndexArray, FloatArray]]:
    """Yield the indices and stacked views of up to `max_size` `objects` that have equal numbers of views.

    An object with more than `max_views` views is a stack of its own, which balances the threads' loads.
    """
    counts = np.array([len(views) for views in objects])
    for count in np.unique(counts):
        index = np.flatnonzero(counts == count)
        for part in split_range_evenly(len(index), max_size if count <= max_views else 1):
            yield index[part], np.stack([objects[i] for i in index[part]])
