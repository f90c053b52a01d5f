"""Runs the trained posterior networks on a target of any size, in chunks of bounded size."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from cowa_plugin.pseudo_labels.extrapolation import extrapolate_posterior
from cowa_plugin.pseudo_labels.network import PosteriorNetwork
from cowa_plugin.pseudo_labels.network_inputs import NetworkInputs, build_context
from cowa_plugin.scoring import UNLABELED
from cowa_plugin.scoring.centroids import compute_centroid_similarities
from cowa_plugin.scoring.logits import standardize_logits
from cowa_plugin.scoring.pca import get_sufficient_sample_count, subsample_indices
from cowa_plugin.seeding import use_seed

WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")
# Each name is the start of the file's SHA-256, so that new weights change this module's code fingerprint.
WEIGHT_NAMES = ("d4f16094", "f41abeb2", "45cc1360")
MAX_CHUNK_SAMPLE_COUNT, MAX_CHUNK_CLASS_COUNT, MAX_CHUNK_LABEL_COUNT = 1024, 128, 512
MAX_ENSEMBLE_CHUNK_COUNT = 4  # With more chunks, the networks take turns, and training averages them.
MIN_SUBSET_CLASS_SIZE = 8
SINKHORN_ITERATION_COUNT = 15


class Posterior(NamedTuple):
    probabilities: Tensor
    """N x (K + 1) values, of which the last column is "unknown"."""
    decision_scores: Tensor
    """Log probabilities weighted by the cost of each error."""
    class_presence: Tensor
    """The probability that each of the K classes has a sample in the target."""


@cache
def load_networks(device: torch.device) -> Sequence[PosteriorNetwork]:
    """Return the ensemble. Each member was trained with other datasets held out."""
    with use_seed("posterior networks"):  # Initialization must not advance the caller's generator.
        networks = [PosteriorNetwork().float() for _ in WEIGHT_NAMES]
    for network, name in zip(networks, WEIGHT_NAMES, strict=True):
        network.load_state_dict(load_file(WEIGHTS_DIRECTORY / f"{name}.safetensors"))
    return [network.to(device) for network in networks]


@torch.no_grad()
def estimate_posterior(
    embeddings: Tensor, logits: Tensor, user_labels: Tensor, class_prior: Tensor | None, flags: Sequence[bool]
) -> Posterior:
    """Return the mean posterior of the ensemble.

    Args:
        embeddings: N x D.
        logits: N x K, from the source model.
        user_labels: N class indices, `UNKNOWN` or `UNLABELED`.
        class_prior: K positive proportions that sum to 1, if they are known.
        flags: As in `NetworkInputs`.
    """
    sample_count, class_count = logits.shape
    is_labeled = user_labels != UNLABELED
    label_columns = user_labels % (class_count + 1)
    subset = _sample_subset(logits, ~is_labeled)
    # The only sample of a chunk keeps the source model's probabilities.
    tables = [functional.pad(logits.softmax(1), (0, 1)) for _ in range(2)]
    class_presence = logits.new_zeros(class_count)
    networks, chunks = load_networks(logits.device), list(_iter_chunks(embeddings, logits, subset))
    for chunk_index, (samples, classes) in enumerate(chunks):
        columns = functional.pad(classes, (0, 1), value=class_count)
        labeled = (is_labeled & torch.isin(label_columns, columns)).nonzero()[:, 0]
        labeled = labeled[subsample_indices(len(labeled), MAX_CHUNK_LABEL_COUNT)]
        indices = torch.cat([labeled, samples])
        if len(indices) < 2:
            class_presence[logits[samples].argmax(1)] = 1
            continue
        chunk_prior = class_prior if len(classes) == class_count else None
        inputs = NetworkInputs(
            embeddings[indices][None],
            logits[indices][None, :, classes],
            torch.searchsorted(columns, label_columns[labeled])[None],
            logits.new_zeros(1, len(classes)) if chunk_prior is None else chunk_prior[None],
            logits.new_tensor([flags]),
        )
        is_shared = len(chunks) > MAX_ENSEMBLE_CHUNK_COUNT
        outputs, presence = _run_ensemble(
            [networks[chunk_index % len(networks)]] if is_shared else networks, inputs
        )
        class_presence[classes] = class_presence[classes].maximum(presence)
        for table, values in zip(tables, outputs, strict=True):
            table[samples] = 0
            table[samples[:, None], columns] = values[len(labeled) :]
    if len(subset) < sample_count - is_labeled.sum():
        tables = [extrapolate_posterior(table, subset, embeddings, logits) for table in tables]
    for table in tables:
        if class_prior is not None:
            _match_class_prior(table[:, :-1], class_prior)
        table[is_labeled] = functional.one_hot(label_columns[is_labeled], class_count + 1).float()
    return Posterior(tables[0], tables[1].log_(), class_presence)


def _run_ensemble(networks: Sequence[PosteriorNetwork], inputs: NetworkInputs) -> tuple[Tensor, Tensor]:
    """Return one target's mean posterior and cost-weighted posterior (2 x N x C), and class presence."""
    with torch.autocast(inputs.logits.device.type, enabled=False):
        context, channels = build_context(inputs)
        outputs = [network(context, channels) for network in networks]
    scores = [torch.cat([output.posterior_scores[-1], output.decision_scores]) for output in outputs]
    presence_scores = torch.cat([output.presence_scores for output in outputs])
    return torch.stack(scores).softmax(3).mean(0), presence_scores.sigmoid().mean(0)


