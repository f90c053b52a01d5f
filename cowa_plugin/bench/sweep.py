"""Execute an experiment's runs, in this process or through submitit. A failed run does not stop the sweep."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from cowa_plugin.bench.experiment import Experiment
from cowa_plugin.bench.planner import ExperimentPlanner
from cowa_plugin.bench.repetition import format_repetition
from cowa_plugin.bench.run import Run, RunContext
from cowa_plugin.engine.source_model import TrainedModel
from cowa_plugin.engine.time_estimate import Workload, log_time_estimate
from cowa_plugin.errors import PartialFailureError, escape_control_characters
from cowa_plugin.methods.supervised import Supervised
from cowa_plugin.records.results import Result, ResultStore
from cowa_plugin.report.analysis import build_a_distance_tables
from cowa_plugin.report.comparison import build_comparison_table
from cowa_plugin.report.formats import Table, format_skipped_images, format_terminal
from cowa_plugin.report.groups import group_by, group_runs


def run_sweep(experiment: Experiment) -> str:
    """Execute the unfinished runs of `experiment`, and return the text that `cowa run` prints."""
    planner = ExperimentPlanner(experiment)
    store = planner.context.store
    runs = planner.create_runs()
    pending_runs = [run for run in runs if not run.load_result()]
    launcher = None
    if experiment.slurm is not None or len(experiment.devices) > 1:
        from cowa_plugin.bench.launcher import LocalLauncher, SlurmLauncher

        launcher = LocalLauncher(experiment) if experiment.slurm is None else SlurmLauncher(experiment)
    if experiment.dry_run:
        return _format_plan(runs, pending_runs)

    if experiment.slurm is None and not planner.options.preset.frozen:
        _log_time_estimates(pending_runs)
    _validate_images(pending_runs)
    _write_plan(runs, store)
    if launcher:
        launcher.launch_runs(runs, pending_runs)
    else:
        for run in pending_runs:
            run.try_execute()
    store.write_csv()
    for run in runs if experiment.loggers else ():
        run.write_missing_logs()

    output = _format_results(runs, planner.context)
    if failures := [f"{run}: {run.describe_failure()}" for run in pending_runs if not run.load_result()]:
        message = f"{len(failures)} of {len(runs)} runs failed; repeat the command to retry them"
        raise PartialFailureError(message, failures, output)
    return output


def _write_plan(runs: Sequence[Run], store: ResultStore) -> None:
    """Record `runs` with the time of this request, from which a report identifies the current code."""
    timestamp = {"requested": datetime.now(UTC).isoformat(timespec="microseconds")}
    results = (run.planned_result for run in runs)
    store.write_plan([replace(result, details=result.details | timestamp) for result in results])


def _format_results(runs: Sequence[Run], context: RunContext) -> str:
    results = [result for run in runs if (result := run.load_result())]
    tables = []
    for group in group_runs(results, [run.planned_result for run in runs]):
        tables += [build_comparison_table(group), *build_a_distance_tables(group, context.store)]
    lines = [_format_retained_classes(result) for result in results if result.classes_kept]
    lines += format_skipped_images(context.skipped_images)
    if context.experiment.record:
        lines.append(format_repetition(context.experiment.record, results))
    blocks = [
        format_terminal(tables),
        "\n".join(map(escape_control_characters, lines)),
        f"results: {context.store.csv_path}",
    ]
    return "\n\n".join(filter(None, blocks))


def _format_retained_classes(result: Result) -> str:
    description = ", ".join(filter(None, [result.task, f"seed {result.seed}", result.changed]))
    return f"{result.method} kept, {description}: {', '.join(result.details['kept'])}"


def _format_plan(runs: Sequence[Run], pending_runs: Sequence[Run]) -> str:
    pending_set = set(pending_runs)
    rows = []
    for run in runs:
        result = run.planned_result
        method = f"{result.method} {result.changed}".strip()
        state = "pending" if run in pending_set else "finished"
        epochs = str(run.spec.config.epochs)
        rows.append([result.setting, result.backbone, result.task, method, state, str(run.seed), epochs])
    header = ["setting", "backbone", "task", "method", "state", "seed", "epochs"]
    title = f"{runs[0].planned_result.dataset}, preset {runs[0].planned_result.preset}"
    model_count = len(_collect_source_models(pending_runs))
    note = f"{len(pending_runs)} of {len(runs)} runs pending; source models required: {model_count}"
    return format_terminal([Table(title, header, rows, [note], text_column_count=5)])


def _collect_source_models(runs: Sequence[Run]) -> set[TrainedModel]:
    """Return the source models that `runs` train or load from the cache."""
    models = (run.source_model for run in runs if not run.planned_result.source_data)
    return {model for model in models if isinstance(model, TrainedModel)}


def _log_time_estimates(pending_runs: Sequence[Run]) -> None:
    for runs in group_by(pending_runs, lambda run: run.source_model.backbone_name).values():
        workloads = [Workload(run.spec.method, run.spec.config, len(run.task.target.indices)) for run in runs]
        for model in _collect_source_models(runs):
            if not model.is_cached():
                workloads.append(Workload(Supervised, model.spec.config, len(model.source.indices)))
        domains = {subset.domain for run in runs for subset in run.task.subsets}
        image_count = sum(len(domain.images) for domain in domains)
        log_time_estimate(runs[0].source_model.initial_pipeline, workloads, image_count)


def _validate_images(pending_runs: Sequence[Run]) -> None:
    for runs in group_by(pending_runs, lambda run: run.source_model.backbone_name).values():
        domains = dict.fromkeys(subset.domain for run in runs for subset in run.task.subsets)
        runs[0].source_model.initial_pipeline.check_images(domains)
