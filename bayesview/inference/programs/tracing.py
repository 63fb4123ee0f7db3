"""Running a NumPyro program, and reading its sites."""

import inspect
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.primitives import Messenger

from bayesview.backend.types import Tensor

Model = Callable[..., object]
Site = dict[str, Any]  # A NumPyro message, whose values have various types.
Trace = dict[str, Site]

_TRACE_LOCK = threading.RLock()  # All threads share NumPyro's handler stack.


class ClearKeys(Messenger):
    """Discards the keys that a program supplies, by `handlers.seed` or `rng_key`, so that its draws vary."""

    def process_message(self, msg: Site) -> None:
        """Leave the key of `msg` to the enclosing `handlers.seed`."""
        if "rng_key" in msg.get("kwargs", ()):
            msg["kwargs"]["rng_key"] = None


class _RenameSites(Messenger):
    """Replaces the divider of `handlers.scope` by ".", as no variable of a `DataTree` can contain "/"."""

    def process_message(self, msg: Site) -> None:
        if "name" in msg:
            msg["name"] = msg["name"].replace("/", ".")


def trace_model(model: Model, views: Array, substitute: Callable[[Site], object], key: Tensor = 0) -> Trace:
    """Return the trace of `model` given `views`. Latents for which `substitute` returns None are sampled."""
    with _TRACE_LOCK:
        seeded = handlers.seed(ClearKeys(_RenameSites(model)), key)
        return handlers.trace(handlers.substitute(seeded, substitute_fn=substitute)).get_trace(views=views)


def is_latent(site: Site) -> bool:
    """Return whether `site` is an unobserved sample site."""
    return site["type"] == "sample" and not site["is_observed"]


def get_view_dim(site: Site) -> int | None:
    """Return the (negative) batch dimension of the plate "view", or None if `site` is outside it."""
    return next((frame.dim for frame in site.get("cond_indep_stack", ()) if frame.name == "view"), None)


def mark_targets(model: Model, target_count: int) -> Model:
    """Return `model` with `is_target` set for its last `target_count` views, if it has that parameter."""
    if not has_parameter(model, "is_target"):
        return model

    @wraps(model)
    def run_model(**arguments: Any) -> object:
        view_count = len(arguments["views"]) if "views" in arguments else arguments["num_views"]
        return model(**arguments, is_target=np.arange(view_count) >= view_count - target_count)

    return run_model


def has_parameter(model: Model, name: str) -> bool:
    """Return whether `model` has the parameter `name`."""
    return name in inspect.signature(model).parameters


def sum_log_prob(site: Site) -> Array:
    """Return the scaled log density of the sample `site`, summed over its batch."""
    return jnp.sum(site["fn"].log_prob(site["value"]) * (1 if site["scale"] is None else site["scale"]))
