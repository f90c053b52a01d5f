"""Tests for `cowa train`, `cowa adapt` and `cowa predict`."""

import json
import shutil
from collections import Counter

import pytest
from PIL import Image
from support import CLASSES, compute_accuracy, flatten_domain, read_csv, write_domain

from cowa_plugin import load_model
from cowa_plugin.engine import time_estimate
from cowa_plugin.files import create_lock
from cowa_plugin.presets import PRESETS

PREDICT_ARGUMENTS = ("predict", "--device", "cpu", "--model")


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "last-stage"])
@pytest.mark.parametrize("setting", ["uda", "pda", "oda"])
def test_predict_reproduces_adapt_predictions(
    run_cli, run_adapt, dataset_root, tmp_path, monkeypatch, preset, setting
):
    true_labels = flatten_domain(dataset_root / "night", tmp_path / "new")
    exit_code, stdout, _ = run_adapt("new", "--preset", preset, "--setting", setting)
    assert exit_code == 0
    assert "accuracy on" not in stdout
    assert "Least confident" in stdout
    assert list(read_csv(tmp_path / "out/predictions.csv")[0]) == [
        "path",
        "label",
        "confidence",
        "original_label",
    ]
    assert setting == "oda" or compute_accuracy(tmp_path / "out/predictions.csv", true_labels) > 90
    monkeypatch.setenv("COWA_CACHE", str(tmp_path / "other cache"))
    assert run_cli(*PREDICT_ARGUMENTS, "out/model", "--images", "new", "--out", "repeated.csv")[0] == 0
    predict_rows, adapt_rows = (read_csv(tmp_path / name) for name in ("repeated.csv", "out/predictions.csv"))
    assert [list(row.values()) for row in predict_rows] == [list(row.values())[:3] for row in adapt_rows]


def test_adapt_reports_dropped_classes_and_unknowns(run_adapt, tmp_path):
    write_domain(tmp_path / "partial", CLASSES[:2], count=12)
    assert "dropped: cat, dog" in run_adapt("partial", "--setting", "pda")[1]
    write_domain(tmp_path / "with-unknowns", [*CLASSES, "elk", "fox"], count=12)
    _, stdout, _ = run_adapt("with-unknowns", "--setting", "oda", "--out", "open")
    unknown_paths = [
        row["path"] for row in read_csv(tmp_path / "open/predictions.csv") if row["label"] == "unknown"
    ]
    assert sum("elk" in path or "fox" in path for path in unknown_paths) > 0.8 * len(unknown_paths) > 0
    assert f"{len(unknown_paths)} ({100 * len(unknown_paths) / 72:.1f}%)" in stdout


def test_adapt_summary_counts_changed_predictions(run_cli, run_adapt, model_directory, tmp_path):
    write_domain(tmp_path / "dark", CLASSES, count=12, brightness=0.2)
    run_adapt("dark", "--method", "cowa", "--preset", "paper", "--epochs", 20)
    run_cli(*PREDICT_ARGUMENTS, model_directory, "--images", "dark", "--out", "before.csv")
    rows_before, rows_after = (read_csv(tmp_path / name) for name in ("before.csv", "out/predictions.csv"))
    summary = json.loads((tmp_path / "out/adaptation.json").read_text())
    assert (
        summary["changed"]
        == sum(
            old_row["label"] != new_row["label"]
            for old_row, new_row in zip(rows_before, rows_after, strict=True)
        )
        > 0
    )
    assert [row["original_label"] for row in rows_after] == [row["label"] for row in rows_before]
    change_counts = Counter(
        (row["original_label"], row["label"]) for row in rows_after if row["original_label"] != row["label"]
    )
    assert {
        (change["before"], change["after"]): change["count"] for change in summary["changes"]
    } == change_counts
    assert summary["per_class"]["ant"] == [
        sum(row["label"] == "ant" for row in rows) for rows in (rows_before, rows_after)
    ]
    assert summary["accuracy"][1] > summary["accuracy"][0]
    assert f"{summary['least_confident'][0]['confidence']:.4f}" == min(
        row["confidence"] for row in rows_after
    )


def test_train_gives_same_pretrained_model_for_list_and_directory(run_cli, dataset_root, tmp_path):
    lines = [f"{image} {CLASSES.index(image.parent.name)}" for image in (dataset_root / "day").glob("*/*")]
    (tmp_path / "list.txt").write_text("\n".join(lines))
    flags = ["train", "--backbone", "mobilenetv3_small_100.lamb_in1k", "--epochs", 5, "--device", "cpu"]
    assert (
        "accuracy on the 4 images held out"
        in run_cli(*flags, "--images", "list.txt", "--out", "from-list")[1]
    )
    run_cli(*flags, "--images", dataset_root / "day", "--out", "from-directory")
    assert (
        len(
            {
                (tmp_path / name / "weights.safetensors").read_bytes()
                for name in ("from-list", "from-directory")
            }
        )
        == 1
    )
    assert load_model(tmp_path / "from-list")[1] == list(CLASSES)


