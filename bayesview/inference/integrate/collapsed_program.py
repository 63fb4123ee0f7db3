"""The evidence of a few views under a program whose shape integrates out:

    P(views) = integral of p(views, x) dx,    x = the poses and the other latents

A quasi-Newton search finds the modes, from the factorization of the views and then from ambiguous variants of
the best results, and Newton's method measures them. Adaptive importance sampling there gives the integral.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesview.backend import device
from bayesview.backend.batching import split_range
from bayesview.backend.compilation import compile_kernel
from bayesview.backend.trees import concatenate_rows, move_batch_first, take_rows
from bayesview.backend.types import FloatArray
from bayesview.density.gram import build_measurement_matrix
from bayesview.density.interface import Density
from bayesview.density.relative_poses import order_views
from bayesview.geometry.points import center_visible_points
from bayesview.geometry.rotations import angles_to_cameras, cameras_to_angles, cameras_to_rotations
from bayesview.inference import tuning
from bayesview.inference.estimate import Estimate, LogIntegral, Method, StoppingCriterion
from bayesview.inference.integrate.mixture import initialize_state, run_rounds
from bayesview.inference.integrate.proposal import Mixture, build_mixture
from bayesview.inference.modes.newton import Mode, maximize_newton
from bayesview.inference.modes.quasi_newton import maximize_quasi_newton
from bayesview.inference.modes.starts import (
    factorize_gram,
    generate_ambiguous_cameras,
    generate_starting_cameras,
)
from bayesview.inference.programs.charts import CollapsedData, CollapsedDensity, Standardization
from bayesview.inference.programs.density import Program
from bayesview.inference.programs.kernels import sample_positions
from bayesview.inference.programs.structure import Linearity, Structure


class CollapsedProgram:
    """The collapsed integrals of a `program` with this `structure`."""

    def __init__(self, program: Program, structure: Structure, seed: int) -> None:
        self.program, self.structure, self.seed = program, structure, seed
        self._draws: dict[tuple[int, bool], tuple[FloatArray, Standardization]] = {}

    def supports(self, views: FloatArray) -> bool:
        """Return whether the shape integrates out of `views` (r, k, 2), and leaves few enough coordinates."""
        if self.structure.linearity is Linearity.NONE:
            return False
        density = self._build_density(views, True)
        is_dense = self.structure.linearity is Linearity.APPROXIMATE or not density.structure.is_separable
        has_few_points = not is_dense or self.program.num_points <= tuning.PROGRAM_MAX_DENSE_POINTS
        return (
            has_few_points
            and density.space.unbounded + density.camera_count > 0
            and density.size <= tuning.PROGRAM_MAX_COLLAPSED_SIZE
        )

    def create_integral(self, views: FloatArray, has_target: bool = False) -> "CollapsedIntegral":
        """Return the integral for `views`, of which the last is a target if `has_target`."""
        density, key = self._build_density(views, has_target), (len(views), has_target)
        if key not in self._draws:
            rng, placeholder = np.random.default_rng(self.seed), np.zeros(views.shape[1:])
            positions = (
                sample_positions(x, placeholder, tuning.SMC_BATCH_SIZE, rng)
                for x in (self.program, density.program)
            )
            draws = density.extract_unbounded(*positions)
            center, spread = standardization = Standardization.from_draws(draws)
            self._draws[key] = (draws - center) / spread, standardization
        return CollapsedIntegral(density, views, *self._draws[key], self.seed)

    def _build_density(self, views: FloatArray, has_target: bool) -> CollapsedDensity:
        structure = self.structure._replace(
            is_separable=self.structure.is_separable and not np.isnan(views).any()
        )
        return CollapsedDensity(self.program.with_target(has_target), structure, len(views))


class CollapsedIntegral:
    """The integral of `density` for `views`. `draws` (count, n) are of its unbounded coordinates."""

    def __init__(
        self,
        density: CollapsedDensity,
        views: FloatArray,
        draws: FloatArray,
        standardization: Standardization,
        seed: int,
    ) -> None:
        centered, stored_count = (
            np.nan_to_num(center_visible_points(views)),
            len(views) - density.program.target_count,
        )
        # Any stored view can be the first, to which the other cameras are relative. A target stays last.
        first = order_views(centered[None], 1 + 1e-9 * (np.arange(len(views)) < stored_count))[0, 0]
        order = [first, *np.delete(np.arange(len(views)), first)]
        self.density, self.data, self.draws, self.seed = (
            density,
            CollapsedData(views[order], standardization),
            draws,
            seed,
        )
        matrix = build_measurement_matrix(centered[order])
        self.factor = factorize_gram((matrix.T @ matrix)[None])[1]
        self.passes: list[Mode] = []
        self.mixtures: dict[tuning.SamplingBudget, Mixture | None] = {}

    def estimate(self, criterion: StoppingCriterion) -> Estimate:
        """Return the log integral (1,). Its error is infinite if the modes are too many to cover."""
        for budget in tuning.PROGRAM_BUDGETS:
            if budget not in self.mixtures:
                self.mixtures[budget] = self._build_mixture(budget)
            mixture = self.mixtures[budget]
            integral = self._sample(mixture, budget, criterion) if mixture else LogIntegral.create_empty(1)
            if mixture and not criterion.is_unmet_by(integral)[0]:
                break
        return Estimate.from_integral(integral, Method.MIXTURE, criterion)

    def _sample(
        self, mixture: Mixture, budget: tuning.SamplingBudget, criterion: StoppingCriterion
    ) -> LogIntegral:
        density = replace(self.density, is_sampled=self.density.structure.linearity is Linearity.APPROXIMATE)
        factor = 1 if budget is tuning.PROGRAM_BUDGETS[0] else tuning.PROGRAM_HEAVY_TAIL_FACTOR
        criterion = criterion._replace(tol=criterion.tol / factor)
        with device.enable_float64():
            state = initialize_state(mixture, np.ones(1, bool))
            state = run_rounds(
                Density(density, density.space),
                budget,
                1,
                take_rows(self.data, None),
                criterion,
                state,
                self.seed,
            )
        return LogIntegral(np.array(state.integral.value), factor * np.array(state.integral.error))

    def _get_modes(self, pass_count: int) -> Mode:
        """Return the modes (starts,) that the first `pass_count` passes find."""
        while len(self.passes) < pass_count:
            with device.enable_float64():
                candidates = self._generate_candidates(len(self.passes))
                self.passes.append(jax.device_get(_search_from_best(self.density, self.data, candidates)))
        return concatenate_rows(self.passes[:pass_count])

    def _build_mixture(self, budget: tuning.SamplingBudget) -> Mixture | None:
        """Return a mixture at the modes, or None if it would omit too much of their mass.

        Newton's method starts at the highest distinct results of the search, and at points near them.
        """
        build = partial(
            build_mixture, component_count=budget.component_count, space=self.density.space, seed=self.seed
        )
        found = self._get_modes(budget.start_count // tuning.PROGRAM_START_COUNT)
        if not np.isfinite(found.log_density).any():
            return None
        starts, kernel = (
            build(take_rows(found, None))[0].mean[0],
            partial(_measure_modes, self.density, self.data, budget.step_count),
        )
        with device.enable_float64():
            modes = [
                jax.device_get(kernel(starts[rows]))
                for rows in split_range(len(starts), tuning.PROGRAM_MEASURED_MODES)
            ]
        mixture, omitted = build(take_rows(concatenate_rows(modes), None))
        return mixture if omitted[0] < tuning.PROGRAM_MAX_OMITTED_MASS else None

    def _generate_candidates(self, pass_index: int) -> FloatArray:
        """Return points (starts, candidates, d). Those of one start have the same relative poses."""
        density, count = self.density, tuning.PROGRAM_START_COUNT
        rng, relative_count = np.random.default_rng([self.seed, pass_index]), density.view_count - 1
        is_determined = density.size == 3 * relative_count and density.camera_count
        shape = count, 1 if is_determined else tuning.PROGRAM_START_CANDIDATES
        parts = [self.draws[rng.integers(len(self.draws), size=shape)]]
        if density.camera_count > relative_count:
            slant = np.arctanh(rng.uniform(-1, 1, shape))
            azimuth, roll = rng.uniform(-np.pi, np.pi, (2, *shape))
            parts.insert(
                0,
                np.stack(
                    [azimuth, slant, -azimuth if density.structure.symmetry.rotation_count else roll], -1
                ),
            )
        if density.camera_count and relative_count:
            cameras = self._generate_cameras(pass_index, int(rng.integers(2**31)))
            angles = cameras_to_angles(cameras[:, 1:] @ cameras_to_rotations(cameras[:, :1]).mT)
            angles[..., ::2] += np.pi * rng.integers(2, size=(count, 1, 1))  # The depth reflection.
            parts.insert(0, np.broadcast_to(angles.reshape(count, 1, -1), (*shape, 3 * relative_count)))
        return np.concatenate(parts, -1)

    def _generate_cameras(self, pass_index: int, seed: int) -> FloatArray:
        """Return cameras (starts, r, 2, 3): on odd passes from the best modes so far, and otherwise anew."""
        count, view_count = tuning.PROGRAM_START_COUNT, self.density.view_count
        if pass_index % 2 == 0:
            return generate_starting_cameras(self.factor, count, seed)[0]
        modes = self._get_modes(pass_index)
        best = modes.position[
            np.argsort(-modes.log_density)[np.arange(count) // 2 % tuning.PROGRAM_PERTURBED_MODES]
        ]
        relative = angles_to_cameras(best[:, : 3 * view_count - 3].reshape(count, -1, 3))
        cameras = np.concatenate([np.broadcast_to(np.eye(2, 3), (count, 1, 2, 3)), relative], 1)
        return generate_ambiguous_cameras(cameras[None], self.factor, seed)[0]


@partial(compile_kernel, static_argnums=0)
def _search_from_best(density: CollapsedDensity, data: CollapsedData, candidates: Array) -> Mode:
    """Return the approximate mode (starts,) that is reached from the best of each row of `candidates`."""
    starts = candidates[:, 0]
    if candidates.shape[1] > 1:
        starts = candidates[np.arange(len(candidates)), density(candidates.T, data).argmax(0)]
    positions, values = maximize_quasi_newton(
        partial(density, data=data), starts.T, tuning.PROGRAM_SEARCH_STEPS
    )
    return Mode(
        positions.T, jnp.tile(tuning.PROGRAM_MODE_WIDTH * np.eye(density.size), (len(starts), 1, 1)), values
    )


@partial(compile_kernel, static_argnums=0)
def _measure_modes(density: CollapsedDensity, data: CollapsedData, step_count: int, starts: Array) -> Mode:
    """Return the modes (starts,) that Newton's method reaches from `starts`."""
    return move_batch_first(
        maximize_newton(jax.jit(partial(density, data=data)), starts.T, tuning.PROGRAM_MODE_WIDTH, step_count)
    )
