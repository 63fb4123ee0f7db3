"""Validation of a NumPyro program as a world. For views V_i, its density must factorize as

    p(s) prod_i p(u_i | s) p(V_i | s, u_i),

with proper priors, and the same factors for every stored view i, and for every target.
"""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from types import FrameType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from numpyro import handlers
from numpyro.distributions import Delta, Distribution, ImproperUniform, MaskedDistribution, Unit, constraints
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import _PYRO_STACK, Messenger, plate

from bayesview.backend.compilation import compile_kernel
from bayesview.backend.device import enable_float64
from bayesview.backend.types import BoolArray, FloatArray, PyTree, Tensor
from bayesview.inference import tuning
from bayesview.inference.programs.density import Latent, Level, Program
from bayesview.inference.programs.tracing import (
    Model,
    Site,
    get_view_dim,
    is_latent,
    mark_targets,
    trace_model,
)

_IID_REQUIREMENT = (
    "Given the latents outside the plate 'view', the views must be independent and identically distributed: "
    "a view's density may not depend on its index, on the other views or on their number, nor a shared prior "
    "on the views. To treat targets differently, give the program a parameter `is_target`"
)

# These run their sites under private handlers, so they are identified on the call stack, by module and name.
_UNSUPPORTED_CALLS = {
    ("numpyro.handlers", "collapse"): "Write the marginal distribution, or leave the site latent",
    ("numpyro.contrib.control_flow.scan", "scan"): (
        "Sample all steps at one site and pass them to jax.lax.scan, or use a Python loop"
    ),
    ("numpyro.contrib.control_flow.cond", "cond"): (
        "Sample outside the branches, and select with jnp.where or jax.lax.cond"
    ),
}


class ContractError(ValueError):
    """A program violates the contract of a world."""


def check_program(model: Model, num_points: int = 8, shared_sites: Sequence[str] = ()) -> Program:
    """Return `model` as a `Program` for views of `num_points` points, or raise a `ContractError`."""
    if not callable(model):
        raise ContractError(f"A program must be a function of `views`, not {model!r}.")
    views = np.random.default_rng(0).standard_normal((tuning.PROGRAM_PROBE_VIEWS, num_points, 2))
    with enable_float64():
        with _convert_errors(f"on views of shape {views[:1].shape}. It must accept any number of views"):
            latents = _find_latents(model, views[:1], shared_sites)
        with _convert_errors(f"on views of shape {views.shape}. {_IID_REQUIREMENT}"):
            _find_latents(model, views, shared_sites)  # Subsampling, for example, needs several views.
        program = Program(model, latents, num_points)
        _check_enumeration(program)
        with _convert_errors("when JAX differentiated it, or mapped it over views"):
            program = program.attach_digest()
        with _convert_errors(f"on views of shape {views.shape}. {_IID_REQUIREMENT}"):
            densities, shared_priors = jax.device_get(_probe_densities(program, views))
    # A non-finite density passes here: `check_prior_draws` tests it at the user's views.
    is_close = partial(
        np.allclose, rtol=tuning.PROGRAM_DENSITY_TOL, atol=tuning.PROGRAM_DENSITY_TOL, equal_nan=True
    )
    for factorized, joint in densities:
        if not is_close(factorized, joint):
            raise ContractError(
                f"The program's log density is {joint:.8g} on {len(views)} views at once, but "
                f"{factorized:.8g} when summed over single views. {_IID_REQUIREMENT}."
            )
    if not is_close(*shared_priors):
        raise ContractError(
            f"The prior of shared_sites={tuple(shared_sites)} depends on a latent that is not shared. "
            "Add that latent to shared_sites."
        )
    return program


def check_prior_draws(
    log_prior: FloatArray, log_likelihood: FloatArray, has_finite_gradient: BoolArray, views: FloatArray
) -> None:
    """Raise a `ContractError` unless the terms (r, draws) and the gradients at prior draws are usable."""
    is_possible = log_likelihood > -np.inf
    if not np.isfinite(log_prior).all():
        problem = "a prior density that is not finite"
    elif not (log_likelihood < np.inf).all():
        problem = "a log likelihood that is NaN or infinite"
    elif not has_finite_gradient[is_possible.all(0)].all():
        problem = "a gradient that is NaN or infinite"
    elif not is_possible.any(1).all():
        problem = "a likelihood that is always zero"
    else:
        return
    advice = f"Check its settings, and that they suit views of shape {views.shape}."
    if missing_count := np.isnan(views).any(-1).sum():
        advice = (
            f"The views have {missing_count} missing (NaN) points: drop those views, or have the program "
            "replace the points with jnp.where before any arithmetic and exclude them from its density."
        )
    raise ContractError(f"At draws from its prior, the program has {problem}. {advice}")


