import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import bayesview as bv


@pytest.fixture
def responses(rng):
    trials = pd.DataFrame({"corrAns": ["left", "right"] * 20, "angle": np.repeat([0, 90], 20)})
    trials = trials.assign(
        condition=[r"$\a$", r"$\a$", "_b", "_b"] * 10, **{r"log_odds_$\x$": rng.normal(size=40)}
    )
    return pd.concat(
        trials.assign(person=person, response=rng.choice(["left", "right"], 40), rt=1.0)
        for person in range(3)
    )


def test_plots_draw_the_tables_with_literal_text(responses):
    figure = Figure()
    axes = figure.subplots(4)
    table = bv.summarize_responses(responses, ["angle", "condition"])
    bv.plots.performance(table, "d_prime", ax=axes[0])
    assert sorted(np.concatenate([line.get_ydata() for line in axes[0].lines])) == sorted(table["d_prime"])
    bv.plots.performance(bv.summarize_responses(responses, "condition"), "rt", ax=axes[1])
    assert [label.get_text() for label in axes[1].get_xticklabels()] == [r"$\a$", "_b"]
    comparison = bv.compare_observers(responses)
    assert comparison.verdict in bv.plots.agreement(comparison, ax=axes[2]).get_title()
    bv.plots.error_consistency(bv.compute_error_consistency(responses), ax=axes[3])
    assert [label.get_text() for label in axes[3].get_yticklabels()] == ["People", r"$\x$"]
    figure.savefig(io.BytesIO(), format="png")


@pytest.mark.parametrize("ceiling", [(0.5, 0.99), (0.99, 0.991), (0.3, 0.301)])
def test_noise_ceiling_label_overlaps_neither_axes_nor_title(responses, ceiling):
    comparison = replace(bv.compare_observers(responses), noise_ceiling=pd.Series(ceiling, ["low", "high"]))
    figure = Figure((3.5, 1.5), layout="constrained")
    ax = bv.plots.agreement(comparison, ax=figure.subplots())
    figure.draw_without_rendering()
    (label,) = ax.texts
    box = label.get_window_extent()
    assert label.get_text() == "Noise ceiling"
    assert ax.bbox.y1 < box.y0 < box.y1 < ax.title.get_window_extent().y0
    assert 0 <= box.x0 < box.x1 <= figure.bbox.x1


def test_performance_requires_a_grouping_column(responses):
    with pytest.raises(ValueError, match="by='angle'"):
        bv.plots.performance(bv.summarize_responses(responses))
