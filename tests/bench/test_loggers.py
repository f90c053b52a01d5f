"""Tests of `cowa run --logger`."""

import pytest
from support import get_run_flags
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cowa_plugin.bench.loggers import LOGGERS
from cowa_plugin.records.results import ResultStore


def read_scalars(directory):
    events = EventAccumulator(str(directory)).Reload()
    return {
        tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]
    }


@pytest.mark.parametrize(
    ("method", "flags"), [("cowa", []), ("dann", ["--set", "steps_per_epoch=2", "batch_size=8"])]
)
def test_tensorboard_has_loss_and_accuracy_by_epoch(run_cli, dataset_root, tmp_path, method, flags):
    command = ["run", *get_run_flags(dataset_root), "--method", method, *flags]
    assert run_cli(*command, "--logger", "tensorboard")[0] == 0
    result = ResultStore(tmp_path / "runs").list_finished()[0]
    history = result.details["history"]
    (directory,) = tmp_path.glob(f"runs/logs/tensorboard/*_{method}_*")
    scalars = read_scalars(directory)
    assert scalars["loss"] == pytest.approx({1: history[0]["loss"], 2: history[1]["loss"]})
    expected_accuracies = [history[0]["accuracy"], history[1]["accuracy"], result.accuracy]
    assert scalars["accuracy"] == pytest.approx(dict(enumerate(expected_accuracies)))

    assert run_cli(*command, "--out", "unlogged")[0] == 0
    unlogged_history = ResultStore(tmp_path / "unlogged").list_finished()[0].details["history"]
    assert [epoch["loss"] for epoch in unlogged_history] == [epoch["loss"] for epoch in history]


def test_entry_point_logger_receives_epochs_during_training(run_cli, dataset_root, tmp_path, monkeypatch):
    (tmp_path / "text_logger.py").write_text(
        """
class TextLogger:
    def __init__(self, directory, parameters):
        self.file = (directory / f"{parameters['method']}.txt").open("a")
        self.result_path = directory.parents[2] / "runs" / parameters["run"] / "result.json"
    def log_metrics(self, metrics, step):
        if "loss" in metrics:
            print(step, self.result_path.exists(), file=self.file)
    def close(self):
        self.file.close()
"""
    )
    metadata_directory = tmp_path / "text_logger-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: text_logger\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(
        "[cowa_plugin.loggers]\ntext = text_logger:TextLogger"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(LOGGERS, "_items", dict(LOGGERS._items))
    command = ["run", *get_run_flags(dataset_root), "--method", "shot"]
    for logger_names in (["text"], ["text", "tensorboard"]):
        assert run_cli(*command, "--logger", *logger_names)[0] == 0
    assert next(tmp_path.glob("runs/logs/text/*/shot.txt")).read_text() == "1 False\n2 False\n"
    replayed_scalars = read_scalars(next(tmp_path.glob("runs/logs/tensorboard/*_shot_*")))
    assert list(replayed_scalars["loss"]) == [1, 2]


def test_run_rejects_unknown_logger(run_cli):
    assert "did you mean tensorboard" in run_cli("run", "--logger", "tensorbord")[2]
