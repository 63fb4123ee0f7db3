"""Structural descriptions: parts with attributes, and named relations of any arity."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bayesview import validation
from bayesview.backend.types import BoolArray, IndexArray
from bayesview.data.settings import check_name

ValueArray: TypeAlias = NDArray[Any]
"""One category, number or vector per part or tuple: (rows,) or (rows, features), of any dtype."""

Relations: TypeAlias = Mapping[str, Iterable[Iterable[Hashable]]]
"""The tuples of part names in each named relation."""


class Description:
    """Parts and their relations, after Shapiro and Haralick (1981). With `parameters` it is parametric.

    Parameters
    ----------
    parts : int or iterable of hashable
        The part names, or the number of parts.
    relations : mapping, optional
        For each relation name, its ordered tuples of parts, all of one arity. List a symmetric pair in
        both orders.
    attributes : mapping, optional
        For each attribute name, one value per part: a category, a number or a vector.
    parameters : mapping, optional
        For a relation name, one value per tuple.
    spreads : mapping, optional
        For a numeric attribute or parameter, its expected standard deviation between views. Only
        `learn_description` uses it.

    Attributes
    ----------
    parts : tuple
        The part names.
    tuples : dict of ndarray of shape (tuples, arity)
        Each relation as indices into `parts`.

    Examples
    --------
    >>> from bayesview.structure import Description
    >>> stool = Description(["top", "post"], {"on": [("top", "post")]})
    >>> stool.tuples["on"].tolist()
    [[0, 1]]
    """

    def __init__(
        self,
        parts: int | Iterable[Hashable],
        relations: Relations | None = None,
        *,
        attributes: Mapping[str, object] | None = None,
        parameters: Mapping[str, object] | None = None,
        spreads: Mapping[str, float] | None = None,
    ) -> None:
        self.parts = tuple(range(parts) if isinstance(parts, int | np.integer) else parts)
        self._part_indices = {part: index for index, part in enumerate(self.parts)}
        for index, part in enumerate(self.parts):
            if part is None or self._part_indices[part] != index:
                raise ValueError(f"parts must be unique names other than None, but parts[{index}]={part!r}.")
        self.tuples = {name: self._encode_tuples(name, tuples) for name, tuples in (relations or {}).items()}
        self.attributes = {
            name: self._validate_values(values, len(self), f"attributes[{name!r}]", "parts")
            for name, values in (attributes or {}).items()
        }
        if unknown := set(parameters or {}) - set(self.tuples):
            raise ValueError(f"parameters has the key {unknown.pop()!r}, which is not in relations.")
        self.parameters = {
            name: self._validate_values(values, len(self.tuples[name]), f"parameters[{name!r}]", "tuples")
            for name, values in (parameters or {}).items()
        }
        self.spreads = dict(spreads or {})
        for name, spread in self.spreads.items():
            check_name(name, [*self.attributes, *self.parameters], "attribute or parameter")
            validation.validate_positive(spread, f"spreads[{name!r}]")

    def __len__(self) -> int:
        return len(self.parts)

    def __repr__(self) -> str:
        counts = {name: len(tuples) for name, tuples in self.tuples.items()}
        return (
            f"{type(self).__name__}({len(self)} parts, attributes {list(self.attributes)}, tuples {counts})"
        )

    @property
    def relations(self) -> dict[str, list[tuple[Hashable, ...]]]:
        """Each relation as tuples of part names."""
        return {
            name: [tuple(self.parts[index] for index in row) for row in tuples.tolist()]
            for name, tuples in self.tuples.items()
        }

    def get_compatible_tuples(self, name: str, reference: IndexArray) -> IndexArray:
        """Return the tuples of relation `name`, possibly none, after checking their arity on `reference`."""
        tuples = self.tuples.get(name, reference[:0])
        if len(tuples) and len(reference) and tuples.shape[1] != reference.shape[1]:
            raise ValueError(
                f"The relation {name!r} has arity {reference.shape[1]} in one description, "
                f"and {tuples.shape[1]} in the other."
            )
        return tuples if len(tuples) else reference[:0]

    def get_attribute(self, name: str) -> ValueArray:
        """Return `attributes[name]`, which the description being matched to this one requires."""
        if name not in self.attributes:
            raise ValueError(f"Only one of the descriptions has attributes[{name!r}].")
        return self.attributes[name]

    def get_parameter(self, name: str) -> ValueArray:
        """Return `parameters[name]`, which the description being matched to this one requires."""
        if name not in self.parameters:
            raise ValueError(f"Only one of the descriptions has parameters[{name!r}].")
        return self.parameters[name]

    def decode_assignment(self, target: "Description", assignment: IndexArray) -> dict[Hashable, Hashable]:
        """Convert `assignment`, an index into `target` per part, to names. The index len(target) is null."""
        pairs = zip(self.parts, assignment.tolist(), strict=True)
        return {part: target.parts[index] for part, index in pairs if index < len(target)}

    def encode_mapping(self, target: "Description", mapping: Mapping[Hashable, Hashable]) -> IndexArray:
        """Convert a one-to-one `mapping` of names into `target` to indices: `decode_assignment` inverted."""
        pairs = {part: image for part, image in mapping.items() if image is not None}
        assignment = np.full(len(self), len(target))
        try:
            target_indices = [target._part_indices[part] for part in pairs.values()]
            assignment[[self._part_indices[part] for part in pairs]] = target_indices
        except KeyError as error:
            raise ValueError(f"mapping contains {error}, which is not a part of its description.") from None
        if len(set(pairs.values())) < len(pairs):
            raise ValueError(f"mapping must be one-to-one, not {pairs}.")
        return assignment

    def _encode_tuples(self, name: str, tuples: Iterable[Iterable[Hashable]]) -> IndexArray:
        """Validate the `tuples` of relation `name`, and return them as part indices (tuples, arity)."""
        try:
            rows = tuples.tolist() if isinstance(tuples, np.ndarray) else tuples
            indices = [tuple([self._part_indices[part] for part in row]) for row in rows]
        except KeyError as error:
            raise ValueError(f"relations[{name!r}] contains {error}, which is not a part.") from None
        except TypeError as error:
            raise ValueError(f"relations[{name!r}] must be a list of tuples of parts: {error}.") from None
        if len(arities := set(map(len, indices))) > 1 or 0 in arities:
            raise ValueError(f"The tuples of relations[{name!r}] must have one length >= 1, not {arities}.")
        if duplicate_count := len(indices) - len(set(indices)):
            raise ValueError(f"relations[{name!r}] has {duplicate_count} duplicate tuples.")
        return np.array(indices, int) if indices else np.zeros((0, 1), int)

    def _validate_values(self, values: object, row_count: int, name: str, row_kind: str) -> Any:
        """Return `values` as a `ValueArray` of `row_count` rows. `RandomDescription` keeps distributions."""
        try:
            array = np.asarray(values)
        except ValueError:
            raise ValueError(f"{name} must hold values of equal shape, but it is ragged.") from None
        if array.shape[:1] != (row_count,) or array.ndim > 2:
            raise ValueError(
                f"{name} needs a value or vector for each of {row_count} {row_kind}, not shape {array.shape}."
            )
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"{name}[{np.argwhere(~np.isfinite(array))[0, 0]}] is NaN or infinite.")
        return array


def match_values(first: ValueArray, second: ValueArray, tolerance: float = 0) -> BoolArray:
    """Return whether each row of `first` equals each row of `second`, within a Euclidean `tolerance`."""
    if not (len(first) and len(second)):
        return np.zeros((len(first), len(second)), bool)
    if first.shape[1:] != second.shape[1:]:
        raise ValueError(f"Values of shape {first.shape[1:]} and {second.shape[1:]} cannot be compared.")
    first, second = first.reshape(len(first), 1, -1), second.reshape(1, len(second), -1)
    if not tolerance:
        return np.asarray((first == second).all(-1))
    if not {first.dtype.kind, second.dtype.kind} <= set("iuf"):
        raise ValueError(f"tolerance={tolerance} needs numeric values, not {first.dtype} and {second.dtype}.")
    return np.linalg.norm(first.astype(float) - second, axis=-1) <= tolerance
