import tracemalloc

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import bayesview as bv
from bayesview.studies.observers import resolve_observer_name

INDEX_COLUMNS = ["world.noise", "observer"]


def test_table_has_the_mean_scores_of_the_trials(results):
    table = results.table.set_index(INDEX_COLUMNS)
    means = results.trials().groupby(INDEX_COLUMNS)[["error", "log_loss", "brier"]].mean().loc[table.index]
    np.testing.assert_allclose(table[["error_rate", "log_loss", "brier"]], means)
    assert (table["trials"] == 1200).all()
    assert results.reliability.groupby(INDEX_COLUMNS)["trials"].sum().tolist() == [1200] * 4


def test_paired_difference_has_an_interval_of_the_size_of_students(results):
    trials = results.trials().query("`world.noise` == 0.4")
    differences = trials.groupby(["gallery", "observer"])["brier"].mean().unstack().diff(axis=1)["MAP"]
    row = results.against("=$a/b$ 猫").set_index(INDEX_COLUMNS).loc[0.4, "MAP"]
    assert row["brier_difference"] == pytest.approx(differences.mean())
    student_half_width = 2.201 * differences.sem()  # 11 degrees of freedom.
    half_widths = np.abs(row[["brier_difference_low", "brier_difference_high"]] - differences.mean())
    assert half_widths.between(student_half_width, 2 * student_half_width).all()


def test_contrast_is_the_change_from_the_baseline_and_is_paired():
    study = bv.Study(observers=["templates"], sweep={"stored": [1, 2], "noise": [0.5, 0.52]}, trials=1000)
    results = study.run()
    table, contrast = results.table.set_index(["stored", "noise"]), results.contrast("noise", 0.52)
    assert contrast[["stored", "noise"]].to_numpy().tolist() == [[1, 0.5], [2, 0.5]]
    row = contrast.iloc[1]
    assert row["log_loss"] == pytest.approx(table["log_loss"][2, 0.5] - table["log_loss"][2, 0.52])
    widths = table["log_loss_high"] - table["log_loss_low"]
    assert 0 < row["log_loss_high"] - row["log_loss_low"] < 0.4 * widths[2, 0.5]
    for arguments, message in [(("nois",), "factor 'nois'"), (("noise", 1), "baseline=1")]:
        with pytest.raises(ValueError, match=message):
            results.contrast(*arguments)


def test_observer_is_resolved_by_kind_or_by_title():
    results = bv.Study(
        observers=["grbf", "templates"],
        sweep={"noise": [0.2, 0.4], "stored": [1, 2]},
        trials=50,
        reference="templates",
        precision={"observer": "grbf", "score": "error_rate", "half_width": 1},
    ).run()
    assert set(results.table["reference"]) == {"2D templates"}
    assert results.against("grbf").equals(results.against("GRBF"))
    assert results.contrast("noise", reference="grbf").equals(results.contrast("noise", reference="GRBF"))
    ax = bv.plots.heatmap(results, "noise", "stored", observer="templates", ax=Figure().subplots())
    assert ax.get_title() == "2D templates"
    with pytest.raises(ValueError, match="Unknown reference observer 'map'"):
        results.against("map")


@pytest.mark.parametrize(
    ("name", "observer_names", "expected"),
    [
        ("map", ["MAP"], "MAP"),
        ("map", ["MAP", "map"], "map"),
        ("cloud-bayes", ["Cloud Bayes"], "Cloud Bayes"),
    ],
)
def test_exact_observer_name_takes_precedence_over_kind(name, observer_names, expected):
    assert resolve_observer_name(name, observer_names) == expected


def test_contrast_takes_galleries_of_different_sizes():
    results = bv.Study(observers=["templates"], sweep={"objects": [2, 20]}, trials=600).run()
    row = results.contrast("objects").iloc[0]
    assert row["error_rate"] == pytest.approx(np.diff(results.table["error_rate"]).item())
    assert 0 < row["error_rate_low"] < row["error_rate"] < row["error_rate_high"] < 1


def test_intervals_without_any_error_have_width_and_possible_limits():
    observers = {"A": "linear-combination", "B": "linear-combination"}
    table = bv.Study({"noise": 1e-3}, observers, views={"stored": 5}, trials=400).run().table
    reference, row = table.iloc[0], table.iloc[1]
    assert reference.filter(regex="difference_(low|high)").isna().all()
    assert row["error_rate"] == row["error_rate_low"] == 0
    assert 3 / 400 < row["error_rate_high"] < 0.04
    assert -1 < row["error_rate_difference_low"] < 0 < row["error_rate_difference_high"] < 1


def test_infinite_log_loss_has_an_open_interval():
    classifier = make_pipeline(FunctionTransformer(lambda x: x.reshape(len(x), -1)), KNeighborsClassifier(1))
    row = bv.Study(observers=[classifier], trials=100).run().table.iloc[0]
    assert row[["log_loss", "log_loss_low", "log_loss_high"]].tolist() == [np.inf, 0, np.inf]


def test_csv_escapes_labels_that_start_like_formulas(expected_csv):
    assert "'=$a/b$ 猫" in expected_csv.decode("utf-8-sig")


@pytest.mark.parametrize("trial_count", [100_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_peak_memory_is_independent_of_trial_count(trial_count):
    def run_study(count):
        bv.Study(observers=["templates"], task={"objects": 4, "targets": 500}, trials=count).run()

    def measure_peak_bytes(count):
        tracemalloc.start()
        try:
            run_study(count)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    run_study(1)  # Compiles the simulator.
    assert measure_peak_bytes(trial_count) < measure_peak_bytes(10_000) + 2e6
