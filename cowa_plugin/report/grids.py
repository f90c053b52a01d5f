"""Tables that compare label-free model selection on a grid with oracle selection by target labels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean

from cowa_plugin.records.results import ResultStore
from cowa_plugin.report.comparison import METRIC_TITLES, format_caption, get_metric
from cowa_plugin.report.formats import Table, format_score
from cowa_plugin.report.groups import RunGroup, describe_source_model, format_variant, group_by
from cowa_plugin.report.model_selection import (
    AUTO_SCORE,
    SELECTION_SCORES,
    CandidateSet,
    build_candidate_sets,
)

_ORACLE_NOTE = "oracle: selected with the target labels, which are unavailable in practice"
type _Columns = Mapping[str, Sequence[CandidateSet]]
"""The candidate sets that each column averages over, by column name."""


def _list_grid_methods(group: RunGroup) -> list[str]:
    """Return the methods that ran with more than one set of hyperparameters."""
    runs_by_method = group_by(group.runs, lambda run: run.method)
    return [method for method, runs in runs_by_method.items() if len(set(map(format_variant, runs))) > 1]


class ModelSelectionReport:
    """Builds the model selection tables. If `score` is `None`, only groups with a grid get them."""

    def __init__(self, groups: Sequence[RunGroup], results: ResultStore, score: str | None) -> None:
        self.results = results
        self.score = score or AUTO_SCORE
        self.candidate_sets = {
            group.title: build_candidate_sets(group, results)
            for group in groups
            if score or _list_grid_methods(group)
        }

    def build_group_tables(self, group: RunGroup) -> list[Table]:
        """Return the selected runs of `group` and, if it has target labels, a comparison of the scores."""
        candidate_sets = self.candidate_sets.get(group.title)
        if not candidate_sets:
            return []
        metric = get_metric(group.runs)
        selection_table = self._build_selection_table(group.title, candidate_sets, metric)
        columns = group_by(_filter_labeled(candidate_sets), lambda candidates: candidates.first_run.task)
        if not columns:
            return [selection_table]
        rows = _build_summary_rows(columns, metric)
        if len({run.method for run in group.runs} - {"source-only"}) > 1:
            for method in _list_grid_methods(group):
                rows += self._build_method_rows(group, method, columns, metric)
        return [selection_table, _build_summary_table(group.title, columns, rows, metric)]

    def build_pooled_tables(self) -> list[Table]:
        """Pool the datasets and class distributions that share a setting and source model configuration."""
        labeled_groups = filter(None, map(_filter_labeled, self.candidate_sets.values()))
        tables = []
        for (*title_parts, metric), groups in group_by(labeled_groups, _get_pooling_key).items():
            if len(groups) > 1:
                pooled_sets = _flatten_sets(groups)
                columns = group_by(
                    pooled_sets, lambda candidates: candidates.first_run.scenario or "whole target"
                )
                title = ", ".join(filter(None, [f"All {len(pooled_sets)} cases", *title_parts]))
                tables.append(
                    _build_summary_table(title, columns, _build_summary_rows(columns, metric), metric)
                )
        return tables

    def _build_selection_table(
        self, title: str, candidate_sets: Sequence[CandidateSet], metric: str
    ) -> Table:
        def describe_run(candidates: CandidateSet, label: str | None) -> str:
            value = candidates.get_value(label, metric)
            return (label or "") if value is None else f"{label}: {format_score(value)}"

        rows = []
        for candidates in candidate_sets:
            run = candidates.first_run
            label = candidates.select_run(self.score)
            oracle_label = None if run.accuracy is None else candidates.select_oracle_run(metric)
            directory = f"runs/{candidates.runs[label].run}" if label else ""
            cells = describe_run(candidates, label), directory, describe_run(candidates, oracle_label)
            rows.append([run.task, str(run.seed), str(len(candidates.runs)), *cells])
        header = ["task", "seed", "runs", f"picked by {self.score}", "its folder", "oracle"]
        caption = f"{title}: selected runs"
        if not _filter_labeled(candidate_sets):
            return Table(caption, header[:-1], [row[:-1] for row in rows], text_column_count=5)
        return Table(f"{caption}, {METRIC_TITLES[metric]} in %", header, rows, [_ORACLE_NOTE], 6)

    def _build_method_rows(
        self, group: RunGroup, method: str, tasks: Iterable[str], metric: str
    ) -> list[list[str]]:
        """Return the rows for selection among the runs of `method` only."""
        candidate_sets = _filter_labeled(build_candidate_sets(group, self.results, method))
        if not candidate_sets:
            return []
        sets_by_task = group_by(candidate_sets, lambda candidates: candidates.first_run.task)
        columns = {task: sets_by_task.get(task, []) for task in tasks}
        prefix = f"{method} alone, "
        return [
            _build_score_row(self.score, columns, metric, prefix),
            _build_oracle_row(columns, metric, prefix),
        ]


def _filter_labeled(candidate_sets: Sequence[CandidateSet]) -> list[CandidateSet]:
    return [candidates for candidates in candidate_sets if candidates.first_run.accuracy is not None]


def _flatten_sets(groups: Iterable[Sequence[CandidateSet]]) -> list[CandidateSet]:
    return [candidates for group in groups for candidates in group]


def _get_pooling_key(candidate_sets: Sequence[CandidateSet]) -> tuple[str, ...]:
    runs = [candidates.first_run for candidates in candidate_sets]
    return runs[0].setting, *describe_source_model(runs[0]), get_metric(runs)


def _build_summary_rows(columns: _Columns, metric: str) -> list[list[str]]:
    def average_runs(candidates: CandidateSet) -> float:
        return fmean(getattr(run, metric) for run in candidates.runs.values())

    rows = [_build_row("mean of the runs", columns, metric, average_runs)]
    rows += [_build_score_row(score, columns, metric) for score in SELECTION_SCORES]
    all_sets = _flatten_sets(columns.values())
    totals = {
        label: sum(getattr(candidates.runs[label], metric) for candidates in all_sets)
        for label in all_sets[0].runs
        if all(label in candidates.runs for candidates in all_sets)
    }
    if totals:
        best_label = max(totals, key=totals.__getitem__)
        name = f"best fixed setting (oracle): {best_label}"
        rows.append(
            _build_row(name, columns, metric, lambda candidates: candidates.get_value(best_label, metric))
        )
    return [*rows, _build_oracle_row(columns, metric)]


def _build_score_row(score: str, columns: _Columns, metric: str, prefix: str = "") -> list[str]:
    def get_value(candidates: CandidateSet) -> float | None:
        return candidates.get_value(candidates.select_run(score), metric)

    return _build_row(f"{prefix}picked by {score}", columns, metric, get_value)


def _build_oracle_row(columns: _Columns, metric: str, prefix: str = "") -> list[str]:
    name = f"{prefix}picked by labels (oracle)"
    return _build_row(name, columns, metric, lambda candidates: candidates.get_oracle_value(metric))


def _build_row(
    name: str, columns: _Columns, metric: str, get_value: Callable[[CandidateSet], float | None]
) -> list[str]:
    """Return the mean of `get_value` in each column and overall, and the gap to the oracle."""

    def average_values(candidate_sets: Sequence[CandidateSet]) -> float | None:
        values = [value for value in map(get_value, candidate_sets) if value is not None]
        return fmean(values) if values and len(values) == len(candidate_sets) else None

    all_sets = _flatten_sets(columns.values())
    overall_mean = average_values(all_sets)
    oracle_mean = fmean(candidates.get_oracle_value(metric) for candidates in all_sets)
    regret = None if overall_mean is None else oracle_mean - overall_mean
    return [name, *map(format_score, [*map(average_values, columns.values()), overall_mean, regret])]


def _build_summary_table(title: str, columns: _Columns, rows: list[list[str]], metric: str) -> Table:
    runs = [candidates.first_run for candidates in _flatten_sets(columns.values())]
    caption = format_caption(title, f"label-free model selection, {METRIC_TITLES[metric]} in %", runs)
    return Table(caption, ["choice", *columns, "mean", "below oracle"], rows, [_ORACLE_NOTE])
