"""Stored objects of the isotropic world: log P(T), and the sources of the pages of their pose tables.

An object with few views keeps the mixture that was adapted to P(poses | T), from which pages are cheap to
draw again. Other objects keep their costly draws from the integral over shapes.

    P(T) = integral of p(T | poses) over the poses,    rows of a page ~ P(poses | T)

Views are in the standard units of `density.gram`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import jax
import numpy as np

from bayesview.backend import device
from bayesview.backend.batching import pad_rows
from bayesview.backend.trees import concatenate_rows, take_rows
from bayesview.backend.types import BoolArray, FloatArray
from bayesview.density.gram import build_measurement_matrix, compute_statistics
from bayesview.density.relative_poses import build_gram_data, order_views
from bayesview.inference import tuning
from bayesview.inference.estimate import LogIntegral, Method, PoseDraws, StoppingCriterion
from bayesview.inference.evidence import decode_modes, estimate_evidence
from bayesview.inference.integrate.mixture import get_standard_draws
from bayesview.inference.integrate.pose_table import Pairs, integrate_table, select_launch_shapes
from bayesview.inference.integrate.proposal import Mixture
from bayesview.inference.integrate.relative_poses import select_item_size
from bayesview.inference.integrate.shape_space import integrate_shapes
from bayesview.inference.integrate.table_pages import Statistics, draw_statistics, repeat_draws


@dataclass
class IsotropicObject:
    """One object's stored views, and what has been computed from them."""

    views: FloatArray  # (r, rows, 2)
    basis: FloatArray  # (rows, size): `compute_row_basis` of the views.
    dtype: np.dtype  # Of its table.
    log_evidence: tuple[float, float] = (0.0, 0.0)  # The value and its error.
    method: int = Method.SHAPE_SPACE
    mixture: Mixture | None = None
    modes: FloatArray | None = None  # Of a mixture that missed mass: cameras (components, r, 2, 3).
    is_line: bool = False  # Whether its few views show a length, and no width above the noise.
    pages: dict[int, Statistics] = field(default_factory=dict)  # Only without a mixture.


def fit_isotropic_objects(
    views: FloatArray, gains: FloatArray, tol: float, seed: int
) -> list[IsotropicObject]:
    """Fit an object to each set of `views` (objects, r, rows, 2). `gains` (r + 1,) end with a target's."""
    criterion = StoppingCriterion.from_tol(tol * tuning.ISOTROPIC_STORED_SHARE, len(views))
    has_few_views = views.shape[1] < tuning.GRAM_MAX_VIEWS
    # Many views never enter one density together, so the precision that suits a few of them suffices.
    count = views.shape[1] if has_few_views else 1
    sizes = select_item_size(views[:, :count], gains[-count - 1 :], tol)
    objects = [
        IsotropicObject(one, basis, np.dtype(f"f{size}"))
        for one, basis, size in zip(views, compute_row_basis(views), sizes, strict=True)
    ]
    if has_few_views:
        estimate, mixture, is_covered = estimate_evidence(views, gains[:-1], criterion, seed + 1, tol)
        integral, is_line = estimate.integral, _detect_lines(views)
        for row, one in enumerate(objects):
            one.method, one.is_line = estimate.method[row], is_line[row]
            if mixture and is_covered[row]:
                one.mixture = Mixture._make(leaf[row] for leaf in mixture)
            elif mixture:
                one.modes = decode_modes(views[[row]], gains[:-1], take_rows(mixture, [row]))[0]
    else:
        integral = _add_shape_pages(objects, gains[:-1], 0, criterion, seed)
    for one, value, error in zip(objects, *integral, strict=True):
        one.log_evidence = value, error
    return objects


def _detect_lines(views: FloatArray) -> BoolArray:
    """Return `IsotropicObject.is_line` of each set of `views` (objects, r, rows, 2)."""
    _, view_count, row_count, _ = views.shape
    if min(view_count, row_count) < 2:
        return np.zeros(len(views), bool)
    first, second = np.linalg.svd(build_measurement_matrix(views), compute_uv=False).T[:2] ** 2
    noise_level = (np.sqrt(row_count) + np.sqrt(2 * view_count)) ** 2
    width = np.maximum(second, noise_level)
    return (second < tuning.TABLE_LINE_WIDTH * noise_level) & (first > tuning.GRAM_ROD_ELONGATION * width)


def count_table_rows(view_count: int, row_count: int) -> int:
    """Return the rows that a table needs to span its stored views, rounded up so that few sizes compile."""
    size = max(1 << (2 * view_count - 1).bit_length(), tuning.TABLE_MIN_ROWS)
    return min(size, max(row_count, tuning.TABLE_MIN_ROWS - 1))


def compute_row_basis(views: FloatArray) -> FloatArray:
    """Return orthonormal columns (objects, rows, size) that span the stored `views` (objects, r, rows, 2)."""
    object_count, view_count, row_count, _ = views.shape
    size = count_table_rows(view_count, row_count)
    if row_count <= size:
        return np.broadcast_to(np.eye(row_count, size), (object_count, row_count, size))
    padding = (0, 0), (0, 0), (0, size - 2 * view_count)
    return np.linalg.qr(np.pad(build_measurement_matrix(views), padding))[0]


