"""Tests for `cowa study`."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from support import CLASSES, get_run_flags, make_result, read_results

from cowa_plugin.bench.studies.class_distributions import sample_target_indices
from cowa_plugin.bench.tasks import Task
from cowa_plugin.data.subset import Subset
from cowa_plugin.report.gains import build_gain_table


def parse_table_rows(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if "|" in line][2:]


@pytest.mark.parametrize(("study", "variant_count"), [("ablation", 11), ("mixup", 8)])
def test_study_creates_one_run_per_variant(run_cli, dataset_root, tmp_path, study, variant_count):
    exit_code, stdout, _ = run_cli("study", study, *get_run_flags(dataset_root))
    assert exit_code == 0
    assert len(parse_table_rows(stdout)) == variant_count
    assert len({row["changed"] for row in read_results(tmp_path / "runs")}) == variant_count
    assert all(row[-1] == "" for row in parse_table_rows(stdout)), "this dataset has no published results"


def test_confidence_study_reports_seven_scores_and_plot(run_cli, dataset_root, tmp_path):
    _, stdout, _ = run_cli("study", "confidence", *get_run_flags(dataset_root), "--seed", 0, 1)
    assert [float(row[1]) < 0.05 for row in parse_table_rows(stdout)] == [True] * 7, (
        "all 7 scores must have a low risk on this separable task"
    )
    (plot_path,) = (tmp_path / "runs").glob("risk-coverage-*.png")
    with Image.open(plot_path) as image:
        assert image.width > 400


def test_partial_study_subsamples_target(run_cli, dataset_root, tmp_path):
    assert run_cli("study", "partial", *get_run_flags(dataset_root), "--shared-classes", "ant", "bee")[0] == 0
    expected_scenarios = {"", "2 classes", "3 classes", "sizes 10:1", "10 to 1 images", "all classes"}
    assert {row["scenario"] for row in read_results(tmp_path / "runs")} == expected_scenarios


def test_open_study_builds_every_target_scenario(run_cli, dataset_root, tmp_path):
    exit_code, stdout, _ = run_cli("study", "open", *get_run_flags(dataset_root), "--method", "cowa+", "glc")
    assert exit_code == 0
    assert len(parse_table_rows(stdout)) == 12
    labels_by_scenario = {}
    for row in read_results(tmp_path / "runs"):
        labels_by_scenario[row["scenario"]] = np.load(tmp_path / "runs/runs" / row["run"] / "outputs.npz")[
            "truth"
        ].tolist()
    assert Counter(labels_by_scenario["open, natural"]) == {0: 6, 1: 6, 2: 6, -1: 6}
    assert Counter(labels_by_scenario["open-partial, natural"]) == {1: 6, 2: 6, -1: 6}
    assert Counter(labels_by_scenario["10% unknown, natural"]) == {0: 6, 1: 6, 2: 6, -1: 2}
    assert sorted(Counter(labels_by_scenario["no unknowns, dominant"]).values()) == [1, 1, 1, 6]


@pytest.mark.parametrize(
    ("distribution", "expected_sizes"),
    [
        ("natural", [200, 200, 200, 200]),
        ("tail", [400, 147, 54, 20]),
        ("dominant", [400, 33, 33, 33]),
        ("partial", [400, 400]),
        ("tiny", [15, 15, 15, 15]),
    ],
)
def test_class_distribution_has_expected_class_sizes(distribution, expected_sizes):
    target = Subset(None, torch.arange(1600), torch.arange(1600) % 4)
    task = Task("uda", "day", "night", CLASSES, None, target, target)
    subsets = [
        task.subsample_target(distribution, sample_target_indices(task, distribution, seed)).target
        for seed in (0, 0, 2)
    ]
    assert sorted(subsets[0].labels.unique(return_counts=True)[1].tolist(), reverse=True) == expected_sizes
    assert subsets[0].indices.tolist() == sorted(subsets[1].indices.tolist()) != subsets[2].indices.tolist()


def test_gain_table_pairs_runs_by_task_and_seed():
    scores = {0: (90.0, 80.0), 1: (70.0, 74.0), 2: (40.0, 10.0), 3: (60.0, 56.0)}
    runs = [
        make_result(method, seed, score, class_accuracy=score / 2, scenario="mix tail")
        for seed, pair in scores.items()
        for method, score in zip(("source-only", "cowa"), pair, strict=True)
    ]
    for run in runs:
        run.details["source_model"] = {
            "accuracy": scores[run.seed][0],
            "class_accuracy": scores[run.seed][0] / 2,
        }
    cells = [row[-1] for row in build_gain_table("", runs, ["mix tail"]).rows]
    assert cells == ["4 (3)", "65.0", "32.5", "-10.0", "-5.0", "33.3", "-10.0"]


def test_class_distribution_study_pools_runs_in_output_directory(run_cli, dataset_root, tmp_path):
    flags = ["study", "mixes", *get_run_flags(dataset_root), "--method", "shot"]
    _, first_stdout, _ = run_cli(*flags)
    assert parse_table_rows(first_stdout)[0][-1] == "5 (5)"
    assert "All such runs" not in first_stdout
    _, second_stdout, _ = run_cli(*flags, "--mix", "tail", "--seed", 1)
    assert [row[-1] for row in parse_table_rows(second_stdout) if "cases (" in row[0]] == ["1 (1)", "6 (6)"]
