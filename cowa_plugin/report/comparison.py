"""The table of methods by task, with statistics over seeds."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate
from statistics import fmean, stdev
from typing import NamedTuple

from cowa_plugin.errors import create_choice_error
from cowa_plugin.records.results import Result
from cowa_plugin.report.formats import Table, format_score
from cowa_plugin.report.groups import (
    MARKER_NOTES,
    MethodRow,
    RunGroup,
    compute_mean,
    describe_source_model,
    format_title,
    format_variant,
    get_protocol_value,
    group_by,
    parse_overrides,
)
from cowa_plugin.report.published import get_published_mean
from cowa_plugin.settings import SETTINGS

DEFAULT_BASELINE = "shot"
MIN_PAIR_COUNT = 3
METRIC_TITLES = {
    "accuracy": "accuracy",
    "class_accuracy": "mean class accuracy",
    "hos": "HOS",
    "os": "OS",
    "os_known": "OS*",
    "unknown": "unknown recall",
    "called_unknown": "called unknown",
    "classes_kept": "classes kept",
}
_SECONDARY_METRICS = ("os", "os_known", "unknown", "called_unknown", "classes_kept")
_STD_NOTE = "±: the standard deviation over the seeds"
_INTERVAL_NOTE = "vs: the mean difference, paired by task and seed, with its 95% t-interval"
_NO_INTERVAL_NOTE = "a difference has no interval if it has fewer than 3 pairs, or if all are equal"
_INCOMPLETE_NOTE = "(n/m): only n of m seeds have finished; a mean uses the seeds that finished every task"
_PUBLISHED_NOTE = "published: the mean in the CoWA paper, not measured here"
_CELL_NOTES = (_STD_NOTE, _INTERVAL_NOTE, _NO_INTERVAL_NOTE, _INCOMPLETE_NOTE)
_COLUMN_NOTES = {
    "p": "p: two-sided paired t-test, not corrected for multiple comparisons",
    "worst": "worst: the seed with the lowest mean",
    "published": _PUBLISHED_NOTE,
    "published OS": _PUBLISHED_NOTE,
}


class _Cell(NamedTuple):
    text: str = ""
    notes: Collection[str] = ()
    """The footnotes that explain `text`."""
    score: float | None = None
    """The mean at printed precision, which decides bold type. `None` if any seed is missing."""


def get_metric(runs: Sequence[Result]) -> str:
    """Return the name of the `Result` field that is the primary metric of `runs`."""
    if not SETTINGS[runs[0].setting].open:
        return runs[0].details.get("metric", "accuracy")
    return "os" if any(run.os is not None and run.hos is None for run in runs) else "hos"


def find_best_row(group: RunGroup) -> MethodRow:
    """Return the row with the highest mean, among those that finished the most tasks."""
    metric = get_metric(group.runs)

    def get_rank(row: MethodRow) -> tuple[int, float]:
        runs_by_task = group_by(row.runs, lambda run: run.task)
        means = [mean for runs in runs_by_task.values() if (mean := compute_mean(runs, metric)) is not None]
        return len(means), sum(means)

    return max(reversed(group.rows), key=get_rank)


def group_across_backbones(groups: Sequence[RunGroup]) -> list[list[RunGroup]]:
    """Partition `groups` into lists that can share a table: their means cover the same tasks and images."""

    def get_table_key(group: RunGroup) -> object:
        tasks = frozenset((run.task, run.scenario, get_protocol_value(run, "data")) for run in group.runs)
        return format_title(group.runs[0], ()), get_metric(group.runs), tasks

    return list(group_by(groups, get_table_key).values())


def build_comparison_table(
    *groups: RunGroup, columns: Sequence[str] = (), baseline: str = DEFAULT_BASELINE
) -> Table:
    """Return a table with one block of rows per group. `columns` selects and orders the value columns."""
    runs = [run for group in groups for run in group.runs]
    metric = get_metric(runs)
    unlabeled_tasks = {run.task for run in runs if run.finished and run.accuracy is None}
    tasks = [task for task in dict.fromkeys(run.task for run in runs) if task not in unlabeled_tasks]
    blocks = [
        _compute_cells(group, tasks, metric, baseline, _format_baseline_column(groups, baseline))
        for group in groups
    ]
    cell_rows = [cells for block in blocks for cells in block]
    value_columns = [column for column in cell_rows[0] if any(cells[column].text for cells in cell_rows)]
    if columns:
        value_columns = _select_columns(columns, value_columns, tasks)

    title, backbone_labels = _describe_groups(groups)
    label_columns = ["backbone", "method"] if len(groups) > 1 else ["method"]
    header = [*label_columns, *value_columns]
    rows = []
    for group, backbone_label, block in zip(groups, backbone_labels, blocks, strict=True):
        for row, cells in zip(group.rows, block, strict=True):
            labels = [backbone_label, row.label] if len(groups) > 1 else [row.label]
            rows.append([*labels, *(cells[column].text for column in value_columns)])
    block_starts = [0, *accumulate(map(len, blocks[:-1]))]
    bold_cells = {
        (start + index, header.index(column))
        for start, block in zip(block_starts, blocks, strict=True)
        for column in {*tasks, "mean"}.intersection(value_columns)
        for index in _find_best_indices([cells[column] for cells in block])
    }

    notes = _list_notes(groups, cell_rows, value_columns)
    for task in sorted(unlabeled_tasks):
        notes.append(f"{task} has no labels, so no score: see predictions.csv in its run directories")
    caption = format_caption(title, f"{METRIC_TITLES[metric]} in %" if tasks else "no scores", runs)
    return Table(caption, header, rows, notes, len(label_columns), bold_cells, block_starts[1:])


def _list_notes(
    groups: Sequence[RunGroup], cell_rows: Sequence[dict[str, _Cell]], columns: Sequence[str]
) -> list[str]:
    markers = {marker for group in groups for row in group.rows for marker in row.markers}
    cell_notes = {note for cells in cell_rows for column in columns for note in cells[column].notes}
    notes = [f"{marker}: {note}" for marker, note in MARKER_NOTES.items() if marker in markers]
    notes += [note for note in _CELL_NOTES if note in cell_notes]
    notes += [_COLUMN_NOTES[column] for column in columns if column in _COLUMN_NOTES]
    outdated_run_counts: Counter[str] = Counter()
    for group in groups:
        outdated_run_counts.update(group.outdated_run_counts)
    methods = {run.method for group in groups for run in group.runs}
    if counts := [
        f"{count} of {method}" for method, count in outdated_run_counts.items() if method in methods
    ]:
        notes.append(f"runs with earlier code, not shown: {', '.join(counts)}")
    return notes


def _format_baseline_column(groups: Sequence[RunGroup], baseline: str) -> str:
    """Use the label of the baseline's row if the user has renamed it."""
    labels = {row.label for group in groups for row in _filter_rows(group.rows, baseline)}
    label = labels.pop() if len(labels) == 1 else baseline
    return f"vs {baseline if label.startswith(f'{baseline} ') else label}"


