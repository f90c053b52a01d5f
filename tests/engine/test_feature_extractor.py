"""Tests that frozen features are correct, computed once per image, and independent of the cache state."""

import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from support import CLASSES, TEACHER_NAME, read_csv, write_domain
from torch import nn
from torch.nn.utils import prune

from cowa_plugin import CowaError, cache, load_model, save_model
from cowa_plugin.data.decoding import load_decoded_images
from cowa_plugin.data.domain import Domain
from cowa_plugin.data.inputs import ImageBatchSource
from cowa_plugin.data.subset import Subset
from cowa_plugin.data.views import Preprocessing
from cowa_plugin.engine import feature_cache
from cowa_plugin.engine.feature_cache import FeatureCache
from cowa_plugin.engine.pipelines import CachedFeaturePipeline
from cowa_plugin.fingerprints import compute_hash
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.backbones import create_backbone
from cowa_plugin.models.classifier import create_source_classifier
from cowa_plugin.models.dinov2 import Dinov2
from cowa_plugin.models.inference import optimize_for_inference
from cowa_plugin.models.multiscale import add_scales
from cowa_plugin.models.wrapping import as_classifier

DINO = "vit_small_patch14_dinov2.lvd142m"
RESNET = "resnet18.tv_in1k"
CPU = torch.device("cpu")
CACHE_KEY = compute_hash("a backbone")
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
]

pytestmark = pytest.mark.usefixtures("empty_cache")


def make_images(count):
    noise = np.random.default_rng(0).integers(0, 256, (count, 6, 6, 3), np.uint8)
    return [Image.fromarray(pixels).resize((48, 48)) for pixels in noise]


def make_target(images):
    return Subset.from_domain(Domain(tuple(images), ("",) * len(images)))


def extract_features(pipeline, images):
    return torch.cat(list(pipeline.load_inputs(make_target(images)).iter_test_batches())).cpu()


@torch.no_grad()
def compute_reference_features(backbone, images):
    pixels = load_decoded_images(make_target(images).domain, backbone.preprocessing)
    inputs = ImageBatchSource(pixels, np.arange(len(images)), CPU, backbone.preprocessing, flip=False)
    return backbone.eval()(inputs.test_view(torch.arange(len(images))))


def create_pixel_backbone():
    return Backbone.around(nn.Flatten(), Preprocessing(2, 2), pretrained=True)


def create_frozen_pipeline(backbone, device="cpu"):
    return CachedFeaturePipeline(backbone, torch.device(device))


