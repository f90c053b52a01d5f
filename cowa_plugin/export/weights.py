"""Convert an adapted model's weights to the keys and shapes of its original architecture."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cowa_plugin.errors import CowaError
from cowa_plugin.models.backbones import BACKBONES, create_timm_model, get_timm_config
from cowa_plugin.models.classifier import MASKED_LOGIT, Classifier
from cowa_plugin.models.copying import copy_module
from cowa_plugin.models.origin import (
    LinearParameters,
    Origin,
    attach_versions,
    decode_linear,
    encode_linear,
    get_module_versions,
    strip_key_prefix,
)
from cowa_plugin.models.wrapping import as_classifier

LOGIT_TOLERANCE = 1e-4


def get_origin(model: Classifier) -> Origin:
    """Return `model.origin`, or, for a model trained on a timm backbone, a mapping to timm's classifier."""
    if model.origin:
        return model.origin
    backbone = model.backbone
    is_affine = all(isinstance(layer, nn.Linear | nn.BatchNorm1d) for layer in model.bottleneck.children())
    is_standard_timm = backbone.name and backbone.name not in BACKBONES and not backbone.preprocessing.scales
    head_name = get_timm_config(backbone.name).classifier if is_standard_timm else None
    if not (isinstance(head_name, str) and is_affine and isinstance(model.head, nn.Linear)):
        raise CowaError("no other library has this model's architecture; export it to FILE.onnx")
    with torch.device("meta"):
        original = create_timm_model(backbone.name, False, num_classes=model.num_classes, **backbone.options)
    head_tensors = strip_key_prefix(f"{head_name}.", original.state_dict())
    return Origin(
        form="timm",
        keys={key: f"backbone.net.{key}" for key in backbone.net.state_dict()},
        linears={f"{head_name}.": "head"},
        tensors={f"{head_name}.{key}": torch.zeros(tensor.shape) for key, tensor in head_tensors.items()},
        versions=get_module_versions(original),
    )


@torch.no_grad()
def to_original_weights(model: Classifier) -> dict[str, Tensor]:
    """Return a state dict for the original model, with inserted layers and calibration in its head."""
    origin = get_origin(model)
    state_dict = model.state_dict()
    linears = _fold_into_head(model)
    weights = origin.tensors | {
        key: state_dict[model_key].cpu().contiguous() for key, model_key in origin.keys.items()
    }
    for prefix, name in origin.linears.items():
        tensors = encode_linear(strip_key_prefix(prefix, origin.tensors), *linears[name])
        weights |= {prefix + key: tensor for key, tensor in tensors.items()}
    return attach_versions(weights, origin.versions)


def _fold_into_head(model: Classifier) -> dict[str, LinearParameters]:
    """Return the head's Linear layers by name, with inserted layers, temperature and class mask folded in."""
    linears: dict[str, LinearParameters] = {
        name: (layer.weight.cpu().clone(), None if layer.bias is None else layer.bias.cpu().clone())
        for name, layer in model.head.named_modules(prefix="head")
        if isinstance(layer, nn.Linear)
    }
    first_name, last_name = next(iter(linears)), next(reversed(linears))
    inserted_layers = list(model.bottleneck.children())[get_origin(model).depth :]
    if inserted_layers:
        weight, bias = linears[first_name]
        # The inserted layers are affine, so their outputs for zero and the unit vectors determine them.
        affine = copy_module(nn.Sequential(*inserted_layers)).cpu().double().eval()
        input_dim = inserted_layers[0].get_parameter("weight").shape[-1]
        shift = affine(torch.zeros(1, input_dim, dtype=torch.float64))[0]
        matrix = (affine(torch.eye(input_dim, dtype=torch.float64)) - shift).T
        bias = None if bias is None else (weight.double() @ shift + bias).float()
        linears[first_name] = (weight.double() @ matrix).float(), bias
    (weight, bias), temperature = linears[last_name], model.calibration.temperature
    linears[last_name] = weight / temperature, None if bias is None else bias / temperature
    is_masked = ~model.kept.cpu()
    if is_masked.any():
        weight, bias = linears[last_name]
        bias = torch.zeros(len(weight)) if bias is None else bias
        linears[last_name] = (
            weight.masked_fill(is_masked[:, None], 0),
            bias.masked_fill(is_masked, MASKED_LOGIT),
        )
    return linears


@torch.no_grad()
def build_from_original_weights(model: Classifier, weights: Mapping[str, Tensor]) -> Classifier:
    """Return a classifier equivalent to the original architecture of `model` with `weights` loaded."""
    origin = get_origin(model)
    bottleneck = nn.Sequential(*list(model.bottleneck.children())[: origin.depth])
    rebuilt = copy_module(Classifier(model.backbone, bottleneck, model.head, model.num_classes))
    rebuilt.load_state_dict({model_key: weights[key] for key, model_key in origin.keys.items()}, strict=False)
    for prefix, name in origin.linears.items():
        weight, bias = decode_linear(strip_key_prefix(prefix, weights))
        layer = nn.Linear(weight.shape[1], len(weight), bias is not None)
        layer.load_state_dict({"weight": weight} if bias is None else {"weight": weight, "bias": bias})
        rebuilt.set_submodule(name, layer)
    return rebuilt.eval()


@torch.no_grad()
def to_original_module(model: Classifier, original: nn.Module, batch: Tensor) -> nn.Module:
    """Return a copy of `original` with the weights of `model`, after comparing their logits on `batch`."""
    module = copy_module(original).float().eval()
    unwrapped = module.module if isinstance(module, nn.DataParallel) else module
    unwrapped.load_state_dict(to_original_weights(model))
    check_logits(as_classifier(copy_module(module), batch)(batch), model(batch))
    return module


def create_example_batch(model: Classifier, batch_size: int) -> Tensor:
    """Return deterministic inputs for verifying an export: random embeddings or smooth random images."""
    shape = model.backbone.input_shape
    generator = torch.Generator().manual_seed(0)
    if model.backbone.takes_embeddings:
        return nn.functional.normalize(torch.randn(batch_size, *shape, generator=generator))
    channel_count = shape[0]
    noise = torch.rand(batch_size, channel_count, 5, 5, generator=generator)
    images = nn.functional.interpolate(noise, shape[1:], mode="bilinear")
    mean = torch.tensor(model.backbone.preprocessing.mean)[:channel_count, None, None]
    std = torch.tensor(model.backbone.preprocessing.std)[:channel_count, None, None]
    return (images - mean) / std


def check_logits(exported: Tensor, expected: Tensor) -> float:
    """Return the maximum absolute error of `exported`, or raise if it exceeds the rounding tolerance."""
    if exported.shape != expected.shape:
        raise CowaError(
            f"the export's logits have shape {tuple(exported.shape)}, expected {tuple(expected.shape)}, "
            "so it was discarded"
        )
    is_unmasked = (expected > MASKED_LOGIT) | (expected == expected.amax(1, keepdim=True))
    is_masked_top = exported.masked_fill(is_unmasked, -torch.inf).amax(1) >= exported.amax(1)
    if expected.shape[1] == 2:  # A single-logit head preserves only the difference of the two logits.
        exported, expected = exported.log_softmax(1), expected.log_softmax(1)
    max_error = (exported - expected)[is_unmasked].abs().max().item()
    is_close = max_error <= LOGIT_TOLERANCE * max(1, expected[is_unmasked].abs().max().item())
    if is_masked_top.any() or not (is_close and (exported[~is_unmasked] < MASKED_LOGIT / 2).all()):
        raise CowaError(
            f"the export's logits differ from the model's by {max_error:.2g}, so it was discarded"
        )
    return max_error
