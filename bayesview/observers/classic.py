"""The classic 2D observers, which take coordinates but have no 3D model."""

from collections.abc import Sequence

import numpy as np
from scipy.special import i0e, logsumexp

from bayesview import validation
from bayesview.backend.types import FloatArray
from bayesview.density.gram import build_measurement_matrix, compute_log_noise_density
from bayesview.geometry.points import center_points, compute_column_basis, compute_max_overlap
from bayesview.inference.correspondences import average_over_orders
from bayesview.inference.estimate import AccuracyMode, Estimate
from bayesview.inference.learning import completion
from bayesview.inference.units import Units
from bayesview.observers.base import validate_world
from bayesview.observers.calibration import (
    MIN_MATCH_EFFECT,
    calibrate_by_mismatches,
    can_cross_validate,
    fit_calibration,
    fit_mismatch_shape,
    select_best_scores,
)
from bayesview.observers.coordinates import CoordinateObserver
from bayesview.observers.duplicates import drop_near_duplicates
from bayesview.observers.parameter_types import Priors, RandomState
from bayesview.similarity import Affine, Centred
from bayesview.world import World

_HELD_OUT_COUNT = 400  # The approximate number of stored views that are held out for tuning and calibration.


def _check_every_object_has_views(object_views: Sequence[FloatArray]) -> None:
    if empty_count := sum(not len(views) for views in object_views):
        raise ValueError(
            f"This observer needs at least one stored view of every object, but {empty_count} of the "
            f"{len(object_views)} classes have none."
        )


def _select_held_out_views(object_views: Sequence[FloatArray]) -> list[tuple[int, int]]:
    """Return the (class index, rank) of views to hold out, from the `object_views` that have several.

    See `calibration.compute_class_ranks`.
    """
    pairs = [
        (index, rank)
        for index, views in enumerate(object_views)
        if len(views) > 1
        for rank in range(len(views))
    ]
    stride = len(pairs) // _HELD_OUT_COUNT + 1
    return [(index, rank) for index, rank in pairs if rank % stride == 0][: 2 * _HELD_OUT_COUNT]


class Scoring(CoordinateObserver):
    """The base class of observers whose residual for each object is calibrated on held-out stored views.

    `log_likelihood` is defined only up to a constant per target.
    """

    # A residual that is invariant to affine maps is well above chance at any viewing direction.
    _min_match_effect = 10 * MIN_MATCH_EFFECT

    def _compute_residuals(self, targets: FloatArray, views: FloatArray, width: float) -> FloatArray:
        """Return the dimensionless residual (m,) of the centered `targets` under one object's `views`."""
        raise NotImplementedError

    def _propose_widths(self, object_views: list[FloatArray]) -> list[float]:
        """Return the kernel widths to cross-validate on `object_views`. Without a kernel, one placeholder."""
        return [np.nan]

    def _compute_scores(
        self, targets: FloatArray, object_views: list[FloatArray], width: float
    ) -> FloatArray:
        """Return minus the log residuals (m, objects, 1) of `targets`."""
        residuals = np.stack([self._compute_residuals(targets, views, width) for views in object_views], 1)
        return -np.log(residuals + 1e-9)[..., None]

    def _fit_objects(self, object_views: list[FloatArray]) -> None:
        _check_every_object_has_views(object_views)
        object_views = [center_points(views) for views in drop_near_duplicates(object_views)]
        view_shape = object_views[0].shape[1:]
        held_out, widths = _select_held_out_views(object_views), self._propose_widths(object_views)
        class_indices, ranks = np.array(held_out, int).reshape(-1, 2).T
        targets = np.array([object_views[index][rank] for index, rank in held_out]).reshape(-1, *view_shape)
        candidates = [np.empty((len(held_out), len(object_views), 1)) for _ in widths]
        for rank in np.unique(ranks):
            training_views = [
                np.delete(views, rank, 0) if len(views) > max(rank, 1) else views for views in object_views
            ]
            for scores, width in zip(candidates, widths, strict=True):
                scores[ranks == rank] = self._compute_scores(targets[ranks == rank], training_views, width)
        best = select_best_scores(candidates, class_indices)
        self._calibration = fit_calibration(candidates[best], class_indices)
        self._object_views, self._kernel_width = object_views, widths[best]
        self._mismatch_shape = None
        if not can_cross_validate(np.repeat(np.arange(len(object_views)), list(map(len, object_views)))):
            first_views = np.array([views[0] for views in object_views[:_HELD_OUT_COUNT]])
            squares = self._compute_object_squares(first_views, self.compute_scores(first_views))
            self._mismatch_shape = fit_mismatch_shape(squares, np.arange(len(first_views)))

    def _compute_object_squares(self, targets: FloatArray, scores: FloatArray) -> FloatArray:
        """Return the squared distances (m, objects) of `targets`, which have `scores`, from each object."""
        return np.exp(-2 * scores)

    def compute_scores(self, targets: FloatArray) -> FloatArray:
        """Return minus the log residuals (m, objects) of `targets`, which are comparable across them."""
        return self._compute_scores(center_points(targets), self._object_views, self._kernel_width)[..., 0]

    def _estimate_targets(self, targets: FloatArray, mode: AccuracyMode) -> Estimate:
        scores = self.compute_scores(targets)
        if self._mismatch_shape is None:
            return Estimate.from_closed_form(self._calibration(scores[..., None]))
        squares = self._compute_object_squares(targets, scores)
        log_odds = calibrate_by_mismatches(scores, squares, self._mismatch_shape, self._min_match_effect)
        return Estimate.from_closed_form(log_odds)


