"""scikit-learn's contracts: tags, parameters, `n_features_in_`, metadata routing and the estimator checks."""

import pickle
from dataclasses import asdict

import joblib
import numpy as np
import pytest
from helpers import make_scene
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks, get_tags

import bayesview as bv
from bayesview.observers.catalogue import IMAGE_SIMILARITIES
from bayesview.similarity import Affine, Centred, Euclidean, Noisy, Procrustes, Several

WORLD = bv.World(0.3, 1.0)
COMBINERS = [
    bv.NearestNeighborObserver(),
    bv.KernelDensityObserver(),
    bv.LinearDiscriminantObserver(),
    bv.KernelRidgeObserver(),
    bv.NetworkObserver(hidden=(8,)),
]
VIEW_OBSERVERS = [
    bv.BayesObserver(WORLD),
    bv.MAPObserver(WORLD),
    bv.GRBFObserver(),
    bv.LinearCombinationObserver(),
    bv.AffineNeighborObserver(),
    bv.TemplateObserver(WORLD),
    bv.AffineIdealObserver(WORLD),
    bv.PixelObserver(1.0),
    bv.SimilarityRecognizer(bv.KernelRidgeObserver()),
]
SIMILARITIES = [Euclidean(), Affine(), Several([Centred(), Procrustes()]), Noisy(Centred(), 0.1)]
OTHER_ESTIMATORS = [
    bv.ErrorBarObserver(),
    bv.KnownShapeObserver(),
    bv.Strong2DObserver(),
    bv.InterleavedObserver(),
    bv.appearance.TrainRecognizer(),
    *(factory() for factory in IMAGE_SIMILARITIES.values()),
]
INAPPLICABLE_CHECKS = {"check_classifiers_regression_target": "Specimen numbers such as 1.1 are labels."}
# The other checks fit random tables (n, features). Those are not views or images, and their distances have
# no frame for `Strong2DObserver`. `test_estimator_of_views_keeps_the_fit_contract` repeats them on views.
CHECKS_WITHOUT_DATA = [
    "check_estimator_cloneable",
    "check_estimator_repr",
    "check_valid_tag_types",
    "check_no_attributes_set_in_init",
    "check_do_not_raise_errors_in_init_or_set_params",
    "check_mixin_order",
    "check_get_params_invariance",
    "check_set_params",
]


def get_class_name(value):
    return type(value).__name__


@pytest.mark.parametrize(
    "observer",
    [*COMBINERS[:-1], pytest.param(bv.NetworkObserver(), marks=pytest.mark.slow)],
    ids=get_class_name,
)
def test_combiner_passes_estimator_checks(observer):
    estimator_checks.check_estimator(observer, expected_failed_checks=INAPPLICABLE_CHECKS, on_skip=None)


@pytest.mark.parametrize("estimator", VIEW_OBSERVERS + SIMILARITIES + OTHER_ESTIMATORS, ids=get_class_name)
def test_estimator_passes_checks_without_data(estimator):
    for name in CHECKS_WITHOUT_DATA:
        getattr(estimator_checks, name)(get_class_name(estimator), clone(estimator))


@pytest.mark.parametrize("estimator", VIEW_OBSERVERS + SIMILARITIES, ids=get_class_name)
def test_estimator_of_views_keeps_the_fit_contract(scene, estimator):
    estimator, views = clone(estimator), np.asfortranarray(scene.views)
    views.flags.writeable = False
    method_name = "transform" if hasattr(estimator, "transform") else "predict_proba"
    with pytest.raises(NotFittedError):
        getattr(estimator, method_name)(scene.targets)
    assert not hasattr(estimator, "n_features_in_")
    parameters = joblib.hash(estimator.get_params())
    assert estimator.fit(views, scene.labels) is estimator
    assert (estimator.n_features_in_, joblib.hash(estimator.get_params())) == (8, parameters)
    attributes, expected = dict(vars(estimator)), getattr(estimator, method_name)(scene.targets[:4])
    assert vars(estimator).keys() == attributes.keys()
    for other in (pickle.loads(pickle.dumps(estimator)), estimator.fit(views.tolist(), list(scene.labels))):
        np.testing.assert_allclose(
            getattr(other, method_name)(scene.targets[[3, 0]]), expected[[3, 0]], atol=1e-6
        )


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (bv.BayesObserver(), {"three_d_array", "allow_nan"}),
        (bv.MAPObserver(), {"three_d_array", "allow_nan"}),
        (bv.ErrorBarObserver(), {"three_d_array", "allow_nan"}),
        (bv.KnownShapeObserver(), {"three_d_array", "allow_nan"}),
        (bv.GRBFObserver(), {"three_d_array"}),
        (bv.image_recognizer(), {"three_d_array"}),
        (Procrustes(), {"three_d_array"}),
        (bv.appearance.Embedded(), {"two_d_array"}),
        (bv.Strong2DObserver(), {"two_d_array", "pairwise", "positive_only"}),
        (bv.KernelRidgeObserver(), {"two_d_array", "three_d_array", "pairwise", "positive_only"}),
    ],
    ids=get_class_name,
)
def test_input_tags(estimator, expected):
    assert {name for name, value in asdict(get_tags(estimator).input_tags).items() if value} == expected


