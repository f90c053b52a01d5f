"""The base class of methods that receive a source model and unlabeled target inputs, but no source data."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, get_args

import torch
from torch import Tensor

from cowa_plugin.config import create_bounded_field
from cowa_plugin.data.inputs import BatchSource
from cowa_plugin.methods import base
from cowa_plugin.methods.principal_features import extract_pca_features
from cowa_plugin.methods.side_information import SideInformationType
from cowa_plugin.models.classifier import Classifier, Prediction, mask_logits
from cowa_plugin.pseudo_labels import PseudoLabeler, PseudoLabels, SideInformation, TargetOutputs, zero_shot
from cowa_plugin.pseudo_labels.labeler import MIN_SAMPLE_COUNT
from cowa_plugin.scoring import UNKNOWN, UNLABELED
from cowa_plugin.scoring.class_filter import filter_classes_by_size
from cowa_plugin.scoring.pca import EMBEDDING_DIM, build_embeddings
from cowa_plugin.scoring.unknowns import DETECTORS, EntropyDetector
from cowa_plugin.settings import SETTINGS, Setting

ClassFilter = Literal["none", "owners", "paper"]
UnknownDetector = Literal["entropy", "prototypes"]


@dataclass(frozen=True)
class Config(base.Config):
    """The hyperparameters of every source-free method."""

    class_filter: ClassFilter = "none"
    """In `pda` and `opda`: how to estimate which classes are present in the target."""
    filter_threshold: float = 0.5
    """For `class_filter=paper`: the fraction of the mean class size below which a class is dropped."""
    unknown_detector: UnknownDetector = "entropy"
    """In `oda` and `opda`: how to detect samples of unknown classes."""
    expect_unknowns: float = create_bounded_field(0.85, maximum=1)
    """For `unknown_detector=prototypes`: from 0, to reject few known samples, to 1, to miss few unknowns."""


@dataclass
class Labelling:
    """The model's outputs on the full target at the start of an epoch, which the labeling steps modify.

    Args:
        features: N x D features.
        logits: N x K logits.
        labels: Each sample's pseudo-label or `UNKNOWN`, initially the model's prediction.
        weights: Each sample's loss weight, initially 1.
    """

    features: Tensor
    logits: Tensor
    labels: Tensor
    weights: Tensor


class SourceFreeMethod[ConfigT: Config](base.Method[ConfigT]):
    """A method that trains on pseudo-labels. Most define only `relabel` and `losses`.

    Before each epoch, the model's features and logits are computed once. The `labelling_steps` turn them
    into `self.labels` and `self.weights`, which have one value per sample of `self.inputs`.

    Args:
        config: An instance of the method's `Config`.
        setting: The relation between the source's and the target's classes.
        model: The source model, which is trained in place.
        target: The unlabeled target inputs.
    """

    Config: ClassVar[Any] = Config
    settings: ClassVar[tuple[Setting, ...]] = get_args(Setting)
    takes: ClassVar[tuple[SideInformationType, ...]] = ()
    """The types of side information that the method reads from `self.hints`."""
    needs_guide: ClassVar[bool] = False

    # These buffer names are checkpoint keys.
    large: Tensor
    """The mask of majority classes, which have enough samples for clustering."""
    unknown: Tensor
    """The mask of samples from unknown classes."""
    pinned: Tensor
    """The fixed label of each minority-class sample, and `UNKNOWN` for all other samples."""

    def __init__(self, config: ConfigT, setting: Setting, model: Classifier, target: BatchSource) -> None:
        super().__init__(config, model, target)
        self.setting = setting
        self.shift = SETTINGS[setting]
        self.filters_classes = self.shift.partial and config.class_filter != "none"
        self.uses_prototypes = self.shift.open and config.unknown_detector == "prototypes"
        self.messages: list[str] = []
        """Diagnostics for the user."""
        self.register_buffer("large", torch.ones_like(model.kept))
        self.register_buffer("unknown", torch.zeros(len(target), dtype=torch.bool, device=target.device))
        self.labels = torch.full((len(target),), UNKNOWN, device=target.device)
        self.weights = torch.zeros(len(target), device=target.device)
        self.register_buffer("pinned", self.labels.clone())
        self.epoch_mask = torch.ones_like(self.unknown)
        """The samples that the epoch relabels and trains on."""
        self.hints = SideInformation(torch.full_like(self.labels, UNLABELED))
        self.predicted_labels: Tensor | None = None
        """The model's predictions at the start of the epoch, for learning curves."""
        self._cached_outputs: tuple[Tensor, Tensor] | None = None

    def prepare(self) -> Prediction:
        """Run the source model on the target, and reset the class mask and detector of an earlier adaptation.

        Returns:
            The predictions of the model as it was passed in.
        """
        model = self.model
        original_class_mask = model.kept.clone()
        model.kept.fill_(True)
        features, self.source_logits = model.compute_outputs(self.inputs)
        self._cached_outputs = features, self.source_logits
        logits = mask_logits(self.source_logits, original_class_mask)
        prediction = Prediction.from_logits(model.decide(features, logits), logits)
        if not self.config.epochs:
            model.kept &= original_class_mask
            self._cached_outputs = features, logits
        model.detector = DETECTORS[self.config.unknown_detector if self.shift.open else "none"]()
        if self.uses_prototypes:
            self.unknown = self.pseudo_labels.labels == UNKNOWN
        if self.hints.name_cosines is not None:
            weight = zero_shot.compute_zero_shot_weight(self.source_logits, self.hints.name_cosines)
            self.messages.append(
                f"Logit weights: CLIP zero-shot {weight:.2f}, source model {1 - weight:.2f}."
            )
        if self.hints.guide_features:
            _ = self.embeddings  # Before a checkpoint replaces the source model's weights.
        return prediction

    def get_ignored_hyperparameters(self) -> Collection[str]:
        """Return the fields of `Config` that have no effect on the training that `prepare` selected."""
        return ()

    @cached_property
    def embeddings(self) -> Tensor:
        """The target's whitened PCA features, from the backbone and any teacher models."""
        model_features = extract_pca_features(self.inputs, EMBEDDING_DIM, self.model.eval().backbone)
        teacher_features = [
            extract_pca_features(inputs, EMBEDDING_DIM) for inputs in self.hints.guide_features
        ]
        return build_embeddings(model_features, teacher_features)

    @cached_property
    def pseudo_labels(self) -> PseudoLabels:
        """The labels from the source model, inferred only once because training confirms its errors."""
        return self.run_pseudo_labeler(
            PseudoLabeler(self.filters_classes, self.uses_prototypes, self.config.expect_unknowns)
        )

    def run_pseudo_labeler(self, labeler: PseudoLabeler) -> PseudoLabels:
        """Apply `labeler` to the source model's outputs and the side information."""
        # A smaller target's embeddings would be unused, so skip the backbone pass.
        embeddings = self.embeddings if len(self.inputs) >= MIN_SAMPLE_COUNT else self.source_logits[:, :0]
        outputs = TargetOutputs(self.source_logits, embeddings, self.model.kept)
        return labeler.predict_labels(outputs, self.hints)

    def compute_target_outputs(self) -> tuple[Tensor, Tensor]:
        """Return the model's features and logits on the full target. Epoch 0 reuses those of `prepare`."""
        self.model.eval()
        if self._cached_outputs and self.epoch == 0:
            return self._cached_outputs
        return self.model.compute_outputs(self.inputs)

    def start_epoch(self) -> None:
        """Run the `labelling_steps`, and store the result in `self.labels` and `self.weights`."""
        features, logits = self.compute_target_outputs()
        self._cached_outputs = None
        labeling = Labelling(features, logits, logits.argmax(1), logits.new_ones(len(logits)))
        self.predicted_labels = labeling.labels.clone()
        for step in self.labelling_steps():
            step(labeling)
        self.predicted_labels.masked_fill_(self.unknown, UNKNOWN)
        self.labels, self.weights = labeling.labels, labeling.weights

    def labelling_steps(self) -> list[Callable[[Labelling], None]]:
        """List the steps that produce an epoch's pseudo-labels.

        Returns:
            Functions that each modify a `Labelling` in place.
        """
        return [self.filter_classes, self.mask_unknowns, self.select_features, self.cluster_samples]

    def filter_classes(self, labeling: Labelling) -> None:
        """In a partial set, drop the absent classes and mark the minority classes."""
        if not self.filters_classes:
            return
        class_mask = self.model.kept
        if self.config.class_filter == "paper":
            features, logits = labeling.features[~self.unknown], labeling.logits[~self.unknown]
            threshold = self.config.filter_threshold
            self.large[class_mask] = filter_classes_by_size(features, logits[:, class_mask], threshold)
            class_mask &= self.large
        elif self.epoch == 0:
            labels = self.pseudo_labels.labels
            class_mask &= self.pseudo_labels.class_mask
            self.large &= self.pseudo_labels.majority_class_mask
            # Once BatchNorm has adapted to the target, the model no longer predicts its minority classes.
            self.pinned = labels.masked_fill(self.large[labels], UNKNOWN)
        is_fixed = self.pinned != UNKNOWN
        candidate_mask = self.large if is_fixed.any() else class_mask
        labels = labeling.logits.masked_fill(~candidate_mask, -torch.inf).argmax(1)
        labeling.labels = self.pinned.where(is_fixed, labels)

    def mask_unknowns(self, labeling: Labelling) -> None:
        """In an open set, give the unknown samples the label `UNKNOWN` and the weight 0."""
        detector = self.model.detector
        if isinstance(detector, EntropyDetector):
            detector.fit(labeling.features, labeling.logits, self.unknown)
            self.unknown = detector(labeling.features, labeling.logits)
        labeling.labels[self.unknown] = UNKNOWN
        labeling.weights[self.unknown] = 0

    def select_features(self, labeling: Labelling) -> None:
        """Prefer a teacher model's outputs, because the model's features confirm its errors."""
        if self.hints.guide_features:
            labeling.features = self.embeddings
        else:
            labeling.features = self.features_to_cluster(labeling.features)
        if self.hints.name_cosines is not None:
            similarities, class_mask = self.hints.name_cosines, self.model.kept
            weight = zero_shot.compute_zero_shot_weight(self.source_logits, similarities)
            blended = zero_shot.blend_logits(
                labeling.logits[:, class_mask], similarities[:, class_mask], weight
            )
            labeling.logits = labeling.logits.masked_scatter(class_mask, blended)

    def cluster_samples(self, labeling: Labelling) -> None:
        """Call `relabel` on the known samples of the majority classes.

        Clustering would assign neighboring classes' samples to a minority class. A minority class therefore
        keeps only the samples that the model predicts for it, at the mean weight.
        """
        mask = self.epoch_mask & ~self.unknown & self.large[labeling.labels]
        classes = self.large.nonzero()[:, 0]
        if mask.any():
            labels, weights = self.relabel(labeling.features[mask], labeling.logits[mask][:, classes])
            labeling.labels[mask] = classes[labels]
            labeling.weights *= weights.mean()
            labeling.weights[mask] = weights

    def features_to_cluster(self, features: Tensor) -> Tensor:
        """Select the features for `relabel`.

        Args:
            features: The bottleneck's output on the full target.

        Returns:
            One feature vector per sample. The default is `features`.
        """
        return features

    def relabel(self, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Compute an epoch's pseudo-labels.

        Args:
            features: An N x D tensor.
            logits: An N x K tensor.

        Returns:
            N pseudo-labels and N loss weights.
        """
        return logits.argmax(1), logits.new_ones(len(logits))

    def finish_training(self) -> None:
        """Store in the model what inference on new samples requires: the detector and the class mask."""
        if self.config.epochs:
            self._cached_outputs = None
        elif self.filters_classes:
            self.start_epoch()
        if self.shift.open:
            self.model.detector.fit(*self.compute_target_outputs(), self.unknown)
