"""The linearized likelihoods of a given population, against brute force and against its simulator."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from helpers import compute_overconfidence, hide_points
from population_helpers import get_groups, make_population
from scipy import stats
from scipy.linalg import helmert
from scipy.spatial.transform import Rotation
from scipy.special import logsumexp

import bayesview as bv
from bayesview.inference.population.poses import fit_poses
from bayesview.inference.population.recordings import Membership
from bayesview.inference.population.scoring import (
    compute_log_constants,
    compute_recording_messages,
    infer_identities,
    score_groups,
    score_messages,
)


def evaluate_joint(world, views, postures, zoom_variance, rotations, log_sizes, log_precisions):
    """Return the log density of `views`, each its own recording, with draws (n, r, ...) of latents."""
    count, view_count, size = *log_sizes.shape, len(world.identity_covariance)
    # The Gaussian vector is each view's contrasts, in units of its size, and its log size.
    designs, residuals, log_density = [], [], np.zeros(count)
    for index, view in enumerate(views):
        is_visible = ~np.isnan(view[:, 0])
        contrasts = helmert(is_visible.sum()) @ np.eye(len(view))[is_visible]
        design = np.einsum("nia,ck->nciak", rotations[:, index, :2], contrasts).reshape(count, -1, size - 1)
        sizes = world.scale * np.exp(log_sizes[:, index, None])
        residual = (contrasts @ np.nan_to_num(view)).ravel() / sizes
        residual -= design @ world.means[postures[index]].T.ravel()
        designs.append(np.pad(design, [(0, 0), (0, 1), (0, 1)]))
        designs[-1][:, -1, -1] = 1
        residuals += [residual, log_sizes[:, index, None]]
        log_density += np.log(world.weights[postures[index]]) - design.shape[1] * np.log(sizes[:, 0])
    stacked, residual = np.concatenate(designs, 1), np.concatenate(residuals, 1)
    covariance, start = stacked @ world.identity_covariance @ stacked.mT, 0
    for index, design in enumerate(designs):
        own = world.posture_covariances[postures[index]] / np.exp(log_precisions[:, index, None, None])
        block = slice(start, start := start + design.shape[1])
        covariance[:, block, block] += design @ (own + world.session_covariance) @ design.mT
    covariance[:, -1, -1] += zoom_variance
    squares = np.vecdot(residual, np.linalg.solve(covariance, residual[..., None])[..., 0])
    log_density -= (squares + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
    nu, directions = world.degrees_of_freedom, rotations[:, :, 2].reshape(-1, 3)
    prior = stats.gamma.logpdf(np.exp(log_precisions), nu / 2, scale=2 / nu) + log_precisions
    prior += (
        stats.vonmises_fisher([0, 0, 1], world.concentration).logpdf(directions).reshape(count, view_count)
    )
    return log_density + (prior - np.log(2 * np.pi)).sum(1)


def integrate_views(world, views, cameras, zoom_variance=0.0, count=700):
    """Return log p(`views`) and its standard error, by importance sampling round the true `cameras`."""
    rng, view_count = np.random.default_rng(0), len(views)
    centers = np.concatenate([cameras, np.cross(cameras[:, 0], cameras[:, 1])[:, None]], 1)
    evaluate = partial(evaluate_joint, world, views, np.zeros(view_count, int), zoom_variance)
    radii = np.sqrt(np.nanvar(views, 1).sum(-1) / np.nanvar(world.mean @ cameras.mT + 0 * views, 1).sum(-1))
    mean = np.column_stack([np.zeros((view_count, 3)), np.log(radii / world.scale), 0 * radii]).ravel()
    covariance = np.diag(np.tile([0.1, 0.1, 0.05, 0.04, 0.4], view_count) ** 2)
    for _ in range(4):
        proposal = stats.multivariate_t(mean, covariance, df=8, seed=rng)
        flat = proposal.rvs(count)
        draws = flat.reshape(count, view_count, 5)
        rotations = Rotation.from_rotvec(draws[..., :3].reshape(-1, 3)).as_matrix().reshape(count, -1, 3, 3)
        log_haar = 2 * np.log(np.sinc(np.linalg.norm(draws[..., :3], axis=-1) / (2 * np.pi))).sum(1)
        log_weights = evaluate(rotations @ centers, draws[..., 3], draws[..., 4]) + log_haar
        log_weights -= proposal.logpdf(flat)
        weights = np.exp(log_weights - logsumexp(log_weights))
        mean, covariance = weights @ flat, 0.8 * np.cov(flat.T, aweights=weights) + 0.2 * covariance
    return logsumexp(log_weights) - np.log(count), np.sqrt((weights**2).sum())


def test_log_likelihood_and_its_error_match_brute_force():
    world = make_population(7, identity=0.03)
    scene = world.simulate(4, num_views=1, num_targets=1, random_state=1)
    scene.targets[1, 0] = np.nan
    observer = bv.BayesObserver(world).fit(scene.views, scene.labels)
    values, errors = observer.log_likelihood(scene.targets, return_error=True)
    evidences = [integrate_views(world, scene.views[[i]], scene.cameras[[i]])[0] for i in range(4)]
    assert observer.log_evidence_ == pytest.approx(evidences, abs=0.5)
    assert (np.abs(observer.log_evidence_ - evidences) < 3 * observer.log_evidence_error_).all()
    pairs, expected = [(0, 0), (1, 1), (2, 2), (3, 3), (0, 1), (2, 3)], []
    for target, stored in pairs:
        views = np.stack([scene.views[stored], scene.targets[target]])
        cameras = np.stack([scene.cameras[stored], scene.target_cameras[target]])
        joint, error = np.transpose([integrate_views(world, views, cameras, zoom) for zoom in (0, 1)])
        assert error.max() < 0.2
        expected.append(logsumexp(joint, b=[0.9, 0.1]) - evidences[stored])
    differences, errors = values[*np.transpose(pairs)] - expected, errors[*np.transpose(pairs)]
    assert np.abs(differences[:4]).max() < 0.6
    assert 0.2 < np.sqrt(np.mean((differences / errors) ** 2)) < 2


def test_views_score_the_same_in_the_image_and_as_messages(rng):
    # With a Gaussian posture there is no dispersion to update, which only the first route does.
    world = replace(make_population(posture_count=3), degrees_of_freedom=1e9)
    scene = world.simulate(4, num_targets=2)
    membership = Membership(scene.labels, np.arange(12))
    identities = infer_identities(world, fit_poses(world, scene.views), membership, np.array([0, 1, 1, 2]))
    posed, groups = fit_poses(world, hide_points(rng, scene.targets, 0.2)), np.arange(8)
    expected = score_messages(identities, compute_recording_messages(world, posed, groups))
    expected += compute_log_constants(world, posed)[:, None]
    assert score_groups(world, identities, posed, groups) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("concentration", [0.0, 10.0])
def test_given_world_is_calibrated_on_its_own_views_and_tracks(concentration):
    world = make_population(posture_count=2, identity=0.02, concentration=concentration)
    scene = world.simulate(30, num_views=2, num_targets=10, num_frames=3)
    observer = bv.BayesObserver(world).fit(scene.views, scene.labels, get_groups(scene.views, 3))
    accuracies = []
    for groups in (None, get_groups(scene.targets, 3)):
        probabilities = observer.predict_proba(scene.targets, groups)
        assert abs(compute_overconfidence(probabilities, scene.target_labels)[0]) < 0.08
        accuracies.append(np.mean(probabilities.argmax(1) == scene.target_labels))
    assert 0.2 < accuracies[0] < accuracies[1] - 0.1


def test_density_follows_the_unit():
    world = make_population()
    scene = world.simulate(3, num_views=2, num_targets=1)
    values, scaled = (
        bv.BayesObserver(replace(world, scale=world.scale * factor))
        .fit(factor * scene.views, scene.labels)
        .log_likelihood(factor * scene.targets)
        for factor in (1, 1000)
    )
    assert scaled == pytest.approx(values - 18 * np.log(1000), abs=1e-3)
