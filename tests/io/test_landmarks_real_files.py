"""Public landmark files from each format's own tools, compared with independent parsers."""

import json

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import loadmat

from bayesview.io import read_shapes, read_views


@pytest.mark.filterwarnings("ignore:.*Points dropped")
def test_deeplabcut_files_match_pandas(data):
    for path in (data / "formats" / "deeplabcut").glob("*.csv"):
        is_multi_animal = "multi" in path.name
        table = pd.read_csv(path, header=list(range(3 + is_multi_animal)), index_col=0).droplevel(0, axis=1)
        for min_likelihood in (0, 0.6):
            views = read_views(path, min_likelihood=min_likelihood)
            animals = (
                [name for name in table.columns.unique(0) if name != "single"] if is_multi_animal else [None]
            )
            assert len(views) == len(table) * len(animals)
            for animal in animals:
                expected = table[animal] if is_multi_animal else table
                animal_views = views[views.labels == animal] if is_multi_animal else views
                assert animal_views.points == tuple(expected.columns.unique(0))
                for index, point in enumerate(animal_views.points):
                    point_table = expected[point].reindex(columns=["x", "y", "likelihood"], fill_value=1)
                    is_visible = point_table[["x", "y"]].notna().all(axis=1) & ~(
                        point_table["likelihood"] < min_likelihood
                    )
                    assert_allclose(
                        animal_views.coords[:, index], point_table[["x", "y"]].where(is_visible, axis=0)
                    )


def test_sleap_files_match_pandas(data):
    for path in (data / "formats" / "sleap").glob("*.csv"):
        table, views = pd.read_csv(path).sort_values(["track", "frame_idx"]), read_views(path)
        assert len(views.points) == table.shape[1] // 3 - 1
        assert views.ids.tolist() == table["frame_idx"].astype(str).tolist()
        for index, point in enumerate(views.points):
            assert_allclose(views.coords[:, index], table[[f"{point}.x", f"{point}.y"]])


def test_coco_and_ibug_files_match_direct_parsing(data):
    for name in ("test_coco.json", "test_horse10.json", "test_macaque.json"):
        path = data / "formats" / "coco" / name
        annotations, views = json.loads(path.read_text())["annotations"], read_views(path)
        for view, annotation in zip(views.coords, annotations, strict=True):
            is_visible = np.isfinite(view[:, 0])
            assert is_visible.sum() == annotation["num_keypoints"]
            assert_array_equal(view[is_visible], np.reshape(annotation["keypoints"], (-1, 3))[is_visible, :2])
    for path in (data / "formats" / "ibug_pts").glob("*.pts"):
        assert_array_equal(read_views(path).coords[0], np.loadtxt(path.read_text().splitlines()[3:-1]))


def test_tps_files_match_loadtxt(data):
    expected_counts = {
        "Test_tps_file.TPS": (101, 11, 0),
        "Rhinella.TPS": (18, 11, 0),
        "GT-464_C.tps": (1, 16, 3),
        "Alberti_1983-7.87_C.tps": (1, 16, 3),
    }
    for name, (view_count, point_count, missing_count) in expected_counts.items():
        lines = (data / "formats" / "tps" / name).read_text().splitlines()
        scale = next((float(line[6:]) for line in lines if line.startswith("SCALE=")), 1)
        views = read_views(data / "formats" / "tps" / name)
        first_view = np.loadtxt(lines[1 : point_count + 1])
        assert (views.shape, np.isnan(views.coords).sum()) == (
            (view_count, point_count, 2),
            2 * missing_count,
        )
        assert_allclose(views.coords[0], np.where(first_view == -1, np.nan, first_view * scale))


def test_slicer_files_share_one_coordinate_system(data):
    shapes = {path.name: read_shapes(path) for path in (data / "formats" / "slicer").iterdir()}
    assert sorted(len(shape.points) for shape in shapes.values()) == [5, 41, 41, 41, 55]
    assert not any(shape.named or np.isnan(shape.coords).any() for shape in shapes.values())
    assert_allclose(shapes["Gorilla_template_LM1.fcsv"], shapes["Gorilla_template_LM1.json"], atol=1e-3)
    skulls = read_shapes(data / "landmarks3d" / "gorilla_skulls.csv")
    assert_allclose(shapes["USNM174715.mrk.json"], skulls[skulls.labels == "USNM174715"], atol=1e-3)


