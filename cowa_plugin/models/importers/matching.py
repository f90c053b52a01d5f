"""Locate a backbone in a third-party state dict, and rebuild the model with the same logits."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cowa_plugin import limits
from cowa_plugin.errors import CowaError, summarize_exception
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.importers.checkpoints import StateDict, is_selected, select_key_prefix
from cowa_plugin.models.importers.duplicates import drop_parallel_heads, find_layer_aliases, is_alias
from cowa_plugin.models.importers.heads import (
    LayerSpec,
    find_layers,
    infer_tllib_layers,
    insert_activations,
    is_mcd_layout,
    is_shot_layout,
    order_layers,
)
from cowa_plugin.models.layers import DIRECTION_KEY, MAGNITUDE_KEY, build_classifier, load_weights
from cowa_plugin.models.origin import Origin, decode_linear

IMAGENET_CLASS_COUNT = 1000
# Losses, metrics, adversarial and auxiliary heads, and memory banks.
_TRAINING_ONLY_PATTERN = re.compile(
    r"(^|[._])(loss|criterion|metrics?|acc|accuracy|adv|aux\w*|\w*discri\w*|mem|queue|n_averaged)([._]|$)",
    re.IGNORECASE,
)
_PARAMETRIZED_KEYS = {"weight_g": MAGNITUDE_KEY, "weight_v": DIRECTION_KEY}
_BACKBONE_HELP = "set `backbone` to another architecture, or to the module:function that builds this one"


class ArchitectureMismatchError(CowaError):
    """The weights do not match this architecture. `has_backbone` is true if only later layers differ."""

    def __init__(self, message: str, has_backbone: bool = True) -> None:
        super().__init__(message)
        self.has_backbone = has_backbone


class BackboneMatch(NamedTuple):
    """One complete set of a backbone's tensors in a state dict."""

    prefix: str
    keys: dict[str, str]
    """Maps checkpoint keys to backbone keys."""
    mapping_index: int
    """The index of the naming scheme in `_generate_key_mappings`."""


class ImportResult(NamedTuple):
    model: Classifier
    library: str | None
    """`TLlib` or `SHOT`, if the model has that layout."""


def restore_classifier(
    location: object,
    backbone: Backbone,
    state_dict: StateDict,
    activation: str | None = None,
    weights_key: str = "",
) -> ImportResult:
    """Build the classifier in `state_dict` on `backbone`, and load its weights.

    An unrecognized tensor is an error, since ignoring it could change the logits.
    """
    weights = state_dict.weights
    match, aliases, copy_prefixes = _locate_backbone(location, backbone, weights, weights_key)
    backbone_keys = match.keys | aliases
    remaining = {
        key: tensor
        for key, tensor in weights.items()
        if key not in backbone_keys and not key.startswith(tuple(copy_prefixes))
    }
    all_layers = find_layers(remaining)
    copy_prefixes |= find_layer_aliases(all_layers)
    all_layers = [layer for layer in all_layers if layer.prefix not in copy_prefixes]
    layers = drop_parallel_heads([layer for layer in all_layers if not _is_training_only(layer)], weights_key)
    is_tllib = _is_tllib_layout(match.prefix, layers, state_dict)
    layers = _drop_unused_head(layers, match.prefix, backbone.out_features, is_tllib)
    chain = _build_layer_chain(location, layers, backbone)
    activation = activation or ("relu" if is_mcd_layout(chain) else None)
    try:
        bottleneck, head = _split_bottleneck_and_head(chain, match.prefix, state_dict, is_tllib, activation)
    except CowaError as error:
        raise CowaError(f"{location}: {error}") from None

    keys = {key: f"backbone.net.{net_key}" for key, net_key in backbone_keys.items()}
    model, linears = _load_classifier(location, backbone, bottleneck, head, weights, keys)
    for key_map in (keys, linears):
        _add_duplicate_keys(key_map, copy_prefixes, weights)
    unmapped_tensors = {key: tensor for key, tensor in weights.items() if key not in keys}
    assumptions = [_describe_layers([*bottleneck, *head])]
    chain_prefixes = {layer.prefix for layer in chain}
    unused_prefixes = [layer.prefix or "." for layer in all_layers if layer.prefix not in chain_prefixes]
    if unused_names := [prefix[:-1] or "top-level tensors" for prefix in (*copy_prefixes, *unused_prefixes)]:
        assumptions.append(f"these are not used for prediction: {', '.join(unused_names)}")
    model.origin = Origin(
        state_dict.file_format, keys, linears, unmapped_tensors, len(bottleneck), state_dict.versions
    ).add_assumptions(assumptions)
    if is_tllib or is_mcd_layout(chain):
        return ImportResult(model, "TLlib")
    return ImportResult(model, "SHOT" if state_dict.file_format == "files" or is_shot_layout(chain) else None)


