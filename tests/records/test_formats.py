"""Tests that files in earlier format versions still load."""

import json
import shutil

import pytest
from support import has_equal_weights, read_results

from cowa_plugin import CowaError, load_model

RESULT_JSON_V1 = """{"dataset": "digits", "setting": "pda", "source": "printed", "target": "handwritten",
"backbone": "small-cnn", "method": "cowa", "seed": 0, "accuracy": 93.2, "class_accuracy": 93.1, "os": null,
"os_known": null, "unknown": null, "hos": null, "classes_kept": 2, "seconds": 4.5, "called_unknown": null,
"frozen": true, "source_data": false, "scenario": "", "changed": "", "run": "old", "format_version": 1,
"details": {"config": {}, "source_config": {}, "kept": ["0", "1"], "confusions": [["0", "1", 3]]}}"""
MODEL_JSON_V1 = """{"format_version": 1, "backbone": "small-cnn", "classes": ["ant", "bee", "cat", "dog"],
"detector": "none",
"preprocessing": {"resize": 16, "crop": 14, "mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5]}}"""


def test_result_json_loads_when_format_version_is_1(run_cli, model_directory, dataset_root, tmp_path):
    (tmp_path / "runs/runs/old").mkdir(parents=True)
    (tmp_path / "runs/runs/old/result.json").write_text(RESULT_JSON_V1)
    assert "93.2" in run_cli("report", "runs")[1]
    run_cli(
        "run",
        "--dataset",
        "folder",
        "--root",
        dataset_root,
        "--source-model",
        model_directory,
        "--method",
        "source-only",
    )
    old_row = read_results(tmp_path / "runs")[0]
    assert old_row["run"] == "old"
    assert old_row["accuracy"] == "93.20"
    assert old_row["preset"] == "frozen"


CSV_HEADER_V1 = """dataset,setting,source,target,backbone,method,seed,accuracy,class_accuracy,os,\
os_known,unknown,hos,classes_kept,seconds,called_unknown,frozen,source_data,scenario,\
changed,run,format_version"""
CSV_ROW = "digits,pda,printed,handwritten,small-cnn,cowa,0,93.20,93.10,,,,,2,4.50,,True,False,,,old"


@pytest.mark.parametrize(
    ("result_fields", "csv_text"),
    [
        ({}, f"{CSV_HEADER_V1}\n{CSV_ROW},1\n"),
        ({"format_version": 2, "preset": "fast"}, f"{CSV_HEADER_V1},preset\n{CSV_ROW},2,fast\n"),
    ],
    ids=["1", "2"],
)
def test_results_csv_keeps_columns_and_cells_of_earlier_version(
    run_cli, model_directory, dataset_root, tmp_path, result_fields, csv_text
):
    (tmp_path / "runs/runs/old").mkdir(parents=True)
    (tmp_path / "runs/runs/old/result.json").write_text(
        json.dumps(json.loads(RESULT_JSON_V1) | result_fields)
    )
    (tmp_path / "runs/results.csv").write_text(csv_text)
    (initial_row,) = read_results(tmp_path / "runs")
    run_cli(
        "run",
        "--dataset",
        "folder",
        "--root",
        dataset_root,
        "--source-model",
        model_directory,
        "--method",
        "source-only",
    )
    old_row, new_row, _ = read_results(tmp_path / "runs")
    assert list(old_row.items())[: len(initial_row)] == list(initial_row.items())
    assert old_row["score_jmds"] == ""
    assert float(new_row["score_entropy"]) < 0
    assert new_row["format_version"] == "3"
    assert "93.2" in run_cli("report", "runs")[1]


def test_load_model_accepts_version_1_and_rejects_newer_version(model_directory, tmp_path):
    copied_directory = shutil.copytree(model_directory, tmp_path / "old")
    (copied_directory / "model.json").write_text(MODEL_JSON_V1)
    assert has_equal_weights(load_model(copied_directory)[0], load_model(model_directory)[0])
    (copied_directory / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(CowaError, match="newer cowa_plugin"):
        load_model(copied_directory)
