"""Find the list or table that labels the images of a directory without class subdirectories."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from cowa_plugin.data.directories import read_directory
from cowa_plugin.data.domain import Domain
from cowa_plugin.data.formats import is_ignored_file
from cowa_plugin.data.labels import drop_unlabeled_images
from cowa_plugin.data.names import is_unlabeled_name
from cowa_plugin.data.parsers.exports import EXPORT_FILENAME_PATTERN, EXPORT_SUFFIXES
from cowa_plugin.data.parsers.image_lists import (
    has_mixed_directories,
    is_predictions_table,
    parse_image_list,
    read_image_list,
    split_line,
)
from cowa_plugin.data.parsers.text import LIST_SUFFIXES, TABLE_SUFFIXES
from cowa_plugin.errors import CowaError


def list_text_files(*directories: Path) -> list[Path]:
    """Return the files directly in `directories` that could be lists, tables or exports."""
    paths = (
        path for directory in dict.fromkeys(directories) if directory.is_dir() for path in directory.iterdir()
    )
    candidates = (
        path
        for path in paths
        if path.suffix.lower() in (*LIST_SUFFIXES, *EXPORT_SUFFIXES) and not is_ignored_file(path.name)
    )
    return sorted(path for path in candidates if path.is_file() and os.access(path, os.R_OK))


def find_label_files(images: Iterable[Path], files: Iterable[Path]) -> list[Path]:
    """Return the `files` that mention any of `images` in their first lines, or are named like exports.

    This package's prediction files are excluded, so that predictions are never used as ground truth.
    """
    names = {name for image in images for name in (image.name, image.stem)}
    matches = []
    for file in files:
        if file.suffix.lower() in EXPORT_SUFFIXES:
            matches += [file] if EXPORT_FILENAME_PATTERN.fullmatch(file.name) else []
            continue
        with file.open(encoding="utf-8-sig", errors="replace") as text:
            prefix = text.read(8192).lstrip()
        if file.suffix.lower() in TABLE_SUFFIXES:
            words = {word.strip() for word in re.split(r'[\n,;\t"/\\]', prefix)}
        else:
            words = set(re.split(r"[/\\]", split_line(prefix.partition("\n")[0].strip())[0]))
        if words & names and not is_predictions_table(prefix):
            matches.append(file)
    return matches


def read_labeled_directory(
    directory: Path, external_files: Sequence[Path] = (), classes: Sequence[str] = ()
) -> Domain:
    """Read `directory`, labeled by its class subdirectories or else by a list or table.

    `external_files` are lists named after the directory. They may omit images;
    a list in the directory may not. A subdirectory such as `no_label` is excluded, unless it is in `classes`.
    """
    domain = read_directory(directory)
    images = [image for image in domain.images if isinstance(image, Path)]
    is_flat = len(set(domain.labels)) == 1
    roots = [directory, images[0].parent] if is_flat else [directory]
    internal_files = find_label_files(images, list_text_files(*roots))
    files = _filter_labeled_files(external_files, is_flat) or _filter_labeled_files(internal_files, is_flat)
    if not files:
        unlabeled_names = {
            name for name in set(domain.labels) if is_unlabeled_name(name) and name not in classes
        }
        return drop_unlabeled_images(domain, unlabeled_names, directory)
    if len(files) > 1:
        raise CowaError(
            f"{' and '.join(map(str, files))} could each contain the labels of {directory}; keep one"
        )
    file = files[0]
    listed = read_image_list(file, [*roots, directory.parent])
    real_paths = {os.path.realpath(str(image)) for image in listed.images}
    is_complete_list = file in internal_files and file.suffix.lower() not in EXPORT_SUFFIXES
    if is_complete_list and (
        unlisted := [path for path in images if os.path.realpath(path) not in real_paths]
    ):
        raise CowaError(
            f"{file} has no label for {unlisted[0]}; to exclude it, pass that file as `images`, "
            f"or, for cowa run, save it as {directory.name}{file.suffix} next to the directory"
        )
    return listed


def _filter_labeled_files(files: Iterable[Path], is_flat: bool) -> list[Path]:
    """Keep the `files` with labels. Unless `is_flat`, they must show that subdirectories are not classes."""
    matches = []
    for file in files:
        try:
            entries = parse_image_list(file)
        except CowaError:
            if is_flat:
                raise
        else:
            if any(entry.label is not None for entry in entries) and (
                is_flat or has_mixed_directories(entries)
            ):
                matches.append(file)
    return matches
