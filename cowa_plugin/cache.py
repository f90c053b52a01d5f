"""A size-limited disk cache that processes can share. An entry's key is a hash of all its inputs."""

import atexit
import logging
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from cowa_plugin.errors import CowaError
from cowa_plugin.files import create_lock

logger = logging.getLogger(__name__)

CATEGORIES = ("images", "features", "source-models")
"""In eviction order: from the cheapest to recompute to the most expensive."""
DEFAULT_LIMIT_GB = 50
# The cache directory may also contain a user's files. Only names with this prefix are ever deleted.
_PREFIX = "cowa-cache-"
_CACHE_FILE_PATTERN = re.compile(rf"(?:\.partial\.)?({_PREFIX}[0-9a-f]{{20}})(?:-[0-9a-f]+)?\.\w+")


class _CacheFile(NamedTuple):
    last_used: float
    size: int
    path: Path
    lock_name: str


def get_directory() -> Path:
    """Return the cache directory or, if it is not writable, a temporary one for this process."""
    return _choose_directory(Path(os.environ.get("COWA_CACHE") or user_cache_path("cowa_plugin")))


@cache
def _choose_directory(directory: Path) -> Path:
    if all(_is_writable(directory / name) for name in ("", "locks", *CATEGORIES)):
        return directory
    logger.warning("the cache %s is not writable, so nothing is kept; set COWA_CACHE to move it", directory)
    temporary_directory = tempfile.mkdtemp(prefix=_PREFIX)
    atexit.register(shutil.rmtree, temporary_directory, ignore_errors=True)
    return Path(temporary_directory)


def _is_writable(directory: Path) -> bool:
    """Test `directory` or, if it is missing, the ancestor in which it would be created."""
    existing = next(filter(os.path.lexists, [directory, *directory.absolute().parents]))
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


def get_max_bytes() -> float:
    text = os.environ.get("COWA_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    if not re.fullmatch(r"\d*\.?\d+", text):
        raise CowaError(f"COWA_CACHE_GB must be a number of gigabytes, not {text!r}")
    return float(text) * 1e9


def get_entry_path(category: str, key: str, suffix: str) -> Path:
    return get_directory() / category / f"{_PREFIX}{key}{suffix}"


def list_shards(category: str, key: str, smaller_than: float = math.inf) -> list[Path]:
    """Return the files of a sharded entry, each named `KEY-HEX`, most recently used first."""
    files = _list_files(category, f"{_PREFIX}{key}-*")
    return [file.path for file in reversed(files) if file.size < smaller_than]


def create_entry_lock(key: str) -> FileLock:
    """Return the lock that prevents other processes from writing or evicting the entry `key`."""
    return create_lock(get_directory() / "locks", _PREFIX + key)


def update_access_time(path: Path) -> None:
    """Mark `path` as recently used, unless it is missing or belongs to another user."""
    with suppress(OSError):
        os.utime(path)


def read_or_create[T](path: Path, write: Callable[[Path], object], read: Callable[[Path], T]) -> T:
    """Return `read(path)`, first calling `write(path)` if the entry is missing or corrupt.

    The entry is locked during both calls. A memory-mapped file stays readable after eviction.
    """
    max_bytes = get_max_bytes()
    with create_entry_lock(path.stem.removeprefix(_PREFIX)):
        update_access_time(path)
        with suppress(Exception):  # Each reader raises different exceptions for a corrupt file.
            return read(path)
        write(path)
        evict_entries(max_bytes)
        return read(path)


def _list_files(category: str, pattern: str = "*") -> list[_CacheFile]:
    """Return the cache files that match `pattern`, least recently used first."""
    files = []
    for path in (get_directory() / category).glob(pattern):
        if match := _CACHE_FILE_PATTERN.fullmatch(path.name):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append(_CacheFile(status.st_mtime, status.st_size, path, match[1]))
    return sorted(files)


def evict_entries(max_bytes: float, protected_paths: Collection[Path] = ()) -> None:
    """Delete unlocked files, except `protected_paths`, until at most `max_bytes` remain."""
    files = [file for category in CATEGORIES for file in _list_files(category)]
    total_bytes = sum(file.size for file in files)
    for file in files:
        if total_bytes > max_bytes and file.path not in protected_paths:
            with (
                suppress(Timeout, PermissionError),
                create_lock(get_directory() / "locks", file.lock_name, wait=False),
            ):
                file.path.unlink(missing_ok=True)
                total_bytes -= file.size


def measure_usage() -> dict[str, Any]:
    """Return the cache's directory, and the size in bytes and file count of each category."""
    sizes = {category: [file.size for file in _list_files(category)] for category in CATEGORIES}
    categories = {name: {"bytes": sum(values), "file_count": len(values)} for name, values in sizes.items()}
    return {"directory": get_directory(), "categories": categories}


def format_usage() -> str:
    """Return the output of `cowa cache`."""
    lines = [f"{get_directory()}, limited to {get_max_bytes() / 1e9:g} GB (COWA_CACHE, COWA_CACHE_GB)"]
    for category, usage in measure_usage()["categories"].items():
        lines.append(f"{category:<14}{usage['bytes'] / 1e9:7.2f} GB in {usage['file_count']} files")
    return "\n".join(lines)
