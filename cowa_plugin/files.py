"""Atomic writes, file locks, and text, JSON and CSV files."""

import csv
import errno
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from cowa_plugin.errors import CowaError

LOCK_FILE_NAME = ".lock"
_FORMULA_PREFIXES = tuple("=+-@\t\r\n")
_ESCAPED_BYTE_PATTERN = re.compile(r"\\u(dc[89a-f][0-9a-f])")
"""Matches the escape that `write_csv` writes for a non-UTF-8 byte of a file name."""


def create_lock(directory: Path, name: str = LOCK_FILE_NAME, wait: bool = True) -> FileLock:
    """Return a lock that is released if its process dies. Without `wait`, contention raises `Timeout`."""
    directory.mkdir(parents=True, exist_ok=True)
    return FileLock(directory / name, timeout=-1 if wait else 0)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block raises no exception.

    Its name is fixed, so a retry overwrites the file of a killed process. Concurrent writers need a lock.
    """
    temporary_path = path.with_name(f".partial.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise CowaError(
            f"not enough disk space to write {path} ({error.strerror}); previously saved files are intact, "
            "so free some space and repeat the command"
        ) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1))


def read_json(path: Path, max_version: int) -> dict[str, Any]:
    """Read a JSON file of this package, whose `format_version` must be at most `max_version`."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if content["format_version"] <= max_version:
            return content
    except KeyError, TypeError, ValueError:
        raise CowaError(f"{path} is corrupt, or was not written by cowa_plugin") from None
    raise CowaError(f"{path} was written by a newer cowa_plugin; upgrade to read it")


def read_text(path: Path) -> str:
    """Read a user's UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise CowaError(
            f"{path} is not UTF-8 text; save it as UTF-8, or as CSV UTF-8 in a spreadsheet"
        ) from None


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows([header, *(map(_escape_formula, row) for row in rows)])


def _escape_formula(cell: object) -> object:
    """Prevent a spreadsheet from evaluating `cell` as a formula. A path stays a valid path."""
    if isinstance(cell, str | Path) and _is_formula(str(cell)):
        return f"./{cell}" if isinstance(cell, Path) else f"'{cell}"
    return cell


def _is_formula(text: str) -> bool:
    return text.lstrip(" ").startswith(_FORMULA_PREFIXES)


def encode_cell(cell: object) -> str:
    """Return the text that `write_csv` writes for a name or a path."""
    return str(_escape_formula(cell)).encode(errors="backslashreplace").decode()


def decode_cell(cell: str) -> str:
    """Return the name or path that `write_csv` encoded as `cell`."""
    for prefix in ("'", "./"):
        if cell.startswith(prefix) and _is_formula(cell[len(prefix) :]):
            cell = cell[len(prefix) :]
    if "\\" not in cell:
        return cell
    return _ESCAPED_BYTE_PATTERN.sub(lambda match: chr(int(match[1], 16)), cell)
