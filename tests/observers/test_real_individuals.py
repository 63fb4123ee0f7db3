"""The default observer on real individuals, with the tasks of benchmarks/individual_tasks.py."""

import datasets
import pytest
import real_data
from individual_peers import fit_plda
from individual_tasks import TASKS
from real_individuals import evaluate_split, get_true_indices

import bayesview as bv

pytestmark = [
    pytest.mark.usefixtures("data"),
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*stored views do not fit"),
]


@pytest.mark.parametrize("name", ["faces", "walkers"])
def test_population_outperforms_plda_without_confident_errors(name):
    split = TASKS[name](102)
    metrics = evaluate_split(split)
    peer = real_data.compute_metrics(fit_plda(split)(split.targets.views), get_true_indices(split))
    assert metrics["log loss"] < 0.75 * peer["log loss"]
    assert metrics["confident errors"] <= 1


@pytest.mark.parametrize("store_first_half", [True, False])
def test_flies_are_calibrated(store_first_half):
    split = datasets.load_fly_split(store_first_half)
    probabilities = bv.BayesObserver().fit(split.views, split.labels).predict_proba(split.targets)
    metrics = real_data.compute_metrics(probabilities, split.truth)
    assert metrics["confident errors"] <= 1
    assert metrics["confidence"] == pytest.approx(metrics["accuracy"], abs=5)
