"""Samples for the user to review: active-learning queries, their held-out evaluation, and outlier groups."""

from itertools import chain, zip_longest

import torch
from torch import Tensor
from torch.nn import functional

from cowa_plugin.pseudo_labels.network_inputs import build_joint_embeddings
from cowa_plugin.pseudo_labels.types import SideInformation
from cowa_plugin.pseudo_labels.zero_shot import compute_prior_logits
from cowa_plugin.scoring import UNLABELED
from cowa_plugin.scoring.kernels import compute_rbf_kernel
from cowa_plugin.scoring.pca import subsample_indices
from cowa_plugin.seeding import use_seed

DEFAULT_QUERY_COUNT = 60
INITIAL_QUERY_COUNT = 20  # Random queries start after this many labels.
MAX_POOL_SIZE = 2048  # The number of candidates for representative queries.
MIN_HOLDOUT_COUNT, MAX_HOLDOUT_COUNT = 10, 400
MIN_RESPONSE_RATE = 0.75  # If the user skips more queries, the labeled ones are not a random sample.
MIN_GROUP_SIMILARITY, MAX_GROUPING_SAMPLE_COUNT = 0.25, 2000


def select_queries(
    embeddings: Tensor, logits: Tensor, side_information: SideInformation, count: int
) -> list[int]:
    """Return the indices of up to `count` samples to label next, given the source model's outputs.

    They are representative samples up to `INITIAL_QUERY_COUNT` labels, and then alternate with random ones.
    """
    is_labeled = side_information.answers != UNLABELED
    order = get_random_order(len(embeddings))
    random_indices = order[~is_labeled.cpu()[order]][:count].tolist()
    if len(embeddings) < 2:
        return random_indices
    joint_embeddings = build_joint_embeddings(embeddings, compute_prior_logits(logits, side_information))
    representatives = select_representative_samples(joint_embeddings, is_labeled, count)
    initial_count = max(0, INITIAL_QUERY_COUNT - int(is_labeled.sum()))
    pairs = zip_longest(random_indices, representatives[initial_count:])
    indices = dict.fromkeys(chain(representatives[:initial_count], *pairs))
    return [index for index in indices if index is not None][:count]


def select_representative_samples(embeddings: Tensor, is_labeled: Tensor, count: int) -> list[int]:
    """Return up to `count` unlabeled samples by greedy facility location, large clusters first."""
    pool = subsample_indices(len(embeddings), MAX_POOL_SIZE).to(embeddings.device)
    similarities = compute_rbf_kernel(embeddings[pool], embeddings[pool])
    labeled_similarities = compute_rbf_kernel(embeddings[pool], embeddings[is_labeled][:MAX_POOL_SIZE])
    coverage = functional.pad(labeled_similarities, (0, 1)).amax(1)
    is_selected = is_labeled[pool]
    indices = []
    for _ in range(min(count, int((~is_selected).sum()))):
        best_index = (similarities - coverage).clamp_min_(0).sum(1).masked_fill(is_selected, -1).argmax()
        is_selected[best_index] = True
        coverage = coverage.maximum(similarities[best_index])
        indices.append(int(pool[best_index]))
    return indices


def get_random_order(sample_count: int) -> Tensor:
    """Return the order of the random queries. It depends only on `sample_count`, so all rounds share it."""
    with use_seed("random questions"):
        return torch.randperm(sample_count)


def select_holdout_indices(is_labeled: Tensor) -> Tensor:
    """Return the labeled samples in the longest prefix of the random order that meets `MIN_RESPONSE_RATE`.

    The result is empty if there are fewer than `MIN_HOLDOUT_COUNT`.
    """
    order = get_random_order(len(is_labeled))[:MAX_HOLDOUT_COUNT]
    response_rates = is_labeled[order].cumsum(0) / torch.arange(1, len(order) + 1)
    end_indices = (is_labeled[order] & (response_rates >= MIN_RESPONSE_RATE)).nonzero()[:, 0]
    prefix = order[: int(end_indices[-1]) + 1 if len(end_indices) else 0]
    indices = prefix[is_labeled[prefix]]
    return indices if len(indices) >= MIN_HOLDOUT_COUNT else indices[:0]


def group_similar_samples(embeddings: Tensor, mask: Tensor) -> list[Tensor]:
    """Cluster the samples in `mask` by average linkage, and return each group's indices, largest first."""
    from scipy.cluster.hierarchy import fclusterdata

    indices = mask.nonzero()[:, 0].cpu()
    if len(indices) < 2:
        return [indices] if len(indices) else []
    embeddings = functional.normalize(embeddings.cpu()[indices] + 1e-9, dim=1)
    subset = embeddings[subsample_indices(len(indices), MAX_GROUPING_SAMPLE_COUNT)]
    clusters = fclusterdata(subset.numpy(), 1 - MIN_GROUP_SIMILARITY, "distance", "cosine", method="average")
    groups = torch.from_numpy(clusters)[(embeddings @ subset.T).argmax(1)]
    return sorted((indices[groups == group] for group in groups.unique()), key=len, reverse=True)
