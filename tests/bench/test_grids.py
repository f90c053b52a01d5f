"""Tests for hyperparameter grids in `--set`, label-free scores and model selection."""

import math
import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from scipy import stats
from support import (
    flatten_domain,
    get_run_flags,
    make_clusters,
    make_result,
    predict_pseudo_labels,
    read_results,
)

from cowa_plugin.config import ValidatedConfig, apply_overrides, parse_grid_values
from cowa_plugin.methods.spec import build_method_grids
from cowa_plugin.records.predictions import OUTPUTS_FILENAME, write_outputs
from cowa_plugin.records.results import LABEL_FREE_SCORES, ResultStore
from cowa_plugin.report.grids import ModelSelectionReport
from cowa_plugin.report.groups import group_runs
from cowa_plugin.scoring.label_free import compute_label_free_scores


@dataclass(frozen=True)
class Config(ValidatedConfig):
    clip: float | None = None
    on: bool = False
    name: str = ""
    widths: tuple[int, ...] = ()


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("clip", "[1e-3, none, 2]", [0.001, None, 2.0]),
        ("on", "[true,False]", [True, False]),
        ("name", "[shot-cosine, 'a, b']", ["shot-cosine", "a, b"]),
        ("name", "a,b", ["a,b"]),
        ("widths", "[1, 2]", [(1, 2)]),
        ("widths", "[[1, 2], [3]]", [(1, 2), (3,)]),
    ],
)
def test_grid_values_expands_list_unless_field_is_tuple(key, text, expected):
    configs = [apply_overrides(Config(), {key: value}) for value in parse_grid_values(Config(), key, text)]
    assert [getattr(config, key) for config in configs] == expected


def test_grid_expands_only_overrides_that_apply_to_method():
    overrides = ["lr=[0.1,1e-1,0.2]", "alpha=[1,2]", "nrc.lr=0.5"]
    _, shot_specs, nrc_specs, cowa_specs = build_method_grids(
        ["source-only", "shot", "nrc", "cowa"], [], overrides
    )
    assert [spec.config.lr for spec in (*shot_specs, *nrc_specs)] == [0.1, 0.2, 0.5]
    assert [(spec.config.lr, spec.config.alpha) for spec in cowa_specs] == [
        (0.1, 1),
        (0.1, 2),
        (0.2, 1),
        (0.2, 2),
    ]


def test_grid_is_accepted_in_config_file_and_rejected_by_adapt_and_study(
    run_cli, run_adapt, dataset_root, tmp_path
):
    (tmp_path / "a.toml").write_text('[set]\ncowa.score = ["lpg", "ppl"]\nsource.lr = [0.1, 0.2]')
    plan = run_cli("run", *get_run_flags(dataset_root), "--config", "a.toml", "--dry-run")[1]
    assert "8 of 8 runs pending; source models required: 2" in plan
    assert plan.count("=ppl") == 2
    assert "is a grid" in run_adapt(dataset_root / "night", "--set", "lr=[0.1,0.2]")[2]
    assert (
        "takes no grid" in run_cli("study", "mixup", *get_run_flags(dataset_root), "--set", "lr=[0.1,0.2]")[2]
    )
    assert (
        "one value"
        in run_cli("study", "mixes", *get_run_flags(dataset_root), "--set", "source.lr=[0.1,0.2]")[2]
    )


def test_label_free_scores_match_their_formulas():
    features, logits, _ = make_clusters([20, 10, 5], 3, noise=0.3)
    probabilities = logits.softmax(1).double().numpy()
    unit_vectors = probabilities / np.linalg.norm(probabilities, axis=1, keepdims=True)
    similarities = [
        np.exp(np.delete(unit_vectors @ unit_vector, index) / 0.05)
        for index, unit_vector in enumerate(unit_vectors)
    ]
    mean_entropy = stats.entropy(probabilities, axis=1).mean()
    scores = compute_label_free_scores(features, logits)
    expected = [
        -mean_entropy,
        stats.entropy(probabilities.mean(0)) - mean_entropy,
        stats.entropy(similarities, axis=1).mean(),
    ]
    assert [scores[name] for name in ("entropy", "infomax", "snd")] == pytest.approx(expected, rel=1e-4)
    assert 0 < scores["jmds"] < 1


def test_reference_labels_correct_logit_bias_and_detect_unknowns():
    features, logits, true_labels = make_clusters([60, 60, 60, 60], 3)
    is_known = true_labels < 3
    biased_logits = (logits + torch.tensor([4.0, 0, 0]))[is_known]
    assert (biased_logits.argmax(1) != true_labels[is_known]).sum() > 5
    closed_set_labels = predict_pseudo_labels(features[is_known], biased_logits).labels
    assert torch.equal(closed_set_labels, true_labels[is_known])
    open_set_labels = predict_pseudo_labels(features, logits, detects_unknowns=True).labels
    assert (open_set_labels != true_labels.where(is_known, -1)).sum() <= 5


