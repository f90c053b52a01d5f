"""Metrics on predictions and class distributions."""

import torch
from torch import Tensor


def compute_percentage(mask: Tensor) -> float:
    """Return the percentage of true values in `mask`."""
    return 100 * mask.double().mean().item()


def compute_risk_curve(is_error: Tensor, scores: Tensor) -> Tensor:
    """Return the error rate of the k samples with the highest `scores`, for k = 1..N. Its mean is the AURC.

    Errors are averaged over tied scores, so the sample order has no effect.
    """
    _, tie_indices, tie_counts = torch.unique(-scores, return_inverse=True, return_counts=True)
    errors = (tie_indices.bincount(is_error.double()) / tie_counts).repeat_interleave(tie_counts)
    return errors.cumsum(0) / torch.arange(1, len(errors) + 1, device=errors.device)
