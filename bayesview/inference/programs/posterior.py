"""Draws from p(z) and p(z | V) = p(z) p(V | z) / p(V) for the sites z of a NumPyro program."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from bayesview.backend.batching import map_padded_batches
from bayesview.backend.compilation import compile_kernel
from bayesview.backend.device import enable_float64
from bayesview.backend.threads import map_threads
from bayesview.backend.trees import take_rows
from bayesview.backend.types import FloatArray, Tensor
from bayesview.inference import export, tuning
from bayesview.inference.integrate.smc import extend_population, from_prior, select_object
from bayesview.inference.predictive import match_observed
from bayesview.inference.programs.density import Program
from bayesview.inference.programs.observations import (
    Observations,
    compute_log_likelihoods,
    inspect_observations,
    replicate_views,
)
from bayesview.inference.programs.tracing import Trace, get_view_dim, is_latent, trace_model


class _SiteDraws(NamedTuple):
    """The results of running a program at draws of its latents."""

    sites: dict[str, Tensor]  # The latent and deterministic ones.
    replicates: Tensor  # (..., r, k, 2), or None if the program cannot sample its views
    log_likelihood: Tensor  # (..., r)


def sample_program_posterior(
    program: Program, views: FloatArray, chains: int, draws: int, seed: int, others: Sequence[FloatArray] = ()
) -> export.Sample:
    """Return the latent and deterministic sites before and after `views` (r, k, 2) are observed.

    Each of the `chains` is an independent tempered run. Among its `draws`, particles with a common ancestor
    stay adjacent, so that ArviZ's effective sample size falls if they have not decorrelated. The views of
    `others` are those of further objects, which inform the shared latents.
    """
    size, observations = max(draws, tuning.PROGRAM_MIN_PARTICLES), inspect_observations(program, views)
    objects = [*others, views]
    owners = np.repeat(np.arange(len(objects)), [len(x) for x in objects])

    def run_chain(rng: np.random.Generator) -> tuple[_SiteDraws, dict[str, float]]:
        start = from_prior(program, 1, size, rng, len(objects))
        population, diagnostics = extend_population(
            program, start, np.concatenate(objects), rng, tuning.PROGRAM_POSTERIOR_MOVES, owners
        )
        thinned = select_object(program, population, len(others)).positions[
            0, np.arange(draws) * size // draws
        ]
        statistics = {"log_evidence": population.log_evidence[0], **diagnostics._asdict()}
        return _run_program(program, observations, views, thinned, draws, rng), statistics

    *chain_rngs, prior_rng = np.random.default_rng(seed).spawn(chains + 1)
    posterior, diagnostics = jax.tree.map(lambda *x: np.stack(x), *map_threads(run_chain, chain_rngs))
    return export.Sample(
        draw_program_prior(program, observations, views, draws, prior_rng),
        _label_draws(program, views, posterior),
        {"views": (export.VIEW_AXES, views)},
        posterior.log_likelihood,
        {name: (("chain",), values) for name, values in diagnostics.items()},
        "tempering",
    )


def draw_program_prior(
    program: Program, observations: Observations, views: FloatArray, count: int, rng: np.random.Generator
) -> export.Draws:
    """Return one chain of `count` prior draws of the sites, each with a replicate of `views` (r, k, 2)."""
    draws = _run_program(program, observations, views, None, count, rng)
    return _label_draws(program, views, take_rows(draws, None))


def _run_program(
    program: Program,
    observations: Observations,
    views: FloatArray,
    positions: FloatArray | None,
    count: int,
    rng: np.random.Generator,
) -> _SiteDraws:
    """Run `program` at `count` `positions`, or if None at prior draws."""
    kernel = partial(_evaluate_sites, program, observations.site_names, views)
    draws = map_padded_batches(kernel, tuning.SMC_BATCH_SIZE, rng.integers(2**62, size=count), positions)
    if draws.replicates is None:
        return draws
    return draws._replace(replicates=match_observed(draws.replicates, views, observations.known_position))


def _label_draws(program: Program, views: FloatArray, draws: _SiteDraws) -> export.Draws:
    """Name the axes of `draws`. Discrete sites become floats, as some of ArviZ's plots need them."""
    dimensions = _name_dimensions(program, views)
    return export.Draws(
        {name: (axes, draws.sites[name].astype(float)) for name, axes in dimensions.items()},
        {} if draws.replicates is None else {"views": (export.VIEW_AXES, draws.replicates)},
    )


def _select_outputs(sites: Trace) -> Trace:
    """Return the latent and deterministic `sites`, except one that records the observed views."""
    return {
        name: site
        for name, site in sites.items()
        if is_latent(site) or (site["type"] == "deterministic" and name != "views")
    }


def _name_dimensions(program: Program, views: FloatArray) -> dict[str, tuple[str, ...]]:
    """Return the axis names of each site of `_select_outputs`."""
    dims, view_axes = {}, {latent.name: latent.view_axis for latent in program.latents}

    def collect_dimensions(position: Array, views: Array) -> None:
        for name, site in _select_outputs(program.trace_all_views(position, views)).items():
            shape = np.shape(site["value"])
            dims[name] = [f"{name}_dim_{axis}" for axis in range(len(shape))]
            # A deterministic site does not record which axis belongs to the plate. It is usually the first.
            axis = view_axes.get(name, 0 if get_view_dim(site) and shape[:1] == (len(views),) else None)
            if axis is not None:
                dims[name][axis] = "view"
            elif name == "shape" and shape == (program.num_points, 3):
                dims[name] = [*export.SHAPE_AXES]

    with enable_float64():
        jax.eval_shape(collect_dimensions, np.zeros(program.get_dimension(len(views))), views)
    return {name: tuple(axes) for name, axes in dims.items()}


@partial(compile_kernel, static_argnums=(0, 1))
def _evaluate_sites(
    program: Program, site_names: tuple[str, ...], views: Array, seeds: Array, positions: Array | None
) -> _SiteDraws:
    """Run `program` at each of `positions`, or if None at prior draws, and draw its `site_names` again."""

    def evaluate_draw(seed: Array, position: Array | None) -> _SiteDraws:
        prior_key, replicate_key = jax.random.split(jax.random.key(seed))
        if position is None:
            sites = trace_model(program.model, views, lambda _: None, prior_key)
        else:
            sites = program.trace_all_views(position, views)
        return _SiteDraws(
            {name: site["value"] for name, site in _select_outputs(sites).items()},
            replicate_views(program, site_names, sites, views, replicate_key),
            compute_log_likelihoods(sites),
        )

    return jax.vmap(evaluate_draw)(seeds, positions)
