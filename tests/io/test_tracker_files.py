"""Coordinates, identities and missing points in the files of pose trackers."""

import json
import pickle
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray
from landmark_files import (
    POINTS,
    VIEWS,
    build_annotation,
    build_deeplabcut_header,
    build_long_rows,
    mask_point,
    number_groups,
    write_coco,
    write_csv,
    write_deeplabcut,
    write_openpose,
    write_text,
)
from numpy.testing import assert_array_equal

import bayesview as bv


@pytest.fixture(autouse=True)
def use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def test_coco_keypoint_score_of_zero_is_missing():
    annotations = [
        build_annotation(VIEWS[0], 0, keypoint_scores=[0.9, 0.0, 0.3, 0.9]),
        build_annotation(VIEWS[1], 1),
    ]
    with pytest.warns(UserWarning, match=r"score of 0: 1\."):
        assert_array_equal(bv.read_views(write_coco("poses.json", annotations)), mask_point(VIEWS[:2], 0, 1))


@pytest.mark.parametrize(
    "build_fields",
    [
        lambda n: {"track_id": n},
        lambda n: {"attributes": {"track_id": n, "occluded": False}},
        lambda n: {"idx": n},
    ],
    ids=["track_id", "cvat", "alphapose"],
)
def test_coco_untracked_annotation_keeps_other_tracks_and_is_no_class(build_fields):
    annotations = [build_annotation(VIEWS[n], n, **build_fields(7 + n % 2)) for n in range(4)]
    views = bv.read_views(
        write_coco("poses.json", [*annotations, *(build_annotation(VIEWS[n], n) for n in (4, 5))])
    )
    assert views.labels.tolist() == ["7", "8", "7", "8", "untracked", "untracked"]
    assert number_groups(views.recordings) == [0, 1, 0, 1, 2, 3]
    with pytest.raises(ValueError, match="2 of the stored views have no track"):
        bv.LinearCombinationObserver().fit(views)


def test_coco_track_numbers_of_different_videos_are_different_objects():
    annotations = [build_annotation(VIEWS[n], n, track_id=n % 2) for n in range(6)]
    images = [{"id": index, "video_id": video} for index, video in enumerate([1, 1, 2])]
    views = bv.read_views(write_coco("poses.json", annotations, images=images))
    assert number_groups(views.labels) == number_groups(views.recordings) == [0, 1, 0, 1, 2, 3]


def test_coco_results_list_is_thresholded_only_on_request():
    results = [build_annotation(VIEWS[n], n, score=0.9) for n in range(3)]
    results[1]["keypoints"][2::3] = [0.9, 0.8, 0.2, 1.1]
    path = write_text("results.json", json.dumps(results))
    assert_array_equal(bv.read_views(path), VIEWS[:3])
    with pytest.warns(UserWarning, match=r"min_likelihood=0.5.*: 1\."):
        assert_array_equal(bv.read_views(path, min_likelihood=0.5), mask_point(VIEWS[:3], 1, 2))


def test_coco_annotations_without_keypoints_are_reported():
    with pytest.warns(UserWarning, match="1 annotations have no keypoints"):
        assert len(bv.read_views(write_coco("poses.json", [build_annotation(VIEWS[0], 0), {"id": 5}]))) == 1


