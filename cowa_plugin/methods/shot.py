"""SHOT: information maximization and centroid pseudo-labels, with a frozen head."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from cowa_plugin.losses import ShotLoss
from cowa_plugin.methods import source_free
from cowa_plugin.methods.registry import register_method
from cowa_plugin.scoring.centroids import predict_centroid_labels


@dataclass(frozen=True)
class ShotConfig(source_free.Config):
    """From tim-learn/SHOT: `object/run.sh`."""

    pseudo_weight: float = 0.3
    pseudo_delay_epochs: int = 0
    """The number of initial epochs without the pseudo-label loss."""
    centroid_threshold: int = 10
    """In `pda` without a class filter, only classes with more samples than this have a centroid.

    10 is the authors' value for Office-Home. They have no script for a partial Office-31.
    """


@register_method("shot")
class Shot(source_free.SourceFreeMethod[ShotConfig]):
    """Source hypothesis transfer (Liang, Hu and Feng, ICML 2020)."""

    Config = ShotConfig

    def make_optimizers(self) -> list[Optimizer]:
        self.model.head.requires_grad_(False)
        return super().make_optimizers()

    def relabel(self, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        uses_threshold = self.shift.partial and not self.filters_classes
        threshold = self.config.centroid_threshold if uses_threshold else 0
        labels = predict_centroid_labels(features, logits, threshold)
        return labels, logits.new_ones(len(labels))

    def losses(self, indices: Tensor) -> Iterator[Tensor]:
        pseudo_weight = 0.0 if self.epoch < self.config.pseudo_delay_epochs else self.config.pseudo_weight
        criterion = ShotLoss(pseudo_weight, diversity_weight=0.0 if self.shift.partial else 1.0)
        yield criterion(self.model(self.inputs.train_view(indices)), self.gather_batch(self.labels, indices))


@dataclass(frozen=True)
class ShotPlusConfig(ShotConfig):
    class_filter: source_free.ClassFilter = "owners"
    unknown_detector: source_free.UnknownDetector = "prototypes"


@register_method("shot+")
class ShotPlus(Shot):
    """SHOT with this package's class filter and unknown detector."""

    settings = ("pda", "oda", "opda")

    Config = ShotPlusConfig
