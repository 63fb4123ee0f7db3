"""Random parametric structural descriptions, and maximum-likelihood matching of an observation to one."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr

from bayesview import validation
from bayesview.backend.types import FloatArray
from bayesview.data.settings import check_name
from bayesview.structure.descriptions import Description, Relations
from bayesview.structure.distributions import Categorical, Normal, compute_information, validate_probabilities
from bayesview.structure.search import RelationCosts, find_min_cost_assignment, get_target_tuples


class LikeliestMatch(NamedTuple):
    """The mapping of highest probability that a search found.

    Attributes
    ----------
    mapping : dict
        From model parts to observed parts, omitting those that map to null.
    information : float
        -log P(observation, mapping) in nats. It is infinite if no mapping is possible.
    size : int
        Number of matched parts and tuples.
    proven : bool
        Whether the mapping is optimal. False if the search exhausted its `budget`.
    bound : float
        A lower bound on the information of any mapping.
    """

    mapping: dict[Hashable, Hashable]
    information: float
    size: int
    proven: bool
    bound: float

    @property
    def dissimilarity(self) -> float:
        """The information per matched part or tuple."""
        return self.information / self.size if self.size else np.inf


class RandomDescription(Description):
    """A distribution over parametric descriptions, after Boyer and Kak (1988).

    The presence and the values of all parts and tuples are independent. An observed part or tuple that
    the model did not generate is "extra": its information is the mean entropy of the values of its kind,
    plus `surprise`.

    Parameters
    ----------
    parts, relations
        As in `Description`.
    attributes, parameters : mapping of Normal or Categorical, optional
        Distributions with one row per part, or per tuple of the named relation.
    presence : float or array_like of shape (parts,)
        Probability that each part is present.
    tuple_presence : float, array_like or mapping
        Probability that a tuple is present given that its parts are, for all relations or by relation.
    surprise : float
        Penalty for each extra part or tuple, in nats.

    Examples
    --------
    >>> from bayesview.structure import Description, RandomDescription
    >>> model = RandomDescription("ab", {"on": ["ab"]}, presence=0.9)
    >>> best = model.likeliest(Description("xy", {"on": ["yx"]}))
    >>> best.mapping, best.proven
    ({'a': 'y', 'b': 'x'}, True)
    """

    def __init__(
        self,
        parts: int | Iterable[Hashable],
        relations: Relations | None = None,
        *,
        attributes: Mapping[str, Normal | Categorical] | None = None,
        parameters: Mapping[str, Normal | Categorical] | None = None,
        presence: ArrayLike = 1.0,
        tuple_presence: ArrayLike | Mapping[str, ArrayLike] = 1.0,
        surprise: float = 3.0,
    ) -> None:
        super().__init__(parts, relations, attributes=attributes, parameters=parameters)
        if not isinstance(tuple_presence, Mapping):
            tuple_presence = dict.fromkeys(self.tuples, tuple_presence)
        for name in tuple_presence:
            check_name(name, self.tuples, "relation")
        self.presence = validate_probabilities(presence, "presence", len(self))
        self.tuple_presence = {
            name: validate_probabilities(
                tuple_presence.get(name, 1), f"tuple_presence[{name!r}]", len(tuples)
            )
            for name, tuples in self.tuples.items()
        }
        self.surprise = validation.validate_positive(surprise, "surprise", allow_zero=True)

    def compute_information(self, observation: Description, mapping: Mapping[Hashable, Hashable]) -> float:
        """Return -log of `outcome_probability(observation, mapping)`, in nats."""
        assignment = self.encode_mapping(observation, mapping)
        constant, unary_costs, relations = self._build_costs(observation)
        tuple_cost = sum(relation.compute_costs(assignment, len(observation)).sum() for relation in relations)
        return float(constant + unary_costs[np.arange(len(self)), assignment].sum() + tuple_cost)

    def outcome_probability(self, observation: Description, mapping: Mapping[Hashable, Hashable]) -> float:
        """Compute the joint probability of an observation and a mapping.

        Parameters
        ----------
        observation : Description
            The observed parts and tuples.
        mapping : mapping
            One-to-one, from model parts to observed parts. Omitted model parts are absent.

        Returns
        -------
        float
            The probability. It sums to 1 over the outcomes without extra parts or tuples.
        """
        return float(np.exp(-self.compute_information(observation, mapping)))

    def entropy(self) -> float:
        """Compute the expected information of an outcome.

        Returns
        -------
        float
            The entropy in nats.
        """
        total = _compute_joint_entropy(self.presence, self._compute_value_entropies()).sum()
        for name, tuples in self.tuples.items():
            parts = np.sort(tuples)
            # The probability that all the distinct parts of each tuple are present.
            parts_presence = np.where(np.diff(parts, prepend=-1), self.presence[parts], 1).prod(1)
            entropies = _compute_joint_entropy(self.tuple_presence[name], self._compute_value_entropies(name))
            total += parts_presence @ entropies
        return float(total)

    def compute_extra_information(self, relation: str | None = None) -> float:
        """Return the information of an extra tuple of `relation`, or of an extra part if it is None."""
        is_known = relation is None or relation in self.tuples
        entropies = self._compute_value_entropies(relation) if is_known else np.zeros(0)
        return float(entropies.sum() / max(len(entropies), 1) + self.surprise)

    def likeliest(self, observation: Description, *, budget: int | None = None) -> LikeliestMatch:
        """Find the mapping of minimum information by branch and bound.

        Parameters
        ----------
        observation : Description
            The observed parts and tuples.
        budget : int, optional
            Maximum number of search nodes. The default is 20,000 for up to 10 parts per description, and
            decreases to 30 for 30 parts, where optimality is rarely provable.

        Returns
        -------
        LikeliestMatch
            The `mapping`, its `information`, a lower `bound`, and whether it is `proven` optimal.
        """
        if budget is None:
            budget = int(np.clip(2e10 / (len(self) * len(observation) + 1e-9) ** 3, 30, 20_000))
        constant, unary_costs, relations = self._build_costs(observation)
        assignment, cost, lower_bound, proven = find_min_cost_assignment(unary_costs, relations, budget)
        if assignment is None:
            return LikeliestMatch({}, np.inf, 0, proven, constant + lower_bound)
        mapping = self.decode_assignment(observation, assignment)
        tuple_count = sum(int((relation.map_tuples(assignment) >= 0).sum()) for relation in relations)
        return LikeliestMatch(
            mapping, constant + cost, len(mapping) + tuple_count, proven, float(constant + lower_bound)
        )

    def _build_costs(self, observation: Description) -> tuple[float, FloatArray, list[RelationCosts]]:
        """Return the information if all of `observation` is extra, and the unary and relation increments."""
        if not isinstance(observation, Description) or isinstance(observation, RandomDescription):
            raise ValueError(f"observation must be a Description, not a {type(observation).__name__}.")
        target_tuples = get_target_tuples(self, observation)
        extra_part_cost = self.compute_extra_information()
        unary_costs = np.empty((len(self), len(observation) + 1))
        unary_costs[:, :-1] = compute_information(self.presence)[:, None] - extra_part_cost
        unary_costs[:, -1] = compute_information(1 - self.presence)
        for name, distribution in self.attributes.items():
            unary_costs[:, :-1] += distribution.compute_information(observation.get_attribute(name))
        relations = []
        for name, tuples in self.tuples.items():
            presence, matched_costs = (
                self.tuple_presence[name],
                np.zeros((len(tuples), len(target_tuples[name]))),
            )
            if name in self.parameters and matched_costs.size:
                matched_costs = self.parameters[name].compute_information(observation.get_parameter(name))
            matched_costs += compute_information(presence)[:, None] - self.compute_extra_information(name)
            relations.append(
                RelationCosts(tuples, target_tuples[name], matched_costs, compute_information(1 - presence))
            )
        extra_tuples_cost = sum(
            len(tuples) * self.compute_extra_information(name) for name, tuples in observation.tuples.items()
        )
        return extra_tuples_cost + len(observation) * extra_part_cost, unary_costs, relations

    def _compute_value_entropies(self, relation: str | None = None) -> FloatArray:
        """Return the entropy of the values of each tuple in `relation`, or of each part if it is None."""
        if relation is None:
            return sum((values.entropy() for values in self.attributes.values()), np.zeros(len(self)))
        if relation in self.parameters:
            return self.parameters[relation].entropy()
        return np.zeros(len(self.tuples[relation]))

    def _validate_values(
        self, values: object, row_count: int, name: str, row_kind: str
    ) -> Normal | Categorical:
        if not isinstance(values, Normal | Categorical):
            raise ValueError(f"{name} must be a Normal or Categorical, not a {type(values).__name__}.")
        if len(values) != row_count:
            raise ValueError(
                f"{name} needs a row for each of {row_count} {row_kind}, not {len(values)} rows."
            )
        return values


def _compute_joint_entropy(presence: FloatArray, value_entropies: FloatArray) -> FloatArray:
    """Return the entropy of Bernoulli(`presence`) flags and of values that exist only where those are set."""
    return entr(presence) + entr(1 - presence) + presence * value_entropies
