"""An output directory belongs to one job: the same command resumes it, and no other overwrites it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout

from cowa_plugin import __version__
from cowa_plugin.errors import CowaError
from cowa_plugin.files import create_lock, read_json, write_json
from cowa_plugin.records.command_result import is_result_file

FORMAT_VERSION = 3
JOB_FILENAME = "job.json"
SIDE_INFORMATION_KEYS = ("class shares", "labels", "guide")  # Absent from format 1, where they mean `None`.
_EARLIER_DEFAULTS = {1: {"method": "cowa", "setting": "uda"}, 2: {"method": "cowa+"}}
_REQUEST_KEYS = {
    "model",
    "images",
    "preset",
    "method",
    "setting",
    "seed",
    "classes",
    "images or settings",
    *SIDE_INFORMATION_KEYS,
}
"""The keys of formats 1 and 2 that are not hyperparameters."""


@dataclass(frozen=True)
class StoredJob:
    """The job in an output directory. It is empty if no job has saved any output there."""

    format_version: int
    parameters: Mapping[str, Any]
    defaults: Mapping[str, Any]
    """The parameters that the user did not set. A later version with other defaults keeps these values."""

    @classmethod
    def read(cls, directory: Path) -> StoredJob:
        job = _read_job(directory)
        version, parameters = job.get("format_version", FORMAT_VERSION), job.get("work", {})
        # Formats 1 and 2 do not record which hyperparameters were set.
        keys = job.get("defaults", parameters.keys() - _REQUEST_KEYS)
        defaults = {key: value for key, value in parameters.items() if key in keys}
        return cls(version, parameters, _EARLIER_DEFAULTS.get(version, {}) | defaults)

    def has_override(self, override: str) -> bool:
        """Return whether the job was run with the value in `override`, which is `[METHOD.]KEY=VALUE`."""
        key, text = get_override_key(override), override.partition("=")[2].strip()
        if key not in self.parameters:
            return False
        with suppress(ValueError):
            return float(text) == self.parameters[key]
        return text.lower() == str(self.parameters[key]).lower()


def get_override_key(override: str) -> str:
    return override.partition("=")[0].strip().rpartition(".")[2].replace("-", "_")


@dataclass(frozen=True)
class OutputDirectory:
    path: Path
    job_parameters: Mapping[str, object]
    """The user's request, independent of the package version. The first key identifies the command."""
    code_hash: str
    """The fingerprint of the code that runs the job."""
    default_keys: Collection[str] = ()
    """The keys of `job_parameters` that the user did not set."""

    def check_job(self) -> None:
        """Raise `CowaError` if the directory contains unrelated files or a different job."""
        stored_job = StoredJob.read(self.path)
        if not stored_job.parameters:
            return
        stored_parameters = dict.fromkeys(SIDE_INFORMATION_KEYS) | dict(stored_job.parameters)
        changed_defaults = self._find_changed_defaults(stored_job)
        differences = [
            key for key in self._find_differences(stored_parameters) if key not in changed_defaults
        ]
        if next(iter(self.job_parameters)) not in stored_parameters:
            differences = ["command"]
        elif "method" in differences:  # Omit the hyperparameters, which differ as a consequence.
            differences = [f"method, which is {stored_parameters['method']}"]
        if differences:
            raise CowaError(
                f"the job in {self.path} differs in its {', '.join(differences)}; choose another --out"
            )

    def _find_differences(self, stored_parameters: Mapping[str, object]) -> list[str]:
        return [
            key
            for key, value in self.job_parameters.items()
            if key in stored_parameters and stored_parameters[key] != _to_json_value(value)
        ]

    def _find_changed_defaults(self, stored_job: StoredJob) -> list[str]:
        return [key for key in self._find_differences(stored_job.defaults) if key in self.default_keys]

    def describe_code_change(self) -> list[str]:
        """Return warning lines if the stored results, which are reused, came from other code or defaults."""
        job, stored_job = _read_job(self.path), StoredJob.read(self.path)
        causes = []
        if job and job.get("code") != self.code_hash:
            causes.append(f"by other code (cowa_plugin {job.get('cowa_plugin', '0.1.0')})")
        if keys := self._find_changed_defaults(stored_job):
            causes.append("with " + " ".join(f"{key}={stored_job.defaults[key]}" for key in keys))
        message = f"{self.path} was created {' '.join(causes)}, and its results are reused"
        return [f"{message}; choose another --out to recompute them"] if causes else []

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory, check its job, and write `job.json` if the job is new."""
        with ExitStack() as stack:
            try:
                stack.enter_context(create_lock(self.path, wait=False))
            except Timeout:
                raise CowaError(f"{self.path} is locked by another command") from None
            self.check_job()
            if not _read_job(self.path):
                header = {
                    "format_version": FORMAT_VERSION,
                    "cowa_plugin": __version__,
                    "code": self.code_hash,
                    "defaults": sorted(self.default_keys),
                }
                write_json(self.path / JOB_FILENAME, header | {"work": self.job_parameters})
            yield


def _read_job(directory: Path) -> dict[str, Any]:
    """Return `job.json` from `directory`, or `{}` if no job has saved any output there."""
    if directory.exists() and not directory.is_dir():
        raise CowaError(f"--out must be a directory, but {directory} is a file")
    filenames = {path.name for path in directory.glob("[!.]*") if not _is_json_result(path)}
    try:
        job = read_json(directory / JOB_FILENAME, FORMAT_VERSION) if JOB_FILENAME in filenames else {}
    except CowaError as error:
        raise CowaError(f"{error}; or choose a new or empty --out") from None
    if filenames and not isinstance(job.get("work"), dict):
        raise CowaError(f"{directory} contains other files; choose a new or empty --out")
    return job if len(filenames) > 1 else {}


def _is_json_result(path: Path) -> bool:
    """Return whether `path` is the JSON result of a command, which may have failed before its job began."""
    return path.name != JOB_FILENAME and path.suffix == ".json" and is_result_file(path)


def _to_json_value(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value
