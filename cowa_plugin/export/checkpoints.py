"""Write a model in its original format: a state dict, SHOT's files, or a timm or transformers directory."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from cowa_plugin.data.views import Preprocessing
from cowa_plugin.errors import CowaError
from cowa_plugin.export.weights import build_from_original_weights, get_origin, to_original_weights
from cowa_plugin.files import write_json
from cowa_plugin.models import hugging_face
from cowa_plugin.models.backbones import get_timm_config
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.importers.checkpoints import StateDict
from cowa_plugin.models.importers.unpickling import load_checkpoint_data
from cowa_plugin.models.origin import attach_versions, strip_key_prefix
from cowa_plugin.models.store import save_tensors
from cowa_plugin.models.wrapping import as_classifier


def build_metadata(model: Classifier, classes: Sequence[str]) -> dict[str, str]:
    """Return the class names and the preprocessing as JSON strings, for safetensors or ONNX metadata."""
    metadata: dict[str, object] = {"classes": list(classes)}
    if not model.backbone.takes_embeddings:
        metadata["preprocessing"] = {
            name: value
            for name, value in vars(model.backbone.preprocessing).items()
            if name not in ("scales", "source", "full_decoding")
        }
    return {name: json.dumps(value) for name, value in metadata.items()}


def write_state_dict(model: Classifier, classes: Sequence[str], path: Path) -> nn.Module:
    """Write a `torch.save` or safetensors file, and return the model reloaded from it."""
    weights = to_original_weights(model)
    if path.suffix == ".safetensors":
        save_tensors(weights, path, {"format": "pt", **build_metadata(model, classes)})
        reloaded_weights = load_checkpoint_data(path)
    elif get_origin(model).form in ("parts", "files"):
        _save_torch_file(_split_into_parts(model, weights), path)
        reloaded_weights = _merge_parts(load_checkpoint_data(path))
    else:
        _save_torch_file(weights, path)
        reloaded_weights = load_checkpoint_data(path)
    return build_from_original_weights(model, reloaded_weights)


def write_directory(model: Classifier, classes: Sequence[str], directory: Path) -> nn.Module:
    """Write `model` in its original directory format, and return the model reloaded from it."""
    weights = to_original_weights(model)
    origin = get_origin(model)
    directory.mkdir()
    if origin.form == "files":
        for name, part in _split_into_parts(model, weights).items():
            _save_torch_file(part, directory / f"{name}.pt")
        parts = {file.stem: load_checkpoint_data(file) for file in directory.iterdir()}
        return build_from_original_weights(model, _merge_parts(parts))
    if origin.form not in ("timm", "transformers"):
        raise CowaError(
            "the model was imported from one file, so `out` must be FILE.pth, FILE.safetensors or FILE.onnx"
        )
    (prefix,) = origin.linears
    names = list(classes)[-len(weights[f"{prefix}weight"]) :]  # A single logit belongs to the second class.
    write_model = _write_timm if origin.form == "timm" else _write_transformers
    reloaded = write_model(model, names, weights, directory)
    return as_classifier(reloaded, torch.zeros(2, *model.backbone.input_shape))


def _save_torch_file(data: object, path: Path) -> None:
    with path.open("wb") as file:  # Given a path, torch reports a full disk as a RuntimeError.
        torch.save(data, file)


def _split_into_parts(model: Classifier, weights: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Split `weights` into one state dict per first key component."""
    versions = get_origin(model).versions
    parts = {}
    for part in dict.fromkeys(key.partition(".")[0] for key in weights):
        part_versions = {
            name.partition(".")[2]: version
            for name, version in versions.items()
            if name.partition(".")[0] == part
        }
        parts[part] = attach_versions(strip_key_prefix(f"{part}.", weights), part_versions)
    return parts


def _merge_parts(parts: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    state_dicts = {name: StateDict.from_mapping(part) for name, part in parts.items()}
    return StateDict.from_parts(state_dicts, "parts").weights


def _write_timm(
    model: Classifier, classes: list[str], weights: Mapping[str, Tensor], directory: Path
) -> nn.Module:
    import timm

    backbone = model.backbone
    preprocessing = backbone.preprocessing
    defaults = get_timm_config(backbone.name)
    channel_count = backbone.input_shape[0]
    crop_pct = preprocessing.crop / preprocessing.resize
    # timm resizes to `floor(crop / crop_pct)`, which a rounding error can make one pixel too small.
    if math.floor(preprocessing.crop / crop_pct) != preprocessing.resize:
        crop_pct = math.nextafter(crop_pct, 0)
    pretrained_cfg = {
        "input_size": backbone.input_shape,
        "interpolation": preprocessing.interpolation,
        "crop_pct": crop_pct,
        "crop_mode": "squash" if preprocessing.resize_mode == "squash" else "center",
        "mean": preprocessing.mean[:channel_count],
        "std": preprocessing.std[:channel_count],
        "num_classes": len(classes),
        **{name: getattr(defaults, name) for name in ("fixed_input_size", "first_conv", "classifier")},
    }
    is_resized = defaults.fixed_input_size and preprocessing.crop != defaults.input_size[-1]
    size_options = {"img_size": preprocessing.crop} if is_resized else {}
    config = {
        "architecture": backbone.name.partition(".")[0],
        "num_classes": len(classes),
        "label_names": classes,
        "model_args": size_options | backbone.options,
        "pretrained_cfg": pretrained_cfg,
    }
    write_json(directory / hugging_face.CONFIG_FILE, config)
    save_tensors(weights, directory / hugging_face.WEIGHT_FILES[0], {"format": "pt"})
    return timm.create_model(f"local-dir:{directory}", pretrained=True)


def _write_transformers(
    model: Classifier, classes: list[str], weights: Mapping[str, Tensor], directory: Path
) -> nn.Module:
    label_maps = {
        "id2label": dict(enumerate(classes)),
        "label2id": {name: index for index, name in enumerate(classes)},
    }
    original = hugging_face.create_transformers_model(model.backbone.options["config"] | label_maps)
    original.load_state_dict(weights)
    with hugging_face.use_transformers():
        original.save_pretrained(directory)
    processor = get_origin(model).preprocessor or _build_processor_config(model.backbone.preprocessing)
    write_json(directory / hugging_face.PREPROCESSOR_FILE, processor)
    return hugging_face.load_transformers_model(directory)


def _build_processor_config(preprocessing: Preprocessing) -> dict[str, Any]:
    """Express `preprocessing` as a `BitImageProcessor`, which has an option for each of its steps."""
    resize = preprocessing.resize
    is_squashed = preprocessing.resize_mode == "squash"
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"height": resize, "width": resize} if is_squashed else {"shortest_edge": resize},
        "crop_size": {"height": preprocessing.crop, "width": preprocessing.crop},
        "resample": Image.Resampling[preprocessing.interpolation.upper()].value,
        "do_convert_rgb": not preprocessing.grey,
        "image_mean": preprocessing.mean[0] if preprocessing.grey else preprocessing.mean,
        "image_std": preprocessing.std[0] if preprocessing.grey else preprocessing.std,
    }
