"""Tests that commands preserve users' files and regenerate their own missing output files."""

import shutil

import pytest
from support import flatten_domain, get_run_flags, read_csv, read_results, read_scores


def run_train(run_cli, dataset_root, output_directory):
    return run_cli(
        "train",
        "--images",
        dataset_root / "day",
        "--backbone",
        "small-cnn",
        "--epochs",
        1,
        "--out",
        output_directory,
    )


@pytest.mark.parametrize("by_eviction", [False, True])
def test_cache_does_not_delete_user_images(
    run_cli, run_adapt, dataset_root, empty_cache, monkeypatch, by_eviction
):
    (empty_cache / "images").mkdir(parents=True)
    user_images = [empty_cache / "images" / f"20240131120000123456{suffix}" for suffix in (".jpg", ".npy")]
    for image in user_images:
        image.write_text("a photo")
    monkeypatch.setenv("COWA_CACHE_GB", "0")
    assert (run_adapt(dataset_root / "night") if by_eviction else run_cli("cache", "clear"))[0] == 0
    assert [image.read_text() for image in user_images] == ["a photo"] * 2


@pytest.mark.parametrize("text", ["epoch,loss\n1,0.5\n", ""])
def test_run_does_not_overwrite_user_results_file(run_cli, dataset_root, tmp_path, text):
    (tmp_path / "runs/tensorboard").mkdir(parents=True)
    (tmp_path / "results.csv").write_text(text)
    assert "would be overwritten" in run_cli("run", *get_run_flags(dataset_root), "--out", ".")[2]
    assert (tmp_path / "results.csv").read_text() == text


@pytest.mark.parametrize("text", ['{"queue": "gpu"}', '{"format_version": 1, "queue": "gpu"}', "queue: gpu"])
def test_train_does_not_overwrite_user_job_file(run_cli, dataset_root, tmp_path, text):
    (tmp_path / "user").mkdir()
    (tmp_path / "user/job.json").write_text(text)
    assert "choose a new or empty --out" in run_train(run_cli, dataset_root, "user")[2]
    assert (tmp_path / "user/job.json").read_text() == text


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[::-1]]
)
def test_cache_is_rebuilt_when_entries_are_corrupt(
    run_cli, dataset_root, tmp_path, empty_cache, corrupt_bytes
):
    flags = [
        "run",
        *get_run_flags(dataset_root),
        "--source-epochs",
        3,
        "--freeze-backbone",
        "--method",
        "shot",
        "--skip-broken",
    ]
    run_cli(*flags)
    for category in ("images", "features", "source-models"):
        for entry in (empty_cache / category).iterdir():
            entry.write_bytes(corrupt_bytes(entry.read_bytes()))
    assert run_cli(*flags, "--out", "repeated")[0] == 0
    assert read_scores(tmp_path / "repeated") == read_scores(tmp_path / "runs")


@pytest.mark.parametrize("name", ["predictions.csv", "model/weights.safetensors", "model/model.json"])
def test_adapt_restores_deleted_file(run_adapt, dataset_root, tmp_path, name):
    run_adapt(dataset_root / "night")
    expected_bytes = (tmp_path / "out" / name).read_bytes()
    (tmp_path / "out" / name).unlink()
    assert run_adapt(dataset_root / "night")[0] == 0
    assert (tmp_path / "out" / name).read_bytes() == expected_bytes


def test_train_restores_deleted_weights(run_cli, dataset_root, tmp_path):
    run_train(run_cli, dataset_root, "model")
    weights_path = tmp_path / "model/weights.safetensors"
    expected_bytes = weights_path.read_bytes()
    weights_path.unlink()
    run_train(run_cli, dataset_root, "model")
    assert weights_path.read_bytes() == expected_bytes


@pytest.mark.parametrize("name", ["predictions.csv", "outputs.npz", "model/weights.safetensors"])
def test_run_restores_deleted_file_and_keeps_result_row(run_cli, dataset_root, tmp_path, name):
    shutil.copytree(dataset_root / "day", tmp_path / "data/day")
    flatten_domain(dataset_root / "night", tmp_path / "data/night")
    flags = ["run", *get_run_flags("data"), "--method", "source-only", "--save-models"]
    run_cli(*flags)
    rows = read_results(tmp_path / "runs")
    deleted_path = tmp_path / "runs/runs" / rows[0]["run"] / name
    deleted_path.unlink()
    assert run_cli(*flags)[0] == 0
    assert deleted_path.exists()
    assert read_results(tmp_path / "runs") == rows


@pytest.mark.parametrize("preset", ["frozen", "paper"])
def test_adapt_gives_same_weights_for_class_directories_and_flat_copy(
    run_adapt, dataset_root, tmp_path, preset
):
    flatten_domain(dataset_root / "night", tmp_path / "flat")
    for images, output_directory in ((dataset_root / "night", "a"), ("flat", "b")):
        run_adapt(
            images, "--method", "cowa", "--preset", preset, "--set", "batch_size=8", "--out", output_directory
        )
    assert (
        len(
            {
                (tmp_path / output_directory / "model/weights.safetensors").read_bytes()
                for output_directory in "ab"
            }
        )
        == 1
    )
    assert len(read_csv(tmp_path / "b/predictions.csv")) == 24
