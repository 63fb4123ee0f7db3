"""Whole-image templates and precomputed embeddings."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.model_selection import cross_val_score
from synthetic_images import render_turntable

import bayesview as bv
from bayesview.appearance import Correlation, Embedded, Pixels


def test_pixels_and_correlation_match_their_definitions():
    images = np.array(render_turntable(8, [0])[0])[..., 0] / 255
    vectors, crops = images.reshape(8, -1), images[:, 32:96, 32:96]
    np.testing.assert_allclose(Pixels().fit_transform(images), cdist(vectors, vectors), atol=1e-4)
    distances = Correlation().fit(crops).transform(0.5 * crops + 0.2)
    np.testing.assert_allclose(1 - distances**2 / 2, np.corrcoef(crops.reshape(8, -1)), atol=1e-5)


def test_embeddings_classify_alone_and_with_images(rng):
    labels = np.arange(24) % 3
    embeddings = np.eye(3)[labels] + rng.normal(0, 0.1, (24, 3))
    observer = bv.SimilarityRecognizer(bv.NearestNeighborObserver(), Embedded())
    assert observer.fit(embeddings[:12], labels[:12]).score(7 * embeddings[12:], labels[12:]) == 1
    images = bv.Images(list(rng.random((24, 16, 16))), labels, np.arange(24), embeddings=embeddings)
    assert cross_val_score(bv.image_recognizer(embeddings=True), images, labels, cv=2).min() == 1
    with pytest.raises(ValueError, match="no embeddings"):
        bv.image_recognizer(embeddings=True).fit(replace(images, embeddings=None))
