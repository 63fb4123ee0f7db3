"""Plots of a population and of the answers about its individuals."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from bayesview import validation
from bayesview.backend.types import FloatArray
from bayesview.data.settings import check_name
from bayesview.geometry.points import center_points
from bayesview.plots import style
from bayesview.world.population import PopulationWorld, compute_square_root

_MAX_LABELED_OBJECTS = 50
_MAX_ANNOTATED_OBJECTS = 12
_MODE_EXTENT = 2  # In standard deviations.


def modes(world: PopulationWorld, level: str = "identity", *, count: int = 3, ax: Axes | None = None) -> Axes:
    """Plot the main ways in which shapes vary, as lines through each point of the mean shape.

    A line spans two standard deviations either way, in the usual view, and a dot marks its positive end. The
    caption is the mode's share of the variance in that view. Position, roll and size are left out.

    Parameters
    ----------
    world : PopulationWorld
        Such as the `world_` of a `BayesObserver`.
    level : {"identity", "session", "posture"}
        The variation between individuals, between one individual's recordings, or within a recording.
    count : int
        The number of modes, drawn side by side.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure. Invert their y axis if that of the views
        points down.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> from matplotlib.figure import Figure
    >>> import bayesview as bv
    >>> mean, unit = np.random.default_rng(0).standard_normal((1, 8, 3)), 0.01 * np.eye(25)
    >>> world = bv.PopulationWorld(mean, unit, unit, unit[None], np.ones(1))
    >>> ax = bv.plots.modes(world, "posture", ax=Figure().subplots())
    """
    if not isinstance(world, PopulationWorld):
        raise ValueError(f"world must be a PopulationWorld, not {world!r}. Rigid objects have no modes.")
    check_name(level, ("identity", "session", "posture"), "level")
    if level == "session" and not world.has_sessions:
        raise ValueError("This world has no level='session': each of its recordings had one view.")
    mean, directions = center_points(world.mean[:, :2]), _compute_image_modes(world, level)
    variances = (directions**2).sum((1, 2))
    directions = _MODE_EXTENT * directions[: validation.validate_count(count, "count")]
    ax = style.prepare_axes(ax, 0.3 + style.COLUMN_WIDTH / len(directions))
    half_width, half_height = 1.15 * (np.abs(mean) + np.abs(directions)).max((0, 1))
    for index, direction in enumerate(directions):
        center = mean + np.array([2 * half_width * index, 0])
        ax.plot(
            *np.stack([center - direction, center + direction], -1).swapaxes(0, 1).mT,
            color=style.COLORS[1],
            linewidth=0.8,
        )
        ax.scatter(center[:, 0], center[:, 1], color="0.6", s=4, linewidths=0)
        x, y = (center + direction).T
        ax.scatter(x, y, color=style.COLORS[4], s=5, linewidths=0, zorder=3)
        caption = f"{level} {index + 1}: {variances[index] / variances.sum():.0%}"
        ax.text(
            2 * half_width * index,
            0,
            caption,
            ha="center",
            va="top",
            transform=ax.get_xaxis_transform(),
            **style.get_text_options(7),
        )
    ax.set(
        aspect="equal",
        xlim=(-half_width, half_width * (2 * len(directions) - 1)),
        ylim=(-half_height, half_height),
    )
    ax.set_axis_off()
    return ax


def _compute_image_modes(world: PopulationWorld, level: str) -> FloatArray:
    """Return the modes (2k, k, 2) of `level` in the view along z, largest first."""
    size, (x, y) = 2 * len(world.mean), center_points(world.mean[:, :2]).T
    covariance = getattr(world, f"{level}_covariance")[:size, :size]
    if level == "posture":
        offsets = (world.means - world.mean)[..., :2].mT.reshape(-1, size)
        covariance = covariance + offsets.T * world.weights @ offsets
    similarity = np.block([[1 + 0 * x, 0 * x], [0 * x, 1 + 0 * x], [-y, x], [x, y]])
    projector = np.eye(size) - np.linalg.pinv(similarity) @ similarity
    return compute_square_root(projector @ covariance @ projector).T.reshape(size, 2, -1).mT


def confusion(labels: ArrayLike, predictions: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Plot the share of each true object's targets that got each name.

    Parameters
    ----------
    labels, predictions : array_like of shape (targets,)
        The true labels, and the result of `predict`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on. With up to 12 objects, each cell shows its count.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> import bayesview as bv
    >>> ax = bv.plots.confusion(["ann", "ann", "bo"], ["ann", "bo", "bo"], ax=Figure().subplots())
    """
    true, predicted = np.asarray(labels, object), np.asarray(predictions, object)
    if true.ndim != 1 or true.shape != predicted.shape or not len(true):
        raise ValueError(
            f"labels and predictions must have one shape (targets,), not {true.shape} and {predicted.shape}."
        )
    index, names = pd.factorize(np.concatenate([true, predicted]), sort=True, use_na_sentinel=False)
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, tuple(index.reshape(2, -1)), 1)
    shares, ax = counts / np.maximum(counts.sum(1, keepdims=True), 1), style.prepare_axes(ax, 3.2)
    colorbar = ax.figure.colorbar(ax.imshow(shares, cmap="Blues", vmin=0, vmax=1), ax=ax, shrink=0.7)
    colorbar.set_label("Share of the row", **style.get_text_options())
    colorbar.ax.tick_params(labelsize=7)
    ticks = np.arange(0, len(names), -(-len(names) // _MAX_LABELED_OBJECTS))
    options = style.get_text_options(min(7, 150 / len(ticks)))
    ax.set_xticks(ticks, [str(name) for name in names[ticks]], rotation=90, **options)
    ax.set_yticks(ticks, [str(name) for name in names[ticks]], **options)
    for row, column in np.argwhere(counts * (len(names) <= _MAX_ANNOTATED_OBJECTS)):
        color = "white" if shares[row, column] > 0.5 else "black"
        ax.text(
            column,
            row,
            str(counts[row, column]),
            ha="center",
            va="center",
            color=color,
            **style.get_text_options(6),
        )
    style.set_axis_labels(ax, "Predicted", "True")
    return ax
