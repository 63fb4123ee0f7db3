"""The spacing of a recording's independent frames."""

import numpy as np
from helpers import sample_cameras

from bayesview.inference.learning.spacing import estimate_view_spacing


def test_only_correlated_errors_increase_the_spacing(rng):
    times = np.linspace(0, 1, 200)[:, None, None]
    affine = sample_cameras(rng, 6, 1) * (1 - times) + sample_cameras(rng, 6, 1) * times
    left, _, right = np.linalg.svd(affine, full_matrices=False)
    views = rng.standard_normal((6, 1, 12, 3)) @ (left @ right).mT
    noise = 0.02 * rng.standard_normal(views.shape)
    independent, correlated = (estimate_view_spacing(list(views + x)) for x in (noise, noise.cumsum(1) / 10))
    assert independent < 0.001 < 0.1 < correlated
