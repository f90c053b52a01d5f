"""A run is one method on one task with one seed. This module defines its ID and its output files."""

import logging
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cowa_plugin.bench import analysis, evaluate
from cowa_plugin.bench.experiment import Experiment
from cowa_plugin.bench.loggers import RunLoggers, get_log_directory, open_loggers
from cowa_plugin.bench.tasks import Task
from cowa_plugin.engine.checkpoint import CHECKPOINT_FILE_NAME
from cowa_plugin.engine.options import RunOptions
from cowa_plugin.engine.source_model import SourceModel, TrainedModel
from cowa_plugin.errors import CowaError, escape_control_characters, summarize_exception
from cowa_plugin.files import create_lock, read_text, write_text
from cowa_plugin.fingerprints import compute_code_fingerprint, compute_hash
from cowa_plugin.methods import SOURCE_ONLY, SourceDataMethod
from cowa_plugin.methods.spec import SOURCE, MethodSpec
from cowa_plugin.models.store import has_saved_model
from cowa_plugin.presets import DEFAULT_PROMPT
from cowa_plugin.records.analysis import ANALYSIS_FILENAME
from cowa_plugin.records.predictions import FEATURES_FILENAME, OUTPUTS_FILENAME, PREDICTIONS_FILENAME
from cowa_plugin.records.results import Result, ResultStore

logger = logging.getLogger(__name__)

ERROR_FILENAME = "error.txt"


@dataclass(frozen=True, eq=False)
class RunContext:
    """The state shared by all runs of one command."""

    experiment: Experiment
    store: ResultStore
    options: RunOptions
    dataset: str
    metric: str
    skipped_images: dict[str, str]
    """Maps the path of each skipped corrupt image to its error."""
    combined_sources: Mapping[str, Sequence[str]]
    """The domain names of each combined source."""
    logger_names: Sequence[str]


