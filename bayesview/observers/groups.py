"""Groups of views, such as the frames of one track, which show one object and are not independent."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from bayesview.backend.types import FloatArray, IndexArray
from bayesview.inference import tuning
from bayesview.inference.learning.view_selection import select_key_views
from bayesview.observers.duplicates import find_distinct_views


def validate_groups(groups: ArrayLike | None, view_count: int) -> NDArray[np.str_]:
    """Return the text of each of `view_count` entries of `groups`. An empty text means no group."""
    if groups is None:
        return np.full(view_count, "")
    if np.ndim(groups) != 1 and not (isinstance(groups, Sequence) and isinstance(groups[0], tuple)):
        raise ValueError(f"groups must have one entry for each view, not the shape {np.shape(groups)}.")
    values = pd.Series(list(groups), dtype=object)  # type: ignore[arg-type]
    if len(values) != view_count:
        raise ValueError(
            f"There are {view_count} views, so groups must have as many entries, not {len(values)}."
        )
    names = np.array([str(value) for value in values])
    for index in np.flatnonzero(values.isna())[:1]:
        raise ValueError(
            f"groups[{index}] is missing ({values[index]!r}). Give such a view a group of its own."
        )
    return names


def index_groups(groups: ArrayLike | None, view_count: int) -> IndexArray:
    """Return the index of each view's entry in `groups`. A view without one is its own group."""
    names = validate_groups(groups, view_count)
    return pd.factorize(np.where(names == "", -1 - np.arange(view_count), pd.factorize(names)[0]))[0]


def split_groups(groups: IndexArray) -> list[IndexArray]:
    """Return the rows of each value of `groups`."""
    return np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])


def select_distinct_views(targets: FloatArray, groups: IndexArray) -> IndexArray:
    """Return the rows of `targets` that are no copy of another in their entry of `groups`."""
    return np.sort(
        np.concatenate([rows[find_distinct_views(targets[rows])] for rows in split_groups(groups)])
    )


def select_group_views(targets: FloatArray, groups: IndexArray, spacing: float) -> IndexArray:
    """Return the rows of a few `targets` of each of the `groups`, at least `spacing` apart."""
    spacing, limit = max(spacing, tuning.GROUP_MIN_SPACING), tuning.GROUP_MAX_VIEWS
    members = split_groups(groups)
    selections = (select_key_views(targets[rows], spacing, max_count=limit) for rows in members)
    return np.concatenate(
        [rows[keys] if len(keys) else rows[:1] for rows, keys in zip(members, selections, strict=True)]
    )


def pool_log_likelihoods(values: FloatArray, groups: IndexArray, stored_count: float) -> FloatArray:
    """Return the log likelihoods (groups, objects) of a rigid world, from the `values` of single views.

    The views of a group share the error of a shape that `stored_count` views determine. With 3 coordinates
    from 2 in each view, its variance is 1.5 / `stored_count` of the noise's. That limits their number.
    """
    ratio, counts = 1.5 / stored_count, np.bincount(groups)
    totals = np.zeros((len(counts), values.shape[1]))
    np.add.at(totals, groups, values)
    return np.asarray(totals * ((1 + ratio) / (1 + counts * ratio))[:, None])


def find_certain_winners(
    values: FloatArray, groups: IndexArray, stored_count: float, log_prior: FloatArray
) -> IndexArray:
    """Return the column that each group surely belongs to, or -1, given rough `values` of single views.

    The `values` need only be as accurate as each view's own posterior under `log_prior` requires.
    """
    scores = pool_log_likelihoods(values, groups, stored_count) + log_prior
    floor = (values + log_prior).max(1, keepdims=True) + np.log(tuning.SCHEDULER_DROPPED_MASS)
    upper = np.fmax(values, floor - np.where(np.isfinite(log_prior), log_prior, 0)) + tuning.GROUP_ROUGH_ERROR
    rivals = pool_log_likelihoods(upper, groups, stored_count) + log_prior
    winners = scores.argmax(1)
    rivals[np.arange(len(rivals)), winners] = -np.inf
    return np.where(scores.max(1) > rivals.max(1) + tuning.GROUP_CERTAIN_LOG_ODDS, winners, -1)
