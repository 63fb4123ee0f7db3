"""Likelihoods when the stored views do not span the space of views.

Distances then determine a target's projection p onto the span and its height h above it, but not the unit
direction u of that offset. Noisy distances d leave p and h uncertain too. The likelihood is

    E[P(p + h u | object)],    u uniform,    (p, h) ~ h^(n - 1) prod_j N(d_j; |p + h u - v_j|, s^2),

for stored views v_j, a null space of n dimensions, and noise s: an average over all views that have those
distances. With exact distances and n = 1 it has two terms. Otherwise each pair of a target and an object is
an integral by adaptive importance sampling, which treats P(view | object) as a black box.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import gammaln, logsumexp, softmax

from bayesview.backend.batching import split_range
from bayesview.backend.trees import concatenate_rows, take_rows
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.density.gram import build_measurement_matrix
from bayesview.geometry.points import center_points
from bayesview.inference import tuning
from bayesview.inference.estimate import (
    AccuracyMode,
    Estimate,
    LogIntegral,
    Method,
    StoppingCriterion,
    sum_estimates,
)
from bayesview.inference.scheduler import Query, estimate_all_pairs, estimate_relevant_pairs
from bayesview.inference.scorers.interface import PairBounds, SchedulingPolicy
from bayesview.inference.weights import compute_effective_size
from bayesview.similarity.direction_mixture import DirectionMixture, fit_mixture
from bayesview.similarity.embedding import Embedding, Location, compute_distances
from bayesview.similarity.frames import Isometry

VIEW_TOL_SHARE = 0.7
"""The tolerance of each view's likelihood, relative to that of their average. The rest is for sampling."""

_DEFAULT_TOL = 0.04  # For an observer that has no `tol`: the default of those that do.
_EXACT_MISFIT = 1e-5  # Of the root mean square distance: smaller residuals are rounding errors of float32.
_PILOT_DRAWS = 64  # The first round, whose best view bounds the likelihood heuristically.
_PILOT_ALLOWANCE = 0.5  # That bound adds this fraction of the pair's deficit from the target's best view.
_WARM_UP_DRAWS = 256  # In each round until the proposal is adapted. It is also the smallest counted round.
_MAX_WARM_UP_ROUNDS = 24  # Each about halves the distance to the mass.
_MIN_DRAWS_PER_DIMENSION = 8  # Weights are tempered to this effective size before the proposal is fitted.
_MAX_DRAWS = 2**16  # For one pair.
_FITTED_DRAWS = 2**12  # The proposal is fitted to the latest draws, and a round has at most as many.
_DEFENSIVE_SHARE = 0.05  # Of the initial proposal in each later one, which bounds the weights.
_ERROR_INFLATION = 1.15  # The sample variance of heavy-tailed weights is usually too low.
_BATCH_PAIRS = 256  # The pairs whose draws are held at once.

_POLICY = SchedulingPolicy(tuning.SCHEDULER_COSTLY_MIN_STAKE, tuning.SCHEDULER_COSTLY_NEGLIGIBLE_SHARE)

ScoreViews = Callable[[FloatArray, int, AccuracyMode], Estimate]
"""Returns the log likelihoods (m,) of views (m, k, 2) for the object of an index, to an accuracy."""


class ModelBase(NamedTuple):
    """The stored views, as far as the average needs them."""

    embedding: Embedding
    isometry: Isometry
    null_directions: FloatArray  # (n, 2k)
    object_views: Sequence[FloatArray]  # They and the next two fields determine only the initial proposals.
    view_noise: float
    known_position: bool


def needs_sampling(embedding: Embedding, null_directions: FloatArray) -> bool:
    """Return whether infinitely many views fit a target's distances."""
    return len(null_directions) > (not _estimate_distance_noise(embedding))


def get_sampled_tolerance(tol: float) -> float:
    """Return the tolerance of a sampled average for an observer whose own is `tol`, which may be infinite."""
    return max(tol, tuning.GAUSSIAN_MIN_TOL) if np.isfinite(tol) else _DEFAULT_TOL


def _estimate_distance_noise(embedding: Embedding) -> float:
    """Return the standard deviation of a distance, or 0. The misfit's zero diagonal does not count."""
    count = len(embedding.vectors)
    is_noisy = count > 1 and embedding.misfit > _EXACT_MISFIT * embedding.rms_distance
    return embedding.misfit * (count / (count - 1)) ** 0.5 if is_noisy else 0.0


