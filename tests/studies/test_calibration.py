"""Calibration of the Bayes observer, and its rank among the other observers."""

import pytest

import bayesview as bv


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gallery_count", "target_count", "noise"),
    [(20, 1, 0.5), (200, 3, 0.3)],
)
def test_bayes_is_calibrated_and_lies_between_known_shape_and_map(gallery_count, target_count, noise):
    observers = ["known-shape", "bayes", "error-bars", "map"]
    study = bv.Study(
        bv.World(noise, 1.0), observers, {"targets": target_count}, trials=gallery_count * 10 * target_count
    )
    table = study.run().table.set_index("observer")
    print(table.filter(regex="log_loss|overconfidence|rate$|unconverged").T)
    assert table.loc["Known shape", "log_loss_difference_high"] < 0
    assert table.loc["MAP", "log_loss_difference_low"] > 0
    assert table.loc["Error bars", "log_loss_difference_high"] > 0
    bayes = table.loc["Bayes"]
    assert abs(bayes["overconfidence"]) < 0.75 * (bayes["overconfidence_high"] - bayes["overconfidence_low"])
