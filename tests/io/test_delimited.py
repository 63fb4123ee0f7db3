"""Long tables in the dialects and encodings that spreadsheets produce."""

import numpy as np
import pytest
from helpers import build_long_table

import bayesview as bv

LABELS = ["007", "NA", "café"]


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content):
        path = tmp_path / "views.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return bv.read_views(path)

    return write_and_read


def to_csv(table, **options):
    return table.to_csv(index=False, **options)


DIALECTS = {
    "default": to_csv,
    "semicolons": lambda table: to_csv(table, sep=";", decimal=","),
    "quoted decimal commas": lambda table: to_csv(table, decimal=","),
    "tabs in UTF-16": lambda table: to_csv(table, sep="\t").encode("utf-16"),
    "CRLF in cp1252": lambda table: to_csv(table, lineterminator="\r\n").encode("cp1252"),
    "byte-order mark": lambda table: to_csv(table).encode("utf-8-sig"),
    "uppercase and spaces": lambda table: to_csv(table.rename(columns=str.upper)).replace(",", " , "),
    "title and blank rows": lambda table: "Landmarks, day 1\n\n" + to_csv(table).replace("\n", "\n,,,,\n\n"),
    "shuffled rows": lambda table: to_csv(table.sample(frac=1, random_state=0)),
    "extra columns": lambda table: table[table.columns[::-1]].assign(note="a, b").to_csv(),
    "concatenated files": lambda table: to_csv(table[:11]) + to_csv(table[11:]),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_long_table_round_trips_in_each_dialect(read_content, rng, dialect):
    coords = np.round(rng.standard_normal((3, 11, 2)) * 50, 4)
    views = read_content(DIALECTS[dialect](build_long_table(coords, LABELS)))
    np.testing.assert_array_equal(views.coords, coords)
    assert views.labels.tolist() == LABELS
    assert views.ids.tolist() == ["0", "1", "2"]
    assert views.points == tuple(f"p{index}" for index in range(11))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("view,point,x,y\n", "no rows"),
        ("view,point,x\n1,a,2\n", "lacks y"),
        ("view,point,x,x,y\n1,a,2,2,3\n", "two columns named x"),
        ("view,point,x,y\n1,a,1,2\n1,a,1,2\n", "line 3 is a duplicate row: view '1', point 'a'"),
        ("view,point,x,y\n1,a,1,two\n", "line 2: y = 'two' is not a number"),
        ("view,point,x,y\n1,a,1,-inf\n", "line 2: y = '-inf' is infinite"),
        ("view,point,x,y\n1,a,1,5,2,5\n", "line 2 has 6 fields"),
        ('view,point,x,y\n1,a,"1,234",5\n', "thousands separator"),
        ("view,point,x,y\n1,a,1,2\n,b,1,2\n", "line 3 has no view"),
        pytest.param(bytes(range(256)) * 4, "not a text file|header must name", id="binary"),
    ],
)
def test_invalid_table_error_names_file_and_cause(read_content, content, message):
    with pytest.raises(ValueError, match=rf"views\.csv: .*({message})"):
        read_content(content)


def test_observers_match_table_points_by_name(read_content, scene, world):
    observer = bv.MAPObserver(world).fit(read_content(to_csv(build_long_table(scene.views, scene.labels))))
    target_table = build_long_table(scene.targets)
    reversed_targets = read_content(to_csv(target_table[::-1]))
    assert reversed_targets.points[0] == "p7"
    np.testing.assert_allclose(
        observer.log_likelihood(reversed_targets)[::-1], observer.log_likelihood(scene.targets), atol=1e-6
    )
    with pytest.raises(ValueError, match=r"lack \['p7'\] and also have \['tail'\]"):
        observer.predict(read_content(to_csv(target_table.replace("p7", "tail"))))
    with pytest.raises(ValueError, match="View '1' is missing point 'p2'"):
        bv.GRBFObserver().fit(read_content(to_csv(target_table.drop(10))), scene.target_labels)
