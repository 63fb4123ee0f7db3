"""A world and its stored views, converted once to the forms that scorers and samplers take.

    log p(V) = log p(standard form of V) + log volume

Complete views in the isotropic world become the contrasts of `inference.problem`. All others become
weighted points, with a weight of 0 where a point is missing. A NumPyro program takes views as they are.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cached_property

import numpy as np

from bayesview import validation
from bayesview.backend.types import BoolArray, FloatArray, IndexArray
from bayesview.geometry.points import select_most_complete_view
from bayesview.inference import tuning
from bayesview.inference.learning import completion, screening, view_selection
from bayesview.inference.programs.contract import check_program
from bayesview.inference.programs.structure import Structure, analyze_program
from bayesview.inference.programs.tracing import Model
from bayesview.inference.resolved_world import ResolvedWorld, StandardizedViews
from bayesview.inference.units import Units, stack_by_count
from bayesview.world import World


class ViewKind(IntEnum):
    """Which family of algorithms applies to a view."""

    ISOTROPIC = 0  # Complete, in the isotropic world.
    GENERAL = 1
    UNINFORMATIVE = 2  # It has no contrast, so its likelihood is 1 for every object.


class Problem:
    """A `world` with no open setting, and each object's stored `views` (views, points, 2)."""

    def __init__(self, world: World, views: Sequence[FloatArray], seed: int) -> None:
        self.world, self.views, self.seed, self.num_points = world, views, seed, views[0].shape[1]
        self.is_plain = not world.get_rich_settings()  # Apart from a design.
        self.is_isotropic = self.is_plain and not np.isnan(np.concatenate(views)).any()

    @classmethod
    def from_views(cls, world: World, views: Sequence[FloatArray], seed: int) -> "Problem":
        """Return the problem in which the open settings of `world` are estimated from `views`."""
        if (is_missing := np.isnan(np.concatenate(views))).all():
            raise ValueError(f"Every point of all {len(is_missing)} stored views is missing (NaN).")
        if is_missing.any() or world.get_rich_settings():
            _check_general_limits(world, views[0].shape[1])
        return cls(completion.complete_world(world, views, seed), views, seed)

    @classmethod
    def from_shapes(cls, world: World, shapes: FloatArray, seed: int) -> "Problem":
        """Return the problem of known `shapes` (objects, points, 3), which have no stored views."""
        if not (world.scale and world.shape_prior):
            # The prior does not enter the likelihood. Its size only sets the scale of outliers.
            size = float(np.sqrt(shapes.var(1).mean())) or world.noise
            world = replace(world, scale=size, shape_prior="independent")
        return cls(world, [np.empty((0, shapes.shape[1], 2))], seed)

    @cached_property
    def resolved_world(self) -> ResolvedWorld:
        """The world in units of its noise."""
        return ResolvedWorld(self.world, self.num_points)

    @cached_property
    def gains(self) -> tuple[float, float]:
        """The gains of stored views and of targets."""
        scale = self.world.require("scale")
        return Units.from_stored_noise(self.world).compute_gain(scale), Units.from_target_noise(
            self.world
        ).compute_gain(scale)

    @cached_property
    def standard_views(self) -> list[FloatArray]:
        """Each object's contrasts (views, rows, 2), if the problem is isotropic."""
        units, result = Units.from_stored_noise(self.world), dict[int, FloatArray]()
        for index, stack in stack_by_count(self.views, len(self.views)):
            result.update(zip(index.tolist(), units.standardize_set(stack), strict=True))
        return [result[index] for index in range(len(result))]

    @cached_property
    def key_views(self) -> list[FloatArray]:
        """Each object's views in the user's units, without near-duplicates and with outliers masked."""
        world, spacing = self.world, self.world.require("view_spacing")
        objects = [
            one[view_selection.select_key_views(one, spacing, world.known_position)] for one in self.views
        ]
        if not world.outliers:
            return objects
        inlier_world = ResolvedWorld(replace(world, outliers=0.0), self.num_points)
        masked = screening.mask_stored_outliers(inlier_world, objects, self.seed)
        return [one[self.resolved_world.count_contrasts(~np.isnan(one[..., 0])) > 0] for one in masked]

    @cached_property
    def weighted_views(self) -> list[StandardizedViews]:
        """The `key_views` as weighted points."""
        return [self.resolved_world.standardize_views(views, stored=True) for views in self.key_views]

    @property
    def used_views(self) -> Sequence[FloatArray]:
        """Each object's views that enter its evidence, in the user's units."""
        return self.views if self.is_isotropic else self.key_views

    @cached_property
    def has_views(self) -> BoolArray:
        """Whether each object has a used view."""
        return np.array([len(views) > 0 for views in self.used_views])

    def compute_stored_log_volume(self) -> FloatArray:
        """Return the log volume (objects,) of the used views."""
        if self.is_isotropic:
            log_volume = Units.from_stored_noise(self.world).compute_log_volume(self.num_points)
            return log_volume * np.array([len(views) for views in self.views])
        return np.array(
            [self.resolved_world.compute_log_volume(one.weights).sum() for one in self.weighted_views]
        )

    def classify_targets(self, targets: FloatArray, has_stored_views: bool = True) -> IndexArray:
        """Return the `ViewKind` of each target, as paired with the stored objects or else with a new one."""
        is_isotropic = self.is_isotropic if has_stored_views else self.is_plain
        if is_isotropic and not np.isnan(targets).any():
            return np.full(len(targets), ViewKind.ISOTROPIC)
        _check_general_limits(self.world, self.num_points)
        is_visible = ~np.isnan(targets[..., 0])
        kinds = np.where(
            self.resolved_world.count_contrasts(is_visible) > 0, ViewKind.GENERAL, ViewKind.UNINFORMATIVE
        )
        return np.where(is_isotropic & is_visible.all(1), ViewKind.ISOTROPIC, kinds)

    def convert_to_points(self, targets: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return complete `targets` unchanged, for a scorer that standardizes them, and their log volumes."""
        return targets, np.full(
            len(targets), Units.from_target_noise(self.world).compute_log_volume(self.num_points)
        )

    def convert_to_contrasts(self, targets: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the contrasts (targets, rows, 2) of complete `targets`, and their log volumes."""
        return Units.from_target_noise(self.world).standardize(targets), self.convert_to_points(targets)[1]

    def convert_to_weighted(self, targets: FloatArray) -> tuple[StandardizedViews, FloatArray]:
        """Return `targets` as weighted points, and their log volumes."""
        weighted = self.resolved_world.standardize_views(targets)
        return weighted, self.resolved_world.compute_log_volume(weighted.weights)


class ProgramProblem:
    """A NumPyro program as the `world`, and each object's stored `views` (views, points, 2)."""

    is_isotropic = False

    def __init__(
        self, world: Model, views: Sequence[FloatArray], seed: int, shared_sites: Sequence[str] = ()
    ) -> None:
        self.world, self.views, self.seed, self.num_points = world, views, seed, views[0].shape[1]
        if shared_sites:
            remedy = "Infer the shared sites from fewer, and fix them in the program."
            validation.check_limit(
                sum(map(len, views)),
                tuning.PROGRAM_MAX_SHARED_VIEWS,
                "stored views with shared_sites",
                remedy,
            )
        self.program = check_program(world, self.num_points, shared_sites)

    @cached_property
    def structure(self) -> Structure:
        """What the integrators can use of the program."""
        return analyze_program(self.program, select_most_complete_view(np.concatenate(self.views)))

    def compute_stored_log_volume(self) -> FloatArray:
        """Return zeros (objects,): a program's densities are in the user's units."""
        return np.zeros(len(self.views))

    def classify_targets(self, targets: FloatArray, has_stored_views: bool = True) -> IndexArray:
        """Return `ViewKind.GENERAL` for each of `targets`."""
        return np.full(len(targets), ViewKind.GENERAL)


def _check_general_limits(world: World, num_points: int) -> None:
    """Raise ValueError if views with missing points, or in a rich `world`, are not supported."""
    remedy = f"Use fewer. Complete views in a plain World(...) may have {validation.MAX_POINTS:,}."
    validation.check_limit(num_points, validation.MAX_RICH_POINTS, "points", remedy)
    if world.correspondences != ("known", "known"):
        raise ValueError(
            "Without correspondences, no point may be missing (NaN); "
            f"the world has (stored_correspondence, correspondence)={world.correspondences}."
        )
