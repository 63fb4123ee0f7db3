"""Gabor jets, elastic graphs and bunch graphs."""

import numpy as np
from synthetic_images import render_can, render_texture

from bayesview.appearance import BunchGraph, ElasticGraph, Jets
from bayesview.appearance.jets import compute_jet_magnitudes

IMAGES = [render_can(seed) for seed in range(8)]


def test_jets_are_tuned_to_orientation_and_frequency():
    grating = 0.5 + 0.4 * np.cos(np.pi / 4 * np.arange(64, dtype=np.float32)) * np.ones((64, 1), np.float32)
    assert compute_jet_magnitudes(grating)[8, 8].argmax() == 2 * 8
    assert compute_jet_magnitudes(grating.T.copy())[8, 8].argmax() == 2 * 8 + 4


def test_elastic_graph_compensates_for_shear():
    sheared = np.concatenate([np.roll(IMAGES[0][:64], 8, 1), np.roll(IMAGES[0][64:], -8, 1)])
    rigid, elastic = (cls().fit(IMAGES).transform([sheared])[0] for cls in (Jets, ElasticGraph))
    assert elastic[0] / rigid[0] < 0.7 < (elastic[1:] / rigid[1:]).min()


def test_bunch_graph_localizes_composite_of_stored_images():
    composite = np.roll(np.concatenate([IMAGES[0][:64], IMAGES[1][64:]]), 8, 1)
    (nodes,), (score,) = BunchGraph().fit(IMAGES[:2]).match([composite])
    np.testing.assert_allclose(nodes.mean(0), (0.5 + 8 / 128, 0.5), atol=0.01)
    assert score > 0.02 + max(BunchGraph().fit([image]).match([composite])[1][0] for image in IMAGES[:2])


def test_bunch_graph_phase_resolves_shift_below_stride():
    image = render_texture(3, 128, 128, 150)
    (original, shifted), _ = BunchGraph().fit([image]).match([image, np.roll(image, (2, -2), (0, 1))])
    np.testing.assert_allclose(np.median(shifted - original, 0), (-2 / 128, 2 / 128))
