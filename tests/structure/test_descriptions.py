"""Exact, inexact and random descriptions, against enumeration and NetworkX."""

from itertools import chain, combinations, permutations, product

import numpy as np
import pytest
from networkx import gnp_random_graph, random_regular_graph
from networkx.algorithms.isomorphism import DiGraphMatcher
from scipy.stats import norm

from bayesview.structure import (
    Categorical,
    Description,
    Normal,
    RandomDescription,
    exact_matches,
    inexact_match,
    learn_description,
)

ARITIES = {"marked": 1, "on": 2, "between": 3}
PAIR = Description("ab", {"on": ["ab"]})


def sample_relations(rng, part_count, density):
    return {
        name: [row for row in product(range(part_count), repeat=arity) if rng.random() < density / arity]
        for name, arity in ARITIES.items()
    }


def sample_description(rng, part_count, density, category_count=2):
    relations = sample_relations(rng, part_count, density)
    return Description(
        part_count,
        relations,
        attributes={
            "kind": rng.integers(category_count, size=part_count),
            "size": rng.normal(size=part_count),
        },
        parameters={"between": rng.integers(category_count, size=len(relations["between"]))},
    )


def describe_graph(graph):
    return Description(graph.nodes, {"edge": graph.to_directed().edges})


def enumerate_partial_mappings(source_count, target_count):
    for size in range(min(source_count, target_count) + 1):
        for sources in combinations(range(source_count), size):
            for targets in permutations(range(target_count), size):
                yield dict(zip(sources, targets, strict=True))


def enumerate_subsets(items):
    return chain.from_iterable(combinations(items, size) for size in range(len(items) + 1))


def freeze_mappings(mappings):
    return {frozenset(mapping.items()) for mapping in mappings}


def invert_mapping(mapping):
    return {target: source for source, target in mapping.items()}


def preserves_tuples(source, target, mapping):
    return all(
        tuple(mapping[part] for part in row) in target.relations[name]
        for name, rows in source.relations.items()
        for row in rows
    )


def compute_reference_information(model, observation, mapping):
    """Return -log P(`observation`, `mapping`) under `model`, by a loop over its parts and tuples."""
    total = (len(observation) - len(mapping)) * model.compute_extra_information()
    for part, presence in enumerate(model.presence):
        probability = presence if part in mapping else 1 - presence
        if part in mapping:
            kind, size = (observation.attributes[name][mapping[part]] for name in ("kind", "size"))
            probability *= model.attributes["kind"].probabilities[part, kind]
            probability *= np.exp(-((size - model.attributes["size"].mean[part]) ** 2) / 2) / np.sqrt(
                2 * np.pi
            )
        total += -np.log(probability) if probability else np.inf
    for name, rows in model.relations.items():
        observed_rows, extra_information = observation.relations[name], model.compute_extra_information(name)
        total += len(observed_rows) * extra_information
        for index, (row, presence) in enumerate(zip(rows, model.tuple_presence[name], strict=True)):
            if (mapped_row := tuple(map(mapping.get, row))) in observed_rows:
                total -= np.log(presence) + extra_information
                if name in model.parameters:
                    value = observation.parameters[name][observed_rows.index(mapped_row)]
                    total -= np.log(model.parameters[name].probabilities[index, value])
            elif None not in mapped_row:
                total -= np.log(1 - presence)
    return total


def test_exact_matches_agree_with_enumeration(rng):
    counts = dict.fromkeys(["homomorphism", "monomorphism", "isomorphism"], 0)
    for trial in range(90):
        source_count, target_count = rng.integers(1, 5, 2)
        kinds = rng.integers(2, size=8) * (trial % 2)
        first, second = (
            Description(count, sample_relations(rng, count, density), attributes={"kind": kinds[:count]})
            for count, density in ((source_count, 0.2), (target_count, 1.6))
        )
        if trial % 3 == 0:
            second = Description(rng.permutation(source_count), first.relations, attributes=first.attributes)
        target_kinds = dict(zip(second.parts, second.attributes["kind"], strict=True))
        homomorphisms = [
            mapping
            for mapping in (
                dict(enumerate(targets)) for targets in product(second.parts, repeat=source_count)
            )
            if preserves_tuples(first, second, mapping)
            and all(kinds[source] == target_kinds[target] for source, target in mapping.items())
        ]
        monomorphisms = [mapping for mapping in homomorphisms if len(set(mapping.values())) == source_count]
        isomorphisms = [
            mapping
            for mapping in monomorphisms
            if len(second) == source_count and preserves_tuples(second, first, invert_mapping(mapping))
        ]
        for kind, expected in zip(counts, (homomorphisms, monomorphisms, isomorphisms), strict=True):
            result = exact_matches(first, second, kind, most=None)
            assert result.proven
            assert len(result.mappings) == len(expected)
            assert freeze_mappings(result.mappings) == freeze_mappings(expected)
            counts[kind] += len(expected)
    assert counts["homomorphism"] > counts["monomorphism"] > counts["isomorphism"] > 15


