"""Levenberg-Marquardt minimization of the costs of `linearization`, on the device.

A launch takes a few steps from each start. Between launches the host drops the starts that have converged,
and those that cannot approach the best start of their problem.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from bayesview.backend.batching import map_batches
from bayesview.backend.trees import move_batch_first, move_batch_last, put_rows, take_rows
from bayesview.backend.types import FloatArray, IndexArray, Tensor
from bayesview.density import gaussian, latents
from bayesview.density.latents import LatentLayout, ViewProblem
from bayesview.geometry.algebra import concatenate_arrays, end_fusion, get_namespace, sum_axis
from bayesview.inference import tuning
from bayesview.inference.modes.least_squares import is_worth_stepping, update_damping
from bayesview.inference.modes.linearization import PoseHypothesis, Quadratic, linearize_poses


class PoseIterate(NamedTuple):
    """A hypothesis and the quadratic model at it."""

    hypothesis: PoseHypothesis
    quadratic: Quadratic
    decrease: Tensor  # Of the cost, as predicted for the next step.

    @property
    def cost(self) -> FloatArray:
        """The cost of `hypothesis`, which is infinite if it could not be computed."""
        return self.quadratic.cost

    @property
    def log_peak(self) -> FloatArray:
        """The log density plus as much of the next step's gain as the model can predict, or else -1e30."""
        peak = self.quadratic.log_density.astype(float) + np.minimum(
            self.decrease, tuning.POSE_MAX_TRUSTED_DECREASE
        )
        return np.nan_to_num(peak, nan=-1e30, posinf=-1e30, neginf=-1e30)


class _State(NamedTuple):
    iterate: PoseIterate
    damping: Tensor
    delta: Tensor  # (d,): the next step
    is_active: Tensor


def optimize_poses(
    layout: LatentLayout,
    problem: ViewProblem,
    problem_index: IndexArray,
    start: PoseHypothesis,
    max_steps: int,
    marginal: bool = True,
    compiled: bool = True,
) -> PoseIterate:
    """Minimize the cost from each row of `start`, in row `problem_index` of `problem` and in its float type.

    `compiled=False` uses NumPy, for jobs too small to amortize a compilation.
    """
    dtype, count = problem.views.dtype, len(problem_index)
    point, inlier_mask = start.point.astype(dtype), start.inlier_mask.astype(dtype)
    curvature, infinite = (
        np.tile(np.eye(layout.size, dtype=dtype), (count, 1, 1)),
        np.full(count, np.inf, dtype),
    )
    iterate = PoseIterate(
        PoseHypothesis(point, start.outlier_index.astype(np.int32), inlier_mask),
        Quadratic(infinite, np.zeros_like(point), curvature, -infinite),
        np.ones(count, dtype),
    )
    # The first step is zero. It only evaluates the start, and its infinite gain ratio lowers the damping.
    damping = np.full(count, tuning.POSE_INITIAL_DAMPING / tuning.LM_DAMPING_FACTORS[-1], dtype)
    state = _State(iterate, damping, np.zeros_like(point), np.ones(count, bool))
    batch_size = max(latents.get_batch_size(problem) * 4 // dtype.itemsize, tuning.POSE_MIN_BATCH_SIZE)
    launch_steps = partial(
        map_batches,
        _take_steps,
        batch_size,
        static=(layout, marginal),
        dtype=dtype,
        batches_per_launch=tuning.POSE_BATCHES_PER_LAUNCH,
    )
    for done_count in range(0, max_steps + 1, tuning.POSE_STEPS_PER_LAUNCH):
        if not state.is_active.any():
            break
        step_count = min(max_steps + 1 - done_count, tuning.POSE_STEPS_PER_LAUNCH)
        rows = np.flatnonzero(state.is_active) if done_count else slice(None)  # A slice copies nothing.
        arguments = take_rows(state, rows), take_rows(problem, problem_index[rows])
        if compiled:
            put_rows(state, rows, launch_steps(*arguments, shared=(np.int32(step_count),)))
        else:
            batch, data = move_batch_last(arguments)
            with np.errstate(all="ignore"):
                for _ in range(step_count):
                    batch = _take_step(layout, marginal, batch, data)
            put_rows(state, rows, move_batch_first(batch))
        least_cost = np.full(len(problem.views), np.inf)
        np.minimum.at(least_cost, problem_index, iterate.cost.astype(float))
        projected_cost = iterate.cost - tuning.POSE_PRUNE_LOOKAHEAD_STEPS * iterate.decrease
        state.is_active[~(projected_cost < least_cost[problem_index] + tuning.POSE_PRUNE_MARGIN)] = False
    return iterate


def _take_steps(
    layout: LatentLayout, marginal: bool, count: Tensor, state: _State, data: ViewProblem
) -> _State:
    """Take up to `count` steps from each active entry of `state`, whose batch axis is last."""
    return jax.lax.while_loop(
        lambda carry: (carry[0] < count) & carry[1].is_active.any(),
        lambda carry: (carry[0] + 1, _take_step(layout, marginal, carry[1], data)),
        (0 * count, state),
    )[1]


def _take_step(layout: LatentLayout, marginal: bool, state: _State, data: ViewProblem) -> _State:
    xp, (iterate, damping, delta, is_active) = get_namespace(state.delta), state
    hypothesis = iterate.hypothesis._replace(point=end_fusion(iterate.hypothesis.point + delta))
    trial = PoseIterate(
        hypothesis, linearize_poses(layout, marginal, hypothesis, data).quadratic, iterate.decrease
    )
    is_finite = xp.isfinite(trial.cost + sum_axis(sum_axis(trial.quadratic.curvature)))
    gain_ratio = end_fusion(xp.where(is_finite, (iterate.cost - trial.cost) / iterate.decrease, -1))
    is_accepted = end_fusion(is_active & (gain_ratio > 0))
    iterate = end_fusion(jax.tree.map(partial(xp.where, is_accepted), trial, iterate))
    damping = end_fusion(xp.where(is_active, update_damping(damping, gain_ratio), damping))
    delta, decrease = _solve_step(iterate.quadratic, damping, data.weights.shape[1])
    tolerance = tuning.POSE_MARGINAL_TOL if marginal else tuning.POSE_JOINT_TOL
    is_active = is_active & is_worth_stepping(decrease, damping, tolerance)
    return _State(iterate._replace(decrease=decrease), damping, delta, is_active)


def _solve_step(quadratic: Quadratic, damping: Tensor, point_count: int) -> tuple[Tensor, Tensor]:
    """Return the damped step (d,) in `quadratic`, and the decrease of the cost that it predicts."""
    _, gradient, curvature, _ = quadratic
    # A weak direction has a curvature of about k. A large gradient shortens the step further.
    ridge = end_fusion(damping * (point_count + sum_axis(gradient**2) ** 0.5))
    identity = np.eye(len(gradient))[..., None]
    columns = concatenate_arrays([identity, gradient[:, None]], 1)
    whitened = gaussian.whiten_columns(curvature + ridge * identity, columns)[1]
    delta = end_fusion(-sum_axis(whitened[:, :-1] * whitened[:, -1:]))
    delta = end_fusion(delta / end_fusion(abs(delta / tuning.POSE_MAX_STEP).max(0, initial=1)))
    return delta, end_fusion(-sum_axis(delta * (gradient + sum_axis(curvature * delta[:, None]) / 2)))
