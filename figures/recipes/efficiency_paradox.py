"""The efficiency of a simulated person who follows the strongly 2D observer, against three ideals."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import bayesview as bv
from bayesview.io.tables import write_table
from bayesview.plots import style
from recipes._shared import add_note, create_figure, set_title

# For each ideal: its label, and the observer whose line style it has.
IDEALS = {
    "2d/2d": ("Against the\n2D/2D ideal", "2D templates"),
    "learning-2d/2d": ("Learning 2D/2D", "Learning templates"),
    "3d/2d": ("3D/2D", "Known shape"),
}


def update_table(table_path: Path) -> None:
    """Simulate a person without internal noise in the task of Liu, Knill and Kersten."""
    task = bv.DistortionTask()
    experiment = task.trials(
        40_000, task.target_sd * np.array([1.1, 1.2, 1.35, 1.7]), observers=["strong-2d"]
    )
    responses = experiment.simulate("strong-2d", noise=0, lapse=0).assign(person="simulated: strongly 2D")
    write_table(task.efficiency(responses, list(IDEALS), trials=20_000), table_path)


def draw_figure(table: pd.DataFrame) -> Figure:
    """Draw the efficiency on learned and on novel views, with the range above 100% shaded."""
    figure = create_figure(1, 2.8)
    ax, top = style.prepare_axes(figure.subplots()), 1.04 * table["high"].max()
    for offset, (ideal, (label, observer)) in zip((0, -0.03, 0.03), IDEALS.items(), strict=True):
        rows, line_style = table[table["against"] == ideal], style.get_line_style(observer)
        x = (rows["viewpoint"] == "novel") + offset
        ax.plot(x, rows["efficiency"], label=label, **line_style | {"linewidth": 1.3})
        ax.vlines(x, rows["low"], rows["high"], color=line_style["color"], linewidth=0.8)
    ax.axhspan(1, top, color="0.94", zorder=0)
    add_note(ax, 0.04, 0.96, "Above 100%: once read as\nproof of 3D models", va="top")
    ax.set_xticks([0, 1], ["Learned views", "Novel views"], **style.get_text_options(7))
    ax.set(xlim=(-0.25, 1.1), ylim=(0, top))
    ax.yaxis.set_major_formatter("{x:.0%}")
    style.set_axis_labels(ax, "", "Efficiency of the strongly 2D observer")
    style.add_direct_labels(ax)
    set_title(ax, "Beating the 2D ideal needs no 3D model")
    return figure
