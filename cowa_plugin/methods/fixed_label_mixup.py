"""The trainer of `cowa+` for an imbalanced target: weight mixup on fixed pseudo-labels."""

from collections.abc import Collection, Iterator
from dataclasses import fields

from torch import Tensor
from torch.optim import Adam, Optimizer

from cowa_plugin.losses import Mix, WeightMixupLoss
from cowa_plugin.methods.cowa import Cowa, CowaConfig
from cowa_plugin.pseudo_labels.constants import CONSTANTS
from cowa_plugin.scoring import UNKNOWN
from cowa_plugin.scoring.logits import compute_logit_scale

TEST_VIEW_PROGRESS = 0.2  # With a teacher model, augmentation stops at this fraction of the training.
BACKBONE_LR_FACTOR = 0.1  # In addition to `backbone_lr_scale`, because Adam normalizes each weight's update.

LABELING_HYPERPARAMETERS = {"epochs", "class_filter", "unknown_detector", "expect_unknowns"}
TRAINING_HYPERPARAMETERS = {"batch_size", "backbone_lr_scale", "lr_decay", "relative_lr", "lambda_anchor"}


class FixedLabelMixup:
    """Fits a method's model to its `labels`, which stay fixed because relabeling would only confirm errors.

    Args:
        relative_lr: Adam's initial learning rate, relative to each layer's RMS weight.
        lambda_anchor: The weight of the squared distance from the source model's logits.
        has_new_labels: Whether any label differs from the source model's. If not, no weight is updated.
    """

    lr_name = "relative_lr"
    # BatchNorm would treat class imbalance as domain shift, so it keeps the source statistics.
    uses_train_mode = False
    min_steps_per_epoch = 3  # A small target is repeated to reach it.

    def __init__(self, relative_lr: float, lambda_anchor: float, has_new_labels: bool = False) -> None:
        self.relative_lr = relative_lr
        self.lambda_anchor = lambda_anchor
        self.has_new_labels = has_new_labels

    def get_ignored_hyperparameters(self, method: Cowa) -> Collection[str]:
        names = {field.name for field in fields(CowaConfig)} - LABELING_HYPERPARAMETERS
        if method.config.class_filter == "paper":  # The pseudo-labeler's filter runs in its place.
            names.add("class_filter")
        return names - TRAINING_HYPERPARAMETERS if self.has_new_labels else names | TRAINING_HYPERPARAMETERS

    def make_optimizers(self, method: Cowa) -> list[Optimizer]:
        # A learning rate relative to the weights is invariant to the scale of the features and logits.
        backbone_parameters, backbone_scale = method.get_backbone_parameter_group()
        scales = dict.fromkeys(backbone_parameters, backbone_scale * BACKBONE_LR_FACTOR)
        param_groups = [
            {"params": [weight], "lr": self.relative_lr * scales.get(weight, 1.0) * _compute_rms(weight)}
            for weight in method.model.parameters()
            if weight.ndim > 1
        ]
        return [Adam(param_groups, fused=True)]

    def get_lr_factor(self, step: int, step_count: int) -> float:
        return 1 - step / step_count

    def start_epoch(self, method: Cowa) -> None:
        # A checkpoint from an earlier version may have dropped classes that these labels use.
        method.model.kept.copy_(method.pseudo_labels.class_mask)
        self._logit_scale = compute_logit_scale(method.source_logits)
        known_labels = method.labels[method.labels != UNKNOWN]
        self._log_class_counts = known_labels.bincount(minlength=method.model.num_classes).log1p()

    def compute_losses(self, method: Cowa, indices: Tensor) -> Iterator[Tensor]:
        if not self.has_new_labels:
            return
        labels = method.gather_batch(method.labels, indices)
        weights = method.gather_batch(method.weights, indices)
        mix = Mix.draw(len(indices), CONSTANTS.mixup_alpha, method.inputs.device)
        # A teacher's labels may not be separable in the model's features, except without augmentation.
        if method.hints.guide_features and method.progress >= TEST_VIEW_PROGRESS:
            view = method.inputs.test_view(indices)
        else:
            view = method.inputs.train_view(indices)
        logits = method.model(mix.blend(view))
        source_logits = mix.blend(method.gather_batch(method.source_logits, indices))
        drift = (logits - source_logits)[:, method.model.kept] / self._logit_scale
        # Logit adjustment keeps the class prior out of the weights, so they remain valid under another prior.
        adjusted_logits = (
            logits / (CONSTANTS.loss_temperature * self._logit_scale)
            + CONSTANTS.logit_adjustment * self._log_class_counts
        )
        mixup_loss = method.log("mixup", WeightMixupLoss()(adjusted_logits, labels, weights, mix))
        yield mixup_loss + method.log("anchor", self.lambda_anchor * drift.square().mean())


def _compute_rms(weight: Tensor) -> float:
    return float(weight.detach().square().mean().sqrt())