def _build_layer_chain(location: object, layers: Sequence[LayerSpec], backbone: Backbone) -> list[LayerSpec]:
    """Order `layers`, or raise unless they all form one chain from `backbone` to a Linear layer."""
    chain = order_layers(layers, backbone.out_features)
    if unmatched := [layer for layer in layers if not any(layer is chained for chained in chain)]:
        layer = unmatched[0]
        help_text = _BACKBONE_HELP
        if not chain and layer.input_dim == 2 * backbone.out_features:
            help_text = f"its {layer.input_dim} inputs suggest concatenated pooling; {_BACKBONE_HELP}"
        elif any(other.shapes == layer.shapes for other in chain):
            help_text = f"select one of several heads with `weights_key`, or {_BACKBONE_HELP}"
        raise ArchitectureMismatchError(
            f"{location} is not a {backbone.name} with a head: it also has "
            f"{layer.prefix}{next(iter(layer.weights))}; {help_text}"
        )
    if not chain or chain[-1].layer_type != "linear":
        raise ArchitectureMismatchError(
            f"{location} has no Linear head after its {backbone.name}; train one with cowa train"
        )
    return chain


def _describe_layers(layers: Sequence[LayerSpec]) -> str:
    names = [layer.layer_type + (f" ({layer.prefix[:-1]})" if layer.prefix else "") for layer in layers]
    return f"the layers after the backbone are {', '.join(names)}; any others are dropout"


def _add_duplicate_keys(
    key_map: dict[str, str], copy_prefixes: Mapping[str, str], weights: Mapping[str, Tensor]
) -> None:
    """Extend `key_map` to each copy of the model, such as an EMA, so that an export updates them all."""
    for copy_prefix, model_prefix in copy_prefixes.items():
        for key, model_key in list(key_map.items()):
            duplicate_key = copy_prefix + key.removeprefix(model_prefix)
            if key.startswith(model_prefix) and any(name.startswith(duplicate_key) for name in weights):
                key_map[duplicate_key] = model_key


def _generate_key_mappings(net: nn.Module) -> Iterator[dict[str, str]]:
    """Yield maps from the keys of `net` to their possible keys in a checkpoint, without the prefix."""
    split_keys = {key: key.partition(".") for key in net.state_dict()}
    yield {key: key for key in split_keys}
    # `Sequential(*net.children())` replaces the child names with indices.
    indices = {name: str(index) for index, (name, _) in enumerate(net.named_children())}
    yield {key: indices.get(child, child) + dot + suffix for key, (child, dot, suffix) in split_keys.items()}
    # torchvision's ImageNet example wraps only the `features` of AlexNet and VGG in `DataParallel`.
    if "features" in indices:
        yield {key: re.sub(r"^features\.", "features.module.", key) for key in split_keys}
    # The only child with weights, such as `net.features`, can be stored directly.
    if len({child for child, _, _ in split_keys.values()}) == 1:
        yield {key: suffix for key, (_, _, suffix) in split_keys.items()}


