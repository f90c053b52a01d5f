"""Precomputed embeddings from an `.npy` or `.npz` file, as a domain."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from cowa_plugin import limits
from cowa_plugin.data.domain import NO_LABEL, Domain
from cowa_plugin.errors import CowaError, summarize_exception

_FEATURE_KEYS = ("features", "embeddings", "X", "x")


@dataclass(frozen=True, eq=False, kw_only=True)
class Embeddings(Domain):
    """A domain whose `images` are sample names. `index_by_name` maps them into the N x D `array`."""

    array: np.ndarray = field(repr=False)
    index_by_name: Mapping[object, int] = field(repr=False)

    @cached_property
    def indices(self) -> np.ndarray:
        return np.array([self.index_by_name[name] for name in self.images])

    @cached_property
    def hashes(self) -> tuple[str, ...]:
        return tuple(hashlib.sha256(self.array[index].tobytes()).hexdigest() for index in self.indices)


def is_embeddings(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz") and path.is_file()


def read_embeddings(path: Path, classes: Sequence[str] = ()) -> Embeddings:
    """Read embeddings. An `.npz` may also have `paths`, and `labels` as names or indices into `classes`."""
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            array, paths, labels = stored, None, None
        else:
            with stored:
                array, paths, labels = _find_features(stored), stored.get("paths"), stored.get("labels")
    except (BadZipFile, EOFError, ValueError) as error:
        raise CowaError(f"{path} contains no embeddings: {summarize_exception(error)[:200]}") from None
    if array.ndim != 2 or not array.size or array.dtype.kind != "f":
        raise CowaError(f"{path}: embeddings must be N x D floats, got {array.dtype} of shape {array.shape}")
    count = len(array)
    limits.check_limit(count, limits.MAX_IMAGE_COUNT, path, "rows")
    array = array.astype(np.float32, copy=False)
    is_finite = np.isfinite(array).all(1)
    if not is_finite.all():
        raise CowaError(f"{path}: row {is_finite.argmin()} has values that are NaN or infinite")
    for key, values in (("paths", paths), ("labels", labels)):
        if values is not None and values.shape != (count,):
            raise CowaError(
                f"{path} has {count} rows, so {key!r} must have shape ({count},), got {values.shape}"
            )
    digits = len(str(count - 1))  # Zero-padded names sort in row order.
    names = [f"{index:0{digits}}" for index in range(count)] if paths is None else paths.astype(str).tolist()
    # Names stay strings, since `Path` would alter an identifier such as `s3://bucket/key`.
    index_by_name: dict[Any, int] = {name: index for index, name in enumerate(names)}
    if len(index_by_name) < count:
        raise CowaError(f"{path}: 'paths' must be unique, got {len(index_by_name)} names for {count} rows")
    label_names = (NO_LABEL,) * count if labels is None else _to_class_names(labels, classes)
    return Embeddings(tuple(index_by_name), label_names, array=array, index_by_name=index_by_name)


def _find_features(stored: Mapping[str, np.ndarray]) -> np.ndarray:
    keys = [key for key in _FEATURE_KEYS if key in stored] or [key for key in stored if stored[key].ndim == 2]
    if len(keys) != 1:
        raise ValueError(f"expected one array named 'features', got {', '.join(stored)}")
    return stored[keys[0]]


def _to_class_names(labels: np.ndarray, classes: Sequence[str]) -> tuple[str, ...]:
    names = tuple(labels.astype(str).tolist())
    if labels.dtype.kind not in "iu" or set(names) <= set(classes):
        return names
    return tuple(classes[label] if 0 <= label < len(classes) else str(label) for label in labels.tolist())
