"""Optimize a frozen backbone for inference. Except in int8, its features change only by rounding errors."""

from copy import copy
from functools import cache
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.copying import copy_with_shared_weights
from cowa_plugin.models.dinov2 import try_create_dinov2

# In the classes of these modules, each listed convolution's output goes only to its BatchNorm.
_RESNET_MODULES = ("timm.models.resnet", "torchvision.models.resnet")
_CONV_BN_PAIRS = (("conv1", "bn1"), ("conv2", "bn2"), ("conv3", "bn3"), ("downsample.0", "downsample.1"))


def optimize_for_inference(backbone: Backbone, device: torch.device) -> Backbone:
    """Return a faster copy of `backbone`, which is on `device`. The copy cannot be trained or saved."""
    optimized = copy_with_shared_weights(backbone).eval()
    if not optimized.allows_fast_path:
        return optimized
    image_size = optimized.preprocessing.sizes[0]
    dinov2 = try_create_dinov2(optimized.name, optimized.options, image_size, optimized.net.state_dict())
    optimized.net = dinov2 or optimized.net
    if dinov2 and uses_int8(backbone, device):
        dinov2.quantize_layers()
    for block in list(optimized.modules()):
        if type(block).__module__ in _RESNET_MODULES:
            _fuse_batch_norms(block)
    if _has_onednn(device):
        for layer in optimized.modules():
            if _can_pack_weight(layer):
                _pack_weight(layer)
    return optimized


def uses_int8(backbone: Backbone, device: torch.device) -> bool:
    """Return whether the frozen pass runs in int8. Native bfloat16 is more accurate, and takes precedence."""
    return backbone.allows_int8 and not backbone.use_bfloat16 and _has_onednn(device)


def is_resnet(net: nn.Module) -> bool:
    """Return whether `net` is an unmodified timm or torchvision ResNet, whose layer order is known."""
    return type(net).__module__ in _RESNET_MODULES and _is_unmodified(net)


def _fuse_batch_norms(block: nn.Module) -> None:
    layers = dict(block.named_modules())
    for conv_name, norm_name in _CONV_BN_PAIRS:
        conv, norm = layers.get(conv_name), layers.get(norm_name)
        if type(conv) is not nn.Conv2d or type(norm) is not nn.BatchNorm2d:
            continue
        if norm.running_mean is not None and _is_unmodified(conv) and _is_unmodified(norm):
            block.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm))
            block.set_submodule(norm_name, nn.Identity())


def _is_unmodified(layer: nn.Module) -> bool:
    """Return whether `layer` has no hook or patched `forward`. Pruning recomputes weights in a hook."""
    return not (layer._forward_pre_hooks or layer._forward_hooks or "forward" in vars(layer))


def _has_onednn(device: torch.device) -> bool:
    is_x86 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and torch.backends.mkldnn.is_available()


def _can_pack_weight(layer: nn.Module) -> TypeGuard[nn.Linear | nn.Conv2d]:
    if type(layer) is nn.Conv2d:
        return layer.padding_mode == "zeros" and not isinstance(layer.padding, str) and _is_unmodified(layer)
    return type(layer) is nn.Linear and _is_unmodified(layer)


def _pack_weight(layer: nn.Linear | nn.Conv2d) -> None:
    """Cast the weight and reorder it for oneDNN once. PyTorch repeats both in every call."""
    ops = torch.ops.mkldnn
    original = copy(layer)  # A closure over `layer` itself would create a reference cycle.
    conv_args = (
        (layer.padding, layer.stride, layer.dilation, layer.groups) if type(layer) is nn.Conv2d else ()
    )
    kernel = ops._convolution_pointwise.default if conv_args else ops._linear_pointwise.default

    @cache  # The optimal layout depends on the input shape.
    def get_packed_parameters(shape: torch.Size, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        weight = original.weight.to(dtype)
        bias = None if original.bias is None else original.bias.to(dtype)
        if conv_args:
            return ops._reorder_convolution_weight(weight, *conv_args, shape), bias
        return ops._reorder_linear_weight(weight, shape[:-1].numel()), bias

    def forward(input: Tensor) -> Tensor:
        if input.ndim < original.weight.ndim or input.is_nested or not input.numel():
            return original(input)
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else original.weight.dtype
        return kernel(input.to(dtype), *get_packed_parameters(input.shape, dtype), *conv_args, "none", [], "")

    vars(layer)["forward"] = forward  # Copies of the layer share this function and its packed weights.
