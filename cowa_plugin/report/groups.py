"""Group runs into tables and rows, so that only comparable runs are averaged."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from cowa_plugin.records.results import Result

MARKER_NOTES = {
    "(s)": "trained with the source data",
    "(g)": "trained with a pretrained teacher model",
    "(l)": "given some target labels, and scored on the other images",
}


class MethodRow(NamedTuple):
    """The runs of one method, with one set of hyperparameters and one code version."""

    label: str
    runs: Sequence[Result]
    markers: Sequence[str]
    """The keys of `MARKER_NOTES` that apply."""


class RunGroup(NamedTuple):
    """Rows that share their data, split, backbone, preset and source models."""

    title: str
    rows: Sequence[MethodRow]
    hidden_rows: Sequence[MethodRow] = ()
    """The rows that the user did not select. They can still be a baseline."""
    outdated_run_counts: Mapping[str, int] = {}
    """For each method, the number of finished runs that are omitted because its code has changed."""

    @property
    def runs(self) -> list[Result]:
        return [run for row in self.rows for run in row.runs]


class Overrides(NamedTuple):
    """A run's `KEY=VALUE` overrides. Those of each training stage are joined by spaces."""

    source: str
    adaptation: str
    keys: set[str]


def parse_overrides(run: Result) -> Overrides:
    """Parse `run.changed`, the format in which `result.json` stores overrides and side information."""
    items = run.changed.split()
    return Overrides(
        source=" ".join(item for item in items if item.startswith("source.")),
        adaptation=" ".join(item for item in items if not item.startswith("source.")),
        keys={item.partition("=")[0] for item in items if "=" in item},
    )


def group_by[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def compute_mean(runs: Iterable[Result], column: str) -> float | None:
    """Return the mean of the field `column` over the `runs` that have it."""
    values = [value for run in runs if (value := getattr(run, column)) is not None]
    return fmean(values) if values else None


def get_protocol_value(run: Result, key: str) -> str:
    return run.details.get("protocol", {}).get(key, "")


def format_variant(run: Result) -> str:
    """Return the method name, followed by its overrides and side information."""
    return f"{run.method} {parse_overrides(run).adaptation}".strip()


def describe_source_model(run: Result) -> list[str]:
    """Return the backbone, preset, source overrides and user-provided source model; some may be empty."""
    return [
        run.backbone,
        f"preset {run.preset}",
        parse_overrides(run).source,
        get_protocol_value(run, "source_model"),
    ]


def format_title(run: Result, model_parts: Sequence[str] | None = None) -> str:
    """Return the table title for `run`. `model_parts` defaults to `describe_source_model(run)`."""
    parts = describe_source_model(run) if model_parts is None else model_parts
    return ", ".join(filter(None, [run.dataset, run.setting, *parts, get_protocol_value(run, "split")]))


def group_runs(finished: Sequence[Result], planned: Sequence[Result] = ()) -> list[RunGroup]:
    """Group the runs in the order of `planned`. Unfinished planned runs are included, without scores."""

    def get_run_key(run: Result) -> object:
        return format_title(run), run.scenario, run.task, run.method, run.changed, run.seed

    finished_keys = set(map(get_run_key, finished))
    unfinished = {get_run_key(run): run for run in planned if get_run_key(run) not in finished_keys}
    ranks = {key: rank for rank, key in enumerate(dict.fromkeys(map(get_run_key, planned)))}
    runs = sorted([*finished, *unfinished.values()], key=lambda run: ranks.get(get_run_key(run), len(ranks)))
    runs_by_title = group_by(runs, lambda run: ", ".join(filter(None, [format_title(run), run.scenario])))
    return [
        RunGroup(f"{title}, data {data_hash[:6]}" if data_hash else title, _build_rows(version_runs))
        for title, title_runs in runs_by_title.items()
        for data_hash, version_runs in _group_by_data_version(title_runs).items()
    ]


def _group_by_data_version(runs: Sequence[Result]) -> dict[str, list[Result]]:
    """Split by data hash the tasks whose images changed between runs. Other tasks have the key ""."""
    version_counts = Counter(
        task for task, _ in {(run.task, get_protocol_value(run, "data")) for run in runs}
    )
    return group_by(runs, lambda run: get_protocol_value(run, "data") if version_counts[run.task] > 1 else "")


def _list_markers(run: Result) -> list[str]:
    keys = parse_overrides(run).keys
    conditions = {"(s)": run.source_data, "(g)": "guide" in keys, "(l)": "answers" in keys}
    return [marker for marker, applies in conditions.items() if applies]


def _build_rows(runs: Sequence[Result]) -> list[MethodRow]:
    rows = []
    sorted_runs = sorted(runs, key=lambda run: run.method != "source-only")
    variants = group_by(sorted_runs, lambda run: (run.method, parse_overrides(run).adaptation))
    for (method, overrides), variant_runs in variants.items():
        markers = _list_markers(variant_runs[0])
        name = " ".join(filter(None, [method, *markers, overrides]))
        versions = group_by(variant_runs, lambda run: get_protocol_value(run, "code"))
        for code_hash, version_runs in versions.items():
            label = f"{name}, code {code_hash[:6] or 'unknown'}" if len(versions) > 1 else name
            if len({(run.task, run.seed) for run in version_runs}) == len(version_runs):
                rows.append(MethodRow(label, version_runs, markers))
            else:  # Runs with the same task and seed differ in an unrecorded parameter.
                rows += [MethodRow(f"{label}, run {run.run[:6]}", [run], markers) for run in version_runs]
    return rows
