"""Procrustes distances between views, and the selection of key views."""

import numpy as np
import pytest
from helpers import move_randomly

from bayesview.inference.learning.view_selection import compute_procrustes_distances, select_key_views


def test_distance_is_the_residual_of_a_similarity_fit_to_shared_points(rng):
    views = rng.standard_normal((3, 7, 2))
    views[0, 0] = views[1, 6] = views[2, 2:] = np.nan
    source, target = views[:2, 1:6] @ [1, 1j]
    squares = np.linalg.lstsq(np.column_stack([source, np.ones(5)]), target)[1][0]
    distances = compute_procrustes_distances(views)
    assert distances[[0, 1], [1, 0]] == pytest.approx(np.sqrt(squares / (5 * target.var())))
    assert distances[0, 2] == 1


def test_one_copy_of_each_view_is_selected(rng):
    copies = move_randomly(rng, np.repeat(rng.standard_normal((4, 7, 2)), 5, 0))
    assert sorted(select_key_views(copies, 1e-3) // 5) == [0, 1, 2, 3]
