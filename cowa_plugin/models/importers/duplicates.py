"""Find modules that a state dict contains twice, and heads that are alternatives to each other."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import torch
from torch import Tensor

from cowa_plugin.models.importers.checkpoints import is_selected
from cowa_plugin.models.importers.heads import LayerSpec
from cowa_plugin.models.origin import strip_key_prefix


def _has_equal_tensors(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def is_alias(weights: Mapping[str, Tensor], first_prefix: str, second_prefix: str) -> bool:
    """Return whether both prefixes have the same tensors, as a module that is registered twice does."""
    return _has_equal_tensors(
        strip_key_prefix(first_prefix, weights), strip_key_prefix(second_prefix, weights)
    )


def find_layer_aliases(layers: Sequence[LayerSpec]) -> dict[str, str]:
    """Map the prefix of each layer that repeats an earlier one, in another container, to that one's."""
    aliases: dict[str, str] = {}
    for first, second in combinations([layer for layer in layers if layer.layer_type != "other"], 2):
        parents = {position[0] for layer in (first, second) if (position := layer.sequential_position)}
        is_applied_twice = first.sequential_position and second.sequential_position and len(parents) == 1
        if not is_applied_twice and _has_equal_tensors(first.weights, second.weights):
            aliases.setdefault(second.prefix, first.prefix)
    return aliases


def drop_parallel_heads(layers: Sequence[LayerSpec], weights_key: str) -> list[LayerSpec]:
    """Drop the layers outside `weights_key` that have the shapes of a layer inside it."""
    selected_shapes = [layer.shapes for layer in layers if is_selected(layer.prefix, weights_key)]
    return [
        layer
        for layer in layers
        if is_selected(layer.prefix, weights_key) or layer.shapes not in selected_shapes
    ]