def test_mat_files_match_loadmat_and_csv(data):
    for name in ("house", "hotel"):
        views = read_views(data / "formats" / "matlab" / "cmum.mat", variable=f"CMUM.{name}.XTs")
        assert_allclose(views, read_views(data / f"cmu_{name}" / f"{name}_landmarks.csv"), atol=1e-3)
    variables = loadmat(path := data / "formats" / "matlab" / "initial_keypoints.mat")
    assert_array_equal(read_views(path).coords[0], np.hstack([variables["Xo"], variables["Yo"]]))
    tracks = read_views(data / "hotel_klt_tracks" / "tracks.mat", variable="track_x+track_y[point,view]")
    assert (tracks.shape, np.isfinite(tracks.coords).all((0, 2)).sum()) == ((51, 500, 2), 400)
    for path in (data / "hopkins155").glob("*.mat"):
        assert_array_equal(read_views(path).coords, loadmat(path)["y"][:2].T)


@pytest.mark.filterwarnings("ignore:.*Points dropped")
def test_deeplabcut_hdf_files_match_csv_and_nwb(data):
    directory = data / "formats" / "deeplabcut"
    for path in directory.glob("*.h5"):
        views, nwb_path = read_views(path), data / "formats" / "nwb" / f"{path.stem}.nwb"
        if path.stem == "montblanc_tracks":  # The fixed layout. Its first 36 columns are those of 3 birds.
            with h5py.File(path) as file:
                values = (
                    file["df/block0_values"][:, :36].reshape(180, 3, 4, 3).swapaxes(0, 1).reshape(-1, 4, 3)
                )
            assert_array_equal(views, np.where(values[..., 2:] < 0.6, np.nan, values[..., :2]))
            assert sorted(set(views.labels)) == ["bird1", "bird2", "bird3"]
        else:
            expected = read_views(nwb_path if nwb_path.exists() else path.with_suffix(".csv"))
            assert_allclose(views, expected)
            assert (views.points, views.ids.tolist(), views.y_axis) == (
                expected.points,
                expected.ids.tolist(),
                expected.y_axis,
            )


@pytest.mark.parametrize(
    ("name", "shape", "recording_count", "first_point"),
    [
        ("sleap/clip.predictions.slp", (2948, 2, 2), 2, [447.433, 390.612]),
        ("sleap/minimal_instance.slp", (2, 2, 2), 2, [92.652, 202.726]),
        ("sleap/small_robot.000_small_robot_3_frame.analysis.h5", (3, 3, 2), 1, [322.876, 60.308]),
        ("openpose/cam1_json", (20, 25, 2), 20, [505.232, 431.63]),
        ("coco/example_coco_preds.json", (73, 17, 2), 0, [367.777, 79.265]),
        ("nts/RATS.nts", (164, 8, 2), 0, [-0.45, -0.475]),
        ("nts/Pleth1.nts", (1, 12, 2), 0, [8.894, 53.776]),
        ("stereomorph/mug_001.txt", (1, 8, 2), 0, [8.747, -2.723]),
        ("stereomorph/bubo_virginianus_FMNH488595.txt", (1, 34, 3), 0, [-45.402, -31.892, 10.425]),
        ("landmark_editor/landmarks.pts", (1, 624, 3), 0, [142.829, 98.076, 10.774]),
    ],
)
def test_file_has_documented_shape_and_first_point(data, name, shape, recording_count, first_point):
    views = (read_views if shape[2] == 2 else read_shapes)(data / "formats" / name)
    assert (views.shape, 0 if views.recordings is None else len(set(views.recordings))) == (
        shape,
        recording_count,
    )
    assert_allclose(views.coords[0, 0], first_point, atol=1e-3)


def test_scaled_placeholders_of_mouse_skulls_are_missing(data):
    with pytest.warns(UserWarning, match=r"placeholders.*: 4\."):
        skulls = read_shapes(data / "landmarks3d" / "mouse_skulls.csv")
    assert skulls.labels[np.isnan(skulls.coords[:, 24, 0])].tolist() == [
        "4104_S",
        "4153_S",
        "4176_S",
        "4206_S",
    ]
