"""Fixed-shape batches, so that a kernel compiles once for any number of rows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike
from sklearn.utils import gen_batches

from bayesview.backend import device
from bayesview.backend.compilation import compile_kernel
from bayesview.backend.threads import get_thread_count, map_threads
from bayesview.backend.trees import concatenate_rows, move_batch_first, move_batch_last, take_rows
from bayesview.backend.types import DeviceArray, PyTree, Tensor

T = TypeVar("T")

_BATCHES_PER_LAUNCH = 32  # On a CPU. It amortizes the dispatch, and bounds the padding of small inputs.


class LaunchShape(NamedTuple):
    """The fixed sizes of a kernel."""

    capacity: int  # The rows of its arguments.
    batch_size: int  # The rows that it processes at once.
    min_size: int  # The fewest rows for which another thread gets a launch of its own.


class LaunchShapes(NamedTuple):
    """A kernel's sizes for a CPU, where batches must fit the cache, and for an accelerator."""

    cpu: LaunchShape
    accelerator: LaunchShape

    def select(self, divisor: int = 1) -> LaunchShape:
        """Return the sizes for the default device. An accelerator's are divided by `divisor`."""
        if device.is_accelerator():
            return LaunchShape._make(max(size // divisor, 1) for size in self.accelerator)
        return self.cpu


def split_for_launches(count: int, shapes: LaunchShapes) -> Iterator[slice]:
    """Yield slices that cover `range(count)`, each of which is one launch of a kernel with these `shapes`."""
    return split_range_evenly(count, shapes.select().capacity, shapes.select().min_size)


def split_range(count: int, size: int) -> Iterator[slice]:
    """Yield slices of at most `size` rows that cover `range(count)`. Either argument may be zero."""
    if count <= size or not count:  # The argument checks of `gen_batches` would show in a call of one target.
        return iter([slice(0, int(count))] if count else [])
    return gen_batches(int(count), max(int(size), 1))


def split_range_evenly(count: int, size: int, min_size: int = 16) -> Iterator[slice]:
    """Like `split_range`, with equal slices for every thread unless they would be under `min_size`."""
    thread_count = get_thread_count()
    pass_count = -(-count // (max(size, 1) * thread_count))
    return split_range(count, min(size, max(-(-count // max(pass_count * thread_count, 1)), min_size)))


def pad_rows(tree: T, size: int) -> T:
    """Extend every array in `tree` to `size` rows by repeating its last row."""
    return jax.tree.map(partial(_pad_last_batch, size, size), tree)


def update_rows(update: Callable[[T, DeviceArray], T], state: T, is_active: Tensor, batch_size: int) -> T:
    """Inside a kernel, apply `update` to the rows of `state` where `is_active`, `batch_size` at a time.

    The active rows are compacted on the device, so the cost is proportional to their number.
    `update(batch, index)` receives rows `index` of `state` and returns their new values. The last batch is
    padded with an active row, whose result is discarded.
    """
    capacity = len(is_active)
    # A sort, because the scatter in `jnp.nonzero` is ten times slower on a CPU.
    order = jnp.sort(jnp.where(is_active, jnp.arange(capacity), capacity), stable=False)
    order = jnp.pad(order, (0, -capacity % batch_size), constant_values=capacity)

    def run_batch(batch_index: DeviceArray, state: T) -> T:
        index = jax.lax.dynamic_slice_in_dim(order, batch_index * batch_size, batch_size)
        valid_index = jnp.where(index < capacity, index, index[0])
        batch = update(take_rows(state, valid_index), valid_index)
        return jax.tree.map(lambda old, new: old.at[index].set(new, mode="drop"), state, batch)

    return jax.lax.fori_loop(0, -(-is_active.sum() // batch_size), run_batch, state)


def fill_rows(compute: Callable[[DeviceArray], T], is_active: Tensor, batch_size: int) -> T:
    """Inside a kernel, return `compute(index)` for the rows where `is_active`, and zeros for the others."""
    compute = jax.jit(compute)  # Traced once, for both its shapes and the loop.
    shapes = jax.eval_shape(compute, jnp.zeros(batch_size, int))
    zeros = jax.tree.map(lambda leaf: jnp.zeros((len(is_active), *leaf.shape[1:]), leaf.dtype), shapes)
    return update_rows(lambda _, index: compute(index), zeros, is_active, batch_size)


def map_padded_batches(
    function: Callable[..., PyTree], batch_size: int, *arguments: PyTree, dtype: DTypeLike = np.float64
) -> PyTree:
    """Return `function(*arguments)` as NumPy arrays, in `dtype`, with `batch_size` rows per call on a CPU."""
    count, batch_size = len(jax.tree.leaves(arguments)[0]), batch_size * device.get_batch_multiplier()

    def run_batch(rows: slice) -> PyTree:
        size, batch = rows.stop - rows.start, take_rows(arguments, rows)
        with device.use_precision(dtype):
            result = function(*(batch if size == batch_size else pad_rows(batch, batch_size)))
        return jax.tree.map(lambda leaf: np.asarray(leaf)[:size], result)

    return concatenate_rows(map_threads(run_batch, split_range(count, batch_size)))


def map_batches(
    function: Callable[..., PyTree],
    batch_size: int,
    *arguments: PyTree,
    static: tuple[Any, ...] = (),
    shared: PyTree = (),
    dtype: DTypeLike = np.float64,
    batches_per_launch: int = _BATCHES_PER_LAUNCH,
) -> PyTree:
    """Return `function(*static, *shared, *arguments)` for any number of rows, as NumPy arrays.

    `function` receives and returns `batch_size` rows (on a CPU) along the last axis, in `dtype`. The loop
    over batches is compiled too and stops at the last row, so one compilation serves any row count. On a CPU
    every launch copies `batches_per_launch` batches, so large rows need few.
    """
    multiplier = device.get_batch_multiplier()
    batch_size *= multiplier
    capacity = batch_size * (batches_per_launch if multiplier == 1 else 1)
    count = len(jax.tree.leaves(arguments)[0])

    def run_launch(rows: slice) -> PyTree:
        size, chunk = rows.stop - rows.start, take_rows(arguments, rows)
        batch_count = -(-size // batch_size)
        if size < capacity:
            chunk = jax.tree.map(partial(_pad_last_batch, capacity, batch_count * batch_size), chunk)
        with device.use_precision(dtype):
            result = _loop_over_batches(function, static, batch_size, batch_count, shared, chunk)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[:size], result)

    min_size = max(capacity // 4, batch_size)  # For a launch on another thread.
    return concatenate_rows(map_threads(run_launch, split_range_evenly(count, capacity, min_size)))


def _pad_last_batch(capacity: int, used_count: int, rows: np.ndarray) -> np.ndarray:
    """Return `capacity` rows, of which those after the first `used_count` are zero."""
    result = np.zeros((capacity, *rows.shape[1:]), rows.dtype)
    result[: len(rows)], result[len(rows) : used_count] = rows, rows[-1]
    return result


@partial(compile_kernel, static_argnums=(0, 1, 2))
def _loop_over_batches(
    function: Callable[..., PyTree],
    static: tuple[Any, ...],
    batch_size: int,
    batch_count: DeviceArray,
    shared: PyTree,
    arguments: PyTree,
) -> PyTree:
    def restore_shape(leaf: DeviceArray, flat: DeviceArray) -> DeviceArray:
        return flat.reshape(*leaf.shape[1:], batch_size)

    @jax.jit
    def apply_function(batch: PyTree) -> PyTree:
        return move_batch_first(function(*static, *shared, *jax.tree.map(restore_shape, arguments, batch)))

    def load_batch(index: DeviceArray) -> PyTree:
        # Flattened, or XLA keeps the batch axis first in memory and reads it one element at a time.
        load = partial(jax.lax.dynamic_slice_in_dim, start_index=index * batch_size, slice_size=batch_size)
        batch = jax.tree.map(jnp.ravel, move_batch_last(jax.tree.map(load, arguments)))
        return jax.lax.optimization_barrier(batch)

    def run_batch(index: DeviceArray, output: PyTree) -> PyTree:
        store = partial(jax.lax.dynamic_update_slice_in_dim, start_index=index * batch_size, axis=0)
        return jax.tree.map(store, output, apply_function(load_batch(index)))

    capacity = len(jax.tree.leaves(arguments)[0])
    shapes = apply_function.eval_shape(jax.eval_shape(load_batch, batch_count))
    output = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape[1:]), leaf.dtype), shapes)
    return jax.lax.fori_loop(0 * batch_count, batch_count, run_batch, output)
