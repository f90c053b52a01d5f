"""The result of `cowa evaluate`. Keys are part of the JSON schema, and values are in percent."""

from typing import Literal, NotRequired, TypedDict

from cowa_plugin.evaluation.intervals import Interval, Verdict
from cowa_plugin.scoring import AccuracyComparison


class Accuracy(Interval):
    method: Literal["labels", "nonrandom-labels", "label-free"]
    """Only `labels` gives a 95% confidence interval. The others cover a label-free estimate's error."""


class ClassResult(TypedDict):
    name: str
    prior: float
    recall: Interval | None


class Coverage(TypedDict):
    """The share of the samples with at least `min_confidence`, and the accuracy on them."""

    min_confidence: float
    coverage: float
    accuracy: Interval | None


class Comparison(TypedDict):
    accuracy: Accuracy
    """The baseline's."""
    difference: Interval | None
    verdict: Verdict
    additional_label_count: int | None


class Shift(TypedDict):
    kind: Literal["none", "covariate", "label", "both"]
    reference: Literal["source", "adaptation"]
    covariate_size: float
    label_size: float


class Gate(TypedDict):
    passed: bool
    failures: list[str]


class Evaluation(TypedDict):
    image_count: int
    trained_count: int
    """The number of images that are not scored, because a model was trained on their labels."""
    accuracy: Accuracy
    baseline: Comparison | None
    classes: list[ClassResult]
    shift: Shift | None
    coverage: NotRequired[list[Coverage]]
    gate: NotRequired[Gate]


def to_accuracy_comparison(evaluation: Evaluation) -> AccuracyComparison | None:
    """Return the comparison with the baseline in the form of `Adapter.verdict_`, if labels support one."""
    accuracy, baseline = evaluation["accuracy"], evaluation["baseline"]
    if not (baseline and baseline["difference"] and accuracy["method"] == "labels"):
        return None
    return AccuracyComparison(
        answers=accuracy["label_count"],
        before=baseline["accuracy"]["estimate"],
        after=accuracy["estimate"],
        low=baseline["difference"]["low"],
        high=baseline["difference"]["high"],
    )
