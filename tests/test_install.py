"""Tests of the installed package, outside the repository checkout."""

import shutil
import subprocess
import sys

import pytest
from processes import run_python
from support import REPOSITORY, get_run_flags, read_results

PIP_COMMAND = [sys.executable, "-m", "pip", "-q"]
OFFLINE_FLAGS = ["--no-index", "--no-deps", "--no-build-isolation"]


@pytest.mark.parametrize("install_source", ["wheel", "git"])
def test_installed_package_runs_without_checkout(tmp_path, dataset_root, install_source):
    source_copy = tmp_path / "copy"
    shutil.copytree(REPOSITORY / "cowa_plugin", source_copy / "cowa_plugin")
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source_copy)
    if install_source == "wheel":
        subprocess.run(
            [*PIP_COMMAND, "wheel", *OFFLINE_FLAGS, "--wheel-dir", tmp_path, source_copy], check=True
        )
        (package,) = tmp_path.glob("*.whl")
    else:
        git_command = [
            "git",
            "-C",
            source_copy,
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
        ]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
            subprocess.run([*git_command, *arguments], check=True)
        package = f"git+{source_copy.as_uri()}"
    subprocess.run(
        [*PIP_COMMAND, "install", *OFFLINE_FLAGS, "--target", tmp_path / "site", package], check=True
    )
    shutil.rmtree(source_copy)

    def run_installed(*arguments):
        return run_python(*arguments, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site")).stdout

    assert run_installed("-c", "import cowa_plugin; print(cowa_plugin.__file__)").startswith(
        str(tmp_path / "site")
    )
    flags = [
        *get_run_flags(dataset_root),
        "--method",
        "cowa+",
        "--source-epochs",
        1,
    ]  # This method reads the packaged weights.
    run_installed("site/bin/cowa", "run", *flags)
    run_installed("site/bin/cowa", "report", "runs")
    assert len(read_results(tmp_path / "runs")) == 2
    assert (tmp_path / "runs/report.html").exists()
    assert len(list((tmp_path / "site/cowa_plugin/cli/configs").iterdir())) == 4
