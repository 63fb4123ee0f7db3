"""Generate and verify the plain world's reference cases, `known.json` and `predictive.json`.

    python benchmarks/reference_cases.py generate DIRECTORY [--seed SEED]
    python benchmarks/reference_cases.py recompute [DIRECTORY] [--output DIRECTORY]

`generate` draws new cases and computes their values. `recompute` keeps the inputs of existing cases, by
default those in tests/reference, and prints how far the new values are from the stored ones. All values come
from `plain_oracle`, so nothing here imports bayesview.
"""

import argparse
import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from plain_oracle import Array, estimate_log_evidence, integrate_known_shape
from scipy.spatial.transform import Rotation

Case = dict[str, Any]

REFERENCE_DIRECTORY = Path(__file__).parent.parent / "tests" / "reference"

# Standard deviations of the shape's coordinates. Every kind is scored under the isotropic prior.
_AXIS_SCALES = {"generic": (1, 1, 1), "thin": (1, 1, 0.1), "planar": (1, 1, 0), "elongated": (1.6, 0.2, 0.15)}
_CLOSE_VIEW_DEGREES = 6


def generate_known_cases(rng: np.random.Generator) -> Iterator[Case]:
    """Yield shapes and targets, without values, for each point count, noise and kind of shape."""
    for point_count, noise, kind in product((4, 8, 30), (1, 0.3, 0.1, 0.03, 0.01), _AXIS_SCALES):
        shape = rng.normal(0, _AXIS_SCALES[kind], (point_count, 3)).round(6)
        targets = _draw_targets(rng, shape, noise)
        yield {"kind": kind, "noise": noise, "shape": shape.tolist(), "targets": targets}


def generate_predictive_cases(rng: np.random.Generator) -> Iterator[Case]:
    """Yield stored views and targets, without values: generic objects, then nearly degenerate ones."""
    generic = product((1, 2, 3, 5), ((8, 0.5), (5, 0.2), (8, 0.1), (8, 0.03), (20, 0.05)), ["generic"])
    degenerate = product((2, 3), [(8, 0.1)], ("planar", "elongated", "close views"))
    for view_count, (point_count, noise), kind in (*generic, *degenerate):
        shape = rng.normal(0, _AXIS_SCALES.get(kind, 1), (point_count, 3))
        rotations = Rotation.random(view_count, rng)
        if kind == "close views":
            angles = np.outer(np.arange(view_count), [0, _CLOSE_VIEW_DEGREES, 0])
            rotations = Rotation.from_rotvec(angles, degrees=True)
        views, targets = _render_views(rng, shape, rotations, noise), _draw_targets(rng, shape, noise)
        yield {"kind": kind, "noise": noise, "scale": 1.0, "training": views, "targets": targets}


def solve_known_case(case: Case) -> Case:
    """Return `case` with log P(V | M) as the `log_p` of each target."""
    targets = [
        target | {"log_p": integrate_known_shape(target["view"], case["shape"], case["noise"]).value}
        for target in case["targets"]
    ]
    return case | {"targets": targets}


def solve_predictive_case(case: Case, tol: float, seed: int) -> Case:
    """Return `case` with log P(T), and log P(V | T) of each target. Each integral aims at the error `tol`."""
    view_sets = [case["training"], *([*case["training"], target["view"]] for target in case["targets"])]
    seeds = np.random.SeedSequence(seed).generate_state(len(view_sets))
    stored, *joint = (
        estimate_log_evidence(views, case["noise"], case["scale"], tol=tol, seed=view_seed)
        for views, view_seed in zip(view_sets, seeds, strict=True)
    )
    targets = [
        target | {"log_p": value - stored.value, "error": float(np.hypot(error, stored.error))}
        for target, (value, error) in zip(case["targets"], joint, strict=True)
    ]
    return case | {"log_evidence": stored.value, "log_evidence_error": stored.error, "targets": targets}


def compare_cases(first: Case, second: Case) -> tuple[Array, Array]:
    """Return the differences between the values of two solutions of one case, and their standard errors."""

    def list_estimates(case: Case) -> Array:
        rows = [(target["log_p"], target.get("error", 0)) for target in case["targets"]]
        if "log_evidence" in case:
            rows.append((case["log_evidence"], case["log_evidence_error"]))
        return np.transpose(rows)

    (first_values, first_errors), (second_values, second_errors) = map(list_estimates, (first, second))
    return first_values - second_values, np.hypot(first_errors, second_errors)


def write_cases(path: Path, cases: list[Case]) -> None:
    """Write `cases` to `path` as a JSON list, one case per line."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")


def _render_views(rng: np.random.Generator, shape: Array, rotations: Rotation, noise: float) -> list:
    """Return a view of `shape` for each of `rotations`, with `noise` and a random translation."""
    projections = shape @ rotations.as_matrix()[:, :2].mT
    return (rng.normal(projections, noise) + rng.uniform(-3, 3, (len(rotations), 1, 2))).round(6).tolist()


def _draw_targets(rng: np.random.Generator, shape: Array, noise: float) -> list[Case]:
    """Return two views of `shape`, one of a perturbed copy and one of an unrelated shape."""
    sources = shape, shape, rng.normal(shape, 1.5 * noise), rng.standard_normal(shape.shape)
    return [
        {"relation": relation, "view": _render_views(rng, source, Rotation.random(1, rng), noise)[0]}
        for relation, source in zip(("same", "same", "near", "unrelated"), sources, strict=True)
    ]


def main() -> None:
    """Run the command in `sys.argv`."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["generate", "recompute"])
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--output", type=Path, help="where recompute writes the cases with their new values")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tol", type=float, default=0.002, help="target standard error, in nats")
    options = parser.parse_args()
    is_new, rng = options.command == "generate", np.random.default_rng(options.seed)
    if is_new and options.directory is None:
        parser.error("generate requires a directory")
    directory = options.directory or REFERENCE_DIRECTORY

    for name, generate_cases in (("known", generate_known_cases), ("predictive", generate_predictive_cases)):
        cases = generate_cases(rng) if is_new else json.loads((directory / f"{name}.json").read_text())
        solutions = []
        for index, case in enumerate(cases):
            solutions.append(
                solve_known_case(case)
                if name == "known"
                else solve_predictive_case(case, options.tol, int(rng.integers(2**32)))
            )
            if not is_new:
                differences, errors = compare_cases(solutions[-1], case)
                pairs = (f"{one:+.1e} +- {error:.0e}" for one, error in zip(differences, errors, strict=True))
                print(name, index, *pairs, sep="  ", flush=True)
        if output_directory := directory if is_new else options.output:
            write_cases(output_directory / f"{name}.json", solutions)


if __name__ == "__main__":
    main()
