"""Psychometric fits. All people are simulated, except in the mental rotation data."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats
from scipy.optimize import brentq
from scipy.special import expit, ndtr

import bayesview as bv

IDEAL_THRESHOLD = stats.f.ppf(0.75, 10, 10) - 1  # Of the known-pose ideal, in units of target_sd**2.
TRIALS_PER_LEVEL = 60


def simulate_counts(efficiencies, rng):
    """Return the level, correct count and person of known-pose observers with added coordinate noise."""
    levels = IDEAL_THRESHOLD * np.geomspace(1.5, 40, 7)
    p_correct = stats.f.cdf(1 + np.outer(efficiencies, levels), 10, 10)
    person, level_index = np.divmod(np.arange(p_correct.size), len(levels))
    return levels[level_index], rng.binomial(TRIALS_PER_LEVEL, p_correct).ravel(), person


@pytest.mark.slow
@pytest.mark.parametrize(("group_count", "tolerance"), [(8, 0.1), (60, 0.04)])
def test_efficiency_intervals_have_nominal_coverage(rng, group_count, tolerance):
    is_covered = []
    for _ in range(group_count):
        efficiencies = np.exp(rng.normal(np.log(0.12), 0.5, 8))
        counts = simulate_counts(efficiencies, rng)
        table = bv.fit_psychometric(*counts, trials=TRIALS_PER_LEVEL, sigmoid="weibull").efficiency(
            IDEAL_THRESHOLD
        )
        is_covered.append((table["low"] <= efficiencies) & (efficiencies <= table["high"]))
    print(coverage := np.mean(is_covered))
    assert coverage == pytest.approx(0.9, abs=tolerance)


def compute_true_accuracy(level):
    return 0.5 + 0.47 * ndtr((level - 5) / 2)


@pytest.fixture(scope="module")
def fit():
    levels = np.array([2.0, 4, 6, 8])
    return bv.fit_psychometric(levels, np.round(5000 * compute_true_accuracy(levels)), trials=5000)


@pytest.mark.parametrize("criterion", [0.51, 0.6, 0.75, 0.8, 0.9, 0.95])
def test_threshold_interval_covers_the_truth_and_flags_extrapolation(fit, criterion):
    expected = brentq(lambda level: compute_true_accuracy(level) - criterion, -20, 20)
    (row,) = fit.thresholds(criterion).itertuples()
    assert row.low <= row.threshold <= row.high
    assert row.low < expected < row.high
    assert row.outside == (not 2 < expected < 8)


def test_threshold_is_infinite_above_the_upper_asymptote(fit):
    (row,) = fit.thresholds(0.9999).itertuples()
    assert row.outside
    assert row.threshold == np.inf


@pytest.mark.parametrize("criterion", [0.5, 75])
def test_thresholds_rejects_a_criterion_out_of_range(fit, criterion):
    with pytest.raises(ValueError, match="between the guess rate"):
        fit.thresholds(criterion)


def test_fit_is_equivariant_under_scaling_and_negation_of_levels(fit):
    rescaled = bv.fit_psychometric(-1e-6 * fit.counts["level"], fit.counts["correct"], trials=5000)
    assert -1e6 * rescaled.thresholds(0.8)["threshold"].item() == pytest.approx(
        fit.thresholds(0.8)["threshold"].item(), abs=0.02
    )
    assert rescaled.curve([-4e-6])["accuracy"].item() == pytest.approx(compute_true_accuracy(4), abs=0.01)
    line = bv.plots.psychometric(rescaled, ax=Figure().subplots()).lines[0]
    assert line.get_ydata() == pytest.approx(compute_true_accuracy(np.linspace(2, 8, 81)), abs=0.01)


@pytest.mark.slow
def test_fit_recovers_guess_and_lapse_rates_per_person(rng):
    levels, guess, lapse = np.linspace(-6, 6, 13), np.c_[[0.1, 0.3, 0.2]], np.c_[[0.01, 0.1, 0.04]]
    correct = rng.binomial(1500, guess + (1 - guess - lapse) * expit(1.5 * levels))
    person = np.repeat(["a", "b", "c"], 13)
    fit = bv.fit_psychometric(
        np.tile(levels, 3), correct.ravel(), person, trials=1500, guess=None, sigmoid="logistic"
    )
    means = fit.posterior["posterior"].to_dataset().mean(["chain", "draw"])
    assert means["guess"].values == pytest.approx(guess[:, 0], abs=0.02)
    assert means["lapse"].values == pytest.approx(lapse[:, 0], abs=0.015)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 1], [0, 1]), "two levels"),
        (([1, 2], [0.7, 0.9]), "0 or 1"),
        (([1, np.nan], [0, 1]), r"level\[1\]"),
        (([1, 2, 3], [0, 1]), "one length"),
        (([1, 2], [0, 1], ["a", None]), "no person"),
    ],
)
def test_invalid_trials_raise_an_error_that_names_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        bv.fit_psychometric(*arguments)


@pytest.mark.parametrize(("matching", "expected"), [((0, 1), 97.1), ((1,), 85.9), ((0,), 120.4)])
def test_mental_rotation_thresholds_match_psignifit(data, matching, expected):
    """`expected` is from psignifit 4.3, for 2AFC with the sigmoid "norm" on the negated angles."""
    table = pd.read_csv(data / "mental_rotation" / "mental_rotation_trials.csv")
    table = table[table["Matching"].isin(matching)]
    fit = bv.fit_psychometric(table["Angle"], table["Correct"])
    (row,) = fit.thresholds(0.9).itertuples()
    assert row.low < expected < row.high
    assert not row.outside
    assert fit.thresholds(0.7)["outside"].item()


@pytest.mark.slow
@pytest.mark.parametrize("overdispersion", [0.0, 0.2])
def test_threshold_interval_covers_overdispersed_counts(overdispersion):
    rng, levels, is_covered = np.random.default_rng(1), np.linspace(1, 7, 10), []
    accuracy, concentration = 0.5 + 0.49 * ndtr((levels - 4) / 1.2), 1 / max(overdispersion, 1e-4) ** 2 - 1
    for _ in range(60):
        correct = rng.binomial(400, rng.beta(concentration * accuracy, concentration * (1 - accuracy)))
        interval = bv.fit_psychometric(levels, correct, trials=400, chains=2, draws=500).thresholds(0.75)
        is_covered.append(interval["low"].item() < 4.031 < interval["high"].item())
    print(np.sum(is_covered[:20]), np.sum(is_covered))
    assert np.sum(is_covered[:20]) >= 14
    assert np.mean(is_covered) > 0.8


@pytest.mark.parametrize("first_count", [38, 40])
def test_flat_data_do_not_choose_a_direction(first_count):
    with pytest.raises(ValueError, match=r"direction.*increasing=True"):
        bv.fit_psychometric([4, 5, 6, 7, 8], [first_count, 39, 39, 39, 39], trials=40)


def test_data_that_contradict_the_settings_are_rejected():
    levels, correct = np.arange(6), np.array([24, 27, 40, 70, 92, 99])
    with pytest.raises(ValueError, match=r"up to level 1 is 26%.*guess=0\.5"):
        bv.fit_psychometric(levels, correct, trials=100)
    with pytest.raises(ValueError, match="other direction"):
        bv.fit_psychometric(levels, correct, trials=100, guess=0.25, increasing=False)
    counts = np.array([[50, 55, 70, 85, 95, 99]] * 8 + [[50, 45, 30, 15, 5, 1]])
    with pytest.raises(ValueError, match="person 8"):
        bv.fit_psychometric(np.tile(levels, 9), counts.ravel(), np.repeat(range(9), 6), trials=100)