class GRBFObserver(Scoring):
    """Radial basis function networks that map each object's views to a standard view (Poggio and Edelman).

    The basis functions are Gaussians at the stored views. The residual is the distance of the network's
    output from the standard view, relative to the norm of that view.

    Parameters
    ----------
    width
        The standard deviation of the basis functions. None: tuned on the stored views.
    priors
        The prior of each object: None for equal, a mapping by label, or weights in sorted order.

    Attributes
    ----------
    classes_
        The objects' labels, sorted.

    Examples
    --------
    >>> import numpy as np
    >>> import bayesview as bv
    >>> views = np.random.default_rng(0).normal(size=(2, 8, 2))
    >>> bv.GRBFObserver().fit(views, ["a", "b"]).predict(views[1:] + 0.01).tolist()
    ['b']
    """

    _min_match_effect = MIN_MATCH_EFFECT

    def __init__(self, *, width: float | None = None, priors: Priors = None) -> None:
        self.width, self.priors = width, priors

    def _propose_widths(self, object_views: list[FloatArray]) -> list[float]:
        if self.width is not None:
            return [validation.validate_positive(self.width, "width")]
        # Basis functions much narrower than the distance between neighboring views overfit.
        neighbor_distances = np.concatenate(
            [np.sort(Centred().compare(views[:50], views))[:, 1:2].ravel() for views in object_views]
        )
        if neighbor_distances.any():
            spacing = np.median(neighbor_distances[neighbor_distances > 0])
        else:
            spacing = np.sqrt(2 * (np.concatenate(object_views) ** 2).sum((1, 2)).mean())
        return list((spacing or 1.0) * np.geomspace(0.5, 4, 5))

    def _compute_residuals(self, targets: FloatArray, views: FloatArray, width: float) -> FloatArray:
        gram, activations = (
            np.exp(-((Centred().compare(inputs, views) / width) ** 2) / 2) for inputs in (views, targets)
        )
        # Every stored view maps to the same output, so the network is that output times a scalar function.
        coefficients = np.linalg.solve(gram + 1e-6 * np.eye(len(views)), np.ones(len(views)))
        return np.abs(1 - activations @ coefficients)

    def _compute_object_squares(self, targets: FloatArray, scores: FloatArray) -> FloatArray:
        # The residual saturates at 1, so it is no distance.
        centered = center_points(targets)
        return np.stack([Centred().compare(centered, views).min(1) for views in self._object_views], 1) ** 2


