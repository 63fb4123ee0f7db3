"""The drawing of `bayesview inspect`."""

import numpy as np
from matplotlib.figure import Figure

from bayesview.data.names import escape_control_characters
from bayesview.data.views import Views
from bayesview.plots import style

_COLUMN_COUNT = 4
_MAX_LABELED_POINTS = 70
_MAX_TITLE_LENGTH = 34


def draw_view_sample(views: Views) -> Figure:
    """Draw each of `views` in its own coordinates, with the names of the points on the most complete one.

    Shapes are projected onto x and y.
    """
    column_count = min(len(views), _COLUMN_COUNT) if len(views) > 1 else 0
    row_count = -(-len(views) // _COLUMN_COUNT)
    figure = Figure(figsize=(5 + 1.8 * column_count, max(4.5, 1.9 * row_count)), layout="constrained")
    large_panel, *grid_panel = (
        figure.subfigures(1, 2, width_ratios=[5, 1.8 * column_count]) if column_count else [figure]
    )
    large_ax = large_panel.add_subplot()
    large_ax.margins(0.15)
    best_index = int(np.isnan(views.coords).sum((1, 2)).argmin())
    panels = [(large_ax, best_index)]
    panels += [
        (panel.add_subplot(row_count, column_count, index + 1), index)
        for panel in grid_panel
        for index in range(len(views))
    ]
    colors = [style.COLORS[index % len(style.COLORS)] for index in range(len(views.points))]
    for ax, index in panels:
        style.prepare_axes(ax).scatter(
            views.coords[index, :, 0], views.coords[index, :, 1], c=colors, s=10, linewidths=0
        )
        names = [views.ids[index]] if views.labels is None else [views.labels[index], views.ids[index]]
        ax.set_title("\n".join(map(_shorten_name, dict.fromkeys(names))), **style.get_text_options(6))
        ax.set_aspect("equal", adjustable="datalim")
        ax.yaxis.set_inverted(views.y_axis == "down")
    style.set_axis_labels(large_ax, *(f"{axis} ({views.unit})" if views.unit else axis for axis in "xy"))
    if len(views.points) <= _MAX_LABELED_POINTS:
        for name, point in zip(views.points, views.coords[best_index, :, :2], strict=True):
            if np.isfinite(point).all():
                large_ax.text(
                    point[0],
                    point[1],
                    f" {_shorten_name(name)}",
                    clip_on=True,
                    **style.get_text_options(6),
                )
    return figure


def _shorten_name(name: str) -> str:
    """Return the printable end of `name`, which is where a path or a frame number differs."""
    name = escape_control_characters(name)
    return name if len(name) <= _MAX_TITLE_LENGTH else f"...{name[3 - _MAX_TITLE_LENGTH :]}"
