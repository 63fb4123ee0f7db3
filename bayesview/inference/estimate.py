"""The results of integrals, and the criteria that stop work on them.

An integrator returns a `LogIntegral`, log Z with its standard error. A scorer returns an `Estimate`, which
adds the method that produced each value, and whether that value can be relied on.
"""

from enum import IntEnum
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from bayesview.backend.types import BoolArray, FloatArray, Tensor
from bayesview.geometry.algebra import get_namespace
from bayesview.inference import tuning

CodeArray: TypeAlias = NDArray[np.int8]

ROUNDING = 1e-15
"""The float64 rounding error of a log density, relative to the sum of its squared terms."""


class LogIntegral(NamedTuple):
    """Logarithms of integrals, in nats, and their standard errors."""

    value: Tensor
    error: Tensor

    @classmethod
    def create_empty(cls, shape: int | tuple[int, ...]) -> "LogIntegral":
        """Return placeholders of the given `shape`: values of -inf with infinite errors."""
        return cls(np.full(shape, -np.inf), np.full(shape, np.inf))


class Method(IntEnum):
    """The algorithm that produced a value."""

    NONE = 0
    CLOSED_FORM = 1
    BOUND = 2  # An upper bound excluded the pair.
    LAPLACE = 3  # The Gaussian approximation at the modes, without sampling.
    SPHERE = 4  # Quadrature over the target's viewing direction.
    SINGLE_MODE = 5  # Importance sampling over all poses, at their only mode.
    POSE_TABLE = 6  # An average over stored draws from the posterior of the stored views' poses.
    MIXTURE = 7  # Adaptive importance sampling over poses, from a mixture at the modes.
    SHAPE_SPACE = 8  # Sampling over shapes, with each pose integrated by quadrature.
    SMC = 9  # Tempered sequential Monte Carlo over all latent variables.


class Status(IntEnum):
    """How far a value can be relied on. A sum has the highest status of its terms."""

    NOT_COMPUTED = 0  # The value is -inf, and the error is infinite.
    NEGLIGIBLE = 1  # The value is too small to affect the result, and may be only approximate.
    CONVERGED = 2  # The error meets the tolerance that was requested for this value.
    NOT_CONVERGED = 3  # The budget ran out first.


class Estimate(NamedTuple):
    """Log likelihoods or log evidences, as four arrays of one shape."""

    value: FloatArray  # In nats.
    error: FloatArray  # The standard error. It is infinite where it is unknown.
    method: CodeArray  # Members of `Method`.
    status: CodeArray  # Members of `Status`.

    @classmethod
    def create_empty(cls, shape: int | tuple[int, ...], method: Method = Method.NONE) -> "Estimate":
        """Return estimates of the given `shape` with the status `NOT_COMPUTED`."""
        return cls(
            *LogIntegral.create_empty(shape), np.full(shape, method, np.int8), np.zeros(shape, np.int8)
        )

    @classmethod
    def from_closed_form(cls, value: FloatArray) -> "Estimate":
        """Return the exact `value` as an estimate."""
        codes = (np.full(value.shape, code, np.int8) for code in (Method.CLOSED_FORM, Status.CONVERGED))
        return cls(value, np.zeros(value.shape), *codes)

    @classmethod
    def from_laplace(cls, value: FloatArray) -> "Estimate":
        """Return the Laplace approximation `value` of negligible integrals, whose error is unknown."""
        codes = (np.full(value.shape, code, np.int8) for code in (Method.LAPLACE, Status.NEGLIGIBLE))
        return cls(value, np.full(value.shape, np.inf), *codes)

    @classmethod
    def from_integral(
        cls, integral: LogIntegral, method: Method | CodeArray, criterion: "StoppingCriterion"
    ) -> "Estimate":
        """Return `integral`, computed by `method`, with the status that `criterion` gives it."""
        return cls(*integral, np.full(integral.value.shape, method, np.int8), criterion.get_status(integral))

    @property
    def integral(self) -> LogIntegral:
        """The value and the error."""
        return LogIntegral(self.value, self.error)

    def add_offset(self, offset: FloatArray | float) -> "Estimate":
        """Return the estimates with the exact `offset` added to their values."""
        return self._replace(value=self.value + offset)


