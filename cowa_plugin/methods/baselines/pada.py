"""PADA: DANN with each source class weighted by its mean predicted probability on the target."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from cowa_plugin import host
from cowa_plugin.config import create_bounded_field
from cowa_plugin.methods import source_data
from cowa_plugin.methods.baselines.dann import Dann
from cowa_plugin.methods.registry import register_method
from cowa_plugin.methods.source_data import BatchOutputs


@register_method("pada")
class Pada(Dann):
    """Partial adversarial adaptation (Cao et al., ECCV 2018). Class weights are updated once per epoch."""

    settings = ("pda",)
    needs_tllib = True

    @dataclass(frozen=True)
    class Config(source_data.Config):
        """From TLlib's `partial_domain_adaptation/pada.sh`, on Office-31."""

        epochs: int = 40
        steps_per_epoch: int = 500
        batch_size: int = 36
        lr: float = 2e-3
        temperature: float = create_bounded_field(0.1, minimum=1e-3)

    config: Config

    def make_parts(self) -> None:
        super().make_parts()
        self.class_weight_module = host.load("reweight.pada").ClassWeightModule(self.config.temperature)
        self.class_weights = torch.ones(self.model.num_classes, device=self.inputs.device)

    def start_epoch(self) -> None:
        if self.epoch:
            # Clamping keeps the weighted mean defined for a batch with none of the target's classes.
            self.class_weights = self.class_weight_module(
                self.model.compute_outputs(self.inputs)[1]
            ).clamp_min(1e-12)

    def compute_source_loss(self, outputs: BatchOutputs) -> Tensor:
        return functional.cross_entropy(outputs.source_logits, outputs.source_labels, self.class_weights)

    def transfer_loss(self, outputs: BatchOutputs) -> Tensor:
        source_weights = self.class_weights[outputs.source_labels]
        target_weights = source_weights.mean().repeat(len(source_weights))
        with self.use_default_device():
            return self.adversary(
                outputs.source_features, outputs.target_features, source_weights, target_weights
            )
