"""The interface of all observers: P(object | target) is proportional to prior times likelihood."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils import Tags

from bayesview import validation
from bayesview.backend.trees import put_rows
from bayesview.backend.types import BoolArray, FloatArray, IndexArray
from bayesview.inference.estimate import (
    AccuracyMode,
    Estimate,
    Method,
    Status,
)
from bayesview.io.saving import Saveable
from bayesview.observers.distance_tables import NameArray, match_columns
from bayesview.observers.parameter_types import LabelArray, Priors
from bayesview.world import World

T = TypeVar("T")

ObserverInput: TypeAlias = Any
"""Views, a record of views, images or distances. Each observer documents and validates its own kind."""


class LikelihoodEstimate(NamedTuple):
    """Log likelihoods with their diagnostics, as four arrays of shape (targets, objects).

    Attributes
    ----------
    value : ndarray of float
        log P(target | object), in nats.
    error : ndarray of float
        The standard error of `value`.
    method : ndarray of str
        The algorithm that served the pair: "closed_form", "sphere", "single_mode", "pose_table", "mixture",
        "shape_space", "smc" or "laplace". For a sum over orders of points, it is that of the largest term.
    status : ndarray of str
        "converged" if `error` is within the observer's `tol`, which for wires grows far in the tail, and
        otherwise "not_converged".

    Examples
    --------
    >>> import numpy as np
    >>> import bayesview as bv
    >>> views = np.random.default_rng(0).standard_normal((4, 6, 2))
    >>> observer = bv.LinearCombinationObserver().fit(views, ["a", "a", "b", "b"])
    >>> observer.estimate_log_likelihood(views[:1]).status.tolist()
    [['converged', 'converged']]
    """

    value: FloatArray
    error: FloatArray
    method: NDArray[np.object_]
    status: NDArray[np.object_]


class Observer(Saveable, ClassifierMixin, BaseEstimator):
    """A classifier whose posterior is proportional to its likelihood times the class `priors`."""

    priors: Priors
    classes_: LabelArray
    log_prior_: FloatArray
    _pairwise = False  # Whether X holds similarities to the stored views instead of views.
    _allows_missing = False  # Whether X may have NaN for a missing point.

    def log_likelihood(self, X: ObserverInput, return_error: bool = False) -> Any:
        """Compute log P(target | object) for every pair. No pair is pruned.

        Parameters
        ----------
        X : array-like
            The targets, in the form that `fit` takes.
        return_error : bool, default False
            Whether to return the standard errors too.

        Returns
        -------
        values : ndarray of shape (targets, objects)
            In nats, with columns in the order of `classes_`.
        errors : ndarray of shape (targets, objects)
            Only with `return_error`.
        """
        if return_error:
            return self._reduce_estimates(X, AccuracyMode.ALL, lambda estimate: estimate[:2])
        return self._reduce_estimates(X, AccuracyMode.ALL, lambda estimate: estimate.value)

    def estimate_log_likelihood(self, X: ObserverInput) -> LikelihoodEstimate:
        """Compute `log_likelihood`, with the error, method and status of every pair.

        Parameters
        ----------
        X : array-like
            The targets, in the form that `fit` takes.

        Returns
        -------
        LikelihoodEstimate
            The arrays `value`, `error`, `method` and `status`, each of shape (targets, objects).
        """
        value, error, method, status = self._reduce_estimates(X, AccuracyMode.ALL, lambda estimate: estimate)
        methods, statuses = (
            np.array([code.name.lower() for code in kind], object) for kind in (Method, Status)
        )
        return LikelihoodEstimate(value, error, methods[method], statuses[status])

    def predict_log_proba(self, X: ObserverInput) -> FloatArray:
        """Compute log P(object | target), accurately however small it is.

        Parameters
        ----------
        X : array-like
            The targets, in the form that `fit` takes.

        Returns
        -------
        ndarray of shape (targets, objects)
        """
        return self._reduce_estimates(
            X, AccuracyMode.ALL, lambda estimate: log_softmax(estimate.value + self.log_prior_, axis=1)
        )

    def predict_proba(self, X: ObserverInput) -> FloatArray:
        """Compute P(object | target), spending on each pair only the work that its probability needs.

        Parameters
        ----------
        X : array-like
            The targets, in the form that `fit` takes.

        Returns
        -------
        ndarray of shape (targets, objects)
            In each row, probabilities that total 1e-6 or less may be rounded to zero.
        """
        return self._reduce_estimates(
            X, AccuracyMode.RATIOS, lambda estimate: softmax(estimate.value + self.log_prior_, axis=1)
        )

    def predict(self, X: ObserverInput) -> LabelArray:
        """Return the most probable object of each target.

        Parameters
        ----------
        X : array-like
            The targets, in the form that `fit` takes.

        Returns
        -------
        ndarray of shape (targets,)
            Labels from `classes_`. A target without two distinct points, or a blank image, gets none:
            "" if the labels are text, and otherwise NaN.
        """
        best = self._reduce_estimates(
            X, AccuracyMode.RATIOS, lambda estimate: (estimate.value + self.log_prior_).argmax(1)
        )
        return self._get_labels(best, self._find_empty_targets(X))

    def score(
        self, X: ObserverInput, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the accuracy of `predict`.

        Parameters
        ----------
        X : array-like
            The targets, in the form that `fit` takes.
        y : array-like of shape (targets,), optional
            The true labels. By default, the `labels` of the record `X`.
        sample_weight : array-like of shape (targets,), optional
            The weight of each target.

        Returns
        -------
        float
            The weighted fraction of targets whose prediction is correct.
        """
        return self._compute_accuracy(self.predict(X), X, y, sample_weight)

    def _compute_accuracy(
        self, predictions: LabelArray, X: ObserverInput, y: ArrayLike | None, sample_weight: ArrayLike | None
    ) -> float:
        """Return the weighted fraction of `predictions` that equal `y`, or else the labels of `X`."""
        labels = validation.validate_labels(getattr(X, "labels", None) if y is None else y, len(predictions))
        validation.concatenate_labels(self.classes_[:1], labels[:1])  # Text never equals a number.
        weights = None if sample_weight is None else np.asarray(sample_weight)
        return float(np.average(predictions == labels, weights=weights))

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as in scikit-learn.

        Parameters
        ----------
        **params
            New values by name. A name such as `world__noise` replaces the world, which is immutable.

        Returns
        -------
        self
        """
        if "world" in self.get_params(deep=False):
            names = [name for name in params if name.startswith("world__")]
            changes = {name.removeprefix("world__"): params.pop(name) for name in names}
            settings = [field.name for field in fields(World)]
            for name in set(changes) - set(settings):
                raise ValueError(f"A world has no setting {name!r}. It has {', '.join(settings)}.")
            if changes:
                world = params.get("world", vars(self)["world"]) or self._get_default_world()
                params["world"] = replace(validate_world(world), **changes)
        super().set_params(**params)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.pairwise = inputs.positive_only = inputs.two_d_array = self._pairwise
        inputs.three_d_array, inputs.allow_nan = True, self._allows_missing
        return tags

    def _get_default_world(self) -> World:
        """Return the world that `world=None` stands for."""
        return World()

    def _find_empty_targets(self, X: ObserverInput) -> BoolArray:
        """Return the mask of the targets in `X` that hold no information, or a scalar for all of them."""
        return np.zeros((), bool)

    def _get_labels(self, class_indices: IndexArray, is_empty: BoolArray) -> LabelArray:
        """Return the labels of `class_indices`, with a missing label where `is_empty`."""
        labels = self.classes_[class_indices]
        if not is_empty.any():
            return labels
        if isinstance(labels[0], str):
            return np.where(is_empty, "", labels)
        return np.where(is_empty, np.nan, labels.astype(object))

    def _estimate_likelihoods(self, X: ObserverInput, mode: AccuracyMode) -> Estimate:
        """Return the log likelihoods (targets, objects) of `X`, as accurate as `mode` requires."""
        raise NotImplementedError

    def _estimate_in_batches(self, X: ObserverInput, mode: AccuracyMode) -> tuple[int, Iterator[Estimate]]:
        """Return the number of targets in `X`, and their estimates in batches that bound the memory."""
        estimate = self._estimate_likelihoods(X, mode)
        return len(estimate.value), iter([estimate])

    def _reduce_estimates(self, X: ObserverInput, mode: AccuracyMode, reduce: Callable[[Estimate], T]) -> T:
        """Concatenate `reduce` of each batch of `X`, with one warning for all unconverged estimates."""
        self._check_fitted()
        (count, batches), results, errors, start = self._estimate_in_batches(X, mode), [], [], 0
        for estimate in batches:
            part, stop = reduce(estimate), start + len(estimate.value)
            errors.append(estimate.error[estimate.status == Status.NOT_CONVERGED])
            if stop - start == count:
                results.append(part)
            else:
                if not results:
                    results.append(
                        jax.tree.map(lambda leaf: np.empty((count, *leaf.shape[1:]), leaf.dtype), part)
                    )
                put_rows(results[0], slice(start, stop), part)
            start = stop
        self._warn_unconverged(errors, count * len(self.classes_))
        return results[0]

    def _get_tolerance(self) -> float:
        """Return the largest standard error of a converged log likelihood."""
        return float(getattr(self, "tol", np.inf))

    def _warn_unconverged(
        self,
        errors: Iterable[FloatArray],
        total: int,
        quantity: str = "log likelihoods",
        tol: float | None = None,
    ) -> None:
        """Warn the public method's caller if there are `errors` of unconverged values, out of `total`."""
        if len(joined := np.concatenate(list(errors))):
            warnings.warn(
                f"{len(joined)} of {total} {quantity} did not reach tol={tol or self._get_tolerance():g} "
                f"within the work budget; the largest standard error is {joined.max():.2g}. "
                "estimate_log_likelihood gives the error, method and status of each pair.",
                ConvergenceWarning,
                stacklevel=4,
            )

    def _check_fitted(self) -> None:
        if not hasattr(self, "classes_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit first.")


