"""Loading of the arrays of NumPy and MATLAB files, and of the text of workbooks and gzip files."""

import csv
import gzip
import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesview.data import limits
from bayesview.io.matlab import load_mat_file
from bayesview.io.options import DimensionError, NoLandmarksError

NamedArrays = dict[str, NDArray[Any]]

CELL_ARRAY_SUFFIX = "{:}"  # Marks a cell array of equally shaped matrices, stacked along the first axis.


class ArrayFile(NamedTuple):
    """The `arrays` of a file. Their conventional axis order depends on `is_matlab`."""

    arrays: NamedArrays
    is_matlab: bool


@contextmanager
def convert_to_value_error(format_name: str) -> Iterator[None]:
    """Re-raise any exception as a ValueError that names `format_name`: loaders raise many types."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (DimensionError, NoLandmarksError):
        raise
    except Exception as error:
        cause = str(error).rstrip(".") or type(error).__name__
        if "allow_pickle" in cause or "Python objects" in cause:
            cause = "it contains pickled objects, which are never loaded. Save arrays of numbers or strings"
        raise ValueError(f"it cannot be read as {format_name} data: {cause}.") from None


def load_numpy_arrays(path: Path, is_zip: bool) -> ArrayFile:
    """Load the arrays of the .npz file at `path`, or the array of an .npy file under the name "array"."""
    with convert_to_value_error("NumPy"):
        if not is_zip:
            return ArrayFile({"array": np.load(path, mmap_mode="r", allow_pickle=False)}, is_matlab=False)
        with zipfile.ZipFile(path) as archive:
            if not any(name.endswith(".npy") for name in archive.namelist()):
                raise ValueError("it is a zip file with no .npy member. Extract it, or save it as .xlsx")
            limits.check_unpacked(sum(member.file_size for member in archive.infolist()), path.stat().st_size)
            with np.load(path, allow_pickle=False) as file:
                return ArrayFile({name: np.asarray(array) for name, array in file.items()}, is_matlab=False)


def load_matlab_arrays(path: Path) -> ArrayFile:
    """Load the arrays of the MAT-file at `path`, named as in MATLAB: `a.b` is a field, `a{1}` a cell."""
    with convert_to_value_error("MATLAB"):
        arrays = _flatten_variable("", load_mat_file(path))
        return ArrayFile({name: array for name, array in arrays if not name.startswith(("__", "#"))}, True)


def _flatten_variable(name: str, value: Any) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the qualified name and the array of each leaf of `value`, the MATLAB variable `name`."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.ravel().tolist()
    if isinstance(value, dict):
        for key in sorted(value):
            yield from _flatten_variable(f"{name}.{key}".lstrip("."), value[key])
    elif not isinstance(value, list):
        yield name, np.atleast_1d(value)
    elif all(np.isscalar(cell) for cell in value):
        yield name, np.array(value)
    elif len(shapes := {getattr(cell, "shape", ()) for cell in value}) == 1 and len(shapes.pop()) == 2:
        yield name + CELL_ARRAY_SUFFIX, np.stack(value)
    else:
        for index, cell in enumerate(value, 1):
            yield from _flatten_variable(f"{name}{{{index}}}", cell)


def is_workbook(path: Path) -> bool:
    """Return whether the zip file `path` is an Excel workbook."""
    with convert_to_value_error("zip"), zipfile.ZipFile(path) as archive:
        return "xl/workbook.xml" in archive.namelist()


def load_worksheets(path: Path) -> dict[str, str]:
    """Return each worksheet of the .xlsx file `path` as CSV text, with the values of its formulas."""
    import openpyxl  # Deferred, since few runs need it.

    worksheets = {}
    with convert_to_value_error("Excel"), path.open("rb") as file:
        unpacked_size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        limits.check_unpacked(unpacked_size, path.stat().st_size)
        for worksheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            worksheet.reset_dimensions()  # Some programs write wrong ones.
            rows, width = [], 0
            for row in worksheet.values:
                rows.append(row)
                width = max(width, len(row))
                limits.check_cell_count(len(rows) * width, path.stat().st_size)
            text = io.StringIO()
            csv.writer(text, lineterminator="\n").writerows(
                [*row, *[""] * (width - len(row))] for row in rows
            )
            worksheets[worksheet.title] = text.getvalue()
    return worksheets


def decompress_if_gzip(content: bytes) -> bytes:
    """Return `content`, decompressed within the size limits if it is gzip data."""
    if not content.startswith(b"\x1f\x8b"):
        return content
    with convert_to_value_error("gzip"), gzip.open(io.BytesIO(content)) as file:
        output = io.BytesIO()
        while output.write(file.read(2**24)):
            limits.check_unpacked(output.tell(), len(content))
        return output.getvalue()
