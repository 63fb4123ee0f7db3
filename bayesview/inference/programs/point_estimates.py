"""One value of an object's latents under a program, and the Gaussians round the points of its shape.

    latents = argmax over the object's and the views' latents of p(latents) p(T | latents)

The mode is that of the unconstrained coordinates. Tempering supplies its starts, and the draws for the
Gaussians.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import minimize

from bayesview.backend.compilation import compile_kernel
from bayesview.backend.device import enable_float64
from bayesview.backend.threads import map_threads
from bayesview.backend.types import FloatArray
from bayesview.geometry.points import align_shapes, center_points
from bayesview.inference import tuning
from bayesview.inference.problem import ProgramProblem
from bayesview.inference.programs.density import Program, ShapeGaussian
from bayesview.inference.programs.particles import ParticleStore, PointEstimate
from bayesview.inference.programs.structure import RotationSite
from bayesview.inference.reconstruction import ShapeEstimates, compute_point_moments


def estimate_objects(problem: ProgramProblem, use_prior: bool, has_error_bars: bool) -> ShapeEstimates:
    """Return each object's MAP latents, or without `use_prior` those of maximum likelihood."""
    program, site, columns = problem.program, problem.structure.rotation, problem.program.get_shape_columns()
    point_count, is_centered = program.num_points, problem.structure.is_translation_invariant
    if not columns and (has_error_bars or not use_prior):
        raise ValueError(
            f"Error bars and shape_prior=False need a latent site 'shape' of shape "
            f"{(point_count, 3)}, outside the plate 'view'."
        )

    def estimate_object(views: FloatArray) -> tuple[FloatArray, FloatArray, PointEstimate | None]:
        if not len(views):
            return np.zeros((point_count, 3)), np.zeros((point_count, 3, 3)), None
        (store := ParticleStore(program, site, [views], problem.seed)).add_round()
        population = store.rounds[0][0]
        draws, flat_prior = population.positions.reshape(-1, population.positions.shape[2]), None
        if not use_prior:
            whitening = np.eye(3) * tuning.PROGRAM_FLAT_PRIOR / draws[:, columns].std()
            flat_prior = ShapeGaussian(np.zeros((point_count, 3)), np.tile(whitening, (point_count, 1, 1)))
        starts = population.positions[np.argsort(-population.log_evidence)[: tuning.PROGRAM_MAP_STARTS], 0]
        position, shape = _maximize_density(program, site, views, flat_prior, starts, draws.std(0))
        latents, covariances, belief = position[: program.object_size], np.zeros((point_count, 3, 3)), None
        if has_error_bars:
            if not np.allclose(latents[columns], shape.ravel()):
                raise ValueError("Error bars are Gaussian, so the site 'shape' must have unbounded support.")
            covariances = _compute_moments(
                draws[:, columns].reshape(len(draws), -1, 3), shape, bool(site), is_centered
            )
            belief = ShapeGaussian(shape, np.linalg.inv(np.linalg.cholesky(covariances)))
        return center_points(shape) if is_centered else shape, covariances, PointEstimate(latents, belief)

    shapes, covariances, estimates = zip(
        *map_threads(estimate_object, problem.views, "Reconstructing objects"), strict=True
    )
    has_shape = np.array([len(views) > 0 for views in problem.views])
    return ShapeEstimates(
        np.array(shapes), has_shape, None, np.array(covariances) if has_error_bars else None, estimates
    )


def _compute_moments(draws: FloatArray, shape: FloatArray, is_rotated: bool, is_centered: bool) -> FloatArray:
    """Return `compute_point_moments` of `draws`, less any centroid and rotation that views do not show."""
    if is_centered:
        draws, shape = center_points(draws), center_points(shape)
    return compute_point_moments(align_shapes(draws, shape) if is_rotated else draws, shape, is_centered)


def _maximize_density(
    program: Program,
    site: RotationSite | None,
    views: FloatArray,
    belief: ShapeGaussian | None,
    starts: FloatArray,
    scales: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return the best position that L-BFGS reaches from any of `starts`, and its site `shape`."""
    scales, differentiate = (
        np.where(scales > 0, scales, 1),
        partial(_differentiate_density, program, site, views, belief),
    )

    def compute_cost(scaled: FloatArray) -> tuple[float, FloatArray]:
        (value, _), gradient = jax.device_get(differentiate(scaled * scales))
        return -float(value), -gradient * scales

    with enable_float64():
        options = {"ftol": tuning.PROGRAM_MAP_TOL, "maxcor": tuning.PROGRAM_MAP_MEMORY}
        results = [
            minimize(compute_cost, start / scales, jac=True, method="L-BFGS-B", options=options)
            for start in starts
        ]
        position = min(results, key=lambda result: result.fun).x * scales
        return position, np.array(differentiate(position)[0][1])


@partial(compile_kernel, static_argnums=(0, 1))
def _differentiate_density(
    program: Program, site: RotationSite | None, views: Array, belief: ShapeGaussian | None, position: Array
) -> tuple[tuple[Array, Array], Array]:
    """Return the log density with the value of the site `shape`, and the gradient."""

    def compute_density(position: Array) -> tuple[Array, Array]:
        sites = program.trace_all_views(position, views)
        if np.shape(shape := sites.get("shape", {}).get("value", ())) != (program.num_points, 3):
            raise ValueError(
                f"To be reconstructed, a program needs a site 'shape' of shape {(program.num_points, 3)}; "
                f"it has {[*sites]}."
            )
        value = jnp.add(*program.compute_terms(position, views, np.ones(len(views)), None, belief))
        if site:
            # In polar coordinates, or the mode of each quaternion would be at zero, where it has no
            # direction.
            value += (
                1.5
                * jnp.log((site.decode(program.split_position(position, len(views))[1]) ** 2).sum(1)).sum()
            )
        return value, shape

    return jax.value_and_grad(compute_density, has_aux=True)(position)
