"""The pages of an image file, and their pixels as the file's header defines them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import PIL.Image
import PIL.ImageOps
from numpy.typing import NDArray
from PIL.ExifTags import Base as Tag

from bayesview.io.extras import MissingExtraError

# The further images in these formats are previews, depth maps or layers, and not other views.
_SINGLE_VIEW_FORMATS = ("MPO", "PSD")
_TIFF_PREVIEW_OR_MASK = 0b101  # Bits of NewSubfileType.
_TIFF_WHITE_IS_ZERO, _TIFF_SIGNED_INTEGER = 0, 2


@contextmanager
def open_image(file: Path | IO[bytes], name: str) -> Iterator[PIL.Image.Image]:
    """Yield `file` opened by Pillow. A failure to decode it raises a ValueError that calls it `name`."""
    try:
        with PIL.Image.open(file) as pillow_image:
            yield pillow_image
    except (FileNotFoundError, PermissionError, MissingExtraError):
        raise
    except Exception as error:  # Pillow's decoders raise many exception types.
        cause = "its format is unknown" if isinstance(error, PIL.UnidentifiedImageError) else error
        raise ValueError(
            f"{name} is damaged, or is not a supported image: {str(cause).rstrip('.')}."
        ) from None


def list_pages(path: Path) -> list[int]:
    """Return the indices of the pages or frames of the image file `path` that are views."""
    with open_image(path, str(path)) as pillow_image:
        count = 1 if pillow_image.format in _SINGLE_VIEW_FORMATS else getattr(pillow_image, "n_frames", 1)
        if not hasattr(pillow_image, "tag_v2"):
            return list(range(count))
        pages = []
        for page in range(count):
            pillow_image.seek(page)
            if not pillow_image.tag_v2.get(Tag.NewSubfileType, 0) & _TIFF_PREVIEW_OR_MASK:
                pages.append(page)
        return pages or [0]


def extract_pixels(pillow_image: PIL.Image.Image) -> NDArray[Any]:
    """Return the pixels of `pillow_image` as grayscale, RGB or RGBA, with its EXIF orientation applied.

    Grayscale of 9 to 16 bits is returned from 0 to 1, by the bit depth and polarity in the header.
    """
    upright = PIL.ImageOps.exif_transpose(pillow_image)
    if not upright.mode.startswith(("I", "F")):
        mode = "RGBA" if upright.has_transparency_data else "L" if upright.mode in ("1", "L") else "RGB"
        return np.asarray(upright.convert(mode))
    pixels, tags = np.asarray(upright), getattr(pillow_image, "tag_v2", {})
    is_16_bit = upright.mode.startswith("I;16") or (
        upright.mode == "I" and pillow_image.format in ("PNG", "PPM")
    )
    bit_count = np.ravel(tags.get(Tag.BitsPerSample, 16 if is_16_bit else 32))[0]
    if bit_count > 16:
        return pixels  # No image fills the range of these types, so the white level is inferred.
    is_signed = np.ravel(tags.get(Tag.SampleFormat, 1))[0] == _TIFF_SIGNED_INTEGER
    white_level = np.ravel(tags.get(Tag.MaxSampleValue, 0))[0] or 2 ** (bit_count - is_signed) - 1
    values = np.clip(pixels / np.float32(white_level), 0, 1)
    if tags.get(Tag.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO:
        values = 1 - values
    if "transparency" in upright.info:
        return np.dstack([values, pixels != upright.info["transparency"]])
    return values
