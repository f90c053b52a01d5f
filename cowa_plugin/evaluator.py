"""`evaluate`: the accuracy of a model on a target, with or without labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cowa_plugin import limits
from cowa_plugin.data.containers import Data, open_data
from cowa_plugin.data.samples import TorchDatasetSource
from cowa_plugin.data.subset import Target
from cowa_plugin.engine.device import choose_device
from cowa_plugin.engine.pipelines import CachedFeaturePipeline
from cowa_plugin.errors import CowaError
from cowa_plugin.evaluation import estimates
from cowa_plugin.evaluation.estimates import ScoredPredictions
from cowa_plugin.evaluation.gate import apply_gate, check_min_accuracy
from cowa_plugin.evaluation.sampling import select_labeled_sample
from cowa_plugin.evaluation.summary import build_evaluation, summarize_coverage
from cowa_plugin.methods.principal_features import extract_pca_features
from cowa_plugin.methods.side_information import build_user_labels
from cowa_plugin.models.calibration import Calibration
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.copying import copy_module
from cowa_plugin.models.wrapping import as_classifier, has_image_preprocessing
from cowa_plugin.records.evaluation import Evaluation
from cowa_plugin.scoring import UNLABELED
from cowa_plugin.scoring.pca import EMBEDDING_DIM, build_embeddings
from cowa_plugin.scoring.shift import MIN_SAMPLE_COUNT, DomainStatistics, detect_covariate_shift
from cowa_plugin.seeding import use_seed


@dataclass(eq=False)
class ModelOutputs:
    """Runs a copy of `module` on `samples`, with a frozen backbone."""

    module: nn.Module
    samples: Target | TorchDatasetSource
    device: torch.device

    def __post_init__(self) -> None:
        model = copy_module(self.module).to(self.device)
        if isinstance(self.samples, TorchDatasetSource):
            model = as_classifier(model, self.samples.test_view(torch.zeros(2, dtype=torch.long)))
        assert isinstance(model, Classifier)
        sample_count = len(self.samples.indices)
        limits.check_logit_count(sample_count, model.num_classes, limits.MAX_ADAPTED_LOGIT_COUNT)
        pipeline = CachedFeaturePipeline(model.eval().backbone, self.device)
        self.model, self.inputs = pipeline.build_training_model(model), pipeline.load_inputs(self.samples)
        self.prediction = self.model.predict(self.inputs)
        assert self.prediction.logits is not None
        self.logits = self.prediction.logits
        self.subsample = estimates.get_subsample(sample_count, model.num_classes)
        self.features = estimates.extract_features(self.model, self.inputs, self.subsample)
        self.embeddings = build_embeddings(extract_pca_features(self.inputs, EMBEDDING_DIM)).cpu()

    def score_predictions(self, user_labels: Tensor) -> tuple[ScoredPredictions, Tensor]:
        """Return the predictions with label-free scores, and the posterior given `user_labels`."""
        posterior = estimates.compute_posterior(self.model, self.embeddings, self.logits, user_labels)
        factor = self.model.calibration.posterior_factor
        return ScoredPredictions.from_posterior(self.prediction.labels, posterior, factor), posterior


def evaluate(
    model: nn.Module,
    target: Data,
    labels: Mapping[int, int] | Sequence[int] | Tensor | None = None,
    *,
    baseline: nn.Module | None = None,
    source: Data | None = None,
    classes: Sequence[str] | None = None,
    min_accuracy: float | None = None,
    require_improvement: bool = False,
    device: torch.device | str | None = None,
) -> Evaluation:
    """Estimate the accuracy of `model` on the distribution of `target`, and test for a shift.

    Args:
        model: Any model that `Adapter.fit` accepts, or `Adapter.model_`. It is not modified.
        target: N samples, in any format that `Adapter.fit` accepts. Their own labels are ignored.
        labels: Class indices, for some samples by index or for all N. -1 means unknown. A sample whose label
            `model` or `baseline` was trained on is not scored.
        baseline: A model with the same classes and inputs, to compare `model` with.
        source: Samples of the source domain, for the shift test. The default is the model's own statistics.
        classes: The K class names for the result. The default is the class indices.
        min_accuracy: The percentage that the lower end of the accuracy's interval must reach.
        require_improvement: Whether the interval of the gain over `baseline` must be above 0.
        device: `cpu`, `cuda` or `cuda:N`. The default is `cuda` if it is available.

    Returns:
        A dictionary with the keys of `cowa evaluate`'s JSON, such as `accuracy`, `shift` and `gate`.

    Raises:
        CowaError: If an argument is invalid. A failed gate raises nothing.
    """
    check_min_accuracy(min_accuracy)
    if require_improvement and baseline is None:
        raise CowaError("`require_improvement` requires `baseline`")
    modules = [model] if baseline is None else [model, baseline]
    if invalid_types := [type(module).__name__ for module in modules if not isinstance(module, nn.Module)]:
        raise CowaError(f"a model must be a torch.nn.Module, got {invalid_types[0]}; load_model reads a file")
    device = choose_device(None if device is None else str(device))
    accepts_images = isinstance(target, Target) or all(map(has_image_preprocessing, modules))
    with use_seed("evaluation"), open_data(target, device, accepts_images) as (samples, order):
        outputs = [ModelOutputs(module, samples, device) for module in modules]
        trained_keys = torch.cat([output.model.calibration.trained_keys for output in outputs])
        is_trained = torch.zeros(len(order), dtype=torch.bool)
        if len(trained_keys):
            is_trained = torch.isin(estimates.compute_sample_keys(samples), trained_keys)
    class_count = outputs[0].model.num_classes
    classes = list(map(str, range(class_count) if classes is None else classes))
    if mismatches := {len(classes), outputs[-1].model.num_classes} - {class_count}:
        raise CowaError(f"`baseline` and classes must have {class_count} classes, got {mismatches.pop()}")
    true_labels = _build_labels(labels, len(order), class_count)[order.argsort()]
    calibration = outputs[0].model.calibration if source is None else _measure_source(model, source, device)
    evaluation = _summarize_outputs(outputs, true_labels, is_trained, classes, calibration)
    evaluation["gate"] = apply_gate(evaluation, min_accuracy, require_improvement)
    return evaluation


def _build_labels(
    labels: Mapping[int, int] | Sequence[int] | Tensor | None, sample_count: int, class_count: int
) -> Tensor:
    if labels is not None and not isinstance(labels, Mapping):
        if len(labels) != sample_count:
            raise CowaError(f"labels must be a mapping or have {sample_count} items, got {len(labels)}")
        labels = dict(enumerate(labels))
    return build_user_labels(labels or {}, sample_count, class_count, open_set=True)


def _measure_source(model: nn.Module, source: Data, device: torch.device) -> Calibration:
    """Return the statistics of `source`, by predicted class."""
    accepts_images = isinstance(source, Target) or has_image_preprocessing(model)
    with use_seed("evaluation"), open_data(source, device, accepts_images) as (samples, order):
        outputs = ModelOutputs(model, samples, device)
    labels = outputs.prediction.labels[outputs.subsample]
    statistics = DomainStatistics.from_features(outputs.features, labels, outputs.model.num_classes)
    if not statistics:
        raise CowaError(
            f"the source needs {MIN_SAMPLE_COUNT} or more images, in classes of 3 or more, got {len(order)}"
        )
    return Calibration(statistics=statistics)


def _summarize_outputs(
    outputs: Sequence[ModelOutputs],
    true_labels: Tensor,
    is_trained: Tensor,
    classes: Sequence[str],
    reference: Calibration,
) -> Evaluation:
    """`outputs` has the model's, then any baseline's. The shift is relative to `reference`."""
    model = outputs[0]
    # Active-learning queries come from the model before adaptation, which is usually the baseline.
    sample = select_labeled_sample(true_labels, is_trained, outputs[-1].embeddings, outputs[-1].logits)
    # The labels of active queries score nothing, but they improve the posterior.
    query_labels = true_labels.where((sample.labels == UNLABELED) & ~is_trained, UNLABELED)
    predictions, posterior = model.score_predictions(query_labels)
    baseline = outputs[1].score_predictions(query_labels)[0] if len(outputs) > 1 else None
    shift = detect_covariate_shift(reference.statistics, model.features)
    class_prior = estimates.estimate_class_prior(posterior, shift)
    description = estimates.describe_shift(reference, shift, class_prior, len(model.features))
    evaluation = build_evaluation(
        predictions, baseline, sample, is_trained, classes, class_prior, description
    )
    labels = sample.labels if sample.is_random else torch.full_like(true_labels, UNLABELED)
    evaluation["coverage"] = summarize_coverage(predictions.labels, model.prediction.confidence, labels)
    return evaluation
