"""Wall time of each feature, through Python and the command line, at a typical size and ten times that.

    python benchmarks/interfaces.py [SUBSTRING ...] [--seed N]

Only the benchmarks whose names contain a SUBSTRING are run. The first run of each may include compilation.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

import bayesview as bv
from bayesview.backend.types import FloatArray
from bayesview.observers.base import Observer
from bayesview.world.simulation import Simulation

WORLD = bv.World(0.1, 1.0)
CANDIDATE_OBSERVERS = ["map", "nearest-neighbor", "linear-combination"]

Workload = Callable[[], object]
ObserverFactory = Callable[[], Observer]


class Benchmark(NamedTuple):
    """A row of the output. `prepare_workload` maps a size to the function that is timed."""

    name: str
    typical_size: int
    prepare_workload: Callable[[int], Workload]


class BenchmarkSuite:
    """Each `prepare_` method builds its input in `directory`, from `seed`, and returns a workload."""

    def __init__(self, directory: Path, seed: int) -> None:
        self.directory, self.seed, self.rng = directory, seed, np.random.default_rng(seed)

    def simulate_scene(self, object_count: int, missing_fraction: float = 0) -> Simulation:
        """Simulate 3 stored views of 10 points for each of `object_count` objects, and 100 targets."""
        scene = WORLD.simulate(
            object_count, num_points=10, num_targets=-(-100 // object_count), random_state=self.seed
        )
        for views in (scene.views, scene.targets):
            views[self.rng.random(views.shape[:2]) < missing_fraction] = np.nan
        return scene._replace(targets=scene.targets[:100])

    def write_long_table(self, file_name: str, views: FloatArray, labels: ArrayLike) -> Path:
        """Write `views` to `file_name` as a long table, and repeat `labels` cyclically to label them."""
        index = pd.MultiIndex.from_product([range(size) for size in views.shape[:2]], names=["view", "point"])
        table = pd.DataFrame(views.reshape(-1, 2), index, ["x", "y"])
        path = self.directory / file_name
        table.assign(object=np.resize(labels, len(views)).repeat(views.shape[1])).to_csv(path)
        return path

    def sample_textures(self, image_count: int) -> NDArray[np.uint8]:
        """Sample smooth RGB textures (`image_count`, 128, 128, 3)."""
        smoothed = gaussian_filter(self.rng.random((image_count, 128, 128, 3), np.float32), (0, 2, 2, 0))
        return np.clip(128 + 1200 * (smoothed - 0.5), 0, 255).astype(np.uint8)

    def prepare_command(self, *arguments: object) -> Workload:
        """Run `bayesview` with `arguments` in a subprocess."""
        argv = [sys.executable, "-m", "bayesview", *map(str, arguments)]
        return partial(subprocess.run, argv, cwd=self.directory, check=True, capture_output=True)

    def prepare_landmark_recognition(
        self, make_observer: ObserverFactory, object_count: int, missing_fraction: float = 0
    ) -> Workload:
        """Call `fit` on `object_count` objects, and then `predict_proba`."""
        scene = self.simulate_scene(object_count, missing_fraction)
        return lambda: make_observer().fit(scene.views, scene.labels).predict_proba(scene.targets)

    def prepare_world(self, world: bv.World, target_count: int, **sizes: int) -> Workload:
        """Call `fit` on 10 objects of `world`, and then `predict_proba` on `target_count` targets."""
        scene = world.simulate(10, num_targets=target_count // 10, random_state=self.seed, **sizes)
        return lambda: bv.BayesObserver(world).fit(scene.views, scene.labels).predict_proba(scene.targets)

    def prepare_program(self, target_count: int) -> Workload:
        """As `prepare_world`, for a NumPyro program with pinhole cameras."""
        program = partial(bv.models.perspective, noise=0.1, scale=1.0, distance=8.0)
        scene = bv.simulate_program(program, 5, num_targets=target_count // 5, random_state=self.seed)
        return lambda: bv.BayesObserver(program).fit(scene.views, scene.labels).predict_proba(scene.targets)

    def prepare_tracks(self, individual_count: int, mobility: float) -> Workload:
        """Name a 10-frame track of each individual, from three stored ones. `mobility=0` is rigid."""
        gait, unit = self.rng.standard_normal((31, 2)), np.eye(31)
        world = bv.PopulationWorld(
            means=self.rng.standard_normal((1, 10, 3)),
            identity_covariance=(0.005 if mobility else 1) * unit,
            session_covariance=mobility * 0.0003 * unit,
            posture_covariances=(mobility * 0.005 * gait @ gait.T + 0.001 * unit)[None],
            weights=np.ones(1),
            concentration=10,
        )
        scene = world.simulate(individual_count, num_targets=1, num_frames=10, random_state=self.seed)
        stored, tracks = (np.arange(len(views)) // 10 for views in (scene.views, scene.targets))

        def name_tracks() -> object:
            observer = bv.BayesObserver().fit(scene.views, scene.labels, groups=stored)
            return observer.predict_proba(scene.targets, groups=tracks)

        return name_tracks

    def prepare_scene_parsing(self, scene_count: int) -> Workload:
        """Fit to 20 textures, and parse `scene_count` images in which one of them overlaps another."""
        textures, images = self.sample_textures(20), np.full((scene_count, 256, 320, 3), 30, np.uint8)
        for image in images:
            image[20:148, 30:158], image[90:218, 110:238] = self.rng.choice(textures, 2, replace=False)
        views = np.pad(textures, [(0, 0), (8, 8), (8, 8), (0, 0)])
        return lambda: list(map(bv.SceneObserver().fit(views, range(20)).parse_scene, images))

    def prepare_read_views(self, row_count: int) -> Workload:
        """Read a long table of `row_count` rows."""
        views = self.rng.random((row_count // 10, 10, 2))
        return partial(bv.read_views, self.write_long_table("long.csv", views, range(50)))

    def prepare_load(self, object_count: int) -> Workload:
        """Load a saved Bayes observer of `object_count` objects, and answer one target."""
        scene = self.simulate_scene(object_count)
        bv.BayesObserver(WORLD).fit(scene.views, scene.labels).save(self.directory / "saved")
        return lambda: bv.load(self.directory / "saved").predict_proba(scene.targets[:1])

    def prepare_posterior(self, draw_count: int) -> Workload:
        """Sample one shape's posterior, with `draw_count` draws over four chains."""
        scene = self.simulate_scene(1)
        observer = bv.BayesObserver(WORLD).fit(scene.views, scene.labels)
        return partial(observer.posterior, 0, draws=draw_count // 4)

    def prepare_experiment_design(self, trial_count: int) -> Workload:
        """Generate `trial_count` candidate trials, and select a tenth of them."""
        return lambda: bv.Experiment.identification(
            observers=CANDIDATE_OBSERVERS, trials=trial_count, random_state=self.seed
        ).select(trial_count // 10)

    def prepare_observer_comparison(self, participant_count: int) -> Workload:
        """Call `compare_observers` on `participant_count` simulated participants of 200 trials each."""
        experiment = bv.Experiment.identification(
            observers=CANDIDATE_OBSERVERS, trials=200, random_state=self.seed
        )
        return partial(bv.compare_observers, experiment.simulate("map", participant_count))

    def prepare_efficiency(self, participant_count: int) -> Workload:
        """Estimate the efficiency of `participant_count` participants against the 3D/2D ideal observer."""
        task = bv.DistortionTask(random_state=self.seed)
        experiment = task.trials(400, viewpoints="novel", observers="3d/2d")
        return partial(task.efficiency, experiment.simulate("3d/2d", participant_count, accuracy=0.85))

    def prepare_image_recognition(
        self, make_observer: ObserverFactory, stored_count: int, target_count: int
    ) -> Workload:
        """Fit to `stored_count` images, four per object, and classify `target_count` shifted copies."""
        images = self.sample_textures(stored_count)
        targets = np.roll(images[np.arange(target_count) % stored_count], 5, 1)
        return lambda: make_observer().fit(images, np.arange(stored_count) // 4).predict_proba(targets)

    def prepare_video_detection(self, frame_count: int) -> Workload:
        """Fit to a horizontal pan of `frame_count` frames, and detect it in the same video."""
        panorama = np.hstack(self.sample_textures(frame_count // 32 + 2))
        video = [panorama[:, left : left + 128] for left in range(0, 4 * frame_count, 4)]
        return lambda: bv.appearance.TrainRecognizer().fit([video], ["wall"]).detect(video)

    def prepare_landmark_command(self, object_count: int) -> Workload:
        """Run `bayesview recognize` on `object_count` objects, with 10% of the points missing."""
        scene = self.simulate_scene(object_count, 0.1)
        return self.prepare_command(
            "recognize",
            self.write_long_table("stored.csv", scene.views, scene.labels),
            self.write_long_table("targets.csv", scene.targets, 0),
        )

    def prepare_image_command(self, image_count: int) -> Workload:
        """Run `bayesview recognize` on `image_count` stored images, which are also the targets."""
        image_directory = self.directory / f"images{image_count}"
        for index, image in enumerate(self.sample_textures(image_count)):
            (object_directory := image_directory / str(index // 4)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(object_directory / f"{index}.png")
        return self.prepare_command("recognize", image_directory, image_directory)

    def prepare_study_command(self, trial_count: int) -> Workload:
        """Run `bayesview study` with `trial_count` trials and an empty output directory."""
        (self.directory / "study.toml").write_text(
            f"trials = {trial_count}\nseed = {self.seed}\nworld = {{ noise = 0.1 }}"
        )
        return self.prepare_command("study", "study.toml", "--output", tempfile.mkdtemp(dir=self.directory))

    def list_benchmarks(self) -> list[Benchmark]:
        """Return the benchmarks in the order in which they run."""
        landmark_factories: dict[str, ObserverFactory] = {
            "Bayes": partial(bv.BayesObserver, WORLD),
            "MAP": partial(bv.MAPObserver, WORLD),
            "Error bars": partial(bv.ErrorBarObserver, WORLD),
            "Strongly 2D": partial(
                bv.SimilarityRecognizer, bv.Strong2DObserver(bv.BayesObserver(WORLD)), None, anchored=True
            ),
            "Kernel density": partial(bv.SimilarityRecognizer, bv.KernelDensityObserver(), None),
            "Linear combination": bv.LinearCombinationObserver,
        }
        make_graph_recognizer = partial(
            bv.SimilarityRecognizer, bv.NearestNeighborObserver(), bv.structure.ManyToMany()
        )
        return [
            *(
                Benchmark(f"{name}; objects", 30, partial(self.prepare_landmark_recognition, make_observer))
                for name, make_observer in landmark_factories.items()
            ),
            Benchmark(
                "Bayes, no world, hidden points; objects",
                30,
                partial(self.prepare_landmark_recognition, bv.BayesObserver, missing_fraction=0.1),
            ),
            Benchmark("Tracks, moving; individuals", 5, partial(self.prepare_tracks, mobility=1)),
            Benchmark("Tracks, rigid; objects", 3, partial(self.prepare_tracks, mobility=0)),
            *(
                Benchmark(
                    f"{name.capitalize()}; targets",
                    20,
                    partial(self.prepare_world, bv.World(0.3, 1.0, shape_prior=name), num_views=2),
                )
                for name in ("paperclips", "blocks")
            ),
            Benchmark("Program; targets", 10, self.prepare_program),
            Benchmark("Posterior; draws", 2000, self.prepare_posterior),
            Benchmark("Loading; objects", 30, self.prepare_load),
            Benchmark("Reading a CSV file; rows", 100_000, self.prepare_read_views),
            Benchmark("Study; trials", 500, lambda size: bv.Study(WORLD, trials=size, seed=self.seed).run),
            Benchmark("Designing an experiment; trials", 3000, self.prepare_experiment_design),
            Benchmark("Comparing observers; people", 4, self.prepare_observer_comparison),
            Benchmark("Efficiency; people", 4, self.prepare_efficiency),
            Benchmark(
                "Images, default; stored",
                80,
                partial(self.prepare_image_recognition, bv.image_recognizer, target_count=100),
            ),
            Benchmark(
                "Images, many-to-many; stored",
                20,
                partial(self.prepare_image_recognition, make_graph_recognizer, target_count=20),
            ),
            Benchmark("Scenes; images", 2, self.prepare_scene_parsing),
            Benchmark("Video; frames", 50, self.prepare_video_detection),
            Benchmark("Command recognize; objects", 30, self.prepare_landmark_command),
            Benchmark("Command recognize; images", 80, self.prepare_image_command),
            Benchmark("Command study; trials", 500, self.prepare_study_command),
        ]


def measure_seconds(workload: Workload) -> float:
    """Return the wall time of one call of `workload`."""
    start = perf_counter()
    workload()
    return perf_counter() - start


def main() -> None:
    """Print a Markdown table row for each selected benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("substrings", nargs="*", default=[""])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("once")
    with tempfile.TemporaryDirectory() as directory:
        for name, size, prepare_workload in BenchmarkSuite(Path(directory), arguments.seed).list_benchmarks():
            if any(substring in name for substring in arguments.substrings):
                cold_seconds, warm_seconds, large_seconds = (
                    measure_seconds(prepare_workload(run_size)) for run_size in (size, size, 10 * size)
                )
                print(
                    f"| {name} | {size:,} | {cold_seconds:.1f} | {warm_seconds:.2f} | {large_seconds:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
