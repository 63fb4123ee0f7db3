"""Loaders for the image data sets in the directory `BAYESVIEW_DATA`."""

import numpy as np
from datasets import get_data_directory
from numpy.typing import NDArray

from bayesview.io import Images, read_coil, read_eth80


def load_coil() -> Images:
    """Load COIL-20."""
    return read_coil(get_data_directory() / "coil20" / "coil-20-proc.zip")


def load_eth80() -> Images:
    """Load ETH-80 at 128 x 128 pixels."""
    return read_eth80(get_data_directory() / "eth80" / "eth80-128.zip")


def select_stored_views(images: Images, view_count: int, start_angle: float = 0) -> NDArray[np.bool_]:
    """Return a mask of the `images` at `view_count` evenly spaced angles from `start_angle` degrees."""
    return (images.angles - start_angle) % (360 / view_count) == 0
