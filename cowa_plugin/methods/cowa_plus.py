"""CoWA+: CoWA for a target with any class distribution."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from cowa_plugin.config import create_bounded_field
from cowa_plugin.data.inputs import BatchSource
from cowa_plugin.methods.base import sample_shuffled_batches
from cowa_plugin.methods.cowa import Cowa, CowaConfig
from cowa_plugin.methods.fixed_label_mixup import FixedLabelMixup
from cowa_plugin.methods.registry import register_method
from cowa_plugin.methods.side_information import SideInformationType
from cowa_plugin.models.classifier import Classifier, Prediction
from cowa_plugin.pseudo_labels import PseudoLabels
from cowa_plugin.pseudo_labels.labeler import MIN_SAMPLE_COUNT
from cowa_plugin.scoring import UNLABELED
from cowa_plugin.scoring.pca import get_sufficient_sample_count
from cowa_plugin.settings import Setting

BATCH_SCALING_SAMPLE_COUNT = 4096  # With a frozen backbone, a batch has `batch_size` samples per this many.


@dataclass(frozen=True)
class CowaPlusConfig(CowaConfig):
    expect_unknowns: float = create_bounded_field(0.6, maximum=1)
    relative_lr: float = 0.015
    """Adam's initial learning rate, relative to each layer's RMS weight. A balanced target uses `lr`."""
    lambda_anchor: float = 0.15
    """The weight of the squared distance from the source model's logits, which preserves absent classes."""


class CowaTrainer:
    """The trainer for a balanced target: `Cowa` as published. It has the interface of `FixedLabelMixup`."""

    lr_name = "lr"
    uses_train_mode = True
    min_steps_per_epoch = 1

    def get_ignored_hyperparameters(self, method: Cowa) -> Collection[str]:
        return ("relative_lr", "lambda_anchor")

    def make_optimizers(self, method: Cowa) -> list[Optimizer]:
        return Cowa.make_optimizers(method)

    def get_lr_factor(self, step: int, step_count: int) -> float:
        return 1.0

    def start_epoch(self, method: Cowa) -> None:
        Cowa.start_epoch(method)

    def compute_losses(self, method: Cowa, indices: Tensor) -> Iterator[Tensor]:
        return Cowa.losses(method, indices)


@register_method("cowa+")
class CowaPlus(Cowa):
    """Labels the target once, from the source model, with no assumption about the class prior.

    It then selects `CowaTrainer` for a balanced target, and `FixedLabelMixup` otherwise. The hooks delegate
    to that trainer, which has no checkpoint state.

    With a frozen backbone, few weights train, so an epoch of a large target uses a random subset of it.
    """

    Config: ClassVar[type[CowaPlusConfig]] = CowaPlusConfig
    config: CowaPlusConfig
    takes: ClassVar[tuple[SideInformationType, ...]] = ("class shares", "labels", "guide")

    def __init__(
        self, config: CowaPlusConfig, setting: Setting, model: Classifier, target: BatchSource
    ) -> None:
        super().__init__(config, setting, model, target)
        self.filters_classes &= len(target) >= MIN_SAMPLE_COUNT
        self.is_frozen = not any(weight.requires_grad for weight in model.backbone.parameters())
        self.trainer: CowaTrainer | FixedLabelMixup = FixedLabelMixup(
            config.relative_lr, config.lambda_anchor
        )

    def prepare(self) -> Prediction:
        prediction = super().prepare()
        self._sample_epoch_mask()
        if self.config.epochs:
            pseudo_labels = self.pseudo_labels
            self.labels, self.weights = pseudo_labels.labels, pseudo_labels.weights
            self.messages += pseudo_labels.messages
            self._select_trainer(pseudo_labels)
        return prediction

    def _select_trainer(self, pseudo_labels: PseudoLabels) -> None:
        """Set the trainer and the class mask that it starts from."""
        # CoWA's learning rates and its re-centering of the features require BatchNorm in the bottleneck.
        has_batch_norm = any(hasattr(layer, "running_mean") for layer in self.model.bottleneck.modules())
        if pseudo_labels.is_balanced_shift and has_batch_norm and not self.hints.guide_features:
            self.trainer = CowaTrainer()
        else:
            self.trainer = FixedLabelMixup(
                self.config.relative_lr, self.config.lambda_anchor, pseudo_labels.differs_from_source
            )
        self.model.kept.copy_(pseudo_labels.class_mask)

    def get_ignored_hyperparameters(self) -> Collection[str]:
        return self.trainer.get_ignored_hyperparameters(self) if self.config.epochs else ()

    def make_optimizers(self) -> list[Optimizer]:
        return self.trainer.make_optimizers(self)

    def get_lr_factor(self, step: int, step_count: int) -> float:
        return self.trainer.get_lr_factor(step, step_count)

    def get_lr_name(self) -> str:
        return self.trainer.lr_name

    def _sample_epoch_mask(self) -> None:
        """Select every labeled sample, and a fixed number of the others."""
        is_labeled = self.hints.answers != UNLABELED
        count = get_sufficient_sample_count(self.model.num_classes) + int(is_labeled.sum())
        if self.is_frozen and count < len(self.inputs):
            keys = torch.rand(len(self.inputs)).to(is_labeled.device) + 2 * is_labeled
            self.epoch_mask = torch.zeros_like(is_labeled).index_fill_(0, keys.topk(count).indices, True)

    def start_epoch(self) -> None:
        self._sample_epoch_mask()
        self.trainer.start_epoch(self)

    def sample_batches(self) -> Iterable[Tensor]:
        indices = self.epoch_mask.nonzero()[:, 0].cpu()
        factor = max(1, len(indices) // BATCH_SCALING_SAMPLE_COUNT) if self.is_frozen else 1
        batches: list[Tensor] = []
        while len(batches) < self.trainer.min_steps_per_epoch:
            batches += sample_shuffled_batches(len(indices), factor * self.config.batch_size)
        return [indices[batch] for batch in batches]

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and self.trainer.uses_train_mode)

    def losses(self, indices: Tensor) -> Iterator[Tensor]:
        return self.trainer.compute_losses(self, indices)
