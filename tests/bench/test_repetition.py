"""Tests of `cowa run --config RUN/result.json`."""

import json
import shutil

import pytest
from support import get_run_flags, make_result

from cowa_plugin.records.results import ResultStore

GRID_FLAGS = ["--method", "cowa", "--seed", 3, "--set", "lr=[0.02,0.03]", "source.lr=0.02"]


def repeat_first_run(run_cli, tmp_path, root):
    """Repeat the first run in `runs`, and return its record, the new result and the printed text."""
    store = ResultStore(tmp_path / "runs")
    recorded = store.list_finished()[0]
    path = store.get_run_directory(recorded.run) / "result.json"
    exit_code, stdout, stderr = run_cli("run", "--config", path, "--root", root, "--device", "cpu")
    assert exit_code == 0, stderr
    repeated, _source_only = ResultStore(tmp_path / "repeated-runs").list_finished()
    return recorded, repeated, stdout


@pytest.mark.parametrize(
    "flags",
    [
        GRID_FLAGS,
        ["--method", "cowa+", "--class-shares", "even", "--answers", 2, "--freeze-backbone"],
        ["--method", "shot", "--setting", "pda", "--shared-classes", "ant", "dog", "--scratch"],
    ],
    ids=["grid", "side information", "class split"],
)
def test_record_repeats_run_with_empty_cache(run_cli, dataset_root, tmp_path, monkeypatch, flags):
    assert run_cli("run", *get_run_flags(dataset_root), "--source-epochs", 3, *flags)[0] == 0
    monkeypatch.setenv("COWA_CACHE", str(tmp_path / "cache"))
    recorded, repeated, stdout = repeat_first_run(run_cli, tmp_path, dataset_root)
    assert repeated.run == recorded.run
    assert repeated.accuracy == recorded.accuracy
    assert repeated.details["history"] == recorded.details["history"]
    assert "differences from the record: none" in stdout


def test_record_repeats_run_from_source_model(run_cli, dataset_root, model_directory, tmp_path):
    flags = ["--dataset", "folder", "--root", dataset_root, "--target", "night", "--method", "shot"]
    assert run_cli("run", *flags, "--source-model", model_directory, "--epochs", 1)[0] == 0
    recorded, repeated, _ = repeat_first_run(run_cli, tmp_path, dataset_root)
    assert repeated.run == recorded.run


def test_record_repeats_combined_sources_and_reports_changed_data(run_cli, dataset_root, tmp_path):
    root = shutil.copytree(dataset_root, tmp_path / "data")
    shutil.copytree(root / "night", root / "dusk")
    flags = ["--source", "dusk", "--combine-sources", "--source-epochs", 1, "--method", "shot"]
    assert run_cli("run", *get_run_flags(root), *flags)[0] == 0
    (root / "night/ant/0.png").unlink()
    _, repeated, stdout = repeat_first_run(run_cli, tmp_path, root)
    assert repeated.source == "day+dusk"
    assert "differences from the record: data\n" in stdout


def test_record_without_arguments_repeats_run(run_cli, dataset_root, tmp_path):
    assert run_cli("run", *get_run_flags(dataset_root), "--source-epochs", 1, *GRID_FLAGS)[0] == 0
    for path in tmp_path.glob("runs/runs/*/result.json"):
        record = json.loads(path.read_text())
        del record["details"]["arguments"]
        path.write_text(json.dumps(record))
    recorded, repeated, _ = repeat_first_run(run_cli, tmp_path, dataset_root)
    assert repeated.run == recorded.run


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [({"scenario": "3 classes"}, "cowa study"), ({"protocol": {"split": "split 1a"}}, "for its split 1a")],
)
def test_run_rejects_incomplete_record(run_cli, tmp_path, fields, expected_message):
    ResultStore(tmp_path).add_result(make_result("cowa", 0, 80.0, **fields))
    assert expected_message in run_cli("run", "--config", next(tmp_path.glob("runs/*/result.json")))[2]
