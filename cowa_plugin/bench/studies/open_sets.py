"""Evaluate open sets with many, few or no unknown images, and with rare or absent known classes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from cowa_plugin.bench.experiment import Experiment
from cowa_plugin.bench.planner import ExperimentPlanner
from cowa_plugin.bench.run import Run
from cowa_plugin.bench.studies.class_distributions import format_study_tables, sample_target_indices
from cowa_plugin.bench.tasks import Task
from cowa_plugin.data.names import casefold_name
from cowa_plugin.errors import CowaError
from cowa_plugin.methods.spec import SOURCE
from cowa_plugin.presets import DEFAULT_PROMPT
from cowa_plugin.records.results import Result
from cowa_plugin.report.comparison import METRIC_TITLES, format_caption
from cowa_plugin.report.formats import Table, format_score
from cowa_plugin.report.gains import MIN_SOURCE_ACCURACY, is_above_min_accuracy
from cowa_plugin.report.groups import compute_mean, format_variant, group_by
from cowa_plugin.scoring import UNKNOWN
from cowa_plugin.seeding import use_seed

SCENARIO_TYPES = ("open", "open-partial", "10% unknown", "no unknowns")
OPEN, OPEN_PARTIAL, FEW_UNKNOWNS, NO_UNKNOWNS = SCENARIO_TYPES
DEFAULT_DISTRIBUTIONS = ("natural", "tail", "dominant")


def run_open_set_study(experiment: Experiment) -> str:
    distributions = experiment.class_distributions or DEFAULT_DISTRIBUTIONS
    planner, full_planner = _create_planners(experiment)
    results = []
    input_pairs = zip(planner.iter_run_inputs(), full_planner.iter_run_inputs(), strict=True)
    for (model, open_task, seed), (full_model, full_task, _) in input_pairs:
        for distribution in distributions:
            run_inputs = []
            # A dominant class is known or unknown at random, so only its false-positive rate is informative.
            if distribution != "dominant":
                run_inputs = [
                    (model, task) for task in _iter_open_tasks(open_task, full_task, distribution, seed)
                ]
            indices = sample_target_indices(
                full_task, distribution, seed, full_task.target.true_labels != UNKNOWN
            )
            known_task = full_task.subsample_target(f"{NO_UNKNOWNS}, {distribution}", indices)
            run_inputs.append((full_model, replace(known_task, setting="oda")))
            results += [
                Run(planner.context, spec, source_model, task, seed).get_or_compute_result()
                for source_model, task in run_inputs
                for spec in planner.specs
            ]
    scenarios = [f"{prefix}, {distribution}" for prefix in SCENARIO_TYPES for distribution in distributions]
    return format_study_tables(planner, results, scenarios, _build_table)


def _create_planners(experiment: Experiment) -> tuple[ExperimentPlanner, ExperimentPlanner]:
    """Return the planners for the scenarios with and without unknown images.

    Without `--source-model` or `--shared-classes`, the first two thirds of the classes are known.
    """
    if experiment.source_model or experiment.shared_classes:
        planner = ExperimentPlanner(replace(experiment, settings=["oda"]))
        return planner, planner
    # This planner only supplies source models trained on all classes. The methods may not support `uda`.
    overrides = [override for override in experiment.overrides if override.startswith(f"{SOURCE}.")]
    defaults: dict[str, Any] = {
        "teachers": (),
        "prompt": DEFAULT_PROMPT,
        "user_label_count": 0,
        "class_shares": None,
    }
    full_planner = ExperimentPlanner(
        replace(experiment, settings=["uda"], methods=(), overrides=overrides, **defaults)
    )
    classes = sorted(full_planner.tasks[0].classes, key=casefold_name)
    if len(classes) < 4:
        raise CowaError(f"this study needs four classes, but the dataset has {len(classes)}")
    known_classes = classes[: math.ceil(2 * len(classes) / 3)]
    return ExperimentPlanner(
        replace(experiment, settings=["oda"], shared_classes=known_classes)
    ), full_planner


def _iter_open_tasks(task: Task, full_task: Task, distribution: str, seed: int) -> Iterator[Task]:
    """Yield the scenarios with unknowns. `full_task` has the same images, and labels the unknown classes."""
    labels = task.target.true_labels
    indices = sample_target_indices(full_task, distribution, seed)
    yield task.subsample_target(f"{OPEN}, {distribution}", indices)

    sorted_labels = sorted(range(len(task.classes)), key=lambda label: casefold_name(task.classes[label]))
    absent_labels = torch.tensor(sorted_labels[: len(full_task.classes) // 3], dtype=torch.long)
    partial_indices = sample_target_indices(full_task, distribution, seed, ~torch.isin(labels, absent_labels))
    yield replace(task, setting="opda").subsample_target(f"{OPEN_PARTIAL}, {distribution}", partial_indices)

    is_unknown = labels[indices] == UNKNOWN
    known_indices, unknown_indices = indices[~is_unknown], indices[is_unknown]
    unknown_count = max(1, round(len(known_indices) / 9))
    with use_seed(seed, "scenarios", task.target_name):
        unknown_indices = unknown_indices[torch.randperm(len(unknown_indices))[:unknown_count]]
    yield task.subsample_target(
        f"{FEW_UNKNOWNS}, {distribution}", torch.cat([known_indices, unknown_indices])
    )


def _build_table(name: str, results: Sequence[Result], scenarios: Sequence[str]) -> Table:
    runs_by_method = group_by(results, format_variant)
    rows = []
    for scenario in scenarios:
        cells = [[run for run in runs if run.scenario == scenario] for runs in runs_by_method.values()]
        if not any(cells):
            continue
        metric = "called_unknown" if scenario.startswith(NO_UNKNOWNS) else "hos"
        rows.append(
            [
                f"{scenario}: {METRIC_TITLES[metric]}",
                *(format_score(compute_mean(cell, metric)) for cell in cells),
            ]
        )
        if metric == "called_unknown":
            maxima = [
                max((run.called_unknown or 0 for run in cell if is_above_min_accuracy(run)), default=None)
                for cell in cells
            ]
            rows.append([f"{scenario}: worst case", *map(format_score, maxima)])
    note = f"worst case: among source models with a closed-set score of at least {MIN_SOURCE_ACCURACY}"
    return Table(
        format_caption(name, "mean of the tasks, in %", results), ["", *runs_by_method], rows, [note]
    )
