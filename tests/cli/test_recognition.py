"""`bayesview recognize` on landmark files."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import build_long_table, move_randomly
from landmark_files import VIEWS, format_tps, write_deeplabcut, write_text
from typer.testing import CliRunner

from bayesview.cli import app


@pytest.fixture(autouse=True)
def use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def landmark_files(tmp_path, scene):
    labels = [f"0{label}" for label in scene.labels]
    build_long_table(scene.views, labels).to_csv(tmp_path / "stored.csv", index=False)
    build_long_table(scene.targets).to_csv(tmp_path / "targets.csv", index=False)
    (tmp_path / "empty.csv").touch()


def run_recognize(*arguments):
    """Run the command with `arguments` in this process, and return its standard output."""
    result = CliRunner().invoke(app, ["recognize", *arguments], catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout


def predict_and_compare_with_saved_observer(*options):
    """Return the predictions with `options`, and assert that the saved observer prints the same."""
    output = run_recognize("stored.csv", "targets.csv", "--save", "saved", *options)
    assert run_recognize("saved", "targets.csv") == output
    return pd.read_csv(io.StringIO(output), dtype={"predicted": str})


@pytest.mark.usefixtures("landmark_files")
def test_recognize_prints_one_row_per_target_and_saves_observer(scene):
    predictions = predict_and_compare_with_saved_observer("--observer", "linear-combination")
    assert predictions["view"].tolist() == list(range(12))
    assert set(predictions["predicted"]) <= {f"0{label}" for label in scene.labels}


@pytest.mark.slow
@pytest.mark.usefixtures("landmark_files")
def test_default_observer_predicts_every_simulated_target(scene):
    predictions = predict_and_compare_with_saved_observer()
    assert predictions["view"].tolist() == list(range(12))
    assert predictions["predicted"].tolist() == [f"0{label}" for label in scene.target_labels]
    assert predictions["probability"].between(0.3, 1).all()


@pytest.mark.usefixtures("landmark_files")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("empty.csv", "targets.csv"), "empty.csv: the file is empty"),
        (("targets.csv", "targets.csv"), "column named object"),
        (("stored.csv", "targets.csv", "--noise", "0"), "noise must be a finite number > 0"),
        (("stored.csv", "targets.csv", "--observer", "best"), "Unknown observer 'best'"),
        (("stored.csv", "targets.csv", "--output", "stored.csv"), "one of the input files"),
        (("stored.csv", "targets.csv", "--output", "."), "is a directory"),
    ],
)
def test_invalid_arguments_raise_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        run_recognize(*arguments)


@pytest.mark.usefixtures("landmark_files")
@pytest.mark.parametrize("output", ["empty.csv/answers.csv", "stored/answers.csv", "saved/answers.csv"])
def test_output_path_is_checked_before_fit(output):
    write_text("stored/views.csv", Path("stored.csv").read_text())
    with pytest.raises((ValueError, NotADirectoryError), match=r"empty\.csv|input files|two outputs"):
        run_recognize("stored", "targets.csv", "--observer", "grbf", "--save", "saved", "--output", output)
    assert not Path("saved").exists()
    assert not Path("stored/answers.csv").exists()


def test_saved_observer_checks_unit_and_empty_target_gets_no_name():
    write_text("stored.tps", format_tps(VIEWS, "aaabbb", "SCALE=0.01\n"))
    write_deeplabcut("targets.csv", np.stack([VIEWS[4] * [1, -1], np.full((4, 2), 7.0)]))
    run_recognize("stored.tps", "stored.tps", "--observer", "grbf", "--save", "saved")
    with pytest.raises(ValueError, match="unit 'pixels', but the stored views have 'scaled'"):
        run_recognize("saved", "targets.csv")
    output = run_recognize("stored.tps", "targets.csv", "--observer", "grbf", "--variable", "pixels")
    assert pd.read_csv(io.StringIO(output), keep_default_na=False)["predicted"].tolist() == ["b", ""]


def test_entry_point_reports_error_in_one_line(command):
    result = command("recognize", "missing.csv", "targets.csv")
    assert (result.returncode, result.stderr) == (1, "Error: missing.csv: No such file or directory.\n")


def test_recognize_identifies_cmu_house_and_hotel(data, rng):
    """Each model's 30 points form three objects of 10. The first, middle and last frames are stored."""
    stored_tables, target_tables = [], []
    for name in ("house", "hotel"):
        table = pd.read_csv(data / f"cmu_{name}" / f"{name}_landmarks.csv").sort_values(["frame", "point"])
        frames = table[["x", "y"]].to_numpy().reshape(-1, 30, 2)
        stored_indices = [0, len(frames) // 2, len(frames) - 1]
        for part_index, views in enumerate(np.split(frames, 3, axis=1)):
            label = f"{name}{part_index}"
            targets = move_randomly(rng, np.delete(views, stored_indices, 0), 200)
            stored_tables.append(build_long_table(views[stored_indices], [label] * 3))
            target_tables.append(build_long_table(targets, [label] * len(targets)))
    pd.concat(stored_tables).to_csv("stored.csv", index=False)
    pd.concat(target_tables).to_csv("targets.csv", index=False)
    run_recognize("stored.csv", "targets.csv", "--output", "predictions.csv")
    predictions = pd.read_csv("predictions.csv")
    assert len(predictions) == 3 * (108 + 98)
    assert (predictions["predicted"] == predictions["object"]).mean() >= 0.99
