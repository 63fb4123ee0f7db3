from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import bayesview as bv


@pytest.fixture
def shapes(rng):
    """Twenty rotated shapes with a variance of 1 about their mean."""
    return (rng.normal(0, 30, (8, 3)) + rng.normal(size=(20, 8, 3))) @ Rotation.random(
        20, rng=rng
    ).as_matrix()


@pytest.mark.parametrize("index", [0, 13])
@pytest.mark.parametrize("fault", ["metres", "micrometres", "placeholder", "origin", "swap"])
def test_odd_specimen_is_left_out_of_the_prior(shapes, fault, index):
    expected = bv.ShapePrior.from_shapes(np.delete(shapes, index, 0))
    if fault in ("metres", "micrometres"):
        shapes[index] *= 1e-3 if fault == "metres" else 1e3
    elif fault == "swap":
        shapes[index, :2] = shapes[index, [1, 0]]
    else:
        shapes[index, 2] = 9999 if fault == "placeholder" else 0
    with pytest.warns(UserWarning, match=rf"\[{index}\] are outliers"):
        assert bv.ShapePrior.from_shapes(shapes) == expected
    assert expected.spread**2 < 1.5


def test_mixed_units_are_rejected_but_subpopulations_are_kept(shapes):
    assert bv.ShapePrior.from_shapes(shapes * np.repeat([1, 2], [15, 5])[:, None, None]).spread > 5
    with pytest.raises(ValueError, match="one unit"):
        bv.ShapePrior.from_shapes(shapes * np.repeat([1, 1000], 10)[:, None, None])


@pytest.mark.slow
def test_prior_matches_stored_points_by_name(shapes):
    names, order = tuple("abcdefgh"), [3, 1, 0, 2, 7, 6, 4, 5]
    prior = bv.ShapePrior.from_shapes(bv.Views(shapes, None, np.arange(20), names))
    world = bv.World(0.3, 1.0, shape_prior=prior, point_noise=np.linspace(0.5, 2, 8))
    views = bv.Views(shapes[:2, :, :2], np.arange(2), np.arange(2), names)
    expected = bv.BayesObserver(world).fit(views).log_evidence_
    observer = bv.BayesObserver(world).fit(views.reorder_points([names[index] for index in order]))
    np.testing.assert_allclose(observer.log_evidence_, expected, atol=0.25)
    assert observer.world_.shape_prior.points == observer.points_
    with pytest.raises(ValueError, match=r"lacks the points \['z'\]"):
        observer.fit(replace(views, points=(*names[1:], "z")))
