"""`bayesview inspect`."""

from pathlib import Path

import pytest
from landmark_files import SHAPES, VIEWS, format_rows, mask_point, write_deeplabcut, write_text
from PIL import Image
from typer.testing import CliRunner

from bayesview.cli import app


@pytest.fixture(autouse=True)
def use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def run_inspect(*arguments):
    output = CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False).stdout
    return {line[:12].strip(" :"): line[12:] for line in output.splitlines()}


def test_inspect_summarizes_and_draws_tracks():
    path = write_deeplabcut("poses.csv", mask_point(VIEWS, [0, 1, 2], 1), ["$vole_", "shrew\x1b"])
    assert run_inspect(path, "--output", "poses.png") == {
        "format": "DeepLabCut",
        "objects": r"2: $vole_ (3), shrew\x1b (3)",
        "recordings": "2",
        "views": "6 in 2D",
        "points": "4: snout, ear, hip, tail",
        "missing": "12.5% of points, most of ear (50.0%)",
        "unit": "pixels",
        "y axis": "down",
    }
    with Image.open("poses.png") as image:
        assert image.convert("L").getextrema() == (0, 255)
    assert run_inspect(path, "--min-likelihood", "0.95")["note"].endswith(": 21.")


def test_inspect_reads_shapes_and_checks_output_first():
    path = write_text("skull.txt", format_rows(SHAPES[0]))
    assert run_inspect(path)["views"] == "1 in 3D"
    with pytest.raises(ValueError, match="must end in"):
        run_inspect(path, "--output", "skull.csv")
    assert not Path("skull.csv").exists()
