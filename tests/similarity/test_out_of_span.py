"""The strongly 2D observer with a model base that does not span the space, against brute force."""

from functools import partial

import numpy as np
import pytest
from helpers import estimate_log_mean, move_randomly
from scipy.linalg import helmert, null_space
from scipy.special import gammaln, softmax

import bayesview as bv
from bayesview.similarity.direction_mixture import DirectionMixture


def fit_anchored(observer, views, labels, distances=None):
    distances = bv.distances(views, views) if distances is None else distances
    return bv.Strong2DObserver(observer).fit(distances, labels, anchors=views)


def draw_equidistant_views(rng, target, views, count):
    """Draw uniformly from the views that have the distances of `target`, and are centered if `views` are."""
    constraints = (views[1:] - views[0]).reshape(len(views) - 1, -1)
    if np.allclose(views.mean(1), 0):
        constraints = np.vstack([constraints, np.tile(np.eye(2), len(target))])
    basis = null_space(constraints)
    offset, directions = (target - views[0]).ravel() @ basis, rng.standard_normal((count, basis.shape[1]))
    offsets = directions * np.linalg.norm(offset) / np.linalg.norm(directions, axis=1, keepdims=True)
    return target + ((offsets - offset) @ basis.T).reshape(count, -1, 2)


def assert_matches_mean(estimate, log_values, tol):
    (value,), (error,) = estimate
    expected, expected_error = np.transpose([estimate_log_mean(column) for column in log_values.T])
    assert error.max() <= tol
    assert expected_error.min() < 0.06
    np.testing.assert_array_less(np.abs(value - expected), 4 * np.hypot(error, expected_error))


@pytest.mark.parametrize("direction_size", [1, 2, 6])
def test_mixture_density_is_that_of_its_draws(rng, direction_size):
    size = direction_size + 1
    factors = np.eye(size) + 0.2 * rng.normal(size=(2, size, size))
    mixture = DirectionMixture(
        np.array([0.3, 0.7]), 0.4 * rng.normal(size=(2, size)), factors @ factors.mT, direction_size
    )
    points = mixture.draw_points(100_000, rng)
    # A narrow normal x and a uniform direction have a normalized density.
    log_area = np.log(2) + direction_size / 2 * np.log(np.pi) - gammaln(direction_size / 2)
    log_density = -2 * points[:, 0] ** 2 - np.log(np.pi / 2) / 2 - log_area
    value, error = estimate_log_mean(log_density - mixture.compute_log_density(points))
    assert abs(value) < 4 * error < 0.1


