"""The fast oracle, against the reference cases of the slow one."""

import bridge_oracle
import numpy as np
import pytest


@pytest.mark.slow
def test_evidence_matches_reference_cases(reference):
    cases = [case for case in reference("predictive") if len(case["training"]) == 3]
    assert {"generic", "planar", "elongated", "close views"} <= {case["kind"] for case in cases}
    for case in cases:
        value, error = bridge_oracle.estimate_log_evidence(np.array(case["training"]), case["noise"])
        assert error < 0.02
        assert value == pytest.approx(
            case["log_evidence"], abs=4 * np.hypot(error, case["log_evidence_error"])
        )
