"""Tracks, corrections, marks of undetected points and side files, as other programs write them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import bayesview as bv

POINTS = ["nose", "ear", "paw", "tail"]
COORDS = np.random.default_rng(0).uniform(20, 400, (4, 4, 2)).round(1)


@pytest.fixture(autouse=True)
def use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def build_long_table(**view_columns):
    columns = {name: np.repeat(values, len(POINTS)) for name, values in view_columns.items()}
    x, y = COORDS.reshape(-1, 2).T
    return pd.DataFrame(columns | {"node": POINTS * len(COORDS), "x": x, "y": y})


def build_wide_table(separator=".", **view_columns):
    names = [f"{point}{separator}{axis}" for point in POINTS for axis in "xy"]
    return pd.DataFrame(COORDS.reshape(len(COORDS), -1), columns=names).assign(**view_columns)


def read_as_csv(table, **csv_options):
    table.to_csv("table.csv", index=False, **csv_options)
    return bv.read_views("table.csv")


def assert_missing_points(views, expected_indices):
    assert np.argwhere(np.isnan(views.coords[..., 0])).tolist() == expected_indices


@pytest.mark.parametrize("read_table", [bv.read_views, read_as_csv])
@pytest.mark.parametrize(
    ("build_table", "score_name"),
    [(build_wide_table, "instance.score"), (build_wide_table, "score"), (build_long_table, "instance_score")],
)
def test_sleap_correction_replaces_its_prediction(read_table, build_table, score_name):
    scores = {score_name: [0.9, np.nan, 0.8, 0.7]}
    views = read_table(build_table(track=["a", "a", "a", "b"], frame_idx=[0, 0, 1, 0], **scores))
    assert_array_equal(views, COORDS[1:])
    assert views.labels.tolist() == ["a", "a", "b"]
    assert (views.unit, views.y_axis) == ("pixels", "down")


def test_two_sleap_predictions_of_one_track_are_refused():
    table = build_wide_table(track="a", frame_idx=[0, 0, 1, 2], score=[0.9, 0.8, np.nan, 0.7])
    with pytest.raises(ValueError, match="duplicate row"):
        bv.read_views(table)


@pytest.mark.parametrize("build_table", [build_long_table, build_wide_table])
@pytest.mark.parametrize("mark", ["", "-1", "NaN", "None", "NA"])
def test_marks_of_no_track_are_not_an_identity(build_table, mark):
    table = build_table(track=[0, 1, np.nan, np.nan], frame=[0, 0, 0, 0])
    views = read_as_csv(table, na_rep=mark)
    assert_array_equal(views, COORDS)
    assert views.labels.tolist() == ["0", "1", "untracked", "untracked"]
    assert len(set(views.recordings)) == 4


def test_untracked_instances_that_omit_points_are_refused():
    with pytest.raises(ValueError, match="duplicate row"):
        bv.read_views(build_long_table(track=["a", "b", "", ""], frame=[0, 0, 0, 0]).drop(9))


@pytest.mark.parametrize(
    ("name", "detected", "undetected"),
    [
        ("scores", 0.9, 0),
        ("keypoint_score", 0.9, 0),
        ("is_visible", True, False),
        ("visible", "Y", "N"),
        ("visibility", "visible", "missing"),
        ("present", "T", "F"),
        ("missing", False, True),
    ],
)
def test_flag_columns_mark_undetected_points(name, detected, undetected):
    table = build_long_table(view=list("abcd"))
    table[name] = [undetected if row == 6 else detected for row in range(len(table))]
    with pytest.warns(UserWarning, match=r"score of 0: 1\."):
        assert_missing_points(read_as_csv(table), [[1, 2]])


def test_score_without_separator_marks_undetected_points():
    with pytest.warns(UserWarning, match=r"score of 0: 1\."):
        assert_missing_points(bv.read_views(build_wide_table("", pawScore=[1, 0, 1, 1])), [[1, 2]])


@pytest.mark.parametrize("placeholder", [0, -9, -99, -100, -1000])
def test_lone_placeholder_among_pixels_is_missing(placeholder):
    table = build_long_table(view=list("abcd"))
    table.loc[6, ["x", "y"]] = placeholder
    with pytest.warns(UserWarning, match="placeholders"):
        assert_missing_points(bv.read_views(table), [[1, 2]])


def test_sentinel_on_one_axis_is_missing():
    table = build_long_table(view=list("abcd"))
    table.loc[6, "y"] = -9999
    with pytest.warns(UserWarning, match=r"placeholders.*: 1\."):
        assert_missing_points(bv.read_views(table), [[1, 2]])


def test_tracks_of_different_video_files_stay_distinct():
    views = bv.read_views(build_long_table(track=[0] * 4, frame=range(4), video_file=list("aabb")))
    assert views.labels.tolist() == ["a/0", "a/0", "b/0", "b/0"]


def test_wide_table_keeps_row_names_and_ignores_bounding_box():
    views = bv.read_views(build_wide_table(bbox_x=3.0, bbox_y=5.0).set_axis(["eel", "cat", "dog", "ant"]))
    assert_array_equal(views, COORDS)
    assert views.ids.tolist() == ["eel", "cat", "dog", "ant"]


def test_coco_separates_tracks_by_directory_and_counts_empty_images():
    images = [{"id": index, "file_name": f"clip{index // 2}/{index % 2}.png"} for index in range(5)]
    annotations = [
        {"image_id": index, "track_id": 0, "keypoints": np.c_[view, [2] * 4].ravel().tolist()}
        for index, view in enumerate(COORDS)
    ]
    Path("poses.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    with pytest.warns(UserWarning, match="1 images have no annotations"):
        assert bv.read_views("poses.json").labels.tolist() == ["clip0/0"] * 2 + ["clip1/0"] * 2


@pytest.mark.parametrize(
    "stems",
    [
        [f"vDLC_HrnetW32_ratJan1shuffle1_detector_best-20_snapshot_best-12{end}" for end in ("_el", "")],
        [f"v_superanimal_topviewmouse_hrnet_w32{end}" for end in ("_el", "")],
        ["v", "v-Filtered"],
        ["v", "filtered/v_filtered"],
        ["v_filtered", "v_skeleton"],
    ],
)
def test_side_file_is_not_an_object(stems):
    for offset, stem in enumerate(stems):
        path = Path("data", f"{stem}.csv")
        path.parent.mkdir(parents=True, exist_ok=True)
        (build_wide_table() + offset).to_csv(path, index=False)
    with pytest.warns(UserWarning, match="Side files"):
        assert_array_equal(bv.read_views("data"), COORDS)


def test_openpose_files_named_frame_are_one_video():
    Path("data").mkdir()
    for index, view in enumerate(COORDS):
        person = {"pose_keypoints_2d": np.c_[view, [0.8] * 4].ravel().tolist()}
        Path("data", f"frame_{index}_keypoints.json").write_text(json.dumps({"people": [person]}))
    views = bv.read_views("data")
    assert_array_equal(views, COORDS)
    assert len(set(views.labels)) == len(set(views.recordings)) == 1


def test_coco_categories_match_points_by_name():
    categories = [
        {"id": 0, "name": "mouse", "keypoints": POINTS},
        {"id": 1, "name": "rat", "keypoints": POINTS[1:] + POINTS[:1]},
    ]
    annotations = [
        {"category_id": index, "keypoints": np.c_[np.roll(view, -index, 0), [2] * 4].ravel().tolist()}
        for index, view in enumerate(COORDS[:2])
    ]
    Path("poses.json").write_text(json.dumps({"categories": categories, "annotations": annotations}))
    assert_array_equal(bv.read_views("poses.json"), COORDS[:2])
