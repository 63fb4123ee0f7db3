"""The integral over shapes, and the shifted draws, agree with values that are reached in other ways."""

import jax
import numpy as np
import plain_oracle
import pytest
from helpers import render_views
from scipy.linalg import helmert
from scipy.spatial.transform import Rotation

from bayesview.backend import device
from bayesview.backend.trees import take_rows
from bayesview.density.gram import compute_statistics
from bayesview.inference.estimate import StoppingCriterion
from bayesview.inference.integrate import shape_space
from bayesview.inference.integrate.shifted_draws import integrate_shifted_draws
from bayesview.inference.weights import compute_effective_size

SOLID, FLAT, ROD = (1, 1, 1), (1, 1, 0), (1.6, 0.2, 0.15)


def generate_views(rng, view_count, noise, axis_scales=SOLID, row_count=7):
    """Return views of one random shape, in units of the `noise`."""
    return render_views(rng, rng.standard_normal((row_count, 3)) * axis_scales, view_count, noise) / noise


def integrate(views, noise, tol=0.03, seed=0, draw_count=0):
    """Call `integrate_shapes` for `views` (problems, r, k, 2), with one `noise` or one per view."""
    gains, criterion = np.ones(views.shape[1]) / noise, StoppingCriterion.from_tol(tol, len(views))
    return shape_space.integrate_shapes(views, gains, criterion, seed, draw_count)


def assert_matches_oracle(views, noise):
    (value,), (error,) = integrate(views[None], noise, 0.02)[0]
    row_count, noise = views.shape[1], np.broadcast_to(noise, len(views))
    points = helmert(row_count + 1).T @ views * noise[:, None, None]
    expected = plain_oracle.estimate_log_evidence(points, noise, tol=0.02, particle_count=500)
    assert error <= 0.02
    assert value - 2 * row_count * np.log(noise).sum() == pytest.approx(
        expected.value, abs=4 * np.hypot(error, expected.error)
    )


@pytest.mark.parametrize(
    ("view_count", "noise", "axis_scales", "row_count"),
    [(4, 0.1, SOLID, 7), (3, 1, SOLID, 7), (3, 0.05, FLAT, 7), (3, 0.1, ROD, 7), (3, 0.2, SOLID, 2)],
)
def test_evidence_matches_oracle(rng, view_count, noise, axis_scales, row_count):
    assert_matches_oracle(generate_views(rng, view_count, noise, axis_scales, row_count), noise)


@pytest.mark.slow
@pytest.mark.parametrize(("view_count", "noise", "row_count"), [(8, 0.01, 7), (4, 0.3, 30), (3, 0.2, 499)])
def test_evidence_matches_oracle_for_large_problems(rng, view_count, noise, row_count):
    assert_matches_oracle(generate_views(rng, view_count, noise, row_count=row_count), noise)


def test_evidence_matches_oracle_for_close_views(rng):
    cameras = Rotation.from_rotvec(0.15 * rng.standard_normal((3, 3))).as_matrix()[:, :2]
    assert_matches_oracle(10 * rng.standard_normal((7, 3)) @ cameras.mT + rng.standard_normal((3, 7, 2)), 0.1)


def test_evidence_matches_oracle_for_unrelated_view_of_other_noise(rng):
    views = np.concatenate([generate_views(rng, 3, 0.1), generate_views(rng, 1, 0.3)])
    assert_matches_oracle(views, np.array([0.1, 0.1, 0.1, 0.3]))


@pytest.mark.parametrize(("noise", "axis_scales"), [(1e-4, SOLID), (0.1, FLAT), (0.1, ROD), (1, SOLID)])
def test_errors_cover_scatter_over_seeds(rng, noise, axis_scales):
    views = np.array([generate_views(rng, 12, noise, axis_scales) for _ in range(3)])
    values, errors = np.swapaxes([integrate(views, noise, 0.05, seed)[0] for seed in range(8)], 0, 1)
    assert errors.max() <= 0.05
    assert ((values - values.mean(0)) / errors).std() < 1.3


