"""Round trips and error messages for each landmark format, with encoders independent of the readers."""

import io
import json
import struct
import zipfile
import zlib

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat

from bayesview.data import limits
from bayesview.data.views import extract_coordinates
from bayesview.io import read_shapes, read_views

NAN = np.nan
LABELS = ["007", "NA"]


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="file"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


def sample_coords(seed, dimensions=2):
    """Sample (views, points, `dimensions`) for two objects with equal view counts, with 20% missing."""
    rng = np.random.default_rng(seed)
    coords = rng.standard_normal((2 * rng.integers(2, 13), rng.integers(4, 13), dimensions))
    coords *= 10.0 ** rng.integers(-6, 7)
    coords[1:][rng.random(coords[1:].shape[:2]) < 0.2] = NAN
    return coords


def list_point_names(coords):
    return [f"part {point}" for point in range(coords.shape[1])]


def iter_labeled_views(coords):
    for row, view in enumerate(coords.tolist()):
        yield LABELS[row >= len(coords) / 2], row % (len(coords) // 2), view


def build_long_rows(coords):
    header = ["object", "frame", "point", *"xyz"[: coords.shape[2]]]
    return [header], [
        [label, frame, name, *point]
        for label, frame, view in iter_labeled_views(coords)
        for name, point in zip(list_point_names(coords), view, strict=True)
    ]


def build_wide_rows(coords):
    header = [
        "object",
        "view",
        *(f"{name}_{axis}" for name in list_point_names(coords) for axis in "xyz"[: coords.shape[2]]),
    ]
    return [header], [
        [label, frame, *np.ravel(view).tolist()] for label, frame, view in iter_labeled_views(coords)
    ]


def build_sleap_rows(coords):
    axes = ["score", *"xyz"[: coords.shape[2]]]
    header = [
        "track",
        "frame_idx",
        "instance.score",
        *(f"{name}.{axis}" for name in list_point_names(coords) for axis in axes),
    ]
    return [header], [
        [label, frame, 9.5, *(value for point in view for value in (0.25, *point))]
        for label, frame, view in iter_labeled_views(coords)
    ]


def build_deeplabcut_rows(coords):
    axes = [*"xyz"[: coords.shape[2]], "likelihood"]
    columns = [
        ("net", label, name, axis) for label in LABELS for name in list_point_names(coords) for axis in axes
    ]
    header = list(zip(("scorer", "individuals", "bodyparts", "coords"), *columns, strict=True))
    values = np.pad(coords, [(0, 0), (0, 0), (0, 1)], constant_values=0.75).reshape(2, len(coords) // 2, -1)
    return header, [[frame, *row] for frame, row in enumerate(np.hstack(values).tolist())]


def format_table(header, rows, delimiter=",", decimal="."):
    def format_cell(value):
        return (
            repr(value).replace("nan", "").replace(".", decimal) if isinstance(value, float) else str(value)
        )

    return "".join(delimiter.join(map(format_cell, row)) + "\n" for row in [*header, *rows])


ROW_BUILDERS = {
    "long": build_long_rows,
    "wide": build_wide_rows,
    "sleap": build_sleap_rows,
    "deeplabcut": build_deeplabcut_rows,
}
DIALECTS = {
    "default": format_table,
    "semicolons": lambda header, rows: format_table(header, rows, ";", ","),
    "byte-order mark and CRLF": lambda *parts: format_table(*parts).replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda *parts: format_table(*parts).replace("\n", "\r"),
    "uppercase": lambda *parts: format_table(*parts).upper(),
    "title and blank rows": lambda *parts: "Day 1, cage 2\n" + format_table(*parts).replace("\n", "\n,,\n\n"),
    "shuffled rows": lambda header, rows: format_table(
        header, [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
    ),
    "concatenated files": lambda header, rows: (
        format_table(header, rows[:1]) + format_table(header, rows[1:])
    ),
}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("build_rows", ROW_BUILDERS.values(), ids=ROW_BUILDERS)
def test_table_round_trips_in_each_dialect(write_file, build_rows, dialect):
    for seed, (read_file, dimensions) in enumerate([(read_views, 2), (read_shapes, 3)] * 2):
        coords = sample_coords(seed, dimensions)
        views = read_file(write_file(DIALECTS[dialect](*build_rows(coords))))
        assert_allclose(views.coords, coords, rtol=1e-12)  # Before version 3, pandas rounds the last digits.
        matched_coords = extract_coordinates(views, "", list_point_names(coords), None, True, dimensions)
        assert_array_equal(matched_coords, views.coords)
        assert list(zip(views.labels, views.ids, strict=True)) == [
            (label, str(frame)) for label, frame, _ in iter_labeled_views(coords)
        ]


def encode_tps(coords):
    key = "LM" if coords.shape[2] == 2 else "LM3"
    views = np.nan_to_num(coords, nan=-1).tolist()  # TPS marks a missing point with -1.
    return "".join(
        f"{key}={len(view)}\n{format_table([], view, ' ')}ID={row}\n" for row, view in enumerate(views)
    )


def encode_pts(view):
    return f"version: 1\nn_points: {len(view)}\n{{\n{format_table([], view.tolist(), ' ')}}}"


def encode_coco(coords):
    values = np.nan_to_num(np.dstack([coords, 2 * np.isfinite(coords[..., 0])])).reshape(len(coords), -1)
    annotations = [{"image_id": 5, "category_id": 1, "keypoints": row} for row in values.tolist()]
    return json.dumps(
        {
            "categories": [{"id": 1, "name": "NA", "keypoints": list_point_names(coords)}],
            "annotations": annotations,
        }
    )


def capture_bytes(write_function, *arguments, **options):
    buffer = io.BytesIO()
    write_function(buffer, *arguments, **options)
    return buffer.getvalue()


def encode_mat(**variables):
    return capture_bytes(savemat, variables, do_compression=True)


def build_cell_array(coords):
    cells = np.empty(len(coords), object)
    cells[:] = [view.T for view in coords]
    return cells


ENCODERS = {
    "tps": encode_tps,
    "coco": encode_coco,
    "npy": lambda coords: capture_bytes(np.save, coords),
    "npz": lambda coords: capture_bytes(np.savez_compressed, X=coords, other=np.eye(5)),
    "npz, coordinates second": lambda coords: capture_bytes(np.savez, X=coords.swapaxes(1, 2)),
    "mat": lambda coords: encode_mat(X=coords),
    "mat, views last": lambda coords: encode_mat(a={"b": coords.T}, note="text"),
    "mat, not compressed": lambda coords: capture_bytes(savemat, {"a": {"b": build_cell_array(coords)}}),
    "mat, cells": lambda coords: encode_mat(views=build_cell_array(coords)),
}


@pytest.mark.parametrize("file_format", ENCODERS)
def test_format_round_trips_without_file_suffix(write_file, file_format):
    for seed in range(5):
        assert_array_equal(
            read_views(write_file(ENCODERS[file_format](sample_coords(seed)))).coords, sample_coords(seed)
        )
        if file_format != "coco":
            shapes = sample_coords(seed, 3)
            assert_array_equal(read_shapes(write_file(ENCODERS[file_format](shapes))).coords, shapes)


ALL_ENCODERS = ENCODERS | {
    name: lambda coords, build_rows=build_rows: format_table(*build_rows(coords))
    for name, build_rows in ROW_BUILDERS.items()
}
ALL_ENCODERS["pts"] = lambda coords: encode_pts(coords[0])


@pytest.mark.parametrize("file_format", ALL_ENCODERS)
def test_dimension_mismatch_error_names_correct_reader(write_file, file_format):
    with pytest.raises(ValueError, match="Use read_views"):
        read_shapes(write_file(ALL_ENCODERS[file_format](sample_coords(0))))
    if file_format != "coco":
        with pytest.raises(ValueError, match="Use read_shapes"):
            read_views(write_file(ALL_ENCODERS[file_format](sample_coords(0, 3))))


@pytest.mark.parametrize("file_format", ALL_ENCODERS)
def test_corrupt_file_raises_only_value_error(write_file, rng, file_format):
    content = ALL_ENCODERS[file_format](sample_coords(3))
    content = content if isinstance(content, bytes) else content.encode()
    messages = []
    for offset in rng.integers(len(content), size=12):
        for corrupted in (
            content[:offset],
            content[:offset] + bytes([rng.integers(256)]) + content[offset + 9 :],
        ):
            try:
                read_views(path := write_file(corrupted))
            except ValueError as error:
                messages.append(str(error))
    assert messages
    assert all(message.startswith(f"{path}: ") for message in messages)


@pytest.mark.parametrize(
    "header",
    [
        "a_x,a_y,b_x,b_y",
        "a.x,a.y,b.x,b.y",
        "A X,A Y,B X,B Y",
        "x_a,y_a,x_b,y_b",
        "aX,aY,bX,bY",
        "a (x),a (y),b (x),b (y)",
    ],
)
def test_wide_header_spellings_are_parsed(write_file, header):
    views = read_views(write_file(f"index,sex,{header}\n9,f,1,2,3,4\n8,m,5,,7,8\n"))
    assert_array_equal(views.coords, [[[1, 2], [3, 4]], [[NAN, NAN], [7, 8]]])
    assert ([name.lower() for name in views.points], views.labels) == (["a", "b"], None)


def test_wide_columns_are_paired_by_name(write_file):
    assert read_views(write_file("x1,x2,y2,y1\n1,2,3,4\n")).coords.tolist() == [[[1, 4], [2, 3]]]


def test_point_names_are_case_sensitive_only_within_view(write_file):
    assert read_views(write_file("view,point,x,y\n1,Tip,1,2\n2,tip,3,4\n")).points == ("Tip",)
    assert read_views(write_file("view,point,x,y\n1,A,1,2\n1,a,3,4\n")).points == ("A", "a")


def test_deeplabcut_applies_min_likelihood_and_skips_scene_points(write_file):
    path = write_file(
        "scorer,n,n,n,n,n,n,n,n,n,n,n,n\n"
        "individuals,m2,m2,m2,m10,m10,m10,m10,m10,m10,single,single,single\n"
        "bodyparts,ear,ear,ear,tail,tail,tail,ear,ear,ear,cage,cage,cage\n"
        "coords,x,y,likelihood,x,y,likelihood,x,y,likelihood,x,y,likelihood\n"
        "0,1,2,0.6,3,4,0.59,5,,0.9,7,8,1\n"
    )
    with pytest.warns(UserWarning, match="min_likelihood=0.6.*: 1.$"):
        views = read_views(path)
    assert (views.labels.tolist(), views.points) == (["m2", "m10"], ("ear", "tail"))
    assert_array_equal(views.coords, [[[1, 2], [NAN, NAN]], [[NAN, NAN], [NAN, NAN]]])
    assert read_views(path, min_likelihood=0.5).coords[1, 1].tolist() == [3, 4]
    assert read_views(path, variable="single").coords.tolist() == [[[7, 8]]]
    with pytest.raises(ValueError, match="between 0 and 1"):
        read_views(path, min_likelihood=60)


def test_deeplabcut_joins_three_index_columns(write_file):
    views = read_views(
        write_file("scorer,,,me,me\nbodyparts,,,1,1\ncoords,,,x,y\nlabeled-data,007,img1.png,3,4\n")
    )
    assert (views.ids.tolist(), views.coords.tolist()) == (["labeled-data/007/img1.png"], [[[3, 4]]])


def test_sleap_untracked_instances_get_unique_ids(write_file):
    views = read_views(write_file("track,frame_idx,a.x,a.y,b.x,b.y\n,0,1,2,3,4\n,0,5,6,7,8\nfly,0,9,9,9,9\n"))
    assert views.labels.tolist() == ["fly", "untracked", "untracked"]
    assert (views.ids.tolist(), views.coords[:, 0, 0].tolist()) == (["0", "0", "0#2"], [9, 1, 5])


def test_coco_categories_with_different_points_require_variable(write_file):
    categories = [
        {"id": 1, "name": "cat", "keypoints": ["a", "b"]},
        {"id": 2, "name": "car", "keypoints": ["c"]},
    ]
    annotations = [
        {"id": 7, "image_id": 3, "category_id": 1, "track_id": 4, "keypoints": [5, 6, 0, 0, 0, 1]},
        {"id": 8, "image_id": 3, "category_id": 2, "keypoints": [1, 2, 2]},
    ]
    images = [{"id": 3, "file_name": "a.png"}]
    path = write_file(json.dumps({"categories": categories, "annotations": annotations, "images": images}))
    with pytest.raises(ValueError, match='variable="cat" or variable="car"'):
        read_views(path)
    views = read_views(path, variable="cat")
    assert_array_equal(views.coords, [[[NAN, NAN], [0, 0]]])
    assert (views.labels.tolist(), views.ids.tolist()) == (["4"], ["a.png#7"])


def test_tps_masks_only_points_with_all_coordinates_minus_one(write_file):
    specimen = (
        "lm=5\n-1 -1\n-1 3\n-2 -2\n-1,000 -1,000\n-0,5 -0,5\nCURVES=1\nPOINTS=1\n9 9\nID=007\nSCALE=2,0\n"
    )
    views = read_views(write_file(specimen + "LM=0\nID=NA\n"))
    assert_array_equal(views.coords[0], [[NAN, NAN], [-2, 6], [-4, -4], [NAN, NAN], [-1, -1]])
    assert np.isnan(views.coords[1]).all()
    assert (views.labels.tolist(), views.named) == (LABELS, False)


def test_tps_rejects_mixed_units(write_file):
    scaled, unscaled = "LM=1\n1 2\nSCALE=0.5\n", "LM=1\n3 4\n"
    write_file(scaled, "specimens/a.tps")
    for path in (write_file(scaled + unscaled), write_file(unscaled, "specimens/b.tps").parent):
        with pytest.raises(ValueError, match=r'units.*variable="pixels"'):
            read_views(path)
        assert read_views(path, variable="pixels").coords.tolist() == [[[1, 2]], [[3, 4]]]


def test_slicer_converts_to_lps_and_masks_unplaced_points(write_file):
    rows = [f"n,{n},2,3,0,0,0,1,1,1,0,ape_LM1-{n},,\r,{status},0\n" for n, status in ((1, 2), (2, 2), (3, 0))]
    write_file(
        "# Markups fiducial file version = 5.6\n# CoordinateSystem = RAS\n" + "".join(rows), "skulls/ape.fcsv"
    )
    points = [{"label": f"F_{n}", "position": [n, 2, 3]} for n in (1, 2, 3)]
    points[0] |= {"positionStatus": "undefined", "position": ""}
    path = write_file(json.dumps({"markups": [{"controlPoints": points}]}), "skulls/man.mrk.json")
    views = read_shapes(path.parent)
    assert_array_equal(
        views.coords, [[[-1, -2, 3], [-2, -2, 3], [NAN] * 3], [[NAN] * 3, [2, 2, 3], [3, 2, 3]]]
    )
    assert (views.labels.tolist(), views.named) == (["ape", "man"], False)

    write_file(json.dumps({"markups": [{"controlPoints": points[2:]}]}), "skulls/part.mrk.json")
    assert_array_equal(read_shapes(path.parent).coords[2], [[NAN] * 3, [NAN] * 3, [3, 2, 3]])
    with pytest.raises(ValueError, match="Use read_shapes"):
        read_views(path)


def test_sibling_arrays_supply_labels_and_point_names(write_file, rng):
    variables = {"coords": rng.random((4, 5, 2)), "labels": ["007", "NA", "NA", "a"], "points": list("abcde")}
    for content in (capture_bytes(np.savez, **variables), encode_mat(data=variables)):
        views = read_views(write_file(content))
        assert (views.labels.tolist(), views.points) == (variables["labels"], tuple("abcde"))


def test_ambiguous_array_error_lists_variables(write_file, rng):
    coords = rng.random((4, 5, 2))
    cases = [
        (capture_bytes(np.savez, a=coords + 1, b=coords), "b"),
        (capture_bytes(np.save, coords.T), "array[coord,point,view]"),
        (encode_mat(u_x=coords[..., 0].T, u_y=coords[..., 1].T), "u_x+u_y[point,view]"),
    ]
    for content, variable in cases:
        for invalid_variable in (None, "other"):
            with pytest.raises(ValueError, match="Choose with") as error_info:
                read_views(write_file(content), variable=invalid_variable)
            assert f'variable="{variable}"' in str(error_info.value)
        assert_array_equal(read_views(write_file(content), variable=variable).coords, coords)
    transposed = read_views(write_file(capture_bytes(np.save, coords)), variable="array[point,view,coord]")
    assert_array_equal(transposed.coords, coords.swapaxes(0, 1))


def write_mat_v73(path, **dataset):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("X", **dataset).attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return path


def test_mat_v73_round_trips(tmp_path):
    # HDF5 reverses MATLAB's axis order, so MATLAB's shape is (2, points, views).
    assert_array_equal(
        read_views(write_mat_v73(tmp_path / "a.mat", data=sample_coords(0))).coords, sample_coords(0)
    )


def test_subdirectories_supply_labels_and_other_files_are_skipped(write_file, rng, tmp_path):
    coords = rng.random((3, 4, 2))
    for view, name in zip(coords, ["007/v2.pts", "007/v10.PTS", "NA/day/v2.pts"], strict=True):
        write_file(encode_pts(view), f"set/{name}")
    for ignored_name in (".DS_Store", "007/._v2.pts", "NA/v2.png", "README.txt", "__MACOSX/a.pts"):
        write_file(b"\0\1", f"set/{ignored_name}")
    views = read_views(tmp_path / "set")
    assert_array_equal(views.coords, coords)
    assert (views.labels.tolist(), views.ids.tolist()) == (["007", "007", "NA"], ["v2", "v10", "day/v2"])
    with pytest.raises(ValueError, match=r"short\.pts has 3 points, but other files have 4"):
        read_views(write_file(encode_pts(coords[0, :3]), "set/short.pts").parent)


def test_directory_files_are_merged_by_point_name(write_file):
    write_file("view,point,x,y\n1,a,1,2\n1,b,3,4\n2,a,5,6\n", "set/cup.csv")
    views = read_views(write_file("point,x,y\nc,7,8\nA,9,0\n", "set/jug.csv").parent)
    assert (views.labels.tolist(), views.ids.tolist()) == (["cup", "cup", "jug"], ["cup/1", "cup/2", "jug"])
    assert views.points == ("c", "a", "b")
    assert_array_equal(views.coords[2], [[7, 8], [9, 0], [NAN, NAN]])
    with pytest.raises(ValueError, match=r"pot\.csv has no point in common"):
        read_views(write_file("point,x,y\nz,1,2\n", "set/pot.csv").parent)


INVALID_FILES = {
    "no column for y of point 'c'": "a_x,a_y,b_x,b_y,c_x\n1,2,3,4,5\n",
    "no column for z of point 'b'": "a_x,a_y,a_z,b_x,b_y\n1,2,3,4,5\n",
    "line 3 is a duplicate row": "view,x1,y1,x2,y2\na,1,2,3,4\na,1,2,3,4\n",
    "truncated": "view,x1,y1,x2,y2\na,1,2,3,4\nb,1,2",
    "line 1 contains coordinates": "a,1,2,3,4\nview,x1,y1,x2,y2\nb,1,2,3,4\n",
    "line 2 has an unmatched quote": 'view,point,x,y\n"1,a,1,2\n2,a,1,2\n',
    "may have a decimal comma": "view;point;x;y\n1;a;1,5;1.234\n",
    "line 2 has an unmatched quote, or": 'view,point,x,y\n"1,a,1,2\n2",a,1,2\n',
    "line 3 is a row of totals": "point,x,y\na,1,2\nTotal,1,2\n",
    "line 2 has a null byte": "view,point,x,y\n1,a,1,2\0\n",
    "line 4 has 1 fields": "bodyparts,a,a\ncoords,x,y\n0,1,2\nThe end\n",
    "requires a row 'bodyparts'": "coords,x,y\n0,1,2\n",
    "declares 99999999999999 landmarks, but 1 follow": "LM=99999999999999\n1 2\n",
    "line 3 has 2. Mark missing": "LM=1\n1 2\nLM=2\n1 2\n3 4\n",
    "SCALE = '0'": "LM=1\n1 2\nSCALE=0\n",
    "n_points is 2, but 1": "n_points: 2\n{\n1 2\n}\n",
    "damaged.*line 1": '{"annotations": [',
    "it has no people": '{"people": []}',
    "not COCO": '{"animals": []}',
    "damaged.*recursion": '{"a":' * 100_000,
    "has 4 numbers": '{"annotations": [{"keypoints": [1, 2, 2, 4]}]}',
    "pickled objects": capture_bytes(np.save, np.array([{}])),
    "is infinite": capture_bytes(np.save, np.full((4, 5, 2), np.inf)),
    r"It contains a \(4, 4\)": capture_bytes(np.savez, a=np.eye(4)),
    "'labels' has 1 entries": capture_bytes(np.savez, a=np.zeros((4, 5, 2)), labels=["a"]),
    "a variable is damaged": capture_bytes(savemat, {"X": np.eye(3)}).replace(b"\x09\0\0\0H", b"\x99\0\0\0H"),
    "cannot be read as HDF5": b"\x89HDF\r\n\x1a\n",
    "limit of 500 characters": f"point,x,y\n{'a' * 501},1,2\n",
    "too few points in common": "view,point,x,y\n" + "".join(f"{n},{n},1,2\n" for n in range(999)),
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_file_error_names_cause(write_file, message):
    with pytest.raises(ValueError, match=f"file: .*{message}"):
        read_views(write_file(INVALID_FILES[message]))


def test_declared_size_is_checked_before_decompression(write_file, tmp_path):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.npy", b"")
        archive.infolist()[0].file_size = 2**30
    compressed = zlib.compress(struct.pack("<II", 14, 2**30))
    for path in (
        write_file(file.getvalue(), "a.npz"),
        write_file(encode_mat() + struct.pack("<II", 15, len(compressed)) + compressed, "a.mat"),
        write_mat_v73(tmp_path / "b.mat", shape=(2**20, 2**7, 2), dtype=float, chunks=True),
    ):
        with pytest.raises(ValueError, match="would decompress to"):
            read_views(path)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_POINTS"])
@pytest.mark.parametrize("file_format", ["long", "deeplabcut", "tps", "npy"])
def test_size_limits_are_enforced(write_file, monkeypatch, limit, file_format):
    monkeypatch.setattr(limits, limit, 15)
    with pytest.raises(ValueError, match="limit"):
        read_views(write_file(ALL_ENCODERS[file_format](sample_coords(0))))


def test_multi_batch_table_round_trips_and_reports_line_number(write_file, rng):
    coords = rng.standard_normal((3000, 20, 2)).round(3)
    text = format_table(*build_wide_rows(coords))
    assert_array_equal(read_views(write_file(text)).coords, coords)
    with pytest.raises(ValueError, match="line 3002: part 0_y = 'oops'"):
        read_views(write_file(text + "a,1,2,oops\n"))
