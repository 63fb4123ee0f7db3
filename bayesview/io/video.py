"""Lazy reading of frames from a video file or a directory of images."""

import warnings
from collections.abc import Iterator
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from bayesview import validation
from bayesview.io.extras import cv2
from bayesview.io.images import IMAGE_SUFFIXES, Image, ImageFiles, convert_image, open_images

_MAX_UNDECODABLE_RUN = 1000  # The consecutive failures after which a video counts as ended.
_INDEXED_SUFFIXES = (".avi", ".mp4", ".mov", ".m4v")  # Other containers only estimate their frame count.


def read_frames(
    path: str | PathLike[str], start: int = 0, stop: int | None = None, step: int = 1
) -> Iterator[Image]:
    """Iterate over the frames of a video, and decode them on demand.

    Parameters
    ----------
    path : str or path-like
        A video file, a TIFF stack, or a directory whose images are the frames in natural order.
    start, stop, step : int
        The frame indices to read, as in `range`. `stop=None` reads to the end.

    Returns
    -------
    iterator of ndarray
        float32 frames from 0 to 1, of shape (height, width) or, for RGB, (height, width, 3). They are
        rotated as the file's header says. A frame that cannot be decoded is replaced by its neighbor,
        with a warning, so that later frames keep their indices.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from PIL import Image
    >>> from bayesview.appearance import read_frames
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     for index in range(4):
    ...         Image.new("L", (8, 6)).save(pathlib.Path(directory, f"{index}.png"))
    ...     [frame.shape for frame in read_frames(directory, step=2)]
    [(6, 8), (6, 8)]
    """
    path = Path(path)
    start, step = validation.validate_count(start, "start", 0), validation.validate_count(step, "step")
    if path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES:
        return iter(ImageFiles(cast(ImageFiles, open_images(path).images).pages[start:stop:step], None))
    path.open("rb").close()  # Raises OSError for an unreadable path, which OpenCV does not report.
    return (convert_image(frame[..., ::-1]) for frame in islice(_decode_video(path), start, stop, step))


def _decode_video(path: Path) -> Iterator[NDArray[np.uint8]]:
    """Yield the BGR frames (height, width, 3) of the video at `path`, and warn of any that are lost."""
    capture = cv2.VideoCapture(str(path.resolve()))
    try:
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # The default differs between versions of OpenCV.
        previous_frame, frame_count, failure_count = None, 0, 0
        while failure_count < _MAX_UNDECODABLE_RUN:
            has_frame, frame = capture.read()
            if not has_frame:
                failure_count += 1
                continue
            if failure_count:
                warnings.warn(
                    f"{path}: {failure_count} frames from index {frame_count} on cannot be decoded, and are "
                    "replaced by a neighboring frame.",
                    stacklevel=2,
                )
            yield from [frame if previous_frame is None else previous_frame] * failure_count + [frame]
            previous_frame, frame_count, failure_count = frame, frame_count + failure_count + 1, 0
        if not frame_count:
            raise ValueError(f"{path} is damaged, or is not a supported video.")
        declared_count = capture.get(cv2.CAP_PROP_FRAME_COUNT)
        if frame_count < (
            declared_count if path.suffix.lower() in _INDEXED_SUFFIXES else 0.9 * declared_count - 1
        ):
            warnings.warn(
                f"{path} ends after {frame_count} of its {declared_count:.0f} frames.", stacklevel=2
            )
    finally:
        capture.release()
