"""Each violation of the contract of a program raises an error that names its cause."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesview as bv
from bayesview.inference.programs.contract import check_program

NOT_IID = "independent and identically distributed"


def build_program(prior=None, observe=lambda views: views, noise=lambda views: 1.0, plate="view", extra=None):
    """Return a valid program, unless an argument replaces one of its parts."""

    def program(views):
        center = numpyro.sample("center", prior or dist.Normal())
        if extra:
            extra()
        with numpyro.plate(plate, len(views)):
            mean = jnp.broadcast_to(center, views.shape)
            numpyro.sample("points", dist.Normal(mean, noise(views)).to_event(2), obs=observe(views))

    return program


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (bv.models.perspective, "missing 3 required positional arguments"),
        (build_program(prior=dist.Poisson(0.5)), "'center' has the support .* finite range"),
        (
            build_program(prior=dist.ImproperUniform(dist.constraints.real, (), ())),
            "'center' has an improper",
        ),
        (build_program(plate="frame"), "'points' is outside numpyro.plate"),
        (partial(bv.models.collapsed, 0.1, 1.0), "'contrasts' is outside numpyro.plate"),
        (partial(bv.models.known_shape, np.eye(3), 0.1), r"None of the latents \['quaternion'\] is outside"),
        (build_program(observe=lambda views: None), "no observed site"),
        (build_program(observe=np.asarray), "JAX cannot compile"),
        (build_program(observe=lambda views: views - views[0]), NOT_IID),
        (build_program(noise=lambda views: 1.0 + jnp.arange(len(views))[:, None, None]), NOT_IID),
        (numpyro.handlers.scale(build_program(), 2.0), "'center' is scaled"),
        (build_program(extra=lambda: numpyro.param("gain", 1.0)), "'gain' is a numpyro.param"),
        (build_program(noise=jnp.sqrt), "Check its settings"),
    ],
)
def test_fit_reports_contract_violation(rng, program, message):
    with pytest.raises(ValueError, match=message):
        bv.BayesObserver(program).fit(rng.normal(-5, 1, (1, 3, 2)), [0])


def test_non_callable_program_is_rejected():
    with pytest.raises(ValueError, match="must be a function of `views`, not 3"):
        check_program(3)


def test_violation_is_detected_after_program_that_is_equal_on_one_view():
    check_program(build_program(noise=lambda views: 1.0))
    with pytest.raises(ValueError, match=NOT_IID):
        check_program(build_program(noise=lambda views: float(len(views))))


def test_program_equality_follows_computation():
    settings = {"noise": 0.1}
    program = build_program(noise=lambda views: settings["noise"])
    original = check_program(program)
    assert original == check_program(lambda views: program(views))
    settings["noise"] += 1e-9
    assert original != check_program(program)
