"""Validation of the user's side information: the class prior and the user-provided labels."""

import operator
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cowa_plugin.errors import CowaError
from cowa_plugin.scoring import UNKNOWN, UNLABELED

ClassPrior = Literal["even"] | Sequence[float] | np.ndarray | Tensor
SideInformationType = Literal["class shares", "labels", "guide"]


def normalize_class_prior(
    class_prior: ClassPrior | None, num_classes: int, device: torch.device
) -> Tensor | None:
    """Convert `"even"`, counts, percentages or fractions to K proportions that sum to 1."""
    if class_prior is None:
        return None
    try:
        values = (
            torch.ones(num_classes) if str(class_prior) == "even" else torch.as_tensor(class_prior).float()
        )
    except RuntimeError, TypeError, ValueError:
        raise CowaError(
            f'`class_shares` must be "even" or one number per class, got {class_prior!r}'
        ) from None
    if values.shape != (num_classes,):
        raise CowaError(
            f"`class_shares` must have one value for each of the model's {num_classes} classes, "
            f"got {values.numel()}"
        )
    if not (values.isfinite().all() and values.min() >= 0 and values.max() > 0):
        raise CowaError(
            "`class_shares` must be finite, non-negative and not all 0, "
            f"got values from {values.min():g} to {values.max():g}"
        )
    return (values / values.sum()).to(device)


def build_user_labels(
    labels: Mapping[int, int], sample_count: int, num_classes: int, open_set: bool
) -> Tensor:
    """Convert a mapping from sample index to class index to N labels, with `UNLABELED` for the others."""
    try:
        pairs = [(operator.index(index), operator.index(label)) for index, label in labels.items()]
    except AttributeError, TypeError:
        raise CowaError(
            "labels must map an integer sample index to an integer class index, as in {7: 0}"
        ) from None
    user_labels = torch.full((sample_count,), UNLABELED)
    for index, label in pairs:
        if not 0 <= index < sample_count:
            raise CowaError(f"labels has sample index {index}, but the target has {sample_count} samples")
        if label == UNKNOWN and not open_set:
            raise CowaError(
                f"sample {index} has label {UNKNOWN} (unknown), which requires `setting=oda` or opda"
            )
        if not UNKNOWN <= label < num_classes:
            raise CowaError(f"sample {index} has label {label}, but the model has {num_classes} classes")
        user_labels[index] = label
    return user_labels
