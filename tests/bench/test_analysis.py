"""Tests for `--analyse`, `--save-features` and `--combine-sources`."""

import shutil

import numpy as np
import pytest
import torch
from support import CLASSES, get_run_flags, read_results, read_scores, write_domain

from cowa_plugin import load_model
from cowa_plugin.records.analysis import Analysis
from cowa_plugin.scoring.domains import compute_a_distance, compute_tsne


@pytest.mark.parametrize(("shift", "expected"), [(0, 0), (2, 2 * (1 - 2 * 0.1587)), (20, 2)])
def test_a_distance_matches_closed_form_when_sample_counts_differ(shift, expected):
    features = torch.randn(2400, 4, generator=torch.Generator().manual_seed(0))
    distance = compute_a_distance(features[:2000], features[2000:] + shift * torch.eye(4)[0])
    assert distance == pytest.approx(expected, abs=0.12)


def test_a_distance_and_tsne_accept_few_or_identical_samples():
    assert compute_a_distance(torch.randn(4, 3), torch.randn(50, 3)) is None
    assert all(
        np.isfinite(compute_tsne(features)).all()
        for features in (torch.ones(9, 3), torch.eye(3), torch.ones(1, 3))
    )


def find_run_directory(output_directory, method):
    return (
        output_directory
        / "runs"
        / next(row["run"] for row in read_results(output_directory) if row["method"] == method)
    )


def test_analyse_flag_saves_analysis_without_changing_scores(run_cli, dataset_root, tmp_path):
    flags = ["run", *get_run_flags(dataset_root), "--method", "cowa", "dann", "--set", "steps_per_epoch=1"]
    assert "A-distance" not in run_cli(*flags, "--out", "default")[1]
    exit_code, stdout, _ = run_cli(*flags, "--analyse", "--save-features", "--save-models")
    assert exit_code == 0
    assert "A-distance" in stdout
    assert read_scores(tmp_path / "runs") == read_scores(tmp_path / "default")
    directory, source_only_directory = (
        find_run_directory(tmp_path / "runs", name) for name in ("cowa", "source-only")
    )
    analysis = Analysis.read(directory)
    assert analysis.source_count == 40
    assert len(analysis.labels) == 64
    assert len(analysis.after.points) == 64
    assert analysis.after != analysis.before == Analysis.read(source_only_directory).after

    saved_features, outputs = (np.load(directory / name) for name in ("features.npz", "outputs.npz"))
    logits = load_model(directory / "model")[0].head(torch.from_numpy(saved_features["features"]))
    assert logits.detach().numpy() == pytest.approx(outputs["logits"], abs=1e-4)
    assert np.array_equal(
        saved_features["original_features"], np.load(source_only_directory / "features.npz")["features"]
    )
    classes = [path.split("/")[-2] for path in saved_features["source_paths"]]
    assert classes == saved_features["classes"][saved_features["source_truth"]].tolist()
    assert len(saved_features["source_features"]) == 40


def test_analyse_flag_adds_target_tsne_when_run_from_source_model_is_finished(
    run_cli, model_directory, dataset_root, tmp_path
):
    flags = [
        "run",
        "--dataset",
        "folder",
        "--root",
        dataset_root,
        "--source-model",
        model_directory,
        "--target",
        "night",
    ]
    flags += ["--method", "shot", "--epochs", 1, "--freeze-backbone"]
    run_cli(*flags)
    rows = read_results(tmp_path / "runs")
    assert run_cli(*flags, "--analyse", "--save-features")[0] == run_cli("report", "runs")[0] == 0
    assert read_results(tmp_path / "runs") == rows
    html = (tmp_path / "runs/report.html").read_text()
    assert html.count("<summary>t-SNE") == 1
    assert "A-distance" not in html
    assert "source_features" not in np.load(find_run_directory(tmp_path / "runs", "shot") / "features.npz")


def test_combine_sources_trains_one_model_and_reports_separate_table(run_cli, dataset_root, tmp_path):
    write_domain(shutil.copytree(dataset_root, tmp_path / "data") / "dusk", CLASSES, count=3)
    flags = ["run", *get_run_flags("data"), "--method", "source-only"]
    assert (
        run_cli(*flags)[0]
        == run_cli(*flags, "--source", "dusk", "--combine-sources", "--save-features")[0]
        == 0
    )
    (features_path,) = tmp_path.glob("runs/runs/*/features.npz")
    assert {path.split("/")[-3] for path in np.load(features_path)["source_paths"]} == {"day", "dusk"}
    single_source_table, combined_sources_table = run_cli("report", "runs")[1].split("combined sources")
    assert "day→night" in single_source_table
    assert "day+dusk→night" in combined_sources_table
