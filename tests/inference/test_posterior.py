"""The posterior of a stored shape in the isotropic world."""

import arviz_plots
import arviz_stats
import matplotlib
import numpy as np
import pytest
import xarray
from scipy.spatial.distance import pdist
from scipy.stats import kstest

import bayesview as bv

matplotlib.use("Agg")


@pytest.fixture(scope="module")
def observer(scene, world):
    return bv.BayesObserver(world).fit(scene.views, scene.labels)


def test_posterior_passes_arviz_diagnostics_and_round_trips(observer, tmp_path):
    tree = observer.posterior(0)
    assert tree.posterior["shape"].dims == ("chain", "draw", "point", "axis")
    np.testing.assert_allclose(tree.posterior["distance"][1, 2], pdist(tree.posterior["shape"][1, 2]))
    summary = arviz_stats.summary(tree, round_to=3)
    assert summary["r_hat"].max() < 1.02
    assert summary["ess_bulk"].min() > 400
    assert tree.sample_stats["weights_ess"].min() >= 1000
    assert tree.sample_stats["pareto_k"].max() < 0.7
    plot = arviz_plots.plot_rank(tree, var_names="distance", coords={"pair": ["0-1"]}, backend="matplotlib")
    assert plot.viz["figure"].item().axes
    tree.to_netcdf(tmp_path / "posterior.nc")
    assert xarray.load_datatree(tmp_path / "posterior.nc").posterior.equals(tree.posterior)


def test_nuts_returns_finite_draws_and_diagnostics(observer):
    tree = observer.posterior(1, method="nuts", chains=1, draws=20)
    assert np.isfinite(tree.posterior["shape"]).all()
    assert tree.sample_stats["diverging"].shape == (1, 20)


@pytest.mark.slow
def test_nuts_matches_importance_resampling(observer):
    importance, nuts = (
        observer.posterior(1, method=method).posterior["distance"] for method in ("importance", "nuts")
    )
    standard_deviation = importance.std(("chain", "draw"))
    assert (
        abs(importance.mean(("chain", "draw")) - nuts.mean(("chain", "draw"))) / standard_deviation
    ).max() < 0.25
    np.testing.assert_allclose(nuts.std(("chain", "draw")), standard_deviation, rtol=0.2)


def test_unknown_label_raises(observer):
    with pytest.raises(ValueError, match="No stored view has the label 'cat'"):
        observer.posterior("cat")


@pytest.mark.parametrize(
    ("num_views", "object_count"),
    [(2, 100), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, 100), (3, 200), (8, 100)])],
)
def test_simulation_based_calibration_ranks_are_uniform(rng, world, num_views, object_count):
    scene = world.simulate(object_count, num_views=num_views, num_targets=0, random_state=3)
    ranks = []
    for label, truth in enumerate(scene.shapes):
        views = scene.views[scene.labels == label]
        tree = (
            bv.BayesObserver(world, random_state=label)
            .fit(views, [0] * num_views)
            .posterior(0, chains=1, draws=99)
        )
        shapes = np.concatenate([truth[None], rng.standard_normal((99, 8, 3))])
        log_likelihoods = (
            bv.KnownShapeObserver(world, tol=0.05).fit(shapes, range(100)).log_likelihood(views).sum(0)
        )
        statistics = tree.posterior["distance"].values[0], tree.log_likelihood["views"].values[0].sum(1)
        ranks.append(
            [
                *(statistics[0] < pdist(truth)).sum(0)[::9],
                (statistics[1] < log_likelihoods[0]).sum(),
                (log_likelihoods[1:] < log_likelihoods[0]).sum(),
            ]
        )
    *posterior, prior = kstest((ranks + rng.random(np.shape(ranks))) / 100, "uniform").pvalue
    assert min(posterior) > 0.001
    assert prior < 1e-6
