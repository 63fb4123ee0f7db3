"""Theorem 1 with anchors, and Theorem 2: the observers that recover views from similarities."""

import tracemalloc

import numpy as np
import pytest
from scipy.linalg import null_space
from scipy.special import logsumexp
from sklearn.model_selection import cross_val_score

import bayesview as bv
from bayesview.geometry.points import center_points
from bayesview.similarity import Interleaved


def fit_anchored(observer, views, labels, anchors=None):
    """Fit a `Strong2DObserver` to the distances between `views`. By default every view is an anchor."""
    anchors = views if anchors is None else anchors
    return bv.Strong2DObserver(observer).fit(bv.distances(views, views), labels, anchors=anchors)


def select_anchors(views, count):
    """Return `views` with NaN in all but the first `count`."""
    return np.where(np.arange(len(views))[:, None, None] < count, views, np.nan)


def replace_entries(matrix, index, value):
    matrix = matrix.copy()
    matrix[index] = value
    return matrix


@pytest.fixture(scope="module")
def translated_scene(world):
    """A scene of 10 objects, with a random translation of each view and target."""
    scene, rng = world.simulate(10, num_targets=1, random_state=2), np.random.default_rng(0)
    views, targets = (
        points + rng.standard_normal((len(points), 1, 2)) for points in (scene.views, scene.targets)
    )
    return scene._replace(views=views, targets=targets)


@pytest.mark.parametrize(
    ("scale", "anchor_count"),
    [
        (1, 17),
        (1e-6, 30),
        pytest.param(1, 30, marks=pytest.mark.slow),
        pytest.param(1e-6, 17, marks=pytest.mark.slow),
    ],
)
def test_theorem_1_anchored_probabilities_equal_bayes(translated_scene, scale, anchor_count):
    bayes = bv.BayesObserver(bv.World(0.3 * scale, scale))
    views, targets = scale * translated_scene.views, scale * translated_scene.targets
    labels = translated_scene.labels
    observer = fit_anchored(bayes, views, labels, select_anchors(views, anchor_count))
    actual = observer.predict_proba(bv.distances(targets, views))
    np.testing.assert_allclose(actual, bayes.fit(views, labels).predict_proba(targets), atol=1e-6)


def test_centered_views_need_two_fewer_anchors_and_accept_translated_targets(translated_scene, world):
    views, labels, targets = (
        center_points(translated_scene.views),
        translated_scene.labels,
        translated_scene.targets,
    )
    observer = bv.MAPObserver(world)
    anchored = fit_anchored(observer, views, labels, select_anchors(views, 15))
    actual = anchored.log_likelihood(bv.distances(targets, views))
    np.testing.assert_allclose(actual, observer.fit(views, labels).log_likelihood(targets), atol=1e-4)
    with pytest.raises(ValueError, match="known in 15 affinely independent views; one is known in 14"):
        fit_anchored(observer, views, labels, select_anchors(views, 14))


def test_anchors_may_cover_different_points_in_different_views(rng, translated_scene, world):
    views = translated_scene.views
    anchors = np.where(rng.random((30, 8, 1)) < 0.15, np.nan, views)
    recovered = fit_anchored(bv.MAPObserver(world), views, translated_scene.labels, anchors).observer_.views_
    np.testing.assert_allclose(recovered, views, atol=1e-9)


def test_2k_views_cannot_distinguish_target_from_its_reflection(translated_scene, world):
    views, labels, target = (
        translated_scene.views[:16],
        translated_scene.labels[:16],
        translated_scene.targets[:1],
    )
    normal = null_space((views[1:] - views[0]).reshape(15, -1)).reshape(8, 2)
    reflection = target - 2 * ((target - views[0]) * normal).sum() * normal
    assert np.abs(reflection - target).max() > 0.1
    np.testing.assert_allclose(bv.distances(reflection, views), bv.distances(target, views))
    terms = bv.MAPObserver(world).fit(views, labels).log_likelihood([target[0], reflection[0]])
    actual = fit_anchored(bv.MAPObserver(world), views, labels).log_likelihood(bv.distances(target, views))
    np.testing.assert_allclose(actual[0], logsumexp(terms, 0) - np.log(2), atol=1e-3)


