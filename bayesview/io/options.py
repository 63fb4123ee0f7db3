"""The options that every landmark reader receives, and the report that it fills."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bayesview.backend.types import FloatArray

MAX_LISTED_CHOICES = 12
DEFAULT_MIN_LIKELIHOOD = 0.6  # DeepLabCut's own default, `pcutoff`.


class DimensionError(ValueError):
    """A file has shapes where views are expected, or the reverse."""


class NoLandmarksError(ValueError):
    """A file is of no known format."""


class NoDetectionsError(NoLandmarksError):
    """A tracker's file is valid, but has no detections."""


@dataclass
class Report:
    """What a reader found in one file, beyond its views."""

    format_name: str = ""
    low_score_count: int = 0
    placeholder_count: int = 0
    omissions: list[str] = field(default_factory=list)  # A sentence on each part that is omitted or altered.
    local_labels: set[str] = field(default_factory=set)  # Automatic labels, valid only within the file.


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of one read, with the `path` and the `report` of the current file."""

    dimensions: int
    variable: str | None = None
    min_likelihood: float | None = None
    exact_names: bool = False
    path: Path = Path()
    report: Report = field(default_factory=Report)

    @property
    def file_stem(self) -> str:
        """The default name of a file's only view."""
        return get_file_stem(self.path)

    def check_dimensions(self, actual_dimensions: int) -> None:
        """Raise DimensionError unless `actual_dimensions`, the coordinates per point, equals `dimensions`."""
        if actual_dimensions != self.dimensions:
            descriptions = {2: "2D views. Use read_views", 3: "3D shapes. Use read_shapes"}
            description = descriptions.get(actual_dimensions, f"points with {actual_dimensions} coordinates")
            raise DimensionError(f"it contains {description}.")

    def select_variable(self, choices: Collection[str], default: str | None = None) -> str:
        """Return `variable` if it is in `choices`. If it is None, return `default` or the only choice."""
        if self.variable in choices:
            return str(self.variable)
        if self.variable is None and (default or len(choices) == 1):
            return default or next(iter(choices))
        raise self.build_variable_error(choices)

    def select_part(self, parts: Mapping[str, Any]) -> tuple[Any, "ReadOptions"]:
        """Return the only one of `parts`, or the one that `variable` names, and the options to read it."""
        if len(parts) == 1:
            return next(iter(parts.values())), self
        return parts[self.select_variable(parts)], replace(self, variable=None)

    def build_variable_error(self, choices: Collection[str]) -> ValueError:
        """Build the error for an ambiguous or unknown `variable`, which lists the valid `choices`."""
        cause = (
            "can be read in several ways"
            if self.variable is None
            else f'has no unique match for the variable "{self.variable}"'
        )
        suggestions = [f'variable="{choice}"' for choice in list(choices)[:MAX_LISTED_CHOICES]]
        if len(choices) > MAX_LISTED_CHOICES:
            suggestions.append("...")
        return ValueError(f"it {cause}. Choose with {' or '.join(suggestions)}.")

    def mask_low_scores(self, coords: FloatArray, scores: FloatArray, is_likelihood: bool = False) -> None:
        """Set `coords` (..., dimensions) to NaN, in place, where `scores` (...) mark a point as undetected.

        That is a score below `min_likelihood`. Detectors' scores have no common scale, so by default only
        a likelihood is thresholded, and any other score marks a point if it is not positive.
        """
        if is_likelihood:
            is_low = scores < (DEFAULT_MIN_LIKELIHOOD if self.min_likelihood is None else self.min_likelihood)
        else:
            is_low = (scores <= 0) | (scores < (self.min_likelihood or 0))
        low_points = coords[is_low]
        self.report.low_score_count += int((np.isfinite(low_points).all(-1) & (low_points > 0).any(-1)).sum())
        coords[is_low] = np.nan


def get_file_stem(path: Path) -> str:
    """Return the file name of `path` without its suffix, which may be like .mrk.json or .csv.gz."""
    return Path(path.name.removesuffix(".gz")).stem.removesuffix(".mrk") or path.name
