"""Save and load a model as a directory with safetensors weights and a JSON description."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from cowa_plugin.data.domain import check_classes
from cowa_plugin.data.views import Preprocessing
from cowa_plugin.errors import CowaError, summarize_exception
from cowa_plugin.files import read_json, write_atomically, write_json
from cowa_plugin.models.backbone import EMBEDDINGS_BACKBONE, Backbone
from cowa_plugin.models.backbones import FUNCTION_PREFIX, create_backbone
from cowa_plugin.models.calibration import Calibration
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.dinov2 import try_create_dinov2
from cowa_plugin.models.functions import ModelBuilder, unwrap_compiled_modules, wrap_module
from cowa_plugin.models.hugging_face import TRANSFORMERS_PREFIX, create_transformers_backbone
from cowa_plugin.models.layers import build_classifier, list_layer_types, load_weights
from cowa_plugin.models.multiscale import enable_cubic_pooling, has_cubic_pooling
from cowa_plugin.models.origin import Origin, strip_key_prefix
from cowa_plugin.models.torchvision_nets import TORCHVISION_PREFIX, create_torchvision_backbone
from cowa_plugin.scoring.shift import DomainStatistics
from cowa_plugin.scoring.unknowns import DETECTORS

FORMAT_VERSION = 4
WEIGHTS_FILE = "weights.safetensors"
DESCRIPTION_FILE = "model.json"
_ORIGIN_PREFIX = "origin."  # The key prefix of `Origin.tensors` in the weights file.
_CALIBRATION_PREFIX = "calibration."
_CALIBRATION_KEYS = ("temperature", "posterior_factor", "is_adapted")
# Format version 1 omits all of these keys, version 2 the last four, and version 3 the last two.
_FORMAT_DEFAULTS: dict[str, Any] = {
    "bottleneck": ["linear", "batch_norm"],
    "head": ["normed_linear"],
    "cubic_pooling": False,
    "backbone_options": {},
    "origin": None,
    "int8": False,
    "calibration": None,
}


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file. Tensors are cloned, since the format rejects shared memory."""
    with write_atomically(path) as temporary_path:
        clones = {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()}
        temporary_path.write_bytes(save(clones, metadata))


def save_weights(model: nn.Module, path: Path, metadata: dict[str, str] | None = None) -> None:
    save_tensors(model.state_dict(), path, metadata)


def save_model(model: Classifier, classes: Sequence[str], folder: Path | str) -> None:
    """Write `weights.safetensors` and `model.json`, which `load_model` and every command read.

    Args:
        model: A model from `load_model`, adapted or not.
        classes: The class names, in the order of the logits.
        folder: The output directory. It is created if missing.

    Raises:
        CowaError: If the backbone has no name to rebuild it from.
    """
    if not model.backbone.name:
        raise CowaError("the model's backbone has no name to rebuild it from; save its state_dict instead")
    origin = dict(vars(model.origin)) if model.origin else {}
    origin_tensors = {_ORIGIN_PREFIX + key: tensor for key, tensor in origin.pop("tensors", {}).items()}
    description = {
        "format_version": FORMAT_VERSION,
        "backbone": model.backbone.name,
        "cubic_pooling": has_cubic_pooling(model.backbone),
        "bottleneck": list_layer_types(model.bottleneck),
        "head": list_layer_types(model.head),
        "classes": list(classes),
        "preprocessing": model.backbone.preprocessing.to_dict(),
        "detector": next(name for name, cls in DETECTORS.items() if type(model.detector) is cls),
        "backbone_options": model.backbone.options,
        "origin": origin or None,
        "int8": model.backbone.allows_int8,
        "calibration": {key: getattr(model.calibration, key) for key in _CALIBRATION_KEYS},
    }
    tensors = {_CALIBRATION_PREFIX + key: tensor for key, tensor in model.calibration.to_tensors().items()}
    save_tensors(model.state_dict() | origin_tensors | tensors, Path(folder, WEIGHTS_FILE))
    write_json(Path(folder, DESCRIPTION_FILE), description)


def has_saved_model(directory: Path) -> bool:
    return (directory / WEIGHTS_FILE).exists() and (directory / DESCRIPTION_FILE).exists()