def parse_extraction_counts(stderr):
    """Return the total of each `features` progress bar in `stderr`."""
    return list(map(int, re.findall(r"features: +0%[^/]* 0/(\d+)", stderr)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backbone_name", [DINO, RESNET, TEACHER_NAME])
def test_extracted_features_match_backbone_output(backbone_name, device):
    backbone = create_backbone(backbone_name, crop=56)
    add_scales(backbone)
    images = make_images(5)
    expected = compute_reference_features(backbone, images)
    pipeline = create_frozen_pipeline(backbone, device)
    relative_errors = (extract_features(pipeline, images) - expected).norm(dim=1) / expected.norm(dim=1)
    assert relative_errors.max() < (0.05 if backbone.use_bfloat16 else 0.01)


@pytest.mark.parametrize("backbone_name", [DINO, RESNET, TEACHER_NAME])
@torch.no_grad()
def test_inference_backbone_matches_in_float32_and_preserves_original(backbone_name):
    backbone = create_backbone(backbone_name, crop=56)
    images = torch.randn(3, 3, 56, 56)
    expected = backbone(images)
    original_repr = repr(backbone)
    optimized = optimize_for_inference(backbone, CPU)
    assert (optimized(images) - expected).norm() < 1e-4 * expected.norm()
    assert isinstance(optimized.net, Dinov2) == (backbone_name == DINO)
    assert repr(backbone) == original_repr
    assert torch.equal(backbone(images), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backbone_name", [DINO, RESNET, TEACHER_NAME])
def test_features_are_independent_of_cache_contents(backbone_name, device):
    pipeline = create_frozen_pipeline(create_backbone(backbone_name, crop=112), device)
    images = make_images(12)
    expected = extract_features(pipeline, images)
    cache.evict_entries(0)
    extract_features(pipeline, images[7:8])
    extract_features(pipeline, images[:2:-2])
    assert torch.equal(extract_features(pipeline, images), expected)


def test_features_are_independent_of_thread_count_when_backbone_uses_hooks():
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 30 * 30, 9), nn.Linear(9, 2)
    )
    with torch.no_grad():
        prune.random_unstructured(net[0], "weight", 0.5)
    backbone = as_classifier(net, torch.rand(2, 3, 32, 32)).backbone  # A hook captures the features.
    backbone.preprocessing = Preprocessing(32, 32)
    images = make_images(300)
    expected = compute_reference_features(backbone, images)
    pipeline = create_frozen_pipeline(backbone)
    original_thread_count = torch.get_num_threads()
    feature_results = []
    try:
        for thread_count in (1, 4):
            cache.evict_entries(0)
            torch.set_num_threads(thread_count)
            feature_results.append(extract_features(pipeline, images))
            with ThreadPoolExecutor(1) as executor:
                assert torch.get_num_threads() == thread_count
                assert executor.submit(torch.get_num_threads).result() == thread_count
    finally:
        torch.set_num_threads(original_thread_count)
    assert torch.equal(*feature_results)
    assert torch.allclose(feature_results[0], expected, atol=0.03)


def test_extraction_skips_cached_and_duplicate_images(capsys):
    pipeline = create_frozen_pipeline(create_pixel_backbone())
    images = make_images(30)
    for image_subset in (images[:20], images[5:9], images[::-1], images + make_images(31)[-1:] * 3):
        assert torch.equal(
            extract_features(pipeline, image_subset),
            compute_reference_features(pipeline.backbone, image_subset),
        )
    assert parse_extraction_counts(capsys.readouterr().err) == [20, 10, 1]


def test_commands_extract_features_only_for_new_images(
    run_cli, run_adapt, dataset_root, tmp_path, empty_cache
):
    shutil.copytree(dataset_root / "night", tmp_path / "new")
    assert parse_extraction_counts(run_adapt("new", "--guide", TEACHER_NAME)[2]) == [24, 24]
    write_domain(tmp_path / "new/more", CLASSES[:2])
    assert parse_extraction_counts(run_adapt("new", "--guide", TEACHER_NAME, "--out", "grown")[2]) == [2, 2]
    exit_code, _, stderr = run_cli(
        "predict", "--model", "grown", "--images", "new/ant", "--device", "cpu", "--out", "a.csv"
    )
    assert exit_code == 0
    assert parse_extraction_counts(stderr) == []
    assert not (empty_cache / "images").exists()


def test_adapt_lists_corrupt_images_and_decodes_once_when_skipping_them(run_adapt, dataset_root, tmp_path):
    shutil.copytree(dataset_root / "night", tmp_path / "new")
    corrupt_paths = [tmp_path / "new" / name for name in ("ant/0.png", "bee/1.png", "dog/5.png")]
    for path, content in zip(corrupt_paths, (b"", b"", b"not an image"), strict=True):
        path.write_bytes(content)
    exit_code, _, stderr = run_adapt("new")
    assert exit_code == 1
    assert "3 of 24" in stderr
    assert not (tmp_path / "out").exists()
    assert all(str(path.relative_to(tmp_path)) in stderr for path in corrupt_paths)
    cache.evict_entries(0)
    exit_code, _, stderr = run_adapt("new", "--skip-broken")
    assert exit_code == 0
    assert parse_extraction_counts(stderr) == [23]
    assert "decoding" not in stderr
    assert len(read_csv(tmp_path / "out/predictions.csv")) == 21


def test_extraction_raises_and_caches_nothing_when_features_are_not_finite(empty_cache):
    backbone = Backbone(
        nn.Sequential(nn.Flatten(), nn.Linear(12, 3)), 3, Preprocessing(2, 2), pretrained=True
    )
    nn.init.constant_(backbone.net[1].bias, torch.nan)
    with pytest.raises(CowaError, match="NaN or infinite"):
        extract_features(create_frozen_pipeline(backbone), make_images(2))
    assert not (empty_cache / "features").exists()


def test_predict_loads_dinov2_without_timm_and_reuses_cached_features(run_cli, dataset_root, tmp_path):
    save_model(create_source_classifier(create_backbone(DINO, crop=28), 4), CLASSES, tmp_path / "model")
    flags = ["--images", str(dataset_root / "night"), "--device", "cpu", "--out"]
    assert run_cli("adapt", "--model", "model", "--epochs", 1, *flags, "out")[0] == 0
    script = (
        "import sys, cowa_plugin.cli as cli; cli.main(); print({'timm', 'torch._dynamo'} & set(sys.modules))"
    )
    for output_name, cache_name in (("cached.csv", "cache"), ("fresh.csv", "empty")):
        process = subprocess.run(
            [sys.executable, "-c", script, "predict", "--model", "out", *flags, output_name],
            env=os.environ | {"COWA_CACHE": cache_name},
            capture_output=True,
            text=True,
            check=True,
        )
        assert process.stdout.splitlines()[-1] == "set()"
        assert ("features" in process.stderr) == (cache_name == "empty")
        adapt_rows = read_csv(tmp_path / "out/predictions.csv")
        assert [list(row.values()) for row in read_csv(tmp_path / output_name)] == [
            list(row.values())[:3] for row in adapt_rows
        ]


def test_load_model_raises_when_dinov2_weights_mismatch(tmp_path):
    model = create_source_classifier(create_backbone(DINO, crop=28), 4)
    model.backbone.preprocessing = Preprocessing(64, 56)
    save_model(model, CLASSES, tmp_path)
    with pytest.raises(CowaError, match="cannot load the model"):
        load_model(tmp_path, only_to_predict=True)


def write_cache_entries(image_ids, feature_dim=4):
    with FeatureCache(CACHE_KEY).open_writer() as add_features:
        add_features(
            format_hashes(image_ids), np.array(image_ids, np.float32)[:, None].repeat(feature_dim, 1)
        )


def format_hashes(image_ids):
    return [f"{image_id:064x}" for image_id in image_ids]


def read_cached_ids(image_ids):
    """Return the cached subset of `image_ids`, after verifying each feature vector."""
    value_by_hash = {}
    FeatureCache(CACHE_KEY).read_features(
        format_hashes(image_ids),
        lambda hashes, cached_features: value_by_hash.update(
            zip(hashes, cached_features[:, -1], strict=True)
        ),
    )
    assert all(int(image_hash, 16) == value for image_hash, value in value_by_hash.items())
    return sorted(map(int, value_by_hash.values()))


def test_feature_cache_merges_writes_into_few_shards(empty_cache):
    write_cache_entries(range(200_000), feature_dim=16)
    for image_id in range(200_000, 200_020):
        write_cache_entries([image_id], feature_dim=16)
    assert read_cached_ids(range(200_030)) == list(range(200_020))
    assert len(list((empty_cache / "features").iterdir())) == 4


def test_feature_cache_keeps_all_entries_when_writers_are_concurrent():
    writers = [
        threading.Thread(target=write_cache_entries, args=(range(start, start + 10),))
        for start in range(0, 80, 10)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert read_cached_ids(range(80)) == list(range(80))


def test_feature_cache_discards_only_corrupt_shard(empty_cache, monkeypatch):
    monkeypatch.setattr(feature_cache, "SHARD_BYTES", 40_000)
    write_cache_entries(range(30), feature_dim=1000)
    shard = next((empty_cache / "features").iterdir())
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    assert len(read_cached_ids(range(30))) == 20
    assert not shard.exists()


def test_feature_cache_evicts_least_recently_used_shard(monkeypatch):
    monkeypatch.setattr(feature_cache, "SHARD_BYTES", 40_000)
    monkeypatch.setenv("COWA_CACHE_GB", "0.0001")
    write_cache_entries(range(20), feature_dim=1000)
    for shard in cache.list_shards("features", CACHE_KEY):
        os.utime(shard, (0, 0))
    read_cached_ids([0])
    write_cache_entries(range(20, 30), feature_dim=1000)
    assert read_cached_ids(range(30)) == [*range(10), *range(20, 30)]


def test_feature_cache_flushes_pending_entries_when_interrupted():
    with pytest.raises(KeyboardInterrupt), FeatureCache(CACHE_KEY).open_writer() as add_features:
        add_features(format_hashes([7]), np.full((1, 4), 7, np.float32))
        raise KeyboardInterrupt
    assert read_cached_ids(range(9)) == [7]
