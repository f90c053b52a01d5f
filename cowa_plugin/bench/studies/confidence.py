"""Measure how well each confidence score ranks the source model's pseudo-labels (Table 10, Figure 3)."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from cowa_plugin.bench.experiment import Experiment
from cowa_plugin.bench.planner import ExperimentPlanner
from cowa_plugin.files import write_atomically
from cowa_plugin.fingerprints import compute_hash
from cowa_plugin.report.formats import Table, format_terminal
from cowa_plugin.report.published import AURC
from cowa_plugin.scoring.confidence import SCORES
from cowa_plugin.scoring.metrics import compute_risk_curve

RiskCurves = Mapping[str, Mapping[str, Tensor]]
"""Risk-coverage curves by task name and score name."""


def run_confidence_study(experiment: Experiment) -> str:
    planner = ExperimentPlanner(replace(experiment, methods=[], settings=["uda"]))
    dataset_name = planner.context.dataset
    curves_by_model: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    fingerprints: dict[str, list[object]] = defaultdict(list)
    for source_model, task, _ in planner.iter_run_inputs():
        model = source_model.get_model()
        pipeline = planner.context.options.create_pipeline(model.backbone)
        outputs = pipeline.build_training_model(model).compute_outputs(pipeline.load_inputs(task.test))
        curves = [
            compute_risk_curve(labels.cpu() != task.test.true_labels, scores.cpu())
            for labels, scores in (compute_score(*outputs) for compute_score in SCORES.values())
        ]
        model_name = f"{source_model.backbone_name}, preset {experiment.preset}"
        curves_by_model[model_name][f"{task.source_name}→{task.target_name}"].append(torch.stack(curves))
        fingerprints[model_name].append(
            [source_model.fingerprint, source_model.code_hash, task.test.fingerprint]
        )

    tables = []
    for model_name, curves_by_task in curves_by_model.items():
        mean_curves = {
            task_name: dict(zip(SCORES, torch.stack(seed_curves).mean(0), strict=True))
            for task_name, seed_curves in curves_by_task.items()
        }
        plot_path = experiment.out / f"risk-coverage-{compute_hash(fingerprints[model_name])[:8]}.png"
        _plot_curves(mean_curves, plot_path)
        seeds = ", ".join(map(str, experiment.seeds))
        title = f"{dataset_name}, {model_name}: AURC, lower is better, seeds {seeds}"
        header = ["score", *mean_curves, "mean", "published"]
        notes = ["published: the paper's mean of all tasks, fine-tuned", f"plot: {plot_path}"]
        tables.append(Table(title, header, _build_rows(mean_curves, dataset_name), notes))
    return format_terminal(tables)


def _build_rows(curves: RiskCurves, dataset_name: str) -> list[list[str]]:
    published_aurc = dict(zip(SCORES, AURC.get(dataset_name, ()), strict=False))
    rows = []
    for score_name in SCORES:
        areas = [task_curves[score_name].mean().item() for task_curves in curves.values()]
        cells = [f"{area:.3f}" for area in (*areas, fmean(areas))]
        rows.append([score_name, *cells, f"{published_aurc[score_name]:.3f}" if published_aurc else ""])
    return rows


def _plot_curves(curves: RiskCurves, path: Path) -> None:
    from matplotlib.figure import Figure

    column_count = min(3, len(curves))
    row_count = math.ceil(len(curves) / column_count)
    figure = Figure(figsize=(3.4 * column_count + 1.6, 2.6 * row_count), layout="constrained")
    for index, (task_name, task_curves) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index, xlabel="coverage", ylabel="risk")
        axes.set_title(task_name, parse_math=False)
        for score_name, risk in task_curves.items():
            coverage = torch.arange(1, len(risk) + 1) / len(risk)
            style = {"color": "black", "linewidth": 1.8} if score_name == "jmds" else {"linewidth": 1.0}
            axes.plot(coverage.numpy(), risk.numpy(), label=score_name, **style)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=100)
