"""Type aliases for the parameters that observers share."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Priors: TypeAlias = Mapping[Any, float] | ArrayLike | None
"""The prior of each object: a mapping by label, weights in sorted label order, or None for equal."""

RandomState: TypeAlias = int | np.random.Generator | None
"""A seed, a generator from which one is drawn, or None for a fresh one."""

LabelArray: TypeAlias = NDArray[Any]
"""(n,): labels, which are all strings or all numbers."""
