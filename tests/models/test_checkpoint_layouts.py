"""Tests of checkpoint serialization formats, duplicate modules, and options that select or define layers."""

import argparse
import os
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from originals import (
    IMAGES,
    build_sequential,
    build_shot_model,
    build_tiny_resnet,
    calibrate_batch_norm,
    compute_logits,
)
from safetensors.torch import save_file
from support import CLASSES, skip_without_tllib
from torch import nn

from cowa_plugin import CowaError, host, load_model, save_model
from cowa_plugin.export.weights import to_original_weights
from cowa_plugin.models.backbones import resolve_backbone_name
from cowa_plugin.models.importers.dispatch import describe_import, import_model

SAVE_OPTIONS = [
    {"_use_new_zipfile_serialization": is_zip, "pickle_protocol": protocol}
    for is_zip in (True, False)
    for protocol in (2, 4, 5)
]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def import_and_check_logits(original, model_path="model.pth", classes=CLASSES, **options):
    model = import_model(model_path, "test_resnet", classes, **options)[0]
    expected = compute_logits(original, IMAGES)
    assert expected.std(0).max() > 1e-3, "the logits must depend on the input"
    assert torch.allclose(compute_logits(model, IMAGES), expected, atol=1e-4)
    return model


@pytest.mark.parametrize("save_options", SAVE_OPTIONS, ids=str)
def test_import_reads_every_serialization_format(save_options):
    original = calibrate_batch_norm(build_tiny_resnet())
    entries = {"score": np.float32(0.5), "mean": np.full(3, 0.25), "std": np.full(3, 0.75), "seeds": {1, 2}}
    entries["args"] = argparse.Namespace(
        img_size=32, device=torch.device("cpu"), dtype=torch.half, out=Path()
    )
    torch.save({"model": original.state_dict(keep_vars=True), **entries}, "model.pth", **save_options)
    preprocessing = import_and_check_logits(original).backbone.preprocessing
    assert preprocessing.mean == (0.25,) * 3
    assert preprocessing.crop == 32


def test_import_reads_shot_files_in_non_zip_format():
    original = calibrate_batch_norm(build_shot_model())
    for name, module in original.named_children():
        torch.save(module.state_dict(), f"source_{name}.pt", _use_new_zipfile_serialization=False)
    import_and_check_logits(original, ".")


@pytest.mark.parametrize("save_options", SAVE_OPTIONS, ids=str)
def test_import_executes_nothing_in_any_serialization_format(save_options):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, ("created",)

    for value, expected_name in ((DirectoryCreator(), "mkdir"), (nn.Linear(2, 2), "Linear")):
        torch.save({"head": nn.Linear(2, 4).state_dict(), "other": value}, "model.pth", **save_options)
        with pytest.raises(CowaError, match=f"{expected_name}; nothing was run"):
            import_model("model.pth", classes=CLASSES)
    assert not Path("created").exists()


@pytest.mark.parametrize("name", ["weights.safetensors", "model.bin", "checkpoint", "source_F.pt"])
def test_import_detects_format_from_content(name):
    original = calibrate_batch_norm(build_tiny_resnet())
    for save in (torch.save, save_file):
        save(original.state_dict(), name)
        import_and_check_logits(original, name)


def test_import_ignores_compile_wrappers_inside_keys():
    original = calibrate_batch_norm(build_tiny_resnet())
    weights = {
        "module." + key.replace("layer1.", "layer1._orig_mod.").replace("fc.", "fc._orig_mod."): tensor
        for key, tensor in original.state_dict().items()
    }
    torch.save(weights, "model.pth")
    assert to_original_weights(import_and_check_logits(original)).keys() == original.state_dict().keys()


def build_partly_compiled_model():
    model = build_tiny_resnet()
    model.layer1 = torch.compile(model.layer1)
    return model


def test_builder_function_can_compile_a_submodule():
    original = calibrate_batch_norm(build_tiny_resnet())
    torch.save(original.state_dict(), "model.pth")
    save_model(*import_model("model.pth", f"{__name__}:build_partly_compiled_model", CLASSES), "saved")
    model = load_model("saved", build_partly_compiled_model)[0]
    assert torch.allclose(compute_logits(model, IMAGES), compute_logits(original, IMAGES), atol=1e-4)


@pytest.mark.parametrize("weights_key", ["", "featurizer.network", "network.0.network"])
def test_import_reads_domainbed_checkpoint_with_modules_registered_twice(weights_key):
    featurizer, classifier = build_sequential(network=build_tiny_resnet(0)), nn.Linear(96, 4)
    network = calibrate_batch_norm(nn.Sequential(featurizer, classifier))
    algorithm = build_sequential(featurizer=featurizer, classifier=classifier, network=network)
    weights = {key: tensor.clone() for key, tensor in algorithm.state_dict().items()}
    torch.save({"model_input_shape": (3, 32, 32), "model_dict": weights}, "model.pth")
    model = import_and_check_logits(network, weights_key=weights_key)
    assert str(model.backbone.preprocessing).startswith("both sides to 32 (bilinear), center crop 32")
    model.head.bias.data += 1
    model.backbone.net.conv1[0].weight.data *= 2
    algorithm.load_state_dict(to_original_weights(model))
    assert torch.allclose(compute_logits(network, IMAGES), compute_logits(model, IMAGES), atol=1e-4)


