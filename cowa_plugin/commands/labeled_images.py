"""Read `--labels`, which may also label images outside the target, such as those of an earlier batch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cowa_plugin.data.domain import NO_LABEL, Domain
from cowa_plugin.data.embeddings import Embeddings, is_embeddings, read_embeddings
from cowa_plugin.data.names import ClassIndex
from cowa_plugin.data.parsers.label_files import read_labeled_directory
from cowa_plugin.data.parsers.tables import read_table
from cowa_plugin.data.parsers.user_labels import read_user_labels
from cowa_plugin.errors import CowaError
from cowa_plugin.scoring import UNKNOWN


class LabeledImages(NamedTuple):
    domain: Domain
    """The target, followed by the labeled images that are not in it."""
    labels: dict[int, int]
    """Class indices, by index into `domain`."""


def read_labeled_images(
    files: Sequence[Path], target: Domain, classes: Sequence[str], is_open_set: bool
) -> LabeledImages:
    """Read `files`, of which a later one overrides an earlier one. A copy of an image is that image."""
    domain = target
    labels: dict[int, int] = {}
    for file in files:
        if isinstance(target, Embeddings) and is_embeddings(file):
            candidates, file_labels = _read_labeled_embeddings(file, target, classes)
        else:
            candidates = _append_samples(target, _find_outside_images(file, target, classes))
            hashes = () if isinstance(target, Embeddings) else candidates.hashes
            file_labels = read_user_labels([file], candidates.images, classes, is_open_set, hashes)
        labels |= {index: label for index, label in file_labels.items() if index < len(target.images)}
        outside = {candidates.hashes[index]: index for index in file_labels if index >= len(target.images)}
        if new_hashes := sorted(outside.keys() - set(domain.hashes)):
            domain = _append_samples(domain, candidates.select_samples([outside[key] for key in new_hashes]))
        labels |= {
            index: file_labels[outside[key]] for index, key in enumerate(domain.hashes) if key in outside
        }
    return LabeledImages(domain, labels)


def get_directory_labels(domain: Domain, classes: Sequence[str]) -> dict[int, int]:
    """Return the labels that came with `domain`, by index. If none is in `classes`, they are not labels."""
    if not domain.has_labels_in(classes):
        return {}
    class_index = ClassIndex(classes)
    label_by_name = {
        name: class_index.get_index(name, "the labels") if name in class_index else UNKNOWN
        for name in set(domain.labels) - {NO_LABEL}
    }
    return {index: label_by_name[name] for index, name in enumerate(domain.labels) if name != NO_LABEL}


def _find_outside_images(file: Path, target: Domain, classes: Sequence[str]) -> Domain:
    """Return the existing files that `file` labels, other than those of `target`."""
    images: list[Path] = []
    if isinstance(target, Embeddings):
        return target.select_samples([])
    if file.is_dir():
        return read_labeled_directory(file, classes=classes)
    target_paths = {os.path.realpath(str(image)) for image in target.images}
    for _, text, name in read_table(file):
        paths = [path for path in (file.parent / text, Path(text)) if name != NO_LABEL and path.is_file()]
        if target_paths.isdisjoint(map(os.path.realpath, paths)):
            images += paths[:1]
    unique_images = tuple({path.resolve(): path for path in images}.values())
    return Domain(unique_images, (NO_LABEL,) * len(unique_images))


def _read_labeled_embeddings(file: Path, target: Embeddings, classes: Sequence[str]) -> LabeledImages:
    embeddings = read_embeddings(file, classes)
    if (dim := embeddings.array.shape[1]) != target.array.shape[1]:
        raise CowaError(f"{file} must have embeddings of dimension {target.array.shape[1]}, got {dim}")
    class_index = ClassIndex(classes)
    labels = {
        len(target.images) + index: class_index.get_index(name, file)
        for index, name in enumerate(embeddings.labels)
        if name != NO_LABEL
    }
    if not labels:
        raise CowaError(f"{file} contains no labels; add an array named 'labels'")
    return LabeledImages(_append_samples(target, embeddings), labels)


def _append_samples(first: Domain, second: Domain) -> Domain:
    if not second.images:
        return first
    labels = first.labels + (NO_LABEL,) * len(second.images)
    if isinstance(first, Embeddings) and isinstance(second, Embeddings):
        array = np.concatenate([first.array[first.indices], second.array[second.indices]])
        indices: dict[Any, int] = {index: index for index in range(len(array))}  # Their names may collide.
        return Embeddings(tuple(indices), labels, array=array, index_by_name=indices)
    domain = Domain(first.images + second.images, labels)
    vars(domain)["hashes"] = first.hashes + second.hashes
    return domain
