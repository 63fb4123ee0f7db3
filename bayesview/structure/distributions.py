"""Distributions of attributes and parameters. One object holds one row per part or tuple."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr

from bayesview import validation
from bayesview.backend.types import FloatArray
from bayesview.structure.descriptions import ValueArray, match_values


class Categorical:
    """A categorical distribution for each part or tuple.

    Parameters
    ----------
    values : array_like of shape (categories,) or (categories, features)
        The support. Any other value has probability 0.
    probabilities : array_like of shape (rows, categories)
        One row per part or tuple, summing to 1.

    Examples
    --------
    >>> from bayesview.structure import Categorical
    >>> Categorical(["flat", "long"], [[0.5, 0.5], [1, 0]]).entropy().round(3).tolist()
    [0.693, 0.0]
    """

    def __init__(self, values: ArrayLike, probabilities: ArrayLike) -> None:
        self.values = np.asarray(values)
        self.probabilities = validate_probabilities(probabilities, "probabilities")
        if self.probabilities.shape[1:] != self.values.shape[:1] or self.values.ndim not in (1, 2):
            raise ValueError(
                "probabilities must have a row per part or tuple and a column per value, but its shape is "
                f"{self.probabilities.shape} and that of values is {self.values.shape}."
            )
        if not np.allclose(row_sums := self.probabilities.sum(1), 1):
            raise ValueError(f"Each row of probabilities must sum to 1, but the sums are {row_sums}.")
        if len(np.unique(self.values, axis=0)) < len(self.values):
            raise ValueError(f"values must be unique, not {self.values}.")

    def __len__(self) -> int:
        return len(self.probabilities)

    def compute_information(self, observed: ValueArray) -> FloatArray:
        """Return -log P, of shape (rows, observations), for the values `observed`."""
        return compute_information(self.probabilities @ match_values(self.values, observed))

    def entropy(self) -> FloatArray:
        """Return the entropy of each row, in nats."""
        return entr(self.probabilities).sum(1)


class Normal:
    """Independent normal distributions for each part or tuple, quantized to multiples of `step`.

    The probability of a value is its density times `step`, and so has no unit. The probabilities sum
    to 1 within 1e-8.

    Parameters
    ----------
    mean : array_like of shape (rows,) or (rows, features)
        One row per part or tuple.
    sd : float or array_like
        The standard deviation: a scalar, or one for each entry of `mean`.
    step : float, optional
        The quantization step. Its default and its maximum are the smallest `sd`.

    Examples
    --------
    >>> from bayesview.structure import Normal
    >>> Normal([0.0, 5.0], [1.0, 2.0]).entropy().round(3).tolist()
    [1.419, 2.112]
    """

    def __init__(self, mean: ArrayLike, sd: ArrayLike, step: float | None = None) -> None:
        self.mean, sd = validation.validate_numbers(mean, "mean"), validation.validate_numbers(sd, "sd")
        if self.mean.ndim not in (1, 2) or not np.isfinite(self.mean).all():
            raise ValueError(f"mean must be a finite number or vector per part or tuple, not {self.mean}.")
        if sd.shape not in ((), self.mean.shape) or not (np.isfinite(sd) & (sd > 0)).all():
            raise ValueError(f"sd must be finite and > 0, of shape () or {self.mean.shape}, not {sd}.")
        self.sd, min_sd = np.broadcast_to(sd, self.mean.shape), sd.min() if sd.size else step or 1.0
        self.step = validation.validate_positive(min_sd if step is None else step, "step")
        if self.step > min_sd:
            raise ValueError(f"step={self.step} exceeds the smallest sd, {min_sd}.")

    def __len__(self) -> int:
        return len(self.mean)

    def compute_information(self, observed: ValueArray) -> FloatArray:
        """Return -log P, of shape (rows, observations), for the values `observed`."""
        if not (len(self) and len(observed)):
            return np.zeros((len(self), len(observed)))
        if observed.shape[1:] != self.mean.shape[1:] or observed.dtype.kind not in "iuf":
            raise ValueError(
                f"Observed values must be numbers of shape {self.mean.shape[1:]}, not {observed[0]!r}."
            )
        mean, observed, weight = (
            np.reshape(x, (len(x), -1)) for x in (self.mean, observed, 0.5 / self.sd**2)
        )
        mean, observed = mean - mean.mean(0), observed - mean.mean(0)  # Avoids cancellation in the expansion.
        constant = (weight * mean**2).sum(1) + self.compute_min_information()
        coefficients = np.c_[weight, -2 * weight * mean, constant]
        return coefficients @ np.c_[observed**2, observed, np.ones(len(observed))].T

    def compute_min_information(self) -> FloatArray:
        """Return -log P of each row at its mean."""
        per_feature = np.log(np.sqrt(2 * np.pi) * self.sd / self.step)
        return per_feature.sum(tuple(range(1, per_feature.ndim)))

    def entropy(self) -> FloatArray:
        """Return the entropy of each row, in nats."""
        return self.compute_min_information() + np.prod(self.mean.shape[1:]) / 2


def compute_information(probabilities: FloatArray) -> FloatArray:
    """Return -log(`probabilities`) in nats, which is infinite at probability 0."""
    with np.errstate(divide="ignore"):
        return -np.log(probabilities)


def validate_probabilities(values: ArrayLike, name: str, count: int | None = None) -> FloatArray:
    """Return `values` as floats in [0, 1]. With `count`, a scalar is broadcast to that length."""
    array = validation.validate_numbers(values, name)
    if (is_invalid := ~((array >= 0) & (array <= 1))).any():
        raise ValueError(f"{name} must lie between 0 and 1, not {array[is_invalid][0]}.")
    if count is not None and array.shape not in ((), (count,)):
        raise ValueError(f"{name} must have shape () or ({count},), not {array.shape}.")
    return array if count is None else np.broadcast_to(array, count)
