"""Exact matches between structural descriptions, by backtracking with arc consistency."""

from collections.abc import Hashable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from bayesview import validation
from bayesview.backend.types import BoolArray, IndexArray
from bayesview.data.settings import check_name
from bayesview.structure.descriptions import Description, match_values

MATCH_KINDS = ("homomorphism", "monomorphism", "isomorphism")
MAX_PAIRS = 10**7  # Pairs of parts plus pairs of tuples, with one member from each description.


class ExactMatches(NamedTuple):
    """The result of `exact_matches`.

    Attributes
    ----------
    mappings : list of dict
        Each maps the part names of the first description to those of the second.
    proven : bool
        False if the search exhausted its `budget`, so that more mappings may exist.
    """

    mappings: list[dict[Hashable, Hashable]]
    proven: bool


class _Constraint(NamedTuple):
    """The pairs of tuples of one relation that can still correspond."""

    tuple_count: int  # In the first description.
    tuple_indices: IndexArray  # (pairs,): each pair's tuple in the first description, sorted
    domain_indices: IndexArray  # (pairs, arity): the flat indices into the domains that each pair requires


def exact_matches(
    first: Description,
    second: Description,
    kind: str = "monomorphism",
    *,
    most: int | None = 1,
    budget: int = 100_000,
) -> ExactMatches:
    """Find structure-preserving mappings from the parts of `first` to those of `second`.

    Parameters
    ----------
    first, second : Description
        The domain and the codomain.
    kind : {"homomorphism", "monomorphism", "isomorphism"}
        A homomorphism preserves every attribute, tuple and parameter of `first`. A monomorphism is also
        one-to-one. An isomorphism also has an inverse that preserves every tuple.
    most : int or None
        Maximum number of mappings. None finds all.
    budget : int
        Maximum number of search nodes.

    Returns
    -------
    ExactMatches
        The `mappings`, and whether the result is `proven`.

    Examples
    --------
    >>> from bayesview.structure import Description, exact_matches
    >>> edge, path = Description("ab", {"next": ["ab"]}), Description("xyz", {"next": ["xy", "yz"]})
    >>> exact_matches(edge, path, most=None).mappings
    [{'a': 'x', 'b': 'y'}, {'a': 'y', 'b': 'z'}]
    """
    check_name(kind, MATCH_KINDS, "kind of match")
    max_mappings = None if most is None else validation.validate_count(most, "most")
    budget = validation.validate_count(budget, "budget")
    if (problem := _build_constraints(first, second, kind)) is None:
        return ExactMatches([], True)
    mappings: list[dict[Hashable, Hashable]] = []
    stack: list[tuple[BoolArray, list[_Constraint], tuple[int, int] | None]] = [(*problem, None)]
    while stack and len(mappings) != max_mappings and budget:
        (domains, constraints, choice), budget = stack.pop(), budget - 1
        domains = domains.copy()
        if choice:
            domains[choice[0]] = np.arange(len(second)) == choice[1]
        if (remaining := _propagate_constraints(domains, constraints, kind != "homomorphism")) is None:
            continue
        if ((domain_sizes := domains.sum(1)) == 1).all():
            mappings.append(first.decode_assignment(second, np.nonzero(domains)[1]))
        else:
            part = int(np.where(domain_sizes > 1, domain_sizes, np.inf).argmin())
            stack += [(domains, remaining, (part, value)) for value in np.flatnonzero(domains[part])[::-1]]
    return ExactMatches(mappings, not stack or len(mappings) == max_mappings)


def match_repeated_parts(first: IndexArray, second: IndexArray, injective: bool = True) -> BoolArray:
    """Return whether each tuple of `first` can map to each of `second`, given where they repeat a part."""
    compatible = np.ones((len(first), len(second)), bool)
    for i, j in combinations(range(first.shape[1]), 2):
        first_repeats, second_repeats = (first[:, i] == first[:, j])[:, None], second[:, i] == second[:, j]
        compatible &= first_repeats == second_repeats if injective else first_repeats <= second_repeats
    return compatible


