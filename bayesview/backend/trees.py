"""Row operations on pytrees whose arrays share a leading axis."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")


def take_rows(tree: T, index: Any) -> T:
    """Return `array[index]` for every array in `tree`."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def put_rows(tree: T, index: Any, values: T) -> None:
    """Assign `values` to `array[index]`, in place, for every NumPy array in `tree`."""
    jax.tree.map(lambda leaf, value: leaf.__setitem__(index, value), tree, values)


def concatenate_rows(trees: Iterable[T]) -> T:
    """Concatenate `trees` of one structure along their leading axis."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def move_batch_last(tree: T) -> T:
    """Move the leading axis of every array in `tree` to the end."""
    return jax.tree.map(lambda leaf: leaf.transpose(*range(1, leaf.ndim), 0), tree)


def move_batch_first(tree: T) -> T:
    """Move the last axis of every array in `tree` to the front: the inverse of `move_batch_last`."""
    return jax.tree.map(lambda leaf: leaf.transpose(-1, *range(leaf.ndim - 1)), tree)
