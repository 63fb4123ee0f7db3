import pytest

import bayesview as bv


@pytest.fixture(scope="session")
def pool():
    """900 identification trials, with the answers of six observers."""
    observers = [{"kind": kind, "tol": 0.2} for kind in ("bayes", "strong-2d")]
    observers += ["map", "nearest-neighbor", "grbf", "linear-combination"]
    views = {"kind": "axis", "stored": [0, 60], "targets": list(range(-40, 101, 10))}
    return bv.Experiment.identification(
        bv.World(0.3, 1.0), observers, stimuli={"points": 6}, views=views, objects=6, trials=900
    )
