"""Gaussian priors over shapes."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from bayesview import validation
from bayesview.backend.types import BoolArray, FloatArray
from bayesview.data.views import get_point_names

MAX_MODES = 10
"""The maximum number of learned modes. Each adds to the cost of every integral."""

_VARIANCE_PSEUDOCOUNT = 6  # The weight, in coordinates, of the pooled variance in each point's variance.
_PROCRUSTES_ITERATIONS = 10
_FACTOR_ITERATIONS = 4
# A shape is an outlier if its residual exceeds the median by this factor times (shapes / 20) ** (1 / 4),
# since one shape has less influence in a larger sample. Among 20, it would almost double the variance.
_MAX_RESIDUAL_RATIO = 4.0
_MAX_OUTLIER_FRACTION = 0.15  # More outliers than this are a subpopulation.
_MAX_SIZE_GAP = 6.0  # Between shapes that are adjacent in size. Metric units differ by 10 or more.


@dataclass(frozen=True, eq=False, repr=False)
class ShapePrior:
    """A Gaussian over shapes: `mean + sum(z[a] * modes[a]) + sqrt(variance) * N(0, I)`, with z ~ N(0, I).

    Parameters
    ----------
    mean : array_like, shape (k, 3)
        The mean shape.
    variance : float or array_like, shape (k,)
        The variance of each coordinate of a point, excluding the modes.
    modes : array_like, shape (q, k, 3), optional
        The modes of correlated variation. By default the points are independent.
    points : tuple of str, optional
        The name of each point. An observer matches them to the names of its stored views, and reorders
        the world's `point_noise` along with them.

    Attributes
    ----------
    mean, variance, modes : ndarray, shapes (k, 3), (k,) and (q, k, 3)
        The parameters, as read-only arrays.

    Examples
    --------
    >>> import numpy as np
    >>> import bayesview as bv
    >>> bv.ShapePrior(np.zeros((4, 3)), 0.25)
    <ShapePrior of 4 points: no mean, spread 0.5, 0 modes>
    """

    mean: FloatArray
    variance: FloatArray
    modes: FloatArray = None  # type: ignore[assignment]
    points: tuple[str, ...] | None = None

    if TYPE_CHECKING:

        def __init__(
            self,
            mean: ArrayLike,
            variance: ArrayLike,
            modes: ArrayLike | None = None,
            points: Sequence[str] | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        mean = validation.validate_numbers(self.mean, "mean")
        variance = validation.validate_numbers(self.variance, "variance")
        if mean.ndim != 2 or mean.shape[1] != 3:
            raise ValueError(f"mean must have shape (points, 3), not {mean.shape}.")
        modes = np.empty((0, *mean.shape)) if self.modes is None else self.modes
        modes = validation.validate_numbers(modes, "modes")
        if variance.shape not in ((), (len(mean),)):
            raise ValueError(f"variance must be a scalar or have shape ({len(mean)},), not {variance.shape}.")
        if not (variance > 0).all():
            raise ValueError(f"variance must be above zero, but its minimum is {variance.min()}.")
        if modes.shape[1:] != mean.shape:
            raise ValueError(f"modes must have shape (modes, {len(mean)}, 3), not {modes.shape}.")
        if self.points is not None:
            object.__setattr__(self, "points", tuple(self.points))
            if not len(self.points) == len(set(self.points)) == len(mean):
                raise ValueError(f"points must be {len(mean)} distinct names, not {self.points}.")
        arrays = {"mean": mean, "variance": np.broadcast_to(variance, len(mean)), "modes": modes}
        for name, array in arrays.items():
            _check_finite(array, name)
            object.__setattr__(self, name, np.array(array))
            getattr(self, name).flags.writeable = False

    @classmethod
    def from_covariance(cls, covariance: ArrayLike, mean: ArrayLike | None = None) -> Self:
        """Build the prior that has a given covariance matrix.

        Parameters
        ----------
        covariance : array_like, shape (k, k) or (3k, 3k)
            The covariance between points, shared by the three axes, or that of `shape.ravel()`.
        mean : array_like, shape (k, 3), optional
            The mean shape. By default it is zero, and `covariance` is interpreted as (k, k).

        Returns
        -------
        ShapePrior
            Its variance is the smallest eigenvalue, and its modes hold the remainder.

        Examples
        --------
        >>> import numpy as np
        >>> import bayesview as bv
        >>> steps = np.arange(1, 5)
        >>> bv.ShapePrior.from_covariance(np.minimum.outer(steps, steps)).modes.shape
        (9, 4, 3)
        """
        matrix = validation.validate_numbers(covariance, "covariance")
        mean = np.zeros((len(np.atleast_1d(matrix)), 3)) if mean is None else mean
        mean_shape = validation.validate_numbers(mean, "mean")
        point_count = len(mean_shape)
        if matrix.shape not in ((point_count,) * 2, (mean_shape.size,) * 2):
            raise ValueError(
                f"covariance must be a square matrix of size {point_count} or {mean_shape.size}, "
                f"but has shape {matrix.shape}."
            )
        _check_finite(matrix, "covariance")
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
        smallest, largest = eigenvalues[[0, -1]]
        if not np.allclose(matrix, matrix.T, atol=1e-9 * abs(largest)):
            asymmetry = np.abs(matrix - matrix.T).max()
            raise ValueError(
                f"covariance must be symmetric, but differs from its transpose by {asymmetry:g}."
            )
        if smallest <= -1e-9 * largest:
            raise ValueError(
                f"covariance must be nonzero with no negative eigenvalue, but its smallest is {smallest:g}."
            )
        variance = max(smallest, 1e-8 * largest)
        is_mode = eigenvalues - variance > 1e-10 * largest
        loadings = eigenvectors[:, is_mode] * np.sqrt(eigenvalues[is_mode] - variance)
        return cls(mean_shape, variance, _convert_to_modes(loadings, point_count))

    @classmethod
    def from_shapes(cls, shapes: ArrayLike) -> Self:
        """Estimate the prior from example shapes.

        Parameters
        ----------
        shapes : array_like, shape (n, k, 3)
            The examples, with NaN for a missing point. They are aligned in position and orientation
            first, but not in size. A few that differ from the median shape by far more than the others do,
            as in another unit or with a placeholder for a point, are left out with a warning.

        Returns
        -------
        ShapePrior
            The factor analysis of the aligned shapes.

        Examples
        --------
        >>> import numpy as np
        >>> import bayesview as bv
        >>> rng = np.random.default_rng(0)
        >>> shapes = rng.normal(size=(5, 3)) + 0.1 * rng.normal(size=(20, 5, 3))
        >>> bv.ShapePrior.from_shapes(shapes).mean.shape
        (5, 3)
        """
        points = validation.validate_points(shapes, "shapes", 3, allow_missing=True)
        is_present = _validate_presence(points)
        if (is_outlier := _find_outliers(points, is_present)).any():
            names = np.asarray(getattr(shapes, "ids", range(len(points))))[is_outlier].tolist()
            warnings.warn(
                f"The shapes {names} are outliers, and are left out of the prior. Check their unit, the "
                "order of their points, and any placeholder for a missing point.",
                stacklevel=2,
            )
            points = points[~is_outlier]
            is_present = _validate_presence(points)
        shape_counts = is_present.sum(0)
        aligned, mean = _align_shapes(points, is_present)
        # The factor gives the predictive variance of a new shape, which includes the error of the mean.
        deviations = (
            is_present * (aligned - mean) * np.sqrt((shape_counts + 1) / shape_counts / (shape_counts - 1))
        )
        deviations = deviations.reshape(len(points), -1)
        if not (deviations**2).sum() > 1e-20 * (mean**2).sum():
            raise ValueError(
                f"All {len(points)} shapes are the same after alignment, so they have no variance."
            )
        prior = cls.from_moments(mean - mean.mean(0), deviations.T @ deviations, len(points) - 1)
        return replace(prior, points=get_point_names(shapes))

    @classmethod
    def from_moments(
        cls, mean: FloatArray, covariance: FloatArray, sample_count: float, min_variance: float = 0.0
    ) -> Self:
        """Fit a factor model to a sample `covariance`, (k, k) or (3k, 3k), of `sample_count` examples.

        Modes above the Marchenko-Pastur edge are kept, and shrunk as in Donoho, Gavish and Johnstone
        (2018). The variance of each point is at least `min_variance`.
        """
        rows_per_point, aspect_ratio = len(covariance) // len(mean), len(covariance) / sample_count
        max_rank = MAX_MODES * rows_per_point // 3

        def estimate_residual_variance(loadings: FloatArray) -> FloatArray:
            residual = (covariance.diagonal() - (loadings**2).sum(1)).reshape(-1, rows_per_point).mean(1)
            total = residual * sample_count * rows_per_point + _VARIANCE_PSEUDOCOUNT * residual.mean()
            return np.maximum(total / (sample_count * rows_per_point + _VARIANCE_PSEUDOCOUNT), min_variance)

        loadings = covariance[:, :0]
        for _ in range(_FACTOR_ITERATIONS):
            residual_std = np.repeat(np.sqrt(estimate_residual_variance(loadings)), rows_per_point)[:, None]
            eigenvalues, eigenvectors = (
                array[..., -max_rank:] for array in np.linalg.eigh(covariance / residual_std / residual_std.T)
            )
            is_mode = eigenvalues > 1.1 * (1 + np.sqrt(aspect_ratio)) ** 2
            # The population eigenvalue, 1 + spike, is the larger root of a quadratic.
            root_midpoint = (eigenvalues[is_mode] + 1 - aspect_ratio) / 2
            spike = root_midpoint + np.sqrt(root_midpoint**2 - eigenvalues[is_mode]) - 1
            shrunk_std = np.sqrt((spike**2 - aspect_ratio) / (spike + aspect_ratio))
            loadings = residual_std * eigenvectors[:, is_mode] * shrunk_std
        return cls(mean, estimate_residual_variance(loadings), _convert_to_modes(loadings, len(mean)))

    @property
    def covariance(self) -> FloatArray:
        """The covariance (3k, 3k) of `shape.ravel()`."""
        modes = self.modes.reshape(-1, self.mean.size)
        return np.diag(np.repeat(self.variance, 3)) + modes.T @ modes

    @cached_property
    def is_isotropic(self) -> bool:
        """Whether the prior is invariant under rotations."""
        if self.mean.any() or not len(self.modes):
            return not self.mean.any()
        covariance = self.covariance
        return np.allclose(covariance, np.kron(covariance[::3, ::3], np.eye(3)), 0, 1e-9 * covariance.max())

    @property
    def spread(self) -> float:
        """The root mean square deviation of a coordinate from the mean shape."""
        return float(np.sqrt(self.variance.mean() + (self.modes**2).sum() / self.mean.size))

    @property
    def size(self) -> float:
        """The root mean square deviation of a coordinate from the centroid of the mean shape."""
        return float(np.sqrt(self.mean.var(0).mean() + self.spread**2))

    def _get_hash_key(self) -> tuple[object, ...]:
        return self.mean.tobytes(), self.variance.tobytes(), self.modes.tobytes(), self.points

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShapePrior) and self._get_hash_key() == other._get_hash_key()

    def __hash__(self) -> int:
        return hash(self._get_hash_key())

    def __repr__(self) -> str:
        mean = f"a mean of size {np.sqrt(self.mean.var(0).mean()):.3g}" if self.mean.any() else "no mean"
        variation = f"spread {self.spread:.3g}, {len(self.modes)} modes"
        return f"<ShapePrior of {len(self.mean)} points: {mean}, {variation}>"


def _check_finite(array: FloatArray, name: str) -> None:
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but contains {array[~np.isfinite(array)][0]}.")


def _validate_presence(shapes: FloatArray) -> BoolArray:
    """Return the mask (n, k, 1) of the points that `shapes` have, which must suffice to align them."""
    is_present = np.asarray(~np.isnan(shapes).any(-1, keepdims=True))
    shape_count, point_count = is_present.sum(0).min(), is_present.sum(1).min()
    if shape_count < 3 or point_count < 3:
        raise ValueError(
            "shapes must have each point in at least 3 shapes, and at least 3 points in each shape, "
            f"but the minimum counts are {shape_count} and {point_count}."
        )
    return is_present


def _find_outliers(shapes: FloatArray, is_present: BoolArray) -> BoolArray:
    """Return the mask of the few `shapes` (n, k, 3) that would dominate the variance."""
    aligned, median = _align_shapes(shapes, is_present, use_median=True)
    residuals = np.sqrt((is_present * (aligned - median) ** 2).sum((1, 2)) / is_present.sum((1, 2)))
    typical_residual = max(np.median(residuals), 1e-9 * median.std())
    is_outlier = residuals > _MAX_RESIDUAL_RATIO * max(len(shapes) / 20, 1) ** 0.25 * typical_residual
    is_outlier &= len(shapes) > 3 and is_outlier.sum() <= max(_MAX_OUTLIER_FRACTION * len(shapes), 1)
    sizes = np.sqrt(np.nanvar(shapes, 1).sum(1))
    rows = np.flatnonzero(~is_outlier)[np.argsort(sizes[~is_outlier])]
    for smaller, larger in pairwise(rows):
        if sizes[larger] > _MAX_SIZE_GAP * sizes[smaller]:
            raise ValueError(
                f"shapes[{larger}] has size {sizes[larger]:.3g}, and the next smaller, shapes[{smaller}], "
                f"{sizes[smaller]:.3g}. Give all shapes in one unit, with NaN for a missing point."
            )
    return is_outlier


def _align_shapes(
    shapes: FloatArray, is_present: BoolArray, use_median: bool = False
) -> tuple[FloatArray, FloatArray]:
    """Return `shapes` (n, k, 3) aligned by generalized Procrustes analysis, and their mean or median."""
    shapes = np.where(is_present, shapes, 0)
    shapes = is_present * (shapes - shapes.sum(1, keepdims=True) / is_present.sum(1, keepdims=True))
    reference_index = is_present.sum((1, 2)).argmax()
    mean, is_shared = shapes[reference_index], is_present & is_present[reference_index]
    average = np.nanmedian if use_median else np.nanmean
    for _ in range(_PROCRUSTES_ITERATIONS):
        centroids, mean_centroids = (
            (points * is_shared).sum(1, keepdims=True) / np.maximum(is_shared.sum(1, keepdims=True), 1)
            for points in (shapes, mean)
        )
        # Reflections are allowed, because orthographic views do not distinguish mirror images.
        left, _, right = np.linalg.svd((is_shared * (shapes - centroids)).mT @ (mean - mean_centroids))
        shapes = (shapes - centroids) @ left @ right + mean_centroids
        mean, is_shared = average(np.where(is_present, shapes, np.nan), 0), is_present
    return shapes, mean


def _convert_to_modes(loadings: FloatArray, point_count: int) -> FloatArray:
    """Return modes (q, k, 3) from the columns of `loadings`. A column of length k gives one mode per axis."""
    columns = np.kron(loadings, np.eye(3)) if len(loadings) == point_count else loadings
    return np.asarray(columns, float).T.reshape(-1, point_count, 3)