def test_set_params_changes_only_the_named_setting():
    assert bv.BayesObserver().set_params(world__noise=0.1).world == bv.World.learned(noise=0.1)
    assert bv.TemplateObserver().set_params(world__noise=0.1).world == bv.World(noise=0.1)
    assert bv.MAPObserver(WORLD).set_params(world__noise=0.1).world == bv.World(0.1, 1.0)
    assert bv.Strong2DObserver().set_params(observer__tol=0.5).observer.tol == 0.5


@pytest.mark.parametrize("random_state", [None, np.random.RandomState(0)], ids=["none", "instance"])
def test_noisy_accepts_sklearn_random_state(tmp_path, scene, random_state):
    similarity = Noisy(Centred(), 0.1, random_state=random_state)
    observer = bv.SimilarityRecognizer(bv.NearestNeighborObserver(), similarity).fit(
        scene.views, scene.labels
    )
    observer.save(tmp_path / "observer.bayesview")
    actual = bv.load(tmp_path / "observer.bayesview").predict_proba(scene.targets)
    np.testing.assert_array_equal(actual, observer.predict_proba(scene.targets))


def test_groups_are_routed_to_fit():
    views, labels, _, _ = make_scene(view_count=8)
    groups = np.arange(len(views)) // 2
    with config_context(enable_metadata_routing=True):
        ridge = bv.KernelRidgeObserver().set_fit_request(groups=True)
        recognizer = bv.SimilarityRecognizer(bv.KernelRidgeObserver()).set_fit_request(groups=True)
        for estimator in (make_pipeline(Centred(), ridge), recognizer):
            options = {"params": {"groups": groups}, "return_estimator": True, "return_indices": True}
            result = cross_validate(estimator, views, labels, cv=GroupKFold(2), **options)
            rows = result["indices"]["train"][0]
            expected = clone(recognizer).fit(views[rows], labels[rows], groups[rows]).predict_proba(views)
            np.testing.assert_allclose(result["estimator"][0].predict_proba(views), expected)


def test_groups_are_routed_to_bayes_prediction(scene):
    """Each object's targets are one track."""
    views, labels = np.concatenate([scene.views, scene.targets]), np.r_[scene.labels, scene.target_labels]
    groups, rows = np.r_[np.arange(18), 18 + scene.target_labels], np.split(np.arange(30), [18])
    with config_context(enable_metadata_routing=True):
        observer = bv.BayesObserver(WORLD, tol=0.2).set_fit_request(groups=True)
        observer.set_predict_proba_request(groups=True).set_score_request(groups=True)
        result = cross_validate(
            observer, views, labels, cv=[rows], params={"groups": groups}, return_estimator=True
        )
        pipeline = make_pipeline(FunctionTransformer(), observer).fit(
            scene.views, scene.labels, groups=groups[:18]
        )
        probabilities = pipeline.predict_proba(scene.targets, groups=groups[18:])
    np.testing.assert_array_equal(probabilities[::2], probabilities[1::2])
    np.testing.assert_allclose(
        result["estimator"][0].predict_proba(scene.targets, groups=groups[18:]), probabilities
    )
    assert result["test_score"] == (probabilities.argmax(1) == scene.target_labels).mean()
