"""Writers of small landmark files, independent of the readers. Paths may be relative."""

import csv
import json
from pathlib import Path

import numpy as np

POINTS = ("snout", "ear", "hip", "tail")
VIEWS = np.random.default_rng(0).integers(20, 400, (6, 4, 2)) + 0.5
SHAPES = np.random.default_rng(1).integers(-40, 40, (3, 4, 3)) + 0.25


def write_text(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def write_csv(name, *rows):
    with write_text(name, "").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return Path(name)


def format_rows(rows):
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def mask_point(coords, view_index, point_index):
    coords = coords.copy()
    coords[view_index, point_index] = np.nan
    return coords


def build_long_rows(labels=("vole", "vole", "shrew", "shrew")):
    rows = [
        [label, f"v{index}", point, *xy]
        for index, label in enumerate(labels)
        for point, xy in zip(POINTS, VIEWS[index], strict=True)
    ]
    return [["object", "view", "point", "x", "y"], *rows]


def format_tps(views, ids, suffix=""):
    return "".join(
        f"LM={len(view)}\n{format_rows(view)}ID={name}\n{suffix}"
        for view, name in zip(views, ids, strict=True)
    )


def build_annotation(view, index, **fields):
    keypoints = np.column_stack([view, [2] * len(view)]).ravel().tolist()
    return {"id": index + 1, "image_id": index // 2, "category_id": 1, "keypoints": keypoints} | fields


def write_coco(name, annotations, **fields):
    return write_text(
        name, json.dumps({"annotations": annotations, "categories": [{"id": 1, "name": "vole"}]} | fields)
    )


def build_deeplabcut_header(axes, index_count=1, individuals=("",), scorers=("net",)):
    columns = [
        (scorer, name, point, axis)
        for scorer in scorers
        for name in individuals
        for point in POINTS
        for axis in axes
    ]
    levels = zip(("scorer", "individuals", "bodyparts", "coords"), zip(*columns, strict=True), strict=True)
    return [[title, *[""] * (index_count - 1), *cells] for title, cells in levels if all(cells)]


def write_deeplabcut(name, views, individuals=("",)):
    """Write `views` as consecutive frames, each of which has one view of each of `individuals`."""
    frames = np.pad(views, [(0, 0), (0, 0), (0, 1)], constant_values=0.9).reshape(-1, 12 * len(individuals))
    header = build_deeplabcut_header(["x", "y", "likelihood"], individuals=individuals)
    return write_csv(name, *header, *([index, *frame] for index, frame in enumerate(frames)))


def write_openpose(name, views, person_ids=None):
    people = [
        {
            "person_id": [person_id],
            "pose_keypoints_2d": np.nan_to_num(np.c_[view, 0.3 + 0 * view[:, 0]]).ravel().tolist(),
        }
        for view, person_id in zip(views, person_ids or [-1] * len(views), strict=True)
    ]
    return write_text(name, json.dumps({"version": 1.3, "people": people}))


def number_groups(names):
    """Number the distinct `names` by first appearance."""
    return [list(dict.fromkeys(names)).index(name) for name in names]
