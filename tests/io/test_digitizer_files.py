"""Coordinates, identities and missing points in the files of digitizing programs and spreadsheets."""

import gzip
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from landmark_files import (
    POINTS,
    SHAPES,
    VIEWS,
    build_long_rows,
    format_rows,
    format_tps,
    mask_point,
    write_csv,
    write_text,
)
from numpy.testing import assert_array_equal

import bayesview as bv


@pytest.fixture(autouse=True)
def use_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("ids", "is_counter"),
    [
        ([0, 1, 2, 0, 1, 2], True),
        ([0, 1, 3, 4, 7, 8], True),
        ([4, 2, 0, 1, 5, 3], True),
        ([0] * 6, True),
        ([0, 0, 1, 1, 2, 2], False),
        ([1, 1, 2, 2, 3, 3], False),
        ([4071, 4072, 4073] * 2, False),
    ],
)
def test_tps_counter_is_not_an_identity(ids, is_counter):
    path = write_text("wings.tps", format_tps(VIEWS, ids))
    labels = bv.read_views(path).labels
    assert labels is None if is_counter else labels.tolist() == list(map(str, ids))
    assert bv.read_views(path, variable="ID").labels.tolist() == list(map(str, ids))


def test_tps_ids_that_restart_from_one_are_ambiguous():
    with pytest.raises(ValueError, match='variable="ID"'):
        bv.read_views(write_text("wings.tps", format_tps(VIEWS, [1, 2, 3] * 2)))
    for name, views in (("gnats", VIEWS[:3]), ("midges", VIEWS[3:])):
        write_text(f"wings/{name}.tps", format_tps(views, [1, 2, 3]))
    assert len(set(bv.read_views("wings").labels)) == 6


def test_tps_files_that_each_have_id_one_are_different_objects():
    for name, view in zip(("gnat", "midge"), VIEWS, strict=False):
        write_text(f"wings/{name}.tps", format_tps([view], [1]))
    assert bv.read_views("wings").labels.tolist() == ["gnat", "midge"]


def test_tps_name_on_count_line_is_label():
    views = bv.read_views(
        write_text("wings.tps", f"LM=4 gnat\n{format_rows(VIEWS[0])}LM=4 midge\n{format_rows(VIEWS[1])}")
    )
    assert_array_equal(views, VIEWS[:2])
    assert views.labels.tolist() == ["gnat", "midge"]


@pytest.mark.parametrize(
    ("points", "value"), [(slice(None), 0), (slice(2), 0), (1, 9999), (1, -999), (1, 1998)]
)
def test_placeholder_is_missing_in_scaled_tps_and_tables(points, value):
    expected = mask_point(VIEWS[:4], 1, points)
    coords = np.nan_to_num(expected, nan=value)
    header, *rows = build_long_rows()
    table = pd.DataFrame(rows, columns=header).assign(x=coords[..., 0].ravel(), y=coords[..., 1].ravel())
    for source, scale in (
        (write_text("wings.tps", format_tps(coords, "abcd", "SCALE=0.5\n")), 0.5),
        (table, 1),
    ):
        with pytest.warns(UserWarning, match=rf"placeholders.*: {np.isnan(expected).sum() // 2}\."):
            assert_array_equal(bv.read_views(source), expected * scale)


@pytest.mark.parametrize(
    "view",
    [
        [[0, 0], [300, 5], [10, 400]],
        [[-1, -1], [1, -2], [30, 4]],
        [[0, 0], [0, 0], [0, 50], [50, 0]],
        [[999, 999], [900, 20], [5, 7]],
    ],
)
def test_ordinary_coordinates_are_not_placeholders(view):
    assert bv.read_views(write_csv("view.csv", "xy", *view)).coords.tolist() == [view]


def write_skulls(*label_lists, suffix=".mrk.json"):
    """Write one of SHAPES for each string of labels."""
    for name, shape, labels in zip("abc", SHAPES, label_lists, strict=False):
        points = list(zip(labels.split(), shape.tolist(), strict=False))
        markup = {"controlPoints": [{"label": label, "position": xyz} for label, xyz in points]}
        contents = {
            ".mrk.json": json.dumps({"markups": [markup]}),
            ".fcsv": "# Markups fiducial file version = 4.11\n# CoordinateSystem = LPS\n"
            + "".join(f"0,{x},{y},{z},0,0,0,1,1,1,0,{label},,\n" for label, (x, y, z) in points),
            ".csv": "label,r,a,s,defined\n"
            + "".join(f"{label},{-x},{-y},{z},1\n" for label, (x, y, z) in points),
        }
        write_text(f"skulls/{name}{suffix}", contents[suffix])
    return "skulls"


