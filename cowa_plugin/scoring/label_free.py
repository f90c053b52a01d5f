"""Label-free scores for model selection. A higher score predicts a better model."""

import torch
from torch import Tensor
from torch.nn import functional

from cowa_plugin.scoring.confidence import entropy, jmds

SND_TEMPERATURE = 0.05


def compute_label_free_scores(features: Tensor, logits: Tensor) -> dict[str, float]:
    """Return the scores that depend only on one model's N x D `features` and N x K `logits`."""
    probabilities = logits.softmax(1)
    mean_entropy = float(entropy(logits).mean())
    return {
        "entropy": -mean_entropy,
        "infomax": float(torch.special.entr(probabilities.mean(0)).sum()) - mean_entropy,
        "snd": compute_snd(probabilities),
        "jmds": float(jmds(features, logits)[1].mean()),
    }


def compute_snd(probabilities: Tensor) -> float:
    """Return the soft neighborhood density of N x K `probabilities`, using O(N^2) memory."""
    normalized = functional.normalize(probabilities, dim=1)
    similarities = (normalized @ normalized.T / SND_TEMPERATURE).fill_diagonal_(-1e4)
    return float(entropy(similarities).mean())
