"""Copy modules, including those that `deepcopy` rejects."""

from copy import deepcopy
from typing import Any

from torch import Tensor, nn


def copy_module[M: nn.Module](module: M, replacements: dict[int, Any] | None = None) -> M:
    """Return a deep copy of `module`, substituting each object whose `id` is a key of `replacements`.

    The hook-based `weight_norm`, `spectral_norm` and pruning store a non-leaf weight on the layer, which
    `deepcopy` rejects. Each forward pass recomputes that weight, so a detached copy is sufficient.
    """
    detached_tensors = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return deepcopy(module, detached_tensors | (replacements or {}))


def copy_with_shared_weights[M: nn.Module](module: M) -> M:
    """Return a copy of the layers and hooks of `module` that shares its parameters and buffers."""
    return copy_module(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})
