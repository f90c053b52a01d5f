"""Evaluates and calibrates the model of one `Adapter.fit`, from the labels and outputs of that fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from cowa_plugin.evaluation import estimates
from cowa_plugin.evaluation.estimates import ScoredPredictions
from cowa_plugin.evaluation.sampling import LabeledSample, select_labeled_sample
from cowa_plugin.evaluation.summary import build_evaluation
from cowa_plugin.methods.source_free import SourceFreeMethod
from cowa_plugin.models.calibration import Calibration, fit_temperature
from cowa_plugin.models.classifier import Prediction
from cowa_plugin.pseudo_labels import PseudoLabeler
from cowa_plugin.pseudo_labels.labeler import MIN_SAMPLE_COUNT
from cowa_plugin.records.evaluation import Evaluation
from cowa_plugin.scoring import UNKNOWN, UNLABELED
from cowa_plugin.scoring.pca import EMBEDDING_DIM, build_embeddings, fit_pca
from cowa_plugin.scoring.shift import CovariateShift, DomainStatistics

MIN_HOLDOUT_COUNT = 10
RESIDUAL_LABEL_COUNT = 50  # With this many held-out labels, half of their residual corrects the calibration.

type TrainCopy = Callable[[int, Tensor], tuple[SourceFreeMethod, Prediction]]
"""Adapts a copy of the source model, given the fold's index and the user labels to train on."""


class Holdout(NamedTuple):
    """Predictions and scores that are out of fold wherever there are `labels`."""

    after: ScoredPredictions
    before: ScoredPredictions
    labels: Tensor


