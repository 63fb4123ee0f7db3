"""Shapiro and Haralick's inexact matching: parts and tuples of a weighted prototype may be unmatched."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayesview import validation
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.data.settings import check_name
from bayesview.structure.descriptions import Description, match_values
from bayesview.structure.search import RelationCosts, find_min_cost_assignment, get_target_tuples


class InexactMatch(NamedTuple):
    """The result of `inexact_match`.

    Attributes
    ----------
    mapping : dict or None
        From prototype parts to candidate parts, omitting the unmatched ones. None if no match was found.
    missing : float
        Total weight of the unmatched parts.
    violated : dict
        For each relation, the total weight of its unmatched tuples.
    proven : bool
        False if the search exhausted its `budget`.
    """

    mapping: dict[Hashable, Hashable] | None
    missing: float
    violated: dict[str, float]
    proven: bool


def inexact_match(
    prototype: Description,
    candidate: Description,
    *,
    part_weights: ArrayLike | None = None,
    tuple_weights: Mapping[str, ArrayLike] | None = None,
    tolerances: Mapping[str, float] | None = None,
    missing: float = 0,
    violated: float | Mapping[str, float] = 0,
    budget: int = 20_000,
) -> InexactMatch:
    """Find the one-to-one mapping of minimum unmatched weight, after Shapiro and Haralick (1981).

    Parameters
    ----------
    prototype, candidate : Description
        The domain and the codomain.
    part_weights : array_like of shape (parts,), optional
        Weights of the prototype's parts. The default is uniform, summing to 1.
    tuple_weights : mapping, optional
        For each relation, the weights of its tuples. The default is uniform, summing to 1.
    tolerances : mapping, optional
        For an attribute or parameter, the maximum Euclidean distance between matched values. Without
        one, the values must be equal.
    missing : float
        Maximum total weight of the unmatched parts.
    violated : float or mapping
        Maximum total weight of each relation's unmatched tuples, which include those of unmatched parts.
    budget : int
        Maximum number of search nodes.

    Returns
    -------
    InexactMatch
        The `mapping`, the unmatched weights, and whether the result is `proven`.

    Examples
    --------
    >>> from bayesview.structure import Description, inexact_match
    >>> path = Description("abc", {"on": ["ab"], "under": ["cb"]})
    >>> inexact_match(path, Description("xy", {"on": ["xy"]}), missing=0.4, violated={"under": 1}).mapping
    {'a': 'x', 'b': 'y'}
    """
    tuple_weights, tolerances, null_index = tuple_weights or {}, tolerances or {}, len(candidate)
    for name in (*tuple_weights, *(violated if isinstance(violated, Mapping) else ())):
        check_name(name, prototype.tuples, "relation")
    for name, tolerance in tolerances.items():
        check_name(name, [*prototype.attributes, *prototype.parameters], "attribute or parameter")
        validation.validate_positive(tolerance, f"tolerances[{name!r}]", allow_zero=True)
    target_tuples = get_target_tuples(prototype, candidate)
    unary_costs = np.zeros((len(prototype), null_index + 1))
    unary_costs[:, null_index] = _resolve_weights(part_weights, len(prototype), "part_weights")
    for name, values in prototype.attributes.items():
        compatible = match_values(values, candidate.get_attribute(name), tolerances.get(name, 0))
        unary_costs[:, :null_index][~compatible] = np.inf

    # The objective omits the constant total weight: a matched tuple costs minus its weight.
    relations, total_weights = [], []
    limits = [validation.validate_positive(missing, "missing", allow_zero=True)]
    for name, tuples in prototype.tuples.items():
        weights = _resolve_weights(tuple_weights.get(name), len(tuples), f"tuple_weights[{name!r}]")
        compatible = np.ones((len(tuples), len(target_tuples[name])), bool)
        if name in prototype.parameters and compatible.size:
            compatible = match_values(
                prototype.parameters[name], candidate.get_parameter(name), tolerances.get(name, 0)
            )
        matched_costs = -weights[:, None] * compatible
        relations.append(RelationCosts(tuples, target_tuples[name], matched_costs, np.zeros(len(tuples))))
        total_weights.append(weights.sum())
        limit = violated.get(name, 0) if isinstance(violated, Mapping) else violated
        limits.append(validation.validate_positive(limit, "violated", allow_zero=True))
    rounding_margin = 1e-8 * (unary_costs[:, null_index].sum() + sum(total_weights)) + 1e-9

    def compute_losses(assignment: IndexArray) -> FloatArray:
        """Return the weight that `assignment` leaves unmatched: of the parts, then of each relation."""
        tuple_losses = [
            total + relation.compute_costs(assignment, null_index).sum()
            for total, relation in zip(total_weights, relations, strict=True)
        ]
        return np.maximum([unary_costs[assignment == null_index, null_index].sum(), *tuple_losses], 0)

    def is_feasible(assignment: IndexArray) -> bool:
        return bool((compute_losses(assignment) - rounding_margin <= limits).all())

    unary_costs[unary_costs[:, null_index] > missing + rounding_margin, null_index] = np.inf
    upper_bound = sum(limits) - sum(total_weights) + rounding_margin * len(limits)
    result = find_min_cost_assignment(unary_costs, relations, budget, upper_bound, is_feasible)
    if result.assignment is None:
        return InexactMatch(None, np.nan, {}, result.proven)
    part_loss, *tuple_losses = compute_losses(result.assignment).round(12).tolist()
    mapping = prototype.decode_assignment(candidate, result.assignment)
    return InexactMatch(
        mapping, part_loss, dict(zip(prototype.tuples, tuple_losses, strict=True)), result.proven
    )


def _resolve_weights(values: ArrayLike | None, count: int, name: str) -> FloatArray:
    """Validate `values` as `count` weights. None gives uniform weights that sum to 1."""
    weights = np.ones(count) / max(count, 1) if values is None else validation.validate_numbers(values, name)
    if weights.shape != (count,) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"{name} must be {count} finite numbers >= 0, not {weights}.")
    return weights
