"""Submit runs through submitit, as one local process per device or as a Slurm job array."""

import logging
import os
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import submitit
import torch
from submitit.core.utils import FailedJobError, UncompletedJobError, environment_variables

from cowa_plugin.bench.experiment import Experiment
from cowa_plugin.bench.planner import ExperimentPlanner
from cowa_plugin.bench.run import Run
from cowa_plugin.engine.allocator import keep_freed_memory
from cowa_plugin.errors import CowaError, create_choice_error
from cowa_plugin.progress import create_progress_bar
from cowa_plugin.report.groups import group_by

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.5
LOCAL_TIMEOUT_MINUTES = 365 * 24 * 60
# A job that times out is requeued and resumes from its checkpoint.
SLURM_TIMEOUT_MINUTES = 240
SLURM_MAX_TIMEOUTS = 100
SLURM_MAX_DEFAULT_CPUS = 8
_SLURM_LIST_KEYS = ("setup", "teardown", "srun_args")
_SLURM_BOOLEAN_KEYS = ("use_srun", "stderr_to_stdout", "exclusive")
_SLURM_GPU_KEYS = ("gpus_per_node", "gpus_per_task", "num_gpus")


@dataclass(frozen=True)
class RunBatch(submitit.helpers.Checkpointable):
    """The runs that one job executes."""

    experiment: Experiment
    run_ids: dict[int, str]
    """Maps each run's index in the experiment to its ID at submission."""
    thread_count: int
    visible_gpus: str | None

    def __call__(self) -> None:
        if os.environ.get("SUBMITIT_EXECUTOR") == "local":  # This executor hides the GPUs.
            os.environ.pop("CUDA_VISIBLE_DEVICES")
            if self.visible_gpus is not None:
                os.environ["CUDA_VISIBLE_DEVICES"] = self.visible_gpus
        keep_freed_memory()
        torch.set_num_threads(self.thread_count)
        runs = ExperimentPlanner(self.experiment).create_runs()
        for index, run_id in self.run_ids.items():
            if runs[index].planned_result.run != run_id:
                raise CowaError("the data or the code changed after the job was submitted")
            runs[index].try_execute()


