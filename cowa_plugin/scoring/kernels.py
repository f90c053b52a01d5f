"""The RBF kernel, with a bandwidth relative to the data."""

import torch
from torch import Tensor

RBF_GAMMA = 2.5


def compute_rbf_kernel(embeddings: Tensor, landmarks: Tensor, gamma: float = RBF_GAMMA) -> Tensor:
    """Return exp(-gamma * squared distance / mean squared distance) for N `embeddings` and M `landmarks`."""
    mean_squared_distance = 2 * embeddings.var(-2, correction=0, keepdim=True).sum(-1, keepdim=True)
    distances = torch.cdist(embeddings, landmarks)
    return distances.square_().mul_(-gamma / mean_squared_distance.clamp_min(1e-12)).exp_()