@dataclass(frozen=True, eq=False)
class Run:
    context: RunContext
    spec: MethodSpec
    source_model: SourceModel
    task: Task
    seed: int

    def __str__(self) -> str:
        pair = f"{self.task.source_name} to {self.task.target_name}"
        backbone_name = self.source_model.backbone_name
        return f"{self.spec.name}, {self.task.setting}, {pair}, seed {self.seed}, {backbone_name}"

    @cached_property
    def planned_result(self) -> Result:
        """The fields of the result that are known before training. Their hash is the run ID."""
        context, spec, model, task = self.context, self.spec, self.source_model, self.task
        user_model_name = "" if isinstance(model, TrainedModel) else f"source model {model.fingerprint[:6]}"
        protocol = {
            "data": compute_hash(task.classes, [subset.fingerprint for subset in task.subsets]),
            "code": compute_hash(
                compute_code_fingerprint(evaluate.__name__, spec.method.__module__), model.code_hash
            ),
            "split": task.split,
            "source_model": user_model_name,
            "standard": not (task.split or user_model_name or context.skipped_images),
        }
        details = {"protocol": protocol, "metric": context.metric, "config": asdict(spec.config)}
        overrides = []
        if isinstance(model, TrainedModel):
            overrides += [f"{SOURCE}.{key}={value}" for key, value in model.spec.changed_values.items()]
            details["source_config"] = asdict(model.head_config)
        overrides += [f"{key}={value}" for key, value in spec.changed_values.items()]
        overrides += self._side_options.format_overrides()
        result = Result(
            dataset=context.dataset,
            setting=task.setting,
            source=task.source_name,
            target=task.target_name,
            backbone=model.backbone_name,
            method=spec.name,
            seed=self.seed,
            frozen=context.options.preset.frozen,
            source_data=issubclass(spec.method, SourceDataMethod),
            scenario=task.scenario,
            changed=" ".join(overrides),
            run="",
            preset=context.options.preset.name,
            details=details,
        )
        return replace(result, run=compute_hash(asdict(result), model.fingerprint))

    @property
    def directory(self) -> Path:
        return self.context.store.get_run_directory(self.planned_result.run)

    @property
    def _should_save_model(self) -> bool:
        return self.context.experiment.save_models and not self.planned_result.source_data

    @property
    def _side_options(self) -> evaluate.SideInformationOptions:
        experiment, spec = self.context.experiment, self.spec
        return evaluate.SideInformationOptions(
            experiment.class_shares if spec.supports_side_information("class shares") else None,
            sorted(set(experiment.teachers)) if spec.supports_side_information("guide") else [],
            experiment.prompt if spec.supports_side_information("guide") else DEFAULT_PROMPT,
            experiment.user_label_count if spec.supports_side_information("labels") else 0,
        )

    @property
    def _optional_writers(self) -> dict[str, Callable[..., None]]:
        """The function that writes each requested optional file, by file name."""
        writers: dict[str, Callable[..., None]] = {}
        if self.context.experiment.analyse:
            writers[ANALYSIS_FILENAME] = analysis.write_analysis
        if self.context.experiment.save_features:
            writers[FEATURES_FILENAME] = analysis.write_features
        return writers

    def load_result(self) -> Result | None:
        """Return the stored result, or `None` if it or any other output file of the run is missing."""
        filenames = [OUTPUTS_FILENAME, *self._optional_writers]
        if self.task.test.labels is None:
            filenames.append(PREDICTIONS_FILENAME)
        is_complete = all((self.directory / name).exists() for name in filenames)
        if not is_complete or (self._should_save_model and not has_saved_model(self.directory / "model")):
            return None
        return self.context.store.get_result(self.planned_result.run)

    def get_or_compute_result(self) -> Result:
        """Return the stored result, or train and score. Block while another process executes this run."""
        with create_lock(self.directory):
            return self.load_result() or self._compute_result()

    def try_execute(self) -> None:
        """Call `get_or_compute_result`, and record any exception in the run directory."""
        try:
            self.get_or_compute_result()
        except Exception as error:
            message = (
                str(error)
                if isinstance(error, CowaError)
                else f"{type(error).__name__}: {summarize_exception(error)}"
            )
            logger.error("failed: %s", escape_control_characters(f"{self}: {message}"))
            self.record_failure(message, traceback.format_exc())

    def record_failure(self, message: str, details: str) -> None:
        write_text(self.directory / ERROR_FILENAME, f"{message}\n\n{details}")

    def describe_failure(self) -> str:
        path = self.directory / ERROR_FILENAME
        message = read_text(path).partition("\n")[0]
        overrides = self.planned_result.changed  # They identify the run in a grid.
        return f"with {overrides}: {message} ({path})" if overrides else f"{message} ({path})"

    def write_missing_logs(self) -> None:
        """Send the stored result, if any, to the loggers that were not active when the run trained."""
        if result := self.load_result():
            out = self.context.experiment.out
            names = [
                name
                for name in self.context.logger_names
                if not get_log_directory(out, name, result).exists()
            ]
            with open_loggers(names, out, self.planned_result) as loggers:
                loggers.log_result(result)

    def _collect_arguments(self) -> dict[str, Any]:
        """Return the arguments that repeat this run and are not fields of `Result`, with config file keys."""
        experiment, model, task = self.context.experiment, self.source_model, self.task
        overrides = [f"{self.spec.name}.{key}={value}" for key, value in self.spec.overrides.items()]
        if isinstance(model, TrainedModel):
            overrides += [f"{SOURCE}.{key}={value}" for key, value in model.spec.overrides.items()]
            model_arguments = {"backbone": model.backbone.name, "scratch": model.backbone.scratch}
        else:
            model_path = Path(experiment.source_model or "")
            model_arguments = {
                "source_model": str(model_path.absolute())
                if model_path.exists()
                else experiment.source_model,
                "backbone": list(experiment.backbones),
                "class_names": experiment.class_names and str(experiment.class_names.absolute()),
                **experiment.load_options,
            }
        return {
            "source": self.context.combined_sources.get(task.source_name, task.source_name),
            "combine_sources": experiment.combine_sources,
            "shared_classes": list(experiment.shared_classes) if task.setting in ("pda", "oda") else [],
            "skip_broken": experiment.skip_broken,
            "set": overrides,
            **model_arguments,
            **dict(zip(("class_shares", "guide", "prompt", "answers"), self._side_options, strict=True)),
        }

    def _create_evaluation(self, loggers: RunLoggers) -> evaluate.Evaluation:
        arguments: dict[str, Any] = {
            "spec": self.spec,
            "source_model": self.source_model,
            "task": self.task,
            "options": self.context.options,
            "seed": self.seed,
            "directory": self.directory,
            "progress_label": str(self),
            "on_epoch_end": loggers.log_history if self.context.logger_names else None,
        }
        if self.planned_result.source_data:
            return evaluate.SourceDataEvaluation(**arguments)
        return evaluate.SourceFreeEvaluation(
            **arguments, side_options=self._side_options, should_save_model=self._should_save_model
        )

    def _compute_result(self) -> Result:
        context = self.context
        with open_loggers(context.logger_names, context.experiment.out, self.planned_result) as loggers:
            fields, get_model = self._create_evaluation(loggers).train_and_score()
            result = context.store.get_result(self.planned_result.run)
            if not result:  # A run that only regenerates a deleted file keeps its stored result.
                details = (
                    self.planned_result.details | fields["details"] | {"arguments": self._collect_arguments()}
                )
                result = replace(self.planned_result, **fields | {"details": details})
                context.store.add_result(result)
            loggers.log_result(result)
        for write_file in self._optional_writers.values():
            adapted_model = None if self.spec.name == SOURCE_ONLY else get_model()
            write_file(self.directory, self.source_model, adapted_model, self.task, self.context.options)
        for stale_filename in (CHECKPOINT_FILE_NAME, ERROR_FILENAME):
            (self.directory / stale_filename).unlink(missing_ok=True)
        return result
