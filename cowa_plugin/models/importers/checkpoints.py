"""Read the state dicts and metadata in a third-party checkpoint."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from cowa_plugin.errors import CowaError
from cowa_plugin.models.importers.metadata import collect_metadata, read_export_metadata
from cowa_plugin.models.importers.preprocessing import (
    STORED_KEYS,
    PreprocessingOverrides,
    UnusableValue,
    parse_preprocessing,
)
from cowa_plugin.models.importers.unpickling import is_safetensors_file, load_checkpoint_data

# As in timm's loader, averaged weights take precedence only under the first two keys. F1 is the first of the
# two heads of TLlib's MCD.
_PREFERRED_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict", "F1")
_SHOT_FILE_PATTERN = re.compile(r"(source|target|ckpt)_([FBC])(_.*)?\.pt")
# DataParallel adds `module` to keys, and torch.compile adds `_orig_mod` for each compiled submodule.
_WRAPPER_PATTERN = re.compile(r"^((module|_orig_mod)(\.|$))+|\._orig_mod(?=\.|$)")
_WEIGHT_KEY_PATTERN = re.compile(r"(^|\.)(weight|weight_v|original1)$")
_AVERAGED_PATTERN = re.compile(r"(^|[._])(ema|swa|avg|averaged|momentum|teacher|k)([._]|$)", re.IGNORECASE)
_MAX_NESTING_DEPTH = 3


@dataclass(frozen=True)
class StateDict:
    """A state dict's tensors, module versions and storage format."""

    weights: dict[str, Tensor]
    versions: dict[str, int] = field(default_factory=dict)
    """The version of each module, including those without weights. Empty if the file has no `_metadata`."""
    file_format: str = "state_dict"
    """`parts` or `files` if the first component of each key names a separate state dict or file."""

    @classmethod
    def from_mapping(cls, mapping: Mapping[Any, Any]) -> StateDict:
        weights = {
            _WRAPPER_PATTERN.sub("", str(key)): value
            for key, value in mapping.items()
            if isinstance(value, Tensor)
        }
        weights.pop("n_averaged", None)  # The counter of torch's `AveragedModel` wrapper.
        metadata = getattr(mapping, "_metadata", {})
        versions = {
            _WRAPPER_PATTERN.sub("", name): entry.get("version", 1) for name, entry in metadata.items()
        }
        return cls(weights, versions)

    @classmethod
    def from_parts(cls, parts: Mapping[str, StateDict], file_format: str) -> StateDict:
        """Merge `parts`, prefixing each key with the name of its part."""
        weights, versions = {}, {}
        for name, part in parts.items():
            for key, tensor in part.weights.items():
                weights[f"{name}.{key}"] = tensor
            for key, version in part.versions.items():
                versions[f"{name}.{key}".rstrip(".")] = version
        return cls(weights, versions, file_format)


@dataclass(frozen=True)
class Checkpoint:
    candidate_state_dicts: list[StateDict]
    """Interpretations of the file as one model, the most complete first."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """The training script's arguments or hyperparameters, and the file's other entries."""
    assumptions: Sequence[str] = ()
    """The state dicts that were selected without `weights_key`."""
    prefix_key: str = ""
    """The part of `weights_key` that names no state dict, and so must be a key prefix."""

    def read_preprocessing(self, source: str, overridden: Collection[str]) -> PreprocessingOverrides:
        """Apply `parse_preprocessing` to `metadata`, using the weights to interpret ambiguous entries."""
        metadata = dict(self.metadata)
        tensors = self.candidate_state_dicts[0].weights.values()
        input_size = metadata.get("input_size")
        if any(tensor.ndim == 2 and tensor.shape[1] == input_size for tensor in tensors):
            has_other_size = any(metadata.get(key) for key in STORED_KEYS["crop"] if key != "input_size")
            unusable = UnusableValue(f"{input_size}, the input dimension of a Linear layer")
            metadata["input_size"] = None if has_other_size else unusable
        if any(isinstance(metadata.get(key), list) for key in STORED_KEYS["resize"]):
            metadata.setdefault("crop_mode", metadata.get("resize_mode", "squash"))  # As `Resize((N, N))`.
        is_grayscale = next((tensor.shape[1] for tensor in tensors if tensor.ndim == 4), 3) == 1
        for key in (*STORED_KEYS["mean"], *STORED_KEYS["std"]):
            value = metadata.get(key)
            if is_grayscale and isinstance(value, float):  # For three channels, one number may be a metric.
                metadata[key] = [value]
            elif isinstance(value, list) and len(value) not in (1, 3):  # A metric for each epoch or fold.
                del metadata[key]
        return parse_preprocessing(metadata, source, overridden)


def read_checkpoint(path: Path, weights_key: str = "") -> Checkpoint:
    """Read a checkpoint file, or SHOT's files. `weights_key` selects among several state dicts."""
    if files := _find_shot_files(path):
        parts = {file.stem.replace(".", "_"): _read_file(file).candidate_state_dicts[-1] for file in files}
        checkpoint = Checkpoint([StateDict.from_parts(parts, "files")], prefix_key=weights_key)
        return _check_prefix_key(path, checkpoint)
    if path.is_dir():
        raise CowaError(
            f"{path} contains no model.json, config.json or source_F.pt; specify a checkpoint file"
        )
    return _check_prefix_key(path, _read_file(path, weights_key))


