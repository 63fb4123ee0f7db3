"""Prior and posterior draws as the `xarray.DataTree` that ArviZ reads. Every world's tree is built here."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from inspect import ismethod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from bayesview.backend.types import FloatArray
from bayesview.geometry.points import (
    compute_procrustes_mean,
    orient_to_view,
    select_most_complete_view,
)
from bayesview.inference import tuning
from bayesview.inference.weights import compute_effective_size

if TYPE_CHECKING:
    from xarray import Dataset, DataTree

PointNames: TypeAlias = Sequence[str] | Sequence[int]

Variables: TypeAlias = dict[str, tuple[tuple[str, ...], np.ndarray]]
"""Arrays (chain, draw, ...) by name, each with the names of its trailing axes."""

LabeledArrays: TypeAlias = dict[str, tuple[tuple[str, ...], np.ndarray]]
"""Arrays by name, each with the names of all its axes."""

SHAPE_AXES, VIEW_AXES = ("point", "axis"), ("view", "point", "axis")


class Draws(NamedTuple):
    """Draws from a prior or a posterior."""

    latents: Variables  # A `shape` with the `SHAPE_AXES` gets the `distance` of each pair of its points.
    replicates: Variables  # The observed variables, drawn again given `latents`. It may be empty.


class Sample(NamedTuple):
    """The contents of a tree."""

    prior: Draws
    posterior: Draws
    observed: LabeledArrays  # It has `views`, with the `VIEW_AXES`.
    log_likelihood: FloatArray  # (chain, draw, view)
    diagnostics: LabeledArrays
    method: str


def build_tree(sample: Sample, point_names: PointNames, world: object, seed: int) -> "DataTree":
    """Return the groups of `sample`. The root and each group record the version, `world` and `seed`."""
    from xarray import Dataset, DataTree

    def label_draws(variables: Variables) -> LabeledArrays:
        return {name: (("chain", "draw", *axes), values) for name, (axes, values) in variables.items()}

    groups = {}
    for name, draws in (("posterior", sample.posterior), ("prior", sample.prior)):
        # ArviZ computes statistics of every data variable, and fails on labels and on booleans.
        categorical = [
            key for key, (_, values) in draws.latents.items() if key == "object" or values.dtype == bool
        ]
        groups[name] = _add_distances(
            Dataset(label_draws(draws.latents)).set_coords(categorical), point_names
        )
        groups[f"{name}_predictive"] = Dataset(label_draws(draws.replicates))
    groups |= {
        "log_likelihood": Dataset(label_draws({"views": (("view",), sample.log_likelihood)})),
        "sample_stats": Dataset(sample.diagnostics, {"draw": np.arange(sample.log_likelihood.shape[1])}),
        "observed_data": Dataset(sample.observed),
    }
    attributes = {
        "inference_library": "bayesview",
        "inference_library_version": version("bayesview"),
        "method": sample.method,
        "world": describe_world(world),
        "seed": seed if seed < 2**63 else str(seed),  # NetCDF has no wider integer.
    }
    groups = {
        name: _assign_coordinates(group, point_names).assign_attrs(attributes)
        for name, group in groups.items()
        if group.data_vars
    }
    return DataTree.from_dict({"/": Dataset(attrs=attributes), **groups})


def describe_world(world: Any) -> str:
    """Return the repr of a `World`, or the name and bound arguments of a program, with no memory address."""
    if isinstance(world, partial):
        arguments = [*map(describe_world, world.args)]
        arguments += [f"{name}={describe_world(value)}" for name, value in world.keywords.items()]
        return f"{describe_world(world.func)}({', '.join(arguments)})"
    if ismethod(world):
        return f"{describe_world(world.__self__)}.{world.__name__}"
    if callable(world) or type(world).__repr__ is object.__repr__:
        return str(getattr(world, "__qualname__", type(world).__qualname__))
    return repr(world)


def _add_distances(group: "Dataset", point_names: PointNames) -> "Dataset":
    if "distance" in group or "shape" not in group or group["shape"].dims[2:] != SHAPE_AXES:
        return group
    pairs, distances = compute_pair_distances(group["shape"].values, point_names)
    return group.assign(distance=(("chain", "draw", "pair"), distances)).assign_coords(pair=pairs)


def _assign_coordinates(group: "Dataset", point_names: PointNames) -> "Dataset":
    """Return `group` with labels on the axes that have standard names."""
    labels: dict[str, list] = {"point": list(point_names), "axis": list("xyz"), "image_axis": list("xy")}
    labels |= {axis: list(range(group.sizes.get(axis, 0))) for axis in ("chain", "draw", "view")}
    return group.assign_coords(
        {axis: values[: group.sizes[axis]] for axis, values in labels.items() if axis in group.dims}
    )


def compute_weight_diagnostics(weights: Sequence[FloatArray]) -> LabeledArrays:
    """Return the effective sample size and Pareto k of each chain's normalized importance `weights`."""
    from arviz_stats.base import array_stats

    def estimate_pareto_k(chain: FloatArray) -> float:
        if chain.min() == chain.max():
            return 0.0
        return float(array_stats.pareto_khat(chain[None] * len(chain), r_eff=1.0, tail="right"))

    return {
        "weights_ess": (("chain",), np.array([compute_effective_size(chain) for chain in weights])),
        "pareto_k": (("chain",), np.array([estimate_pareto_k(chain) for chain in weights])),
    }


def compute_reference_shape(shapes: FloatArray, views: FloatArray) -> FloatArray:
    """Return the Procrustes mean of `shapes` (n, points, 3), oriented to the most complete of `views`."""
    thinned = shapes[:: len(shapes) // tuning.POSTERIOR_PROCRUSTES_DRAWS + 1]
    mean = compute_procrustes_mean(thinned, tuning.POSTERIOR_PROCRUSTES_STEPS)
    return orient_to_view(mean, select_most_complete_view(views)) if len(views) else mean


def compute_pair_distances(shapes: FloatArray, point_names: PointNames) -> tuple[list[str], FloatArray]:
    """Return the names of pairs of points, and their distances (chain, draw, pair) in `shapes`."""
    first, second = np.triu_indices(len(point_names), 1)
    if len(point_names) > tuning.POSTERIOR_MAX_PAIRED_POINTS:
        is_near = second - first <= tuning.POSTERIOR_PAIRED_NEIGHBORS
        first, second = first[is_near], second[is_near]
    names = [
        f"{point_names[i]}-{point_names[j]}" for i, j in zip(first.tolist(), second.tolist(), strict=True)
    ]
    return names, np.stack([np.linalg.norm(chain[:, first] - chain[:, second], axis=-1) for chain in shapes])
