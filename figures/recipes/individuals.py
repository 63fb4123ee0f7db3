"""Accuracy and reliability on real individuals beside PLDA, from benchmarks/real_individuals.py."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import bayesview as bv
from bayesview.plots import style
from recipes._shared import create_figure, run_benchmark, set_title

TASK_TITLES = {"faces": "30 faces", "cows": "30 cows", "walkers": "9 walkers"}


def update_table(table_path: Path) -> None:
    """Run the benchmark's job `reliability`."""
    options = ["--tasks", *TASK_TITLES]
    run_benchmark("real_individuals.py", "reliability", "--table", str(table_path), *options)


def draw_figure(table: pd.DataFrame) -> Figure:
    """Draw the accuracy on each task, and then one reliability diagram for each."""
    figure = create_figure(2, 2.2)
    axes = figure.subplots(1, 1 + len(TASK_TITLES), width_ratios=[1.15] + [1] * len(TASK_TITLES))
    ax, line_styles = style.prepare_axes(axes[0]), style.assign_line_styles(table["observer"])
    for offset, (name, line_style) in zip((-0.15, 0.15), line_styles.items(), strict=True):
        rows = table[(table["bin"] == "all") & (table["observer"] == name)]
        rows, x = rows.set_index("task").loc[list(TASK_TITLES)], np.arange(len(TASK_TITLES)) + offset
        ax.vlines(x, rows["accuracy_low"], rows["accuracy_high"], color=line_style["color"], linewidth=1)
        ax.plot(x, rows["accuracy"], **line_style | {"linestyle": "none"})
    ax.set_xticks(range(len(TASK_TITLES)), [title.replace(" ", "\n") for title in TASK_TITLES.values()])
    ax.set(xlim=(-0.5, len(TASK_TITLES) - 0.5), ylim=(0, 1.02))
    style.set_axis_labels(ax, "", "Correct")
    style.add_legend(ax, list(ax.lines), list(line_styles), loc="lower left")
    set_title(ax, "From one view")
    for ax, (task, title) in zip(axes[1:], TASK_TITLES.items(), strict=True):
        rows = table[(table["task"] == task) & (table["bin"] != "all")].sort_values("confidence")
        rows = rows.drop(columns=["task", "bin"]).assign(label=rows["observer"])
        bv.plots.reliability(rows, legend=False, ax=ax)
        ax.set(aspect="auto", xticks=[0, 0.5, 1])
        ax.xaxis.set_major_formatter("{x:.0%}")
        ax.tick_params(labelleft=False)
        style.set_axis_labels(ax, "Stated probability", "")
        set_title(ax, title)
    axes[0].yaxis.set_major_formatter("{x:.0%}")
    style.add_panel_letters(axes)
    return figure