def _read_file(path: Path, weights_key: str = "") -> Checkpoint:
    data = load_checkpoint_data(path)
    state_dicts = dict(_iter_state_dicts(data))
    if not state_dicts:
        raise CowaError(f"{path} contains no state dict")
    metadata = read_export_metadata(path) if is_safetensors_file(path) else {}
    # In a state dict, a tensor named `mean` is a buffer that the model itself applies.
    entries = {
        key: value
        for key, value in data.items()
        if key not in state_dicts and not ("" in state_dicts and isinstance(value, Tensor))
    }
    metadata |= collect_metadata(entries)
    requested = [name for name in weights_key.split(",") if name and name in state_dicts]
    prefix_key = ",".join(name for name in weights_key.split(",") if name not in requested)
    groups = _group_state_dicts(state_dicts)
    if len(requested) == 1 and requested in groups and not _is_head(state_dicts[requested[0]]):
        groups = [requested]
    selected_names = [_select_state_dict(path, names, requested) for names in groups]
    parts = {name: state_dicts[name] for name in selected_names}
    assumptions = [
        f"of the state dicts {', '.join(names)}, {name} is used"
        for names, name in zip(groups, parts, strict=True)
        if len(names) > 1 and name not in requested
    ]
    candidates = [max(parts.values(), key=lambda part: len(part.weights))]
    if len(parts) > 1:
        candidates.insert(0, StateDict.from_parts(parts, "parts"))
    return Checkpoint(candidates, metadata, assumptions, prefix_key)


def _is_head(state_dict: StateDict) -> bool:
    return all(tensor.ndim <= 2 for tensor in state_dict.weights.values())


def _iter_state_dicts(data: object, key_path: tuple[str, ...] = ()) -> Iterator[tuple[str, StateDict]]:
    if not isinstance(data, Mapping) or len(key_path) > _MAX_NESTING_DEPTH:
        return
    if any(_WEIGHT_KEY_PATTERN.search(str(key)) and isinstance(value, Tensor) for key, value in data.items()):
        yield "/".join(key_path), StateDict.from_mapping(data)
    for key, value in data.items():
        if key not in ("_buffers", "_parameters"):  # The attributes of a pickled loss.
            yield from _iter_state_dicts(value, (*key_path, str(key)))


def _group_state_dicts(state_dicts: Mapping[str, StateDict]) -> list[list[str]]:
    """Group the names of `state_dicts` with equal keys and shapes, such as a model and its EMA."""
    groups: dict[object, list[str]] = {}
    for name, state_dict in state_dicts.items():
        signature = frozenset((key, tensor.shape) for key, tensor in state_dict.weights.items())
        groups.setdefault(signature, []).append(name)
    return list(groups.values())


def _select_state_dict(location: object, names: Sequence[str], requested: Sequence[str]) -> str:
    preferred_names = [name for name in (*requested, *_PREFERRED_KEYS) if name in names]
    return preferred_names[0] if preferred_names else select_key_prefix(location, names)


def is_selected(key: str, weights_key: str) -> bool:
    """Return whether `key` is under one of the comma-separated prefixes in `weights_key`."""
    return any(name and key.startswith(f"{name.rstrip('.')}.") for name in weights_key.split(","))


def select_key_prefix(location: object, names: Sequence[str], weights_key: str = "") -> str:
    """Return the one of `names` that `weights_key` selects, or else the one that is not a weight average."""
    requested = [name for name in names if is_selected(name, weights_key)]
    candidates = requested or [name for name in names if not _AVERAGED_PATTERN.search(name)] or names
    if len(candidates) > 1:
        choices = ", ".join(name.rstrip(".") for name in candidates)
        raise CowaError(f"{location} contains several models; choose one of {choices} with `weights_key`")
    return candidates[0]


def _check_prefix_key(path: Path, checkpoint: Checkpoint) -> Checkpoint:
    keys = [key for state_dict in checkpoint.candidate_state_dicts for key in state_dict.weights]
    for name in filter(None, checkpoint.prefix_key.split(",")):
        if not any(is_selected(key, name) for key in keys):
            raise CowaError(f"`weights_key={name}` matches no state dict or key prefix in {path}; omit it")
    return checkpoint


def _find_shot_files(path: Path) -> list[Path]:
    """Return SHOT's F, B and C files if `path` is one of them or their directory, or else an empty list."""
    if path.is_dir():
        f_files = sorted(file for file in path.glob("*_F*.pt") if _SHOT_FILE_PATTERN.fullmatch(file.name))
        if len(f_files) > 1:
            raise CowaError(f"{path} contains several models; specify one of {', '.join(map(str, f_files))}")
        path = f_files[0] if f_files else path
    if not (match := _SHOT_FILE_PATTERN.fullmatch(path.name)):
        return []
    files = {part: path.with_name(f"{match[1]}_{part}{match[3] or ''}.pt") for part in "FBC"}
    if [file for file in files.values() if file.is_file()] == [path]:  # A whole model can have this name.
        return []
    # On some datasets, NRC and AaD store the bottleneck in F and write no B.
    if not files["B"].is_file() and files["F"].is_file():
        weights = _read_file(files["F"]).candidate_state_dicts[-1].weights
        if any(tensor.ndim == 2 for tensor in weights.values()):
            del files["B"]
    if missing_files := [str(file) for file in files.values() if not file.is_file()]:
        raise CowaError(f"a SHOT model has three files, but {' and '.join(missing_files)} is missing")
    return list(files.values())
