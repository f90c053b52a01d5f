"""Cosine k-nearest neighbors, computed in blocks to avoid an N x N matrix."""

import torch
from torch import Tensor

BLOCK_ELEMENT_COUNT = 2**22


@torch.no_grad()
def find_nearest_neighbors(bank: Tensor, count: int, indices: Tensor) -> Tensor:
    """Return the `count` nearest neighbors in the L2-normalized `bank` of the samples at `indices`.

    A sample is not its own neighbor, and a small bank yields fewer columns.
    """
    block_size = max(1, BLOCK_ELEMENT_COUNT // len(bank))
    count = min(count, len(bank) - 1)
    neighbor_indices = indices.new_empty(len(indices), count)
    # All blocks share one buffer: small allocations between new buffers would fragment the heap.
    buffer = bank.new_empty(min(block_size, len(indices)), len(bank))
    for block, output in zip(indices.split(block_size), neighbor_indices.split(block_size), strict=True):
        similarities = torch.mm(bank[block], bank.T, out=buffer[: len(block)])
        output.copy_(similarities.scatter_(1, block[:, None], -torch.inf).topk(count).indices)
    return neighbor_indices
