"""Loading of MAT-files by SciPy, in a worker process: its parser can crash on a corrupt file."""

import multiprocessing
import os
import struct
import sys
import zlib
from concurrent.futures import BrokenExecutor
from functools import cache
from pathlib import Path
from typing import Any

from joblib.externals.loky import ProcessPoolExecutor

from bayesview.data import limits

_COMPRESSED_TYPE = 15
_BASE_MEMORY, _MAX_EXPANSION = 2**30, 32  # Bytes for the interpreter, and for each byte of data.
_IDLE_TIMEOUT = 5  # Seconds. The files of one directory share a worker.


def load_mat_file(path: Path) -> dict[str, Any]:
    """Return the variables of the MAT-file `path`, unless it would exceed the limits once unpacked."""
    from pymatreader import read_mat  # Deferred, since it imports scipy.io, which few runs need.

    limits.check_unpacked(unpacked_size := _get_unpacked_size(path), path.stat().st_size)
    if multiprocessing.current_process().daemon:  # A pool's worker may not start processes.
        return dict(read_mat(path))
    executor = _get_executor(os.getpid())
    try:
        if sys.platform == "linux":  # A corrupt cell array can declare billions of cells.
            import resource

            memory_limit = _BASE_MEMORY + _MAX_EXPANSION * (unpacked_size + path.stat().st_size)
            hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
            executor.submit(resource.setrlimit, resource.RLIMIT_DATA, (memory_limit, hard_limit))
        return dict(executor.submit(read_mat, path.absolute()).result())
    except BrokenExecutor:
        _get_executor.cache_clear()
        raise ValueError("a variable is damaged") from None


@cache
def _get_executor(process_id: int) -> ProcessPoolExecutor:
    """Return the executor of the process `process_id`. A forked process cannot use its parent's."""
    return ProcessPoolExecutor(1, timeout=_IDLE_TIMEOUT, env={"OPENBLAS_NUM_THREADS": "1"})


def _get_unpacked_size(path: Path) -> int:
    """Return the total size that the variables of `path` declare."""
    import h5py

    sizes = []
    if h5py.is_hdf5(path):
        with h5py.File(path) as root:
            root.visititems(lambda _, node: sizes.append(getattr(node, "nbytes", 0)))
        return sum(sizes)
    with path.open("rb") as file:
        tag_format = {b"IM": "<II", b"MI": ">II"}.get(file.read(128)[126:])
        while tag_format and len(tag := file.read(8)) == 8:
            element_type, size = struct.unpack(tag_format, tag)
            if element_type == _COMPRESSED_TYPE:
                inner_tag = zlib.decompressobj().decompress(file.read(size), 8)
                sizes.append(struct.unpack(tag_format, inner_tag)[1])
            else:
                file.seek(size, 1)
    return sum(sizes)
