"""Columns of names, and the pooling of the point names of several views or files."""

import heapq
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayesview.data.names import (
    are_siblings,
    are_similar,
    argsort_naturally,
    format_name,
    is_typo,
    normalize_spelling,
)

Codes: TypeAlias = NDArray[Any]
"""Integer indices, of 32 bits where a table has one for each row."""

MAX_TYPO_CHECKS = 100  # Typos are rare, so more rare names than this are not typos.
_MAX_CASE_SENSITIVE_LENGTH = 2  # Labels such as A and a, or the genotypes Aa and AA, are distinct.


class NameColumn(NamedTuple):
    """A column of names, stored as `codes` (rows,) into the distinct `names`."""

    codes: Codes
    names: NDArray[Any]

    @classmethod
    def from_values(cls, values: Any) -> "NameColumn":
        """Convert the array or Series `values` to stripped names, with "" for a missing value."""
        codes, distinct_values = pd.factorize(values)
        names = [*map(format_name, distinct_values.tolist()), *([""] if (codes < 0).any() else [])]
        return cls(codes, np.array(names, dtype=object)).merge_equal_names()

    @classmethod
    def concatenate(cls, columns: Sequence["NameColumn"]) -> "NameColumn":
        """Join `columns` end to end."""
        offsets = np.cumsum([0, *(len(column.names) for column in columns)], dtype=np.int32)
        codes = np.concatenate([column.codes + offsets[index] for index, column in enumerate(columns)])
        return cls(codes, np.concatenate([column.names for column in columns])).merge_equal_names()

    def merge_equal_names(self) -> "NameColumn":
        """Return a column in which `names` has no duplicates."""
        new_codes, names = pd.factorize(self.names)
        return NameColumn(new_codes.astype(np.int32)[self.codes], names)

    def expand(self, rows: Any = slice(None)) -> NDArray[Any]:
        """Return the name of each of `rows`, as an object array."""
        return self.names[self.codes[rows]]

    def merge_spellings(self, groups: Codes) -> "NameColumn":
        """Replace the spellings of a name by the most frequent, unless two occur in one of `groups`."""
        keys = pd.factorize(np.array([normalize_spelling(name) for name in self.names], dtype=object))[0]
        if keys.max() + 1 == len(keys):
            return self
        order = np.argsort(-np.bincount(self.codes, minlength=len(keys)), kind="stable")
        preferred_codes = order[np.unique(keys[order], return_index=True)[1]][keys]
        is_clash = pd.Index(combine_codes(groups, keys[self.codes])).duplicated()
        is_distinct = np.isin(keys, keys[self.codes[is_clash]])
        return NameColumn(
            self.codes, np.where(is_distinct, self.names, self.names[preferred_codes])
        ).merge_equal_names()


def combine_codes(first: Codes, *others: Codes) -> Codes:
    """Number the distinct rows of the columns of codes `first` and `others`, by first appearance."""
    for codes in others or [np.zeros(1, np.intp)]:
        first = pd.factorize(first.astype(np.int64) * (int(codes.max()) + 1) + codes, size_hint=1024)[0]
    return first


def has_duplicate_pairs(groups: Codes, codes: Codes) -> bool:
    """Return whether a value of `codes` occurs twice in one of `groups`."""
    pairs = groups.astype(np.int64) * (int(codes.max()) + 1) + codes
    pairs.sort()
    return bool((pairs[1:] == pairs[:-1]).any())


def join_names(*columns: NDArray[Any]) -> NDArray[Any]:
    """Join the non-empty names in each row of `columns` with slashes. Equal rows share one string."""
    codes = combine_codes(*(pd.factorize(column)[0] for column in columns))
    first_rows = np.unique(codes, return_index=True)[1]
    rows = zip(*(column[first_rows] for column in columns), strict=True)
    return np.array(["/".join(filter(None, row)) for row in rows], dtype=object)[codes]


def build_spelling_error(kind: str, name: str, other_name: str) -> ValueError:
    """Build the error for `name` and `other_name`, which appear to be one `kind` of item."""
    return ValueError(
        f"the {kind} names '{name}' and '{other_name}' appear to be two spellings of one name. "
        "Correct one, or pass exact_names=True if they are distinct."
    )


def check_label_spellings(labels: NDArray[Any]) -> None:
    """Raise ValueError if two `labels` differ only in spelling, or the label of one view is a typo."""
    counts = Counter(labels.tolist())
    rare_labels = [label for label, count in counts.items() if count == 1]
    if len(rare_labels) <= min(MAX_TYPO_CHECKS, len(counts) / 2):
        for label, other_label in product(rare_labels, counts.keys() - rare_labels):
            if abs(len(label) - len(other_label)) <= 1 and is_typo(label, other_label):
                raise build_spelling_error("object", label, other_label)
    first_spellings: dict[str, str] = {}
    for label in counts:
        is_symbol = label.isalpha() and len(label) <= _MAX_CASE_SENSITIVE_LENGTH
        if not is_symbol and (first := first_spellings.setdefault(normalize_spelling(label), label)) != label:
            raise build_spelling_error("object", label, first)