@pytest.mark.parametrize(
    ("observer_class", "view_count", "shift"),
    [
        (bv.TemplateObserver, 6, 1),
        (bv.MAPObserver, 4, 0),
        pytest.param(bv.BayesObserver, 6, 0, marks=pytest.mark.slow),
    ],
)
def test_average_over_directions_matches_brute_force(rng, observer_class, view_count, shift):
    world = bv.World(0.5, 1.0)
    scene = world.simulate(2, num_points=5, num_views=view_count // 2, num_targets=1)
    views, targets = (move_randomly(rng, x, shift) for x in (scene.views, scene.targets[:1]))
    observer, distances = (
        fit_anchored(observer_class(world), views, scene.labels),
        bv.distances(targets, views),
    )
    estimate = observer.log_likelihood(distances, return_error=True)
    samples = draw_equidistant_views(
        rng, targets[0], views, 4000 if observer_class is bv.BayesObserver else 40_000
    )
    assert_matches_mean(
        estimate, observer_class(world).fit(views, scene.labels).log_likelihood(samples), 0.04
    )
    assert observer.predict_proba(distances) == pytest.approx(softmax(estimate[0], 1), abs=0.04)


@pytest.mark.parametrize("view_count", [4, pytest.param(6, marks=pytest.mark.slow)])
def test_noisy_distances_match_brute_force(rng, view_count):
    """Centered views of 4 points have 6 dimensions, so 6 of them leave one reflection open."""
    world, noise = bv.World(0.4, 1.0), 0.3
    scene = world.simulate(2, num_points=4, num_views=view_count // 2, num_targets=1)
    errors = rng.standard_normal((view_count, view_count)) * (1 - np.eye(view_count))
    errors *= noise * np.sqrt(view_count * (view_count - 1)) / np.linalg.norm(errors)
    stored, exact = bv.distances(scene.views, scene.views), bv.distances(scene.targets[:1], scene.views)
    distances = exact + noise * rng.standard_normal(exact.shape)
    observer = fit_anchored(bv.MAPObserver(world), scene.views, scene.labels, stored + errors)
    np.testing.assert_allclose(observer.observer_.views_, scene.views, atol=1e-9)

    # Rejection sampling from a ball round the nearest stored view gives all views that fit the distances.
    nearest, radius = distances.argmin(), distances.min() + 4 * noise
    samples = []
    for _ in range(5 * (view_count - 3)):
        offsets = rng.standard_normal((200_000, 8))
        offsets = radius * offsets[:, :6] / np.linalg.norm(offsets, axis=1, keepdims=True)
        candidates = scene.views[nearest] + helmert(4).T @ offsets.reshape(-1, 3, 2)
        squares = ((bv.distances(candidates, scene.views) - distances) ** 2).sum(1) / noise**2
        samples.append(candidates[squares / 2 < rng.standard_exponential(len(squares))])
    log_values = bv.MAPObserver(world).fit(scene.views, scene.labels).log_likelihood(np.concatenate(samples))
    assert_matches_mean(observer.log_likelihood(distances, return_error=True), log_values, 0.02)


@pytest.mark.slow
def test_low_noise_meets_tol_and_does_not_depend_on_the_order_of_stored_views():
    """Brute force fails here, in 9 dimensions. Another order gives another basis, and so other draws."""
    world = bv.World(0.05, 1.0)
    scene = world.simulate(3, num_views=2, num_targets=1)
    first, second = (
        fit_anchored(bv.MAPObserver(world), scene.views[::step], scene.labels[::step]).log_likelihood(
            bv.distances(scene.targets, scene.views[::step])
        )
        for step in (1, -1)
    )
    np.testing.assert_allclose(first, second, atol=4 * 0.02 * np.sqrt(2))


def test_anchors_in_another_unit_raise(scene, world):
    views = scene.views[:6]
    with pytest.raises(ValueError, match="anchors contradict the distances"):
        fit_anchored(bv.MAPObserver(world), views, scene.labels[:6], 1.1 * bv.distances(views, views))


def test_target_in_the_span_keeps_its_likelihood(scene, world):
    views, labels = scene.views[:6], scene.labels[:6]
    actual = fit_anchored(bv.MAPObserver(world), views, labels).log_likelihood(bv.distances(views[:1], views))
    assert actual == pytest.approx(
        bv.MAPObserver(world).fit(views, labels).log_likelihood(views[:1]), abs=0.08
    )


@pytest.mark.slow
def test_program_is_the_world_of_a_strong_observer():
    program = partial(bv.models.perspective, noise=0.3, scale=1.0, distance=6.0)
    scene = bv.simulate_program(program, 2, num_points=4, num_views=4, num_targets=1)
    observer = bv.BayesObserver(program, tol=0.3)
    strong = fit_anchored(observer, scene.views, scene.labels)
    actual, error = strong.log_likelihood(bv.distances(scene.targets[:1], scene.views), return_error=True)
    expected = observer.fit(scene.views, scene.labels).log_likelihood(scene.targets[:1])
    np.testing.assert_array_less(np.abs(actual - expected), 4 * np.sqrt(2) * error)
    with pytest.raises(ValueError, match="Pass anchors"):
        bv.Strong2DObserver(observer).fit(bv.distances(scene.views, scene.views), scene.labels)
