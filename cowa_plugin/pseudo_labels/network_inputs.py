"""The input of the posterior network, and the fixed quantities that every block reads.

Shapes use B targets, N samples, K classes, and C = K + 1 columns, of which the last is "unknown". The numbers
here only bring the channels to a similar scale. The weights depend on them, so a change requires retraining.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cowa_plugin.scoring.kernels import compute_rbf_kernel
from cowa_plugin.scoring.logits import compute_logit_scale
from cowa_plugin.scoring.pca import normalize_variance

CHANNEL_COUNT, OPERATOR_COUNT, NOVELTY_SCORE_COUNT = 33, 3, 5
NEAR_NEIGHBOR_COUNT, FAR_NEIGHBOR_COUNT = 4, 20
RIDGE = 1.5
MAX_TRAINED_CLASS_COUNT = 31
LABEL_RBF_GAMMA, LABEL_RIDGE = 0.7, 0.07


class NetworkInputs(NamedTuple):
    """B targets of equal size, with N >= 2."""

    embeddings: Tensor
    """B x N x D."""
    logits: Tensor
    """B x N x K, from the source model."""
    user_labels: Tensor
    """B x L: the true columns of the first L samples."""
    class_prior: Tensor
    """B x K. A row of zeros means that the prior is not given."""
    flags: Tensor
    """B x 3: whether the setting is open, whether it is partial, and whether there is a teacher."""


class SampleGraph(NamedTuple):
    """How the samples of each target relate to each other."""

    operators: Tensor
    """B x 3N x N: kernel ridge regression and two neighbor means. None reads a sample's own value."""
    label_operator: Tensor
    """B x N x L: kernel ridge regression from the labeled samples."""
    unit_embeddings: Tensor
    neighbor_distances: Tensor
    inverse_densities: Tensor
    """B x N x 1 weights that sum to 1, under which a large cluster counts no more than a small one."""


class Context(NamedTuple):
    """What every block reads besides the state. Tensors are B x N x C, or broadcast to that."""

    graph: SampleGraph
    logits: Tensor
    """The standardized source logits, with 0 for "unknown"."""
    column_offsets: Tensor
    """Added to the scores, to rule out "unknown" in a closed set."""
    label_targets: Tensor
    """B x L x C, one-hot."""
    class_prior: Tensor
    is_source_label: Tensor
    is_unknown: Tensor
    novelty_scores: Tensor
    """B x N x `NOVELTY_SCORE_COUNT` standardized scores that rank the samples from known to unknown."""


def build_joint_embeddings(embeddings: Tensor, logits: Tensor) -> Tensor:
    """Concatenate `embeddings` and `logits`, so that a rare class is distinct even in weak features."""
    logits = logits - logits.mean(-1, keepdim=True)
    parts = [normalize_variance(embeddings, 1), normalize_variance(logits, 0.25)]
    return functional.normalize(torch.cat(parts, -1), dim=-1)


def _invert_kernel(kernel: Tensor, ridge: float) -> Tensor:
    identity = torch.eye(kernel.shape[1], device=kernel.device)
    return torch.cholesky_inverse(torch.linalg.cholesky(kernel + ridge * identity))


def _build_graph(inputs: NetworkInputs) -> SampleGraph:
    embeddings = normalize_variance(inputs.embeddings, 1)
    sample_count, label_count = embeddings.shape[1], inputs.user_labels.shape[1]
    identity = torch.eye(sample_count, device=embeddings.device)
    kernel = compute_rbf_kernel(embeddings, embeddings)
    inverse = _invert_kernel(kernel, RIDGE)
    leave_one_out = identity - inverse / inverse.diagonal(dim1=1, dim2=2)[:, :, None]

    unit_embeddings = functional.normalize(embeddings, dim=2)
    similarities = unit_embeddings @ unit_embeddings.mT - 3 * identity
    cosines, neighbors = similarities.topk(min(FAR_NEIGHBOR_COUNT, sample_count - 1))
    near_neighbors = neighbors[:, :, :NEAR_NEIGHBOR_COUNT]
    near_mean = torch.zeros_like(kernel).scatter_(2, near_neighbors, 1 / near_neighbors.shape[2])
    far_mean = torch.zeros_like(kernel).scatter_(2, neighbors, (10 * cosines).softmax(2))

    joint = build_joint_embeddings(embeddings, inputs.logits)
    label_kernel = compute_rbf_kernel(joint, joint[:, :label_count], LABEL_RBF_GAMMA)
    return SampleGraph(
        operators=torch.cat([leave_one_out, near_mean, far_mean], 1),
        label_operator=label_kernel @ _invert_kernel(label_kernel[:, :label_count], LABEL_RIDGE),
        unit_embeddings=unit_embeddings,
        neighbor_distances=1 - cosines[:, :, :NEAR_NEIGHBOR_COUNT].mean(2, keepdim=True),
        inverse_densities=functional.normalize(kernel.sum(2, keepdim=True) ** -2, p=1, dim=1),
    )


