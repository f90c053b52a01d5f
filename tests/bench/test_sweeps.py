"""Tests for config files, dry runs, failed runs, local processes and Slurm."""

import json
import shutil
import subprocess
import time

import pytest
from processes import start_cli
from submitit.slurm.slurm import _make_sbatch_string
from support import get_run_flags, read_results, read_scores, wait_until, write_domain

from cowa_plugin import CowaError
from cowa_plugin.bench.experiment import Experiment
from cowa_plugin.bench.launcher import SlurmLauncher
from cowa_plugin.cli.arguments import parse_arguments
from cowa_plugin.cli.config_file import BUNDLED_CONFIG_DIRECTORY
from cowa_plugin.data.registry import DATASETS

CONFIG_TEXT = """
dataset = "folder"
root = "data"
source = "day"
backbone = ["small-cnn"]
setting = ["uda", "pda"]
shared_classes = ["ant", "bee"]
method = ["nrc", "cowa"]
seed = [0, 1]
source-epochs = 5
epochs = 1
freeze-backbone = true
save-models = false

[set]
lr = 1e-3
cowa.suppress = false
"""
EQUIVALENT_FLAGS = """
--dataset folder --root sweep/data --source day --backbone small-cnn --setting uda pda
--shared-classes ant bee
--method nrc cowa --seed 0 1 --source-epochs 5 --epochs 1 --freeze-backbone --set lr=0.001 cowa.suppress=False
"""


@pytest.fixture
def config_path(dataset_root, tmp_path):
    shutil.copytree(dataset_root, tmp_path / "sweep/data")
    (tmp_path / "sweep/a.toml").write_bytes(("\ufeff" + CONFIG_TEXT.replace("\n", "\r\n")).encode())
    return "sweep/a.toml"


def test_config_file_equals_flags_and_command_line_overrides_it(run_cli, config_path):
    assert parse_arguments(["run", "--config", config_path]) == parse_arguments(
        ["run", *EQUIVALENT_FLAGS.split()]
    )
    overridden = parse_arguments(["run", "--seed", "7", "--config", config_path, "--preset", "paper"])
    assert overridden["seeds"] == [7]
    assert overridden["preset"] == "paper"


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("seeds = [1]", "unknown key 'seeds'; did you mean seed"),
        ("seed = [", "is not TOML"),
        ("", "is empty"),
        ('seed = "one"', "invalid int"),
        ("epochs = [1, 2]", "epochs takes one value"),
        ('scratch = "yes"', "must be true or false"),
        ("[set]\nalfa = 1", "did you mean alpha"),
    ],
)
def test_config_file_error_is_one_line(run_cli, tmp_path, text, expected_message):
    (tmp_path / "bad.toml").write_text(text)
    exit_code, _, stderr = run_cli("run", "--config", "bad.toml")
    assert exit_code > 0
    assert stderr.count("\n") == 1
    assert expected_message in stderr


def test_dry_run_prints_plan_and_writes_nothing(run_cli, config_path, tmp_path, empty_cache):
    assert (
        "10 of 10 runs pending; source models required: 2"
        in run_cli("run", "--config", config_path, "--dry-run")[1]
    )
    assert not empty_cache.exists()
    assert not (tmp_path / "runs").exists()
    run_cli("run", "--config", config_path, "--seed", 1)
    assert "5 of 10 runs pending" in run_cli("run", "--config", config_path, "--dry-run")[1]
    assert len(list((empty_cache / "source-models").iterdir())) == 2, "expected one backbone and one head"


@pytest.mark.parametrize("name", [path.stem for path in sorted(BUNDLED_CONFIG_DIRECTORY.iterdir())])
def test_bundled_config_runs_on_small_dataset(run_cli, tmp_path, name):
    arguments = parse_arguments(["run", "--config", name])
    dataset = DATASETS[arguments["dataset"]]()
    for directory in dataset.directories.values():
        write_domain(tmp_path / "data" / directory, dataset.get_class_names())
    runs_per_seed = 3 * len(dataset.list_domain_pairs()) * len(arguments["settings"])
    flags = ["run", "--config", name, "--root", "data"]
    assert f"{5 * runs_per_seed} of {5 * runs_per_seed} runs pending" in run_cli(*flags, "--dry-run")[1]
    short_run_flags = [
        "--backbone",
        "small-cnn",
        "--seed",
        0,
        "--epochs",
        1,
        "--source-epochs",
        1,
        "--source",
        dataset.domains()[0],
    ]
    exit_code, stdout, _ = run_cli(*flags, *short_run_flags)
    assert exit_code == 0
    assert "published" not in stdout
    assert len(read_results(tmp_path / "runs")) == 3 * (len(dataset.directories) - 1) * len(
        arguments["settings"]
    )


