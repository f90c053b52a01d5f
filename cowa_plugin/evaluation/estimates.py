"""Label-free estimates for a model on a target, from the pseudo-label model and from stored aggregates."""

import hashlib
from typing import NamedTuple

import torch
from torch import Tensor

from cowa_plugin.data.inputs import BatchSource
from cowa_plugin.data.samples import TorchDatasetSource
from cowa_plugin.data.subset import Target
from cowa_plugin.models.calibration import Calibration
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.pseudo_labels import PseudoLabeler, SideInformation, TargetOutputs
from cowa_plugin.pseudo_labels.labeler import MIN_SAMPLE_COUNT
from cowa_plugin.records.evaluation import Shift
from cowa_plugin.scoring import UNLABELED
from cowa_plugin.scoring.pca import subsample_indices
from cowa_plugin.scoring.shift import CovariateShift, detect_label_shift
from cowa_plugin.scoring.unknowns import Detector
from cowa_plugin.seeding import use_seed

MIN_SUBSAMPLE_SIZE, SUBSAMPLE_SIZE_PER_CLASS = 2048, 16


class ScoredPredictions(NamedTuple):
    """A model's N predicted labels, on the CPU."""

    labels: Tensor
    probabilities: Tensor
    """The label-free estimate of the probability that each label is correct."""

    @classmethod
    def from_posterior(cls, labels: Tensor, posterior: Tensor, factor: float) -> ScoredPredictions:
        """Score `labels` by the N x (K + 1) `posterior`, times the model's `posterior_factor`."""
        factor = factor if len(labels) >= MIN_SAMPLE_COUNT else 1  # The posterior is then the confidence.
        return cls(labels, (factor * posterior[torch.arange(len(labels)), labels]).clamp_max(1))

    def select_samples(self, selection: Tensor) -> ScoredPredictions:
        return ScoredPredictions(self.labels[selection], self.probabilities[selection])


def get_subsample(sample_count: int, class_count: int) -> Tensor:
    """Return the indices of the samples that suffice for aggregates."""
    return subsample_indices(sample_count, max(MIN_SUBSAMPLE_SIZE, SUBSAMPLE_SIZE_PER_CLASS * class_count))


@torch.no_grad()
def extract_features(model: Classifier, inputs: BatchSource, indices: Tensor) -> Tensor:
    """Return the backbone's features of `inputs` at `indices`, on the CPU."""
    with use_seed("evaluation"):
        batches = inputs.select_samples(indices).iter_test_batches()
        return torch.cat([model.eval().backbone(batch).float().cpu() for batch in batches])


def compute_posterior(
    model: Classifier, embeddings: Tensor, logits: Tensor, user_labels: Tensor | None = None
) -> Tensor:
    """Return the N x (K + 1) posterior on the CPU, given the outputs of `model` and any `user_labels`."""
    device, is_open_set = model.kept.device, type(model.detector) is not Detector
    labels = torch.full((len(logits),), UNLABELED) if user_labels is None else user_labels
    is_possible = torch.cat([model.kept.cpu(), torch.tensor([False, is_open_set])])[labels]
    side_information = SideInformation(labels.where(is_possible, UNLABELED).to(device))
    outputs = TargetOutputs(logits.to(device), embeddings.to(device), model.kept)
    labeler = PseudoLabeler(detects_unknowns=is_open_set)
    return labeler.predict_labels(outputs, side_information).posterior.cpu()


def estimate_class_prior(posterior: Tensor, shift: CovariateShift | None) -> Tensor:
    """Return K + 1 proportions. Without a covariate shift, the mixture of the stored means is the best."""
    if shift and not shift.is_detected:
        return shift.class_prior
    return posterior.argmax(1).bincount(minlength=posterior.shape[1]) / len(posterior)


def describe_shift(
    calibration: Calibration, shift: CovariateShift | None, class_prior: Tensor, sample_count: int
) -> Shift | None:
    if not (shift and calibration.statistics):
        return None
    distance, is_label_shift = detect_label_shift(calibration.statistics, shift, class_prior, sample_count)
    return Shift(
        kind=("both" if is_label_shift else "covariate")
        if shift.is_detected
        else ("label" if is_label_shift else "none"),
        reference="adaptation" if calibration.is_adapted else "source",
        covariate_size=100 * shift.size,
        label_size=100 * distance,
    )


def compute_sample_keys(samples: Target | TorchDatasetSource) -> Tensor:
    """Return 60 bits of the content hash of each sample, for `Calibration.trained_keys`."""
    if isinstance(samples, Target):
        hashes = [samples.domain.hashes[index] for index in samples.indices.tolist()]
    else:
        with use_seed("evaluation"):
            rows = (row for batch in samples.iter_test_batches() for row in batch.cpu().numpy())
            hashes = [hashlib.sha256(row.tobytes()).hexdigest() for row in rows]
    return torch.tensor([int(value[:15], 16) for value in hashes])
