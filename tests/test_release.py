"""Backward compatibility with files written by earlier releases, which are run from the git history."""

import io
import json
import shutil
import subprocess
import tarfile
from typing import NamedTuple

import pytest
import torch
from processes import run_python
from support import (
    CLASSES,
    REPOSITORY,
    get_run_flags,
    make_clusters,
    make_linear_head,
    read_csv,
    read_results,
    write_domain,
)


class Release(NamedTuple):
    version: str
    commit: str
    job_format_version: int


RELEASES = [Release("0.1.0", "a20f7fc", 1), Release("0.2.0", "8750ee1", 2)]
since_0_2_0 = pytest.mark.parametrize(
    "release", RELEASES[1:], ids=lambda release: release.version, indirect=True
)

TRAIN_COMMAND = (
    "train --images data/day --backbone small-cnn --preset paper --epochs 30 --device cpu --out model"
)
ADAPT_COMMAND = "adapt --model model --images data/more --method cowa --preset frozen --epochs 4 --device cpu"
DEFAULT_METHOD_COMMAND = (
    "adapt --model model --images data/more --setting oda --epochs 4 --device cpu --out default"
)
# These scripts run against the release commits, so they must use the names of those commits.
# The last command is interrupted by KeyboardInterrupt after two epochs are checkpointed.
RELEASE_SCRIPT = """
import sys
from cowa_plugin.cli import main
from cowa_plugin.methods.cowa import Cowa

*completed_commands, interrupted_command = sys.argv[1:]
assert not any(main(command.split()) for command in completed_commands)

def raise_interrupt(method):
    if method.epoch == 2:
        raise KeyboardInterrupt

Cowa.end_epoch = raise_interrupt
assert main(interrupted_command.split()) == 130
"""
PICKLE_SCRIPT = """
import torch
import cowa_plugin

model, inputs = torch.load("source.pt", weights_only=False)
for method in ("cowa+", "cowa", "shot"):
    adapted = cowa_plugin.adapt(model, inputs, method=method, setting="oda", epochs=2, device="cpu")
    torch.save(adapted, f"{method}.pt")
    torch.save(adapted.decide(*adapted.outputs(inputs)), f"{method}-labels.pt")
"""


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.version)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def release_outputs(release, tmp_path_factory, dataset_root):
    directory = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "-C", REPOSITORY, "archive", release.commit, "cowa_plugin"], capture_output=True, check=False
    )
    if archive.returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar_file:
        tar_file.extractall(directory, filter="data")
    shutil.copytree(dataset_root, directory / "data")
    write_domain(directory / "data/more", [*CLASSES[:3], "elk"], count=10, brightness=0.8)
    commands = [
        TRAIN_COMMAND,
        " ".join(map(str, ["run", *get_run_flags("data"), "--source-epochs", 3])),
        *(f"{ADAPT_COMMAND} --setting {setting} --out {setting}" for setting in ("uda", "pda", "oda")),
        f"{ADAPT_COMMAND} --setting oda --out stopped",
    ]
    script = RELEASE_SCRIPT
    if release.version != "0.1.0":
        commands.insert(-1, DEFAULT_METHOD_COMMAND)
        model = torch.nn.Sequential(torch.nn.Identity(), make_linear_head(3))
        torch.save((model, make_clusters([30] * 4, 3)[0]), directory / "source.pt")
        script += PICKLE_SCRIPT
    run_python("-c", script, *commands, cwd=directory)
    shutil.rmtree(directory / "cowa_plugin")
    return directory


@pytest.fixture
def release_directory(release_outputs, tmp_path):
    return shutil.copytree(release_outputs, tmp_path, dirs_exist_ok=True)


def read_labels(path):
    return {row["path"]: row["label"] for row in read_csv(path)}


@pytest.mark.parametrize("setting", ["uda", "pda", "oda"])
def test_adapt_preserves_release_outputs_and_labels(run_cli, release, release_directory, setting):
    file_contents = {path: path.read_bytes() for path in (release_directory / setting).rglob("*.*")}
    assert (
        json.loads(file_contents[release_directory / setting / "job.json"])["format_version"]
        == release.job_format_version
    )
    exit_code, stdout, stderr = run_cli(*ADAPT_COMMAND.split(), "--setting", setting, "--out", setting)
    assert exit_code == 0
    assert stderr == ""
    assert f"cowa_plugin {release.version}" in stdout
    assert file_contents == {path: path.read_bytes() for path in file_contents}
    assert run_cli("report", setting)[0] == 0
    run_cli("predict", "--model", setting, "--images", "data/more", "--device", "cpu", "--out", "again.csv")
    assert read_labels(release_directory / "again.csv") == read_labels(
        release_directory / setting / "predictions.csv"
    )
    assert (
        "differs in its images"
        in run_cli(*ADAPT_COMMAND.split(), "--setting", setting, "--out", setting, "--images", "data/night")[
            2
        ]
    )


def test_train_preserves_release_model(run_cli, release_directory):
    weights = (release_directory / "model/weights.safetensors").read_bytes()
    assert run_cli(*TRAIN_COMMAND.split())[0] == 0
    assert (release_directory / "model/weights.safetensors").read_bytes() == weights


def test_adapt_resumes_release_checkpoint(run_cli, release_directory):
    assert run_cli(*ADAPT_COMMAND.split(), "--setting", "oda", "--out", "stopped")[0] == 0
    resumed, uninterrupted = (
        json.loads((release_directory / name / "adaptation.json").read_text()) for name in ("stopped", "oda")
    )
    assert resumed["history"][:2] == uninterrupted["history"][:2]
    assert read_labels(release_directory / "stopped/predictions.csv") == read_labels(
        release_directory / "oda/predictions.csv"
    )


def test_run_preserves_release_result_rows(run_cli, release_directory):
    release_rows = read_results(release_directory / "runs")
    assert run_cli("run", *get_run_flags("data"), "--source-epochs", 3, "--method", "source-only")[0] == 0
    current_rows = [
        {column: row[column] for column in release_rows[0]}
        for row in read_results(release_directory / "runs")
    ]
    assert [row for row in current_rows if row in release_rows] == release_rows
    assert run_cli("report", "runs")[0] == 0


@since_0_2_0
def test_release_open_set_model_of_default_method_predicts_same_labels(run_cli, release_directory):
    expected_labels = read_labels(release_directory / "default/predictions.csv")
    assert "unknown" in expected_labels.values()
    assert run_cli(*DEFAULT_METHOD_COMMAND.split())[0] == 0
    assert read_labels(release_directory / "default/predictions.csv") == expected_labels
    run_cli(
        "predict",
        "--model",
        "default/model",
        "--images",
        "data/more",
        "--device",
        "cpu",
        "--out",
        "again.csv",
    )
    assert read_labels(release_directory / "again.csv") == expected_labels


@since_0_2_0
@pytest.mark.parametrize("method_name", ["cowa+", "cowa", "shot"])
def test_release_pickled_model_predicts_same_labels(release_outputs, method_name):
    inputs = torch.load(release_outputs / "source.pt", weights_only=False)[1]
    model = torch.load(release_outputs / f"{method_name}.pt", weights_only=False)
    expected_labels = torch.load(release_outputs / f"{method_name}-labels.pt")
    assert set(expected_labels.tolist()) == {-1, 0, 1, 2}
    assert torch.equal(model.decide(*model.outputs(inputs)), expected_labels)
