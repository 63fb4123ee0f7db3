"""Objects, side files and coordinate systems in directories of landmark files."""

from pathlib import Path

import pytest
from landmark_files import (
    POINTS,
    VIEWS,
    build_annotation,
    format_tps,
    number_groups,
    write_coco,
    write_csv,
    write_deeplabcut,
    write_text,
)
from numpy.testing import assert_allclose, assert_array_equal

import bayesview as bv
from bayesview.io.images import contains_images

SCORER = "DLC_resnet50_studyJan1shuffle1_1000"


@pytest.fixture(autouse=True)
def use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def write_view(name, view, unit=""):
    return write_csv(
        name,
        ["point", f"x{unit}", f"y{unit}"],
        *([point, *xy] for point, xy in zip(POINTS, view, strict=True)),
    )


@pytest.mark.parametrize(
    ("stem", "side_name"),
    [
        (SCORER, f"{SCORER}_filtered.csv"),
        (SCORER, f"{SCORER}_filtered_skeleton.csv"),
        (SCORER, f"{SCORER}.h5"),
        (SCORER, f"{SCORER.replace('1000', '2000')}.csv"),
        ("", "_filtered.csv"),
    ],
)
def test_side_file_makes_no_new_object(stem, side_name):
    for name, views in (("shrew", VIEWS[:3]), ("vole", VIEWS[3:])):
        write_deeplabcut(f"videos/{name}{stem}.csv", views)
        write_deeplabcut(f"videos/{name}{side_name}", views + 0.2)
    with pytest.warns(UserWarning, match=f"Side files.*vole{side_name}"):
        views = bv.read_views("videos")
    assert_array_equal(views, VIEWS)
    assert number_groups(views.labels) == number_groups(views.recordings) == [0, 0, 0, 1, 1, 1]


def test_copy_is_skipped_but_similarly_named_file_is_read():
    for name, index in (("frog_skeleton", 0), ("vole", 1), ("vole - Copy", 1), ("vole (2)", 2)):
        write_view(f"stored/{name}.csv", VIEWS[index])
    with pytest.warns(UserWarning, match="Copy"):
        assert sorted(bv.read_views("stored").labels) == ["frog_skeleton", "vole", "vole (2)"]


@pytest.mark.parametrize("name", ["shrew/side.txt", "shrew.txt"])
def test_table_saved_as_txt_is_read(name):
    write_view("stored/vole/side.csv", VIEWS[0])
    write_view(f"stored/{name}", VIEWS[1])
    assert bv.read_views("stored").labels.tolist() == ["shrew", "vole"]


@pytest.mark.parametrize("suffix", [".txt", ".ods"])
def test_unreadable_file_is_reported_and_lost_object_is_an_error(suffix):
    write_view("stored/vole/side.csv", VIEWS[0])
    write_text(f"stored/vole/weights{suffix}", "heavy")
    write_text("stored/mole/side.png", "")
    with pytest.warns(UserWarning, match=f"weights{suffix}, mole"):
        assert len(bv.read_views("stored")) == 1
    write_text(f"stored/shrew/side{suffix}", "heavy")
    with pytest.raises(ValueError, match=f"side{suffix} has no landmarks"):
        bv.read_views("stored")


@pytest.mark.parametrize(
    ("individuals", "subdirectory", "expected"),
    [
        (["female", "male"], "", [0, 1, 0, 1]),
        (["individual1", "individual2"], "", [0, 1, 2, 3]),
        (["female", "male"], "cage/", [0, 1, 0, 1]),
        (["individual1"], "vole/", [0, 0]),
    ],
)
def test_animals_are_neither_merged_nor_split(individuals, subdirectory, expected):
    for name in ("day1", "day2"):
        write_deeplabcut(f"videos/{subdirectory}{name}.csv", VIEWS[: len(individuals)], individuals)
    views = bv.read_views("videos")
    assert number_groups(views.labels) == expected
    assert len(set(views.recordings)) == len(set(zip(views.labels, views.ids, strict=True))) == len(expected)


def test_files_are_converted_to_one_unit_and_y_direction():
    write_view("lengths/a.csv", VIEWS[0], " (mm)")
    write_view("lengths/b.csv", VIEWS[1] / 10, " [cm]")
    assert_allclose(views := bv.read_views("lengths"), VIEWS[:2])
    assert views.unit == "mm"
    write_coco("images/a.json", [build_annotation(VIEWS[0], 0)])
    write_text("images/b.tps", format_tps(VIEWS[1:2] * [1, -1], ["gnat"]))
    with pytest.warns(UserWarning, match=r"y is negated in b\.tps"):
        assert_array_equal(views := bv.read_views("images", variable="pixels"), VIEWS[:2])
    assert (views.unit, views.y_axis) == ("pixels", "down")


def test_tracker_output_outweighs_its_plots():
    write_deeplabcut(f"videos/vole{SCORER}.csv", VIEWS)
    for name in ("trajectory", "likelihood", "histogram"):
        write_text(f"videos/plot-poses/{name}.png", "")
    assert not contains_images(Path("videos"))
