"""Exact k-means with two clusters in one dimension."""

import torch
from torch import Tensor


def fit_two_means(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lower and upper centroid of the split of `values` with minimum within-cluster variance."""
    sorted_values = values.double().sort().values
    if sorted_values[0] == sorted_values[-1]:
        return sorted_values[0], sorted_values[0]
    lower_counts = torch.arange(1, len(sorted_values), device=values.device)
    upper_counts = len(sorted_values) - lower_counts
    lower_sums = sorted_values.cumsum(0)[:-1]
    lower_means = lower_sums / lower_counts
    upper_means = (sorted_values.sum() - lower_sums) / upper_counts
    split_index = (lower_counts * upper_counts * (upper_means - lower_means).square()).argmax()
    return lower_means[split_index], upper_means[split_index]
