"""Wrap any module that ends in a Linear layer as a `Classifier`."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cowa_plugin.data.views import Preprocessing
from cowa_plugin.errors import CowaError, summarize_exception
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.copying import copy_module
from cowa_plugin.models.layers import ensure_trainable_layer
from cowa_plugin.models.origin import Origin, decode_linear, get_module_versions


class Tap(nn.Module):
    """Runs `model`, and returns the input of its submodule `name`."""

    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model = model
        self.name = name

    def forward(self, inputs: Tensor) -> Tensor:
        layer_inputs: list[Tensor] = []
        layer = self.model.get_submodule(self.name)
        with layer.register_forward_pre_hook(lambda _, args: layer_inputs.append(args[0])):
            self.model(inputs.contiguous())
        return layer_inputs[-1]


@torch.no_grad()
def as_classifier(model: nn.Module, batch: Tensor) -> Classifier:
    """Wrap `model`, modifying it in place. A forward pass on `batch` identifies its head."""
    if isinstance(model, Classifier):
        return model
    model = (model.module if isinstance(model, nn.DataParallel) else model).float().eval()
    linear_calls: list[tuple[str, nn.Linear, Tensor]] = []

    def record_call(name: str, layer: nn.Linear, args: object, output: Tensor) -> None:
        linear_calls.append((name, layer, output.clone()))

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(record_call, name)))
        try:
            result: Any = model(batch)
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise CowaError(
                f"the model fails on a batch of shape {tuple(batch.shape)}: {summarize_exception(error)}"
            ) from error
    result = list(result.values()) if isinstance(result, dict) else result
    outputs = result if isinstance(result, tuple | list) else [result]
    for name, layer, logits in reversed(linear_calls):
        if logits.ndim == 2 and any(_is_derived_from_logits(output, logits) for output in outputs):
            classifier = _split_classifier(model, name, layer)
            classifier.backbone.allows_fast_path = _supports_channels_last(model, batch)
            return classifier
    raise CowaError("the model must return the logits of a Linear layer, or their softmax, as N x classes")


def has_image_preprocessing(model: nn.Module) -> bool:
    return isinstance(model, Classifier) and bool(model.backbone.name) and not model.backbone.takes_embeddings


def _supports_channels_last(model: nn.Module, batch: Tensor) -> bool:
    """Return whether `model` runs in channels-last format. Flattening with `view`, for one, does not."""
    model_copy = copy_module(model)
    for weight in model_copy.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.to(memory_format=torch.channels_last)
    try:
        model_copy(batch)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # `model` has already run on `batch`, so the memory format is the cause.
        return False
    return True


def _is_derived_from_logits(output: object, logits: Tensor) -> bool:
    """Return whether `output` equals `logits` or their sigmoid, softmax or log-softmax."""
    if not isinstance(output, Tensor) or output.shape not in (logits.shape, logits.squeeze(1).shape):
        return False
    scores = [logits.sigmoid()] if logits.shape[1] == 1 else [logits.softmax(1), logits.log_softmax(1)]
    output = output.reshape(logits.shape)
    return any(torch.allclose(output, expected, atol=1e-6) for expected in (logits, *scores))


def _split_classifier(model: nn.Module, name: str, layer: nn.Linear) -> Classifier:
    """Return a classifier whose head is a copy of `layer`, the submodule `name` of `model`."""
    head = nn.Linear(
        layer.in_features, max(2, layer.out_features), layer.bias is not None, layer.weight.device
    )
    parameters = decode_linear({key: getattr(layer, key) for key in head.state_dict()})
    head.load_state_dict(dict(zip(head.state_dict(), parameters, strict=False)))
    head.requires_grad_(any(weight.requires_grad for weight in layer.parameters()))
    net = Tap(model, name) if name else nn.Identity()
    layer.requires_grad_(False)
    backbone = Backbone(net, layer.in_features, Preprocessing(), pretrained=True)
    classifier = Classifier(backbone, nn.Sequential(), head, head.out_features)
    # A module can register its head under several names.
    prefixes = tuple(
        f"{key}.".lstrip(".")
        for key, module in model.named_modules(remove_duplicate=False)
        if module is layer
    )
    state_dict = model.state_dict()
    head_tensors = {
        key: tensor.cpu().clone() for key, tensor in state_dict.items() if key.startswith(prefixes)
    }
    keys = {key: f"backbone.net.model.{key}" for key in state_dict if key not in head_tensors}
    linears = dict.fromkeys(prefixes, "head")
    classifier.origin = Origin("state_dict", keys, linears, head_tensors, versions=get_module_versions(model))
    return ensure_trainable_layer(classifier)
