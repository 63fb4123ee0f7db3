import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform

from bayesview.world.stimuli import Stimuli


def sample_shapes(rng, kind, **settings):
    return Stimuli.from_spec({"kind": kind, **settings}, "stimuli").sample_shapes(rng, 2000)


@pytest.mark.parametrize(
    ("kind", "variance"),
    [("paperclips", 1), ("balls", 1), ("irregular", 1), ("symmetric", 5 / 6), ("v-shaped", 1.3)],
)
def test_wires_have_equal_segments_and_the_expected_variance(rng, kind, variance):
    shapes = sample_shapes(rng, kind)
    assert np.ptp(np.linalg.norm(np.diff(shapes, axis=1), axis=-1)) < 1e-9
    assert shapes.var(1, ddof=1).mean(0) == pytest.approx([variance] * 3, rel=0.1)


def test_paperclip_joint_angles_are_between_45_and_135_degrees(rng):
    segments = np.diff(sample_shapes(rng, "paperclips"), axis=1)
    cosines = (segments[:, 1:] * segments[:, :-1]).sum(-1) / (segments[:, 1:] ** 2).sum(-1)
    assert np.abs(cosines).max() <= np.sqrt(0.5)


@pytest.mark.parametrize(("kind", "rank"), [("symmetric", 3), ("v-shaped", 2)])
def test_symmetric_wires_are_congruent_to_their_reversal(rng, kind, rank):
    shape = sample_shapes(rng, kind, points=7)[0]
    np.testing.assert_allclose(squareform(pdist(shape)), squareform(pdist(shape[::-1])), atol=1e-9)
    assert np.linalg.matrix_rank(shape, tol=1e-9) == rank
