"""Plots that set observers beside people."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayesview.data.settings import check_name
from bayesview.plots import style
from bayesview.studies.people.comparison import Comparison
from bayesview.studies.people.tables import PEOPLE, get_column, get_source_title, number_cells

_MEASURE_LABELS = {
    "accuracy": "Correct",
    "d_prime": "d\N{PRIME}",
    "criterion": "Criterion",
    "rt": "Response time (s)",
}
_ROW_HEIGHT = 0.22  # In inches.
_TITLE_PAD_ABOVE_LABEL = 15  # In points.
_TITLE_WIDTH = 40  # In characters. Matplotlib's own wrapping would parse the title as mathtext.


def performance(table: pd.DataFrame, measure: str = "accuracy", *, ax: Axes | None = None) -> Axes:
    """Plot accuracy, d' or response time against angle, or another column, with 95% intervals.

    Parameters
    ----------
    table : pandas.DataFrame
        The result of `summarize_responses`. The first column of its `by` is the x axis, and each source and
        value of the others has a line.
    measure : {"accuracy", "d_prime", "criterion", "rt"}
        The y axis.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> import pandas as pd
    >>> import bayesview as bv
    >>> responses = pd.DataFrame({"corrAns": "left", "response": ["left", "left", "left", "right"] * 9})
    >>> table = bv.summarize_responses(responses.assign(angle=[0, 90] * 18), "angle")
    >>> ax = bv.plots.performance(table, ax=Figure().subplots())
    """
    check_name(measure, list(_MEASURE_LABELS), "measure")
    if not (factors := list(table.loc[:, "source":"people"].columns[1:-1])):
        raise ValueError(
            "table has no column for the x axis. Pass by='angle', or another, to summarize_responses."
        )
    table = table[get_column(table, measure).notna() & table[factors[0]].notna()]
    ax, series = style.prepare_axes(ax), {}
    for _, rows in table.groupby(number_cells(table[["source", *factors[1:]]]), sort=False):
        source, *levels = rows[["source", *factors[1:]]].iloc[0]
        series[", ".join([get_source_title(source), *map(str, levels)])] = rows
    is_numeric = table[factors[0]].dtype.kind in "iuf"
    categories = pd.Index(table[factors[0]].unique())
    line_styles = style.assign_line_styles(series)
    handles = []
    for index, (label, rows) in enumerate(series.items()):
        value, low, high = (rows[measure + suffix].to_numpy() for suffix in ("", "_low", "_high"))
        if is_numeric:
            x, line_style = rows[factors[0]], line_styles[label]
            ax.fill_between(x, low, high, color=line_style["color"], alpha=0.15, linewidth=0)
        else:
            x = categories.get_indexer(rows[factors[0]]) + 0.6 * ((index + 0.5) / len(series) - 0.5)
            line_style = line_styles[label] | {"linestyle": "none"}
            ax.vlines(x, low, high, color=line_style["color"], linewidth=1)
        handles += ax.plot(x, value, **line_style)
    if not is_numeric:
        ax.set_xticks(range(len(categories)), list(map(str, categories)), **style.get_text_options(7))
    if measure == "accuracy":
        ax.yaxis.set_major_formatter(_format_percentage)
    style.set_axis_labels(
        ax, "Angle (°)" if factors[0] == "angle" else str(factors[0]), _MEASURE_LABELS[measure]
    )
    style.add_legend(ax, handles, list(series))
    return ax


def agreement(comparison: Comparison, *, ax: Axes | None = None) -> Axes:
    """Plot how many choices each observer predicts, against the noise ceiling, under the verdict.

    Observers are in the order of the ranking. A hollow marker means that one is ruled out.

    Parameters
    ----------
    comparison : Comparison
        The result of `compare_observers`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> import pandas as pd
    >>> import bayesview as bv
    >>> responses = pd.DataFrame({"response": ["left", "right"] * 20, "log_odds_a": [1, -1, 2, 1] * 10})
    >>> ax = bv.plots.agreement(bv.compare_observers(responses), ax=Figure().subplots())
    """
    table = comparison.table
    rows = pd.DataFrame({"value": table["agreement"], "is_hollow": table["ruled_out"]})
    ax = _draw_rows(rows, "Choices predicted", tuple(comparison.noise_ceiling), ax)
    if has_ceiling := comparison.noise_ceiling.notna().all():
        # The label is above the axes, because the band may be narrower than it and may contain markers.
        ax.annotate(
            "Noise ceiling",
            (comparison.noise_ceiling.mean(), 1),
            (0, 2),
            xycoords=ax.get_xaxis_transform(),
            textcoords="offset points",
            ha="center",
            va="bottom",
            color="0.3",
            **style.get_text_options(7),
        )
    ax.xaxis.set_major_formatter(_format_percentage)
    verdict = " or ".join(map(get_source_title, comparison.verdict.split(" or ")))
    title = textwrap.fill(f"Verdict: {verdict}", _TITLE_WIDTH)
    ax.set_title(title, pad=_TITLE_PAD_ABOVE_LABEL if has_ceiling else None, **style.get_text_options())
    return ax


def error_consistency(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot each observer's error consistency with people, against that of people with each other.

    Parameters
    ----------
    table : pandas.DataFrame
        The result of `compute_error_consistency`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> import pandas as pd
    >>> import bayesview as bv
    >>> table = pd.DataFrame({"kappa": [0.3, 0.1], "low": [0.2, 0], "high": [0.4, 0.2]}, ["people", "map"])
    >>> ax = bv.plots.error_consistency(table, ax=Figure().subplots())
    """
    rows = table.rename(columns={"kappa": "value"})
    band = tuple(rows.reindex([PEOPLE])[["low", "high"]].iloc[0])
    ax = _draw_rows(rows, "Error consistency with people (κ)", band, ax)
    ax.axvline(0, color="0.6", linewidth=0.8)
    return ax


def _format_percentage(fraction: float, _position: float) -> str:
    return f"{100 * fraction:g}%"


def _draw_rows(rows: pd.DataFrame, label: str, band: tuple[float, ...], ax: Axes | None) -> Axes:
    """Draw a marker for each of `rows` at its `value`, with a bar from `low` to `high` if it has those.

    The shaded `band`, unless it is NaN, is a reference range of values.
    """
    ax = style.prepare_axes(ax, 0.9 + _ROW_HEIGHT * len(rows))
    y, color = np.arange(len(rows)), style.COLORS[1]
    rows = rows.reindex(columns=["value", "low", "high", "is_hollow"])
    if np.isfinite(band).all():
        ax.axvspan(*band, color="0.87", linewidth=0.8)
    ax.hlines(y, rows["low"], rows["high"], color=color, linewidth=1)
    fill = ["white" if is_hollow else color for is_hollow in rows["is_hollow"].eq(True)]
    ax.scatter(rows["value"], y, 16, fill, edgecolors=color, zorder=3)
    ax.set_yticks(y, list(map(get_source_title, rows.index)), **style.get_text_options(7))
    ax.set_ylim(len(rows) - 0.5, -0.5)
    style.set_axis_labels(ax, label, "")
    return ax