@pytest.mark.parametrize("seed", range(6))
def test_exact_matches_agree_with_networkx(seed):
    small, large = (gnp_random_graph(size, 0.35, seed + size, directed=True) for size in (4, 9))
    expected = map(invert_mapping, DiGraphMatcher(large, small).subgraph_monomorphisms_iter())
    result = exact_matches(describe_graph(small), describe_graph(large), most=None)
    assert freeze_mappings(result.mappings) == freeze_mappings(expected)
    for second_seed in (seed, seed + 1):
        first, second = (random_regular_graph(3, 10, value).to_directed() for value in (seed, second_seed))
        expected = DiGraphMatcher(first, second).isomorphisms_iter()
        result = exact_matches(describe_graph(first), describe_graph(second), "isomorphism", most=None)
        assert freeze_mappings(result.mappings) == freeze_mappings(expected)


def test_exact_matches_preserve_parameters():
    path = Description("abc", {"next": ["ab", "bc"]}, parameters={"next": [1, 2]})
    cycle = Description("xyz", {"next": ["xy", "yz", "zx"]}, parameters={"next": [2, 3, 1]})
    assert exact_matches(path, cycle, most=None).mappings == [{"a": "z", "b": "x", "c": "y"}]


def test_exact_matches_report_exhausted_budget():
    larger, smaller = (Description(size, {"edge": permutations(range(size), 2)}) for size in (6, 5))
    assert exact_matches(larger, smaller, "homomorphism", budget=5) == ([], False)
    assert exact_matches(larger, smaller, "homomorphism") == ([], True)


def test_inexact_match_agrees_with_enumeration(rng):
    feasible_count = 0
    for _ in range(40):
        prototype, candidate = sample_description(rng, 3, 0.5, 1), sample_description(rng, 4, 1.2, 1)
        part_weights = rng.random(3)
        tuple_weights = {name: rng.random(len(rows)) for name, rows in prototype.relations.items()}
        missing, violated, relations = rng.random(), 1.5 * rng.random(), candidate.relations
        size_errors = np.abs(prototype.attributes["size"][:, None] - candidate.attributes["size"])
        losses = {}
        for mapping in enumerate_partial_mappings(3, 4):
            part_loss = part_weights @ [part not in mapping for part in range(3)]
            tuple_losses = [
                tuple_weights[name] @ [tuple(map(mapping.get, row)) not in relations[name] for row in rows]
                for name, rows in prototype.relations.items()
            ]
            is_within_tolerance = all(size_errors[pair] <= 1 for pair in mapping.items())
            if is_within_tolerance and part_loss <= missing and max(tuple_losses) <= violated:
                losses[frozenset(mapping.items())] = part_loss + sum(tuple_losses)
        result = inexact_match(
            prototype,
            candidate,
            part_weights=part_weights,
            tuple_weights=tuple_weights,
            tolerances={"size": 1},
            missing=missing,
            violated=violated,
        )
        assert result.proven
        assert (result.mapping is not None) == bool(losses)
        if losses:
            assert losses[frozenset(result.mapping.items())] == pytest.approx(min(losses.values()))
            assert result.missing + sum(result.violated.values()) == pytest.approx(min(losses.values()))
        feasible_count += bool(losses)
    assert 5 < feasible_count < 35


def test_outcome_probabilities_sum_to_one_and_match_entropy(rng):
    relations = {"on": ["ab", "cc"], "between": ["abc"]}
    model = RandomDescription(
        "abc",
        relations,
        attributes={"color": Categorical(["red", "blue"], rng.dirichlet([1, 1], 3))},
        parameters={"between": Categorical([1, 2, 3], [[0.2, 0.3, 0.5]])},
        presence=[0.9, 0.6, 0.3],
        tuple_presence={"on": [0.7, 0.4], "between": 0.8},
    )
    probabilities = []
    for parts in enumerate_subsets("abc"):
        possible_tuples = ([row for row in rows if set(row) <= set(parts)] for rows in relations.values())
        for on, between in product(*map(enumerate_subsets, possible_tuples)):
            for colors, values in product(
                product(["red", "blue"], repeat=len(parts)), product([1, 2, 3], repeat=len(between))
            ):
                observation = Description(
                    parts,
                    {"on": on, "between": between},
                    attributes={"color": colors},
                    parameters={"between": values},
                )
                probabilities.append(model.outcome_probability(observation, {part: part for part in parts}))
    assert sum(probabilities) == pytest.approx(1)
    assert model.entropy() == pytest.approx(-np.dot(probabilities, np.log(probabilities)))


