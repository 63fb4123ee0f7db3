"""A `jax.vmap` that keeps the batch axis last in every intermediate array.

`jax.vmap` moves the batch axis first, so the innermost loops of a user's function run over 2 or 3
coordinates, and a CPU cannot vectorize them. Here each primitive is mapped separately, and short sums and
matrix products are unrolled. The gradient of a program's density is then about five times faster.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.lax import optimization_barrier

from bayesview.backend import device
from bayesview.backend.types import PyTree

_MAX_UNROLLED_TERMS = 16  # Longer sums compile slowly when unrolled.
_CALL_PARAMETERS = {
    "jit": "jaxpr",
    "pjit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def map_last_axis(function: Callable[..., PyTree], *arguments: PyTree, block_size: int = 256) -> PyTree:
    """Return `function` of each column of `arguments`, stacked along a last axis.

    A CPU takes `block_size` columns at a time, so that the intermediates fit its cache. Derivatives belong
    inside `function`, as custom rules are lost.
    """
    leaves = jax.tree.leaves(arguments)
    examples = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype), arguments)
    traced, outputs = jax.make_jaxpr(function, return_shape=True)(*examples)

    def map_block(leaves: list[Array]) -> list[Array]:
        results = _evaluate_jaxpr(traced.jaxpr, traced.consts, optimization_barrier(leaves))
        return optimization_barrier(
            [
                _add_batch_axis(result, output.ndim, leaves[0].shape[-1])
                for result, output in zip(results, jax.tree.leaves(outputs), strict=True)
            ]
        )

    count = leaves[0].shape[-1]
    if device.is_accelerator() or count <= block_size:
        return jax.tree.unflatten(jax.tree.structure(outputs), map_block(leaves))

    def split_blocks(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(0, 0)] * (leaf.ndim - 1) + [(0, -count % block_size)], "edge")
        return jnp.moveaxis(
            padded.reshape(*leaf.shape[:-1], padded.shape[-1] // block_size, block_size), -2, 0
        )

    blocks = jax.lax.map(map_block, [*map(split_blocks, leaves)])
    results = [
        jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], len(x) * block_size)[..., :count] for x in blocks
    ]
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


def _add_batch_axis(value: Array, ndim: int, size: int) -> Array:
    """Return `value` with a last axis of this `size`, unless it already has more than `ndim` axes."""
    return (
        value
        if jnp.ndim(value) > ndim
        else jnp.broadcast_to(jnp.expand_dims(value, -1), (*jnp.shape(value), size))
    )


def _evaluate_jaxpr(jaxpr: Jaxpr, constants: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    """Evaluate the live equations of `jaxpr`. A batched value has one more axis than its variable."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else values[variable]

    needed, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            equations.append(equation)
    for equation in reversed(equations):
        results = _evaluate_equation(equation, [*map(read, equation.invars)])
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _evaluate_equation(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """Return the results of `equation`, which are batched if any of its `operands` is."""
    primitive, name, parameters = equation.primitive, equation.primitive.name, equation.params
    if name in _CALL_PARAMETERS:
        inner = parameters[_CALL_PARAMETERS[name]]
        return _evaluate_jaxpr(getattr(inner, "jaxpr", inner), inner.consts, operands)

    def apply_primitive(*operands: Any) -> Sequence[Any]:
        result = primitive.bind(*operands, **primitive.get_bind_params(parameters))
        return result if primitive.multiple_results else [result]

    ranks = [len(getattr(variable.aval, "shape", ())) for variable in equation.invars]
    axes = tuple(-1 if jnp.ndim(x) > rank else None for x, rank in zip(operands, ranks, strict=True))
    if not any(axes):
        return apply_primitive(*operands)
    output: Any = equation.outvars[0].aval
    size = operands[axes.index(-1)].shape[-1]
    shape = (*output.shape, size)
    if name == "reduce_sum":
        return [_sum_axes(operands[0], parameters["axes"])]
    if name == "squeeze" or (name == "reshape" and parameters["dimensions"] is None):
        return [operands[0].reshape(shape)]
    if name == "broadcast_in_dim":
        return [
            jax.lax.broadcast_in_dim(
                operands[0], shape, (*parameters["broadcast_dimensions"], len(shape) - 1)
            )
        ]
    if name == "pad" and axes[1] is None:
        return [
            optimization_barrier(
                jax.lax.pad(
                    optimization_barrier(operands[0]), operands[1], [*parameters["padding_config"], (0, 0, 0)]
                )
            )
        ]
    if name == "concatenate":
        operands = optimization_barrier([_add_batch_axis(x, ranks[0], size) for x in operands])
        return [optimization_barrier(jnp.concatenate(operands, parameters["dimension"]))]
    if name == "dot_general":
        first, second = (
            x if axis else jnp.expand_dims(x, -1) for x, axis in zip(operands, axes, strict=True)
        )
        return [_multiply_tensors(first, second, *parameters["dimension_numbers"]).astype(output.dtype)]
    return jax.vmap(apply_primitive, axes, -1)(*operands)


def _sum_axes(array: Array, axes: Sequence[int]) -> Array:
    """Return the sum of `array` over `axes`. The barrier keeps XLA from repeating it in each consumer."""
    for axis in sorted(axes, reverse=True):
        if 1 < array.shape[axis] <= _MAX_UNROLLED_TERMS:
            array = optimization_barrier(
                reduce(
                    jnp.add, (jax.lax.index_in_dim(array, i, axis, False) for i in range(array.shape[axis]))
                )
            )
        else:
            array = array.sum(axis, array.dtype)
    return array


def _multiply_tensors(first: Array, second: Array, contracted: PyTree, shared: PyTree) -> Array:
    """Return `lax.dot_general` of operands that have an additional last axis, by broadcasting."""
    first, second = (
        jnp.moveaxis(x, [*summed, *paired], range(len(summed) + len(paired)))
        for x, summed, paired in zip((first, second), contracted, shared, strict=True)
    )
    leading = len(contracted[0]) + len(shared[0])
    first_free, second_free = first.ndim - 1 - leading, second.ndim - 1 - leading
    first = jnp.expand_dims(first, range(leading + first_free, leading + first_free + second_free))
    second = jnp.expand_dims(second, range(leading, leading + first_free))
    return _sum_axes(first * second, range(len(contracted[0])))
