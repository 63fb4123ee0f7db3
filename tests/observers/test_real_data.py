"""Observers on real tracks and shapes, with the splits of benchmarks/real_data.py."""

import datasets
import pytest
import real_data

import bayesview as bv

pytestmark = pytest.mark.usefixtures("data")


def evaluate_bayes(splits):
    predictors = {"Bayes": real_data.make_predictor(bv.BayesObserver())}
    return real_data.evaluate_predictors((split, predictors) for split in splits).loc["Bayes"]


def test_early_hotel_frames_give_no_confident_errors():
    splits = real_data.sample_track_splits("hotel", early_frames=True, split_count=20)
    metrics = evaluate_bayes([split for split in splits if split.views.shape[1] == 8][:2])
    assert metrics["confident errors"] < 1
    assert metrics["accuracy"] > 90


@pytest.mark.slow
@pytest.mark.parametrize("early_frames", [False, True])
@pytest.mark.parametrize("dataset_name", datasets.TRACK_DATASETS)
def test_confident_errors_on_tracks_are_under_one_percent(dataset_name, early_frames):
    splits = real_data.sample_track_splits(dataset_name, early_frames, split_count=20)
    assert evaluate_bayes(splits)["confident errors"] < 1


@pytest.mark.slow
@pytest.mark.parametrize("dataset_name", real_data.RELATIVE_NOISE)
def test_bayes_outperforms_map_on_real_shapes(dataset_name):
    metrics = real_data.evaluate_shape_dataset(dataset_name, split_count=20)
    assert 72 < metrics.loc["MAP", "accuracy"] < 88
    assert metrics.loc["Bayes", "accuracy"] >= metrics.loc["MAP", "accuracy"]
    assert metrics.loc["Bayes", "log loss"] <= 0.9 * metrics.loc["MAP", "log loss"]
