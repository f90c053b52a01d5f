"""The terminal output of an `Evaluation`."""

from cowa_plugin.evaluation import intervals
from cowa_plugin.evaluation.intervals import Interval
from cowa_plugin.records.evaluation import Accuracy, Comparison, Evaluation, Shift
from cowa_plugin.report.formats import Table

MAX_CLASS_COUNT = 70
_VERDICTS = {
    "better": "The model is better than the baseline",
    "worse": "The model is worse than the baseline",
    "identical": "The model and the baseline predict the same labels",
    "inconclusive": "The labels do not show which model is better",
}
_SHIFTS = {
    "none": "No shift",
    "covariate": "Covariate shift (the images differ)",
    "label": "Label shift (the class proportions differ)",
    "both": "Covariate and label shift (the images and the class proportions differ)",
}


def format_interval(interval: Interval | None) -> str:
    if not interval:
        return ""
    return "{estimate:.1f}% ({low:.1f} to {high:.1f}, {label_count} labels)".format_map(interval)


def describe_accuracy(accuracy: Accuracy, subject: str = "Accuracy") -> str:
    details = {
        "labels": "95% confidence interval {low:.1f} to {high:.1f}, from {label_count} labels",
        "nonrandom-labels": "roughly {low:.0f} to {high:.0f}, from {label_count} nonrandom labels",
        "label-free": "roughly {low:.0f} to {high:.0f}; a label-free estimate, "
        f"with a mean error of {intervals.LABEL_FREE_MEAN_ERROR} points on benchmarks",
    }
    return f"{subject}: {accuracy['estimate']:.1f}% ({details[accuracy['method']].format_map(accuracy)})."


def describe_shift(shift: Shift) -> str:
    reference = "its source domain" if shift["reference"] == "source" else "its last adaptation"
    return f"{_SHIFTS[shift['kind']]}, relative to the model's images in {reference}."


def _describe_comparison(comparison: Comparison) -> str:
    verdict, difference = comparison["verdict"], comparison["difference"]
    if not difference:
        return "Comparing the models needs labels for a random sample of the images."
    text = _VERDICTS[verdict]
    if verdict != "identical":
        text += ": {estimate:+.1f} points, with an interval of {low:+.1f} to {high:+.1f}".format_map(
            difference
        )
    if count := comparison["additional_label_count"]:
        text += f". About {count} more random labels would decide"
    return f"{text}."


def build_evaluation_tables(evaluation: Evaluation) -> list[Table]:
    """Return the tables by class and by confidence, and the conclusions as the notes of an empty table."""
    classes = sorted(evaluation["classes"], key=lambda row: -row["prior"])
    class_rows = [[row["name"], f"{row['prior']:.1f}%", format_interval(row["recall"])] for row in classes]
    omitted_count = len(classes) - MAX_CLASS_COUNT
    class_notes = [f"--json also lists {omitted_count} smaller classes."] if omitted_count > 0 else []
    coverage_rows = [
        [f"{row['min_confidence']:g}", f"{row['coverage']:.1f}%", format_interval(row["accuracy"])]
        for row in evaluation["coverage"]
    ]
    lines = [describe_accuracy(evaluation["accuracy"])]
    if comparison := evaluation["baseline"]:
        lines += [describe_accuracy(comparison["accuracy"], "Baseline"), _describe_comparison(comparison)]
    if count := evaluation["trained_count"]:
        lines.append(
            f"{count} of {evaluation['image_count']} images are not scored: their labels trained a model."
        )
    if not evaluation["accuracy"]["label_count"]:
        lines.append("For a confidence interval, pass --labels for 50 or more randomly chosen images.")
        class_notes.append(
            f"The prior's mean error on benchmarks is {intervals.CLASS_PRIOR_MEAN_ERROR}% in total variation."
        )
    shift = evaluation["shift"]
    lines.append(
        describe_shift(shift) if shift else "Shift: not tested; it needs 16 images and --source-images."
    )
    column_count = 3 if evaluation["accuracy"]["label_count"] else 2
    tables = [
        ("By class", ["class", "estimated prior", "recall"], class_rows[:MAX_CLASS_COUNT], class_notes),
        ("By confidence", ["minimum confidence", "coverage", "accuracy"], coverage_rows, []),
    ]
    return [
        *(
            Table(title, header[:column_count], [row[:column_count] for row in rows], notes)
            for title, header, rows, notes in tables
        ),
        Table("", ["summary"], [], lines),
    ]
