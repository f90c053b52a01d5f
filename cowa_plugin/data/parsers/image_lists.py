"""Parse image lists, with one `path label` or `path` line per image, or equivalent tables."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cowa_plugin import limits
from cowa_plugin.data.domain import NO_LABEL, Domain
from cowa_plugin.data.formats import has_image_suffix
from cowa_plugin.data.labels import check_rare_labels, drop_unlabeled_images
from cowa_plugin.data.locate import Entry, PathResolver
from cowa_plugin.data.names import ClassIndex, normalize_class_name
from cowa_plugin.data.parsers.exports import is_export
from cowa_plugin.data.parsers.tables import read_table
from cowa_plugin.data.parsers.text import (
    INTEGER_PATTERN,
    TABLE_SUFFIXES,
    read_bounded_text,
    split_numbered_lines,
)
from cowa_plugin.data.splits import parse_split_name
from cowa_plugin.errors import CowaError

_MAX_LINE_LENGTH = 8192
_PREDICTIONS_HEADER = re.compile(r"\W*path\W+label\W+confidence\b")


def parse_image_list(file: Path, require_labels: bool = True) -> list[Entry]:
    """Parse a list or table, without accessing the images. See `read_table` for `require_labels`."""
    text = read_bounded_text(file)
    first_line = text.lstrip().partition("\n")[0].strip()
    path, _ = split_line(first_line)
    is_table = file.suffix.lower() in TABLE_SUFFIXES or re.search("[,;\t]", path)
    if is_export(text, file) or (is_table and not (has_image_suffix(path) and '"' not in path)):
        return _read_table_entries(file, require_labels, is_predictions_table(text))
    entries: list[Entry] = []
    for line_number, line in split_numbered_lines(text):
        location = f"{file}:{line_number}"
        limits.check_limit(len(line), _MAX_LINE_LENGTH, location, "characters")
        path, label = split_line(line)
        if entries and (label is None) != (entries[0].label is None):
            expected = "a path and an integer label" if label is None else "only a path"
            raise CowaError(
                f"{location}: expected {expected}, as at {entries[0].location}, got {line[:200]!r}"
            )
        entries.append(Entry(location, path, label))
    return entries


def split_line(line: str) -> tuple[str, int | None]:
    *path, label = line.rsplit(maxsplit=1) or [""]
    if path and INTEGER_PATTERN.fullmatch(label) and not path[0].endswith((",", ";")):
        return path[0].strip('"'), int(label)
    return line.strip('"'), None


def is_predictions_table(text: str) -> bool:
    """Return whether `text` starts with the header of this package's `predictions.csv`."""
    return bool(_PREDICTIONS_HEADER.match(text))


def _read_table_entries(file: Path, require_labels: bool, labels_are_names: bool) -> list[Entry]:
    rows = read_table(file, require_labels)
    if not rows:
        raise CowaError(f"{file}:1: the table has a header and no rows")
    entries = [Entry(f"{file}:{line_number}", path, label or None) for line_number, path, label in rows]
    if require_labels and not labels_are_names:
        check_rare_labels([row.label for row in rows], lambda index: entries[index].location)
    labels_are_integers = all(
        re.fullmatch(r"0|-?[1-9]\d{0,8}", label) for label in {row.label for row in rows}
    )
    # If directory names are numeric, a label is a class name and may override the directory.
    if labels_are_names or not labels_are_integers or any(entry.parent_name.isdigit() for entry in entries):
        return entries
    return [entry._replace(label=int(row.label)) for entry, row in zip(entries, rows, strict=True)]


def has_mixed_directories(entries: Sequence[Entry]) -> bool:
    """Return whether most directories contain several labels, and so are not class directories."""
    labels: dict[str, set[object]] = {}
    for entry in entries:
        labels.setdefault(entry.parent_name, set()).add(entry.label)
    return 2 * sum(len(group) > 1 for group in labels.values()) > len(labels)


def infer_class_directories(entries: Sequence[Entry], classes: Sequence[str] = ()) -> dict[int, str] | None:
    """Return the directory name of each label, if labels are integers and directories are classes."""
    if not isinstance(entries[0].label, int):
        return None
    class_index = ClassIndex(classes)
    directories = {entry.parent_name for entry in entries}
    is_mixed = has_mixed_directories(entries)
    # A `train` directory with mixed labels is a split, even if a class has that name.
    has_known_class = any(
        directory in class_index and not (is_mixed and parse_split_name(directory))
        for directory in directories
    )
    exceeds_label_count = len(set(map(normalize_class_name, directories))) > len(
        {entry.label for entry in entries}
    )
    if not has_known_class and (len(directories) == 1 or is_mixed or exceeds_label_count):
        return None
    first_entries: dict[str, Entry] = {}
    for entry in entries:
        previous = first_entries.setdefault(entry.parent_name, entry)
        if previous.label != entry.label:
            raise CowaError(
                f"{entry.location}: the directory {entry.parent_name!r} has the label {entry.label} here "
                f"and {previous.label} at {previous.location}"
            )
    return {
        entry.label: directory for directory, entry in first_entries.items() if isinstance(entry.label, int)
    }


