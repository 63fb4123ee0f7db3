"""The accuracy that the strongly 2D observer without anchors loses relative to the Bayes observer.

Run `python benchmarks/frames.py [SEEDS [TARGETS]]`: the number of scenes in each condition, and of targets
in each scene. Both observers get the same targets. Each prediction is scored by its true posterior
probability, which has the same mean as the 0/1 score and a much smaller variance.
"""

import sys
import warnings
from itertools import product
from time import perf_counter

import numpy as np
from sklearn.exceptions import ConvergenceWarning

import bayesview as bv

GALLERY_SIZES = [(60, 4), (40, 6), (100, 3)]  # (objects, views of each)
CONDITIONS = [(0.1, 8), (0.3, 12), (0.3, 8), (0.3, 6)]  # (noise, points)


def measure_accuracy_loss(
    object_count: int, view_count: int, noise: float, point_count: int, seed: int, target_count: int
) -> tuple[float, float]:
    """Return the accuracy loss in percentage points for the scene of `seed`, and the fit time in seconds."""
    world = bv.World(noise, 1.0)
    scene = world.simulate(object_count, num_points=point_count, num_views=view_count, random_state=seed)
    targets = scene.targets[np.random.default_rng(seed).permutation(len(scene.targets))[:target_count]]
    # Accuracy is insensitive to `tol`, and a large value saves most of the time.
    bayes, start_time = bv.BayesObserver(world, tol=0.2), perf_counter()
    strong = bv.Strong2DObserver(bayes).fit(bv.distances(scene.views, scene.views), scene.labels)
    fit_seconds = perf_counter() - start_time
    posterior = bayes.fit(scene.views, scene.labels).predict_proba(targets)
    predictions = strong.predict(bv.distances(targets, scene.views))
    return 100 * (posterior.max(1) - posterior[np.arange(target_count), predictions]).mean(), fit_seconds


def main(seed_count: int = 20, target_count: int = 100) -> None:
    """Print one line for each condition and gallery size."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    for (noise, point_count), (object_count, view_count) in product(CONDITIONS, GALLERY_SIZES):
        results = [
            measure_accuracy_loss(object_count, view_count, noise, point_count, seed, target_count)
            for seed in range(seed_count)
        ]
        losses, fit_seconds = np.transpose(results)
        print(
            f"noise {noise}, {point_count:2} points, {object_count:3} x {view_count}: "
            f"{losses.mean():5.2f} points lost (+- {losses.std() / np.sqrt(seed_count):.2f}, "
            f"worst {losses.max():.0f}); fit {np.median(fit_seconds):.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
