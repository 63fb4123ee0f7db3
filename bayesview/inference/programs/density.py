"""A NumPyro program as a density over flat, unconstrained latents.

    log p(z, V) = log p(h) + sum_o [log p(s_o | h) + sum_i log p(u_i | h, s_o) p(V_i | h, s_o, u_i)^b_i]

A *position* z concatenates the *shared* latents h, which all objects have in common, each object's latents
s_o, which lie outside `numpyro.plate("view", r)`, and each view's latents u_i. Given h and s_o the views are
independent, so the program runs on one view and JAX maps it over the others.

A view's discrete latents are summed out. It has one standard normal coordinate in their place, which selects
their values when a trace needs them. Other discrete latents are coordinates with integer values.

The *power* b_i, from 0 to 1, tempers the likelihood of view i. A program with the parameter
`likelihood_power` applies it itself, by any smooth path that ends at its true likelihood.
"""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import logsumexp
from jax.scipy.stats import norm
from numpyro.distributions.transforms import biject_to

from bayesview.backend.device import enable_float64
from bayesview.backend.types import PyTree, Tensor
from bayesview.geometry.algebra import get_namespace
from bayesview.inference import tuning
from bayesview.inference.programs.digest import hash_computation, hash_jaxpr
from bayesview.inference.programs.tracing import (
    Model,
    Site,
    Trace,
    has_parameter,
    mark_targets,
    sum_log_prob,
    trace_model,
)


class Level(IntEnum):
    """What a latent belongs to, in the order of a position."""

    SHARED = 0
    OBJECT = 1
    VIEW = 2


class Latent(NamedTuple):
    """A latent site of a program that runs on one view."""

    name: str
    shape: tuple[int, ...]  # Of the unconstrained value.
    level: Level
    view_axis: int | None  # None outside the plate.
    support: range | None  # None if it is continuous.
    is_present: tuple[bool, bool]  # For a stored view, and for a target.

    @property
    def is_enumerated(self) -> bool:
        """Whether the site is summed out, and so has no coordinates."""
        return self.support is not None and self.level is Level.VIEW


class Terms(NamedTuple):
    """The log prior of each `Level`, and the tempered log likelihood."""

    shared: Array
    object: Array
    view: Array
    likelihood: Array


class ShapeGaussian(NamedTuple):
    """Independent Gaussians at the points of the site `shape`, which replace the prior of an object."""

    mean: Tensor  # (k, 3)
    whitening: Tensor  # (k, 3, 3): the inverse Cholesky factor of each covariance


def derive_key(values: Array) -> Array:
    """Return a random key that is a hash of the float64 `values`."""
    return jax.random.key(jax.lax.bitcast_convert_type(values.sum(), np.int64))