def _sample_subset(logits: Tensor, candidate_mask: Tensor) -> Tensor:
    """Return the shuffled indices of enough candidates, with a few of each class that the model predicts."""
    with use_seed("posterior chunks"):
        order = torch.randperm(len(logits)).to(logits.device)
    order = order[candidate_mask[order]]
    labels, positions = logits.argmax(1)[order].sort(stable=True)
    class_ranks = torch.arange(len(labels), device=logits.device) - torch.searchsorted(labels, labels)
    is_selected = torch.empty_like(labels, dtype=torch.bool)
    is_selected[positions] = class_ranks < MIN_SUBSET_CLASS_SIZE
    is_selected[: get_sufficient_sample_count(logits.shape[1])] = True
    return order[is_selected]


def _iter_chunks(embeddings: Tensor, logits: Tensor, indices: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Partition the shuffled sample `indices`, and yield each part with its sorted candidate classes.

    With many classes, a random part would have too few samples of each. The samples are then first grouped by
    their best class, by logit and centroid similarity. A group has twice as many candidates as classes.
    """
    class_count = logits.shape[1]
    if class_count <= MAX_CHUNK_CLASS_COUNT:
        for samples in _split_indices(indices):
            yield samples, torch.arange(class_count, device=logits.device)
        return
    # The mean group fills three quarters of a chunk or less, so that few groups are split.
    group_count = max(2 * class_count / MAX_CHUNK_CLASS_COUNT, len(indices) / (0.75 * MAX_CHUNK_SAMPLE_COUNT))
    similarities = compute_centroid_similarities(embeddings, logits.softmax(1))
    scores = standardize_logits(similarities).add_(standardize_logits(logits))
    groups = scores.argmax(1)[indices] % math.ceil(group_count)
    candidate_count = math.ceil(2 * class_count / group_count)
    for group in groups.unique():
        for samples in _split_indices(indices[groups == group]):
            margins = (scores[samples] - scores[samples].amax(1, keepdim=True)).amax(0)
            yield samples, margins.topk(candidate_count).indices.sort().values


def _split_indices(indices: Tensor) -> Sequence[Tensor]:
    return indices.tensor_split(math.ceil(len(indices) / MAX_CHUNK_SAMPLE_COUNT)) if len(indices) else ()


def _match_class_prior(probabilities: Tensor, class_prior: Tensor) -> None:
    """Scale the columns in place to the proportions `class_prior`, keeping the row sums (Sinkhorn)."""
    row_sums = probabilities.sum(1, keepdim=True)
    probabilities.clamp_min_(1e-12)
    for _ in range(SINKHORN_ITERATION_COUNT):
        probabilities *= class_prior / probabilities.sum(0).clamp_min(1e-30)
        probabilities *= row_sums / probabilities.sum(1, keepdim=True).clamp_min(1e-30)
