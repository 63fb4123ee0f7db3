"""The Earth Mover's Distance under a rigid transformation, after Cohen and Guibas (1999)."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.distance import cdist

from bayesview.backend.types import FloatArray
from bayesview.io.extras import Lazy

_ot = Lazy("ot")
_MAX_PIVOTS = 10**6  # Of the network simplex.
_MAX_ITERATIONS, _RELATIVE_TOLERANCE = 20, 3e-3  # Of the alternation between flow and transformation.
_QUANTILE_COUNT = 16  # Of the radii, in the lower bound.

_RealArray: TypeAlias = NDArray[np.floating]


class TransportError(RuntimeError):
    """The transport solver did not find the optimal flow.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.structure import ManyToMany, TransportError
    >>> try:
    ...     distance = ManyToMany(nodes=4).match(np.eye(16), np.tri(16)).distance
    ... except TransportError:
    ...     distance = np.nan
    """


class PointCloud(NamedTuple):
    """Weighted points with attributes. A batch has a leading axis, and is padded with zero masses."""

    masses: _RealArray  # (points,), summing to 1
    points: _RealArray  # (points, dimension), with the weighted centroid at the origin
    attributes: _RealArray  # (points, features), which are not transformed


class TransportSolution(NamedTuple):
    """A local optimum. `points @ rotation + translation` maps the first cloud to the second."""

    cost: float
    flow: FloatArray  # (first points, second points), summing to 1
    squared_distances: FloatArray  # (first points, second points), including the attributes
    rotation: FloatArray  # (dimension, dimension)
    translation: FloatArray  # (dimension,)


def compute_optimal_flow(
    supply: ArrayLike, demand: ArrayLike, costs: ArrayLike, capacity: float = 1
) -> FloatArray:
    """Return the flow of minimum `costs` that ships all `supply`, with inflows up to `capacity` * `demand`.

    Both are normalized in float64, because POT reports infeasibility if their sums differ by rounding.
    """
    supply, demand, costs = np.asarray(supply, float), np.asarray(demand, float), np.asarray(costs, float)
    if not np.isfinite(costs).all():
        raise TransportError(f"costs must be finite, but {(~np.isfinite(costs)).sum()} entries are not.")
    for name, masses in (("supply", supply), ("demand", demand)):
        if not (0 < masses.sum() < np.inf and masses.min() >= 0):
            raise TransportError(f"{name} must be finite, >= 0 and not all zero, not {masses}.")
    row_count, supply, demand = len(supply), supply / supply.sum(), demand / demand.sum() * capacity
    if capacity > 1:  # A zero-cost dummy source supplies the unused capacity.
        supply, costs = np.append(supply, capacity - 1), np.vstack([costs, np.zeros(len(demand))])
    flow, log = _ot.emd(
        supply,
        demand,
        np.ascontiguousarray(costs),
        _MAX_PIVOTS,
        log=True,
        center_dual=False,
        check_marginals=False,
    )
    if log["result_code"] != 1 or abs(flow.sum() - capacity) > 1e-6 * capacity:
        cause = log["warning"] or f"the total flow is {flow.sum()}, but capacity={capacity}"
        raise TransportError(f"The transport problem was not solved: {cause}")
    return flow[:row_count]


@dataclass(frozen=True)
class TransportSolver:
    """Minimizes, over rigid transformations, the mean cost of the optimal flows in both directions.

    The ground cost at distance d is d^2, or r^2 (1 - exp(-d^2 / r^2)) with r = `saturation_distance`.
    """

    capacity: float = 1
    saturation_distance: float | None = None
    allow_reflection: bool = False

    def solve(self, first: PointCloud, second: PointCloud) -> TransportSolution:
        """Alternate between the optimal flow and the optimal transformation from `first` to `second`."""
        attribute_costs = np.maximum(_compute_squared_distances(first.attributes, second.attributes), 0)
        attribute_costs[attribute_costs < 1e-10] = 0
        rotation, translation = self._initialize_transform(first, second, attribute_costs)
        previous_cost = None
        for _ in range(_MAX_ITERATIONS):
            transformed = first.points @ rotation + translation
            squared_distances = attribute_costs + cdist(transformed, second.points, "sqeuclidean")
            costs = self._compute_ground_costs(squared_distances)
            flow = compute_optimal_flow(first.masses, second.masses, costs, self.capacity)
            if self.capacity > 1:
                flow = (
                    flow + compute_optimal_flow(second.masses, first.masses, costs.T, self.capacity).T
                ) / 2
            cost = float((flow * costs).sum())
            solution = TransportSolution(cost, flow, squared_distances, rotation, translation)
            if cost < 1e-14 or (
                previous_cost is not None and previous_cost - cost <= _RELATIVE_TOLERANCE * cost
            ):
                break
            previous_cost, weights = cost, flow
            if self.saturation_distance is not None:
                # The cost is concave in d^2, so least squares weighted by its derivative cannot increase it.
                weights = flow * np.exp(-np.minimum(squared_distances / self.saturation_distance**2, 500))
            rotation, translation = self._fit_rigid_transform(first.points, second.points, weights)
        return solution

    def compute_lower_bounds(self, cloud: PointCloud, batch: PointCloud) -> FloatArray:
        """Return a lower bound on the cost from `cloud` to each member of `batch`.

        Each unit of mass costs at least the distance to the nearest attribute vector. With squared costs
        and capacity 1 the centroids coincide at the optimum, so the coordinates add at least the squared
        difference between the radius quantiles, or between the principal standard deviations.
        """
        bounds = np.zeros(len(batch.masses))
        if cloud.attributes.shape[1]:
            squared_norms = np.einsum("vnd,vnd->vn", batch.attributes, batch.attributes)
            squared_norms = np.where(batch.masses > 0, squared_norms, 1e9)
            flattened = batch.attributes.reshape(squared_norms.size, -1)
            queries = cloud.attributes.astype(batch.attributes.dtype)
            squared_distances = (-2 * queries @ flattened.T).reshape(len(queries), *squared_norms.shape)
            squared_distances += squared_norms
            squared_distances += (queries**2).sum(1)[:, None, None]
            margin = 1e-5 * (queries**2).sum(1).max()  # Covers float32 rounding.
            forward, backward = (
                self._compute_ground_costs(np.maximum(squared_distances.min(axis) - margin, 0))
                for axis in (2, 0)
            )
            forward, backward = cloud.masses @ forward, (batch.masses * backward).sum(1)
            bounds += np.maximum(forward, backward) if self.capacity == 1 else (forward + backward) / 2
        if self.capacity == 1 and self.saturation_distance is None:
            radius_bounds = ((_compute_radius_quantiles(cloud) - _compute_radius_quantiles(batch)) ** 2).sum(
                -1
            )
            axis_bounds = ((_compute_principal_axes(cloud)[0] - _compute_principal_axes(batch)[0]) ** 2).sum(
                -1
            )
            bounds += np.maximum(np.maximum(radius_bounds, axis_bounds) - 1e-5, 0)
        return bounds

    def _compute_ground_costs(self, squared_distances: FloatArray) -> FloatArray:
        if (scale := self.saturation_distance) is None:
            return squared_distances
        return -(scale**2) * np.expm1(-squared_distances / scale**2)

    def _initialize_transform(
        self, first: PointCloud, second: PointCloud, attribute_costs: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Choose by chamfer cost among the identity, principal-axis alignments and an attribute fit."""
        dimension = first.points.shape[1]
        signs = np.ones((2 ** min(dimension, 3), 1, dimension))
        signs[:, 0, -3:] = list(product((1, -1), repeat=min(dimension, 3)))
        alignments = (_compute_principal_axes(first)[1] * signs) @ _compute_principal_axes(second)[1].T
        rotations = np.concatenate([np.eye(dimension)[None], alignments])
        rotations = rotations[self.allow_reflection | (np.linalg.det(rotations) > 0)]
        candidates: list[tuple[FloatArray, FloatArray]] = [
            (matrix, np.zeros(dimension)) for matrix in rotations
        ]
        if attribute_costs.any():
            affinities = np.exp(-20 * (attribute_costs - attribute_costs.min()) / attribute_costs.mean())
            weights = affinities * np.outer(first.masses, second.masses)
            candidates.append(self._fit_rigid_transform(first.points, second.points, weights))
        transformed = np.array(
            [first.points @ rotation + translation for rotation, translation in candidates]
        )
        squared_distances = attribute_costs + _compute_squared_distances(transformed, second.points)
        forward, backward = (self._compute_ground_costs(squared_distances.min(axis)) for axis in (2, 1))
        return candidates[np.argmin(forward @ first.masses + backward @ second.masses)]

    def _fit_rigid_transform(
        self, source: _RealArray, target: _RealArray, weights: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Solve the Procrustes problem over all pairs, with `weights` (source points, target points)."""
        weights = weights / weights.sum()
        source_mean, target_mean = weights.sum(1) @ source, weights.sum(0) @ target
        left, _, right = np.linalg.svd((source - source_mean).T @ weights @ (target - target_mean))
        if not self.allow_reflection:
            left[:, -1] *= np.sign(np.linalg.det(left @ right))
        return left @ right, target_mean - source_mean @ left @ right


def _compute_squared_distances(first: _RealArray, second: _RealArray) -> FloatArray:
    return (first**2).sum(-1)[..., None] + (second**2).sum(-1) - 2 * first @ second.T


def _compute_principal_axes(cloud: PointCloud) -> tuple[FloatArray, FloatArray]:
    """Return the principal standard deviations of `cloud` in increasing order, and their axes as columns."""
    points = cloud.points.astype(float)
    variances, axes = np.linalg.eigh((points * cloud.masses[..., None]).mT @ points)
    return np.sqrt(np.maximum(variances, 0)), axes


def _compute_radius_quantiles(cloud: PointCloud) -> FloatArray:
    """Return the mean radius in each mass quantile of `cloud`, divided by sqrt(`_QUANTILE_COUNT`)."""
    radii = np.linalg.norm(cloud.points, axis=-1)
    order = radii.argsort(-1)
    radii, masses = (np.take_along_axis(values, order, -1) for values in (radii, cloud.masses))
    preceding_masses = (masses.cumsum(-1) - masses)[..., None]
    levels = np.linspace(0, 1, _QUANTILE_COUNT + 1, dtype=masses.dtype)
    masses_below_level = np.clip(levels - preceding_masses, 0, masses[..., None])
    return np.diff((radii[..., None, :] @ masses_below_level)[..., 0, :]) * np.sqrt(_QUANTILE_COUNT)
