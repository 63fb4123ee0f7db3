"""The float type of a rich world's kernels. Float32 is much faster where its rounding is harmless."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import numpy as np

from bayesview.backend.trees import concatenate_rows, take_rows
from bayesview.backend.types import BoolArray, FloatArray, PyTree
from bayesview.density.latents import ViewProblem
from bayesview.inference import tuning
from bayesview.inference.estimate import compute_rounding_error

T = TypeVar("T")


def compute_power(problem: ViewProblem) -> FloatArray:
    """Return the weighted sum of squares (problems,) of the views, in noise variances."""
    return np.asarray(np.einsum("nrik,nrik,nrk->n", problem.views, problem.views, problem.weights))


def allows_float32(problem: ViewProblem, tol: FloatArray | float) -> BoolArray:
    """Return which rows of `problem` have a rounding error in float32 that is well within `tol`."""
    power = np.maximum(compute_power(problem), problem.parameters.usual_power)
    error = compute_rounding_error(power, np.dtype(np.float32))
    return error < np.minimum(tuning.GAUSSIAN_ROUNDING_PER_TOL * tol, tuning.GAUSSIAN_MAX_ROUNDING)


def convert_problem(problem: ViewProblem, is_float32: bool) -> ViewProblem:
    """Return `problem` in float32 if `is_float32`, and otherwise in float64."""
    return jax.tree.map(partial(np.asarray, dtype=np.float32 if is_float32 else np.float64), problem)


def map_precisions(
    function: Callable[..., T], tol: FloatArray | float, problem: ViewProblem, *arguments: PyTree
) -> T:
    """Return `function(problem, *arguments)`, with each row of `problem` in the float type for `tol`."""
    is_float32 = allows_float32(problem, tol)
    if is_float32.all() or not is_float32.any():
        return function(convert_problem(problem, is_float32[0]), *arguments)
    parts = [
        function(convert_problem(take_rows(problem, rows), flag), *take_rows(arguments, rows))
        for rows, flag in ((~is_float32, False), (is_float32, True))
    ]
    return take_rows(concatenate_rows(parts), np.argsort(np.argsort(is_float32, kind="stable")))
