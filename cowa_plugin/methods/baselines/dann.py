"""DANN: learn domain-invariant features against a domain discriminator."""

from torch import Tensor

from cowa_plugin import host
from cowa_plugin.host import parts
from cowa_plugin.methods.registry import register_method
from cowa_plugin.methods.source_data import BatchOutputs, SourceDataMethod


@register_method("dann")
class Dann(SourceDataMethod):
    """Domain-adversarial training (Ganin and Lempitsky, ICML 2015)."""

    def make_parts(self) -> None:
        discriminator = parts.create_discriminator(self.config.bottleneck)
        self.adversary = host.load("alignment.dann").DomainAdversarialLoss(discriminator)

    def transfer_loss(self, outputs: BatchOutputs) -> Tensor:
        with self.use_default_device():
            return self.adversary(outputs.source_features, outputs.target_features)
