"""Tests for `cowa report` and its terminal, Markdown, LaTeX and HTML output."""

import base64
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from scipy import stats
from support import get_run_flags, make_result, require_program, write_domain

from cowa_plugin.records.adaptation import Adaptation
from cowa_plugin.records.analysis import Analysis, TsneEmbedding
from cowa_plugin.records.results import ResultStore
from cowa_plugin.report import write_report
from cowa_plugin.report.charts import draw_tsne

SPECIAL_CHARACTER_NAMES = ["a_b & 100%", "<b>x", "$y^{2}|[z]#~\\"]


def build_report_rows(directory, results, planned=(), **options):
    """Store `results` in `directory`, and return each row of the printed report as a dictionary."""
    store = ResultStore(directory)
    store.write_plan([*results, *(replace(run, accuracy=None, seconds=None) for run in planned)])
    for result in results:
        store.add_result(result)
    rows = []
    for block in write_report(directory, **options).split("\n\n"):
        lines = [
            [cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines() if line[0] == "|"
        ]
        rows += [dict(zip(lines[0], line, strict=True)) for line in lines[2:]]
    return rows


def test_report_computes_statistics_over_seeds(tmp_path):
    cowa_scores = [90.0, 92.0, 97.0]
    shot_scores = [89.0, 90.0, 91.0]
    runs = [
        make_result(name, seed, score)
        for name, scores in (("shot", shot_scores), ("cowa", cowa_scores))
        for seed, score in enumerate(scores)
    ]
    row = build_report_rows(tmp_path, runs)[1]
    low, high = stats.ttest_rel(cowa_scores, shot_scores).confidence_interval()
    assert row["mean"] == "93.0 ± 3.6"
    assert row["worst"] == "90.0"
    assert row["seconds"] == "2.0"
    assert row["vs shot"] == f"+3.0 [{low:+.1f}, {high:+.1f}]"


def test_report_marks_missing_runs_without_biasing_mean(tmp_path):
    runs = [make_result("cowa", 0, 80.0), make_result("cowa", 0, 60.0, "DA"), make_result("cowa", 1, 90.0)]
    cowa_row, shot_row = build_report_rows(
        tmp_path, runs, [make_result("cowa", 1, 0, "DA"), make_result("shot", 0, 0)]
    )
    assert cowa_row["A→D"] == "85.0 ± 7.1"
    assert cowa_row["D→A"] == "60.0 (1/2)"
    assert cowa_row["mean"] == "70.0 (1/2)"
    assert shot_row["mean"] == "missing"


@pytest.mark.parametrize(
    "overrides",
    [
        {"changed": "lr=0.1"},
        {"changed": "source.epochs=1"},
        {"preset": "fast"},
        {"backbone": "resnet18.tv_in1k"},
        {"scenario": "3 classes"},
        *({"protocol": {key: "other"}} for key in ("data", "split", "source_model")),
    ],
    ids=str,
)
def test_report_does_not_average_runs_with_different_protocols(tmp_path, overrides):
    rows = build_report_rows(
        tmp_path, [make_result("cowa", 0, 80.0), make_result("cowa", 1, 60.0, **overrides)]
    )
    assert sorted(row["mean"] for row in rows) == ["60.0", "80.0"]


@pytest.mark.parametrize(
    ("task_count", "overrides", "expected"),
    [(6, {}, "90.6"), (5, {}, None), (6, {"preset": "fast"}, None), (6, {"changed": "epochs=2"}, None)],
)
def test_report_shows_published_score_only_when_protocol_matches_paper(
    tmp_path, task_count, overrides, expected
):
    runs = [
        make_result("cowa", 0, 88.0, task, **overrides)
        for task in ["AD", "AW", "DA", "DW", "WA", "WD"][:task_count]
    ]
    assert build_report_rows(tmp_path, runs)[0].get("published") == expected


def test_report_bolds_best_complete_score_including_ties(tmp_path):
    scores = {"shot": (70.0, 90.04), "cowa": (80.0, 90.0)}
    runs = [
        make_result(name, seed, score, task)
        for name, pair in scores.items()
        for score, task in zip(pair, ("AD", "DA"), strict=True)
        for seed in (0, 1)
    ]
    rows = build_report_rows(tmp_path, [*runs, make_result("nrc", 0, 99.0)], [make_result("nrc", 1, 0)])
    assert rows[1]["mean"] == "85.0 ± 0.0", "terminal output must have no bold markup"
    for name, bold_pattern in (
        ("md", r"\*\*([\d.]+)"),
        ("tex", r"textbf\{([\d.]+)"),
        ("html", r'best">([\d.]+)'),
    ):
        assert re.findall(bold_pattern, (tmp_path / f"report.{name}").read_text()) == [
            "90.0",
            "80.0",
            "90.0",
            "85.0",
        ]


def test_report_selects_and_orders_columns(run_cli, tmp_path):
    runs = [make_result(name, 0, 80.0, task) for name in ("shot", "cowa") for task in ("AD", "DA")]
    rows = build_report_rows(tmp_path, runs, columns=["vs-shot", "d:a", "Mean", "tasks"])
    assert list(rows[0]) == ["method", "vs shot", "D→A", "mean", "A→D"]
    assert "did you mean mean" in run_cli("report", ".", "--columns", "maen")[2]


def test_report_combines_backbones_with_separate_gains(tmp_path):
    runs = [
        make_result(method, 0, score, task, backbone=backbone)
        for backbone, task, pair in (
            ("b1", "AD", (50.0, 60.0)),
            ("b2", "AD", (70.0, 75.0)),
            ("b3", "DA", (1, 2)),
        )
        for method, score in zip(("source-only", "cowa"), pair, strict=True)
    ]
    rows = build_report_rows(tmp_path, runs, combine_backbones=True)
    gains = [(row.get("backbone"), row["gain"]) for row in rows if row["method"] == "cowa"]
    assert gains == [("b1", "+10.0"), ("b2", "+5.0"), (None, "+1.0")], (
        "b3 has a different task, so a separate table"
    )
    latex = (tmp_path / "report.tex").read_text()
    assert r"\textbf{60.0}" in latex
    assert "\\midrule\nb2 &" in latex


def test_report_lists_recall_by_class_and_expands_best_method(tmp_path):
    def make_run(method, seed, accuracy, error_count):
        run = make_result(method, seed, accuracy)
        details = {
            "class_sizes": {"ant": 10, "bee": 4, "cat": 0},
            "confusions": [["ant", "bee", error_count]],
        }
        return replace(run, details=run.details | details)

    runs = [make_run("cowa", 0, 90.0, 1), make_run("cowa", 1, 80.0, 2)]
    build_report_rows(tmp_path, [*runs, make_run("shot", 0, 60.0, 5), make_run("shot", 1, 60.0, 5)])
    markdown = (tmp_path / "report.md").read_text().partition("recall by class")[2]
    rows = [re.findall(r"[^|\s]+", line) for line in markdown.splitlines() if line.startswith("| ")]
    assert rows[0] == ["class", "cowa", "shot", "images"]
    assert rows[-2:] == [["ant", "**85.0**", "50.0", "10"], ["bee", "100.0", "100.0", "4"]]
    html = (tmp_path / "report.html").read_text()
    assert re.findall(r"<details open>\s*<summary>([^<]*)", html) == [
        "Recall by class: A→D",
        "Confusion: cowa",
    ]


def test_tsne_legend_names_largest_classes():
    labels = [*range(79), *range(7, 79), -1]
    embedding = TsneEmbedding(None, [[index, index] for index in range(len(labels))])
    url = draw_tsne(Analysis(0, labels, embedding, embedding), [f"_name{index}" for index in range(79)])
    svg = base64.b64decode(url.partition(",")[2]).decode()
    assert re.findall(r"_name(\d+)", svg) == [str(index) for index in range(7, 79)]
    assert "7 smaller classes" in svg


def write_adaptation_report(directory, **fields):
    """Write the report of an open-set adaptation with the given `fields`, and return its HTML."""
    defaults = {
        "model": "m",
        "images": "new",
        "method": "cowa+",
        "setting": "oda",
        "preset": "fast",
        "seed": 0,
    }
    defaults |= {"config": {}, "data": "", "count": 200, "changed": 72, "per_class": {}, "dropped": []}
    defaults |= {"unknown": 72, "accuracy": None, "least_confident": [], "skipped": {}, "seconds": 1}
    defaults |= {"history": [], "provenance": {}, "questions": [{"row": 0, "likely": [0]}]}
    Adaptation(**defaults | fields).write(directory)
    write_report(directory)
    return (directory / "report.html").read_text()


@pytest.mark.parametrize(
    ("interval", "expected_conclusion", "expected_action"),
    [
        (None, "There is no verdict yet", "Label 20 images"),
        ((5, 40), "The adapted model is better", "cowa predict --model"),
        ((-40, -5), "The original model is better", "Keep the original model"),
        ((-10, 30), "There are too few labels", "Label about 120 more images"),
        ((-10, 10), "The labels so far favor neither model", "cowa label"),
    ],
)
def test_adaptation_report_opens_with_verdict_and_next_step(
    tmp_path, interval, expected_conclusion, expected_action
):
    verdict = interval and {"answers": 20, "before": 50, "after": 60, "low": interval[0], "high": interval[1]}
    html = write_adaptation_report(tmp_path, verdict=verdict, answers=40 if interval else 0)
    header = re.search(r"<body>\s*<header>(.*)</header>", html, re.DOTALL)[1]
    assert f"<h1>{expected_conclusion}" in header
    assert expected_action in header
    assert re.findall(r'href="(.*?)"', header) == ["predictions.csv", "model/", "questions.html"]
    assert f"## {expected_conclusion}" in (tmp_path / "report.md").read_text().splitlines()[2]


def test_adaptation_report_counts_omitted_unknown_images(tmp_path):
    html = write_adaptation_report(tmp_path, groups=[{"count": count, "images": []} for count in (30, 11)])
    assert "31 of the 72 unknown images are in smaller clusters, which are not shown" in html


def test_report_does_not_overwrite_user_files(run_cli, tmp_path):
    assert "contains no output" in run_cli("report", ".")[2]
    build_report_rows(tmp_path, [make_result("cowa", 0, 80.0)])
    assert run_cli("report", ".")[0] == 0
    (tmp_path / "report.tex").write_text("my paper")
    assert run_cli("report", ".")[0] == 1
    assert (tmp_path / "report.tex").read_text() == "my paper"


def test_run_records_provenance_and_report_does_not_import_torch(run_cli, dataset_root, tmp_path):
    run_cli("run", *get_run_flags(dataset_root), "--method", "source-only")
    details = json.loads(next(tmp_path.glob("runs/runs/*/result.json")).read_text())["details"]
    assert all(details["provenance"][key] for key in ("cowa_plugin", "torch", "timm", "host", "hardware"))
    assert len(details["protocol"]["data"]) == 20
    assert details["source_config"]["epochs"] == 40
    script = "import sys, cowa_plugin.cli as c; c.main(['report', 'runs']); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def reports_root(run_cli, tmp_path):
    """Write the reports of a run and an adaptation whose domains and classes have special characters."""
    for domain in SPECIAL_CHARACTER_NAMES[::2]:
        write_domain(tmp_path / "data" / domain, [*SPECIAL_CHARACTER_NAMES, "ant"], count=8)
    short_run_flags = ["--epochs", 2, "--setting", "pda"]
    dataset_flags = [
        "--dataset",
        "folder",
        "--root",
        "data",
        "--shared-classes",
        *SPECIAL_CHARACTER_NAMES[:2],
        "--backbone",
        "small-cnn",
    ]
    assert (
        run_cli(
            "run",
            *dataset_flags,
            *short_run_flags,
            "--seed",
            0,
            1,
            "--source-epochs",
            30,
            "--save-models",
            "--analyse",
        )[0]
        == 0
    )
    saved_model_directory = next(tmp_path.glob("runs/runs/*/model"))
    assert (
        run_cli(
            "adapt",
            "--model",
            saved_model_directory,
            "--images",
            f"data/{SPECIAL_CHARACTER_NAMES[0]}",
            *short_run_flags,
            "--out",
            "adaptation",
        )[0]
        == 0
    )
    assert run_cli("report", "runs", "--pick", "auto")[0] == run_cli("report", "adaptation")[0] == 0
    return tmp_path


def test_latex_report_compiles_and_markdown_escapes_special_characters(reports_root):
    assert r"a\_b \& 100%" in (reports_root / "runs/report.md").read_text()
    assert "<b>" not in (reports_root / "adaptation/report.md").read_text()
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (reports_root / "paper.tex").write_text(
        preamble + r"\input{runs/report}\input{adaptation/report}\end{document}"
    )
    subprocess.run(
        [require_program("pdflatex"), "-halt-on-error", "-interaction=nonstopmode", "paper.tex"], check=True
    )
    assert r"a\_b \& 100\%" in (reports_root / "runs/report.tex").read_text()


CHROMIUM_FLAGS = """
--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync
--disable-component-update --allow-file-access-from-files --dump-dom
"""
# The report forbids scripts, so this page loads it in an iframe and serializes the rendered DOM.
PROBE_HTML = """<body><iframe src="report.html" onload="
const page = this.contentDocument;
document.body.textContent = JSON.stringify({
  text: page.body.textContent,
  widths: [...page.images].map(image => image.naturalWidth),
  remote: [...page.querySelectorAll('[src], [href]:not(nav a)')]
    .filter(node => !node.src?.startsWith('data:')).length,
  injected: page.querySelectorAll('b, script').length,
})"></iframe>"""


class TextExtractor(HTMLParser):
    text = ""

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("directory", "expected_sections"),
    [
        ("runs", ["Learning curves", "Risk-coverage", "Confusion", "Classes kept", "t-SNE", "A-distance"]),
        ("adaptation", ["Least confident images"]),
    ],
)
def test_html_report_renders_in_chromium(reports_root, directory, expected_sections):
    (reports_root / directory / "probe.html").write_text(PROBE_HTML)
    flags = [*CHROMIUM_FLAGS.split(), f"--user-data-dir={reports_root / 'profile'}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [
        require_program("chromium", "chromium-browser", "google-chrome"),
        *flags,
        (reports_root / directory / "probe.html").as_uri(),
    ]
    parser = TextExtractor()
    parser.feed(subprocess.check_output(command, text=True, timeout=120))
    rendered = json.loads(parser.text)
    assert all(text in rendered["text"] for text in [*expected_sections, *SPECIAL_CHARACTER_NAMES])
    assert len(rendered["widths"]) > 4
    assert min(rendered["widths"]) > 0
    assert rendered["remote"] == 0
    assert rendered["injected"] == 0
