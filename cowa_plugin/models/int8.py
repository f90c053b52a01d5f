"""A Linear layer with int8 matrix products, for inference on x86 CPUs.

It calls the oneDNN operator that torchao's x86 backend compiles to. torchao's eager mode has no AVX2 kernel,
and `torch.ao.quantization` is deprecated and has only one activation scale per batch.
"""

import torch
from torch import Tensor, nn

_MAX_ACTIVATION = 255
_MAX_WEIGHT = 127
_MIN_SCALE = 1e-30  # For a constant token, or a row of zero weights.


class Int8Linear(nn.Module):
    """Approximates `layer`, which must have a bias and an even number of inputs.

    Each token is quantized over its own range. So no calibration data is needed, an outlier affects only its
    token, and the output does not depend on the rest of the batch.
    """

    weight: Tensor
    weight_scales: Tensor
    weight_sums: Tensor
    zero_points: Tensor

    @torch.no_grad()
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        # Without VNNI, the kernel adds the products of two adjacent inputs in a saturating int16. Bounding
        # the sum of their weights prevents that, with less error than the usual 7-bit weights.
        pair_sums = layer.weight[:, ::2] + layer.weight[:, 1::2]
        bounds = torch.maximum(layer.weight.abs().amax(1), pair_sums.abs_().amax(1))
        scales = (bounds / _MAX_WEIGHT).clamp_min(_MIN_SCALE)
        weight = (layer.weight / scales[:, None]).round_()
        self.register_buffer("weight", torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), None))
        self.register_buffer("weight_scales", scales)
        self.register_buffer("weight_sums", weight.sum(1) * scales)
        self.register_buffer("zero_points", torch.zeros(len(weight), dtype=torch.long))
        self.bias = layer.bias

    def forward(self, tokens: Tensor) -> Tensor:
        minimums = tokens.amin(-1, keepdim=True)
        scales = ((tokens.amax(-1, keepdim=True) - minimums) / _MAX_ACTIVATION).clamp_min_(_MIN_SCALE)
        # The cast truncates, so half a step is added. Through int16, it is vectorized.
        levels = (tokens - (minimums - scales / 2)).div_(scales).to(torch.int16).to(torch.uint8)
        weight_arguments = self.weight, self.weight_scales, self.zero_points
        products = torch.ops.onednn.qlinear_pointwise.default(
            levels, 1.0, 0, *weight_arguments, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return products.mul_(scales).addcmul_(minimums, self.weight_sums).add_(self.bias)