class PairwiseObserver(Observer):
    """An observer whose input has a column for each stored view."""

    metric = "precomputed"  # By this, scikit-learn tells distances from kernels.
    feature_names_in_: NameArray
    _pairwise = True

    def _set_columns(self, names: NameArray | None, column_count: int) -> None:
        """Record the `column_count` of the input of `fit`, and its column `names` if it has any."""
        self.n_features_in_ = column_count
        self.__dict__.pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = names

    def _match_columns(self, X: ObserverInput) -> ObserverInput:
        """Return the targets `X`, with any named columns in the order that `fit` had."""
        return match_columns(X, getattr(self, "feature_names_in_", None))


def compute_log_prior(priors: Priors, classes: LabelArray, has_data: BoolArray | None = None) -> FloatArray:
    """Validate `priors`, and return the normalized log prior of each of the `classes`.

    It is -inf where `has_data` is False: such an object would win every target that fits the others badly.
    """
    labels = classes.tolist()
    if priors is None:
        priors = np.ones(len(labels))
    elif isinstance(priors, Mapping) or hasattr(priors, "to_dict"):
        by_label = priors.to_dict() if hasattr(priors, "to_dict") else priors
        if missing := [label for label in labels if label not in by_label]:
            raise ValueError(f"priors has no entry for the objects {missing[:8]}.")
        priors = [by_label[label] for label in labels]
    weights = validation.validate_numbers(priors, "priors")
    if weights.shape != classes.shape:
        raise ValueError(
            f"priors must have one entry for each of the {len(classes)} objects, not shape {weights.shape}."
        )
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
        raise ValueError(
            "priors must be finite, not negative, and not all zero; "
            f"they range from {weights.min()} to {weights.max()}."
        )
    if has_data is not None and (weights * has_data).any():
        weights = weights * has_data
    with np.errstate(divide="ignore"):
        return np.log(weights / weights.sum())


def validate_world(world: object) -> World:
    """Validate the `world` parameter of an observer. None is the plain world with open noise and scale."""
    if world is not None and not isinstance(world, World):
        raise ValueError(f"world must be a bayesview.World or None, not {world!r}.")
    return world or World()