@pytest.mark.parametrize("perturbation", ["rounded", "noisy"])
def test_perturbed_distances_are_fitted_and_misfit_is_reported(rng, world, perturbation):
    scene = world.simulate(40, num_targets=1)

    def measure_distances(views):
        exact = bv.distances(views, scene.views)
        if perturbation == "rounded":
            return np.round(exact, 1)
        return np.abs(exact + 0.029 * rng.standard_normal(exact.shape))

    observer = bv.Strong2DObserver(bv.MAPObserver(world)).fit(
        measure_distances(scene.views), scene.labels, anchors=scene.views
    )
    assert observer.misfit_ == pytest.approx(0.029, rel=0.2)
    assert (observer.observer_.views_ - scene.views).std() < 0.03
    expected = bv.MAPObserver(world).fit(scene.views, scene.labels).predict(scene.targets)
    assert (observer.predict(measure_distances(scene.targets)) == expected).mean() >= 0.9


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda matrix: np.exp(-matrix), "Are these similarities"),
        (lambda matrix: -matrix, "cannot be negative"),
        (lambda matrix: matrix[:, 1:], "square matrix"),
        (lambda matrix: matrix**2, "squared, or not Euclidean"),
        (lambda matrix: matrix + np.triu(matrix), "not symmetric"),
        (
            lambda matrix: replace_entries(matrix, ([3, 7], [7, 3]), 40),
            "no views have these Euclidean distances",
        ),
        (lambda matrix: replace_entries(matrix, (3, 7), np.nan), "NaN or infinite"),
        (lambda matrix: 1.1 * matrix, "anchors contradict the distances"),
        (lambda matrix: matrix[::-1, ::-1], "anchors contradict the distances"),
    ],
)
def test_invalid_distance_matrix_raises(translated_scene, corrupt, message):
    views = translated_scene.views
    with pytest.raises(ValueError, match=message):
        bv.Strong2DObserver().fit(corrupt(bv.distances(views, views)), translated_scene.labels, anchors=views)


def test_invalid_target_distances_raise(translated_scene, world):
    observer = fit_anchored(bv.MAPObserver(world), translated_scene.views, translated_scene.labels)
    distances = bv.distances(translated_scene.targets, translated_scene.views)
    for invalid, message in (
        (translated_scene.targets, "one column for each"),
        (distances / 10, "cannot be a view's"),
        (distances * 10, "cannot be a view's"),
    ):
        with pytest.raises(ValueError, match=message):
            observer.predict(invalid)


def test_cross_validation_slices_both_axes(world):
    scene = bv.World(0.05, 1.0).simulate(8, num_views=4, num_targets=0)
    observer = bv.Strong2DObserver(bv.MAPObserver(world)).set_params(observer__world__noise=0.05)
    scores = cross_val_score(
        observer, bv.distances(scene.views, scene.views), scene.labels, cv=4, params={"anchors": scene.views}
    )
    assert scores.min() == 1


@pytest.mark.slow
def test_incremental_fit_matches_bayes_after_each_view(translated_scene, world):
    order = np.arange(30).reshape(10, 3).T.ravel()[:24]
    views, labels, targets = (
        translated_scene.views[order],
        translated_scene.labels[order],
        translated_scene.targets[:2],
    )
    bayes, strong = bv.BayesObserver(world), bv.Strong2DObserver(bv.BayesObserver(world))
    for count, row in enumerate(bv.distances(views, views), 1):
        latest = slice(count - 1, count)
        bayes.partial_fit(views[latest], labels[latest], classes=range(10))
        anchors = views[latest] if count <= 17 else None
        # Alternate between rows with and without the new view's distance from itself.
        column_count = max(count - count % 2, 1)
        strong.partial_fit(row[None, :column_count], labels[latest], classes=range(10), anchors=anchors)
        if count >= 17:
            actual = strong.predict_proba(bv.distances(targets, views[:count]))
            np.testing.assert_allclose(actual, bayes.predict_proba(targets), atol=1e-6)


def test_partial_fit_accepts_anchors_in_any_batch(translated_scene):
    views, labels = translated_scene.views, translated_scene.labels % 2
    distances, observer = bv.distances(views, views), bv.Strong2DObserver(bv.AffineNeighborObserver())
    for start, stop, is_anchored in ((0, 6, False), (6, 15, True), (15, 24, True), (24, 30, False)):
        anchors = views[start:stop] if is_anchored else None
        observer.partial_fit(
            distances[start:stop, :stop], labels[start:stop], classes=[0, 1], anchors=anchors
        )
    np.testing.assert_allclose(observer.observer_.views_, views, atol=1e-9)


@pytest.mark.parametrize("count", [4000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_memory_beyond_distance_matrix_is_linear_in_view_count(count):
    scene = bv.World(0.1, 1.0).simulate(count // 4, num_views=4, num_targets=0)
    distances = bv.distances(scene.views, scene.views)
    observer = bv.Strong2DObserver(bv.LinearCombinationObserver())
    tracemalloc.start()
    observer.fit(distances, scene.labels % 20, anchors=select_anchors(scene.views, 40))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30e6 + 3000 * count
    observer.partial_fit(distances[:1], [0])
    np.testing.assert_allclose(observer.observer_.views_, scene.views[[*range(count), 0]], atol=1e-8)


def test_theorem_2_one_stored_object_suffices(scene, world):
    views, labels = scene.views[:3], [0] * 3
    similarity = Interleaved().fit(views)
    observer = bv.InterleavedObserver(bv.BayesObserver(world)).fit(similarity.transform(views), labels)
    expected = bv.BayesObserver(world).fit(views, labels).log_likelihood(scene.targets)
    np.testing.assert_array_equal(observer.log_likelihood(similarity.transform(scene.targets)), expected)
    with pytest.raises(ValueError, match="a float cannot hold them"):
        observer.predict(bv.distances(scene.targets, views))
    with pytest.raises(ValueError, match="not in their order"):
        observer.predict(similarity.transform(scene.targets)[:, ::-1])
