"""Theorem 2 of Breuel's paper: one integer that encodes two views by interleaving their digits.

The digits are the 64 bits of each float64: sign, exponent and fraction. This represents signs and every
finite value exactly, and needs Python's unbounded integers. A leading 1 bit encodes the length.
"""

import numpy as np
from numpy.typing import NDArray

from bayesview.backend.types import FloatArray
from bayesview.similarity.measures import Similarity

_BITS_PER_POINT = 4 * 64  # The x and y of one point, in each of two views.


def interleave_views(target: FloatArray, view: FloatArray) -> int:
    """Return the integer of the first bit of each coordinate of `target` and `view`, then the second, etc."""
    bits = np.unpackbits(np.array([target, view], ">f8").reshape(-1, 1).view(np.uint8), axis=1)
    return int.from_bytes(b"\x01" + np.packbits(bits.T).tobytes())


def deinterleave_views(code: object) -> FloatArray:
    """Return the target and the view (2, k, 2) that `code` encodes. This inverts `interleave_views`."""
    if not isinstance(code, int) or code <= 1 or (code.bit_length() - 1) % _BITS_PER_POINT:
        raise ValueError(
            f"similarities has an entry of type {type(code).__name__} that is not an interleaved similarity. "
            "Those are Python integers, from bayesview.similarity.Interleaved; a float cannot hold them."
        )
    bits = np.unpackbits(np.frombuffer(code.to_bytes(code.bit_length() // 8 + 1)[1:], np.uint8))
    return np.packbits(bits.reshape(64, -1).T.copy(), axis=1).view(">f8").astype(float).reshape(2, -1, 2)


class Interleaved(Similarity):
    """The similarity of Breuel's Theorem 2, for `InterleavedObserver`.

    It is not a distance. Each value is a Python integer that encodes both views without loss.

    Attributes
    ----------
    stored_
        (n, k, 2): the stored views.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.similarity import Interleaved
    >>> views = np.arange(12.0).reshape(2, 3, 2)
    >>> Interleaved().fit_transform(views)[0, 1].bit_length()
    769
    """

    def compare(self, targets: FloatArray, stored: FloatArray) -> NDArray[np.object_]:
        """Return the integers (m, n) that interleave each of `targets` with each of `stored`."""
        return np.array(
            [[interleave_views(target, view) for view in stored] for target in targets], dtype=object
        )
