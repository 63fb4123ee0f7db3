"""Psychometric functions, thresholds and efficiencies."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesview import validation
from bayesview.backend.device import enable_float64
from bayesview.backend.types import FloatArray, Tensor
from bayesview.data.settings import check_name
from bayesview.models.psychometric import SIGMOIDS, accuracy, psychometric
from bayesview.studies.people import nuts
from bayesview.studies.people.tables import RandomState, factorize_people

if TYPE_CHECKING:
    from xarray import DataTree

_MAX_ABS_THRESHOLD = 8.0  # In standardized levels. A threshold beyond this is reported as infinite.
_BISECTION_STEPS = 23
_MIN_TREND_Z_SCORE = 2.0  # A weaker trend in accuracy may have either sign in a replication.
# Accuracy this far below the guess rate is no accident, even after a test at each level for each person.
_MAX_POOLED_DEFICIT_Z_SCORE, _MAX_PERSON_DEFICIT_Z_SCORE = 3.5, 4.5
_TYPICAL_OVERDISPERSION = 0.15  # That test allows for it.


@dataclass(frozen=True)
class LevelScale:
    """The map from stimulus levels to standardized ones: -1/2 at `hardest` and 1/2 at `easiest`."""

    hardest: float
    easiest: float
    log: bool

    def standardize_levels(self, levels: ArrayLike) -> FloatArray:
        """Convert stimulus `levels` to standardized levels."""
        values, hardest, easiest = (
            np.log(x) if self.log else np.asarray(x) for x in (levels, self.hardest, self.easiest)
        )
        return (values - hardest) / (easiest - hardest) - 0.5

    def restore_levels(self, standardized: FloatArray) -> FloatArray:
        """Convert `standardized` levels to stimulus levels."""
        if self.log:
            return self.hardest * (self.easiest / self.hardest) ** (standardized + 0.5)
        return self.hardest + (self.easiest - self.hardest) * (standardized + 0.5)


@dataclass(frozen=True, repr=False)
class Psychometric:
    """The result of `fit_psychometric`: one psychometric function per person.

    Attributes
    ----------
    posterior : xarray.DataTree
        The draws, for ArviZ. `midpoint` and `width` are in units of the tested range, from its center.
    counts : pandas.DataFrame
        The numbers of `trials` and of `correct` answers, per `person` and `level`.
    sigmoid : str
        The name of the sigmoid.
    level_scale : LevelScale
        The map between stimulus levels and the units of `posterior`.
    """

    posterior: "DataTree"
    counts: pd.DataFrame
    sigmoid: str
    level_scale: LevelScale

    def __repr__(self) -> str:
        return (
            f"Psychometric({self.counts['trials'].sum():,} trials, {self.counts['person'].nunique()} people)"
        )

    def thresholds(
        self, criterion: float = 0.75, *, interval: float = 0.9, pooled: bool = False
    ) -> pd.DataFrame:
        """Estimate the level at which each person reaches a given accuracy.

        Parameters
        ----------
        criterion : float
            The accuracy. Lapses count as errors, so the threshold is infinite if they keep accuracy lower.
        interval : float
            The probability of the central credible interval.
        pooled : bool
            Whether to use the mean curve of all people.

        Returns
        -------
        pandas.DataFrame
            Per person: the median `threshold`, the interval from `low` to `high`, and whether the
            threshold is `outside` the tested levels.
        """
        columns = _summarize_draws(self._solve_thresholds(criterion, pooled), "threshold", interval)
        table = pd.DataFrame(columns, self._get_person_index(pooled))
        tested_levels = self.counts.groupby(["all"] * len(self.counts) if pooled else "person")["level"]
        return table.assign(outside=~table["threshold"].between(tested_levels.min(), tested_levels.max()))

    def efficiency(
        self,
        ideal: "Psychometric | float",
        criterion: float = 0.75,
        *,
        power: float = 1,
        interval: float = 0.9,
    ) -> pd.DataFrame:
        """Estimate each person's statistical efficiency: (ideal threshold / person's threshold) ** `power`.

        Parameters
        ----------
        ideal : Psychometric or float
            The ideal threshold, or a fit to an observer's answers, whose uncertainty widens the interval.
        criterion : float
            The accuracy that defines the thresholds.
        power : float
            1 if the levels are energies or variances, and 2 if they are contrasts.
        interval : float
            The probability of the central credible interval.

        Returns
        -------
        pandas.DataFrame
            Per person: the median `efficiency`, the interval from `low` to `high`, and whether either
            threshold is `outside` the tested levels.
        """
        if self.level_scale.easiest < self.level_scale.hardest:
            raise ValueError(
                "efficiency needs accuracy to increase with the level, but it decreases from level "
                f"{self.level_scale.easiest:g} to {self.level_scale.hardest:g}."
            )
        thresholds = self._solve_thresholds(criterion, pooled=False)
        is_outside = self.thresholds(criterion)["outside"]
        ideal_thresholds: FloatArray | float
        if isinstance(ideal, Psychometric):
            ideal_draws = ideal._solve_thresholds(criterion, pooled=True)
            ideal_thresholds = np.random.default_rng(0).choice(ideal_draws, len(thresholds))
            is_outside |= ideal.thresholds(criterion, pooled=True)["outside"].item()
        else:
            ideal_thresholds = validation.validate_positive(ideal, "ideal")
        power = validation.validate_positive(power, "power")
        with np.errstate(divide="ignore", invalid="ignore"):
            efficiencies = (np.maximum(ideal_thresholds, 0) / np.maximum(thresholds, 0)) ** power
        columns = _summarize_draws(efficiencies, "efficiency", interval)
        return pd.DataFrame(columns, self._get_person_index()).assign(outside=is_outside)

    def curve(
        self, levels: ArrayLike | None = None, *, person: object = None, interval: float = 0.9
    ) -> pd.DataFrame:
        """Evaluate the psychometric function.

        Parameters
        ----------
        levels : array_like, optional
            The stimulus levels. By default, 81 levels across the tested range.
        person : optional
            The label of one person. By default the curves of all people are averaged.
        interval : float
            The probability of the central credible interval.

        Returns
        -------
        pandas.DataFrame
            Per `level`: the median `accuracy`, and the interval from `low` to `high`.
        """
        if levels is None:
            levels = self.level_scale.restore_levels(np.linspace(-0.5, 0.5, 81))
        levels, people = np.ravel(levels), self._get_person_index()
        if person is not None and person not in people:
            raise ValueError(f"Unknown person {person!r}. The first labels are {list(people[:8])}.")
        columns, draws = slice(None) if person is None else people == person, self._get_parameter_draws()
        with enable_float64():
            accuracies = [
                accuracy(level, self.sigmoid, *draws)[:, columns].mean(1)
                for level in self.level_scale.standardize_levels(levels)
            ]
        return pd.DataFrame(
            {"level": levels} | _summarize_draws(np.transpose(accuracies), "accuracy", interval)
        )

    def _get_person_index(self, pooled: bool = False) -> pd.Index:
        people = ["all"] if pooled else np.asarray(self.posterior["posterior"]["person"]).tolist()
        return pd.Index(people, name="person")

    def _get_parameter_draws(self) -> list[Tensor]:
        """Return the draws (draws, people) of the midpoint, width, guess rate and lapse rate."""
        group = self.posterior["posterior"]
        return [np.concatenate(np.asarray(group[name])) for name in ("midpoint", "width", "guess", "lapse")]

    def _solve_thresholds(self, criterion: float, pooled: bool) -> FloatArray:
        """Return draws (draws, people) of the threshold at `criterion`, or (draws, 1) if `pooled`."""
        draws = midpoint, _, guess, _ = self._get_parameter_draws()
        if not guess.min() < validation.validate_positive(criterion, "criterion") < 1:
            raise ValueError(
                f"criterion must be between the guess rate, {guess.min():.2g}, and 1, not {criterion}."
            )
        level: Tensor = np.zeros((len(midpoint), 1 if pooled else midpoint.shape[1]))
        for step in _MAX_ABS_THRESHOLD / 2 ** np.arange(1, _BISECTION_STEPS + 1):
            with enable_float64():
                accuracies = np.asarray(accuracy(level, self.sigmoid, *draws))
            if pooled:
                accuracies = accuracies.mean(1, keepdims=True)
            level = level + step * np.sign(criterion - accuracies)
        level[np.abs(level) > 0.999 * _MAX_ABS_THRESHOLD] *= np.inf
        return self.level_scale.restore_levels(level)


def fit_psychometric(
    level: ArrayLike,
    correct: ArrayLike,
    person: ArrayLike | None = None,
    *,
    trials: ArrayLike = 1,
    guess: float | None = 0.5,
    sigmoid: str = "normal",
    log: bool | None = None,
    increasing: bool | None = None,
    overdispersed: bool = True,
    chains: int = 4,
    draws: int = 1000,
    random_state: RandomState = 0,
) -> Psychometric:
    """Fit `models.psychometric`, a hierarchical model with one curve per person, by NUTS.

    Parameters
    ----------
    level : array_like, shape (n,)
        The stimulus level of each row. Accuracy may increase or decrease with it.
    correct : array_like, shape (n,)
        Whether the answer was correct, or the number of correct answers. NaN marks a missing answer.
    person : array_like, shape (n,), optional
        The person of each row. By default there is one person.
    trials : int or array_like, shape (n,)
        The number of trials in each row.
    guess : float or None
        The accuracy of guessing, or None to estimate it per person.
    sigmoid : {"normal", "logistic", "weibull"}
        The shape of the curve.
    log : bool, optional
        Whether the sigmoid is a function of the log level. By default, only for "weibull".
    increasing : bool, optional
        Whether accuracy increases with the level. By default the data decide.
    overdispersed : bool
        Whether accuracy at a level may scatter about the curve, as when attention varies between blocks.
        The counts are then beta-binomial. False suits a simulated observer, and narrows the intervals.
    chains, draws : int
        The number of chains, and of draws per chain.
    random_state : int, numpy.random.Generator or None
        The seed.

    Returns
    -------
    Psychometric
        The fit, with the methods `thresholds`, `efficiency` and `curve`.

    Raises
    ------
    ValueError
        If the data do not show the direction and `increasing` is None, or contradict `increasing` or `guess`.

    Examples
    --------
    >>> import bayesview as bv
    >>> fit = bv.fit_psychometric([2, 4, 6, 8], [2657, 3225, 4125, 4693], trials=5000)
    >>> round(fit.thresholds(0.75)["threshold"].item())
    5
    """
    check_name(sigmoid, SIGMOIDS, "sigmoid")
    if guess is not None and validation.validate_positive(guess, "guess", allow_zero=True) >= 1:
        raise ValueError(f"guess is a probability, so it must be below 1, not {guess}.")
    counts = _aggregate_counts(level, correct, person, trials)
    levels, log = counts["level"].to_numpy(), sigmoid == "weibull" if log is None else log
    if log and levels.min() <= 0:
        raise ValueError(f"A log scale needs level > 0, but the minimum is {levels.min()}. Pass log=False.")
    scale = LevelScale(levels.min(), levels.max(), log)
    if not _resolve_direction(counts, scale.standardize_levels(levels), increasing):
        scale = LevelScale(scale.easiest, scale.hardest, log)
    if guess:
        _check_guess_rate(counts.iloc[np.argsort(scale.standardize_levels(levels), kind="stable")], guess)
    person_index, people = factorize_people(counts["person"], len(counts))
    data = scale.standardize_levels(levels), person_index, *counts[["trials", "correct"]].to_numpy().T
    settings: dict[str, Hashable] = {"num_people": len(people), "guess": guess, "sigmoid": sigmoid}
    settings["overdispersed"] = bool(overdispersed)
    posterior = nuts.sample(psychometric, data, settings, people, chains, draws, random_state)
    return Psychometric(posterior, counts, sigmoid, scale)


def _resolve_direction(counts: pd.DataFrame, levels: FloatArray, increasing: bool | None) -> bool:
    """Return whether accuracy increases with `levels`, by a Cochran-Armitage test within each person."""
    table = counts.assign(moment=counts["trials"] * levels)
    totals = table.groupby("person")[["correct", "trials", "moment"]].transform("sum")
    mean_accuracy, deviations = (
        totals["correct"] / totals["trials"],
        levels - totals["moment"] / totals["trials"],
    )
    variance = (counts["trials"] * mean_accuracy * (1 - mean_accuracy)) @ deviations**2
    z_score = counts["correct"] @ deviations / np.sqrt(variance) if variance > 1e-12 else 0.0
    if increasing is None and abs(z_score) < _MIN_TREND_Z_SCORE:
        raise ValueError(
            f"The data do not show the direction of the curve: accuracy is nearly flat over the levels, with "
            f"a trend of z = {z_score:.1f}. Pass increasing=True or False, or test a wider range."
        )
    if increasing is not None and (-z_score if increasing else z_score) > _MAX_POOLED_DEFICIT_Z_SCORE:
        raise ValueError(
            f"{increasing=}, but accuracy has the other direction, with a trend of z = {z_score:.1f}."
        )
    return bool(z_score > 0 if increasing is None else increasing)


def _check_guess_rate(counts: pd.DataFrame, guess: float) -> None:
    """Raise ValueError if accuracy is below `guess` in the first rows of `counts`, which are the hardest."""
    subsets = [("", counts, _MAX_POOLED_DEFICIT_Z_SCORE)]
    subsets += [
        (f" of person {name!r}", rows, _MAX_PERSON_DEFICIT_Z_SCORE) for name, rows in counts.groupby("person")
    ]
    for description, rows, max_z_score in subsets:
        trials, correct = rows[["trials", "correct"]].to_numpy(float).T
        variances = trials * guess * (1 - guess) * (1 + (trials - 1) * _TYPICAL_OVERDISPERSION**2)
        z_scores = (guess * trials - correct).cumsum() / np.sqrt(variances.cumsum())
        if z_scores.max() > max_z_score:
            stop = z_scores.argmax() + 1
            raise ValueError(
                f"The accuracy{description} up to level {rows['level'].iloc[stop - 1]:g} is "
                f"{correct[:stop].sum() / trials[:stop].sum():.0%}, too far below the floor {guess=} for "
                "overdispersion to explain. Pass the task's guess rate, or None, and check the response keys."
            )


def _aggregate_counts(
    level: ArrayLike, correct: ArrayLike, person: ArrayLike | None, trials: ArrayLike
) -> pd.DataFrame:
    """Validate the rows, and sum `trials` and `correct` per `person` and `level`."""
    level = validation.validate_numbers(level, "level")
    correct = validation.validate_numbers(correct, "correct")
    trials = validation.validate_numbers(trials, "trials")
    if level.ndim != 1 or correct.shape != level.shape or trials.shape not in ((), level.shape):
        raise ValueError(
            f"level, correct and trials must be vectors of one length, but have shapes {level.shape}, "
            f"{correct.shape} and {trials.shape}."
        )
    person_index, people = factorize_people(person, len(level))
    table = pd.DataFrame(
        {"person": people[person_index], "level": level, "trials": trials, "correct": correct}
    )
    table = table[table["correct"].notna() & (table["trials"] != 0)]
    if len(rows := table.index[~np.isfinite(table["level"])]):
        raise ValueError(f"level[{rows[0]}] must be finite, not {level[rows[0]]}.")
    is_integer = (table[["trials", "correct"]] % 1 == 0).all(axis=1)
    if len(rows := table.index[~(is_integer & table["correct"].between(0, table["trials"]))]):
        raise ValueError(
            f"correct[{rows[0]}] is {correct[rows[0]]:g}, but must be 0 or 1, or an integer up to trials."
        )
    if (level_count := table["level"].nunique()) < 2:
        raise ValueError(f"level must have at least two levels with answers, not {level_count}.")
    return table.groupby(["person", "level"]).sum().astype(int).reset_index()


def _summarize_draws(draws: FloatArray, name: str, interval: float) -> dict[str, FloatArray]:
    """Return the median, as `name`, and the central `interval` of `draws` (draws, ...), which may be inf."""
    if not 0 < interval < 1:
        raise ValueError(f"interval must be between 0 and 1, such as 0.9, not {interval!r}.")
    quantiles = np.quantile(draws, [0.5, (1 - interval) / 2, (1 + interval) / 2], 0, method="nearest")
    return dict(zip((name, "low", "high"), quantiles, strict=True))
