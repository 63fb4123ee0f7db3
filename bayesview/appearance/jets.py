"""Gabor jets, and graphs with a jet at each node."""

from functools import cache
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft

from bayesview import validation
from bayesview.appearance.base import ImageSimilarity
from bayesview.appearance.preprocessing import normalize_exposure
from bayesview.appearance.types import ComplexArray, ImageBatch, RealArray
from bayesview.backend.batching import split_range
from bayesview.backend.threads import map_threads
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.io.images import Image, convert_images, convert_to_gray

_IMAGE_SIZE, _STRIDE, _PADDING = 64, 4, 8  # In pixels.
_GRAPH_BATCH_SIZE = 256  # Stored graphs per matrix product.

_JetArray = TypeVar("_JetArray", RealArray, ComplexArray)


def _build_grid(coordinates: IndexArray) -> IndexArray:
    """Return all (row, column) pairs of `coordinates`, in row-major order."""
    return np.stack(np.meshgrid(coordinates, coordinates, indexing="ij"), -1).reshape(-1, 2)


_NODES = _build_grid(np.arange(3, 14, 2))  # In units of _STRIDE.
_OFFSETS_3X3 = _build_grid(np.arange(-1, 2))
_OFFSETS_5X5 = _build_grid(np.arange(-2, 3))


@cache
def _build_gabor_spectra() -> RealArray:
    """Return zero-mean Gabor filter spectra: 5 frequencies half an octave apart, by 8 orientations."""
    axis = 2 * np.pi * fft.fftfreq(_IMAGE_SIZE + 2 * _PADDING)
    frequencies = axis + 1j * axis[:, None]
    wave_vectors = np.outer(np.pi / 2 * 2 ** (-np.arange(5) / 2), np.exp(1j * np.pi * np.arange(8) / 8))
    centers = wave_vectors.reshape(-1, 1, 1)
    precisions = np.pi**2 / 2 / np.abs(centers) ** 2
    dc_correction = np.exp(-precisions * (np.abs(frequencies) ** 2 + np.abs(centers) ** 2))
    return (np.exp(-precisions * np.abs(frequencies - centers) ** 2) - dc_correction).astype(np.float32)


def _compute_jets(image: Image, stride: int) -> ComplexArray:
    """Return the unit-norm jets (rows, columns, 41) of `image` at every `stride` pixels.

    The 41st component is a constant, which makes the jets of uniform regions similar.
    """
    spectra = (
        fft.fft2(np.pad(convert_to_gray(normalize_exposure(image)), _PADDING, "edge"))
        * _build_gabor_spectra()
    )
    size, margin = (_IMAGE_SIZE + 2 * _PADDING) // stride, _PADDING // stride
    aliased = spectra.reshape(40, stride, size, stride, size).mean((1, 3))  # Subsamples the responses.
    responses = np.moveaxis(fft.ifft2(aliased)[:, margin:-margin, margin:-margin], 0, -1)
    jets = np.pad(responses, ((0, 0), (0, 0), (0, 1)), constant_values=0.01)
    return jets / np.linalg.norm(jets, axis=-1, keepdims=True)


def compute_jet_magnitudes(image: Image) -> RealArray:
    """Return the magnitudes (16, 16, 41) of the jets of a 64 x 64 `image` at every fourth pixel."""
    return np.abs(_compute_jets(image, _STRIDE))


def _sample_jets(jets: _JetArray, positions: IndexArray) -> _JetArray:
    """Index `jets` (..., rows, columns, 41) at `positions` (..., 2), clipped to the image."""
    return jets[..., *np.moveaxis(np.clip(positions, 0, jets.shape[-2] - 1), -1, 0), :]


def _match_elastically(similarities: RealArray, stiffness: float) -> tuple[RealArray, IndexArray]:
    """Maximize over deformations, given `similarities` (nodes, 25, graphs) at each of `_OFFSETS_5X5`.

    The graph translates by one of `_OFFSETS_3X3`. Each node then moves by another, at a cost of `stiffness`
    times its squared length. Returns the mean penalized similarity (graphs,) and translation (graphs, 2).
    """
    grid = similarities.reshape(len(similarities), 5, 5, -1)
    grid = np.maximum(grid[:, 1:-1], np.maximum(grid[:, :-2], grid[:, 2:]) - stiffness)
    grid = np.maximum(grid[:, :, 1:-1], np.maximum(grid[:, :, :-2], grid[:, :, 2:]) - stiffness)
    scores = grid.mean(0).reshape(9, -1)
    return scores.max(0), _OFFSETS_3X3[scores.argmax(0)]


class Jets(ImageSimilarity):
    """The magnitudes of Gabor jets on a rigid 6 x 6 grid, after Lades et al.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.appearance import Jets
    >>> Jets().represent([np.tri(64)]).shape
    (1, 36, 41)
    """

    _image_size = _IMAGE_SIZE

    def describe(self, image: Image) -> RealArray:
        """Return the jet magnitudes of `image` at each node."""
        return _sample_jets(compute_jet_magnitudes(image), _NODES) / np.sqrt(len(_NODES))


