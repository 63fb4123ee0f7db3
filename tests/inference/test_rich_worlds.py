"""Missing points and rich worlds, compared with independent calculations."""

import warnings
from dataclasses import replace

import jax
import numpy as np
import oracle
import pytest
from helpers import (
    assert_probabilities_within_tolerance,
    compute_overconfidence,
    estimate_log_mean,
    hide_points,
    move_randomly,
    render_views,
    sample_cameras,
)
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from scipy.linalg import helmert
from scipy.spatial.distance import pdist
from scipy.special import expit, softmax
from scipy.stats import kstest, norm
from sklearn.exceptions import ConvergenceWarning

import bayesview as bv
from bayesview.backend.trees import move_batch_last
from bayesview.density import gaussian
from bayesview.geometry.rotations import cameras_to_directions
from bayesview.inference import stored_objects
from bayesview.inference.resolved_world import ResolvedWorld

WORLDS = oracle.build_worlds(0.1, 7)
# "everything" has every feature of the other worlds, each of which compiles kernels of its own.
QUICK_OR_SLOW = [
    name if name in ("missing", "everything") else pytest.param(name, marks=pytest.mark.slow)
    for name in WORLDS
]


def fit_one_object(world, views, **settings):
    return bv.BayesObserver(world, **settings).fit(views, np.zeros(len(views), int))


@pytest.mark.parametrize("name", QUICK_OR_SLOW)
def test_likelihoods_match_the_dense_reference(reference, name):
    (case,) = (case for case in reference("rich") if case["world"] == name)
    stored, *joint = np.array(case["log_evidences"])[:, 0]
    observer = fit_one_object(WORLDS[name], np.array(case["views"], float))
    assert observer.log_evidence_[0] == pytest.approx(stored, abs=0.1)
    assert observer.log_likelihood(np.array(case["targets"], float))[:, 0] == pytest.approx(
        joint - stored, abs=0.15
    )


@pytest.mark.slow
def test_known_position_matches_simple_monte_carlo(rng):
    world = replace(oracle.build_worlds(0.7, 4)["everything"], known_position=True)
    views, targets = oracle.simulate_case(world, 4, 1, rng)
    stored, joint = (
        oracle.DenseOracle(world, *subset).integrate_over_prior(rng, 60_000)
        for subset in ((views, False), (np.append(views, targets[:1], 0), True))
    )
    value, error = fit_one_object(world, views).log_likelihood(targets[:1], return_error=True)
    assert value[0, 0] == pytest.approx(
        joint[0] - stored[0], abs=4 * np.linalg.norm([error[0, 0], stored[1], joint[1]])
    )


@pytest.mark.parametrize("known_position", [False, True])
@pytest.mark.parametrize("name", QUICK_OR_SLOW)
def test_collapsed_density_is_the_marginal_of_the_program(rng, name, known_position):
    world = replace(WORLDS[name], noise=0.4, known_position=known_position)
    views = hide_points(rng, rng.standard_normal((3, 7, 2)), 0.25)
    with jax.enable_x64(True):
        program = handlers.seed(world.model, 3)
        prior_trace = handlers.trace(handlers.substitute(program, {"stray": np.array([0, 0, 1])})).get_trace(
            views, num_targets=1
        )
        sites = {name: site["value"] for name, site in prior_trace.items()}
        start, unravel = ravel_pytree({name: sites[name] for name in {"shape", "modes"} & set(sites)})

        def compute_log_joint(vector):
            trace = handlers.trace(handlers.substitute(world.model, sites | unravel(vector))).get_trace(
                views, num_targets=1
            )
            return sum(
                trace[name]["fn"].log_prob(trace[name]["value"]).sum()
                for name in {"shape", "modes", "views"} & set(trace)
            )

        # The log density is quadratic, so Laplace's formula is exact.
        value, gradient, hessian = jax.device_get(
            jax.jit(
                lambda x: (
                    compute_log_joint(x),
                    jax.grad(compute_log_joint)(x),
                    jax.hessian(compute_log_joint)(x),
                )
            )(start)
        )
        sites, noise = jax.device_get((sites, prior_trace["views"]["fn"].noise))
    expected = (
        value
        - gradient @ np.linalg.solve(hessian, gradient) / 2
        - np.linalg.slogdet(-hessian / (2 * np.pi))[1] / 2
    )

    resolved = ResolvedWorld(world, 7)
    seen = resolved.standardize_views(views, remove_roll=False)
    scaled = sites["camera"] * np.exp(sites.get("log_size", np.zeros(3)))[:, None, None]
    arrays = resolved.prior.shape, scaled, seen.views, (seen.weights > 0) * (world.noise / noise) ** 2
    collapsed = gaussian.compute_log_density(
        *move_batch_last(jax.tree.map(lambda leaf: leaf[None], arrays)), known_position
    )
    assert collapsed[0] + resolved.compute_log_volume(seen.weights).sum() == pytest.approx(expected, abs=1e-3)


