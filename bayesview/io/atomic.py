"""Atomic replacement of a file or directory."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory


def check_writable(path: Path, is_directory: bool = False) -> None:
    """Raise the OSError that writing the file or directory `path` would meet. Nothing is left on disk.

    A file without any write permission is refused even for the superuser, since a rename ignores its mode.
    """
    if _is_special_file(path) and not is_directory:
        return
    target = Path(os.path.realpath(path))
    try:
        existing = next(candidate for candidate in (target, *target.parents) if _exists(candidate))
        if existing == target and target.is_dir() != is_directory:
            raise OSError(code := errno.ENOTDIR if is_directory else errno.EISDIR, os.strerror(code))
        if not (existing.stat().st_mode & 0o222 and os.access(existing, os.W_OK)):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        with TemporaryDirectory(prefix=".bayesview-", dir=existing if existing.is_dir() else existing.parent):
            pass
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextmanager
def write_atomically(path: Path, is_directory: bool = False) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block exits without an exception.

    What is replaced passes on its permissions, and its owner and group as far as this user may set them.
    """
    if _is_special_file(path):
        yield path  # A pipe or device must be written directly, since a rename would replace it.
        return
    check_writable(path, is_directory)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".bayesview-", dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        yield temporary_path
        if path.exists():
            _copy_permissions(path, temporary_path)
        temporary_path.replace(path)


def _exists(path: Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, raise if a parent is a file or the name invalid."""
    try:
        path.stat()
    except FileNotFoundError:
        return False
    return True


def _is_special_file(path: Path) -> bool:
    return path.exists() and not path.is_file() and not path.is_dir()


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the owner, group, mode and access control list of `source`, but not its times."""
    status = source.stat()
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(destination, owner, group)
    shutil.copystat(source, destination)
    os.utime(destination)
