"""Simulation-based calibration accepts correct samplers and rejects wrong ones."""

from functools import partial

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib.figure import Figure
from xarray import Dataset, DataTree

import bayesview as bv
from bayesview.studies.sbc import SBCResult


def build_tree(**variables):
    labeled = {
        name: (("chain", "draw", *(f"{name}_{axis}" for axis in range(1, values.ndim))), values[None])
        for name, values in variables.items()
    }
    return DataTree.from_dict({"posterior": Dataset(labeled)})


def observe_mean(views):
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("view", len(views)):
        numpyro.sample("points", dist.Normal(mean).expand(views.shape[1:]).to_event(2), obs=views)


def sample_mean(views, draws, seed, width=1.0, shift=0.0):
    """Sample the conjugate posterior of `observe_mean`, with errors in its `width` and its mean."""
    scores = shift + width * np.random.default_rng(seed).standard_normal(draws)
    return build_tree(mean=views.sum() / (1 + views.size) + scores / np.sqrt(1 + views.size))


def count_curves_outside_band(result):
    ax = bv.plots.sbc_ranks(result, ax=Figure().subplots())
    limit = np.abs(ax.collections[0].get_paths()[0].vertices[:, 1]).max()
    return sum(np.abs(line.get_ydata()).max() > limit for line in ax.lines)


def test_default_sampler_passes(world):
    result = bv.run_sbc(world, 30, num_views=2)
    assert result.ranks.shape == (30, 6)
    assert result.is_calibrated
    assert count_curves_outside_band(result) == 0


def test_sampler_of_the_prior_fails_only_on_the_misfit(world):
    def sample_prior(views, draws, seed):
        return build_tree(shape=np.random.default_rng(seed).standard_normal((draws, 8, 3)))

    result = bv.run_sbc(world, sampler=sample_prior)
    assert not result.is_calibrated
    assert list(result.p_values.index[result.p_values < 0.001]) == ["misfit"]
    assert count_curves_outside_band(result) == 1


def test_sampler_with_the_wrong_noise_fails(world):
    def sample_posterior(views, draws, seed):
        observer = bv.BayesObserver(bv.World(0.15, 1.0), tol=1.0, random_state=seed)
        return observer.fit(views, [0, 0]).posterior(0, chains=1, draws=draws)

    assert not bv.run_sbc(world, 15, num_views=2, sampler=sample_posterior).is_calibrated


@pytest.mark.parametrize(
    ("errors", "expected"),
    [({}, True), ({"width": 0.6}, False), ({"width": 1.8}, False), ({"shift": 0.5}, False)],
)
def test_program_is_calibrated_only_with_its_conjugate_posterior(errors, expected):
    result = bv.run_sbc(observe_mean, 200, num_points=3, sampler=partial(sample_mean, **errors))
    assert list(result.ranks) == ["mean", "log_likelihood"]
    assert result.is_calibrated == expected


def test_p_values_are_uniform_for_uniform_ranks(rng):
    result = SBCResult(pd.DataFrame(rng.integers(20, size=(50, 2000))), 19)
    assert (result.p_values < 0.1).mean() == pytest.approx(0.1, abs=0.025)


@pytest.mark.slow
@pytest.mark.parametrize(
    "world",
    [
        bv.World(0.3, 1.0, known_position=True),
        bv.World(0.3, 1.0, size_spread=0.2, concentration=2.0, point_noise=[1, 2, 1, 1, 0.5]),
        bv.World(0.3, 1.0, correspondence="unknown"),
        observe_mean,
        partial(bv.models.perspective, noise=0.4, scale=1.0, distance=4.0),
        partial(bv.models.mislabelled, noise=0.4, scale=1.0, share=0.1),
    ],
    ids=["known position", "rich", "unordered", "mean", "perspective", "mislabelled"],
)
def test_other_worlds_are_calibrated(world):
    assert bv.run_sbc(world, 40, num_points=5, num_views=2).is_calibrated


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"world": None}, "world must be"),
        ({"world": bv.World(0.3)}, "needs the world's scale"),
        ({"num_simulations": 0}, "num_simulations"),
        ({"sampler": lambda *_: build_tree(shape=np.ones((5, 8, 3)))}, "at least draws=99"),
    ],
)
def test_invalid_arguments_raise(world, arguments, message):
    with pytest.raises(ValueError, match=message):
        bv.run_sbc(**{"world": world} | arguments)
