"""The modes of `density.relative_poses`, found inside a kernel.

Expectation-maximization over the shape M moves each start into a basin, at about a thirtieth of the cost of
a Newton step. With X = E[T'M] and S = E[M'M], each camera takes the step

    A_i <- polar(X_i / gain_i + A_i (c I - S)),    c = tr(S) / 2.

In each further pass, the best results are perturbed in ways that a flat or long shape cannot detect, or one
view is given a random pose, and they are refined again. Newton's method finishes the last pass's results and
the best of the earlier ones. Arrays in the steps have their starts along the last axis.
"""

from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from scipy.spatial.transform import Rotation

from bayesview.backend.trees import move_batch_first, move_batch_last, take_rows
from bayesview.backend.types import FloatArray, PyTree, Tensor
from bayesview.density.relative_poses import GRAM_DENSITY, GramData, compute_log_likelihood
from bayesview.geometry.algebra import compute_adjugate, dot, multiply_small, rsqrt
from bayesview.geometry.factorizations import estimate_principal_axes
from bayesview.geometry.rotations import cameras_to_angles, cameras_to_rotations
from bayesview.inference import tuning
from bayesview.inference.modes.newton import Mode, maximize_newton
from bayesview.inference.modes.starts import generate_flips


class _Candidates(NamedTuple):
    score: Tensor  # (problems, starts): the log likelihood
    cameras: Tensor  # (problems, starts, r, 2, 3)
    moment: Tensor  # (problems, starts, 3, 3): S


