"""Extends a posterior from a random subset of a large target to all of its samples."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import LBFGS

from cowa_plugin.scoring.logits import standardize_logits
from cowa_plugin.scoring.pca import normalize_variance

ITERATION_COUNT = 40


def extrapolate_posterior(
    probabilities: Tensor, indices: Tensor, embeddings: Tensor, logits: Tensor
) -> Tensor:
    """Return N x (K + 1) probabilities, from a softmax regression fitted to `probabilities[indices]`.

    A column's score is linear in the embeddings, the largest logit and its own logit. Cross-entropy is a
    proper scoring rule, so the result is as calibrated as `probabilities`. The rows at `indices` are kept.
    """
    logits = standardize_logits(logits)
    top_logits = normalize_variance(logits.amax(1, keepdim=True), 1)
    embeddings = normalize_variance(embeddings, embeddings.shape[1])
    features = torch.cat([embeddings, top_logits, torch.ones_like(top_logits)], 1)
    logits = functional.pad(logits, (0, 1))
    targets, fitted_features, fitted_logits = probabilities[indices], features[indices], logits[indices]
    weight, logit_weight = logits.new_zeros(features.shape[1], logits.shape[1]), logits.new_ones(())

    def compute_loss() -> float:
        """Set the gradients by hand, so that the caller's autograd mode does not matter."""
        log_probabilities = (fitted_features @ weight + logit_weight * fitted_logits).log_softmax(1)
        errors = (log_probabilities.exp() - targets) / len(indices)
        weight.grad, logit_weight.grad = fitted_features.T @ errors, (errors * fitted_logits).sum()
        return -float((targets * log_probabilities).sum()) / len(indices)

    LBFGS([weight, logit_weight], max_iter=ITERATION_COUNT, line_search_fn="strong_wolfe").step(compute_loss)
    scores = logits.mul_(logit_weight).addmm_(features, weight)
    scores[:, targets.amax(0) == 0] = -torch.inf  # "Unknown" in a closed set.
    return scores.softmax(1).index_copy_(0, indices, targets)
