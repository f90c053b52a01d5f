"""CoWA: the mixture's pseudo-labels, weighted by their JMDS confidence."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from cowa_plugin.config import create_bounded_field
from cowa_plugin.losses import Mix, SuppressedCrossEntropyLoss, WeightedCrossEntropyLoss, WeightMixupLoss
from cowa_plugin.methods import source_free
from cowa_plugin.methods.principal_features import extract_pca_features
from cowa_plugin.methods.registry import register_method
from cowa_plugin.methods.side_information import SideInformationType
from cowa_plugin.scoring.confidence import SCORES
from cowa_plugin.scoring.pca import PCA_DIM

WARMUP_LOSS_SCALE = 1e-6


@dataclass(frozen=True)
class CowaConfig(source_free.Config):
    epochs: int = 30
    lr_decay: float = 0.0
    class_filter: source_free.ClassFilter = "owners"
    unknown_detector: source_free.UnknownDetector = "prototypes"
    head_lr_scale: float = 0.1
    lambda_view: float = 1.0
    lambda_aug: float = 1.0
    lambda_mixup: float = 1.0
    """The weights of the three terms of Eq. 11. A term with weight 0 skips its forward pass."""
    alpha: float = create_bounded_field(16.0, minimum=0.01)
    """The mixup coefficients are drawn from Beta(alpha, alpha)."""
    warmup_epochs: int = 0
    """The number of initial epochs in which only BatchNorm statistics and weight decay change the model."""
    backbone_label_epochs: int = 0
    """The number of initial epochs that fit the mixture to the less source-specific backbone features."""
    weight_power: float = 1.0
    """A sample's weight is its score to this power."""
    score: Literal["maxprob", "entropy", "shot-cosine", "mixture-cosine", "ppl", "lpg", "jmds"] = "jmds"
    """The pseudo-label and confidence function. This and the next fields are the paper's ablations."""
    weighted: bool = True
    suppress: bool = True
    weight_mixup: bool = True


@register_method("cowa")
class Cowa(source_free.SourceFreeMethod[CowaConfig]):
    """Confidence score Weighting Adaptation, as in Eq. 11 of the ICLR 2022 submission."""

    Config: ClassVar[type[CowaConfig]] = CowaConfig
    takes: ClassVar[tuple[SideInformationType, ...]] = ("guide",)
    mixup_epsilon: ClassVar[float] = 0.0

    @classmethod
    def images_trained(cls, config: CowaConfig, count: int) -> int:
        loss_weights = config.lambda_view, config.lambda_aug, config.lambda_mixup
        return count * sum(weight != 0 for weight in loss_weights)

    def make_optimizers(self) -> list[Optimizer]:
        bottleneck_group = self.model.bottleneck.parameters(), 1.0
        head_group = self.model.head.parameters(), self.config.head_lr_scale
        return [self.sgd(self.get_backbone_parameter_group(), bottleneck_group, head_group)]

    def relabel(self, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        labels, scores = SCORES[self.config.score](features, logits)
        return labels, scores ** (self.config.weight_power if self.config.weighted else 0)

    def features_to_cluster(self, features: Tensor) -> Tensor:
        if self.epoch < self.config.backbone_label_epochs:
            return extract_pca_features(self.inputs, PCA_DIM, self.model.backbone)
        return features

    def losses(self, indices: Tensor) -> Iterator[Tensor]:
        config, model = self.config, self.model
        view = self.inputs.train_view(indices)
        labels, weights = self.gather_batch(self.labels, indices), self.gather_batch(self.weights, indices)
        loss_scale = WARMUP_LOSS_SCALE if self.epoch < config.warmup_epochs else 1.0
        weights = loss_scale * weights

        criterion = SuppressedCrossEntropyLoss() if config.suppress else WeightedCrossEntropyLoss()
        if config.lambda_view:
            yield self.log("view", config.lambda_view * criterion(model(view), labels, weights))
        if config.lambda_aug:
            second_view = self.inputs.second_view(view)
            yield self.log("second_view", config.lambda_aug * criterion(model(second_view), labels, weights))
        if config.lambda_mixup:
            mix = Mix.draw(len(view), config.alpha, view.device)
            weights = weights if config.weight_mixup else torch.full_like(weights, loss_scale)
            mixup_loss = WeightMixupLoss()(model(mix.blend(view)), labels, weights, mix, self.mixup_epsilon)
            yield self.log("mixup", config.lambda_mixup * mixup_loss)


@register_method("cowa-jmds")
class CowaJmds(Cowa):
    """CoWA as published at ICML 2022: weight mixup only, with one forward pass per step."""

    mixup_epsilon = 1e-6  # From the authors' script.

    @dataclass(frozen=True)
    class Config(CowaConfig):
        lambda_view: float = 0.0
        lambda_aug: float = 0.0
        alpha: float = 0.2