@contextmanager
def _convert_errors(context: str) -> Iterator[None]:
    """Reraise any exception of the program as a `ContractError` whose message includes `context`."""
    try:
        yield
    except ContractError:
        raise
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ContractError(
            "JAX cannot compile the program. Use jax.numpy on the views and latents, and jnp.where instead "
            f"of `if` or a boolean index: {str(error).splitlines()[0]}"
        ) from error
    except Exception as error:
        _check_callers(traceback.walk_tb(error.__traceback__))
        message = f"program(views=views) failed {context}. {type(error).__name__}: {error}"
        raise ContractError(message) from error


def _find_latents(model: Model, views: FloatArray, shared_sites: Sequence[str]) -> tuple[Latent, ...]:
    """Return the latent sites of `model` on `views` (r, k, 2) that are stored or targets, sorted by level."""
    kinds: list[dict[str, Latent]] = []

    def describe_site(site: Site) -> Latent:
        name, dim, shape = site["name"], get_view_dim(site), jnp.shape(site["value"])
        level = Level.VIEW if dim else Level.SHARED if name in shared_sites else Level.OBJECT
        axis, support = dim and len(shape) - site["fn"].event_dim + dim, _find_support(site)
        shape = shape if support else biject_to(site["fn"].support).inverse_shape(shape)
        return Latent(name, tuple(shape), level, axis, support, (True, True))

    def collect_latents(model: Model, views: Array) -> None:
        sites = trace_model(_ContractChecker(model, views.size), views, lambda _: None).values()
        if not any(site["type"] == "sample" and site["is_observed"] for site in sites):
            raise ContractError("The program has no observed site: pass `views` to a site as obs=...")
        kinds.append({site["name"]: describe_site(site) for site in filter(is_latent, sites)})

    for variant in dict.fromkeys([mark_targets(model, 0), mark_targets(model, len(views))]):
        jax.eval_shape(partial(collect_latents, variant), views)
    stored, target = kinds[0], kinds[-1]
    for name, latent in (target | stored).items():
        absent = latent if latent.level is Level.VIEW else None
        if stored.get(name, absent) != target.get(name, absent):
            raise ContractError(
                f"The site {name!r} depends on is_target. Only a site in the plate 'view' may be absent for "
                "one kind of view, and no site may change its shape or its discrete values."
            )
    latents = [
        x._replace(is_present=(name in stored, name in target)) for name, x in (stored | target).items()
    ]
    candidates = [x.name for x in latents if x.level is not Level.VIEW]
    for name in set(shared_sites) - set(candidates):
        raise ContractError(
            f"shared_sites has {name!r}, but the latent sites outside the plate 'view' are {candidates}."
        )
    if all(latent.level is not Level.OBJECT for latent in latents):
        raise ContractError(
            f"None of the latents {[latent.name for latent in latents]} is outside the plate 'view' and not "
            "shared, so all objects are alike. Sample an object's properties, such as its shape, outside "
            "the plate."
        )
    return tuple(sorted(latents, key=lambda latent: latent.level))


def _find_support(site: Site) -> range | None:
    """Return the values of each entry of the latent `site` if it is discrete, and otherwise None."""
    support = site["fn"].support
    if not support.is_discrete:
        return None
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    bounds: list[Tensor] = [getattr(support, name, None) for name in ("lower_bound", "upper_bound")]
    if support is constraints.boolean:
        return range(2)
    if any(x is None or isinstance(x, jax.core.Tracer) or np.ptp(np.asarray(x)) for x in bounds):
        raise ContractError(
            f"The discrete site {site['name']!r} has the support {support}. Each of its entries needs the "
            "same finite range of integers, as in Bernoulli, Categorical, DiscreteUniform and Binomial."
        )
    return range(int(np.min(bounds[0])), int(np.max(bounds[1])) + 1)


def _check_enumeration(program: Program) -> None:
    """Raise a `ContractError` if the discrete latents of a view have too many joint values to sum."""
    for latents in map(program.list_enumerated, range(2)):
        count = prod(len(x.support or ()) ** prod(x.shape) for x in latents)
        if count > tuning.PROGRAM_MAX_DISCRETE_VALUES:
            raise ContractError(
                f"The discrete sites {[x.name for x in latents]} have {count:,} joint values in each view, "
                f"and the limit is {tuning.PROGRAM_MAX_DISCRETE_VALUES:,}. Sum independent ones out in the "
                "program, as dist.Mixture does."
            )


