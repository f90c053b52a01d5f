"""Metrics computed from the true target labels, in percent."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, harmonic_mean
from typing import Any

import torch
from torch import Tensor

from cowa_plugin.models.classifier import Prediction
from cowa_plugin.records.predictions import get_label_names
from cowa_plugin.scoring import UNKNOWN
from cowa_plugin.scoring.metrics import compute_percentage, compute_risk_curve

RISK_POINT_COUNT = 50


def compute_metrics(predicted_labels: Tensor, true_labels: Tensor, is_open_set: bool) -> dict[str, float]:
    """Return the metrics by `Result` field name. Class means cover the classes in `true_labels`."""
    recalls = {
        label: compute_percentage(predicted_labels[true_labels == label] == label)
        for label in true_labels.unique().tolist()
    }
    scores = {
        "accuracy": compute_percentage(predicted_labels == true_labels),
        "class_accuracy": fmean(recalls.values()),
    }
    if is_open_set:
        unknown_recall = recalls.pop(UNKNOWN, None)
        known_recall = fmean(recalls.values())
        scores |= {
            "os": scores["class_accuracy"],
            "os_known": known_recall,
            "called_unknown": compute_percentage(predicted_labels == UNKNOWN),
        }
        if unknown_recall is not None:
            scores |= {"unknown": unknown_recall, "hos": float(harmonic_mean([known_recall, unknown_recall]))}
    return scores


def compute_diagnostics(
    prediction: Prediction, true_labels: Tensor, classes: Sequence[str]
) -> dict[str, Any]:
    """Return the confusion counts (largest first), class sizes and risk-coverage curve for the report."""
    true_names = get_label_names(true_labels.tolist(), classes)
    name_pairs = zip(true_names, get_label_names(prediction.labels.tolist(), classes), strict=True)
    confusion_counts = Counter(pair for pair in name_pairs if pair[0] != pair[1])
    risk = 100 * compute_risk_curve(prediction.labels != true_labels, prediction.confidence)
    coverage_indices = (torch.arange(1, RISK_POINT_COUNT + 1) * len(true_labels) - 1) // RISK_POINT_COUNT
    return {
        "confusions": [(*pair, count) for pair, count in confusion_counts.most_common()],
        "class_sizes": dict.fromkeys(classes, 0) | Counter(true_names),
        "risk": risk[coverage_indices].round(decimals=2).tolist(),
    }
