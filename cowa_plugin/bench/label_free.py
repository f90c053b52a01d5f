"""Label-free scores of a run, which `cowa report` uses for model selection. No true label is used."""

from typing import NamedTuple

import torch
from torch import Tensor

from cowa_plugin.data.subset import Target
from cowa_plugin.engine.device import use_device
from cowa_plugin.engine.options import RunOptions
from cowa_plugin.models.classifier import Classifier, Prediction
from cowa_plugin.pseudo_labels import PseudoLabeler, SideInformation, TargetOutputs
from cowa_plugin.scoring import UNLABELED
from cowa_plugin.scoring.confidence import entropy
from cowa_plugin.scoring.label_free import compute_label_free_scores
from cowa_plugin.scoring.pca import EMBEDDING_DIM, build_embeddings, fit_pca, subsample_indices
from cowa_plugin.settings import SETTINGS, Setting

MAX_SAMPLE_COUNT = 2048
"""Bounds the cost of scoring a large target."""


class LabelFreeScorer(NamedTuple):
    """A target sample and its pseudo-labels, shared by all runs that start from one source model."""

    indices: Tensor
    """The indices of `sample` in the target."""
    sample: Target
    pseudo_labels: Tensor
    source_entropy: float

    @classmethod
    @torch.no_grad()
    def from_model(
        cls, model: Classifier, target: Target, setting: Setting, options: RunOptions
    ) -> LabelFreeScorer:
        indices = subsample_indices(len(target.indices), MAX_SAMPLE_COUNT)
        sample = Target(target.domain, target.indices[indices])
        pipeline = options.create_pipeline(model.backbone)
        network = pipeline.build_training_model(model).eval()
        with use_device(options.device):
            features = torch.cat(
                list(map(network.backbone, pipeline.load_inputs(sample).iter_test_batches()))
            )
            logits = network.copy_with_backbone(network.backbone.create_identity_backbone())(features).cpu()
        features = features.cpu()
        component_count = max(1, min(EMBEDDING_DIM, len(indices) - 1))
        embeddings = build_embeddings(fit_pca(features, component_count)(features))
        outputs = TargetOutputs(logits, embeddings, torch.ones(logits.shape[1], dtype=torch.bool))
        labeler = PseudoLabeler(SETTINGS[setting].partial, SETTINGS[setting].open)
        pseudo_labels = labeler.predict_labels(
            outputs, SideInformation(torch.full_like(indices, UNLABELED))
        ).labels
        return cls(indices, sample, pseudo_labels, float(entropy(logits).mean()))

    def compute_scores(self, features: Tensor, prediction: Prediction) -> dict[str, float]:
        """Score a run from its `features` of the sample and its `prediction` for the full target."""
        scores = {"agreement": float((prediction.labels[self.indices] == self.pseudo_labels).double().mean())}
        logits = prediction.logits
        if logits is None or not (logits.isfinite().all() and features.isfinite().all()):
            return scores
        return compute_label_free_scores(features.cpu(), logits[self.indices]) | scores
