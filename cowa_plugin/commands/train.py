"""`cowa train`: train a source model on labeled images."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import median

import torch

from cowa_plugin.commands.gc_tuning import reduce_gc_frequency
from cowa_plugin.commands.options import TrainingOptions
from cowa_plugin.commands.output_directory import OutputDirectory, StoredJob
from cowa_plugin.data.domain import check_classes
from cowa_plugin.data.subset import Subset
from cowa_plugin.engine.pipelines import CachedFeaturePipeline
from cowa_plugin.engine.source_model import BackboneSpec, TrainedModel
from cowa_plugin.engine.time_estimate import Workload, log_time_estimate
from cowa_plugin.errors import escape_control_characters
from cowa_plugin.evaluation import estimates
from cowa_plugin.methods.spec import SOURCE, build_method_specs
from cowa_plugin.models.backbones import resolve_backbone_name
from cowa_plugin.models.calibration import Calibration
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.importers.dispatch import DEFAULT_BACKBONE
from cowa_plugin.models.store import has_saved_model, save_model
from cowa_plugin.records.command_result import CommandResult
from cowa_plugin.report.formats import format_skipped_images
from cowa_plugin.scoring.shift import DomainStatistics

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrainCommand(TrainingOptions):
    scratch: bool = False

    @reduce_gc_frequency()
    def __call__(self) -> CommandResult:
        options = self.build_run_options(self.backbone and resolve_backbone_name(self.backbone))
        (spec,) = build_method_specs([SOURCE], [options.preset.recipe], self.overrides, self.epochs)
        backbone_name = resolve_backbone_name(self.backbone or options.preset.backbone or DEFAULT_BACKBONE)
        backbone = BackboneSpec(backbone_name, self.scratch, options)
        domain, skipped_images = self.read_source_images(lambda: backbone.get_pipeline(self.seed))
        classes = domain.list_classes()
        check_classes(classes, self.images)
        image_count = len(domain.images)
        model = TrainedModel(
            backbone,
            Subset.from_domain(domain, classes),
            len(classes),
            spec,
            self.seed,
            "training",
            groups_duplicates=True,
        )
        output_directory = self._create_output_directory(model, classes)
        output_directory.check_job()
        summary = (
            f"{backbone_name}, preset {options.preset.name}: {image_count} images of {len(classes)} classes"
        )
        if not has_saved_model(self.out):
            _warn_rare_classes(domain.labels)
            model = replace(model, source=Subset.from_domain(domain.sort_by_content(), classes))
            if not model.is_cached():
                model.initial_pipeline.fill_cache(model.source.domain)
                log_time_estimate(
                    model.initial_pipeline, [Workload(spec.method, spec.config, image_count)], image_count
                )
            with output_directory.acquire_lock():
                save_model(_train_and_calibrate(model), classes, self.out)
            summary += f"; {model.validation_summary}"
        lines = [summary, *output_directory.describe_code_change(), f"model: {self.out}"]
        text = "\n".join([*format_skipped_images(skipped_images), *map(escape_control_characters, lines)])
        data = {"model": self.out, "image_count": image_count, "classes": classes, "skipped": skipped_images}
        return CommandResult(text, data)

    def _create_output_directory(self, model: TrainedModel, classes: list[str]) -> OutputDirectory:
        config = asdict(model.spec.config)
        job_parameters: dict[str, object] = {  # These keys are stored in `job.json`.
            "classes": classes,
            "images": model.source.fingerprint,
            "backbone or preset": model.backbone.fingerprint,
            "seed": self.seed,
            **config,
        }
        if StoredJob.read(self.out).format_version < 3:
            job_parameters["images or settings"] = model.fingerprint
        return OutputDirectory(
            self.out, job_parameters, model.code_hash, config.keys() - model.spec.overrides.keys()
        )


def _train_and_calibrate(source_model: TrainedModel) -> Classifier:
    """Return the model with its temperature, and the aggregates of the source that evaluation needs."""
    model, source = source_model.get_model(), source_model.source
    sample = source.select_samples(estimates.get_subsample(len(source.indices), model.num_classes))
    pipeline = CachedFeaturePipeline(model.backbone, source_model.pipeline.device)
    features = torch.cat(list(pipeline.load_inputs(sample).iter_test_batches())).cpu()
    model.calibration = Calibration(
        source_model.temperature,
        statistics=DomainStatistics.from_features(features, sample.true_labels, model.num_classes),
        trained_keys=estimates.compute_sample_keys(source.drop_labels()).unique(),
    )
    return model


def _warn_rare_classes(labels: Sequence[str]) -> None:
    """Report classes under a tenth of the median size, which are often typing errors or notes."""
    counts = Counter(labels)
    median_count = median(counts.values())
    if names := [f"{name!r} ({count})" for name, count in counts.items() if 10 * count <= median_count]:
        logger.warning(
            "%d classes have few images; check their labels: %s", len(names), ", ".join(names[:10])
        )
