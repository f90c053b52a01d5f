"""Tests that commands neither reuse stale state nor lose finished work when files or defaults change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import has_equal_weights, make_clusters, make_linear_head, make_result, read_csv

from cowa_plugin import Adapter, CowaError, limits, load_model
from cowa_plugin.commands.adapt import AdaptCommand
from cowa_plugin.data.decoding import find_corrupt_images
from cowa_plugin.data.directories import read_directory
from cowa_plugin.data.subset import Subset
from cowa_plugin.engine.pipelines import CachedFeaturePipeline, ImagePipeline
from cowa_plugin.records.results import ResultStore

CPU = torch.device("cpu")
FEATURES = make_clusters((20, 20, 20), 3)[0]


@pytest.fixture
def target_directory(dataset_root, tmp_path):
    return shutil.copytree(dataset_root / "night", tmp_path / "night")


def fit_adapter(checkpoint, features=FEATURES, offset=4.5, seed=0, monitor=None):
    adapter = Adapter("shot", epochs=2, seed=seed)
    return adapter.fit(make_linear_head(3, offset), features, checkpoint=checkpoint, monitor=monitor).model_


@pytest.mark.parametrize("changes", [{"features": FEATURES + 0.1}, {"offset": 1.0}, {"seed": 1}])
def test_fit_restarts_when_checkpoint_has_other_inputs(tmp_path, changes):
    checkpoint = tmp_path / "checkpoint.pt"
    fit_adapter(str(checkpoint))
    previous_content = checkpoint.read_bytes()
    assert has_equal_weights(fit_adapter(checkpoint, **changes), fit_adapter(None, **changes))
    assert (tmp_path / "checkpoint.pt.previous").read_bytes() == previous_content


@pytest.mark.parametrize(("has_fingerprint", "expected_epochs"), [(True, []), (False, [0, 1])])
def test_fit_reuses_finished_checkpoint_only_with_fingerprint(tmp_path, has_fingerprint, expected_epochs):
    checkpoint = tmp_path / "checkpoint.pt"
    fit_adapter(checkpoint)
    if not has_fingerprint:
        state = torch.load(checkpoint) | {"format_version": 2}
        del state["fingerprint"]
        torch.save(state, checkpoint)
    epochs = []
    fit_adapter(checkpoint, monitor=lambda method: epochs.append(method.epoch) or {})
    assert epochs == expected_epochs


@pytest.mark.parametrize("is_frozen", [True, False])
def test_image_changed_after_hashing_is_not_cached(model_directory, target_directory, empty_cache, is_frozen):
    backbone = load_model(model_directory)[0].backbone
    pipeline = CachedFeaturePipeline(backbone, CPU) if is_frozen else ImagePipeline(backbone, False, CPU)
    domain = read_directory(target_directory).select_samples([0, 23])
    original_content = domain.images[0].read_bytes()
    shutil.copy(domain.images[1], domain.images[0])
    with pytest.raises(CowaError, match="changed during the run"):
        pipeline.fill_cache(domain)
    assert list(find_corrupt_images(domain)) == [0]
    domain.images[0].write_bytes(original_content)
    assert not find_corrupt_images(domain)
    first, second = pipeline.load_inputs(Subset.from_domain(domain)).test_view(torch.arange(2))
    assert not torch.equal(first, second)


def test_adapt_finishes_when_image_is_deleted_during_training(run_adapt, target_directory, monkeypatch):
    save_results = AdaptCommand._save_results

    def delete_images_and_save(*arguments):
        shutil.rmtree(target_directory / "ant")
        save_results(*arguments)

    monkeypatch.setattr(AdaptCommand, "_save_results", delete_images_and_save)
    assert run_adapt(target_directory)[0] == 0
    assert len(read_csv(Path("out/predictions.csv"))) == 24


def test_adapt_finishes_when_cache_is_not_writable(run_adapt, target_directory, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("COWA_CACHE", str(tmp_path / "file/cache"))
    exit_code, _, stderr = run_adapt(target_directory)
    assert exit_code == 0
    assert stderr.count("COWA_CACHE") == 1


def test_edited_results_csv_is_backed_up(tmp_path):
    store = ResultStore(tmp_path)
    for seed in range(2):
        store.add_result(make_result("cowa", seed, 90.0))
    assert not list(tmp_path.glob("results-*"))
    edited_content = store.csv_path.read_bytes().replace(b"cowa", b"cowa (checked)")
    store.csv_path.write_bytes(edited_content)
    store.write_csv()
    assert [path.read_bytes() for path in tmp_path.glob("results-backup-*.csv")] == [edited_content]


@pytest.mark.parametrize("format_version", [2, 3])
def test_finished_job_is_accepted_when_defaults_change(run_adapt, target_directory, format_version):
    flags = [target_directory, "--method", "nrc"]
    run_adapt(*flags)
    job = json.loads(Path("out/job.json").read_text())
    job["work"] |= {"lr": 0.123, "removed_field": 4.0}
    if format_version == 2:
        job["format_version"] = 2
        del job["defaults"]
    Path("out/job.json").write_text(json.dumps(job))
    Path("out/predictions.csv").unlink()
    assert "with lr=0.123" in run_adapt(*flags)[1]
    assert Path("out/predictions.csv").exists()
    assert run_adapt(*flags, "--set", "removed_field=4", "lr=0.123")[0] == 0
    assert "differs in its lr" in run_adapt(*flags, "--set", "lr=0.5")[2]


def test_finished_job_is_rejected_when_override_is_omitted(run_adapt, target_directory):
    assert run_adapt(target_directory, "--method", "nrc", "--set", "lr=0.123")[0] == 0
    assert "differs in its lr" in run_adapt(target_directory, "--method", "nrc")[2]


def write_embeddings(feature_dim=32, **arrays):
    np.savez("head.npz", weight=np.eye(3, feature_dim), bias=np.zeros(3), classes=["a", "b", "c"])
    np.savez("target.npz", features=np.pad(FEATURES, [(0, 0), (0, feature_dim - 32)]), **arrays)
    return ["--model", "head.npz", "--images", "target.npz"]


def test_identifiers_and_unicode_spaces_are_written_unchanged(run_cli):
    identifiers = [f"s3://bucket/./{index:02}\u202fPM/" for index in range(60)]
    flags = write_embeddings(paths=identifiers)
    Path("10\u202fAM.csv").write_text(f"path,label\n{identifiers[0]},c", encoding="utf-8")
    assert run_cli("adapt", *flags, "--labels", "10\u202fAM.csv", "--epochs", 1, "--out", "out")[0] == 0
    rows = read_csv(Path("out/predictions.csv"))
    assert [row["path"] for row in rows] == identifiers
    assert rows[0]["label"] == "c"
    assert sorted(np.load("out/outputs.npz")["paths"]) == identifiers
    assert {row["path"] for row in read_csv(Path("out/questions.csv"))} < set(identifiers)
    assert r"\u002710\u202fAM.csv" in Path("out/questions.html").read_text(), "the JSON of a quoted argument"


def test_adapt_rejects_wide_embeddings_that_predict_accepts(run_cli):
    flags = write_embeddings(limits.MAX_FEATURE_DIM + 1)
    assert "more than 16,384 dimensions" in run_cli("adapt", *flags, "--out", "out")[2]
    assert run_cli("predict", *flags, "--out", "labels.csv")[0] == 0


def test_fit_rejects_too_many_samples_times_classes():
    with pytest.raises(CowaError, match="20,000 samples times 20,000 classes"):
        Adapter().fit(torch.nn.Linear(2, 20_000), torch.zeros(20_000, 2))
