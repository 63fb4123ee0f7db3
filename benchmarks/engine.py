"""Time and error of the engine beside another version of bayesview, through the public calls.

    git worktree add ../baseline 45f1a42
    python benchmarks/engine.py [JOB ...] --baseline ../baseline [--seed N] [--checked N]

Each version runs each job in a process of its own, once to compile and then warm. Objects have 8 points and,
unless the job says otherwise, 3 stored views. Errors are against `plain_oracle`, on `--checked` random pairs.
"""

import argparse
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, delayed
from scipy.special import softmax

import bayesview as bv

ROOT = Path(__file__).parent.parent
_MIN_TIMED_SECONDS, _MAX_REPEATS = 2.0, 5


class Job(NamedTuple):
    """One timed task."""

    task: (
        str  # "predict_proba" or "log_likelihood" with `fit`; "fit" alone; "pair", for matching pairs alone.
    )
    noise: float
    object_count: int
    target_count: int  # For "pair", of each object.
    view_count: int = 3
    baseline_fraction: float = 1.0  # Of the targets, for jobs that would take the baseline minutes.


JOBS = {
    "proba": [Job("predict_proba", noise, 10, 500) for noise in (0.3, 0.5, 1.0)],
    "likelihood": [Job("log_likelihood", noise, 10, 500) for noise in (0.3, 0.5, 1.0)],
    "matching": [Job("pair", 0.1, 100, 200)],
    "many_views": [Job(task, 0.1, 10, 200, count) for count in (12, 100) for task in ("fit", "pair")],
    "large": [Job("predict_proba", noise, 100, 2000, baseline_fraction=0.025) for noise in (0.3, 1.0)],
    "large_low_noise": [Job("predict_proba", 0.1, 100, 10_000)],
}


@cache
def simulate_job(job: Job, seed: int) -> tuple[Any, Any]:
    """Return the stored views (objects, views, 8, 2), and the targets, grouped by object for "pair"."""
    count = job.target_count if job.task == "pair" else job.target_count // job.object_count
    scene = bv.World(job.noise, 1.0).simulate(
        job.object_count, num_views=job.view_count, num_targets=count, random_state=seed
    )
    views = scene.views.reshape(job.object_count, -1, 8, 2)
    if job.task == "pair":
        return views, scene.targets.reshape(job.object_count, -1, 8, 2)
    return views, np.random.default_rng(seed).permutation(scene.targets)


def time_calls(function: Callable[[], Any]) -> tuple[float, float, Any]:
    """Return the seconds of the first call of `function`, the least of the later calls, and its result."""
    seconds = []
    while len(seconds) < 2 or (sum(seconds[1:]) < _MIN_TIMED_SECONDS and len(seconds) <= _MAX_REPEATS):
        start = perf_counter()
        result = function()
        seconds.append(perf_counter() - start)
    return seconds[0], min(seconds[1:]), result


def run_job(job: Job, views: Any, targets: Any) -> tuple[float, float, Any]:
    """Return `time_calls` of `job` in the version of bayesview that this process imported."""

    def fit_observer(views: Any) -> Any:
        labels = np.arange(len(views)).repeat(job.view_count)
        return bv.BayesObserver(bv.World(job.noise, 1.0)).fit(np.concatenate(views), labels)

    if job.task == "fit":
        return time_calls(lambda: fit_observer(views).log_evidence_)
    if job.task != "pair":
        return time_calls(lambda: getattr(fit_observer(views), job.task)(targets))
    pairs = [(fit_observer(one[None]), own) for one, own in zip(views, targets, strict=True)]
    return time_calls(lambda: np.array([observer.log_likelihood(own)[:, 0] for observer, own in pairs]))


def run_in_version(directory: Path, inputs: list[tuple[Job, Any, Any]]) -> list[tuple[float, float, Any]]:
    """Return `run_job` of each of the `inputs`, in a process that imports bayesview from `directory`."""
    with TemporaryDirectory() as temporary:
        path = Path(temporary, "exchange.pickle")
        path.write_bytes(pickle.dumps([(tuple(job), *arrays) for job, *arrays in inputs]))
        search_path = os.pathsep.join([str(directory.resolve()), os.environ.get("PYTHONPATH", "")])
        subprocess.run(
            [sys.executable, __file__, "--worker", path],
            env=os.environ | {"PYTHONPATH": search_path},
            check=True,
        )
        return pickle.loads(path.read_bytes())


@cache
def compute_references(job: Job, seed: int, count: int) -> tuple[Any, Any]:
    """Return an index into the result of `job`, and the oracle's values there."""
    from plain_oracle import estimate_log_evidence

    if job.task == "predict_proba":
        index, values = compute_references(job._replace(task="log_likelihood"), seed, count)
        return index, softmax(values, 1)
    (views, targets), rng = simulate_job(job, seed), np.random.default_rng(seed)

    def estimate_all(sets: list[Any]) -> Any:
        estimate = partial(estimate_log_evidence, noise=job.noise, tol=0.008)
        return np.array([one[0] for one in Parallel(-1)(delayed(estimate)(one) for one in sets)])

    if job.task == "pair":
        columns, rows = np.divmod(
            rng.choice(targets.shape[0] * targets.shape[1], count, replace=False), targets.shape[1]
        )
        index, chosen = (columns, rows), targets[columns, rows]
    else:
        index = slice(-(-count // job.object_count))
        rows, columns = np.indices((index.stop, job.object_count)).reshape(2, -1)
        chosen = targets[rows]
    distinct, owner = np.unique(columns, return_inverse=True)
    values = (
        estimate_all(list(np.concatenate([views[columns], chosen[:, None]], 1)))
        - estimate_all(list(views[distinct]))[owner]
    )
    return index, values if job.task == "pair" else values.reshape(-1, job.object_count)


def main() -> None:
    """Run the jobs that the command line names, and print a row for each version."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=["proba", "likelihood", "matching", "many_views"])
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checked", type=int, default=0)
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if path := arguments.worker:
        results = [run_job(Job(*job), *arrays) for job, *arrays in pickle.loads(path.read_bytes())]
        path.write_bytes(pickle.dumps(results))
        return
    jobs = [job for name in arguments.jobs for job in JOBS[name]]
    inputs = [(job, *simulate_job(job, arguments.seed)) for job in jobs]
    results = {"this version": run_in_version(ROOT, inputs)}
    if arguments.baseline:
        reduced = [
            (job, views, targets[: round(len(targets) * job.baseline_fraction)])
            for job, views, targets in inputs
        ]
        results["baseline"] = run_in_version(arguments.baseline, reduced)
    for row, job in enumerate(jobs):
        print(f"\n{job}")
        # The oracle integrates over all poses, which is reliable for a few views.
        is_checked = arguments.checked and job.view_count == 3
        index, expected = (
            compute_references(job, arguments.seed, arguments.checked) if is_checked else (0, None)
        )
        for name, timings in results.items():
            first, warm, values = timings[row]
            warm /= job.baseline_fraction if name == "baseline" else 1
            ratio = warm / results["this version"][row][1]
            line = f"  {name:14}first {first:7.2f} s, warm {warm:8.3f} s, ratio {ratio:7.1f}"
            if expected is not None:
                errors = values[index] - expected
                line += f", error: RMS {np.sqrt(np.mean(errors**2)):.4f}, worst {np.abs(errors).max():.3f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
