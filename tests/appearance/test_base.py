"""The contract that every image similarity meets, and the invariances of those that pool features."""

from functools import partial

import numpy as np
import pytest
from synthetic_images import composite_image, render_can, render_turntable

import bayesview as bv
from bayesview import appearance
from bayesview.observers.catalogue import IMAGE_SIMILARITIES, make_observer

STORED, LABELS = render_turntable(4, (0, 16, 32))
FRONT_VIEWS = [render_can(seed) for seed in range(8)]
PIXEL_SIMILARITIES = [
    name for name in IMAGE_SIMILARITIES if name not in ("embedding", "many-to-many", "random-description")
]


def count_correct(similarity, transform):
    """Return how many of `FRONT_VIEWS` are nearest to their own original after `transform`."""
    distances = similarity.fit(FRONT_VIEWS, np.arange(8)).transform(list(map(transform, FRONT_VIEWS)))
    return (distances.argmin(1) == np.arange(8)).sum()


@pytest.mark.parametrize("name", PIXEL_SIMILARITIES)
def test_observer_with_each_similarity_predicts_and_round_trips(name, tmp_path):
    observer = make_observer("kernel-density", bv.World(), True, similarity=name).fit(STORED, LABELS)
    targets = [*(render_can(seed, 2) for seed in range(4)), np.full((30, 50), 0.5), STORED[1][:1, :, 0]]
    probabilities = observer.predict_proba(targets)
    assert probabilities[:4].argmax(1).tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(probabilities[4], 0.25)
    observer.save(tmp_path / "observer")
    loaded = bv.load(tmp_path / "observer")
    np.testing.assert_allclose(loaded.predict_proba(targets), probabilities, atol=1e-6)


@pytest.mark.parametrize("cls", [appearance.Seemore, appearance.ReceptiveFields, appearance.HMAX])
def test_pooled_features_are_translation_invariant(cls):
    translate = partial(np.roll, shift=(12, -12), axis=(0, 1))
    assert count_correct(cls(), translate) == 8 > count_correct(appearance.Correlation(), translate) + 3


def test_seemore_is_rotation_invariant():
    assert count_correct(appearance.Seemore(), np.rot90) == 8


def test_hmax_tolerates_scaling():
    shrink = partial(composite_image, np.zeros((128, 128, 3), np.uint8), center=(64, 64), scale=0.71)
    assert count_correct(appearance.HMAX(), shrink) >= 6 > count_correct(appearance.Correlation(), shrink) + 2
