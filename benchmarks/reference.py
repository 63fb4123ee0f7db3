"""The observers' errors on the reference cases, at default settings.

Run `python benchmarks/reference.py [DIRECTORY]`, where DIRECTORY holds `known.json` and `predictive.json`.
`reference_cases.py` writes such files.
"""

import json
import sys
from pathlib import Path

import numpy as np
from reference_cases import REFERENCE_DIRECTORY, Case

import bayesview as bv


def report_known_errors(cases: list[Case]) -> None:
    """Print the largest error of log P(V | M) over `cases`, in nats."""
    differences = []
    for case in cases:
        observer = bv.KnownShapeObserver(bv.World(case["noise"])).fit([case["shape"]], [0])
        for target in case["targets"]:
            differences.append(observer.log_likelihood([target["view"]]).item() - target["log_p"])
    print(f"log P(V|M), {len(differences)} values: worst {np.abs(differences).max():.3f}")


def report_predictive_errors(cases: list[Case]) -> None:
    """Print the errors of log P(T) and log P(V | T) over `cases`, in nats."""
    evidence_differences, rows = [], []
    for case in cases:
        observer = bv.BayesObserver(bv.World(case["noise"], case["scale"]))
        observer.fit(case["training"], [0] * len(case["training"]))
        evidence_differences.append(observer.log_evidence_[0] - case["log_evidence"])
        for target in case["targets"]:
            value, error = np.ravel(observer.log_likelihood([target["view"]], return_error=True))
            is_unrelated = target["relation"] == "unrelated"
            rows.append((value - target["log_p"], np.hypot(error, target["error"]), is_unrelated))
    differences, errors, is_unrelated = np.transpose(rows)
    print(f"log P(T), {len(cases)} values: worst {np.abs(evidence_differences).max():.3f}")
    for name, flag in (("same and near", False), ("unrelated", True)):
        subset = differences[is_unrelated == flag]
        rms, worst = np.sqrt(np.mean(subset**2)), np.abs(subset).max()
        print(f"log P(V|T), {len(subset)} {name}: RMS {rms:.3f}, worst {worst:.3f}")
    print(f"within three standard errors: {np.mean(np.abs(differences) < 3 * errors):.0%}")


if __name__ == "__main__":
    directory = Path(sys.argv[1]) if len(sys.argv) > 1 else REFERENCE_DIRECTORY
    report_known_errors(json.loads((directory / "known.json").read_text()))
    report_predictive_errors(json.loads((directory / "predictive.json").read_text()))
