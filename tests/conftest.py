import math
import os
import re
import sys
from pathlib import Path

import pytest
from support import CLASSES, skip_without_tllib, write_domain

from cowa_plugin import host
from cowa_plugin.cli import main
from cowa_plugin.engine import checkpoint
from cowa_plugin.methods import METHODS, SourceDataMethod

# Disable telemetry in huggingface_hub and ONNX Runtime, which the tests also call directly.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")


def pytest_addoption(parser):
    parser.addoption(
        "--tllib", action="store_true", help="run only the TLlib tests, using the checkout in COWA_TEST_HOST"
    )


def pytest_configure(config):
    directory = os.environ.get("COWA_TEST_HOST")
    if config.getoption("tllib") and directory:
        sys.path.insert(0, directory)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [directory, os.environ.get("PYTHONPATH")]))
        assert host.get_host_library() == "tllib", (
            f"COWA_TEST_HOST={directory} does not contain the tllib package"
        )


def pytest_collection_modifyitems(config, items):
    if config.getoption("tllib"):
        baseline_names = [
            name for name in METHODS.list_names() if issubclass(METHODS[name], SourceDataMethod)
        ]
        node_id_pattern = re.compile(
            "|".join(["host", "tllib", *(rf"[\[_]{name}[-_]" for name in baseline_names)])
        )
        items[:] = [item for item in items if node_id_pattern.search(item.nodeid)]


@pytest.fixture(autouse=True)
def only_with_tllib(request):
    skip_without_tllib(request.config.getoption("tllib"))


@pytest.fixture(autouse=True)
def save_every_epoch(monkeypatch):
    """Otherwise a slow save on a busy machine makes training skip the next checkpoints."""
    monkeypatch.setattr(checkpoint, "FAST_SAVE_SECONDS", math.inf)


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """Set COWA_CACHE to one temporary directory for all tests, to protect the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COWA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COWA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def real_data_root():
    if not os.environ.get("COWA_TEST_DATA"):
        pytest.skip("COWA_TEST_DATA is not set to the directory that contains office31/ and reference/")
    return Path(os.environ["COWA_TEST_DATA"])


@pytest.fixture(scope="session")
def dataset_root(tmp_path_factory):
    """Return a `folder` dataset with the domains `day` and `night`. Copy it before modifying it."""
    root = tmp_path_factory.mktemp("tiny")
    write_domain(root / "day", CLASSES, count=10)
    write_domain(root / "night", CLASSES, count=6, brightness=0.9)
    return root


@pytest.fixture(scope="session")
def model_directory(dataset_root, tmp_path_factory):
    """Return the directory of a model that `cowa train` trained on the `day` domain."""
    output_directory = tmp_path_factory.mktemp("model")
    flags = ["--backbone", "small-cnn", "--preset", "paper", "--epochs", "40", "--device", "cpu"]
    assert main(["train", "--images", str(dataset_root / "day"), *flags, "--out", str(output_directory)]) == 0
    return output_directory


@pytest.fixture
def run_adapt(run_cli, model_directory):
    """Return a function that runs a 2-epoch `cowa adapt` into `out`. Its `flags` override the defaults."""
    return lambda images, *flags: run_cli(
        "adapt",
        "--model",
        model_directory,
        "--images",
        images,
        "--out",
        "out",
        "--epochs",
        2,
        "--device",
        "cpu",
        *flags,
    )


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Return a function that runs the CLI in `tmp_path` and returns (exit code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        try:
            exit_code = main([str(argument) for argument in arguments])
        except SystemExit as system_exit:
            exit_code = system_exit.code
        return exit_code, *capsys.readouterr()

    return run_command