def _compute_cells(
    group: RunGroup, tasks: Sequence[str], metric: str, baseline: str, baseline_column: str
) -> list[dict[str, _Cell]]:
    """Return, for each row of `group`, its cell in every possible value column."""
    all_rows = [*group.rows, *group.hidden_rows]
    cell_rows = []
    for row in group.rows:
        seed_means = _compute_seed_means(row.runs, tasks, metric)
        seed_count = len({run.seed for run in row.runs})
        complete_runs = [run for run in row.runs if run.seed in seed_means or (run.finished and not tasks)]
        cells = {
            task: _summarize_scores(
                [getattr(run, metric) for run in row.runs if run.task == task], seed_count
            )
            for task in tasks
        }
        cells["mean"] = _summarize_scores(seed_means.values(), seed_count) if tasks else _Cell()
        cells["worst"] = _Cell(format_score(min(seed_means.values())) if len(seed_means) > 1 else "")
        gains = _compute_differences(row, _find_baseline_row(row, all_rows, "source-only"), tasks, metric)
        cells["gain"] = _Cell(f"{fmean(gains):+.1f}" if gains else "")
        differences = _compute_differences(row, _find_baseline_row(row, all_rows, baseline), tasks, metric)
        cells[baseline_column], cells["p"] = _run_paired_test(differences)
        for name in _SECONDARY_METRICS:
            if name != metric:
                cells[METRIC_TITLES[name]] = _Cell(format_score(compute_mean(complete_runs, name)))
        cells["seconds"] = _Cell(_format_mean_seconds(complete_runs))
        published_column = "published OS" if SETTINGS[row.runs[0].setting].open else "published"
        cells[published_column] = _Cell(format_score(get_published_mean(row.runs)))
        cell_rows.append(cells)
    return cell_rows


