"""The heat map of a study's score over two factors."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, Normalize

from bayesview.plots import style
from bayesview.plots.study_tables import (
    check_table,
    drop_reference,
    format_axis_label,
    format_rate_ticks,
    is_signed,
    merge_labels,
)
from bayesview.studies import Results
from bayesview.studies.observers import resolve_observer_name

_MAX_ANNOTATED_LEVELS = 8  # With more levels of a factor, the numbers do not fit their cells.
_MAX_DECIMALS = 4
_DARK_LUMINANCE = 0.45


def heatmap(
    table: Results | pd.DataFrame,
    x: str,
    y: str,
    score: str = "error_rate",
    *,
    observer: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one observer's score over two factors, with the value and 95% interval in each cell.

    A difference or contrast has diverging colors, and is hatched where its interval includes 0.

    Parameters
    ----------
    table : Results or pandas.DataFrame
        A study's results, or rows of their `table`, `against` or `contrast`. Only `x` and `y` may vary.
    x, y, score : str
        The columns of the two factors and of the score.
    observer : str, optional
        The observer's name, such as "MAP" or "map". It may be omitted if `table` has only one, not counting
        the reference of a difference.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> import bayesview as bv
    >>> study = bv.Study(observers=["templates"], sweep={"noise": [0.2, 0.4], "stored": [1, 3]}, trials=50)
    >>> ax = bv.plots.heatmap(study.run(), "noise", "stored", "brier", ax=Figure().subplots())
    """
    table = table.table if isinstance(table, Results) else table
    check_table(table, [x, y, score], [x, y])
    if x == y:
        raise ValueError(f"x and y must be different factors, but both are {x!r}.")
    rows = _select_observer(table, score, observer)
    x_levels, y_levels = (_sort_levels(rows[name]) for name in (x, y))
    value, low, high = (
        rows.reindex(columns=[x, y, name])
        .pivot(index=y, columns=x, values=name)
        .loc[y_levels, x_levels]
        .to_numpy(float)
        for name in (score, f"{score}_low", f"{score}_high")
    )
    has_sign, ax = is_signed(score, rows), style.prepare_axes(ax, 2.9)
    mesh = ax.pcolormesh(
        np.arange(len(x_levels) + 1) - 0.5,
        np.arange(len(y_levels) + 1) - 0.5,
        np.ma.masked_invalid(value),
        cmap="RdBu_r" if has_sign else "viridis",
        norm=CenteredNorm() if has_sign else Normalize(0),
    )
    colorbar = ax.figure.colorbar(mesh, ax=ax)
    colorbar.set_label(format_axis_label(score, rows), **style.get_text_options())
    colorbar.ax.tick_params(labelsize=7, length=2.5)
    format_rate_ticks(colorbar.ax.yaxis, score)
    for row, column in np.argwhere(has_sign & (low <= 0) & (high >= 0)):
        ax.fill_between(
            column + np.array([-0.5, 0.5]),
            row - 0.5,
            row + 0.5,
            hatch="////",
            facecolor="none",
            edgecolor=(0.5, 0.5, 0.5, 0.35),
            linewidth=0,
        )
    if max(value.shape) <= _MAX_ANNOTATED_LEVELS:
        extent = np.abs(value[np.isfinite(value)]).max(initial=0)
        luminance = mesh.to_rgba(np.nan_to_num(value))[..., :3] @ [0.3, 0.6, 0.1]
        for row, column in np.argwhere(~np.isnan(value)):
            color = "white" if luminance[row, column] < _DARK_LUMINANCE else "black"
            number, *limits = (
                _format_number(item[row, column], score, extent) for item in (value, low, high)
            )
            has_limits = not np.isnan(low[row, column])
            ax.text(
                column,
                row,
                number,
                color=color,
                ha="center",
                va="bottom" if has_limits else "center",
                **style.get_text_options(7),
            )
            if has_limits:
                text = (", " if len(x_levels) < 4 else "\n").join(limits)
                ax.text(
                    column, row - 0.03, text, color=color, ha="center", va="top", **style.get_text_options(5)
                )
    ax.set_xticks(range(len(x_levels)), map(str, x_levels), **style.get_text_options(7))
    ax.set_yticks(range(len(y_levels)), map(str, y_levels), **style.get_text_options(7))
    ax.set(xlim=(-0.5, len(x_levels) - 0.5), ylim=(-0.5, len(y_levels) - 0.5))
    style.set_axis_labels(ax, format_axis_label(x, rows), format_axis_label(y, rows))
    ax.set_title(merge_labels(rows), **style.get_text_options())
    return ax


def _select_observer(table: pd.DataFrame, score: str, observer: str | None) -> pd.DataFrame:
    """Return the rows of `observer`, or of the only observer that has a `score` to show."""
    if observer is not None:
        name = resolve_observer_name(observer, list(dict.fromkeys(table["observer"])))
        return table[table["observer"] == name]
    rows = drop_reference(table, score)
    if len(names := list(dict.fromkeys(rows["observer"]))) != 1:
        raise ValueError(f"A heat map shows one observer, but table has {names}. Pass observer=.")
    return rows


def _sort_levels(column: pd.Series) -> list[object]:
    """Return the distinct values of `column`: numbers in ascending order, and text in its own."""
    levels = list(dict.fromkeys(column))
    return sorted(levels) if pd.api.types.is_numeric_dtype(column) else levels


def _format_number(value: float, score: str, extent: float) -> str:
    """Format `value` of `score` with the decimals that suit the largest size `extent`. Rates get a "%"."""
    scale, unit = (100, "%") if "_rate" in score else (1, "")
    decimals = int(np.clip(2 - np.floor(np.log10(scale * extent or 1)), 0, _MAX_DECIMALS))
    return f"{scale * value:z.{decimals}f}{unit}".replace("inf", "∞").replace("-", "\N{MINUS SIGN}")
