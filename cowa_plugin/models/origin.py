"""The mapping between an imported model's original state dict and a `Classifier`, used for export."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from cowa_plugin.errors import CowaError

# (magnitude, direction) keys of the hook-based and the parametrization-based `weight_norm`.
WEIGHT_NORM_KEYS = (
    ("weight_g", "weight_v"),
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
)

LinearParameters = tuple[Tensor, Tensor | None]
"""A Linear layer's weight (outputs x inputs) and optional bias."""


@dataclass(frozen=True)
class Origin:
    """Locates each tensor of the original state dict in a `Classifier`. `model.json` stores the fields."""

    form: str
    """The format: `state_dict`, `parts` (several in one file), `files` (SHOT), `timm` or `transformers`."""
    keys: dict[str, str]
    """Maps original keys to `Classifier` keys."""
    linears: dict[str, str]
    """Maps the original prefix of each Linear layer of the head, such as `fc.`, to its module name."""
    tensors: dict[str, Tensor]
    """The original tensors outside `keys`: unused ones, and those of `linears` as templates."""
    depth: int = 0
    """The number of original bottleneck layers. Any later layers were inserted."""
    versions: dict[str, int] = field(default_factory=dict)
    """The state dict version of each original module."""
    preprocessor: dict[str, Any] | None = None
    """The `preprocessor_config.json` of a transformers model."""
    assumptions: Sequence[str] = ()
    """What the import assumed because the model's files do not record it."""

    def __deepcopy__(self, memo: object) -> Self:
        return self  # It is immutable, so copies of a model share it.

    def add_assumptions(self, assumptions: Sequence[str]) -> Self:
        return replace(self, assumptions=[*self.assumptions, *assumptions])

    def add_key_prefix(self, prefix: str, weights: Mapping[str, Tensor]) -> Self:
        """Return the origin of the same model stored under `prefix` in the larger state dict `weights`."""
        keys = {prefix + key: model_key for key, model_key in self.keys.items() if prefix + key in weights}
        return replace(
            self,
            keys=keys,
            linears={prefix + key: name for key, name in self.linears.items()},
            tensors={key: tensor for key, tensor in weights.items() if key not in keys},
            versions={(prefix + name).rstrip("."): version for name, version in self.versions.items()},
        )


def strip_key_prefix(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the entries of `weights` whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}


def get_module_versions(module: nn.Module) -> dict[str, int]:
    return {name: layer._version for name, layer in module.named_modules(remove_duplicate=False)}


def attach_versions(weights: Mapping[str, Tensor], versions: Mapping[str, int]) -> dict[str, Tensor]:
    """Return `weights` with `versions` as its `_metadata`, like the result of `state_dict()`."""
    state_dict = OrderedDict(weights)
    metadata = OrderedDict((name, {"version": version}) for name, version in versions.items())
    vars(state_dict)["_metadata"] = metadata
    return state_dict


def _compute_weight(tensors: Mapping[str, Tensor]) -> Tensor:
    for magnitude_key, direction_key in WEIGHT_NORM_KEYS:
        if direction_key in tensors:
            direction, magnitude = tensors[direction_key].float(), tensors[magnitude_key].float()
            return direction * (magnitude / _compute_norms(direction, magnitude.shape))
    if "weight" not in tensors:
        raise CowaError(
            f"the head must have a standard or weight-normalized weight, got {', '.join(tensors)}"
        )
    return tensors["weight"].float().flatten(1)  # Some heads are 1 x 1 convolutions.


def _compute_norms(matrix: Tensor, shape: torch.Size) -> Tensor:
    """Return the L2 norms of the rows, the columns or all of `matrix`, whichever has this `shape`."""
    return matrix.square().sum_to_size(shape).sqrt()


def decode_linear(tensors: Mapping[str, Tensor]) -> LinearParameters:
    """Return the effective weight and bias of the Linear layer with the state dict `tensors`.

    A single logit `z` becomes the two logits `-z/2` and `z/2`, whose softmax is the sigmoid of `z`.
    """
    weight = _compute_weight(tensors)
    bias = tensors["bias"].float() if "bias" in tensors else None
    if len(weight) > 1:
        return weight, bias
    return torch.cat([-weight, weight]) / 2, None if bias is None else torch.cat([-bias, bias]) / 2


def encode_linear(template: Mapping[str, Tensor], weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    """Invert `decode_linear`: return `weight` and `bias` with the keys and shapes of `template`."""
    original_weight = _compute_weight(template)
    if len(original_weight) == 1:
        weight = weight.diff(dim=0)
        bias = None if bias is None else bias.diff()
    tensors = dict(template)
    if bias is not None:
        if "bias" not in template:
            raise CowaError("the original head has no bias, but the adapted model needs one; export to ONNX")
        tensors["bias"] = bias
    if torch.allclose(weight, original_weight, rtol=1e-6, atol=0):  # An untrained weight stays bit-identical.
        return tensors
    for magnitude_key, direction_key in WEIGHT_NORM_KEYS:
        if direction_key in template:
            norms = _compute_norms(weight, template[magnitude_key].shape)
            return tensors | {magnitude_key: norms, direction_key: torch.where(norms > 0, weight, 1.0)}
    return tensors | {"weight": weight.reshape(template["weight"].shape)}
