"""Collect the values that a checkpoint stores beside its weights: arguments, classes and preprocessing."""

import ast
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from cowa_plugin.errors import CowaError
from cowa_plugin.models.importers.preprocessing import STORED_KEYS, UnusableValue

_ARGUMENT_KEYS = ("args", "hyper_parameters", "hparams", "config", "cfg")
_CONFIG_KEYS = (*_ARGUMENT_KEYS, "data_config", "pretrained_cfg", "preprocessing", "normalization", "meta")
_CLASS_KEYS = ("label_names", "id2label", "idx_to_class", "class_to_idx", "class_names", "classes", "CLASSES")
_PREPROCESSING_KEYS = {key for keys in STORED_KEYS.values() for key in keys}
_EXPORT_KEY_MAP = {"crop": "crop_size", "resize": "resize_size", "resize_mode": "crop_mode"}
_MAX_NESTING_DEPTH = 4


def collect_metadata(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the top-level entries of `data`, its training arguments, and nested preprocessing and classes.

    `data` must not contain the weights. A preprocessing value is an `UnusableValue` if it is stored with
    different values, or outside any configuration.
    """
    metadata = dict(data)
    for key in _ARGUMENT_KEYS:
        if isinstance(arguments := _unwrap_value(data.get(key)), Mapping):
            metadata |= {name: _unwrap_value(value) for name, value in arguments.items()}
    entries: dict[str, dict[str, Any]] = {}
    for key_path, value in _iter_entries(data):
        key = key_path[-1]
        is_config = len(key_path) == 1 or key_path[0] in _CONFIG_KEYS
        if isinstance(value, Tensor) and key in _PREPROCESSING_KEYS:
            value = value.flatten().tolist() if value.ndim else value.item()
        if key in _CLASS_KEYS and is_config:
            metadata.setdefault(key, value)
        elif key in _PREPROCESSING_KEYS and value not in (None, ""):
            location = ".".join(key_path)
            if is_config:
                entries.setdefault(key, {})[location] = value
            elif isinstance(value, list) and len(value) == 3:
                entries.setdefault(key, {})[location] = UnusableValue(f"{value} at {location}")
    for key, values in entries.items():
        metadata[key], *other_values = values.values()
        if any(value != metadata[key] for value in other_values):
            metadata[key] = UnusableValue(
                " and ".join(f"{value} at {path}" for path, value in values.items())
            )
    if isinstance(meta := data.get("meta"), Mapping) and (text := meta.get("cfg") or meta.get("config")):
        metadata |= _parse_mmpretrain_config(text) if isinstance(text, str) else {}
    return metadata


def _unwrap_value(value: Any) -> Any:
    """Return the content of an OmegaConf node, and a tuple as a list."""
    if isinstance(value, Mapping):
        value = value.get("_content", value.get("_val", value))
    if isinstance(value, list | tuple):
        return [
            element.get("_val", element) if isinstance(element, Mapping) else element for element in value
        ]
    return value


def _iter_entries(data: Mapping[Any, Any], key_path: tuple[str, ...] = ()) -> Iterator[tuple[Any, Any]]:
    for key, stored_value in data.items():
        value = _unwrap_value(stored_value)
        yield (*key_path, str(key)), value
        if isinstance(value, Mapping) and len(key_path) < _MAX_NESTING_DEPTH:
            yield from _iter_entries(value, (*key_path, str(key)))


def _evaluate_literal(node: ast.expr) -> Any:
    """Return the value of a literal that may contain `dict(...)` calls. Other expressions give `None`."""
    match node:
        case ast.Call(func=ast.Name(id="dict"), keywords=keywords):
            return {keyword.arg: _evaluate_literal(keyword.value) for keyword in keywords}
        case ast.List(elts=elements) | ast.Tuple(elts=elements):
            return list(map(_evaluate_literal, elements))
        case ast.Constant(value=value):
            return value
    return None


def _parse_mmpretrain_config(text: str) -> dict[str, Any]:
    """Return the test preprocessing in the Python source of an mmpretrain configuration, which is not run."""
    values: dict[str, Any] = dict.fromkeys(("crop_size", "resize_size"), UnusableValue("unknown in meta.cfg"))
    try:
        statements = [node for node in ast.parse(text).body if isinstance(node, ast.Assign)]
        config = {ast.unparse(node.targets[0]): _evaluate_literal(node.value) for node in statements}
        normalization = config.get("data_preprocessor") or config["img_norm_cfg"]
        values |= {name: [value / 255 for value in normalization[name]] for name in ("mean", "std")}
        dataset = config.get("test_dataloader", {}).get("dataset", {})
        pipeline = dataset.get("pipeline") or config.get("test_pipeline", [])
        steps = [step for step in pipeline if step["type"] not in ("LoadImageFromFile", "PackInputs")]
    except AttributeError, LookupError, SyntaxError, TypeError:
        return values | dict.fromkeys(("mean", "std"), values["crop_size"])
    if not (normalization.get("to_rgb") or normalization.get("bgr_to_rgb")):
        raise CowaError("meta.cfg specifies BGR input, which is not supported")
    match steps:
        case [{"type": "ResizeEdge", "scale": resize} as step, {"type": "CenterCrop", "crop_size": crop}]:
            values |= {"resize_size": resize, "crop_size": crop, "crop_mode": step.get("edge", "short")}
        case [{"type": "Resize", "scale": size} as step]:
            values |= {"resize_size": size, "crop_size": size, "crop_mode": "squash"}
        case _:
            return values
    return values | {"interpolation": step.get("interpolation", "bilinear")}


def read_export_metadata(path: Path) -> dict[str, Any]:
    """Read the classes and preprocessing that `cowa export` writes, under a training script's key names."""
    with safe_open(path, "pt") as file:
        stored = file.metadata() or {}
    metadata = {}
    for key, text in stored.items():
        try:
            metadata[key] = json.loads(text)
        except ValueError:
            metadata[key] = text
    if not isinstance(preprocessing := metadata.get("preprocessing"), dict) or "crop" not in preprocessing:
        return collect_metadata(metadata)  # Another program wrote the file.
    values = {_EXPORT_KEY_MAP.get(key, str(key)): value for key, value in preprocessing.items()}
    return values | {"classes": metadata.get("classes"), "transform_input": False}


def find_class_names(metadata: Mapping[str, Any]) -> list[str] | None:
    """Return the class names in `metadata`, stored as a list or as a mapping to or from indices."""
    for key in _CLASS_KEYS:
        names = metadata.get(key)
        if isinstance(names, Mapping):
            pairs = (pair[::-1] if key == "class_to_idx" else pair for pair in names.items())
            names_by_index = {str(index): name for index, name in pairs}
            names = [names_by_index.get(str(index)) for index in range(len(names))]
        if (
            isinstance(names, list | tuple)
            and len(names) > 1
            and all(isinstance(name, str) for name in names)
        ):
            return list(names)
    return None
