"""The generator of the richer worlds' reference values reproduces the stored cases."""

import numpy as np
import oracle
import pytest


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 6], ids=["missing", "departures"])
def test_generator_reproduces_stored_case(reference, index):
    actual, expected = oracle.generate_reference_case(index), reference("rich")[index]
    for key in ("views", "targets"):
        np.testing.assert_allclose(np.array(actual[key], float), np.array(expected[key], float), atol=1e-6)
    (values, errors), (expected_values, expected_errors) = (
        np.transpose(case["log_evidences"]) for case in (actual, expected)
    )
    np.testing.assert_array_less(np.abs(values - expected_values), 4 * np.hypot(errors, expected_errors))
