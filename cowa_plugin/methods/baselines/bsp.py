"""BSP: DANN with a penalty on each batch's largest singular value."""

from dataclasses import dataclass

from torch import Tensor

from cowa_plugin import host
from cowa_plugin.methods import source_data
from cowa_plugin.methods.baselines.dann import Dann
from cowa_plugin.methods.registry import register_method
from cowa_plugin.methods.source_data import BatchOutputs


@register_method("bsp")
class Bsp(Dann):
    """Batch spectral penalization (Chen et al., ICML 2019)."""

    needs_tllib = True

    @dataclass(frozen=True)
    class Config(source_data.Config):
        """From TLlib's `image_classification/bsp.sh`, on Office-31."""

        lr: float = 3e-3
        penalty_weight: float = 2e-4

    config: Config

    def make_parts(self) -> None:
        super().make_parts()
        self.penalty = host.load("alignment.bsp").BatchSpectralPenalizationLoss()

    def compute_source_loss(self, outputs: BatchOutputs) -> Tensor:
        penalty = self.penalty(outputs.source_features, outputs.target_features)
        return super().compute_source_loss(outputs) + self.config.penalty_weight * penalty
