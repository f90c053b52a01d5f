"""Models built by a user-defined function, which is imported only when the user names it."""

import re
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cowa_plugin.data.views import Preprocessing
from cowa_plugin.errors import CowaError, summarize_exception
from cowa_plugin.models.backbones import BACKBONES, FUNCTION_PREFIX
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.hugging_face import read_transformers_preprocessing
from cowa_plugin.models.importers.checkpoints import Checkpoint, select_key_prefix
from cowa_plugin.models.importers.preprocessing import (
    PreprocessingOverrides,
    parse_preprocessing,
    to_overrides,
)
from cowa_plugin.models.importers.probing import measure_transform
from cowa_plugin.models.layers import load_weights
from cowa_plugin.models.origin import strip_key_prefix
from cowa_plugin.models.wrapping import as_classifier

ModelBuilder = Callable[[], nn.Module]
_LIBRARY_PREFIXES = ("host:", "torchvision:", "hf-hub:", "hf_hub:", "local-dir:")


def is_builder_reference(name: str) -> bool:
    """Return whether `name` is `package.module:function` or `directory/file.py:function`."""
    is_reserved = name.startswith(_LIBRARY_PREFIXES) or name in BACKBONES
    return bool(re.fullmatch(r"(.+\.py|[\w.]+):[A-Za-z_]\w*", name)) and not is_reserved


def build_module(name: str) -> nn.Module:
    """Import and call `module:function`. The import path includes the working directory."""
    module_name, _, function_name = name.rpartition(":")
    directory = Path.cwd()
    if module_name.endswith(".py"):
        directory = Path(module_name).parent.resolve()
        module_name = Path(module_name).stem
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
    try:
        model = getattr(import_module(module_name), function_name)()
    except Exception as error:  # User code can raise any exception.
        raise CowaError(f"{name} failed: {type(error).__name__}: {summarize_exception(error)}") from error
    if not isinstance(model, nn.Module):
        raise CowaError(f"{name} must return a torch.nn.Module, got {type(model).__name__}")
    return model.module if isinstance(model, nn.DataParallel) else model


def get_model_builder(backbone_name: str) -> ModelBuilder | None:
    """Return the `build` argument of `load_model`. It runs code, so a file must not supply the name."""
    if not backbone_name.startswith(FUNCTION_PREFIX):
        return None
    return partial(build_module, backbone_name.removeprefix(FUNCTION_PREFIX))


def find_module_preprocessing(module: nn.Module, overridden: Collection[str]) -> list[PreprocessingOverrides]:
    """Return the preprocessing of the first open_clip, timm or transformers model in `module`.

    If `overridden` includes `mean` and `std`, an image processor that cannot be used is not an error.
    """
    for submodule in module.modules():
        if isinstance(config := getattr(submodule, "preprocess_cfg", None), dict):
            return [_measure_open_clip_transform(config)]
        if isinstance(config := getattr(submodule, "pretrained_cfg", None), dict):
            return [parse_preprocessing(config, "from the model's data configuration", overridden)]
        config = getattr(submodule, "config", None)
        if location := getattr(config, "name_or_path", None):
            try:
                return read_transformers_preprocessing(location, {}, has_grayscale_input(module), ())[0]
            except CowaError:
                if not {"mean", "std"} <= set(overridden):
                    raise
        if image_size := getattr(config, "image_size", None):
            return [parse_preprocessing({"image_size": image_size}, "from the model's configuration")]
    return []


def _measure_open_clip_transform(config: dict[str, Any]) -> PreprocessingOverrides:
    from open_clip.transform import PreprocessCfg, image_transform_v2

    declared = Preprocessing(
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        interpolation="bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        round_margin=True,
    )
    transform = image_transform_v2(PreprocessCfg(**config), is_train=False)
    measured = measure_transform(transform, "open_clip's transform", declared)
    return PreprocessingOverrides(to_overrides(measured, "open_clip").values, "from open_clip's transform")


@torch.no_grad()
def find_input_normalization(module: nn.Module, preprocessing: Preprocessing) -> list[PreprocessingOverrides]:
    """Return mean 0 and std 1 if `module` has a `mean` and `std`, and rescales its input itself."""
    names = [
        name for layer in module.modules() for name in (*vars(layer), *layer._buffers, *layer._parameters)
    ]
    convolutions = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]
    if not (
        convolutions
        and all(
            any(re.fullmatch(f"(?!running)(.*_)?{key}", name) for name in names) for key in ("mean", "std")
        )
    ):
        return []
    images = torch.ones(2, convolutions[0].in_channels, preprocessing.crop, preprocessing.crop)
    inputs: list[Tensor] = []
    with ExitStack() as hooks, suppress(AssertionError, RuntimeError, TypeError, ValueError):
        for layer in convolutions:
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0])))
        module.cpu().float().eval()(images)  # `wrap_module` reports a failure.
    if not inputs or abs(inputs[0].max() - 1) < 1e-3:
        return []
    return [
        PreprocessingOverrides({"mean": [0], "std": [1]}, "assumed, since the model normalizes its input")
    ]


def has_grayscale_input(module: nn.Module) -> bool:
    return next((layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)), 3) == 1


def wrap_module(
    module: nn.Module, function_name: str, preprocessing: Preprocessing, embedding_dim: int | None
) -> Classifier:
    """Wrap `module` as a classifier of images, or of embeddings if `embedding_dim` is set."""
    image_shape = (1 if preprocessing.grey else 3, preprocessing.crop, preprocessing.crop)
    shape = (embedding_dim,) if embedding_dim else image_shape
    model = as_classifier(module.cpu(), torch.rand(2, *shape, generator=torch.Generator().manual_seed(0)))
    model.backbone.name = FUNCTION_PREFIX + function_name
    model.backbone.preprocessing = preprocessing
    model.backbone.options = {"width": embedding_dim} if embedding_dim else {}
    return model.eval()


def unwrap_compiled_modules(module: nn.Module) -> nn.Module:
    """Remove the `torch.compile` wrappers from `module`, since checkpoints are read without `_orig_mod`."""
    module = getattr(module, "_orig_mod", module)
    for name, child in module.named_children():
        if (unwrapped := unwrap_compiled_modules(child)) is not child:
            module.add_module(name, unwrapped)
    return module


def load_checkpoint_weights(module: nn.Module, location: object, checkpoint: Checkpoint) -> str:
    """Load the weights of `module` from `checkpoint`, and return their key prefix in it.

    `location` identifies the checkpoint in errors.
    """
    module_keys = list(module.state_dict())
    first_key = next(iter(module_keys), "")
    required_keys = [key for key in module_keys if not key.endswith("num_batches_tracked")]
    weights = checkpoint.candidate_state_dicts[-1].weights  # The simplest interpretation.
    prefixes = [key.removesuffix(first_key) for key in weights if f".{key}".endswith(f".{first_key}")]
    prefixes = [prefix for prefix in prefixes if all(prefix + key in weights for key in required_keys)]
    prefix = select_key_prefix(location, prefixes or [""], checkpoint.prefix_key)
    try:
        load_weights(module, strip_key_prefix(prefix, weights))
    except RuntimeError as error:
        details = " ".join(str(error).split())[:300]
        raise CowaError(f"{location} does not match the model: {details}") from None
    return prefix