@pytest.mark.parametrize("suffix", [".mrk.json", ".fcsv", ".csv"])
@pytest.mark.parametrize(
    "label_lists",
    [
        ("F-1 F-2 F-4 F-5", "F-1 F-3 F-4 F-5"),
        ("F-1 F-2 F-3 F-4", "F-1 F-5 F-3 F-4"),
        ("F-1 F-2 F-3 F-4", "F-1 F-4 F-2 F-3"),
        ("F-1 F-2 a_curve-1 a_curve-2", "F-1 F-2 b_curve-1 b_curve-2"),
        ("a-1 a-2 a_curve-1 a_curve-2", "b-1 b-2 b_curve-1 b_curve-2"),
        ("nasion bregma a-3 a-4", "nasion bregma b-7 b-8"),
    ],
)
def test_slicer_automatic_labels_are_matched_by_order(label_lists, suffix):
    assert_array_equal(bv.read_shapes(write_skulls(*label_lists, suffix=suffix)), SHAPES[:2])


def test_slicer_typed_labels_are_matched_by_name():
    shapes = bv.read_shapes(write_skulls("L-1 L-2 R-1 R-2", "R-2 R-1 L-2 L-1"))
    assert_array_equal(shapes, [SHAPES[0], SHAPES[1, ::-1]])


def test_landmark_editor_points_are_one_shape():
    rows = [[f"S{index:03d}", *(f"{value:.7e}" for value in point)] for index, point in enumerate(SHAPES[0])]
    assert_array_equal(
        bv.read_shapes(write_text("jaw.pts", f"Version 1.0\n4\n{format_rows(rows)}")), SHAPES[:1]
    )
    with pytest.raises(ValueError, match="declares 4 points, but 3 follow"):
        bv.read_shapes(write_text("jaw.pts", f"Version 1.0\n4\n{format_rows(rows[:3])}"))


@pytest.mark.parametrize("label_position", ["L", "B", "E"])
def test_nts_reads_labels_and_declared_missing_value(label_position):
    expected, labels = mask_point(SHAPES, 1, 2), ["ape", "man", "007"]
    rows = np.nan_to_num(expected, nan=77).reshape(3, -1).tolist()
    bodies = {
        "L": [labels, *np.reshape(rows, (-1, 3))],
        "B": [[label, *row] for label, row in zip(labels, rows, strict=True)],
        "E": [[*row, label] for label, row in zip(labels, rows, strict=True)],
    }
    content = f'" skulls\n1 3{label_position} 12 1 77 DIM=3\n{format_rows(bodies[label_position])}'
    shapes = bv.read_shapes(write_text("skulls.nts", content))
    assert_array_equal(shapes, expected)
    assert shapes.labels.tolist() == labels


def test_stereomorph_scaled_and_pixel_landmarks_agree():
    def format_matrix(name, view):
        rows = "".join(f"\t\tleft {point}\t{x}\t{y}\n" for point, (x, y) in zip(POINTS, view, strict=True))
        return f"\t<{name} type=matrix rownames=TRUE colnames=FALSE nrow=4 ncol=2 >\n{rows}\t</{name}>\n"

    view = mask_point(VIEWS, 0, 1)[0]
    matrices = format_matrix("landmarks.pixel", view) + format_matrix("landmarks.scaled", view * [2, -2])
    content = f"<shapes type=list>\n\t<scaling.units type=vector >cm</scaling.units>\n{matrices}</shapes>\n"
    path = write_text("mug.txt", content.replace("nan", "NA"))
    scaled, pixels = bv.read_views(path), bv.read_views(path, variable="pixels")
    assert_array_equal([pixels.coords[0], scaled.coords[0]], [view, view * [2, -2]])
    assert (scaled.points[0], scaled.unit, scaled.y_axis, pixels.y_axis) == ("left snout", "cm", "up", "down")


@pytest.mark.parametrize("label", ["leaf.tif", "leaf.tif:{view:04d}-{point:04d}"])
def test_imagej_results_have_one_view_per_slice(label):
    rows = [
        [4 * view + point + 1, label.format(view=view, point=point), *VIEWS[view, point], view + 1]
        for view in range(3)
        for point in range(4)
    ]
    header = [" ", "Label", "X", "Y", "Slice"]
    views = bv.read_views(write_csv("Results.csv", header, *rows))
    assert_array_equal(views, VIEWS[:3])
    assert (views.labels, views.y_axis) == (None, "down")
    with pytest.raises(ValueError, match=r"'leaf\.tif/3' has 3 points"):
        bv.read_views(write_csv("Results.csv", header, *rows[:-1]))


@pytest.mark.parametrize(
    ("variable", "axes"),
    [("[view*coord,point]", (0, 2, 1)), ("[coord*view,point]", (2, 0, 1)), ("[view,point*coord]", (0, 1, 2))],
)
def test_measurement_matrix_requires_its_layout(variable, axes):
    path = write_text("tracks.txt", format_rows(VIEWS.transpose(axes).reshape(-1, 4 if axes[2] == 1 else 8)))
    with pytest.raises(ValueError, match="Choose with") as error_info:
        bv.read_views(path)
    assert variable in str(error_info.value)
    assert_array_equal(bv.read_views(path, variable=variable), VIEWS)


