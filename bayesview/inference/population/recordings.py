"""Which individual and which recording each view belongs to."""

from typing import NamedTuple

import numpy as np

from bayesview.backend.types import BoolArray, FloatArray, IndexArray
from bayesview.inference.population import tuning
from bayesview.inference.population.messages import renumber


class Membership(NamedTuple):
    """The index (views,) of each view's individual and of its recording, which shows one individual."""

    owners: IndexArray
    recordings: IndexArray

    @classmethod
    def from_groups(cls, owners: IndexArray, groups: IndexArray) -> "Membership":
        """Return the membership in which a recording is the views that share their `owners` and `groups`."""
        return cls(owners, renumber(owners * (groups.max() + 1) + groups))

    @property
    def recording_owners(self) -> IndexArray:
        """The individual of each recording."""
        return self.owners[np.unique(self.recordings, return_index=True)[1]]

    def take(self, rows: IndexArray | BoolArray) -> "Membership":
        """Return the membership of the views in `rows`, with both indices renumbered."""
        return Membership(renumber(self.owners[rows]), renumber(self.recordings[rows]))

    def split_objects(self, views: FloatArray) -> list[FloatArray]:
        """Return the `views` of each individual."""
        return np.split(views[np.argsort(self.owners, kind="stable")], np.bincount(self.owners).cumsum()[:-1])

    def select_objects(self, view_count: int, min_objects: int) -> BoolArray:
        """Return which views show the first individuals: enough for `view_count` views and `min_objects`."""
        count = int(np.searchsorted(np.bincount(self.owners).cumsum(), view_count))
        return self.owners < max(min_objects, count)


def compute_ranks(index: IndexArray) -> IndexArray:
    """Return, for each entry of `index`, the number of earlier entries that are equal to it."""
    counts = np.bincount(index)
    return np.argsort(np.argsort(index, kind="stable")) - (counts.cumsum() - counts)[index]


def thin_groups(index: IndexArray, max_count: int) -> BoolArray:
    """Return a mask of at most `max_count` evenly spaced entries for each value of `index`."""
    ranks, counts = compute_ranks(index), np.bincount(index)[index]
    return ranks * max_count // counts != (ranks - 1) * max_count // counts


def detect_recordings(views: FloatArray) -> IndexArray:
    """Return an index of recordings for one individual's `views` (r, k, 2), whose groups were not given.

    If consecutive views are much closer than others, they are frames, and a recording ends at each jump.
    Otherwise each view is a recording.
    """
    if len(views) < tuning.MIN_DETECTED_FRAMES:
        return np.arange(len(views))

    def measure_distances(others: FloatArray) -> FloatArray:
        squares = (views - others) ** 2
        return np.sqrt(np.nansum(squares, (1, 2)) / np.maximum((~np.isnan(squares)).sum((1, 2)), 1))

    steps = measure_distances(np.roll(views, 1, 0))
    typical = np.median(measure_distances(np.random.default_rng(0).permutation(views)))
    if np.median(steps) > tuning.MAX_FRAME_STEP * typical:
        return np.arange(len(views))
    return renumber(
        np.cumsum(steps > max(tuning.MAX_FRAME_STEP * typical, tuning.MIN_JUMP * np.median(steps)))
    )


def split_lone_recordings(membership: Membership) -> Membership:
    """If too few individuals have a second recording to learn from, split each recording into stretches."""
    object_count, recordings = len(np.unique(membership.owners)), membership.recordings
    if recordings.max() + 1 - object_count >= min(object_count, tuning.MIN_SPARE_RECORDINGS):
        return membership
    stretches = compute_ranks(recordings) * tuning.STRETCH_COUNT // np.bincount(recordings)[recordings]
    return Membership.from_groups(recordings, stretches)._replace(owners=membership.owners)
