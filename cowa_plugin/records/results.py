"""The output directory of `cowa run`: plans, one `result.json` per finished run, and `results.csv`."""

import csv
import logging
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from cowa_plugin.errors import CowaError
from cowa_plugin.files import create_lock, hash_file, read_json, write_csv, write_json, write_text
from cowa_plugin.fingerprints import compute_hash

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
LABEL_FREE_SCORES = ("entropy", "infomax", "snd", "jmds", "agreement")


@dataclass(frozen=True, kw_only=True)
class Result:
    """One run. Scores are in percent, and `None` where they do not apply or the run has not finished."""

    dataset: str
    setting: str
    source: str
    target: str
    backbone: str
    method: str
    seed: int
    accuracy: float | None = None
    class_accuracy: float | None = None
    os: float | None = None
    os_known: float | None = None
    unknown: float | None = None
    hos: float | None = None
    classes_kept: int | None = None
    seconds: float | None = None
    called_unknown: float | None = None
    frozen: bool
    source_data: bool
    scenario: str
    changed: str
    """The hyperparameters that differ from the preset's, as `key=value` entries."""
    run: str
    """The run ID, which is also the name of the run directory."""
    format_version: int = FORMAT_VERSION
    preset: str
    label_free: dict[str, float] = field(default_factory=dict)
    """The available `LABEL_FREE_SCORES`, each of which is a CSV column."""
    details: dict[str, Any] = field(default_factory=dict)
    """Hyperparameters, provenance and the data for the report's charts. Not in the CSV."""

    @property
    def finished(self) -> bool:
        return self.seconds is not None

    @property
    def task(self) -> str:
        return f"{self.source}→{self.target}"


_SCALAR_FIELDS = [entry.name for entry in fields(Result) if entry.name not in ("label_free", "details")]
COLUMNS = [*_SCALAR_FIELDS, *(f"score_{name}" for name in LABEL_FREE_SCORES)]
_CSV_HEADERS = (_SCALAR_FIELDS[:-1], _SCALAR_FIELDS, COLUMNS)
"""The headers of format versions 1 to 3."""
_SORT_FIELDS = [*COLUMNS[:7], "scenario", "changed", "run"]


class ResultStore:
    """The results in `directory`. It is append-only, so several processes can share it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.csv_path = directory / "results.csv"
        if directory.exists() and not directory.is_dir():
            raise CowaError(f"{directory} is not a directory")
        self._cache: dict[str, Result] = {}
        self.list_finished()  # Fail early on a corrupt result.

    def validate_csv(self) -> None:
        """Raise if `results.csv` was not generated from this directory's runs, to avoid overwriting it."""
        if not self.csv_path.exists():
            return
        with self.csv_path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            reader = csv.DictReader(file)
            rows = list(reader)
            has_known_header = reader.fieldnames in _CSV_HEADERS
        run_directories = (self.get_run_directory(row["run"] or "?") for row in rows)
        if not has_known_header or (rows and not any(path.is_dir() for path in run_directories)):
            raise CowaError(
                f"{self.csv_path} would be overwritten, but was not generated from this directory's runs; "
                "move it, or choose another `out`"
            )

    def get_run_directory(self, run_id: str) -> Path:
        return self.directory / "runs" / run_id

    def get_result(self, run_id: str) -> Result | None:
        """Return the result of `run_id`, or `None` if that run has not finished."""
        if run_id not in self._cache and (path := self.get_run_directory(run_id) / "result.json").exists():
            self._cache[run_id] = read_result(path)
        return self._cache.get(run_id)

    def list_finished(self) -> list[Result]:
        results = filter(None, (self.get_result(path.name) for path in self.directory.glob("runs/[!.]*")))
        return sorted(results, key=lambda result: [getattr(result, name) for name in _SORT_FIELDS])

    def add_result(self, result: Result) -> None:
        write_json(self.get_run_directory(result.run) / "result.json", asdict(result))
        self.write_csv()

    def write_csv(self) -> None:
        """Regenerate `results.csv`. A file that differs from the last generated one is first backed up."""
        hash_path = self.directory / "runs" / ".results.sha256"
        with create_lock(self.directory / "runs"):
            self.validate_csv()
            known_hash = hash_path.read_text() if hash_path.exists() else ""
            backup_path = None
            if self.csv_path.exists() and (previous_hash := hash_file(self.csv_path)) != known_hash:
                backup_path = self.csv_path.with_stem(f"results-backup-{previous_hash[:8]}")
                shutil.copy2(self.csv_path, backup_path)
            write_csv(self.csv_path, COLUMNS, map(_format_csv_row, self.list_finished()))
            write_text(hash_path, hash_file(self.csv_path))
            if backup_path:
                logger.warning("%s was regenerated; any edits to it are in %s", self.csv_path, backup_path)

    def write_plan(self, runs: Sequence[Result]) -> None:
        """Record the requested `runs`, so that a report can list those that are missing."""
        path = self.directory / "plans" / f"{compute_hash([run.run for run in runs])}.json"
        with create_lock(self.directory / "runs"):
            write_json(path, {"format_version": FORMAT_VERSION, "runs": list(map(asdict, runs))})

    def list_planned(self) -> list[Result]:
        """Return the runs of all plans, oldest plan first."""
        paths = sorted(self.directory.glob("plans/[!.]*.json"), key=lambda path: path.stat().st_mtime)
        return [_parse_result(run, path) for path in paths for run in read_json(path, FORMAT_VERSION)["runs"]]


def _format_csv_row(result: Result) -> list[object]:
    values = (getattr(result, name) for name in _SCALAR_FIELDS)
    # Label-free scores stay numeric: a string with a leading minus sign would be escaped as a formula.
    scores = {name: round(score, 5) for name, score in result.label_free.items() if name in LABEL_FREE_SCORES}
    cells = [f"{value:.2f}" if isinstance(value, float) else value for value in values]
    return [*cells, *map(scores.get, LABEL_FREE_SCORES)]


def read_result(path: Path) -> Result:
    return _parse_result(read_json(path, FORMAT_VERSION), path)


def _parse_result(record: dict[str, Any], path: Path) -> Result:
    try:
        if record["format_version"] == 1:
            record["preset"] = "frozen" if record["frozen"] else "paper"
        return Result(**record)
    except KeyError, TypeError:
        raise CowaError(f"{path} is corrupt; delete it to repeat that run") from None