def build_selection_tables(directory, source_entropy, tasks=("AD",), **fields):
    """Return the tables for five runs: the scores prefer different runs, and the best has user labels."""
    results = ResultStore(directory)
    for task in tasks:
        for changed, accuracy, preferring_scores, labels in [
            ("lr=1", 10.0, "entropy", [0, 0, 1]),
            ("lr=2", 20.0, "agreement", [1, 0, 0]),
            ("lr=3", 30.0, "", [0, 0, 0]),
            ("lr=4", 40.0, "snd", [0, -1, 0]),
            ("answers=5", 99.0, "agreement entropy", [0, 0, 0]),
        ]:
            run = make_result("cowa", 0, accuracy, task, changed=changed, **fields)
            run = replace(
                run, label_free={name: float(name in preferring_scores) for name in LABEL_FREE_SCORES}
            )
            run.details["source_entropy"] = source_entropy
            results.add_result(run)
            write_outputs(
                results.get_run_directory(run.run) / OUTPUTS_FILENAME, "xyz", ["a", "b"], labels=labels
            )
    run_groups = group_runs(results.list_finished())
    grids = ModelSelectionReport(run_groups, results, None)
    return [*grids.build_group_tables(run_groups[0]), *grids.build_pooled_tables()]


@pytest.mark.parametrize(
    ("entropy", "expected_selection"), [(0.5, "cowa lr=2: 20.0"), (math.log(6), "cowa lr=3: 30.0")]
)
def test_model_selection_reports_selected_run_and_oracle(tmp_path, entropy, expected_selection):
    selection_table, summary_table = build_selection_tables(tmp_path, entropy)
    assert selection_table.rows[0][3] == expected_selection
    assert selection_table.rows[0][5] == "cowa lr=4: 40.0"
    gap_to_oracle = {row[0]: row[-1] for row in summary_table.rows}
    assert [gap_to_oracle[f"picked by {name}"] for name in ("entropy", "agreement", "ensv", "snd")] == [
        *("30.0", "20.0", "10.0", "0.0")
    ]
    assert gap_to_oracle["mean of the runs"] == "15.0"
    assert gap_to_oracle["best fixed setting (oracle): cowa lr=4"] == "0.0"


def test_model_selection_pools_datasets_and_class_distributions(tmp_path):
    build_selection_tables(tmp_path, 0.5, ["AD", "DA"], scenario="mix tail")
    pooled_table = build_selection_tables(tmp_path, 2.0, dataset="folder")[-1]
    row = dict(
        zip(
            pooled_table.header,
            next(row for row in pooled_table.rows if row[0] == "picked by auto"),
            strict=True,
        )
    )
    assert row["mix tail"] == "20.0"
    assert row["whole target"] == "30.0"
    assert row["mean"] == "23.3"


def test_model_selection_is_unchanged_when_target_is_unlabeled(run_cli, dataset_root, tmp_path):
    shutil.copytree(dataset_root / "day", tmp_path / "flat/day")
    flatten_domain(dataset_root / "night", tmp_path / "flat/night")
    outcomes = []
    for root, output_directory in ((dataset_root, "labeled"), ("flat", "unlabeled")):
        flags = [
            "--method",
            "shot",
            "dann",
            "--set",
            "shot.lr=[0.001,3]",
            "steps_per_epoch=1",
            "--out",
            output_directory,
        ]
        assert run_cli("run", *get_run_flags(root), *flags)[0] == 0
        report_text = run_cli("report", output_directory)[1]
        selected_run = (
            next(line for line in report_text.splitlines() if "| runs/" in line).split("|")[4].split(":")[0]
        )
        scores = [
            [float(row[f"score_{name}"]) for name in LABEL_FREE_SCORES]
            for row in read_results(tmp_path / output_directory)
        ]
        outcomes.append((scores, selected_run.strip()))
        assert ("oracle" in report_text) == (output_directory == "labeled")
    assert outcomes[0] == outcomes[1]
    assert "did you mean jmds" in run_cli("report", "labeled", "--pick", "jdms")[2]
    next(tmp_path.glob(f"labeled/runs/*/{OUTPUTS_FILENAME}")).write_text("")
    assert "missing or corrupt" in run_cli("report", "labeled")[2]


def test_model_selection_fails_when_only_one_run_exists(run_cli, tmp_path):
    ResultStore(tmp_path).add_result(make_result("cowa", 0, 80.0))
    assert "needs two runs" in run_cli("report", ".", "--pick", "auto")[2]
