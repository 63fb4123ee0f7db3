"""The integrals, against answers reached in other ways."""

import numpy as np
import pytest
from helpers import (
    assert_probabilities_within_tolerance,
    estimate_evidence_by_monte_carlo,
    estimate_log_mean,
    render_views,
    sample_cameras,
)
from scipy.linalg import helmert
from scipy.stats import norm
from sklearn.exceptions import ConvergenceWarning

import bayesview as bv
from bayesview.inference.bounds import compute_log_evidence_bound
from bayesview.inference.estimate import StoppingCriterion
from bayesview.inference.integrate.relative_poses import integrate_by_mixture
from bayesview.inference.integrate.shape_space import integrate_shapes


def fit_one_object(views, world, **settings):
    return bv.BayesObserver(world, **settings).fit(views, np.zeros(len(views), int))


def test_known_shape_matches_reference_cases(reference):
    for case in reference("known"):
        observer = bv.KnownShapeObserver(bv.World(case["noise"])).fit([case["shape"]], [0])
        values = observer.log_likelihood([target["view"] for target in case["targets"]])[:, 0]
        assert values == pytest.approx([target["log_p"] for target in case["targets"]], abs=0.01, rel=1e-4)


@pytest.mark.parametrize(
    "sizes", [{(2, 8), (3, 8)}, pytest.param(None, marks=pytest.mark.slow)], ids=["few", "all"]
)
def test_bayes_matches_reference_cases(reference, sizes):
    differences, is_covered = [], []
    for case in reference("predictive"):
        if sizes and np.shape(case["training"])[:2] not in sizes:
            continue
        observer = fit_one_object(case["training"], bv.World(case["noise"], case["scale"]))
        assert observer.log_evidence_[0] == pytest.approx(case["log_evidence"], abs=0.1)
        values, errors = observer.log_likelihood([target["view"] for target in case["targets"]], True)
        for value, error, target in zip(values[:, 0], errors[:, 0], case["targets"], strict=True):
            is_covered.append(abs(value - target["log_p"]) < 3 * np.hypot(error, target["error"]))
            if target["relation"] == "unrelated":
                assert value == pytest.approx(target["log_p"], abs=0.5, rel=0.01)
            else:
                differences.append(value - target["log_p"])
    assert np.sqrt(np.mean(np.square(differences))) <= 0.05
    assert np.abs(differences).max() <= 0.25
    assert np.mean(is_covered) >= 0.9


@pytest.mark.parametrize(
    "world",
    [bv.World(0.8, 1.3), bv.World(0.8, 1.0, known_position=True), bv.World(0.9, 1.0, stored_noise=0.5)],
    ids=repr,
)
@pytest.mark.parametrize("num_points", [3, 5])
def test_bayes_agrees_with_plain_monte_carlo(rng, world, num_points):
    views = render_views(rng, rng.standard_normal((num_points, 3)), 3, 0.6)
    noise, settings = (
        [world.stored_noise or world.noise] * 2 + [world.noise],
        (world.scale, world.known_position),
    )
    stored, joint = (
        estimate_evidence_by_monte_carlo(rng, views[:2], noise[:2], *settings),
        estimate_evidence_by_monte_carlo(rng, views, noise, *settings),
    )
    observer = fit_one_object(views[:2], world, tol=0.01)
    assert observer.log_evidence_[0] == pytest.approx(stored[0], abs=4 * np.hypot(stored[1], 0.004))
    error = np.sqrt(stored[1] ** 2 + joint[1] ** 2 + 0.01**2)
    assert observer.log_likelihood(views[2:])[0, 0] == pytest.approx(joint[0] - stored[0], abs=4 * error)


