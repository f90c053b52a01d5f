"""Small third-party classifiers, each built and saved with its original library.

This module does not import `cowa_plugin`, so a subprocess can use it to load an export without the package.
"""

import importlib.util
import sys
import warnings
from collections import OrderedDict
from pathlib import Path

import timm
import torch
import torchvision
from torch import nn

CLASS_COUNT = 4
IMAGE_SIZE = 32
IMAGES = torch.randn(6, 3, IMAGE_SIZE, IMAGE_SIZE, generator=torch.Generator().manual_seed(0))


def compute_logits(model, images):
    with torch.no_grad():
        output = model.eval()(images)
    return output[0] if isinstance(output, tuple) else getattr(output, "logits", output)


def calibrate_batch_norm(model, images=IMAGES):
    """Set the BatchNorm statistics from `images`, so that logits depend on the input. Return in eval mode."""
    for layer in model.modules():
        if hasattr(layer, "running_mean"):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(images)
    for layer in model.modules():
        if hasattr(layer, "running_mean"):
            layer.running_var *= 1.2  # A larger variance limits the amplification of rounding errors.
    return model.eval()


def apply_weight_norm(layer, **options):
    """Apply the deprecated `weight_norm` API, which SHOT and related projects use."""
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(layer, **options)


def build_sequential(**layers):
    return nn.Sequential(OrderedDict(layers))


def build_shufflenet(num_classes=CLASS_COUNT):
    model = torchvision.models.shufflenet_v2_x0_5()
    model.fc = nn.Sequential(nn.Dropout(), nn.Linear(1024, num_classes))
    return model


def build_tiny_resnet(num_classes=CLASS_COUNT, **options):
    return timm.create_model("test_resnet", num_classes=num_classes, **options)


def build_shot_model(num_classes=CLASS_COUNT):
    """Build a SHOT model: backbone F, bottleneck B and classifier C, named as in its checkpoint files."""
    backbone = build_tiny_resnet(0)
    bottleneck = build_sequential(bottleneck=nn.Linear(backbone.num_features, 16), bn=nn.BatchNorm1d(16))
    return build_sequential(
        F=backbone, B=bottleneck, C=build_sequential(fc=apply_weight_norm(nn.Linear(16, num_classes)))
    )


def save_shot_checkpoints(model, directory, suffix=""):
    directory.mkdir(exist_ok=True)
    for module_name, module in model.named_children():
        torch.save(module.state_dict(), directory / f"source_{module_name}{suffix}.pt")


def build_transformers_vit():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(
        **sizes, image_size=IMAGE_SIZE, patch_size=8, num_labels=CLASS_COUNT, initializer_range=0.3
    )
    return transformers.ViTForImageClassification(config), transformers.ViTImageProcessorPil(size=IMAGE_SIZE)


def build_transformers_resnet():
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=CLASS_COUNT
    )
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": IMAGE_SIZE}, crop_pct=0.82)
    return transformers.ResNetForImageClassification(config), processor


class CustomClassifier(nn.Module):
    """A model with one input channel, one logit, and an activation that its state dict cannot reveal."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 5, 4)
        self.hidden = nn.Linear(4, 8)
        self.out = nn.Linear(8, 1)

    def forward(self, images):
        pooled = self.conv(images).relu().mean((2, 3)).view(len(images), -1)
        return self.out(self.hidden(pooled).sin()).squeeze(1)


def _build_tllib_classifier(package):
    """Build the classifier of `package` (tllib or dalib), after stubbing the removed torchvision names."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    sys.modules["torchvision.models.utils"] = torch.hub
    torchvision.models.resnet.model_urls = {}
    backbone = importlib.import_module(f"{package}.vision.models").resnet18()
    return importlib.import_module(f"{package}.modules.classifier").Classifier(backbone, CLASS_COUNT)


def load_export(source_format, path):
    """Build the original model of `source_format`, and load the weights at `path` strictly."""
    path = Path(path)
    if source_format == "timm":
        return timm.create_model(f"local-dir:{path}", pretrained=True)
    if source_format == "transformers":
        from transformers import AutoModelForImageClassification

        model, loading_info = AutoModelForImageClassification.from_pretrained(path, output_loading_info=True)
        assert not any(loading_info.values())
        return model
    if source_format == "shot":
        model = build_shot_model()
        for module_name, module in model.named_children():
            module.load_state_dict(torch.load(path / f"source_{module_name}.pt"))
        return model
    model = build_shufflenet() if source_format == "torchvision" else _build_tllib_classifier(source_format)
    model.load_state_dict(torch.load(str(path)))
    return model
