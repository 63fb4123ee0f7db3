"""Object detection with SIFT keypoints."""

import cv2
import numpy as np
import pytest
from synthetic_images import composite_image, render_can, render_texture, render_turntable

from bayesview.appearance import Sift


def test_detect_localizes_occluded_objects_in_clutter():
    sift, clutter = Sift().fit(*render_turntable(4, (0, 16, 32))), render_texture(99, 240, 360, 300)
    scene = composite_image(clutter, render_can(1, 8), (90, 120), 30, 1.2)
    scene = composite_image(scene, render_can(3, 24), (260, 110), -100, 0.9)
    scene[100:115] = clutter[100:115]
    detections = {detection.label: detection for detection in sift.detect(scene)}
    assert sorted(detections) == [1, 3]
    for label, center, scale in ((1, (90, 120), 1.2), (3, (260, 110), 0.9)):
        np.testing.assert_allclose(detections[label].centre, center, atol=10)
        radius = np.linalg.norm(detections[label].outline - detections[label].centre, axis=1).max()
        assert radius == pytest.approx(68 * scale, rel=0.15)
    assert sift.detect(clutter) == sift.detect(np.zeros((128, 128, 3), np.uint8)) == []


def test_sift_preserves_opencv_random_state(rng):
    images = np.kron(rng.random((2, 8, 8)), np.ones((8, 8)))
    similarity, samples = Sift().fit(images), []
    for seed in (1, 2):
        cv2.setRNGSeed(seed)
        similarity.transform(images)
        samples.append(cv2.randu(np.zeros(4), 0, 1))
    assert not np.array_equal(*samples)