class MixturePages:
    """Draws pages on the device for `objects` that have mixtures."""

    def __init__(self, objects: Sequence[IsotropicObject], gain: float, seed: int) -> None:
        views = np.stack([one.views for one in objects])
        gains, self.dtype, self.seed = np.full(views.shape[:2], gain), objects[0].dtype, seed
        ordered = views[np.arange(len(views))[:, None], order_views(views, gains[0])]
        mixture = jax.tree.map(lambda *leaves: np.stack(leaves), *(one.mixture for one in objects))
        matrix = np.stack([one.basis for one in objects]).mT @ build_measurement_matrix(gain * ordered)
        self.launch, self.size = select_launch_shapes(matrix.shape[1])[1], 3 * views.shape[1] - 3
        inputs = pad_rows((build_gram_data(ordered, gains), mixture, matrix), self.launch.capacity)
        with device.use_precision(self.dtype):
            self.inputs = jax.device_put(jax.tree.map(lambda leaf: leaf.astype(self.dtype), inputs))

    def draw_page(self, index: int, is_needed: BoolArray) -> Statistics:
        """Return page `index` of the objects where `is_needed`."""
        standard = get_standard_draws(
            self.size, tuning.GRAM_BUDGET.draw_count, self.dtype, self.seed + 2, index
        )
        return draw_statistics(self.launch.batch_size, is_needed, *self.inputs, standard)


@dataclass
class ShapePages:
    """Loads the pages of `objects` that have no mixture, and draws those that are missing."""

    objects: Sequence[IsotropicObject]
    gain: float
    seed: int

    def draw_page(self, index: int, is_needed: BoolArray) -> Statistics:
        """Return page `index` of the objects where `is_needed`."""
        missing = [
            one
            for one, needed in zip(self.objects, is_needed, strict=False)
            if needed and index not in one.pages
        ]
        if missing:
            criterion = StoppingCriterion.from_tol(tuning.TABLE_REFERENCE_TOL, len(missing))
            _add_shape_pages(missing, np.full(len(missing[0].views), self.gain), index, criterion, self.seed)
        pages = concatenate_rows(take_rows(one.pages.get(index, one.pages[0]), None) for one in self.objects)
        return repeat_draws(pad_rows(pages, len(is_needed)))


@cache
def compile_table_kernels(shape: tuple[int, ...], gains: tuple[float, ...], tol: float) -> None:
    """Score one placeholder pair for stored views of this `shape`, so that the table's kernels compile.

    A thread does this while another compiles the kernels of `fit_isotropic_objects`.
    """
    views, size, count = np.zeros((1, *shape)), 3 * shape[0] - 3, tuning.GRAM_BUDGET.component_count
    dtype = np.dtype(f"f{select_item_size(views, np.array(gains), tol)[0]}")
    mixture = Mixture(
        np.ones(count), np.zeros((count, size)), np.tile(np.eye(size), (count, 1, 1)), np.zeros(count)
    )
    source = MixturePages(
        [IsotropicObject(views[0], compute_row_basis(views)[0], dtype, mixture=mixture)], 1.0, 0
    )
    target, zero = np.zeros((1, count_table_rows(*shape[:2]), 2)), np.zeros(1)
    pairs = Pairs(
        np.zeros(1, int), target, np.zeros((1, 2, 2)), zero + 1, StoppingCriterion.from_tol(1, 1), zero, zero
    )
    integrate_table(source.draw_page, pairs, 1.0, 0, dtype)


def _add_shape_pages(
    objects: Sequence[IsotropicObject], gains: FloatArray, index: int, criterion: StoppingCriterion, seed: int
) -> LogIntegral:
    """Give `objects` page `index` and the next few, from an integral over their shapes, and return it."""
    views = np.stack([one.views for one in objects])
    page_count = tuning.TABLE_SHAPE_PAGES if len(gains) < tuning.TABLE_SINGLE_PAGE_VIEWS else 1
    shape = len(views), page_count * tuning.TABLE_PAGE_SIZE // tuning.TABLE_GROUP_SIZE
    if len(gains) == 1:  # The only pose defines the frame.
        integral = LogIntegral.create_empty(len(views))
        draws = PoseDraws(np.tile(np.eye(2, 3), (*shape, 1, 1, 1)), np.ones(shape))
    else:
        modes = None if objects[0].modes is None else np.array([one.modes for one in objects])
        integral, draws = integrate_shapes(views, gains, criterion, seed + 1 + index, shape[1], modes)
    rotated = np.stack([one.basis for one in objects]).mT[:, None] @ views
    statistics = *compute_statistics(rotated[:, None], gains, draws.cameras), draws.weight
    for row, one in enumerate(objects):
        for page in reversed(range(page_count)):  # Another thread that finds the first page finds them all.
            leaves = (np.moveaxis(leaf[row, page::page_count], 0, -1) for leaf in statistics)
            one.pages[index + page] = Statistics._make(leaf.astype(one.dtype) for leaf in leaves)
    return integral
