"""The posterior of a shape M as a mixture of Gaussians, one for each draw of the stored poses:

    p(M | T) = mean over draws n of N(M; mean_n, covariance_n)

A summary is one Gaussian that covers the mixture, for screening targets and finding their modes.
"""

from typing import NamedTuple

import jax
import numpy as np

from bayesview.backend.batching import map_batches
from bayesview.backend.trees import take_rows
from bayesview.backend.types import FloatArray, Tensor
from bayesview.density import gaussian
from bayesview.density.gaussian import GaussianShape
from bayesview.density.latents import ShapeBelief, extract_sizes
from bayesview.geometry.algebra import compute_adjugate
from bayesview.geometry.rotations import cameras_to_directions
from bayesview.inference import tuning
from bayesview.inference.resolved_world import ResolvedWorld, StandardizedViews, compute_principal_axes


class PoseSamples(NamedTuple):
    """Equally weighted draws from the posterior of the poses of some views."""

    cameras: FloatArray  # (draws, r, 2, 3), times the sizes
    positions: Tensor  # (draws, r, 2), or None if they are not drawn yet


class BeliefSummary(NamedTuple):
    """A belief with a few modes that covers the beliefs of many draws."""

    belief: ShapeBelief
    log_density_margin: (
        FloatArray  # (k,): how far a point's log density under a draw can exceed that under `belief`
    )


def _condition_batch(
    known_position: bool, shape: GaussianShape, cameras: Tensor, views: Tensor, weights: Tensor, draws: Tensor
) -> tuple[GaussianShape, Tensor]:
    return gaussian.condition_shape(shape, cameras, views, weights, known_position, draws)


def condition_on_poses(
    resolved: ResolvedWorld,
    observed: StandardizedViews,
    draws: PoseSamples,
    rng: np.random.Generator | None,
    priors: GaussianShape | None = None,
) -> tuple[GaussianShape, PoseSamples]:
    """Return the shape's posterior given `observed` and each of `draws`, and `draws` with their positions.

    Without an `rng`, positions are at their posterior means. `priors` has one row for each draw. None means
    the world's prior.
    """
    (count, view_count), (cameras, positions) = draws.cameras.shape[:2], draws
    views = np.broadcast_to(observed.views, (count, *observed.views.shape[-3:]))
    arrays = [cameras, views, np.broadcast_to(observed.weights, views[:, :, 0].shape)]
    if positions is not None:
        # Padding with empty views, to a power of two, limits the number of compiled kernels.
        padding = max(tuning.BELIEF_MIN_PADDED_VIEWS, 1 << (view_count - 1).bit_length()) - view_count
        arrays[1] = views - positions[..., None]
        arrays = [np.pad(x, [(0, 0), (0, padding)] + [(0, 0)] * (x.ndim - 2)) for x in arrays]
    priors = priors or jax.tree.map(lambda x: np.broadcast_to(x, (count, *x.shape)), resolved.prior.shape)
    static = (resolved.known_position or positions is not None,)
    arrays.append((rng.standard_normal if rng else np.zeros)((count, 2 * arrays[0].shape[1])))
    shapes, sampled = map_batches(
        _condition_batch,
        tuning.BELIEF_BATCH_SIZE,
        priors,
        *arrays,
        static=static,
        batches_per_launch=tuning.BELIEF_BATCHES_PER_LAUNCH,
    )
    return shapes, PoseSamples(cameras, sampled if positions is None else positions)


def draw_shapes(shapes: GaussianShape, rng: np.random.Generator) -> FloatArray:
    """Return one shape (draws, k, 3) from each row of `shapes`."""
    precision_tril = gaussian.compute_cholesky(np.moveaxis(shapes.precision, -1, 1))
    offsets = np.linalg.solve(precision_tril.mT, rng.standard_normal((*precision_tril.shape[:-1], 1)))
    coefficients = rng.standard_normal((len(offsets), 1, shapes.modes.shape[2], 1))
    return (shapes.mean + (coefficients * shapes.modes).sum(2)).mT + offsets[..., 0]


def extract_directions(cameras: FloatArray) -> FloatArray:
    """Return the unit viewing directions (..., 3) of `cameras` (..., 2, 3) of any size."""
    return cameras_to_directions(cameras) / extract_sizes(cameras)[..., None] ** 2


