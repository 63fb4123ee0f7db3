"""Learning the frame of embedded views from their labels, and testing whether it is determined.

Distances determine views only up to an isometry, which mixes the coordinates of different points. The
measurement matrix of one object's views has rank 3 only in the true frame. So `frame_fitting` optimizes
independent random starts, and the frame on which they agree is refined by stochastic EM.

The result maps to `row_count` orthonormal contrasts of the points. The basis of those contrasts, and a
rotation or reflection of the image, remain undetermined.
"""

from typing import NamedTuple

import numpy as np

from bayesview.backend.threads import map_threads
from bayesview.backend.trees import concatenate_rows
from bayesview.backend.types import FloatArray, IndexArray
from bayesview.similarity import frame_fitting
from bayesview.similarity.frame_fitting import GroupedVectors, count_unknowns
from bayesview.similarity.frames import Isometry, UndeterminedFrameError, compute_polar_factor

MAX_RELATIVE_ERROR = 0.7
"""The largest accepted expected error of a recovered coordinate, relative to the noise."""

_STARTS_PER_BATCH, _MAX_STARTS, _MIN_AGREEING_STARTS = 16, 128, 3
# Views count as translated if omitting one row reduces the estimated noise by this factor.
_TRANSLATED_NOISE_RATIO = 0.88
# Frames within this distance count as equal. Distinct optima differ in one row, by about 1 / sqrt(row_count).
_AGREEMENT_DISTANCE = 0.04


class FrameReport(NamedTuple):
    """Diagnostics of how well distances and labels determine the frame."""

    starts: int  # The number of independent starts.
    agreeing: int  # The number of those that reached the frame.
    noise: float  # The noise of the stored views that the frame implies.
    rival_noise: float  # The noise that the best distinct frame implies.
    error: float  # The expected error of a recovered coordinate, relative to the noise.
    shifted: bool  # Whether the views were detected not to be centered. Their translations are then omitted.


def learn_frame(
    vectors: FloatArray, class_indices: IndexArray, known_position: bool, seed: int
) -> tuple[Isometry, FrameReport]:
    """Return the map from `vectors` (n, d) of objects `class_indices` (n,) to contrasts, and a report."""
    variances, axes = np.linalg.eigh(vectors.T @ vectors)
    # Small translations, as from rounding, add one or two dimensions of far less variance than the others.
    for dropped_count in np.flatnonzero(variances[:-1][:2] < 0.05 * variances[1:3])[-1:] + 1:
        if not known_position and (len(variances) - dropped_count) % 2 == 0:
            retained_axes = axes[:, dropped_count:]
            frame, report = _estimate_frame(vectors @ retained_axes, class_indices, known_position, seed)
            return frame._replace(axes=retained_axes @ frame.axes), report
    return _estimate_frame(vectors, class_indices, known_position, seed)


def _estimate_frame(
    vectors: FloatArray, class_indices: IndexArray, known_position: bool, seed: int
) -> tuple[Isometry, FrameReport]:
    """Search for the frame on a small sample of `vectors`, then refine it on a larger one."""
    _check_vectors(vectors, class_indices)
    rng, dimension = np.random.default_rng(seed), vectors.shape[1]
    sample, sample_mean = frame_fitting.group_vectors(
        vectors, class_indices, rng, max_objects=200 + 4 * dimension, max_views=8
    )
    row_count = dimension // 2
    _check_constraint_count(sample, row_count, known_position)
    frame, report = _search_frames(sample, row_count, rng)
    # At high noise one row fewer always fits better, so it is tried only if a diagnostic fails.
    has_failed_diagnostic = (
        report.agreeing < _MIN_AGREEING_STARTS
        or _is_ambiguous(report, sample.count_constraints(row_count))
        or _has_outlying_contrast(sample, frame)
    )
    if (
        has_failed_diagnostic
        and not known_position
        and sample.count_constraints(row_count - 1) > count_unknowns(dimension, row_count - 1)
    ):
        # Translations of the views would occupy one row, which no shape explains.
        max_noise = _TRANSLATED_NOISE_RATIO * report.noise
        reduced_frame, reduced_report = _search_frames(sample, row_count - 1, rng, max_noise)
        if reduced_report.noise < max_noise and report.noise > frame_fitting.NEGLIGIBLE_NOISE * vectors.std():
            frame, report, row_count = reduced_frame, reduced_report, row_count - 1
    _check_agreement(report, sample.count_constraints(row_count))

    groups, mean = frame_fitting.group_vectors(vectors, class_indices, rng, max_objects=1000, max_views=12)
    frame = frame._replace(offset=frame.offset + (mean - sample_mean) @ frame.axes)
    frame = frame_fitting.converge_frame(groups, frame, row_count)
    frame, noise = frame_fitting.refine_frame(groups, frame, row_count, rng)
    error = float(np.sqrt(count_unknowns(dimension, row_count) / groups.count_constraints(row_count)))
    if error > MAX_RELATIVE_ERROR:
        raise _build_error(
            f"there are too few objects: the expected error is {error:.2f} times the noise, above the limit "
            f"of {MAX_RELATIVE_ERROR}"
        )
    if 2 * row_count == dimension and not known_position and _has_outlying_contrast(groups, frame):
        raise _build_error("the views do not seem to be centered")
    axes, offset = frame.axes[0, :, : 2 * row_count], frame.offset[0, : 2 * row_count]
    return Isometry(axes, offset - mean @ axes), report._replace(noise=noise, error=error)


