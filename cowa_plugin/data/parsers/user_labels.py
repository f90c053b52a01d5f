"""Read user-provided labels for a subset of the target images."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path

from cowa_plugin.data.domain import NO_LABEL, hash_image
from cowa_plugin.data.locate import list_upload_names
from cowa_plugin.data.names import ClassIndex, normalize_name, normalize_unicode
from cowa_plugin.data.parsers.label_files import read_labeled_directory
from cowa_plugin.data.parsers.tables import is_literal_label, read_table
from cowa_plugin.data.splits import parse_split_name
from cowa_plugin.errors import CowaError, escape_control_characters
from cowa_plugin.scoring import UNKNOWN, UNKNOWN_NAME


def list_label_texts(classes: Sequence[str]) -> list[str]:
    """Return the text that denotes each class in a table: its name or, if ambiguous, `name (output 7)`."""
    counts = Counter(map(normalize_unicode, classes))
    return [
        name
        if counts[normalize_unicode(name)] == 1 and is_literal_label(name)
        else f"{escape_control_characters(name).strip(' [{')} (output {index})".lstrip()
        for index, name in enumerate(classes)
    ]


def read_user_labels(
    files: Sequence[Path],
    images: Sequence[object],
    classes: Sequence[str],
    open_set: bool,
    hashes: Sequence[str] = (),
) -> dict[int, int]:
    """Return class indices by index into `images`. A later file overrides an earlier one.

    Each of `files` is a table, an export or a directory with class subdirectories. The images in a
    directory are matched by content if the `hashes` of `images` are given, and otherwise by name.
    """
    class_index = ClassIndex(classes)
    image_index = _ImageIndex(images if files else (), class_index)
    label_by_text = {normalize_unicode(text): label for label, text in enumerate(list_label_texts(classes))}
    user_labels: dict[int, int] = {}
    for file in files:
        file_labels: dict[int, int] = {}
        entries = (
            _iter_directory(file, image_index, hashes) if file.is_dir() else _iter_table(file, image_index)
        )
        for location, index, name in entries:
            is_unknown = name not in class_index and normalize_name(name) == UNKNOWN_NAME
            if is_unknown and not open_set:
                raise CowaError(f"{location}: {name!r} is a valid label only with `setting=oda`")
            label = UNKNOWN if is_unknown else label_by_text.get(name)
            if label is None:
                label = class_index.get_index(name, location)
            if file_labels.setdefault(index, label) != label:
                raise CowaError(f"{location}: an earlier entry gives {str(images[index])!r} another class")
        if not file_labels:
            remedy = (
                "use one subdirectory per class"
                if file.is_dir()
                else "enter class names in its 'label' column"
            )
            raise CowaError(f"{file} contains no labels; {remedy}")
        user_labels |= file_labels
    return user_labels


def _iter_table(file: Path, image_index: _ImageIndex) -> Iterator[tuple[str, int, str]]:
    """Yield the location, image index and class name of each labeled row."""
    for position, path, name in read_table(file):
        if name != NO_LABEL:
            location = f"{file}:{position}"
            yield location, image_index.get_index(path, file.parent, location), name


def _iter_directory(
    directory: Path, image_index: _ImageIndex, hashes: Sequence[str]
) -> Iterator[tuple[str, int, str]]:
    """Yield the path, image index and class name of each image in a class subdirectory."""
    indices_by_hash: dict[str, list[int]] = {}
    for index, image_hash in enumerate(hashes):
        indices_by_hash.setdefault(image_hash, []).append(index)
    domain = read_labeled_directory(directory, classes=image_index.class_index.classes)
    for image, name in zip(domain.images, domain.labels, strict=True):
        location = str(image)
        if name == NO_LABEL:
            continue
        if not hashes:
            yield location, image_index.get_index(Path(location).name, Path(location).parent, location), name
        elif (image_hash := hash_image(image)) in indices_by_hash:
            yield from ((location, index, name) for index in indices_by_hash[image_hash])
        else:
            raise CowaError(f"{location} is not an exact copy of any target image")


class _ImageIndex:
    """Looks up an image by its identifier, by a path that resolves to it, or by the end of its path."""

    def __init__(self, images: Sequence[object], class_index: ClassIndex) -> None:
        self.class_index = class_index
        self.index_by_identifier = {
            image: index for index, image in enumerate(images) if isinstance(image, str)
        }
        self.images = [Path(os.path.abspath(_normalize_path(str(image)))) for image in images]  # noqa: PTH100
        self._resolve_directory = cache(os.path.realpath)
        self._get_suffix_lookup = cache(self._build_suffix_lookup)
        self._indices_by_real_path: dict[tuple[str, str], list[int]] = {}
        for index, image in enumerate(self.images):
            for name in {image.name, image.stem}:  # Kaggle's tables omit the suffix.
                key = self._resolve_directory(image.parent), name
                self._indices_by_real_path.setdefault(key, []).append(index)

    def _build_suffix_lookup(self, part_count: int) -> dict[tuple[str, ...], list[int]]:
        lookup: dict[tuple[str, ...], list[int]] = {}
        for index, image in enumerate(self.images):
            for name in {image.name, image.stem}:
                lookup.setdefault((*image.parts[-part_count:-1], name), []).append(index)
        return lookup

    @cached_property
    def _domain_depth(self) -> int:
        """The depth of the innermost directory that contains all images and identifies their domain."""
        directory = Path(os.path.commonpath({image.parent for image in self.images}))
        while directory.name and (
            normalize_name(directory.name) in ("images", "data")
            or parse_split_name(directory.name)
            or directory.name in self.class_index
        ):
            directory = directory.parent
        return len(directory.parts)

    @cached_property
    def _depths(self) -> set[int]:
        return {len(image.parts) for image in self.images}

    def _find_matches(self, path: Path, table_directory: Path) -> list[int]:
        directories = {self._resolve_directory(root / path.parent) for root in (Path(), table_directory)}
        matches = [
            index for key in directories for index in self._indices_by_real_path.get((key, path.name), ())
        ]
        if not matches and len(path.parts) <= max(self._depths):
            matches = self._get_suffix_lookup(len(path.parts)).get(path.parts, [])
        # A path from another machine must match from the domain's directory onward.
        return matches or [
            index
            for depth in self._depths
            for part_count in [depth - self._domain_depth + 1]
            for index in self._get_suffix_lookup(part_count).get(path.parts[-part_count:], ())
            if len(self.images[index].parts) == depth
        ]

    def get_index(self, text: str, table_directory: Path, location: str) -> int:
        if text in self.index_by_identifier:
            return self.index_by_identifier[text]
        for path in list_upload_names(text) or [text]:
            matches = sorted(self._find_matches(Path(_normalize_path(path)), table_directory))
            if len(matches) > 1:
                options = " or ".join(str(self.images[index]) for index in matches[:2])
                raise CowaError(f"{location}: {text!r} may be {options}")
            if matches:
                return matches[0]
        raise CowaError(f"{location}: {text[:200]!r} matches no target image")


def _normalize_path(path: str) -> str:
    return normalize_unicode(path).replace("\\", "/")
