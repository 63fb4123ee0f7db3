"""Plots of a population and of its answers."""

from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from population_helpers import make_population

import bayesview as bv


def test_first_mode_is_the_planted_one():
    covariance = 1e-8 * np.eye(31)
    covariance[3, 3] = 0.01  # The x of point 3.
    ax = bv.plots.modes(
        replace(make_population(), identity_covariance=covariance), count=1, ax=Figure().subplots()
    )
    extents = np.array([np.ptp(line.get_xydata(), 0) for line in ax.lines])
    assert np.unravel_index(extents.argmax(), extents.shape) == (3, 0)
    assert 0.2 < extents.max() < 0.4
    assert ax.texts[0].get_text() == "identity 1: 100%"


def test_modes_of_a_rigid_world_raise():
    with pytest.raises(ValueError, match="must be a PopulationWorld"):
        bv.plots.modes(bv.World())


def test_confusion_shows_shares_of_rows_and_literal_names():
    ax = bv.plots.confusion(["$a^$", "$a^$", "b", "b"], ["$a^$", "b", "b", "b"], ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    assert ax.images[0].get_array().tolist() == [[0.5, 0.5], [0, 1]]
    assert [text.get_text() for text in ax.get_yticklabels()] == ["$a^$", "b"]
