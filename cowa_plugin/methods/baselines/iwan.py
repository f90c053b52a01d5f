"""IWAN: DANN with each source sample weighted by its similarity to the target."""

from dataclasses import dataclass

from torch import Tensor

from cowa_plugin import host
from cowa_plugin.host import parts
from cowa_plugin.methods import source_data
from cowa_plugin.methods.registry import register_method
from cowa_plugin.methods.source_data import BatchOutputs, SourceDataMethod
from cowa_plugin.scoring.confidence import entropy


@register_method("iwan")
class Iwan(SourceDataMethod):
    """Importance-weighted adversarial nets (Zhang et al., CVPR 2018)."""

    settings = ("pda",)
    needs_tllib = True

    @dataclass(frozen=True)
    class Config(source_data.Config):
        """From TLlib's `partial_domain_adaptation/iwan.sh`, on Office-31."""

        epochs: int = 10
        batch_size: int = 36
        lr: float = 3e-4
        lr_decay: float = 10.0
        trade_off: float = 3.0
        entropy_weight: float = 0.1

    config: Config

    def make_parts(self) -> None:
        importance_discriminator = parts.create_discriminator(self.config.bottleneck, batch_norm=False)
        domain_discriminator = parts.create_discriminator(self.config.bottleneck, batch_norm=False)
        loss_class = host.load("alignment.dann").DomainAdversarialLoss
        # These attribute names are checkpoint keys. `judge` is the loss of the importance discriminator.
        self.judge = loss_class(importance_discriminator)
        self.adversary = loss_class(domain_discriminator)
        self.importance = host.load("reweight.iwan").ImportanceWeightModule(importance_discriminator)

    def compute_source_loss(self, outputs: BatchOutputs) -> Tensor:
        return (
            super().compute_source_loss(outputs)
            + self.config.entropy_weight * entropy(outputs.target_logits).mean()
        )

    def transfer_loss(self, outputs: BatchOutputs) -> Tensor:
        source, target = outputs.source_features, outputs.target_features
        weights = self.importance.get_importance_weight(source)
        with self.use_default_device():
            importance_loss = self.judge(source.detach(), target.detach())
            return 1.5 * importance_loss + self.adversary(source, target, w_s=weights)
