"""Effective sample size and systematic resampling, on NumPy arrays and inside kernels."""

import jax
import numpy as np
import pytest

from bayesview.inference.weights import compute_effective_size, draw_indices, resample_systematic


@pytest.mark.parametrize("function", [compute_effective_size, jax.jit(compute_effective_size)])
def test_effective_size_counts_equal_weights(function):
    np.testing.assert_allclose(function(np.array([[2.0, 2, 2, 0], [0, 0, 5, 0]])), [3, 1])


@pytest.mark.parametrize("function", [resample_systematic, jax.jit(resample_systematic, static_argnums=1)])
def test_resampled_counts_are_within_one_of_expectation(rng, function):
    weights = rng.exponential(size=(3, 20)) * (np.arange(20) % 4 > 0)
    indices = np.asarray(function(weights, 50, np.array([0.0, 0.3, 0.99])))
    counts = (indices[..., None] == np.arange(20)).sum(1)
    assert (np.abs(counts - 50 * weights / weights.sum(1, keepdims=True)) < 1).all()
    assert (np.diff(indices) >= 0).all()


def test_draw_indices_shuffles_but_keeps_duplicates_adjacent(rng):
    indices = draw_indices(rng, np.ones(20), 60)
    assert sorted(indices[::3]) == list(range(20)) != indices[::3].tolist()
    np.testing.assert_array_equal(indices, indices[::3].repeat(3))
