"""Decides which labels are a random sample of the target, since nothing records how they were chosen."""

from typing import NamedTuple

import torch
from torch import Tensor

from cowa_plugin.pseudo_labels import SideInformation, queries
from cowa_plugin.scoring import UNLABELED

SIGNIFICANCE_LEVEL = 0.0005  # For each of three tests.


class LabeledSample(NamedTuple):
    labels: Tensor
    """N class indices, with `UNLABELED` outside the sample."""
    is_random: bool


def select_labeled_sample(
    labels: Tensor, is_trained: Tensor, embeddings: Tensor, logits: Tensor
) -> LabeledSample:
    """Return the `labels` that may score a model with these outputs. All arguments have N rows, on the CPU.

    If they are from the active-learning queries, only those of the random queries remain.
    """
    is_labeled = (labels != UNLABELED) & ~is_trained
    if not is_labeled.any() or is_labeled.equal(~is_trained):
        return LabeledSample(labels.masked_fill(is_trained, UNLABELED), True)
    if _has_active_query_labels(is_labeled | is_trained, embeddings, logits):
        indices = queries.select_holdout_indices(is_labeled | is_trained)
        is_labeled &= torch.zeros_like(is_labeled).index_fill(0, indices, True)
    confidence = logits[~is_trained].log_softmax(1).amax(1)
    is_biased = is_labeled.any() and _is_biased(is_labeled[~is_trained], embeddings[~is_trained], confidence)
    return LabeledSample(labels.where(is_labeled, UNLABELED), not is_biased)


def _has_active_query_labels(is_labeled: Tensor, embeddings: Tensor, logits: Tensor) -> bool:
    """Return whether more of the first queries are labeled than chance explains."""
    from scipy.stats import hypergeom

    side_information = SideInformation(torch.full(is_labeled.shape, UNLABELED))
    label_count = int(is_labeled.sum())
    query_count = min(max(label_count, queries.INITIAL_QUERY_COUNT), queries.DEFAULT_QUERY_COUNT)
    indices = queries.select_queries(embeddings, logits, side_information, query_count)
    overlap = int(is_labeled[indices].sum())
    return hypergeom.sf(overlap - 1, len(is_labeled), len(indices), label_count) < SIGNIFICANCE_LEVEL


def _is_biased(is_labeled: Tensor, embeddings: Tensor, confidence: Tensor) -> bool:
    """Return whether the labeled samples differ from the others, in their mean embedding or confidence."""
    from scipy.stats import chi2, mannwhitneyu

    centered = (embeddings - embeddings.mean(0)).double()
    covariance = centered.T @ centered / len(centered)
    label_count = int(is_labeled.sum())
    noise = covariance.trace() * (len(centered) - label_count) / (label_count * (len(centered) - 1))
    dim = covariance.trace().square() / covariance.square().sum()
    p_values = (
        chi2.sf(float(dim * centered[is_labeled].mean(0).square().sum() / noise), float(dim)),
        mannwhitneyu(confidence[is_labeled], confidence[~is_labeled], method="asymptotic").pvalue,
    )
    return any(p_value < SIGNIFICANCE_LEVEL for p_value in p_values)