def _describe_groups(groups: Sequence[RunGroup]) -> tuple[str, list[str]]:
    """Return a title with what `groups` share, and for each a label with its backbone and differences."""
    first_run = groups[0].runs[0]
    descriptions = [describe_source_model(group.runs[0]) for group in groups]
    shared_parts = [part for part in descriptions[0][1:] if all(part in parts for parts in descriptions)]
    labels = [
        ", ".join(part for part in parts if part and part not in shared_parts) for parts in descriptions
    ]
    if len(groups) == 1:
        return groups[0].title, labels
    return ", ".join(filter(None, [format_title(first_run, shared_parts), first_run.scenario])), labels


def check_columns(requested: Sequence[str], groups: Sequence[RunGroup], baseline: str) -> None:
    """Raise `CowaError` if a name in `requested` selects no column in the table of any of `groups`."""
    selectors = []
    for group in groups:
        tasks = {run.task for run in group.runs}
        for column in build_comparison_table(group, baseline=baseline).header:
            selectors += _list_selectors(column, tasks)
    for name in requested:
        if _normalize_column_name(name) not in selectors:
            raise create_choice_error("column", name, selectors)


def _select_columns(requested: Sequence[str], available: Sequence[str], tasks: Collection[str]) -> list[str]:
    names = map(_normalize_column_name, requested)
    matches = (column for name in names for column in available if name in _list_selectors(column, tasks))
    return list(dict.fromkeys(matches))


def _list_selectors(column: str, tasks: Collection[str]) -> list[str]:
    """Return the `--columns` names that select `column`."""
    name = _normalize_column_name(column)
    return [name, "tasks"] if column in tasks else [name]


def _normalize_column_name(name: str) -> str:
    """Replace characters that are hard to type or need shell quoting."""
    return name.casefold().replace("→", ":").replace("*", "-known").replace(" ", "-").replace("_", "-")


def _find_best_indices(cells: Sequence[_Cell]) -> list[int]:
    """Return the indices of the highest score, or none if fewer than two `cells` have a score."""
    scores = {index: cell.score for index, cell in enumerate(cells) if cell.score is not None}
    return [index for index, score in scores.items() if len(scores) > 1 and score == max(scores.values())]


def format_caption(title: str, quantity: str, runs: Sequence[Result]) -> str:
    seeds = sorted({run.seed for run in runs})
    return f"{title}: {quantity}, {'seeds' if len(seeds) > 1 else 'seed'} {', '.join(map(str, seeds))}"


def _compute_seed_means(runs: Sequence[Result], tasks: Sequence[str], metric: str) -> dict[int, float]:
    """Return the mean of `metric` over `tasks`, for each seed that finished all of them."""
    scored_runs = (run for run in runs if run.task in tasks and getattr(run, metric) is not None)
    runs_by_seed = group_by(scored_runs, lambda run: run.seed)
    return {
        seed: fmean(getattr(run, metric) for run in seed_runs)
        for seed, seed_runs in runs_by_seed.items()
        if len(seed_runs) == len(tasks)
    }


