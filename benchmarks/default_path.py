"""Times of what users of files meet: start-up, the commands, loading, and recognition with no world given.

    git worktree add ../baseline 45f1a42
    python benchmarks/default_path.py [JOB ...] [--baseline DIR] [--seed N] [--objects N] [--targets N]

Each version runs each job in processes of its own, with an empty cache. Objects have 10 points, 3 stored
views and a noise of 0.1. `hidden` and `load` run another gallery first, so that the kernels are compiled.
The job `screen` has no baseline: it measures the posterior mass of the pairs that get no integral.
"""

import argparse
import compileall
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd

import bayesview as bv

ROOT = Path(__file__).parent.parent
HIDDEN_FRACTION, COMMAND_HIDDEN_FRACTION = 0.3, 0.1
WARM_UP_SIZE = 100, 50  # Objects and targets.
REFERENCE_SCREENED_MASS = 1e-6


class Timing(NamedTuple):
    """The seconds that some work took."""

    wall: float
    cpu: float


def measure_call(function: Callable[[], Any]) -> tuple[Timing, Any]:
    """Return the time of `function()`, with that of its child processes, and its result."""
    wall, cpu = perf_counter(), sum(os.times()[:4])
    result = function()
    return Timing(perf_counter() - wall, sum(os.times()[:4]) - cpu), result


