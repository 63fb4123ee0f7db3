import numpy as np
import pytest

import bayesview as bv
from bayesview.studies import log_posterior


def test_log_posterior_is_exact_when_the_true_object_is_pruned():
    world = bv.World(0.05, 1.0)
    scene = world.simulate(3, num_targets=1)
    observer, wrong_labels = bv.BayesObserver(world).fit(scene.views, scene.labels), np.array([1, 2, 0])
    assert (observer.predict_proba(scene.targets)[range(3), wrong_labels] == 0).all()
    np.testing.assert_array_equal(
        log_posterior(observer, scene.targets, wrong_labels), observer.predict_log_proba(scene.targets)
    )


@pytest.mark.parametrize("distractors", ["stored", "new"])
def test_ideal_observer_is_calibrated_on_same_different(distractors):
    task = {"kind": "same-different", "objects": 3, "targets": 10, "distractors": distractors}
    row = bv.Study({"noise": 0.9}, ["known-shape"], task, {"points": 4}, trials=3000).run().table.iloc[0]
    assert 0.15 < row["error_rate"] < 0.45
    assert row["error_rate"] == pytest.approx((row["miss_rate"] + row["false_alarm_rate"]) / 2, abs=0.01)
    assert abs(row["overconfidence"]) < 0.03
