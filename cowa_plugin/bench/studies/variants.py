"""Ablations of CoWA (Tables 5 and 11), and mixup versus weight mixup (Table 9)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from cowa_plugin.bench.experiment import Experiment
from cowa_plugin.bench.planner import ExperimentPlanner
from cowa_plugin.bench.run import Run
from cowa_plugin.errors import CowaError
from cowa_plugin.records.results import Result
from cowa_plugin.report.comparison import METRIC_TITLES, format_caption
from cowa_plugin.report.formats import Table, format_score, format_terminal
from cowa_plugin.report.groups import compute_mean, format_title, group_by
from cowa_plugin.report.published import VARIANTS


class Variant(NamedTuple):
    label: str
    method: str
    overrides: Mapping[str, object]


_CE_ONLY = {"suppress": False, "lambda_aug": 0.0, "lambda_mixup": 0.0}

ABLATION_VARIANTS = (
    Variant("source model", "source-only", {}),
    Variant("source model, mixture's labels", "source-only", {"mixture_labels": True}),
    Variant("argmax labels, CE", "cowa", _CE_ONLY | {"score": "maxprob", "weighted": False}),
    Variant("argmax labels, Maxprob, CE", "cowa", _CE_ONLY | {"score": "maxprob"}),
    Variant("PPL, CE", "cowa", _CE_ONLY | {"score": "ppl"}),
    Variant("LPG, CE", "cowa", _CE_ONLY | {"score": "lpg"}),
    Variant("JMDS, CE", "cowa", _CE_ONLY),
    Variant("JMDS, CE, weight mixup", "cowa", {"suppress": False, "lambda_aug": 0.0}),
    Variant("JMDS, CE, second view", "cowa", {"suppress": False, "lambda_mixup": 0.0}),
    Variant("JMDS, CE, both", "cowa", {"suppress": False}),
    Variant("JMDS, SCE, both (CoWA)", "cowa", {}),
)

MIXUP_VARIANTS = tuple(
    Variant(f"{label}, alpha {alpha:g}", "cowa", {"weight_mixup": weighted, "alpha": alpha})
    for label, weighted in (("mixup", False), ("weight mixup", True))
    for alpha in (0.5, 1.0, 4.0, 16.0)
)


def run_ablation_study(experiment: Experiment) -> str:
    return _compare_variants(experiment, ABLATION_VARIANTS)


def run_mixup_study(experiment: Experiment) -> str:
    return _compare_variants(experiment, MIXUP_VARIANTS)


def _compare_variants(experiment: Experiment, variants: Sequence[Variant]) -> str:
    planner = ExperimentPlanner(replace(experiment, methods=["cowa"], settings=["uda"]))
    specs = {spec.name: spec for spec in planner.specs}
    if len(specs) < len(planner.specs):
        raise CowaError("this study defines its own variants, and takes no grid in --set")
    results: dict[str, dict[str, list[Result]]] = {}  # By backbone and variant label.
    for run_inputs in planner.iter_run_inputs():
        for label, method, overrides in variants:
            result = Run(
                planner.context, specs[method].with_overrides(overrides), *run_inputs
            ).get_or_compute_result()
            results.setdefault(result.backbone, {}).setdefault(label, []).append(result)
    return format_terminal(_build_table(group, planner.dataset.metric) for group in results.values())


def _build_table(results_by_variant: Mapping[str, list[Result]], metric: str) -> Table:
    all_results = [result for results in results_by_variant.values() for result in results]
    rows = []
    for label, results in results_by_variant.items():
        published_score = VARIANTS.get(label, {}).get(results[0].dataset)
        task_scores = [
            compute_mean(runs, metric) for runs in group_by(results, lambda result: result.task).values()
        ]
        rows.append(
            [label, *map(format_score, [*task_scores, compute_mean(results, metric), published_score])]
        )
    header = ["variant", *group_by(all_results, lambda result: result.task), "mean", "published"]
    caption = format_caption(format_title(all_results[0]), f"{METRIC_TITLES[metric]} in %", all_results)
    return Table(caption, header, rows, ["published: the paper's mean of all tasks, fine-tuned"])
