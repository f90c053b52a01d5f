"""DAN and JAN: minimize the maximum mean discrepancy between the domains."""

from dataclasses import dataclass

from torch import Tensor, nn

from cowa_plugin import host
from cowa_plugin.host import parts
from cowa_plugin.methods import source_data
from cowa_plugin.methods.registry import register_method
from cowa_plugin.methods.source_data import BatchOutputs, SourceDataMethod, build_dense_block
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.classifier import Classifier


@dataclass(frozen=True)
class MmdConfig(source_data.Config):
    """From TLlib's `image_classification/dan.sh` and `jan.sh`, on Office-31."""

    steps_per_epoch: int = 500
    lr: float = 3e-3
    lr_decay: float = 3.0
    weight_decay: float = 5e-4


@register_method("dan")
class Dan(SourceDataMethod):
    """Deep adaptation network (Long et al., ICML 2015)."""

    Config = MmdConfig

    @staticmethod
    def make_model(config: MmdConfig, backbone: Backbone, num_classes: int) -> Classifier:
        projection = build_dense_block(backbone.out_features, config.bottleneck, batch_norm=False).append(
            nn.Dropout()
        )
        return Classifier(backbone, projection, nn.Linear(config.bottleneck, num_classes), num_classes)

    def make_parts(self) -> None:
        dan = host.load("alignment.dan")
        self.discrepancy = dan.MultipleKernelMaximumMeanDiscrepancy(
            parts.create_gaussian_kernels(), linear=True
        )

    def transfer_loss(self, outputs: BatchOutputs) -> Tensor:
        return self.discrepancy(outputs.source_features, outputs.target_features)


@register_method("jan")
class Jan(SourceDataMethod):
    """Joint adaptation network, on features and predictions together (Long et al., ICML 2017)."""

    Config = MmdConfig

    @staticmethod
    def make_model(config: MmdConfig, backbone: Backbone, num_classes: int) -> Classifier:
        model = SourceDataMethod.make_model(config, backbone, num_classes)
        model.bottleneck.add_module("dropout", nn.Dropout())
        return model

    def make_parts(self) -> None:
        prediction_kernel = host.load("modules.kernels").GaussianKernel(sigma=0.92, track_running_stats=False)
        kernels = (parts.create_gaussian_kernels(), [prediction_kernel])
        self.discrepancy = host.load("alignment.jan").JointMultipleKernelMaximumMeanDiscrepancy(
            kernels, linear=False
        )

    def transfer_loss(self, outputs: BatchOutputs) -> Tensor:
        return self.discrepancy(
            (outputs.source_features, outputs.source_logits.softmax(1)),
            (outputs.target_features, outputs.target_logits.softmax(1)),
        )
