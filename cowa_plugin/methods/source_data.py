"""Methods that train jointly on labeled source data and the target, like TLlib's baselines."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cowa_plugin.config import create_bounded_field
from cowa_plugin.data.inputs import BatchSource, LabeledBatchSource
from cowa_plugin.methods import base
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.classifier import Classifier


@dataclass(frozen=True)
class Config(base.Config):
    """From TLlib's `examples/domain_adaptation/image_classification/dann.sh`, on Office-31.

    The other baselines' scripts are also under `examples/domain_adaptation/`.

    TLlib decays the learning rate per step; `lr_decay` is its gamma times its number of steps.
    """

    epochs: int = 20
    steps_per_epoch: int = create_bounded_field(1000, minimum=1)
    batch_size: int = 32
    lr_decay: float = 20.0
    bottleneck: int = create_bounded_field(256, minimum=1)
    trade_off: float = 1.0
    """The weight of the transfer loss."""


class BatchOutputs(NamedTuple):
    """The outputs of one forward pass over equally sized source and target batches."""

    source_features: Tensor
    target_features: Tensor
    source_logits: Tensor
    target_logits: Tensor
    source_labels: Tensor


def build_dense_block(in_features: int, out_features: int, batch_norm: bool = True) -> nn.Sequential:
    block = nn.Sequential(nn.Linear(in_features, out_features))
    if batch_norm:
        block.append(nn.BatchNorm1d(out_features))
    return block.append(nn.ReLU())


class SourceDataMethod(base.Method):
    """Base class of methods that need source data. Most subclasses only define `transfer_loss`.

    Training starts from the weights of `backbone`, with a new bottleneck and head.

    Args:
        config: An instance of the class's `Config`.
        backbone: The backbone to train.
        source: The source inputs and their labels.
        target: The unlabeled target inputs.
    """

    Config: ClassVar[Any] = Config

    def __init__(
        self, config: Any, backbone: Backbone, source: LabeledBatchSource, target: BatchSource
    ) -> None:
        super().__init__(config, self.make_model(config, backbone, source.num_classes), target)
        self.source = source
        self.make_parts()

    @classmethod
    def images_trained(cls, config: Any, count: int) -> int:
        """Return the number of images per epoch, which does not depend on the target size `count`."""
        return 2 * config.steps_per_epoch * config.batch_size

    @staticmethod
    def make_model(config: Any, backbone: Backbone, num_classes: int) -> Classifier:
        """Build the model to train.

        Args:
            config: An instance of the class's `Config`.
            backbone: The backbone to train.
            num_classes: The number of source classes.

        Returns:
            By default, `backbone` with a Linear-BatchNorm-ReLU bottleneck and a linear head.
        """
        bottleneck = build_dense_block(backbone.out_features, config.bottleneck)
        head = nn.Linear(config.bottleneck, num_classes)
        return Classifier(backbone, bottleneck, head, num_classes)

    def make_parts(self) -> None:
        """Add discriminators and loss modules as attributes. The optimizer includes their parameters."""

    def sample_batches(self) -> Iterable[Tensor]:
        """Return a 2 x `batch_size` tensor for each step: source indices, then target indices."""
        step_count = self.config.steps_per_epoch
        batch_size = self.config.batch_size
        index_count = step_count * batch_size

        def sample_indices(sample_count: int) -> Tensor:
            permutations = [torch.randperm(sample_count) for _ in range(index_count // sample_count + 1)]
            return torch.cat(permutations)[:index_count].view(step_count, batch_size)

        source_indices = sample_indices(len(self.source.inputs))
        target_indices = sample_indices(len(self.inputs))
        return torch.stack([source_indices, target_indices], dim=1).unbind()

    def load_train_views(self, indices: Tensor) -> Tensor:
        """Return the source and target training views, concatenated in that order."""
        return torch.cat([self.source.inputs.train_view(indices[0]), self.inputs.train_view(indices[1])])

    def get_source_labels(self, indices: Tensor) -> Tensor:
        return self.gather_batch(self.source.labels, indices[0])

    def step(self, indices: Tensor) -> Tensor:
        # TLlib's gradient reversal layers warm up by a step counter that is not in their state dict.
        for module in self.modules():
            if hasattr(module, "iter_num"):
                module.iter_num = self.global_step  # type: ignore[assignment]
        return super().step(indices)

    def losses(self, indices: Tensor) -> Iterator[Tensor]:
        features, logits = self.model.outputs(self.load_train_views(indices))
        batch_size = indices.shape[1]
        labels = self.get_source_labels(indices)
        outputs = BatchOutputs(
            features[:batch_size], features[batch_size:], logits[:batch_size], logits[batch_size:], labels
        )
        source_loss = self.log("source", self.compute_source_loss(outputs))
        yield source_loss + self.log("transfer", self.config.trade_off * self.transfer_loss(outputs))

    def use_default_device(self) -> torch.device:
        """Return a context in which TLlib's losses create constants on the device, with no blocking copy."""
        return self.inputs.device

    def compute_source_loss(self, outputs: BatchOutputs) -> Tensor:
        """Return the loss terms that `trade_off` does not scale."""
        return functional.cross_entropy(outputs.source_logits, outputs.source_labels)

    def transfer_loss(self, outputs: BatchOutputs) -> Tensor:
        """Compute the domain alignment loss.

        Args:
            outputs: The features and logits of both domains, and the source labels.

        Returns:
            A scalar, which is multiplied by `config.trade_off`.
        """
        raise NotImplementedError
