"""OSBP: an extra logit for the unknown class, trained adversarially against the backbone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn import functional

from cowa_plugin import host
from cowa_plugin.data.inputs import BatchSource
from cowa_plugin.methods import source_data
from cowa_plugin.methods.registry import register_method
from cowa_plugin.methods.source_data import SourceDataMethod
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.classifier import Classifier, Prediction
from cowa_plugin.scoring import UNKNOWN


@register_method("osbp")
class Osbp(SourceDataMethod):
    """Open-set adaptation by backpropagation (Saito et al., ECCV 2018)."""

    settings = ("oda",)
    needs_tllib = True

    @dataclass(frozen=True)
    class Config(source_data.Config):
        """From TLlib's `openset_domain_adaptation/osbp.sh`, on Office-31."""

        steps_per_epoch: int = 500
        lr: float = 1e-3
        lr_decay: float = 3.0
        weight_decay: float = 5e-4

    config: Config

    @staticmethod
    def make_model(config: Config, backbone: Backbone, num_classes: int) -> Classifier:
        tllib_model = host.load("alignment.osbp").ImageClassifier(
            backbone, num_classes + 1, config.bottleneck
        )
        return Classifier(backbone, tllib_model.bottleneck, tllib_model.head, num_classes + 1)

    def make_parts(self) -> None:
        self.reversal = host.load("modules.grl").GradientReverseLayer()
        self.boundary_loss = host.load("alignment.osbp").UnknownClassBinaryCrossEntropy(t=0.5)

    def losses(self, indices: Tensor) -> Iterator[Tensor]:
        """Run one pass per domain, as TLlib's example does, so that their batch statistics are separate."""
        source, target = self.load_train_views(indices).chunk(2)
        yield functional.cross_entropy(self.model(source), self.get_source_labels(indices))
        features, _ = self.model.outputs(target)
        logits = self.model.head(self.reversal(features))
        with self.use_default_device():
            loss = self.boundary_loss(logits)
        yield self.config.trade_off * loss

    def predict(self, inputs: BatchSource) -> Prediction:
        prediction = super().predict(inputs)
        is_unknown = prediction.labels == self.source.num_classes
        return replace(prediction, labels=prediction.labels.masked_fill(is_unknown, UNKNOWN))
