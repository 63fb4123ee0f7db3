"""Optimal transport under a rigid transformation."""

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.spatial.transform import Rotation

from bayesview.structure import TransportError, transport
from bayesview.structure.transport import PointCloud, TransportSolver, compute_optimal_flow


def sample_cloud(rng, point_count, attribute_count):
    masses = rng.dirichlet(np.ones(point_count))
    points = rng.normal(size=(point_count, 3)) * rng.uniform(0.2, 2, 3)
    return PointCloud(masses, points - masses @ points, rng.normal(size=(point_count, attribute_count)))


@pytest.mark.parametrize("capacity", [1, 2.5])
def test_flow_cost_matches_linear_program(rng, capacity):
    supply, demand, costs = rng.dirichlet(np.ones(5)), rng.dirichlet(np.ones(7)), rng.random((5, 7))
    row_sums, column_sums = np.kron(np.eye(5), np.ones(7)), np.tile(np.eye(7), 5)
    expected = linprog(costs.ravel(), column_sums, capacity * demand, row_sums, supply).fun
    flow = compute_optimal_flow(supply.astype(np.float32), demand, costs, capacity)
    assert (flow * costs).sum() == pytest.approx(expected)


def test_solver_failure_raises_transport_error(rng, monkeypatch):
    with pytest.raises(TransportError, match="finite"):
        compute_optimal_flow([1, 1], [1], [[np.nan], [1]])
    monkeypatch.setattr(transport, "_MAX_PIVOTS", 2)
    with pytest.warns(UserWarning, match="numItermax"), pytest.raises(TransportError, match="not solved"):
        compute_optimal_flow(np.ones(20), np.ones(20), rng.random((20, 20)))


@pytest.mark.parametrize("attribute_count", [0, 2])
@pytest.mark.parametrize(
    "solver",
    [
        TransportSolver(),
        TransportSolver(3, 2.0),
        TransportSolver(1, 2.0),
        TransportSolver(2, allow_reflection=True),
    ],
)
def test_solver_recovers_rotation_and_respects_lower_bounds(rng, solver, attribute_count):
    cloud = sample_cloud(rng, 9, attribute_count)
    others = [sample_cloud(rng, 6, attribute_count) for _ in range(25)]
    rotation = Rotation.random(rng=rng).as_matrix()
    solution = solver.solve(cloud, cloud._replace(points=cloud.points @ rotation))
    assert solution.cost < 1e-9
    assert solution.rotation == pytest.approx(rotation, abs=1e-6)
    bounds = solver.compute_lower_bounds(cloud, PointCloud(*map(np.array, zip(*others, strict=True))))
    assert (bounds <= [solver.solve(cloud, other).cost for other in others]).all()
    assert bounds.any() == (bool(attribute_count) or solver == TransportSolver())
