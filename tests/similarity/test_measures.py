"""The similarities between landmark views."""

import numpy as np
from helpers import move_randomly

import bayesview as bv
from bayesview.similarity import Affine, Procrustes
from bayesview.similarity.interleaving import deinterleave_views, interleave_views


def test_distances_are_exact_far_from_the_origin():
    views = np.full((2, 3, 2), 1e9)
    views[1, 0, 0] += 2**-10
    assert bv.distances(views, views).tolist() == [[0, 2**-10], [2**-10, 0]]


def test_procrustes_and_affine_are_invariant_to_their_transformations(rng, scene):
    sheared = scene.views @ rng.standard_normal((18, 2, 2)) + 5
    for similarity, views in ((Procrustes(), move_randomly(rng, scene.views)), (Affine(), sheared)):
        distances = similarity.fit(scene.views).transform(views)
        np.testing.assert_allclose(distances, similarity.transform(scene.views), atol=1e-6)
        assert (np.diagonal(distances) < 1e-6).all()
        assert (distances[~np.eye(18, dtype=bool)] > 0.01).all()


def test_interleaving_is_exact_for_any_float(rng):
    values = rng.integers(2**64, size=4000, dtype=np.uint64).view(float)
    extremes = [0.0, -0.0, 5e-324, -np.finfo(float).max, np.finfo(float).tiny, 0.1]
    pairs = np.append(extremes, values[np.isfinite(values)])[:3600].reshape(-1, 2, 3, 2)
    for pair in pairs:
        assert deinterleave_views(interleave_views(*pair)).tobytes() == pair.tobytes()
