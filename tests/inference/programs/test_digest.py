"""Programs share kernels only if they compute the same values and derivatives."""

import os
import pickle
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.stats import norm

import bayesview as bv
from bayesview.inference.programs.contract import check_program
from bayesview.inference.programs.digest import hash_computation

# Over the 1,024 bytes that JAX 0.12 embeds in lowered code, and the 1,000 elements that NumPy prints.
TABLE = np.linspace(1, 2, 2000, dtype=np.float32)
CHANGED_TABLE = np.where(np.arange(2000) == 1000, 3, TABLE)


def multiply(table, x):
    return (x * table).mean()


def multiply_in_jvp_rule(table, x):
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda primals, tangents: (primals[0], multiply(table, tangents[0])))
    return function(x)


def multiply_in_vjp_rule(table, x):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, cotangent: (multiply(table, cotangent),))
    return function(x)


def multiply_in_callback(table, x):
    return x * jax.pure_callback(lambda: table[1000], jax.ShapeDtypeStruct((), table.dtype))


def multiply_by_random_values(table, x):
    keys = KEYS[float(table[1000])]
    return multiply(jax.vmap(jax.random.uniform)(keys), x)


KEYS = {
    float(x[1000]): jax.random.split(jax.random.key(i), 200) for i, x in enumerate([TABLE, CHANGED_TABLE])
}
FUNCTIONS = {
    "numpy": multiply,
    "device": lambda table, x: multiply(jnp.asarray(table), x),
    "jit": lambda table, x: jax.jit(lambda x: multiply(table, x))(x),
    "checkpoint": lambda table, x: jax.checkpoint(lambda x: multiply(table, x))(x),
    "scan": lambda table, x: jax.lax.scan(lambda x, _: (multiply(table, x), None), x, length=2)[0],
    "cond": lambda table, x: jax.lax.cond(x > 0, lambda x: multiply(table, x), lambda x: x, x),
    "output": lambda table, x: multiply(jax.jit(lambda: table)(), x),
    "keys": multiply_by_random_values,
    "custom_jvp": multiply_in_jvp_rule,
    "custom_vjp": multiply_in_vjp_rule,
}


def sample_points(function, table, views):
    center = function(table, numpyro.sample("center", dist.Normal()))
    with numpyro.plate("view", len(views)):
        numpyro.sample("points", dist.Normal(center).expand(views.shape[1:]).to_event(2), obs=views)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_hash_depends_on_each_constant(name):
    original, copy, changed = (
        hash_computation(jax.value_and_grad(partial(FUNCTIONS[name], table)), 1.0)
        for table in (TABLE, TABLE.copy(), CHANGED_TABLE)
    )
    assert original == copy != changed


def test_hash_of_external_state_is_unique():
    references = [jax.new_ref(jnp.zeros(3)) for _ in range(2)]
    assert len({hash_computation(lambda x, ref=ref: x + ref[0], 1.0) for ref in references}) == 2
    assert len({hash_computation(partial(multiply_in_callback, x), 1.0) for x in (TABLE, CHANGED_TABLE)}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_program_equality_depends_on_each_constant(name):
    original, copy, changed = (
        check_program(partial(sample_points, FUNCTIONS[name], table), 3)
        for table in (TABLE, TABLE.copy(), CHANGED_TABLE)
    )
    assert original == copy != changed


def sample_template(mean, views):
    template = numpyro.sample("template", dist.Normal(mean, 0.1).to_event(2))
    with numpyro.plate("view", len(views)):
        numpyro.sample("points", dist.Normal(template, 0.3).to_event(2), obs=views)


def assert_template_evidence(mean, view):
    observer = bv.BayesObserver(partial(sample_template, mean), tol=0.3).fit(view[None], [0])
    expected = norm.logpdf(view, mean, np.hypot(0.1, 0.3)).sum()
    assert observer.log_evidence_ == pytest.approx([expected], abs=4 * observer.log_evidence_error_[0])


@pytest.mark.slow
def test_evidence_follows_large_constant(rng):
    view = rng.normal(size=(68, 2))  # 1,088 bytes.
    mean = view.copy()
    assert_template_evidence(mean, view)
    assert_template_evidence(view + 0.1, view)
    mean += 0.2  # The first program's kernels must not alias this array.
    assert_template_evidence(view.copy(), view)
    assert_template_evidence(mean, view)


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="JAX hoists large constants by default")
def test_module_passes_with_hoisted_constants():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "-k", "not hoisted", __file__]
    environment = os.environ | {"JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS": "True"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


def test_modified_program_compiles_no_kernel():
    table = TABLE.copy()
    program = check_program(partial(sample_points, multiply, table), 3)
    assert pickle.loads(pickle.dumps(program)) == program
    table[1000] = 3
    with pytest.raises(ValueError, match="has changed since `fit`"):
        jax.eval_shape(program.compute_terms, np.zeros(1), np.zeros((2, 3, 2)), np.ones(2))