def average_over_views(
    score_views: ScoreViews,
    base: ModelBase,
    distances: FloatArray,
    location: Location,
    query: Query | None,
    tol: float,
) -> Estimate:
    """Return the likelihoods (m, objects) of targets at `distances` (m, stored), as `query` needs them."""
    object_count = len(base.object_views)

    def estimate_batch(rows: slice) -> Estimate:
        targets = [
            _Target(base, distances[row], take_rows(location, row)) for row in range(rows.start, rows.stop)
        ]
        pairs = _Pairs(score_views, base, targets, tol)
        if query is None:
            return estimate_all_pairs(pairs, (len(targets), object_count), tol)
        return estimate_relevant_pairs(pairs, query._replace(log_rival=query.log_rival[rows]), tol, _POLICY)

    return concatenate_rows(map(estimate_batch, split_range(len(distances), _BATCH_PAIRS // object_count)))


def average_over_reflections(
    score_views: Callable[[FloatArray], Estimate], base: ModelBase, location: Location, tol: float
) -> Estimate:
    """Return the mean likelihoods (m, objects) of the two views at `location`, for n = 1."""
    projections = base.isometry.map_to_views(location.coordinates)
    offsets = np.outer(location.span_distance, base.null_directions).reshape(projections.shape)
    terms = score_views(np.concatenate([projections + offsets, projections - offsets]))
    terms = Estimate._make(field.reshape(2, len(projections), -1) for field in terms)
    return sum_estimates(terms, 0, tol).add_offset(-np.log(2))


class _Target:
    """The views that fit one target's `distances`. A point (x, u) has (p, h) = center + x @ factor."""

    def __init__(self, base: ModelBase, distances: FloatArray, location: Location) -> None:
        self.base, self.distances, self.direction_size = base, distances, len(base.null_directions)
        self.center = np.append(location.coordinates, location.span_distance)
        self.factor = np.zeros((0, len(self.center)))
        self.log_total = LogIntegral(0.0, 0.0)
        self.noise = noise = _estimate_distance_noise(base.embedding)
        if not noise:
            return
        # Noise hides a height up to about this one. The ridge keeps the draws within reach of the distances.
        self.center[-1] = max(self.center[-1], np.sqrt(noise * distances.mean()))
        slopes = self.center - np.pad(base.embedding.vectors, ((0, 0), (0, 1)))
        slopes /= noise * np.linalg.norm(slopes, axis=1, keepdims=True)
        precision = slopes.T @ slopes + np.eye(len(self.center)) * (3 / max(distances.mean(), noise)) ** 2
        self.factor = np.linalg.inv(np.linalg.cholesky(precision))
        integral = _Integral(self, self.build_proposal(np.empty(0)))
        while integral.needs_draws(_DEFAULT_TOL / 4):
            count = len(integral.draw_views(_DEFAULT_TOL / 4))
            integral.add_scores(Estimate.from_closed_form(np.zeros(count)))
        # Standardizing x by its fitted moments makes the initial proposals of the objects accurate in x.
        mean, factor = integral.compute_moments(len(self.factor))
        self.center, self.factor = self.center + mean @ self.factor, factor @ self.factor
        value, error = integral.estimate[:2]
        self.log_total = LogIntegral(value - np.linalg.slogdet(factor)[1], error)

    def convert_to_views(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the views (m, k, 2) at `points`, and their log prior density, normalized by `log_total`."""
        size, (embedding, isometry, null_directions, *_) = self.direction_size, self.base
        position = self.center + points[:, :-size] @ self.factor
        views, heights = isometry.map_to_views(position[:, :-1]), position[:, -1]
        views += (heights[:, None] * points[:, -size:] @ null_directions).reshape(views.shape)
        log_prior = np.full(
            len(points), gammaln(size / 2) - np.log(2 * np.pi ** (size / 2)) - self.log_total.value
        )
        if noise := self.noise:
            residuals = compute_distances(position[:, :-1], embedding.vectors, heights) - self.distances
            log_prior += (size - 1) * np.log(np.abs(heights)) - ((residuals / noise) ** 2).sum(1) / 2
            log_prior[heights < 0] = -np.inf
        return views, log_prior

    def build_proposal(self, views: FloatArray) -> DirectionMixture:
        """Return a mixture of uniform directions and those of linear combinations of any `views`."""
        size, count = self.direction_size, len(self.factor)
        directions = [(np.zeros(size), np.eye(size) / size)]
        if len(views) and self.center[-1] > 1e-6 * self.base.view_noise:
            directions += [self._condition_combination(views, factor) for factor in (2, 2, 8)]
        mean, covariance = (
            np.zeros((len(directions), count + size)),
            np.tile(1.5 * np.eye(count + size), (len(directions), 1, 1)),
        )
        mean[:, count:], covariance[:, count:, count:] = zip(*directions, strict=True)
        return DirectionMixture(np.full(len(mean), 1 / len(mean)), mean, covariance, size)

    def _condition_combination(self, views: FloatArray, noise_factor: float) -> tuple[FloatArray, FloatArray]:
        """Return the mean and covariance of u, if the target is a Gaussian linear combination of `views`."""
        _, isometry, null_directions, _, noise, known_position = self.base
        matrix, height = (
            build_measurement_matrix(views if known_position else center_points(views)),
            self.center[-1],
        )
        covariance = matrix @ matrix.T / matrix.shape[1]
        # One view does not constrain depth, so a third of the shape's variance is unexplained.
        variance = noise_factor * noise**2 + (len(views) == 1) * np.trace(covariance) / len(covariance) / 3
        point_precision = np.linalg.inv(covariance + variance * np.eye(len(covariance)))
        if not known_position:
            point_precision = center_points(center_points(point_precision).T)
        cross_precision = height * null_directions @ np.kron(point_precision, np.eye(2))
        values, axes = np.linalg.eigh(height * cross_precision @ null_directions.T)
        information = -axes.T @ cross_precision @ isometry.map_to_views(self.center[None, :-1]).ravel()
        # A multiple of |u|^2 is constant on the sphere. This one gives the Gaussian a mean square of 1.
        values = values - values[0]
        upper = len(values) + np.linalg.norm(information) + 1
        shift = brentq(lambda x: ((information / (values + x)) ** 2 + 1 / (values + x)).sum() - 1, 0.5, upper)
        return axes @ (information / (values + shift)), axes / (values + shift) @ axes.T


class _Round(NamedTuple):
    points: FloatArray
    log_weights: FloatArray


class _Integral:
    """The integral of one pair. Its draws depend on no other pair."""

    def __init__(self, target: _Target, proposal: DirectionMixture) -> None:
        self.target, self.initial, self.proposal = target, proposal, proposal
        self.rng, self.rounds, self.is_adapted = np.random.default_rng(0), list[_Round](), False
        self.draw_count, self.max_score = 0, -np.inf
        self.estimate = take_rows(Estimate.create_empty(1), 0)
        # For each counted round: its log mean weight, relative variance, draws and error of the scores.
        self._results: list[tuple[float, float, int, float]] = []
        self._sampling_error = self._score_error = np.inf

    def needs_draws(self, tol: float) -> bool:
        """Return whether more draws are within the budget, and would help to meet `tol`."""
        return self._sampling_error > self._get_sampling_tol(tol) and self.draw_count < _MAX_DRAWS

    def draw_views(self, tol: float) -> FloatArray:
        """Return the views of the next round, whose scores go to `add_scores`."""
        count = _WARM_UP_DRAWS if self.rounds else _PILOT_DRAWS
        if self._results:
            counted = sum(result[2] for result in self._results)
            missing = counted * ((self._sampling_error / self._get_sampling_tol(tol)) ** 2 - 1)
            count = int(np.clip(min(missing, 2 * self._results[-1][2]), _WARM_UP_DRAWS, _FITTED_DRAWS))
        points = self.proposal.draw_points(count, self.rng)
        views, log_prior = self.target.convert_to_views(points)
        self._pending = _Round(points, log_prior - self.proposal.compute_log_density(points))
        return views

    def add_scores(self, scores: Estimate) -> None:
        """Weight the last draws by their `scores`, and update the estimate and the proposal."""
        points, log_weights = self._pending
        log_weights = np.maximum(log_weights + scores.value, -1e300)
        weights, count = softmax(log_weights), len(points)
        self.draw_count, self.max_score = self.draw_count + count, max(self.max_score, scores.value.max())
        value, error = logsumexp(log_weights) - np.log(count), np.inf
        if self.is_adapted:
            # The scores share random numbers, so their errors may add in full.
            self._results.append(
                (value, (weights**2).sum() - 1 / count, count, weights @ np.fmin(scores.error, 1))
            )
            value, error = self._combine_rounds()
        self.estimate = Estimate._make([value, error, scores.method[weights.argmax()], self.estimate.status])
        self.rounds.append(_Round(points, log_weights))
        self._adapt_proposal()

    def compute_moments(self, size: int) -> tuple[FloatArray, FloatArray]:
        """Return the last round's mean of the first `size` coordinates, and their covariance's factor."""
        points, weights = self.rounds[-1].points[:, :size], softmax(self.rounds[-1].log_weights)
        deviations = points - weights @ points
        return weights @ points, np.linalg.cholesky(
            weights * deviations.T @ deviations + 1e-9 * np.eye(size)
        ).T

    def _get_sampling_tol(self, tol: float) -> float:
        other_variance = np.nan_to_num(self._score_error, posinf=0) ** 2 + self.target.log_total.error**2
        return float(np.sqrt(max(tol**2 - other_variance, tol**2 / 4)))

    def _combine_rounds(self) -> tuple[float, float]:
        """Return the mean of the counted rounds, and its error. Later proposals count for more."""
        values, variances, counts, score_errors = np.transpose(self._results)
        fractions = counts * np.cumsum(counts) ** 0.5
        terms = values + np.log(fractions / fractions.sum())
        shares = softmax(terms)
        self._sampling_error = _ERROR_INFLATION * np.sqrt(shares**2 @ np.maximum(variances, 0))
        self._score_error = shares @ score_errors
        errors = self._sampling_error, self._score_error, self.target.log_total.error
        return float(logsumexp(terms)), float(np.linalg.norm(errors))

    def _adapt_proposal(self) -> None:
        """Fit the proposal to the latest rounds, each in proportion to its effective size after tempering."""
        while sum(len(one.points) for one in self.rounds[1:]) >= _FITTED_DRAWS:
            del self.rounds[0]
        min_size = min(_MIN_DRAWS_PER_DIMENSION * self.initial.mean.shape[1], len(self.rounds[-1].points) / 3)
        last, power = self.rounds[-1].log_weights, 1.0
        while power > 1e-12 and compute_effective_size(softmax(power * last)) < min_size:
            power *= 0.7
        if not self.is_adapted:
            # Until the weights need no tempering, earlier rounds show only where the mass is not.
            self.is_adapted = (
                power == 1 and self.draw_count > _PILOT_DRAWS
            ) or self.draw_count > _MAX_WARM_UP_ROUNDS * _WARM_UP_DRAWS
        rounds = self.rounds[-1 if power < 0.3 else 0 :]
        weights = [softmax(power * one.log_weights) for one in rounds]
        pooled = np.concatenate([x * compute_effective_size(x) for x in weights])
        points = np.concatenate([one.points for one in rounds])
        fitted = fit_mixture(points, pooled / pooled.sum(), self.initial.direction_size, self.rng)
        self.proposal = fitted.blend(
            self.initial, _DEFENSIVE_SHARE if self.draw_count > _PILOT_DRAWS else 0.5
        )


class _Pairs:
    """The `PairScorer` of `targets`. Each round scores all draws for one object in one call."""

    def __init__(self, score_views: ScoreViews, base: ModelBase, targets: list[_Target], tol: float) -> None:
        self.score_views, self.tol = score_views, tol
        self.integrals = np.array(
            [[_Integral(one, one.build_proposal(views)) for views in base.object_views] for one in targets]
        )
        rows, columns = np.indices(self.integrals.shape).reshape(2, -1)
        self._run_round(rows, columns, np.full(self.integrals.size, tol))

    def bound_pairs(self) -> PairBounds:
        values = np.vectorize(lambda one: one.estimate.value)(self.integrals)
        best = np.maximum(np.vectorize(lambda one: one.max_score)(self.integrals), -1e300)
        upper = best + _PILOT_ALLOWANCE * (best.max(1, keepdims=True) - best)
        return PairBounds(
            upper, Estimate.from_laplace(values)._replace(method=np.full(values.shape, Method.BOUND, np.int8))
        )

    def tighten_bounds(self, rows: IndexArray, columns: IndexArray) -> FloatArray:
        return np.full(len(rows), np.inf)

    def estimate_pairs(self, rows: IndexArray, columns: IndexArray, criterion: StoppingCriterion) -> Estimate:
        integrals = self.integrals[rows, columns]
        while True:
            estimate = Estimate._make(map(np.array, zip(*(one.estimate for one in integrals), strict=True)))
            needs_draws = [one.needs_draws(tol) for one, tol in zip(integrals, criterion.tol, strict=True)]
            if not (is_active := criterion.is_unmet_by(estimate) & needs_draws).any():
                return estimate._replace(status=criterion.get_status(estimate))
            self._run_round(rows[is_active], columns[is_active], criterion.tol[is_active])

    def _run_round(self, rows: IndexArray, columns: IndexArray, tol: FloatArray) -> None:
        integrals = self.integrals[rows, columns]
        # Draws that only adapt the proposal need no accurate scores.
        modes = np.array(
            [AccuracyMode.LEADING if one.is_adapted else AccuracyMode.RATIOS for one in integrals]
        )
        for column, mode in sorted(set(zip(columns.tolist(), modes.tolist(), strict=True))):
            index = np.flatnonzero((columns == column) & (modes == mode))
            views = [integrals[i].draw_views(tol[i]) for i in index]
            scores = self.score_views(np.concatenate(views), column, AccuracyMode(mode))
            ends = np.cumsum([len(one) for one in views])
            for integral, start, end in zip(
                integrals[index], ends - np.diff(ends, prepend=0), ends, strict=True
            ):
                integral.add_scores(take_rows(scores, slice(start, end)))
