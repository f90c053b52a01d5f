"""Select the rows of a report: by code version, and by the user's list of methods."""

from collections.abc import Sequence

from cowa_plugin.errors import CowaError, create_choice_error
from cowa_plugin.records.results import Result
from cowa_plugin.report.groups import (
    MethodRow,
    RunGroup,
    format_title,
    format_variant,
    get_protocol_value,
    group_by,
    group_runs,
)


def _get_method_key(run: Result) -> tuple[str, str, str]:
    return format_title(run), run.scenario, run.method


def group_current_runs(finished: Sequence[Result], planned: Sequence[Result]) -> list[RunGroup]:
    """Group the runs that have the most recently requested code of their method, and note the others."""
    request_times = {run.run: run.details.get("provenance", {}).get("finished", "") for run in finished}
    for run in sorted(planned, key=lambda run: run.details.get("requested", "")):
        request_times[run.run] = run.details.get("requested") or request_times.get(run.run, "")
    current_code = {
        _get_method_key(run): get_protocol_value(run, "code")
        for run in sorted([*finished, *planned], key=lambda run: request_times[run.run])
    }

    def is_current(run: Result) -> bool:
        return get_protocol_value(run, "code") == current_code[_get_method_key(run)]

    outdated_runs = group_by((run for run in finished if not is_current(run)), _get_method_key)
    groups = []
    for group in group_runs(list(filter(is_current, finished)), list(filter(is_current, planned))):
        keys = map(_get_method_key, group.runs)
        counts = {key[-1]: len(outdated_runs[key]) for key in keys if key in outdated_runs}
        groups.append(group._replace(outdated_run_counts=counts))
    return groups


def list_row_names(groups: Sequence[RunGroup]) -> list[str]:
    """Return the names that identify rows: each method, alone and followed by a row's overrides."""
    runs = (row.runs[0] for group in groups for row in (*group.rows, *group.hidden_rows))
    return list(dict.fromkeys(name for run in runs for name in (run.method, format_variant(run))))


def resolve_row_name(name: str, groups: Sequence[RunGroup]) -> str:
    names = list_row_names(groups)
    for candidate in names:
        if candidate.casefold() == name.casefold():
            return candidate
    raise create_choice_error("method in this report", name, names)


def select_rows(groups: Sequence[RunGroup], selectors: Sequence[str]) -> list[RunGroup]:
    """Show only the rows of `selectors`, in their order. Each is `NAME` or `NAME=LABEL`."""
    labels: dict[str, str] = {}
    names = list_row_names(groups)
    for selector in selectors:
        # A name may contain `=` itself, as in `cowa lr=0.1`.
        matches = [name for name in names if f"{selector}=".casefold().startswith(f"{name}=".casefold())]
        name = max(matches, key=len) if matches else resolve_row_name(selector, groups)
        labels[name] = selector[len(name) + 1 :]
    selected_groups = (_select_group_rows(group, labels) for group in groups)
    return [group for group in selected_groups if group.rows]


def _select_group_rows(group: RunGroup, labels: dict[str, str]) -> RunGroup:
    rows: dict[str, MethodRow] = {}  # By original label.
    for name, label in labels.items():
        exact_rows = [row for row in group.rows if format_variant(row.runs[0]) == name]
        matches = exact_rows or [row for row in group.rows if row.runs[0].method == name]
        for row in matches:
            if len(matches) == 1:
                new_label = " ".join([label, *row.markers])
            else:  # The overrides or code hashes must still distinguish the rows.
                new_label = label + row.label.removeprefix(row.runs[0].method)
            rows[row.label] = row._replace(label=new_label) if label else row
    for label, duplicates in group_by(rows.values(), lambda row: row.label).items():
        if len(duplicates) > 1:
            raise CowaError(
                f"`methods` gives {len(duplicates)} rows the label {label!r}; use distinct labels"
            )
    hidden_rows = [row for row in group.rows if row.label not in rows]
    return group._replace(rows=list(rows.values()), hidden_rows=hidden_rows)
