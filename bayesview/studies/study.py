"""A study: a world, stimuli, views, a task, observers, and the factors to sweep."""

import platform
import tomllib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import product
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from sklearn.exceptions import ConvergenceWarning

from bayesview import validation
from bayesview.data.settings import TaggedRecord, check_name, convert_table
from bayesview.inference.programs.tracing import Model
from bayesview.studies.assumptions import find_posterior_source, format_label, is_ideal
from bayesview.studies.cells import Cell, CellIndex, load_metadata
from bayesview.studies.conditions import Condition, build_ideal_world
from bayesview.studies.directories import RunDirectory
from bayesview.studies.figure_spec import FigureSpec
from bayesview.studies.fingerprint import get_versions, hash_engine
from bayesview.studies.manifest import Manifest, describe_value
from bayesview.studies.methods import format_methods
from bayesview.studies.observers import ObserverSpecs, build_observers, resolve_observer_name
from bayesview.studies.precision import Precision
from bayesview.studies.results import Results
from bayesview.studies.runner import Scheduler, run_cells
from bayesview.studies.summaries import ConditionRun, ObserverRecord, Summarizer
from bayesview.studies.sweep import apply_levels, format_level, parse_sweep
from bayesview.studies.tasks import Task, get_inner_observer
from bayesview.world import World
from bayesview.world.layouts import Layout
from bayesview.world.shape_sets import ShapeSet
from bayesview.world.sources import resolve_paths
from bayesview.world.stimuli import Clouds, Stimuli

if TYPE_CHECKING:
    _World: TypeAlias = World | Model | Mapping[str, Any]
    _Observers: TypeAlias = ObserverSpecs
    _Task: TypeAlias = Task | str | Mapping[str, Any] | None
    _Stimuli: TypeAlias = Stimuli | str | Mapping[str, Any] | None
    _Layout: TypeAlias = Layout | str | Mapping[str, Any] | None
else:
    # msgspec rejects a union of a class and a mapping. `iter_conditions` converts these sections.
    _World = _Observers = _Task = _Stimuli = _Layout = Any

_TAGGED_SECTIONS: dict[str, type[TaggedRecord]] = {"stimuli": Stimuli, "views": Layout, "task": Task}
_DEFAULT_OBSERVERS = ("known-shape", "bayes", "map")
_QUICK_LEVEL_COUNT = 2


