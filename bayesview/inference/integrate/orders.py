"""Annealed sequential Monte Carlo over the poses of views and the orders of their points.

    Z(b) = E[exp(-sum_i b_i |T_i|^2 / 2 + tr(U'U H^-1) / 2) det(H)^(-rows / 2)]

The mean is over uniform poses and orders. This is the density of `density.gram` with view i raised to the
power b_i, which acts as a higher noise. Powers rise from 0 to 1 on a fixed schedule, so the estimate of Z is
unbiased. Each step reweights, resamples, and moves the pose and then the order of some views. Given the rest,
an order o has the density exp(sum_j T[o_j] . t_j) for template points t, so a swap costs a few operations.

Views are standard points, centered if their position is unknown. In the kernel the particles come last.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.transform import Rotation

from bayesview.backend.compilation import compile_kernel
from bayesview.backend.device import enable_float64
from bayesview.backend.types import FloatArray, IndexArray, Tensor
from bayesview.density.gram import compute_log_shape_integral
from bayesview.geometry.algebra import compute_adjugate, cross, dot, materialize, rsqrt
from bayesview.inference import tuning

_SCHEDULE_CAPACITY = (
    1024  # Schedules are padded to a multiple of this, so that one kernel serves every noise.
)


class OrderProblem(NamedTuple):
    """The views of one shape, whose rows have the prior N(`prior_mean`, I / `prior_precision`)."""

    gains: Tensor  # (r,)
    codes: Tensor  # (r,): 0 for a known order, 1 for one known up to reversal, and 2 for any
    row_count: Tensor  # The number of points, less one if the position is unknown.
    prior_mean: Tensor  # (k, 3)
    prior_precision: Tensor


class Particles(NamedTuple):
    """Equally weighted draws in independent *runs*. In the kernel, those two axes are one last axis."""

    points: Tensor  # (runs, draws, r, k, 2): each view's points, in the order of the shape's
    cameras: Tensor  # (runs, draws, r, 2, 3)


def draw_uniform(views: FloatArray, codes: IndexArray, rng: np.random.Generator) -> Particles:
    """Return prior draws of the poses and orders of `views` (r, k, 2)."""
    shape = tuning.ORDER_RUN_COUNT, tuning.ORDER_RUN_SIZE, len(views)
    identity = np.broadcast_to(np.arange(views.shape[1]), (*shape, views.shape[1]))
    reversal = np.where(rng.random((*shape, 1)) < 0.5, identity, identity[..., ::-1])
    orders = np.choose(codes[:, None], [identity, reversal, rng.permuted(identity, axis=-1)])
    cameras = Rotation.random(int(np.prod(shape)), rng=rng).as_matrix()[:, :2].reshape(*shape, 2, 3)
    return Particles(views[np.arange(len(views))[:, None], orders], cameras)


def anneal_views(
    problem: OrderProblem, particles: Particles, start: int, stop: int, rng: np.random.Generator
) -> tuple[Particles, FloatArray]:
    """Condition `particles`, which are given the views before `start`, on those up to `stop` too.

    Also returns each run's estimate of the log density of the new views given the earlier ones.
    """
    schedule = _build_schedule(problem.gains[start:stop].max() ** 2)
    padded = np.pad(schedule, (0, -len(schedule) % _SCHEDULE_CAPACITY))
    flat = jax.tree.map(lambda leaf: np.moveaxis(np.concatenate(leaf), 0, -1), particles)
    with enable_float64():
        result = _anneal(problem, flat, start, stop, padded, len(schedule) - 1, rng.integers(2**62))
    flat, log_ratio = jax.device_get(result)
    particles = jax.tree.map(lambda new, old: np.moveaxis(new, -1, 0).reshape(old.shape), flat, particles)
    return particles, log_ratio - (stop - start) * problem.row_count * np.log(2 * np.pi)


def _build_schedule(squared_gain: float) -> FloatArray:
    """Return the effective squared gains, from 0 to `squared_gain`, with extra steps where orders freeze."""
    nodes = np.linspace(0, np.log1p(squared_gain), 1000)
    steps = tuning.ORDER_STEPS_PER_LOG * nodes * max(1, 1 / nodes[-1])
    steps += tuning.ORDER_FREEZING_STEPS * np.interp(nodes, np.log1p(tuning.ORDER_FREEZING_RANGE), (0, 1))
    return np.expm1(np.interp(np.linspace(0, steps[-1], int(steps[-1]) + 2), steps, nodes))


@compile_kernel
def _anneal(
    problem: OrderProblem,
    particles: Particles,
    start: int,
    stop: int,
    schedule: Tensor,
    step_count: int,
    seed: int,
) -> tuple[Particles, Tensor]:
    index = np.arange(len(problem.gains))
    squared_norms = (particles.points[..., 0] ** 2).sum((1, 2))

    def get_powers(step: Tensor) -> Tensor:
        return jnp.where(index < start, 1, jnp.minimum(schedule[step] / problem.gains**2, 1) * (index < stop))

    def take_step(step: Tensor, state: tuple[Particles, Tensor]) -> tuple[Particles, Tensor]:
        (particles, log_ratio), key = state, jax.random.fold_in(jax.random.key(seed), step)
        old, new = get_powers(step), get_powers(step + 1)
        log_weights = _compute_log_integral(problem, particles, new) - _compute_log_integral(
            problem, particles, old
        )
        log_weights = log_weights.reshape(-1, tuning.ORDER_RUN_SIZE) - (new - old) @ squared_norms / 2
        log_ratio += jax.nn.logsumexp(log_weights, 1) - np.log(tuning.ORDER_RUN_SIZE)
        parents = _resample(log_weights, jax.random.uniform(key, (len(log_weights), 1)))

        def move_view(count: Tensor, particles: Particles) -> Particles:
            # All new views move in each step, and one earlier view in turn.
            view = jnp.where(start + count < stop, start + count, step % jnp.maximum(start, 1))
            return _move_view(problem, particles, new, view, jax.random.fold_in(key, count))

        particles = jax.tree.map(lambda leaf: leaf.at[..., parents].get(mode="promise_in_bounds"), particles)
        return jax.lax.fori_loop(0, stop - start + (start > 0), move_view, particles), log_ratio

    run_count = particles.points.shape[-1] // tuning.ORDER_RUN_SIZE
    return jax.lax.fori_loop(0, step_count, take_step, (particles, jnp.zeros(run_count)))


def _resample(log_weights: Tensor, uniform: Tensor) -> Tensor:
    """Return the parent of each particle, by systematic resampling within each run of `log_weights`."""
    run_count, size = log_weights.shape
    ends = jnp.floor(jnp.cumsum(jax.nn.softmax(log_weights), 1)[:, :-1] * size + uniform).astype("i4")
    counts = jnp.zeros(log_weights.shape, "i4").at[np.arange(run_count)[:, None], ends].add(1, mode="drop")
    return (jnp.cumsum(counts, 1) + size * np.arange(run_count, dtype="i4")[:, None]).ravel()


def _compute_statistics(problem: OrderProblem, particles: Particles, powers: Tensor) -> tuple[Tensor, Tensor]:
    """Return U (k, 3, particles) and H (3, 3, particles) with each view raised to its entry of `powers`."""

    def add_view(view: Tensor, sums: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        points, camera = materialize((particles.points[view], particles.cameras[view]))
        scaled = powers[view] * problem.gains[view] * camera
        information = points[:, 0, None] * scaled[0] + points[:, 1, None] * scaled[1]
        return sums[0] + information, sums[1] + problem.gains[view] * dot(scaled[:, :, None], camera[:, None])

    prior = jnp.ones(particles.points.shape[-1]) * problem.prior_precision
    return jax.lax.fori_loop(
        0, len(powers), add_view, (problem.prior_mean[..., None] * prior, np.eye(3)[..., None] * prior)
    )


def _compute_log_integral(problem: OrderProblem, particles: Particles, powers: Tensor) -> Tensor:
    information, precision = _compute_statistics(problem, particles, powers)
    scatter = materialize(dot(information[:, :, None], information[:, None]))
    return materialize(compute_log_shape_integral(scatter, precision, problem.row_count))


def _move_view(
    problem: OrderProblem, particles: Particles, powers: Tensor, view: Tensor, key: Tensor
) -> Particles:
    """Update the pose of `view` by Metropolis steps, and then its order by Gibbs steps."""
    pose_key, order_key = jax.random.split(key)
    information, precision = _compute_statistics(problem, particles, powers.at[view].set(0))
    points, camera, neighbor = materialize(
        (particles.points[view], particles.cameras[view], particles.cameras[view - 1])
    )
    factor, sharpness = powers[view] * problem.gains[view], powers[view] * problem.gains[view] ** 2
    scatter, products, gram = materialize(
        (
            dot(information[:, :, None], information[:, None]),
            factor * dot(points[:, :, None], information[:, None]),
            factor**2 * dot(points[:, :, None], points[:, None]),
        )
    )

    def add_camera(camera: Tensor) -> Tensor:
        return materialize(precision + sharpness * dot(camera[:, :, None], camera[:, None]))

    def evaluate_camera(camera: Tensor) -> Tensor:
        half = materialize(products + dot(gram[:, :, None], camera[:, None]) / 2)
        total = materialize(
            scatter + dot(half[:, :, None], camera[:, None]) + dot(camera[:, :, None], half[:, None])
        )
        return compute_log_shape_integral(total, add_camera(camera), problem.row_count)

    width = rsqrt(1 + sharpness * problem.row_count)
    camera = _move_camera(evaluate_camera, camera, neighbor if len(powers) > 1 else None, width, pose_key)
    cofactors, determinant = compute_adjugate(add_camera(camera))
    mapping = materialize(
        dot(jnp.array(cofactors)[:, :, None], camera.swapaxes(0, 1)[:, None]) * (factor / determinant)
    )
    template = materialize(dot(information.swapaxes(0, 1)[:, :, None], mapping[:, None]))
    points = jax.lax.switch(
        problem.codes[view], [lambda x, *_: x, _reverse_points, _swap_points], points, template, order_key
    )
    return Particles(particles.points.at[view].set(points), particles.cameras.at[view].set(camera))


def _move_camera(
    evaluate: Tensor, camera: Tensor, neighbor: Tensor | None, width: Tensor, key: Tensor
) -> Tensor:
    """Return `camera` (2, 3, particles) after Metropolis steps of about the angle `width`.

    The last step rotates about the line that `camera` shares with `neighbor`, which two views leave free.
    """
    step_count, (low, high) = tuning.ORDER_POSE_STEPS, tuning.ORDER_POSE_STEP_RANGE
    uniforms = jax.random.uniform(key, (step_count, 5, camera.shape[-1]), "f4")
    other = None if neighbor is None else cross(*neighbor)

    def take_step(step: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        (camera, value), uniform = state, materialize(uniforms[step])
        length = width * low * jnp.exp(uniform[3] * np.float32(np.log(high / low)))
        vector, is_hinged = (2 * uniform[:3] - 1) * length, step == step_count - 1
        if other is not None:
            hinge = materialize(jnp.array(cross(cross(*camera), other)))
            squared_sine = dot(hinge, hinge)
            length = (2 * uniform[0] - 1) * jnp.exp(uniform[3] * jnp.log(width).astype("f4"))
            vector = jnp.where(is_hinged, hinge * rsqrt(squared_sine) * length, vector)
        proposal = materialize(_rotate_rows(camera, materialize(vector)))
        new_value = materialize(evaluate(proposal))
        ratio = jnp.exp((new_value - value).astype("f4"))
        if other is not None:
            # A uniform rotation has a density proportional to the sine of the angle about the hinge.
            hinge = cross(cross(*proposal), other)
            ratio *= jnp.where(is_hinged, jnp.sqrt((dot(hinge, hinge) / squared_sine).astype("f4")), 1)
        is_accepted = materialize(uniform[4] < ratio)
        return jnp.where(is_accepted, proposal, camera), jnp.where(is_accepted, new_value, value)

    return jax.lax.fori_loop(0, step_count, take_step, (camera, evaluate(camera)))[0]


def _rotate_rows(camera: Tensor, vector: Tensor) -> Tensor:
    """Rotate the rows of `camera` by the quaternion (1, `vector`), normalized."""
    scale, rows = 2 / (1 + dot(vector, vector)), camera.swapaxes(0, 1)
    tangent = cross(vector, rows)
    return jnp.stack(
        [x + scale * (t + u) for x, t, u in zip(rows, tangent, cross(vector, tangent), strict=True)], 1
    )


def _choose_change(gain: Tensor, uniform: Tensor) -> Tensor:
    """Return whether a Gibbs step between two states takes the change that adds `gain` to the log density."""
    return materialize(uniform * (1 + jnp.exp(-gain.astype("f4"))) < 1)


def _reverse_points(points: Tensor, template: Tensor, key: Tensor) -> Tensor:
    gain = ((points[::-1] - points) * template).sum((0, 1))
    return jnp.where(_choose_change(gain, jax.random.uniform(key, gain.shape, "f4")), points[::-1], points)


def _swap_points(points: Tensor, template: Tensor, key: Tensor) -> Tensor:
    """Offer a swap to every pair of `points` (k, 2, particles), in the rounds of a round-robin tournament."""
    count, half = len(points), (len(points) + 1) // 2
    uniforms = jax.random.uniform(key, (2 * half - 1, half, points.shape[-1]), "f4")

    def run_round(index: Tensor, halves: Tensor) -> Tensor:
        (first, second), (first_template, second_template) = halves
        changes = (second - first) * (first_template - second_template)
        is_swapped = _choose_change(changes[:, 0] + changes[:, 1], uniforms[index])[:, None]
        swapped = jnp.where(is_swapped, second, first), jnp.where(is_swapped, first, second)
        return tuple(
            (jnp.concatenate([x[:1], y[:1], x[1:-1]]), jnp.concatenate([y[1:], x[-1:]]))
            for x, y in (materialize(swapped), halves[1])
        )

    # With an odd count, the point that meets the NaN padding is not swapped.
    padding = (0, 2 * half - count), (0, 0), (0, 0)
    halves = tuple(
        tuple(jnp.split(jnp.pad(x, padding, constant_values=np.nan), 2)) for x in (points, template)
    )
    return jnp.concatenate(jax.lax.fori_loop(0, len(uniforms), run_round, halves)[0])[:count]
