"""Running a study until one score or contrast has a requested precision.

The rule is Chow and Robbins's: stop at the first look at which the interval is narrow enough. It keeps the
coverage because no interval is narrow merely for lack of rare events, and an open one never stops a run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayesview import validation
from bayesview.data.settings import check_name
from bayesview.studies.summaries import PAIRED_SCORES, ConditionRun, Summarizer
from bayesview.studies.sweep import pair_conditions

# The limits on the growth of a condition between looks. The least keeps the looks few, and the greatest stops
# a rough early interval from committing to too many trials.
_MIN_GROWTH, _MAX_GROWTH = 1.25, 4.0
_SCORES = (*PAIRED_SCORES, *(f"{score}_difference" for score in PAIRED_SCORES), "overconfidence")


@dataclass(frozen=True)
class Precision:
    """The `precision` table of a study: the interval of `observer`'s `score` must have this `half_width`.

    With a `factor`, the interval is that of `Results.contrast(factor, baseline)`.
    """

    observer: str
    half_width: float
    score: str = "log_loss_difference"
    factor: str | None = None
    baseline: Any = None
    max_trials: int = 100_000

    def __post_init__(self) -> None:
        validation.validate_positive(self.half_width, "half_width")
        validation.validate_count(self.max_trials, "max_trials")
        check_name(self.score, _SCORES, "score")
        if self.baseline is not None and self.factor is None:
            raise ValueError(f"precision has baseline={self.baseline!r}, so it needs the key 'factor'.")

    def group_conditions(
        self, levels: Sequence[dict[str, Any]], observer_names: Sequence[Sequence[str]], reference: str
    ) -> list[tuple[int, ...]]:
        """Return the indices of the one or two conditions that each required interval rests on."""
        if self.observer == reference and self.score.endswith("_difference"):
            raise ValueError(
                f"precision asks for {self.score} of {reference!r}, which is the reference observer."
            )
        groups: Sequence[tuple[int, ...]] = [(index,) for index in range(len(levels))]
        if self.factor is not None:
            groups = pair_conditions(levels, self.factor, self.baseline)
        if groups := [group for group in groups if all(self.observer in observer_names[i] for i in group)]:
            return groups
        raise ValueError(
            f"The observer {self.observer!r} is not at both levels of any contrast over {self.factor}."
        )

    def extend_runs(
        self, runs: list[ConditionRun], summarizer: Summarizer
    ) -> tuple[list[ConditionRun], float]:
        """Return `runs` with more galleries where an interval is too wide, and the largest half-width."""
        extended, largest = list(runs), 0.0
        levels, names = [run.levels for run in runs], [run.observer_names for run in runs]
        for group in self.group_conditions(levels, names, summarizer.reference):
            summarize = summarizer.iter_contrasts if self.factor else summarizer.iter_scores
            rows = summarize(*(runs[index] for index in group))
            row = next(row for row in rows if row["observer"] == self.observer)
            half_width = np.nan_to_num(
                (row[f"{self.score}_high"] - row[f"{self.score}_low"]) / 2, nan=np.inf, posinf=np.inf
            )
            largest = max(largest, float(half_width))
            if half_width > self.half_width:
                growth = np.clip((half_width / self.half_width) ** 2, _MIN_GROWTH, _MAX_GROWTH)
                trial_count = growth * min(runs[index].trial_count for index in group)
                for index in group:
                    cells = extended[index].cells.extend(trial_count, self.max_trials)
                    extended[index] = replace(runs[index], cells=cells)
        return extended, largest
