"""Properties of the default JAX device."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import jax
import numpy as np
from numpy.typing import DTypeLike

_PLATFORMS_WITH_FLOAT64 = ("cpu", "gpu", "cuda", "rocm")


def is_accelerator() -> bool:
    """Return whether the default backend is not the CPU."""
    return jax.default_backend() != "cpu"


def supports_float64() -> bool:
    """Return whether the default backend has float64 arithmetic. TPUs and Apple's GPUs do not."""
    return jax.default_backend() in _PLATFORMS_WITH_FLOAT64


@contextmanager
def enable_float64() -> Iterator[None]:
    """Enable float64 in this thread, on the CPU if the default backend has none.

    JAX's global configuration is not changed.
    """
    placement = nullcontext() if supports_float64() else jax.default_device(jax.devices("cpu")[0])
    with placement, jax.enable_x64(True):
        yield


@cache
def get_batch_multiplier() -> int:
    """Return the ratio of a batch's size on the default device to its size on a CPU: a power of two."""
    if not (is_accelerator() and supports_float64()):
        return 1
    # A CPU batch needs under 32 MB. The divisor leaves room for 32 batches in flight.
    memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 2**32)
    return int(2 ** np.clip(np.log2(memory / 2**30) // 1, 1, 8))


@contextmanager
def use_precision(dtype: DTypeLike) -> Iterator[None]:
    """Make `dtype` (float32 or float64) the default of kernels in this thread, with exact matrix products.

    A GPU would otherwise round the operands of a float32 matrix product to 10 bits.
    """
    with (
        enable_float64() if dtype == np.float64 else jax.enable_x64(False),
        jax.default_matmul_precision("highest"),
    ):
        yield