class _ContractChecker(Messenger):
    """Checks each message of `model` after its own handlers. `coordinate_count` is the size of its views."""

    def __init__(self, model: Model, coordinate_count: int) -> None:
        super().__init__(model)
        self.coordinate_count, self.trace_state = coordinate_count, get_opaque_trace_state()
        self.stack_depth = 0

    def __enter__(self) -> None:
        super().__enter__()
        self.stack_depth = len(_PYRO_STACK)

    def process_message(self, msg: Site) -> None:
        _check_callers(traceback.walk_stack(None))
        active = _PYRO_STACK[self.stack_depth :]
        for handler in active:
            if isinstance(handler, plate):
                check_plate_size(handler.name, handler.size, handler.subsample_size)
        if msg["type"] in ("sample", "deterministic") and get_opaque_trace_state() != self.trace_state:
            raise ContractError(
                f"The site {msg['name']!r} is inside a JAX transformation, such as jit, vmap or lax.scan, "
                "which hides its value from NumPyro. Move the site out of the transformed function."
            )
        if msg["type"] != "sample":
            _check_primitive(msg, active)
        elif msg["is_observed"]:
            _check_observed_site(msg, active)
            _check_repetition(msg, self.coordinate_count)
        else:
            _check_latent_site(msg, active)


def check_plate_size(name: str, size: int, subsample_size: int | None) -> None:
    """Raise a `ContractError` if the plate `name` uses only `subsample_size` of its `size` indices."""
    if subsample_size not in (None, size):
        raise ContractError(
            f"The plate {name!r} has size={size} and subsample_size={subsample_size}, so the density is "
            "that of a subset. Remove subsample_size."
        )


def _check_callers(frames: Iterable[tuple[FrameType, int]]) -> None:
    """Raise a `ContractError` if any of the stack `frames` belongs to one of `_UNSUPPORTED_CALLS`."""
    for frame, _ in frames:
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname.split(".")[0]
        if advice := _UNSUPPORTED_CALLS.get((module, name)):
            raise ContractError(f"NumPyro's {name} ({module}) is not supported in a program. {advice}.")


def _describe_handlers(active: list[Messenger], *kinds: type) -> str:
    """Return a phrase that names those of the handler classes `kinds` that are in `active`, or ""."""
    names = [f"handlers.{kind.__name__}" for kind in kinds if any(isinstance(x, kind) for x in active)]
    return f" under {' and '.join(names)}" if names else ""


def _check_primitive(message: Site, active: list[Messenger]) -> None:
    """Raise a `ContractError` if `message`, of any type but "sample", is unsupported."""
    kind, name = message["type"], message.get("name", "")
    if kind == "plate":
        check_plate_size(name, *message["args"])
    elif kind == "param":
        if message["value"] is None:
            primitive = "numpyro.module" if name.endswith("$params") else "numpyro.param"
            raise ContractError(
                f"The site {name!r} is a {primitive}{_describe_handlers(active, handlers.reparam)}. Fix its "
                "value with handlers.substitute, or give it a prior with handlers.lift."
            )
    elif kind == "prng_key":
        raise ContractError(
            "The program calls numpyro.prng_key"
            f"{_describe_handlers(active, handlers.block, handlers.uncondition)}, so it makes a draw that "
            "cannot be integrated out. Make each random value a latent site that is not hidden."
        )
    elif kind not in ("deterministic", "subsample", "inspect"):
        raise ContractError(
            f"The site {name!r} is a numpyro.{kind}, which is not supported: a program must be a pure "
            "function of its views and latents. Pass the value as an argument."
        )


def _check_observed_site(site: Site, active: list[Messenger]) -> None:
    """Raise a `ContractError` if the observed `site` is outside the plate "view"."""
    if get_view_dim(site) is not None:
        return
    scope = _describe_handlers(active, handlers.scope)
    if scope and any(isinstance(handler, plate) and handler.name == "view" for handler in active):
        raise ContractError(
            f"The plate 'view' of the site {site['name']!r} is renamed{scope}. Pass hide_types=['plate']."
        )
    kind = "numpyro.factor" if isinstance(_list_components(site["fn"])[-1], Unit) else "observed site"
    raise ContractError(
        f"The {kind} {site['name']!r}{_describe_handlers(active, handlers.condition, handlers.reparam)} is "
        "outside numpyro.plate('view', len(views)). Each view needs a separate density, and the prior must "
        "be normalized. To fix the value of a latent, use handlers.do."
    )


