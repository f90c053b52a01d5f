"""Each method's accuracy gain over its source model: the mean, and the risk of negative transfer."""

from collections.abc import Sequence
from statistics import fmean

from cowa_plugin.records.results import Result
from cowa_plugin.report.comparison import format_caption
from cowa_plugin.report.formats import Table, format_score
from cowa_plugin.report.groups import compute_mean, format_variant, group_by

MIN_SOURCE_ACCURACY = 60
MAX_ACCURACY_DROP = 5
_METRIC_TITLES = {"accuracy": "accuracy", "class_accuracy": "mean class recall"}


def is_above_min_accuracy(run: Result) -> bool:
    """Return whether the source model of `run` reaches `MIN_SOURCE_ACCURACY` on the target."""
    return run.details.get("source_model", {}).get("accuracy", 0) >= MIN_SOURCE_ACCURACY


def _compute_gains(runs: Sequence[Result], metric: str = "accuracy") -> list[float]:
    return [getattr(run, metric) - run.details["source_model"][metric] for run in runs]


def build_gain_table(title: str, runs: Sequence[Result], scenarios: Sequence[str]) -> Table:
    """Return a table with a column for each of `scenarios` that has runs, and one for all `runs`."""
    scenarios = [scenario for scenario in scenarios if any(run.scenario == scenario for run in runs)]

    def split_into_columns(subset: Sequence[Result]) -> list[Sequence[Result]]:
        return [*([run for run in subset if run.scenario == scenario] for scenario in scenarios), subset]

    source_columns = split_into_columns([run for run in runs if run.method == "source-only"])
    counts = [f"{len(column)} ({sum(map(is_above_min_accuracy, column))})" for column in source_columns]
    rows = [[f"cases (source accuracy >= {MIN_SOURCE_ACCURACY})", *counts]]
    for metric, metric_title in _METRIC_TITLES.items():
        means = [format_score(compute_mean(column, metric)) for column in source_columns]
        rows.append([f"source model: {metric_title}", *means])
    adapted_runs = [run for run in runs if run.method != "source-only"]
    for label, variant_runs in group_by(adapted_runs, format_variant).items():
        columns = split_into_columns(variant_runs)
        for metric, metric_title in _METRIC_TITLES.items():
            means = [f"{fmean(_compute_gains(column, metric)):+.1f}" if column else "" for column in columns]
            rows.append([f"{label}: gain in {metric_title}", *means])
        column_gains = [_compute_gains(list(filter(is_above_min_accuracy, column))) for column in columns]
        rates = [
            100 * fmean(gain < -MAX_ACCURACY_DROP for gain in gains) if gains else None
            for gains in column_gains
        ]
        rows.append([f"{label}: negative transfer rate", *map(format_score, rates)])
        rows.append(
            [f"{label}: worst gain", *(f"{min(gains):+.1f}" if gains else "" for gains in column_gains)]
        )
    note = (
        f"negative transfer: accuracy drops by over {MAX_ACCURACY_DROP} points; "
        f"its rate and the worst gain cover the cases with source accuracy >= {MIN_SOURCE_ACCURACY}"
    )
    header = ["", *(scenario.split()[-1] for scenario in scenarios), "all"]
    return Table(format_caption(title, "in %", runs), header, rows, [note])
