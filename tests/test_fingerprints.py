"""Tests that cached results are invalidated by exactly those code changes that can affect them."""

import shutil

import pytest
from processes import run_python
from support import REPOSITORY, get_run_flags, read_results

PLUGIN_SOURCE = """
import sys
sys.dont_write_bytecode = True  # An edit may keep a file's size and timestamp.
from helper import SCALE
import cowa_plugin
from cowa_plugin.cli import main
from cowa_plugin.methods import SourceFreeMethod

@cowa_plugin.register_method("mine")
class Mine(SourceFreeMethod):
    def losses(self, indices):
        yield SCALE * self.model(self.inputs.train_view(indices)).square().mean()

for line in sys.argv[1:]:
    assert main(line.split("|")) == 0
"""


@pytest.fixture(scope="module")
def initial_run(tmp_path_factory, dataset_root, model_directory):
    """Run `cowa run` and `cowa adapt` on a copy of the package with a plugin.

    Return the working directory, and a function that repeats both commands in a given directory.
    """
    directory = tmp_path_factory.mktemp("first")
    shutil.copytree(REPOSITORY / "cowa_plugin", directory / "cowa_plugin")
    (directory / "plugin.py").write_text(PLUGIN_SOURCE)
    (directory / "helper.py").write_text("SCALE = 1.0\n")
    commands = [
        ["run", *get_run_flags(dataset_root), "--source-epochs", 2, "--freeze-backbone", "--method", "mine"],
        [
            "adapt",
            "--model",
            model_directory,
            "--images",
            dataset_root / "night",
            "--epochs",
            1,
            "--out",
            "adapted",
        ],
    ]

    def run_commands(directory):
        arguments = ["|".join(map(str, command)) for command in commands]
        return run_python("plugin.py", *arguments, cwd=directory, COWA_CACHE="cache")

    run_commands(directory)
    return directory, run_commands


@pytest.fixture
def rerun_with_edits(initial_run, tmp_path):
    """Return a function that applies (path, old text, new text) edits and repeats the commands.

    That function returns the completed process and the method names of the new result rows.
    """
    initial_directory, run_commands = initial_run
    directory = shutil.copytree(initial_directory, tmp_path / "copy")

    def apply_edits_and_rerun(*edits):
        for path, old_text, new_text in edits:
            text = (directory / path).read_text()
            assert old_text in text
            (directory / path).write_text(text.replace(old_text, new_text, 1))
        process = run_commands(directory)
        initial_rows = read_results(initial_directory / "runs")
        return process, [row["method"] for row in read_results(directory / "runs") if row not in initial_rows]

    return apply_edits_and_rerun


def test_results_are_reused_when_only_comments_docstrings_or_version_change(rerun_with_edits):
    process, rerun_methods = rerun_with_edits(
        ("cowa_plugin/__init__.py", '__version__ = "', '__version__ = "1'),
        ("cowa_plugin/engine/loop.py", "import torch\n", "import torch  # A comment.\n"),
        ("cowa_plugin/data/decoding.py", '"""', '"""A longer docstring. '),
        ("helper.py", "\n", "  # A comment.\n"),
    )
    assert rerun_methods == []
    assert process.stderr == ""
    assert "other code" not in process.stdout


def test_image_cache_is_invalidated_when_decoding_code_changes(rerun_with_edits):
    process, rerun_methods = rerun_with_edits(
        ("cowa_plugin/data/decoding.py", "get(Base.Orientation, 1)", "get(Base.Orientation, 6)")
    )
    assert rerun_methods == ["mine", "source-only"]
    assert "decoding" in process.stderr
    assert "features" in process.stderr
    assert "other code" in process.stdout, "adapt must keep its output directory and report the code change"


def test_source_model_is_retrained_when_training_code_changes(rerun_with_edits):
    process, rerun_methods = rerun_with_edits(
        ("cowa_plugin/methods/supervised.py", "len(permutation) // 10", "len(permutation) // 5")
    )
    assert rerun_methods == ["mine", "source-only"]
    assert "source model" in process.stderr
    assert "decoding" not in process.stderr


def test_only_plugin_runs_repeat_when_plugin_dependency_changes(rerun_with_edits):
    assert rerun_with_edits(("helper.py", "1.0", "2.0"))[1] == ["mine"]
