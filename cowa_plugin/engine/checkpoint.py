"""Save and restore the training state between epochs."""

import io
import logging
import time
from pathlib import Path
from typing import NamedTuple

import torch

from cowa_plugin.errors import CowaError
from cowa_plugin.files import write_atomically
from cowa_plugin.methods.base import Method

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
CHECKPOINT_FILE_NAME = "checkpoint.pt"
# On a GPU, saving can take longer than an epoch. Epochs are then skipped, to limit the time that
# saves take beyond `FAST_SAVE_SECONDS` to `MAX_SAVE_TIME_FRACTION` of the run.
FAST_SAVE_SECONDS = 0.1
MAX_SAVE_TIME_FRACTION = 0.05


class TrainingRecord(NamedTuple):
    seconds: float
    history: list[dict[str, float]]
    """For each epoch, the mean `loss`, the mean of each named term, and the monitor's metrics."""


class Checkpoint:
    """Tracks the training record. If `path` is set, saves it there with the method and optimizer states.

    Training resumes only from a file with the same `fingerprint`, a hash of its inputs.
    """

    def __init__(self, method: Method, path: Path | None, fingerprint: str = "") -> None:
        self.method = method
        self.path = path
        self.fingerprint = fingerprint
        self._history: list[dict[str, float]] = []
        self._start_time = self._next_save_time = time.perf_counter()

    def get_record(self) -> TrainingRecord:
        return TrainingRecord(time.perf_counter() - self._start_time, self._history)

    def add_epoch(self, metrics: dict[str, float]) -> None:
        self._history.append(metrics)
        save_start_time = time.perf_counter()
        if self.path and save_start_time >= self._next_save_time:
            self._save_state(self.path)
            now = time.perf_counter()
            self._next_save_time = now + (now - save_start_time - FAST_SAVE_SECONDS) / MAX_SAVE_TIME_FRACTION

    def _save_state(self, path: Path) -> None:
        state = {
            "format_version": FORMAT_VERSION,
            "fingerprint": self.fingerprint,
            **self.get_record()._asdict(),
            "method": self.method.state_dict(),
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self.method.optimizers],
        }
        buffer = io.BytesIO()  # On a file, torch.save would hide the OSError of a full disk.
        torch.save(state, buffer)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())

    def load_state(self) -> int:
        """Load the checkpoint, if any, and return the number of completed epochs."""
        if not (self.path and self.path.exists()):
            return 0
        try:
            state = torch.load(self.path, map_location=self.method.inputs.device, weights_only=True)
            version = state["format_version"]
        except Exception:  # torch raises many exception types for a corrupt file.
            logger.warning("%s is corrupt, so training restarts", self.path)
            return 0
        if version > FORMAT_VERSION:
            raise CowaError(f"{self.path} was written by a newer cowa_plugin; upgrade to read it")
        # Format versions 1 and 2 have no fingerprint, so they are trusted only if training was interrupted.
        is_interrupted = len(state["history"]) < self.method.config.epochs
        if state.get("fingerprint", self.fingerprint if is_interrupted else "") != self.fingerprint:
            backup_path = self.path.replace(self.path.with_name(f"{self.path.name}.previous"))
            logger.warning(
                "%s belongs to other data or settings, so it is moved to %s and training restarts",
                self.path,
                backup_path,
            )
            return 0
        try:
            # Format version 1 has the same weights but different per-sample buffers.
            self.method.load_state_dict(state["method"], strict=version > 1)
            for optimizer, optimizer_state in zip(self.method.optimizers, state["optimizers"], strict=True):
                # An earlier version of `cowa+` may have selected its other optimizer for this target.
                is_sgd_state = any("momentum_buffer" in entry for entry in optimizer_state.values())
                if version > 2 or is_sgd_state == isinstance(optimizer, torch.optim.SGD):
                    optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state})
        except (RuntimeError, ValueError) as error:
            raise CowaError(
                f"{self.path} belongs to another model or method; delete it to restart"
            ) from error
        self._history = state["history"]
        self._start_time -= state["seconds"]
        return len(self._history)