@lru_cache(maxsize=16)
def generate_perturbations(start_count: int, view_count: int, seed: int) -> FloatArray:
    """Return transforms (passes, starts, r, 3, 3) of each camera, in the shape's principal frame."""
    rng, pass_count = np.random.default_rng(seed), tuning.GRAM_MAX_PASSES
    transforms = np.stack(
        [generate_flips(start_count, view_count, seed + index) for index in range(pass_count)]
    )
    for index in range(1, pass_count):
        for start in range(index % 2, start_count, 2):
            transforms[index, start] = np.eye(3)
            transforms[index, start, (start // 2 + index) % view_count] = Rotation.random(rng=rng).as_matrix()
    return transforms


def search_gram_modes(data: GramData, starts: Tensor, perturbations: Tensor, width: Tensor) -> Mode:
    """Return modes (problems, 2 * starts) from the cameras `starts` (problems, starts, r, 2, 3).

    The smaller a problem's expected mode `width` (problems,), the more passes and Newton steps it gets.
    """
    problem_count, start_count = starts.shape[:2]
    start_data, rows = repeat_last(data, start_count), np.arange(problem_count)[:, None]
    step_count = jnp.clip(
        tuning.GRAM_STEPS_PER_WIDTH / width, tuning.GRAM_MIN_STEPS, tuning.GRAM_BUDGET.step_count
    )
    pass_count = jnp.nan_to_num(step_count).clip(tuning.GRAM_MIN_STEPS, len(perturbations)).astype(int)

    def run_pass(
        index: Tensor, state: tuple[Tensor, _Candidates, _Candidates]
    ) -> tuple[Tensor, _Candidates, _Candidates]:
        starts, earlier, latest = state
        cameras = repeat_last(starts.reshape(problem_count * start_count, -1, 3), 1)
        cameras = jax.lax.fori_loop(
            0, tuning.GRAM_EM_STEPS, lambda _, x: take_em_step(x, start_data), cameras
        )
        fields = (
            compute_log_likelihood(cameras, start_data),
            cameras,
            _compute_shape_moments(cameras, start_data)[1],
        )
        new = jax.tree.map(
            lambda old, leaf: leaf.reshape(old.shape), latest, _Candidates(*move_batch_first(fields))
        )
        is_running = (index < pass_count)[:, None]
        earlier = _select(is_running & (latest.score > earlier.score), latest, earlier)
        latest = _select(is_running, new, latest)
        best = _select(earlier.score > latest.score, earlier, latest)
        best = take_rows(best, (rows, jnp.argsort(-best.score, axis=1)[:, : tuning.GRAM_PERTURBED_MODES]))
        parents = multiply_small(best.cameras, estimate_principal_axes(best.moment)[:, :, None])
        parents = parents[:, np.arange(start_count) // 2 % tuning.GRAM_PERTURBED_MODES]
        return multiply_small(parents, perturbations[index]), earlier, latest

    empty = _Candidates(jnp.full(starts.shape[:2], -np.inf), starts, jnp.zeros((*starts.shape[:2], 3, 3)))
    _, earlier, latest = jax.lax.fori_loop(0, pass_count.max(), run_pass, (starts, empty, empty))
    cameras = jnp.concatenate([earlier.cameras, latest.cameras], 1)
    relative = multiply_small(cameras[:, :, 1:], cameras_to_rotations(cameras[:, :, :1]).mT)
    points = repeat_last(
        cameras_to_angles(optimization_barrier(relative)).reshape(2 * problem_count * start_count, -1), 1
    )
    data, width, step_count = repeat_last((data, width, step_count), 2 * start_count)
    modes = maximize_newton(lambda points: GRAM_DENSITY.log_density(points, data), points, width, step_count)
    return jax.tree.map(
        lambda leaf: leaf.reshape(problem_count, -1, *leaf.shape[1:]), move_batch_first(modes)
    )


def _select(condition: Tensor, first: _Candidates, second: _Candidates) -> _Candidates:
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(condition, range(2, a.ndim)), a, b), first, second
    )


def repeat_last(tree: PyTree, count: int) -> PyTree:
    """Repeat each row of `tree` `count` times, and make the rows the contiguous last axis."""
    tree = jax.tree.map(lambda leaf: jnp.repeat(leaf, count, -1), move_batch_last(tree))
    return jax.tree.map(lambda leaf: optimization_barrier(leaf.ravel()).reshape(leaf.shape), tree)


def _compute_shape_moments(cameras: Tensor, data: GramData) -> tuple[Tensor, Tensor]:
    """Return X times the gains (2r, 3, starts), and S (3, 3, starts), given `cameras` (2r, 3, starts)."""
    weighted = cameras * jnp.repeat(data.weights, 2, 0)[:, None]
    precision = optimization_barrier(dot(cameras[:, :, None], weighted[:, None]) + np.eye(3)[..., None])
    cofactors, determinant = compute_adjugate(precision)
    covariance = optimization_barrier(jnp.array(cofactors) / determinant)
    shape_map = optimization_barrier(dot(cameras.swapaxes(0, 1)[:, :, None], covariance))
    overlap = optimization_barrier(dot(data.gram[:, :, None], shape_map))
    moment = dot(shape_map[:, :, None], overlap[:, None]) + data.row_count * covariance
    return overlap, optimization_barrier(moment)


def take_em_step(cameras: Tensor, data: GramData) -> Tensor:
    """Return `cameras` (2r, 3, starts) after one step."""
    overlap, moment = _compute_shape_moments(cameras, data)
    inertia = cameras * (moment[0, 0] + moment[1, 1] + moment[2, 2]) / 2
    inertia -= dot(cameras.swapaxes(0, 1)[:, :, None], moment)
    affine = optimization_barrier(overlap / jnp.repeat(data.weights, 2, 0)[:, None] + inertia)
    first, second = affine.reshape(-1, 2, *affine.shape[1:]).swapaxes(0, 1)
    # The polar factor, from the closed form of the square root of a 2 x 2 matrix [[a, b], [b, c]].
    pairs = (first, first), (first, second), (second, second)
    a, b, c = optimization_barrier([dot(x.swapaxes(0, 1), y.swapaxes(0, 1))[:, None] for x, y in pairs])
    root = jnp.sqrt(jnp.maximum(a * c - b * b, 1e-6 * a * c) + 1e-20)
    scale = rsqrt(a + c + 2 * root) / root
    a, b, c = optimization_barrier(((a + root) * scale, b * scale, (c + root) * scale))
    return jnp.stack([c * first - b * second, a * second - b * first], 1).reshape(cameras.shape)
