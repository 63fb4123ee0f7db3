"""The plot of simulation-based calibration."""

import numpy as np
from matplotlib.axes import Axes

from bayesview.plots import style
from bayesview.studies.sbc import SBCResult


def sbc_ranks(result: SBCResult, *, ax: Axes | None = None) -> Axes:
    """Plot the empirical distribution function of each statistic's ranks, less the uniform one.

    With a correct sampler, all curves stay within the gray band with a probability of at least 99%. A hump
    means that the draws are too high, and a dip too low. A hump and then a dip means too narrow.

    Parameters
    ----------
    result : SBCResult
        The result of `bayesview.run_sbc`.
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
    >>> result = bv.run_sbc(bv.World(noise=0.3, scale=1.0), 10, num_views=1)
    >>> ax = bv.plots.sbc_ranks(result, ax=Figure().subplots())
    """
    if not isinstance(result, SBCResult):
        raise ValueError(f"result must be the result of run_sbc, not a {type(result).__name__}.")
    ax, fractions = style.prepare_axes(ax, 3.0), np.linspace(0, 1, result.draws + 2)

    def subtract_uniform(counts: np.ndarray) -> np.ndarray:
        return np.pad(counts / len(result.ranks) - fractions[1:-1], ((0, 0), (1, 1)))

    ax.fill_between(fractions, *subtract_uniform(result.compute_band()), color="0.9", linewidth=0)
    line_styles = style.assign_line_styles(result.ranks.columns)
    lines = [
        ax.plot(
            fractions, differences, color=line_style["color"], linestyle=line_style["linestyle"], linewidth=1
        )[0]
        for differences, line_style in zip(
            subtract_uniform(result.count_ranks_below()), line_styles.values(), strict=True
        )
    ]
    style.set_axis_labels(ax, "Rank of the true value, as a fraction", "Cumulative frequency less uniform")
    style.add_legend(ax, lines, list(line_styles), loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return ax
