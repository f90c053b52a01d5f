"""NRC and AaD: source-free methods that align each prediction with those of its nearest neighbors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from cowa_plugin.config import create_bounded_field
from cowa_plugin.data.inputs import BatchSource
from cowa_plugin.losses import compute_diversity
from cowa_plugin.methods import source_free
from cowa_plugin.methods.registry import register_method
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.scoring.neighbors import find_nearest_neighbors
from cowa_plugin.settings import Setting


class BankMethod[ConfigT: source_free.Config](source_free.SourceFreeMethod[ConfigT]):
    """Keeps memory banks of features and predictions, initialized in eval mode and updated per batch."""

    settings: ClassVar[tuple[Setting, ...]] = ("uda",)
    feature_bank: Tensor
    prediction_bank: Tensor

    def __init__(self, config: ConfigT, setting: Setting, model: Classifier, target: BatchSource) -> None:
        super().__init__(config, setting, model, target)
        features, logits = model.compute_outputs(target.select_samples(torch.tensor([0])))
        self.register_buffer("feature_bank", features.new_zeros(len(target), features.shape[1]))
        self.register_buffer("prediction_bank", logits.new_zeros(len(target), logits.shape[1]))

    def start_epoch(self) -> None:
        if self.epoch == 0:
            self._update_banks(slice(None), *self.compute_target_outputs())

    @torch.no_grad()
    def _update_banks(self, indices: Tensor | slice, features: Tensor, logits: Tensor) -> None:
        self.feature_bank[indices] = functional.normalize(features, dim=1)
        self.prediction_bank[indices] = logits.softmax(1)

    def losses(self, indices: Tensor) -> Iterator[Tensor]:
        features, logits = self.model.outputs(self.inputs.train_view(indices))
        indices = indices.to(logits.device, non_blocking=True)
        self._update_banks(indices, features, logits)
        yield self.compute_bank_loss(indices, logits)

    def compute_bank_loss(self, indices: Tensor, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def get_neighbor_count(self, count: int, late_change: int) -> int:
        """Return `count`, plus `late_change` in the second half of the training."""
        return max(1, count + late_change) if self.progress > 0.5 else count


@register_method("nrc")
class Nrc(BankMethod):
    """Neighborhood reciprocity clustering (Yang et al., NeurIPS 2021)."""

    @dataclass(frozen=True)
    class Config(source_free.Config):
        """From Albert0147/NRC_SFDA: `office-home/train_tar_oh.sh`. It has no script for Office-31."""

        epochs: int = 40
        lr: float = 1e-3
        lr_decay: float = 0.0
        weight_decay: float = 5e-4
        neighbours: int = create_bounded_field(3, minimum=1)
        expanded: int = create_bounded_field(2, minimum=1)
        """The number of second-order neighbors per neighbor."""
        weak_affinity: float = 0.1
        """The weight of second-order and non-reciprocal neighbors."""
        late_change: int = create_bounded_field(2, minimum=-math.inf)
        """Added to `neighbours` and to `expanded` in the second half of the run."""

    config: Config

    def compute_bank_loss(self, indices: Tensor, logits: Tensor) -> Tensor:
        config, bank = self.config, self.prediction_bank
        neighbor_count = self.get_neighbor_count(config.neighbours, config.late_change)
        neighbor_indices = find_nearest_neighbors(self.feature_bank, neighbor_count, indices)
        second_order_count = self.get_neighbor_count(config.expanded, config.late_change)
        second_order_indices = find_nearest_neighbors(
            self.feature_bank, second_order_count, neighbor_indices.flatten()
        )
        second_order_indices = second_order_indices.view(
            *neighbor_indices.shape, second_order_indices.shape[1]
        )
        is_reciprocal = (second_order_indices == indices[:, None, None]).any(2)
        affinity = torch.where(is_reciprocal, 1.0, config.weak_affinity)
        targets = (affinity[:, :, None] * bank[neighbor_indices]).sum(1)
        targets += config.weak_affinity * bank[second_order_indices].sum((1, 2))
        agreement = (targets * logits.softmax(1)).sum(1).mean()
        return self.log("neighbours", -agreement) + self.log("diversity", -compute_diversity(logits))


@register_method("aad")
class Aad(BankMethod):
    """Attracting and dispersing (Yang et al., NeurIPS 2022)."""

    @dataclass(frozen=True)
    class Config(source_free.Config):
        """From Albert0147/AaD_SFDA: `office-home/office31_tar.sh`."""

        epochs: int = 50
        lr: float = 1e-3
        lr_decay: float = 0.0
        weight_decay: float = 5e-4
        neighbours: int = create_bounded_field(3, minimum=1)
        beta: float = 1.0
        """The dispersion term decays as `(1 + 10 t) ** -beta`."""
        late_change: int = create_bounded_field(0, minimum=-math.inf)
        """Added to `neighbours` in the second half of the run."""

    config: Config

    def compute_bank_loss(self, indices: Tensor, logits: Tensor) -> Tensor:
        probabilities = logits.softmax(1)
        neighbor_count = self.get_neighbor_count(self.config.neighbours, self.config.late_change)
        positives = self.prediction_bank[
            find_nearest_neighbors(self.feature_bank, neighbor_count, indices)
        ].sum(1)
        negatives = (1 + 10 * self.progress) ** -self.config.beta * (probabilities.sum(0) - probabilities)
        attraction = (-positives * probabilities).sum(1).mean()
        dispersion = (negatives * probabilities).sum(1).mean()
        return self.log("attraction", attraction) + self.log("dispersion", dispersion)
