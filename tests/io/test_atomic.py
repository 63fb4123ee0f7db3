"""Writes that fail partway leave no partial output."""

import contextlib
import errno
import os
import stat
from functools import partial

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import bayesview as bv
from bayesview.io.atomic import check_writable, write_atomically
from bayesview.io.tables import write_table
from bayesview.plots.figures import save_figure

COORDS = np.random.default_rng(0).random((500, 8, 2))


def build_figure():
    figure = Figure()
    figure.subplots().plot(COORDS[:, 0])
    return figure


# Each factory returns a function that writes to a given path.
WRITER_FACTORIES = {
    "output.csv": lambda: partial(write_table, pd.DataFrame(COORDS[..., 0])),
    "output.bayesview": lambda: bv.TemplateObserver(bv.World(0.1)).fit(COORDS, np.arange(500) % 2).save,
    "output.png": lambda: partial(save_figure, build_figure()),
    "output.pdf": lambda: partial(save_figure, build_figure()),
}


@contextlib.contextmanager
def expect_file_size_error(max_bytes):
    """Limit this process's files to `max_bytes`, and assert that the block exceeds the limit."""
    resource = pytest.importorskip("resource")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        with pytest.raises(OSError, match=f"Errno {errno.EFBIG}"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def test_interrupted_write_preserves_existing_file(tmp_path):
    def write_and_interrupt():
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("partial")
            raise KeyboardInterrupt

    path = tmp_path / "output.csv"
    path.write_text("original")
    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["original"]


@pytest.mark.parametrize("file_name", WRITER_FACTORIES)
def test_failed_write_preserves_existing_file(tmp_path, file_name):
    write_file, path = WRITER_FACTORIES[file_name](), tmp_path / file_name
    write_file(path)
    original = path.read_bytes()
    with expect_file_size_error(len(original) // 2):
        write_file(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [original]


def test_failed_experiment_export_leaves_no_files(tmp_path):
    experiment = bv.Experiment.identification(observers=["grbf", "linear-combination"], objects=2, trials=4)
    with expect_file_size_error(1000):
        experiment.export(tmp_path / "wires")
    assert not list(tmp_path.iterdir())


def test_study_resumes_after_failed_write(tmp_path):
    study = bv.Study(observers=["linear-combination"], trials=100)
    expected = study.run().table
    with expect_file_size_error(2000):
        study.run(tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["cells"]
    pd.testing.assert_frame_equal(study.run(tmp_path).table, expected)


@pytest.mark.skipif(os.name != "posix", reason="Requires POSIX permissions.")
@pytest.mark.parametrize("file_name", WRITER_FACTORIES)
def test_overwrite_keeps_permissions_and_respects_read_only(tmp_path, file_name):
    write_file, path = WRITER_FACTORIES[file_name](), tmp_path / file_name
    path.write_text("original")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=file_name):
        write_file(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["original"]
    path.chmod(0o640)
    os.utime(path, (0, 0))
    write_file(path)
    assert path.read_bytes() != b"original"
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_mtime > 0) == (0o640, True)


@pytest.mark.parametrize(
    ("name", "is_directory", "expected"),
    [
        ("file/new.csv", False, NotADirectoryError),
        ("file", True, NotADirectoryError),
        (".", False, IsADirectoryError),
        ("read_only/new/new.csv", False, PermissionError),
        ("n" * 300, False, OSError),
    ],
    ids=["parent_is_file", "is_file", "is_directory", "read_only_parent", "long_name"],
)
def test_check_writable_names_the_path(tmp_path, name, is_directory, expected):
    (tmp_path / "file").touch()
    (tmp_path / "read_only").mkdir(0o555)
    check_writable(tmp_path / "new" / "new.csv")
    with pytest.raises(expected) as error:
        check_writable(tmp_path / name, is_directory)
    assert error.value.filename == str(tmp_path / name)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "read_only"]


def test_study_checks_outputs_before_running(tmp_path):
    (tmp_path / "results.csv").mkdir()
    with pytest.raises(IsADirectoryError, match=r"results\.csv"):
        bv.Study(observers=["linear-combination"], trials=50).run(tmp_path)
    assert not list(tmp_path.rglob("*.npz"))
