"""Tree metrics: fitting one to a distance matrix, and embedding its vertices in a normed space."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.cluster.hierarchy import cophenet, linkage
from scipy.spatial.distance import squareform

from bayesview import validation
from bayesview.backend.types import FloatArray, IndexArray

MAX_NODES = 2000


class Tree(NamedTuple):
    """A rooted tree with weighted edges. `fit_tree` lists the graph's nodes first, then Steiner vertices.

    Attributes
    ----------
    parents : ndarray of shape (vertices,)
        Index of each vertex's parent, or -1 for the root.
    lengths : ndarray of shape (vertices,)
        Length of the edge from each vertex to its parent.

    Examples
    --------
    >>> from bayesview.structure import Tree
    >>> Tree([-1, 0, 0], [0, 1, 2]).distances()[1].tolist()
    [1.0, 0.0, 3.0]
    """

    parents: IndexArray
    lengths: FloatArray

    def distances(self) -> FloatArray:
        """Return the path lengths (vertices, vertices)."""
        lengths, is_ancestor = np.asarray(self.lengths, float), np.eye(len(self.parents))
        for vertex in _traverse_breadth_first(self)[0][1:]:
            is_ancestor[vertex] += is_ancestor[self.parents[vertex]]
        to_common_ancestor = (is_ancestor * lengths) @ (1 - is_ancestor).T
        return to_common_ancestor + to_common_ancestor.T


def fit_tree(distances: ArrayLike, root: int | None = None) -> Tree:
    """Approximate a distance matrix by a tree metric, after Agarwala et al. (1999).

    If `distances` is a metric, the maximum error is at most 3 times that of the optimal tree.

    Parameters
    ----------
    distances : array_like of shape (nodes, nodes)
        Symmetric and non-negative, with a zero diagonal.
    root : int, optional
        The node from which distances are preserved exactly. The default is the most central node.

    Returns
    -------
    Tree
        Its first vertices are the nodes, in order.

    Examples
    --------
    >>> from bayesview.structure import fit_tree
    >>> fit_tree([[0, 2, 2], [2, 0, 2], [2, 2, 0]]).parents.tolist()
    [-1, 3, 3, 0]
    """
    distances = _validate_distances(distances)
    node_count = len(distances)
    root = int((distances**2).sum(1).argmin()) if root is None else validation.validate_count(root, "root", 0)
    if root >= node_count:
        raise ValueError(f"root must be less than the number of nodes, {node_count}, not {root}.")
    if node_count == 1:
        return Tree(np.array([-1]), np.zeros(1))
    # For a tree metric, 2 * (maximum depth - depth of the lowest common ancestor) is an ultrametric.
    depths = distances[root]
    shifted = squareform(np.maximum(distances + 2 * depths.max() - depths[:, None] - depths, 0), checks=False)
    merges = linkage(shifted, "single")
    offset = (shifted - cophenet(merges)).max() / 2  # Single linkage plus this is the minimax ultrametric.
    parents, depths = (
        np.full(2 * node_count - 1, -1),
        np.r_[depths, depths.max() - (merges[:, 2] + offset) / 2],
    )
    for vertex, children in enumerate(merges[:, :2].astype(int), node_count):
        parents[children], depths[vertex] = vertex, np.clip(depths[vertex], 0, depths[children].min())
    # Contract each Steiner vertex that has a zero-length edge to its parent.
    keep, tolerance = np.ones(len(parents), bool), 1e-12 * depths.max()
    for vertex in reversed(range(len(parents) - 1)):
        if not keep[parents[vertex]]:
            parents[vertex] = parents[parents[vertex]]
        keep[vertex] = vertex < node_count or depths[vertex] - depths[parents[vertex]] > tolerance
    lengths = np.maximum(depths - depths[parents], 0)
    parents[parents == len(parents) - 1], parents[root], lengths[root], keep[-1] = root, -1, 0, False
    return Tree(np.where(parents < 0, -1, np.cumsum(keep)[parents] - 1)[keep], lengths[keep])


def caterpillar(tree: Tree) -> list[list[int]]:
    """Compute the caterpillar decomposition: edge-disjoint descending paths that cover the tree.

    A path continues into the child of largest caterpillar dimension, with ties broken by path length.
    A walk from the root therefore meets at most 1 + log2(leaves) paths.

    Parameters
    ----------
    tree : Tree
        A rooted tree.

    Returns
    -------
    list of list of int
        The vertices of each path. A path is listed after the one from which it branches.

    Examples
    --------
    >>> from bayesview.structure import Tree, caterpillar
    >>> caterpillar(Tree([-1, 0, 1, 1], [0, 1, 1, 2]))
    [[0, 1, 3], [1, 2]]
    """
    order, children = _traverse_breadth_first(tree)
    dimensions, path_lengths = np.ones(len(order), int), np.array(tree.lengths, float)
    for vertex in reversed(order):
        children[vertex].sort(key=lambda child: (-dimensions[child], -path_lengths[child]))
        if children[vertex]:
            heavy_child, *light_children = children[vertex]
            dimensions[vertex] = max([dimensions[heavy_child], *(dimensions[light_children] + 1)])
            path_lengths[vertex] += path_lengths[heavy_child]
    paths = [[order[0], child] for child in children[order[0]]]
    for path in paths:
        while successors := children[path[-1]]:
            paths += [[path[-1], child] for child in successors[1:]]
            path.append(successors[0])
    return paths


def spherical_embedding(tree: Tree, dimension: int = 2) -> FloatArray:
    """Embed a tree by spherical codes, after Demirci et al. (2004).

    Each caterpillar path becomes a straight line of the same length, with a unique direction. A path and
    its descendants take adjacent directions, in a cone whose size is their number.

    Parameters
    ----------
    tree : Tree
        A rooted tree.
    dimension : int
        Dimension of the embedding, at least 2.

    Returns
    -------
    ndarray of shape (vertices, dimension)
        Coordinates, with the root at the origin.

    Examples
    --------
    >>> from bayesview.structure import Tree, spherical_embedding
    >>> spherical_embedding(Tree([-1, 0, 1, 1], [0, 1, 1, 2])).round(6).tolist()
    [[0.0, 0.0], [1.0, 0.0], [1.0, 1.0], [3.0, 0.0]]
    """
    paths = caterpillar(tree)
    path_of_vertex = {vertex: index for index, path in enumerate(paths) for vertex in path[1:]}
    branches: list[list[int]] = [[] for _ in range(len(paths) + 1)]  # Index -1 holds the root's branches.
    subtree_sizes = np.ones(len(paths) + 1, int)
    for index in reversed(range(len(paths))):  # Deeper branches come first, and get the closer directions.
        parent = path_of_vertex.get(paths[index][0], -1)
        branches[parent].append(index)
        subtree_sizes[parent] += subtree_sizes[index]
    code = _build_spherical_code(len(paths), validation.validate_count(dimension, "dimension", 2))
    directions, stack = np.zeros_like(code), [(-1, code)]
    while stack:
        index, cone = stack.pop()
        if index >= 0:
            directions[index], cone = cone[0], cone[1:]
        for branch in sorted(branches[index], key=lambda branch: -subtree_sizes[branch] * (index < 0)):
            cone = cone[np.argsort(-(cone @ cone[0]).round(9), kind="stable")]
            stack.append((branch, cone[: subtree_sizes[branch]]))
            cone = cone[subtree_sizes[branch] :]
    return _embed_paths(tree, paths, directions)


def pca_embedding(tree: Tree, dimension: int = 2, masses: ArrayLike | None = None) -> FloatArray:
    """Embed a tree by principal components, after Keselman et al. (2003).

    Each caterpillar path gets its own axis, which makes L1 distances exact. The result is the projection
    of those coordinates on their leading principal components.

    Parameters
    ----------
    tree : Tree
        A rooted tree.
    dimension : int
        Number of components.
    masses : array_like of shape (nodes,), optional
        Weights of the first vertices, from which the components are computed. The default weights all
        vertices equally.

    Returns
    -------
    ndarray of shape (vertices, dimension)
        Coordinates, with the weighted centroid at the origin.

    Examples
    --------
    >>> from bayesview.structure import Tree, pca_embedding
    >>> pca_embedding(Tree([-1, 0, 1], [0, 1, 4]), 1).round(6).tolist()
    [[-2.0], [-1.0], [3.0]]
    """
    paths, dimension = caterpillar(tree), validation.validate_count(dimension, "dimension")
    points = _embed_paths(tree, paths, np.eye(len(paths), max(len(paths), dimension)))
    masses = np.ones(len(points)) if masses is None else validation.validate_numbers(masses, "masses")
    points -= np.average(points[: len(masses)], 0, masses)
    nodes = points[: len(masses)]
    points = points @ np.linalg.eigh((nodes.T * masses) @ nodes)[1][:, : -dimension - 1 : -1]
    return points * np.where(masses @ points[: len(masses)] ** 3 < 0, -1, 1)  # Skewness fixes the signs.


def _embed_paths(tree: Tree, paths: list[list[int]], directions: FloatArray) -> FloatArray:
    """Return vertex coordinates with each of `paths` along its row of `directions`."""
    points, lengths = np.zeros((len(tree.parents), directions.shape[1])), np.asarray(tree.lengths, float)
    for (start, *vertices), direction in zip(paths, directions, strict=True):
        points[vertices] = points[start] + np.cumsum(lengths[vertices])[:, None] * direction
    return points


@cache
def _build_spherical_code(count: int, dimension: int) -> FloatArray:
    """Return `count` well-separated unit vectors in the positive orthant, so that no angle is obtuse."""
    if dimension == 2:
        angles = np.linspace(0, np.pi / 2, count)
        return np.c_[np.cos(angles), np.sin(angles)]
    # Farthest-point sampling from the coordinate axes: a 2-approximation among these candidates.
    candidates = np.random.default_rng(0).standard_normal((20 * count, dimension)) ** 2
    candidates = np.r_[np.eye(dimension), candidates / np.linalg.norm(candidates, axis=1, keepdims=True)]
    selected, max_cosines = [], np.zeros(len(candidates))
    for _ in range(count):
        selected.append(max_cosines.argmin())
        max_cosines = np.maximum(max_cosines, candidates @ candidates[selected[-1]])
    return candidates[selected]


def _traverse_breadth_first(tree: Tree) -> tuple[list[int], list[list[int]]]:
    """Validate `tree`. Return its vertices in breadth-first order, and the children of each vertex."""
    parents, lengths = np.asarray(tree.parents), validation.validate_numbers(tree.lengths, "lengths")
    if lengths.shape != parents.shape or not (np.isfinite(lengths) & (lengths >= 0)).all():
        raise ValueError(
            f"lengths must be {parents.size} finite numbers >= 0, one per vertex, not {lengths}."
        )
    children: list[list[int]] = [[] for _ in range(len(parents) + 1)]
    for vertex, parent in enumerate(parents.tolist()):
        children[parent if 0 <= parent < len(parents) else -1].append(vertex)
    order = children.pop()[:1]
    for vertex in order:
        order += children[vertex]
    if len(order) != len(parents) or not order or parents[order[0]] != -1:
        raise ValueError(f"parents must have one root, marked -1, and no cycle, not {parents}.")
    return order, children


def _validate_distances(values: ArrayLike) -> FloatArray:
    """Return `values` as an exactly symmetric distance matrix with a zero diagonal."""
    distances = validation.validate_numbers(values, "distances")
    if distances.ndim != 2 or len(distances) != distances.shape[1] or not distances.size:
        raise ValueError(f"distances must have shape (nodes, nodes), not {distances.shape}.")
    validation.check_limit(len(distances), MAX_NODES, "nodes", "Fit a subset of the nodes.")
    if (is_invalid := ~(np.isfinite(distances) & (distances >= 0))).any():
        raise ValueError(f"distances must be finite and >= 0, not {distances[is_invalid][0]}.")
    deviation = max(np.abs(distances - distances.T).max(), distances.diagonal().max())
    if deviation > 1e-6 * distances.max():
        raise ValueError(
            f"distances must be symmetric with a zero diagonal, but deviates by {deviation:g}. "
            "Convert similarities to distances first."
        )
    return (distances + distances.T) / 2 * (1 - np.eye(len(distances)))
