"""The posterior network. It is equivariant in samples and in classes, so it takes any N and K.

Its state has one vector for each sample and column. `network_inputs.py` defines the shapes, and
`benchmarks/train_pseudo_labeler.py` trains the weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cowa_plugin.pseudo_labels.network_inputs import (
    CHANNEL_COUNT,
    NOVELTY_SCORE_COUNT,
    OPERATOR_COUNT,
    Context,
)

BLOCK_COUNT, STATE_DIM, HIDDEN_DIM = 6, 16, 32
MESSAGE_DIM = 2  # The number of learned channels that the operators propagate beside the posterior.
# One for each statistic of `_compute_statistics`. Training starts from plain label propagation.
INITIAL_COEFFICIENTS = (0.3, 0.5, 0.2, 0.5, 0.2, -0.2, 0.0, 0.0, 0.8, 0.5)


class NetworkOutputs(NamedTuple):
    posterior_scores: list[Tensor]
    """The B x N x C logits of the posterior after each block. The last is the result."""
    decision_scores: Tensor
    """The result plus the log cost of missing each column. Their argmax minimizes the expected cost."""
    presence_scores: Tensor
    """The B x K logits of the probability that each class has a sample in the target."""


class _Assignment(NamedTuple):
    """The soft assignment of samples to columns that a block starts from."""

    predicted: Tensor
    posterior: Tensor
    """`predicted`, with the user labels in the first rows."""
    class_sizes: Tensor
    log_class_sizes: Tensor
    """Relative to the mean size."""
    class_weights: Tensor
    """`posterior`, scaled to average over the samples of each class."""
    balanced_weights: Tensor
    """B x N x 1 weights under which all present classes count equally."""

    @classmethod
    def from_scores(cls, scores: Tensor, label_targets: Tensor) -> _Assignment:
        predicted = scores.softmax(2)
        posterior = torch.cat([label_targets, predicted[:, label_targets.shape[1] :]], 1)
        sizes = posterior.sum(1, keepdim=True)
        class_weights = posterior / (sizes + 1)
        balanced_weights = functional.normalize(class_weights.sum(2, keepdim=True), p=1, dim=1)
        log_sizes = _compute_log_ratio(sizes / scores.shape[1])
        return cls(predicted, posterior, sizes, log_sizes, class_weights, balanced_weights)


def _compute_log_ratio(proportions: Tensor) -> Tensor:
    """Return a smoothed logarithm of class `proportions` over the uniform proportion."""
    return (proportions.shape[2] * proportions + 0.05).log() / 2


def _compute_centroid_cosines(unit_embeddings: Tensor, weights: Tensor) -> Tensor:
    """Return each sample's cosine to each weighted class centroid, computed without that sample."""
    sums = weights.mT @ unit_embeddings
    products = unit_embeddings @ sums.mT
    squared_norms = sums.square().sum(2)[:, None] - 2 * weights * products + weights.square()
    return (products - weights) * (squared_norms.clamp_min(0) + 0.1).rsqrt()


def _compute_statistics(
    context: Context, assignment: _Assignment, votes: Tensor, attention: Tensor
) -> Tensor:
    """Stack the kinds of evidence that a sample belongs to a column, on a last dimension."""
    graph, logits, predicted = context.graph, context.logits, assignment.predicted
    cosines = _compute_centroid_cosines(graph.unit_embeddings, assignment.posterior)
    prototype_weights = 8 * (2 * logits + 4 * attention).softmax(1)
    label_residuals = context.label_targets - predicted[:, : context.label_targets.shape[1]]
    prior_error = _compute_log_ratio(context.class_prior) - assignment.log_class_sizes
    statistics = [
        logits / 2,
        (logits - assignment.balanced_weights.mT @ logits) / 2,
        (predicted + 1e-3).log() / 4,
        votes,
        (votes.clamp_min(0) + 0.05).log() / 2,
        assignment.log_class_sizes,
        2 * (cosines - cosines.amax(2, keepdim=True)),
        2 * _compute_centroid_cosines(graph.unit_embeddings, prototype_weights),
        2 * graph.label_operator @ label_residuals,
        prior_error * context.class_prior.sum(2, keepdim=True),
    ]
    return torch.stack(torch.broadcast_tensors(*statistics), 3)


