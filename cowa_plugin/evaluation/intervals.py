"""95% confidence intervals from the labels of a random sample, in percent. This module needs no torch."""

import math
from typing import Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike

Z_SCORE = 1.96
DRAW_COUNT = 20_000
# The label-free accuracy estimate's mean absolute error and its 95th percentile on the benchmark suite, and
# the class prior's mean total variation distance, in points. `benchmarks/evaluation_suite.py` measures them.
LABEL_FREE_MEAN_ERROR, LABEL_FREE_ERROR_BOUND, CLASS_PRIOR_MEAN_ERROR = 9, 28, 21

type Verdict = Literal["better", "worse", "identical", "inconclusive"]


class Interval(TypedDict):
    estimate: float
    low: float
    high: float
    label_count: int
    """The number of labels that the interval is computed from."""


def compute_wilson_interval(rate: float, label_count: int, sample_size: float | None = None) -> Interval:
    """Return Wilson's interval for a proportion. The effective `sample_size` defaults to `label_count`."""
    size = label_count if sample_size is None else sample_size
    center = (rate * size + Z_SCORE**2 / 2) / (size + Z_SCORE**2)
    margin = Z_SCORE * math.sqrt(size * rate * (1 - rate) + Z_SCORE**2 / 4) / (size + Z_SCORE**2)
    low, high = max(0.0, center - margin), min(1.0, center + margin)
    return Interval(estimate=100 * rate, low=100 * low, high=100 * high, label_count=label_count)


def compute_accuracy_interval(
    is_correct: ArrayLike, scores: ArrayLike | None = None, indices: ArrayLike = ()
) -> Interval:
    """Return the accuracy on the target's distribution, by prediction-powered inference given `scores`.

    The estimate is the regression estimator, and the interval is Wilson's for its effective sample size.
    Useless scores get a slope near 0, which gives the plain interval.

    Args:
        is_correct: A model's result on each of n random samples.
        scores: For all N samples of the target, a label-free estimate of the probability of being correct.
        indices: The n samples among the N, as indices or as a mask.
    """
    is_correct = np.asarray(is_correct, float)
    rate, count = float(is_correct.mean()), len(is_correct)
    if scores is None:
        return compute_wilson_interval(rate, count)
    scores = np.asarray(scores, float)
    sample_scores = scores[np.asarray(indices)]
    covariance = ((is_correct - rate) * (sample_scores - sample_scores.mean())).mean()
    ridge = 0.5 / count  # The variance of two labels, so that a single error cannot be explained perfectly.
    slope = np.clip(covariance / (sample_scores.var() + ridge), 0, 1)
    explained = (2 * slope * covariance - slope**2 * sample_scores.var()) / (is_correct.var() + ridge)
    rate = float(np.clip(rate + slope * (scores.mean() - sample_scores.mean()), 0, 1))
    return compute_wilson_interval(rate, count, float(count / (1 - explained * (1 - count / len(scores)))))


def compute_difference_interval(
    is_correct: ArrayLike, is_baseline_correct: ArrayLike, disagrees: ArrayLike, indices: ArrayLike
) -> Interval:
    """Return a model's accuracy minus a baseline's, in points.

    The difference is the rate of disagreement, which needs no labels, times the mean gain where the models
    disagree. The interval has the quantiles of that product, under uniform priors.

    Args:
        is_correct: The model's result on each of n random samples.
        is_baseline_correct: The baseline's result on the same samples.
        disagrees: For all N samples of the target, whether the two models predict different labels.
        indices: The n samples among the N, as indices or as a mask.
    """
    gains = np.asarray(is_correct, int) - np.asarray(is_baseline_correct, int)
    disagrees = np.asarray(disagrees, bool)
    disagreement_count = int(disagrees.sum())
    if not disagreement_count:
        return Interval(estimate=0.0, low=0.0, high=0.0, label_count=len(gains))
    counts = np.bincount(gains[disagrees[np.asarray(indices)]] + 1, minlength=3)
    generator = np.random.default_rng(0)
    rates = generator.beta(disagreement_count + 1, len(disagrees) - disagreement_count + 1, DRAW_COUNT)

    def compute_upper_bound(counts: np.ndarray) -> float:
        # An outcome that would lower the bound has no prior until it occurs, since it may be impossible.
        prior = np.where(counts > 0, [1, 0.5, 1], [1e-3, 1e-3, 1])
        loss, _, gain = generator.dirichlet(counts + prior, DRAW_COUNT).T
        return 100 * float(np.quantile(rates * (gain - loss), 0.975))

    low, high = -compute_upper_bound(counts[::-1]), compute_upper_bound(counts)
    estimate = float(100 * disagrees.mean() * (counts[2] - counts[0]) / max(1, counts.sum()))
    return Interval(
        estimate=estimate, low=min(low, estimate), high=max(high, estimate), label_count=len(gains)
    )


def get_verdict(low: float, high: float) -> Verdict:
    """Return what the interval of a difference shows about the model, relative to the baseline."""
    if low == high == 0:
        return "identical"
    return "better" if low > 0 else "worse" if high < 0 else "inconclusive"


def estimate_additional_label_count(low: float, high: float, label_count: int) -> int | None:
    """Return about how many more random labels would move the interval of a difference off 0.

    The result is 0 if there is a verdict, and `None` if the labels so far favor neither model. It assumes
    that the interval keeps its center, and narrows with the square root of the label count.
    """
    if get_verdict(low, high) != "inconclusive":
        return 0
    if abs(high + low) <= (high - low) / 10:
        return None
    return max(1, math.ceil(label_count * (((high - low) / (high + low)) ** 2 - 1)))