def read_image_list(
    file: Path, roots: Sequence[Path] = (), classes: Sequence[str] = (), require_labels: bool = True
) -> Domain:
    """Read a list or table. Class names come from class directories if there are any, else from labels.

    Args:
        roots: Candidate base directories of the paths; see `PathResolver.choose_root`.
        classes: The model's classes, if known. They help to detect class directories.
    """
    entries = parse_image_list(file, require_labels)
    resolver = PathResolver(entries, classes)
    images = resolver.resolve_paths(resolver.choose_root(file, roots))
    names, numbered = _infer_class_names(entries, classes)
    allows_unlabeled = require_labels and is_export(read_bounded_text(file), file)
    if require_labels:
        _check_labels(entries, images, names, allows_unlabeled)
    domain = Domain.from_samples(zip(images, (entry.parent_name for entry in entries), strict=True))
    name_by_image = dict(zip(images, names, strict=True))
    labels = tuple(name_by_image[image] for image in domain.images if isinstance(image, Path))
    domain = replace(domain, labels=labels, numbered=numbered)
    return drop_unlabeled_images(domain, {NO_LABEL}, file) if allows_unlabeled else domain


def _infer_class_names(entries: Sequence[Entry], classes: Sequence[str]) -> tuple[list[str], bool]:
    """Return the class name of each entry, and whether the names are integer labels."""
    if infer_class_directories(entries, classes):
        return [entry.parent_name for entry in entries], False
    names = [NO_LABEL if entry.label is None else str(entry.label) for entry in entries]
    return names, isinstance(entries[0].label, int)


def _check_labels(
    entries: Sequence[Entry], images: Sequence[Path], names: Sequence[str], allows_unlabeled: bool
) -> None:
    """Reject missing labels, conflicting labels for one image, and two spellings of one class."""
    first_indices: dict[Path, int] = {}
    first_entries: dict[str, Entry] = {}
    for index, (entry, image, name) in enumerate(zip(entries, images, names, strict=True)):
        previous = first_indices.setdefault(image, index)
        if names[previous] != name:
            raise CowaError(
                f"{entry.location}: {entry.path!r} has the label {name!r} here "
                f"and {names[previous]!r} at {entries[previous].location}"
            )
        first_entries.setdefault(name, entry)
    if NO_LABEL in first_entries and len(first_entries) > 1 and not allows_unlabeled:
        raise CowaError(f"{first_entries[NO_LABEL].location}: this image has no label, but others have one")
    name_by_key: dict[str, str] = {}
    for name, entry in first_entries.items():
        first_name = name_by_key.setdefault(normalize_class_name(name), name)
        # Single characters, such as `a` and `A`, are distinct classes.
        if isinstance(entry.label, str) and first_name != name and len(name + first_name) > 2:
            raise CowaError(
                f"{entry.location}: labels {name!r} and {first_name!r} "
                f"({first_entries[first_name].location}) differ only in case or separators; "
                "use one spelling, or two distinct names"
            )


def read_standard_list(
    file: Path, root: Path, classes: Sequence[str], first_label: int | None = 0
) -> list[tuple[Path, str]]:
    """Return (image, name in `classes` or `NO_LABEL`) pairs from a standard dataset's list.

    Images in class directories are matched by directory name, regardless of their labels.
    Otherwise the labels index `classes` from `first_label`; `None` means that the class order is unknown.
    """
    entries = parse_image_list(file)
    class_index = ClassIndex(classes)
    images = PathResolver(entries, classes).resolve_paths(root)
    category = "class directory" if isinstance(entries[0].label, int) else "class"
    names, numbered = _infer_class_names(entries, classes)
    if not numbered and (category == "class" or any(name in class_index for name in set(names))):
        locations = {name: entry.location for name, entry in zip(names[::-1], entries[::-1], strict=True)}
        canonical_names = {
            name: class_index.get_canonical_name(name, location, category) if name else NO_LABEL
            for name, location in locations.items()
        }
        names = [canonical_names[name] for name in names]
    elif first_label is None:
        raise CowaError(
            f"{file}: the class order of this dataset varies between lists; use class directories"
        )
    else:
        names = [_get_class_name(entry, classes, first_label) for entry in entries]
    return list(zip(images, names, strict=True))


def _get_class_name(entry: Entry, classes: Sequence[str], first_label: int) -> str:
    assert isinstance(entry.label, int)
    if not 0 <= entry.label - first_label < len(classes):
        last_label = first_label + len(classes) - 1
        raise CowaError(f"{entry.location}: the label {entry.label} is outside {first_label} to {last_label}")
    return classes[entry.label - first_label]
