"""Migration of a saved file's content from format version 1 to version 2.

Version 1 named classes by module path, and fields by private attribute name. The tables below map
those to the stable names of `registry`. They describe files that exist, so they never change.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesview.io.archive import JSONValue
from bayesview.io.registry import USER_PREFIX

_CLASS_NAMES = {
    "Memory": "StrongTrainingData",
    "appearance.sift.Features": "SiftFeatures",
}
"""Any other class keeps its name, without the module path."""

_PARAMETER_NAMES = {
    "Calibration": {"unit": "gap_scale"},
    "StrongTrainingData": {"classes": "declared_classes"},
    "SiftFeatures": {"points": "keypoints"},
    "Keypoints": {"place": "positions", "axis": "axes", "descriptor": "descriptors"},
}

_FITTED_NAMES = {
    "alpha": "coefficients",
    "batch": "batch_size",
    "memory": "training_data",
    "middle": "feature_mean",
    "owner": "class_indices",
    "problem": "frame_error_message",
    "unit": "distance_scale",
    "unseen": "null_directions",
    "width": "kernel_width",
}


def migrate_version_1(node: JSONValue, arrays: list[NDArray[Any]]) -> JSONValue:
    """Return the version-1 `node` in version 2. Any new array that it needs is appended to `arrays`."""
    if isinstance(node, list):
        return [migrate_version_1(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    migrated = {key: migrate_version_1(value, arrays) for key, value in node.items()}
    if not {"kind", "parameters"} <= node.keys():
        return migrated
    name = node["kind"]
    if not name.startswith(USER_PREFIX):
        name = _CLASS_NAMES.get(name, name.rpartition(".")[2])
    migrated["kind"] = name
    migrated["parameters"] = _rename_keys(migrated["parameters"], _PARAMETER_NAMES.get(name, {}))
    if "fitted" in node:
        migrated["fitted"] = fitted = _rename_keys(migrated["fitted"], _FITTED_NAMES)
        if "view_shape" in fitted and not fitted.keys() & {"prototypes", "ids"}:
            # The earliest files of a SimilarityRecognizer predate these two fields.
            arrays.append(np.arange(_count_stored_views(fitted["similarity"], arrays)))
            fitted.update(prototypes={"array": len(arrays) - 1}, ids=None)
    return migrated


def _rename_keys(fields: dict[str, JSONValue], new_names: dict[str, str]) -> dict[str, JSONValue]:
    return {new_names.get(name, name): value for name, value in fields.items()}


def _count_stored_views(similarity: JSONValue, arrays: list[NDArray[Any]]) -> int:
    """Return the number of views that the node of a fitted `similarity` holds."""
    fitted = similarity["fitted"]
    if "stored" in fitted:
        stored = fitted["stored"]
        return len(stored if isinstance(stored, list) else arrays[stored["array"]])
    nested = fitted["fitted"]
    return _count_stored_views(nested[0] if isinstance(nested, list) else nested, arrays)
