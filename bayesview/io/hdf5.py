"""Access to HDF5 files within the size limits, and to pandas' two layouts without running their pickles."""

import io
import pickle
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from bayesview.data import limits
from bayesview.data.names import format_name


class Hdf5File:
    """An open h5py `file` of `byte_count` bytes. It counts the bytes that are unpacked."""

    def __init__(self, file: Any, byte_count: int) -> None:
        self.root, self._byte_count, self._unpacked_size = file, byte_count, 0

    def check_dataset(self, dataset: Any) -> None:
        """Raise ValueError if `dataset` is stored in another file, or the total exceeds a size limit."""
        if dataset.external or dataset.is_virtual or dataset.file != self.root:
            raise ValueError(f"the data of {dataset.name} is in another file, which is not read.")
        self._unpacked_size += dataset.nbytes
        limits.check_unpacked(self._unpacked_size, self._byte_count)

    def read_array(self, dataset: Any) -> Any:
        """Check `dataset`, and return its values."""
        self.check_dataset(dataset)
        return dataset[()]

    def read_names(self, path: str) -> list[str]:
        """Return the values of the dataset at `path` as strings, or none if there is no such dataset."""
        values = self.read_array(self.root[path]) if path in self.root else []
        return [format_name(value) for value in np.ravel(values).tolist()]

    def find_groups(self, attribute: str, *values: str) -> dict[str, Any]:
        """Return the groups whose `attribute` is one of `values`, by path."""
        nodes: dict[str, Any] = {}
        self.root.visititems(nodes.__setitem__)
        return {
            path: node for path, node in nodes.items() if format_name(node.attrs.get(attribute)) in values
        }


class _DataUnpickler(pickle.Unpickler):
    """An unpickler of lists, tuples, strings and numbers. It can import, and so call, nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"its column names are a pickle that refers to {module}.{name}, which is never run.")


def read_data_frame(file: Hdf5File, group: Any) -> pd.DataFrame:
    """Read the numeric DataFrame that pandas wrote to `group`, in its table or its fixed layout."""
    if "table" in group:
        rows, attributes = file.read_array(group["table"]), group["table"].attrs
        index = pd.Index(list(map(format_name, rows["index"].tolist())), dtype=object)
        columns = pd.Index(_load_pickle(group.attrs["non_index_axes"])[0][1])
        blocks = [
            (rows[name], pd.Index(_load_pickle(attributes[f"{name}_kind"])))
            for name in _load_pickle(group.attrs["values_cols"])
        ]
    else:
        index, columns = _read_index(file, group, "axis1"), _read_index(file, group, "axis0")
        blocks = [
            (file.read_array(group[f"block{block}_values"]), _read_index(file, group, f"block{block}_items"))
            for block in range(group.attrs["nblocks"])
        ]
    if any(values.dtype.hasobject for values, _ in blocks):
        raise ValueError("its values are pickled objects, which are never loaded. Save them as floats.")
    frames = [pd.DataFrame(values, columns=names) for values, names in blocks]
    frame = pd.concat(frames, axis=1)[columns] if len(frames) > 1 else frames[0]
    return frame.set_axis(index)


def _load_pickle(attribute: Any) -> Any:
    return _DataUnpickler(io.BytesIO(attribute), encoding="utf-8").load()


def _read_index(file: Hdf5File, group: Any, name: str) -> pd.Index:
    """Read the index or MultiIndex `name` of the fixed layout in `group`."""
    if name in group:
        return pd.Index(file.read_names(f"{group.name}/{name}"), dtype=object)
    levels = range(group.attrs[f"{name}_nlevels"])
    return pd.MultiIndex(
        [file.read_names(f"{group.name}/{name}_level{level}") for level in levels],
        [file.read_array(group[f"{name}_label{level}"]) for level in levels],
    )


def read_netcdf(file: Hdf5File) -> Any:
    """Load the netCDF `file` as an xarray Dataset."""
    import xarray  # Deferred, since few runs need it.

    for node in file.root.values():
        if hasattr(node, "nbytes"):
            file.check_dataset(node)
    return xarray.load_dataset(file.root.filename, engine="h5netcdf", decode_timedelta=False)
