"""Train one method on one task and score it. The labels that score a run never reach the method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from cowa_plugin.adapter import Adapter
from cowa_plugin.bench.label_free import LabelFreeScorer
from cowa_plugin.bench.metrics import compute_diagnostics, compute_metrics
from cowa_plugin.bench.tasks import Task
from cowa_plugin.data.subset import Target
from cowa_plugin.engine.checkpoint import CHECKPOINT_FILE_NAME
from cowa_plugin.engine.loop import run_training
from cowa_plugin.engine.options import RunOptions
from cowa_plugin.engine.pipelines import InputPipeline
from cowa_plugin.engine.provenance import collect_provenance
from cowa_plugin.engine.source_model import SourceModel, TrainedModel
from cowa_plugin.methods.base import Method
from cowa_plugin.methods.source_data import SourceDataMethod
from cowa_plugin.methods.spec import MethodSpec
from cowa_plugin.models.classifier import Classifier, Prediction
from cowa_plugin.models.store import save_model
from cowa_plugin.presets import DEFAULT_PROMPT
from cowa_plugin.records.predictions import (
    OUTPUTS_FILENAME,
    PREDICTIONS_FILENAME,
    get_label_names,
    write_outputs,
    write_predictions,
)
from cowa_plugin.scoring.metrics import compute_percentage
from cowa_plugin.seeding import use_seed
from cowa_plugin.settings import SETTINGS


class SideInformationOptions(NamedTuple):
    """The options that give a method information beyond the source model and the target images."""

    class_prior: Literal["even"] | None
    teachers: Sequence[str]
    prompt: str
    user_label_count: int

    def format_overrides(self) -> list[str]:
        """Return the non-default options as `key=value` entries of `Result.changed`."""
        values = {
            "class_shares": self.class_prior,
            "guide": ",".join(self.teachers),
            "prompt": "_".join(self.prompt.split()) if self.prompt != DEFAULT_PROMPT else "",
            "answers": self.user_label_count,
        }
        return [f"{key}={value}" for key, value in values.items() if value]


class EvaluationResult(NamedTuple):
    result_fields: dict[str, Any]
    """The fields of `Result` that training determines."""
    get_model: Callable[[], Classifier]
    """Returns the trained model. It is lazy because it may copy a backbone."""


@dataclass(kw_only=True)
class _TrainingOutputs:
    test_prediction: Prediction
    target_prediction: Prediction
    sample_features: Tensor
    get_model: Callable[[], Classifier]
    seconds: float
    details: dict[str, Any]
    scores: dict[str, Any] = field(default_factory=dict)
    original_labels: Tensor | None = None
    excluded_indices: list[int] = field(default_factory=list)
    """The test images whose labels the method received. They are not scored."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation(ABC):
    """The training and scoring of one run, whose files are written into `directory`."""

    spec: MethodSpec
    source_model: SourceModel
    task: Task
    options: RunOptions
    seed: int
    directory: Path
    progress_label: str
    on_epoch_end: Callable[[list[dict[str, float]]], None] | None = None
    """Receives the history after each epoch, if a logger is active."""

    def train_and_score(self) -> EvaluationResult:
        task, test = self.task, self.task.test
        scorer = _get_label_free_scorer(self.source_model, task, self.options)
        outputs = self._train_and_predict(scorer.sample)
        prediction = outputs.test_prediction
        details = {"source_entropy": scorer.source_entropy, **outputs.details}
        label_free_scores = scorer.compute_scores(outputs.sample_features, outputs.target_prediction)
        scores = outputs.scores | {"label_free": label_free_scores}

        arrays = vars(prediction) | {"original_labels": outputs.original_labels, "truth": test.labels}
        write_outputs(self.directory / OUTPUTS_FILENAME, test.images, task.classes, **arrays)
        predictions_path = self.directory / PREDICTIONS_FILENAME
        if test.labels is not None:
            is_open_set = SETTINGS[task.setting].open
            scores |= _score_held_out(prediction.labels, test.labels, outputs.excluded_indices, is_open_set)
            details |= compute_diagnostics(prediction, test.labels, task.classes)
        elif not predictions_path.exists():  # An existing file may contain the user's edits.
            write_predictions(predictions_path, test.images, task.classes, prediction)
        details["provenance"] = collect_provenance(self.options.device)
        return EvaluationResult(scores | {"seconds": outputs.seconds, "details": details}, outputs.get_model)

    @abstractmethod
    def _train_and_predict(self, sample: Target) -> _TrainingOutputs:
        """Train the method, predict the test set and the target, and extract the features of `sample`."""


