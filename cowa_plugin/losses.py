"""The losses of the source-free methods, usable in any training script.

A sample with the pseudo-label -1 (`UNKNOWN`) has a loss of 0. Equation numbers refer to the CoWA paper.
"""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn
from torch.distributions import Beta
from torch.nn import functional

from cowa_plugin.errors import create_choice_error
from cowa_plugin.scoring import UNKNOWN
from cowa_plugin.scoring.confidence import entropy

Reduction = Literal["mean", "sum", "none"]
SHOT_EPSILON = 1e-5  # SHOT's code adds it to each probability in an entropy's logarithm.


def compute_cross_entropy(logits: Tensor, labels: Tensor, epsilon: float = 0.0) -> Tensor:
    """Return `-log(p_y + epsilon)` for each sample."""
    log_probabilities = (logits.softmax(1) + epsilon).log() if epsilon else logits.log_softmax(1)
    return functional.nll_loss(log_probabilities, labels, reduction="none", ignore_index=UNKNOWN)


class _Loss(nn.Module):
    def __init__(self, reduction: Reduction = "mean") -> None:
        super().__init__()
        if reduction not in get_args(Reduction):
            raise create_choice_error("reduction", reduction, get_args(Reduction))
        self.reduction = reduction

    def apply_reduction(self, losses: Tensor) -> Tensor:
        return losses if self.reduction == "none" else getattr(losses, self.reduction)()


class WeightedCrossEntropyLoss(_Loss):
    """`-weight * log p_y`. Call it with N x K `logits`, N `labels` and N `weights`.

    Args:
        reduction: `"mean"` or `"sum"` for a scalar, or `"none"` for N losses.

    Raises:
        CowaError: If `reduction` has another value.
    """

    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return self.apply_reduction(weights * compute_cross_entropy(logits, labels))


class SuppressedCrossEntropyLoss(_Loss):
    """`-weight * stopgrad(p_y) * log p_y` (Eq. 8). Call it with N x K `logits`, N `labels` and N `weights`.

    Args:
        reduction: `"mean"` or `"sum"` for a scalar, or `"none"` for N losses.

    Raises:
        CowaError: If `reduction` has another value.
    """

    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        losses = compute_cross_entropy(logits, labels)
        return self.apply_reduction(weights * losses.detach().neg().exp() * losses)


class Mix(NamedTuple):
    """Mixup parameters: sample `i` has the weight `lambdas[i]`, and is mixed with `partner_indices[i]`."""

    lambdas: Tensor
    partner_indices: Tensor

    @classmethod
    def draw(cls, size: int, alpha: float, device: torch.device | None = None) -> Mix:
        """Sample the mixup parameters of one batch.

        Args:
            size: The batch size.
            alpha: The concentration of the Beta(alpha, alpha) distribution of `lambdas`.
            device: The device of the result. The default is the CPU.

        Returns:
            One coefficient per sample, and a random permutation as `partner_indices`.
        """
        lambdas = Beta(alpha, alpha).sample((size,))
        partner_indices = torch.randperm(size)
        return cls(lambdas.to(device, non_blocking=True), partner_indices.to(device, non_blocking=True))

    def blend(self, values: Tensor) -> Tensor:
        """Mix `values` along the batch dimension (Eq. 9).

        Args:
            values: An N x ... tensor, such as images or sample weights.

        Returns:
            `lambdas * values + (1 - lambdas) * values[partner_indices]`.
        """
        lambdas = self.lambdas.view(-1, *[1] * (values.ndim - 1)).to(values.dtype)
        return values[self.partner_indices].lerp_(values, lambdas)


class WeightMixupLoss(_Loss):
    """The mixed weight times the mixed cross-entropy (Eq. 10).

    Call it with the `logits` of `mix.blend(images)`, the unmixed `labels` and `weights`, and `mix`.
    An optional `epsilon` is added to each probability before its logarithm.

    Args:
        reduction: `"mean"` or `"sum"` for a scalar, or `"none"` for N losses.

    Raises:
        CowaError: If `reduction` has another value.
    """

    def forward(
        self, logits: Tensor, labels: Tensor, weights: Tensor, mix: Mix, epsilon: float = 0.0
    ) -> Tensor:
        sample_losses = compute_cross_entropy(logits, labels, epsilon)
        partner_losses = compute_cross_entropy(logits, labels[mix.partner_indices], epsilon)
        return self.apply_reduction(
            mix.blend(weights) * (mix.lambdas * sample_losses + (1 - mix.lambdas) * partner_losses)
        )


def compute_diversity(logits: Tensor) -> Tensor:
    """Return the entropy of the batch's mean prediction, `H(mean p)`."""
    return entropy(logits.log_softmax(1).logsumexp(0, keepdim=True))[0]


def compute_class_aware_contrastive_loss(
    queries: Tensor,
    keys: Tensor,
    labels: Tensor,
    queue_keys: Tensor,
    queue_labels: Tensor,
    temperature: float,
) -> Tensor:
    """Return AdaContrast's InfoNCE loss on cosines. The negatives are the queued keys of other classes.

    Shapes: `queries` and `keys` N x D, `labels` N, L2-normalized `queue_keys` Q x D, `queue_labels` Q.
    """
    queries = functional.normalize(queries, dim=1) / temperature
    positive_logits = (queries * functional.normalize(keys, dim=1)).sum(1, keepdim=True)
    negative_logits = (queries @ queue_keys.T).masked_fill(labels[:, None] == queue_labels, -torch.inf)
    return -torch.cat([positive_logits, negative_logits], 1).log_softmax(1)[:, 0].mean()


def _compute_shot_entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * (probabilities + SHOT_EPSILON).log()).sum(-1)


class ShotLoss(nn.Module):
    """`mean H(p) + pseudo_weight * CE - diversity_weight * H(mean p)`.

    The first two terms are averaged over the pseudo-labeled samples; the last uses the whole batch.
    """

    def __init__(self, pseudo_weight: float = 0.3, diversity_weight: float = 1.0) -> None:
        super().__init__()
        self.pseudo_weight = pseudo_weight
        self.diversity_weight = diversity_weight

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        is_known = labels != UNKNOWN
        probabilities = logits.softmax(1)
        losses = is_known * _compute_shot_entropy(probabilities)
        losses = losses + self.pseudo_weight * compute_cross_entropy(logits, labels)
        diversity = _compute_shot_entropy(probabilities.mean(0))
        return losses.sum() / is_known.sum().clamp_min(1) - self.diversity_weight * diversity
