"""Sampling objects and views from a world's NumPyro program."""

from functools import partial
from typing import NamedTuple, Protocol

import jax
import numpy as np
from numpyro.infer import Predictive

from bayesview.backend.compilation import compile_kernel
from bayesview.backend.device import enable_float64
from bayesview.backend.types import DeviceArray, FloatArray, IndexArray

# The batch size determines each object's random key, so changing either limit changes seeded results.
_MAX_BATCH_POINTS = 2**15
_MAX_BATCH_SIZE = 64
_SITES = ("shape", "views", "camera")


class Simulation(NamedTuple):
    """Simulated objects, labeled 0, 1, ..., and their views.

    Attributes
    ----------
    shapes : ndarray, shape (objects, k, 3)
        The true shapes.
    views, labels, cameras : ndarray, shapes (n, k, 2), (n,) and (n, 2, 3)
        The stored views, with the object and the camera of each.
    targets, target_labels, target_cameras : ndarray, shapes (m, k, 2), (m,) and (m, 2, 3)
        The same for the targets.
    """

    shapes: FloatArray
    views: FloatArray
    labels: IndexArray
    cameras: FloatArray
    targets: FloatArray
    target_labels: IndexArray
    target_cameras: FloatArray


class SimulationSizes(NamedTuple):
    """The numbers of points, stored views and targets per object."""

    num_points: int
    num_views: int
    num_targets: int


class GenerativeModel(Protocol):
    """A hashable object with a NumPyro program."""

    def model(self, *, num_views: int, num_points: int, num_targets: int) -> None:
        """Record the sites "shape", "views" and "camera". The last `num_targets` views are targets."""


def simulate_objects(
    world: GenerativeModel,
    num_objects: int,
    sizes: SimulationSizes,
    fixed_sites: dict[str, FloatArray],
    seed: int,
) -> Simulation:
    """Run `world.model` once per object, conditioned on the values (num_objects, ...) in `fixed_sites`.

    The batch size does not depend on `num_objects`, so the program compiles once for given `sizes`.
    """
    points_per_object = sizes.num_points * (sizes.num_views + sizes.num_targets)
    batch_size = int(np.clip(_MAX_BATCH_POINTS // points_per_object, 1, _MAX_BATCH_SIZE))
    batches = []
    with enable_float64():
        for start in range(0, num_objects, batch_size):
            indices = np.arange(start, start + batch_size) % num_objects
            batch_sites = {site: values[indices] for site, values in fixed_sites.items()}
            batches.append(jax.device_get(_sample_batch(world, batch_size, sizes, batch_sites, seed, start)))
    shapes, views, cameras = (
        np.concatenate([batch[site] for batch in batches])[:num_objects] for site in _SITES
    )

    def flatten_views(index: slice) -> tuple[FloatArray, IndexArray, FloatArray]:
        labels = np.repeat(np.arange(num_objects), views[:, index].shape[1])
        return views[:, index].reshape(-1, sizes.num_points, 2), labels, cameras[:, index].reshape(-1, 2, 3)

    return Simulation(
        shapes, *flatten_views(slice(sizes.num_views)), *flatten_views(slice(sizes.num_views, None))
    )


@partial(compile_kernel, static_argnums=range(3))
def _sample_batch(
    world: GenerativeModel,
    batch_size: int,
    sizes: SimulationSizes,
    fixed_sites: dict[str, DeviceArray],
    seed: int,
    start: int,
) -> dict[str, DeviceArray]:
    """Sample `batch_size` objects, of which the first has the index `start`."""
    predictive = Predictive(
        world.model, fixed_sites, num_samples=batch_size, return_sites=list(_SITES), parallel=True
    )
    arguments = sizes._replace(num_views=sizes.num_views + sizes.num_targets)._asdict()
    return predictive(jax.random.fold_in(jax.random.key(seed), start), **arguments)
