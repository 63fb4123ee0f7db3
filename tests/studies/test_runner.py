import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pandas as pd
import pytest
from distributed import Client, LocalCluster
from helpers import CACHE

import bayesview as bv
from bayesview.studies.cells import Cell
from bayesview.studies.runner import run_cells

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
CLUSTER_OPTIONS = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def start_study_process(spec_path, output_directory, *options):
    """Start `bayesview study`, and return its process once it has stored a cell."""
    arguments = [
        sys.executable,
        "-m",
        "bayesview",
        "study",
        spec_path,
        "--output",
        output_directory,
        *options,
    ]
    process = subprocess.Popen(
        arguments, env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(CACHE)}, stdout=subprocess.DEVNULL
    )
    while not list(output_directory.glob("cells/*.npz")):
        assert process.poll() is None
        time.sleep(0.005)
    return process


@pytest.fixture
def client(monkeypatch):
    """A client whose one worker is a thread of this process, and so shares its environment."""
    monkeypatch.setenv(PREALLOCATE, "true")
    with (
        LocalCluster(n_workers=1, processes=False, protocol="tcp://", **CLUSTER_OPTIONS) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_client_gives_the_same_table(spec_path, expected_csv, client, tmp_path):
    bv.Study.read(spec_path).run(tmp_path, scheduler=client)
    assert (tmp_path / "results.csv").read_bytes() == expected_csv


def test_worker_disables_preallocation_before_the_backend_starts(monkeypatch):
    monkeypatch.delenv(PREALLOCATE, raising=False)
    reports = []

    def inspect_worker():
        from jax._src.xla_bridge import backends_are_initialized

        import bayesview  # noqa: F401  Unpickling a real cell imports it too.

        return os.environ.get(PREALLOCATE), backends_are_initialized()

    run_cells([SimpleNamespace(is_stored=lambda: False, run=inspect_worker, save=reports.append)], 1, None)
    assert reports == [("false", False)]
    assert PREALLOCATE not in os.environ


@pytest.mark.parametrize(("initial", "expected"), [(None, "false"), ("true", "true")])
def test_existing_cluster_disables_preallocation_unless_it_is_set(client, initial, expected):
    if initial is None:
        del os.environ[PREALLOCATE]
    reports = []
    cell = SimpleNamespace(
        is_stored=lambda: False, run=lambda: os.environ.get(PREALLOCATE), save=reports.append
    )
    run_cells([cell], None, client)
    assert reports == [expected]


@pytest.mark.slow
def test_two_workers_give_the_same_table(command, spec_path, expected_csv, tmp_path):
    process = command("study", spec_path, "--output", "out", "--workers", 2, "--trials")
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "out" / "results.csv").read_bytes() == expected_csv
    assert len(pd.read_csv(tmp_path / "out" / "trials.csv")) == 4800


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_scheduler_gives_the_same_table_after_a_worker_is_killed(spec_path, expected_csv, tmp_path):
    with LocalCluster(n_workers=2, **CLUSTER_OPTIONS) as cluster:
        process = start_study_process(spec_path, tmp_path, "--scheduler", cluster.scheduler_address)
        os.kill(cluster.workers[0].pid, signal.SIGKILL)
        assert process.wait(300) == 0
    assert (tmp_path / "results.csv").read_bytes() == expected_csv


@pytest.mark.slow
def test_killed_run_resumes_from_its_stored_cells(spec_path, expected_csv, tmp_path, monkeypatch):
    process = start_study_process(spec_path, tmp_path)
    process.kill()
    process.wait()
    stored_paths, computed_paths, run_cell = set(tmp_path.glob("cells/*.npz")), [], Cell.run
    monkeypatch.setattr(Cell, "run", lambda cell: computed_paths.append(cell.path) or run_cell(cell))
    bv.Study.read(spec_path).run(tmp_path)
    assert len(computed_paths) == 12 - len(stored_paths)
    assert (tmp_path / "results.csv").read_bytes() == expected_csv


def test_multithreaded_worker_gives_the_same_table():
    # Each new point count traces the NumPyro program again.
    study = bv.Study(observers=["nearest-neighbor"], sweep={"points": [5, 6, 7, 9]}, trials=50)
    options = CLUSTER_OPTIONS | {"threads_per_worker": 4}
    with LocalCluster(n_workers=1, processes=False, protocol="tcp://", **options) as cluster:
        actual = study.run(scheduler=cluster).table
    pd.testing.assert_frame_equal(actual, study.run().table)


def test_worker_of_another_version_is_refused(tmp_path):
    (tmp_path / "bayesview").mkdir()
    (tmp_path / "bayesview" / "__init__.py").write_text("import json as models\n__version__ = '0.0.1'\n")
    with LocalCluster(n_workers=1, **CLUSTER_OPTIONS) as cluster, Client(cluster) as client:
        client.run(exec, f"import sys; sys.path.insert(0, {str(tmp_path)!r})", {})
        with pytest.raises(ValueError, match=r"worker has bayesview 0\.0\.1"):
            bv.Study(observers=["nearest-neighbor"], trials=50).run(tmp_path / "out", scheduler=client)
    assert not list(tmp_path.rglob("*.npz"))


@pytest.mark.slow
def test_workers_run_in_a_script_without_a_main_guard(tmp_path):
    script = (
        "import bayesview as bv\nprint(len(bv.Study(observers=['grbf'], trials=50).run(workers=2).table))\n"
    )
    (tmp_path / "script.py").write_text(script)
    process = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=500
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "1\n", "")
