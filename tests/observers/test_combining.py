"""The observers that combine similarities directly."""

import numpy as np
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import bayesview as bv
from bayesview.similarity import Affine, Euclidean, Procrustes, Several

COMBINERS = [
    bv.NearestNeighborObserver,
    bv.KernelDensityObserver,
    bv.LinearDiscriminantObserver,
    bv.NetworkObserver,
]
MARKED_COMBINERS = [*COMBINERS[:-1], pytest.param(bv.NetworkObserver, marks=pytest.mark.slow)]


@pytest.mark.parametrize("combiner", MARKED_COMBINERS)
@pytest.mark.parametrize(("view_count", "scene_count"), [(6, 9), (40, 3)])
def test_combiners_are_calibrated(combiner, view_count, scene_count):
    # With few calibration views, the overconfidence in one scene has a standard deviation of about 0.08.
    overconfidences, accuracies = [], []
    for seed in range(scene_count):
        scene = bv.World(0.4, 1.0).simulate(12, num_views=view_count, num_targets=60, random_state=seed)
        observer = bv.SimilarityRecognizer(combiner()).fit(scene.views, scene.labels)
        probabilities = observer.predict_proba(scene.targets)
        accuracies.append((probabilities.argmax(1) == scene.target_labels).mean())
        overconfidences.append(probabilities.max(1).mean() - accuracies[-1])
    assert np.mean(accuracies) > (0.7 if view_count == 40 else 0.2)
    assert abs(np.mean(overconfidences)) < 0.08


@pytest.mark.parametrize("combiner", MARKED_COMBINERS)
def test_combiners_accept_prototypes_and_several_similarities(combiner):
    scene = bv.World(0.2, 1.0).simulate(5, num_views=30, num_targets=30)

    def compute_accuracy(similarity):
        observer = bv.SimilarityRecognizer(combiner(), similarity, prototypes=25)
        return observer.fit(scene.views, scene.labels).score(scene.targets, scene.target_labels)

    several = Several([Euclidean(), Procrustes(), Affine()])
    assert compute_accuracy(several) > max(0.9, compute_accuracy(Euclidean()))


def test_nearest_neighbor_matches_argmin_in_any_unit_and_in_a_pipeline(scene):
    target_distances, stored_distances = (
        bv.distances(views, scene.views) for views in (scene.targets, scene.views)
    )
    observer = bv.NearestNeighborObserver().fit(stored_distances, scene.labels)
    assert (observer.predict(target_distances) == scene.labels[target_distances.argmin(1)]).all()
    rescaled = bv.NearestNeighborObserver().fit(1e-9 * stored_distances, scene.labels)
    np.testing.assert_allclose(
        rescaled.predict_proba(1e-9 * target_distances), observer.predict_proba(target_distances), atol=1e-4
    )
    pipeline_scores = cross_val_score(make_pipeline(Euclidean(), observer), scene.views, scene.labels, cv=3)
    assert (cross_val_score(observer, stored_distances, scene.labels, cv=3) == pipeline_scores).all()
    with pytest.raises(ValueError, match="Are these similarities"):
        observer.fit(np.exp(-stored_distances), scene.labels)


@pytest.mark.parametrize(
    "observer",
    [
        bv.GRBFObserver(),
        bv.LinearCombinationObserver(),
        bv.AffineNeighborObserver(),
        bv.TemplateObserver(bv.World(0.1, 1.0)),
        bv.AffineIdealObserver(bv.World(0.1, 1.0)),
        *(bv.SimilarityRecognizer(combiner()) for combiner in COMBINERS),
    ],
    ids=repr,
)
@pytest.mark.parametrize("view_counts", [(1, 1, 1), (1, 2, 5), (4,)])
def test_2d_observers_classify_their_stored_views_in_small_galleries(rng, observer, view_counts):
    labels = np.repeat(np.array(list("abc"))[: len(view_counts)], view_counts)
    views = rng.standard_normal((len(labels), 12, 2))
    probabilities = observer.fit(views, labels).predict_proba(views)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert (observer.classes_[probabilities.argmax(1)] == labels).mean() >= 0.6
