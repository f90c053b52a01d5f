"""Tables of each method's recall by class."""

from collections import Counter
from collections.abc import Sequence

from cowa_plugin.records.results import Result
from cowa_plugin.report.comparison import format_caption
from cowa_plugin.report.formats import Table, format_score
from cowa_plugin.report.groups import RunGroup, group_by


def build_per_class_tables(group: RunGroup) -> dict[str, Table]:
    """Return a table for each labeled task, with a row per class and a column per method."""
    tables = {}
    for task, runs in group_by(filter(_has_class_counts, group.runs), lambda run: run.task).items():
        run_ids = {run.run for run in runs}
        recalls_by_method = {
            row.label: _compute_recalls(row_runs)
            for row in group.rows
            if (row_runs := [run for run in row.runs if run.run in run_ids])
        }
        class_sizes = {
            name: size for run in runs for name, size in run.details["class_sizes"].items() if size
        }
        rows, bold_cells = [], set()
        for row_index, (name, size) in enumerate(class_sizes.items()):
            scores = [recalls.get(name) for recalls in recalls_by_method.values()]
            rows.append([name, *map(format_score, scores), str(size)])
            best = max(score for score in scores if score is not None)
            if len(set(scores)) > 1:
                bold_cells |= {(row_index, index) for index, score in enumerate(scores, 1) if score == best}
        title = format_caption(f"{group.title}, {task}", "recall by class in %", runs)
        tables[task] = Table(title, ["class", *recalls_by_method, "images"], rows, bold_cells=bold_cells)
    return tables


def _has_class_counts(run: Result) -> bool:
    return "class_sizes" in run.details


def _compute_recalls(runs: Sequence[Result]) -> dict[str, float]:
    """Return the recall of each class that has images, pooled over `runs`, at printed precision."""
    class_sizes: Counter[str] = Counter()
    error_counts: Counter[str] = Counter()
    for run in runs:
        class_sizes.update(run.details["class_sizes"])
        for name, _, count in run.details["confusions"]:
            error_counts[name] += count
    return {
        name: round(100 - 100 * error_counts[name] / size, 1) for name, size in class_sizes.items() if size
    }