def _build_constraints(
    first: Description, second: Description, kind: str
) -> tuple[BoolArray, list[_Constraint]] | None:
    """Return the domains (first parts, second parts) and constraints, or None if sizes preclude `kind`."""
    targets = {name: second.get_compatible_tuples(name, tuples) for name, tuples in first.tuples.items()}
    pair_count = len(first) * len(second) + sum(
        len(first.tuples[name]) * len(targets[name]) for name in targets
    )
    validation.check_limit(
        pair_count, MAX_PAIRS, "pairs of parts and of tuples", "Match smaller descriptions."
    )
    domains = np.ones((len(first), len(second)), bool)
    for name, values in first.attributes.items():
        domains &= match_values(values, second.get_attribute(name))
    # With equal numbers of parts and of tuples, a monomorphism is an isomorphism.
    if kind == "isomorphism" and (len(first) != len(second) or _count_tuples(first) != _count_tuples(second)):
        return None
    if kind == "monomorphism" and len(first) > len(second):
        return None
    injective, constraints = kind != "homomorphism", []
    for name, tuples in first.tuples.items():
        if not len(tuples):
            continue
        if injective:
            required = _count_degrees(tuples, len(first))[:, None]
            available = _count_degrees(targets[name], len(second))
            domains &= (required == available if kind == "isomorphism" else required <= available).all(-1)
        compatible = match_repeated_parts(tuples, targets[name], injective)
        if name in first.parameters and len(targets[name]):
            compatible &= match_values(first.parameters[name], second.get_parameter(name))
        rows, columns = np.nonzero(compatible)
        constraints.append(
            _Constraint(len(tuples), rows, tuples[rows] * len(second) + targets[name][columns])
        )
    return domains, constraints


def _propagate_constraints(
    domains: BoolArray, constraints: list[_Constraint], injective: bool
) -> list[_Constraint] | None:
    """Make `domains` arc consistent in place. Return the reduced `constraints`, or None if infeasible."""
    previous_size = -1
    while previous_size != (previous_size := domains.sum()):
        if injective:
            assigned = domains & (domains.sum(1) == 1)[:, None]
            domains &= assigned.sum(0) == assigned
        revised = [_revise_constraint(domains, constraint) for constraint in constraints]
        constraints = [constraint for constraint in revised if constraint is not None]
        if not domains.any(1).all() or len(constraints) < len(revised):
            return None
    return None if injective and domains.any(0).sum() < len(domains) else constraints


def _revise_constraint(domains: BoolArray, constraint: _Constraint) -> _Constraint | None:
    """Remove unsupported values from `domains` in place. Return None if a tuple has no candidate left."""
    is_feasible = domains.ravel()[constraint.domain_indices].all(1)
    tuple_indices, domain_indices = (
        constraint.tuple_indices[is_feasible],
        constraint.domain_indices[is_feasible],
    )
    group_starts = np.flatnonzero(np.diff(tuple_indices, prepend=-1))
    if len(group_starts) < constraint.tuple_count:
        return None
    value_count = domains.shape[1]
    for column in domain_indices.T:
        support = np.zeros((constraint.tuple_count, value_count), bool)
        support[tuple_indices, column % value_count] = True
        np.logical_and.at(domains, column[group_starts] // value_count, support)
    return _Constraint(constraint.tuple_count, tuple_indices, domain_indices)


def _count_tuples(description: Description) -> dict[str, int]:
    return {name: len(tuples) for name, tuples in description.tuples.items() if len(tuples)}


def _count_degrees(tuples: IndexArray, part_count: int) -> IndexArray:
    """Return how often each part occurs at each position of `tuples`: (part_count, arity)."""
    return np.stack([np.bincount(column, minlength=part_count) for column in tuples.T], 1)