@dataclass(frozen=True)
class Study:
    """A comparison of observers on the same simulated trials, at every combination of factor levels.

    Parameters
    ----------
    world : World, mapping or callable
        The world, a table of its settings, or a NumPyro program. `scale` defaults to 1.
    observers : sequence or mapping
        Names such as "bayes", tables such as {"kind": "map", "shape_prior": False, "name": "ML"}, or
        classifiers of views; or a mapping from names to any of those. Names and tables are told
        what makes each condition's trials. A classifier keeps the world that it has.
    task, stimuli, views : object, str or mapping, optional
        Each is an instance, the name of a kind, or a table with the key `kind` and its settings.
    sweep : mapping
        The levels of each factor, such as {"noise": [0.1, 0.3], "views.stored": [2, 3]}. A factor such as
        "observers.MAP.world.noise" is a setting of one observer.
    trials : int
        The number of trials per condition, rounded up to whole galleries. With `precision`, the least.
    seed : int
        The seed, which all conditions share.
    reference : str, optional
        The observer from which paired differences are taken, such as "MAP" or "map". By default "Bayes", or
        else the first.
    figure : mapping, optional
        The settings with which `bayesview figures` plots the results.
    precision : mapping, optional
        Adds trials until an interval is narrow enough: {"observer": "MAP", "half_width": 0.01}, and
        optionally `score` ("log_loss_difference"), `max_trials` (100,000), and the `factor` and `baseline`
        of a contrast between conditions.
    estimator : {"expected", "observed"}
        Whether the scores, except those of calibration, are averaged over an ideal observer's posterior on
        each trial, where the study has one. That has the same mean, and narrower intervals.

    Examples
    --------
    >>> import bayesview as bv
    >>> study = bv.Study(observers=["templates"], sweep={"views.stored": [2, 3]}, trials=50)
    >>> study.sweep
    {'views.stored': [2, 3]}
    """

    world: _World = field(default_factory=lambda: World(0.3, 1.0))
    observers: _Observers = _DEFAULT_OBSERVERS
    task: _Task = None
    stimuli: _Stimuli = None
    views: _Layout = None
    sweep: Mapping[str, Any] = field(default_factory=dict)
    trials: int = 500
    seed: int = 0
    reference: str | None = None
    figure: Mapping[str, Any] | None = None
    precision: Mapping[str, Any] | None = None
    estimator: str = "expected"

    def __post_init__(self) -> None:
        validation.validate_count(self.trials, "trials")
        validation.validate_count(self.seed, "seed", 0)
        check_name(self.estimator, ("expected", "observed"), "estimator")
        object.__setattr__(self, "sweep", parse_sweep(self.sweep))
        levels, conditions = zip(*self.iter_conditions(), strict=True)  # Validates every condition.
        reference = self._resolve_reference(conditions)
        if precision := self._resolve_precision(conditions):
            precision.group_conditions(
                levels, [list(condition.observers) for condition in conditions], reference
            )
        _ = self.design  # Validates `figure`.

    @property
    def design(self) -> FigureSpec:
        """The `figure` table, with defaults filled in."""
        return convert_table(FigureSpec, self.figure or {}, "figure")

    @classmethod
    def read(cls, path: str | PathLike[str]) -> Self:
        """Read a study from a TOML file.

        Parameters
        ----------
        path : str or path-like
            A UTF-8 file whose keys are the parameters of `Study`.

        Returns
        -------
        Study
            The validated study.

        Examples
        --------
        >>> from pathlib import Path
        >>> import bayesview as bv
        >>> _ = Path("study.toml").write_text("trials = 200")
        >>> bv.Study.read("study.toml").trials
        200
        """
        try:
            table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
            if "stimuli" in table:
                table["stimuli"] = resolve_paths(table["stimuli"], Path(path).parent)
            return convert_table(cls, table, "study")
        except UnicodeError:
            raise ValueError(f"{path}: a TOML file must be encoded as UTF-8.") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def run(
        self,
        output: str | PathLike[str] | None = None,
        *,
        quick: bool = False,
        workers: int | None = None,
        scheduler: "Scheduler | None" = None,
    ) -> Results:
        """Simulate and score the trials, in this process unless `workers` or `scheduler` is given.

        Parameters
        ----------
        output : str or path-like, optional
            A directory for the tables, the record of the run and the completed cells, from which a rerun
            resumes. The tables and figures of a different run move to its subdirectory `previous`.
        quick : bool
            Whether to run only one gallery, at the first two levels of each factor. If `output` holds a
            full run, the results go to its subdirectory `quick`.
        workers : int, optional
            The number of processes in a new local Dask cluster.
        scheduler : str, distributed.Client or cluster, optional
            An existing Dask cluster, or its address.

        Returns
        -------
        Results
            The scores. They do not depend on `workers` or `scheduler`.

        Examples
        --------
        >>> import bayesview as bv
        >>> bv.Study(observers=["templates"], trials=50).run().table["trials"].tolist()
        [50]
        """
        directory = RunDirectory.create(Path(output) if output else None, quick)
        levels, conditions = zip(*self.iter_conditions(_QUICK_LEVEL_COUNT if quick else None), strict=True)
        reference = self._resolve_reference(conditions)
        precision = None if quick else self._resolve_precision(conditions)
        summarizer = Summarizer(directory.cell_path, reference, self.estimator == "expected")
        runs = [
            _plan_run(*pair, 1 if quick else self.trials) for pair in zip(levels, conditions, strict=True)
        ]
        while True:
            cells = [
                Cell(condition, *item)
                for run, condition in zip(runs, conditions, strict=True)
                for item in run.cells.list_paths(directory.cell_path).items()
            ]
            run_cells(cells, workers, scheduler)
            extended, half_width = precision.extend_runs(runs, summarizer) if precision else (runs, 0.0)
            if extended == runs:
                break
            runs = extended
        manifest = Manifest(
            spec=self._describe(),
            seed=int(self.seed),
            quick=quick,
            reference=reference,
            estimator=self.estimator,
            versions=get_versions() | {"python": platform.python_version()},
            engine=hash_engine(),
            platform=f"{platform.system()} {platform.machine()}",
            devices=sorted({load_metadata(cell.path)["device"] for cell in cells}),
            conditions=runs,
        )
        results = Results(directory, manifest)
        tables = {"results.csv": results.table, "reliability.csv": results.reliability}
        directory.write_run(manifest, tables, format_methods(manifest, conditions, precision))
        if precision and half_width > precision.half_width:
            warnings.warn(
                f"After max_trials={precision.max_trials:,}, an interval of {precision.score} has a "
                f"half-width of {half_width:.2g}, which is above half_width={precision.half_width:g}.",
                ConvergenceWarning,
                stacklevel=2,
            )
        if (max_fraction := results.table["unconverged"].max()) > 0:
            warnings.warn(
                f"Some integrals did not reach tol, in up to {max_fraction:.1%} of a condition's galleries. "
                "The column 'unconverged' has the fraction for each observer.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return results

    def iter_conditions(self, max_levels: int | None = None) -> Iterator[tuple[dict[str, Any], Condition]]:
        """Yield the levels, as the tables show them, and the condition for each combination of levels.

        With `max_levels`, only so many of each factor's levels are used.
        """
        for combination in product(*(levels[:max_levels] for levels in self.sweep.values())):
            levels = dict(zip(self.sweep, combination, strict=True))
            sections = apply_levels(self._build_sections(levels), levels)
            world, specs = sections["world"], self.observers
            if isinstance(world, World):
                world.require("noise")
                if isinstance(clouds := sections["stimuli"], Clouds):  # They stand for the world's prior.
                    has_points = self.stimuli is not None or not {"points", "stimuli.points"}.isdisjoint(
                        levels
                    )
                    sections["stimuli"] = world.get_stimuli(clouds.points if has_points else None) or clouds
            elif specs is _DEFAULT_OBSERVERS:
                specs = _DEFAULT_OBSERVERS[1:]  # The known-shape observer takes no program.
            sections["task"] = self._limit_objects(sections["task"], sections["stimuli"])
            ideal_world = build_ideal_world(world, sections["stimuli"], sections["views"])
            built = build_observers(specs, world, ideal_world, levels, self.sweep)
            yield (
                {name: format_level(level) for name, level in levels.items()},
                Condition(
                    **sections,
                    observers={name: item.observer for name, item in built.items()},
                    informed=frozenset(name for name, item in built.items() if item.is_informed),
                    seed=self.seed,
                ),
            )

    def _limit_objects(self, task: Task, stimuli: Stimuli) -> Task:
        """Return `task`, with no more objects than a set of distinct shapes has, unless it states more."""
        if not isinstance(stimuli, ShapeSet) or not stimuli.distinct or task.objects <= stimuli.shape_count:
            return task
        names = [*self.sweep, *(self.task if isinstance(self.task, Mapping) else ())]
        if isinstance(self.task, Task) or not {"objects", "task.objects"}.isdisjoint(names):
            raise ValueError(
                f"The task has objects={task.objects}, but stimuli={stimuli!r} has too few shapes. "
                "Use fewer objects, or allow repeats with distinct=False."
            )
        return replace(task, objects=stimuli.shape_count)

    def _build_sections(self, levels: Mapping[str, Any]) -> dict[str, Any]:
        """Return the world, stimuli, views and task, with only the factors of their kinds applied."""
        world = self.world
        if not callable(world):
            world = world if isinstance(world, World) else convert_table(World, world, "world")
            world = replace(world, scale=world.scale or 1.0)
        sections: dict[str, Any] = {"world": world}
        for section, base_class in _TAGGED_SECTIONS.items():
            spec, kind = getattr(self, section), levels.get(f"{section}.kind")
            if kind is not None:
                spec = dict(spec if isinstance(spec, Mapping) else {}) | {"kind": kind}
            sections[section] = base_class.from_spec(spec, section)
        return sections

    def _describe(self) -> dict[str, Any]:
        """Return the spec for the manifest, with the defaults of every section that has one kind."""
        spec = {item.name: getattr(self, item.name) for item in fields(self)}
        sections = self._build_sections({name: levels[0] for name, levels in self.sweep.items()})
        return dict(
            describe_value(
                spec | {key: item for key, item in sections.items() if f"{key}.kind" not in self.sweep}
            )
        )

    def _resolve_precision(self, conditions: Sequence[Condition]) -> Precision | None:
        """Return the `precision` table, with its observer named as in `conditions`."""
        if self.precision is None:
            return None
        precision = convert_table(Precision, self.precision, "precision")
        names = dict.fromkeys(name for condition in conditions for name in condition.observers)
        return replace(precision, observer=resolve_observer_name(precision.observer, names))

    def _resolve_reference(self, conditions: Sequence[Condition]) -> str:
        """Return the name of the reference observer, which must be in all `conditions`."""
        common_names = [
            name for name in conditions[0].observers if all(name in item.observers for item in conditions)
        ]
        if not common_names:
            raise ValueError("observers must include one that is in every condition. Remove an 'only' table.")
        name = self.reference or ("Bayes" if "Bayes" in common_names else common_names[0])
        return resolve_observer_name(name, common_names, "reference observer")


def _plan_run(levels: dict[str, Any], condition: Condition, trial_count: int) -> ConditionRun:
    """Return the record of `condition` at these `levels`, with cells for `trial_count` trials."""
    observers = []
    for name, observer in condition.observers.items():
        tol = float(get_inner_observer(observer).tol) if is_ideal(condition, name) else None
        label, source = format_label(condition, name), find_posterior_source(condition, name)
        observers.append(ObserverRecord(name, label, tol is not None, source, tol))
    cells = CellIndex.from_condition(condition, trial_count)
    return ConditionRun(levels, observers, int(condition.task.objects), cells)
