"""Tests of a report's baseline, paired test, row selection and code versions."""

import os
from dataclasses import replace

import pytest
from scipy import stats
from support import make_result

from cowa_plugin import CowaError
from cowa_plugin.records.results import ResultStore
from cowa_plugin.report import write_report


def store_runs(directory, runs, requested="2027-01-01"):
    store = ResultStore(directory)
    store.write_plan(
        [replace(run, seconds=None, details=run.details | {"requested": requested}) for run in runs]
    )
    for run in runs:
        store.add_result(run)


def make_runs(method, scores, tasks=("AD",), **fields):
    """Return a run for each score, cycling through `tasks` within each seed."""
    return [
        make_result(method, index // len(tasks), score, tasks[index % len(tasks)], **fields)
        for index, score in enumerate(scores)
    ]


def read_first_table(directory, **options):
    lines = write_report(directory, **options).split("\n\n")[1].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def test_baseline_comparison_pairs_tasks_and_seeds(tmp_path):
    scores, baseline_scores = [91.0, 72.0, 95.0, 71.5], [89.0, 70.5, 90.0, 71.0]
    tasks = ("AD", "DA")
    store_runs(
        tmp_path, [*make_runs("mine", scores, tasks), *make_runs("cowa", baseline_scores, tasks)[::-1]]
    )
    row = read_first_table(tmp_path, baseline="CoWA")["mine"]
    expected = stats.ttest_rel(scores, baseline_scores)
    low, high = expected.confidence_interval()
    assert row["vs cowa"] == f"+2.2 [{low:+.1f}, {high:+.1f}]"
    assert row["p"] == f"{expected.pvalue:.3f}"


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([69.1, 69.1], "-10.9"),
        ([69.0, 69.2], "-10.9"),
        ([69.1, 69.1, 69.100003], "-10.9"),
        ([69.1, 69.11, 69.1], "-10.9 [-11.0, -10.8]"),
    ],
)
def test_interval_is_absent_or_has_nonzero_width(tmp_path, scores, expected):
    store_runs(tmp_path, [*make_runs("mine", scores), *make_runs("shot", [80.0] * len(scores))])
    assert read_first_table(tmp_path)["mine"]["vs shot"] == expected


@pytest.fixture
def grid_directory(tmp_path):
    runs = [make_result(name, 0, score) for name, score in (("source-only", 50), ("shot", 60), ("cowa", 70))]
    runs += [make_result("cowa", 0, 75, changed="lr=0.1"), make_result("dann", 0, 65, source_data=True)]
    store_runs(tmp_path, runs)
    return tmp_path


def test_methods_selects_orders_and_renames_rows(grid_directory):
    rows = read_first_table(grid_directory, methods=["cowa lr=0.1=Ours, lr=0.1", "DANN=DANN", "cowa"])
    assert list(rows) == ["Ours, lr=0.1", "DANN (s)", "cowa"]
    assert [(row["gain"], row["vs shot"]) for row in rows.values()] == [
        ("+25.0", "+15.0"),
        ("+15.0", "+5.0"),
        ("+20.0", "+10.0"),
    ]


def test_label_keeps_overrides_only_when_method_has_several_rows(tmp_path):
    variants = [("shot", "epochs=2"), ("cowa", "lr=0.1"), ("cowa", "lr=0.2")]
    store_runs(tmp_path, [make_result(name, 0, 70, changed=changed) for name, changed in variants])
    rows = read_first_table(tmp_path, methods=["shot=SHOT", "cowa=CoWA"])
    assert list(rows) == ["SHOT", "CoWA lr=0.1", "CoWA lr=0.2"]


def test_baseline_can_be_renamed_variant(grid_directory):
    rows = read_first_table(grid_directory, methods=["cowa lr=0.1=Ours", "cowa"], baseline="cowa lr=0.1")
    assert rows["cowa"]["vs Ours"] == "-5.0"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"baseline": "shoot"}, "did you mean shot"),
        ({"methods": ["shoot=SHOT"]}, "unknown method in this report"),
        ({"methods": ["shot=A", "cowa=A"]}, "2 rows the label 'A'"),
    ],
)
def test_report_rejects_invalid_method_selection(grid_directory, options, expected_message):
    with pytest.raises(CowaError, match=expected_message):
        write_report(grid_directory, **options)


def test_report_shows_most_recently_requested_code(tmp_path):
    first_runs = make_runs("mine", [60.0, 62.0], protocol={"code": "first"})
    store_runs(tmp_path, [*first_runs, *make_runs("shot", [50.0])], "2027-01-01")
    store_runs(tmp_path, make_runs("mine", [70.0], protocol={"code": "second"}), "2027-01-02")
    for path in tmp_path.glob("plans/*"):  # Copying a directory can reverse the modification times.
        os.utime(path, (0, 2**32 - path.stat().st_mtime))
    assert {name: row["mean"] for name, row in read_first_table(tmp_path).items()} == {
        "mine": "70.0",
        "shot": "50.0",
    }
    assert "runs with earlier code, not shown: 2 of mine" in (tmp_path / "report.tex").read_text()
    assert set(read_first_table(tmp_path, all_versions=True)) == {
        "mine, code first",
        "mine, code second",
        "shot",
    }

    store_runs(tmp_path, first_runs, "2027-01-03")
    assert read_first_table(tmp_path)["mine"]["mean"] == "61.0 ± 1.4"