def test_quantized_normal_is_normalized():
    normal, values = Normal([1e6 + 0.3, 1e6], [0.5, 2.0]), 1e6 + np.arange(-60, 61) * 0.5
    information = normal.compute_information(values)
    probabilities = np.exp(-information)
    assert probabilities[0] == pytest.approx(0.5 * norm.pdf(values, 1e6 + 0.3, 0.5))
    assert probabilities.sum(1) == pytest.approx(1)
    assert normal.entropy() == pytest.approx((probabilities * information).sum(1))


def test_likeliest_agrees_with_enumeration(rng):
    unproven_count = 0
    for _ in range(40):
        part_count, observed_count = rng.integers(1, 5), rng.integers(0, 5)
        relations = sample_relations(rng, part_count, 0.8)
        observation = sample_description(rng, observed_count, 0.8)
        model = RandomDescription(
            part_count,
            relations,
            attributes={
                "kind": Categorical([0, 1], rng.dirichlet([1, 1], part_count)),
                "size": Normal(rng.normal(size=part_count), 1),
            },
            parameters={"between": Categorical([0, 1], rng.dirichlet([1, 1], len(relations["between"])))},
            presence=np.minimum(1.2 * rng.random(part_count), 1),
            tuple_presence={name: rng.random(len(rows)) for name, rows in relations.items()},
            surprise=4 * rng.random(),
        )
        expected = min(
            compute_reference_information(model, observation, mapping)
            for mapping in enumerate_partial_mappings(part_count, observed_count)
        )
        best, truncated = model.likeliest(observation), model.likeliest(observation, budget=1)
        assert best.proven
        assert best.information == pytest.approx(expected)
        assert compute_reference_information(model, observation, best.mapping) == pytest.approx(expected)
        assert model.compute_information(observation, best.mapping) == pytest.approx(expected)
        matched_count = len(best.mapping) + sum(
            tuple(map(best.mapping.get, row)) in observation.relations[name]
            for name, rows in relations.items()
            for row in rows
        )
        assert best.dissimilarity == pytest.approx(expected / matched_count if best.mapping else np.inf)
        assert truncated.bound - 1e-9 <= expected <= truncated.information + 1e-9
        assert not truncated.proven or truncated.information == pytest.approx(expected)
        unproven_count += not truncated.proven
    assert unproven_count > 3


@pytest.mark.parametrize(("aligned", "example_count"), [(True, 200), (False, 60)])
def test_learn_description_recovers_parameters(rng, aligned, example_count):
    presence, means, examples = np.array([1, 0.9, 0.5]), np.array([0.0, 10, 20]), []
    for _ in range(example_count):
        parts = rng.permutation(np.flatnonzero(rng.random(3) < presence))
        names = dict(zip(parts, parts if aligned else range(3), strict=False))
        on = [(names[0], names[1])] if 1 in parts and rng.random() < 0.7 else []
        attributes = {"size": rng.normal(means[parts], 0.5)}
        examples.append(Description(names.values(), {"on": on}, attributes=attributes, spreads={"size": 1.5}))
    model = learn_description(examples, aligned=aligned, surprise=10)
    order, tolerance = model.attributes["size"].mean.argsort(), 2 / np.sqrt(example_count)
    assert model.presence[order] == pytest.approx(presence, abs=tolerance)
    assert model.attributes["size"].mean[order] == pytest.approx(means, abs=1.5 * tolerance)
    assert model.attributes["size"].sd == pytest.approx(0.5, abs=tolerance)
    assert model.tuples["on"].tolist() == [order[:2].tolist()]
    assert model.tuple_presence["on"] == pytest.approx([0.7], abs=tolerance)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Description("aa"), r"unique names other than None, but parts\[0\]='a'"),
        (lambda: Description("ab", {"on": ["ac"]}), "'c', which is not a part"),
        (lambda: Description("ab", {"on": ["ab", "a"]}), "one length"),
        (lambda: Description("ab", attributes={"size": [1.0]}), "each of 2 parts"),
        (lambda: Description("a", attributes={"size": [np.nan]}), r"attributes\['size'\]\[0\] is NaN"),
        (lambda: exact_matches(PAIR, PAIR, "isomorphic"), "Did you mean"),
        (lambda: exact_matches(PAIR, Description("a", {"on": ["aaa"]})), "has arity 2"),
        (lambda: inexact_match(PAIR, PAIR, part_weights=[1, -1]), "part_weights"),
        (lambda: RandomDescription("a", presence=2), "between 0 and 1, not 2"),
        (lambda: RandomDescription("ab").outcome_probability(PAIR, {"a": "a", "b": "a"}), "one-to-one"),
        (lambda: RandomDescription(99).likeliest(Description(99)), "9,900 pairs of parts"),
        (lambda: Categorical([0, 1], [[0.5, 0.6]]), "sum to 1"),
        (lambda: learn_description([]), "one or more"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
