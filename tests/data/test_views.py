import numpy as np
import pytest

import bayesview as bv
from bayesview.data.views import extract_coordinates, get_point_names


@pytest.fixture
def coords(rng):
    return rng.standard_normal((3, 11, 2))


def test_absent_named_points_are_nan_only_if_allowed(coords):
    views = bv.Views(coords[:, :3], None, np.array(list("uvw")), ("c", "a", "b"))
    reordered = extract_coordinates(views, "targets", ("a", "b", "c", "d"), allow_missing=True)
    np.testing.assert_array_equal(reordered[:, :3], coords[:, [1, 2, 0]])
    assert np.isnan(reordered[:, 3]).all()
    with pytest.raises(
        ValueError, match=r"View 'u' is missing point 'd'.*every point; BayesObserver does not"
    ):
        extract_coordinates(views, "targets", ("a", "b", "c", "d"))
    with pytest.raises(ValueError, match=r"also have \['c'\]"):
        extract_coordinates(views, "targets", ("a", "b", "d"), allow_missing=True)


def test_nan_coordinate_masks_its_point_without_modifying_input(coords):
    coords[1, 4, 0] = np.nan
    masked = extract_coordinates(coords, "views", allow_missing=True)
    assert np.argwhere(np.isnan(masked)).tolist() == [[1, 4, 0], [1, 4, 1]]
    assert np.isnan(coords).sum() == 1
    with pytest.raises(ValueError, match=r"views\[1\] has a missing .* point 4.*BayesObserver"):
        extract_coordinates(coords, "views")


def test_unnamed_points_are_matched_by_index(coords):
    views = bv.Views(coords[:, :3], None, np.arange(3), ("1", "2", "3"), named=False)
    assert get_point_names(views) is get_point_names(coords) is None
    assert get_point_names(views[:2]) is None
    np.testing.assert_array_equal(extract_coordinates(views, "targets", ("3", "2", "1")), coords[:, :3])
    with pytest.raises(ValueError, match="have 3 points, but the stored objects have 4"):
        extract_coordinates(views, "targets", ("1", "2", "3", "4"), allow_missing=True)


@pytest.fixture
def labeled_views(scene):
    return bv.Views(scene.views, scene.labels.astype(str), np.arange(18), tuple("abcdefgh"))


def test_repr_summarizes_labels_points_and_missing_fraction(labeled_views):
    assert repr(labeled_views[:4]) == "Views(4 of 0, 1; points a, b, c, d, e, f, g, h; 0% missing)"


def test_fit_and_score_use_labels_of_record(labeled_views):
    assert bv.AffineNeighborObserver().fit(labeled_views).score(labeled_views) == 1