def test_train_rejects_split_directories(run_cli, dataset_root, tmp_path):
    for split in ("train", "Val"):
        shutil.copytree(dataset_root / "day", tmp_path / "data" / split)
    assert "contains the splits train, Val" in run_cli("train", "--images", "data", "--out", "model")[2]


def test_adapt_skips_finished_job_and_keeps_user_edits(run_adapt, dataset_root, tmp_path):
    _, first_stdout, _ = run_adapt(dataset_root / "night")
    (tmp_path / "out/predictions.csv").write_text("corrected")
    assert run_adapt(dataset_root / "night") == (0, first_stdout, "")
    assert (tmp_path / "out/predictions.csv").read_text() == "corrected"


def test_commands_do_not_overwrite_output_of_different_job(
    run_cli, run_adapt, model_directory, dataset_root, tmp_path
):
    def read_output_files():
        return {
            path: path.read_bytes() for path in [*model_directory.iterdir(), *(tmp_path / "out").rglob("*.*")]
        }

    shutil.copytree(dataset_root / "night", tmp_path / "new")
    run_adapt("new")
    initial_files = read_output_files()
    assert "differs in its epochs" in run_adapt("new", "--epochs", 3)[2]
    assert "differs in its command" in run_adapt("new", "--out", model_directory)[2]
    assert "contains other files" in run_adapt("new", "--out", "new")[2]
    assert (
        "differs"
        in run_cli("train", "--images", "new", "--backbone", "small-cnn", "--out", model_directory)[2]
    )
    assert (
        "--overwrite"
        in run_cli(*PREDICT_ARGUMENTS, model_directory, "--images", "new", "--out", "out/predictions.csv")[2]
    )
    with create_lock(tmp_path / "out"):
        assert "another command" in run_adapt("new")[2]
    Image.new("RGB", (18, 18)).save(tmp_path / "new/ant/0.png")
    assert "differs in its images" in run_adapt("new")[2]
    assert read_output_files() == initial_files
    flags = ["--images", "new", "--out", "out/predictions.csv", "--overwrite"]
    assert run_cli(*PREDICT_ARGUMENTS, model_directory, *flags)[0] == 0
    assert read_output_files() != initial_files


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--images nowhere", "--images nowhere does not exist"),
        ("--images .", "has no images"),
        ("--model nowhere", "no file or directory nowhere"),
        ("--method dann", "dann needs the source images"),
        ("--method nrc --setting pda", "nrc has no pda setting"),
        ("--set alfa=1", "did you mean alpha"),
        ("--backbone resnet18", "is a small-cnn"),
        ("--root .", "--root must be"),
    ],
)
def test_adapt_prints_one_line_error_and_creates_no_directory_when_flag_is_invalid(
    run_adapt, dataset_root, tmp_path, flags, expected_message
):
    exit_code, _, stderr = run_adapt(dataset_root / "night", *flags.split())
    assert exit_code == 1
    assert stderr.count("\n") == 1
    assert expected_message in stderr
    assert not (tmp_path / "out").exists()


def test_adapt_reports_learning_rate_and_releases_directory_when_loss_diverges(run_adapt, dataset_root):
    exit_code, _, stderr = run_adapt(
        dataset_root / "night", "--method", "shot", "--set", "lr=1e30", "batch_size=4"
    )
    assert exit_code == 1
    assert "diverged" in stderr
    assert "lr=1e+30" in stderr
    assert run_adapt(dataset_root / "night")[0] == 0


def test_predict_escapes_spreadsheet_formulas(run_cli, tmp_path):
    write_domain(tmp_path / "=images", ["=1+1", "@sum", 'a,"b"'], count=4)
    run_cli("train", "--images", "=images", "--backbone", "small-cnn", "--out", "model")
    run_cli(*PREDICT_ARGUMENTS, "model", "--images", "=images", "--out", "p.csv")
    rows = read_csv(tmp_path / "p.csv")
    assert {row["label"] for row in rows} == {"'=1+1", "'@sum", 'a,"b"'}
    assert all(row["path"].startswith("./=") and (tmp_path / row["path"]).is_file() for row in rows)


def test_adapt_prints_time_estimate_and_faster_preset_when_run_is_long(run_adapt, dataset_root, monkeypatch):
    assert "will take" not in run_adapt(dataset_root / "night", "--preset", "paper")[2]
    monkeypatch.setattr(time_estimate, "MIN_LOGGED_SECONDS", 0)
    stderr = run_adapt(dataset_root / "night", "--preset", "paper", "--out", "long")[2]
    assert stderr.index("will take about") < stderr.index("--preset fast") < stderr.index("step")
