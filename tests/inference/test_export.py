"""The groups and attributes of every kind of posterior, and ArviZ's functions on them."""

from functools import cache, partial

import arviz_plots
import arviz_stats
import jax.numpy as jnp
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from helpers import move_randomly
from matplotlib import pyplot
from scipy.linalg import helmert
from scipy.spatial.distance import pdist
from scipy.stats import kstest, norm

import bayesview as bv

matplotlib.use("Agg")

NOISE = 0.3
PLAIN = bv.World(NOISE, 1.0)
RICH = bv.World(NOISE, 1.0, size_spread=0.2, point_noise=[1, 1, 2, 1, 0.5], outliers=0.05, extra_noise=0.1)


def observe_residuals(views):
    """A 2D template. The observed value depends on a latent, and is in other units than the views."""
    template = numpyro.sample("template", dist.Normal().expand(views.shape[1:]).to_event(2))
    with numpyro.plate("view", len(views)):
        shift = numpyro.sample("shift", dist.Normal().expand([1, 2]).to_event(2))
        residuals = (views - template - shift) / NOISE
        numpyro.sample("residuals", dist.Normal().expand(views.shape[1:]).to_event(2), obs=residuals)


WORLDS = {
    "plain": PLAIN,
    "known position": bv.World(NOISE, 1.0, known_position=True),
    "missing": PLAIN,
    "rich": RICH,
    "concentrated": bv.World(NOISE, 1.0, concentration=3.0),
    "unordered": bv.World(NOISE, 1.0, correspondence="unknown"),
    "residuals": observe_residuals,
    "contrasts": PLAIN.model,
    "perspective": partial(bv.models.perspective, noise=NOISE, scale=1.0, distance=6.0),
    "mislabelled": partial(bv.models.mislabelled, noise=NOISE, scale=1.0, share=0.01),
}
QUICK = {("plain", "importance"), ("plain", "target"), ("residuals", "importance")}
CASES = [
    pytest.param(name, method, marks=() if (name, method) in QUICK else pytest.mark.slow)
    for name in WORLDS
    for method in ("importance", "target", "nuts")
    if method != "nuts" or name in ("plain", "known position")
]


@cache
def sample_tree(name, method):
    world, rng = WORLDS[name], np.random.default_rng(0)
    scene = (PLAIN if callable(world) else world).simulate(2, num_points=5, num_views=3, random_state=2)
    views = move_randomly(rng, scene.views, 0 if name in ("known position", "residuals") else 10)
    if name == "residuals":
        views = views[0] + NOISE * rng.standard_normal(views.shape)
    if name in ("missing", "perspective"):
        views[[0, 2], [1, 4]] = np.nan
    observer = bv.BayesObserver(world, tol=0.5, random_state=7).fit(views[[0, 1, 3]], ["cup", "cup", "jug"])
    if method == "target":
        return observer.target_posterior(views[2], "cup" if callable(world) else None, chains=2, draws=200)
    return observer.posterior("cup", method=method, chains=2, draws=200)


@pytest.mark.parametrize(("name", "method"), CASES)
def test_tree_has_all_groups_and_attributes(name, method, tmp_path):
    sample_tree(name, method).to_netcdf(tmp_path / "tree.nc")
    tree = xarray.load_datatree(tmp_path / "tree.nc")
    observed = tree.observed_data["views"]
    for node in (tree, *tree.children.values()):
        assert (node.attrs["inference_library_version"], node.attrs["seed"]) == (bv.__version__, 7)
        assert node.attrs["world"].startswith(("World(noise=0.3", "observe_residuals", f"{name}(noise=0.3"))
    assert set(tree.prior.data_vars) == set(tree.posterior.data_vars)
    assert tree.log_likelihood["views"].shape == (2, 200, len(observed))
    assert np.isfinite(tree.log_likelihood["views"]).all()
    for group in ("prior_predictive", "posterior_predictive"):
        assert (tree[group]["views"].isnull() == observed.isnull()).all()
    errors = [
        float(abs(tree[group]["views"] - observed).median())
        for group in ("posterior_predictive", "prior_predictive")
    ]
    # A replicate and the view each have noise round the same projection.
    assert 0.6 * NOISE < errors[0] < 1.4 * NOISE < errors[1]


