"""Image similarities applied to landmark views."""

import numpy as np

import bayesview as bv
from bayesview.appearance import Correlation, Rendered


def test_study_renders_landmarks_for_image_similarities():
    observers = [{"kind": "kernel-ridge", "similarity": ["jets", "correlation"]}]
    study = bv.Study(
        bv.World(0.05, 1.0), observers, views={"stored": 3}, task={"objects": 3, "targets": 4}, trials=12
    )
    assert np.isfinite(study.run().table["log_loss"]).all()


def test_distance_is_invariant_to_point_order_and_translation(scene):
    distances = Rendered(Correlation()).fit(scene.views).transform(scene.views[:, ::-1] + 5)
    assert np.diag(distances).max() < 1e-3 < 0.1 < distances[~np.eye(18, dtype=bool)].min()
