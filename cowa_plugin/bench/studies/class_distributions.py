"""Measure each method's gain over the source model under realistic target class distributions."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cowa_plugin.bench.experiment import Experiment
from cowa_plugin.bench.planner import ExperimentPlanner
from cowa_plugin.bench.run import Run
from cowa_plugin.bench.tasks import Task
from cowa_plugin.errors import CowaError
from cowa_plugin.methods import SourceFreeMethod
from cowa_plugin.records.results import Result
from cowa_plugin.report.formats import Table, format_terminal
from cowa_plugin.report.gains import build_gain_table
from cowa_plugin.report.groups import get_protocol_value
from cowa_plugin.seeding import use_seed

MAX_SAMPLE_COUNT = 800
TINY_SAMPLE_COUNT = 60
SCENARIO_PREFIX = "mix "

# Each function maps the available class sizes, in random class order, to the requested sizes.
CLASS_DISTRIBUTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "natural": lambda sizes: sizes,
    "tail": lambda sizes: sizes[0] / 20 ** torch.linspace(0, 1, len(sizes)),
    "dominant": lambda sizes: torch.cat(
        [sizes[:1], (sizes[0] / 4 / (len(sizes) - 1)).expand(len(sizes) - 1)]
    ),
    "partial": lambda sizes: sizes * (torch.arange(len(sizes)) < max(2, len(sizes) // 3)),
    "tiny": lambda sizes: sizes * TINY_SAMPLE_COUNT / sizes.sum(),
}


def sample_target_indices(task: Task, distribution: str, seed: int, mask: Tensor | None = None) -> Tensor:
    """Sample from `distribution` over the classes that occur in `mask`, ordered by `task` and `seed`."""
    with use_seed(seed, "mixes", task.source_name, task.target_name):
        return sample_class_indices(task.target.true_labels, distribution, mask)


def sample_class_indices(labels: Tensor, distribution: str, mask: Tensor | None = None) -> Tensor:
    """Return indices into `labels` whose classes, in a random order, follow `distribution`."""
    classes = (labels if mask is None else labels[mask]).unique()
    permutation = torch.randperm(len(labels))
    classes = classes[torch.randperm(len(classes))]
    class_indices = [permutation[labels[permutation] == label] for label in classes]
    available_sizes = torch.tensor([float(len(indices)) for indices in class_indices])
    sizes = CLASS_DISTRIBUTIONS[distribution](available_sizes).minimum(available_sizes)
    sizes *= min(1, MAX_SAMPLE_COUNT / sizes.sum().item())
    counts = sizes.round().maximum(sizes > 0).long().tolist()
    return torch.cat([indices[:count] for indices, count in zip(class_indices, counts, strict=True)])


def run_class_distribution_study(experiment: Experiment) -> str:
    planner = ExperimentPlanner(replace(experiment, settings=["uda"]))
    setting = experiment.settings[0]
    for spec in planner.specs:
        if not issubclass(spec.method, SourceFreeMethod):
            raise CowaError(f"{spec.name} trains on source images, so it has no source model to improve")
        spec.check_setting(setting)
    results = []
    for model, full_task, seed in planner.iter_run_inputs():
        for distribution in experiment.class_distributions or CLASS_DISTRIBUTIONS:
            if distribution == "partial" and len(full_task.target.true_labels.unique()) < 4:
                continue
            indices = sample_target_indices(full_task, distribution, seed)
            task = replace(full_task, setting=setting).subsample_target(
                SCENARIO_PREFIX + distribution, indices
            )
            for spec in planner.specs:
                results.append(Run(planner.context, spec, model, task, seed).get_or_compute_result())
    if not results:
        return "--mix partial needs four classes"
    scenarios = [SCENARIO_PREFIX + name for name in CLASS_DISTRIBUTIONS]
    return format_study_tables(planner, results, scenarios, build_gain_table)


def format_study_tables(
    planner: ExperimentPlanner,
    results: Sequence[Result],
    scenarios: Sequence[str],
    build_table: Callable[[str, Sequence[Result], Sequence[str]], Table],
) -> str:
    """Format a table of `results`, and one that pools all comparable runs in the output directory."""

    def get_run_key(result: Result) -> object:
        return result.setting, result.method, result.changed, get_protocol_value(result, "code")

    run_keys = set(map(get_run_key, results))
    pooled_results = [
        result
        for result in planner.context.store.list_finished()
        if result.scenario in scenarios and get_run_key(result) in run_keys
    ]
    tables = [build_table(f"{results[0].dataset}, {results[0].setting}", results, scenarios)]
    if len(pooled_results) > len(results):
        tables.append(build_table(f"All such runs in {planner.experiment.out}", pooled_results, scenarios))
    return format_terminal(tables)
