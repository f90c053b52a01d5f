"""The CoWA paper's class filter for partial-set adaptation."""

import torch
from torch import Tensor

from cowa_plugin.scoring.mixture import compute_log_posterior


def filter_classes_by_size(features: Tensor, logits: Tensor, threshold: float) -> Tensor:
    """Return the mask of retained classes.

    The mixture is refitted until every class has `threshold * N / (number of remaining classes)` samples.
    """
    classes = torch.arange(logits.shape[1], device=logits.device)
    while True:
        labels = compute_log_posterior(features, logits[:, classes]).argmax(1)
        class_counts = labels.bincount(minlength=len(classes))
        is_retained = class_counts >= min(threshold * len(features) / len(classes), int(class_counts.max()))
        if is_retained.all():
            return classes.bincount(minlength=logits.shape[1]).bool()
        classes = classes[is_retained]