def test_one_view_has_a_closed_form(scene, world):
    expected = norm(0, np.hypot(1, 0.3)).logpdf(helmert(8) @ scene.views[0]).sum()
    assert fit_one_object(scene.views[:1], world).log_evidence_[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("axes", [(1, 1, 1), (1, 1, 0), (1.6, 0.2, 0.15)])
@pytest.mark.parametrize("num_rows", [2, 7])
def test_integrals_over_poses_and_over_shapes_agree(rng, axes, num_rows):
    views = render_views(rng, rng.standard_normal((num_rows, 3)) * axes, 4, 0.15) / 0.15
    gains, criterion = np.full(4, 1 / 0.15), StoppingCriterion.from_tol(0.02, 1)
    poses, _, bias = integrate_by_mixture(views[None], gains, criterion, 0, 0.02)
    shapes, _ = integrate_shapes(views[None], gains, criterion, 1)
    assert abs(poses.value - shapes.value) < 4 * np.hypot(poses.error, shapes.error) + bias
    assert poses.value < compute_log_evidence_bound(views, gains)


@pytest.mark.parametrize(("count", "noise"), [(7, 0.3), (12, 0.02)])
def test_many_views_satisfy_the_chain_rule_for_unrelated_targets(rng, count, noise):
    views = render_views(rng, rng.standard_normal((8, 3)), count + 1, noise)
    targets, world = [views[-1], rng.standard_normal((8, 2))], bv.World(noise, 1.0)
    observer = fit_one_object(views[:-1], world)
    joint = [fit_one_object([*views[:-1], target], world).log_evidence_[0] for target in targets]
    assert observer.log_likelihood(targets)[:, 0] == pytest.approx(joint - observer.log_evidence_, abs=0.15)


def test_many_views_approach_the_known_shape_in_a_mixed_gallery(rng):
    shapes, counts, world = rng.standard_normal((4, 8, 3)), [1, 3, 7, 100], bv.World(0.1, 1.0)
    views = np.concatenate(
        [render_views(rng, shape, count, 0.1) for shape, count in zip(shapes, counts, strict=True)]
    )
    observer = bv.BayesObserver(world).fit(views, np.repeat(range(4), counts))
    targets = np.concatenate([render_views(rng, shape, 1, 0.1) for shape in shapes])
    assert observer.predict(targets).tolist() == [0, 1, 2, 3]
    known = bv.KnownShapeObserver(world).fit(shapes, range(4)).log_likelihood(targets[3:])[0, 3]
    assert observer.log_likelihood(targets[3:])[0, 3] == pytest.approx(known, abs=1.5)


@pytest.mark.slow
def test_chain_rule_holds_for_500_points(rng):
    views, world = render_views(rng, rng.standard_normal((500, 3)), 4, 0.2), bv.World(0.2, 1.0)
    observer, other = fit_one_object(views[:3], world), fit_one_object(views[1:], world)
    # Both orders of the chain rule give the evidence of all four views.
    forward, backward = observer.log_likelihood(views[3:])[0], other.log_likelihood(views[:1])[0]
    assert observer.log_evidence_ + forward == pytest.approx(
        fit_one_object(views, world).log_evidence_, abs=0.15
    )
    assert other.log_evidence_ + backward == pytest.approx(observer.log_evidence_ + forward, abs=0.15)


def test_noiseless_stored_views_determine_the_shape():
    world = bv.World(0.1, 1.0, stored_noise=0)
    scene = world.simulate(3, num_targets=1)
    known = bv.KnownShapeObserver(world).fit(scene.shapes, range(3)).log_likelihood(scene.targets)
    actual = bv.BayesObserver(world).fit(scene.views, scene.labels).log_likelihood(scene.targets)
    assert actual == pytest.approx(known, abs=0.15, rel=0.002)


def test_errors_cover_the_scatter_over_seeds(rng):
    views = render_views(rng, rng.standard_normal((8, 3)) * [1, 1, 0], 7, 0.1)  # Flat, so with many modes.
    runs = [
        fit_one_object(views[:3], bv.World(0.1, 1.0), random_state=seed).log_likelihood(views[3:], True)
        for seed in range(10)
    ]
    values, errors = np.swapaxes(runs, 0, 1)
    assert (np.abs(values - np.median(values, 0)) < 3 * errors).mean() >= 0.9


def test_tol_bounds_the_error_or_a_warning_is_raised(scene, world):
    assert (
        fit_one_object(scene.views[:3], world, tol=0.008).log_likelihood(scene.targets[:2], True)[1].max()
        <= 0.008
    )
    with pytest.warns(ConvergenceWarning, match="did not reach tol"):
        bv.KnownShapeObserver(world, tol=1e-12).fit(scene.shapes[:1], [0]).log_likelihood(scene.targets[:1])


@pytest.mark.parametrize("known_position", [False, True])
def test_error_bars_agree_with_plain_monte_carlo(rng, known_position):
    views = render_views(rng, rng.standard_normal((4, 3)), 3, 0.6)
    observer = bv.ErrorBarObserver(bv.World(0.6, 1.0, None, known_position), tol=0.01).fit(views[:2], [0, 0])
    errors = np.linalg.cholesky(observer.covariances_[0]) @ rng.standard_normal((500_000, 4, 3, 1))
    residuals = views[2] - (observer.shapes_[0] + errors[..., 0]) @ sample_cameras(rng, 500_000).mT
    value, error = estimate_log_mean(
        norm(0, 0.6).logpdf(residuals if known_position else helmert(4) @ residuals).sum((1, 2))
    )
    assert observer.log_likelihood(views[2:])[0, 0] == pytest.approx(value, abs=4 * np.hypot(error, 0.01))


def test_error_bars_equal_bayes_for_one_view(scene, world):
    values = bv.ErrorBarObserver(world).fit(scene.views[:1], [0]).log_likelihood(scene.targets)
    assert values == pytest.approx(
        fit_one_object(scene.views[:1], world).log_likelihood(scene.targets), abs=0.15
    )


def test_bounds_drop_under_the_documented_mass():
    world = bv.World(0.15, 1.0)
    scene = world.simulate(30, num_targets=1)
    observer = bv.BayesObserver(world).fit(scene.views, scene.labels)
    pruned, full = (
        observer.predict_proba(scene.targets[:5]),
        np.exp(observer.predict_log_proba(scene.targets[:5])),
    )
    assert (pruned == 0).any()
    assert (full * (pruned == 0)).sum(1).max() < 1e-6
    assert_probabilities_within_tolerance(pruned, full, observer.tol)
