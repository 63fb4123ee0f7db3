"""Plain NumPy versions of the model, which share no code with the package."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.linalg import helmert
from scipy.spatial.transform import Rotation
from scipy.special import logsumexp

ROOT = Path(__file__).parent.parent
CACHE = Path(os.environ.get("JAX_COMPILATION_CACHE_DIR", ROOT / ".pytest_cache" / "kernels"))


def sample_cameras(rng, *shape):
    return Rotation.random(int(np.prod(shape)), rng=rng).as_matrix()[:, :2].reshape(*shape, 2, 3)


def render_views(rng, shape, count, noise):
    return shape @ sample_cameras(rng, count).mT + noise * rng.standard_normal((count, len(shape), 2))


def move_randomly(rng, views, reach=10):
    """Each view turned and shifted at random."""
    z = (views[..., 0] + 1j * views[..., 1]) * np.exp(2j * np.pi * rng.random((len(views), 1)))
    return np.stack([z.real, z.imag], -1) + rng.uniform(-reach, reach, (len(views), 1, 2))


def estimate_log_mean(log_values):
    """The log of a Monte Carlo mean, and its standard error."""
    value = logsumexp(log_values) - np.log(len(log_values))
    return value, np.exp(log_values - value).std() / np.sqrt(len(log_values))


def estimate_evidence_by_monte_carlo(rng, views, noise, scale=1.0, known_position=False, draws=200_000):
    """log P(views) by drawing poses from the prior. Each row is Gaussian across the views."""
    rows = views if known_position else helmert(views.shape[1]) @ views
    rows = rows.swapaxes(0, 1).reshape(rows.shape[1], -1)
    stacked = sample_cameras(rng, draws, len(views)).reshape(draws, -1, 3)
    noise = np.repeat(np.broadcast_to(noise, len(views)), 2)
    covariance = scale**2 * stacked @ stacked.mT + np.diag(noise**2)
    quadratic = np.einsum("dii->d", np.linalg.solve(covariance, (rows.T @ rows)[None]))
    return estimate_log_mean(-(len(rows) * np.linalg.slogdet(2 * np.pi * covariance)[1] + quadratic) / 2)


def build_long_table(views, labels=None, ids=None):
    count, points, _ = views.shape
    columns = {
        "view": np.repeat(np.arange(count) if ids is None else ids, points),
        "point": np.tile([f"p{i}" for i in range(points)], count),
        "x": views[..., 0].ravel(),
        "y": views[..., 1].ravel(),
    }
    return pd.DataFrame(columns if labels is None else {"object": np.repeat(labels, points)} | columns)


def hide_points(rng, views, share):
    """`views` with this `share` of their points missing, at random."""
    return np.where(rng.random((*views.shape[:2], 1)) < share, np.nan, views)


def compute_overconfidence(probabilities, truth):
    """Confidence less accuracy, and the standard error that it has if the probabilities are right."""
    top = probabilities.max(1)
    return (top - (probabilities.argmax(1) == truth)).mean(), np.sqrt((top * (1 - top)).sum()) / len(top)


def assert_probabilities_within_tolerance(actual, expected, tol, min_stake=5e-3):
    """Assert agreement to 3 standard errors, if two estimates of each log likelihood have errors of `tol`."""
    np.testing.assert_array_less(
        np.abs(actual - expected), 6 * tol * np.maximum(expected * (1 - expected), min_stake)
    )


def make_scene(object_count=5, point_count=8, view_count=3, target_count=4, noise=0.05, seed=0):
    """Return (views, labels, targets, target_labels) of Gaussian shapes under uniform rotations."""
    rng = np.random.default_rng(seed)
    shapes = rng.normal(size=(object_count, point_count, 3))

    def project_shapes(count):
        labels = np.repeat(np.arange(object_count), count)
        cameras = sample_cameras(rng, len(labels))
        return shapes[labels] @ cameras.mT + noise * rng.normal(size=(len(labels), point_count, 2)), labels

    return *project_shapes(view_count), *project_shapes(target_count)


def measure_peak_bytes(function):
    """Return the peak of Python and NumPy allocations during `function()`."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
