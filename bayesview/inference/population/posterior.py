"""Posteriors of an individual and of a target in a `PopulationWorld`, as exact draws in its linearization."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.spatial.transform import Rotation

from bayesview.backend.trees import take_rows
from bayesview.backend.types import FloatArray
from bayesview.density.outliers import UNUSUAL_SIZE_VARIANCE
from bayesview.geometry.points import center_points, has_extent
from bayesview.inference import export
from bayesview.inference.population import tuning
from bayesview.inference.population.gallery import PopulationGallery
from bayesview.inference.population.linear import PosedViews, get_rotation_spreads, linearize_views
from bayesview.inference.population.poses import fit_poses
from bayesview.inference.population.recordings import thin_groups
from bayesview.inference.population.scoring import (
    compute_log_constants,
    compute_recording_messages,
    infer_identities,
)
from bayesview.inference.posterior import PosteriorRequest
from bayesview.inference.predictive import match_observed
from bayesview.world.population import PopulationWorld, compute_square_root

if TYPE_CHECKING:
    from xarray import DataTree


def sample_individual(
    gallery: PopulationGallery, index: int, request: PosteriorRequest, seed: int
) -> "DataTree":
    """Return the posterior of the shape of individual `index`, in the mean posture."""
    rows, rng = np.flatnonzero(gallery.membership.owners == index), np.random.default_rng(seed)
    if not len(rows):
        raise ValueError(
            f"No stored view shows the object {request.labels.tolist()[index]!r}, so it has only the prior."
        )
    mean, covariance = _infer_identity(gallery, index)
    identities = mean + _draw_normal(covariance, request.chains * request.draws, rng)
    rows = rows[thin_groups(0 * rows, tuning.POSTERIOR_MAX_VIEWS)]
    return _build_tree(
        gallery.world, gallery.views[rows], take_rows(gallery.posed, rows), identities, {}, request, seed
    )


def sample_target(
    gallery: PopulationGallery,
    view: FloatArray,
    probabilities: FloatArray,
    request: PosteriorRequest,
    seed: int,
) -> "DataTree":
    """Return the posterior of a target `view` (k, 2) given its individual's `probabilities`, at any size."""
    if not has_extent(view[None])[0]:
        raise ValueError("target must show at least two distinct points, or it has no pose.")
    world, rng, count = gallery.world, np.random.default_rng(seed), request.chains * request.draws
    posed, owners = fit_poses(world, view[None]), rng.choice(len(probabilities), count, p=probabilities)
    linear = linearize_views(world, posed)
    own = world.session_covariance + posed.dispersion[0] * world.posture_covariances[posed.posture[0]]
    own[-1, -1] += UNUSUAL_SIZE_VARIANCE
    design, nuisance = linear.apply(np.eye(len(own))[None])[0], linear.nuisance[0]
    deviations, turns = _draw_normal(own, count, rng), rng.standard_normal((count, nuisance.shape[1]))
    identities = np.empty_like(deviations)
    for owner in np.unique(owners):  # Matheron's rule moves each draw from the prior to the posterior.
        rows, (mean, covariance) = owners == owner, _infer_identity(gallery, owner)
        identities[rows] = mean + _draw_normal(covariance, rows.sum(), rng)
        residuals = linear.residual - (identities + deviations)[rows] @ design - turns[rows] @ nuisance.T
        scores = residuals @ linear.invert(linear.project(covariance + own))[0][0]
        identities[rows] += scores @ design.T @ covariance
        deviations[rows] += scores @ design.T @ own
        turns[rows] += scores @ nuisance
    turns = linear.rotation_mean + turns[:, :3] * get_rotation_spreads(world)
    rotations = Rotation.from_rotvec(turns).as_matrix() @ posed.rotation
    cameras, sizes = rotations[:, :2], np.exp(deviations[:, -1])
    is_used = ~np.isnan(posed.points[0])

    def project(shapes: FloatArray) -> FloatArray:
        images = shapes @ cameras.mT
        return np.asarray(images + np.mean(view - images, 1, keepdims=True, where=is_used))

    points = project(_build_shapes(world, world.means[posed.posture], identities + deviations))
    variables = {
        "object": ((), request.labels[owners]),
        "camera": (("image_axis", "axis"), cameras),
        "direction": (("axis",), rotations[:, 2]),
        "angle": ((), np.degrees(np.arccos(rotations[:, 2, 2].clip(-1, 1)))),
        "size": ((), sizes),
        "projection": (
            ("point", "image_axis"),
            project(sizes[:, None, None] * _build_shapes(world, world.mean, identities)),
        ),
        "points": (("point", "image_axis"), np.where(np.isnan(view), points, view)),
        "stray": (("point",), np.tile(~is_used[:, 0] & ~np.isnan(view[:, 0]), (count, 1))),
    }
    return _build_tree(world, view[None], posed, identities, variables, request, seed)


