"""Draws from p(parameters | data) of a small NumPyro model by NUTS, compiled once per shape of the data."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array
from numpyro.infer import MCMC, NUTS, init_to_median, log_likelihood
from sklearn.exceptions import ConvergenceWarning

from bayesview import validation
from bayesview.backend.compilation import compile_kernel
from bayesview.backend.device import enable_float64
from bayesview.backend.threads import map_threads
from bayesview.backend.types import PyTree, Tensor

if TYPE_CHECKING:
    from xarray import DataTree

_MIN_DRAWS = 10  # Split R-hat needs several draws in each half of a chain.
_MIN_WARMUP = 300  # Enough for three adaptation windows of the mass matrix.
# Above NumPyro's 0.8, since hierarchical models diverge at larger steps. The second is for a failed run.
_TARGET_ACCEPTANCES = 0.9, 0.99
_MAX_RHAT = 1.05  # The conventional limit for chains of a few hundred draws.
_MAX_DIVERGENCE_RATE = 0.02  # Isolated divergences barely move a posterior's summaries.


def sample(
    model: Callable[..., None],
    data: tuple[Tensor, ...],
    settings: Mapping[str, Hashable],
    people: Iterable[str | int],
    chains: int,
    draws: int,
    seed: int | np.random.Generator | np.random.RandomState | None,
) -> "DataTree":
    """Return the posterior of `model(*data, **settings)`. The last item of `data` is the observation.

    Each vector-valued site has one entry for each of `people`.
    """
    from arviz_base import from_dict
    from arviz_stats.base import array_stats

    chains = validation.validate_count(chains, "chains")
    draws, root_seed = validation.validate_count(draws, "draws", _MIN_DRAWS), validation.resolve_seed(seed)

    def run_chain(acceptance: float, index: int) -> PyTree:
        with enable_float64():
            key = jax.random.fold_in(jax.random.key(root_seed), index)
            return jax.device_get(_sample_chain(model, tuple(settings.items()), draws, acceptance, key, data))

    for acceptance in _TARGET_ACCEPTANCES:
        runs = map_threads(partial(run_chain, acceptance), range(chains))
        groups = jax.tree.map(lambda *leaves: np.stack(leaves), *runs)
        varying = [values for values in groups["posterior"].values() if chains > 1 and np.ptp(values) > 0]
        rhat = max((np.max(array_stats.rhat(x, chain_axis=0, draw_axis=1)) for x in varying), default=1)
        divergence_rate = groups["sample_stats"]["diverging"].mean()
        if not (rhat > _MAX_RHAT or divergence_rate > _MAX_DIVERGENCE_RATE):
            break
    else:
        warnings.warn(
            f"The chains have not converged: R-hat is up to {rhat:.2f}, and {divergence_rate:.1%} of the "
            f"draws diverged. Increase draws={draws}.",
            ConvergenceWarning,
            stacklevel=3,
        )
    dims = {name: ["person"] for name, values in groups["posterior"].items() if values.ndim == 3}
    dims |= {name: ["row"] for name in groups["log_likelihood"]}
    groups["observed_data"] = dict.fromkeys(groups["log_likelihood"], data[-1])
    return from_dict(groups, sample_dims=["chain", "draw"], coords={"person": list(people)}, dims=dims)


@partial(compile_kernel, static_argnums=(0, 1, 2))
def _sample_chain(
    model: Callable[..., None],
    settings: tuple,
    draws: int,
    acceptance: float,
    key: Array,
    data: tuple[Array, ...],
) -> PyTree:
    """Return ArviZ's groups for one chain. `settings` holds the (name, value) pairs of `model`'s keywords."""
    sampler = NUTS(model, target_accept_prob=acceptance, init_strategy=init_to_median)
    mcmc = MCMC(sampler, num_warmup=max(draws // 2, _MIN_WARMUP), num_samples=draws, progress_bar=False)
    mcmc.run(key, *data, **dict(settings), extra_fields=["energy"])
    samples = mcmc.get_samples()
    return {
        "posterior": samples,
        "sample_stats": mcmc.get_extra_fields(),
        "log_likelihood": log_likelihood(model, samples, *data, **dict(settings), parallel=True),
    }
