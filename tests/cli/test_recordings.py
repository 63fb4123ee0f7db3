"""`bayesview recognize --group-by-recording`."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import build_long_table
from population_helpers import make_population
from typer.testing import CliRunner

from bayesview.cli import app


@pytest.fixture(autouse=True)
def use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def recognize_recordings(*arguments):
    result = CliRunner().invoke(
        app, ["recognize", *arguments, "--group-by-recording"], catch_exceptions=False
    )
    return pd.read_csv(io.StringIO(result.stdout))


def test_each_recording_gets_one_row():
    scene = make_population(identity=0.03).simulate(8, num_views=4, num_targets=4, num_frames=6)
    for name, views, labels in (("stored", *scene[1:3]), ("targets", scene.targets, scene.target_labels)):
        table = build_long_table(views, labels)
        table.assign(video=np.arange(len(table)) // 60).to_csv(f"{name}.csv", index=False)
    table = recognize_recordings("stored.csv", "targets.csv", "--save", "saved")
    assert table.columns.tolist() == ["recording", "views", "predicted", "probability", "novel", "object"]
    assert table["views"].tolist() == [6] * 32
    assert np.mean(table["predicted"] == table["object"]) > 0.8
    pd.testing.assert_frame_equal(recognize_recordings("saved", "targets.csv"), table)
    build_long_table(scene.targets[:3]).to_csv("single.csv", index=False)
    with pytest.raises(ValueError, match="needs targets with recordings"):
        recognize_recordings("saved", "single.csv")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*stored views do not fit")
def test_real_cows_are_named_on_their_last_day(data):
    table = pd.read_csv(data / "individuals/cows.csv.gz")
    days = table.groupby("object")["session"].nunique()
    table = table[table["object"].isin(days.index[days >= 3][:12])]
    is_last = table["session"] == table.groupby("object")["session"].transform("max")
    table[~is_last].to_csv("stored.csv", index=False)
    table[is_last].to_csv("targets.csv", index=False)
    verdicts = recognize_recordings("stored.csv", "targets.csv")
    assert len(verdicts) == table[is_last]["sequence"].nunique()
    assert np.mean(verdicts["predicted"] == verdicts["object"]) > 0.85