@pytest.mark.parametrize("device_flags", [[], ["--device", "cpu"]], ids=["sequential", "processes"])
def test_sweep_reports_failed_run_and_finishes_remaining_runs(run_cli, dataset_root, tmp_path, device_flags):
    exit_code, stdout, stderr = run_cli(
        "run", *get_run_flags(dataset_root), *device_flags, "--set", "shot.lr=1e30", "shot.batch_size=4"
    )
    assert exit_code == 1
    assert "missing" in stdout
    assert "1 of 3 runs failed" in stderr
    assert stderr.splitlines()[-1].startswith("  shot, uda, day to night, seed 0, small-cnn: ")
    assert [row["method"] for row in read_results(tmp_path / "runs")] == ["cowa", "source-only"]
    assert "Traceback" in next(tmp_path.glob("runs/runs/*/error.txt")).read_text()


def test_local_processes_match_sequential_scores(run_cli, config_path, tmp_path, monkeypatch):
    run_cli("run", "--config", config_path, "--device", "cpu", "--out", "sequential")
    monkeypatch.setenv("COWA_CACHE", str(tmp_path / "cache"))
    assert run_cli("run", "--config", config_path, "--device", "cpu", "cpu")[0] == 0
    assert read_scores_and_histories(tmp_path / "runs") == read_scores_and_histories(tmp_path / "sequential")
    assert len(list(tmp_path.glob("runs/jobs/*_result.pkl"))) == 2


def read_scores_and_histories(output_directory):
    """Return the scores and the per-epoch loss history of every run in `output_directory`."""
    return read_scores(output_directory), [
        json.loads(path.read_text())["details"]["history"]
        for path in sorted(output_directory.glob("runs/*/result.json"))
    ]


def test_slurm_matches_sequential_scores_when_job_is_requeued(run_cli, dataset_root, tmp_path, monkeypatch):
    if not shutil.which("sinfo") or subprocess.run(["sinfo"], capture_output=True, check=False).returncode:
        pytest.skip("needs Slurm; tests/start_slurm.sh starts one")
    flags = ["run", *get_run_flags(dataset_root), "--method", "cowa", "--epochs", 100, "--seed", 0, 1]
    run_cli(*flags, "--out", "sequential")
    monkeypatch.setenv("COWA_CACHE", str(tmp_path / "cache"))
    process = start_cli(*flags, "--slurm", f"job_name={tmp_path.name}", "time=60")
    wait_until(lambda: any(tmp_path.glob("runs/runs/*/checkpoint.pt")), process)
    squeue_command = [
        "squeue",
        "--name",
        tmp_path.name,
        "--states",
        "running",
        "--noheader",
        "--format",
        "%i",
    ]
    job_id = subprocess.check_output(squeue_command, text=True).split()[0]
    subprocess.run(["scancel", "--signal", "USR2", job_id], check=True)  # Slurm's preemption signal.
    wait_until(lambda: "Requeued job" in (tmp_path / f"runs/jobs/{job_id}_0_log.out").read_text(), process)
    while process.poll() is None:  # Skip Slurm's two-minute delay of a requeued job.
        subprocess.run(
            ["scontrol", "update", f"JobId={job_id}", "StartTime=now"], capture_output=True, check=False
        )
        time.sleep(1)
    assert process.returncode == 0
    assert (tmp_path / f"runs/jobs/{job_id}_0_log.out").read_text().count("Starting with JobEnvironment") == 2
    assert read_scores_and_histories(tmp_path / "runs") == read_scores_and_histories(tmp_path / "sequential")


def build_sbatch_lines(*options, devices=()):
    launcher = SlurmLauncher(Experiment(slurm=options, devices=devices, dry_run=True))
    return _make_sbatch_string("python job", "logs", **launcher.options).splitlines()


@pytest.mark.parametrize(
    ("options", "devices", "expected_options"),
    [
        ([], ["cuda"], ["--gpus-per-node=1"]),
        (["gres=scratch:10"], ["cuda:0"], ["--gpus-per-node=1"]),
        (["gres=gpu:a100:1"], ["cuda"], ["--gres=gpu:a100:1"]),
        (["gpus_per_node=2"], ["cuda:1"], ["--gpus-per-node=2"]),
        ([], ["cpu"], []),
        ([], [], []),
    ],
)
def test_sbatch_script_requests_gpu_without_duplicates(options, devices, expected_options):
    assert [
        line.split()[1] for line in build_sbatch_lines(*options, devices=devices) if "gpu" in line
    ] == expected_options


@pytest.mark.parametrize("value", ["true", "false", "False"])
def test_sbatch_script_parses_boolean_options(value):
    lines = build_sbatch_lines(*(f"{key}={value}" for key in ("use_srun", "exclusive", "stderr_to_stdout")))
    prefixes = ("srun ", "#SBATCH --exclusive", "#SBATCH --error")
    is_present = [any(line.startswith(prefix) for line in lines) for prefix in prefixes]
    assert is_present == ([True, True, False] if value == "true" else [False, False, True])


def test_launcher_rejects_invalid_slurm_options():
    with pytest.raises(CowaError, match="use_srun must be true or false"):
        build_sbatch_lines("use_srun=never")
    with pytest.raises(CowaError, match="has no cuda:1"):
        build_sbatch_lines(devices=["cuda:1"])
