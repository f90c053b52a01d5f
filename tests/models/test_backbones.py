"""Tests for creating and fine-tuning backbones."""

from dataclasses import replace

import pytest
import timm
import torch
from support import create_planner, skip_without_tllib

from cowa_plugin import Adapter, CowaError
from cowa_plugin.bench.run import Run
from cowa_plugin.models.backbones import TLLIB_ONLY, create_backbone, resolve_backbone_name


@pytest.mark.parametrize(
    ("name", "feature_dim", "pretrained"),
    [
        ("mobilenetv3_small_100.lamb_in1k", 1024, True),  # Its `num_features` is 576.
        ("vit_small_patch14_dinov2.lvd142m", 384, True),  # Trained at 518 pixels.
        ("swin_tiny_patch4_window7_224", 768, False),
        ("deit_tiny_distilled_patch16_224", 192, False),
        ("host:resnet18", 512, True),
        ("host:lenet", 500, False),
        ("host:dtn", 512, False),
    ],
)
def test_adaptation_updates_backbone_weights(
    dataset_root, tmp_path, monkeypatch, name, feature_dim, pretrained
):
    skip_without_tllib(name in TLLIB_ONLY)
    is_updated = []
    original_fit = Adapter.fit

    def record_parameter_updates(adapter, model, *arguments, **options):
        # Buffers are excluded: BatchNorm statistics change without an optimizer step.
        initial_weights = {key: value.detach().clone() for key, value in model.backbone.named_parameters()}
        original_fit(adapter, model, *arguments, **options)
        for key, value in adapter.model_.backbone.named_parameters():
            is_updated.append(not torch.equal(value.cpu(), initial_weights[key].cpu()))
        return adapter

    monkeypatch.setattr(Adapter, "fit", record_parameter_updates)
    options = {"backbones": [name], "scratch": not pretrained, "source_epochs": 1, "epochs": 1}
    planner = create_planner(dataset_root, tmp_path, "cowa-jmds", **options)
    source_model, task, seed = next(planner.iter_run_inputs())
    source_subset = task.source.select_samples(torch.arange(0, 40, 10))
    task = replace(task.subsample_target("subsampled", torch.arange(0, 24, 6)), source=source_subset)
    source_model = replace(source_model, source=source_subset)
    assert source_model.pipeline.backbone.out_features == feature_dim
    assert source_model.pipeline.backbone.preprocessing.crop == 224 or name in TLLIB_ONLY
    assert (
        Run(planner.context, planner.specs[1], source_model, task, seed)
        .get_or_compute_result()
        .backbone.startswith(name)
    )
    assert sum(is_updated) > len(is_updated) / 2, "adaptation must update most backbone parameters"


def test_backbone_uses_its_pretraining_normalization():
    assert create_backbone("vit_tiny_patch16_224", pretrained=False).preprocessing.mean == (0.5, 0.5, 0.5)
    assert create_backbone("resnet18", pretrained=False).preprocessing.std == (0.229, 0.224, 0.225)


def test_host_resnet_has_torchvision_v1_weights():
    images = torch.rand(2, 3, 64, 64)
    expected = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0).eval()(images)
    assert torch.allclose(create_backbone("host:resnet18").eval()(images), expected, atol=1e-4)


def test_backbone_name_is_expanded_with_default_weight_tag():
    assert resolve_backbone_name("resnet50") == "resnet50.a1_in1k"
    assert resolve_backbone_name("resnet50.tv_in1k") == "resnet50.tv_in1k"


@pytest.mark.parametrize(
    ("name", "expected_suggestion"), [("resnet5O", "resnet50"), ("resnet50.tv", "resnet50.tv_in1k")]
)
def test_backbone_name_error_suggests_close_matches(name, expected_suggestion):
    with pytest.raises(CowaError, match=f"did you mean .*{expected_suggestion}"):
        resolve_backbone_name(name)


def test_create_backbone_raises_when_pretrained_weights_are_missing():
    name = next(name for name in timm.list_models("resnet*") if not timm.is_model_pretrained(name))
    with pytest.raises(CowaError, match="use `scratch`"):
        create_backbone(name)


@pytest.mark.parametrize(
    ("name", "expected"), [("resnet18.tv_in1k", True), ("mobilenetv3_small_100.lamb_in1k", False)]
)
def test_backbone_supports_bfloat16_only_when_features_stay_accurate(name, expected):
    backbone = create_backbone(name).train()
    assert backbone.supports_bfloat16(torch.device("cpu")) == expected
    assert backbone.net.training
