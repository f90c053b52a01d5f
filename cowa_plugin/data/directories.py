"""Find domains and images in directory trees."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from cowa_plugin import limits
from cowa_plugin.data.domain import NO_LABEL, Domain
from cowa_plugin.data.formats import is_ignored_file, is_image
from cowa_plugin.data.names import ClassIndex, normalize_name
from cowa_plugin.errors import CowaError


def list_subdirectories(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.is_dir() and not is_ignored_file(path.name))


def group_subdirectories(root: Path) -> dict[str, list[Path]]:
    """Return the subdirectories of `root` by normalized name."""
    groups: dict[str, list[Path]] = {}
    for path in list_subdirectories(root):
        groups.setdefault(normalize_name(path.name), []).append(path)
    return groups


def find_subdirectory(
    root: Path, name: str, get_groups: Callable[[Path], dict[str, list[Path]]] = group_subdirectories
) -> Path | None:
    """Return the subdirectory of `root` that matches `name`, ignoring case and separators."""
    matches = get_groups(root).get(normalize_name(name), [])
    if len({path.resolve() for path in matches}) > 1:
        raise CowaError(f"{' and '.join(map(str, matches))} both match the domain {name!r}; keep one")
    return matches[0] if matches else None


def iter_images(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the images under `directory`. Symlinks are followed unless they point to `ancestors`."""
    real_path = directory.resolve()
    if real_path in ancestors:
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            path = directory / entry.name
            is_directory = path.is_dir() if entry.is_symlink() else entry.is_dir()
            if is_directory:
                if not is_ignored_file(entry.name):
                    yield from iter_images(path, ancestors | {real_path})
            elif is_image(path):
                yield path


def get_parent_names(directory: Path, images: Sequence[Path]) -> list[tuple[str, ...]]:
    """Return the path components between `directory` and each image, without a common `images` prefix."""
    depth = len(directory.parts)
    parent_names = [image.parts[depth:-1] for image in images]
    if all(names and normalize_name(names[0]) == "images" for names in set(parent_names)):
        return [names[1:] for names in parent_names]
    return parent_names


def read_directory(directory: Path, classes: Sequence[str] = ()) -> Domain:
    """Read all images, labeled by their location in `directory/[images/]<class>/`.

    If one class directory matches `classes`, all must match, and labels take the names in `classes`.
    """
    images = list(islice(iter_images(directory), limits.MAX_IMAGE_COUNT + 1))
    limits.check_limit(len(images), limits.MAX_IMAGE_COUNT, directory, "images")
    if not images:
        raise CowaError(f"{directory} has no images")
    labels = (names[0] if names else NO_LABEL for names in get_parent_names(directory, images))
    domain = Domain.from_samples(zip(images, labels, strict=True))
    if not domain.has_labels_in(classes):
        return replace(domain, folder=directory)
    class_index = ClassIndex(classes)
    canonical_names = {
        name: class_index.get_canonical_name(name, directory, "class directory")
        for name in domain.list_classes()
    }
    return Domain(domain.images, tuple(canonical_names[name] for name in domain.labels))
