"""The Bayes-optimal observer."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax, logsumexp, softmax

from bayesview import validation
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.data.views import Views, extract_coordinates
from bayesview.geometry.points import has_extent
from bayesview.inference.estimate import AccuracyMode, Estimate
from bayesview.inference.gallery import Representation
from bayesview.inference.population.gallery import PopulationGallery
from bayesview.inference.population.posterior import sample_individual, sample_target
from bayesview.inference.population.recordings import Membership
from bayesview.inference.population.selection import select_population
from bayesview.inference.posterior import PosteriorRequest, sample_shape_posterior, sample_target_posterior
from bayesview.inference.programs.tracing import Model
from bayesview.inference.shape_sets.gallery import ShapeSetGallery
from bayesview.inference.shape_sets.posterior import sample_member_posterior, sample_member_target
from bayesview.observers.groups import (
    find_certain_winners,
    index_groups,
    pool_log_likelihoods,
    select_distinct_views,
    select_group_views,
)
from bayesview.observers.held_out import compute_leave_one_out
from bayesview.observers.parameter_types import LabelArray, Priors, RandomState
from bayesview.observers.stored_views import StoredViews
from bayesview.observers.three_d import ShapeLearner
from bayesview.world import PopulationWorld, World

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDData
    from xarray import DataTree


class BayesObserver(ShapeLearner):
    """P(V | T): the likelihood of a target given the stored views, with shape and poses integrated out.

    Parameters
    ----------
    world : World, PopulationWorld, callable or None, default None
        How views arise: a `World`, whose open settings are learned from the stored views; a
        `PopulationWorld`; or a NumPyro program. None learns a `World` if the objects are rigid, and
        otherwise a `PopulationWorld`.
    shared_sites : sequence of str, default ()
        The latent sites of a program that are common to all objects. They are inferred from all stored
        views, and integrated out of each answer.
    priors : mapping, array-like or None, default None
        The prior of each object: weights by label or in the order of the sorted labels. None means equal.
    tol : float, default 0.04
        The largest standard error of a log likelihood, in nats. A larger one gives a `ConvergenceWarning`.
    random_state : int, numpy.random.Generator or None, default 0
        The seed of the integrals.
    n_jobs : int or None, default None
        The number of threads, where -1 means all cores. None means all cores, unless an enclosing
        `joblib.parallel_config` sets a number. Results do not depend on it.

    Attributes
    ----------
    classes_ : ndarray of shape (objects,)
        The sorted labels.
    world_ : World, PopulationWorld or callable
        The world with no open setting.
    excluded_views_ : ndarray of int
        The stored views that do not fit their object, and are left out. A warning names them.
    log_evidence_, log_evidence_error_ : ndarray of shape (objects,)
        log P(T) of each object's stored views, and its standard error. With `shared_sites`, the evidence of
        all views is divided among the objects, and only the sum has a meaning.

    Examples
    --------
    >>> import numpy as np
    >>> import bayesview as bv
    >>> views = np.random.default_rng(0).standard_normal((2, 6, 2))
    >>> observer = bv.BayesObserver(bv.World(noise=0.1, scale=1.0)).fit(views, ["cup", "jug"])
    >>> observer.log_evidence_.round(1)
    array([-12.2, -13.2])
    """

    _population: PopulationGallery | None = None  # It takes the place of `_gallery` in a `PopulationWorld`.

    def __init__(
        self,
        world: World | PopulationWorld | Model | None = None,
        *,
        shared_sites: Sequence[str] = (),
        priors: Priors = None,
        tol: float = 0.04,
        random_state: RandomState = 0,
        n_jobs: int | None = None,
    ) -> None:
        super().__init__(world, priors=priors, tol=tol, random_state=random_state, n_jobs=n_jobs)  # type: ignore[arg-type]
        self.shared_sites = shared_sites

    def fit(
        self,
        X: ArrayLike | Views,
        y: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        *,
        cameras: ArrayLike | None = None,
    ) -> Self:
        """Learn objects from their stored views, of which each may have any number.

        Parameters
        ----------
        X : array-like of shape (views, points, 2), or Views
            The stored views.
        y : array-like of shape (views,), optional
            The object of each view. By default, the `labels` of the record `X`.
        groups : array-like of shape (views,), optional
            The recording of each view. By default, the `recordings` of the record `X`. Without those, runs
            of close consecutive views are taken as recordings.
        cameras : array-like of shape (views, 2, 3), optional
            The known camera of each view, or NaN. With any, a `world` of None is the plain one.

        Returns
        -------
        self
        """
        return self._fit_views(self._order_points(X), y, None, False, groups, cameras)

    def partial_fit(
        self,
        X: ArrayLike | Views,
        y: ArrayLike | None = None,
        classes: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        *,
        cameras: ArrayLike | None = None,
    ) -> Self:
        """Add stored views of known or new objects. The result equals one `fit` on all views so far.

        Parameters
        ----------
        X, y, groups, cameras
            The additional views, as in `fit`.
        classes : array-like, optional
            Labels to include even if they have no view yet. Until then their probability is zero.

        Returns
        -------
        self
        """
        return self._fit_views(self._order_points(X), y, classes, hasattr(self, "classes_"), groups, cameras)

    def predict_log_proba(self, X: ArrayLike | Views, groups: ArrayLike | None = None) -> FloatArray:
        """Compute log P(object | target), accurately however small it is.

        Parameters
        ----------
        X, groups
            As in `predict_proba`.

        Returns
        -------
        ndarray of shape (targets, objects)
        """
        if groups is None and not self._population:
            return super().predict_log_proba(X)
        return log_softmax(self._score_groups(X, groups, AccuracyMode.ALL), axis=1)

    def predict_proba(self, X: ArrayLike | Views, groups: ArrayLike | None = None) -> FloatArray:
        """Compute P(object | target), spending on each pair only the work that its probability needs.

        Parameters
        ----------
        X : array-like of shape (targets, points, 2), or Views
            The targets.
        groups : array-like of shape (targets,), optional
            The track of each target, such as `X.recordings`. Each row is then the posterior given its whole
            track. By default each target stands alone.

        Returns
        -------
        ndarray of shape (targets, objects)
            In each row, probabilities that total 1e-6 or less may be rounded to zero.
        """
        if groups is None:
            return super().predict_proba(X)
        return softmax(self._score_groups(X, groups, AccuracyMode.RATIOS), axis=1)

    def predict(self, X: ArrayLike | Views, groups: ArrayLike | None = None) -> LabelArray:
        """Return the most probable object of each target.

        Parameters
        ----------
        X, groups
            As in `predict_proba`.

        Returns
        -------
        ndarray of shape (targets,)
            Labels from `classes_`. If no view of a group has two distinct points it gets none: "" if the
            labels are text, and otherwise NaN.
        """
        if groups is None:
            return super().predict(X)
        best = self.predict_proba(X, groups).argmax(1)
        index = index_groups(groups, len(best))
        return self._get_labels(best, (np.bincount(index, ~self._find_empty_targets(X)) == 0)[index])

    def score(
        self,
        X: ArrayLike | Views,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> float:
        """Return the accuracy of `predict(X, groups=groups)` on the labels `y`, under `sample_weight`."""
        return self._compute_accuracy(self.predict(X, groups=groups), X, y, sample_weight)

    def novel_proba(
        self, X: ArrayLike | Views, prior: float | None = None, groups: ArrayLike | None = None
    ) -> FloatArray:
        """Compute the probability that each target shows a new object and none of the stored ones.

        Parameters
        ----------
        X, groups
            As in `predict_proba`.
        prior : float, optional
            That probability before the target is seen. By default 1 / (objects + 1).

        Returns
        -------
        ndarray of shape (targets,)
        """
        return self._predict_proba_and_novelty(X, prior, groups)[1]

    @property
    def log_evidence_(self) -> FloatArray:
        """The log evidence log P(T) of each object's stored views."""
        return self._get_log_evidence().value

    @property
    def log_evidence_error_(self) -> FloatArray:
        """The standard error of `log_evidence_`."""
        return self._get_log_evidence().error

    def posterior(
        self, label: Hashable, *, method: str = "importance", chains: int = 4, draws: int = 500
    ) -> "DataTree":
        """Sample the posterior P(M | T) of one object's shape.

        Parameters
        ----------
        label : hashable
            The object.
        method : {"importance", "nuts"}, default "importance"
            With "importance", each chain is an independent run of importance resampling. With "nuts",
            NumPyro's NUTS runs on `models.unknown_shape`, which needs complete views in the plain world.
        chains, draws : int, default 4 and 500
            The number of chains, and of draws in each.

        Returns
        -------
        xarray.DataTree
            For ArviZ. The group `posterior` has `shape`, aligned across draws, and the `distance` of each
            pair of points. With "importance", `sample_stats` has each chain's `weights_ess` and `pareto_k`.
        """
        self._check_fitted()
        if method not in ("importance", "nuts"):
            raise ValueError(f"method must be 'importance' or 'nuts', not {method!r}.")
        index, request = self._get_class_index(label), self._build_request(chains, draws)
        if self._population and method == "nuts":
            raise ValueError("method='nuts' needs the plain world. Run NUTS on world_.model instead.")
        with self._limit_threads():
            if self._population:
                return self._add_y_axis(sample_individual(self._population, index, request, self._seed))
            if isinstance(self._gallery, ShapeSetGallery):
                return self._add_y_axis(
                    sample_member_posterior(self._gallery.posterior, index, method, request)
                )
            return self._add_y_axis(sample_shape_posterior(self._gallery.problem, index, method, request))

    def target_posterior(
        self, target: ArrayLike | Views, label: Hashable = None, *, chains: int = 4, draws: int = 500
    ) -> "DataTree":
        """Sample the posterior of one target's object, pose and hidden points.

        Parameters
        ----------
        target : array-like of shape (points, 2), or Views with one view
            The target, with NaN for hidden points.
        label : hashable, optional
            The object that the target shows. By default the posterior is averaged over the objects.
        chains, draws : int, default 4 and 500
            The number of chains, and of draws in each.

        Returns
        -------
        xarray.DataTree
            For ArviZ. The group `posterior` has the `object`, its `shape` as in `posterior`, and in that
            frame the target's `camera`, viewing `direction`, and `angle` from z in degrees. `projection` is
            the noiseless image of the shape, and `points` is the target with its hidden points imputed,
            including their noise. If the world has sizes or outliers, there are also `size` and `stray`.
        """
        self._check_fitted()
        stack = target if isinstance(target, Views) or np.ndim(target) != 2 else np.asarray(target)[None]
        views = extract_coordinates(
            self._convert_coordinates(stack), "target", self.points_, self.views_.shape[1], allow_missing=True
        )
        if len(views) != 1:
            raise ValueError(f"target must be one target, not {len(views)}.")
        request = self._build_request(chains, draws)
        if label is None:
            probabilities = self.predict_proba(views)[0]
        else:
            probabilities = 1.0 * (np.arange(len(self.classes_)) == self._get_class_index(label))
        with self._limit_threads():
            if self._population:
                return self._add_y_axis(
                    sample_target(self._population, views[0], probabilities, request, self._seed)
                )
            if isinstance(self._gallery, ShapeSetGallery):
                return self._add_y_axis(
                    sample_member_target(self._gallery.posterior, views[0], probabilities, request)
                )
            return self._add_y_axis(
                sample_target_posterior(self._gallery.problem, views[0], probabilities, request)
            )

    def loo(self) -> "ELPDData":
        """Compute the exact leave-one-out predictive density of the stored views, at one fit per view.

        Each view is predicted from the other views of its object. The world is not learned again.

        Returns
        -------
        arviz_stats.utils.ELPDData
            For ArviZ's `compare`.
        """
        self._check_fitted()
        observer = BayesObserver(
            self.world_,
            shared_sites=self.shared_sites,
            tol=self.tol,
            random_state=self._seed,
            n_jobs=self.n_jobs,
        )
        return compute_leave_one_out(observer, self.views_, self.labels_, self._cameras)

    def _order_points(self, X: ArrayLike | Views) -> ArrayLike | Views:
        """Return `X`, with any named points in the order of a given `PopulationWorld`."""
        if isinstance(self.world, PopulationWorld) and self.world.points and isinstance(X, Views) and X.named:
            return X.reorder_points(self.world.points)
        return X

    def _fit_stored(self, stored: StoredViews) -> None:
        self._get_shared_sites()
        world: object = self.world
        if isinstance(world, PopulationWorld) and stored.cameras is not None:
            raise ValueError("A PopulationWorld takes no cameras. Omit them, or use a World.")
        is_open = stored.cameras is None and (self.world is None or self.world == World.learned())
        if isinstance(world, PopulationWorld) or (is_open and has_extent(stored.views).any()):
            validation.validate_positive(self.tol, "tol")
            rows, membership = stored.find_recordings()
            with self._limit_threads():
                if is_open and (learned := select_population(stored.views[rows], membership)):
                    world = replace(learned, points=stored.points)
                if isinstance(world, PopulationWorld):
                    self._fit_population(world, stored, rows, membership)
                    return
        super()._fit_stored(stored)
        self._population = None

    def _fit_population(
        self, world: PopulationWorld, stored: StoredViews, rows: IndexArray, membership: Membership
    ) -> None:
        """Fit the `rows` of `stored`, which have this `membership`, in `world`."""
        if (point_count := world.means.shape[1]) != stored.views.shape[1]:
            raise ValueError(
                f"The world is for {point_count} points, but the views have {stored.views.shape[1]}."
            )
        seed = validation.resolve_seed(self.random_state)
        gallery, is_excluded = PopulationGallery.from_views(
            world, stored.views[rows], membership, len(stored.classes)
        )
        stored.warn_excluded(excluded := np.sort(rows[is_excluded]))
        self._population, self.world_, self._seed, self.excluded_views_ = (
            gallery,
            gallery.world,
            seed,
            excluded,
        )
        self.__dict__.pop("_gallery", None)

    def _estimate_targets(self, targets: FloatArray, mode: AccuracyMode) -> Estimate:
        if not self._population:
            return super()._estimate_targets(targets, mode)
        with self._limit_threads():
            if mode is AccuracyMode.ALL:
                return self._population.estimate_likelihoods(targets)
            log_odds, _ = self._population.compute_log_odds(targets, np.arange(len(targets)), self.log_prior_)
        return Estimate.from_closed_form(log_odds)

    def _predict_proba_and_novelty(
        self, X: ArrayLike | Views, prior: float | None = None, groups: ArrayLike | None = None
    ) -> tuple[FloatArray, FloatArray]:
        if groups is None and not self._population:
            return super()._predict_proba_and_novelty(X, prior)
        scores = self._score_groups(X, groups, AccuracyMode.RATIOS, self._get_novelty_log_odds(prior))
        return softmax(scores[:, :-1], axis=1), softmax(scores, axis=1)[:, -1]

    def _score_groups(
        self,
        X: ArrayLike | Views,
        groups: ArrayLike | None,
        mode: AccuracyMode,
        new_log_odds: float | None = None,
    ) -> FloatArray:
        """Return log prior plus log likelihood (targets, objects) of each target's group, up to a constant.

        Given the prior `new_log_odds` of a new object, there is one more column, for that object.
        """
        self._check_fitted()
        targets = self._validate_targets(X)
        index = index_groups(groups, len(targets))
        log_prior = self.log_prior_ if new_log_odds is None else np.append(self.log_prior_, new_log_odds)
        with self._limit_threads():
            if self._population:
                rows = select_distinct_views(targets, index)
                values, novelty = self._population.compute_log_odds(
                    targets[rows], index[rows], self.log_prior_
                )
                values = np.column_stack([values, novelty + logsumexp(values + self.log_prior_, 1)])
            else:
                rows = select_group_views(targets, index, getattr(self.world_, "view_spacing", 0.0))
                values = self._pool_views(targets[rows], index[rows], mode, log_prior)
        return np.asarray(values[index, : len(log_prior)] + log_prior)

    def _pool_views(
        self, views: FloatArray, groups: IndexArray, mode: AccuracyMode, log_prior: FloatArray
    ) -> FloatArray:
        """Return log likelihoods of `groups` of rigid `views`, with a column for each of `log_prior`."""
        has_new, stored_count = len(log_prior) > len(self.classes_), len(self.views_) / len(self.classes_)
        values, is_open = np.empty((len(views), len(log_prior))), np.ones(len(views), bool)
        if mode is not AccuracyMode.ALL:
            if has_new:
                values = self._gallery.estimate_novelty(
                    views, self.log_prior_, log_prior[-1], self._is_prior_learned()
                )[0].value
            else:
                values = self._estimate_targets(views, mode).value
            winners = find_certain_winners(values, groups, stored_count, log_prior)
            is_open = ((winners < 0) | (winners == len(self.classes_)))[groups]
        if is_open.any():
            values[is_open, : len(self.classes_)] = self.log_likelihood(views[is_open])
            if has_new:
                values[is_open, -1:] = self._gallery.estimate_new_object(
                    views[is_open], 0.0, self._is_prior_learned()
                ).value
        return pool_log_likelihoods(values, groups, stored_count)

    def _get_tolerance(self) -> float:
        return np.inf if self._population else super()._get_tolerance()

    def _get_shared_sites(self) -> tuple[str, ...]:
        sites = (self.shared_sites,) if isinstance(self.shared_sites, str) else self.shared_sites
        if not isinstance(sites, Iterable) or not all(isinstance(name, str) for name in sites):
            raise ValueError(f"shared_sites must be a sequence of site names, not {sites!r}.")
        if len(sites := tuple(sites)) and not callable(self.world):
            raise ValueError(
                f"shared_sites={sites} names sites of a NumPyro program, but world is {self.world!r}."
            )
        return sites

    def _get_representation(self) -> Representation:
        return Representation.POSTERIOR

    def _get_log_evidence(self) -> Estimate:
        self._check_fitted()
        with self._limit_threads():
            return (self._population or self._gallery).log_evidence

    def _add_y_axis(self, tree: "DataTree") -> "DataTree":
        """Record the y direction of the stored views in the attributes of `tree`, if it is known."""
        if self._coordinate_system.y_axis:
            tree.attrs["y_axis"] = self._coordinate_system.y_axis
        return tree

    def _get_class_index(self, label: Hashable) -> int:
        if label not in (labels := self.classes_.tolist()):
            raise ValueError(f"No stored view has the label {label!r}. The first labels are {labels[:8]}.")
        return int(labels.index(label))

    def _build_request(self, chains: int, draws: int) -> PosteriorRequest:
        chains, draws = validation.validate_count(chains, "chains"), validation.validate_count(draws, "draws")
        return PosteriorRequest(chains, draws, self.points_ or range(self.views_.shape[1]), self.classes_)
