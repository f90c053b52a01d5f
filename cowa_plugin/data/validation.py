"""Split labeled samples into training and validation sets, with near-duplicates on one side."""

import logging

import torch
from torch import Tensor
from torch.nn import functional

from cowa_plugin.data.inputs import BatchSource, LabeledBatchSource

logger = logging.getLogger(__name__)

MAX_DUPLICATE_DISTANCE = 0.25
"""Relative to the root-mean-square distance between samples of the same class."""
_THUMBNAIL_SIZE = 16
_PROJECTION_DIM = 128
_QUERY_BATCH_SIZE = 256


def split_validation_indices(source: LabeledBatchSource) -> tuple[Tensor, Tensor]:
    """Return the validation indices, about a tenth of `source`, and the training indices, in random order."""
    permutation = torch.randperm(len(source.inputs))
    labels = source.labels.cpu()
    vectors = _project_samples(source.inputs)
    members_by_label = labels.argsort(stable=True).split(labels.bincount().tolist())
    finders = {
        label: _GroupFinder(vectors, members)
        for label, members in enumerate(members_by_label)
        if len(members)
    }
    is_visited, is_validation = torch.zeros(2, len(labels), dtype=torch.bool)
    requested_count, selected_count, duplicate_count = len(labels) // 10, 0, 0
    for index in permutation.tolist():
        if selected_count >= requested_count:
            break
        if not is_visited[index]:
            finder = finders[int(labels[index])]
            group = finder.find_group(index)
            is_visited[group] = True
            duplicate_count += len(group) - 1
            # A large group stays in training, which would otherwise lose most of a class.
            if len(group) <= max(1, min(2 * requested_count, len(finder.members) // 2)):
                is_validation[group] = True
                selected_count += len(group)
    if duplicate_count:
        logger.info("near-duplicate images are kept on one side of the validation split")
    return permutation[is_validation[permutation]], permutation[~is_validation[permutation]]


def _project_samples(inputs: BatchSource) -> Tensor:
    """Return a random projection of each sample's features or thumbnail, which preserves distances."""
    projection = None
    blocks = []
    for batch in inputs.iter_test_batches():
        vectors = (
            functional.adaptive_avg_pool2d(batch, _THUMBNAIL_SIZE) if batch.ndim == 4 else batch
        ).flatten(1)
        if projection is None:
            generator = torch.Generator().manual_seed(0)
            projection = torch.randn(vectors.shape[1], _PROJECTION_DIM, generator=generator).to(batch.device)
        blocks.append(vectors @ projection)
    return torch.cat(blocks).cpu()


class _GroupFinder:
    """Finds the connected components of near-duplicates, such as video frames, in one class."""

    def __init__(self, vectors: Tensor, members: Tensor) -> None:
        self.members = members
        self.vectors = vectors[members] - vectors[members].mean(0)
        self.squared_norms = self.vectors.square().sum(1)
        self.squared_radius = MAX_DUPLICATE_DISTANCE**2 * 2 * self.squared_norms.mean()

    def find_group(self, index: int) -> Tensor:
        is_in_group = is_new = self.members == index
        while is_new.any():
            is_near = torch.zeros_like(is_new)
            for queries in is_new.nonzero()[:, 0].split(_QUERY_BATCH_SIZE):
                products = self.vectors[queries] @ self.vectors.T
                distances = self.squared_norms[queries, None] + self.squared_norms - 2 * products
                is_near |= (distances <= self.squared_radius).any(0)
            is_new = is_near & ~is_in_group
            is_in_group = is_in_group | is_near
        return self.members[is_in_group]
