"""Validate an experiment and enumerate its runs."""

import logging
from collections.abc import Iterator, Sequence
from itertools import product

from cowa_plugin import host
from cowa_plugin.bench.experiment import Experiment
from cowa_plugin.bench.loggers import resolve_logger_names
from cowa_plugin.bench.run import Run, RunContext
from cowa_plugin.bench.tasks import Task, TaskBuilder, select_domain_pairs
from cowa_plugin.data.parsers.class_names import read_class_names
from cowa_plugin.data.registry import DATASETS, load_dataset_class
from cowa_plugin.engine.device import choose_device
from cowa_plugin.engine.options import RunOptions
from cowa_plugin.engine.source_model import BackboneSpec, LoadedModel, SourceModel, TrainedModel
from cowa_plugin.engine.teachers import check_teachers
from cowa_plugin.errors import CowaError
from cowa_plugin.methods import SOURCE_ONLY, SourceDataMethod
from cowa_plugin.methods.recipes import PAPER_PRESET_RECIPES, RECIPES
from cowa_plugin.methods.spec import SOURCE, MethodSpec, build_method_grids, check_side_information
from cowa_plugin.models.backbones import resolve_backbone_name
from cowa_plugin.models.importers.dispatch import describe_import, import_model
from cowa_plugin.presets import PAPER, get_preset
from cowa_plugin.records.results import ResultStore

logger = logging.getLogger(__name__)


