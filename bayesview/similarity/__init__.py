"""Similarities between views, and the recovery of coordinates from them."""

from bayesview.similarity.interleaving import Interleaved
from bayesview.similarity.measures import (
    Affine,
    Centred,
    Euclidean,
    Noisy,
    Procrustes,
    Several,
    Similarity,
    Weighted,
)

__all__ = [
    "Affine",
    "Centred",
    "Euclidean",
    "Interleaved",
    "Noisy",
    "Procrustes",
    "Several",
    "Similarity",
    "Weighted",
]
