"""Compilation of kernels, with options that suit the device."""

import threading
import uuid
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property, partial, update_wrapper
from typing import Any

import jax
import numpy as np
from joblib import cpu_count

from bayesview.backend.kernel_cache import find_cache_path, load_or_compile
from bayesview.backend.types import PyTree

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,  # XLA's default is 256 bits.
    # Each thread runs a kernel of its own, so no loop is split among them. The second pass would remove
    # each `optimization_barrier` before fusion, where it keeps XLA from recomputing or scalarizing a loop.
    # The third passes a loop over under 1 kB to a code generator that aborts the process at such a barrier.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,cse_barrier_expander,small-while-loop-hoisting",
    # The default order keeps loops independent, at the cost of buffers that overflow the cache.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Together these halve the compilation time, and the kernels run as fast.
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": cpu_count(),
}
_TRACING_SETTINGS = "jax_enable_x64", "jax_default_matmul_precision", "jax_default_device"


class Kernel:
    """`jax.jit` of `function`, which initializes no device before its first call.

    Threads that need the same compilation wait for the first of them, instead of repeating it.
    """

    def __init__(self, function: Callable[..., PyTree], static_argnums: int | Sequence[int] = ()) -> None:
        self.function, self.static_argnums = function, tuple(np.ravel(static_argnums).tolist())
        self._locks: dict[Hashable, threading.Lock | None] = {}
        self._loaded: dict[Hashable, jax.stages.Compiled] = {}
        update_wrapper(self, function)

    def __call__(self, *arguments: Any) -> PyTree:
        """Launch the kernel."""
        static = tuple(arguments[index] for index in self.static_argnums)
        dynamic = [argument for index, argument in enumerate(arguments) if index not in self.static_argnums]
        leaves, structure = jax.tree.flatten(tuple(dynamic))
        types = tuple(map(_get_type, leaves))
        settings = tuple(getattr(jax.config, name) for name in _TRACING_SETTINGS)
        signature = self.function, static, structure, types, settings
        # A hash keeps no user's program alive, and a collision only repeats a compilation.
        if lock := self._locks.setdefault(key := hash(signature), threading.Lock()):
            with lock:
                if self._locks[key] and (path := find_cache_path(signature)):
                    self._loaded[signature] = load_or_compile(path, partial(self._compile, arguments))
                result = self._launch(signature, arguments, dynamic)
                self._locks[key] = None
            return result
        return self._launch(signature, arguments, dynamic)

    def _launch(self, signature: Hashable, arguments: Sequence[Any], dynamic: Sequence[Any]) -> PyTree:
        loaded = self._loaded and self._loaded.get(signature)
        return loaded(*dynamic) if loaded else self._jitted(*arguments)

    def _compile(self, arguments: Sequence[Any]) -> jax.stages.Compiled:
        """Compile for `arguments` under a new name, which JAX's persistent cache cannot have.

        An executable that came from that cache loses its machine code when it is serialized again.
        """

        def call_function(*values: Any) -> PyTree:
            return self.function(*values)

        call_function.__name__ = f"kernel_{uuid.uuid4().hex}"
        jitted = jax.jit(call_function, static_argnums=self.static_argnums, compiler_options=_get_options())
        return jitted.lower(*arguments).compile()

    @cached_property
    def _jitted(self) -> Any:
        return jax.jit(self.function, static_argnums=self.static_argnums, compiler_options=_get_options())


def _get_type(leaf: Any) -> object:
    """Return what of the argument `leaf` selects a compilation."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype), False
    # An array of random keys has no `weak_type`.
    return (
        (leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False))
        if isinstance(leaf, jax.Array)
        else type(leaf)
    )


def compile_kernel(function: Callable[..., PyTree], static_argnums: int | Sequence[int] = ()) -> Kernel:
    """Return `function` as a `Kernel`. It serves as a decorator."""
    return Kernel(function, static_argnums)


@cache
def _get_options() -> dict[str, Any]:
    """Return the compiler options for the default backend that this version of XLA has."""

    def is_supported(options: dict[str, Any]) -> bool:
        try:
            jax.jit(abs).lower(0.0).compile(options)
        except jax.errors.JaxRuntimeError:
            return False
        return True

    if jax.default_backend() != "cpu":
        return {}
    if is_supported(_CPU_OPTIONS):
        return _CPU_OPTIONS
    return {name: value for name, value in _CPU_OPTIONS.items() if is_supported({name: value})}
