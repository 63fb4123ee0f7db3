"""NumPyro programs as the world of a `BayesObserver`, against closed forms and independent estimates."""

from collections import Counter
from functools import partial
from itertools import product

import arviz_stats
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import estimate_log_mean, sample_cameras
from numpyro.infer.util import log_density
from program_examples import assert_within_error, fit_observer, get_evidence, score_targets
from scipy.linalg import helmert
from scipy.special import expit, gammaln, i0e, log_softmax, logsumexp, softmax
from scipy.stats import multivariate_normal, norm
from sklearn.exceptions import ConvergenceWarning

import bayesview as bv
from bayesview.inference import tuning
from bayesview.inference.integrate import smc

PERSPECTIVE = partial(bv.models.perspective, noise=0.4, scale=1.0, distance=3.0)
MISLABELLED = partial(bv.models.mislabelled, noise=0.4, scale=1.0, share=0.15)


def gaussian_model(views):
    """A 2D template, observed with noise and an unknown translation."""
    template = numpyro.sample("template", dist.Normal().expand(views.shape[1:]).to_event(2))
    with numpyro.plate("view", len(views)):
        shift = numpyro.sample("shift", dist.Normal().expand([2]).to_event(1))
        numpyro.sample("points", dist.Normal(template + shift[:, None], 0.3).to_event(2), obs=views)


def sample_gaussian_views(rng, count):
    return rng.normal(size=(3, 2)) + rng.normal(size=(count, 1, 2)) + 0.3 * rng.normal(size=(count, 3, 2))


def compute_gaussian_evidence(views):
    view_count, point_count, _ = views.shape
    if not view_count:
        return 0.0
    template = np.kron(np.ones((view_count, view_count)), np.eye(point_count))
    shift = np.kron(np.eye(view_count), np.ones((point_count, point_count)))
    covariance = template + shift + 0.09 * np.eye(view_count * point_count)
    return multivariate_normal(cov=covariance).logpdf(views.reshape(-1, 2).T).sum()


def compute_gaussian_likelihoods(objects, targets):
    joint = [
        [compute_gaussian_evidence(np.r_[views, target[None]]) for views in objects] for target in targets
    ]
    return np.subtract(joint, list(map(compute_gaussian_evidence, objects)))


@pytest.fixture
def samplers(monkeypatch):
    """Every sampler that is created during the test: one per round of each integral."""
    instances = []

    class RecordingSampler(smc._Sampler):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            instances.append(self)

    monkeypatch.setattr(smc, "_Sampler", RecordingSampler)
    return instances


def test_gaussian_program_matches_closed_form(rng):
    views, other = sample_gaussian_views(rng, 3), sample_gaussian_views(rng, 1)
    objects, targets = [views[:2], other, views[:0]], np.stack([views[2], other[0] + 1])
    observer, expected = (
        fit_observer(gaussian_model, objects, 0.04),
        compute_gaussian_likelihoods(objects, targets),
    )
    assert_within_error(get_evidence(observer), list(map(compute_gaussian_evidence, objects)), max_error=0.04)
    assert_within_error(score_targets(observer, targets), expected, max_error=0.04)
    assert observer.target_posterior(targets[0], 0, chains=1, draws=10).posterior["shift"].shape == (
        1,
        10,
        3,
        2,
    )
    # The last object has no views, so it has the likelihood of a new object, and a prior of zero.
    log_odds = expected[:, 2] - logsumexp(expected[:, :2], 1) + np.log(2)
    assert observer.novel_proba(targets, prior=0.5) == pytest.approx(expit(log_odds), rel=4 * 0.04 * 2**0.5)


@pytest.mark.slow
def test_standard_errors_are_calibrated(rng):
    scores = []
    for views in [sample_gaussian_views(rng, 2) for _ in range(40)]:
        value, error = score_targets(fit_observer(gaussian_model, [views[:1]], 0.06), views[1:])
        scores.append((value - compute_gaussian_likelihoods([views[:1]], views[1:])) / error)
    # Forty t scores with 15 degrees of freedom have a root mean square of 1.07 +- 0.13.
    assert 0.65 < np.sqrt(np.mean(np.square(scores))) < 1.5


