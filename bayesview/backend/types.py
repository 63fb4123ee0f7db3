"""Type aliases for arrays. Comments beside each annotation name the axes."""

from typing import Any, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

FloatArray: TypeAlias = NDArray[np.float64]
IndexArray: TypeAlias = NDArray[np.intp]
BoolArray: TypeAlias = NDArray[np.bool_]

Tensor: TypeAlias = Any
"""A NumPy or JAX array, in code that runs both on the host and inside a compiled kernel.

The two libraries' stubs have no common array protocol, so type checkers do not check this alias.
"""

DeviceArray: TypeAlias = jax.Array

PyTree: TypeAlias = Any
"""Nested tuples, lists and dictionaries of arrays."""