def load_model(
    folder: Path | str, build: ModelBuilder | None = None, *, only_to_predict: bool = False
) -> tuple[Classifier, list[str]]:
    """Load a saved model, without network access.

    Args:
        folder: The directory with `model.json` and `weights.safetensors`.
        build: For a model built by `module:function`, that function. Code named in the files is never run.
        only_to_predict: Load DINOv2 as an inference-only network, which saves seconds by not importing timm.

    Returns:
        The model, on the CPU and in eval mode, and its class names.

    Raises:
        CowaError: If the files are missing, corrupt or inconsistent, or if `build` is required and missing.
    """
    directory = Path(folder)
    try:
        description = _FORMAT_DEFAULTS | read_json(directory / DESCRIPTION_FILE, FORMAT_VERSION)
        classes = description["classes"]
        check_classes(classes, DESCRIPTION_FILE)
        preprocessing = Preprocessing.from_dict(description["preprocessing"])
        tensors = load_file(directory / WEIGHTS_FILE)
        name, options = description["backbone"], description["backbone_options"]
        net_weights = strip_key_prefix("backbone.net.", tensors)
        if only_to_predict and (net := try_create_dinov2(name, options, preprocessing.sizes[0], net_weights)):
            backbone = Backbone(net, net.width, preprocessing, pretrained=True)
            backbone.name = name
        else:
            backbone = _build_backbone(name, options, preprocessing, build, net_weights)
        if description["cubic_pooling"]:
            enable_cubic_pooling(backbone)
        backbone.pretrained = True
        backbone.allows_int8 = description["int8"] is True
        backbone.preprocessing = preprocessing
        prefixes = _ORIGIN_PREFIX, _CALIBRATION_PREFIX
        weights = {key: tensor for key, tensor in tensors.items() if not key.startswith(prefixes)}
        model = build_classifier(backbone, description["bottleneck"], description["head"], weights)
        model.detector = DETECTORS[description["detector"]]()
        load_weights(model, weights)
        if description["calibration"]:
            model.calibration = _read_calibration(description["calibration"], tensors)
        if description["origin"]:
            model.origin = Origin(**description["origin"], tensors=strip_key_prefix(_ORIGIN_PREFIX, tensors))
        if len(classes) != model.num_classes:
            raise CowaError(
                f"{DESCRIPTION_FILE} lists {len(classes)} classes, but the head has {model.num_classes}"
            )
    except (LookupError, OSError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise CowaError(f"cannot load the model in {directory}: {summarize_exception(error)}") from error
    return model.eval(), classes


def _read_calibration(values: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Calibration:
    tensors = {key: tensor.clone() for key, tensor in strip_key_prefix(_CALIBRATION_PREFIX, tensors).items()}
    trained_keys = tensors.pop("trained_keys")
    statistics = DomainStatistics(**tensors) if tensors else None
    calibration = Calibration(**values, statistics=statistics, trained_keys=trained_keys)
    if not all(0 < value < math.inf for value in (calibration.temperature, calibration.posterior_factor)):
        raise CowaError(f"the calibration's values must be positive and finite, got {values}")
    return calibration


def _build_backbone(
    name: str,
    options: dict[str, Any],
    preprocessing: Preprocessing,
    build: ModelBuilder | None,
    keys: Iterable[str],
) -> Backbone:
    if name == EMBEDDINGS_BACKBONE:
        return Backbone.from_embedding_dim(options["width"])
    if name.startswith(TORCHVISION_PREFIX):
        return create_torchvision_backbone(
            name.removeprefix(TORCHVISION_PREFIX), preprocessing.crop, **options
        )
    if name.startswith(TRANSFORMERS_PREFIX):
        return create_transformers_backbone(options["config"], preprocessing)
    if not name.startswith(FUNCTION_PREFIX):
        return create_backbone(name, False, preprocessing.sizes[0], **options)
    function_name = name.removeprefix(FUNCTION_PREFIX)
    if not build:
        raise CowaError(
            f"it is built by {function_name}, which runs only if you specify it: "
            f"add `backbone={function_name}` to the command, or pass the function to load_model as `build`"
        )
    # Format version 3 kept the `torch.compile` wrappers of a module.
    module = build() if any("_orig_mod." in key for key in keys) else unwrap_compiled_modules(build())
    return wrap_module(module, function_name, preprocessing, options.get("width")).backbone