def _smooth_values(graph: SampleGraph, values: Tensor) -> Tensor:
    """Average B x N x C `values` over each sample and its neighbors, up to three hops away."""
    far_mean, hops = graph.operators.chunk(OPERATOR_COUNT, 1)[-1], [values]
    for _ in range(3):
        hops.append(far_mean @ hops[-1])
    return torch.stack(hops).mean(0)


def _standardize_columns(values: Tensor) -> Tensor:
    centered = values - values.mean(1, keepdim=True)
    return centered * (centered.square().mean(1, keepdim=True) + 1e-4).rsqrt()


def _compute_neighborhood_evidence(
    graph: SampleGraph, embeddings: Tensor, logits: Tensor
) -> tuple[list[Tensor], Tensor]:
    """Return B x N x K channels that compare a sample with each class's best samples, and its familiarity.

    An absent class has no samples with a high logit, and an unknown sample is near the best of no class.
    """
    debiased = logits - logits.mean(1, keepdim=True)
    smoothed, column_scores = _smooth_values(graph, debiased), _standardize_columns(logits)
    top_logits, top_samples = debiased.topk(max(2, logits.shape[1] // logits.shape[2] // 3), 1)
    prototypes = torch.zeros_like(logits).scatter_(1, top_samples, 1).mT @ graph.unit_embeddings
    cosines = 2 * graph.unit_embeddings @ functional.normalize(prototypes, dim=2).mT
    norms = embeddings.norm(dim=2, keepdim=True)
    norms = (norms / norms.mean(1, keepdim=True).clamp_min(1e-6)).clamp_min(0.1)
    scores = (logits / 2, debiased / 2, debiased / norms / 2, column_scores / 2, cosines)
    familiarity = _smooth_values(graph, torch.stack([values.amax(2) for values in scores], 2))
    column_tops = top_logits.mean(1, keepdim=True)
    channels = [
        smoothed / 2,
        (smoothed - smoothed.amax(1, keepdim=True)) / 2,
        column_tops / 2,
        column_scores / 2,
    ]
    return [values.asinh() for values in (*channels, cosines)], torch.cat([familiarity, norms.log()], 2)


def build_context(inputs: NetworkInputs) -> tuple[Context, Tensor]:
    """Return the context, and the B x N x C x `CHANNEL_COUNT` channels that initialize the state."""
    graph = _build_graph(inputs)
    _, sample_count, class_count = inputs.logits.shape
    label_count = inputs.user_labels.shape[1]
    centered = inputs.logits - inputs.logits.mean(2, keepdim=True)
    scale = compute_logit_scale(centered)[:, None, None]
    logits = centered / scale
    debiased = logits - logits.mean(1, keepdim=True)
    columns = torch.arange(class_count + 1, device=logits.device)
    is_unknown = (columns == class_count).float()
    is_source_label = (columns == logits.argmax(2, keepdim=True)).float()
    label_targets = (columns == inputs.user_labels[:, :, None]).float()
    label_channel = functional.pad(label_targets, (0, 0, 0, sample_count - label_count))
    distances = graph.neighbor_distances
    evidence, familiarity = _compute_neighborhood_evidence(graph, inputs.embeddings, logits)
    class_channels = [
        (logits / 2).asinh(),
        (debiased / 2).asinh(),
        ((logits - graph.inverse_densities.mT @ logits) / 2).asinh(),
        (2 * debiased).softmax(2),
        (logits - logits.amax(2, keepdim=True)).exp(),
        centered.softmax(2),
        (centered / 2).asinh(),
        (class_count * inputs.class_prior[:, None]).log1p(),
        *evidence,
    ]
    sizes = [  # Each is capped at the largest value seen in training.
        math.log(min(sample_count / class_count, 256) / 16) / 2,
        math.log(min(class_count, MAX_TRAINED_CLASS_COUNT) / 6),
        math.log1p(min(label_count, 80)) / 3,
    ]
    channels = [
        *(functional.pad(channel, (0, 1)) for channel in class_channels),
        *(is_source_label, is_unknown, label_channel, label_channel.sum(2, keepdim=True), distances),
        (distances / distances.mean(1, keepdim=True).clamp_min(1e-3)).log1p(),
        (sample_count * graph.inverse_densities).log() / 2,
        *familiarity.asinh().split(1, 2),
        scale.log().clamp(-2, 2),
        *(logits.new_full((), size) for size in sizes),
        *inputs.flags.T[:, :, None, None],
    ]
    offsets = -1e4 * is_unknown * (1 - inputs.flags[:, :1, None])
    logits, class_prior = (functional.pad(values, (0, 1)) for values in (logits, inputs.class_prior[:, None]))
    novelty = -_standardize_columns(familiarity[:, :, :NOVELTY_SCORE_COUNT])
    context = Context(
        graph, logits, offsets, label_targets, class_prior, is_source_label, is_unknown, novelty
    )
    return context, torch.stack(torch.broadcast_tensors(*channels), 3)
