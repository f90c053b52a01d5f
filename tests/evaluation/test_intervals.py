import numpy as np
import pytest
from scipy.stats import binomtest

from cowa_plugin.evaluation import intervals


def compare_counts(gain_count, loss_count, label_count=50, disagreement_count=200):
    """Compare two models that disagree on the first `disagreement_count` of 1,000 samples."""
    positions = np.arange(label_count)
    is_discordant = positions < gain_count + loss_count
    return intervals.compute_difference_interval(
        positions < gain_count,
        is_discordant & (positions >= gain_count),
        np.arange(1000) < disagreement_count,
        np.where(is_discordant, positions, 999 - positions),
    )


@pytest.mark.parametrize("correct_count", [0, 1, 31, 50])
def test_accuracy_interval_matches_scipy_wilson(correct_count):
    interval = intervals.compute_accuracy_interval(np.arange(50) < correct_count)
    expected = binomtest(correct_count, 50).proportion_ci(method="wilson")
    assert interval["low"] == pytest.approx(100 * expected.low, abs=0.01)
    assert interval["high"] == pytest.approx(100 * expected.high, abs=0.01)
    assert interval["label_count"] == 50


@pytest.mark.parametrize(
    ("gain_count", "loss_count", "expected"),
    [(4, 0, "inconclusive"), (5, 0, "better"), (1, 9, "worse"), (6, 4, "inconclusive")],
)
def test_verdict_matches_mid_p_mcnemar_test(gain_count, loss_count, expected):
    interval = compare_counts(gain_count, loss_count)
    assert intervals.get_verdict(interval["low"], interval["high"]) == expected


def test_difference_is_bounded_by_disagreement_rate():
    interval = compare_counts(0, 0, disagreement_count=10)
    assert -2 < interval["low"] < 0 < interval["high"] < 2
    interval = compare_counts(0, 0, disagreement_count=0)
    assert intervals.get_verdict(interval["low"], interval["high"]) == "identical"


def test_additional_labels_produce_verdict_at_same_rates():
    interval = compare_counts(7, 3)
    count = intervals.estimate_additional_label_count(interval["low"], interval["high"], 50)
    factor = -(-(50 + count) // 50)
    assert 2 <= factor <= 5
    assert compare_counts(7 * factor, 3 * factor, 50 * factor)["low"] > 0
    assert intervals.estimate_additional_label_count(2, 9, 50) == 0
    assert intervals.estimate_additional_label_count(-9, 9, 50) is None
