"""Tree metrics and their embeddings."""

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist

from bayesview.structure import Tree, caterpillar, fit_tree, pca_embedding, spherical_embedding


def sample_tree(rng, vertex_count):
    parents = np.r_[-1, rng.integers(np.arange(1, vertex_count))]
    return Tree(parents, np.r_[0, rng.random(vertex_count - 1) + 0.01])


def test_spherical_embedding_reproduces_demirci_figure_4():
    tree = Tree(np.array([-1, 0, 1, 0, 3, 3, 5, 5]), np.array([0, 1, 0.5, 2, 1, 1.5, 0.5, 1]))
    paths = {"".join("abcdefgh"[vertex] for vertex in path) for path in caterpillar(tree)}
    assert paths == {"abc", "adfh", "de", "fg"}
    expected = [(0, 0), (0, 1), (0, 1.5), (2, 0), (2.5, 0.87), (3.5, 0), (3.93, 0.25), (4.5, 0)]
    assert spherical_embedding(tree, 2) == pytest.approx(np.array(expected), abs=0.005)


@pytest.mark.parametrize("dimension", [2, 3, 8])
def test_embeddings_preserve_path_lengths_and_are_nonexpansive(rng, dimension):
    for count in (2, 5, 40):
        tree = sample_tree(rng, count)
        edges = coo_array((tree.lengths[1:], (tree.parents[1:], np.arange(1, count))), shape=(count, count))
        metric, paths = shortest_path(edges.tocsr(), directed=False), caterpillar(tree)
        assert tree.distances() == pytest.approx(metric)
        assert sorted(vertex for path in paths for vertex in path[1:]) == list(range(1, count))
        path_depths = {0: 0}
        for start, *vertices in paths:
            path_depths |= dict.fromkeys(vertices, path_depths[start] + 1)
        assert max(path_depths.values()) <= 1 + np.log2(len(paths))
        spherical, pca = (
            cdist(x, x) for x in (spherical_embedding(tree, dimension), pca_embedding(tree, 40))
        )
        for distances in (spherical, pca):
            assert (distances <= metric + 1e-9).all()
            assert distances[~np.eye(count, dtype=bool)].min() > 0
            for start, *_, end in paths:
                assert distances[start, end] == pytest.approx(metric[start, end])
        assert (pca * np.sqrt(2 * max(path_depths.values())) >= metric - 1e-9).all()


def test_fit_tree_error_is_within_three_times_optimum(rng):
    for trial in range(150):
        count, noise, scale = rng.integers(4, 12), rng.choice([0, 0.05, 0.5]), 10.0 ** (trial % 3 * 9 - 9)
        tree_metric = sample_tree(rng, 2 * count).distances()[count:, count:]
        errors = np.triu(rng.uniform(0, noise, tree_metric.shape), 1)
        metric = shortest_path(tree_metric + errors + errors.T) * scale
        fitted = fit_tree(metric, rng.integers(count)).distances()[:count, :count]
        # The error of the generating tree is an upper bound on the optimum.
        assert np.abs(fitted - metric).max() <= (3 * noise / 2 + 1e-9) * scale


def test_fit_tree_error_against_closed_form_optimum_for_four_points(rng):
    for _ in range(100):
        points = rng.normal(size=(4, 2))
        metric = cdist(points, points)
        _, median_sum, max_sum = sorted(metric[0, [1, 2, 3]] + metric[[2, 1, 1], [3, 3, 2]])
        optimum = (max_sum - median_sum) / 4  # The four-point condition equates the two largest sums.
        error = np.abs(fit_tree(metric).distances()[:4, :4] - metric).max()
        assert optimum - 1e-9 <= error <= 3 * optimum + 1e-9


def test_invalid_input_raises():
    with pytest.raises(ValueError, match="similarities"):
        fit_tree(np.ones((3, 3)))
    with pytest.raises(ValueError, match="no cycle"):
        caterpillar(Tree([-1, 2, 1], [0, 1, 1]))
