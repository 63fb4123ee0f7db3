"""Five tasks of naming real individuals, from the directory `BAYESVIEW_DATA`. A seed gives one split."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from datasets import get_data_directory
from scipy.spatial.transform import Rotation


class LabeledViews(NamedTuple):
    """The arguments of `fit`."""

    views: np.ndarray  # (n, k, 2)
    labels: np.ndarray
    groups: np.ndarray

    def take(self, rows: np.ndarray) -> "LabeledViews":
        """Return the views in `rows`."""
        return LabeledViews(*(values[np.asarray(rows)] for values in self))


class IndividualSplit(NamedTuple):
    """Stored views, targets, and any views of other individuals from which to learn the population."""

    stored: LabeledViews
    targets: LabeledViews
    population: LabeledViews | None = None


@cache
def load_table(name: str) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the coordinates (n, k, 2 or 3) of the data set `name`, and a row of metadata for each view."""
    table = pd.read_csv(
        get_data_directory() / f"individuals/{name}.csv.gz", dtype={"object": str, "view": str}
    )
    grouped, axes = table.groupby(["object", "view"]), [axis for axis in "xyz" if axis in table]
    point_indices, points = pd.factorize(table["point"])
    coordinates = np.full((grouped.ngroups, len(points), len(axes)), np.nan)
    coordinates[grouped.ngroup(), point_indices] = table[axes]
    return coordinates, grouped.first().reset_index()


def split_faces(seed: int, count: int = 30, has_population: bool = False) -> IndividualSplit:
    """Store three cameras of one moment of `count` people. Targets are the other two, at the next moment."""
    coordinates, metadata = load_table("muct")
    everything = LabeledViews(coordinates, metadata["object"].to_numpy(str), metadata["view"].to_numpy(str))
    is_known = np.isin(
        everything.labels, np.random.default_rng(seed).permutation(np.unique(everything.labels))[:count]
    )
    moments = metadata.groupby("object")["lighting"].rank(method="dense")
    is_stored_camera = metadata["camera"].isin(["a", "b", "d"])
    return IndividualSplit(
        everything.take(is_known & is_stored_camera & (moments == 1)),
        everything.take(is_known & ~is_stored_camera & (moments == 2)),
        everything.take(~is_known) if has_population else None,
    )


def split_cows(seed: int) -> IndividualSplit:
    """Store the earlier days of 30 cows that were filmed on at least three. Targets are the last day."""
    coordinates, metadata = load_table("cows")
    everything = LabeledViews(
        coordinates, metadata["object"].to_numpy(str), metadata["sequence"].to_numpy(str)
    )
    days = metadata.groupby("object")["session"]
    eligible = np.unique(everything.labels[days.transform("nunique") >= 3])
    is_known = np.isin(everything.labels, np.random.default_rng(seed).permutation(eligible)[:30])
    is_last = days.rank(method="dense", ascending=False) == 1
    return IndividualSplit(everything.take(is_known & ~is_last), everything.take(is_known & is_last))


def split_walkers(seed: int) -> IndividualSplit:
    """Film ten motion sequences of each person, each with a random camera and 1 cm of noise. Store five."""
    (joints, metadata), rng, tracks, is_stored = load_table("cmu"), np.random.default_rng(seed), [], []
    for person, rows in metadata.groupby("object"):
        if len(sequences := rows["sequence"].unique().tolist()) < 10:
            continue
        for rank, sequence in enumerate(rng.permutation(sequences)[:10]):
            frames = joints[rows[rows["sequence"] == sequence].nsmallest(30, "frame").index]
            rotation = Rotation.from_euler("yx", rng.uniform(0, [360, 30]), degrees=True)
            images = frames @ rotation.as_matrix()[:2].T + rng.standard_normal((*frames.shape[:2], 2))
            images *= 2 ** rng.uniform(-0.5, 0.5)
            tracks.append((images, np.full(len(images), person), np.full(len(images), sequence)))
            is_stored += [rank < 5] * len(images)
    everything = LabeledViews(*map(np.concatenate, zip(*tracks, strict=True)))
    return IndividualSplit(everything.take(np.array(is_stored)), everything.take(~np.array(is_stored)))


def split_chairs(seed: int) -> IndividualSplit:
    """Render ten points of 100 real chairs from anywhere: three stored views and two targets of each."""
    table, rng = pd.read_csv(get_data_directory() / "landmarks3d/chairs.csv.gz"), np.random.default_rng(seed)
    table = table[~table["point"].between(6, 16)].set_index(["object", "point"])[["x", "y", "z"]]
    shapes = table.unstack().dropna().to_numpy().reshape(-1, 3, 10).mT
    shapes, parts = rng.permutation(shapes)[:100], []
    for view_count in (3, 2):
        labels = np.arange(100).repeat(view_count)
        images = shapes[labels] @ Rotation.random(len(labels), rng=rng).as_matrix()[..., :2]
        parts.append(LabeledViews(images + rng.standard_normal(images.shape), labels, np.arange(len(labels))))
    return IndividualSplit(*parts)


TASKS: dict[str, Callable[[int], IndividualSplit]] = {
    "faces": split_faces,
    "many_faces": lambda seed: split_faces(seed, 138, has_population=True),
    "cows": split_cows,
    "walkers": split_walkers,
    "chairs": split_chairs,
}