def simulate_scene(object_count: int, target_count: int, hidden_fraction: float, seed: int) -> dict[str, Any]:
    """Return the arrays of a simulation, with each point hidden with the probability `hidden_fraction`."""
    count, rng = -(-target_count // object_count), np.random.default_rng(seed)
    scene = bv.World(0.1, 1.0).simulate(object_count, num_points=10, num_targets=count, random_state=seed)
    for views in (scene.views, scene.targets):
        views[rng.random(views.shape[:2]) < hidden_fraction] = np.nan
    rows = rng.permutation(len(scene.targets))[:target_count]
    return {
        "X": scene.views,
        "y": scene.labels,
        "targets": scene.targets[rows],
        "truth": scene.target_labels[rows],
    }


def predict_scene(scene: dict[str, Any]) -> Any:
    """Fit the default observer to `scene`, and return the probabilities of its targets."""
    return bv.BayesObserver().fit(scene["X"], scene["y"]).predict_proba(scene["targets"])


def run_worker(job: str) -> None:
    """Run `job` on the scenes in the working directory, with the `bayesview` that is on the path."""
    warm_up_scene, scene = pickle.loads(Path("scenes").read_bytes())
    predict_scene(warm_up_scene)
    if job == "load":
        bv.BayesObserver().fit(scene["X"], scene["y"]).save("saved")
        result = measure_call(lambda: bv.load("saved").predict_proba(scene["targets"]))
    else:
        result = measure_call(partial(predict_scene, scene))
    Path("result").write_bytes(pickle.dumps((tuple(result[0]), result[1])))


def write_long_table(path: Path, views: Any, labels: Any) -> None:
    """Write `views` and their `labels` to `path`, with a row for each point."""
    index = pd.MultiIndex.from_product(map(range, views.shape[:2]), names=["view", "point"])
    pd.DataFrame(views.reshape(-1, 2), index, ["x", "y"]).assign(object=labels.repeat(views.shape[1])).to_csv(
        path
    )


def time_version(job: str, source: Path, scenes: list[dict[str, Any]]) -> dict[str, Timing]:
    """Return the timings of `job` for the version of bayesview in the directory `source`."""
    with TemporaryDirectory() as name:
        directory, scene = Path(name), scenes[-1]
        environment = {key: value for key, value in os.environ.items() if "CACHE" not in key}
        environment |= {"PYTHONPATH": str(source.resolve()), "XDG_CACHE_HOME": name}
        compileall.compile_dir(source / "bayesview", quiet=1)  # As an installer does.

        def run_python(*arguments: str) -> Timing:
            argv = [sys.executable, *arguments]
            run = partial(
                subprocess.run, argv, cwd=name, env=environment, check=True, stdout=subprocess.DEVNULL
            )
            return measure_call(run)[0]

        if job == "start":
            commands = {"import": ("-c", "import bayesview"), "--help": ("-m", "bayesview", "--help")}
            return {title: min(run_python(*argv) for _ in range(2)) for title, argv in commands.items()}
        if job in ("recognize", "demo"):
            write_long_table(directory / "stored.csv", scene["X"], scene["y"])
            write_long_table(directory / "targets.csv", scene["targets"], scene["truth"])
            argv = ["-m", "bayesview", job] + ["stored.csv", "targets.csv"] * (job == "recognize")
            return {f"{job}, {ordinal} run": run_python(*argv) for ordinal in ("first", "second")}
        (directory / "scenes").write_bytes(pickle.dumps(scenes))
        run_python(str(Path(__file__).resolve()), job, "--worker")
        timing, probabilities = pickle.loads((directory / "result").read_bytes())
        log_loss = -np.log(probabilities[np.arange(len(probabilities)), scene["truth"]].clip(1e-6)).mean()
        accuracy = np.mean(probabilities.argmax(1) == scene["truth"])
        print(f"{source}: accuracy {accuracy:.3f}, log loss {log_loss:.3f}")
        return {f"{job}, {probabilities.shape[1]:,} objects": Timing(*timing)}


def measure_screen(scene: dict[str, Any]) -> None:
    """Print the cost of `scene`, and the mass that its screen loses against a far more cautious screen."""
    from bayesview.inference.scorers.gaussian import (
        GaussianScorer,
        _GaussianPairs,
    )  # The baseline lacks them.

    fit_time, observer = measure_call(partial(bv.BayesObserver().fit, scene["X"], scene["y"]))
    targets, estimate_pairs = scene["targets"], _GaussianPairs.estimate_pairs
    is_kept = np.zeros((len(targets), len(observer.classes_)), bool)

    def record_pairs(pairs: Any, rows: Any, columns: Any, criterion: Any) -> Any:
        is_kept[rows, columns] = True
        return estimate_pairs(pairs, rows, columns, criterion)

    one_batch = GaussianScorer.policy._replace(max_pairs=is_kept.size)  # So that `rows` index all targets.
    with (
        patch.object(GaussianScorer, "policy", one_batch),
        patch.object(_GaussianPairs, "estimate_pairs", record_pairs),
    ):
        predict_time, probabilities = measure_call(partial(observer.predict_proba, targets))
    is_kept[np.arange(len(targets)), probabilities.argmax(1)] = True
    with patch.object(GaussianScorer, "policy", one_batch._replace(dropped_mass=REFERENCE_SCREENED_MASS)):
        loss = (observer.predict_proba(targets) * ~is_kept).sum(1)
    lost_count = (~is_kept[np.arange(len(targets)), scene["truth"]]).sum()
    print(
        f"screen, {is_kept.shape[1]:,} objects: fit {fit_time.wall:.1f} s ({fit_time.cpu:.1f} of CPU), "
        f"{len(targets)} targets {predict_time.wall:.1f} s ({predict_time.cpu:.1f}); "
        f"{is_kept.mean():.1%} of pairs kept; mass lost {loss.mean():.1e}, at worst {loss.max():.1e}; "
        f"true objects lost {lost_count}"
    )


def main() -> None:
    """Print a Markdown table row for each timing of the selected jobs."""
    sizes = {"start": (1, 1), "recognize": (30, 100), "demo": (1, 1), "hidden": (300, 100), "load": (1000, 1)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=list(sizes), help=f"Of {', '.join(sizes)} and screen.")
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--objects", type=int)
    parser.add_argument("--targets", type=int)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return run_worker(*options.jobs)
    for job in options.jobs:
        object_count, target_count = sizes["hidden" if job == "screen" else job]
        size = options.objects or object_count, options.targets or target_count
        fraction = COMMAND_HIDDEN_FRACTION if job == "recognize" else HIDDEN_FRACTION
        scenes = [
            simulate_scene(*WARM_UP_SIZE, fraction, options.seed + 1),
            simulate_scene(*size, fraction, options.seed),
        ]
        if job == "screen":
            predict_scene(scenes[0])
            measure_screen(scenes[1])
            continue
        baseline = time_version(job, options.baseline, scenes) if options.baseline else {}
        for title, new in time_version(job, ROOT, scenes).items():
            cells = [title, f"{new.wall:.2f} s ({new.cpu:.2f} of CPU)"]
            if old := baseline.get(title):
                cells += [
                    f"{old.wall:.2f} s ({old.cpu:.2f})",
                    f"{old.wall / new.wall:.1f} times ({old.cpu / new.cpu:.1f})",
                ]
            print(f"| {' | '.join(cells)} |", flush=True)
    return None


if __name__ == "__main__":
    main()