class CommonFrame(NamedTuple):
    """The generalized Procrustes frame of the posteriors for an object's draws.

    A target's pose is expressed in this frame, so that one proposal serves every draw.
    """

    weights: FloatArray  # (k,)
    centroid_weights: FloatArray  # (k,)
    reference: FloatArray  # (3, k)

    @classmethod
    def from_shapes(cls, resolved: ResolvedWorld, shapes: GaussianShape) -> "CommonFrame":
        """Return the frame of the first rows of `shapes`."""
        shapes = take_rows(shapes, slice(tuning.BELIEF_FRAME_DRAWS))
        variances = gaussian.compute_point_variances(shapes).mean(0)
        weights = 1 / (variances + np.median(variances) + 1)
        frame = cls(
            weights, gaussian.compute_centroid_weights(weights, resolved.known_position), shapes.mean[0]
        )
        frame = frame._replace(reference=frame._center_points(frame.reference))
        for _ in range(tuning.BELIEF_PROCRUSTES_ITERATIONS):
            aligned = frame._align_means(shapes, *frame._solve_alignment(resolved, shapes))
            frame = frame._replace(reference=aligned.mean(0))
        axes = compute_principal_axes((frame.reference * np.sqrt(weights)).T)
        return frame._replace(reference=axes.T @ frame.reference)

    def build_beliefs(
        self, resolved: ResolvedWorld, shapes: GaussianShape, draws: PoseSamples
    ) -> ShapeBelief:
        """Return the belief of each of `draws`, whose conditional posteriors are `shapes`."""
        direction_sums = resolved.prior.direction_sum + extract_directions(draws.cameras).sum(1)
        return ShapeBelief(shapes, direction_sums, *self._solve_alignment(resolved, shapes))

    def summarize_beliefs(self, resolved: ResolvedWorld, beliefs: ShapeBelief) -> BeliefSummary:
        """Match the moments of the shape under the first rows of `beliefs`."""
        shapes, direction_sums, alignment, log_size = take_rows(beliefs, slice(tuning.BELIEF_SUMMARY_DRAWS))
        means = self._align_means(shapes, alignment, log_size)
        linear = alignment * np.exp(log_size)[:, None, None]
        covariances = gaussian.invert_precisions(np.moveaxis(shapes.precision, 0, 2).copy())
        within = np.tensordot(np.einsum("nab,ndc->adbcn", linear, linear), covariances, 3) / len(means)
        modes = self._center_points(np.einsum("nab,nbqk->naqk", linear, shapes.modes))
        deviations = np.concatenate([(means - means.mean(0))[:, :, None], modes], 2) / np.sqrt(len(means))
        deviations = np.moveaxis(deviations, 1, 0).reshape(3, -1, means.shape[-1])
        # A direction is an axial vector, so a reflection reverses it.
        direction_sums = np.linalg.det(alignment)[:, None] * (alignment @ direction_sums[..., None])[..., 0]
        shape = summarize_shape(
            means.mean(0), within, deviations, self.weights, tuning.BELIEF_VARIANCE_INFLATION
        )
        return build_summary(resolved, shape, covariances, direction_sums.mean(0), np.eye(3))

    def _center_points(self, points: FloatArray) -> FloatArray:
        return points - (points @ self.centroid_weights)[..., None]

    def _align_means(self, shapes: GaussianShape, alignment: FloatArray, log_size: FloatArray) -> FloatArray:
        return np.exp(log_size)[:, None, None] * alignment @ self._center_points(shapes.mean)

    def _solve_alignment(
        self, resolved: ResolvedWorld, shapes: GaussianShape
    ) -> tuple[FloatArray, FloatArray]:
        cross_moments = (self.reference * self.weights) @ self._center_points(shapes.mean).mT
        # The ridge makes the rotation unique for a shape with no extent along some axis.
        left, values, right = np.linalg.svd(cross_moments + 1e-9 * np.eye(3))
        size = ((self.reference**2 @ self.weights).sum() + 1) / (values.sum(1) + 1)
        return left @ right, np.log(size) * bool(resolved.parameters.size_spread)


def summarize_shape(
    mean: FloatArray, within: FloatArray, deviations: FloatArray, weights: FloatArray, inflation: float
) -> GaussianShape:
    """Return a shape with this `mean` (3, k) and `BELIEF_SUMMARY_MODES` modes.

    Its covariance is about `within` (3, 3, k) plus the sum of squares of `deviations` (3, n, k). Their
    principal components under the points' `weights` are the modes. The rest is taken as independent between
    points, and multiplied by `inflation`.
    """
    count = tuning.BELIEF_SUMMARY_MODES
    deviations = np.pad(deviations, [(0, 0), (0, max(count - deviations.shape[1], 0)), (0, 0)])
    matrix = (deviations * np.sqrt(weights)).swapaxes(0, 1).reshape(deviations.shape[1], -1)
    scores = np.linalg.svd(matrix, full_matrices=False)[0][:, :count]
    modes = scores.T @ deviations
    rest = deviations - scores @ modes
    covariances = within + inflation * np.einsum("ank,bnk->abk", rest, rest)
    return GaussianShape(mean, gaussian.invert_precisions(covariances), modes)


def build_summary(
    resolved: ResolvedWorld,
    shape: GaussianShape,
    within: FloatArray,
    direction_sum: FloatArray,
    alignment: FloatArray,
) -> BeliefSummary:
    """Return the summary `shape` of n draws whose points have the covariances `within` (3, 3, n, k)."""
    total_log_det, within_log_det = (
        np.log(np.abs(compute_adjugate(np.eye(3)[..., None, None] + resolved.weights * x)[1]) + 1e-300).mean(
            0
        )
        for x in (gaussian.invert_precisions(shape.precision)[:, :, None], within)
    )
    margin = np.maximum(total_log_det - within_log_det, 0) / 2
    return BeliefSummary(ShapeBelief(shape, direction_sum, alignment, np.zeros(())), margin)
