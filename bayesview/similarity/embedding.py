"""Lemma 1 of Breuel's paper: recovery of vectors from their distances, up to an isometry.

Classical scaling embeds a few hundred landmark vectors, and trilateration all the others. The distance
matrix is read only in blocks of rows, so the additional memory is linear in the number of vectors.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayesview import validation
from bayesview.backend.trees import concatenate_rows
from bayesview.backend.types import FloatArray

MAX_MISFIT = 0.12
"""The largest accepted root mean square residual of an embedding, relative to the distances."""

_INITIAL_LANDMARK_COUNT = 400
_MAX_LANDMARK_COUNT = 16 * _INITIAL_LANDMARK_COUNT
_BLOCK_SIZE = 2**19  # The number of distances that are converted to float64 at a time.
MAX_SELF_DISTANCE = 0.25
"""The largest accepted distance of a view from itself, relative to the largest distance."""

DistanceMatrix: TypeAlias = NDArray[np.floating] | NDArray[np.integer]
"""Validated distances (rows, columns) in the caller's dtype, so that a large matrix is not copied."""


class DistanceError(ValueError):
    """The views cannot be recovered from the given distances."""


class Location(NamedTuple):
    """The position of vectors relative to an embedding, as far as their distances determine it."""

    coordinates: FloatArray  # (m, d): the projection onto the span of the embedding
    span_distance: FloatArray  # (m,): the distance from that span, in an unknown direction
    misfit: FloatArray  # (m,): the root mean square residual of the distances


@dataclass(frozen=True)
class Embedding:
    """`vectors` (n, d) with mean zero, and the root mean square residual `misfit` of their distances."""

    vectors: FloatArray
    misfit: float

    @cached_property
    def rms_distance(self) -> float:
        """The root mean square distance between two of the vectors."""
        return float(np.sqrt(2 * (self.vectors**2).sum(1).mean()))

    @cached_property
    def _pseudoinverse(self) -> FloatArray:
        return np.asarray(np.linalg.pinv(self.vectors), float)

    def locate_vectors(self, distances: ArrayLike) -> Location:
        """Locate new vectors by least squares on the squares of their `distances` (m, n) from `vectors`."""
        matrix = validate_distance_matrix(distances, len(self.vectors))
        location = concatenate_rows(self._trilaterate(block) for _, block in _iterate_row_blocks(matrix))
        scale = np.sqrt(
            (location.coordinates**2).sum(1) + location.span_distance**2 + self.rms_distance**2 / 2
        )
        for row in np.flatnonzero(location.misfit > 2.5 * MAX_MISFIT * scale)[:1]:
            raise DistanceError(
                f"Row {row} of distances cannot be a view's distances from the stored views: the relative "
                f"residual of the best fit is {location.misfit[row] / scale[row]:.0%}. Check that the "
                "columns have the order and unit of the stored views."
            )
        return location

    def add_vectors(self, distances: ArrayLike) -> "Embedding":
        """Return this embedding with the vectors at `distances` (m, n), projected onto its span, appended."""
        vectors = np.concatenate([self.vectors, self.locate_vectors(distances).coordinates])
        return Embedding(vectors - vectors.mean(0), self.misfit)

    def _trilaterate(self, distances: FloatArray) -> Location:
        """Solve |x - v|^2 = `distances`^2 for each x by least squares, over all `vectors` v."""
        excess = distances**2 - (self.vectors**2).sum(1)
        squared_norms = excess.mean(1)
        coordinates = (squared_norms[:, None] - excess) @ self._pseudoinverse.T / 2
        span_distance = np.sqrt(np.maximum(squared_norms - (coordinates**2).sum(1), 0))
        residuals = compute_distances(coordinates, self.vectors, span_distance) - distances
        return Location(coordinates, span_distance, np.sqrt((residuals**2).mean(1)))


