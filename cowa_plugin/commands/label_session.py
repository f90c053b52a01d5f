"""The state of `cowa label`: the labels file, and the adaptations that were made with it."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

from cowa_plugin.commands.queries import build_page_state, compute_image_id, list_earlier_paths, to_path_cell
from cowa_plugin.data.parsers.tables import read_table
from cowa_plugin.data.parsers.text import parse_rows, read_bounded_text
from cowa_plugin.data.parsers.user_labels import read_user_labels
from cowa_plugin.errors import CowaError, escape_control_characters, summarize_exception
from cowa_plugin.files import write_csv
from cowa_plugin.progress import get_current_progress
from cowa_plugin.records.adaptation import Adaptation
from cowa_plugin.records.predictions import OUTPUTS_FILENAME, get_label_names, read_outputs
from cowa_plugin.records.queries import QUERY_SET_FILENAME, ROUNDS_DIRECTORY_NAME, QuerySet
from cowa_plugin.report.verdict import describe_accuracy, describe_verdict

logger = logging.getLogger(__name__)

LABELS_FILENAME = "labels.csv"
LABELS_HEADER = ["path", "label"]
MAX_CHANGE_COUNT = 24


class _Round:
    """A finished adaptation."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.query_set = QuerySet.read(directory)
        self.adaptation = Adaptation.read(directory)
        outputs = read_outputs(directory / OUTPUTS_FILENAME)
        paths, self.classes = outputs["paths"].tolist(), outputs["classes"].tolist()
        self.predictions, self.original_predictions = (
            dict(zip(paths, get_label_names(outputs[key].tolist(), self.classes), strict=True))
            for key in ("labels", "original_labels")
        )


