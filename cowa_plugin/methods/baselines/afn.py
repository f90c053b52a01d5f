"""AFN: progressively increase the feature norms in both domains."""

from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from cowa_plugin import host
from cowa_plugin.methods import source_data
from cowa_plugin.methods.registry import register_method
from cowa_plugin.methods.source_data import BatchOutputs, SourceDataMethod
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.scoring.confidence import entropy


@register_method("afn")
class Afn(SourceDataMethod):
    """Adaptive feature norm (Xu et al., ICCV 2019)."""

    needs_tllib = True

    @dataclass(frozen=True)
    class Config(source_data.Config):
        """From TLlib's `image_classification/afn.sh`, on Office-31."""

        steps_per_epoch: int = 500
        lr: float = 1e-3
        backbone_lr_scale: float = 1.0
        lr_decay: float = 0.0
        weight_decay: float = 5e-4
        bottleneck: int = 1000
        trade_off: float = 0.05
        entropy_weight: float = 0.1
        delta: float = 1.0

    config: Config

    @staticmethod
    def make_model(config: Config, backbone: Backbone, num_classes: int) -> Classifier:
        tllib_model = host.load("normalization.afn").ImageClassifier(
            backbone, num_classes, 1, config.bottleneck
        )
        return Classifier(backbone, tllib_model.bottleneck, tllib_model.head, num_classes)

    def make_parts(self) -> None:
        self.feature_norm_loss = host.load("normalization.afn").AdaptiveFeatureNorm(self.config.delta)

    def make_optimizers(self) -> list[Optimizer]:
        classifier_parameters = [*self.model.bottleneck.parameters(), *self.model.head.parameters()]
        optimizer = self.sgd(
            self.get_backbone_parameter_group(), (classifier_parameters, 1.0), nesterov=False
        )
        optimizer.param_groups[0]["momentum"] = 0.0
        return [optimizer]

    def compute_source_loss(self, outputs: BatchOutputs) -> Tensor:
        return (
            super().compute_source_loss(outputs)
            + self.config.entropy_weight * entropy(outputs.target_logits).mean()
        )

    def transfer_loss(self, outputs: BatchOutputs) -> Tensor:
        return self.feature_norm_loss(outputs.source_features) + self.feature_norm_loss(
            outputs.target_features
        )