def _infer_identity(gallery: PopulationGallery, index: int) -> tuple[FloatArray, FloatArray]:
    """Return the posterior mean and covariance of the identity of individual `index`."""
    world, rows = gallery.world, gallery.membership.owners == index
    if not rows.any():
        return np.zeros(len(world.identity_covariance)), world.identity_covariance
    identities = infer_identities(
        world, take_rows(gallery.posed, rows), gallery.membership.take(rows), np.zeros(1, int)
    )
    return identities.means[0], identities.covariances[0]


def _draw_normal(covariance: FloatArray, count: int, rng: np.random.Generator) -> FloatArray:
    return rng.standard_normal((count, len(covariance))) @ compute_square_root(covariance).T


def _build_shapes(world: PopulationWorld, means: FloatArray, latents: FloatArray) -> FloatArray:
    """Return shapes (n, k, 3) in the user's units, for `latents` (n, 3k + 1)."""
    shapes = means + latents[:, :-1].reshape(len(latents), 3, -1).mT
    return world.scale * np.exp(latents[:, -1:, None]) * center_points(shapes)


def _build_tree(
    world: PopulationWorld,
    views: FloatArray,
    posed: PosedViews,
    identities: FloatArray,
    variables: export.Variables,
    request: PosteriorRequest,
    seed: int,
) -> "DataTree":
    """Return the tree of the draws `identities` and `variables`. Replicates keep the poses and postures."""
    rng, count = np.random.default_rng([seed, 1]), len(identities)

    def split_chains(values: np.ndarray) -> np.ndarray:
        return values.reshape(request.chains, request.draws, *values.shape[1:])

    def build_draws(identities: FloatArray, variables: export.Variables) -> export.Draws:
        replicates, nu = np.empty((count, *views.shape)), world.degrees_of_freedom
        sessions = identities + _draw_normal(world.session_covariance, count, rng)
        for index, posture in enumerate(posed.posture):
            deviations = _draw_normal(world.posture_covariances[posture], count, rng)
            latents = sessions + deviations * np.sqrt(nu / rng.chisquare(nu, (count, 1)))
            replicates[:, index] = (
                _build_shapes(world, world.means[posture], latents) @ posed.rotation[index, :2].T
            )
        variables = {"shape": (export.SHAPE_AXES, _build_shapes(world, world.mean, identities))} | variables
        return export.Draws(
            {name: (axes, split_chains(values)) for name, (axes, values) in variables.items()},
            {"views": (export.VIEW_AXES, split_chains(match_observed(replicates, views, False)))},
        )

    messages = compute_recording_messages(world, posed, np.arange(len(views)))
    log_likelihood = messages.evaluate(identities).T + compute_log_constants(world, posed)
    sample = export.Sample(
        build_draws(_draw_normal(world.identity_covariance, count, rng), {}),
        build_draws(identities, variables),
        {"views": (export.VIEW_AXES, views)},
        split_chains(log_likelihood),
        {},
        "laplace",
    )
    return export.build_tree(sample, request.point_names, world, seed)