def validate_distance_matrix(distances: ArrayLike, column_count: int | None = None) -> DistanceMatrix:
    """Return `distances` as a matrix that has `column_count` columns, or is square if that is None."""
    matrix: DistanceMatrix
    if isinstance(distances, np.ndarray) and distances.dtype.kind in "fiu":
        matrix = distances
    else:
        matrix = validation.validate_numbers(distances, "distances")
    if matrix.ndim != 2 or matrix.shape[1] != (column_count or len(matrix)) or not matrix.size:
        requirement = (
            f"have shape (targets, {column_count}), with one column for each stored view"
            if column_count
            else "be a square matrix"
        )
        raise ValueError(
            f"distances must {requirement}, not shape {matrix.shape}. Compute them with bayesview.distances."
        )
    check_distance_range(matrix)
    return matrix


def check_distance_range(matrix: DistanceMatrix) -> None:
    """Raise ValueError unless every entry of `matrix` is finite and not negative."""
    minimum, maximum = matrix.min(), matrix.max()
    if not np.isfinite([minimum, maximum]).all():
        raise ValueError(
            f"distances must be finite, but some are NaN or infinite: the range is [{minimum}, {maximum}]."
        )
    if minimum < 0:
        raise ValueError(
            f"Negative values in data: distances cannot be negative, but the minimum is {minimum:.3g}. "
            "Are these similarities?"
        )


def embed_distances(distances: ArrayLike, max_dimension: int | None = None) -> Embedding:
    """Embed the square matrix `distances` in the dimensions that exceed its noise, up to `max_dimension`."""
    matrix = validate_distance_matrix(distances)
    vector_count, max_self_distance = len(matrix), float(np.diagonal(matrix).max())
    if max_self_distance > MAX_SELF_DISTANCE * float(matrix.max()):
        raise ValueError(
            f"distances must have a zero diagonal, but one diagonal entry is {max_self_distance:.3g}. "
            "Are these similarities?"
        )
    landmarks = np.unique(np.linspace(0, vector_count - 1, _INITIAL_LANDMARK_COUNT).round().astype(int))
    while True:
        block = matrix[np.ix_(landmarks, landmarks)].astype(float)
        landmark_embedding, noise_eigenvalue = _run_classical_scaling((block + block.T) / 2, max_dimension)
        if len(landmarks) == vector_count:
            vectors = landmark_embedding.vectors
            break
        # Vectors outside the span of the landmarks become landmarks, until none is left.
        vectors, span_distance, _ = concatenate_rows(
            landmark_embedding._trilaterate(rows[:, landmarks]) for _, rows in _iterate_row_blocks(matrix)
        )
        span_distance[landmarks] = 0
        if (
            span_distance.max() ** 2 <= noise_eigenvalue
            or vectors.shape[1] == max_dimension
            or len(landmarks) >= _MAX_LANDMARK_COUNT
        ):
            # Trilateration against all the vectors averages out more noise than against the landmarks.
            full_embedding = Embedding(vectors - vectors.mean(0), 0.0)
            vectors = np.concatenate(
                [full_embedding._trilaterate(rows).coordinates for _, rows in _iterate_row_blocks(matrix)]
            )
            break
        landmarks = np.union1d(landmarks, np.argsort(-span_distance)[: len(landmarks)])
    return _verify_embedding(vectors - vectors.mean(0), matrix)


def embed_known_vectors(vectors: FloatArray, distances: DistanceMatrix) -> Embedding:
    """Return `vectors` (n, D) in a basis of their span, with their misfit to the measured `distances`."""
    left, values, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    coordinates = (left * values)[:, values > 1e-6 * values[0]]
    exact = compute_distances(coordinates, coordinates, np.zeros(len(vectors)))
    # An error of unit is systematic, so it stands out from the noise of the distances.
    norm = max(float(np.linalg.norm(exact)), 1e-150)
    excess = np.vdot(distances - exact, exact) / norm
    noise = np.linalg.norm(distances - (1 + excess / norm) * exact) / max(len(vectors) - 1, 1)
    misfit = float(np.linalg.norm(distances - exact))
    if misfit > MAX_MISFIT * norm + 1e-100 or (len(vectors) > 2 and abs(excess) > 0.02 * norm + 6 * noise):
        raise DistanceError(
            f"The anchors contradict the distances: their relative difference is {misfit / norm:.0%}. Check "
            "that the anchors have the order and unit of the distances."
        )
    return Embedding(coordinates, misfit / len(vectors))


