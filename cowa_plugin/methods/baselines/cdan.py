"""CDAN: DANN with a discriminator conditioned on the predictions."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cowa_plugin import host
from cowa_plugin.host import parts
from cowa_plugin.methods import source_data
from cowa_plugin.methods.registry import register_method
from cowa_plugin.methods.source_data import BatchOutputs, SourceDataMethod


@register_method("cdan")
class Cdan(SourceDataMethod):
    """Conditional adversarial adaptation (Long et al., NeurIPS 2018)."""

    @dataclass(frozen=True)
    class Config(source_data.Config):
        """From TLlib's `image_classification/cdan.sh`, on Office-31."""

        random_width: int = 0
        """If not 0, the dimension of a random projection of features x predictions. For many classes."""

    config: Config

    def make_parts(self) -> None:
        feature_dim = self.config.bottleneck
        num_classes = self.model.num_classes
        projection_dim = self.config.random_width
        cdan = host.load("alignment.cdan")
        self.adversary = cdan.ConditionalDomainAdversarialLoss(
            parts.create_discriminator(projection_dim or feature_dim * num_classes)
        )
        if projection_dim:
            self.adversary.map = _RandomProduct(feature_dim, num_classes, projection_dim)

    def transfer_loss(self, outputs: BatchOutputs) -> Tensor:
        with self.use_default_device():
            return self.adversary(
                outputs.source_logits, outputs.source_features, outputs.target_logits, outputs.target_features
            )


class _RandomProduct(nn.Module):
    """The randomized multilinear map. dalib's crashes, and TLlib's is missing from the state dict."""

    for_features: Tensor
    for_predictions: Tensor

    def __init__(self, feature_dim: int, num_classes: int, projection_dim: int) -> None:
        super().__init__()
        self.register_buffer("for_features", torch.randn(feature_dim, projection_dim) / projection_dim**0.5)
        self.register_buffer("for_predictions", torch.randn(num_classes, projection_dim))

    def forward(self, features: Tensor, predictions: Tensor) -> Tensor:
        return (features @ self.for_features) * (predictions @ self.for_predictions)
