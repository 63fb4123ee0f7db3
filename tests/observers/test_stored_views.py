"""Every observer, given duplicate, single, empty, unlabeled or reordered stored views."""

import numpy as np
import pandas as pd
import pytest
from helpers import compute_overconfidence, make_scene, measure_peak_bytes
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import bayesview as bv
from bayesview.observers import recognizer
from bayesview.similarity import Affine, Centred, Euclidean, Interleaved, Noisy, Procrustes, Several, Weighted

COMBINERS = [
    bv.NearestNeighborObserver(),
    bv.KernelDensityObserver(),
    bv.LinearDiscriminantObserver(),
    bv.KernelRidgeObserver(),
    bv.NetworkObserver(hidden=(8,)),
]
CALIBRATED = [
    *map(bv.SimilarityRecognizer, COMBINERS),
    bv.GRBFObserver(),
    bv.LinearCombinationObserver(),
    bv.AffineNeighborObserver(),
]
STRONG = bv.Strong2DObserver(bv.LinearCombinationObserver())
WORLD = bv.World(0.3, 1.0)


def get_test_id(value):
    return type(getattr(value, "observer", value)).__name__ if hasattr(value, "fit") else None


def make_distances():
    """Return stored distances, target distances, labels and the stored views."""
    views, labels, targets, _ = make_scene(object_count=6, point_count=5, noise=0.3)
    return bv.distances(views, views), bv.distances(targets, views), labels, views


def fit_distances(observer, distances, labels, views):
    return clone(observer).fit(distances, labels, **({"anchors": views} if observer is STRONG else {}))


@pytest.mark.parametrize("observer", CALIBRATED, ids=get_test_id)
@pytest.mark.parametrize("jitter", [0, 0.005])
def test_duplicate_stored_views_keep_calibration(rng, observer, jitter):
    views, labels, targets, _ = make_scene(object_count=10, view_count=6, target_count=10, noise=0.3)
    expected = clone(observer).fit(views, labels).predict_proba(targets)
    repeats = rng.integers(1, 4, len(views))
    copies = np.repeat(views, repeats, 0)
    observer = clone(observer).fit(
        copies + jitter * rng.normal(size=copies.shape), np.repeat(labels, repeats)
    )
    assert observer.predict_proba(targets).max(1).mean() == pytest.approx(expected.max(1).mean(), abs=0.06)


@pytest.mark.parametrize(
    "observer",
    [
        bv.BayesObserver(WORLD),
        bv.MAPObserver(WORLD),
        bv.AffineIdealObserver(WORLD),
        bv.SimilarityRecognizer(bv.Strong2DObserver(bv.BayesObserver(WORLD)), anchored=True),
    ],
    ids=get_test_id,
)
def test_exact_duplicates_are_no_further_evidence(scene, observer):
    expected = clone(observer).fit(scene.views, scene.labels).predict_proba(scene.targets[:2])
    observer = clone(observer).fit(np.repeat(scene.views, 2, 0), np.repeat(scene.labels, 2))
    assert_allclose(observer.predict_proba(scene.targets[:2]), expected, atol=1e-6)


@pytest.mark.parametrize("observer", COMBINERS[:3], ids=get_test_id)
def test_duplicates_keep_calibration_with_few_prototypes(observer):
    views, labels, targets, target_labels = make_scene(10, view_count=12, target_count=30, noise=0.3)
    observer = bv.SimilarityRecognizer(observer, Procrustes(), prototypes=60)
    observer.fit(np.repeat(views, 3, 0), np.repeat(labels, 3))
    assert abs(compute_overconfidence(observer.predict_proba(targets), target_labels)[0]) < 0.12


@pytest.mark.parametrize("observer", CALIBRATED, ids=get_test_id)
def test_single_stored_view_is_calibrated(observer):
    views, labels, targets, target_labels = make_scene(10, view_count=1, target_count=30, noise=0.3)
    observer = clone(observer).fit(views, labels)
    assert abs(compute_overconfidence(observer.predict_proba(targets), target_labels)[0]) < 0.15
    assert observer.predict_proba(views + 0.1 * targets[::-30]).max(1).mean() > 0.9


