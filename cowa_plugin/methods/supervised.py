"""Supervised training of the source model that source-free methods adapt."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from cowa_plugin.config import create_bounded_field
from cowa_plugin.data.inputs import LabeledBatchSource
from cowa_plugin.data.validation import split_validation_indices
from cowa_plugin.methods import base
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.classifier import create_source_classifier

VALIDATION_COUNT = 10  # Evenly spaced, as in SHOT. The last is after the final epoch.


@dataclass(frozen=True)
class SupervisedConfig(base.Config):
    epochs: int = 50
    label_smoothing: float = create_bounded_field(0.1, maximum=1)


class Supervised(base.Method):
    """Label-smoothed cross-entropy on 90% of the source. Keeps the best checkpoint on the other 10%."""

    Config = SupervisedConfig
    config: SupervisedConfig
    best_accuracy: Tensor

    def __init__(
        self,
        config: SupervisedConfig,
        backbone: Backbone,
        source: LabeledBatchSource,
        groups_duplicates: bool = False,
    ) -> None:
        """`groups_duplicates` keeps near-duplicates on one side. Benchmarks use the papers' random split."""
        if groups_duplicates:
            validation_indices, training_indices = split_validation_indices(source)
        else:
            permutation = torch.randperm(len(source.inputs))
            validation_indices, training_indices = permutation.tensor_split([len(permutation) // 10])
        if not len(validation_indices):
            validation_indices = training_indices
        model = create_source_classifier(backbone, source.num_classes)
        super().__init__(config, model, source.inputs.select_samples(training_indices))
        self.labels = source.labels[training_indices]
        self.validation = LabeledBatchSource(
            source.inputs.select_samples(validation_indices),
            source.labels[validation_indices],
            source.num_classes,
        )
        self.best = deepcopy(self.model).requires_grad_(False)
        self.register_buffer("best_accuracy", torch.tensor(0.0))

    def losses(self, indices: Tensor) -> Iterator[Tensor]:
        logits = self.model(self.inputs.train_view(indices))
        yield functional.cross_entropy(
            logits, self.gather_batch(self.labels, indices), label_smoothing=self.config.label_smoothing
        )

    def end_epoch(self) -> None:
        if (self.epoch + 1) * VALIDATION_COUNT % self.config.epochs >= VALIDATION_COUNT:
            return
        _, logits = self.model.compute_outputs(self.validation.inputs)
        accuracy = (logits.argmax(1) == self.validation.labels).float().mean()
        if accuracy >= self.best_accuracy:
            self.best_accuracy = accuracy
            self.best.load_state_dict(self.model.state_dict())

    def finish_training(self) -> None:
        self.model.load_state_dict(self.best.state_dict())

    def format_validation_accuracy(self) -> str:
        if self.validation.inputs.indices[0] in self.inputs.indices or not self.config.epochs:
            return "no image was held out"
        image_count = len(self.validation.inputs)
        percentage = 100 * self.best_accuracy
        return f"{percentage:.1f}% accuracy on the {image_count} images held out to choose the epoch"
