"""Readers for local copies of COIL-20, COIL-100 and ETH-80, as directories or zip files."""

import io
import re
import zipfile
from itertools import pairwise
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from bayesview.data import limits
from bayesview.data.names import argsort_naturally, to_name_array
from bayesview.io.images import (
    IMAGE_SUFFIXES,
    Image,
    Images,
    convert_to_gray,
    decode,
    find_image_files,
)

_COIL_STEM = re.compile(r"(?P<label>obj\d+)__(?P<pose>\d+)")
_ETH80_STEM = re.compile(
    r"(?P<label>(?P<category>[a-z]+)\d+)-(?P<polar>\d{3})-(?P<azimuth>\d{3})(?P<mask>-map)?"
)


class _Entry(NamedTuple):
    """An image of a data set, with the match of its file's stem."""

    file_name: str
    match: re.Match[str]
    image: Image


def read_coil(path: str | PathLike[str]) -> Images:
    """Read COIL-20 (Nene, Nayar and Murase 1996) or COIL-100, sorted by object and then by angle.

    Parameters
    ----------
    path : str or path-like
        A directory or zip file with images named like obj1__0.png, at any depth.

    Returns
    -------
    Images
        With `angles` (images,) in degrees. COIL-100's file names are in degrees, and COIL-20's in steps of 5.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from PIL import Image
    >>> from bayesview import read_coil
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     for pose in range(3):
    ...         Image.new("L", (8, 8)).save(pathlib.Path(directory, f"obj1__{pose}.png"))
    ...     read_coil(directory).angles.tolist()
    [0.0, 5.0, 10.0]
    """
    entries = _read_entries(Path(path), _COIL_STEM, "obj1__0.png")
    poses = np.array([int(entry.match["pose"]) for entry in entries])
    degrees_per_pose = 5.0 if poses.max() < 72 and (poses % 5).any() else 1.0
    return Images(
        [entry.image for entry in entries],
        to_name_array(entry.match["label"] for entry in entries),
        to_name_array(entry.file_name for entry in entries),
        angles=poses * degrees_per_pose,
    )


def read_eth80(path: str | PathLike[str]) -> Images:
    """Read ETH-80 (Leibe and Schiele 2003).

    Parameters
    ----------
    path : str or path-like
        A directory or zip file with images named like apple1-066-027.png, at any depth.

    Returns
    -------
    Images
        With `labels` such as cow3, `categories` such as cow, and `angles` (images, 2): the polar angle and
        the azimuth, in degrees. `masks` is None if `path` contains no masks.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from PIL import Image
    >>> from bayesview import read_eth80
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     Image.new("RGB", (8, 8)).save(pathlib.Path(directory, "cow3-090-045.png"))
    ...     images = read_eth80(directory)
    >>> images.categories.tolist(), images.angles.tolist()
    (['cow'], [[90.0, 45.0]])
    """
    entries = _read_entries(Path(path), _ETH80_STEM, "apple1-066-027.png")
    masks = {
        entry.match[0].removesuffix("-map"): convert_to_gray(entry.image) > 0.5
        for entry in entries
        if entry.match["mask"]
    }
    if not (entries := [entry for entry in entries if not entry.match["mask"]]):
        raise ValueError(f"{path} contains {len(masks)} masks, but no images.")
    if masks and (unmasked := [entry.file_name for entry in entries if entry.match[0] not in masks]):
        raise ValueError(f"{path}: {unmasked[0]} has no mask, although other images have one.")
    return Images(
        [entry.image for entry in entries],
        to_name_array(entry.match["label"] for entry in entries),
        to_name_array(entry.file_name for entry in entries),
        angles=np.array([entry.match.group("polar", "azimuth") for entry in entries], float),
        categories=to_name_array(entry.match["category"] for entry in entries),
        masks=[masks[entry.match[0]] for entry in entries] if masks else None,
    )


def _read_entries(path: Path, stem_pattern: re.Pattern[str], example_name: str) -> list[_Entry]:
    """Read each image in `path` whose stem matches `stem_pattern`, in natural order."""

    def match_stem(member: str) -> re.Match[str] | None:
        member_path = PurePosixPath(member)
        is_image = member_path.suffix.lower() in IMAGE_SUFFIXES
        return stem_pattern.fullmatch(member_path.stem) if is_image else None

    if path.is_dir():
        members = [file.as_posix() for file in find_image_files(path)]
        images = {member: decode(path / member, str(path / member)) for member in filter(match_stem, members)}
    else:
        with path.open("rb") as file:
            try:
                archive = zipfile.ZipFile(file)
                limits.check_unpacked(sum(info.file_size for info in archive.infolist()), path.stat().st_size)
                contents = {member: archive.read(member) for member in filter(match_stem, archive.namelist())}
            except Exception as error:  # zipfile raises many exception types on a corrupt archive.
                raise ValueError(
                    f"{path} is not a directory, and cannot be read as a zip file: {error}"
                ) from None
        images = {
            member: decode(io.BytesIO(content), f"{member} in {path}") for member, content in contents.items()
        }
    entries = [
        _Entry(PurePosixPath(member).name, match, image)
        for member, image in images.items()
        if (match := match_stem(member))
    ]
    if not entries:
        raise ValueError(f"{path} contains no image with a name such as {example_name}.")
    entries = [entries[index] for index in argsort_naturally([entry.match[0] for entry in entries])]
    for entry, next_entry in pairwise(entries):
        if entry.match[0] == next_entry.match[0]:
            raise ValueError(
                f"{path} contains {entry.file_name} twice. Pass a directory with one version of the data set."
            )
    return entries