@pytest.mark.parametrize(("name", "method"), CASES)
def test_arviz_summary_and_plots_run(name, method):
    tree = sample_tree(name, method)
    # The visible `points` of a target are constants, whose R-hat is 0 / 0.
    with np.errstate(invalid="ignore" if "points" in tree.posterior else "warn"):
        summary = arviz_stats.summary(tree)
    assert len(summary) == sum(values[0, 0].size for values in tree.posterior.data_vars.values())
    first = tree.isel({axis: [0] for axis in tree.posterior.dims if axis not in ("chain", "draw")})
    plots = [
        arviz_plots.plot_trace(first, backend="matplotlib"),
        arviz_plots.plot_rank(first, backend="matplotlib"),
        arviz_plots.plot_ppc_dist(tree, num_samples=5, backend="matplotlib"),
        arviz_plots.plot_ppc_dist(tree, group="prior_predictive", num_samples=5, backend="matplotlib"),
    ]
    assert all(plot.viz["figure"].item().axes[0].lines for plot in plots)
    pyplot.close("all")


@pytest.mark.parametrize(
    "name", ["plain", *(pytest.param(x, marks=pytest.mark.slow) for x in ("known position", "missing"))]
)
@pytest.mark.parametrize("method", ["importance", "target"])
def test_log_likelihood_matches_known_shape_observer(name, method):
    tree = sample_tree(name, method)
    known = bv.KnownShapeObserver(WORLDS[name]).fit(tree.posterior["shape"].values[1, :5], range(5))
    expected = known.log_likelihood(tree.observed_data["views"].values).T
    np.testing.assert_allclose(tree.log_likelihood["views"][1, :5], expected, atol=0.01)


@pytest.mark.slow
def test_log_likelihood_with_concentration_is_given_the_camera():
    tree = sample_tree("concentrated", "target")
    residuals = helmert(5) @ (tree.posterior["projection"].values - tree.observed_data["views"].values)
    expected = norm(0, NOISE).logpdf(residuals).sum((2, 3))
    np.testing.assert_allclose(tree.log_likelihood["views"][..., 0], expected)


def test_prior_groups_match_closed_forms():
    tree = sample_tree("plain", "importance")
    assert kstest(tree.prior["distance"][0, :, 0] ** 2 / 2, "chi2", (3,)).pvalue > 0.001
    squares = [pdist(view)[0] ** 2 for view in tree.prior_predictive["views"].values[0, :, 1]]
    assert kstest(np.divide(squares, 2 * (1 + NOISE**2)), "chi2", (2,)).pvalue > 0.001


def test_program_replicates_and_log_likelihood_match_closed_forms():
    tree = sample_tree("residuals", "importance")
    for group in ("prior", "posterior"):
        mean = tree[group]["template"].values[:, :, None] + tree[group]["shift"].values
        residuals = tree[f"{group}_predictive"]["views"].values - mean
        assert kstest(residuals.ravel() / NOISE, "norm").pvalue > 0.001
    expected = norm.logpdf((tree.observed_data["views"].values - mean) / NOISE).sum((3, 4))
    np.testing.assert_allclose(tree.log_likelihood["views"], expected)


@pytest.mark.slow
def test_program_with_only_a_factor_has_no_predictive_groups(rng):
    def add_factor(views):
        center = numpyro.sample("center", dist.Normal())
        with numpyro.plate("view", len(views)):
            numpyro.factor("points", -jnp.square(views - center).sum((1, 2)) / 2)

    observer = bv.BayesObserver(add_factor, tol=0.5).fit(rng.normal(size=(2, 3, 2)), [0, 0])
    groups = observer.posterior(0, chains=1, draws=10).children
    assert set(groups) == {"prior", "posterior", "log_likelihood", "sample_stats", "observed_data"}
    with pytest.raises(ValueError, match="cannot simulate the program"):
        bv.run_sbc(add_factor, num_points=3)


def test_target_posterior_keeps_text_labels():
    assert set(sample_tree("plain", "target").posterior["object"].values.ravel()) <= {"cup", "jug"}
