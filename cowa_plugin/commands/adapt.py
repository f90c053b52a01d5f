"""`cowa adapt`: adapt a model to unlabeled images, and save it with its predictions."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cowa_plugin import limits
from cowa_plugin.adapter import Adapter, get_default_setting
from cowa_plugin.commands.evaluation_text import describe_accuracy, describe_shift
from cowa_plugin.commands.gc_tuning import reduce_gc_frequency
from cowa_plugin.commands.labeled_images import LabeledImages, get_directory_labels, read_labeled_images
from cowa_plugin.commands.options import TargetOptions, TrainingOptions
from cowa_plugin.commands.output_directory import OutputDirectory, StoredJob, get_override_key
from cowa_plugin.commands.predict import create_frozen_pipeline, get_scoring_labels, predict_domain
from cowa_plugin.commands.queries import build_queries, write_queries
from cowa_plugin.commands.summary import summarize_predictions
from cowa_plugin.config import apply_overrides
from cowa_plugin.data.domain import Domain
from cowa_plugin.data.intensity import resolve_intensity_range
from cowa_plugin.data.names import normalize_name
from cowa_plugin.data.parsers.class_prior import read_class_prior
from cowa_plugin.data.subset import Subset
from cowa_plugin.data.views import Preprocessing
from cowa_plugin.engine.checkpoint import CHECKPOINT_FILE_NAME
from cowa_plugin.engine.device import choose_device
from cowa_plugin.engine.options import RunOptions
from cowa_plugin.engine.pipelines import InputPipeline
from cowa_plugin.engine.provenance import collect_provenance
from cowa_plugin.engine.teachers import check_teachers
from cowa_plugin.engine.time_estimate import Workload, log_time_estimate
from cowa_plugin.errors import CowaError, escape_control_characters
from cowa_plugin.evaluation.gate import apply_gate, check_min_accuracy
from cowa_plugin.files import hash_file
from cowa_plugin.fingerprints import compute_code_fingerprint, compute_hash
from cowa_plugin.methods.registry import DEFAULT_METHOD, METHODS
from cowa_plugin.methods.side_information import ClassPrior, build_user_labels, normalize_class_prior
from cowa_plugin.methods.spec import MethodSpec, build_method_specs
from cowa_plugin.models.classifier import Classifier, Prediction
from cowa_plugin.models.functions import get_model_builder
from cowa_plugin.models.importers.dispatch import describe_import
from cowa_plugin.models.store import has_saved_model, load_model, save_model
from cowa_plugin.presets import DEFAULT_PROMPT
from cowa_plugin.records.adaptation import REJECTED_MODEL_DIRECTORY, SUMMARY_FILENAME, Adaptation
from cowa_plugin.records.command_result import CommandResult
from cowa_plugin.records.evaluation import Gate, to_accuracy_comparison
from cowa_plugin.records.predictions import (
    OUTPUTS_FILENAME,
    PREDICTIONS_FILENAME,
    write_outputs,
    write_predictions,
)
from cowa_plugin.records.queries import QUERY_PAGE_FILENAME
from cowa_plugin.report.adaptation import build_adaptation_tables
from cowa_plugin.report.formats import format_terminal
from cowa_plugin.report.verdict import describe_next_step
from cowa_plugin.scoring import UNKNOWN_NAME
from cowa_plugin.settings import SETTINGS, Setting

logger = logging.getLogger(__name__)

# In a closed set, an outlier cluster is reported only if it reaches this size and fraction of the target.
MIN_CLUSTER_SIZE = 10
MIN_CLUSTER_FRACTION = 0.05


@dataclass(frozen=True, kw_only=True)
class _Inputs:
    """The loaded and validated inputs of one adaptation."""

    model: Classifier
    classes: list[str]
    options: RunOptions
    spec: MethodSpec
    setting: Setting
    pipeline: InputPipeline
    unsorted_domain: Domain
    domain: Domain
    skipped_images: dict[str, str]
    class_prior: ClassPrior | None
    user_labels: Mapping[int, int]
    labeled: LabeledImages
    """`domain` and `user_labels`, extended by the labeled images that are not in the target."""
    teachers: list[str]


@dataclass(frozen=True, kw_only=True)
class AdaptCommand(TargetOptions, TrainingOptions):
    method: str | None = None
    setting: Setting | None = None
    class_shares: str | None = None
    labels: Sequence[Path] = ()
    teachers: Sequence[str] = ()
    prompt: str = DEFAULT_PROMPT
    min_accuracy: float | None = None
    require_improvement: bool = False
    argv: Sequence[str] = ()
    """The command-line arguments, from which the query page builds the next command."""

    @reduce_gc_frequency()
    def __call__(self) -> CommandResult:
        check_min_accuracy(self.min_accuracy)
        stored_job = StoredJob.read(self.out)
        inputs = self._load_inputs(stored_job)
        output_directory = self._create_output_directory(inputs)
        output_directory.check_job()
        model, domain = inputs.model, inputs.domain
        if stored_job.format_version < 3 and model.backbone.preprocessing.intensity_range == ():
            model.backbone.preprocessing = replace(model.backbone.preprocessing, intensity_range=None)
        model.backbone.preprocessing = resolve_intensity_range(model.backbone.preprocessing, domain)
        if not self._is_adapted():
            self._prepare_training(inputs)
        with output_directory.acquire_lock():
            if self._is_adapted():
                self._restore_outputs(inputs)
            else:
                inputs = replace(inputs, spec=_apply_stored_defaults(inputs.spec, stored_job))
                self._save_results(inputs, self._fit_adapter(inputs))
            (self.out / CHECKPOINT_FILE_NAME).unlink(missing_ok=True)
            adaptation = Adaptation.read(self.out)
            if adaptation.questions or adaptation.answers:  # With no query left, labels can be corrected.
                self._write_queries(inputs, adaptation)
        return self._apply_gate(adaptation, self._format_output(adaptation, model, output_directory))

    def _apply_gate(self, adaptation: Adaptation, text: str) -> CommandResult:
        model_directory, evaluation = self.out / adaptation.model_directory_name, adaptation.evaluation
        failures = []
        if adaptation.rejected:
            failures.append(
                f"the labels show that the adapted model is worse, so keep {self.model} and the "
                f"original_label column of {PREDICTIONS_FILENAME}; the adapted model is in {model_directory}"
            )
        if evaluation:
            failures += apply_gate(evaluation, self.min_accuracy, self.require_improvement)["failures"]
        elif self.min_accuracy or self.require_improvement:
            failures.append(
                f"{self.out} is from an earlier version, and has no evaluation; use cowa evaluate"
            )
        data = {
            "model": None if adaptation.rejected else model_directory,
            "predictions": self.out / PREDICTIONS_FILENAME,
            "changed_count": adaptation.changed,
            "notes": adaptation.notes,
            "skipped": adaptation.skipped,
            **(evaluation or {}),
            "gate": Gate(passed=not failures, failures=failures),
        }
        return CommandResult(text, data, failures, 3 if failures else 0)

    def _load_inputs(self, stored_job: StoredJob) -> _Inputs:
        """Load and validate the inputs. Unset options take their values from `stored_job`."""
        model, classes = self.load_model_for_target()
        # A format 1 job resumes with the preprocessing and image order of version 0.1.0.
        is_legacy = stored_job.format_version == 1
        if is_legacy:
            self._apply_legacy_preprocessing(model)
        preset = self.preset or stored_job.defaults.get("preset")
        options = replace(self, preset=preset).build_run_options(model.backbone.name)
        setting = self.setting or stored_job.defaults.get("setting") or get_default_setting(model)
        teachers = sorted(set(self.teachers))
        spec = self._resolve_method(stored_job, options, setting, teachers)
        is_open_set = SETTINGS[setting].open
        if is_open_set and UNKNOWN_NAME in map(normalize_name, classes):
            raise CowaError(
                f"{self.model} has a class named {UNKNOWN_NAME}, which --setting {setting} reserves"
            )
        pipeline = options.create_pipeline(model.backbone)
        unsorted_domain, skipped_images = self.read_target(classes, pipeline)
        domain = unsorted_domain if is_legacy else unsorted_domain.sort_by_content()
        prior = self._read_class_prior(classes)
        normalize_class_prior(prior, len(classes), options.device)  # Validate before training starts.
        labeled = read_labeled_images(self.labels, domain, classes, is_open_set)
        return _Inputs(
            model=model,
            classes=classes,
            options=options,
            spec=spec,
            setting=setting,
            pipeline=pipeline,
            unsorted_domain=unsorted_domain,
            domain=domain,
            skipped_images=skipped_images,
            class_prior=prior,
            user_labels={key: value for key, value in labeled.labels.items() if key < len(domain.images)},
            labeled=labeled,
            teachers=teachers,
        )

    def _prepare_training(self, inputs: _Inputs) -> None:
        """Check the limits and the images before `out` is created, and log the expected duration."""
        image_count = len(inputs.domain.images)
        head_layer = next(layer for layer in inputs.model.head.modules() if isinstance(layer, nn.Linear))
        limits.check_adaptation_size(image_count, head_layer.in_features, len(inputs.classes))
        inputs.pipeline.fill_cache(inputs.labeled.domain)
        workload = Workload(inputs.spec.method, inputs.spec.config, image_count)
        log_time_estimate(inputs.pipeline, [workload], image_count)

    def _write_queries(self, inputs: _Inputs, adaptation: Adaptation) -> None:
        preprocessing = inputs.model.backbone.preprocessing
        write_queries(
            self.out, adaptation, inputs.domain, inputs.classes, inputs.user_labels, preprocessing, self.argv
        )

    def _apply_legacy_preprocessing(self, model: Classifier) -> None:
        """Resize both sides to 8/7 of the crop size, as a format 1 job does for an imported checkpoint."""
        if model.origin:
            current = model.backbone.preprocessing
            source = f"as when {self.out} was created"
            model.backbone.preprocessing = Preprocessing(
                current.crop * 8 // 7, current.crop, current.mean, current.std, source=source
            )

    def _resolve_method(
        self, stored_job: StoredJob, options: RunOptions, setting: Setting, teachers: list[str]
    ) -> MethodSpec:
        """Return the method, after checking that it supports `setting` and the side information."""
        name = METHODS.resolve_name(self.method or stored_job.defaults.get("method", DEFAULT_METHOD))
        overrides = self.overrides
        if self._is_adapted():  # A finished job may have set a hyperparameter that no longer exists.
            overrides = [override for override in overrides if not stored_job.has_override(override)]
        (spec,) = build_method_specs([name], [options.preset.recipe], overrides, self.epochs)
        spec.check_setting(setting, source_free=True)
        spec.check_side_information(self.class_shares, self.labels, teachers)
        check_teachers(teachers, self.prompt)
        return spec

    def _read_class_prior(self, classes: Sequence[str]) -> ClassPrior | None:
        if self.class_shares is None:
            return None
        return "even" if self.class_shares == "even" else read_class_prior(Path(self.class_shares), classes)

    def _create_output_directory(self, inputs: _Inputs) -> OutputDirectory:
        filenames = [Path(str(image)).name for image in inputs.unsorted_domain.images]
        set_keys = {*inputs.spec.overrides, *map(get_override_key, self.overrides)}
        config = asdict(inputs.spec.config)
        # `_resolve_method` omits the overrides that match a finished job, so they need no comparison.
        config = {
            key: value for key, value in config.items() if key in inputs.spec.overrides or key not in set_keys
        }
        labels = sorted(inputs.labeled.labels.items())
        auxiliary_hashes = inputs.labeled.domain.hashes[len(filenames) :]
        job_parameters = {  # These keys are stored in `job.json`.
            "model": compute_hash(inputs.options.compute_model_fingerprint(inputs.model), inputs.classes),
            "images": compute_hash(inputs.unsorted_domain.fingerprint, filenames),
            "class shares": inputs.class_prior,
            "labels": compute_hash(labels, *auxiliary_hashes) if labels else None,
            "guide": [*inputs.teachers, self.prompt] if inputs.teachers else None,
            "preset": inputs.options.preset.name,
            "method": inputs.spec.name,
            "setting": inputs.setting,
            "seed": self.seed,
            **config,
        }
        code_hash = compute_code_fingerprint(Adapter.__module__, inputs.spec.method.__module__)
        unset_options = [name for name in ("preset", "method", "setting") if not getattr(self, name)]
        return OutputDirectory(
            self.out, job_parameters, code_hash, [*unset_options, *config.keys() - set_keys]
        )

    def _is_adapted(self) -> bool:
        has_model = any(has_saved_model(self.out / name) for name in ("model", REJECTED_MODEL_DIRECTORY))
        return has_model and (self.out / SUMMARY_FILENAME).exists()

    def _fit_adapter(self, inputs: _Inputs) -> Adapter:
        adapter = Adapter(
            inputs.spec,
            inputs.setting,
            preset=inputs.options.preset.name,
            class_shares=inputs.class_prior,
            guide=inputs.teachers,
            prompt=self.prompt,
            flip=self.flip,
            device=inputs.options.device,
            seed=self.seed,
        )
        domain, labels = inputs.labeled
        auxiliary = range(len(inputs.domain.images), len(domain.images))
        if auxiliary:
            logger.info("%d labeled images outside `images` also train the model", len(auxiliary))
        return adapter.fit(
            inputs.model,
            Subset.from_domain(domain).drop_labels(),
            labels=labels,
            auxiliary=auxiliary,
            classes=inputs.classes,
            checkpoint=self.out / CHECKPOINT_FILE_NAME,
        )

    def _save_results(self, inputs: _Inputs, adapter: Adapter) -> None:
        indices = torch.arange(len(inputs.domain.images))
        before, after = adapter.before_.select_samples(indices), adapter.after_.select_samples(indices)
        evaluation = adapter.evaluate(get_directory_labels(inputs.domain, inputs.classes), inputs.classes)
        verdict = to_accuracy_comparison(evaluation)
        min_size = max(MIN_CLUSTER_SIZE, MIN_CLUSTER_FRACTION * len(inputs.domain.images))
        if SETTINGS[inputs.setting].open:
            min_size = 1
        clusters = [indices for indices in adapter.unfamiliar_groups() if len(indices) >= min_size]
        class_mask = adapter.model_.kept.tolist()
        adaptation = Adaptation(
            model=self.model,
            images=str(self.images),
            method=inputs.spec.name,
            setting=inputs.setting,
            preset=inputs.options.preset.name,
            seed=self.seed,
            config=asdict(inputs.spec.config),
            data=inputs.domain.fingerprint,
            skipped=inputs.skipped_images,
            guides=inputs.teachers,
            answers=len(inputs.labeled.labels),
            dropped=[name for name, is_kept in zip(inputs.classes, class_mask, strict=True) if not is_kept],
            notes=adapter.notes_,
            predictions=self._write_prediction_files(inputs, before, after),
            verdict=verdict,
            evaluation=evaluation,
            rejected=verdict is not None and verdict["high"] < 0,
            questions=build_queries(adapter.questions(), before, after)
            if inputs.spec.supports_side_information("labels")
            else [],
            seconds=adapter.seconds_,
            history=adapter.history_,
            provenance=collect_provenance(choose_device(self.device)),
            **_summarize_outputs(inputs, adapter.model_, before, after, clusters),
        )
        save_model(adapter.model_, inputs.classes, self.out / adaptation.model_directory_name)
        adaptation.write(self.out)

    def _restore_outputs(self, inputs: _Inputs) -> None:
        """Regenerate, from the saved model, output files that are missing or have outdated image paths."""
        domain, classes = inputs.domain, inputs.classes
        adaptation = Adaptation.read(self.out)
        csv_path = self.out / PREDICTIONS_FILENAME
        paths = {Path(str(image)) for image in domain.images}
        has_moved = not all(Path(image["path"]) in paths for image in adaptation.least_confident)
        if has_moved:
            if csv_path.exists() and hash_file(csv_path) != adaptation.predictions:
                raise CowaError(
                    f"{csv_path} has outdated image paths but may contain edits; move it to regenerate it"
                )
            csv_path.unlink(missing_ok=True)
        if csv_path.exists() and ((self.out / OUTPUTS_FILENAME).exists() or adaptation.format_version == 1):
            return
        adapted_model, _ = load_model(
            self.out / adaptation.model_directory_name, get_model_builder(inputs.model.backbone.name)
        )
        before, after = (
            predict_domain(model, domain, create_frozen_pipeline(model, inputs.options.device))
            for model in (inputs.model, adapted_model)
        )
        after = after.apply_user_labels(
            build_user_labels(inputs.user_labels, len(domain.images), len(classes), open_set=True)
        )
        csv_hash = self._write_prediction_files(inputs, before, after) or adaptation.predictions
        images = str(self.images) if has_moved else adaptation.images
        summary_fields = _summarize_outputs(inputs, adapted_model, before, after, [])
        summary_fields["groups"] = adaptation.groups
        replace(adaptation, images=images, predictions=csv_hash, **summary_fields).write(self.out)

    def _write_prediction_files(self, inputs: _Inputs, before: Prediction, after: Prediction) -> str:
        """Return the hash of a new `predictions.csv`, or "" if one exists: it may contain user edits."""
        images = inputs.domain.images
        write_outputs(
            self.out / OUTPUTS_FILENAME, images, inputs.classes, **vars(after), original_labels=before.labels
        )
        if (self.out / PREDICTIONS_FILENAME).exists():
            return ""
        write_predictions(self.out / PREDICTIONS_FILENAME, images, inputs.classes, after, before)
        return hash_file(self.out / PREDICTIONS_FILENAME)

    def _format_output(
        self, adaptation: Adaptation, model: Classifier, output_directory: OutputDirectory
    ) -> str:
        lines = [
            *describe_import(model),
            *output_directory.describe_code_change(),
        ]
        if evaluation := adaptation.evaluation:
            lines += [describe_shift(evaluation["shift"])] if evaluation["shift"] else []
            lines.append(describe_accuracy(evaluation["accuracy"], "Accuracy after adaptation"))
        if not adaptation.rejected:
            lines.append(f"model: {self.out / 'model'}; predictions: {self.out / PREDICTIONS_FILENAME}")
        action, command = describe_next_step(adaptation, self.out)
        if command.startswith("cowa label"):
            lines.append(f"{action}: run {command}, or open {self.out / QUERY_PAGE_FILENAME}")
        return "\n\n".join(
            [format_terminal(build_adaptation_tables(adaptation)), *map(escape_control_characters, lines)]
        )


def _apply_stored_defaults(spec: MethodSpec, stored_job: StoredJob) -> MethodSpec:
    """Resume an interrupted job with the hyperparameters it started with, where they are still valid."""
    for key, value in stored_job.defaults.items():
        with suppress(CowaError):
            spec = replace(spec, default_config=apply_overrides(spec.default_config, {key: value}))
    return spec


def _summarize_outputs(
    inputs: _Inputs,
    adapted_model: Classifier,
    before: Prediction,
    after: Prediction,
    clusters: list[list[int]],
) -> dict[str, Any]:
    preprocessing = inputs.model.backbone.preprocessing
    true_labels = get_scoring_labels(adapted_model, inputs.domain, inputs.classes)
    return summarize_predictions(
        inputs.domain, inputs.classes, before, after, true_labels, clusters, preprocessing
    )
