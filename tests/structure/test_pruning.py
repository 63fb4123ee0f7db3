"""Both structural similarities, with their lower bounds, as nearest-neighbor searches."""

import cv2
import numpy as np
import pytest
from synthetic_images import render_blob_objects

import bayesview as bv
from bayesview.structure import ManyToMany, RandomDescriptions

IMAGES, LABELS = render_blob_objects()
SIMILARITIES = {
    "plane": ManyToMany(nodes=24),
    "spherical": ManyToMany(nodes=24, embedding="spherical"),
    "published": ManyToMany.published(nodes=12),
    "pca": ManyToMany.published(nodes=12, embedding="pca"),
    "random": RandomDescriptions(nodes=10),
}


@pytest.mark.parametrize("similarity", SIMILARITIES.values(), ids=SIMILARITIES)
def test_pruning_preserves_nearest_views_and_blank_is_farthest(similarity):
    images = [*IMAGES, np.full((40, 50, 3), 0.5)]
    stored = similarity.represent(images)
    exact, pruned = (similarity.set_params(nearest=count).compare(stored[::4], stored) for count in (None, 2))
    assert np.array_equal(np.sort(exact)[:, :2], np.sort(pruned)[:, :2])
    assert np.array_equal(exact.argsort(kind="stable")[:, :2], pruned.argsort(kind="stable")[:, :2])
    assert (pruned <= exact).all()
    assert (similarity.set_params(nearest=1).compare(stored[::4], stored) < exact).any()
    assert exact[:, ::4].diagonal() == pytest.approx(0, abs=1e-6)
    assert exact[:3, :-1].max() < exact[3, :-1].min() == exact[:3, -1].min()
    assert similarity.fit(images[-1:]).transform(images[:1]) == exact.max()


@pytest.mark.parametrize("cls", [ManyToMany, RandomDescriptions])
def test_recognition_is_invariant_to_rotation_and_scale_and_round_trips(cls, tmp_path):
    is_stored = np.arange(12) % 3 > 0
    targets = [cv2.resize(np.rot90(image), (200, 200)) for image in IMAGES[~is_stored]]
    observer = bv.SimilarityRecognizer(bv.NearestNeighborObserver(), cls())
    observer.fit(IMAGES[is_stored], LABELS[is_stored]).save(tmp_path / "saved.bayesview")
    assert observer.predict(targets).tolist() == [0, 1, 2, 3]
    loaded = bv.load(tmp_path / "saved.bayesview")
    assert np.array_equal(loaded.predict_proba(targets), observer.predict_proba(targets))


def test_landmark_distance_ignores_point_order_and_pruning_preserves_minimum(rng):
    stored = rng.normal(size=(20, 7, 2))
    targets = 3 * rng.permutation(stored[:4] + 0.02 * rng.normal(size=(4, 7, 2)), axis=1)[..., ::-1] * [1, -1]
    exact, pruned = (RandomDescriptions(nearest=count).fit(stored).transform(targets) for count in (None, 1))
    assert exact.argmin(1).tolist() == [0, 1, 2, 3]
    assert np.array_equal(exact.min(1), pruned.min(1))
    assert (pruned <= exact).all()
    assert (pruned < exact).any()
    assert RandomDescriptions().fit_transform(stored[:3]).diagonal() == pytest.approx(0, abs=1e-9)


def test_mixing_images_and_landmarks_raises():
    with pytest.raises(ValueError, match="both images"):
        RandomDescriptions().fit([np.eye(9)]).transform(np.ones((1, 4, 2)))
