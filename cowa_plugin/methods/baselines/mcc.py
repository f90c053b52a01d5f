"""MCC: minimize the pairwise class confusion of the target predictions."""

from dataclasses import dataclass

from torch import Tensor

from cowa_plugin import host
from cowa_plugin.config import create_bounded_field
from cowa_plugin.methods import source_data
from cowa_plugin.methods.registry import register_method
from cowa_plugin.methods.source_data import BatchOutputs, SourceDataMethod


@register_method("mcc")
class Mcc(SourceDataMethod):
    """Minimum class confusion (Jin et al., ECCV 2020)."""

    needs_tllib = True

    @dataclass(frozen=True)
    class Config(source_data.Config):
        """From TLlib's `image_classification/mcc.sh`, on Office-31."""

        steps_per_epoch: int = 500
        batch_size: int = 36
        lr: float = 5e-3
        lr_decay: float = 10.0
        bottleneck: int = 1024
        temperature: float = create_bounded_field(2.5, minimum=1e-3)

    config: Config

    def make_parts(self) -> None:
        self.confusion_loss = host.load("self_training.mcc").MinimumClassConfusionLoss(
            self.config.temperature
        )

    def transfer_loss(self, outputs: BatchOutputs) -> Tensor:
        return self.confusion_loss(outputs.target_logits)
