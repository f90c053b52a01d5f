"""Tests of the presets, and of the multiscale features and PCA that they use."""

import shutil

import pytest
import torch
from support import CLASSES, get_run_flags, make_clusters, read_results, write_domain

from cowa_plugin import jmds, load_model, save_model
from cowa_plugin.config import get_field_names
from cowa_plugin.methods.spec import build_method_specs
from cowa_plugin.models.backbones import create_backbone
from cowa_plugin.models.classifier import create_source_classifier
from cowa_plugin.models.multiscale import add_scales
from cowa_plugin.presets import PRESETS
from cowa_plugin.scoring.pca import fit_pca


@pytest.mark.parametrize(
    "preset_name", [preset_name for preset_name in PRESETS if preset_name != "last-stage"]
)
def test_preset_has_valid_hyperparameters_and_improves_accuracy(run_cli, dataset_root, tmp_path, preset_name):
    recipe = PRESETS[preset_name].recipe
    for spec in build_method_specs(list(recipe), [recipe], []):
        assert set(recipe[spec.name]) <= set(get_field_names(spec.config))
    shutil.copytree(dataset_root / "day", tmp_path / "data/day")
    write_domain(tmp_path / "data/night", CLASSES, count=16, brightness=0.25)
    assert (
        run_cli("run", *get_run_flags("data"), "--preset", preset_name, "--method", "cowa", "--epochs", 25)[0]
        == 0
    )
    adapted_row, source_row = read_results(tmp_path / "runs")
    assert adapted_row["preset"] == preset_name
    assert float(adapted_row["accuracy"]) > 95 > float(source_row["accuracy"])


@pytest.mark.parametrize(
    ("backbone_name", "expected_sizes"),
    [
        ("resnet10t", [256, 320, 224]),
        ("vit_tiny_patch16_224", [224]),
        ("mobilenetv3_small_050", [224]),
    ],
)
def test_multiscale_backbone_averages_scales_and_round_trips(tmp_path, backbone_name, expected_sizes):
    backbone = create_backbone(backbone_name, pretrained=False)
    add_scales(backbone)
    model = create_source_classifier(backbone, 4).eval()
    images = torch.randn(2, *backbone.input_shape)
    forward_calls = []
    backbone.net.register_forward_hook(
        lambda _, inputs, output: forward_calls.append((inputs[0].shape[-1], output))
    )
    assert torch.allclose(
        backbone(images), sum(output for _, output in forward_calls) / len(forward_calls), atol=1e-6
    )
    assert [image_size for image_size, _ in forward_calls] == expected_sizes
    save_model(model, CLASSES, tmp_path)
    assert torch.equal(load_model(tmp_path)[0](images), model(images))
    forward_calls.clear()
    model.train()(images).sum().backward()
    assert len(forward_calls) == 1
    assert all(weight.grad.isfinite().all() for weight in backbone.parameters())


def test_jmds_uses_principal_components_when_features_are_high_dimensional():
    features, logits, labels = make_clusters((200, 200, 200), 3)
    generator = torch.Generator().manual_seed(1)
    high_dim_features = features @ torch.randn(32, 1000, generator=generator) + 0.3 * torch.randn(
        600, 1000, generator=generator
    )
    logits += 2 * torch.randn(600, 3, generator=generator)
    assert (
        (jmds(high_dim_features, logits)[0] == labels).float().mean()
        > 0.98
        > 0.95
        > (logits.argmax(1) == labels).float().mean()
    )
    normalized = torch.nn.functional.normalize(high_dim_features, dim=1)
    explained_sum_of_squares = fit_pca(high_dim_features, 32)(high_dim_features).square().sum().item()
    assert explained_sum_of_squares == pytest.approx(
        torch.linalg.svdvals(normalized - normalized.mean(0))[:32].square().sum().item(), rel=0.01
    )
