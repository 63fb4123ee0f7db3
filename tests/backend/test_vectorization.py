"""`map_last_axis` gives the values of `jax.vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bayesview.backend.vectorization import map_last_axis

TABLE = np.arange(60.0).reshape(20, 3) / 30

FUNCTIONS = {
    "products": lambda x: (x @ x.T, TABLE @ x.T, jnp.einsum("ij,ik,lj->lki", x, x, TABLE), x[:, :1] @ x[:1]),
    "sums": lambda x: (x.sum(), (TABLE[:, None] * x).sum(0), (x > 0).sum(1), x[:0].sum(0), x[:1].sum(0)),
    "layout": lambda x: (
        jnp.pad(x, 1),
        jnp.pad(x, 1, constant_values=x[0, 0]),
        jnp.r_[TABLE, x].reshape(3, -1).T,
    ),
    "indexing": lambda x: (x[jnp.argmax(x[:, 0])], jnp.sort(x, 0), x.at[1].set(2.0), x[np.array([0, 0, 2])]),
    "constants": lambda x: (jnp.ones(2), 3.0),
    "gradient": jax.grad(
        lambda x: jax.nn.logsumexp(jax.nn.softplus(x @ TABLE.T)) + jnp.cross(x[0], x[1]).prod()
    ),
    "control_flow": lambda x: (
        jax.lax.scan(lambda total, row: (total * row, total), x[0], x),
        jax.lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
        jax.checkpoint(jnp.tanh)(x),
        jnp.linalg.solve(x[:3], x[3]),
    ),
    "random": lambda x: x + jax.random.normal(jax.random.key(x[0, 0].astype(int)), x.shape),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_match_vmap_across_padded_blocks(rng, name):
    columns, function = 3 * rng.standard_normal((4, 3, 11)), FUNCTIONS[name]
    with jax.enable_x64(True):
        actual = jax.jit(lambda x: map_last_axis(function, x, block_size=4))(columns)
        expected = jax.jit(jax.vmap(function, -1, -1))(columns)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-12), actual, expected)