def _find_matches(location: object, backbone: Backbone, weights: Mapping[str, Tensor]) -> list[BackboneMatch]:
    shapes = {key: tensor.shape for key, tensor in backbone.net.state_dict().items()}
    required_keys = [key for key in shapes if not key.endswith("num_batches_tracked")]
    if not required_keys:
        return [BackboneMatch("", {}, 0)]
    matches: dict[frozenset[str], BackboneMatch] = {}
    # The error message reports the first mismatch of the closest candidate.
    closest_mismatches = required_keys
    reported_key = ""
    for mapping_index, mapping in enumerate(_generate_key_mappings(backbone.net)):
        first_key = mapping[required_keys[0]]
        for prefix in (key.removesuffix(first_key) for key in weights if f".{key}".endswith(f".{first_key}")):
            tensors = {key: weights.get(prefix + name) for key, name in mapping.items()}
            mismatches = [key for key in required_keys if getattr(tensors[key], "shape", None) != shapes[key]]
            if not mismatches:
                keys = {prefix + name: key for key, name in mapping.items() if tensors[key] is not None}
                matches.setdefault(frozenset(keys), BackboneMatch(prefix, keys, mapping_index))
            elif len(mismatches) < len(closest_mismatches):
                closest_mismatches = mismatches
                reported_key = prefix + mapping[mismatches[0]]
    if not matches:
        key = closest_mismatches[0]
        actual = tuple(weights[reported_key].shape) if reported_key in weights else "missing"
        size_help = "check `input_size`; " if "pos_embed" in key else ""
        raise ArchitectureMismatchError(
            f"{location} is not a {backbone.name}: {key} is {actual}, expected shape {tuple(shapes[key])}; "
            f"{size_help}{_BACKBONE_HELP}",
            has_backbone=False,
        )
    return list(matches.values())


def _locate_backbone(
    location: object, backbone: Backbone, weights: Mapping[str, Tensor], weights_key: str
) -> tuple[BackboneMatch, dict[str, str], dict[str, str]]:
    """Return the selected match, its key aliases, and {prefix of a model copy: the model's prefix}."""
    matches = _find_matches(location, backbone, weights)
    candidates = {match.prefix: match for match in matches if match.mapping_index == matches[0].mapping_index}
    distinct_prefixes: list[str] = []
    for prefix in sorted(candidates, key=lambda prefix: not is_selected(prefix, weights_key)):
        if not any(is_alias(weights, *_strip_common_suffix(prefix, other)) for other in distinct_prefixes):
            distinct_prefixes.append(prefix)
    selected = candidates[select_key_prefix(location, distinct_prefixes, weights_key)]
    aliases: dict[str, str] = {}
    copy_prefixes = {}
    tensors = {net_key: weights[key] for key, net_key in selected.keys.items()}
    for match in matches:
        if match.mapping_index != selected.mapping_index:
            pairs = [
                (weights[key], tensors[net_key]) for key, net_key in match.keys.items() if net_key in tensors
            ]
            if all(torch.equal(*pair) for pair in pairs):
                aliases |= match.keys
        elif match is not selected:
            copy_prefix, model_prefix = _strip_common_suffix(match.prefix, selected.prefix)
            if copy_prefix and not selected.prefix.startswith(copy_prefix):
                copy_prefixes[copy_prefix] = model_prefix
    return selected, aliases, copy_prefixes


def _strip_common_suffix(first_prefix: str, second_prefix: str) -> tuple[str, str]:
    """Remove common trailing components: `a.encoder.` and `b.encoder.` give `a.` and `b.`."""
    first_parts, second_parts = first_prefix.split("."), second_prefix.split(".")
    while first_parts and second_parts and first_parts[-1] == second_parts[-1]:
        first_parts.pop()
        second_parts.pop()
    return ".".join([*first_parts, ""]), ".".join([*second_parts, ""])


def _is_training_only(layer: LayerSpec) -> bool:
    return all(_TRAINING_ONLY_PATTERN.search(layer.prefix + name) for name in layer.weights)


def _is_tllib_layout(prefix: str, layers: Sequence[LayerSpec], state_dict: StateDict) -> bool:
    """Return whether the model has TLlib's `backbone`, `bottleneck` (possibly empty) and `head`."""
    root = prefix.removesuffix("backbone.")
    children = {layer.prefix.removeprefix(root).partition(".")[0] for layer in layers}
    # An empty bottleneck has no keys, and many other models have a `backbone` and a `head`.
    has_bottleneck = "bottleneck" in children or f"{root}bottleneck" in state_dict.versions
    return root != prefix and has_bottleneck and {"head"} <= children <= {"backbone", "bottleneck", "head"}


