"""Infer the layers after the backbone from the keys and shapes of their tensors."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from cowa_plugin.errors import CowaError, create_choice_error
from cowa_plugin.models.layers import ACTIVATIONS
from cowa_plugin.models.origin import WEIGHT_NORM_KEYS

_TENSOR_NAME_PATTERN = re.compile(r"(parametrizations\.weight\.)?[^.]*$")
# The Linear layer of SHOT's bottleneck in SHOT, CoWA-JMDS, NRC, AaD and AdaContrast. It has no activation.
_SHOT_BOTTLENECK_PATTERN = re.compile(r"(^|\.)(bottleneck|bottle|encoder\.0\.fc)\.$")


class LayerSpec(NamedTuple):
    """A layer inferred from a state dict. A layer without weights has only `layer_type`."""

    layer_type: str
    prefix: str = ""
    weights: Mapping[str, Tensor] = {}
    input_dim: int = 0
    output_dim: int = 0

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self.weights.items()}

    @property
    def sequential_position(self) -> tuple[str, int] | None:
        """The prefix of the parent `Sequential` and the index in it, or `None` outside a `Sequential`."""
        match = re.fullmatch(r"(|.*\.)(\d+)\.", self.prefix)
        return (match[1], int(match[2])) if match else None


def find_layers(weights: Mapping[str, Tensor]) -> list[LayerSpec]:
    """Group `weights` by layer. Layers other than Linear and normalization get the type `other`."""
    tensors_by_prefix: dict[str, dict[str, Tensor]] = {}
    for key, tensor in weights.items():
        prefix = _TENSOR_NAME_PATTERN.sub("", key, count=1)
        tensors_by_prefix.setdefault(prefix, {})[key.removeprefix(prefix)] = tensor
    return [_infer_layer(prefix, tensors) for prefix, tensors in tensors_by_prefix.items()]


def _infer_layer(prefix: str, tensors: Mapping[str, Tensor]) -> LayerSpec:
    names = set(tensors) - {"bias", "num_batches_tracked"}
    for weight_keys in (("weight",), *WEIGHT_NORM_KEYS):
        if names == set(weight_keys):
            shape = tensors[weight_keys[-1]].shape
            if len(shape) >= 2 and shape[2:].numel() == 1:  # A matrix or a 1 x 1 convolution.
                return LayerSpec("linear", prefix, tensors, shape[1], shape[0])
    if names in ({"weight"}, {"weight", "running_mean", "running_var"}) and tensors["weight"].ndim == 1:
        dim = len(tensors["weight"])
        return LayerSpec(
            "batch_norm" if "running_mean" in tensors else "layer_norm", prefix, tensors, dim, dim
        )
    return LayerSpec("other", prefix, tensors)


def order_layers(layers: Sequence[LayerSpec], feature_dim: int) -> list[LayerSpec]:
    """Chain `layers` from `feature_dim` by matching input to output dimensions. Omit unreachable ones."""
    chain: list[LayerSpec] = []
    remaining = list(layers)
    while candidates := [layer for layer in remaining if layer.input_dim == feature_dim]:
        positions = [layer.sequential_position for layer in candidates if layer.sequential_position]
        if len(positions) == len(candidates) and len({parent for parent, _ in positions}) == 1:
            next_layer = candidates[positions.index(min(positions))]
        else:  # Layers that preserve the dimension come first, and a normalization follows its Linear layer.
            follows_linear = bool(chain) and chain[-1].layer_type == "linear"
            next_layer = min(
                candidates,
                key=lambda layer: (
                    layer.output_dim != feature_dim,
                    (layer.layer_type == "linear") == follows_linear,
                ),
            )
        chain.append(next_layer)
        remaining = [layer for layer in remaining if layer is not next_layer]
        feature_dim = next_layer.output_dim
    return chain


def insert_activations(chain: Sequence[LayerSpec], activation: str | None) -> list[LayerSpec]:
    """Return `chain` with `activation` after each hidden Linear layer, or after its normalization.

    A state dict does not record activations, so `activation` is required wherever one is possible. It is one
    name, or a comma-separated name for each possible position.
    """
    names = activation.split(",") if activation else []
    for name in names:
        if name not in (*ACTIVATIONS, "none"):
            raise create_choice_error("activation", name, [*ACTIVATIONS, "none"])
    if activation == "none" or (not activation and is_shot_layout(chain)):
        return list(chain)
    first_linear = next(index for index, layer in enumerate(chain) if layer.layer_type == "linear")
    indices = [
        index
        for index in range(1 if len(chain) == 2 else first_linear + 1, len(chain))
        if _can_insert_activation(chain[index - 1], chain[index])
    ]
    positions = "; ".join(
        f"{chain[index - 1].prefix[:-1]} and {chain[index].prefix[:-1]}" for index in indices
    )
    if indices and not names:
        raise CowaError(
            f"the checkpoint does not record the activation between {positions}; "
            f"set `activation={'|'.join(ACTIVATIONS)}|none`"
        )
    if names and not indices:
        raise CowaError(f"`activation={activation}` matches nothing, since no layer of the head takes one")
    # With a position both before and after a normalization, either one can be dropout.
    is_ambiguous = any(chain[index].layer_type != "linear" and index + 1 in indices for index in indices)
    if len(names) == 1 and not is_ambiguous:
        names *= len(indices)
    if len(names) != len(indices):
        example = ",".join(
            names[0] if chain[index - 1].layer_type == "linear" else "none" for index in indices
        )
        raise CowaError(
            f"the head can have an activation between each of {positions}; name one for each position, "
            f"with none for dropout, as in `activation={example}`"
        )
    layers = list(chain)
    for index, name in reversed(list(zip(indices, names, strict=True))):
        if name != "none":
            layers.insert(index, LayerSpec(name))
    return layers


def _can_insert_activation(previous_layer: LayerSpec, layer: LayerSpec) -> bool:
    """Check for an index gap within one `Sequential`. In any other case, `layer` must be Linear."""
    previous, current = previous_layer.sequential_position, layer.sequential_position
    if previous and current and previous[0] == current[0]:
        return previous[1] != current[1] - 1
    return layer.layer_type == "linear"


def is_shot_layout(chain: Sequence[LayerSpec]) -> bool:
    """Return whether `chain` is SHOT's bottleneck and head."""
    if [layer.layer_type for layer in chain] != ["linear", "batch_norm", "linear"]:
        return False
    return bool(_SHOT_BOTTLENECK_PATTERN.search(chain[0].prefix)) and f".{chain[2].prefix}".endswith(".fc.")


