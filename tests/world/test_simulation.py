import numpyro
import numpyro.distributions as dist
import pytest
from helpers import measure_peak_bytes

import bayesview as bv


def test_program_without_size_parameters_can_be_simulated():
    def program(views):
        shape = numpyro.sample("shape", dist.Normal(0, 0.5).expand([views.shape[1], 3]).to_event(2))
        with numpyro.plate("view", len(views)):
            projections = shape @ bv.models.uniform_cameras().mT
            numpyro.sample("views", bv.models.SeenPoints(projections, 0.01), obs=views)

    scene = bv.simulate_program(program, 200, num_points=5, num_views=2, num_targets=0)
    clean_views = (scene.shapes - scene.shapes.mean(1, keepdims=True))[scene.labels] @ scene.cameras.mT
    assert scene.shapes.std() == pytest.approx(0.5, rel=0.05)
    assert (scene.views - clean_views).std() == pytest.approx(0.01 * 0.8**0.5, rel=0.05)


def test_memory_is_linear_in_point_count(world):
    peak_bytes = measure_peak_bytes(lambda: world.simulate(1, num_points=5000, num_views=1, num_targets=1))
    assert peak_bytes < 5000**2  # A matrix of contrasts would take 8 times that.