class LabelingSession:
    """Thread-safe access to the labels of the adaptation in `directory`.

    Round 1 is that adaptation. Round N is in `rounds/N`, and repeats its command with `rounds/N.csv`, a copy
    of `labels.csv`. `run_command` executes a `cowa` command, given its arguments.
    """

    def __init__(self, directory: Path, run_command: Callable[[Sequence[str]], object]) -> None:
        self.directory = directory
        self.labels_path = directory / LABELS_FILENAME
        self._run_command = run_command
        self._lock = threading.RLock()
        self._adaptation_requested = threading.Event()
        self._versions = count()
        self._error = ""
        self._labels: dict[str, int] = {}
        self._file_signature: object = None
        directories = [directory, *map(self._get_round_directory, self._list_round_numbers())]
        finished = [path for path in directories if (path / QUERY_SET_FILENAME).exists()]
        self._candidates = {
            path: labels for entry in finished for path, labels in QuerySet.read(entry).candidates.items()
        }
        self.query_set = QuerySet.read(directory)
        self._previous_round = _Round(finished[-2]) if len(finished) > 1 else None
        self.latest_round = _Round(finished[-1])
        self._reload_labels()
        self._build_state()

    def _get_round_directory(self, number: int) -> Path:
        return self.directory / ROUNDS_DIRECTORY_NAME / str(number)

    def _list_round_numbers(self) -> list[int]:
        paths = self.directory.glob(f"{ROUNDS_DIRECTORY_NAME}/*")
        return sorted({int(path.stem) for path in paths if path.stem.isdecimal()})

    def _read_file_signature(self) -> object:
        status = self.labels_path.stat() if self.labels_path.exists() else None
        return status and (status.st_ino, status.st_mtime_ns, status.st_size)

    def _reload_labels(self) -> None:
        """Read `labels.csv` if another program has changed it, so that those edits are not overwritten."""
        signature = self._read_file_signature()
        if signature == self._file_signature:
            return
        self._labels, self._file_signature = self._read_labels() if signature else {}, signature
        self._build_state()

    def _read_labels(self) -> dict[str, int]:
        rows = parse_rows(read_bounded_text(self.labels_path), self.labels_path)
        if not rows or sorted(map(str.casefold, rows[0].cells)) != sorted(LABELS_HEADER):
            raise CowaError(
                f"{self.labels_path} must have only the columns path and label, because cowa label "
                "rewrites it; move the file, or remove its other columns"
            )
        if not any(row.label for row in read_table(self.labels_path)):
            return {}
        # An image that a later round lacks keeps its label.
        paths = list(
            dict.fromkeys([*self._candidates, *self.query_set.labels, *self.latest_round.predictions])
        )
        classes, is_open_set = self.latest_round.classes, self.query_set.unknown_label is not None
        labels = read_user_labels([self.labels_path], paths, classes, is_open_set)
        return {paths[index]: label if label >= 0 else len(classes) for index, label in labels.items()}

    def _build_state(self) -> None:
        """Select the page's images, and build the part of its state that a new label does not change."""
        latest, given_labels = self.latest_round, self.query_set.labels
        queries = latest.query_set.candidates
        labeled_paths = [
            *(path for path in latest.query_set.labels if path not in given_labels),
            *self._labels,
        ]
        earlier_paths = [path for path in labeled_paths if path not in queries]
        paths = list(dict.fromkeys([*list_earlier_paths(self.query_set), *earlier_paths, *queries]))
        changed_paths, result = self._build_result()
        self._path_by_id = {compute_image_id(path): path for path in (*paths, *changed_paths)}
        state = build_page_state(paths, self._candidates, given_labels, latest.query_set, latest.adaptation)
        self._state = state | {"result": result}

    def _build_result(self) -> tuple[list[str], dict[str, Any]]:
        """Return the paths of some images whose prediction the latest round changed, and its summary."""
        latest, adaptation = self.latest_round, self.latest_round.adaptation
        previous = self._previous_round.predictions if self._previous_round else latest.original_predictions
        changes = {
            path: (previous[path], name)
            for path, name in latest.predictions.items()
            if previous.get(path, name) != name and path not in latest.query_set.labels
        }
        paths = list(islice(changes, MAX_CHANGE_COUNT))
        unlabeled_count = adaptation.count - len(latest.query_set.labels)
        title = f"{len(changes)} of {unlabeled_count} unlabeled images changed class"
        title += " in this round" if self._previous_round else ""
        title += f"; {len(paths)} are shown" if len(paths) < len(changes) else ""
        return paths, {
            "directory": str(latest.directory),
            "summary": [*describe_verdict(adaptation), *describe_accuracy(adaptation)],
            "model": escape_control_characters(str(latest.directory / adaptation.model_directory_name)),
            "changesTitle": title,
            "changes": [
                [compute_image_id(path), *map(escape_control_characters, (path, *changes[path]))]
                for path in paths
            ],
        }

    def get_state(self) -> dict[str, Any]:
        """Return the page's `state`. Its `version` increases, so that a page can discard a late response."""
        with self._lock:
            self._reload_labels()
            description, fraction = get_current_progress() or ("adapting", None)
            is_adapting = self._adaptation_requested.is_set()
            return self._state | {
                "version": next(self._versions),
                "labels": {compute_image_id(path): label for path, label in self._labels.items()},
                "hasNewLabels": self.query_set.labels | self._labels != self.latest_round.query_set.labels,
                "progress": {"description": description, "fraction": fraction} if is_adapting else None,
                "error": self._error,
            }

    def get_image_path(self, image_id: str) -> str | None:
        """Return the path of an image that the page shows, or `None` for any other `image_id`."""
        return self._path_by_id.get(image_id)

    def set_label(self, path: str, label: int | None) -> None:
        """Save the label of the image at `path`, or remove it if `label` is `None`."""
        class_count = len(self.query_set.classes)
        if label is not None and not (type(label) is int and 0 <= label < class_count):
            raise CowaError(f"label must be null or an integer from 0 to {class_count - 1}, got {label!r}")
        with self._lock:
            self._reload_labels()
            labels = {
                key: value for key, value in (self._labels | {path: label}).items() if value is not None
            }
            self._write_labels(self.labels_path, labels)
            self._labels, self._file_signature = labels, self._read_file_signature()

    def _write_labels(self, file: Path, labels: Mapping[str, int]) -> None:
        classes = self.query_set.classes
        rows = ((to_path_cell(path, self.query_set), classes[label]) for path, label in labels.items())
        write_csv(file, LABELS_HEADER, rows)

    def request_adaptation(self) -> None:
        with self._lock:
            if self.get_state()["hasNewLabels"]:
                self._error = ""
                self._adaptation_requested.set()

    def run_next_adaptation(self) -> None:
        """Wait for a request, and run the next round. A failure is reported to the page."""
        while not self._adaptation_requested.wait(0.5):  # On Windows, only a timeout lets Ctrl-C through.
            pass
        try:
            self._run_round()
        except Exception as error:  # The server must outlive any failure, since the user is still labeling.
            is_expected = isinstance(error, CowaError | OSError)
            self._error = escape_control_characters(summarize_exception(error))
            logger.error("adaptation failed: %s", error, exc_info=not is_expected)
        finally:
            self._adaptation_requested.clear()

    def _run_round(self) -> None:
        directory = self._get_round_directory(max(self._list_round_numbers(), default=1) + 1)
        arguments = [*self.query_set.argv, f"--out={directory}"]
        with self._lock:
            if self._labels:
                self._write_labels(directory.with_suffix(".csv"), self._labels)
                arguments.append(f"--labels={directory.with_suffix('.csv')}")
        self._run_command(arguments)
        new_round = _Round(directory)
        if new_round.query_set.classes != self.query_set.classes:
            raise CowaError(f"the model's classes have changed since {self.directory} was created")
        with self._lock:
            self._previous_round, self.latest_round = self.latest_round, new_round
            self._candidates |= new_round.query_set.candidates
            self._build_state()
        logger.info("%s Results: %s", " ".join(describe_verdict(new_round.adaptation)), directory)
