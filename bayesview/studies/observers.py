"""Building and fitting the observers that a study lists."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator, clone

from bayesview.appearance.networks import ImageFunction
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.data.settings import check_name, convert_table
from bayesview.inference.programs.tracing import Model
from bayesview.observers.catalogue import OBSERVERS, get_observer_title, make_observer, wrap_pairwise_observer
from bayesview.observers.known_shape import KnownShapeObserver
from bayesview.observers.three_d import ShapeLearner
from bayesview.studies.rendering import is_image_function, names_image_similarities, wrap_image_function
from bayesview.studies.sweep import OBSERVER_PREFIX, bind_program, is_enabled
from bayesview.studies.tasks import get_inner_observer
from bayesview.world import World

ObserverSpec: TypeAlias = str | Mapping[str, Any] | BaseEstimator | ImageFunction
"""A name, a table with the key `kind`, a classifier of views, or a function from images to vectors."""

ObserverSpecs: TypeAlias = Sequence[ObserverSpec] | Mapping[str, ObserverSpec]

_INFORMED_KINDS = ("known-shape", "bayes", "strong-2d", "error-bars", "map")
_PRESETS = {"cloud-bayes": {"kind": "bayes", "informed": False, "name": "Cloud Bayes"}}


class BuiltObserver(NamedTuple):
    """An unfitted `observer`, its default `title`, and whether it may know the stored cameras."""

    title: str
    observer: BaseEstimator
    is_informed: bool


def build_observers(
    specs: ObserverSpecs,
    world: World | Model,
    ideal_world: World | Model,
    levels: Mapping[str, Any],
    sweep: Mapping[str, Sequence[Any]],
) -> dict[str, BuiltObserver]:
    """Return, by name, the observers in `specs` that are enabled at these `levels` of `sweep`."""
    if not isinstance(specs, Mapping | list | tuple) or not specs:
        raise ValueError(f"observers must be a list of at least one observer, not {specs!r}.")
    observers: dict[str, BuiltObserver | None] = {}
    unused_factors = [factor for factor in levels if factor.startswith(OBSERVER_PREFIX)]
    for name, spec in iter_named_specs(specs):
        built = build_observer(spec, world, ideal_world)
        check_unique_name(name := str(name or built.title), observers)
        prefix = f"{OBSERVER_PREFIX}{name}."
        if factors := [factor for factor in unused_factors if factor.startswith(prefix)]:
            settings = {factor.removeprefix(prefix): levels[factor] for factor in factors}
            built = build_observer(_override_settings(spec, settings), world, ideal_world)
            unused_factors = [factor for factor in unused_factors if factor not in factors]
        only = spec.get("only", {}) if isinstance(spec, Mapping) else {}
        observers[name] = built if is_enabled(only, levels, sweep) else None
    for factor in unused_factors:
        raise ValueError(
            f"The factor {factor!r} must have the form '{OBSERVER_PREFIX}NAME.SETTING', where NAME is one of "
            f"{list(observers)}."
        )
    return {name: built for name, built in observers.items() if built}


def build_observer(
    spec: ObserverSpec, world: World | Model, ideal_world: World | Model | None = None
) -> BuiltObserver:
    """Build the observer `spec`. A name or table gets `ideal_world` if it can use that, or else `world`.

    A classifier keeps the world that it has, and is informed only if that world has a design.
    """
    if isinstance(spec, str | Mapping) and not is_image_function(spec):
        return _build_from_table(_expand_table(spec), world, ideal_world or world)
    if is_image_function(spec):
        observer = wrap_image_function(spec)  # type: ignore[arg-type]
    elif hasattr(spec, "predict_proba") and not isinstance(spec, type):
        observer = wrap_pairwise_observer(clone(spec))
    else:
        raise ValueError(
            f"An observer must be a name, a table, a classifier or a function of images, not {spec!r}."
        )
    inner = get_inner_observer(observer)
    is_informed = isinstance(inner, ShapeLearner) and getattr(inner.world, "has_design", False)
    return BuiltObserver(get_observer_title(observer), observer, is_informed)


def iter_named_specs(specs: ObserverSpecs) -> Iterable[tuple[str | None, ObserverSpec]]:
    """Return the (name, spec) pairs of `specs`. The names are None unless `specs` is a mapping."""
    return specs.items() if isinstance(specs, Mapping) else ((None, spec) for spec in specs)


def check_unique_name(name: str, observers: Mapping[str, object]) -> None:
    """Raise `ValueError` if `name` is already a key of `observers`."""
    if name in observers:
        raise ValueError(f"Two observers are named {name!r}. Give each a unique name.")


def resolve_observer_name(name: str, observer_names: Collection[str], description: str = "observer") -> str:
    """Return the item of `observer_names` that equals `name`, or else is the title of the kind `name`.

    So "map" resolves to "MAP", unless an observer is named "map". Errors call `name` a `description`.
    """
    titles = {kind: entry.title for kind, entry in OBSERVERS.items()}
    titles |= {kind: str(preset["name"]) for kind, preset in _PRESETS.items()}
    if isinstance(name, str) and name not in observer_names and titles.get(name) in observer_names:
        return titles[name]
    check_name(name, observer_names, description)
    return name


def fit_observer(
    observer: BaseEstimator,
    shapes: FloatArray,
    views: FloatArray,
    labels: IndexArray,
    cameras: FloatArray | None = None,
) -> BaseEstimator:
    """Fit a clone of `observer` to `views`, `labels` and any `cameras`, or to `shapes` if it knows them."""
    if isinstance(observer, KnownShapeObserver):
        return clone(observer).fit(shapes, np.arange(len(shapes)))
    return clone(observer).fit(views, labels, **({} if cameras is None else {"cameras": cameras}))


def _expand_table(spec: str | Mapping[str, Any]) -> dict[str, Any]:
    """Return `spec` as a new table whose `kind` is in `OBSERVERS`."""
    table = {"kind": spec} if isinstance(spec, str) else dict(spec)
    if "kind" not in table:
        raise ValueError(f"An observer's table needs the key 'kind', but has only {list(table)}.")
    check_name(kind := table.pop("kind"), [*OBSERVERS, *_PRESETS], "observer")
    return _PRESETS.get(kind, {"kind": kind}) | table


def _override_settings(spec: ObserverSpec, settings: Mapping[str, Any]) -> ObserverSpec:
    """Return `spec` with `settings`, whose keys are such as "tol" or "world.noise"."""
    if is_image_function(spec):
        spec = wrap_image_function(spec)  # type: ignore[arg-type]
    if not isinstance(spec, str | Mapping):
        return clone(spec).set_params(**{key.replace(".", "__"): value for key, value in settings.items()})
    table = _expand_table(spec)
    for key, value in settings.items():
        if key.startswith("world."):
            table["world"] = {**table.get("world", {}), key.removeprefix("world."): value}
        else:
            table[key] = value
    return table


def _build_from_table(
    settings: dict[str, Any], world: World | Model, ideal_world: World | Model
) -> BuiltObserver:
    """Build the observer `settings["kind"]`. The table `settings["world"]` overrides its world's."""
    kind, name, overrides = settings.pop("kind"), settings.pop("name", None), settings.pop("world", {})
    settings.pop("only", None)
    is_informed = False
    if kind in _INFORMED_KINDS:
        # Without anchors, the strongly 2D observer cannot tell the points apart, as any other prior does.
        is_informed = settings.pop("informed", settings.get("anchors", True))
        if not isinstance(is_informed, bool):
            raise ValueError(f"informed must be true or false, not {is_informed!r}.")
    if not isinstance(overrides, Mapping):
        raise ValueError(f"An observer's world must be a table of settings, not {overrides!r}.")
    if is_informed and not isinstance(ideal_world, World):
        if kind == "known-shape":
            raise ValueError(f"The observer known-shape needs a World, not the program {ideal_world!r}.")
        observer = make_observer(kind, World(), **settings)
        get_inner_observer(observer).set_params(world=bind_program(ideal_world, overrides))
    else:
        checked = convert_table(World, overrides, "world")
        assumed = _remove_design(world)
        if is_informed and isinstance(ideal_world, World) and not checked.get_rich_settings():
            assumed = ideal_world
        assumed = replace(assumed, **{key: getattr(checked, key) for key in overrides})
        observer = make_observer(kind, assumed, names_image_similarities(settings), **settings)
        is_informed &= not assumed.get_rich_settings()
    return BuiltObserver(str(name or get_observer_title(observer)), observer, is_informed)


def _remove_design(world: World | Model) -> World:
    """Return `world` with Gaussian shapes and uniform cameras in place of a design.

    An observer cannot read the settings of a program, so it gets a world in which it learns them.
    """
    if not isinstance(world, World):
        return World()
    return replace(world, shape_prior="independent", target_cameras=()) if world.has_design else world
