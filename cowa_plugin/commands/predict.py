"""`cowa predict`: write a predicted label for each image, with a model in any supported format."""

import filecmp
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from cowa_plugin import limits
from cowa_plugin.commands.evaluation_text import format_interval
from cowa_plugin.commands.gc_tuning import reduce_gc_frequency
from cowa_plugin.commands.labeled_images import get_directory_labels
from cowa_plugin.commands.options import TargetOptions
from cowa_plugin.data.domain import Domain
from cowa_plugin.data.intensity import resolve_intensity_range
from cowa_plugin.data.subset import Subset
from cowa_plugin.engine.device import choose_device
from cowa_plugin.engine.pipelines import CachedFeaturePipeline, InputPipeline
from cowa_plugin.errors import CowaError, escape_control_characters
from cowa_plugin.evaluation.estimates import compute_sample_keys
from cowa_plugin.evaluation.summary import summarize_coverage
from cowa_plugin.methods.side_information import build_user_labels
from cowa_plugin.models.classifier import Classifier, Prediction
from cowa_plugin.models.importers.dispatch import describe_import
from cowa_plugin.records.command_result import CommandResult
from cowa_plugin.records.predictions import write_predictions
from cowa_plugin.report.formats import format_skipped_images
from cowa_plugin.scoring import UNLABELED


def create_frozen_pipeline(model: Classifier, device: torch.device) -> InputPipeline:
    return CachedFeaturePipeline(model.backbone, device)


def predict_domain(model: Classifier, domain: Domain, pipeline: InputPipeline) -> Prediction:
    """Predict every image in `domain`. `pipeline` must come from `create_frozen_pipeline(model, ...)`."""
    return pipeline.build_training_model(model).predict(pipeline.load_inputs(Subset.from_domain(domain)))


def get_scoring_labels(model: Classifier, domain: Domain, classes: Sequence[str]) -> torch.Tensor:
    """Return N labels from `domain`, with `UNLABELED` where it has none or `model` was trained on it."""
    labels = build_user_labels(get_directory_labels(domain, classes), len(domain.images), len(classes), True)
    keys = compute_sample_keys(Subset.from_domain(domain).drop_labels())
    return labels.masked_fill(torch.isin(keys, model.calibration.trained_keys), UNLABELED)


@dataclass(frozen=True, kw_only=True)
class PredictCommand(TargetOptions):
    out: Path
    overwrite: bool = False
    min_confidence: float = 0
    probabilities: bool = False

    @reduce_gc_frequency()
    def __call__(self) -> CommandResult:
        if not 0 <= self.min_confidence <= 1:
            raise CowaError(f"`min_confidence` must be from 0 to 1, got {self.min_confidence:g}")
        if self.out.is_dir():
            raise CowaError(f"--out must be a CSV file, but {self.out} is a directory")
        device = choose_device(self.device)
        model, classes = self.load_model_for_target(inference_only=True)
        pipeline = create_frozen_pipeline(model, device)
        domain, skipped_images = self.read_target(classes, pipeline)
        limits.check_logit_count(len(domain.images), len(classes), limits.MAX_PREDICTED_LOGIT_COUNT)
        domain = domain.sort_by_content()
        prediction = predict_domain(model, domain, pipeline)
        model.backbone.preprocessing = resolve_intensity_range(model.backbone.preprocessing, domain)
        self._write_table(domain, classes, prediction)
        labels = get_scoring_labels(model, domain, classes)
        overall, covered = summarize_coverage(
            prediction.labels, prediction.confidence, labels, (0, self.min_confidence)
        )
        abstained_count = int((prediction.confidence < self.min_confidence).sum())
        lines = [*describe_import(model), f"{len(domain.images)} predictions: {self.out}"]
        if overall["accuracy"]:
            lines.append(f"accuracy: {format_interval(overall['accuracy'])}")
        if self.min_confidence:
            lines.append(
                f"abstained on {abstained_count} images, with a confidence below {self.min_confidence:g}"
            )
            if covered["accuracy"]:
                lines.append(f"accuracy on the others: {format_interval(covered['accuracy'])}")
        data = {
            "predictions": self.out,
            "image_count": len(domain.images),
            "abstained_count": abstained_count,
            "accuracy": overall["accuracy"],
            "covered_accuracy": covered["accuracy"],
            "skipped": skipped_images,
        }
        return CommandResult(
            "\n".join([*format_skipped_images(skipped_images), *map(escape_control_characters, lines)]), data
        )

    def _write_table(self, domain: Domain, classes: Sequence[str], prediction: Prediction) -> None:
        arguments = domain.images, classes, prediction, None, self.min_confidence, self.probabilities
        if self.overwrite or not self.out.exists():
            write_predictions(self.out, *arguments)
            return
        with TemporaryDirectory() as temporary_directory:
            temporary_path = Path(temporary_directory, "predictions.csv")
            write_predictions(temporary_path, *arguments)
            if not filecmp.cmp(temporary_path, self.out, shallow=False):
                raise CowaError(f"{self.out} has different content; choose another --out, or add --overwrite")
