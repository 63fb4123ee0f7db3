import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import CACHE, ROOT
from threadpoolctl import threadpool_limits

import bayesview as bv

# Most of a test's time is compilation, which test processes can share.
jax.config.update("jax_compilation_cache_dir", str(CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# Each core has a test process, so more threads would only spin.
threadpool_limits(1, "blas")


@pytest.fixture(scope="session")
def data():
    folder = os.environ.get("BAYESVIEW_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("BAYESVIEW_DATA does not name a folder of real data")
    return Path(folder)


@pytest.fixture(scope="session")
def reference():
    return lambda name: json.loads((ROOT / "tests" / "reference" / f"{name}.json").read_text())


@pytest.fixture
def rng():
    return np.random.default_rng(20)


@pytest.fixture(scope="session")
def world():
    return bv.World(noise=0.3, scale=1.0)


@pytest.fixture(scope="session")
def scene(world):
    return world.simulate(6, num_targets=2, random_state=1)


@pytest.fixture
def command(tmp_path):
    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "bayesview", *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(CACHE)},
            capture_output=True,
            text=True,
            check=False,
        )

    return run
