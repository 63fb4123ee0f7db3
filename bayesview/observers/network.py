"""A strongly 2D observer that combines similarities with a neural network."""

import warnings

import numpy as np
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits

from bayesview import validation
from bayesview.backend.types import BoolArray, FloatArray, IndexArray
from bayesview.observers.calibration import assign_folds, fit_calibration, select_best_scores
from bayesview.observers.combining import Combiner, TrainingSet
from bayesview.observers.parameter_types import Priors, RandomState

_MAX_COMPONENTS = 64
_FOLD_COUNT = 5
_CALIBRATION_VIEWS = 500  # If the first fold has this many views, the other folds are not trained.


class NetworkObserver(Combiner):
    """A multilayer perceptron on the vector of squared distances, calibrated by 5-fold cross-validation.

    Parameters
    ----------
    hidden
        The number of units in each hidden layer.
    priors
        The prior of each object: None for equal, a mapping by label, or weights in sorted order.
    random_state
        The seed of the initial weights and of the order of the training views.

    Attributes
    ----------
    classes_
        The objects' labels, sorted.

    Examples
    --------
    >>> import numpy as np
    >>> import bayesview as bv
    >>> positions = np.array([0.0, 1.0, 2.0, 10.0, 11.0, 12.0])
    >>> observer = bv.NetworkObserver(hidden=(8,)).fit(abs(positions[:, None] - positions), list("aaabbb"))
    >>> observer.predict([abs(10.5 - positions)]).tolist()
    ['b']
    """

    _is_instance_based = False

    def __init__(
        self, *, hidden: tuple[int, ...] = (128, 128), priors: Priors = None, random_state: RandomState = 0
    ) -> None:
        self.hidden, self.priors, self.random_state = hidden, priors, random_state

    def _fit_model(self, training: TrainingSet) -> None:
        class_indices, seed = training.class_indices, validation.resolve_seed(self.random_state)
        if (covered_count := len(np.unique(class_indices))) < self._num_classes:
            raise ValueError(
                "NetworkObserver needs a row of distances for at least one view of every object, but X has "
                f"rows for {covered_count} of {self._num_classes} objects."
            )
        squares = (training.distances**2).reshape(len(class_indices), -1)
        pca = PCA(min(_MAX_COMPONENTS, *squares.shape), random_state=seed).fit(squares)
        variances = pca.explained_variance_
        self._feature_mean = pca.mean_
        self._axes = pca.components_.T / np.sqrt(variances + 1e-3 * variances[0] + 1e-300)
        features, folds = self._compute_features(training.distances), assign_folds(class_indices, _FOLD_COUNT)

        def train_on_rows(penalty: float, rows: BoolArray) -> list[FloatArray]:
            return self._train_network(features[rows], class_indices[rows], penalty, seed)

        def score_fold(penalty: float, fold: int) -> FloatArray:
            return _evaluate_network(train_on_rows(penalty, folds != fold), features[folds == fold])

        penalties = np.array([0.01, 0.1, 1.0]) * min(1, 1000 / len(folds))
        candidates = [score_fold(penalty, 0) for penalty in penalties]
        best = select_best_scores(candidates, class_indices[folds == 0])
        other_folds = range(1, folds.max() + 1 if (folds == 0).sum() < _CALIBRATION_VIEWS else 0)
        scores = np.concatenate(
            [candidates[best], *(score_fold(penalties[best], fold) for fold in other_folds)]
        )
        held_out_classes = np.concatenate([class_indices[folds == fold] for fold in (0, *other_folds)])
        self._calibration = fit_calibration(scores, held_out_classes)
        self._layers = train_on_rows(penalties[best], np.ones(len(folds), bool))

    def _train_network(
        self, features: FloatArray, class_indices: IndexArray, penalty: float, seed: int
    ) -> list[FloatArray]:
        """Train on `features` with the L2 `penalty`, and return the layers for `_evaluate_network`."""
        epoch_count = int(np.clip(10**6 // len(features), 25, 150))
        network = MLPClassifier(
            self.hidden, alpha=penalty, learning_rate_init=5e-3, max_iter=epoch_count, random_state=seed
        )
        # The epoch limit is deliberate, and the matrices are too small for multithreaded BLAS.
        with (
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
            threadpool_limits(1, "blas"),
        ):
            network.fit(features, class_indices)
        *hidden_layers, output_layer = (
            np.vstack(layer) for layer in zip(network.coefs_, network.intercepts_, strict=True)
        )
        # One or two classes share a single output, so pad to one output for each class.
        output_layer = np.pad(output_layer, ((0, 0), (self._num_classes - output_layer.shape[1], 0)))
        output_layer[-1] -= np.log(np.bincount(class_indices))  # Remove the training set's class prior.
        return [*hidden_layers, output_layer]

    def _compute_features(self, distances: FloatArray) -> FloatArray:
        """Return the whitened principal components of the squared `distances`.

        For Euclidean distances they are linear in the view and in its squared norm.
        """
        return ((distances**2).reshape(len(distances), -1) - self._feature_mean) @ self._axes

    def _compute_scores(self, distances: FloatArray) -> FloatArray:
        return _evaluate_network(self._layers, self._compute_features(distances))


def _evaluate_network(layers: list[FloatArray], features: FloatArray) -> FloatArray:
    """Return the logits (views, objects, 1) for `features`. The last row of each of `layers` is its bias."""
    for layer in layers[:-1]:
        features = np.maximum(features @ layer[:-1] + layer[-1], 0)
    return (features @ layers[-1][:-1] + layers[-1][-1])[..., None]
