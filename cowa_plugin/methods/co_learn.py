"""Co-learn: pseudo-labels on which the model and a frozen teacher model agree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer

from cowa_plugin.config import create_bounded_field
from cowa_plugin.losses import compute_cross_entropy
from cowa_plugin.methods import source_free
from cowa_plugin.methods.registry import register_method
from cowa_plugin.methods.side_information import SideInformationType
from cowa_plugin.scoring import UNKNOWN
from cowa_plugin.scoring.centroids import compute_centroid_similarities

CLIP_LOGIT_SCALE = 100  # CLIP's factor from cosine similarities to logits.


@dataclass(frozen=True)
class CoLearnConfig(source_free.Config):
    """From zwenyu/colearn-plus: `code/uda/scripts/train_target_two_branch.sh`, on Office-31."""

    batch_size: int = 50
    backbone_lr_scale: float = 1.0
    lr_decay: float = 0.0
    momentum: float = 0.0
    weight_decay: float = 0.0
    temperature: float = create_bounded_field(0.01, minimum=1e-6)
    confident: float = create_bounded_field(0.5, maximum=1)
    """The probability above which a prediction counts as confident."""


@register_method("co-learn", replaceable=True)
class CoLearn(source_free.SourceFreeMethod[CoLearnConfig]):
    """Co-learn (Zhang, Shen and Foo, ICCV 2023). With `guide=clip`, it uses the centroids of Co-learn++."""

    settings = ("uda",)
    Config = CoLearnConfig
    takes: ClassVar[tuple[SideInformationType, ...]] = ("guide",)
    needs_guide = True

    def make_optimizers(self) -> list[Optimizer]:
        """The authors train only the backbone. If it is frozen, the bottleneck trains, with momentum."""
        if any(weight.requires_grad for weight in self.model.backbone.parameters()):
            return [self.sgd(self.get_backbone_parameter_group())]
        momentum = self.config.momentum or source_free.Config.momentum
        return [self.sgd((self.model.bottleneck.parameters(), 1.0), momentum=momentum, nesterov=True)]

    @cached_property
    def teacher_features(self) -> Tensor:
        """The teacher models' features, each with a 1 appended and L2-normalized."""
        parts = (torch.cat(list(inputs.iter_test_batches())) for inputs in self.hints.guide_features)
        return torch.cat([functional.normalize(functional.pad(part, (0, 1), value=1)) for part in parts], 1)

    def labelling_steps(self) -> list[Callable[[source_free.Labelling], None]]:
        return [self.merge_predictions]

    def merge_predictions(self, labeling: source_free.Labelling) -> None:
        """Apply MatchOrConf: keep a label if both models agree, or if exactly one of them is confident."""
        config = self.config
        probabilities = labeling.logits.softmax(1)
        class_weights = probabilities
        if self.hints.name_cosines is not None:
            class_weights = probabilities * (CLIP_LOGIT_SCALE * self.hints.name_cosines).softmax(1)
        similarities = compute_centroid_similarities(self.teacher_features, class_weights)
        model_confidence, model_labels = probabilities.max(1)
        teacher_confidence, teacher_labels = (similarities / config.temperature).softmax(1).max(1)
        is_model_confident = model_confidence > config.confident
        is_teacher_confident = teacher_confidence > config.confident
        is_ambiguous = (model_labels != teacher_labels) & (is_model_confident == is_teacher_confident)
        labels = model_labels.where(is_model_confident, teacher_labels)
        labeling.labels = labels.masked_fill(is_ambiguous, UNKNOWN)

    def get_lr_factor(self, step: int, step_count: int) -> float:
        """Use a tenth of the learning rate in the last third of the epochs."""
        return 0.1 if 3 * self.epoch >= 2 * self.config.epochs else 1.0

    def losses(self, indices: Tensor) -> Iterator[Tensor]:
        labels = self.gather_batch(self.labels, indices)
        logits = self.model(self.inputs.strong_view(indices))
        yield compute_cross_entropy(logits, labels).sum() / (labels != UNKNOWN).sum().clamp_min(1)
