"""The posterior of each stored object in a rich world: one Gaussian, or the mixture

    p(M | T) = integral of p(M | T, poses) p(poses | T),

which is represented by rounds of draws of the poses.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from bayesview.backend.threads import map_threads
from bayesview.backend.trees import take_rows
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.density.gaussian import GaussianShape, invert_precisions
from bayesview.density.latents import ShapeBelief, decode_cameras
from bayesview.inference import tuning
from bayesview.inference.beliefs import (
    BeliefSummary,
    CommonFrame,
    PoseSamples,
    build_summary,
    condition_on_poses,
    summarize_shape,
)
from bayesview.inference.estimate import LogIntegral, StoppingCriterion
from bayesview.inference.integrate import all_poses, new_view, sequential_views
from bayesview.inference.integrate.proposal import Mixture
from bayesview.inference.learning.view_selection import stack_by_view_count
from bayesview.inference.resolved_world import ResolvedWorld, StandardizedViews
from bayesview.inference.weights import draw_indices

MAX_JOINT_VIEWS = tuning.JOINT_MAX_STORED_VIEWS
"""The maximum number of stored views whose poses are integrated jointly."""


class GaussianObject:
    """An object whose shape has the Gaussian `belief`: the prior, or an approximation to a posterior."""

    log_evidence = LogIntegral(np.zeros(()), np.zeros(()))
    fit = None

    def __init__(self, resolved: ResolvedWorld, belief: ShapeBelief) -> None:
        self.belief, shape = belief, belief.shape
        within = invert_precisions(shape.precision)
        summary = summarize_shape(shape.mean, within, shape.modes, resolved.weights, 1.0)
        self.summary = build_summary(
            resolved, summary, within[:, :, None], belief.direction_sum, belief.alignment
        )

    @classmethod
    def from_shape(
        cls,
        resolved: ResolvedWorld,
        shape: FloatArray,
        covariances: FloatArray | None = None,
        direction_sum: FloatArray | None = None,
    ) -> Self:
        """Return the object with mean `shape` (k, 3) and point `covariances` (k, 3, 3), in the user's units.

        `direction_sum` (3,) is in the frame of `shape`. None means the world's direction.
        """
        covariances = np.zeros((len(shape), 3, 3)) if covariances is None else covariances / resolved.noise**2
        precision = np.moveaxis(np.linalg.inv(covariances + tuning.BELIEF_MIN_VARIANCE * np.eye(3)), 0, -1)
        mean = (shape - shape.mean(0) * (not resolved.known_position)).T / resolved.noise
        belief = resolved.build_belief(GaussianShape(mean, precision, np.empty((3, 0, len(shape)))))
        return cls(
            resolved, belief if direction_sum is None else belief._replace(direction_sum=direction_sum)
        )


class ObjectFit(NamedTuple):
    """What fitting computes for one object. `mixture` is for its first `MAX_JOINT_VIEWS` views."""

    log_evidence: LogIntegral
    mixture: Mixture | None
    draws: PoseSamples  # With many views, the first sweep. Otherwise a few draws, as starts for searches.
    frame: CommonFrame
    summary: BeliefSummary


class SampledObject:
    """An object with `stored` views, and their `fit`."""

    def __init__(self, resolved: ResolvedWorld, stored: StandardizedViews, fit: ObjectFit, seed: int) -> None:
        self.resolved, self.stored_views, self.fit, self.seed = resolved, stored, fit, seed
        self.log_evidence, self.summary = fit.log_evidence, fit.summary
        self.is_joint = len(stored.views) <= MAX_JOINT_VIEWS
        self._sweeps, self._lock = [fit.draws], threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return SampledObject, (self.resolved, self.stored_views, self.fit, self.seed)

    def get_round_poses(self, index: int) -> PoseSamples:
        """Return the stored poses of round `index`. For many views, each round is a Gibbs sweep."""
        if self.is_joint:
            stack, mixtures = take_rows(self.stored_views, None), [self.fit.mixture]
            return _resample_poses(self.resolved, stack, mixtures, self.seed, index, new_view.ROUND_SIZE)[0]
        with self._lock:
            while len(self._sweeps) <= index:
                rng = _create_rng(self.seed, len(self._sweeps))
                self._sweeps.append(
                    sequential_views.run_gibbs_sweep(self.resolved, self.stored_views, self._sweeps[-1], rng)
                )
        return self._sweeps[index]

    def compute_beliefs(self, index: int) -> ShapeBelief:
        """Return the belief given each draw of round `index`, in the frame of `summary`."""
        rng = _create_rng(self.seed, index, 1)
        shapes, draws = condition_on_poses(self.resolved, self.stored_views, self.get_round_poses(index), rng)
        return self.fit.frame.build_beliefs(self.resolved, shapes, draws)


def fit_objects(
    resolved: ResolvedWorld,
    objects: Sequence[StandardizedViews],
    tol: float,
    seed: int,
    joint_tol: float = 0.0,
    fits: Sequence[ObjectFit | None] | None = None,
) -> list[GaussianObject | SampledObject]:
    """Fit each of `objects` that has no entry in `fits`, with a standard error of `tol` in the log evidence.

    That is the evidence of its first views. If it has no others, a looser `joint_tol` applies.
    """
    fits = list(fits or [None] * len(objects))

    def fit_stack(stack: tuple[IndexArray, StandardizedViews]) -> None:
        rows, stored = stack
        tols = np.array([max(tol, joint_tol * (len(objects[row].views) <= MAX_JOINT_VIEWS)) for row in rows])
        integrals, mixtures = _integrate_stack(resolved, stored, tols, seed)
        has_more = max(len(objects[row].views) for row in rows) > MAX_JOINT_VIEWS
        draw_count = new_view.ROUND_SIZE if has_more else tuning.BELIEF_SUMMARY_DRAWS
        draws = _resample_poses(resolved, stored, mixtures, seed, 0, draw_count)
        for index, row in enumerate(rows):
            first = take_rows(integrals, index), mixtures[index], draws[index]
            fits[row] = _complete_fit(resolved, objects[row], *first, seed)

    pending = [
        take_rows(x, slice(0 if fit else MAX_JOINT_VIEWS)) for x, fit in zip(objects, fits, strict=True)
    ]
    has_many_views = max(len(stored.views) for stored in objects) > MAX_JOINT_VIEWS
    stacks = stack_by_view_count(pending, 1 if has_many_views else tuning.JOINT_STACK_SIZE)
    map_threads(fit_stack, stacks, "Fitting objects")
    prior_object = GaussianObject(resolved, resolved.prior)
    return [
        SampledObject(resolved, x, fit, seed) if fit else prior_object
        for x, fit in zip(objects, fits, strict=True)
    ]


def find_fits(
    fitted: Sequence[GaussianObject | SampledObject], objects: Sequence[StandardizedViews]
) -> list[ObjectFit | None]:
    """Return for each of `objects` the fit of the one among `fitted` that has the same views, if any."""

    def get_key(stored: StandardizedViews) -> bytes:
        return stored.views.tobytes() + stored.weights.tobytes()

    fits = {get_key(one.stored_views): one.fit for one in fitted if isinstance(one, SampledObject)}
    return [fits.get(get_key(stored)) for stored in objects]


def refine_objects(objects: Sequence[SampledObject], tols: FloatArray) -> list[SampledObject]:
    """Return `objects` of few views, with their poses integrated again to the tolerances `tols`."""
    result = list(objects)

    def refine_stack(stack: tuple[IndexArray, StandardizedViews]) -> None:
        (rows, stored), resolved, seed = stack, objects[0].resolved, objects[0].seed
        integrals, mixtures = _integrate_stack(resolved, stored, tols[rows], seed)
        for index, row in enumerate(rows):
            fit = objects[row].fit._replace(log_evidence=take_rows(integrals, index), mixture=mixtures[index])
            result[row] = SampledObject(resolved, objects[row].stored_views, fit, seed)

    stacks = stack_by_view_count([one.stored_views for one in objects], tuning.JOINT_STACK_SIZE)
    map_threads(refine_stack, stacks, "Refining objects")
    return result


def _integrate_stack(
    resolved: ResolvedWorld, stored: StandardizedViews, tols: FloatArray, seed: int
) -> tuple[LogIntegral, list[Mixture | None]]:
    layout, criterion = resolved.build_layout(stored.weights.shape[1]), StoppingCriterion(tols, tols - np.inf)
    return all_poses.integrate_all_poses(
        layout, resolved.build_problem(stored), criterion, seed, tuning.STORED_BUDGETS
    )


def _complete_fit(
    resolved: ResolvedWorld,
    stored: StandardizedViews,
    log_evidence: LogIntegral,
    mixture: Mixture | None,
    draws: PoseSamples,
    seed: int,
) -> ObjectFit:
    """Extend the `log_evidence` and `draws` of the first `stored` views to all, and summarize the shape."""
    is_joint, count = len(stored.views) <= MAX_JOINT_VIEWS, tuning.BELIEF_SUMMARY_DRAWS
    if not is_joint:
        draws, (value, error) = sequential_views.extend_draws(resolved, stored, draws, _create_rng(seed, 0))
        log_evidence = LogIntegral(log_evidence.value + value, np.hypot(log_evidence.error, error))
    shapes, first = condition_on_poses(
        resolved, stored, take_rows(draws, slice(count)), _create_rng(seed, 0, 1)
    )
    frame = CommonFrame.from_shapes(resolved, shapes)
    summary = frame.summarize_beliefs(resolved, frame.build_beliefs(resolved, shapes, first))
    draws = take_rows(draws, np.arange(tuning.JOINT_START_DRAWS)) if is_joint else draws
    return ObjectFit(log_evidence, mixture, draws, frame, summary)


def _resample_poses(
    resolved: ResolvedWorld,
    stack: StandardizedViews,
    mixtures: Sequence[Mixture | None],
    seed: int,
    index: int,
    count: int,
) -> list[PoseSamples]:
    """Return `count` equally weighted draws of the poses of each object in `stack`, for round `index`."""
    layout, problem = resolved.build_layout(stack.weights.shape[1]), resolved.build_problem(stack)
    selected = []
    for points, weights in all_poses.draw_weighted_poses(layout, problem, mixtures, count, seed + 1 + index):
        rng = _create_rng(seed, index, 2)
        selected.append(points[rng.permutation(draw_indices(rng, weights, count))])
    # Every problem has the world's prior, which alone determines the frame.
    cameras = decode_cameras(layout, np.concatenate(selected), take_rows(problem, slice(1)))
    return [PoseSamples(one, None) for one in np.split(cameras, len(selected))]


def _create_rng(seed: int, *stream: int) -> np.random.Generator:
    return np.random.default_rng([seed, len(stream), *stream])
