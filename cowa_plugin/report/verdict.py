"""Describe whether an adaptation helped, for the terminal, the report and the labeling page."""

import shlex
from pathlib import Path

from cowa_plugin.evaluation.intervals import estimate_additional_label_count, get_verdict
from cowa_plugin.records.adaptation import Adaptation
from cowa_plugin.records.queries import get_labeling_directory
from cowa_plugin.scoring import AccuracyComparison

_NO_VERDICT = "There is no verdict yet."
_CONCLUSIONS = {
    "better": "The adapted model is better.",
    "worse": "The original model is better.",
    "identical": "The two models make the same predictions.",
    "inconclusive": "There are too few labels to tell which model is better.",
}


def count_missing_labels(comparison: AccuracyComparison) -> int | None:
    """Return about how many more random labels a verdict needs, or `None` if the models are too close."""
    return estimate_additional_label_count(comparison["low"], comparison["high"], comparison["answers"])


def describe_verdict(adaptation: Adaptation) -> list[str]:
    """Return the conclusion, followed by the sentence with its evidence, if there is any."""
    comparison = adaptation.verdict
    if comparison is None:
        if adaptation.answers:
            return [_NO_VERDICT, "Too few random queries are labeled to compare the two models."]
        if adaptation.accuracy:
            before, after = adaptation.accuracy
            return [f"Accuracy on the target labels went from {before:.1f}% to {after:.1f}%."]
        if not adaptation.changed:
            return [_CONCLUSIONS["identical"]]
        return [_NO_VERDICT, "Without labels, it is not known whether the adapted model is better."]
    low, high = comparison["low"], comparison["high"]
    conclusion = _CONCLUSIONS[get_verdict(low, high)]
    if count_missing_labels(comparison) is None:
        conclusion = "The labels so far favor neither model."
    return [
        conclusion,
        f"Accuracy, estimated from {comparison['answers']} held-out labels: "
        f"{comparison['before']:.0f}% → {comparison['after']:.0f}%. "
        f"The gain's 95% confidence interval is {low:+.0f} to {high:+.0f} points.",
    ]


def describe_accuracy(adaptation: Adaptation) -> list[str]:
    """Return a sentence with the adapted model's accuracy interval, if the adaptation recorded one."""
    if not adaptation.evaluation:
        return []
    accuracy = adaptation.evaluation["accuracy"]
    interval = f"{accuracy['low']:.0f}% to {accuracy['high']:.0f}%"
    if accuracy["method"] != "labels":
        source = "without labels" if accuracy["method"] == "label-free" else "from nonrandom labels"
        return [f"A rough estimate of its accuracy, {source}, is {accuracy['estimate']:.0f}% ({interval})."]
    return [f"Its accuracy is {accuracy['estimate']:.0f}%, with a 95% confidence interval of {interval}."]


def describe_next_step(adaptation: Adaptation, directory: Path) -> tuple[str, str]:
    """Return the recommended action for the adaptation in `directory`, and its shell command."""
    comparison = adaptation.verdict
    verdict = get_verdict(comparison["low"], comparison["high"]) if comparison else None
    model = str(directory / adaptation.model_directory_name)
    if verdict == "worse" and not adaptation.questions:
        return "Keep the original model", ""
    if verdict == "better" or not adaptation.questions:
        arguments = ["--model", model, "--images", adaptation.images, "--out", "predictions.csv"]
        return "Use the adapted model", shlex.join(["cowa", "predict", *arguments])
    action = "Label 20 images to raise the accuracy, or about 40 for a verdict"
    if verdict == "worse":
        action = "Keep the original model, or label more images and adapt again"
    elif comparison and adaptation.answers and (missing_count := count_missing_labels(comparison)):
        action = f"Label about {2 * missing_count} more images for a verdict"  # Every second query is random.
    elif adaptation.answers or comparison:
        action = "Label more images, and adapt again"
    return action, shlex.join(["cowa", "label", str(get_labeling_directory(directory))])