def _summarize_scores(scores: Iterable[float | None], seed_count: int) -> _Cell:
    """Return a cell with the mean and standard deviation of `scores`."""
    values = [score for score in scores if score is not None]
    if not values:
        return _Cell("missing")
    text = format_score(fmean(values))
    notes = []
    if len(values) > 1:
        text += f" ± {stdev(values):.1f}"
        notes.append(_STD_NOTE)
    if len(values) < seed_count:
        return _Cell(f"{text} ({len(values)}/{seed_count})", [*notes, _INCOMPLETE_NOTE])
    return _Cell(text, notes, round(fmean(values), 1))


def _filter_rows(rows: Sequence[MethodRow], name: str) -> list[MethodRow]:
    """Return the rows of `name`: a method, alone or followed by its overrides."""
    return [row for row in rows if name in (row.runs[0].method, format_variant(row.runs[0]))]


def _find_baseline_row(row: MethodRow, rows: Sequence[MethodRow], name: str) -> MethodRow | None:
    """Return the only row of `name`, else the one with the overrides of `row`, else the one with none."""
    baselines = _filter_rows(rows, name)
    if row.runs[0].method == "source-only" or row in baselines:
        return None
    if len(baselines) == 1:
        return baselines[0]
    for expected in (parse_overrides(row.runs[0]).adaptation, ""):
        matches = [
            baseline for baseline in baselines if parse_overrides(baseline.runs[0]).adaptation == expected
        ]
        if len(matches) == 1:
            return matches[0]
    return None


def _compute_differences(
    row: MethodRow, baseline: MethodRow | None, tasks: Sequence[str], metric: str
) -> list[float]:
    """Return `row` minus `baseline` for each task and seed, over the seeds that both have completed."""
    if not baseline:
        return []
    seeds = _compute_seed_means(row.runs, tasks, metric).keys() & _compute_seed_means(
        baseline.runs, tasks, metric
    )
    scores, baseline_scores = (
        {(run.task, run.seed): getattr(run, metric) for run in runs} for runs in (row.runs, baseline.runs)
    )
    return [scores[task, seed] - baseline_scores[task, seed] for task in tasks for seed in seeds]


def _run_paired_test(differences: Sequence[float]) -> tuple[_Cell, _Cell]:
    """Return a cell with the mean of `differences` and its interval, and a cell with the p-value."""
    if not differences:
        return _Cell(), _Cell()
    mean = fmean(differences)
    # Accuracies are discrete, so a few differences can be equal by chance, up to float32 rounding.
    if len(differences) < MIN_PAIR_COUNT or stdev(differences) < 1e-4:
        return _Cell(f"{mean:+.1f}", [_NO_INTERVAL_NOTE] if len(differences) > 1 else []), _Cell()
    from scipy.special import stdtr, stdtrit

    degrees_of_freedom = len(differences) - 1
    standard_error = stdev(differences) / len(differences) ** 0.5
    margin = stdtrit(degrees_of_freedom, 0.975) * standard_error
    low, high = round(mean - margin, 1), round(mean + margin, 1)
    if low == high:  # Round outward, so that the printed interval has a width.
        low, high = math.floor(10 * (mean - margin)) / 10, math.ceil(10 * (mean + margin)) / 10
    p_value = 2 * stdtr(degrees_of_freedom, -abs(mean) / standard_error)
    interval_cell = _Cell(f"{mean:+.1f} [{low:+.1f}, {high:+.1f}]", [_INTERVAL_NOTE])
    return interval_cell, _Cell("<0.001" if p_value < 0.001 else f"{p_value:.3f}")


def _format_mean_seconds(runs: Sequence[Result]) -> str:
    if len({run.details.get("provenance", {}).get("hardware") for run in runs}) > 1:
        return "mixed hardware"
    return format_score(compute_mean(runs, "seconds"))