@dataclass(frozen=True)
class Program:
    """A `source` that satisfies the contract. Programs with equal digests are equal, and share kernels."""

    source: Model = field(compare=False)
    latents: tuple[Latent, ...]  # Sorted by level.
    num_points: int
    target_count: int = 0  # The trailing views that are targets: 1 only if `source` can tell.
    digest: str = ""
    state_hash: str = field(default="", compare=False)  # From `_hash_state`, when `digest` was computed.

    def __getstate__(self) -> dict[str, object]:
        """Omit `state_hash` from a pickle, as it depends on the machine and on the version of JAX."""
        return vars(self) | {"state_hash": ""}

    @property
    def model(self) -> Model:
        """The `source` as a function of the views alone."""
        return mark_targets(self.source, self.target_count)

    def with_target(self, has_target: bool = True) -> "Program":
        """Return the program whose last view is a target if `has_target`, and otherwise a stored view."""
        return replace(self, target_count=int(has_target and has_parameter(self.source, "is_target")))

    def attach_digest(self) -> "Program":
        """Return a copy with a hash of all that kernels compute from the model, including its derivatives."""

        def call_all_methods(
            program: Program, position: Array, views: Array, powers: Array, key: Array
        ) -> PyTree:
            def sum_terms(position: Array, powers: Array) -> tuple[Array, tuple[Array, Array]]:
                terms = program.compute_terms(position, views, powers)
                return jnp.add(*terms), terms

            values = [site["value"] for site in program.trace_all_views(position, views).values()]
            # Differentiation inlines the rules of `custom_jvp` and `custom_vjp`, with their constants.
            gradients = jax.grad(sum_terms, (0, 1), has_aux=True)(position, powers)
            return (
                values,
                gradients,
                program.compare_densities(position, views),
                program.sample_position(key, views[0]),
            )

        count, variants = tuning.PROGRAM_PROBE_VIEWS, dict.fromkeys([self, self.with_target()])
        position, views = np.zeros(self.get_dimension(count)), np.zeros((count, self.num_points, 2))
        digest = hash_computation(
            lambda *x: [call_all_methods(program, *x) for program in variants],
            position,
            views,
            np.ones(count),
            jax.random.key(0),
        )
        return replace(self, digest=digest, state_hash=self._hash_state())

    def _hash_state(self) -> str:
        """Return a hash of the model's density on one view, at the current values of its closure."""

        def evaluate_kinds(position: Array, view: Array, power: Array) -> PyTree:
            results = []
            for is_target in range(1 + self.with_target().target_count):
                values = self._unpack_position(position) | self._unpack_discrete(
                    self._enumerate_discrete(is_target)[0], is_target
                )
                sites, _ = self._trace_view(values, view, power, is_target)
                results += [sum_log_prob(x) if x["type"] == "sample" else x["value"] for x in sites.values()]
            return results

        with enable_float64():
            position, view = np.zeros(self.get_dimension(1)), np.zeros((self.num_points, 2))
            return hash_jaxpr(evaluate_kinds, position, view, np.ones(()))

    def check_state(self) -> None:
        """Raise a `ValueError` if the model has changed, so that no kernel is cached under a stale digest."""
        if self.state_hash and self.state_hash != self._hash_state():
            raise ValueError(
                f"The program {self.source!r} has changed since `fit` checked it: it reads a variable that "
                "was modified, or draws random numbers outside NumPyro. Bind its settings with "
                "functools.partial, and fit again."
            )

    @property
    def shared_size(self) -> int:
        """The number of coordinates that all objects have in common."""
        return sum(prod(x.shape) for x in self.latents if x.level is Level.SHARED)

    @property
    def object_size(self) -> int:
        """The number of one object's coordinates outside the plate, including the shared ones."""
        return sum(prod(x.shape) for x in self.latents if x.level is not Level.VIEW)

    @property
    def view_size(self) -> int:
        """The number of coordinates of one view."""
        continuous = sum(prod(x.shape) for x in self.latents if x.level is Level.VIEW and not x.is_enumerated)
        return continuous + any(x.is_enumerated for x in self.latents)

    def get_dimension(self, view_count: int) -> int:
        """Return the length of a position for one object with `view_count` views."""
        return self.object_size + view_count * self.view_size

    def get_columns(self) -> dict[Latent, slice]:
        """Return the coordinates of each latent that has any, in a position for one view."""
        latents = [x for x in self.latents if not x.is_enumerated]
        ends = np.cumsum([prod(x.shape) for x in latents]).tolist()
        return {x: slice(end - prod(x.shape), end) for x, end in zip(latents, ends, strict=True)}

    def get_shape_columns(self) -> slice | None:
        """Return the coordinates of the site `shape`, if it is a continuous latent (k, 3) of an object."""
        expected = Latent("shape", (self.num_points, 3), Level.OBJECT, None, None, (True, True))
        return self.get_columns().get(expected)

    def sample_position(self, key: Array, view: Array, given: Array | None = None) -> Array:
        """Return a prior draw of a position for one `view` (k, 2) that starts with `given`."""
        self.check_state()
        key, filler_key = jax.random.split(key)
        sites, _ = self._trace_view(
            self._unpack_position(() if given is None else given), view, 1.0, self.target_count, key
        )
        parts: list[Array] = []
        for latent in self.get_columns():
            if (site := sites.get(latent.name)) is None:
                parts.append(jax.random.normal(jax.random.fold_in(filler_key, len(parts)), latent.shape))
            else:
                parts.append(
                    site["value"] if latent.support else biject_to(site["fn"].support).inv(site["value"])
                )
        if any(latent.is_enumerated for latent in self.latents):
            parts.append(jax.random.normal(filler_key))
        return jnp.concatenate([jnp.ravel(part).astype(float) for part in parts])

    def compute_terms(
        self,
        position: Array,
        views: Array,
        powers: Tensor,
        owners: Array | None = None,
        belief: ShapeGaussian | None = None,
    ) -> tuple[Array, Array]:
        """Return the log prior of `position`, and the log likelihood of `views` at `powers` (r,).

        With `owners` (r,), the index of each view's object, `position` may hold several objects. A `belief`
        replaces the prior outside the plate, up to a constant.
        """
        objects, rows = self.split_position(position, len(views))
        terms, _ = self.map_views(objects, rows, views, powers, owners)
        log_prior = terms.shared[0] + terms.object[0]
        if belief is not None:
            residuals = position[self.get_shape_columns()].reshape(-1, 3) - belief.mean
            log_prior = -((belief.whitening @ residuals[..., None]) ** 2).sum() / 2
        elif owners is not None:
            evaluate = partial(
                self.evaluate_view, view_latents=rows[0], view=views[0], power=1.0, is_target=0
            )
            log_prior = terms.shared[0] + jax.vmap(evaluate)(objects)[0].object.sum()
        return log_prior + terms.view.sum(), terms.likelihood.sum()

    def split_position(self, position: Tensor, view_count: int) -> tuple[Tensor, Tensor]:
        """Split `position` (..., d) into (..., objects, `object_size`) and (..., r, `view_size`)."""
        xp, batch, end = (
            get_namespace(position),
            position.shape[:-1],
            position.shape[-1] - view_count * self.view_size,
        )
        objects = position[..., self.shared_size : end].reshape(
            *batch, -1, self.object_size - self.shared_size
        )
        if self.shared_size:
            shared = xp.broadcast_to(
                position[..., None, : self.shared_size], (*objects.shape[:-1], self.shared_size)
            )
            objects = xp.concatenate([shared, objects], -1)
        return objects, position[..., end:].reshape(*batch, view_count, self.view_size)

    def trace_all_views(self, position: Array, views: Array) -> Trace:
        """Return the trace of one call of the model on all `views`, with the latents at `position`."""
        _, (values, _) = self.map_views(
            *self.split_position(position, len(views)), views, np.ones(len(views))
        )
        is_target, latents = (
            np.arange(len(views)) >= len(views) - self.target_count,
            {x.name: x for x in self.latents},
        )

        def get_value(site: Site) -> Array | None:
            if site["name"] not in values:
                return None
            latent, stacked = latents[site["name"]], values[site["name"]]
            if latent.view_axis is None:
                return stacked[0]
            value = jnp.concatenate(list(stacked), latent.view_axis)
            if (is_present := np.where(is_target, *latent.is_present[::-1])).all():
                return value
            # A view that has no such site when it runs alone gets a draw from the prior.
            draw = site["fn"].sample(
                jax.random.fold_in(derive_key(position), self.latents.index(latent)),
                site["kwargs"]["sample_shape"],
            )
            return jnp.where(is_present.reshape(-1, *[1] * (value.ndim - latent.view_axis - 1)), value, draw)

        return trace_model(self.model, views, get_value)

    def compare_densities(self, position: Array, views: Array) -> tuple[Array, Array]:
        """Return the log density of the constrained sites: summed over single `views`, and from all at once.

        With a target it is only the likelihood, as the stored views then have unused sites.
        """
        _, (_, terms) = self.map_views(*self.split_position(position, len(views)), views, np.ones(len(views)))
        sites = [x for x in self.trace_all_views(position, views).values() if x["type"] == "sample"]
        log_prior = 0 if self.target_count else terms.shared[0] + terms.object[0] + terms.view.sum()
        joint = sum(sum_log_prob(x) for x in sites if x["is_observed"] or not self.target_count)
        return log_prior + terms.likelihood.sum(), jnp.asarray(joint)

    def evaluate_view(
        self, object_latents: Array, view_latents: Array, view: Array, power: Tensor, is_target: int
    ) -> tuple[Terms, tuple[dict[str, Array], Terms]]:
        """Return the terms of one `view`, then the constrained values of its latents and their own terms."""
        levels, is_self_tempering = (
            {x.name: x.level for x in self.latents},
            has_parameter(self.source, "likelihood_power"),
        )
        continuous = self._unpack_position(object_latents) | self._unpack_position(
            view_latents, self.object_size
        )

        def evaluate_sites(discrete: Array) -> tuple[Terms, tuple[dict[str, Array], Terms]]:
            sites, log_jacobians = self._trace_view(
                continuous | self._unpack_discrete(discrete, is_target), view, power, is_target
            )
            constrained, extra = [jnp.zeros(())] * 4, [jnp.zeros(())] * 4
            for name, site in sites.items():
                if site["type"] == "sample":
                    index = 3 if site["is_observed"] else levels[name]
                    constrained[index] += sum_log_prob(site) * (
                        power if index == 3 and not is_self_tempering else 1
                    )
                    extra[index] += log_jacobians.get(name, 0.0)
            unused = [x for name, x in continuous.items() if name not in sites]
            extra[2] += sum(
                norm.logpdf(x).sum()
                for x in unused + [view_latents[-1:]] * any(x.is_enumerated for x in self.latents)
            )
            values = {name: sites[name]["value"] for name in levels if name in sites}
            return Terms(*map(jnp.add, constrained, extra)), (values, Terms(*constrained))

        if len(table := self._enumerate_discrete(is_target)) == 1:
            return evaluate_sites(table[0])
        terms, outputs = jax.vmap(evaluate_sites)(table)
        log_prior, log_joint = logsumexp(terms.view), terms.view + terms.likelihood
        quantiles = jnp.cumsum(jax.nn.softmax(jax.lax.stop_gradient(log_joint)))
        index = (quantiles[:-1] < norm.cdf(view_latents[-1])).sum()
        marginal = Terms(terms.shared[0], terms.object[0], log_prior, logsumexp(log_joint) - log_prior)
        return marginal, jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], outputs)

    def map_views(
        self, objects: Array, rows: Array, views: Array, powers: Tensor, owners: Array | None = None
    ) -> PyTree:
        """Return `evaluate_view` of each of `views`, stacked, at the coordinates that `split_position` gives.

        The value of a site is zero for a view that does not have it.
        """
        self.check_state()
        stored_count, parts = len(views) - self.target_count, []
        for is_target, part in enumerate((slice(0, stored_count), slice(stored_count, len(views)))):
            if part.stop > part.start:
                axis, latents = (None, objects[0]) if owners is None else (0, objects[owners[part]])
                evaluate = jax.vmap(partial(self.evaluate_view, is_target=is_target), (axis, 0, 0, 0))
                parts.append(evaluate(latents, rows[part], views[part], powers[part]))
        for (terms, (values, _)), (_, (others, _)) in zip(parts, parts[::-1], strict=True):
            values.update(
                {
                    name: jnp.zeros((len(terms.view), *x.shape[1:]), x.dtype)
                    for name, x in others.items()
                    if name not in values
                }
            )
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)

    def _unpack_position(self, vector: Tensor, start: int = 0) -> dict[str, Array]:
        """Return by name the latents in `vector`, which holds a position's coordinates from `start` on."""
        return {
            latent.name: vector[columns.start - start : columns.stop - start].reshape(latent.shape)
            for latent, columns in self.get_columns().items()
            if start <= columns.start and columns.stop <= start + len(vector) and len(vector)
        }

    def list_enumerated(self, is_target: int) -> list[Latent]:
        """Return the latents that are summed out of a target if `is_target`, or else out of a stored view."""
        return [x for x in self.latents if x.is_enumerated and x.is_present[is_target]]

    def _enumerate_discrete(self, is_target: int) -> Tensor:
        """Return every joint value (values, entries) of the latents of `list_enumerated`."""
        supports = [x.support or () for x in self.list_enumerated(is_target) for _ in range(prod(x.shape))]
        return np.array(list(product(*supports)), int)

    def _unpack_discrete(self, row: Tensor, is_target: int) -> dict[str, Array]:
        """Return by name the values in one `row` of `_enumerate_discrete`."""
        latents = self.list_enumerated(is_target)
        ends = np.cumsum([prod(x.shape) for x in latents])
        return {
            x.name: row[end - prod(x.shape) : end].reshape(x.shape)
            for x, end in zip(latents, ends, strict=True)
        }

    def _trace_view(
        self, unconstrained: dict[str, Array], view: Array, power: Tensor, is_target: int, key: Tensor = 0
    ) -> tuple[Trace, dict[str, Array]]:
        """Return the trace for one `view` at the `unconstrained` values, and their log Jacobians."""
        log_jacobians = {}

        def constrain_site(site: Site) -> Array | None:
            if (name := site["name"]) not in unconstrained:
                return None
            if site["fn"].support.is_discrete:
                return jnp.asarray(unconstrained[name]).astype(int)
            transform = biject_to(site["fn"].support)
            value = transform(unconstrained[name])
            log_jacobians[name] = jnp.sum(transform.log_abs_det_jacobian(unconstrained[name], value))
            return value

        model = mark_targets(self.source, is_target)
        model = partial(model, likelihood_power=power) if has_parameter(model, "likelihood_power") else model
        return trace_model(model, view[None], constrain_site, key), log_jacobians
