"""Coverage of the stated errors of log P(V | T) in the plain world, on the kinds of pair that are hardest.

    python benchmarks/corners.py coverage [KIND ...] [--pairs N] [--seed N] [--cache DIRECTORY]
    python benchmarks/corners.py seeds [--pairs N] [--seed N]

`coverage` compares default settings with `bridge_oracle`. Each object has four targets: two of itself, one
of a perturbed copy, and one of another shape of its kind. The first three are the matching pairs. Where the
two values differ by two standard errors, the oracle runs again with more effort, and that value counts.
`seeds` scores whole galleries of the plain world twice, with different values of `random_state`.
"""

import argparse
import warnings
from collections import Counter
from itertools import product
from pathlib import Path
from time import process_time
from typing import NamedTuple

import bridge_oracle
import numpy as np
from joblib import Memory
from plain_oracle import Array
from scipy.spatial.transform import Rotation
from sklearn.exceptions import ConvergenceWarning

import bayesview as bv

_TARGET_COUNT, _MATCHING_COUNT = 4, 3
_OBJECTS_PER_RANDOM_STATE = 25  # Pairs of one `random_state` share random numbers, so their errors correlate.
_RECHECK_EFFORT = 4


class Setting(NamedTuple):
    """How one object and its views are drawn. Every kind is scored under the isotropic prior of scale 1."""

    noise: float
    view_count: int = 3
    point_count: int = 8
    axis_scales: tuple[float, float, float] = (1, 1, 1)
    view_spread: float = np.inf  # Radians: the standard deviation of the stored views' rotation vectors.


_VIEW_COUNTS, _RODS = (3, 2, 3), ((1.6, 0.2, 0.15), (1.6, 0.05, 0.05))
KINDS = {
    "plain": [Setting(*one) for one in product((0.03, 0.1, 0.2, 0.3, 0.6), _VIEW_COUNTS)],
    "rod": [Setting(*one) for one in product((0.1, 0.03, 0.2), _VIEW_COUNTS, [8], _RODS)],
    "few_points": [Setting(*one) for one in product((0.1, 0.03, 0.3), _VIEW_COUNTS, (4, 5, 3))],
    "flat": [Setting(*one) for one in product((0.1, 0.03), _VIEW_COUNTS, [8], ((1, 1, 0), (1, 1, 0.1)))],
    "close_views": [
        Setting(*one) for one in product((0.03, 0.01), _VIEW_COUNTS, [8], [(1, 1, 1)], (0.03, 0.1))
    ],
}


class Case(NamedTuple):
    """The stored `views` of one object, and its `targets`."""

    views: Array
    targets: Array
    noise: float


def generate_case(kind: str, seed: int, index: int) -> Case:
    """Return object number `index` of this `kind` and `seed`."""
    rng = np.random.default_rng([seed, index, *kind.encode()])
    noise, view_count, point_count, axis_scales, view_spread = KINDS[kind][index % len(KINDS[kind])]
    shape, other = rng.normal(0, axis_scales, (2, point_count, 3))
    rotations = Rotation.random(view_count + _TARGET_COUNT, rng).as_matrix()
    if view_spread < np.inf:
        offsets = Rotation.from_rotvec(rng.normal(0, view_spread, (view_count, 3)))
        rotations[:view_count] = offsets.as_matrix() @ rotations[0]
    sources = np.array([shape] * (view_count + 2) + [rng.normal(shape, 1.5 * noise), other])
    views = rng.normal(sources @ rotations[:, :2].mT, noise)
    return Case(views[:view_count], views[view_count:], noise)


def estimate_case(case: Case, random_state: int) -> tuple[Array, Array, Array]:
    """Return bayesview's values, errors and methods for the targets of `case`."""
    observer = bv.BayesObserver(bv.World(case.noise, 1.0), random_state=random_state)
    estimate = observer.fit(case.views, np.zeros(len(case.views), int)).estimate_log_likelihood(case.targets)
    return estimate.value[:, 0], estimate.error[:, 0], estimate.method[:, 0]


def compute_reference(
    kind: str, seed: int, index: int, target: int | None, effort: int
) -> tuple[float, float]:
    """Return the oracle's log evidence of a case's stored views and `target`, if any, with its error."""
    views, targets, noise = generate_case(kind, seed, index)
    views = views if target is None else np.concatenate([views, targets[[target]]])
    oracle_seed = hash((seed, index, -1 if target is None else target, effort)) % 2**32
    tol = 0.014 / effort**0.5
    return tuple(bridge_oracle.estimate_log_evidence(views, noise, tol=tol, effort=effort, seed=oracle_seed))


