"""Tests for `cowa run`, `cowa list` and argument errors."""

import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from processes import run_python
from support import REPOSITORY, get_run_flags, read_results

from cowa_plugin import host

FIXED_COLUMNS = """
dataset setting source target backbone method seed accuracy class_accuracy os os_known unknown
hos classes_kept seconds
"""


def test_quick_start_example_improves_on_source_only(tmp_path, empty_cache):
    process = run_python(
        REPOSITORY / "benchmarks/run.py", "--method", "cowa", "--setting", "pda", cwd=tmp_path
    )
    cowa_row, source_only_row = read_results(tmp_path / "runs")
    assert list(cowa_row)[:15] == FIXED_COLUMNS.split()
    assert float(cowa_row["accuracy"]) > 92 > float(source_only_row["accuracy"])
    assert cowa_row["hos"] == ""
    assert source_only_row["classes_kept"] == ""
    assert cowa_row["format_version"] == "3"
    assert "0, 1, 2, 3, 4" in process.stdout
    assert "gain" in process.stdout
    assert "100%" in process.stderr


def test_cli_import_does_not_import_torch():
    script = "import sys, cowa_plugin.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--method cow", "did you mean cowa"),
        ("--method dann --setting pda", "dann has no pda setting"),
        ("--setting closed", "invalid choice"),
        ("--dataset Office13", "did you mean Office31"),
        ("--dataset Office31", "requires --root DIR"),
        ("--dataset Office31 --root nowhere", "--root nowhere is not a directory"),
        ("--dataset folder --root .", "needs 2 domains with images, not 0"),
        ("--root .", "digits is built in"),
        ("--source printed --target printed", "the same domain"),
        ("--target handwriten", "did you mean handwritten"),
        ("--backbone resnet5O", "did you mean"),
        ("--set alfa=1", "did you mean alpha"),
        ("--set alpha", "KEY=VALUE"),
        ("--set alpha=0", "at least 0.01"),
        ("--set lr=fast", "lr must be a number"),
        ("--set lr=0,01", "use a decimal point in a number"),
        ("--set lr=[0,01]", "is not a valid list"),
        ("--set lr=[]", "is not a valid list"),
        ("--set lr=[0.1, 0.2]", "KEY=VALUE"),
        ("--set lr=[0.1,fast]", "lr must be a number"),
        ("--combine-sources", "needs two sources"),
        ("--combine-sources --source-model taken", "is already trained"),
        ("--set lr=nan", "lr must be a number"),
        ("--set source.label_smoothing=2", "from 0 to 1"),
        ("--set suppress=maybe", "true or false"),
        ("--set class_filter=papre", "did you mean paper"),
        ("--set dann.lr=1", "'dann' is not in this run"),
        ("--method dann --set batch_size=1", "at least 2"),
        ("--epochs -1", "at least 0"),
        ("--shared-classes 1 2", "needs --setting pda or oda"),
        ("--class-names taken", "--class-names needs --source-model"),
        ("--source-model taken --method dann", "dann trains on source images"),
        ("--source-model taken --source-epochs 1", "is already trained"),
        ("--preset quick", "invalid choice"),
        ("--slurm partiton=gpu", "did you mean partition"),
        ("--slurm time=1:00:00", "minutes"),
        ("--config table9", "table1, table2"),
        ("--device tpu", "no device 'tpu'"),
        ("--out taken", "taken"),
    ],
)
def test_run_prints_one_line_error_before_training_when_flag_is_invalid(
    run_cli, tmp_path, empty_cache, flags, expected_message
):
    (tmp_path / "taken").write_text("a file")
    exit_code, stdout, stderr = run_cli("run", *flags.split())
    assert exit_code != 0
    assert stdout == ""
    assert stderr.count("\n") == 1
    assert expected_message in stderr
    assert not empty_cache.exists()


@pytest.mark.parametrize("flags", ["--method mcc", "--dataset PACS --root .", "--backbone host:dtn"])
def test_run_reports_missing_tllib(run_cli, flags):
    if host.get_host_library() == "tllib":
        pytest.skip("TLlib is installed")
    exit_code, _, stderr = run_cli("run", *flags.split())
    assert exit_code == 1
    assert "needs TLlib" in stderr


def test_run_fails_before_training_when_target_image_is_corrupt(run_cli, dataset_root, tmp_path, empty_cache):
    root = shutil.copytree(dataset_root, tmp_path / "data")
    (root / "night" / "dog" / "3.png").write_text("not an image")
    exit_code, _, stderr = run_cli("run", *get_run_flags(root))
    assert exit_code == 1
    assert "3.png" in stderr.splitlines()[-1]
    assert not (empty_cache / "source-models").exists()


def test_run_fails_when_loss_diverges(run_cli, dataset_root):
    exit_code, _, stderr = run_cli(
        "run", *get_run_flags(dataset_root), "--method", "shot", "--set", "lr=1e30", "batch_size=4"
    )
    assert exit_code == 1
    assert "diverged" in stderr.splitlines()[-1]


def test_run_is_repeated_only_when_inputs_change(run_cli, dataset_root, tmp_path):
    root = shutil.copytree(dataset_root, tmp_path / "data")
    flags = ["run", *get_run_flags(root), "--method", "cowa"]
    _, table, _ = run_cli(*flags)
    initial_rows = read_results(tmp_path / "runs")
    assert run_cli(*flags) == (0, table, "")

    run_cli(*flags, "--set", "alpha=2")
    (added_row,) = (row for row in read_results(tmp_path / "runs") if row not in initial_rows)
    assert "alpha=2.0" in added_row["changed"]

    Image.new("RGB", (18, 18)).save(root / "night" / "ant" / "0.png")
    run_cli(*flags)
    assert len(read_results(tmp_path / "runs")) == 5


def test_run_does_not_overwrite_unrelated_results_file(run_cli, dataset_root, tmp_path):
    (tmp_path / "results.csv").write_text("user data")
    assert run_cli("run", *get_run_flags(dataset_root), "--out", ".")[0] == 1
    assert (tmp_path / "results.csv").read_text() == "user data"


def test_run_rejects_newer_result_format(run_cli, dataset_root, tmp_path):
    (tmp_path / "runs/runs/x").mkdir(parents=True)
    (tmp_path / "runs/runs/x/result.json").write_text(json.dumps({"format_version": 99}))
    assert "newer cowa_plugin" in run_cli("run", *get_run_flags(dataset_root))[2]


def test_run_table_marks_source_data_methods(run_cli, dataset_root):
    _, table, _ = run_cli(
        "run", *get_run_flags(dataset_root), "--method", "dann", "cowa", "--set", "steps_per_epoch=1"
    )
    assert "| dann (s) " in table
    assert "cowa (s)" not in table


@pytest.mark.parametrize(
    ("category", "name"), [("methods", "osbp"), ("datasets", "PACS"), ("backbones", "host:dtn")]
)
def test_list_prints_host_and_tllib_requirements(run_cli, category, name):
    _, stdout, _ = run_cli("list", category)
    assert stdout.split("\n\n")[1] in run_cli("list")[1]
    assert stdout.startswith(f"host: {host.get_host_library()}\n")
    assert "TLlib" in next(line for line in stdout.splitlines() if name in line)
