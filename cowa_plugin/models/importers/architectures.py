"""Select the architecture that matches a checkpoint, and the default preprocessing of its library."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cowa_plugin.data.views import Preprocessing
from cowa_plugin.errors import CowaError, summarize_exception
from cowa_plugin.models.backbone import EMBEDDINGS_BACKBONE, Backbone
from cowa_plugin.models.backbones import (
    BACKBONES,
    TLLIB_ONLY,
    create_backbone,
    get_timm_config,
    resolve_backbone_name,
)
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.importers.checkpoints import Checkpoint, StateDict
from cowa_plugin.models.importers.heads import find_layers
from cowa_plugin.models.importers.matching import ArchitectureMismatchError, restore_classifier
from cowa_plugin.models.importers.preprocessing import (
    PreprocessingOverrides,
    get_library_defaults,
    parse_preprocessing,
    resolve_preprocessing,
    to_overrides,
)
from cowa_plugin.models.torchvision_nets import (
    TORCHVISION_PREFIX,
    create_torchvision_backbone,
    fold_input_transform,
    get_torchvision_preprocessing,
    list_torchvision_models,
)

MERGE_ADAPTER_HELP = "merge them into the base model with merge_and_unload() of peft, and save the result"
_ARCHITECTURE_KEYS = ("model", "model_name", "backbone", "architecture", "net")


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Overrides for values that a checkpoint may omit. Each but the last matches the flag of its name."""

    input_size: int | None = None
    resize: int | None = None
    resize_mode: str | None = None
    interpolation: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    activation: str | None = None
    weights_key: str = ""
    reference: str | Path | None = None
    embedding_dim: int | None = None
    """Set if the model takes embeddings instead of images."""

    @property
    def preprocessing(self) -> PreprocessingOverrides:
        values = {
            name: getattr(self, name) for name in ("resize", "resize_mode", "interpolation", "mean", "std")
        }
        values["crop"] = self.input_size
        values = {name: value for name, value in values.items() if value is not None}
        return PreprocessingOverrides(values, "from the flags")

    def reject_options(self, location: object, reason: str, *names: str) -> None:
        """Raise a `CowaError` if any of the options `names` is set."""
        for name in names:
            if getattr(self, name):
                raise CowaError(f"`{name}` does not apply to {location}, which {reason}; omit it")


class BackboneCandidate(NamedTuple):
    build: Callable[[int], Backbone]
    """Takes the input size."""
    library_defaults: PreprocessingOverrides | None
    """`None` selects the preprocessing of the built backbone."""
    has_fixed_size: bool = False


def is_same_architecture(first_name: str, second_name: str) -> bool:
    """Compare two backbone names, ignoring the library prefix and the pretrained tag."""
    return _normalize_name(first_name) == _normalize_name(second_name)


def _normalize_name(name: str) -> str:
    return name.casefold().removeprefix(TORCHVISION_PREFIX).partition(".")[0]


def select_architecture(checkpoint: Checkpoint, requested: str | None, default: str) -> str:
    """Return the `requested` backbone name, or else the one in `checkpoint`, or else `default`."""
    metadata = checkpoint.metadata
    values = [metadata.get(key) for key in _ARCHITECTURE_KEYS]
    names = [value.rpartition("timm/")[2] for value in values if isinstance(value, str)]
    names = [name for name in names if name in list_torchvision_models() or _is_known_backbone(name)]
    arch = metadata.get("arch")
    if isinstance(arch, str):  # Prefer the name in timm's `args`, which includes the pretrained tag.
        names = [name for name in names if is_same_architecture(name, arch)] or [arch]
    if requested:
        return next((name for name in names if name.startswith(f"{requested}.")), requested)
    is_head_only = all(tensor.ndim <= 2 for tensor in checkpoint.candidate_state_dicts[-1].weights.values())
    return EMBEDDINGS_BACKBONE if is_head_only and default not in BACKBONES else next(iter(names), default)


def _is_known_backbone(name: str) -> bool:
    try:
        resolve_backbone_name(name)
    except CowaError:
        return False
    return True


