"""MCD: two heads maximize their discrepancy on the target, and the backbone minimizes it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from cowa_plugin import host
from cowa_plugin.methods import source_data
from cowa_plugin.methods.registry import register_method
from cowa_plugin.methods.source_data import SourceDataMethod, build_dense_block
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.layers import create_identity_layer


class _TwoHeads(nn.Module):
    def __init__(self, feature_dim: int, hidden_dim: int, num_classes: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(
            nn.Sequential(
                nn.Dropout(),
                build_dense_block(feature_dim, hidden_dim),
                nn.Dropout(),
                build_dense_block(hidden_dim, hidden_dim),
                nn.Linear(hidden_dim, num_classes),
            )
            for _ in range(2)
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.stack([head(features) for head in self.heads]).mean(0)


@register_method("mcd")
class Mcd(SourceDataMethod):
    """Maximum classifier discrepancy (Saito et al., CVPR 2018)."""

    @dataclass(frozen=True)
    class Config(source_data.Config):
        """From TLlib's `image_classification/mcd.sh`, on Office-31."""

        steps_per_epoch: int = 500
        lr: float = 1e-3
        backbone_lr_scale: float = 1.0
        lr_decay: float = 0.0
        weight_decay: float = 5e-4
        bottleneck: int = 1024
        trade_off: float = 10.0
        balance_weight: float = 0.01
        generator_steps: int = 4

    config: Config

    @classmethod
    def images_trained(cls, config: Config, count: int) -> int:
        return (1 + config.generator_steps) * super().images_trained(config, count)

    @staticmethod
    def make_model(config: Config, backbone: Backbone, num_classes: int) -> Classifier:
        feature_dim = backbone.out_features
        generator = nn.Sequential()
        # A frozen backbone cannot reduce the discrepancy, so train an identity-initialized layer instead.
        if not any(True for _ in backbone.parameters()):
            generator.append(create_identity_layer(feature_dim, bias=False))
        return Classifier(
            backbone, generator, _TwoHeads(feature_dim, config.bottleneck, num_classes), num_classes
        )

    def make_parts(self) -> None:
        self.mcd = host.load("alignment.mcd")

    def make_optimizers(self) -> list[Optimizer]:
        generator_groups = (self.get_backbone_parameter_group(), (self.model.bottleneck.parameters(), 1.0))
        head_group = (self.model.head.parameters(), 1.0)
        return [
            self.sgd(*generator_groups, momentum=0.0, nesterov=False),
            self.sgd(head_group, nesterov=False),
        ]

    def step(self, indices: Tensor) -> Tensor:
        generator_optimizer, head_optimizer = self.optimizers
        views = self.load_train_views(indices)
        labels = self.get_source_labels(indices)

        # Step A of the paper: train everything on the source.
        source_loss = self._compute_losses(self._compute_features(views), labels)[0]
        loss = self.optimize_losses([source_loss], [generator_optimizer, head_optimizer])

        # Step B: train the heads to maximize the discrepancy.
        with torch.no_grad():
            features = self._compute_features(views)
        source_loss, discrepancy = self._compute_losses(features, labels)
        loss += self.optimize_losses([source_loss - discrepancy], [head_optimizer])

        # Step C: train the generator to minimize it.
        self.model.head.requires_grad_(False)
        for _ in range(self.config.generator_steps):
            discrepancy = self._compute_losses(self._compute_features(views), labels)[1]
            loss += self.optimize_losses([discrepancy], [generator_optimizer])
        self.model.head.requires_grad_(True)
        return loss

    def _compute_features(self, views: Tensor) -> Tensor:
        return self.model.bottleneck(self.model.backbone(views))

    def _compute_losses(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the source loss of both heads, and their weighted discrepancy on the target."""
        logits = [head(features).chunk(2) for head in self.model.head.heads]  # type: ignore[union-attr]
        target_probabilities = [target.softmax(1) for _, target in logits]
        source_loss = torch.stack([functional.cross_entropy(source, labels) for source, _ in logits]).sum()
        balance_loss = self.config.balance_weight * sum(map(self.mcd.entropy, target_probabilities))
        discrepancy = self.mcd.classifier_discrepancy(*target_probabilities)
        return source_loss + balance_loss, self.config.trade_off * discrepancy
