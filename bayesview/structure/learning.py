"""Estimation of a random description from example descriptions."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import TypeAlias

import numpy as np

from bayesview.backend.types import FloatArray, IndexArray
from bayesview.structure.descriptions import Description, ValueArray
from bayesview.structure.distributions import Categorical, Normal
from bayesview.structure.random_descriptions import RandomDescription

_Alignment: TypeAlias = list[Hashable]  # The model's name for each part of one example.


def learn_description(
    examples: Iterable[Description], *, aligned: bool = False, surprise: float = 3.0
) -> RandomDescription:
    """Estimate the random description that generated `examples`.

    Probabilities are relative frequencies with a pseudocount of 1/2. Floats become `Normal`, with the
    description's spread (by default a quarter of the pooled standard deviation) as one pseudo-residual.
    Other values become `Categorical`.

    Parameters
    ----------
    examples : iterable of Description
        At least one example.
    aligned : bool
        If True, parts of equal name correspond. Otherwise each example is matched to the model of the
        preceding examples, and then again to the model of all. The least frequent parts are dropped to
        keep the model within twice the size of the largest example.
    surprise : float
        As in `RandomDescription`.

    Returns
    -------
    RandomDescription
        Parts keep their names from the first example. Without `aligned`, a part that first appears in
        example i is named (i, its name).

    Examples
    --------
    >>> from bayesview.structure import Description, learn_description
    >>> model = learn_description([Description("ab"), Description("a"), Description("a")], aligned=True)
    >>> model.presence.tolist()
    [0.875, 0.375]
    """
    examples = [] if isinstance(examples, Description) else list(examples)
    if not examples or any(type(example) is not Description for example in examples):
        types = sorted({type(example).__name__ for example in examples})
        actual = f"a list of {' and '.join(types)}" if types else "an empty list or a single Description"
        raise ValueError(f"examples must be a list of one or more Descriptions, not {actual}.")
    alignments = [list(example.parts) for example in examples]
    if aligned or len(examples) == 1:
        return _estimate_model(examples, alignments, surprise)
    max_parts = 2 * max(map(len, examples))
    for index in range(1, len(examples)):
        model = _estimate_model(examples[:index], alignments[:index], surprise, max_parts)
        alignments[index] = _align_example(model, examples[index], index)
    model = _estimate_model(examples, alignments, surprise, max_parts)
    alignments[1:] = [_align_example(model, examples[index], index) for index in range(1, len(examples))]
    return _estimate_model(examples, alignments, surprise, max_parts)


def _align_example(model: RandomDescription, example: Description, index: int) -> _Alignment:
    """Name each part of `example` after its match in `model`, or else (`index`, part)."""
    matches = {observed: part for part, observed in model.likeliest(example).mapping.items()}
    new_names = {part: (index, part) for part in example.parts}
    # In the second pass another part may have matched this part's (index, part) name, so add a suffix.
    return [
        matches.get(part, (*name, 1) if name in matches.values() else name)
        for part, name in new_names.items()
    ]


def _estimate_model(
    examples: list[Description], alignments: list[_Alignment], surprise: float, max_parts: int | None = None
) -> RandomDescription:
    """Estimate a model of the `max_parts` most frequent parts from `examples` with fixed `alignments`."""
    counts = Counter(name for alignment in alignments for name in alignment)
    most_frequent = dict(counts.most_common(max_parts))
    parts = [name for name in counts if name in most_frequent]
    part_indices = {name: index for index, name in enumerate(parts)}
    assignments = [np.array([part_indices.get(name, -1) for name in names], int) for names in alignments]
    is_present = np.array([np.isin(np.arange(len(parts)), assignment) for assignment in assignments])
    spreads = {name: spread for example in examples for name, spread in example.spreads.items()}
    attributes = {
        name: _fit_distribution(
            [example.get_attribute(name) for example in examples], assignments, spreads.get(name)
        )
        for name in examples[0].attributes
    }
    relations, parameters, tuple_presence = {}, {}, {}
    for name in dict.fromkeys(name for example in examples for name in example.tuples):
        sources = [index for index, example in enumerate(examples) if len(example.tuples.get(name, ()))]
        tuple_indices: dict[tuple[int, ...], int] = {}
        tuple_assignments = []
        for index in sources:
            tuples = examples[index].get_compatible_tuples(name, examples[sources[0]].tuples[name])
            indices = [
                -1 if -1 in row else tuple_indices.setdefault(tuple(row), len(tuple_indices))
                for row in assignments[index][tuples].tolist()
            ]
            tuple_assignments.append(np.array(indices))
        if not tuple_indices:
            continue
        relations[name] = [[parts[index] for index in row] for row in tuple_indices]
        trial_counts = is_present[:, np.array(list(tuple_indices))].all(2).sum(0)
        success_counts = np.bincount(np.concatenate(tuple_assignments) + 1)[1:]
        tuple_presence[name] = (success_counts + 0.5) / (trial_counts + 1)
        if name in examples[sources[0]].parameters:
            values = [examples[index].get_parameter(name) for index in sources]
            parameters[name] = _fit_distribution(values, tuple_assignments, spreads.get(name))
    return RandomDescription(
        parts,
        relations,
        attributes=attributes,
        parameters=parameters,
        presence=(is_present.sum(0) + 0.5) / (len(examples) + 1),
        tuple_presence=tuple_presence,
        surprise=surprise,
    )


def _fit_distribution(
    samples: list[ValueArray], assignments: list[IndexArray], spread: float | None
) -> Normal | Categorical:
    """Fit one row for each index in `assignments` to its `samples`. Samples assigned to -1 are ignored."""
    rows = np.concatenate(assignments)
    values, rows = np.concatenate(samples)[rows >= 0], rows[rows >= 0]
    counts = np.bincount(rows).reshape(-1, *[1] * (values.ndim - 1))
    if spread is None and values.dtype.kind != "f":
        categories, category_indices = np.unique(values, return_inverse=True, axis=0)
        frequencies = np.full((len(counts), len(categories)), 0.5 / max(len(categories), 1))
        np.add.at(frequencies, (rows, category_indices), 1)
        return Categorical(categories, frequencies / frequencies.sum(1, keepdims=True))

    def average_by_row(terms: ValueArray) -> FloatArray:
        totals = np.zeros((len(counts), *values.shape[1:]))
        np.add.at(totals, rows, terms)
        return totals / counts

    spread = spread or (len(values) and np.sqrt(values.var(0).mean()) / 4) or 1.0
    mean = average_by_row(values)
    variance = average_by_row((values - mean[rows]) ** 2) + spread**2 / counts
    return Normal(mean, np.maximum(np.sqrt(variance), spread / 4), spread / 4)
