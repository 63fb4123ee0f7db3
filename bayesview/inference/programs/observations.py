"""What a program observes of a view: the space that its density is over, and replicates of its views.

An observed site has a value f(V), such as the coordinates of the view V, its contrasts or its residuals. The
space is read from the Jacobian of f, and from the directions in which the density changes with V. A
replicate is the view nearest to V at which f equals a new draw of the site.
"""

from collections.abc import Callable
from functools import partial
from hashlib import sha256
from inspect import signature
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, Unit
from scipy.linalg import orth

from bayesview.backend.compilation import compile_kernel
from bayesview.backend.device import enable_float64
from bayesview.backend.types import FloatArray, PyTree
from bayesview.geometry.points import center_points
from bayesview.inference.programs.density import Program
from bayesview.inference.programs.tracing import Site, Trace, get_view_dim, is_latent, trace_model

CONTRASTS, COORDINATES = "contrasts (unknown position)", "coordinates (known position)"
"""The spaces of a `World`."""

_EXTRA_PROBES = 16  # Gradients beyond the dimension of a view, so that they span all that they can.
_PROBE_JITTER = 0.05  # Of a view's size: enough to vary the gradients, and to stay near the data.
_RANK_TOLERANCE = 1e-8  # Far above float64 rounding, and far below the effect of the jitter.
_NEWTON_STEPS = 6  # One step inverts an affine f. The others converge for a smooth one.
_SOLVER_STEPS = 16  # Conjugate gradients need one step for each distinct singular value of the Jacobian.


class Observations(NamedTuple):
    """The observed sites of a program that depend on its views."""

    site_names: tuple[str, ...]  # Empty if the density has a term that cannot be sampled.
    space: str  # Equal for two programs if their densities have the same base measure.
    known_position: bool  # Whether a translation of a view changes its density.
    is_generative: bool  # Whether no other observed site, factor or power reweights forward draws.


