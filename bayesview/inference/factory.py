"""The observers' entry to inference: the gallery of some objects in any world."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayesview.backend.types import FloatArray
from bayesview.inference import reconstruction
from bayesview.inference.designs.problem import DesignProblem
from bayesview.inference.gallery import Gallery, Representation
from bayesview.inference.problem import Problem, ProgramProblem
from bayesview.inference.programs.point_estimates import estimate_objects
from bayesview.inference.programs.tracing import Model
from bayesview.inference.reconstruction import ShapeEstimates
from bayesview.inference.saved_fits import EncodedFits, SavedFits
from bayesview.inference.shape_sets.gallery import build_shape_set_gallery
from bayesview.world import World
from bayesview.world.shape_sets import ShapeSet
from bayesview.world.solids import Solids


def build_gallery(
    world: World | Model | None,
    objects: Sequence[FloatArray] | FloatArray,
    representation: Representation,
    tol: float,
    seed: int,
    previous: Gallery | None = None,
    shared_sites: Sequence[str] = (),
    cameras: Sequence[FloatArray] | None = None,
    encoded_fits: EncodedFits | None = None,
) -> Gallery:
    """Fit `objects`, each given by its views (views, points, 2) or, if it is `KNOWN`, its shape (points, 3).

    The open settings of `world` are learned, and None leaves all of them open. Objects that the `previous`
    gallery fitted with the same settings are not fitted again. A program's `shared_sites` are common to all
    objects. `cameras` are those (views, 2, 3) of each object's views, with NaN where unknown.
    `encoded_fits`, from `Gallery.encode_fits`, replace the fitting if they are for the same problem.
    """
    use_prior = representation is not Representation.MAXIMUM_LIKELIHOOD
    has_error_bars = representation is Representation.ERROR_BARS
    if callable(world) and cameras is not None:
        raise ValueError("A NumPyro program takes no cameras. Omit them, or use a World.")
    if callable(world) and representation is not Representation.KNOWN:
        program_problem = ProgramProblem(world, list(objects), seed, shared_sites)
        if representation is Representation.POSTERIOR:
            return Gallery(program_problem, None, tol, previous)
        return Gallery(program_problem, estimate_objects(program_problem, use_prior, has_error_bars), tol)
    if not isinstance(world, World | None):
        raise ValueError(f"world must be a bayesview.World, a NumPyro program or None, not {world!r}.")
    if world and isinstance(stimuli := world.get_stimuli(objects[0].shape[-2]), ShapeSet):
        if not use_prior:
            world = replace(world, shape_prior="independent")
        elif (
            representation is not Representation.KNOWN
            or isinstance(stimuli, Solids)
            or stimuli.has_members(np.asarray(objects) / (world.scale or np.inf))
        ):
            return build_shape_set_gallery(world, objects, representation, tol, seed, cameras)
    if representation is Representation.KNOWN:
        shapes = np.asarray(objects)
        known = ShapeEstimates(shapes, np.ones(len(shapes), bool), is_framed=True)
        return Gallery(Problem.from_shapes(world or World(), shapes, seed), known, tol)
    if cameras is not None or (world and world.get_stimuli(objects[0].shape[1])):
        design = DesignProblem.from_design(world, list(objects), cameras, seed)
        if representation is Representation.POSTERIOR:
            return Gallery(design, design.gaussian_posterior[0] if design.is_gaussian else None, tol)
        return Gallery(design, design.reconstruct_shapes(use_prior, has_error_bars), tol)
    problem = Problem.from_views(world or World.learned(), list(objects), seed)
    saved = SavedFits.decode(encoded_fits, problem, tol)
    if saved.key_views:
        problem.key_views = list(saved.key_views)
    if representation is Representation.POSTERIOR or saved.estimates:
        return Gallery(problem, saved.estimates, tol, previous, saved)
    estimates = reconstruction.reconstruct_shapes(problem, use_prior)
    if has_error_bars:
        estimates = estimates._replace(
            covariances=reconstruction.compute_error_bars(problem, estimates.shapes)
        )
    return Gallery(problem, estimates, tol)
