"""Branch and bound for the minimum-cost partial one-to-one assignment of parts to target parts.

An assignment is an array with one target index per part. With m targets, the index m is null, and any
number of parts may share it. In a partial assignment, -1 marks an unassigned part.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from bayesview import validation
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.structure.descriptions import Description
from bayesview.structure.exact import match_repeated_parts

MAX_PAIRS = 2 * 10**7  # Bounds the pairs of tuples, and the square of the number of pairs of parts.
_MAX_STARTS, _MAX_ITERATIONS = 24, 8  # Of the local search that supplies the first incumbent.
_LARGE_COST = 1e9  # Replaces infinite costs in the local search.


class RelationCosts(NamedTuple):
    """The costs of one relation. A tuple with a part assigned to null costs 0."""

    tuples: IndexArray  # (tuples, arity)
    target_tuples: IndexArray  # (target tuples, arity)
    matched_costs: FloatArray  # (tuples, target tuples): if the tuple maps to that target tuple
    unmatched_costs: FloatArray  # (tuples,): if it maps to none of them

    def map_tuples(self, assignment: IndexArray) -> IndexArray:
        """Return the index of the target tuple to which `assignment` maps each tuple, or -1."""
        indices = {row: index for index, row in enumerate(map(tuple, self.target_tuples.tolist()))}
        return np.array([indices.get(tuple(row), -1) for row in assignment[self.tuples].tolist()], int)

    def compute_costs(self, assignment: IndexArray, null_index: int) -> FloatArray:
        """Return the cost of each tuple under `assignment`."""
        targets = self.map_tuples(assignment)
        costs = np.where((assignment[self.tuples] < null_index).all(1), self.unmatched_costs, 0.0)
        costs[targets >= 0] = self.matched_costs[targets >= 0, targets[targets >= 0]]
        return costs


class SearchResult(NamedTuple):
    """The result of `find_min_cost_assignment`."""

    assignment: IndexArray | None  # None if no feasible assignment was found.
    cost: float
    lower_bound: float
    proven: bool  # False if the search exhausted its budget.


class _SearchNode(NamedTuple):
    """A parent's state, and the `choice` that extends it."""

    lower_bound: float
    assignment: IndexArray  # (parts,), partial
    cost: float  # Of the assigned parts.
    conditional_costs: FloatArray  # (parts, targets + 1): unary costs plus pair costs with assigned parts
    choice: tuple[int, int] | None  # (part, target). None at the root.


def get_target_tuples(source: Description, target: Description) -> dict[str, IndexArray]:
    """Return the tuples of `target` for each relation of `source`. Raise if the cost tables are too large."""
    targets = {name: target.get_compatible_tuples(name, tuples) for name, tuples in source.tuples.items()}
    tuple_pair_count = sum(len(tuples) * len(targets[name]) for name, tuples in source.tuples.items())
    remedy = "Use fewer parts, or sparser relations."
    validation.check_limit(len(source) * (len(target) + 1), int(MAX_PAIRS**0.5), "pairs of parts", remedy)
    validation.check_limit(tuple_pair_count, MAX_PAIRS, "pairs of tuples", remedy)
    return targets


