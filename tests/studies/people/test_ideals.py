import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from scipy.special import logsumexp

import bayesview as bv
from bayesview.studies.people.ideals import integrate_over_rotations


@pytest.fixture(scope="module")
def rotations():
    return Rotation.random(400_000, rng=np.random.default_rng(20)).as_matrix()


def test_log_odds_match_monte_carlo_over_a_shared_pose(rotations):
    target_sd, distractor_sd = 0.7, 1.2
    task = bv.DistortionTask(target_sd=target_sd)
    experiment = task.trials(4, [distractor_sd], observers=["3d/2d"])
    clean_views = task.shape @ rotations[:, :2].mT
    clean_views = np.concatenate([clean_views, clean_views[:, ::-1]])
    for row, log_odds in enumerate(experiment.table["log_odds_3d_2d"]):
        squared_errors = [
            ((views[row] - views[row].mean(0) - clean_views) ** 2).sum((1, 2))
            for views in experiment.shown.values()
        ]
        log_left, log_right = (
            logsumexp(-target / (2 * target_sd**2) - distractor / (2 * distractor_sd**2))
            for target, distractor in (squared_errors, squared_errors[::-1])
        )
        assert log_odds == pytest.approx(log_left - log_right, abs=0.03)


def test_rotation_integral_matches_monte_carlo(rng, rotations):
    matrices = 1.5 * rng.standard_normal((6, 3, 3))
    expected = logsumexp(matrices.reshape(6, 9) @ rotations.reshape(-1, 9).T, 1) - np.log(len(rotations))
    assert integrate_over_rotations(matrices) == pytest.approx(expected, abs=0.02)


def test_rotation_integral_matches_laplace_at_high_concentration():
    singular_values = np.array([9e5, 4e5, 1e5])
    trace = singular_values.sum()
    expected = trace - np.log(8 * np.pi * np.prod(trace - singular_values)) / 2
    assert integrate_over_rotations(np.diag(singular_values)) == pytest.approx(expected, abs=0.01)
