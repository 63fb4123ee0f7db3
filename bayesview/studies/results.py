"""The tables of a finished study."""

from collections.abc import Iterator
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from bayesview.io.tables import read_written
from bayesview.studies.directories import RunDirectory
from bayesview.studies.manifest import Manifest
from bayesview.studies.observers import resolve_observer_name
from bayesview.studies.summaries import ConditionRun, Summarizer
from bayesview.studies.sweep import pair_conditions


class Results:
    """The results of `Study.run`, or of `Results.read`. Intervals are 95%.

    Attributes
    ----------
    table : pandas.DataFrame
        One row per condition and observer: the scores, and paired differences from the reference.
    reliability : pandas.DataFrame
        Accuracy against confidence in ten bins, per condition and observer.
    directory : pathlib.Path
        Where the tables, `manifest.json`, `methods.md` and `references.bib` are. Without an `output`, it is
        temporary.

    Examples
    --------
    >>> import bayesview as bv
    >>> results = bv.Study(observers=["templates", "linear-combination"], trials=50).run()
    >>> results.table["observer"].tolist()
    ['2D templates', 'Linear combination']
    >>> len(results.trials())
    100
    """

    def __init__(self, directory: RunDirectory, manifest: Manifest | None) -> None:
        self._directory, self._manifest, self.directory = directory, manifest, directory.path

    @classmethod
    def read(cls, directory: str | PathLike[str]) -> "Results":
        """Open a finished study of this or any earlier version, without running it.

        Parameters
        ----------
        directory : str or path-like
            The `output` of `Study.run`.

        Returns
        -------
        Results
            With the tables as they were written. `against` and `contrast` need the manifest and the cells,
            and so does `trials` unless the directory has `trials.csv`.

        Examples
        --------
        >>> import bayesview as bv
        >>> _ = bv.Study(observers=["templates"], trials=50).run("study")
        >>> bv.studies.Results.read("study").table["trials"].tolist()
        [50]
        """
        run_directory = RunDirectory(Path(directory))
        table, reliability = (
            read_written(Path(directory, name)) for name in ("results.csv", "reliability.csv")
        )
        results = cls(run_directory, run_directory.read_manifest())
        vars(results).update(table=table, reliability=reliability)
        return results

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per condition and observer: the scores, and paired differences from the reference."""
        return self.against(self._get_summarizer().reference)

    @cached_property
    def reliability(self) -> pd.DataFrame:
        """Accuracy against confidence in ten bins, per condition and observer."""
        summarizer = self._get_summarizer()
        return pd.DataFrame([row for run in self._runs for row in summarizer.iter_reliability(run)])

    def against(self, reference: str) -> pd.DataFrame:
        """Return `table` with paired differences from another observer.

        Parameters
        ----------
        reference : str
            An observer that is in every condition: its name in `table`, such as "MAP", or the kind whose
            default name that is, such as "map".

        Returns
        -------
        pandas.DataFrame
            The columns of `table`, with each `*_difference` taken trial by trial from `reference`.
        """
        summarizer = self._get_summarizer(reference)
        return pd.DataFrame([row for run in self._runs for row in summarizer.iter_scores(run)])

    def contrast(self, factor: str, baseline: object = None, *, reference: str | None = None) -> pd.DataFrame:
        """Compute how each score changes between conditions, with intervals that are paired by gallery.

        Parameters
        ----------
        factor : str
            A factor of the sweep.
        baseline : optional
            The level of `factor` that the others are compared with. By default, the first.
        reference : str, optional
            The observer that `*_difference` is taken from, as for `against`. By default, that of `table`.

        Returns
        -------
        pandas.DataFrame
            A row per observer and condition at any other level. Each score of `table` is less that at
            `baseline`, so a negative `log_loss_difference` is a gap that has shrunk.

        Examples
        --------
        >>> import bayesview as bv
        >>> results = bv.Study(observers=["templates"], sweep={"stored": [1, 9]}, trials=400).run()
        >>> results.contrast("stored")[["stored", "baseline"]].to_numpy().tolist()
        [[9, 'stored = 1']]
        """
        summarizer = self._get_summarizer(reference)
        return pd.DataFrame(
            [
                row | {"baseline": f"{factor} = {self._runs[second].levels[factor]}"}
                for first, second in pair_conditions([run.levels for run in self._runs], factor, baseline)
                for row in summarizer.iter_contrasts(self._runs[first], self._runs[second])
            ]
        )

    def trials(self) -> pd.DataFrame:
        """Load the scores of every trial. `iter_trials` yields the same rows in chunks.

        Returns
        -------
        pandas.DataFrame
            One row per trial and observer.
        """
        return pd.concat(self.iter_trials(), ignore_index=True)

    def iter_trials(self) -> Iterator[pd.DataFrame]:
        """Load the rows of `trials` one cell at a time.

        Yields
        ------
        pandas.DataFrame
            One row per trial and observer. The scores of a refused trial are missing.
        """
        if not self._has_cells() and (path := self.directory / "trials.csv").exists():
            yield read_written(path).astype({"chosen": "Int64"})
            return
        summarizer = self._get_summarizer()
        for run in self._runs:
            trial_offset = 0
            for columns in summarizer.iter_columns(run):
                del columns["alternatives"]
                trial_count, observer_count = columns["chosen"].shape
                long_columns = {
                    "trial": np.repeat(trial_offset + np.arange(trial_count), observer_count),
                    "observer": np.tile(run.observer_names, trial_count),
                }
                long_columns |= {
                    name: np.repeat(values, observer_count) if values.ndim == 1 else values.ravel()
                    for name, values in columns.items()
                }
                trial_offset += trial_count
                yield (
                    pd.DataFrame(run.levels | long_columns)
                    .astype({"chosen": "Int64"})
                    .rename(columns=lambda name: name.removesuffix("_rate"))
                )

    def __repr__(self) -> str:
        return self._get_display_table().to_string(index=False)

    def _repr_html_(self) -> str:
        return str(self._get_display_table().to_html(index=False))

    @property
    def _runs(self) -> list[ConditionRun]:
        return self._manifest.conditions if self._manifest else []

    def _has_cells(self) -> bool:
        return bool(self._manifest) and self._directory.cell_path.is_dir()

    def _get_summarizer(self, reference: str | None = None) -> Summarizer:
        """Return the summarizer with differences from `reference`, or from the study's own."""
        if not (self._manifest and self._has_cells()):
            raise ValueError(
                f"{self.directory} lacks manifest.json or cells/, so only its tables can be read. "
                "Run the study again."
            )
        reference = self._manifest.reference if reference is None else reference
        for run in self._runs:
            reference = resolve_observer_name(reference, run.observer_names, "reference observer")
        return Summarizer(self._directory.cell_path, reference, self._manifest.estimator == "expected")

    def _get_display_table(self) -> pd.DataFrame:
        names = [*get_factor_names(self.table), "label", "trials", "error_rate", "log_loss", "brier"]
        return self.table[names].round(3)


def get_factor_names(table: pd.DataFrame) -> list[str]:
    """Return the factors of a study's `table`, which are the columns before "observer"."""
    return list(table)[: list(table).index("observer")]
