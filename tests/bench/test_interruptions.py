"""Tests for signals, a full disk, and processes that share a cache."""

import random
import resource
import signal
import time
from pathlib import Path

import pytest
from processes import start_cli
from support import get_run_flags, read_results, read_scores, wait_until

from cowa_plugin import cache
from cowa_plugin.fingerprints import compute_hash


def create_modification_check(path):
    """Return a predicate that is true once the modification time of `path` has changed."""

    def get_modification_time():
        return path.stat().st_mtime_ns if path.exists() else None

    initial_time = get_modification_time()
    return lambda: get_modification_time() != initial_time


@pytest.fixture
def long_adapt_arguments(model_directory, dataset_root):
    flags = ["--preset", "paper", "--setting", "pda", "--epochs", 60, "--device", "cpu"]
    return ["adapt", "--model", model_directory, "--images", dataset_root / "night", *flags, "--out"]


def assert_resumed_run_matches_uninterrupted(run_cli, long_adapt_arguments, tmp_path):
    assert run_cli(*long_adapt_arguments, "out")[0] == run_cli(*long_adapt_arguments, "uninterrupted")[0] == 0
    for name in ("model/weights.safetensors", "predictions.csv"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "uninterrupted" / name).read_bytes()
    assert not list((tmp_path / "out").rglob("*checkpoint*"))


def test_adapt_resumes_exactly_when_interrupted_by_signals(run_cli, long_adapt_arguments, tmp_path):
    for signal_number in (signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        is_checkpoint_updated = create_modification_check(tmp_path / "out/checkpoint.pt")
        process = start_cli(*long_adapt_arguments, "out")
        wait_until(is_checkpoint_updated, process)
        time.sleep(random.uniform(0, 0.02))
        process.send_signal(signal_number)
        _, stderr = process.communicate()
        if signal_number != signal.SIGKILL:
            assert process.returncode == 130
            assert "Traceback" not in stderr
            assert "cowa: interrupted" in stderr
    assert_resumed_run_matches_uninterrupted(run_cli, long_adapt_arguments, tmp_path)


def test_adapt_keeps_last_checkpoint_when_disk_is_full(run_cli, long_adapt_arguments, tmp_path):
    process = start_cli(*long_adapt_arguments, "out")
    checkpoint = tmp_path / "out/checkpoint.pt"
    wait_until(checkpoint.exists, process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (10_000, 10_000))
    _, stderr = process.communicate()
    assert process.returncode == 1
    assert "not enough disk space to write" in stderr.splitlines()[-1]
    assert checkpoint.stat().st_size > 10_000
    assert_resumed_run_matches_uninterrupted(run_cli, long_adapt_arguments, tmp_path)


def test_sweep_skips_finished_runs_when_restarted_after_kill(run_cli, dataset_root, tmp_path):
    flags = ["run", *get_run_flags(dataset_root), "--epochs", 10, "--seed", 0, 1]
    process = start_cli(*flags)
    wait_until(lambda: len(list(tmp_path.glob("runs/runs/*/result.json"))) >= 2, process)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    finished_results = {path: path.read_bytes() for path in tmp_path.glob("runs/runs/*/result.json")}
    assert len(finished_results) < 6
    assert run_cli(*flags)[0] == run_cli(*flags, "--out", "uninterrupted")[0] == 0
    assert read_scores(tmp_path / "runs") == read_scores(tmp_path / "uninterrupted")
    assert finished_results == {path: path.read_bytes() for path in finished_results}


def test_concurrent_runs_share_cache_and_output_directory(dataset_root, tmp_path, empty_cache):
    arguments = ["run", *get_run_flags(dataset_root), "--freeze-backbone", "--out", tmp_path]
    processes = [start_cli(*arguments) for _ in range(2)]
    (first_stdout, first_stderr), (second_stdout, second_stderr) = (
        process.communicate() for process in processes
    )
    assert [process.returncode for process in processes] == [0, 0]
    assert first_stdout == second_stdout
    assert len(read_results(tmp_path)) == 3
    assert (first_stderr + second_stderr).count("source model, day, seed 0, small-cnn:   0%") == 2, (
        "the backbone and the head must each be trained once"
    )


def test_frozen_run_skips_decoding_when_features_are_cached(run_cli, dataset_root, empty_cache):
    flags = [
        "run",
        *get_run_flags(dataset_root),
        "--backbone",
        "mobilenetv3_small_100.lamb_in1k",
        "--freeze-backbone",
    ]
    assert "decoding" in run_cli(*flags)[2]
    file_sizes = [path.stat().st_size for path in (empty_cache / "images").glob("*.npy")]
    assert max(file_sizes) < 10**5, "only small-cnn, which is trained before freezing, caches decoded images"
    for validation_file in (empty_cache / "images").glob("*.json"):
        validation_file.unlink()
    exit_code, _, stderr = run_cli(*flags, "--out", "repeated")
    assert exit_code == 0
    assert "decoding" not in stderr
    assert "features" not in stderr


def test_cache_enforces_size_limit_and_preserves_user_files(run_cli, empty_cache, monkeypatch):
    def create_entry(category, name):
        path = cache.get_entry_path(category, compute_hash(name), ".npy")
        path.parent.mkdir(parents=True, exist_ok=True)
        cache.read_or_create(path, lambda path: path.write_bytes(bytes(1000)), Path.read_bytes)
        return path

    monkeypatch.setenv("COWA_CACHE_GB", "0.0000025")
    paths = [create_entry("source-models", "a"), create_entry("images", "b"), create_entry("images", "c")]
    assert [path.exists() for path in paths] == [True, False, True]
    user_file = empty_cache / "images/20240131120000123456.npy"
    user_file.write_text("user data")
    assert "in 1 files" in run_cli("cache")[1]
    assert "in 1 files" not in run_cli("cache", "clear")[1]
    assert [path.exists() for path in (*paths, user_file)] == [False, False, False, True]