class _Block(nn.Module):
    """One refinement. Its scores are a weighted sum of statistics, plus a readout of the new state.

    The weights of that sum depend on a summary of the whole target, so the network decides for each target
    how far to trust the source model, the clusters and the class sizes.
    """

    def __init__(self) -> None:
        super().__init__()
        statistic_count = len(INITIAL_COEFFICIENTS)
        cell_dim = STATE_DIM + OPERATOR_COUNT * (MESSAGE_DIM + 1) + statistic_count
        self.message_layer = nn.Linear(STATE_DIM, MESSAGE_DIM + 1)
        self.cell_layer = nn.Linear(cell_dim, HIDDEN_DIM)
        self.sample_layer = nn.Linear(2 * STATE_DIM, HIDDEN_DIM)
        self.class_layer = nn.Linear(4 * STATE_DIM + 1, HIDDEN_DIM)
        self.target_layer = nn.Linear(3 * HIDDEN_DIM, HIDDEN_DIM)
        self.output_layer = nn.Linear(HIDDEN_DIM, STATE_DIM)
        self.coefficient_layer = nn.Linear(HIDDEN_DIM, statistic_count)
        self.unknown_layer = nn.Linear(HIDDEN_DIM, NOVELTY_SCORE_COUNT + statistic_count + 2)
        self.readout = nn.Linear(STATE_DIM, 1, bias=False)
        with torch.no_grad():
            self.readout.weight.mul_(0.2)
            self.coefficient_layer.weight.zero_()
            self.coefficient_layer.bias.copy_(torch.tensor(INITIAL_COEFFICIENTS))
            self.unknown_layer.weight.zero_()
            self.unknown_layer.bias.zero_()[:NOVELTY_SCORE_COUNT] = 0.1

    def forward(self, state: Tensor, scores: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        assignment = _Assignment.from_scores(scores, context.label_targets)
        posterior = assignment.posterior[..., None]
        messages, attention = self.message_layer(state).split(MESSAGE_DIM, 3)
        propagated = context.graph.operators @ torch.cat([2 * posterior, messages], 3).flatten(2)
        propagated = propagated.view(len(scores), OPERATOR_COUNT, *scores.shape[1:], -1)
        statistics = _compute_statistics(context, assignment, propagated[:, 0, :, :, 0], attention[..., 0])

        cell_term = self.cell_layer(torch.cat([state, *propagated.unbind(1), statistics.tanh()], 3))
        sample_term = self.sample_layer(torch.cat([state.mean(2), (posterior * state).sum(2)], 2))
        class_term, target_term = self._summarize_target(state, assignment, context.label_targets.shape[1])
        hidden = cell_term + sample_term[:, :, None] + (class_term + target_term)[:, None]
        state = state + self.output_layer(hidden.relu_()) / 2
        return state, self._compute_scores(state, statistics, target_term.tanh(), context)

    def _compute_scores(self, state: Tensor, statistics: Tensor, summary: Tensor, context: Context) -> Tensor:
        """Score the classes, and then the log odds of "unknown" against all of them, whatever their count."""
        readout = 4 * self.readout(state)[..., 0]
        weighted_sum = (statistics * self.coefficient_layer(summary)[:, None]).sum(3)
        class_scores = (2 * weighted_sum + readout)[:, :, :-1]
        total = class_scores.logsumexp(2, keepdim=True)
        log_confidence = class_scores.amax(2, keepdim=True) - total
        terms = [context.novelty_scores, statistics[:, :, -1], log_confidence, -torch.ones_like(total)]
        log_odds = 2 * torch.cat(terms, 2) @ self.unknown_layer(summary).mT + readout[:, :, -1:] - 1
        return torch.cat([class_scores, total + log_odds], 2) + context.column_offsets

    def _summarize_target(
        self, state: Tensor, assignment: _Assignment, label_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return a B x C x `HIDDEN_DIM` summary of each column, and a B x 1 x `HIDDEN_DIM` one of all."""
        class_summary = [
            state.mean(1),
            (assignment.class_weights[..., None] * state).sum(1),
            (assignment.balanced_weights.mT @ state.flatten(2)).view(len(state), -1, STATE_DIM),
            state[:, :label_count].sum(1) / (label_count + 4),
            assignment.log_class_sizes.mT,
        ]
        class_term = functional.silu(self.class_layer(torch.cat(class_summary, 2)))
        target_summary = [
            class_term[:, :-1].mean(1, keepdim=True),
            assignment.class_sizes @ class_term / state.shape[1],
            class_term[:, -1:],
        ]
        return class_term, self.target_layer(torch.cat(target_summary, 2))


class PosteriorNetwork(nn.Module):
    """Maps a target's source logits and embeddings to a posterior over its classes and "unknown"."""

    def __init__(self) -> None:
        super().__init__()
        self.input_layer = nn.Linear(CHANNEL_COUNT, STATE_DIM)
        self.blocks = nn.ModuleList(_Block() for _ in range(BLOCK_COUNT))
        self.cost_readout = nn.Sequential(
            nn.Linear(STATE_DIM + 2, STATE_DIM), nn.ReLU(), nn.Linear(STATE_DIM, 1)
        )
        self.presence_readout = nn.Sequential(
            nn.Linear(2 * STATE_DIM + 2, STATE_DIM), nn.ReLU(), nn.Linear(STATE_DIM, 1)
        )

    def forward(self, context: Context, channels: Tensor) -> NetworkOutputs:
        """Run the blocks on the result of `build_context`, which an ensemble shares."""
        state, scores = self.input_layer(channels), 2 * context.logits + context.column_offsets
        posterior_scores = []
        for block in self.blocks:
            state, scores = block(state, scores, context)
            posterior_scores.append(scores)
        indicators = torch.stack(torch.broadcast_tensors(context.is_source_label, context.is_unknown), 3)
        log_costs = self.cost_readout(torch.cat([state, indicators], 3))[..., 0]
        posterior = scores.softmax(2)[..., None]
        sizes = posterior.sum(1) + 1e-3
        class_summary = [
            state.mean(1),
            (posterior * state).sum(1) / sizes,
            sizes.log() / 2,
            posterior.amax(1),
        ]
        presence_scores = 2 * self.presence_readout(torch.cat(class_summary, 2))[:, :-1, 0]
        return NetworkOutputs(posterior_scores, scores.detach() + log_costs, presence_scores)