def sum_estimates(terms: Estimate, axis: int, tol: float) -> Estimate:
    """Return the log of the sum of `terms` along `axis`, with the method of the largest term.

    The terms share random numbers, so their errors may add in full. A negligible term counts as an error of
    its own size. The sum is converged if its error is within `tol`, even if a small term is not.
    """
    value = logsumexp(terms.value, axis, keepdims=True)
    share = np.exp(terms.value - np.maximum(value, -1e300))
    errors = np.fmin(terms.error, np.where(terms.status < Status.CONVERGED, 1, 1e100))
    status = terms.status.max(axis)
    error = np.where(status < Status.CONVERGED, np.inf, (share * errors).sum(axis))
    status[error <= tol] = Status.CONVERGED
    method = np.take_along_axis(terms.method, terms.value.argmax(axis, keepdims=True), axis)
    return Estimate(value.squeeze(axis), error, method.squeeze(axis), status)


class AccuracyMode(IntEnum):
    """Which of a target's log likelihoods must be accurate."""

    RATIOS = 0  # Their differences, as far as they affect the posterior.
    LEADING = 1  # The values of those with a large posterior probability.
    ALL = 2


class StoppingCriterion(NamedTuple):
    """When the work on each integral stops. Both fields have one entry per integral."""

    tol: FloatArray  # The largest acceptable standard error.
    prune_threshold: FloatArray  # An integral well below this log value needs no accuracy.

    @classmethod
    def from_tol(cls, tol: float, count: int) -> "StoppingCriterion":
        """Return the tolerance `tol` for `count` integrals, with no prune threshold."""
        return cls(np.full(count, float(tol)), np.full(count, -np.inf))

    def derive_joint(self, stored: LogIntegral) -> "StoppingCriterion":
        """Return the criterion of log P(T, V) whose difference from `stored` log P(T) must meet this."""
        stored_error = np.minimum(stored.error, tuning.MAX_STORED_SHARE * self.tol)
        return StoppingCriterion(np.sqrt(self.tol**2 - stored_error**2), self.prune_threshold + stored.value)

    def is_within_tol(self, estimate: LogIntegral | Estimate) -> BoolArray:
        """Return which errors meet the tolerance, allowing for its rounding to float32."""
        return estimate.error <= self.tol * (1 + 1e-6)

    def get_status(self, estimate: LogIntegral | Estimate) -> CodeArray:
        """Return the `Status` of each computed `estimate`."""
        status = np.full(estimate.error.shape, Status.CONVERGED, np.int8)
        if (exceeds_tol := ~self.is_within_tol(estimate)).any():
            status[exceeds_tol] = Status.NEGLIGIBLE
            status[exceeds_tol & self.is_unmet_by(estimate)] = Status.NOT_CONVERGED
        return status

    def is_unmet_by(self, estimate: LogIntegral | Estimate) -> BoolArray:
        """Return which estimates need more work."""
        return ~(estimate.error <= self.tol) & ~(compute_upper_bound(estimate) < self.prune_threshold)


def compute_upper_bound(estimate: LogIntegral | Estimate) -> FloatArray:
    """Return a value that each true integral is safely below, or +inf, on the host or in a kernel."""
    value, error = estimate[:2]
    bound = value + tuning.PRUNE_ERROR_FACTOR * error.clip(0, 1) ** 2
    return get_namespace(value).where(error < tuning.PRUNE_MAX_ERROR, bound, np.inf)


class PoseDraws(NamedTuple):
    """Weighted draws from the posterior of the poses of one object's views."""

    cameras: FloatArray  # (draws, views, 2, 3)
    weight: FloatArray  # (draws,), summing to 1


def compute_rounding_error(power: Tensor, dtype: np.dtype) -> Tensor:
    """Return the rounding error in `dtype` of a log density that sums squares to this `power`."""
    return 2 * float(np.finfo(dtype).eps) * power
