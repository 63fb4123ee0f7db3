"""Hashes of what a JAX function computes.

Lowered code alone is insufficient: JAX can pass large constants to it as hidden arguments, and it refers to a
Python callback by an index. So the jaxpr and all nested jaxprs are searched for both.
"""

import hashlib
import uuid
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from bayesview.backend.types import PyTree

_EXTERNAL_STATE = b"external state"  # The token of a callback or a mutable reference, which has no hash.


def hash_computation(function: Callable[..., PyTree], *arguments: PyTree) -> str:
    """Return a hash of the code and constants of `function` at the types of `arguments`.

    If `function` reads external state, the result is unique, so that no kernel is shared.
    """
    traced = jax.jit(function).trace(*arguments)
    tokens = list(_serialize_node(traced.jaxpr))
    if _EXTERNAL_STATE in tokens:
        return uuid.uuid4().hex
    return _hash_tokens([traced.lower().as_text().encode(), *tokens])


def hash_jaxpr(function: Callable[..., PyTree], *arguments: PyTree) -> str:
    """Return a hash of the primitives and constants of `function`. It skips lowering, so it is cheaper."""
    # JAX caches traces by function, so only a new function sees the current values of a closure.
    return _hash_tokens(list(_serialize_node(jax.make_jaxpr(lambda *x: function(*x))(*arguments))))


def _hash_tokens(tokens: list[bytes]) -> str:
    """Return the SHA-256 of `tokens`, each prefixed with its length."""
    return hashlib.sha256(b"".join(b"%d:%b" % (len(token), token) for token in tokens)).hexdigest()


def _serialize_node(node: object) -> Iterator[bytes]:
    """Yield the primitives and constants in `node`, which is a jaxpr, an operand or a parameter."""
    if isinstance(node, ClosedJaxpr | Jaxpr):
        for constant in getattr(node, "consts", ()):
            yield _serialize_constant(constant)
        for equation in node.eqns:
            yield _EXTERNAL_STATE if "callback" in equation.params else equation.primitive.name.encode()
            yield from _serialize_node([equation.invars, *equation.params.values()])
        yield from _serialize_node(getattr(node, "jaxpr", node).outvars)
    elif isinstance(node, Literal):
        yield _serialize_constant(node.val)
    elif isinstance(node, tuple | list):
        for child in node:
            yield from _serialize_node(child)
    elif isinstance(node, int | float | np.ndarray | jax.Array):
        yield _serialize_constant(node)


def _serialize_constant(constant: PyTree) -> bytes:
    """Return the dtype, shape and contents of the array or scalar `constant`."""
    if isinstance(constant, jax.Ref):
        return _EXTERNAL_STATE
    if isinstance(constant, jax.Array) and jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():  # The caller may be tracing a kernel.
            constant = jax.random.key_data(constant)
    array = np.asarray(constant)
    return f"{array.dtype}{array.shape}".encode() + array.tobytes()
