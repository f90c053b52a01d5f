"""`PseudoLabeler`: labels, weights, unknown samples and present classes, all from one posterior."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from cowa_plugin.pseudo_labels import class_presence, zero_shot
from cowa_plugin.pseudo_labels.constants import CONSTANTS
from cowa_plugin.pseudo_labels.posterior import Posterior, estimate_posterior
from cowa_plugin.pseudo_labels.types import PseudoLabels, SideInformation, TargetOutputs
from cowa_plugin.scoring import UNKNOWN, UNLABELED
from cowa_plugin.scoring.pca import subsample_indices

MIN_SAMPLE_COUNT = 16  # With fewer distinct samples, the source model's predictions are kept.
USER_LABEL_WEIGHT = 2.0  # The mean pseudo-label weight is 1.
DOMINANT_CLASS_FRACTION = 2 / 3  # Only decides whether the user is told.


@dataclass(frozen=True)
class PseudoLabeler:
    """Infers pseudo-labels from the source model's outputs on a target, under any class distribution.

    Args:
        filters_classes: Whether the target may lack classes, which are then removed.
        detects_unknowns: Whether the target may have samples of other classes.
        expect_unknowns: From 0, to reject few known samples, to 1, to miss few unknown ones.
    """

    filters_classes: bool = False
    detects_unknowns: bool = False
    expect_unknowns: float = 0.5

    def predict_labels(self, outputs: TargetOutputs, side_information: SideInformation) -> PseudoLabels:
        """Return the posterior of each sample, and the decisions that follow from it."""
        user_labels = side_information.answers
        is_labeled = user_labels != UNLABELED
        class_mask = _apply_class_constraints(outputs.class_mask, side_information)
        source_logits = outputs.logits.masked_fill(~class_mask, -torch.inf)
        source_labels = source_logits.argmax(1)
        distinct_count = len(outputs.logits[subsample_indices(len(user_labels), 1024)].unique(dim=0))
        is_estimated = distinct_count >= MIN_SAMPLE_COUNT and bool(class_mask.sum() > 1)
        is_shifted = side_information.is_informative or not side_information.is_source_domain
        if is_estimated:
            probabilities, scores, presence = self._estimate_posterior(outputs, side_information, class_mask)
        else:
            scores = functional.pad(source_logits.log_softmax(1), (0, 1), value=-torch.inf)
            probabilities = scores.exp()
        unknown_scores = scores[:, -1] + CONSTANTS.unknown_bias_range * (self.expect_unknowns - 0.5)
        scores = scores[:, :-1]
        is_known = (user_labels != UNKNOWN).where(is_labeled, unknown_scores <= scores.amax(1))

        if not (is_estimated and is_shifted):
            scores, presence = source_logits, source_labels.bincount(minlength=len(class_mask)).clamp_max(1)
        elif side_information.class_shares is None and not (user_labels >= 0).any():
            scores[torch.arange(len(scores)), source_labels] += CONSTANTS.source_label_bias
        if self.filters_classes and is_known.any() and side_information.class_shares is None:
            is_present = class_presence.find_present_classes(
                presence, scores[is_known], source_logits[is_known]
            )
            class_mask = _apply_class_constraints(is_present, side_information)
        labels = user_labels.where(is_labeled, scores.masked_fill(~class_mask, -torch.inf).argmax(1))

        class_sizes = labels[is_known].bincount(minlength=len(class_mask))
        majority_mask = class_mask & class_presence.find_majority_classes(class_sizes)
        class_count = int((majority_mask if self.filters_classes else class_mask).sum())
        is_balanced = _is_balanced(class_sizes, class_count, side_information.class_shares)
        weights = probabilities.gather(1, labels.clamp_min(0)[:, None])[:, 0] * is_known
        weights = functional.normalize(weights, p=1, dim=0) * is_known.sum()
        return PseudoLabels(
            posterior=probabilities,
            labels=labels.masked_fill(~is_known, UNKNOWN),
            weights=weights.masked_fill(user_labels >= 0, USER_LABEL_WEIGHT),
            class_mask=class_mask,
            majority_class_mask=majority_mask,
            differs_from_source=bool((labels != source_labels)[is_known].any()),
            is_balanced_shift=is_balanced and is_shifted and not (user_labels >= 0).any(),
            messages=_describe_decisions(side_information, source_labels, distinct_count, is_shifted),
        )

    def _estimate_posterior(
        self, outputs: TargetOutputs, side_information: SideInformation, class_mask: Tensor
    ) -> Posterior:
        """Return the posterior, which is 0 for the classes outside `class_mask`."""
        logits = zero_shot.compute_prior_logits(outputs.logits, side_information)
        user_labels, class_prior = side_information.answers, side_information.class_shares
        class_positions = class_mask.cumsum(0) - 1
        posterior = estimate_posterior(
            outputs.embeddings,
            logits[:, class_mask],
            user_labels.where(user_labels < 0, class_positions[user_labels.clamp_min(0)]),
            None if class_prior is None else functional.normalize(class_prior[class_mask], p=1, dim=0),
            (self.detects_unknowns, self.filters_classes, bool(side_information.guide_features)),
        )
        column_mask = functional.pad(class_mask, (0, 1), value=True)
        probabilities = logits.new_zeros(len(logits), len(column_mask))
        scores = torch.full_like(probabilities, -torch.inf)
        probabilities[:, column_mask], scores[:, column_mask] = posterior[:2]
        presence = logits.new_zeros(len(class_mask)).masked_scatter(class_mask, posterior.class_presence)
        return Posterior(probabilities, scores, presence)


def _apply_class_constraints(class_mask: Tensor, side_information: SideInformation) -> Tensor:
    """Return `class_mask` without the classes of prior 0, and with every class that has a user label."""
    class_mask, labels = class_mask.clone(), side_information.answers
    if side_information.class_shares is not None:
        class_mask &= side_information.class_shares > 0
    class_mask[labels[labels >= 0]] = True
    return class_mask


def _is_balanced(class_sizes: Tensor, class_count: int, class_prior: Tensor | None) -> bool:
    if class_prior is not None:
        return bool(class_prior.min() == class_prior.max())
    has_enough_samples = class_sizes.sum() >= max(CONSTANTS.min_balanced_sample_count, 10 * class_count)
    return bool(has_enough_samples) and class_presence.is_balanced(class_sizes, class_count)


def _describe_decisions(
    side_information: SideInformation, source_labels: Tensor, distinct_count: int, is_shifted: bool
) -> list[str]:
    consequence = "so a prediction changes only through a user label, an unknown image or a dropped class."
    if distinct_count < MIN_SAMPLE_COUNT:
        return [
            f"{distinct_count} distinct images are too few for pseudo-labeling (minimum {MIN_SAMPLE_COUNT}), "
            f"{consequence}"
        ]
    if not is_shifted:
        return [f"No domain shift was detected, {consequence}"]
    top_class_fraction = float(source_labels.bincount().max() / len(source_labels))
    if top_class_fraction > DOMINANT_CLASS_FRACTION and not side_information.is_informative:
        return [
            f"The source model predicts one class for {top_class_fraction:.0%} of the images. Domain shift "
            "and class imbalance can both cause this. A few labels or the class proportions would "
            "distinguish them."
        ]
    return []