class LinearCombinationObserver(Scoring):
    """A model of a view's x and y as linear combinations of stored coordinates, after Ullman and Basri.

    The residual is the relative norm of the target outside the three principal directions of an object's
    stored x and y vectors. It is zero for any view of four points, so five are required.

    Parameters
    ----------
    priors
        The prior of each object: None for equal, a mapping by label, or weights in sorted order.

    Attributes
    ----------
    classes_
        The objects' labels, sorted.

    Examples
    --------
    >>> import numpy as np
    >>> import bayesview as bv
    >>> views = np.random.default_rng(0).normal(size=(2, 8, 2))
    >>> bv.LinearCombinationObserver().fit(views, ["a", "b"]).predict(views[1:] + 0.01).tolist()
    ['b']
    """

    def __init__(self, *, priors: Priors = None) -> None:
        self.priors = priors

    def _fit_objects(self, object_views: list[FloatArray]) -> None:
        if (point_count := object_views[0].shape[1]) < 5:
            raise ValueError(
                f"LinearCombinationObserver needs at least 5 points, but the views have {point_count}: "
                "linear combinations fit any view of under 5 points exactly."
            )
        super()._fit_objects(object_views)

    def _compute_residuals(self, targets: FloatArray, views: FloatArray, width: float) -> FloatArray:
        basis = compute_column_basis(build_measurement_matrix(views), 3)
        residuals = np.linalg.norm(targets - basis @ (basis.T @ targets), axis=(1, 2))
        return residuals / (np.linalg.norm(targets, axis=(1, 2)) + 1e-300)


class AffineNeighborObserver(Scoring):
    """A nearest-neighbor classifier under `similarity.Affine`, after Liu and Kersten.

    Parameters
    ----------
    priors
        The prior of each object: None for equal, a mapping by label, or weights in sorted order.

    Attributes
    ----------
    classes_
        The objects' labels, sorted.

    Examples
    --------
    >>> import numpy as np
    >>> import bayesview as bv
    >>> views = np.random.default_rng(0).normal(size=(2, 8, 2))
    >>> bv.AffineNeighborObserver().fit(views, ["a", "b"]).predict(views[1:] + 0.01).tolist()
    ['b']
    """

    def __init__(self, *, priors: Priors = None) -> None:
        self.priors = priors

    def _compute_residuals(self, targets: FloatArray, views: FloatArray, width: float) -> FloatArray:
        return Affine().fit(views).transform(targets).min(1)


def log_template_densities(
    targets: FloatArray, views: FloatArray, variance: float | FloatArray = 1.0
) -> FloatArray:
    """Return log p(target | view) (m, n), for `views` under a uniform rotation plus noise of `variance`."""
    overlap = compute_max_overlap(targets, views) / variance
    squares = ((targets**2).sum((1, 2))[:, None] + (views**2).sum((1, 2))) / variance
    return overlap - squares / 2 + np.log(i0e(overlap)) - targets.shape[1] * np.log(2 * np.pi * variance)


class _TemplateMixture(CoordinateObserver):
    """The base of the ideal observers of a target that is a stored view, transformed in 2D, plus noise."""

    world: World | None
    random_state: RandomState

    def _compute_log_densities(self, targets: FloatArray, views: FloatArray) -> FloatArray:
        """Return log p(target | view) (m, n), with `targets` and `views` as standardized contrasts."""
        raise NotImplementedError

    def _fit_objects(self, object_views: list[FloatArray]) -> None:
        _check_every_object_has_views(object_views)
        given_world = validate_world(self.world)
        plain_world = World(**{name: getattr(given_world, name) for name in World.__match_args__})
        world = completion.complete_world(
            plain_world, object_views, validation.resolve_seed(self.random_state)
        )
        # The difference between a stored view and a target has the noise of both.
        noise = float(np.hypot(world.require("noise"), world.require("stored_noise")))
        self.world_, self._units = world, Units(noise, world.known_position)
        self._object_contrasts = [self._standardize(views) for views in object_views]

    def _standardize(self, views: FloatArray) -> FloatArray:
        """Return the contrasts of `views`, in units of the noise."""
        return self._units.compute_contrasts(self._units.center_and_scale(views))

    def _compute_log_mixture_density(self, targets: FloatArray, views: FloatArray) -> FloatArray:
        """Return the log density (m,) of `targets` under an equal mixture of `views`."""
        return logsumexp(self._compute_log_densities(targets, views), axis=1) - np.log(len(views))

    def _estimate_targets(self, targets: FloatArray, mode: AccuracyMode) -> Estimate:
        def score_views(views: FloatArray) -> Estimate:
            contrasts = self._standardize(views)
            value = np.stack(
                [self._compute_log_mixture_density(contrasts, stored) for stored in self._object_contrasts], 1
            )
            return Estimate.from_closed_form(value + self._units.compute_log_volume(views.shape[1]))

        # Only the order of a target's points relative to a stored view's matters, so use the weaker setting.
        correspondence = max(self.world_.correspondences, key=["known", "reversal", "unknown"].index)
        return average_over_orders(score_views, targets, correspondence)


