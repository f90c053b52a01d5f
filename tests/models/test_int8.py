"""Tests that int8 inference is accurate and deterministic, and that a model keeps its precision."""

import json
import shutil

import pytest
import torch
from support import CLASSES
from torch import nn

from cowa_plugin import Adapter, cache, load_model, save_model
from cowa_plugin.data.directories import read_directory
from cowa_plugin.data.subset import Subset
from cowa_plugin.engine import device
from cowa_plugin.engine.pipelines import CachedFeaturePipeline
from cowa_plugin.models.backbones import create_backbone
from cowa_plugin.models.classifier import create_source_classifier
from cowa_plugin.models.int8 import Int8Linear
from cowa_plugin.models.multiscale import create_multiscale_backbone

DINO = "vit_small_patch14_dinov2.lvd142m"

pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs an x86 CPU"
)


@pytest.fixture(autouse=True)
def disable_bfloat16(monkeypatch):
    monkeypatch.setattr(device, "has_bfloat16", lambda device: False)


@pytest.fixture(scope="module")
def int8_model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("int8")
    backbone = create_backbone(DINO, crop=42)
    backbone.allows_int8 = True
    save_model(create_source_classifier(backbone, len(CLASSES)), CLASSES, directory)
    return directory


def extract_features(backbone, domain):
    inputs = CachedFeaturePipeline(backbone, torch.device("cpu")).load_inputs(Subset.from_domain(domain))
    return torch.cat(list(inputs.iter_test_batches()))


def compute_relative_errors(actual, expected):
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


@torch.no_grad()
def test_int8_linear_is_accurate_when_token_magnitudes_differ():
    layer = nn.Linear(384, 96)
    tokens = (torch.randn(7, 384) + 1) * torch.logspace(-3, 3, 7)[:, None]
    assert compute_relative_errors(Int8Linear(layer)(tokens), layer(tokens)).max() < 0.02


@pytest.mark.parametrize("weights", [(1, 1), (-1, -1), (1, -1), (1, 0.01), (0, 0)])
@torch.no_grad()
def test_int8_linear_does_not_saturate_when_inputs_and_weights_are_maximal(weights):
    layer = nn.Linear(384, 96)
    layer.weight[:] = torch.tensor(weights).repeat(192)
    tokens = torch.ones(7, 384)
    tokens[1:, 0] = 0  # All other inputs get the highest level. The first token is constant.
    assert torch.allclose(Int8Linear(layer)(tokens), layer(tokens), rtol=0.01, atol=1e-3)


@pytest.mark.usefixtures("empty_cache")
def test_default_backbone_has_small_int8_error_on_photographs(real_data_root):
    domain = read_directory(real_data_root / "office31/webcam/images").select_samples([0, 300, 600])
    backbone = create_multiscale_backbone(DINO)
    features = extract_features(backbone, domain)
    backbone.allows_int8 = False
    errors = compute_relative_errors(features, extract_features(backbone, domain))
    assert 0.01 < errors.min() <= errors.max() < 0.1


@pytest.mark.usefixtures("empty_cache")
def test_int8_features_are_independent_of_other_images(int8_model_directory, dataset_root):
    backbone = load_model(int8_model_directory, only_to_predict=True)[0].backbone
    domain = read_directory(dataset_root / "night")
    expected = extract_features(backbone, domain)
    for indices in ([5], [20, 3, 5]):
        cache.evict_entries(0)
        assert torch.equal(extract_features(backbone, domain.select_samples(indices)), expected[indices])


def test_saved_model_uses_float32_when_format_has_no_int8(int8_model_directory, dataset_root, tmp_path):
    path = shutil.copytree(int8_model_directory, tmp_path / "old") / "model.json"
    description = json.loads(path.read_text()) | {"format_version": 3}
    del description["int8"]
    path.write_text(json.dumps(description))
    domain = read_directory(dataset_root / "night").select_samples([0, 1])
    int8_features, features = (
        extract_features(load_model(directory, only_to_predict=True)[0].backbone, domain)
        for directory in (int8_model_directory, path.parent)
    )
    assert compute_relative_errors(int8_features, features).min() > 0.01


@pytest.mark.parametrize(("preset", "allows_int8"), [("dino", True), ("paper", False)])
def test_adapted_model_keeps_precision_of_adaptation(
    int8_model_directory, dataset_root, tmp_path, preset, allows_int8
):
    target = dataset_root / "night"
    adapter = Adapter("source-only", preset=preset, device="cpu")
    adapter.fit(load_model(int8_model_directory)[0], target)
    save_model(adapter.model_, CLASSES, tmp_path / "adapted")
    model, _ = load_model(tmp_path / "adapted", only_to_predict=True)
    assert model.backbone.allows_int8 == allows_int8
    reloaded = Adapter("source-only", device="cpu").fit(model, target)
    assert torch.allclose(reloaded.after_.logits, adapter.after_.logits, atol=1e-3)