@pytest.mark.parametrize("layout", ["long", "wide"])
@pytest.mark.parametrize(
    ("column", "detected", "undetected"),
    [
        ("confidence", 0.3, 0),
        ("score", 0.9, 0),
        ("likelihood", 0.9, 0.5),
        ("visible", True, False),
        ("v", 2, 0),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Points dropped")
def test_score_column_marks_undetected_point(layout, column, detected, undetected):
    header, *rows = build_long_rows()
    table = pd.DataFrame(rows, columns=header).assign(
        **{column: [detected] * 6 + [undetected] + [detected] * 9}
    )
    if layout == "wide":
        table = table.pivot(index=["view", "object"], columns="point")
        table = table.set_axis([f"{point}_{axis}" for axis, point in table.columns], axis=1).reset_index()
    table.to_csv("poses.csv", index=False)
    for source in ("poses.csv", table):
        views = bv.read_views(source).reorder_points(POINTS)
        assert_array_equal(views[np.argsort(views.ids)], mask_point(VIEWS[:4], 1, 2))


def test_specimen_rating_and_velocity_are_not_scores():
    header, *rows = build_long_rows()
    table = pd.DataFrame(rows, columns=header).assign(score=np.repeat([0, 0, 3, 3], 4), v=np.arange(16) - 3.0)
    assert_array_equal(bv.read_views(table), VIEWS[:4])


@pytest.mark.parametrize("directories", [["day1"], ["study", "cage", "labeled-data", "day1"]])
def test_deeplabcut_joins_any_number_of_index_columns(directories):
    rows = [[*directories, f"img{n}.png", *VIEWS[n].ravel()] for n in range(3)]
    views = bv.read_views(
        write_csv("labels.csv", *build_deeplabcut_header("xy", len(directories) + 1), *rows)
    )
    assert_array_equal(views, VIEWS[:3])
    assert views.ids.tolist() == ["/".join(row[: len(directories) + 1]) for row in rows]


def test_deeplabcut_second_detections_are_untracked_views():
    header = build_deeplabcut_header(["x", "y", "likelihood", "x2", "y2", "likelihood2"])
    rows = [[n, *np.column_stack([VIEWS[n], [0.9] * 4, VIEWS[n + 3], [0.9] * 4]).ravel()] for n in range(3)]
    views = bv.read_views(write_csv("poses.csv", *header, *rows))
    assert_array_equal(views, VIEWS)
    assert (views.labels, len(set(views.ids)), len(set(views.recordings))) == (None, 6, 6)


def test_deeplabcut_scorers_are_merged_unless_they_conflict():
    header = build_deeplabcut_header("xy", scorers=["Ann", "Bob"])
    rows = [["img0.png", *VIEWS[0].ravel(), *[""] * 8], ["img1.png", *[""] * 8, *VIEWS[1].ravel()]]
    assert_array_equal(bv.read_views(write_csv("labels.csv", *header, *rows)), VIEWS[:2])
    path = write_csv("labels.csv", *header, ["img0.png", *VIEWS[:2].ravel()])
    with pytest.raises(ValueError, match=r'two scorers.*variable="bob"'):
        bv.read_views(path)
    assert_array_equal(bv.read_views(path, variable="Bob"), VIEWS[1:2])


def test_recordings_follow_tracks_and_files_through_indexing():
    first, second = (
        bv.read_views(write_deeplabcut(name, VIEWS, ["vole", "shrew"])) for name in ("a.csv", "b.csv")
    )
    assert number_groups([*first[[0, 5, 1]].recordings, *second[[0]].recordings]) == [0, 1, 0, 2]
    from_frame = bv.read_views(pd.read_csv("a.csv", header=[0, 1, 2, 3], index_col=0))
    assert_array_equal(from_frame, first)
    assert (from_frame.labels.tolist(), from_frame.y_axis) == (first.labels.tolist(), "down")


def write_pandas_table(name, column_pickle):
    """Write the table layout of `DataFrame.to_hdf`, with `column_pickle` as the columns of its block."""
    rows = np.array(list(enumerate(VIEWS.reshape(6, 8))), [("index", int), ("values_block_0", float, 8)])
    with h5py.File(name, "w") as file:
        group = file.create_group("df_with_missing")
        group.attrs["pandas_type"] = np.bytes_("frame_table")
        group.attrs["values_cols"] = np.bytes_(pickle.dumps(["values_block_0"], 0))
        group.attrs["non_index_axes"] = np.bytes_(pickle.dumps([(1, [])], 0))
        group.create_dataset("table", data=rows).attrs["values_block_0_kind"] = np.bytes_(column_pickle)
    return name


def test_deeplabcut_hdf_column_names_are_read_without_running_code():
    columns = [("net", point, axis) for point in POINTS for axis in "xy"]
    views = bv.read_views(write_pandas_table("poses.h5", pickle.dumps(columns, 0)))
    assert_array_equal(views, VIEWS)
    assert views.points == POINTS
    with pytest.raises(ValueError, match=r"os\.mkdir, which is never run"):
        bv.read_views(write_pandas_table("poses.h5", b"cos\nmkdir\n(Vcreated\ntR."))
    assert not Path("created").exists()


def write_sleap_labels(name, instances):
    """Write `instances` of (video, frame, track, is_predicted, view) for two videos and two tracks."""
    frames = list(dict.fromkeys(instance[:2] for instance in instances))
    rows, points = [], ([], [])
    for index, (video, frame, track, is_predicted, view) in enumerate(instances):
        start = len(points[is_predicted])
        rows.append((index, is_predicted, frames.index((video, frame)), 0, track, -1, start, start + 4))
        points[is_predicted].extend((*np.nan_to_num(xy, nan=5), np.isfinite(xy).all()) for xy in view)
    fields = "instance_id instance_type frame_id skeleton track from_predicted point_id_start point_id_end"
    metadata = {
        "nodes": [{"name": name} for name in POINTS[::-1]],
        "skeletons": [{"nodes": [{"id": n} for n in (3, 2, 1, 0)]}],
    }
    with h5py.File(name, "w") as file:
        file.create_group("metadata").attrs.update(format_id=1.2, json=json.dumps(metadata))
        file["instances"] = np.array(rows, [(field, int) for field in fields.split()])
        file["frames"] = np.array(
            [(n, *frame) for n, frame in enumerate(frames)],
            [("frame_id", int), ("video", int), ("frame_idx", int)],
        )
        for dataset, values in zip(("points", "pred_points"), points, strict=True):
            file[dataset] = np.array(values, [("x", float), ("y", float), ("visible", bool)])
        file["tracks_json"] = [json.dumps([0, name]) for name in ("track_0", "female")]
        file["videos_json"] = [json.dumps({"backend": {"filename": f"D:\\day{n}\\cage.mp4"}}) for n in (1, 2)]
    return name


def test_sleap_labels_prefer_corrections_and_separate_videos():
    coords = mask_point(VIEWS, 1, 2)
    keys = [(0, 0, 0, 1), (0, 0, 0, 0), (0, 1, 0, 1), (1, 0, 0, 1), (0, 1, 1, 1), (1, 0, 1, 0)]
    views = bv.read_views(
        write_sleap_labels("project.slp", [(*key, view) for key, view in zip(keys, coords, strict=True)])
    )
    assert_array_equal(views, coords[[3, 1, 2, 5, 4]])
    assert views.labels.tolist() == ["cage#2/track_0", "cage/track_0", "cage/track_0", "female", "female"]
    assert (views.points, number_groups(views.recordings)) == (POINTS, [0, 1, 1, 2, 3])


@pytest.mark.parametrize("axes", [(0, 3, 2, 1), (1, 2, 3, 0)], ids=["transposed", "frames_first"])
def test_sleap_analysis_has_one_view_per_occupied_frame(axes):
    tracks = VIEWS.reshape(2, 3, 4, 2).copy()
    tracks[1, 0] = np.nan
    with h5py.File("poses.h5", "w") as file:
        file.update(tracks=tracks.transpose(axes), node_names=list(POINTS), track_names=["a", "b"])
    views = bv.read_views("poses.h5")
    assert_array_equal(views, np.delete(VIEWS, 3, 0))
    assert (views.labels.tolist(), views.ids.tolist()) == (list("aaabb"), list("01212"))


def test_nwb_aligns_series_by_time_and_applies_conversion():
    with h5py.File("poses.nwb", "w") as file:
        file.attrs["nwb_version"] = "2.7.0"
        for name, coords in (("mouse", VIEWS[:3]), ("rat", VIEWS[3:])):
            group = file.create_group(f"processing/behavior/{name}")
            group.attrs["neurodata_type"], group["nodes"] = "PoseEstimation", list(POINTS)
            for index, point in enumerate(POINTS):
                rows = [0, 2] if (name, point) == ("rat", "hip") else [0, 1, 2]
                series = group.create_group(point)
                series.attrs["neurodata_type"] = "PoseEstimationSeries"
                series.update(
                    data=2 * coords[rows, index],
                    timestamps=np.divide(rows, 25),
                    reference_frame="Bottom left",
                )
                series["data"].attrs.update(conversion=0.5, unit="millimeters")
    views = bv.read_views("poses.nwb")
    assert_array_equal(views, mask_point(VIEWS, 4, 2))
    assert (views.labels.tolist(), views.points) == (["mouse"] * 3 + ["rat"] * 3, POINTS)
    assert (views.ids[:3].tolist(), views.unit, views.y_axis) == (["0", "0.04", "0.08"], "mm", "up")


def test_hdf5_data_in_another_file_is_not_read():
    np.zeros(48).tofile("other.bin")
    with h5py.File("poses.h5", "w") as file:
        file.create_dataset("tracks", (1, 2, 4, 6), float, external=[("other.bin", 0, 384)])
        file["node_names"] = list(POINTS)
    with pytest.raises(ValueError, match="in another file"):
        bv.read_views("poses.h5")


def test_openpose_video_of_one_person_is_one_recording():
    coords = mask_point(VIEWS, 2, 1)
    for index, view in enumerate(coords):
        write_openpose(f"poses/{'ann' if index < 3 else 'bob'}_{index % 3:012d}_keypoints.json", [view])
    write_openpose(f"poses/bob_{3:012d}_keypoints.json", [])
    with pytest.warns(UserWarning, match="1 of 4 frames have no people"):
        views = bv.read_views("poses")
    assert_array_equal(views, coords)
    assert (views.labels.tolist(), number_groups(views.recordings)) == (
        ["ann"] * 3 + ["bob"] * 3,
        [0, 0, 0, 1, 1, 1],
    )


@pytest.mark.parametrize("has_ids", [False, True])
def test_openpose_order_of_people_is_not_an_identity(has_ids):
    for frame, person_ids in enumerate([[0, 1], [1, 0], [0, 1]]):
        write_openpose(
            f"poses/clip_{frame:012d}_keypoints.json",
            VIEWS[2 * frame : 2 * frame + 2],
            has_ids and person_ids,
        )
    views = bv.read_views("poses")
    assert_array_equal(views, VIEWS)
    assert number_groups(views.recordings) == ([0, 1, 1, 0, 0, 1] if has_ids else list(range(6)))
    assert views.labels.tolist() == list("011001") if has_ids else views.labels is None


@pytest.mark.parametrize("form", ["dataset", "netcdf", "to_dataframe", "tidy"])
@pytest.mark.parametrize("plural", ["", "s"])
@pytest.mark.filterwarnings("ignore:.*Points dropped")
def test_movement_data_has_one_view_per_individual_and_time(form, plural):
    individual, keypoint = f"individual{plural}", f"keypoint{plural}"
    confidence = np.where(np.isnan(mask_point(VIEWS, 4, 1)[..., 0]), 0, 0.4).reshape(2, 3, 4)
    dimensions = (individual, "time", keypoint, "space")
    dataset = xarray.Dataset(
        {"position": (dimensions, VIEWS.reshape(2, 3, 4, 2)), "confidence": (dimensions[:3], confidence)},
        {
            individual: ["id_0", "id_1"],
            "time": [0.04, 0.1, 0.12],
            keypoint: list(POINTS),
            "space": ["x", "y"],
        },
    ).transpose("time", "space", keypoint, individual)
    if form == "netcdf":
        dataset.to_netcdf(source := "poses.nc", engine="h5netcdf")
    elif form == "tidy":
        tidy = dataset["position"].to_dataset("space").assign(confidence=dataset["confidence"])
        tidy.to_dataframe(["time", individual, keypoint]).to_csv(source := "poses.csv")
    else:
        source = (
            dataset if form == "dataset" else dataset.to_dataframe(["time", "space", keypoint, individual])
        )
    views = bv.read_views(source).sort_by_name()
    assert_array_equal(views, mask_point(VIEWS, 4, 1))
    assert (views.points, views.ids.tolist()) == (POINTS, ["0.04", "0.1", "0.12"] * 2)
    assert number_groups(views.labels) == number_groups(views.recordings) == [0, 0, 0, 1, 1, 1]


def test_table_with_videos_keeps_repeated_frame_numbers_apart():
    header, *rows = build_long_rows(["vole"] * 4)
    table = pd.DataFrame(rows, columns=header).drop(columns="view")
    views = bv.read_views(table.assign(frame=np.repeat([0, 1, 0, 1], 4), video=np.repeat(["a", "b"], 8)))
    assert_array_equal(views, VIEWS[:4])
    assert (views.ids.tolist(), number_groups(views.recordings)) == (
        ["a/0", "a/1", "b/0", "b/1"],
        [0, 0, 1, 1],
    )
    assert bv.read_views(table.assign(frame=np.repeat(range(4), 4))).recordings is None
    assert (
        bv.read_views(table.drop(columns="object").assign(view=np.repeat(range(4), 4), video="a")).recordings
        is None
    )
