"""MDD: an adversarial head that agrees with the main head on the source and disagrees on the target."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cowa_plugin import host
from cowa_plugin.host import parts
from cowa_plugin.methods import source_data
from cowa_plugin.methods.registry import register_method
from cowa_plugin.methods.source_data import BatchOutputs, SourceDataMethod
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.classifier import Classifier


def _build_head(feature_dim: int, num_classes: int) -> nn.Module:
    hidden_layer = nn.Linear(feature_dim, feature_dim)
    output_layer = nn.Linear(feature_dim, num_classes)
    for layer in (hidden_layer, output_layer):
        nn.init.normal_(layer.weight, std=0.01)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(hidden_layer, nn.ReLU(), nn.Dropout(), output_layer)


@register_method("mdd")
class Mdd(SourceDataMethod):
    """Margin disparity discrepancy (Zhang et al., ICML 2019)."""

    @dataclass(frozen=True)
    class Config(source_data.Config):
        """From TLlib's `image_classification/mdd.sh`, on Office-31."""

        lr: float = 4e-3
        lr_decay: float = 4.0
        weight_decay: float = 5e-4
        bottleneck: int = 1024
        margin: float = 4.0

    config: Config

    @staticmethod
    def make_model(config: Config, backbone: Backbone, num_classes: int) -> Classifier:
        projection = nn.Linear(backbone.out_features, config.bottleneck)
        nn.init.normal_(projection.weight, std=0.005)
        nn.init.constant_(projection.bias, 0.1)
        bottleneck = nn.Sequential(projection, nn.BatchNorm1d(config.bottleneck), nn.ReLU(), nn.Dropout())
        return Classifier(backbone, bottleneck, _build_head(config.bottleneck, num_classes), num_classes)

    def make_parts(self) -> None:
        reversal = host.load("modules.grl").WarmStartGradientReverseLayer(hi=0.1, max_iters=1000)
        self.adversary = nn.Sequential(reversal, _build_head(self.config.bottleneck, self.model.num_classes))
        self.disparity = parts.MarginDisparityLoss(self.config.margin)

    def transfer_loss(self, outputs: BatchOutputs) -> Tensor:
        features = torch.cat([outputs.source_features, outputs.target_features])
        source_adversarial, target_adversarial = self.adversary(features).chunk(2)
        return self.disparity(
            outputs.source_logits, source_adversarial, outputs.target_logits, target_adversarial
        )