def _drop_unused_head(
    layers: Sequence[LayerSpec], prefix: str, feature_dim: int, is_tllib: bool
) -> list[LayerSpec]:
    """Drop the backbone's ImageNet head if a wrapper keeps it but passes the features to another layer."""
    linears = [layer for layer in layers if layer.layer_type == "linear" and layer.input_dim == feature_dim]
    unused_prefixes = [
        layer.prefix
        for layer in linears
        if len(linears) > 1
        and re.fullmatch(rf"{re.escape(prefix)}(fc|head|classifier(\.\d)?)\.", layer.prefix)
        and (is_tllib or layer.output_dim == IMAGENET_CLASS_COUNT)
    ]
    return [layer for layer in layers if layer.prefix not in unused_prefixes]


def _split_bottleneck_and_head(
    chain: Sequence[LayerSpec], prefix: str, state_dict: StateDict, is_tllib: bool, activation: str | None
) -> tuple[list[LayerSpec], list[LayerSpec]]:
    """Return the layers of the bottleneck and of the head, including stateless ones."""
    if not is_tllib or activation:
        *bottleneck, last_layer = insert_activations(chain, activation)
        return bottleneck, [last_layer]
    root = prefix.removesuffix("backbone.")
    bottleneck = infer_tllib_layers(f"{root}bottleneck.", chain, state_dict.versions)
    head = infer_tllib_layers(f"{root}head.", chain, state_dict.versions)
    while not head[-1].weights:
        head.pop()
    return bottleneck, head


def _load_classifier(
    location: object,
    backbone: Backbone,
    bottleneck: Sequence[LayerSpec],
    head: Sequence[LayerSpec],
    checkpoint_weights: Mapping[str, Tensor],
    keys: dict[str, str],
) -> tuple[Classifier, dict[str, str]]:
    """Return the loaded model and `Origin.linears`. Add the keys of all other layers to `keys`."""
    names = [f"bottleneck.{index}" for index in range(len(bottleneck))]
    names += ["head"] if len(head) == 1 else [f"head.{index}" for index in range(len(head))]
    layer_types = []
    linears = {}
    weights: dict[str, Tensor] = {}
    for name, layer in zip(names, [*bottleneck, *head], strict=True):
        tensors = {_PARAMETRIZED_KEYS.get(key, key): tensor for key, tensor in layer.weights.items()}
        if layer.layer_type == "linear" and name.startswith("head"):
            linears[layer.prefix] = name
            # `normed_linear` supports only per-row weight normalization with a bias and several outputs.
            is_row_normalized = MAGNITUDE_KEY in tensors and tensors[MAGNITUDE_KEY].shape == (
                layer.output_dim,
                1,
            )
            if not (is_row_normalized and "bias" in tensors and layer.output_dim != 1):
                weight, bias = decode_linear(tensors)
                tensors = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
        else:
            keys |= {
                layer.prefix + key: f"{name}.{_PARAMETRIZED_KEYS.get(key, key)}" for key in layer.weights
            }
        layer_types.append("normed_linear" if MAGNITUDE_KEY in tensors else layer.layer_type)
        weights |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
    weights |= {model_key: checkpoint_weights[key] for key, model_key in keys.items()}
    depth = len(bottleneck)
    try:
        model = build_classifier(backbone, layer_types[:depth], layer_types[depth:], weights)
        load_weights(model, weights | {"kept": model.kept})
    except (LookupError, RuntimeError, ValueError) as error:
        raise CowaError(
            f"{location}: cannot load the layers after {backbone.name}: {summarize_exception(error)}"
        ) from error
    limits.check_limit(model.num_classes, limits.MAX_CLASS_COUNT, location, "classes")
    backbone.pretrained = True
    return model.eval(), linears
