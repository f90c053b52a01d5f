"""Blending of CLIP's zero-shot similarities with the source model's logits, weighted by their reliability."""

from torch import Tensor
from torch.nn import functional

from cowa_plugin.pseudo_labels.constants import CONSTANTS
from cowa_plugin.pseudo_labels.types import SideInformation
from cowa_plugin.scoring.logits import compute_logit_scale, standardize_logits


def compute_zero_shot_weight(logits: Tensor, similarities: Tensor) -> float:
    """Return the weight in [0, 1] of CLIP's N x K `similarities` in a blend with the model's `logits`."""
    model_logits, clip_logits = standardize_logits(logits), standardize_logits(similarities)
    correlation = functional.cosine_similarity(
        _center_columns(model_logits), _center_columns(clip_logits), dim=0
    )
    reliability = _apply_ramp(compute_logit_scale(similarities), *CONSTANTS.zero_shot_scale_range)
    reliability *= _apply_ramp(correlation, *CONSTANTS.zero_shot_correlation_range)
    model_margin, clip_margin = _compute_squared_margin(model_logits), _compute_squared_margin(clip_logits)
    total_margin = clip_margin + CONSTANTS.zero_shot_model_weight * model_margin
    return float(reliability * clip_margin / total_margin.clamp_min(1e-12))


def blend_logits(logits: Tensor, similarities: Tensor, weight: float) -> Tensor:
    """Interpolate from `logits` to `similarities` by `weight`, on the scale of `logits`."""
    blended = standardize_logits(logits).lerp(standardize_logits(similarities), weight)
    return standardize_logits(blended) * compute_logit_scale(logits)


def compute_prior_logits(logits: Tensor, side_information: SideInformation) -> Tensor:
    """Return the source model's `logits`, blended with the zero-shot similarities if there are any."""
    similarities = side_information.name_cosines
    if similarities is None:
        return logits
    return blend_logits(logits, similarities, compute_zero_shot_weight(logits, similarities))


def _apply_ramp(value: Tensor, low: float, high: float) -> float:
    """Return 0 up to `low`, rising linearly to 1 at `high`."""
    return float(((value - low) / (high - low)).clamp(0, 1))


def _center_columns(logits: Tensor) -> Tensor:
    return (logits - logits.mean(0)).flatten()


def _compute_squared_margin(logits: Tensor) -> Tensor:
    return logits.topk(2).values.diff().mean().square()
