"""Render the report as one self-contained HTML page without scripts."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cowa_plugin.records.adaptation import Adaptation, ImagePreview
from cowa_plugin.records.predictions import PREDICTIONS_FILENAME
from cowa_plugin.records.queries import QUERY_PAGE_FILENAME
from cowa_plugin.records.results import Result, ResultStore
from cowa_plugin.report import charts
from cowa_plugin.report.adaptation import build_adaptation_tables
from cowa_plugin.report.analysis import read_analyses
from cowa_plugin.report.comparison import find_best_row
from cowa_plugin.report.formats import Table
from cowa_plugin.report.groups import MethodRow, RunGroup, group_by
from cowa_plugin.report.per_class import build_per_class_tables
from cowa_plugin.report.templates import render_template
from cowa_plugin.report.verdict import describe_accuracy, describe_next_step
from cowa_plugin.settings import SETTINGS

MAX_MATRIX_CLASS_COUNT = 70
MAX_CONFUSION_ROW_COUNT = 8


@dataclass(frozen=True)
class Subsection:
    title: str
    description: str = ""
    chart: str = ""
    tables: Sequence[Table] = ()
    images: Sequence[ImagePreview] = ()
    collapsed: bool = False


class ReportSection(NamedTuple):
    table: Table
    groups: Sequence[RunGroup] = ()
    """The groups whose runs `table` shows."""
    extra_tables: Sequence[Table] = ()


def render_run_page(sections: Sequence[ReportSection], results: ResultStore) -> str:
    def iter_subsections(section: ReportSection) -> Iterator[Subsection]:
        yield from (Subsection(table.title, tables=[table]) for table in section.extra_tables)
        for group in section.groups:
            suffix = f" ({group.title})" if len(section.groups) > 1 else ""
            for subsection in _iter_group_subsections(group, results):
                yield replace(subsection, title=subsection.title + suffix)

    sections_with_subsections = [(section.table, iter_subsections(section)) for section in sections]
    return render_template("page.html", summary=None, sections=sections_with_subsections)


def render_adaptation_page(adaptation: Adaptation, directory: Path, is_served: bool = False) -> str:
    """Render the report of the adaptation in `directory`. With `is_served`, it links server routes."""
    tables = build_adaptation_tables(adaptation)
    subsections = [Subsection(tables.changes.title, tables=[tables.changes])] if adaptation.changes else []
    subsections += _iter_galleries(adaptation)
    subsections.append(Subsection(tables.class_counts.title, tables=[tables.class_counts]))
    if losses := [epoch["loss"] for epoch in adaptation.history]:
        chart = charts.draw_learning_curves({"": {adaptation.method: losses}}, [adaptation.method], "loss", 1)
        subsections.append(Subsection("Learning curve", chart=chart))
    subsections.append(_build_provenance_subsection([adaptation.provenance]))
    links = {"Predictions": PREDICTIONS_FILENAME}
    if not is_served:
        links["Model"] = f"{adaptation.model_directory_name}/"
    if adaptation.questions:
        links["Labeling page"] = "./" if is_served else QUERY_PAGE_FILENAME
    summary = {
        "conclusion": tables.verdict.title,
        "evidence": [*tables.verdict.notes, *describe_accuracy(adaptation)],
        "next_step": describe_next_step(adaptation, directory),
        "links": links,
    }
    return render_template("page.html", summary=summary, sections=[(tables.overview, subsections)])


def _iter_galleries(adaptation: Adaptation) -> Iterator[Subsection]:
    """Yield the galleries. The first of each category says how many images its galleries omit."""

    def describe_omitted_images(count: int, total: int, description: str) -> str:
        text = (
            f"{count} of the {total} {description}, which are not shown. {PREDICTIONS_FILENAME} lists them."
        )
        return text if count > 0 else ""

    changes = [change for change in adaptation.changes if change["images"]]
    omitted_count = adaptation.changed - sum(change["count"] for change in changes)
    note = describe_omitted_images(omitted_count, adaptation.changed, "changed images are in rarer pairs")
    for index, change in enumerate(changes):
        title = f"{change['before']} → {change['after']}: {len(change['images'])} of {change['count']} images"
        yield Subsection(title, "" if index else note, images=change["images"])
    category = "Unknown images" if SETTINGS[adaptation.setting].open else "Outlier images"
    omitted_count = adaptation.unknown - sum(cluster["count"] for cluster in adaptation.groups)
    note = describe_omitted_images(
        omitted_count, adaptation.unknown, "unknown images are in smaller clusters"
    )
    for index, cluster in enumerate(adaptation.groups):
        title = f"{category}, cluster {index + 1}: {len(cluster['images'])} of {cluster['count']} images"
        yield Subsection(title, "" if index else note, images=cluster["images"])
    title = f"Least confident images: {len(adaptation.least_confident)} of {adaptation.count}"
    yield Subsection(title, images=adaptation.least_confident)


def _iter_group_subsections(group: RunGroup, results: ResultStore) -> Iterator[Subsection]:
    labels = [row.label for row in group.rows]
    best_row = find_best_row(group)
    for index, (task, table) in enumerate(build_per_class_tables(group).items()):
        collapsed = index > 0 or len(table.rows) > MAX_MATRIX_CLASS_COUNT
        yield Subsection(
            f"Recall by class: {task}", "In %, over all seeds.", tables=[table], collapsed=collapsed
        )
    if accuracies := _average_curves(group, _get_accuracy_curve):
        description = "Mean over seeds. Target labels score each epoch, but are not used to select one."
        chart = charts.draw_learning_curves(accuracies, labels, "accuracy in %", 0)
        yield Subsection("Learning curves", description, chart)
    if losses := _average_curves(
        group, lambda run: [epoch["loss"] for epoch in run.details.get("history", ())]
    ):
        description = "Each method has a different loss function, so the values are not comparable."
        chart = charts.draw_learning_curves(losses, labels, "loss", 1)
        yield Subsection("Losses", description, chart, collapsed=bool(accuracies))
    if risks := _average_curves(group, lambda run: run.details.get("risk", ())):
        description = "The error rate among the most confident final predictions."
        yield Subsection("Risk-coverage", description, charts.draw_risk_coverage(risks, labels))
    yield from _iter_tsne_subsections(group, results, best_row)
    if rows := list(_iter_retained_class_rows(group)):
        table = Table("", ["method", "task", "seeds", "classes"], rows, text_column_count=4)
        yield Subsection("Classes kept", tables=[table])
    for row in group.rows:
        if scored_runs := [run for run in row.runs if "confusions" in run.details]:
            yield _build_confusion_subsection(row.label, scored_runs, collapsed=row is not best_row)
    yield _build_provenance_subsection(
        [run.details["provenance"] for run in group.runs if "provenance" in run.details]
    )


def _iter_tsne_subsections(
    group: RunGroup, results: ResultStore, best_row: MethodRow
) -> Iterator[Subsection]:
    """Yield a t-SNE plot for each row and task, from the first seed that has an analysis."""
    description = "The input features of the head, before and after adaptation, embedded independently."
    for row in group.rows:
        if row.runs[0].method == "source-only" and row is not best_row:  # Shown as the other rows' "before".
            continue
        analyses_by_task = group_by(read_analyses(row.runs, results), lambda pair: pair[0].task)
        for (run, analysis), *_ in analyses_by_task.values():
            title = f"t-SNE: {row.label}, {run.task}, seed {run.seed}"
            chart = charts.draw_tsne(analysis, list(run.details.get("class_sizes", ())))
            yield Subsection(title, description, chart, collapsed=row is not best_row)


def _get_accuracy_curve(run: Result) -> list[float]:
    accuracies = [epoch["accuracy"] for epoch in run.details.get("history", ()) if "accuracy" in epoch]
    return [*accuracies, run.accuracy] if accuracies and run.accuracy is not None else []


def _average_curves(group: RunGroup, get_curve: Callable[[Result], Sequence[float]]) -> charts.Curves:
    curves: dict[str, dict[str, list[float]]] = {}
    for row in group.rows:
        for task, runs in group_by(filter(get_curve, row.runs), lambda run: run.task).items():
            curves.setdefault(task, {})[row.label] = np.mean(list(map(get_curve, runs)), axis=0).tolist()
    return curves


def _iter_retained_class_rows(group: RunGroup) -> Iterator[list[str]]:
    for row in group.rows:
        filtered_runs = (run for run in row.runs if run.details.get("kept"))
        runs_by_classes = group_by(filtered_runs, lambda run: (run.task, tuple(run.details["kept"])))
        for (task, classes), runs in runs_by_classes.items():
            yield [row.label, task, ", ".join(str(run.seed) for run in runs), ", ".join(classes)]


def _build_confusion_subsection(label: str, runs: Sequence[Result], collapsed: bool) -> Subsection:
    error_counts: Counter[tuple[str, str]] = Counter()
    class_sizes: Counter[str] = Counter()
    for run in runs:
        error_counts.update(
            {(true, predicted): count for true, predicted, count in run.details["confusions"]}
        )
        class_sizes.update(run.details.get("class_sizes", {}))
    classes = list(dict.fromkeys([*class_sizes, *(predicted for _, predicted in error_counts)]))
    chart = ""
    if class_sizes and len(classes) <= MAX_MATRIX_CLASS_COUNT:
        counts = np.array([[error_counts[true, predicted] for predicted in classes] for true in classes])
        np.fill_diagonal(counts, np.array([class_sizes[name] for name in classes]) - counts.sum(1))
        chart = charts.draw_confusion_matrix(counts, classes)
    rows = [[*pair, str(count)] for pair, count in error_counts.most_common(MAX_CONFUSION_ROW_COUNT)]
    notes = []
    if len(error_counts) > len(rows):
        notes.append(
            f"The {len(rows)} most frequent of {len(error_counts)} confusions; result.json lists all."
        )
    if len(classes) > MAX_MATRIX_CLASS_COUNT:
        notes.append(f"The matrix is omitted for more than {MAX_MATRIX_CLASS_COUNT} classes.")
    table = Table("", ["true", "predicted", "images"], rows, notes, text_column_count=2)
    return Subsection(
        f"Confusion: {label}", "Summed over tasks and seeds.", chart, [table], collapsed=collapsed
    )


def _build_provenance_subsection(records: Sequence[Mapping[str, Any]]) -> Subsection:
    rows = []
    for key in dict.fromkeys(key for record in records for key in record):
        values = sorted({record[key] for record in records if key in record})
        rows.append([key, values[-1] if key == "finished" else "; ".join(values)])
    return Subsection(
        "Provenance", tables=[Table("", ["key", "value"], rows, text_column_count=2)], collapsed=True
    )
