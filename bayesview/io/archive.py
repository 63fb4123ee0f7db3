"""The container of a saved estimator: a zip archive of `bayesview.json` and numbered .npy files."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bayesview.data import limits
from bayesview.io.atomic import write_atomically

FORMAT_VERSION = 2
_INDEX_NAME = "bayesview.json"
_ZIP_HEADER_SIZE = 30  # The bytes of a zip file before the name of its first member.

JSONValue: TypeAlias = Any
"""A value that `json` can serialize. Its structure is checked when it is decoded, not statically."""


class UnsupportedVersionError(ValueError):
    """The file's format version is greater than `FORMAT_VERSION`."""


class Archive(NamedTuple):
    """The JSON `content` of a file, the `arrays` that it refers to by index, and its format `version`."""

    content: JSONValue
    arrays: list[NDArray[Any]]
    version: int


def write_archive(path: Path, content: JSONValue, arrays: Sequence[NDArray[Any]]) -> None:
    """Write `content` and `arrays` to `path` atomically."""
    index = {"format": "bayesview observer", "version": FORMAT_VERSION, "content": content}
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_INDEX_NAME), json.dumps(index, indent=1))
        for array_index, array in enumerate(arrays):
            with archive.open(f"{array_index}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)


def is_archive(path: Path) -> bool:
    """Return whether `path` is a file whose first zip member has the name that `write_archive` gives it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(_ZIP_HEADER_SIZE + len(_INDEX_NAME))[_ZIP_HEADER_SIZE:] == _INDEX_NAME.encode()


def read_archive(path: Path) -> Archive:
    """Read the archive at `path`. A corrupt file may raise an exception of almost any type."""
    with zipfile.ZipFile(path) as archive:
        limits.check_unpacked(sum(member.file_size for member in archive.infolist()), path.stat().st_size)
        index = json.loads(archive.read(_INDEX_NAME))
        if index["version"] > FORMAT_VERSION:
            raise UnsupportedVersionError(
                f"{path} has format version {index['version']}, which is newer than version "
                f"{FORMAT_VERSION}, the latest that this bayesview reads. Upgrade bayesview."
            )
        if corrupt_member := archive.testzip():
            raise ValueError(f"the checksum of {corrupt_member} is wrong")
        arrays = []
        for array_index in range(len(archive.infolist()) - 1):
            with archive.open(f"{array_index}.npy") as file:
                arrays.append(np.lib.format.read_array(file, allow_pickle=False))
    return Archive(index["content"], arrays, index["version"])
