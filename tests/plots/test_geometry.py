import numpy as np
import pytest
from matplotlib.figure import Figure

import bayesview as bv


def test_viewing_sphere_peaks_at_the_true_direction():
    world = bv.World(0.05, 1.0)
    scene = world.simulate(1)
    ax = bv.plots.viewing_sphere(scene.shapes[0], scene.views[0], world, ax=Figure().subplots())
    image = ax.images[0].get_array()
    row, column = np.unravel_index(image.argmax(), image.shape)
    x, y, z = np.cross(*scene.cameras[0])
    assert (row / 180 - 1, np.radians(column / 2 - 180)) == pytest.approx((y, np.arctan2(x, z)), abs=0.15)


def test_shape_cloud_shows_the_depth_ambiguity_of_two_views():
    world = bv.World(0.02, 1.0)
    scene = world.simulate(1, num_views=2, random_state=4)
    posterior = bv.BayesObserver(world).fit(scene.views, scene.labels).posterior(0)
    points = bv.plots.shape_cloud(posterior, ax=Figure().subplots()).collections[0].get_offsets()
    x_std, depth_std = np.reshape(points, (-1, 8, 2)).std(0).mean(0)
    assert depth_std > 3 * x_std
    assert bv.plots.shape_cloud(posterior, plane="xyz", ax=Figure().add_subplot(projection="3d")).collections


def test_views_plots_one_collection_per_view(rng):
    ax = bv.plots.views(rng.normal(size=(2, 8, 2)), ["$\\frac{$ a/b", "=Ωμέγα"], ax=Figure().subplots())
    assert len(ax.collections) == 2
