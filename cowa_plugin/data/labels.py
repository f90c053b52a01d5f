"""Validate a source domain's labels, and match a target domain's labels to a model's classes."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from statistics import median

from cowa_plugin.data.directories import get_parent_names
from cowa_plugin.data.domain import NO_LABEL, Domain
from cowa_plugin.data.names import ClassIndex, casefold_name, is_unlabeled_name, normalize_class_name
from cowa_plugin.data.splits import has_split_layout
from cowa_plugin.errors import CowaError

logger = logging.getLogger(__name__)


def check_source_labels(domain: Domain, location: object) -> None:
    """Raise a `CowaError` if the labels of `domain` are split names or near-duplicates."""
    if _get_split_paths(domain):
        names = ", ".join(sorted(set(domain.labels) - {NO_LABEL}, key=casefold_name)[:12])
        raise CowaError(
            f"{domain.folder} contains the splits {names}, not classes; pass the split to train on, or link "
            "to it as the domain. If they are classes, give the labels in a table"
        )
    name_by_key: dict[str, str] = {}
    for name in domain.list_classes():
        first_name = name_by_key.setdefault(normalize_class_name(name), name)
        if casefold_name(first_name) != casefold_name(name):
            raise CowaError(
                f"{location}: the classes {first_name!r} and {name!r} differ only in separators or "
                "character variants; merge them, or use distinct names"
            )


def drop_unlabeled_images(domain: Domain, names: Collection[str], location: object) -> Domain:
    """Exclude the images whose label is in `names`, unless that would exclude all."""
    indices = [index for index, label in enumerate(domain.labels) if label not in names]
    if len(indices) in (0, len(domain.images)):
        return domain
    suffix = f" ({', '.join(sorted(names))} is not a class)" if any(names) else ""
    logger.warning(
        "%s: %d images have no label and are excluded%s", location, len(domain.images) - len(indices), suffix
    )
    return domain.select_samples(indices)


def check_rare_labels(labels: Sequence[str], get_location: Callable[[int], str]) -> None:
    """Reject a marker for unlabeled images, and a rare word among integers, such as `unsure`."""
    counts = Counter(labels)
    integer_counts = [count for name, count in counts.items() if re.fullmatch(r"-?\d+", name)]
    words = [name for name in counts if name != NO_LABEL and not re.fullmatch(r"-?\d+", name)]
    is_numeric = len(integer_counts) > max(1, len(words) - 1)
    for word in words:
        is_rare = is_numeric and 2 * counts[word] < median(integer_counts)
        if is_rare or is_unlabeled_name(word):
            cause = "is a rare word among integer labels" if is_rare else "marks an image without a label"
            raise CowaError(
                f"{get_location(labels.index(word))}: {word!r} {cause}; correct or remove its rows. "
                f"If it is a class, {'use class directories' if is_rare else 'rename it'}"
            )
    if is_numeric and words:
        logger.warning(
            "%s: %s is a class among integer labels",
            get_location(labels.index(words[0])),
            ", ".join(map(repr, words)),
        )


def resolve_target_labels(domain: Domain, classes: Sequence[str], location: object) -> Domain:
    """Return `domain`, in the same order, with the labels that evaluate a model of `classes`."""
    class_index = ClassIndex(classes)
    names = set(domain.labels) - {NO_LABEL}
    known_count = sum(name in class_index for name in names)
    labels = domain.labels
    if domain.numbered and not any(name.isdigit() for name in classes):
        labels = _map_indices_to_names(labels, classes)
    elif 2 * known_count <= len(names) and (split_paths := _get_split_paths(domain)):
        labels = _infer_labels_in_splits(split_paths, class_index)
    unlabeled_names = {name for name in set(labels) if is_unlabeled_name(name) and name not in class_index}
    labels = tuple(NO_LABEL if name in unlabeled_names else name for name in labels)
    for name in sorted(set(labels)):
        if name in class_index:
            class_index.get_index(name, location)  # Raises if the name is ambiguous.
    return domain.replace_labels(labels)


def _infer_labels_in_splits(paths: Sequence[tuple[str, ...]], class_index: ClassIndex) -> tuple[str, ...]:
    """Return each image's class directory, or no labels if any split lacks class directories."""
    labels = {path: next((name for name in path[1:] if name in class_index), path[-1]) for path in set(paths)}
    labeled_splits = {path[0] for path, name in labels.items() if len(path) > 1 and name in class_index}
    if all(len(path) > 1 and path[0] in labeled_splits for path in labels):
        return tuple(labels[path] for path in paths)
    return (NO_LABEL,) * len(paths)


def _map_indices_to_names(labels: Sequence[str], classes: Sequence[str]) -> tuple[str, ...]:
    """Replace integer `labels` with class names, if their range shows that they are 0-based or 1-based."""
    indices = set(map(int, set(labels)))
    if 0 not in indices and max(indices) != len(classes):
        return tuple(labels)
    names = {str(index): name for index, name in enumerate(classes, 0 if 0 in indices else 1)}
    return tuple(names.get(label, label) for label in labels)


def _get_split_paths(domain: Domain) -> list[tuple[str, ...]]:
    """Return each image's directory components if the top-level directories are splits, else `[]`."""
    if domain.folder is None:
        return []
    paths = get_parent_names(domain.folder, [image for image in domain.images if isinstance(image, Path)])
    descendants: dict[str, set[str]] = {}
    for path in filter(None, set(paths)):
        descendants.setdefault(path[0], set()).update(path[1:])
    return [path or (NO_LABEL,) for path in paths] if has_split_layout(descendants) else []