def test_result_is_independent_of_batch(rng):
    views = np.array([generate_views(rng, 9, 0.1, scales) for scales in (SOLID, FLAT, ROD) * 2])
    together, alone = (integrate(batch, 0.1, draw_count=200) for batch in (views, views[4:5]))
    jax.tree.map(np.testing.assert_array_equal, take_rows(together, [4]), alone)


def test_integral_below_prune_threshold_stops_early(rng):
    criterion = StoppingCriterion(np.array([0.001]), np.array([0.0]))
    views = generate_views(rng, 9, 0.1)[None]
    estimate, _ = shape_space.integrate_shapes(views, np.full(9, 10.0), criterion, 0)
    assert 0.01 < estimate.error[0] < 0.1


@pytest.mark.parametrize("axis_scales", [SOLID, FLAT])
def test_draws_give_derivative_of_evidence(rng, axis_scales):
    """By Fisher's identity, the gradient of log P(T) is the posterior mean of that of log p(T | poses)."""
    views, gains = generate_views(rng, 8, 0.2, axis_scales), np.full(8, 5.0)
    cameras, weight = take_rows(integrate(views[None], 0.2, draw_count=1000)[1], 0)
    assert cameras @ cameras.mT == pytest.approx(np.broadcast_to(np.eye(2), (1000, 8, 2, 2)), abs=1e-6)
    assert compute_effective_size(weight) > 250

    information, precision = compute_statistics(views, gains, cameras)
    gradients = gains[0] * np.linalg.solve(precision, information.mT).mT @ cameras[:, 0].mT - views[0]
    step = np.zeros_like(views)
    step[0] = 0.5 * views[0] / np.linalg.norm(views[0])
    slopes = (gradients * step[0]).sum((1, 2))
    (upper, lower), errors = integrate(np.array([views + step, views - step]), 0.2, 0.015)[0]
    error = np.hypot(errors.mean(), slopes.std() / np.sqrt(compute_effective_size(weight)))
    assert weight @ slopes == pytest.approx((upper - lower) / 2, abs=4 * error)


def test_shifted_draws_match_ratio_of_evidences(rng):
    views = generate_views(rng, 61, 0.1)
    stored, targets = views[:-1], np.array([views[-1], *(generate_views(rng, 1, 0.1)[0] for _ in range(3))])
    value, error = integrate_shifted_draws(
        stored, np.full(61, 10.0), targets, StoppingCriterion.from_tol(0.04, 4), 1
    )
    joint = integrate(np.array([[*stored, target] for target in targets]), 0.1)[0]
    assert error.max() < 0.06
    assert value == pytest.approx(joint.value - integrate(stored[None], 0.1)[0].value, abs=0.15)


@pytest.mark.parametrize(("view_count", "axis_scales"), [(8, SOLID), (40, FLAT)])
def test_shifted_draws_decline_few_views_and_multimodal_poses(rng, view_count, axis_scales):
    views, gains = generate_views(rng, view_count + 1, 0.1, axis_scales), np.full(view_count + 1, 10.0)
    estimate = integrate_shifted_draws(views[1:], gains, views[:1], StoppingCriterion.from_tol(0.04, 1), 0)
    assert estimate.error[0] == np.inf


@pytest.mark.slow
def test_accelerator_path_matches_cpu_path(rng, monkeypatch):
    views = np.array([generate_views(rng, 4, 0.1, scales) for scales in (SOLID, FLAT, ROD)])
    expected = integrate(views, 0.1)[0]
    monkeypatch.setattr(device, "get_batch_multiplier", lambda: 2)
    assert integrate(views, 0.1)[0].value == pytest.approx(expected.value, abs=0.1)


def test_kernel_lowers_for_cuda_without_custom_calls(rng, monkeypatch):
    run_launch, modules = shape_space._run_launch, []

    def export_launch(buffer_rounds, is_vectorized, *arguments):
        kernel = jax.jit(run_launch.__wrapped__, static_argnums=(0, 1))
        modules.append(jax.export.export(kernel, platforms=["cuda"])(buffer_rounds, True, *arguments))
        return run_launch(buffer_rounds, is_vectorized, *arguments)

    monkeypatch.setattr(shape_space, "_run_launch", export_launch)
    integrate(generate_views(rng, 4, 0.1)[None], 0.1)
    (module,) = modules
    assert "stablehlo.custom_call" not in module.mlir_module()