def test_workbook_gzip_and_data_frame_equal_csv():
    header, *rows = build_long_rows(["007", "007", "NA", "NA"])
    table = pd.DataFrame(rows, columns=header)
    Path("points.csv.gz").write_bytes(gzip.compress(table.to_csv(index=False).encode()))
    with pd.ExcelWriter("points.xlsx") as writer:
        pd.DataFrame({"note": ["day 1"]}).to_excel(writer, sheet_name="notes")
        table.to_excel(writer, sheet_name="points", index=False, startrow=2, startcol=1)
    for source in (
        "points.xlsx",
        "points.csv.gz",
        table,
        table.set_index(header[:3]),
        table.astype({"object": "category", "x": "Float64"}),
    ):
        views = bv.read_views(source)
        assert_array_equal(views, VIEWS[:4])
        assert (views.labels.tolist(), views.points) == (["007", "007", "NA", "NA"], POINTS)
    with pd.ExcelWriter("points.xlsx", mode="a") as writer:
        table[:4].to_excel(writer, sheet_name="more")
    with pytest.raises(ValueError, match='variable="points" or variable="more"'):
        bv.read_views("points.xlsx")
    assert_array_equal(bv.read_views("points.xlsx", variable="more"), VIEWS[:1])


def test_missing_label_is_an_error():
    header, *rows = build_long_rows(["vole", "vole", None, "shrew"])
    np.savez("views.npz", X=VIEWS[:4], labels=[1, 1, np.nan, 2])
    for source in (pd.DataFrame(rows, columns=header), "views.npz"):
        with pytest.raises(ValueError, match=r"line 9 has no object|entry 2 of 'labels' is missing"):
            bv.read_views(source)


@pytest.mark.parametrize(
    ("rows", "column", "spelling"),
    [
        ([6], 0, "Vole"),
        ([6], 0, "vloe"),
        ([6], 0, "<b>vole</b>"),
        ([9, 10, 11, 12], 0, "VOLE"),
        ([9, 10, 11, 12], 0, "volle"),
        ([6], 1, "side"),
        ([5], 2, "snuot"),
    ],
)
def test_misspelling_makes_no_new_object_view_or_point(rows, column, spelling):
    table = build_long_rows(["vole"] * 3 + ["shrew"] * 3)
    for row in rows:
        table[row][column] = spelling
    with pytest.raises(ValueError, match=f"'{spelling}'.*exact_names=True"):
        bv.read_views(path := write_csv("points.csv", *table))
    views = bv.read_views(path, exact_names=True)
    assert spelling in (views.labels, views.ids, views.points)[column]


@pytest.mark.parametrize(("column", "spelling"), [(0, " vole\N{NO-BREAK SPACE}"), (1, "V 1"), (2, "Snout.")])
def test_other_spelling_of_view_or_point_is_merged(column, spelling):
    table = build_long_rows()
    table[5][column] = spelling
    views = bv.read_views(write_csv("points.csv", *table))
    assert_array_equal(views, VIEWS[:4])
    assert (views.points, views.ids[1]) == (POINTS, "v1")


@pytest.mark.parametrize(
    "pair",
    [
        ("A", "a"),
        ("vole", "mole"),
        ("mouseA", "mouseB"),
        ("1_11", "11_1"),
        ("1.1", "1.10"),
        ("wt+", "wt-"),
        ("skull7", "skull7b"),
    ],
)
def test_similar_labels_remain_distinct(pair):
    labels = [pair[0]] * 3 + [pair[1]]
    assert bv.read_views(write_csv("points.csv", *build_long_rows(labels))).labels.tolist() == labels


@pytest.mark.parametrize("source", ["stored.csv", "stored"])
def test_omitted_rows_keep_common_point_order(rng, source):
    header, *rows = build_long_rows(["vole"] * 6)
    for _ in range(5):
        omitted_rows = 4 * np.arange(6) + np.r_[rng.permutation(4), rng.integers(4, size=2)]
        table = pd.DataFrame(rows, columns=header).drop(omitted_rows)
        table.to_csv("stored.csv", index=False)
        for name, view in table.groupby("view"):
            write_text(f"stored/{name}.csv", view.to_csv(index=False))
        assert_array_equal(bv.read_views(source), mask_point(VIEWS, *np.divmod(omitted_rows, 4)))


def test_one_view_in_another_order_keeps_majority_order():
    header, *rows = build_long_rows()
    assert_array_equal(bv.read_views(write_csv("points.csv", header, *rows[3::-1], *rows[4:])), VIEWS[:4])


def test_one_long_name_does_not_multiply_memory():
    def measure_peak(first_name):
        rows = "".join(f"a{view % 9},{view},{point},1,2\n" for view in range(20_000) for point in "pq")
        path = write_text("points.csv", f"object,view,point,x,y\n{first_name},{first_name},p,1,2\n{rows}")
        tracemalloc.start()
        try:
            bv.read_views(path)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak("z" * 500) < 1.3 * measure_peak("z")