def find_min_cost_assignment(
    unary_costs: FloatArray,
    relations: list[RelationCosts],
    budget: int,
    upper_bound: float = np.inf,
    is_feasible: Callable[[IndexArray], bool] = lambda assignment: True,
) -> SearchResult:
    """Find the assignment of minimum cost below `upper_bound` that satisfies `is_feasible`.

    `unary_costs` has shape (parts, targets + 1). The depth-first search expands at most `budget` nodes.
    """
    budget, tables = validation.validate_count(budget, "budget"), _CostTables(unary_costs, relations)
    incumbent: IndexArray | None = None

    def update_incumbent(assignment: IndexArray) -> None:
        nonlocal incumbent, upper_bound
        if (cost := tables.compute_total_cost(assignment)) < upper_bound and is_feasible(assignment):
            incumbent, upper_bound = assignment, cost

    def can_prune(bound: float) -> bool:
        return bound >= (upper_bound - 1e-10 * (1 + abs(upper_bound)) if upper_bound < np.inf else np.inf)

    stack = [_SearchNode(-np.inf, np.full(len(unary_costs), -1), 0.0, tables.unary_costs, None)]
    while stack:
        if can_prune(stack[-1].lower_bound):
            stack.pop()
            continue
        if not budget:
            break
        (inherited_bound, assignment, cost, conditional_costs, choice), budget = stack.pop(), budget - 1
        if choice:
            assignment, cost = assignment.copy(), cost + conditional_costs[choice]
            conditional_costs = conditional_costs + tables.pair_costs[choice]
            assignment[choice[0]] = choice[1]
        unassigned = np.flatnonzero(assignment < 0)
        constant, relaxed_costs = tables.build_relaxation(assignment, unassigned, conditional_costs)
        relaxed_solution, relaxed_minimum = _solve_linear_assignment(relaxed_costs)
        if can_prune(bound := max(cost + constant + relaxed_minimum, inherited_bound)):
            continue
        completed = assignment.copy()
        completed[unassigned] = relaxed_solution
        update_incumbent(completed)
        if choice is None and not can_prune(bound):
            for candidate in tables.run_local_search(relaxed_costs):
                update_incumbent(candidate)
        if len(unassigned) and not can_prune(bound):
            # Bound each child with every other part at its row minimum. Branch on the part with the fewest
            # unpruned children, and push the relaxation's own choice last so that it is expanded first.
            row_minima = relaxed_costs.min(1, keepdims=True)
            bounds = np.maximum(cost + constant + row_minima.sum() + relaxed_costs - row_minima, bound)
            regrets = np.sort(relaxed_costs - row_minima)[:, :2].sum(1)
            row = np.lexsort((-regrets, (bounds < upper_bound).sum(1)))[0]
            targets = sorted(
                range(tables.null_index + 1),
                key=lambda target: (target == relaxed_solution[row], -relaxed_costs[row, target]),
            )
            stack += [
                _SearchNode(
                    bounds[row, target], assignment, cost, conditional_costs, (unassigned[row], target)
                )
                for target in targets
            ]
    cost = np.inf if incumbent is None else upper_bound
    return SearchResult(incumbent, cost, min([cost, *(node.lower_bound for node in stack)]), not stack)


def _solve_linear_assignment(costs: FloatArray) -> tuple[IndexArray, float]:
    """Return the optimal assignment and its cost for `costs` (parts, targets + 1), with a shared null."""
    part_count, null_index = len(costs), costs.shape[1] - 1
    try:
        columns = linear_sum_assignment(costs[:, np.minimum(np.arange(null_index + part_count), null_index)])[
            1
        ]
    except ValueError:  # Every assignment has infinite cost.
        return np.full(part_count, null_index), np.inf
    assignment = np.minimum(columns, null_index)
    return assignment, costs[np.arange(part_count), assignment].sum()


