"""Extraction of a full target's features, reduced by PCA so that they fit in memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from cowa_plugin.data.inputs import BatchSource
from cowa_plugin.scoring.pca import MAX_PCA_SAMPLE_COUNT, fit_pca, subsample_indices


@torch.no_grad()
def extract_pca_features(
    inputs: BatchSource, max_dim: int, network: Callable[[Tensor], Tensor] = lambda batch: batch
) -> Tensor:
    """Return the output of `network` on `inputs`, projected onto at most `max_dim` principal components."""

    def extract_features(subset: BatchSource) -> Tensor:
        return torch.cat(list(map(network, subset.iter_test_batches())))

    samples = extract_features(inputs.select_samples(subsample_indices(len(inputs), MAX_PCA_SAMPLE_COUNT)))
    project = fit_pca(samples, max(1, min(max_dim, len(samples) - 1)))
    if len(samples) == len(inputs):
        return project(samples)
    return torch.cat([project(extract_features(block)) for block in inputs.iter_blocks()])