def test_simulated_directions_and_rolls_follow_their_priors():
    scene = bv.World(0.1, 1.0, concentration=6.0, direction=(0, 3, 4)).simulate(300, num_targets=0)
    cosines = cameras_to_directions(scene.cameras) @ [0, 0.6, 0.8]
    assert kstest(np.expm1(6 * (cosines + 1)) / np.expm1(12), "uniform").pvalue > 0.001
    assert kstest(np.arctan2(*scene.cameras[:, :, 0].T), "uniform", (-np.pi, 2 * np.pi)).pvalue > 0.001


@pytest.mark.slow
def test_sequential_updates_match_the_joint_integral(monkeypatch, rng):
    world = replace(WORLDS["sizes"], concentration=2.0)
    scene = world.simulate(1, num_points=7, num_views=3, num_targets=4, random_state=2)
    views = np.concatenate([scene.views, scene.targets[:2]])
    views[np.arange(5), np.arange(5)] = np.nan
    joint = fit_one_object(world, views)
    expected = joint.log_likelihood(scene.targets[2:])
    monkeypatch.setattr(stored_objects, "MAX_JOINT_VIEWS", 3)
    sequential = fit_one_object(world, views)
    assert sequential.log_evidence_ == pytest.approx(
        joint.log_evidence_, abs=4 * sequential.log_evidence_error_[0]
    )
    assert sequential.log_likelihood(scene.targets[2:]) == pytest.approx(expected, abs=0.2)


def test_known_shape_with_missing_points_matches_simple_monte_carlo(rng):
    shape, noise = rng.standard_normal((6, 3)), 0.5 * np.geomspace(0.7, 2, 6)
    target = render_views(rng, shape, 1, 0.5)
    target[0, 1] = np.nan
    is_visible = np.arange(6) != 1
    whitening = np.linalg.inv(np.linalg.cholesky(helmert(5) * noise[is_visible] ** 2 @ helmert(5).T))
    for spread in (0.0, 0.3):
        projections = (
            np.exp(spread * rng.standard_normal((400_000, 1, 1)))
            * shape[is_visible]
            @ sample_cameras(rng, 400_000).mT
        )
        value, error = estimate_log_mean(
            norm.logpdf(whitening @ helmert(5) @ (target[0, is_visible] - projections)).sum((1, 2))
        )
        observer = bv.KnownShapeObserver(bv.World(0.5, point_noise=noise / 0.5, size_spread=spread)).fit(
            [shape], [0]
        )
        expected = value + 2 * np.linalg.slogdet(whitening)[1]
        assert observer.log_likelihood(target)[0, 0] == pytest.approx(expected, abs=4 * error + 0.2 * spread)


@pytest.fixture(scope="module")
def occluded_scene():
    scene = WORLDS["missing"].simulate(3, num_points=7, num_views=2, num_targets=2)
    views = scene.views.copy()
    views[np.arange(6), np.arange(6)] = np.nan
    return scene._replace(views=views)


