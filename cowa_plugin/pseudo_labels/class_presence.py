"""Which classes a target has, and whether they are balanced."""

import math

import torch
from torch import Tensor

from cowa_plugin.pseudo_labels.constants import CONSTANTS

MIN_BALANCED_CLASS_COUNT = 4  # Centering the features splits any target evenly between fewer classes.


def find_majority_classes(class_sizes: Tensor) -> Tensor:
    """Return the mask of the classes that are large enough to be clustered."""
    return class_sizes >= CONSTANTS.majority_class_size * _compute_typical_size(class_sizes)


def is_balanced(class_sizes: Tensor, class_count: int) -> bool:
    """Return whether the entropy of `class_sizes` is near that of `class_count` equal classes."""
    if class_count < MIN_BALANCED_CLASS_COUNT:
        return False
    entropy = float(torch.special.entr(class_sizes / class_sizes.sum()).sum())
    return abs(entropy / math.log(class_count) - 1) <= CONSTANTS.balance_tolerance


def find_present_classes(presence: Tensor, scores: Tensor, source_logits: Tensor) -> Tensor:
    """Return the mask of the classes in a partial target, from their probability of `presence`.

    Beside balanced classes, a small class is usually a subcluster of one of them. There it also needs the
    source model's support: a large margin where the N x K decision `scores` and `source_logits` agree.
    """
    labels = scores.argmax(1)
    sizes = labels.bincount(minlength=len(presence))
    presence = presence * (sizes > 0)
    is_present = presence >= presence.max().clamp_max(CONSTANTS.min_class_presence)

    top_logits, top_classes = source_logits.topk(2)
    margins = top_logits[:, 0] - top_logits[:, 1]
    agreements = (labels == top_classes[:, 0]).to(margins.dtype)
    terms = torch.stack([margins * agreements / margins.median().clamp_min(1e-6), agreements], 1)
    margin_sums, counts = terms.new_zeros(len(sizes), 2).index_put((labels,), terms, accumulate=True).T
    relative_sizes = sizes / _compute_typical_size(sizes)
    is_supported = relative_sizes + margin_sums / counts.clamp_min(1) >= CONSTANTS.min_class_support
    is_supported = is_present & (is_supported | (relative_sizes >= 2 * CONSTANTS.majority_class_size))

    supported_sizes = scores.masked_fill(~is_supported, -torch.inf).argmax(1).bincount()
    return is_supported if is_balanced(supported_sizes, int(is_supported.sum())) else is_present


def _compute_typical_size(class_sizes: Tensor) -> Tensor:
    """Return the size of the average sample's class."""
    return class_sizes.square().sum() / class_sizes.sum().clamp_min(1)