def _run_classical_scaling(distances: FloatArray, max_dimension: int | None) -> tuple[Embedding, float]:
    """Return the embedding of `distances`, and the eigenvalue below which a dimension counts as noise."""
    squared = distances**2
    np.fill_diagonal(squared, 0)
    eigenvalues, eigenvectors = np.linalg.eigh(
        (squared.mean(0) + squared.mean(1)[:, None] - squared - squared.mean()) / 2
    )
    # Errors in the distances give eigenvalues that are distributed symmetrically about zero.
    noise_eigenvalue = max(-2 * eigenvalues[0], 1e-12 * eigenvalues[-1])
    retained = np.flatnonzero(eigenvalues > noise_eigenvalue)[::-1][:max_dimension]
    return Embedding(eigenvectors[:, retained] * np.sqrt(eigenvalues[retained]), 0.0), noise_eigenvalue


def _verify_embedding(vectors: FloatArray, matrix: DistanceMatrix) -> Embedding:
    """Return `vectors` with their misfit to `matrix`, or raise DistanceError if it is too large."""
    residual_sum_squares, distance_sum_squares, largest_residual = 0.0, 0.0, (0.0, 0, 0)
    for start, block in _iterate_row_blocks(matrix):
        fitted = compute_distances(vectors[start : start + len(block)], vectors, np.zeros(len(block)))
        residuals = np.abs(np.subtract(fitted, block, out=fitted), out=fitted)
        residual_sum_squares += np.vdot(residuals, residuals)
        distance_sum_squares += np.vdot(block, block)
        row, column = divmod(int(residuals.argmax()), len(matrix))
        largest_residual = max(largest_residual, (residuals[row, column], start + row, column))
    misfit, rms_distance = np.sqrt(np.array([residual_sum_squares, distance_sum_squares]) / matrix.size)
    max_residual, row, column = largest_residual
    if misfit > MAX_MISFIT * rms_distance or max_residual > max(0.25 * rms_distance, 7 * misfit):
        asymmetry = abs(float(matrix[row, column]) - float(matrix[column, row]))
        cause = (
            "it is not symmetric"
            if asymmetry > max_residual / 2
            else "no views have these Euclidean distances"
        )
        raise DistanceError(
            f"distances is not a distance matrix: {cause}. The relative residual of the best fit is "
            f"{misfit / rms_distance:.0%}, and the largest residual is at [{row}, {column}]. "
            "Are the distances squared, or not Euclidean?"
        )
    return Embedding(vectors, float(misfit))


def compute_distances(coordinates: FloatArray, vectors: FloatArray, span_distance: FloatArray) -> FloatArray:
    """Return the distances (m, n) to `vectors` of points at `span_distance` above `coordinates` (m, d)."""
    squared = coordinates @ (-2 * vectors.T)
    squared += ((coordinates**2).sum(1) + span_distance**2)[:, None]
    squared += (vectors**2).sum(1)
    return np.sqrt(np.maximum(squared, 0, out=squared), out=squared)


def _iterate_row_blocks(matrix: DistanceMatrix) -> Iterator[tuple[int, FloatArray]]:
    """Yield the index of the first row of each block of `matrix`, and the block in float64."""
    row_count = max(_BLOCK_SIZE // matrix.shape[1], 1)
    for start in range(0, len(matrix), row_count):
        yield start, np.asarray(matrix[start : start + row_count], float)
