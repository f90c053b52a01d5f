"""The deployment gate: requirements that the confidence intervals of an evaluation must support."""

from cowa_plugin.errors import CowaError
from cowa_plugin.records.evaluation import Evaluation, Gate


def check_min_accuracy(min_accuracy: float | None) -> None:
    """Reject a fraction, since a gate of 0.9% would pass any model."""
    if min_accuracy and not 1 < min_accuracy <= 100:
        raise CowaError(f"`min_accuracy` must be a percentage above 1 and at most 100, got {min_accuracy:g}")


def apply_gate(evaluation: Evaluation, min_accuracy: float | None, require_improvement: bool) -> Gate:
    """Only a random sample of labels can pass, because a label-free estimate has no guarantee."""
    accuracy, baseline = evaluation["accuracy"], evaluation["baseline"]
    failures = []
    if accuracy["method"] != "labels" and (min_accuracy or require_improvement):
        failures.append("it needs labels for a random sample of the images that no model was trained on")
    else:
        if min_accuracy and accuracy["low"] < min_accuracy:
            failures.append(
                f"the accuracy's interval, {accuracy['low']:.1f}% to {accuracy['high']:.1f}%, "
                f"starts below the minimum of {min_accuracy:g}%"
            )
        if require_improvement and baseline and (gain := baseline["difference"]) and gain["low"] <= 0:
            failures.append(
                f"the interval of the gain over the baseline, {gain['low']:+.1f} to {gain['high']:+.1f} "
                "points, is not above 0"
            )
    return Gate(passed=not failures, failures=failures)
