"""Builds an `Evaluation` from predictions, their label-free scores and a labeled sample."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cowa_plugin.evaluation import intervals
from cowa_plugin.evaluation.estimates import ScoredPredictions
from cowa_plugin.evaluation.intervals import LABEL_FREE_ERROR_BOUND, Interval
from cowa_plugin.evaluation.sampling import LabeledSample
from cowa_plugin.records.evaluation import Accuracy, ClassResult, Comparison, Coverage, Evaluation, Shift
from cowa_plugin.scoring import UNKNOWN, UNKNOWN_NAME, UNLABELED
from cowa_plugin.scoring.metrics import compute_percentage

CONFIDENCE_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
PRIOR_LABEL_COUNT = 20  # The label-free class prior weighs as much as this many random labels.


def build_evaluation(
    predictions: ScoredPredictions,
    baseline: ScoredPredictions | None,
    sample: LabeledSample,
    is_trained: Tensor,
    classes: Sequence[str],
    class_prior: Tensor,
    shift: Shift | None,
) -> Evaluation:
    """Score the samples outside `is_trained`. If there is none, the estimate is label-free, for all."""
    mask = ~is_trained | is_trained.all()
    predictions, sample = predictions.select_samples(mask), sample._replace(labels=sample.labels[mask])
    return Evaluation(
        image_count=len(mask),
        trained_count=int(is_trained.sum()),
        accuracy=estimate_accuracy(predictions, sample),
        baseline=_compare_models(predictions, baseline.select_samples(mask), sample) if baseline else None,
        classes=_summarize_classes(predictions.labels, sample, classes, class_prior),
        shift=shift,
    )


def estimate_accuracy(predictions: ScoredPredictions, sample: LabeledSample) -> Accuracy:
    estimate = 100 * float(predictions.probabilities.mean())
    low, high = max(0, estimate - LABEL_FREE_ERROR_BOUND), min(100, estimate + LABEL_FREE_ERROR_BOUND)
    is_labeled = sample.labels != UNLABELED
    if not is_labeled.any():
        return Accuracy(estimate=estimate, low=low, high=high, label_count=0, method="label-free")
    is_correct = (predictions.labels == sample.labels)[is_labeled]
    interval = intervals.compute_accuracy_interval(is_correct, predictions.probabilities, is_labeled)
    if not sample.is_random:
        interval["low"], interval["high"] = min(low, interval["low"]), max(high, interval["high"])
    return Accuracy(**interval, method="labels" if sample.is_random else "nonrandom-labels")


def _compare_models(
    predictions: ScoredPredictions, baseline: ScoredPredictions, sample: LabeledSample
) -> Comparison:
    accuracy, is_labeled = estimate_accuracy(baseline, sample), sample.labels != UNLABELED
    disagrees = predictions.labels != baseline.labels
    if accuracy["method"] != "labels" and disagrees.any():
        return Comparison(
            accuracy=accuracy, difference=None, verdict="inconclusive", additional_label_count=None
        )
    is_correct, is_baseline_correct = (
        (model.labels == sample.labels)[is_labeled] for model in (predictions, baseline)
    )
    difference = intervals.compute_difference_interval(is_correct, is_baseline_correct, disagrees, is_labeled)
    low, high = difference["low"], difference["high"]
    return Comparison(
        accuracy=accuracy,
        difference=difference,
        verdict=intervals.get_verdict(low, high),
        additional_label_count=intervals.estimate_additional_label_count(low, high, len(is_correct)),
    )


def _summarize_classes(
    predicted_labels: Tensor, sample: LabeledSample, classes: Sequence[str], class_prior: Tensor
) -> list[ClassResult]:
    """Return each class's prior and recall, and those of "unknown" if it is predicted or labeled."""
    is_labeled = sample.labels != UNLABELED
    columns = sample.labels[is_labeled] % len(class_prior)
    counts = columns.bincount(minlength=len(class_prior))
    correct_counts = columns[(predicted_labels == sample.labels)[is_labeled]].bincount(minlength=len(counts))
    if sample.is_random:
        weight = PRIOR_LABEL_COUNT * (1 - len(columns) / len(is_labeled))
        class_prior = (counts + weight * class_prior) / (len(columns) + weight)
    has_unknowns = class_prior[UNKNOWN] > 0 or counts[UNKNOWN] > 0
    names = [*classes, UNKNOWN_NAME] if has_unknowns else classes
    rows = zip(names, class_prior.tolist(), correct_counts.tolist(), counts.tolist(), strict=False)
    return [
        ClassResult(name=name, prior=100 * prior, recall=_compute_rate(correct_count, count))
        for name, prior, correct_count, count in rows
    ]


def summarize_coverage(
    predicted_labels: Tensor,
    confidence: Tensor,
    labels: Tensor,
    thresholds: Sequence[float] = CONFIDENCE_THRESHOLDS,
) -> list[Coverage]:
    """Return the coverage at each threshold, and the accuracy on the covered samples that have `labels`."""
    rows = []
    for threshold in thresholds:
        is_covered = confidence >= threshold
        is_correct = torch.masked_select(predicted_labels == labels, is_covered & (labels != UNLABELED))
        accuracy = _compute_rate(int(is_correct.sum()), len(is_correct))
        rows.append(
            Coverage(min_confidence=threshold, coverage=compute_percentage(is_covered), accuracy=accuracy)
        )
    return rows


def _compute_rate(correct_count: int, count: int) -> Interval | None:
    return intervals.compute_wilson_interval(correct_count / count, count) if count else None
