"""A small simulated population."""

from functools import cache

import numpy as np

import bayesview as bv


@cache
def make_population(point_count=10, posture_count=1, identity=0.05, concentration=10.0, seed=0):
    """Return a world whose sessions and postures each have two strong modes."""
    rng, size = np.random.default_rng(seed), 3 * point_count + 1

    def draw_covariance(mode_spread, spread):
        modes = mode_spread * rng.standard_normal((size, 2))
        modes[-1] = 0
        return modes @ modes.T + spread**2 * np.eye(size)

    means = rng.standard_normal((point_count, 3)) + 0.15 * rng.standard_normal(
        (posture_count, point_count, 3)
    )
    means -= means.mean(1, keepdims=True)
    return bv.PopulationWorld(
        means / np.sqrt((means**2).sum(-1).mean()),
        draw_covariance(identity / 2, identity),
        draw_covariance(0.02, 0.01),
        np.stack([draw_covariance(0.04, 0.02) for _ in means]),
        np.full(posture_count, 1 / posture_count),
        scale=50.0,
        concentration=concentration,
    )


def get_groups(views, frame_count):
    return np.arange(len(views)) // frame_count
