"""Decoding of one file or in-memory table into a document, and dispatch to the reader of its format."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from bayesview.data import limits
from bayesview.data.placeholders import mask_placeholders
from bayesview.data.views import Views
from bayesview.io import containers, hdf5
from bayesview.io.formats import FORMATS, DocumentKind, Format, long_table, openpose
from bayesview.io.options import DimensionError, NoLandmarksError, ReadOptions
from bayesview.io.table_parser import FrameTable, iter_candidate_tables
from bayesview.io.text import Text, decode_text

_Document = tuple[DocumentKind, Any]


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Re-raise parse errors as a ValueError whose message starts with `path`."""
    try:
        yield
    except (json.JSONDecodeError, msgspec.ValidationError, RecursionError) as error:
        raise ValueError(f"{path}: its JSON is damaged, or has an unexpected structure: {error}.") from None
    except (DimensionError, NoLandmarksError) as error:
        raise type(error)(f"{path}: {error}") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def read_file(options: ReadOptions) -> Views:
    """Read the file `options.path`, whose container is detected from its first bytes."""
    path = options.path
    with add_path_to_errors(path), path.open("rb") as file:
        limits.check_byte_count(path.stat().st_size)
        if path.is_char_device() or path.is_block_device():
            raise ValueError("this is a device, not a file.")
        magic = file.peek(8)
        is_zip = magic.startswith((b"PK\x03\x04", b"PK\x05\x06"))
        if is_zip and containers.is_workbook(path):
            return _read_workbook(options)
        if is_zip or magic.startswith(b"\x93NUMPY"):
            return _read_document([("arrays", containers.load_numpy_arrays(path, is_zip))], options)
        if magic.startswith((b"MATLAB 5", b"MATLAB 7")) or path.suffix.lower() == ".mat":
            return _read_document([("arrays", containers.load_matlab_arrays(path))], options)
        if magic.startswith(b"\x89HDF"):
            return _read_hdf5(options)
        if magic.startswith(b"\xd0\xcf\x11\xe0"):
            raise ValueError("it is an old or encrypted Office file. Save it as .xlsx or CSV.")
        text = Text(decode_text(containers.decompress_if_gzip(file.read())))
        return _read_document(_iter_text_documents(text), options)


def read_in_memory(data: Any, options: ReadOptions) -> Views:
    """Read `data`: a pandas DataFrame, or an xarray Dataset or DataArray."""
    with add_path_to_errors(Path(type(data).__name__)):
        if isinstance(data, pd.DataFrame):
            return _read_document([("table", FrameTable(data))], options)
        dataset = data if hasattr(data, "data_vars") else data.to_dataset(name="position", promote_attrs=True)
        return _read_document([("dataset", dataset)], options)


def is_openpose_file(path: Path) -> bool:
    """Return whether the JSON file `path` is a frame of OpenPose's output."""
    return isinstance(document := _load_json(path), dict) and "people" in document


def read_frames(file_names: list[str], options: ReadOptions) -> Views:
    """Read the OpenPose files `file_names`, which lie beside `options.path`, as the frames of one video."""
    documents = {Path(name).stem: _load_json(options.path.with_name(name)) for name in file_names}
    with add_path_to_errors(options.path):
        file_format, _ = _find_format([("json", next(iter(documents.values())))])
        return _finish_views(openpose.read_frames(documents, options), file_format, options)


def _load_json(path: Path) -> Any:
    with add_path_to_errors(path):
        return json.loads(decode_text(path.read_bytes()))


def _iter_text_documents(text: Text) -> Iterator[_Document]:
    if re.match(r"\s*(\{|\[\s*[{\]])", text.prefix):
        yield "json", json.loads(str(text))  # Unlike msgspec, json accepts the NaN that Python writes.
        raise NoLandmarksError("its JSON is not COCO keypoints, OpenPose output or Slicer markups.")
    yield "text", text
    yield from (("table", table) for table in iter_candidate_tables(text))


def _read_hdf5(options: ReadOptions) -> Views:
    import h5py  # Deferred, since few runs need it.

    with containers.convert_to_value_error("HDF5"), h5py.File(options.path) as root:
        file = hdf5.Hdf5File(root, options.path.stat().st_size)
        if groups := file.find_groups("pandas_type", "frame", "frame_table"):
            group, options = options.select_part(groups)
            return _read_document([("table", FrameTable(hdf5.read_data_frame(file, group)))], options)
        if "position" in root and "space" in root:
            return _read_document([("dataset", hdf5.read_netcdf(file))], options)
        return _read_document([("hdf5", file)], options)


def _read_workbook(options: ReadOptions) -> Views:
    """Read the worksheet that has landmarks. If several do, `options.variable` names one."""
    worksheets = containers.load_worksheets(options.path)
    matches = {}
    for name, content in worksheets.items():
        with suppress(*([NoLandmarksError] if len(worksheets) > 1 else [])):
            file_format, document = _find_format(_iter_text_documents(Text(content)))
            matches[name] = [(file_format.kind, document)]
    return _read_document(*options.select_part(matches or {"": []}))


def _read_document(documents: Iterable[_Document], options: ReadOptions) -> Views:
    file_format, document = _find_format(documents)
    if file_format.is_in_image_pixels and options.variable in ("pixels", "pixels,ID"):
        options = replace(options, variable=None)  # It is meant for TPS files that are read alongside.
    return _finish_views(file_format.read(document, options), file_format, options)


def _find_format(documents: Iterable[_Document]) -> tuple[Format, Any]:
    """Return the first of the alternative `documents` that a format matches, after that format."""
    missing_columns = ["point", "x", "y"]
    for kind, document in documents:
        for file_format in FORMATS:
            if file_format.kind == kind and file_format.matches(document):
                return file_format, document
        if kind == "table":
            missing_columns = min(missing_columns, long_table.find_missing_columns(document), key=len)
        elif kind in ("hdf5", "dataset"):
            raise NoLandmarksError("it is not data of DeepLabCut, SLEAP, NWB or movement.")
    raise NoLandmarksError(
        "its format is unknown. A table's header must name the columns point, x, y, or pairs such as "
        f"nose_x, nose_y; it lacks {', '.join(missing_columns)}."
    )


def _finish_views(views: Views, file_format: Format, options: ReadOptions) -> Views:
    """Mask the placeholders in `views`, set its coordinate system, and prefix its recordings by the path."""
    options.report.format_name = file_format.name
    options.report.placeholder_count += mask_placeholders(views.coords)
    if file_format.is_in_image_pixels and options.dimensions == 2:
        views = replace(views, unit=views.unit or "pixels", y_axis="down")
    if views.recordings is None:
        return views
    codes, tracks = pd.factorize(views.recordings)
    names = [":".join(filter(None, (options.path.as_posix(), track))) for track in tracks]
    return replace(views, recordings=np.array(names, dtype=object)[codes])