@pytest.mark.parametrize("observer_class", [bv.BayesObserver, bv.MAPObserver, bv.ErrorBarObserver])
def test_uninformative_targets_return_the_prior(occluded_scene, observer_class):
    observer = observer_class(WORLDS["missing"], priors=[1, 2, 5]).fit(
        occluded_scene.views, occluded_scene.labels
    )
    targets = occluded_scene.targets[:3].copy()
    targets[0], targets[1, 1:] = np.nan, np.nan
    probabilities = observer.predict_proba(targets)
    np.testing.assert_allclose(probabilities[:2], [[1 / 8, 2 / 8, 5 / 8]] * 2)
    assert probabilities[2].argmax() == 1
    assert observer.novel_proba(targets[:2], prior=0.3) == pytest.approx(0.3)


def test_always_missing_point_does_not_change_likelihoods(rng, occluded_scene):
    world, scene = WORLDS["missing"], WORLDS["missing"].simulate(2, num_points=6, num_views=2, num_targets=1)
    views, targets = (np.insert(subset, 2, np.nan, 1) for subset in (scene.views, scene.targets))
    plain, rich = (bv.BayesObserver(world).fit(subset, scene.labels) for subset in (scene.views, views))
    assert rich.log_evidence_ == pytest.approx(plain.log_evidence_, abs=0.1)
    assert rich.log_likelihood(targets) == pytest.approx(plain.log_likelihood(scene.targets), abs=0.2)


def test_probabilities_are_invariant_to_order_pose_unit_and_empty_views(rng, occluded_scene):
    first = bv.BayesObserver(WORLDS["missing"]).fit(occluded_scene.views, occluded_scene.labels)
    views = np.concatenate(
        [1e-6 * move_randomly(rng, occluded_scene.views)[::-1], np.full((1, 7, 2), np.nan)]
    )
    second = bv.BayesObserver(bv.World(1e-7, 1e-6)).fit(views, [*occluded_scene.labels[::-1], 0])
    targets = hide_points(rng, occluded_scene.targets, 0.2)
    np.testing.assert_allclose(
        second.predict_proba(1e-6 * move_randomly(rng, targets)), first.predict_proba(targets), atol=1e-5
    )


@pytest.mark.parametrize("noise", [0.1, 1e-5])
def test_degenerate_objects_give_finite_results(rng, noise):
    shape = rng.standard_normal((7, 3))
    views = np.concatenate(
        [render_views(rng, shape * axes, 2, 0) for axes in ([1, 1, 0], [1, 0, 0], [0, 0, 0])]
    )
    views[0, 0] = np.nan
    observer = bv.BayesObserver(bv.World(noise, 1.0), tol=0.3).fit(views, np.repeat(range(3), 2))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        estimate = observer.estimate_log_likelihood([views[0], views[4]])
    assert np.isfinite(estimate.value).all()
    assert (estimate.value[estimate.status != "converged"] < -1e8).all()
    # No pose explains a target 1,000 times the prior's size: its log likelihoods are below -1e7.
    with pytest.warns(ConvergenceWarning, match="did not reach tol"):
        assert np.isfinite(observer.log_likelihood([1e3 * shape[:, 1:]])).all()


@pytest.mark.parametrize("observer_class", [bv.BayesObserver, bv.ErrorBarObserver])
def test_predict_proba_matches_the_full_likelihoods(occluded_scene, observer_class):
    priors, targets = np.array([1, 2, 5]), occluded_scene.targets.copy()
    targets[::2, 3:], targets[1, 4:] = np.nan, np.nan
    observer = observer_class(WORLDS["missing"], priors=priors).fit(
        occluded_scene.views, occluded_scene.labels
    )
    expected = softmax(observer.log_likelihood(targets) + np.log(priors), axis=1)
    assert (expected.max(1) < 0.9).sum() >= 2
    assert (expected < 1e-6).any()
    actual = observer.predict_proba(targets)
    # In a rich world each probability has a standard error of at most tol / 4.
    assert_probabilities_within_tolerance(actual, expected, observer.tol / 2, min_stake=0.25)
    is_significant = expected > 1e-3
    assert np.log(actual[is_significant]) == pytest.approx(np.log(expected[is_significant]), abs=3 * 0.3)
    assert actual[expected < 1e-6].max() < 1e-4


