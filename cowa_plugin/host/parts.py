"""Loss modules, with one interface for TLlib and dalib."""

from torch import Tensor, nn

from cowa_plugin.host.loader import get_host_library, load

DISCRIMINATOR_HIDDEN_DIM = 1024


def create_discriminator(feature_dim: int, **options: bool) -> nn.Module:
    module = load("modules.domain_discriminator")
    return module.DomainDiscriminator(feature_dim, DISCRIMINATOR_HIDDEN_DIM, **options)


def create_gaussian_kernels() -> list[nn.Module]:
    """Return kernels with the five bandwidths of DAN and JAN."""
    return [load("modules.kernels").GaussianKernel(alpha=2.0**power) for power in range(-3, 2)]


class MarginDisparityLoss(nn.Module):
    """MDD's discrepancy as a loss to minimize. TLlib returns its negative, and dalib does not."""

    def __init__(self, margin: float) -> None:
        super().__init__()
        mdd = load("alignment.mdd")
        if get_host_library() == "tllib":
            self.loss = mdd.ClassificationMarginDisparityDiscrepancy(margin)
            self.sign = -1
        else:
            self.loss = mdd.MarginDisparityDiscrepancy(margin)
            self.sign = 1

    def forward(
        self, source: Tensor, source_adversary: Tensor, target: Tensor, target_adversary: Tensor
    ) -> Tensor:
        return self.sign * self.loss(source, source_adversary, target, target_adversary)
