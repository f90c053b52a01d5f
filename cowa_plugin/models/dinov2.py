"""Inference-only DINOv2. It loads timm's weights without importing timm, which takes seconds."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cowa_plugin.models.int8 import Int8Linear

PATCH_SIZE = 14
HEAD_DIM = 64
LAYER_NORM_EPS = 1e-6
_NAME_PATTERN = re.compile(r"vit_(small|base|large)_patch14_dinov2\.lvd142m")
_DIM_AND_DEPTH = {"small": (384, 12), "base": (768, 12), "large": (1024, 24)}


def is_dinov2(name: str, options: Mapping[str, Any]) -> bool:
    """Return whether the timm model with this `name` and `options` is equivalent to `Dinov2`."""
    return bool(_NAME_PATTERN.fullmatch(name)) and not options


def _compute_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    if queries.device.type != "cpu" or queries.dtype != torch.bfloat16:
        return functional.scaled_dot_product_attention(queries, keys, values)
    # In bfloat16, explicit matmuls take less than half the time of the fused CPU kernel. Subtracting the
    # first key leaves the softmax unchanged and keeps the scores near 0, where bfloat16 is most precise.
    scores = (queries * HEAD_DIM**-0.5) @ (keys - keys[:, :, :1]).mT
    return scores.softmax(-1) @ values


class _Block(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm(dim, LAYER_NORM_EPS) for _ in range(2))
        self.ls1, self.ls2 = (nn.ParameterDict({"gamma": torch.empty(dim)}) for _ in range(2))
        self.attn = nn.ModuleDict({"qkv": nn.Linear(dim, 3 * dim), "proj": nn.Linear(dim, dim)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(dim, 4 * dim), "fc2": nn.Linear(4 * dim, dim)})

    def forward(self, tokens: Tensor, query_count: int | None = None) -> Tensor:
        """Return the outputs for the first `query_count` of N x T x D `tokens`, which attend to all T."""
        qkv = self.attn["qkv"](self.norm1(tokens)).unflatten(2, (3, -1, HEAD_DIM))
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
        attended = _compute_attention(queries[:, :, :query_count], keys, values).transpose(1, 2).flatten(2)
        tokens = tokens[:, :query_count].addcmul(self.attn["proj"](attended), self.ls1["gamma"])
        hidden = functional.gelu(self.mlp["fc1"](self.norm2(tokens)))
        return tokens.addcmul_(self.mlp["fc2"](hidden), self.ls2["gamma"])


class Dinov2(nn.Module):
    """Maps a batch of square images to their class tokens. The parameter names are timm's."""

    def __init__(self, dim: int, depth: int, image_size: int) -> None:
        super().__init__()
        self.width = dim
        self.cls_token = nn.Parameter(torch.empty(1, 1, dim))
        self.pos_embed = nn.Parameter(torch.empty(1, 1 + (image_size // PATCH_SIZE) ** 2, dim))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, dim, PATCH_SIZE, PATCH_SIZE)})
        self.blocks = nn.ModuleList(_Block(dim) for _ in range(depth))
        self.norm = nn.LayerNorm(dim, LAYER_NORM_EPS)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patch_embed["proj"](images).flatten(2).mT
        tokens = torch.cat([self.cls_token.expand(len(images), -1, -1), patches], 1) + self.pos_embed
        *leading_blocks, last_block = self.blocks
        for block in leading_blocks:
            tokens = block(tokens)
        return self.norm(last_block(tokens, query_count=1)[:, 0])

    def quantize_layers(self) -> None:
        """Convert the Linear layers to int8, except in the first MLP, whose inputs have outlier channels."""
        for name, layer in list(self.blocks.named_modules()):
            if isinstance(layer, nn.Linear) and not name.startswith("0.mlp."):
                self.blocks.set_submodule(name, Int8Linear(layer))


def try_create_dinov2(
    name: str, options: Mapping[str, Any], image_size: int, weights: Mapping[str, Tensor]
) -> Dinov2 | None:
    """Return a `Dinov2` that shares `weights`, or `None` unless they match one for `image_size` exactly."""
    match = _NAME_PATTERN.fullmatch(name)
    if not match or not is_dinov2(name, options):
        return None
    with torch.device("meta"):  # Allocates no memory and draws no random numbers.
        net = Dinov2(*_DIM_AND_DEPTH[match[1]], image_size)
    if _get_shapes_and_dtypes(weights) != _get_shapes_and_dtypes(net.state_dict()):
        return None
    net.load_state_dict(weights, assign=True)
    return net.eval()


def _get_shapes_and_dtypes(weights: Mapping[str, Tensor]) -> dict[str, object]:
    return {key: (tensor.shape, tensor.dtype) for key, tensor in weights.items()}
