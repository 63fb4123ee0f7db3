"""Correspondence accuracy between permuted frames of the CMU house and hotel, against pygmtools' RRWM.

Run `python benchmarks/structure_landmarks.py [PAIRS]`. PAIRS is the number of frame pairs per sequence,
gap and removal condition. Only even frames are scored, because both methods were tuned on the odd ones.
"""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import product
from time import process_time

import numpy as np
import pandas as pd
from datasets import get_data_directory

from bayesview.backend.types import FloatArray
from bayesview.structure import match_landmarks
from bayesview.structure.builders import find_delaunay_edges

REMOVAL_COUNTS = {"none": (0, 0), "5 from one": (0, 5), "5 from each": (5, 5)}


def match_with_rrwm(first: FloatArray, second: FloatArray, use_angles: bool) -> dict[int, int]:
    """Run RRWM on Delaunay edges, compared as vectors, or by length and angle if `use_angles`.

    These are the two most accurate of eight affinity functions.
    """
    import pygmtools

    first_edges, second_edges = find_delaunay_edges(first), find_delaunay_edges(second)
    first_vectors, second_vectors = (
        np.diff((first @ [1, 1j])[first_edges]),
        np.diff((second @ [1, 1j])[second_edges]).T,
    )
    if use_angles:
        costs = (abs(first_vectors) - abs(second_vectors)) ** 2 / 2500
        costs += np.angle(first_vectors / second_vectors) ** 2
    else:
        costs = abs(first_vectors - second_vectors) ** 2 / 2500
    affinity = np.zeros((len(second), len(first)) * 2, np.float32)
    affinity[second_edges[:, 0], first_edges[:, :1], second_edges[:, 1], first_edges[:, 1:]] = np.exp(-costs)
    soft_assignment = pygmtools.rrwm(affinity.reshape(len(first) * len(second), -1), len(first), len(second))
    return dict(np.argwhere(pygmtools.hungarian(soft_assignment)).tolist())


METHODS = {
    "match_landmarks": lambda first, second: match_landmarks(first, second).mapping,
    "first search only": lambda first, second: match_landmarks(first, second, rounds=0).mapping,
    "RRWM, vectors": partial(match_with_rrwm, use_angles=False),
    "RRWM, angles": partial(match_with_rrwm, use_angles=True),
}


def run_trials(pair_count: int) -> Iterator[dict[str, str | float]]:
    """Yield, for each frame pair and method, the percentage of common points matched, and the CPU time."""
    rng = np.random.default_rng(1)
    for name in ("house", "hotel"):
        table = pd.read_csv(get_data_directory() / f"cmu_{name}/{name}_landmarks.csv")
        frames = table[["x", "y"]].to_numpy().reshape(-1, 30, 2)
        for gap, removal in product(range(10, 100, 10), REMOVAL_COUNTS):
            for frame in rng.permutation(np.arange(0, len(frames) - gap, 2))[:pair_count]:
                first_ids, second_ids = (rng.permutation(30)[count:] for count in REMOVAL_COUNTS[removal])
                for method, match_points in METHODS.items():
                    start_time = process_time()
                    mapping = match_points(frames[frame, first_ids], frames[frame + gap, second_ids])
                    seconds = process_time() - start_time
                    correct_count = sum(
                        first_ids[row] == second_ids[column] for row, column in mapping.items()
                    )
                    yield {
                        "set": name,
                        "gap": gap,
                        "removed": removal,
                        "method": method,
                        "accuracy": 100 * correct_count / len(set(first_ids) & set(second_ids)),
                        "ms": 1000 * seconds,
                    }


def main(pair_count: int = 5) -> None:
    """Print the mean accuracy by gap, by sequence and overall, and the mean time."""
    table = pd.DataFrame(run_trials(pair_count))
    for index in (["removed", "gap"], ["removed", "set"], ["removed"]):
        print(table.pivot_table("accuracy", index, "method").round(1).to_string(), end="\n\n")
    print(table.pivot_table("ms", "removed", "method").round().to_string())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