class _CostTables:
    """Dense unary and pairwise costs, and the relations of arity above 2 in sparse form."""

    def __init__(self, unary_costs: FloatArray, relations: list[RelationCosts]) -> None:
        part_count, column_count = unary_costs.shape
        self.null_index, self.parts = column_count - 1, np.arange(part_count)
        self.unary_costs = unary_costs.astype(float)
        # Each relation, with the row index, column index and cost of its compatible pairs of tuples.
        self.higher_order: list[tuple[RelationCosts, IndexArray, IndexArray, FloatArray]] = []
        directed = np.zeros((part_count, part_count, column_count, column_count))
        for relation in relations:
            tuples, target_tuples, matched_costs, unmatched_costs = relation
            if not len(tuples):
                continue
            if (arity := tuples.shape[1]) > 2:
                rows, columns = np.nonzero(match_repeated_parts(tuples, target_tuples))
                self.higher_order.append((relation, rows, columns, matched_costs[rows, columns]))
                continue
            table = np.zeros((len(tuples), column_count, column_count))
            table[:, :-1, :-1] = unmatched_costs[:, None, None]
            table[:, target_tuples[:, 0], target_tuples[:, arity - 1]] = matched_costs
            directed[tuples[:, 0], tuples[:, arity - 1]] += table
        self.unary_costs += np.einsum("iiaa->ia", directed)
        directed, targets = directed.transpose(0, 2, 1, 3), np.arange(column_count)
        # Symmetric, with axes (part, target, part, target).
        self.pair_costs = np.add(directed, directed.transpose(2, 3, 0, 1), order="C")
        self.pair_costs[:, targets, :, targets] = self.pair_costs[self.parts, :, self.parts] = 0
        # The Gilmore-Lawler bound charges each part of a pair half the pair's minimum cost.
        self.pair_lower_bounds = self.pair_costs.min(1).transpose(1, 2, 0) / 2

    def compute_total_cost(self, assignment: IndexArray) -> float:
        """Return the cost of a complete `assignment`."""
        pair_cost = (
            self.pair_costs[self.parts[:, None], assignment[:, None], self.parts, assignment].sum() / 2
        )
        higher_order_cost = sum(
            relation.compute_costs(assignment, self.null_index).sum() for relation, *_ in self.higher_order
        )
        return float(self.unary_costs[self.parts, assignment].sum() + pair_cost + higher_order_cost)

    def build_relaxation(
        self, assignment: IndexArray, unassigned: IndexArray, conditional_costs: FloatArray
    ) -> tuple[float, FloatArray]:
        """Return a constant and linear costs of the `unassigned` parts that bound completing `assignment`."""
        costs = conditional_costs[unassigned] + self.pair_lower_bounds[
            unassigned[:, None], :, unassigned
        ].sum(1)
        constant, is_used = 0.0, np.zeros(self.null_index + 1, bool)
        is_used[assignment[(assignment >= 0) & (assignment < self.null_index)]] = True
        costs[:, is_used] = np.inf
        for relation, rows, columns, matched_costs in self.higher_order:
            mapped, unmatched_costs = assignment[relation.tuples], relation.unmatched_costs
            current, required = mapped[rows], relation.target_tuples[columns]
            is_consistent = np.where(current < 0, ~is_used[required], current == required).all(1)
            rows, required = rows[is_consistent], required[is_consistent]
            # Charge each tuple to its first unassigned part. The cost is exact if that is the only one.
            positions = (mapped < 0).argmax(1)
            charged_parts = relation.tuples[np.arange(len(mapped)), positions]
            is_inexact = ((mapped < 0) & (relation.tuples != charged_parts[:, None])).any(1)
            table = np.repeat(unmatched_costs[:, None], self.null_index + 1, 1)
            cells = rows, required[np.arange(len(rows)), positions[rows]]
            table[cells] = np.inf
            np.minimum.at(table, cells, matched_costs[is_consistent])
            table[is_inexact] = np.minimum(
                table[is_inexact], np.minimum(unmatched_costs[is_inexact], 0)[:, None]
            )
            table[:, -1], table[(mapped == self.null_index).any(1)] = 0, 0
            is_complete = (mapped >= 0).all(1)
            constant += table[is_complete, mapped[is_complete, 0]].sum()
            np.add.at(costs, np.searchsorted(unassigned, charged_parts[~is_complete]), table[~is_complete])
        return constant, costs

    def run_local_search(self, relaxed_costs: FloatArray) -> Iterator[IndexArray]:
        """Yield heuristic assignments: fix a pair of low `relaxed_costs`, then iterate linear assignments."""
        regrets, visited = relaxed_costs[:, :-1] - relaxed_costs.min(1, keepdims=True), set()
        for flat_index in np.argsort(regrets, None)[: min(_MAX_STARTS, len(self.parts))].tolist():
            part, target = divmod(flat_index, self.null_index)
            linearized_costs = self.pair_costs[part, target] * (len(self.parts) - 1)
            linearized_costs[part, target] = -_LARGE_COST
            for _ in range(_MAX_ITERATIONS):
                costs = np.minimum(self.unary_costs + linearized_costs, _LARGE_COST)
                assignment = _solve_linear_assignment(costs)[0]
                if assignment.tobytes() in visited:
                    break
                visited.add(assignment.tobytes())
                yield assignment
                linearized_costs = self.pair_costs[self.parts, assignment].sum(0)
