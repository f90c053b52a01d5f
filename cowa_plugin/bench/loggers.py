"""Send each run's metrics by epoch to experiment trackers, such as TensorBoard."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from cowa_plugin.errors import CowaError
from cowa_plugin.records.results import Result
from cowa_plugin.registry import Registry

History = Sequence[Mapping[str, float]]
_ACCURACY_KEYS = ("accuracy", "train_accuracy")  # The history has them from the start of each epoch.
_FINAL_METRICS = ("accuracy", "class_accuracy", "os", "os_known", "unknown", "hos")


class Logger(Protocol):
    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Record `metrics` after `step` epochs. A step may repeat with other metrics, and never decreases."""

    def close(self) -> None: ...


LOGGERS: Registry[Callable[[Path, dict[str, Any]], Logger]] = Registry("logger", "cowa_plugin.loggers")
"""Factories that take a run's log directory and the fields of its result that are known before training."""


class TensorBoardLogger:
    def __init__(self, directory: Path, parameters: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A resumed run logs its earlier epochs again, so their first copies are purged.
        self._writer = SummaryWriter(str(directory), purge_step=0)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


LOGGERS.add_item("tensorboard", TensorBoardLogger)


def resolve_logger_names(names: Sequence[str]) -> list[str]:
    """Return the unique registered `names`, or raise `CowaError` if a logger cannot be loaded."""
    for name in names:
        if LOGGERS[name] is TensorBoardLogger and not find_spec("tensorboard"):
            raise CowaError("`logger=tensorboard` needs the tensorboard package: pip install tensorboard")
    return list(dict.fromkeys(map(LOGGERS.resolve_name, names)))


def get_log_directory(output_directory: Path, logger_name: str, run: Result) -> Path:
    """Return a directory with a readable name, because TensorBoard labels each run with its path."""
    parts = run.dataset, run.setting, run.source, run.target, run.backbone, run.method, run.changed
    description = re.sub(r"[^\w.+=-]+", "_", " ".join(parts).strip(), flags=re.ASCII)[:200]
    return output_directory / "logs" / logger_name / f"{description}_seed{run.seed}_{run.run[:6]}"


class RunLoggers:
    """The open loggers of one run. Each epoch is logged once."""

    def __init__(self, loggers: Sequence[Logger]) -> None:
        self._loggers = loggers
        self._epoch_count = 0

    def log_history(self, history: History) -> None:
        for epoch, metrics in enumerate(history[self._epoch_count :], self._epoch_count):
            self._log_metrics({key: metrics[key] for key in metrics if key in _ACCURACY_KEYS}, epoch)
            self._log_metrics({key: metrics[key] for key in metrics if key not in _ACCURACY_KEYS}, epoch + 1)
        self._epoch_count = len(history)

    def log_result(self, result: Result) -> None:
        self.log_history(result.details.get("history", ()))
        scores = {name: score for name in _FINAL_METRICS if (score := getattr(result, name)) is not None}
        self._log_metrics(scores, self._epoch_count)

    def _log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        for logger in self._loggers if metrics else ():
            logger.log_metrics(metrics, step)


@contextmanager
def open_loggers(names: Sequence[str], output_directory: Path, run: Result) -> Iterator[RunLoggers]:
    with ExitStack() as stack:
        loggers = []
        for name in names:
            directory = get_log_directory(output_directory, name, run)
            directory.mkdir(parents=True, exist_ok=True)
            loggers.append(stack.enter_context(closing(LOGGERS[name](directory, asdict(run)))))
        yield RunLoggers(loggers)