class ExperimentPlanner:
    """Enumerates runs. The constructor validates the flags and the dataset layout, and trains nothing."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        dataset_name = DATASETS.resolve_name(experiment.dataset)
        self.dataset = load_dataset_class(dataset_name)(experiment.root)
        if self.dataset.needs_tllib:
            host.require_tllib(f"the dataset {dataset_name}")
        logger_names = resolve_logger_names(experiment.loggers)
        device_names = experiment.devices if experiment.slurm is None else ["cpu"]  # A login node has no GPU.
        devices = list(map(choose_device, device_names)) or [choose_device(None)]
        self.options = RunOptions(get_preset(experiment.preset), self.dataset.flip, devices[0])
        self._resolve_methods(dataset_name)
        self.pairs = select_domain_pairs(
            self.dataset, experiment.sources, experiment.targets, bool(experiment.source_model)
        )
        self._user_model, model_classes = self._load_user_model()
        self._resolve_backbones()

        store = ResultStore(experiment.out)
        store.validate_csv()
        self.task_builder = TaskBuilder(self.dataset, model_classes, experiment.skip_broken)
        if experiment.combine_sources:
            self.pairs = self.task_builder.combine_sources(self.pairs)
        self.tasks = self._build_tasks()
        self.context = RunContext(
            experiment,
            store,
            self.options,
            dataset_name,
            self.dataset.metric,
            self.task_builder.skipped_images,
            self.task_builder.combined_sources,
            logger_names,
        )

    def _resolve_methods(self, dataset_name: str) -> None:
        experiment = self.experiment
        overrides = list(experiment.overrides)
        if experiment.source_epochs is not None:
            overrides.insert(0, f"{SOURCE}.epochs={experiment.source_epochs}")
        preset = self.options.preset
        estimated_recipe = PAPER_PRESET_RECIPES.get(dataset_name, {}) if preset.name == PAPER else {}
        recipes = [RECIPES.get(dataset_name, {}), estimated_recipe, self.dataset.recipe, preset.recipe]
        self.source_specs, *grids = build_method_grids(
            [SOURCE, SOURCE_ONLY, *experiment.methods], recipes, overrides, experiment.epochs
        )
        self.specs = [spec for grid in grids for spec in grid]
        check_side_information(
            self.specs, experiment.class_shares, experiment.user_label_count, experiment.teachers
        )
        if experiment.user_label_count < 0:
            raise CowaError(f"--answers must be at least 0, not {experiment.user_label_count}")
        check_teachers(experiment.teachers, experiment.prompt)
        for spec in self.specs:
            if set(spec.method.settings).isdisjoint(experiment.settings):
                spec.check_setting(experiment.settings[0])

    def _resolve_backbones(self) -> None:
        """Use `--backbone`, else the preset's backbone, else the dataset's default for each setting."""
        experiment = self.experiment
        names = experiment.backbones or list(filter(None, [self.options.preset.backbone]))
        self._default_backbones = {}
        if not names:
            for setting in experiment.settings:
                self._default_backbones[setting] = resolve_backbone_name(
                    self.dataset.get_default_backbone(setting)
                )
            names = list(self._default_backbones.values())
        unique_names = dict.fromkeys(map(resolve_backbone_name, names))
        self._backbones = [BackboneSpec(name, experiment.scratch, self.options) for name in unique_names]

    def _build_tasks(self) -> list[Task]:
        experiment = self.experiment
        settings = dict.fromkeys(experiment.settings)
        if experiment.shared_classes and not {"pda", "oda"} & set(settings):
            raise CowaError("--shared-classes needs --setting pda or oda")
        tasks = [
            self.task_builder.build_task(pair, setting, experiment.shared_classes)
            for pair, setting in product(self.pairs, settings)
        ]
        if experiment.user_label_count and any(task.target.labels is None for task in tasks):
            raise CowaError("--answers needs target labels, but the target is unlabeled")
        return tasks

    def _load_user_model(self) -> tuple[LoadedModel | None, Sequence[str]]:
        """Return the `--source-model` and its class names, or `None` and no names without that flag."""
        experiment = self.experiment
        if not experiment.source_model:
            if experiment.class_names:
                raise CowaError("--class-names needs --source-model")
            if flag := next(iter(experiment.load_options), "").replace("_", "-"):
                raise CowaError(f"--{flag} needs --source-model")
            return None, ()
        if self.source_specs[0].overrides or experiment.scratch or len(experiment.backbones) > 1:
            raise CowaError(
                "--source-model is already trained, so it takes no --scratch, source.KEY or second --backbone"
            )
        if experiment.combine_sources:
            raise CowaError("--combine-sources trains a source model, but --source-model is already trained")
        for spec in self.specs:
            if issubclass(spec.method, SourceDataMethod):
                raise CowaError(f"{spec.name} trains on source images, and cannot start from --source-model")
        model, classes = import_model(
            experiment.source_model,
            next(iter(experiment.backbones), None),
            read_class_names(experiment.class_names) if experiment.class_names else None,
            self.dataset.backbone,
            lambda: self.dataset.infer_class_order(
                [self.pairs[0].source, *(pair.target for pair in self.pairs)]
            ),
            **experiment.load_options,
        )
        if model.backbone.takes_embeddings:
            raise CowaError(f"{experiment.source_model} has no backbone, so it cannot take images as input")
        if model.origin:
            for line in describe_import(model):
                logger.info("%s", line)
        return LoadedModel(model, self.options), classes

    def iter_run_inputs(self) -> Iterator[tuple[SourceModel, Task, int]]:
        """Yield (source model, task, seed) for a study, whose tables support one source configuration."""
        if len(self.source_specs) > 1:
            raise CowaError(f"a study takes one value for each {SOURCE}.KEY; use cowa run for a grid")
        return self._iter_inputs(self.source_specs[0])

    def _iter_inputs(self, source_spec: MethodSpec) -> Iterator[tuple[SourceModel, Task, int]]:
        """Iterate over backbones, seeds and tasks. Tasks with equal source and classes share a model."""
        for backbone, seed in product(self._backbones, dict.fromkeys(self.experiment.seeds)):
            models: dict[object, SourceModel] = {}
            for task in self.tasks:
                if self._default_backbones and self._default_backbones[task.setting] != backbone.name:
                    continue
                key = task.source_name, task.classes
                if key not in models:
                    models[key] = self._user_model or _create_source_model(backbone, source_spec, task, seed)
                yield models[key], task, seed

    def create_runs(self) -> list[Run]:
        """Return all runs. Each method runs only in the settings that it supports."""
        return [
            Run(self.context, spec, model, task, seed)
            for source_spec in self.source_specs
            for model, task, seed in self._iter_inputs(source_spec)
            for spec in self.specs
            if task.setting in spec.method.settings
        ]


def _create_source_model(backbone: BackboneSpec, spec: MethodSpec, task: Task, seed: int) -> TrainedModel:
    assert task.source
    progress_label = f"source model, {task.source_name}, seed {seed}, {backbone.name}"
    return TrainedModel(backbone, task.source, len(task.classes), spec, seed, progress_label)
