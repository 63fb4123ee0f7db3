"""Point correspondences between two views."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation

from bayesview.structure import describe_landmarks, match_landmarks


def test_correspondences_are_recovered_after_3d_rotation(rng):
    accuracies = []
    for _ in range(8):
        shape, order = rng.normal(size=(24, 3)) * [1, 1, 0.5], rng.permutation(24)
        rotation = Rotation.from_euler("yz", [20, rng.uniform(0, 360)], degrees=True)
        second = 300 * (rotation.apply(shape)[order, :2] + 0.01 * rng.normal(size=(24, 2))) + 1000
        second[:2] = np.nan
        mapping = match_landmarks(shape[:, :2], second).mapping
        assert min(mapping.values()) >= 2
        accuracies.append(sum(order[target] == source for source, target in mapping.items()) / 22)
    assert np.mean(accuracies) > 0.9


@pytest.mark.parametrize("points", [np.zeros((9, 2)), np.arange(18.0).reshape(9, 2), np.eye(3, 2)])
def test_degenerate_landmarks_are_matched(points):
    assert len(describe_landmarks(points)) == len(points)
    assert len(match_landmarks(points, points, budget=5).mapping) == len(points)


def test_nearby_outlier_is_paired_and_distant_outlier_is_not(rng):
    points = rng.standard_normal((20, 2))
    points[0] = 2.5, 0
    for shift, expected in ((0.4, 0), (-5, None)):
        second = points + 0.005 * rng.standard_normal((20, 2))
        second[0, 0] += shift
        mapping = match_landmarks(points, second).mapping
        assert [mapping.get(index) for index in range(20)] == [expected, *range(1, 20)]


def test_too_many_points_raise():
    with pytest.raises(ValueError, match="500 points"):
        describe_landmarks(np.zeros((500, 2)))


@pytest.mark.slow
@pytest.mark.usefixtures("data")
def test_accuracy_on_cmu_is_at_least_that_of_rrwm():
    pytest.importorskip("pygmtools")
    from structure_landmarks import run_trials

    accuracy = pd.DataFrame(run_trials(2)).pivot_table("accuracy", "removed", "method")
    assert (accuracy["match_landmarks"] >= accuracy.filter(like="RRWM").max(axis=1)).all()
