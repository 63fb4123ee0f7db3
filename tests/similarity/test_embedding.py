"""Lemma 1: the recovery of vectors from their distances."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from bayesview.geometry.points import align_shapes, center_points
from bayesview.similarity.embedding import embed_distances


def embed_by_sphere_intersection(distances, dimension):
    """Embed `distances` as the paper's appendix does: each point is an intersection of spheres."""
    points = np.zeros((len(distances), dimension))
    for index in range(1, len(distances)):
        rank = min(index - 1, dimension)
        centers = points[1 : rank + 1, :rank]
        offsets = ((centers**2).sum(1) + distances[index, 0] ** 2 - distances[index, 1 : rank + 1] ** 2) / 2
        points[index, :rank] = np.linalg.solve(centers, offsets)
        if rank < dimension:
            points[index, rank] = np.sqrt(distances[index, 0] ** 2 - points[index] @ points[index])
    return points


@pytest.mark.parametrize("count", [11, 40, 900])
def test_embedding_matches_the_construction_of_the_appendix(rng, count):
    vectors = rng.standard_normal((count + 5, 10))
    distances = cdist(vectors, vectors)
    embedding = embed_distances(distances[:count, :count])
    location = embedding.locate_vectors(distances[count:, :count])
    actual = np.concatenate([embedding.vectors, location.coordinates])
    expected = center_points(embed_by_sphere_intersection(distances, 10))
    np.testing.assert_allclose(align_shapes(center_points(actual), expected), expected, atol=1e-7)


def test_embedding_includes_dimension_spanned_by_one_vector(rng):
    vectors = np.pad(rng.standard_normal((1500, 4)), ((0, 0), (0, 1)))
    vectors[2, 4] = 1
    assert embed_distances(cdist(vectors, vectors)).vectors.shape[1] == 5