def is_mcd_layout(chain: Sequence[LayerSpec]) -> bool:
    """Return whether `chain` is one of the two heads of TLlib's MCD, whose activation is ReLU."""
    prefixes = [layer.prefix for layer in chain]
    return any(prefixes == [f"{name}.head.{index}." for index in (1, 2, 5, 6, 8)] for name in ("F1", "F2"))


def infer_tllib_layers(
    block_prefix: str, layers: Sequence[LayerSpec], module_names: Collection[str]
) -> list[LayerSpec]:
    """Return all layers of the TLlib bottleneck or head at `block_prefix`, including ReLU and dropout.

    In every TLlib classifier, the first stateless layer after a Linear or its BatchNorm is ReLU, and the
    second is dropout. Without `module_names`, a ReLU is assumed after each Linear, or after its BatchNorm.
    """
    layers_by_prefix = {layer.prefix: layer for layer in layers}
    block: list[LayerSpec] = []
    for prefix in [f"{name}." for name in module_names] or list(layers_by_prefix):
        if not prefix.startswith(block_prefix):
            continue
        layer = layers_by_prefix.get(prefix)
        if layer is None:
            is_container = any(key.startswith(prefix) for key in layers_by_prefix)
            if block and block[-1].layer_type != "dropout" and not is_container:
                block.append(LayerSpec("dropout" if block[-1].layer_type == "relu" else "relu"))
        elif module_names:
            block.append(layer)
        else:
            if layer.layer_type == "batch_norm":
                block = block[:-1]  # Moves the assumed ReLU after the BatchNorm.
            block += [layer, LayerSpec("relu")]
    return block