@pytest.mark.parametrize("observer", COMBINERS, ids=get_test_id)
def test_order_of_stored_views_has_no_effect(rng, observer):
    stored, targets, labels, _ = make_distances()
    order, expected = rng.permutation(len(labels)), clone(observer).fit(stored, labels).predict_proba(targets)
    shuffled = clone(observer).fit(stored[np.ix_(order, order)], labels[order])
    assert_allclose(shuffled.predict_proba(targets[:, order]), expected, atol=1e-5)


@pytest.mark.parametrize("observer", [*COMBINERS, STRONG], ids=get_test_id)
def test_triangular_distances_equal_full_matrix(observer):
    stored, targets, labels, views = make_distances()
    expected = fit_distances(observer, stored, labels, views).predict_proba(targets)
    for triangle in (np.tril(stored), np.where(np.tri(len(stored)), np.nan, stored)):
        assert_allclose(fit_distances(observer, triangle, labels, views).predict_proba(targets), expected)


def test_cross_validation_of_triangular_matrix_raises():
    stored, _, labels, _ = make_distances()
    with pytest.raises(ValueError, match="triangular"):
        cross_val_score(bv.NearestNeighborObserver(), np.tril(stored), labels, cv=3, error_score="raise")


@pytest.mark.parametrize("observer", [*COMBINERS, STRONG], ids=get_test_id)
def test_distance_columns_match_by_name(tmp_path, observer):
    stored, targets, labels, views = make_distances()
    expected = fit_distances(observer, stored, labels, views).predict_proba(targets)
    names = [f"view{index}" for index in range(len(labels))]
    table, targets = pd.DataFrame(stored, names, names), pd.DataFrame(targets, columns=names)
    observer = fit_distances(observer, table.iloc[:, ::-1], pd.Series(labels, names).sort_index(), views)
    observer.save(tmp_path / "observer.bayesview")
    for fitted in (observer, bv.load(tmp_path / "observer.bayesview")):
        assert fitted.feature_names_in_.tolist() == names
        assert_allclose(fitted.predict_proba(targets.sort_index(axis=1)), expected, atol=1e-5)
        with pytest.raises(ValueError, match=r"column names.*lacks \[view3\].*also has \[other\]"):
            fitted.predict(targets.rename(columns={"view3": "other"}))


def test_incremental_and_interleaved_columns_match_by_name():
    stored, targets, labels, views = make_distances()
    names = [f"view{index}" for index in range(len(labels))]
    table, observer = pd.DataFrame(stored, names, names), clone(STRONG)
    observer.partial_fit(table.iloc[:12, :12], labels[:12], anchors=views[:12])
    observer.partial_fit(table.iloc[12:, ::-1], labels[12:])
    assert_allclose(observer.observer_.views_, views, atol=1e-9)
    actual = observer.predict_proba(pd.DataFrame(targets, columns=names).iloc[:, ::-1])
    assert_allclose(actual, observer.predict_proba(targets))
    codes = pd.DataFrame(Interleaved().fit_transform(views), names, names)
    observer = bv.InterleavedObserver(bv.AffineNeighborObserver()).fit(codes, labels)
    assert observer.score(codes.iloc[:, ::-1], labels) == 1


@pytest.mark.parametrize(
    "similarity",
    [Centred(), Euclidean(), Weighted(), Affine(), Noisy(Centred(), 0.01), Several([Procrustes(), Affine()])],
    ids=get_test_id,
)
def test_pipeline_matches_points_by_name(similarity):
    views, labels, _, _ = make_scene(point_count=5)
    ids, names = np.arange(len(views)).astype(str), ("snout", "ear", "hip", "paw", "tail")
    pipeline = make_pipeline(similarity, bv.NearestNeighborObserver())
    pipeline.fit(bv.Views(views, labels, ids, names), labels)
    assert pipeline.score(bv.Views(views[:, ::-1], labels, ids, names[::-1]), labels) == 1
    with pytest.raises(ValueError, match="wing"):
        pipeline.predict(bv.Views(views, labels, ids, (*names[1:], "wing")))


