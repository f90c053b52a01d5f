"""AdaContrast: k-NN pseudo-labels for a strong view, with a class-aware contrastive loss."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from cowa_plugin.config import create_bounded_field
from cowa_plugin.data.inputs import BatchSource
from cowa_plugin.losses import compute_class_aware_contrastive_loss, compute_diversity
from cowa_plugin.methods import source_free
from cowa_plugin.methods.registry import register_method
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.copying import copy_module
from cowa_plugin.settings import Setting


@dataclass(frozen=True)
class AdaContrastConfig(source_free.Config):
    """From DianCh/AdaContrast: `train_domainnet-126_target.sh` and `train_VISDA-C_target.sh`."""

    batch_size: int = 128
    lr: float = 2e-3
    lr_decay: float = 0.0
    """A cosine schedule applies in addition."""
    weight_decay: float = 1e-4
    neighbours: int = create_bounded_field(10, minimum=1)
    queue_size: int = create_bounded_field(16384, minimum=1)
    """The number of past keys that serve as negatives."""
    temperature: float = create_bounded_field(0.07, minimum=1e-6)
    teacher_momentum: float = create_bounded_field(0.999, maximum=1)
    contrast_weight: float = 1.0
    diversity_weight: float = 1.0


class Queue(nn.Module):
    """A ring buffer of L2-normalized features and their values. `oldest` is the write index."""

    features: Tensor
    values: Tensor
    oldest: Tensor

    def __init__(self, features: Tensor, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("features", functional.normalize(features, dim=1))
        self.register_buffer("values", values)
        self.register_buffer("oldest", values.new_zeros((), dtype=torch.long))

    def append_batch(self, features: Tensor, values: Tensor) -> None:
        size = len(self.features)
        features, values = features[-size:], values[-size:]
        indices = (self.oldest + torch.arange(len(values), device=values.device)) % size
        self.features[indices] = functional.normalize(features, dim=1)
        self.values[indices] = values
        self.oldest.add_(len(values))


@register_method("adacontrast", replaceable=True)
class AdaContrast(source_free.SourceFreeMethod[AdaContrastConfig]):
    """Contrastive test-time adaptation (Chen, Wang, Darrell and Ebrahimi, CVPR 2022), in its offline form."""

    settings = ("uda",)
    Config = AdaContrastConfig

    def __init__(
        self, config: AdaContrastConfig, setting: Setting, model: Classifier, target: BatchSource
    ) -> None:
        super().__init__(config, setting, model, target)
        features, logits = model.compute_outputs(target.select_samples(torch.tensor([0])))
        feature_dim, num_classes = features.shape[1], logits.shape[1]
        self.teacher = copy_module(model)
        """An exponential moving average of the model."""
        self.bank = Queue(
            features.new_zeros(len(target), feature_dim), logits.new_zeros(len(target), num_classes)
        )
        """The teacher's features and probabilities for weak views, for the k-NN vote."""
        self.keys = Queue(
            torch.randn(config.queue_size, feature_dim), torch.randint(num_classes, (config.queue_size,))
        )
        """The teacher's features for strong views, with their pseudo-labels. Initially random."""

    @classmethod
    def images_trained(cls, config: AdaContrastConfig, count: int) -> int:
        return 2 * count  # Three more passes are forward-only, each at a third of the cost.

    def make_optimizers(self) -> list[Optimizer]:
        classifier_parameters = [*self.model.bottleneck.parameters(), *self.model.head.parameters()]
        return [self.sgd(self.get_backbone_parameter_group(), (classifier_parameters, 1.0))]

    def labelling_steps(self) -> list[Callable[[source_free.Labelling], None]]:
        """Pseudo-labels are computed per batch, so only the first epoch has a step."""
        return [self.initialize_bank] if self.epoch == 0 else []

    def initialize_bank(self, labeling: source_free.Labelling) -> None:
        self.teacher.kept.copy_(self.model.kept)
        order = torch.randperm(len(self.inputs))
        self.bank.append_batch(labeling.features[order], labeling.logits[order].softmax(1))

    def get_lr_factor(self, step: int, step_count: int) -> float:
        return (1 + math.cos(math.pi * (step / step_count))) / 2

    def predict_knn_labels(self, features: Tensor) -> Tensor:
        """Return the argmax of the mean prediction of each sample's nearest neighbors in the bank."""
        similarities = features @ self.bank.features.T  # A query's norm does not affect its ranking.
        neighbor_indices = similarities.topk(min(self.config.neighbours, similarities.shape[1])).indices
        return self.bank.values[neighbor_indices].mean(1).argmax(1)

    def losses(self, indices: Tensor) -> Iterator[Tensor]:
        config = self.config
        with torch.no_grad():
            torch._foreach_lerp_(
                list(self.teacher.parameters()), list(self.model.parameters()), 1 - config.teacher_momentum
            )
            weak_view = self.inputs.train_view(indices)
            labels = self.predict_knn_labels(self.model.outputs(weak_view)[0])
            features, logits = self.teacher.outputs(weak_view)
            self.bank.append_batch(features, logits.softmax(1))
            keys = self.teacher.outputs(self.inputs.strong_view(indices))[0]
        queries, logits = self.model.outputs(self.inputs.strong_view(indices))
        contrastive_loss = compute_class_aware_contrastive_loss(
            queries, keys, labels, self.keys.features, self.keys.values, config.temperature
        )
        yield (
            self.log("pseudo-labels", functional.cross_entropy(logits, labels))
            + self.log("contrast", config.contrast_weight * contrastive_loss)
            + self.log("diversity", -config.diversity_weight * compute_diversity(logits))
        )
        self.keys.append_batch(keys, labels)  # After the backward pass, which reads the queue.