def compare_kind(kind: str, seed: int, pair_count: int, memory: Memory) -> dict[str, Array]:
    """Return arrays (objects, targets) of bayesview's results and of the oracle's values and errors."""
    get_reference, rows = memory.cache(compute_reference), []

    def estimate_reference(index: int, target: int, effort: int) -> tuple[float, float]:
        joint, stored = (get_reference(kind, seed, index, one, effort) for one in (target, None))
        return joint[0] - stored[0], np.hypot(joint[1], stored[1])

    for index in range(pair_count // _TARGET_COUNT):
        case, start = generate_case(kind, seed, index), process_time()
        results = estimate_case(case, seed + index // _OBJECTS_PER_RANDOM_STATE)
        seconds = (process_time() - start) / _TARGET_COUNT
        for target, (value, error, method) in enumerate(zip(*results, strict=True)):
            expected, expected_error = estimate_reference(index, target, 1)
            if abs(value - expected) > min(2 * np.hypot(error, expected_error), 0.15):
                expected, expected_error = estimate_reference(index, target, _RECHECK_EFFORT)
            rows.append((value, error, method, expected, expected_error, seconds))
    names = "value", "error", "method", "expected", "expected_error", "seconds"
    return {
        name: np.reshape(column, (-1, _TARGET_COUNT))
        for name, column in zip(names, zip(*rows, strict=True), strict=True)
    }


def report_coverage(kind: str, results: dict[str, Array]) -> None:
    """Print how well the errors in the `results` of `compare_kind` cover the differences."""
    difference, error = results["value"] - results["expected"], results["error"]
    matching, distance = difference[:, :_MATCHING_COUNT], np.abs(difference)
    is_outside = distance >= 3 * np.hypot(error, results["expected_error"])
    print(
        f"{kind}: {difference.size} pairs, {(distance < 3 * error).mean():.2%} within 3 stated errors, "
        f"{1 - is_outside.mean():.2%} with the oracle's error\n"
        f"  beyond those: {(is_outside & (difference < 0)).sum()} below the oracle, "
        f"{(is_outside & (difference > 0)).sum()} above it\n"
        f"  matching: mean {matching.mean():+.3f}, RMS {np.sqrt(np.mean(matching**2)):.3f}, "
        f"worst {np.abs(matching).max():.3f}; unrelated: worst {distance[:, _MATCHING_COUNT:].max():.3f}\n"
        f"  {(error > bv.BayesObserver().tol * 1.001).sum()} errors above tol; median oracle error "
        f"{np.median(results['expected_error']):.3f}; CPU time per pair, with the fit: median "
        f"{1e3 * np.median(results['seconds']):.1f} ms\n"
        f"  {dict(Counter(results['method'].ravel().tolist()))}",
        flush=True,
    )


def compare_seeds(seed: int, pair_count: int, noises: tuple[float, ...] = (0.1, 0.3, 0.5, 1.0)) -> None:
    """Print the differences between two values of `random_state`, on 25 objects by 50 targets at a time."""
    gallery_count = -(-pair_count // (25 * 50 * len(noises)))
    for noise in noises:
        world, runs = bv.World(noise, 1.0), []
        for index in range(gallery_count):
            scene = world.simulate(25, num_targets=2, random_state=hash((seed, index, noise)) % 2**32)
            observers = (
                bv.BayesObserver(world, random_state=seed + 10 * index + 5 * run) for run in range(2)
            )
            runs.append(
                [one.fit(scene.views, scene.labels).log_likelihood(scene.targets, True) for one in observers]
            )
        values, errors = np.moveaxis(runs, (2, 1), (0, 1))
        distance = np.abs(values[0] - values[1])
        scores = distance / np.hypot(*errors)
        print(
            f"noise {noise}: {distance.size} pairs, {((scores > 6) & (distance > 0.5)).sum()} differ by "
            f"both 6 errors and 0.5 nat; {(scores < 3).mean():.2%} within 3 errors; "
            f"worst {distance.max():.2f} nat",
            flush=True,
        )


def main() -> None:
    """Run the command in `sys.argv`."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["coverage", "seeds"])
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    parser.add_argument("--pairs", type=int, default=400, help="of each kind, or in all for `seeds`")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, help="a directory that keeps the oracle's values")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)  # The report counts the errors above tol.
    if options.command == "seeds":
        compare_seeds(options.seed, options.pairs)
        return
    memory = Memory(options.cache, verbose=0)
    for kind in options.kinds:
        report_coverage(kind, compare_kind(kind, options.seed, options.pairs, memory))


if __name__ == "__main__":
    main()