def pool_points(
    points: NameColumn, groups: Codes, exact_names: bool, sorts_conflicts: bool = True
) -> NameColumn:
    """Return `points`, which each of `groups` lists in its own order, with names in their common order.

    If there is none, the order is natural if `sorts_conflicts`, and else that of first appearance.
    """
    if not exact_names:
        points = points.merge_spellings(groups)
        _check_point_typos(points, groups)
    default_order = argsort_naturally(points.names) if sorts_conflicts else np.arange(len(points.names))
    order = _find_common_order(points, groups, default_order)
    return NameColumn(np.argsort(order).astype(np.int32)[points.codes], points.names[order])


def pool_point_lists(
    point_lists: Sequence[Collection[str]], exact_names: bool, sorts_conflicts: bool = True
) -> NameColumn:
    """Return `pool_points` of the concatenated `point_lists`, each of which is a group."""
    names = np.array([name for points in point_lists for name in points], dtype=object)
    groups = np.repeat(np.arange(len(point_lists)), list(map(len, point_lists)))
    return pool_points(NameColumn.from_values(names), groups, exact_names, sorts_conflicts)


def check_split_views(keys: dict[str, NameColumn], view_indices: Codes, points: NameColumn) -> None:
    """Raise ValueError if a typo in one of `keys` has split a few rows from one of `view_indices`."""
    for role in keys.keys() & {"object", "view"}:
        column = keys[role]
        is_rare = np.bincount(column.codes) <= len(points.names) // 2
        if not 0 < is_rare.sum() <= MAX_TYPO_CHECKS:
            continue
        first_rows, row_counts = np.unique(view_indices, return_index=True, return_counts=True)[1:]
        other_codes = [keys[other_role].codes[first_rows] for other_role in keys.keys() - {role}]
        groups, names = combine_codes(np.zeros(len(first_rows), int), *other_codes), column.expand(first_rows)
        for view in np.flatnonzero(is_rare[column.codes[first_rows]]):
            spare_counts = len(points.names) - row_counts - row_counts[view]
            for other in np.flatnonzero((spare_counts >= 0) & (groups == groups[view]))[:MAX_TYPO_CHECKS]:
                is_completed = spare_counts[other] == 0 and row_counts[other] > row_counts[view]
                pair = names[view], names[other]
                if are_similar(*pair) or (is_completed and not are_siblings(*pair)):
                    codes = points.codes[np.isin(view_indices, (view, other))]
                    if len(set(codes)) == len(codes):
                        raise build_spelling_error(role, *pair)


def _check_point_typos(points: NameColumn, groups: Codes) -> None:
    """Raise ValueError if one of `groups` has a unique point in place of a similar one of all others."""
    counts, group_count = np.bincount(points.codes), int(groups.max()) + 1
    rare_rows = np.flatnonzero((counts == 1)[points.codes])
    if group_count > 2 and len(rare_rows) <= MAX_TYPO_CHECKS:
        for row in rare_rows:
            is_absent = counts == group_count - 1
            is_absent[points.codes[groups == groups[row]]] = False
            for absent_name in points.names[is_absent]:
                if are_similar(name := points.names[points.codes[row]], absent_name):
                    raise build_spelling_error("point", name, absent_name)


def _find_common_order(points: NameColumn, groups: Codes, default_order: Codes) -> Codes:
    """Return the order of `points.names` that agrees with all `groups`, or most, or else `default_order`."""
    codes, point_count = points.codes, len(points.names)
    if (groups[1:] < groups[:-1]).any():
        rows = np.argsort(groups, kind="stable")
        codes, groups = codes[rows], groups[rows]
    successions = (codes[:-1].astype(np.int64) * point_count + codes[1:])[groups[1:] == groups[:-1]]
    successions, counts = np.unique(successions, return_counts=True)
    is_frequent = counts > (groups[-1] + 1) / 2
    for selected in [
        successions,
        *([successions[is_frequent]] if is_frequent.sum() == point_count - 1 else []),
    ]:
        with suppress(CycleError):
            return _sort_topologically(np.divmod(selected, point_count), default_order)
    return default_order


def _sort_topologically(edges: tuple[Codes, Codes], default_order: Codes) -> Codes:
    """Return an order in which `edges[0]` precede `edges[1]`. Ties follow `default_order`."""
    ranks = np.argsort(default_order)
    sorter: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(range(len(ranks)), ()))
    for predecessor, successor in zip(ranks[edges[0]].tolist(), ranks[edges[1]].tolist(), strict=True):
        sorter.add(successor, predecessor)
    sorter.prepare()
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for rank in sorter.get_ready():
            heapq.heappush(ready, rank)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return default_order[order]
