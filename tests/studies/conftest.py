import pytest

import bayesview as bv

SPEC = """
trials = 1200
observers = ["map", { kind = "linear-combination", name = "=$a/b$ 猫" }]
stimuli = { points = 6 }
task = { objects = 5, targets = 20 }
[sweep]
world.noise = [0.2, 0.4]
"""


@pytest.fixture(scope="session")
def spec_path(tmp_path_factory):
    """A study with 2 conditions of 12 galleries, in 12 cells."""
    path = tmp_path_factory.mktemp("spec") / "spec.toml"
    path.write_text(SPEC, encoding="utf-8-sig")
    return path


@pytest.fixture(scope="session")
def results(spec_path):
    return bv.Study.read(spec_path).run(spec_path.parent / "output")


@pytest.fixture(scope="session")
def output_directory(spec_path, results):
    return spec_path.parent / "output"


@pytest.fixture(scope="session")
def expected_csv(output_directory):
    return (output_directory / "results.csv").read_bytes()