def test_prototype_limit_keeps_every_object(monkeypatch):
    views, labels, _, _ = make_scene(object_count=10)
    for observer in (bv.KernelRidgeObserver(), bv.KernelDensityObserver()):
        with pytest.raises(ValueError, match="each of the 10 objects, but prototypes=6"):
            bv.SimilarityRecognizer(observer, prototypes=6).fit(views, labels)
    observer = bv.SimilarityRecognizer(bv.LinearDiscriminantObserver(), prototypes=6).fit(views, labels)
    assert len(observer.classes_) == 10
    monkeypatch.setattr(recognizer, "_MAX_KERNEL_SIZE", 6)
    with pytest.warns(UserWarning, match="Only 10 of the 30"):
        assert len(bv.SimilarityRecognizer(bv.KernelRidgeObserver()).fit(views, labels).classes_) == 10


@pytest.mark.parametrize(
    "labels",
    [
        ["vole", np.nan, "shrew"],
        ["vole", None, "shrew"],
        ["vole", " ", "shrew"],
        pd.Series(["vole", None, "shrew"], dtype="string"),
        pd.Series([1, None, 2], dtype="Int64"),
        pd.Categorical(["vole", None, "shrew"]),
        np.ma.masked_equal([1, 0, 2], 0),
        np.array(["2020-01-01", "NaT", "2020-01-02"], "datetime64[D]"),
    ],
)
def test_missing_label_is_rejected(rng, labels):
    views = rng.normal(size=(3, 6, 2))
    for observer in (bv.LinearCombinationObserver(), CALIBRATED[0], bv.PixelObserver(1.0)):
        with pytest.raises(ValueError, match=r"missing: y\[1\]"):
            clone(observer).fit(views, labels)


@pytest.mark.parametrize("labels", [np.repeat([1.1, 1.2], 3), np.repeat([1, 2], 3).astype(object)])
def test_score_accepts_labels_that_fit_accepts(labels):
    views = make_scene(object_count=2)[0]
    observer = bv.LinearCombinationObserver().fit(views, labels)
    assert observer.score(views, labels) == 1
    assert observer.score(views, labels[[3, 1, 2, 3, 4, 5]], sample_weight=[5, 1, 1, 1, 1, 1]) == 0.5
    with pytest.raises(ValueError, match="all text or all numbers"):
        observer.score(views, labels.astype(str))


@pytest.mark.parametrize("observer_class", [bv.BayesObserver, bv.MAPObserver])
def test_object_without_data_never_wins(scene, observer_class):
    views, labels = np.concatenate([scene.views, np.nan * scene.views[:2]]), [*scene.labels, 6, 6]
    observer = observer_class(WORLD, tol=0.3).partial_fit(views, labels, classes=[7])
    novel_targets = make_scene(object_count=2, target_count=2, noise=0.3)[2]
    assert not observer.predict_proba(novel_targets)[:, 6:].any()
    assert observer.predict(novel_targets).max() < 6


def test_target_without_points_gets_no_label(scene):
    targets, names = scene.targets[:3].copy(), np.array(list("abcdef"))
    targets[0], targets[1, 1:] = np.nan, np.nan
    observer = bv.KnownShapeObserver(WORLD).fit(scene.shapes, names)
    assert observer.predict(targets).tolist() == ["", "", observer.predict(targets[2:]).item()]
    observer = bv.BayesObserver(WORLD).fit(scene.views, scene.labels)
    assert pd.isna(observer.predict(targets)).tolist() == [True, True, False]
    assert observer.score(targets[:2], [0, 0]) == 0
    for observer in (bv.GRBFObserver(), clone(CALIBRATED[0])):
        assert observer.fit(scene.views, names[scene.labels]).predict(np.zeros((1, 8, 2))).tolist() == [""]


@pytest.mark.parametrize(
    "observer",
    [bv.AffineNeighborObserver(), bv.AffineIdealObserver(WORLD), bv.TemplateObserver(WORLD)],
    ids=get_test_id,
)
def test_memory_is_linear_in_point_count(observer):
    views, labels, targets, _ = make_scene(object_count=3, point_count=2000)
    assert measure_peak_bytes(lambda: clone(observer).fit(views, labels).predict(targets)) < 20 * views.nbytes