def import_checkpoint(
    location: object,
    checkpoint: Checkpoint,
    name: str,
    options: LoadOptions,
    source: str = "from the checkpoint",
) -> Classifier:
    """Return the model in `checkpoint`, with the timm, torchvision or registered architecture `name`."""
    if any("lora_" in key for key in checkpoint.candidate_state_dicts[0].weights):
        raise CowaError(f"{location} contains LoRA weights; {MERGE_ADAPTER_HELP}")
    if name == EMBEDDINGS_BACKBONE:
        return _import_head(location, checkpoint, options)
    flags, metadata = options.preprocessing, checkpoint.metadata
    stored = checkpoint.read_preprocessing(source, flags.values)
    overridden = {*stored.values, *flags.values}
    mismatches: list[ArchitectureMismatchError] = []
    for state_dict in checkpoint.candidate_state_dicts:
        for build, defaults, has_fixed_size in _iter_candidates(name, state_dict, metadata, overridden):
            crop = resolve_preprocessing([defaults or get_library_defaults(name), stored, flags]).crop
            try:
                backbone = build(crop)
                model, library = restore_classifier(
                    location, backbone, state_dict, options.activation, checkpoint.prefix_key
                )
            except ArchitectureMismatchError as mismatch:
                mismatches.append(mismatch)
                continue
            except (AssertionError, RuntimeError, TypeError) as error:
                raise CowaError(
                    f"cannot build {name} for input size {crop}: {summarize_exception(error)}"
                ) from error
            if not defaults:
                is_uncropped = library == "TLlib" and backbone.name in TLLIB_ONLY
                crop_values = {"crop_pct": 1} if is_uncropped else {}
                defaults = to_overrides(backbone.preprocessing, backbone.name, **crop_values)
            elif library:
                defaults = get_library_defaults(library, crop=crop if has_fixed_size else Preprocessing.crop)
            elif "model_input_shape" in metadata:
                defaults = get_library_defaults("DomainBed", crop_pct=1)
            elif defaults.source.endswith("torchvision") and metadata.get("transform_input", True):
                stored = fold_input_transform(_normalize_name(name), stored)
            backbone.preprocessing = resolve_preprocessing(
                [defaults, stored, flags], backbone.preprocessing.grey
            )
            if state_dict is not checkpoint.candidate_state_dicts[0]:
                add_assumptions(model, ["the largest state dict is the whole model; the others are not used"])
            return model
    raise max(mismatches, key=lambda mismatch: mismatch.has_backbone)


def add_assumptions(model: Classifier, assumptions: Sequence[str]) -> None:
    model.origin = model.origin and model.origin.add_assumptions(assumptions)


def _iter_candidates(
    name: str, state_dict: StateDict, metadata: dict[str, Any], overridden: Collection[str]
) -> Iterator[BackboneCandidate]:
    """Yield the backbones called `name`. timm and torchvision share many names, but not always the layers."""
    base_name = name.removeprefix(TORCHVISION_PREFIX)
    in_torchvision = base_name in list_torchvision_models() or name != base_name
    if name in BACKBONES:
        yield BackboneCandidate(lambda crop: create_backbone(name, pretrained=False), None)
    elif not in_torchvision or _is_known_backbone(name):
        timm_name = resolve_backbone_name(name)
        config = get_timm_config(timm_name)
        if not isinstance(config.classifier, str):
            raise CowaError(f"{timm_name} averages several heads; adaptation needs exactly one")
        timm_options = _infer_timm_options(config.first_conv, state_dict, metadata)
        build = partial(create_backbone, timm_name, False, **timm_options)
        timm_values = parse_preprocessing(
            config.to_dict(), "from timm's data configuration", overridden
        ).values
        defaults = get_library_defaults("timm", **timm_values)
        is_timm = "crop_pct" in metadata or any(key.endswith("global_pool") for key in state_dict.versions)
        if in_torchvision and not is_timm:
            defaults = get_torchvision_preprocessing(base_name)
        yield BackboneCandidate(build, defaults, config.fixed_input_size)
        if config.fixed_input_size and defaults.values["crop"] != Preprocessing.crop:
            defaults = defaults._replace(values={**defaults.values, "crop": Preprocessing.crop})
            yield BackboneCandidate(build, defaults, has_fixed_size=True)
    if in_torchvision:
        for keeps_hidden_layers in (True, False):
            build = partial(create_torchvision_backbone, base_name, keeps_hidden_layers=keeps_hidden_layers)
            defaults = get_torchvision_preprocessing(base_name)
            yield BackboneCandidate(build, defaults, has_fixed_size=base_name.startswith("vit_"))


def _infer_timm_options(
    first_conv: object, state_dict: StateDict, metadata: dict[str, Any]
) -> dict[str, Any]:
    """Infer `timm.create_model` arguments from the training script's `metadata` and from the weights."""
    options = {"global_pool": metadata.get("gp"), "bn_eps": metadata.get("bn_eps")}
    options |= metadata.get("model_kwargs") or {}
    for key, tensor in state_dict.weights.items():
        if f".{key}".endswith(f".{first_conv}.weight") and tensor.shape[1:2] == (1,):
            options["in_chans"] = 1
    return {key: value for key, value in options.items() if value is not None}


def _import_head(location: object, checkpoint: Checkpoint, options: LoadOptions) -> Classifier:
    """Return the classifier of embeddings in a state dict that has no backbone."""
    names = ("input_size", "resize", "resize_mode", "interpolation", "mean", "std")
    options.reject_options(location, "takes embeddings", *names)
    state_dict = checkpoint.candidate_state_dicts[0]
    linears = [layer for layer in find_layers(state_dict.weights) if layer.layer_type == "linear"]
    if not linears:
        raise CowaError(f"{location} has no Linear layer")
    # Prefer a layer whose input is not the output of another layer.
    first_layer = min(
        linears,
        key=lambda layer: any(other.output_dim == layer.input_dim for other in linears if other is not layer),
    )
    if isinstance(mean := checkpoint.metadata.get("mean"), list) and len(mean) == first_layer.input_dim:
        raise CowaError(
            f"{location} stores a mean for each embedding dimension; "
            "set `model` to a module:function that applies it, or save the head without it"
        )
    backbone = Backbone.from_embedding_dim(first_layer.input_dim)
    return restore_classifier(location, backbone, state_dict, options.activation, checkpoint.prefix_key).model
