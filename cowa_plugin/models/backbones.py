"""Build a backbone by name: a registered one, TLlib's (`host:resnet50`), or any timm model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from cowa_plugin import host, limits
from cowa_plugin.data.views import Preprocessing
from cowa_plugin.errors import CowaError, create_choice_error, summarize_exception
from cowa_plugin.host.loader import RESNETS
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.registry import Registry

BackboneFactory = Callable[[bool], Backbone]
BACKBONES: Registry[BackboneFactory] = Registry("backbone", "cowa_plugin.backbones")
TLLIB_ONLY = ("host:lenet", "host:dtn")
FUNCTION_PREFIX = "function:"
"""The name prefix of a backbone that a user-defined function builds."""
# Prefixes of `timm.create_model` arguments that define no layer. Some read files or download, so a
# checkpoint must not set them.
_IGNORED_OPTIONS = ("pretrained", "checkpoint", "cache_dir", "model_name", "num_classes", "device", "dtype")


def register_backbone(name: str) -> Callable[[BackboneFactory], BackboneFactory]:
    """Register a backbone factory.

    Args:
        name: The name that selects the backbone.

    Returns:
        A decorator for a function that takes `pretrained` and returns a `Backbone`.

    Raises:
        CowaError: From the decorator, if `name` is already registered.
    """
    return partial(BACKBONES.add_item, name)


def get_factory_module(name: str) -> str:
    """Return the name of the module that builds the backbone `name`."""
    if name.startswith(FUNCTION_PREFIX):
        module = name.removeprefix(FUNCTION_PREFIX).rpartition(":")[0]
        return Path(module).stem if module.endswith(".py") else module
    if name not in BACKBONES:
        return __name__
    return getattr(BACKBONES[name], "func", BACKBONES[name]).__module__


def resolve_backbone_name(name: str) -> str:
    """Return the canonical name, with timm's pretrained tag: `resnet50` gives `resnet50.a1_in1k`."""
    if name in BACKBONES:
        return BACKBONES.resolve_name(name)
    import timm

    name = timm.models.get_deprecated_models().get(name) or name
    pretrained_names = timm.list_pretrained()
    if name in pretrained_names or (name.endswith(".untrained") and timm.is_model(name)):
        return name
    if name not in timm.list_models():
        raise create_choice_error(
            "backbone", name, [*BACKBONES.list_names(), *timm.list_models(), *pretrained_names]
        )
    config = timm.get_pretrained_cfg(name)
    return f"{name}.{config.tag}" if config and config.tag else name


def create_backbone(
    name: str, pretrained: bool = True, crop: int = Preprocessing.crop, **options: Any
) -> Backbone:
    """Build the backbone `name`. A timm model gets `options`, and the input size `crop` if it supports it."""
    name = resolve_backbone_name(name)
    if name in BACKBONES:
        backbone = BACKBONES[name](pretrained)
    else:
        backbone = _create_timm_backbone(name, pretrained, crop, options)
    backbone.name = name
    return backbone


def get_timm_config(name: str) -> Any:
    import timm

    if name in BACKBONES:
        raise CowaError(f"unknown timm model {name!r}")
    return timm.get_pretrained_cfg(name)


def create_timm_model(name: str, pretrained: bool, **options: Any) -> nn.Module:
    import timm

    if pretrained and name not in timm.list_pretrained():
        raise CowaError(f"timm has no pretrained weights for {name!r}; use `scratch` for random weights")
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except OSError as error:
        raise CowaError(
            f"the weights of {name!r} could not be fetched: {summarize_exception(error)}"
        ) from error


def _create_timm_backbone(name: str, pretrained: bool, crop: int, options: dict[str, Any]) -> Backbone:
    config = get_timm_config(name)
    options = {key: value for key, value in options.items() if not key.startswith(_IGNORED_OPTIONS)}

    def build_backbone(crop: int, **size_options: int) -> Backbone:
        net = create_timm_model(name, pretrained, num_classes=0, **size_options | options)
        resize = min(crop * 8 // 7, limits.MAX_IMAGE_SIZE)
        is_grayscale = options.get("in_chans") == 1
        preprocessing = Preprocessing(resize, crop, tuple(config.mean), tuple(config.std), grey=is_grayscale)
        backbone = Backbone.around(net, preprocessing, pretrained)
        backbone.options = options
        return backbone

    native_size = config.input_size[-1]
    if not config.fixed_input_size or native_size == crop:
        return build_backbone(crop)
    try:
        return build_backbone(crop, img_size=crop)
    except AssertionError, RuntimeError, TypeError:  # The model supports only its native input size.
        return build_backbone(native_size)


@register_backbone("small-cnn")
def _create_small_cnn(pretrained: bool) -> Backbone:
    """Build a three-layer CNN for 14 x 14 images. It has no pretrained weights."""
    layers: list[nn.Module] = []
    for in_channels, out_channels, stride in ((3, 16, 1), (16, 32, 2), (32, 64, 2)):
        convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
    net = nn.Sequential(*layers, nn.Flatten())
    return Backbone.around(net, Preprocessing(16, 14, (0.5,) * 3, (0.5,) * 3), pretrained=False)


def _create_tllib_resnet(architecture: str, pretrained: bool) -> Backbone:
    """Build TLlib's ResNet with the weights that TLlib uses: torchvision's V1, `tv_in1k` in timm."""
    resnet = getattr(host.load("vision.models"), architecture)(pretrained=False)
    resnet.fc = nn.Identity()
    if pretrained:
        timm_resnet = create_timm_model(f"{architecture}.tv_in1k", pretrained, num_classes=0)
        resnet.load_state_dict(timm_resnet.state_dict())
    pooling = [nn.AdaptiveAvgPool2d(1), nn.Flatten()] if host.get_host_library() == "tllib" else []
    return Backbone.around(nn.Sequential(resnet, *pooling), Preprocessing(), pretrained)


def _create_tllib_digit_net(architecture: str, crop: int, pretrained: bool) -> Backbone:
    """Build one of TLlib's networks for digits. They have no pretrained weights."""
    host.require_tllib(f"the backbone host:{architecture}")
    net = getattr(host.load("vision.models"), architecture)()
    if net[0].in_channels == 1:
        net = nn.Sequential(nn.AvgPool3d((3, 1, 1)), net)  # Averages the RGB channels.
    return Backbone.around(net, Preprocessing(crop * 8 // 7, crop, (0.5,) * 3, (0.5,) * 3), pretrained=False)


for _architecture in RESNETS:
    BACKBONES.add_item(f"host:{_architecture}", partial(_create_tllib_resnet, _architecture))
BACKBONES.add_item("host:lenet", partial(_create_tllib_digit_net, "lenet", 28))
BACKBONES.add_item("host:dtn", partial(_create_tllib_digit_net, "dtn", 32))