@dataclass(eq=False)
class FitEvaluator:
    """All tensors are on the CPU, and have one row for each of the method's inputs."""

    method: SourceFreeMethod
    before: Prediction
    calibration: Calibration
    """That of the model that `fit` received."""
    shift: CovariateShift | None
    keys: Tensor
    """The content hash of each sample."""
    is_target: Tensor
    """False for the auxiliary samples, which only train."""
    holdout: Holdout | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.user_labels = self.method.hints.answers.cpu()
        self.was_trained = torch.isin(self.keys, self.calibration.trained_keys)
        self.is_trained = self.was_trained | torch.isin(self.keys, self.keys[self.user_labels != UNLABELED])

    def cross_validate(self, train_copy: TrainCopy) -> None:
        """Predict the random sample of the user labels with models that were not trained on it."""
        sample = self._select_sample(self.user_labels, self.was_trained)
        indices = (sample.labels != UNLABELED).nonzero()[:, 0]
        if len(indices) < MIN_HOLDOUT_COUNT or not sample.is_random:
            return
        # Each fold's model keeps at least half of the labels.
        fold_count = 1 if 2 * len(indices) <= (self.user_labels != UNLABELED).sum() else 2
        folds = []
        for fold in range(fold_count):
            is_held_out = torch.isin(self.keys, self.keys[indices[fold::fold_count]])
            method, after = train_copy(fold, self.user_labels.masked_fill(is_held_out, UNLABELED))
            folds.append(
                [self._score_labels(method, labels) for labels in (after.labels, self.before.labels)]
            )
        for first, last in zip(chain(*folds[0]), chain(*folds[-1]), strict=True):
            first[indices[1::2]] = last[indices[1::2]]
        self.holdout = Holdout(folds[0][0], folds[0][1], sample.labels)

    def calibrate(self, after: Prediction) -> Calibration:
        """Return the calibration of the trained model, whose predictions at temperature 1 are `after`."""
        model, previous = self.method.model, self.calibration
        calibration = replace(previous, trained_keys=self.get_trained_keys())
        is_unshifted = self.shift and not self.shift.is_detected
        is_scored = self.is_target & ~self.is_trained & (after.labels != UNKNOWN)
        if is_scored.sum() < MIN_SAMPLE_COUNT:
            is_scored = self.is_target & (after.labels != UNKNOWN)
        if after.logits is None or is_scored.sum() < MIN_SAMPLE_COUNT:
            return calibration
        if is_unshifted and after.logits.equal(self.method.source_logits.cpu()):  # Nothing was trained.
            return calibration
        accuracy = float(self._score_labels(self.method, after.labels).probabilities[is_scored].mean())
        if self.holdout:
            predictions, _, labels = self.holdout
            residuals = (predictions.labels == labels).float() - predictions.probabilities
            residuals = residuals[labels != UNLABELED]
            accuracy += float(residuals.sum()) / (len(residuals) + RESIDUAL_LABEL_COUNT)
        accuracy = min(max(accuracy, 0.01), 1 - 1 / int(is_scored.sum() + 2))

        indices = self.is_target.nonzero()[:, 0]
        indices = indices[estimates.get_subsample(len(indices), model.num_classes)]
        features = estimates.extract_features(model, self.method.inputs, indices)
        embeddings = build_embeddings(fit_pca(features, min(EMBEDDING_DIM, len(features) - 1))(features))
        posterior = estimates.compute_posterior(model, embeddings, after.logits[indices])
        inferred = ScoredPredictions.from_posterior(after.labels[indices], posterior, 1).probabilities
        return replace(
            calibration,
            temperature=fit_temperature(after.logits[is_scored][:, model.kept.cpu()], accuracy),
            posterior_factor=accuracy / max(0.01, float(inferred[is_scored[indices]].mean().nan_to_num(1))),
            is_adapted=True,
            statistics=DomainStatistics.from_features(features, after.labels[indices], model.num_classes),
        )

    def get_trained_keys(self) -> Tensor:
        return torch.cat([self.calibration.trained_keys, self.keys[self.user_labels != UNLABELED]]).unique()

    def evaluate(self, after: Prediction, true_labels: Tensor, classes: Sequence[str]) -> Evaluation:
        """Score the adapted model on `true_labels`, or use the cross-validation if it has more labels."""
        sample, is_trained = self._select_sample(true_labels, self.is_trained), self.is_trained
        predictions = self._score_labels(self.method, after.labels)
        baseline = self._score_labels(self.method, self.before.labels)
        label_count = int((sample.labels != UNLABELED).sum()) * sample.is_random
        if self.holdout and (self.holdout.labels != UNLABELED).sum() > label_count:
            predictions, baseline, labels = self.holdout
            sample = LabeledSample(labels, True)
            is_trained = is_trained & (sample.labels == UNLABELED)
        mask = self.is_target
        class_prior = estimates.estimate_class_prior(_get_posterior(self.method)[mask], self.shift)
        return build_evaluation(
            predictions.select_samples(mask),
            baseline.select_samples(mask),
            sample._replace(labels=sample.labels[mask]),
            is_trained[mask],
            classes,
            class_prior,
            estimates.describe_shift(self.calibration, self.shift, class_prior, int(mask.sum())),
        )

    def _select_sample(self, labels: Tensor, is_trained: Tensor) -> LabeledSample:
        mask, labels = self.is_target, labels.where(self.is_target, UNLABELED)
        if (labels == UNLABELED).all():
            return LabeledSample(labels, True)
        embeddings, logits = self.method.embeddings.cpu(), self.method.source_logits.cpu()
        sample = select_labeled_sample(labels[mask], is_trained[mask], embeddings[mask], logits[mask])
        return sample._replace(labels=labels.masked_scatter(mask, sample.labels))

    def _score_labels(self, method: SourceFreeMethod, labels: Tensor) -> ScoredPredictions:
        factor = self.calibration.posterior_factor
        return ScoredPredictions.from_posterior(labels.clone(), _get_posterior(method), factor)


def _get_posterior(method: SourceFreeMethod) -> Tensor:
    """Return the posterior from the source model's outputs, which adaptation has not confirmed."""
    if method.shift.open and not method.uses_prototypes:
        return method.run_pseudo_labeler(PseudoLabeler(detects_unknowns=True)).posterior.cpu()
    return method.pseudo_labels.posterior.cpu()
