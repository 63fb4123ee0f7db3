"""Conversion, formatting and sorting of the names of objects, views and points."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayesview.backend.types import IndexArray
from bayesview.data.limits import MAX_NAME_LENGTH

_DIGITS = re.compile(r"\d+")
_IGNORED_IN_SPELLING = re.compile(
    r"[\u0300-\u036f*]|[.,]$"  # Accents, and stray punctuation.
    r"|(?<=[^\W\d_])[\s_.-]+(?=[^\W_])|(?<=\d)[\s_.-]+(?=[^\W\d_])"  # Separators, except between digits.
    r"|^0+(?=\d+$)|(?<=\d)\.0+$"  # The zeros that spreadsheets and pandas add to integers, or remove.
)
_NUMBER_OR_SIDE = re.compile(r"\d+|left|right|[lr]")
_MAX_LISTED_NAMES = 8
_MAX_PADDED_LENGTH = 16  # Up to this length, a fixed-width string takes no more memory than a Python string.
_MIN_TYPO_SIMILARITY = 0.75  # One wrong or transposed letter in a name of four.


def to_name_array(values: Iterable[object]) -> NDArray[Any]:
    """Convert `values` to an array of strings.

    A fixed-width array pads each name to the longest, so the dtype is object if that would waste memory.
    """
    names = list(map(str, values.tolist() if isinstance(values, np.ndarray) else values))
    if len(longest := max(names, key=len, default="")) > MAX_NAME_LENGTH:
        raise ValueError(f"the name '{longest[:30]}...' is over the limit of {MAX_NAME_LENGTH} characters.")
    is_wasteful = (
        len(longest) > _MAX_PADDED_LENGTH and len(longest) * len(names) > 2 * sum(map(len, names)) + 2**14
    )
    return np.array(names, dtype=object if is_wasteful else str)


def format_name(value: object) -> str:
    """Convert `value`, a cell of an array or a DataFrame, to a name. The float 7.0 is the name 7."""
    if isinstance(value, float):
        return f"{value:.15g}"
    return (
        (value.decode() if isinstance(value, bytes) else str(value))
        .replace("\N{NO-BREAK SPACE}", " ")
        .strip()
    )


def generate_numeric_names(count: int, start: int = 0) -> NDArray[Any]:
    """Return `count` consecutive integers from `start` as strings, the default names of unnamed items."""
    return to_name_array(range(start, start + count))


def format_names(names: Sequence[object]) -> str:
    """Join `names` with commas. A long list is truncated and followed by its length."""
    suffix = f", ... ({len(names):,})" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(map(str, names[:_MAX_LISTED_NAMES])) + suffix


def escape_control_characters(text: str) -> str:
    """Replace each unprintable character of `text` by its Python escape, for a terminal or a plot."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_labels(labels: Iterable[object] | None) -> str:
    """Format the distinct `labels` for a record's repr, as " of a, b". None gives an empty string."""
    return "" if labels is None else f" of {format_names(list(dict.fromkeys(labels)))}"


def argsort_naturally(*columns: Sequence[str] | NDArray[Any]) -> IndexArray:
    """Return the indices that sort rows by `columns`, major key first, in natural order (p2 before p10)."""
    ranks = []
    for column in reversed(columns):
        codes, names = pd.factorize(np.asarray(column, dtype=object))
        ranks.append(np.argsort(_argsort_distinct(names))[codes])
    return np.lexsort(ranks)


def _argsort_distinct(names: NDArray[Any]) -> IndexArray:
    """Return the indices that sort `names`: by value if all are numbers, such as times, else naturally."""
    if "_" not in "".join(names):  # Python accepts underscores in numbers.
        with suppress(ValueError):
            return np.argsort(names.astype(float), kind="stable")
    sort_keys = [f"{_pad_digits(name)}\0{name}" for name in names]
    return np.array(sorted(range(len(sort_keys)), key=sort_keys.__getitem__), dtype=np.intp)


def _pad_digits(name: str) -> str:
    """Zero-pad each digit sequence in `name`, so that lexicographic order is numeric order."""
    return name.zfill(20) if name.isdecimal() else _DIGITS.sub(lambda digits: digits[0].zfill(20), name)


def normalize_spelling(name: str) -> str:
    """Return a key that is equal for spellings of `name` that differ in case, accents or separators."""
    return _IGNORED_IN_SPELLING.sub("", unicodedata.normalize("NFKD", name).casefold())


def are_siblings(name: str, other_name: str) -> bool:
    """Return whether `name` and `other_name` differ only in a number or a side, as ear_L and ear_R do."""
    return len({_NUMBER_OR_SIDE.sub("*", normalize_spelling(text)) for text in (name, other_name)}) == 1


def are_similar(name: str, other_name: str) -> bool:
    """Return whether `name` and `other_name` have most of their letters in common, but are not siblings."""
    similarity = SequenceMatcher(None, normalize_spelling(name), normalize_spelling(other_name)).ratio()
    return similarity >= _MIN_TYPO_SIMILARITY and not are_siblings(name, other_name)


def is_typo(name: str, reference_name: str) -> bool:
    """Return whether `name` is `reference_name` with one slip inside a word of at least four letters.

    A slip adds, omits or swaps lowercase letters, or replaces one that is neither the first nor the last.
    """
    start = _count_common_prefix(name, reference_name)
    end_length = _count_common_prefix(name[start:][::-1], reference_name[start:][::-1])
    typed, expected = (text[start : len(text) - end_length] for text in (name, reference_name))
    margin = int(len(typed) == len(expected) == 1)
    is_slip = max(len(typed), len(expected)) == 1 or (len(typed) == 2 and typed == expected[::-1])
    return (
        is_slip
        and (typed + expected).isalpha()
        and (typed + expected).islower()
        and any(
            word.start() + margin <= start and start + len(expected) <= word.end() - margin
            for word in re.finditer(r"[^\W\d_]{4,}", reference_name)
        )
    )


def _count_common_prefix(first: str, second: str) -> int:
    return sum(1 for _ in takewhile(bool, map(str.__eq__, first, second)))


def match_spellings(names: Sequence[str], reference_names: Iterable[str]) -> list[str]:
    """Replace each of `names` by its other spelling in `reference_names`, if that is unique."""
    reference_set = set(reference_names)
    spellings: dict[str, list[str]] = {}
    for name in reference_set - set(names):
        spellings.setdefault(normalize_spelling(name), []).append(name)
    matches = [[] if name in reference_set else spellings.pop(normalize_spelling(name), []) for name in names]
    return [match[0] if len(match) == 1 else name for name, match in zip(names, matches, strict=True)]
