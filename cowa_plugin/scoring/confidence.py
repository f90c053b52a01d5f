"""JMDS (Eq. 3-6) and the confidence scores that the paper compares it with (Eq. 2)."""

import math
from collections.abc import Callable

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from cowa_plugin.errors import CowaError
from cowa_plugin.scoring.centroids import compute_centroid_similarities, predict_centroid_labels
from cowa_plugin.scoring.mixture import compute_log_posterior

ScoreFunction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def jmds(features: Tensor | ArrayLike, logits: Tensor | ArrayLike) -> tuple[Tensor, Tensor]:
    """Return CoWA's pseudo-labels and their Joint Model-Data Structure (JMDS) confidence scores.

    The samples are scored jointly: a Gaussian mixture is fitted to all of them, and the scores are normalized
    by the largest log-probability gap. See Lee, Jung, Yim and Yoon, "Confidence Score for Source-Free
    Unsupervised Domain Adaptation", ICML 2022.

    Args:
        features: The N x D input of the model's last layer.
        logits: The N x K output of that layer.

    Returns:
        N class indices and N scores in [0, 1], on the device of `features`.

    Raises:
        CowaError: If an argument is not a finite, non-empty matrix, or if the row counts differ.
    """
    features, logits = _validate_matrix("features", features), _validate_matrix("logits", logits)
    if len(features) != len(logits):
        raise CowaError(
            f"features and logits must have the same number of rows, got {len(features)} and {len(logits)}"
        )
    logits = logits.to(features.device)
    with torch.autocast(features.device.type, enabled=False):  # The covariances need float32.
        labels, gaps = compute_lpg(features, logits)
    return labels, gaps * _gather_probabilities(logits, labels)


def _validate_matrix(name: str, values: Tensor | ArrayLike) -> Tensor:
    matrix = torch.as_tensor(values).detach().float()
    if matrix.ndim != 2 or not matrix.numel():
        raise CowaError(
            f"{name} must be a non-empty matrix with one row per sample, got shape {tuple(matrix.shape)}"
        )
    if not matrix.isfinite().all():
        raise CowaError(f"{name} must be finite, got NaN or infinity")
    return matrix


def _gather_probabilities(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.softmax(1).gather(1, labels[:, None])[:, 0]


def compute_lpg(features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mixture's labels and the top-2 log-probability gap, scaled to [0, 1] (Eq. 3, 4)."""
    if logits.shape[1] == 1:  # A single class has no gap, so the confidence is 1.
        return logits.argmax(1), logits.new_ones(len(logits))
    top_values, top_classes = compute_log_posterior(features, logits).topk(2)
    gaps = top_values[:, 0] - top_values[:, 1]
    return top_classes[:, 0], (gaps / gaps.max().clamp_min(1e-12)).float()


def compute_ppl(features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mixture's labels and the model's probability for each (Eq. 5)."""
    labels, _ = compute_lpg(features, logits)
    return labels, _gather_probabilities(logits, labels)


def entropy(logits: Tensor) -> Tensor:
    """Compute the entropy of the softmax of each row.

    Args:
        logits: An N x K tensor.

    Returns:
        N entropies, in nats.
    """
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def compute_scaled_entropy(logits: Tensor) -> Tensor:
    """Return each row's entropy divided by `log K`, in [0, 1]."""
    return entropy(logits) / math.log(max(2, logits.shape[1]))


def _compute_cosine_score(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    similarities = compute_centroid_similarities(features, functional.one_hot(labels))
    return labels, (1 + similarities.gather(1, labels[:, None])[:, 0]) / 2


SCORES: dict[str, ScoreFunction] = {
    "maxprob": lambda features, logits: (logits.argmax(1), logits.softmax(1).amax(1)),
    "entropy": lambda features, logits: (logits.argmax(1), 1 - compute_scaled_entropy(logits)),
    "shot-cosine": lambda features, logits: _compute_cosine_score(
        features, predict_centroid_labels(features, logits)
    ),
    "mixture-cosine": lambda features, logits: _compute_cosine_score(
        features, compute_lpg(features, logits)[0]
    ),
    "ppl": compute_ppl,
    "lpg": compute_lpg,
    "jmds": jmds,
}
"""The paper's seven combinations of pseudo-label and confidence score (Table 10)."""
