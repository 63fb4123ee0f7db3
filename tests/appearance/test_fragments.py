"""Selection of informative fragments."""

import numpy as np
from sklearn.metrics import mutual_info_score

from bayesview.appearance import Fragments
from bayesview.appearance.fragments import _compute_mutual_information, _select_max_min


def test_mutual_information_matches_scikit_learn(rng):
    is_present, membership = rng.random((50, 3)) < 0.4, rng.random((2, 50)) < 0.3
    expected = [[mutual_info_score(row, column) / np.log(2) for column in is_present.T] for row in membership]
    actual = _compute_mutual_information([is_present, ~is_present], membership)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_max_min_selection_skips_redundant_fragment():
    is_member = np.arange(12) < 6
    best, complementary = np.arange(12) < 4, np.isin(np.arange(12), (4, 5))
    assert _select_max_min(np.column_stack([best, best, complementary]), is_member[None], 2).tolist() == [
        0,
        2,
    ]


def test_intermediate_fragment_size_is_most_informative(rng):
    """Both classes share the same small features, and each has one part at a random position in clutter."""
    parts = [np.kron(rng.random((4, 4)) < 0.5, np.ones((10, 10))) for _ in range(2)]
    images = np.kron(rng.random((40, 13, 13)) < 0.5, np.ones((10, 10)))[:, :128, :128]
    for index, (image, (top, left)) in enumerate(zip(images, rng.integers(88, size=(40, 2)), strict=True)):
        image[top : top + 40, left : left + 40] = parts[index % 2]
    small, intermediate, large = (
        Fragments(2, sizes=(size,)).fit(images, np.arange(40) % 2).information_.max()
        for size in (0.12, 0.3, 0.9)
    )
    assert intermediate > 1.5 * max(small, large)
