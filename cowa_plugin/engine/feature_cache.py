"""The features of one backbone, cached by image hash.

They are stored in shards of a few megabytes. A shard is an `.npz` file, so it has a checksum, and its hashes
can be read without its features. It is replaced atomically, so readers need no lock.
"""

import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cowa_plugin import cache
from cowa_plugin.files import write_atomically

SHARD_BYTES = 4 * 2**20
_CATEGORY = "features"

FeatureCallback = Callable[[Sequence[str], np.ndarray], None]
"""Receives N image hashes and their N x D features."""


def ignore_features(hashes: Sequence[str], features: np.ndarray) -> None:
    """Do nothing. This is the callback for callers that only fill or check the cache."""


class _Shard(NamedTuple):
    hashes: list[str]
    features: np.ndarray


class FeatureCache:
    """Access to the cache entry `key`. An instance never evicts a shard that it has read or written."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._max_bytes = cache.get_max_bytes()
        self._used_paths: set[Path] = set()

    def read_features(
        self, hashes: Collection[str], on_features: FeatureCallback = ignore_features
    ) -> set[str]:
        """Pass the cached features of `hashes` to `on_features`, once each. Return the missing hashes."""
        missing_hashes = set(hashes)
        for path in cache.list_shards(_CATEGORY, self.key):
            if missing_hashes and (shard := _load_shard(path, missing_hashes)):
                index_by_hash = {
                    key: index for index, key in enumerate(shard.hashes) if key in missing_hashes
                }
                missing_hashes -= index_by_hash.keys()
                cache.update_access_time(path)
                self._used_paths.add(path)
                on_features(list(index_by_hash), shard.features[list(index_by_hash.values())])
        return missing_hashes

    @contextmanager
    def open_writer(self) -> Iterator[FeatureCallback]:
        """Yield a callback that caches features. They are flushed even after an error or Ctrl-C."""
        pending_hashes: list[str] = []
        pending_features: list[np.ndarray] = []

        def flush_features() -> None:
            if pending_features:
                shard = _Shard(pending_hashes.copy(), np.concatenate(pending_features))
                pending_hashes.clear()
                pending_features.clear()
                self._write_shard(*shard)

        def add_features(hashes: Sequence[str], features: np.ndarray) -> None:
            for image_hash, vector in zip(hashes, features, strict=True):
                pending_hashes.append(image_hash)
                pending_features.append(vector[None])
                if len(pending_hashes) * vector.nbytes >= SHARD_BYTES:
                    flush_features()

        try:
            yield add_features
        finally:
            flush_features()

    def _write_shard(self, hashes: list[str], features: np.ndarray) -> None:
        with cache.create_entry_lock(self.key):
            path = cache.get_entry_path(_CATEGORY, f"{self.key}-{secrets.token_hex(6)}", ".npz")
            # Append to a shard that is not full, so that many single-image calls create few files.
            for existing_path in cache.list_shards(_CATEGORY, self.key, smaller_than=SHARD_BYTES):
                if shard := _load_shard(existing_path):
                    path = existing_path
                    hashes = shard.hashes + hashes
                    features = np.concatenate([shard.features, features])
                    break
            with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                np.savez(file, hashes=np.array(hashes, bytes), features=features)
        self._used_paths.add(path)
        cache.evict_entries(self._max_bytes, protected_paths=self._used_paths)


def _load_shard(path: Path, requested_hashes: set[str] | None = None) -> _Shard | None:
    """Return `None` if the shard is unreadable or has no `requested_hashes`. Delete it if it is corrupt."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            hashes = archive["hashes"].astype(str).tolist()
            if requested_hashes and requested_hashes.isdisjoint(hashes):
                return None
            return _Shard(hashes, archive["features"])
    except FileNotFoundError, PermissionError:
        return None
    except MemoryError:
        raise
    except Exception:  # zipfile and numpy raise many exception types for a corrupt file.
        with suppress(OSError):
            path.unlink()
        return None