def _check_repetition(site: Site, coordinate_count: int) -> None:
    """Raise a `ContractError` if the observed `site` counts any of `coordinate_count` coordinates twice."""
    distribution, shape = site["fn"], jnp.shape(site["value"])
    value_batch = shape[: max(len(shape) - distribution.event_dim, 0)]
    batch = np.broadcast_shapes(distribution.batch_shape, value_batch)
    padded = (1,) * (len(batch) - len(value_batch)) + value_batch
    broadcast_dims = [dim for dim in range(-len(batch), 0) if padded[dim] < batch[dim]]
    frames = site["cond_indep_stack"]  # The innermost first.
    is_constant = not isinstance(site["value"], jax.core.Tracer)
    is_data = not is_constant and 0 < np.prod(shape) <= coordinate_count
    view_index = [frame.name for frame in frames].index("view")
    # `handlers.do` lists frames twice, so a plate is outer only if its first entry follows the view's.
    for frame in frames[view_index:]:
        is_outer = frame not in frames[: view_index + 1] and frame.size > 1
        if is_outer and (frame.dim in broadcast_dims or not is_data):
            raise ContractError(
                f"The plate {frame.name!r} encloses the plate 'view', so the site {site['name']!r} counts "
                f"each view {frame.size} times. A program describes one object: remove the plate, or move "
                "it inside the plate 'view' if it indexes the points of a view."
            )
    if not is_constant and set(broadcast_dims) - {get_view_dim(site)}:
        raise ContractError(
            f"The site {site['name']!r}, in the plates {[frame.name for frame in frames]}, broadcasts "
            f"observations of batch shape {value_batch} to {batch}, so it counts them repeatedly. Check "
            "the dim of each plate, and to_event."
        )


def _check_latent_site(site: Site, active: list[Messenger]) -> None:
    """Raise a `ContractError` unless the latent `site` is a draw from a proper, continuous prior."""
    name, prior = repr(site["name"]), site["fn"]
    if site["infer"].get("was_observed"):
        raise ContractError(f"handlers.uncondition discards the observations of the site {name}. Remove it.")
    if site["value"] is not None:
        raise ContractError(
            f"The latent site {name} has a fixed value"
            f"{_describe_handlers(active, handlers.substitute, handlers.replay)}, but keeps its prior "
            "density. To fix the value of a latent, use handlers.do."
        )
    name += _describe_handlers(active, handlers.reparam, handlers.lift)
    components = _list_components(prior)
    if any(isinstance(component, MaskedDistribution) for component in components):
        raise ContractError(
            f"The prior of {name} is masked (by handlers.mask, Distribution.mask or obs_mask), so it is "
            "improper and the evidence is undefined. Mask only observed sites, with handlers.mask."
        )
    if any(isinstance(component, ImproperUniform) for component in components):
        raise ContractError(f"The latent site {name} has an improper prior, so the evidence is undefined.")
    if any(isinstance(component, Delta) for component in components):
        raise ContractError(f"The prior of {name} has a point mass (Delta). Use numpyro.deterministic.")
    if site["scale"] is not None:
        raise ContractError(
            f"The prior of {name} is scaled by handlers.scale, so its density does not match its draws."
        )
    for frame in site["cond_indep_stack"]:
        if len(prior.batch_shape) < -frame.dim or prior.batch_shape[frame.dim] != frame.size:
            raise ContractError(
                f"The prior of {name} has the batch shape {prior.batch_shape}, which does not match the "
                f"plate {frame.name!r} of size {frame.size} at dim={frame.dim}. Apply handlers inside the "
                "plate, and declare event dimensions with to_event."
            )


def _list_components(distribution: Distribution) -> list[Distribution]:
    """Return `distribution`, followed by the base distributions and mixture components nested in it."""
    components = [distribution]
    for name, attribute in vars(distribution).items():
        if "mixing" not in name:  # The weights of a mixture are not a distribution of its values.
            for child in attribute if isinstance(attribute, list | tuple) else [attribute]:
                if isinstance(child, Distribution):
                    components += _list_components(child)
    return components


@partial(compile_kernel, static_argnums=0)
def _probe_densities(program: Program, views: Array) -> PyTree:
    """Return `compare_densities` at arbitrary latents, and their shared prior with two objects' latents."""
    size, shared_size = program.object_size, program.shared_size
    position, other = np.sin(np.arange(2.0 * program.get_dimension(len(views))).reshape(2, -1) ** 2 + 1)
    for latent, columns in program.get_columns().items():
        if latent.support:
            position[columns], other[columns] = latent.support[0], latent.support[-1]
    other[:shared_size], view_latents = (
        position[:shared_size],
        jnp.asarray(position[size : size + program.view_size]),
    )
    variants = dict.fromkeys([program, program.with_target()])
    return [x.compare_densities(jnp.asarray(position), views) for x in variants], [
        program.evaluate_view(jnp.asarray(x[:size]), view_latents, views[0], 1.0, 0)[0].shared
        if shared_size
        else 0.0
        for x in (position, other)
    ]