class TemplateObserver(_TemplateMixture):
    """Liu, Knill and Kersten's 2D/2D ideal: a target is a stored view, rotated in the image, plus noise.

    Parameters
    ----------
    world
        A `World`, of which the noise, position and correspondence settings are used. Noise that is None is
        learned from the stored views. None: `World()`.
    priors
        The prior of each object: None for equal, a mapping by label, or weights in sorted order.
    random_state
        The seed for learning the noise.

    Attributes
    ----------
    world_
        The world with the learned settings filled in.
    classes_
        The objects' labels, sorted.

    Examples
    --------
    >>> import numpy as np
    >>> import bayesview as bv
    >>> views = np.random.default_rng(0).normal(size=(2, 8, 2))
    >>> bv.TemplateObserver(bv.World(0.1, 1.0)).fit(views, ["a", "b"]).predict(views[1:] + 0.01).tolist()
    ['b']
    """

    def __init__(
        self, world: World | None = None, *, priors: Priors = None, random_state: RandomState = 0
    ) -> None:
        self.world, self.priors, self.random_state = world, priors, random_state

    def _compute_log_densities(self, targets: FloatArray, views: FloatArray) -> FloatArray:
        return log_template_densities(targets, views)


class AffineIdealObserver(_TemplateMixture):
    """Liu and Kersten's 2D affine ideal: a target is a stored view under a random affine map, plus noise.

    Parameters
    ----------
    world
        As for `TemplateObserver`.
    spread
        The standard deviation of each entry of the map, whose mean is the identity. None: tuned on the
        stored views.
    priors
        The prior of each object: None for equal, a mapping by label, or weights in sorted order.
    random_state
        The seed for learning the noise.

    Attributes
    ----------
    spread_
        The spread in use.
    world_
        The world with the learned settings filled in.
    classes_
        The objects' labels, sorted.

    Examples
    --------
    >>> import numpy as np
    >>> import bayesview as bv
    >>> views = np.random.default_rng(0).normal(size=(2, 8, 2))
    >>> bv.AffineIdealObserver(bv.World(0.1, 1.0)).fit(views, ["a", "b"]).predict(views[1:] + 0.01).tolist()
    ['b']
    """

    def __init__(
        self,
        world: World | None = None,
        *,
        spread: float | None = None,
        priors: Priors = None,
        random_state: RandomState = 0,
    ) -> None:
        self.world, self.spread, self.priors, self.random_state = world, spread, priors, random_state

    def _fit_objects(self, object_views: list[FloatArray]) -> None:
        spreads = (
            np.geomspace(0.03, 3, 9)
            if self.spread is None
            else [validation.validate_positive(self.spread, "spread")]
        )
        super()._fit_objects(object_views)
        contrasts = [self._standardize(views) for views in drop_near_duplicates(object_views)]
        held_out = [(contrasts[index], rank) for index, rank in _select_held_out_views(contrasts)]

        def compute_held_out_likelihood(spread: float) -> float:
            self.spread_ = spread
            return sum(
                self._compute_log_mixture_density(views[[rank]], np.delete(views, rank, 0))[0]
                for views, rank in held_out
            )

        # If no view can be held out, the tie goes to a spread near 1, which suits uniform viewing directions.
        self.spread_ = float(
            max(spreads, key=lambda spread: (compute_held_out_likelihood(spread), -abs(np.log(spread))))
        )

    def _compute_log_densities(self, targets: FloatArray, views: FloatArray) -> FloatArray:
        # Each coordinate vector is N(t, I + spread^2 T T') for a column t of the view T. Invert by Woodbury.
        gram = views.mT @ views
        capacitance = np.eye(2) + self.spread_**2 * gram
        cross = np.einsum("nka,mkb->mnab", views, targets, optimize=True)
        projected_residuals = cross - gram
        correction = (projected_residuals * (np.linalg.inv(capacitance) @ projected_residuals)).sum((2, 3))
        log_ratios = np.trace(cross - gram / 2, axis1=2, axis2=3) + self.spread_**2 * correction / 2
        log_baseline = compute_log_noise_density(targets[:, None])
        return log_baseline[:, None] + log_ratios - np.linalg.slogdet(capacitance)[1]