def test_approximation_without_sampling_is_within_its_stated_error(occluded_scene):
    targets = occluded_scene.targets.copy()
    targets[:, 5:] = np.nan  # Too few points for a table of poses.
    rough, accurate = (
        bv.BayesObserver(WORLDS["missing"], tol=tol)
        .fit(occluded_scene.views, occluded_scene.labels)
        .estimate_log_likelihood(targets)
        for tol in (1.0, 0.1)
    )
    is_plausible = accurate.value > accurate.value.max(1, keepdims=True) - 10
    assert (rough.method == "laplace").all()
    assert np.sqrt(np.mean(((rough.value - accurate.value) / rough.error)[is_plausible] ** 2)) < 1


@pytest.mark.slow
def test_mode_that_few_starts_miss_keeps_its_probability():
    # The five visible points of one target need stored poses that none of the first eight draws is near.
    scene, rng = (
        bv.World(0.1, 1.0).simulate(10, num_points=10, num_targets=3, random_state=2),
        np.random.default_rng(2),
    )
    views, targets = (
        np.where(rng.random((*x.shape[:2], 1)) < 0.3, np.nan, x * 2 ** rng.random((len(x), 1, 1)))
        for x in (scene.views, scene.targets)
    )
    observer, targets = bv.BayesObserver().fit(views, scene.labels), targets[scene.target_labels == 6]
    assert observer.predict_proba(targets) == pytest.approx(
        np.exp(observer.predict_log_proba(targets)), abs=0.04
    )


@pytest.mark.slow
def test_sparse_targets_among_uncertain_objects_get_accurate_probabilities(rng):
    world = bv.World(0.1, 1.0, outliers=0.02)
    scene = world.simulate(30, num_points=10, num_targets=1, random_state=3)
    targets = scene.targets[:12].copy()
    targets[:, 5:], targets[::2, 4] = np.nan, np.nan
    observer = bv.BayesObserver(world).fit(hide_points(rng, scene.views, 0.3), scene.labels)
    expected = np.exp(observer.predict_log_proba(targets))
    assert (expected.max(1) < 0.7).sum() >= 4
    assert observer.predict_proba(targets) == pytest.approx(expected, abs=0.04)


def test_novelty_follows_bayes_rule_with_one_more_object(occluded_scene):
    targets = np.concatenate(
        [occluded_scene.targets[:2], WORLDS["missing"].simulate(2, num_points=7, random_state=9).views[:4]]
    )
    targets[:4:2, 3:] = np.nan
    observer = bv.BayesObserver(WORLDS["missing"]).fit(occluded_scene.views, occluded_scene.labels)
    stored = np.exp(observer.log_likelihood(targets)).sum(1)
    contrasts = [helmert(len(seen)) @ seen for seen in (view[~np.isnan(view[:, 0])] for view in targets)]
    new = np.array([norm.pdf(rows, 0, np.hypot(1, 0.1)).prod() for rows in contrasts])
    novelty = observer.novel_proba(targets)
    assert novelty == pytest.approx(new / (new + stored), abs=0.03)
    assert novelty[1] < 0.01
    assert novelty[4:].min() > 0.99
    # This view of a new object happens to fit stored object 2. The tempering of `oracle`, with 40,000
    # draws, gives that pair a log likelihood of -14.285 +- 0.016, so the probability of novelty is 0.674.
    assert novelty[3] == pytest.approx(expit(np.log(new[3]) + 14.285), abs=0.03)


def test_target_posterior_is_calibrated_for_points_pose_and_shape():
    world = WORLDS["missing"]
    scene = world.simulate(12, num_points=7, num_views=2, num_targets=1, random_state=4)
    observer, ranks = bv.BayesObserver(world).fit(scene.views, scene.labels), []
    for label, (target, camera) in enumerate(zip(scene.targets + 50, scene.target_cameras, strict=True)):
        occluded = np.where(np.arange(7)[:, None] < 5, target, np.nan)
        draws = observer.target_posterior(occluded, label, chains=1, draws=200).posterior.isel(chain=0)
        assert (draws["points"].values[:, :5] == target[:5]).all()
        edge = np.linalg.norm(
            (draws["shape"].values[:, 0] - draws["shape"].values[:, 1])[:, None] @ draws["camera"].values.mT,
            axis=(1, 2),
        )
        ranks.append(
            [
                (draws["points"].values[:, 5, 0] < target[5, 0]).mean(),
                (draws["points"].values[:, 6, 1] < target[6, 1]).mean(),
                (draws["distance"].values[:, 0] < pdist(scene.shapes[label])[0]).mean(),
                (edge < np.linalg.norm(camera @ (scene.shapes[label, 0] - scene.shapes[label, 1]))).mean(),
            ]
        )
    assert kstest(np.ravel(ranks), "uniform").pvalue > 0.001


