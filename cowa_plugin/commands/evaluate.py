"""`cowa evaluate`: estimate a model's accuracy on a target, test for a shift, and apply a gate."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from cowa_plugin.commands.evaluation_text import build_evaluation_tables
from cowa_plugin.commands.gc_tuning import reduce_gc_frequency
from cowa_plugin.commands.labeled_images import get_directory_labels, read_labeled_images
from cowa_plugin.commands.options import TargetOptions
from cowa_plugin.commands.predict import create_frozen_pipeline
from cowa_plugin.data.subset import Subset, Target
from cowa_plugin.engine.device import choose_device
from cowa_plugin.errors import CowaError, escape_control_characters
from cowa_plugin.evaluation.estimates import get_subsample
from cowa_plugin.evaluation.gate import check_min_accuracy
from cowa_plugin.evaluator import evaluate
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.importers.dispatch import describe_import
from cowa_plugin.records.command_result import CommandResult
from cowa_plugin.report.formats import format_skipped_images, format_terminal

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class EvaluateCommand(TargetOptions):
    labels: Sequence[Path] = ()
    baseline: str | None = None
    source_images: Path | None = None
    min_accuracy: float | None = None
    require_improvement: bool = False

    @reduce_gc_frequency()
    def __call__(self) -> CommandResult:
        check_min_accuracy(self.min_accuracy)
        device = choose_device(self.device)
        model, classes = self.load_model_for_target(inference_only=True)
        baseline = self._load_baseline(classes)
        domain, skipped_images = self.read_target(classes, create_frozen_pipeline(model, device))
        domain = domain.sort_by_content()
        all_labels = read_labeled_images(self.labels, domain, classes, is_open_set=True).labels
        labels = {index: label for index, label in all_labels.items() if index < len(domain.images)}
        if outside_count := len(all_labels) - len(labels):
            logger.warning("%d labeled images are not scored, since they are not in `images`", outside_count)
        evaluation = evaluate(
            model,
            Subset.from_domain(domain).drop_labels(),
            get_directory_labels(domain, classes) | labels,
            baseline=baseline,
            source=self._read_source(model, classes, device),
            classes=classes,
            min_accuracy=self.min_accuracy,
            require_improvement=self.require_improvement,
            device=device,
        )
        lines = [
            *format_skipped_images(skipped_images),
            *map(escape_control_characters, describe_import(model)),
        ]
        text = "\n\n".join(
            filter(None, ["\n".join(lines), format_terminal(build_evaluation_tables(evaluation))])
        )
        failures = evaluation["gate"]["failures"]
        if not failures and (self.min_accuracy or self.require_improvement):
            text += "\nThe gate passed."
        data = {"model": self.model, "images": self.images, **evaluation, "skipped": skipped_images}
        return CommandResult(text, data, failures, 3 if failures else 0)

    def _load_baseline(self, classes: Sequence[str]) -> nn.Module | None:
        if self.baseline is None:
            return None
        baseline, names = replace(self, model=self.baseline).load_model_for_target(inference_only=True)
        if names != classes:
            raise CowaError(
                f"`baseline` must have the model's classes in order, {', '.join(classes[:5])}..., "
                f"got {', '.join(names[:5])}...; `class_names` names those of a checkpoint"
            )
        return baseline

    def _read_source(self, model: Classifier, classes: Sequence[str], device: torch.device) -> Target | None:
        if self.source_images is None:
            return None
        if not self.source_images.exists():
            raise CowaError(f"`source_images` {self.source_images} does not exist")
        options = replace(self, images=self.source_images, root=None)
        options.check_input_type(model)
        domain, _ = options.read_target(classes, create_frozen_pipeline(model, device))
        domain = domain.sort_by_content()
        indices = get_subsample(len(domain.images), len(classes)).tolist()
        return Subset.from_domain(domain.select_samples(indices)).drop_labels()
