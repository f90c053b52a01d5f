"""`cowa report`: build tables and an HTML page from an output directory, without importing torch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cowa_plugin.errors import CowaError, create_choice_error
from cowa_plugin.files import write_text
from cowa_plugin.records.adaptation import SUMMARY_FILENAME, Adaptation
from cowa_plugin.records.results import ResultStore
from cowa_plugin.report.adaptation import build_adaptation_tables
from cowa_plugin.report.analysis import build_a_distance_tables
from cowa_plugin.report.comparison import (
    DEFAULT_BASELINE,
    build_comparison_table,
    check_columns,
    group_across_backbones,
)
from cowa_plugin.report.formats import Table, format_latex, format_markdown, format_terminal
from cowa_plugin.report.groups import RunGroup, group_runs
from cowa_plugin.report.per_class import build_per_class_tables
from cowa_plugin.report.row_selection import group_current_runs, resolve_row_name, select_rows
from cowa_plugin.report.verdict import describe_accuracy, describe_next_step

# The first line of each report file. Only files that have it are overwritten, so it must not change.
_FILE_MARKER = "Written by cowa report, which will replace this file."


def write_report(
    output_directory: Path,
    pick: str | None = None,
    columns: Sequence[str] = (),
    combine_backbones: bool = False,
    baseline: str | None = None,
    methods: Sequence[str] = (),
    all_versions: bool = False,
) -> str:
    """Write `report.md`, `report.tex` and `report.html` to `output_directory`; return the text to print."""
    from cowa_plugin.report.page import render_adaptation_page

    per_class_tables = []
    if (output_directory / SUMMARY_FILENAME).exists():
        if pick or columns or combine_backbones or baseline or methods or all_versions:
            raise CowaError(
                "`pick`, `columns`, `combine_backbones`, `baseline`, `methods` and `all_versions` require "
                f"the output of cowa run, but {output_directory} is from cowa adapt"
            )
        adaptation = Adaptation.read(output_directory)
        html = render_adaptation_page(adaptation, output_directory)
        *other_tables, verdict = build_adaptation_tables(adaptation)
        next_step = ": ".join(filter(None, describe_next_step(adaptation, output_directory)))
        verdict = replace(verdict, notes=[*verdict.notes, *describe_accuracy(adaptation), next_step])
        tables = [verdict, *(table for table in other_tables if table.title)]
    else:
        results = ResultStore(output_directory)
        groups = _read_groups(results, methods, all_versions)
        baseline = resolve_row_name(baseline, groups) if baseline else DEFAULT_BASELINE
        html, tables = _build_run_report(results, groups, baseline, pick, columns, combine_backbones)
        per_class_tables = [table for group in groups for table in build_per_class_tables(group).values()]
    markdown = format_markdown([*tables, *per_class_tables])
    contents = {
        output_directory / "report.md": f"<!-- {_FILE_MARKER} -->\n\n{markdown}\n",
        output_directory / "report.tex": f"% {_FILE_MARKER}\n{format_latex(tables)}\n",
        output_directory / "report.html": f"<!-- {_FILE_MARKER} -->\n{html}\n",
    }
    for path in filter(Path.exists, contents):
        if _FILE_MARKER.encode() not in path.read_bytes().partition(b"\n")[0]:
            raise CowaError(f"{path} was not written by cowa report, and would be overwritten; move it")
    for path, text in contents.items():
        write_text(path, text)
    return f"{format_terminal(tables)}\n\nwritten: {', '.join(map(str, contents))}"


def _read_groups(results: ResultStore, methods: Sequence[str], all_versions: bool) -> list[RunGroup]:
    create_groups = group_runs if all_versions else group_current_runs
    groups = create_groups(results.list_finished(), results.list_planned())
    if not groups:
        raise CowaError(f"{results.directory} contains no output of cowa run or cowa adapt")
    return select_rows(groups, methods) if methods else groups


def _build_run_report(
    results: ResultStore,
    groups: Sequence[RunGroup],
    baseline: str,
    pick: str | None,
    columns: Sequence[str],
    combine_backbones: bool,
) -> tuple[str, list[Table]]:
    """Return the HTML page and all of its tables."""
    from cowa_plugin.report.grids import ModelSelectionReport
    from cowa_plugin.report.model_selection import SELECTION_SCORES
    from cowa_plugin.report.page import ReportSection, render_run_page

    if pick is not None and pick not in SELECTION_SCORES:
        raise create_choice_error("score", pick, SELECTION_SCORES)
    check_columns(columns, groups, baseline)
    selection = ModelSelectionReport(groups, results, pick)
    if pick and not any(selection.candidate_sets.values()):
        raise CowaError(
            f"`pick` needs two runs of one task and seed with label-free scores in {results.directory}"
        )
    sections = []
    for table_groups in (
        group_across_backbones(groups) if combine_backbones else [[group] for group in groups]
    ):
        extra_tables = []
        for group in table_groups:
            extra_tables += [*selection.build_group_tables(group), *build_a_distance_tables(group, results)]
        main_table = build_comparison_table(*table_groups, columns=columns, baseline=baseline)
        sections.append(ReportSection(main_table, table_groups, extra_tables))
    sections += map(ReportSection, selection.build_pooled_tables())
    tables = [table for section in sections for table in (section.table, *section.extra_tables)]
    return render_run_page(sections, results), tables