class JobLauncher(ABC):
    """Partitions runs into jobs, submits the jobs and waits for them."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.log_directory = (experiment.out / "jobs").absolute()
        self.thread_count = torch.get_num_threads()

    def launch_runs(self, all_runs: Sequence[Run], pending_runs: Sequence[Run]) -> None:
        """Execute `pending_runs` and block until their jobs end. Ctrl-C and SIGTERM cancel the jobs."""
        if not pending_runs:
            return
        indices = {run: index for index, run in enumerate(all_runs)}
        run_groups = group_by(pending_runs, lambda run: (run.source_model, run.seed))
        partitions = self._partition_runs(list(run_groups.values()))
        run_ids = [{indices[run]: run.planned_result.run for run in runs} for runs in partitions]
        jobs = self._submit_jobs(run_ids)
        logger.info(
            "started the jobs %s; logs: %s", ", ".join(job.job_id for job in jobs), self.log_directory
        )
        try:
            with create_progress_bar("runs", len(pending_runs), "run") as bar:
                while not all(job.done() for job in jobs):
                    time.sleep(POLL_INTERVAL_SECONDS)
                    bar.update(sum(1 for run in pending_runs if run.load_result()) - bar.n)
        except KeyboardInterrupt:
            for job in jobs:
                job.cancel(check=False)
            raise
        for job, runs in zip(jobs, partitions, strict=True):
            try:
                job.result()
            except (FailedJobError, UncompletedJobError) as error:
                for run in runs:
                    if not run.load_result():
                        run.record_failure(f"its job {job.job_id} ended early", str(error))

    @abstractmethod
    def _partition_runs(self, run_groups: list[list[Run]]) -> list[list[Run]]:
        """Return the runs of each job. Each of `run_groups` shares a source model, so avoid splitting it."""

    @abstractmethod
    def _submit_jobs(self, run_ids_by_job: Sequence[dict[int, str]]) -> list[submitit.Job]: ...


class LocalLauncher(JobLauncher):
    """Starts one process per device."""

    def _partition_runs(self, run_groups: list[list[Run]]) -> list[list[Run]]:
        runs = [run for group in run_groups for run in group]
        job_count = min(len(runs), len(self.experiment.devices))
        bounds = [len(runs) * index // job_count for index in range(job_count + 1)]
        return [runs[start:stop] for start, stop in pairwise(bounds)]

    def _submit_jobs(self, run_ids_by_job: Sequence[dict[int, str]]) -> list[submitit.Job]:
        executor = submitit.LocalExecutor(self.log_directory)
        executor.update_parameters(timeout_min=LOCAL_TIMEOUT_MINUTES)
        visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        batches = [
            RunBatch(replace(self.experiment, devices=[device]), run_ids, self.thread_count, visible_gpus)
            for device, run_ids in zip(self.experiment.devices, run_ids_by_job, strict=False)
        ]
        # Scores depend on the thread count, so each process inherits it. Idle threads must not busy-wait.
        with environment_variables(OMP_WAIT_POLICY="PASSIVE"):
            return [executor.submit(batch) for batch in batches]


class SlurmLauncher(JobLauncher):
    """Submits one Slurm job per source model and seed. The constructor validates `--slurm`."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        self.options: dict[str, Any] = {
            "job_name": "cowa",
            "time": SLURM_TIMEOUT_MINUTES,
            "cpus_per_task": min(self.thread_count, SLURM_MAX_DEFAULT_CPUS),
            **_parse_slurm_options(experiment.slurm or ()),
        }
        if not (experiment.dry_run or shutil.which("sbatch")):
            raise CowaError("--slurm needs sbatch, which was not found on PATH")
        if len(experiment.devices) > 1:
            raise CowaError("Slurm assigns each job its device; specify at most one --device")
        device = next(iter(experiment.devices), "")
        requests_gpus = self.options.keys() & _SLURM_GPU_KEYS or "gpu" in str(self.options.get("gres"))
        if device.startswith("cuda") and not requests_gpus:
            if device not in ("cuda", "cuda:0"):
                raise CowaError(f"Slurm assigns each job one GPU, so it has no {device}; use --device cuda")
            self.options["gpus_per_node"] = 1

    def _partition_runs(self, run_groups: list[list[Run]]) -> list[list[Run]]:
        return run_groups

    def _submit_jobs(self, run_ids_by_job: Sequence[dict[int, str]]) -> list[submitit.Job]:
        executor = submitit.SlurmExecutor(self.log_directory, max_num_timeout=SLURM_MAX_TIMEOUTS)
        executor.update_parameters(**self.options)
        experiment = replace(self.experiment, slurm=None)
        thread_count = self.options["cpus_per_task"]
        batches = [RunBatch(experiment, run_ids, thread_count, None) for run_ids in run_ids_by_job]
        try:
            return executor.submit_array(batches)
        except FailedJobError as error:
            raise CowaError(f"Slurm rejected the jobs: {' '.join(str(error).split())}") from error


def _parse_slurm_options(assignments: Sequence[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    valid_keys = submitit.SlurmExecutor._valid_parameters() - {"map_count", "additional_parameters"}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise CowaError(f"--slurm takes KEY=VALUE, not {assignment!r}")
        key = key.replace("-", "_")
        if key not in valid_keys:
            raise create_choice_error("--slurm key", key, sorted(valid_keys))
        if key in _SLURM_LIST_KEYS:
            options.setdefault(key, []).append(value)
        else:
            options[key] = _parse_slurm_value(key, value)
    return options


def _parse_slurm_value(key: str, text: str) -> int | str | None:
    if key in ("time", "cpus_per_task") and not text.isdecimal():
        raise CowaError(f"--slurm {key} must be an integer, not {text!r}; time is in minutes")
    if key in _SLURM_BOOLEAN_KEYS:
        is_enabled = {"true": True, "1": True, "false": False, "0": False}.get(text.lower())
        if key == "exclusive":  # It also accepts strings such as `user`, and sbatch has no syntax for false.
            return text if is_enabled is None else is_enabled or None
        if is_enabled is None:
            raise CowaError(f"--slurm {key} must be true or false, not {text!r}")
        return is_enabled
    return int(text) if text.isdecimal() else text