def _search_frames(
    groups: GroupedVectors, row_count: int, rng: np.random.Generator, max_noise: float = np.inf
) -> tuple[Isometry, FrameReport]:
    """Optimize batches of random starts until enough agree, or all imply more noise than `max_noise`."""
    dimension, batches = groups.vectors.shape[-1], []
    flat = groups.vectors.reshape(-1, dimension)
    principal_axes = np.linalg.eigh(flat.T @ flat)[1]
    for _ in range(_MAX_STARTS // _STARTS_PER_BATCH):
        starts = rng.standard_normal((_STARTS_PER_BATCH, dimension, dimension))
        if 2 * row_count < dimension:
            # Translations are often the directions of greatest variance, or of least.
            starts[::2, :, -2:] = 1e3 * principal_axes[:, -2:]
            starts[1::4, :, -2:] = 1e3 * principal_axes[:, :2]
        halves = [
            Isometry(compute_polar_factor(axes), np.zeros(axes.shape[:2])) for axes in np.split(starts, 2)
        ]
        batches += map_threads(
            lambda half: frame_fitting.optimize_frames(groups, half, row_count), halves, "Learning the frame"
        )
        frames = concatenate_rows(batches)
        noise = frame_fitting.estimate_noise(groups, frames, row_count)
        best = noise.argmin()
        distances = _compute_frame_distances(frames.axes, frames.axes[best], row_count)
        agreeing_count = int((distances < _AGREEMENT_DISTANCE).sum())
        if agreeing_count >= _MIN_AGREEING_STARTS or noise[best] > max_noise:
            break
    report = FrameReport(
        starts=len(noise),
        agreeing=agreeing_count,
        noise=float(noise[best]),
        rival_noise=float(noise[distances > 3 * _AGREEMENT_DISTANCE].min(initial=np.inf)),
        error=np.nan,
        shifted=2 * row_count < dimension,
    )
    return Isometry(frames.axes[[best]], frames.offset[[best]]), report


def _compute_frame_distances(axes: FloatArray, reference_axes: FloatArray, row_count: int) -> FloatArray:
    """Return the distance of each of `axes` from `reference_axes`, modulo the undetermined rotations."""
    relative = axes[..., : 2 * row_count].mT @ reference_axes[:, : 2 * row_count]
    # A Kronecker product of two orthogonal matrices has rank 1 after this rearrangement.
    rearranged = relative.reshape(-1, row_count, 2, row_count, 2).swapaxes(2, 3).reshape(-1, row_count**2, 4)
    spectral_norms = np.linalg.norm(rearranged, 2, axis=(1, 2))
    return np.sqrt(np.maximum(1 - spectral_norms**2 / (2 * row_count), 0))


def _is_ambiguous(report: FrameReport, constraint_count: float) -> bool:
    """Return whether the log likelihood of a distinct frame in `report` is within 10 nats of the best."""
    return constraint_count * (report.rival_noise**2 - report.noise**2) <= 20 * report.noise**2


def _has_outlying_contrast(groups: GroupedVectors, frame: Isometry) -> bool:
    """Return whether one contrast of `frame` has excess residual variance, as if it held translations."""
    row_count = frame.offset.shape[1] // 2
    eigenvalues = np.linalg.eigvalsh(frame_fitting.compute_residual_scatter(groups, frame, row_count)[0])
    # The upper edge of the Marchenko-Pastur distribution, which pure noise would reach.
    noise_edge = (1 + np.sqrt(row_count**2 / groups.count_constraints(row_count))) ** 2
    return bool(
        eigenvalues[-1] > 1.5 * noise_edge * eigenvalues.mean()
        and eigenvalues[-1] > 1e-8 * (groups.vectors**2).sum()
    )


def _check_vectors(vectors: FloatArray, class_indices: IndexArray) -> None:
    """Raise UndeterminedFrameError if the number or dimension of `vectors` admits no frame."""
    view_count, dimension = vectors.shape
    if np.bincount(class_indices).max() < 2:
        raise _build_error("there is only one view of each object, and one view imposes no constraint")
    if dimension >= view_count - 1:
        raise _build_error(f"there are too few objects: {view_count} views may not span the space of views")
    if dimension % 2:
        raise _build_error(
            f"the views span {dimension} dimensions, and centered views of points span an even number"
        )


def _check_constraint_count(groups: GroupedVectors, row_count: int, known_position: bool) -> None:
    """Raise UndeterminedFrameError unless `groups` give more constraints than the frame has unknowns."""
    if row_count < 4:
        raise _build_error(
            f"views of {row_count + (not known_position)} points have rank 3 in any frame, so "
            f"at least {5 - known_position} points are required"
        )
    constraint_count = groups.count_constraints(row_count)
    if constraint_count <= (unknown_count := count_unknowns(2 * row_count, row_count)):
        raise _build_error(
            f"there are too few objects: their views give {constraint_count:.0f} constraints on "
            f"{unknown_count} unknowns"
        )


def _check_agreement(report: FrameReport, constraint_count: float) -> None:
    """Raise UndeterminedFrameError unless `report` shows one clearly best frame."""
    if report.agreeing < _MIN_AGREEING_STARTS:
        raise _build_error(
            f"only {report.agreeing} of {report.starts} independent starts agree on it, as when there are "
            "too few objects, the noise is too high, or the labels are not those of rigid objects"
        )
    if _is_ambiguous(report, constraint_count):
        raise _build_error(
            f"two distinct frames imply a noise of {report.noise:.3g} and {report.rival_noise:.3g}, as when "
            "the objects are planar or too few"
        )


def _build_error(cause: str) -> UndeterminedFrameError:
    return UndeterminedFrameError(
        f"Distances and labels do not determine the frame: {cause}. Pass anchors, or more stored views."
    )