def test_constrained_latents_and_nested_plates(rng):
    def precision_model(views):
        precision = numpyro.sample("precision", dist.Gamma(3.0, 2.0))
        with numpyro.plate("view", len(views), dim=-2), numpyro.plate("point", views.shape[1], dim=-1):
            # This prior depends on a shared latent. The marginal variance of x is 2 / precision.
            mean = numpyro.sample("mean", dist.Normal(0, precision**-0.5))
            numpyro.sample("x", dist.Normal(mean, precision**-0.5), obs=views[..., 0])

    views = 2 * rng.normal(size=(2, 4, 2))
    observer, shape, rate = (
        fit_observer(precision_model, [views], 0.02),
        7,
        2 + (views[..., 0] ** 2).sum() / 4,
    )
    expected = gammaln(shape) - gammaln(3) + 3 * np.log(2) - shape * np.log(rate) - 4 * np.log(4 * np.pi)
    assert_within_error(get_evidence(observer), expected, max_error=0.02)
    posterior = observer.posterior(0, chains=2, draws=500).posterior
    assert posterior["mean"].dims[:3] == ("chain", "draw", "view")
    assert posterior["precision"].mean() == pytest.approx(shape / rate, abs=4 * np.sqrt(shape / 500) / rate)


@pytest.mark.parametrize(
    ("index", "program"),
    [
        pytest.param(6, bv.World(noise=0.2, scale=1.0).model, id="world"),
        pytest.param(12, partial(bv.models.unknown_shape, 0.1, 1.0), id="plain", marks=pytest.mark.slow),
        pytest.param(6, partial(bv.models.perspective, 0.2, 1.0, np.inf), id="far", marks=pytest.mark.slow),
        pytest.param(6, partial(bv.models.mislabelled, 0.2, 1.0, 0.0), id="inliers", marks=pytest.mark.slow),
    ],
)
def test_plain_world_matches_reference_case(reference, index, program):
    case = reference("predictive")[index]
    observer = fit_observer(program, [np.array(case["training"])], 0.1)
    assert_within_error(get_evidence(observer), case["log_evidence"], case["log_evidence_error"])
    targets, values, errors = (
        [row[key] for row in case["targets"][:3]] for key in ("view", "log_p", "error")
    )
    assert_within_error(score_targets(observer, targets), np.c_[values], np.c_[errors])


@pytest.mark.slow
def test_plain_world_matches_all_small_reference_cases(reference):
    differences, errors = [], []
    for case in reference("predictive"):
        if len(case["training"]) <= 3 and len(case["training"][0]) <= 8 and case["noise"] >= 0.1:
            program = partial(bv.models.unknown_shape, case["noise"], case["scale"])
            targets = [target for target in case["targets"] if target["relation"] != "unrelated"]
            observer = fit_observer(program, [np.array(case["training"])], 0.05)
            value, error = score_targets(observer, [target["view"] for target in targets])
            differences += list(value[:, 0] - [target["log_p"] for target in targets])
            errors += list(np.hypot(error[:, 0], [target["error"] for target in targets]))
    rms, worst = np.sqrt(np.mean(np.square(differences))), np.abs(differences).max()
    coverage = np.mean(np.abs(differences) < 3 * np.array(errors))
    print(f"{len(differences)} values: mean {np.mean(differences):.3f}, rms {rms:.3f}, worst {worst:.3f}")
    print(f"within three standard errors: {coverage:.3f}")
    assert rms <= 0.07
    assert worst <= 0.25
    assert coverage >= 0.9


def compute_visible_contrasts(view):
    """Return the matrix that gives the contrasts of the visible points of `view`, and those contrasts."""
    is_visible = ~np.isnan(view).any(1)
    basis = helmert(is_visible.sum())
    return basis @ np.eye(len(view))[is_visible], basis @ view[is_visible]


def compute_pinhole_contrasts(view, shapes, cameras, distance=3.0):
    """Return the visible contrasts of `view`, and those of `shapes` projected by `cameras`."""
    rotations = np.concatenate([cameras, np.cross(cameras[..., :1, :], cameras[..., 1:, :])], -2)
    rotated = (shapes - shapes.mean(-2, keepdims=True)) @ rotations.mT
    projection = rotated[..., :2] * distance / np.maximum(distance - rotated[..., 2:], distance / 10)
    matrix, observed = compute_visible_contrasts(view)
    return observed, matrix @ projection


