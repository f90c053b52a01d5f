"""The A-distance table, for runs that have an `analysis.json`."""

from collections.abc import Sequence
from statistics import fmean

from cowa_plugin.records.analysis import Analysis
from cowa_plugin.records.results import Result, ResultStore
from cowa_plugin.report.comparison import format_caption
from cowa_plugin.report.formats import Table
from cowa_plugin.report.groups import RunGroup, group_by


def read_analyses(runs: Sequence[Result], results: ResultStore) -> list[tuple[Result, Analysis]]:
    """Return (run, analysis) for each of `runs` that has an analysis."""
    return [
        (run, analysis) for run in runs if (analysis := Analysis.read(results.get_run_directory(run.run)))
    ]


def build_a_distance_tables(group: RunGroup, results: ResultStore) -> list[Table]:
    """Return one table, or none if no run in `group` has an A-distance."""
    cells_by_label: dict[str, dict[str, str]] = {}
    runs: list[Result] = []
    for row in group.rows:
        analyses = [pair for pair in read_analyses(row.runs, results) if pair[1].after.a_distance is not None]
        runs += (run for run, _ in analyses)
        for task, pairs in group_by(analyses, lambda pair: pair[0].task).items():
            before = fmean(analysis.before.a_distance or 0 for _, analysis in pairs)
            after = fmean(analysis.after.a_distance or 0 for _, analysis in pairs)
            cells_by_label.setdefault(row.label, {})[task] = f"{before:.2f} → {after:.2f}"
    if not runs:
        return []
    tasks = list(dict.fromkeys(run.task for run in runs))
    rows = [[label, *(cells.get(task, "") for task in tasks)] for label, cells in cells_by_label.items()]
    note = "before → after; a linear domain classifier is at chance level at 0, and perfect at 2"
    return [Table(format_caption(group.title, "A-distance", runs), ["method", *tasks], rows, [note])]
