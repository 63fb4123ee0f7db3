"""Structural recognition: similarities and matching between graphs of parts."""

from bayesview.structure.blobs import Blobs, find_blobs
from bayesview.structure.builders import describe_blobs, describe_landmarks
from bayesview.structure.description_similarity import RandomDescriptions
from bayesview.structure.descriptions import Description
from bayesview.structure.distributions import Categorical, Normal
from bayesview.structure.exact import exact_matches
from bayesview.structure.inexact import inexact_match
from bayesview.structure.landmark_matching import match_landmarks
from bayesview.structure.learning import learn_description
from bayesview.structure.many_to_many import ManyToMany
from bayesview.structure.random_descriptions import RandomDescription
from bayesview.structure.transport import TransportError
from bayesview.structure.trees import Tree, caterpillar, fit_tree, pca_embedding, spherical_embedding

__all__ = [
    "Blobs",
    "Categorical",
    "Description",
    "ManyToMany",
    "Normal",
    "RandomDescription",
    "RandomDescriptions",
    "TransportError",
    "Tree",
    "caterpillar",
    "describe_blobs",
    "describe_landmarks",
    "exact_matches",
    "find_blobs",
    "fit_tree",
    "inexact_match",
    "learn_description",
    "match_landmarks",
    "pca_embedding",
    "spherical_embedding",
]