@pytest.mark.slow
def test_perspective_matches_monte_carlo(rng):
    views = bv.simulate_program(PERSPECTIVE, 1, num_points=4, num_views=3, num_targets=0).views + 5
    views[1, 2] = np.nan
    shapes, cameras = rng.standard_normal((60_000, 1, 4, 3)), sample_cameras(rng, 60_000, 16)

    def compute_shape_likelihoods(view):
        # The roll integrates to a Bessel function.
        contrasts = compute_pinhole_contrasts(view, shapes, rng.permutation(cameras))
        observed, projection = (points @ [1, 1j] / 0.4 for points in contrasts)
        overlap = np.abs(projection @ observed.conj())
        terms = np.log(i0e(overlap)) + overlap - (np.abs(observed) ** 2 + np.abs(projection) ** 2).sum(-1) / 2
        return logsumexp(terms, 1) - np.log(16) - len(observed) * np.log(2 * np.pi * 0.16)

    first, second, third = map(compute_shape_likelihoods, views)
    single, incomplete, joint = map(estimate_log_mean, (first, first + second, first + third))
    observer = fit_observer(PERSPECTIVE, [views[:1], views[:2]], 0.03)
    assert_within_error(get_evidence(observer), *np.transpose([single, incomplete]))
    estimate = score_targets(observer.fit(views[:1], [0]), views[2:])
    assert_within_error(estimate, joint[0] - single[0], np.hypot(joint[1], single[1]))


def test_perspective_has_pinhole_density(rng):
    latents = {"shape": 2 * rng.normal(size=(6, 3)), "quaternion": rng.normal(size=(3, 4))}
    views = rng.normal(size=(3, 6, 2))
    views[0, :2] = np.nan

    @jax.jit
    def evaluate_model(views):
        log_joint, sites = log_density(PERSPECTIVE, (), {"views": views}, latents)
        return log_joint, sites["camera"]["value"]

    with jax.enable_x64(True):
        actual, cameras = jax.device_get(evaluate_model(jnp.asarray(views)))
    log_likelihood = sum(
        norm.logpdf(*compute_pinhole_contrasts(view, latents["shape"], camera), 0.4).sum()
        for view, camera in zip(views, cameras, strict=True)
    )
    assert actual == pytest.approx(log_likelihood + sum(norm.logpdf(x).sum() for x in latents.values()))


def estimate_mislabelled_evidence(rng, views, noise=0.4, share=0.15, spread=2.0, draws=150_000):
    """Estimate log P(`views`) from prior draws of poses and outliers, given which the views are Gaussian."""
    view_count, point_count, _ = views.shape
    matrices, observed = zip(*map(compute_visible_contrasts, views), strict=True)
    is_outlier = rng.random((view_count, draws, 1, point_count)) < share
    cameras, centering = sample_cameras(rng, view_count, draws), np.eye(point_count) - 1 / point_count
    designs = [(matrix * ~mask) @ centering for matrix, mask in zip(matrices, is_outlier, strict=True)]
    blocks = [[None] * view_count for _ in views]
    for i, j in product(range(view_count), repeat=2):
        noise_block = (matrices[i] * np.where(is_outlier[i], spread, noise) ** 2) @ matrices[j].T
        point_block = designs[i] @ designs[j].mT + (i == j) * noise_block
        block = np.einsum("dab,dxy->daxby", point_block, cameras[i] @ cameras[j].mT)
        blocks[i][j] = block.reshape(draws, observed[i].size, observed[j].size)
    covariance, vector = np.block(blocks), np.concatenate(observed).ravel()
    quadratic = np.linalg.solve(covariance, vector) @ vector
    return estimate_log_mean(-(np.linalg.slogdet(2 * np.pi * covariance)[1] + quadratic) / 2)


def test_mislabelled_single_view_matches_monte_carlo(rng):
    views = rng.standard_normal((1, 5, 2))
    views[0, 0] += 4
    views[0, 3] = np.nan
    expected = estimate_mislabelled_evidence(rng, views, draws=50_000)
    assert_within_error(get_evidence(fit_observer(MISLABELLED, [views], 0.04)), *expected)


