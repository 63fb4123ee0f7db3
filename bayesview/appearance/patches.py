"""Extraction and sampling of square patches."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bayesview.appearance.types import RealArray


def extract_patches(feature_map: RealArray, size: int) -> RealArray:
    """Return every `size` by `size` window of `feature_map` (height, width, ...) as a row."""
    windows = sliding_window_view(feature_map, (size, size), (0, 1))
    return windows.reshape(windows.shape[0] * windows.shape[1], -1)


def sample_patches(
    feature_maps: Sequence[RealArray], size: int, count: int, rng: np.random.Generator
) -> RealArray:
    """Draw `count` patches: each from a random one of `feature_maps`, in proportion to its contrast."""
    samples = []
    map_indices, sample_counts = np.unique(rng.integers(len(feature_maps), size=count), return_counts=True)
    for map_index, sample_count in zip(map_indices, sample_counts, strict=True):
        patches = extract_patches(feature_maps[map_index], size)
        contrast = patches.std(1).astype(float) + 1e-9
        samples.append(patches[rng.choice(len(patches), sample_count, p=contrast / contrast.sum())])
    return np.concatenate(samples)
