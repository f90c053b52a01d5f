"""Normalization of logits to a scale that is comparable across models."""

from torch import Tensor


def compute_logit_scale(logits: Tensor) -> Tensor:
    """Return the RMS standard deviation of `logits` across samples."""
    centered = logits - logits.mean(-1, keepdim=True)
    return centered.var(-2, correction=0).mean(-1).sqrt().clamp_min(1e-6)


def standardize_logits(logits: Tensor) -> Tensor:
    return (logits - logits.mean(1, keepdim=True)) / compute_logit_scale(logits)