@pytest.mark.parametrize("weights_key", ["", "F2"])
def test_import_reads_tllib_mcd_checkpoint(weights_key):
    skip_without_tllib(False)
    head_class = host.load("alignment.mcd").ImageClassifierHead
    modules = {"G": build_tiny_resnet(0, global_pool="")}
    modules |= {name: head_class(96, 4, 16) for name in ("F1", "F2")}
    head = modules[weights_key or "F1"]
    # The head of TLlib 0.2 has no pooling layer.
    original = calibrate_batch_norm(
        nn.Sequential(modules["G"], nn.AdaptiveAvgPool2d(1), nn.Flatten(), head.head)
    )
    torch.save({name: module.state_dict() for name, module in modules.items()}, "model.pth")
    lines = describe_import(import_and_check_logits(original, weights_key=weights_key))
    assert ("assumption: of the state dicts F1, F2, F1 is used" in lines) is not bool(weights_key)


@pytest.mark.parametrize("is_nested", [False, True])
def test_weights_key_selects_one_of_several_heads(is_nested):
    model = build_sequential(trunk=build_tiny_resnet(0), first=nn.Linear(96, 4), second=nn.Linear(96, 4))
    original = calibrate_batch_norm(nn.Sequential(model.trunk, model.second))
    parts = {name: module.state_dict() for name, module in model.named_children()}
    torch.save(parts if is_nested else model.state_dict(), "model.pth")
    with pytest.raises(CowaError, match="with `weights_key`"):
        import_model("model.pth", "test_resnet", CLASSES)
    import_and_check_logits(original, weights_key="second")


class HistoryBuffer:
    """Pickles like mmengine's class, with NumPy arrays and references to its own methods."""

    def __init__(self):
        self.values, self.methods = np.ones(2), {"mean": HistoryBuffer.compute_mean}

    def compute_mean(self):
        return self.values.mean()


MMPRETRAIN_CONFIG = """
data_preprocessor = dict(mean=[51.0, 102.0, 153.0], std=[127.5, 127.5, 127.5], to_rgb=True)
test_dataloader = dict(dataset=dict(pipeline=[
    dict(type='LoadImageFromFile'), dict(type='ResizeEdge', scale=40, edge='short', interpolation='bicubic'),
    dict(type='CenterCrop', crop_size=32), dict(type='PackInputs')]))
"""


@pytest.mark.parametrize("protocol", [2, 4])
def test_import_reads_mmpretrain_checkpoint(monkeypatch, protocol):
    module_name = "mmengine.logging.history_buffer"
    for name in ("mmengine", "mmengine.logging", module_name):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(HistoryBuffer=HistoryBuffer))
    for definition in (HistoryBuffer, HistoryBuffer.compute_mean):
        monkeypatch.setattr(definition, "__module__", module_name)
    head = build_sequential(fc=nn.Linear(96, 4))
    original = calibrate_batch_norm(build_sequential(backbone=build_tiny_resnet(0), head=head))
    meta = {"dataset_meta": {"classes": CLASSES}, "cfg": MMPRETRAIN_CONFIG}
    checkpoint = {"meta": meta, "state_dict": original.state_dict(), "message_hub": {"loss": HistoryBuffer()}}
    torch.save(checkpoint, "model.pth", pickle_protocol=protocol)
    assert str(import_and_check_logits(original, classes=None).backbone.preprocessing) == (
        "the shorter side to 40 (bicubic), center crop 32, mean 0.2 0.4 0.6, std 0.5 0.5 0.5; "
        "from the checkpoint"
    )
    meta["cfg"] = MMPRETRAIN_CONFIG.replace("CenterCrop", "EfficientNetCenterCrop")
    torch.save(checkpoint, "model.pth")
    with pytest.raises(CowaError, match=r"meta\.cfg .*`input_size`"):
        import_model("model.pth", "test_resnet")
    import_and_check_logits(original, input_size=32, resize=36)


def test_activation_position_is_required_when_ambiguous_and_is_stored():
    original = build_tiny_resnet()
    original.fc = nn.Sequential(nn.Linear(96, 8), nn.Dropout(), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))
    torch.save(calibrate_batch_norm(original).state_dict(), "model.pth")
    with pytest.raises(CowaError, match="`activation=relu,none`"):
        import_model("model.pth", "test_resnet", CLASSES, activation="relu")
    save_model(import_and_check_logits(original, activation="none,relu"), CLASSES, "saved")
    _, layers_line, preprocessing_line = describe_import(load_model("saved")[0])
    assert "linear (fc.0), batch_norm (fc.2), relu, linear (fc.4)" in layers_line
    assert preprocessing_line == "assumption: preprocessing at import: assumed, as in timm"


@pytest.mark.parametrize("options", [{"weights_key": "ema"}, {"activation": "relu"}])
@pytest.mark.parametrize("model_path", ["model.pth", "saved", "originals:build_tiny_resnet"])
def test_import_rejects_option_that_matches_nothing(model_path, options):
    torch.save(build_tiny_resnet().state_dict(), "model.pth")
    save_model(*import_model("model.pth", "test_resnet", CLASSES), "saved")
    with pytest.raises(CowaError, match=f"`{next(iter(options))}.* (matches no|does not apply)"):
        import_model(model_path, "test_resnet", CLASSES, **options)


def test_import_names_concatenated_pooling():
    torch.save(build_tiny_resnet(global_pool="catavgmax").state_dict(), "model.pth")
    with pytest.raises(CowaError, match="concatenated pooling"):
        import_model("model.pth", "test_resnet", CLASSES)


def test_import_names_lora_adapter():
    save_file({"base_model.model.query.lora_A.weight": torch.ones(2, 8)}, "adapter_model.safetensors")
    Path("adapter_config.json").write_text('{"peft_type": "LORA"}')
    for model_path in (".", "adapter_model.safetensors"):
        with pytest.raises(CowaError, match=r"LoRA.*merge_and_unload"):
            import_model(model_path, classes=CLASSES)


def test_resolve_backbone_name_accepts_its_result_for_architecture_without_pretrained_weights():
    name = resolve_backbone_name("starnet_s050")
    assert resolve_backbone_name(name) == name