@pytest.mark.slow
def test_mislabelled_matches_monte_carlo(rng):
    views = bv.World(noise=0.4, scale=1.0).simulate(1, num_points=5, num_views=2, num_targets=0).views - 3
    views[1, 0] += 4
    views[0, 3] = np.nan
    single, joint = estimate_mislabelled_evidence(rng, views[:1]), estimate_mislabelled_evidence(rng, views)
    observer = fit_observer(MISLABELLED, [views[:1], views], 0.04)
    assert_within_error(get_evidence(observer), *np.transpose([single, joint]))
    estimate = score_targets(observer.fit(views[:1], [0]), views[1:])
    assert_within_error(estimate, joint[0] - single[0], np.hypot(joint[1], single[1]))


def test_simulated_variances_match_models():
    def estimate_mean_square(program):
        views = bv.simulate_program(program, 3000, num_points=5, num_views=1, num_targets=0).views
        squares = ((helmert(5) @ views) ** 2).mean((1, 2))
        return pytest.approx(squares.mean(), abs=4 * squares.std() / np.sqrt(len(squares)))

    # About the centroid, an inlier has variance 4/5, and two inliers have covariance -1/5.
    assert estimate_mean_square(MISLABELLED) == 0.85 * (0.8 + 0.16) + 0.15 * 4 + 0.85**2 * 0.2
    assert estimate_mean_square(partial(PERSPECTIVE, distance=np.inf)) == 1.16


@pytest.mark.slow
def test_target_posterior_detects_outlier_point(reference):
    case = reference("predictive")[12]
    views, program = np.array(case["training"]), partial(bv.models.mislabelled, 0.1, 1.0, 0.05)
    target = np.array(case["targets"][0]["view"])
    target[4] += [2, -2]
    posterior = fit_observer(program, [views], 1.0).target_posterior(target, 0, chains=1, draws=200).posterior
    probabilities = posterior["stray_probability"].mean(("chain", "draw")).to_numpy()
    assert np.argwhere(probabilities > 0.5).tolist() == [[3, 4]]


@pytest.mark.slow
def test_posterior_matches_plain_engine_unless_truncated(reference, monkeypatch):
    views, world = np.array(reference("predictive")[12]["training"]), bv.World(noise=0.1, scale=1.0)
    tree, expected_tree = (bv.BayesObserver(x).fit(views, [0] * 3).posterior(0) for x in (world.model, world))
    actual, expected = (
        arviz_stats.summary(x, var_names="distance", round_to="none") for x in (tree, expected_tree)
    )
    error = np.hypot(actual["mcse_mean"], expected["mcse_mean"])
    np.testing.assert_array_less(np.abs(actual["mean"] - expected["mean"]), 4.5 * error)
    assert actual["r_hat"].max() < 1.02
    assert tree.sample_stats["log_evidence"].std() < 0.6

    observer = bv.BayesObserver(world.model).fit(views, [0] * 3)
    monkeypatch.setattr(tuning, "SMC_MAX_STEPS", 2)
    truncated = observer.posterior(0)
    assert arviz_stats.rhat(truncated, var_names="distance")["distance"].max() > 1.1
    assert truncated.sample_stats["weights_ess"].max() < 10


def test_posterior_names_axes_and_diagnoses_truncated_tempering(reference, monkeypatch):
    views = bv.Views(np.array(reference("predictive")[6]["training"]), None, np.arange(2), tuple("abcde"))
    monkeypatch.setattr(tuning, "SMC_MAX_STEPS", 2)
    tree = bv.BayesObserver(bv.World(noise=0.2, scale=1.0).model).fit(views, [0, 0]).posterior(0)
    assert tree.posterior["camera"].dims[:3] == ("chain", "draw", "view")
    assert tree.posterior["pair"][0] == "a-b"
    assert (tree.sample_stats["num_temperatures"] == 2).all()
    assert tree.sample_stats["weights_ess"].max() < 10


