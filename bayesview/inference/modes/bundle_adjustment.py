"""Bundle adjustment in the plain world: the shape M and cameras A that minimize

    sum_i |V_i - gain_i M A_i'|^2 + prior_weight |M|^2.

M has a closed form given the cameras, so only they are iterated (variable projection). Views are in the
standard units of `density.gram`.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from bayesview.backend.types import FloatArray, IndexArray
from bayesview.density.gram import build_measurement_matrix
from bayesview.inference import tuning
from bayesview.inference.modes.least_squares import Step, minimize_least_squares
from bayesview.inference.modes.starts import fix_signs, generate_ambiguous_cameras, generate_starting_cameras

NO_PRIOR = 1e-8
"""The `prior_weight` of maximum likelihood. It only fixes the directions that the views leave free."""

_GENERATORS = np.cross(np.eye(3)[:, None], np.eye(3)).mT  # The matrices of v -> axis x v.


class Reconstruction(NamedTuple):
    """A shape and cameras for each problem."""

    shape: FloatArray  # (problems, k, 3)
    cameras: FloatArray  # (problems, r, 2, 3)
    cost: FloatArray  # (problems,)


def reconstruct_shapes(
    views: FloatArray, gains: FloatArray, prior_weight: float, seed: int
) -> Reconstruction:
    """Return the best optimum for each set of `views` (problems, r, k, 2), from factorization starts.

    A `prior_weight` of 1 gives the MAP estimate, and `NO_PRIOR` that of maximum likelihood.
    """
    problem_count, view_count = views.shape[:2]
    if view_count == 1:
        cameras = np.tile(np.eye(2, 3), (problem_count, 1, 1, 1))
        return run_bundle_adjustment(views, gains, prior_weight, cameras, 0)
    matrix = build_measurement_matrix(views / gains[:, None, None])
    _, values, vectors = np.linalg.svd(matrix, full_matrices=False)
    padding = (0, 0), (0, 0), (0, max(3 - values.shape[1], 0))
    factor = fix_signs(np.pad(vectors.mT * values[:, None], padding))

    def select_best_cameras(starts: FloatArray) -> FloatArray:
        repeated, cameras = np.repeat(views, starts.shape[1], 0), starts.reshape(-1, view_count, 2, 3)
        fits = run_bundle_adjustment(repeated, gains, prior_weight, cameras, tuning.BUNDLE_SCREENING_STEPS)
        best_index = fits.cost.reshape(problem_count, -1).argmin(1)
        return fits.cameras.reshape(starts.shape)[np.arange(problem_count), best_index]

    best = select_best_cameras(generate_starting_cameras(factor, tuning.BUNDLE_START_COUNT, seed))[:, None]
    ambiguous = generate_ambiguous_cameras(np.repeat(best, tuning.BUNDLE_START_COUNT, 1), factor, seed)
    best = select_best_cameras(np.concatenate([best, ambiguous], 1))
    return run_bundle_adjustment(views, gains, prior_weight, best, tuning.BUNDLE_FINAL_STEPS)


def run_bundle_adjustment(
    views: FloatArray, gains: FloatArray, prior_weight: float, cameras: FloatArray, max_steps: int
) -> Reconstruction:
    """Return the local optimum for `views` (problems, r, k, 2), starting from `cameras`."""
    problem = _BundleProblem(build_measurement_matrix(views), gains, prior_weight)
    iterate = problem.solve_shape(np.arange(len(views)), cameras.copy())
    return minimize_least_squares(problem, iterate, tuning.BUNDLE_INITIAL_DAMPING, max_steps)


class _BundleProblem(NamedTuple):
    """The `LeastSquaresProblem` whose step is a rotation vector (rows, r, 3) for each camera."""

    matrix: FloatArray  # (problems, k, 2r): the measurement matrices
    gains: FloatArray  # (r,)
    prior_weight: float

    def stack_cameras(self, cameras: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `cameras` times the gains (rows, 2r, 3), and the precision (rows, 3, 3) of a point."""
        stacked = (self.gains[:, None, None] * cameras).reshape(len(cameras), -1, 3)
        gram = stacked.mT @ stacked
        # The lower bound keeps the matrix invertible in floating point when all cameras coincide.
        ridge = np.maximum(self.prior_weight, 1e-14 * (gram[:, :1, :1] + gram[:, 1:2, 1:2]))
        return stacked, gram + ridge * np.eye(3)

    def solve_shape(self, rows: IndexArray, cameras: FloatArray) -> Reconstruction:
        matrix, (stacked, precision) = self.matrix[rows], self.stack_cameras(cameras)
        shape = np.asarray(np.linalg.solve(precision, (matrix @ stacked).mT)).mT
        cost = ((matrix - shape @ stacked.mT) ** 2).sum((1, 2)) + self.prior_weight * (shape**2).sum((1, 2))
        return Reconstruction(shape, cameras, cost)

    def apply_step(self, rows: IndexArray, iterate: Reconstruction, delta: FloatArray) -> Reconstruction:
        rotations = Rotation.from_rotvec(delta.reshape(-1, 3)).as_matrix().reshape(*delta.shape, 3)
        return self.solve_shape(rows, iterate.cameras @ rotations)

    def compute_step(self, rows: IndexArray, iterate: Reconstruction, damping: FloatArray) -> Step:
        # With the shape eliminated, the normal matrix is a 3 x 3 block for each camera minus a term of
        # rank 9. The Woodbury identity solves it in time linear in the number of views.
        shape, (stacked, precision) = iterate.shape, self.stack_cameras(iterate.cameras)
        axes = iterate.cameras.shape[:2]
        scatter = shape.mT @ shape
        trace = np.trace(scatter, axis1=1, axis2=2)[:, None, None] + 1e-30
        scatter_tril = np.linalg.cholesky(scatter + 1e-12 * trace * np.eye(3))
        residual = self.matrix[rows] - shape @ stacked.mT
        moments = stacked.reshape(-1, 2, 3).mT @ (residual.mT @ shape).reshape(-1, 2, 3)
        descent = (moments.reshape(-1, 9) @ _GENERATORS.reshape(3, 9).T).reshape(*axes, 3)

        rotated = (_GENERATORS @ scatter_tril[:, None]).swapaxes(1, 2).reshape(-1, 3, 9)
        jacobian = (stacked @ rotated).reshape(*axes, 2, 9)  # Image axis, then generator and column.
        by_generator = jacobian.reshape(*axes, 2, 3, 3).swapaxes(2, 3).reshape(*axes, 3, 6)
        ridge = damping[:, None, None] * trace * self.gains[:, None] ** 2
        blocks = by_generator @ by_generator.mT + ridge[..., None] * np.eye(3)
        whitened = (stacked @ np.linalg.inv(np.linalg.cholesky(precision)).mT).reshape(*axes, 2, 3)
        coupling = (whitened.mT @ jacobian).reshape(*axes, 3, 3, 3).swapaxes(2, 3).reshape(*axes, 3, 9)

        solved = np.linalg.inv(blocks) @ np.concatenate([descent[..., None], coupling], -1)
        solved = solved.reshape(len(rows), -1, 10)
        inner = coupling.reshape(len(rows), -1, 9).mT @ solved
        correction = np.linalg.solve((1 + 1e-13) * np.eye(9) - inner[..., 1:], inner[..., :1])
        delta = (solved[..., :1] + solved[..., 1:] @ correction).reshape(*axes, 3)
        tolerance = tuning.BUNDLE_RELATIVE_TOL * iterate.cost + tuning.BUNDLE_ABSOLUTE_TOL
        return Step(delta, (delta * (descent + ridge * delta)).sum((1, 2)), tolerance)
