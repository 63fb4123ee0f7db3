import jax
import numpy as np
import pytest

from bayesview.backend.compilation import compile_kernel
from bayesview.geometry.factorizations import estimate_principal_axes, factorize_cholesky, invert_lower


@pytest.mark.parametrize("size", [1, 4, 9])
def test_cholesky_and_inverse_match_numpy(rng, size):
    factors = rng.standard_normal((2, 3, size, 2 * size))
    expected = np.linalg.cholesky(factors @ factors.mT)
    assert jax.jit(factorize_cholesky)(factors @ factors.mT) == pytest.approx(expected, abs=1e-4)
    assert invert_lower(expected) == pytest.approx(np.linalg.inv(expected))
    assert jax.jit(invert_lower)(expected) @ expected == pytest.approx(
        np.tile(np.eye(size), (2, 3, 1, 1)), abs=1e-4
    )


def test_cholesky_marks_indefinite_matrices():
    assert np.isnan(jax.jit(factorize_cholesky)(np.diag([1.0, -1, 1])[None])[0, -1, -1])


@pytest.mark.parametrize("eigenvalues", [(1, 3, 9), (0, 1, 1), (0.01, 0.01, 1), (1, 1, 1)])
def test_principal_axes_diagonalize_the_moment(rng, eigenvalues):
    rotations = np.linalg.qr(rng.standard_normal((50, 3, 3)))[0]
    moment = rotations * eigenvalues @ rotations.mT
    axes = np.asarray(jax.jit(estimate_principal_axes)(moment))
    assert axes.mT @ axes == pytest.approx(np.tile(np.eye(3), (50, 1, 1)), abs=0.01)
    assert axes.mT @ moment @ axes == pytest.approx(np.tile(np.diag(eigenvalues), (50, 1, 1)), abs=0.03)


def test_kernel_with_a_tiny_loop_compiles():
    assert compile_kernel(invert_lower)(2 * np.eye(3)[None]) == pytest.approx(np.eye(3)[None] / 2)