def test_predict_proba_refines_only_uncertain_posteriors(rng, samplers):
    views, distant = sample_gaussian_views(rng, 3), 3 * sample_gaussian_views(rng, 2)
    objects, targets = [views[:1], views[1:2], distant[:1]], np.stack([views[2], distant[1]])

    def count_rounds():
        """Return the rounds of each fit (objects,) and of each pair (targets, objects)."""
        counts = Counter(sampler.views.tobytes() for sampler in samplers)
        pairs = [[counts[stored.tobytes() + target.tobytes()] for stored in objects] for target in targets]
        return [counts[stored.tobytes()] for stored in objects], np.array(pairs)

    probabilities = fit_observer(gaussian_model, objects, 0.02).predict_proba(targets)
    fit_rounds, pair_rounds = count_rounds()
    assert (pair_rounds > 1).tolist() == [[True, True, False], [False] * 3]
    assert fit_rounds[2] == 1 < fit_rounds[0]
    assert probabilities == pytest.approx(
        softmax(compute_gaussian_likelihoods(objects, targets), 1), abs=0.03
    )

    samplers.clear()
    fit_observer(gaussian_model, objects, 0.02, priors=[1, 0, 0]).predict_proba(targets)
    assert count_rounds()[1].max() <= 1


def test_gradient_budget_stops_refinement_and_values_are_independent_of_batch(rng, samplers, monkeypatch):
    class ExpensiveSampler(smc._Sampler):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.gradient_count += 10**9

    def score_with_warning(targets, seed):
        observer = fit_observer(gaussian_model, [views[:1]], 1e-6, random_state=seed)
        with pytest.warns(ConvergenceWarning, match="tol"):
            return score_targets(observer, targets)

    monkeypatch.setattr(smc, "_Sampler", ExpensiveSampler)
    views = sample_gaussian_views(rng, 3)
    value, error = score_with_warning(views[1:], seed=0)
    assert len(samplers) == 3  # One round for the fit, and one for each target.
    assert 1e-6 < error.min() <= error.max() < 0.2
    assert score_with_warning(views[2:], seed=0)[0][0] == value[1]
    assert score_with_warning(views[2:], seed=1)[0][0] != value[1]


def test_unsupported_views_are_rejected(rng):
    views = sample_gaussian_views(rng, 2)
    observer = fit_observer(gaussian_model, [views[:1], views[:0]], 0.1)
    with pytest.raises(ValueError, match="4 points"):
        observer.log_likelihood(np.zeros((1, 4, 2)))
    with pytest.raises(ValueError, match="o stored view"):
        observer.posterior(1, chains=2, draws=10)
    views[1, 0] = np.nan
    for method in (observer.log_likelihood, observer.novel_proba, partial(observer.fit, y=[0])):
        with pytest.raises(ValueError, match="missing"):
            method(views[1:])


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(PERSPECTIVE, id="perspective", marks=pytest.mark.slow),
        pytest.param(MISLABELLED, id="mislabelled"),
    ],
)
def test_view_with_at_most_one_point_has_unit_density(program):
    views = np.full((2, 5, 2), np.nan)
    views[1, 2] = 7
    assert_within_error(get_evidence(fit_observer(program, [views[:1], views[1:]], 0.02)), 0, max_error=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "gallery_count"), [(PERSPECTIVE, 30), (MISLABELLED, 40)], ids=["perspective", "mislabelled"]
)
def test_posteriors_are_calibrated(program, gallery_count):
    scene = bv.simulate_program(program, 3 * gallery_count, num_points=5, num_views=2, num_targets=1)
    rows = []
    for objects, targets in zip(
        scene.views.reshape(-1, 3, 2, 5, 2), scene.targets.reshape(-1, 3, 5, 2), strict=True
    ):
        log_p = log_softmax(fit_observer(program, objects, 0.3).log_likelihood(targets), 1)
        is_correct, confidence = log_p.argmax(1) == np.arange(3), np.exp(log_p.max(1))
        loss, entropy = -np.diag(log_p), -(np.exp(log_p) * log_p).sum(1)
        rows.append(
            np.mean([is_correct, confidence, loss, entropy, confidence - is_correct, loss - entropy], 1)
        )
    means, errors = np.mean(rows, 0), np.std(rows, 0, ddof=1) / np.sqrt(gallery_count)
    print("accuracy, confidence, log loss, entropy, and the two gaps:", means.round(3), errors.round(3))
    assert means[2] < np.log(3) - 3 * errors[2]
    np.testing.assert_array_less(np.abs(means[4:]), 3 * errors[4:])
