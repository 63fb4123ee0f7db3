import numpy as np
import pytest

import bayesview as bv
from bayesview.world.layouts import Layout


@pytest.mark.parametrize(
    ("table", "expected_direction"),
    [
        ({"kind": "inter-extra-ortho", "condition": "inter", "angle": 30}, [0.5, 0, 0.866]),
        ({"kind": "inter-extra-ortho", "condition": "extra", "angle": 30}, [-0.5, 0, 0.866]),
        ({"kind": "inter-extra-ortho", "condition": "ortho", "angle": 30}, [0, 0.5, 0.866]),
        ({"kind": "axis", "axis": "x", "targets": [90]}, [0, 1, 0]),
        ({"kind": "angles", "targets": [[90, 0, 45]]}, [-1, 0, 0]),
    ],
)
def test_targets_have_the_viewing_direction_of_the_layout(table, expected_direction):
    _, condition = next(bv.Study({"noise": 1e-9}, stimuli="irregular", views=table).iter_conditions())
    scene = condition.sample_trials(0).scene
    np.testing.assert_allclose(np.cross(*scene.target_cameras[0]), expected_direction, atol=1e-3)
    np.testing.assert_allclose(
        scene.targets, scene.shapes[scene.target_labels] @ scene.target_cameras.mT, atol=1e-7
    )


def test_inter_target_at_75_degrees_is_the_center_of_the_second_sweep(rng):
    layout = Layout.from_spec({"kind": "inter-extra-ortho", "angle": 75, "frames": 3}, "views")
    cameras = layout.sample_cameras(rng, 1, 1)[0]
    np.testing.assert_allclose(cameras[-1], cameras[4], atol=1e-12)