class SourceDataEvaluation(Evaluation):
    """Evaluates a method that trains on source images."""

    def _train_and_predict(self, sample: Target) -> _TrainingOutputs:
        task = self.task
        method, pipeline = build_baseline(self.spec, self.source_model, task, self.seed)
        test_inputs = pipeline.load_inputs(task.test)

        def measure_accuracy(method: Method) -> dict[str, float]:
            if not self.on_epoch_end or task.test.labels is None:  # It costs a pass over the test set.
                return {}
            with use_seed(self.seed, "monitor"):
                predicted_labels = method.eval().predict(test_inputs).labels
            return {"accuracy": compute_percentage(predicted_labels == task.test.labels)}

        checkpoint_path = self.directory / CHECKPOINT_FILE_NAME
        seconds, history = run_training(
            method, self.seed, self.progress_label, checkpoint_path, measure_accuracy, self.on_epoch_end
        )
        test_prediction = target_prediction = method.predict(test_inputs)
        if not task.is_transductive:
            target_prediction = method.predict(pipeline.load_inputs(task.target))
        return _TrainingOutputs(
            test_prediction=test_prediction,
            target_prediction=target_prediction,
            sample_features=method.model.compute_outputs(pipeline.load_inputs(sample))[0],
            get_model=lambda: pipeline.restore_full_model(method.model),
            seconds=seconds,
            details={"history": history},
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class SourceFreeEvaluation(Evaluation):
    """Evaluates a source-free method through `Adapter`."""

    side_options: SideInformationOptions
    should_save_model: bool

    def _train_and_predict(self, sample: Target) -> _TrainingOutputs:
        task = self.task
        adapter, user_labels = self._fit_adapter()
        outputs = _TrainingOutputs(
            sample_features=torch.from_numpy(adapter.transform(sample)),
            test_prediction=adapter.after_,
            target_prediction=adapter.after_,
            get_model=lambda: adapter.model_,
            seconds=adapter.seconds_,
            details={"history": adapter.history_},
        )
        if task.is_transductive:
            outputs.original_labels = adapter.before_.labels
            outputs.excluded_indices = list(user_labels)
            if task.test.labels is not None and adapter.before_.logits is not None:
                outputs.details["source_model"] = _score_held_out(
                    adapter.before_.logits.argmax(1), task.test.labels, list(user_labels), is_open_set=False
                )
        else:
            outputs.test_prediction = adapter.outputs(task.test.drop_labels())
        if SETTINGS[task.setting].partial and self.spec.config.class_filter != "none":
            retained_labels = adapter.model_.kept.nonzero()[:, 0].tolist()
            outputs.details["kept"] = get_label_names(retained_labels, task.classes)
            outputs.scores["classes_kept"] = len(retained_labels)
        if self.should_save_model:
            save_model(adapter.model_, task.classes, self.directory / "model")
        return outputs

    def _fit_adapter(self) -> tuple[Adapter, dict[int, int]]:
        """Return the fitted adapter and the simulated user labels that it received, by sample index."""
        task, options, side_options = self.task, self.options, self.side_options
        adapter = Adapter(
            self.spec,
            task.setting,
            preset=options.preset.name,
            class_shares=side_options.class_prior,
            guide=side_options.teachers,
            prompt=side_options.prompt,
            flip=options.flip,
            device=options.device,
            seed=self.seed,
            calibrate=False,  # The label-free scores compare the methods' own confidence.
        )
        model = self.source_model.get_model()
        target = task.target.drop_labels()
        user_labels = {}
        if side_options.user_label_count:
            query_adapter = Adapter(**adapter.get_params(), epochs=0).fit(model, target, classes=task.classes)
            indices = query_adapter.questions(min(side_options.user_label_count, len(target.indices) - 1))
            user_labels = dict(zip(indices, task.target.true_labels[indices].tolist(), strict=True))
        adapter.fit(
            model,
            target,
            labels=user_labels,
            classes=task.classes,
            checkpoint=self.directory / CHECKPOINT_FILE_NAME,
            label=self.progress_label,
            monitor=self._measure_epoch_accuracy,
            on_epoch_end=self.on_epoch_end,
        )
        return adapter, user_labels

    def _measure_epoch_accuracy(self, method: Method) -> dict[str, float]:
        predicted_labels = getattr(method, "predicted_labels", None)
        true_labels = self.task.target.labels
        if predicted_labels is None or true_labels is None:
            return {}
        name = "accuracy" if self.task.is_transductive else "train_accuracy"
        return {name: compute_percentage(predicted_labels.cpu() == true_labels)}


def _score_held_out(
    predicted_labels: Tensor, true_labels: Tensor, excluded_indices: list[int], is_open_set: bool
) -> dict[str, float]:
    mask = torch.ones(len(true_labels), dtype=torch.bool)
    mask[excluded_indices] = False
    return compute_metrics(predicted_labels[mask], true_labels[mask], is_open_set)


@lru_cache(maxsize=1)  # Runs with the same arguments are consecutive.
def _get_label_free_scorer(source_model: SourceModel, task: Task, options: RunOptions) -> LabelFreeScorer:
    return LabelFreeScorer.from_model(
        source_model.get_model(), task.target.drop_labels(), task.setting, options
    )


def build_baseline(
    spec: MethodSpec, source_model: SourceModel, task: Task, seed: int
) -> tuple[Method, InputPipeline]:
    """Build a source-data method and its input pipeline. It reuses only the backbone of `source_model`."""
    assert issubclass(spec.method, SourceDataMethod) and isinstance(source_model, TrainedModel)
    pipeline = source_model.pipeline
    source = pipeline.load_labeled_inputs(source_model.source, len(task.classes))
    target = pipeline.load_inputs(task.target)
    with use_seed(seed, "method"):
        return spec.method(spec.config, pipeline.build_training_backbone(), source, target), pipeline