def test_posteriors_with_missing_points_pass_arviz_diagnostics(occluded_scene):
    import arviz_stats

    observer = bv.BayesObserver(WORLDS["missing"]).fit(occluded_scene.views, occluded_scene.labels)
    for tree in (observer.posterior(1), observer.target_posterior(occluded_scene.targets[2])):
        assert arviz_stats.rhat(tree, var_names="distance")["distance"].max() < 1.02
        assert tree.sample_stats["weights_ess"].min() > 500
    assert (tree.posterior["object"] == 1).mean() > 0.99


def test_shape_prior_preserves_its_covariance(rng):
    factor = rng.standard_normal((12, 12))
    assert bv.ShapePrior.from_covariance(factor @ factor.T, np.ones((4, 3))).covariance == pytest.approx(
        factor @ factor.T
    )
    between = bv.ShapePrior.from_covariance(factor @ factor.T)
    assert between.is_isotropic
    assert between.covariance == pytest.approx(np.kron(factor @ factor.T, np.eye(3)))


def test_shape_prior_is_learned_from_shapes_in_any_pose(rng):
    mean, mode = 3 * rng.standard_normal((12, 3)), 0.3 * rng.standard_normal((12, 3))
    shapes = mean + rng.standard_normal((300, 1, 1)) * mode + 0.1 * rng.standard_normal((300, 12, 3))
    rotations = np.linalg.qr(rng.standard_normal((300, 3, 3)))[0]
    prior = bv.ShapePrior.from_shapes(
        hide_points(rng, shapes @ rotations + rng.normal(0, 50, (300, 1, 3)), 0.005)
    )
    assert pdist(prior.mean) == pytest.approx(pdist(mean), abs=0.15)
    assert np.sqrt(prior.variance) == pytest.approx(0.1, rel=0.25)
    assert np.linalg.norm(prior.modes[-1]) == pytest.approx(np.linalg.norm(mode), rel=0.25)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size_spread": -1}, "size_spread must be"),
        ({"outliers": 1}, "below 1"),
        ({"point_noise": [1, 0, 1]}, "point_noise must be"),
        ({"point_noise": [1, 2, 1]}, "is for 3 points, but the views have 8"),
        ({"direction": (0, 0, 0)}, "direction must be"),
        ({"shape_prior": np.eye(8)}, "must be a ShapePrior"),
        ({"size_spread": 0.1, "correspondence": "reversal"}, "Only the plain world"),
    ],
)
def test_invalid_worlds_raise(scene, settings, message):
    with pytest.raises(ValueError, match=message):
        bv.BayesObserver(bv.World(0.1, 1.0, **settings)).fit(scene.views, scene.labels)


@pytest.mark.slow
@pytest.mark.parametrize("name", WORLDS)
def test_each_world_is_calibrated(rng, name):
    world, parts = oracle.build_worlds(0.3, 7)[name], []
    for seed in range(40):
        scene = world.simulate(5, num_points=7, num_views=2, num_targets=2, random_state=seed)
        observer = bv.BayesObserver(world, tol=0.15).fit(hide_points(rng, scene.views, 0.1), scene.labels)
        parts.append(observer.predict_proba(hide_points(rng, scene.targets, 0.1)))
    excess, error = compute_overconfidence(np.concatenate(parts), np.tile(scene.target_labels, 40))
    print(f"{name}: confidence less accuracy {100 * excess:.1f} +- {100 * error:.1f} points")
    assert abs(excess) < 3.5 * error
