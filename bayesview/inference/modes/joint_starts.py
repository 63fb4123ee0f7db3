"""Starts for the joint search over the poses of an object's stored views and of one target.

Each draw of the stored poses gives a Gaussian shape, against which the target is resected. The draws that
explain the target best are the starts.
"""

import jax
import numpy as np

from bayesview.backend.trees import take_rows
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.density.latents import ShapeBelief, ViewProblem
from bayesview.inference import tuning
from bayesview.inference.beliefs import PoseSamples, condition_on_poses, extract_directions
from bayesview.inference.modes import search
from bayesview.inference.modes.search import InitialPoses
from bayesview.inference.precision import map_precisions
from bayesview.inference.resolved_world import ResolvedWorld, StandardizedViews


def append_targets(stored: StandardizedViews, targets: StandardizedViews) -> StandardizedViews:
    """Concatenate the views (problems, views, ...) of `stored` and `targets`."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, 1), stored, targets)


def generate_joint_starts(
    world: ResolvedWorld, views: StandardizedViews, cameras: FloatArray
) -> InitialPoses:
    """Return starts for `views` (problems, r + 1, ...), which end with a target.

    `cameras` (problems, draws, r, 2, 3) are draws of the stored poses. The best half become starts.
    """
    layout, (problem_count, draw_count) = world.build_layout(1, True, "absolute"), cameras.shape[:2]
    views, cameras = take_rows(views, np.arange(problem_count).repeat(draw_count)), np.concatenate(cameras)
    shapes, _ = condition_on_poses(world, take_rows(views, np.s_[:, :-1]), PoseSamples(cameras, None), None)
    # With as many modes as a summary, a shape shares its kernel.
    padding = max(tuning.BELIEF_SUMMARY_MODES - shapes.modes.shape[2], 0)
    belief = ShapeBelief(
        shapes._replace(modes=np.pad(shapes.modes, [(0, 0), (0, 0), (0, padding), (0, 0)])),
        world.prior.direction_sum + extract_directions(cameras).sum(1),
        np.tile(np.eye(3), (len(cameras), 1, 1)),
        np.zeros(len(cameras)),
    )

    def resect_rows(problem: ViewProblem, draw_index: IndexArray) -> tuple[InitialPoses, FloatArray]:
        starts = search.generate_resection_starts(layout, problem, 2)
        if outlier_pair_count := starts.cameras.shape[1] // 2 - 1:
            # Each draw takes the inliers' pair of starts, and one of the other pairs in turn.
            index = np.arange(4) + 2 * np.outer(draw_index % outlier_pair_count, [0, 0, 1, 1])
            starts = take_rows(starts, (np.arange(len(index))[:, None], index))
        optima = search.optimize_starts(layout, problem, starts, tuning.JOINT_START_STEPS)
        # Unlike the cost, the density includes the outlier's term.
        optima = optima._replace(quadratic=optima.quadratic._replace(cost=-optima.log_peak))
        return take_rows(
            search.select_optima(layout, problem, optima, np.arange(1)), np.s_[:, 0]
        ), optima.cost.min(1)

    problem = world.build_problem(take_rows(views, np.s_[:, -1:]), belief)
    best, costs = map_precisions(resect_rows, np.inf, problem, np.tile(np.arange(draw_count), problem_count))
    joined = InitialPoses(
        np.concatenate([cameras, best.cameras], 1),
        best.outlier_index,
        np.concatenate([np.ones(cameras.shape[:2]), best.inlier_mask], 1),
    )
    ranks = np.argsort(costs.reshape(-1, draw_count), axis=1, kind="stable")[:, : draw_count // 2]
    selected = take_rows(joined, ranks + draw_count * np.arange(problem_count)[:, None])
    # The best starts are often near-duplicates, so every second one assumes that the target has no outlier.
    selected.outlier_index[:, 1::2], selected.inlier_mask[:, 1::2] = -1, 1
    return selected
