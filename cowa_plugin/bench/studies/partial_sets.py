"""Evaluate non-standard partial sets, since a user cannot know which split their target resembles."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cowa_plugin.bench.experiment import Experiment
from cowa_plugin.bench.planner import ExperimentPlanner
from cowa_plugin.bench.run import Run
from cowa_plugin.bench.tasks import DomainPair, Task
from cowa_plugin.records.results import Result
from cowa_plugin.report.comparison import METRIC_TITLES, format_caption
from cowa_plugin.report.formats import Table, format_score, format_terminal
from cowa_plugin.report.groups import compute_mean, format_title, format_variant, group_by
from cowa_plugin.seeding import use_seed

CLASS_FRACTIONS = (0.1, 1 / 3, 0.65)


def run_partial_set_study(experiment: Experiment) -> str:
    """Evaluate targets with few, many, all, or imbalanced classes. Each seed draws new subsets."""
    planner = ExperimentPlanner(replace(experiment, settings=["pda"]))
    results = []
    for model, standard_task, seed in planner.iter_run_inputs():
        pair = DomainPair(standard_task.source_name, standard_task.target_name)
        full_task = replace(planner.task_builder.build_task(pair, "uda"), setting="pda")
        with use_seed(seed, "scenarios", pair.target):
            tasks = list(_iter_partial_tasks(standard_task, full_task))
        results += [
            Run(planner.context, spec, model, task, seed).get_or_compute_result()
            for task in tasks
            for spec in planner.specs
        ]
    return _format_results(results, [planner.dataset.metric, "classes_kept"])


def _iter_partial_tasks(standard_task: Task, full_task: Task) -> Iterator[Task]:
    yield standard_task
    classes = full_task.target.true_labels.unique()
    for count in dict.fromkeys(max(2, round(fraction * len(classes))) for fraction in CLASS_FRACTIONS):
        mask = torch.isin(full_task.target.true_labels, _shuffle_values(classes)[:count])
        yield full_task.subsample_target(f"{count} classes", mask)
    labels = standard_task.target.true_labels
    class_indices = [
        _shuffle_values((labels == label).nonzero()[:, 0]) for label in _shuffle_values(labels.unique())
    ]
    fractions = torch.logspace(0, -1, len(class_indices)).tolist()
    sizes_by_scenario = {
        "sizes 10:1": [
            fraction * len(indices) for indices, fraction in zip(class_indices, fractions, strict=True)
        ],
        "10 to 1 images": torch.linspace(10, 1, len(class_indices)).tolist(),
    }
    for scenario, sizes in sizes_by_scenario.items():
        selected = [
            indices[: max(1, round(size))] for indices, size in zip(class_indices, sizes, strict=True)
        ]
        yield standard_task.subsample_target(scenario, torch.cat(selected))
    yield replace(full_task, scenario="all classes")


def _shuffle_values(values: Tensor) -> Tensor:
    return values[torch.randperm(len(values))]


def _format_results(results: Sequence[Result], metrics: Sequence[str]) -> str:
    def get_scenario(result: Result) -> str:
        return result.scenario or "standard"

    tables = []
    for group in group_by(results, lambda result: result.backbone).values():
        rows = []
        for metric in metrics:
            for method, runs in group_by(group, format_variant).items():
                scores = [
                    format_score(compute_mean(cell, metric)) for cell in group_by(runs, get_scenario).values()
                ]
                if any(scores):
                    rows.append([f"{METRIC_TITLES[metric]}: {method}", *scores])
        caption = format_caption(format_title(group[0]), "mean of the tasks", group)
        tables.append(Table(caption, ["", *group_by(group, get_scenario)], rows))
    return format_terminal(tables)