def inspect_observations(program: Program, views: FloatArray) -> Observations:
    """Return what `program` observes, from its derivatives near the observed `views` (r, k, 2)."""
    rng, size = np.random.default_rng(0), views[0].size
    center, spread = np.nanmean(views, (0, 1)), np.nanstd(views) or 1.0
    probes = np.where(np.isnan(views[0]), center, views[0])
    probes = probes + _PROBE_JITTER * spread * rng.standard_normal((size + _EXTRA_PROBES, *probes.shape))
    with enable_float64():
        gradients, observed = jax.device_get(_differentiate_sites(program, probes))
    sites = {name: site for name, site in observed.items() if np.any(site.jacobian) or np.any(site.gradient)}
    gradients = np.nan_to_num(gradients).reshape(-1, size)
    basis = orth(gradients.T / np.maximum(np.abs(gradients).max(1), 1e-300), _RANK_TOLERANCE)
    jacobian = np.concatenate([np.zeros((0, size)), *(x.jacobian.reshape(-1, size) for x in sites.values())])
    singular_values = np.linalg.svd(np.nan_to_num(jacobian) @ basis, compute_uv=False)
    # A factor or a user's distribution is trusted to be normalized over the directions that it depends on.
    is_trusted = any(site.is_custom for site in sites.values())
    deviations = [
        np.log(singular_values[singular_values > 0]).sum(),
        0 if is_trusted else len(jacobian) - basis.shape[1],
        sum(site.power - 1 for site in sites.values()),
    ]
    projector, centering = basis @ basis.T, np.kron(center_points(np.eye(size // 2)), np.eye(2))
    digest = sha256((np.round(np.append(projector, deviations), 5) + 0.0).tobytes()).hexdigest()
    space = f"a transform of the coordinates ({digest[:8]})"
    for name, expected in ((CONTRASTS, centering), (COORDINATES, np.eye(size))):
        if np.allclose(np.append(projector - expected, deviations), 0, atol=1e-5):
            space = name
    has_sampler = all(site.has_sampler and np.any(site.jacobian) for site in sites.values())
    known_position = not np.allclose(centering @ basis, basis, atol=1e-5)
    is_generative = len(sites) == len(observed) and all(site.power == 1 for site in sites.values())
    return Observations(tuple(sites) if has_sampler else (), space, known_position, is_generative)


def compute_log_likelihoods(sites: Trace) -> Array:
    """Return the log density (r,) of each view's observed sites in the trace `sites`."""
    return sum(map(_sum_by_view, filter(_is_observed, sites.values())), jnp.zeros(()))


def replicate_views(
    program: Program, site_names: tuple[str, ...], sites: Trace, views: Array, key: Array
) -> Array | None:
    """Return new `views` given the latents of the trace `sites`, or None if `program` cannot sample them.

    Without `site_names` to draw again, a program that takes `num_views` and `num_points` is run forward.
    """
    latents = {name: site["value"] for name, site in sites.items() if is_latent(site)}

    def trace_views(model: Callable[..., object], views: Array) -> Trace:
        return trace_model(model, views, lambda site: latents.get(site["name"]), key)

    if not site_names:
        if not {"num_views", "num_points"} <= signature(program.model).parameters.keys():
            return None
        forward = trace_views(
            lambda views: program.model(num_views=len(views), num_points=views.shape[1]), views
        )
        return forward["views"]["value"] if "views" in forward else None
    keys = jax.random.split(key, len(site_names))
    draws = [_draw_site(sites[name], site_key) for name, site_key in zip(site_names, keys, strict=True)]

    def compute_residuals(views: Array) -> Array:
        trace = trace_views(program.model, views)
        residuals = [trace[name]["value"] - draw for name, draw in zip(site_names, draws, strict=True)]
        return jnp.nan_to_num(jnp.concatenate([residual.ravel() for residual in residuals]))

    def take_newton_step(_: int, views: Array) -> Array:
        residuals, push_forward = jax.linearize(compute_residuals, views)
        pull_back = jax.linear_transpose(push_forward, views)
        step, _ = jax.scipy.sparse.linalg.cg(
            lambda x: pull_back(push_forward(x))[0],
            pull_back(residuals)[0],
            atol=tolerance,
            maxiter=_SOLVER_STEPS,
        )
        return views - step

    # An absolute tolerance stops the solver from fitting rounding errors once the steps have converged.
    tolerance = 1e-9 * jnp.linalg.norm(jax.grad(lambda x: (compute_residuals(x) ** 2).sum())(views))
    return jax.lax.fori_loop(0, _NEWTON_STEPS, take_newton_step, views)


class _SiteProbe(NamedTuple):
    """An observed site of one view."""

    jacobian: Array  # Of its value, with respect to the view.
    gradient: Array  # Of its log density.
    power: Array  # The mean of its `handlers.scale`.
    is_custom: bool  # Whether it is a factor, or uses a distribution that NumPyro does not define.
    has_sampler: bool


def _is_observed(site: Site) -> bool:
    return site["type"] == "sample" and site["is_observed"]


def _sum_by_view(site: Site) -> Array:
    log_density = site["fn"].log_prob(site["value"]) * (1 if site["scale"] is None else site["scale"])
    log_density = jnp.moveaxis(log_density, get_view_dim(site) or 0, 0)
    return log_density.reshape(len(log_density), -1).sum(1)


def _draw_site(site: Site, key: Array) -> Array:
    """Return a draw of `site`, independent across all the entries that its value broadcasts to."""
    distribution = site["fn"]
    shape = jnp.broadcast_shapes(jnp.shape(site["value"]), distribution.shape())
    return distribution.expand(shape[: len(shape) - distribution.event_dim]).sample(key)


def _has_sampler(site: Site) -> bool:
    try:
        jax.eval_shape(partial(_draw_site, site), jax.random.key(0))
    except NotImplementedError:
        return False
    return True


def _is_custom(node: PyTree) -> bool:
    return isinstance(node, Unit) or (
        isinstance(node, Distribution) and not type(node).__module__.startswith("numpyro.")
    )


@partial(compile_kernel, static_argnums=0)
def _differentiate_sites(program: Program, views: Array) -> tuple[Array, dict[str, _SiteProbe]]:
    """Return the log likelihood's gradient at each of `views`, and the observed sites at the first.

    Each view has its own prior draw of the latents.
    """

    def trace_view(view: Array, key: Array) -> Trace:
        prior = trace_model(program.model, jax.lax.stop_gradient(view)[None], lambda _: None, key)
        latents = {name: site["value"] for name, site in prior.items() if is_latent(site)}
        sites = trace_model(program.model, view[None], lambda site: latents.get(site["name"]))
        return {name: site for name, site in sites.items() if _is_observed(site)}

    def evaluate_sites(view: Array) -> dict[str, tuple[Array, Array]]:
        sites = trace_view(view, keys[0])
        return {name: (jnp.asarray(site["value"], float), _sum_by_view(site)) for name, site in sites.items()}

    keys = jax.random.split(jax.random.key(0), len(views))
    gradients = jax.vmap(jax.grad(lambda *x: compute_log_likelihoods(trace_view(*x)).sum()))(views, keys)
    derivatives = jax.jacrev(evaluate_sites)(views[0])
    return gradients, {
        name: _SiteProbe(
            derivatives[name][0],
            derivatives[name][1],
            jnp.mean(1.0 if site["scale"] is None else site["scale"]),
            any(map(_is_custom, jax.tree.leaves(site["fn"], _is_custom))),
            _has_sampler(site),
        )
        for name, site in trace_view(views[0], keys[0]).items()
    }