class ElasticGraph(Jets):
    """Elastic graph matching: a stored grid of jets translates and deforms to fit the target.

    One step is a sixteenth of the image. The grid may move one step, and each node one more. The
    optimal deformation is found exactly.

    Parameters
    ----------
    stiffness : float
        Penalty per squared step of a node, in units of jet similarity.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.appearance import ElasticGraph
    >>> images = np.random.default_rng(0).random((2, 64, 64))
    >>> ElasticGraph().fit(images).transform(np.roll(images, 4, axis=2)).argmin(1).tolist()
    [0, 1]
    """

    def __init__(self, stiffness: float = 0.02) -> None:
        self.stiffness = stiffness

    def describe(self, image: Image) -> RealArray:
        """Return the jet magnitudes of `image` at every step."""
        return compute_jet_magnitudes(image)

    def compare(self, targets: RealArray, stored: RealArray) -> FloatArray:
        """Return sqrt(2 - 2 s), of shape (targets, stored), for the mean penalized jet similarity s."""
        stiffness = validation.validate_positive(self.stiffness, "stiffness", allow_zero=True)
        graphs = np.moveaxis(_sample_jets(stored, _NODES), 0, -1)
        batches = [
            np.ascontiguousarray(graphs[..., rows]) for rows in split_range(len(stored), _GRAPH_BATCH_SIZE)
        ]

        def score_target(target: RealArray) -> RealArray:
            candidates = _sample_jets(target, _NODES[:, None] + _OFFSETS_5X5)
            return np.concatenate([_match_elastically(candidates @ batch, stiffness)[0] for batch in batches])

        return np.sqrt(np.maximum(2 - 2 * np.array(map_threads(score_target, targets), float), 0))


class BunchGraph(Jets):
    """Jets at nodes that a bunch graph localizes, after Wiskott et al.

    Each node is scored by the best jet in its bunch, so a view can combine parts of several stored images.
    The jet magnitudes localize a node to one step, and the phases of the best jet to one pixel.

    Parameters
    ----------
    size : int
        Maximum number of stored images in the bunch.
    stiffness : float
        As in `ElasticGraph`.
    random_state : int
        Seed for selecting those images.

    Examples
    --------
    >>> import numpy as np
    >>> from bayesview.appearance import BunchGraph
    >>> nodes, scores = BunchGraph().fit([np.tri(64)]).match([np.tri(64)])
    >>> nodes.shape, scores.round(3).tolist()
    ((1, 36, 2), [1.0])
    """

    def __init__(self, size: int = 70, *, stiffness: float = 0.02, random_state: int = 0) -> None:
        self.size, self.stiffness, self.random_state = size, stiffness, random_state

    def describe(self, image: Image) -> RealArray:
        """Return the jet magnitudes of `image` at the localized nodes."""
        jets = _compute_jets(image, 1)
        return np.abs(_sample_jets(jets, self._localize_nodes(jets)[0])) / np.sqrt(len(_NODES))

    def match(self, X: ImageBatch) -> tuple[FloatArray, FloatArray]:
        """Localize the graph in each image.

        Parameters
        ----------
        X : array_like, list of array_like or Images
            The target images.

        Returns
        -------
        nodes : ndarray of shape (images, 36, 2)
            x and y, as fractions of the side of the padded square image.
        scores : ndarray of shape (images,)
            The mean penalized jet similarity.
        """
        matches = self._map_images(lambda image: self._localize_nodes(_compute_jets(image, 1)), X)
        nodes, scores = zip(*matches, strict=True)
        return np.array(nodes)[..., ::-1] / _IMAGE_SIZE, np.array(scores, float)

    def _localize_nodes(self, jets: ComplexArray) -> tuple[IndexArray, float]:
        """Return the pixel positions (nodes, 2) of the best match to the dense `jets`, and its score."""
        stiffness = validation.validate_positive(self.stiffness, "stiffness", allow_zero=True)
        nodes = np.arange(len(_NODES))
        similarities = np.abs(_sample_jets(jets, _STRIDE * (_NODES[:, None] + _OFFSETS_5X5))) @ np.abs(
            self.bunch_
        )
        max_similarities = similarities.max(-1)
        (score,), (translation,) = _match_elastically(max_similarities[..., None], stiffness)
        reachable = (translation + _OFFSETS_3X3 + 2) @ [5, 1]  # Indices into _OFFSETS_5X5.
        best = reachable[(max_similarities[:, reachable] - stiffness * (_OFFSETS_3X3**2).sum(1)).argmax(1)]
        best_jets = self.bunch_[nodes, :, similarities[nodes, best].argmax(1), None]
        pixels = _STRIDE * (_NODES + _OFFSETS_5X5[best])[:, None] + _OFFSETS_5X5
        return pixels[nodes, (_sample_jets(jets, pixels) @ best_jets.conj()).real.argmax(1)[:, 0]], score

    def _fit_extractor(self, X: ImageBatch, y: ArrayLike | None) -> None:
        images = convert_images(X)
        order = np.random.default_rng(self.random_state).permutation(len(images))
        selected = [images[index] for index in order[: validation.validate_count(self.size, "size")]]
        graphs = self._map_images(lambda image: _sample_jets(_compute_jets(image, _STRIDE), _NODES), selected)
        self.bunch_ = np.stack(graphs, -1)  # (nodes, 41, size)
