"""log P(V | M) = log E_A[N(V; M A', I)] of known shapes M, by quadrature over a uniform pose A."""

import numpy as np

from bayesview.backend.batching import split_range
from bayesview.backend.threads import map_threads
from bayesview.backend.trees import concatenate_rows, take_rows
from bayesview.backend.types import FloatArray
from bayesview.density.gaussian import compute_log_constant
from bayesview.density.gram import compute_log_single_view
from bayesview.inference import tuning
from bayesview.inference.estimate import Estimate, LogIntegral, Method, StoppingCriterion
from bayesview.inference.integrate import sphere
from bayesview.inference.resolved_world import StandardizedViews
from bayesview.inference.scorers.interface import DenseScorer
from bayesview.inference.units import Units


class SphereScorer(DenseScorer):
    """Known `shapes` (objects, points, 3) and complete targets, all of whose points have one noise."""

    def __init__(self, shapes: FloatArray, units: Units, tol: float) -> None:
        self.shapes, self.units, self.tol, self.object_count = shapes, units, tol, len(shapes)

    def estimate_all(self, targets: FloatArray) -> Estimate:
        """Return log P(V | M) of `targets` (targets, points, 2), which the quadrature itself standardizes."""
        return self._attach_status(sphere.integrate_all_pairs(self.shapes, targets, *self.units, self.tol))

    def _attach_status(self, integral: LogIntegral) -> Estimate:
        return Estimate.from_integral(integral, Method.SPHERE, StoppingCriterion.from_tol(self.tol, 1))


class WeightedSphereScorer(SphereScorer):
    """The same for targets whose points are missing or differ in noise."""

    def estimate_all(self, targets: StandardizedViews) -> Estimate:  # type: ignore[override]
        """Return log P(V | M) of the weighted `targets`."""
        size = tuning.SPHERE_MAX_BATCH_COORDINATES // self.shapes[..., 0].size
        batches = [take_rows(targets, rows) for rows in split_range(len(targets.views), size)]
        return self._attach_status(concatenate_rows(map_threads(self._integrate, batches, "Scoring views")))

    def _integrate(self, targets: StandardizedViews) -> LogIntegral:
        """Reduce to the unweighted problem: center on the weighted mean, and scale by the root weights."""
        (views, weights), (noise, known_position) = targets, self.units
        total = weights.sum(1)
        fractions = (weights / total[:, None] * (not known_position))[:, None, None]
        shapes, views = (
            np.sqrt(weights)[:, None, :, None] * (points - fractions @ points)
            for points in (self.shapes / noise, views.mT[:, None])
        )
        value, error = sphere.integrate_sphere(sphere.compute_principal_frame(shapes), views, self.tol)
        constant = (
            compute_log_constant(weights.T[None], known_position)
            + weights.shape[1] * np.log(2 * np.pi)
            - np.log(total) * (not known_position)
        )
        return LogIntegral(value + constant[:, None], error)


class PriorScorer(DenseScorer):
    """One object with no stored view in the isotropic world, where V is Gaussian whatever its pose."""

    def __init__(self, gain: float, tol: float) -> None:
        self.gain, self.tol, self.object_count = gain, tol, 1

    def estimate_all(self, targets: FloatArray) -> Estimate:
        """Return log P(V) (targets, 1) of standard `targets` (targets, rows, 2)."""
        return Estimate.from_closed_form(compute_log_single_view(targets, self.gain)[:, None])
