"""Resolve the paths in an image list or table, without matching a different file of the same name."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from cowa_plugin.data.directories import find_subdirectory, group_subdirectories, list_subdirectories
from cowa_plugin.data.formats import has_image_suffix
from cowa_plugin.data.names import ClassIndex, normalize_name, normalize_unicode
from cowa_plugin.data.splits import parse_split_name
from cowa_plugin.errors import CowaError

_STOP_WORDS = re.compile(r"images?|imgs?|labels?|metadata|annotations?|data|list|[\W_]")
_UPLOAD_PATTERN = re.compile(r"(?:https?://[^/]+)?/data/upload/\d+/([0-9a-f]{8}-(.+))")


class Entry(NamedTuple):
    """One image of a list or table."""

    location: str
    """The file and line, for error messages."""
    path: str
    label: int | str | None
    """A class index or a class name."""

    @property
    def parts(self) -> list[str]:
        return [part for part in self.path.replace("\\", "/").split("/") if part]

    @property
    def parent_name(self) -> str:
        parts = self.parts
        return parts[-2] if len(parts) > 1 else ""


def list_upload_names(path: str) -> list[str]:
    """Return the stored and the original file name if `path` is a Label Studio upload URL, else `[]`."""
    match = _UPLOAD_PATTERN.fullmatch(path)
    return list(map(unquote, match.groups())) if match else []


class PathResolver:
    """Resolves each path as written, or else by its longest suffix that exists under a root directory."""

    def __init__(self, entries: Sequence[Entry], classes: Sequence[str] = ()) -> None:
        self.entries = entries
        parent_names = {entry.parent_name for entry in entries}
        self._has_class_directories = len(parent_names) > 1 or parent_names.pop() in ClassIndex(classes)
        self._group_subdirectories = cache(group_subdirectories)
        self._group_images = cache(_group_images_by_name)
        self._get_candidates = cache(self._find_candidate_directories)

    def resolve_paths(self, root: Path) -> list[Path]:
        return [self._resolve_entry(entry, root) for entry in self.entries]

    def choose_root(self, file: Path, roots: Sequence[Path] = ()) -> Path:
        """Return the unique root directory that contains the first image of the list `file`.

        `roots` defaults to the directory of `file`, its parent and the working directory. The fallback is
        a subdirectory of `roots[0]` that is named after `file`, such as `train_images` for `train.csv`.
        """
        entry = self.entries[0]
        roots = roots or [file.parent, Path(os.path.normpath(file.parent / "..")), Path()]
        exact_roots = [root for root in roots if _is_file(root / entry.path)]
        for candidates in (exact_roots, roots, _find_directories_named_after(file, roots[0])):
            root_by_image: dict[Path, Path] = {}
            for root in candidates:
                with suppress(CowaError):
                    root_by_image.setdefault(Path(os.path.realpath(self._resolve_entry(entry, root))), root)
            if len(root_by_image) > 1:
                matches = " or ".join(map(str, root_by_image))
                raise CowaError(f"{entry.location}: {entry.path!r} may be {matches}; specify `root`")
            if root_by_image:
                return root_by_image.popitem()[1]
        return roots[0]

    def _resolve_entry(self, entry: Entry, root: Path) -> Path:
        for path in list_upload_names(entry.path) or [entry.path]:
            if _is_file(image := root / path):
                return image
        *parts, name = entry.parts or [""]
        quoted_path = repr(entry.path[:200])
        try:
            for directory, omitted in self._get_candidates(root, tuple(parts), entry.path.startswith("/")):
                if match := self._find_file(directory, name, entry.location):
                    if omitted:
                        raise CowaError(
                            f"{entry.location}: there is no file {quoted_path}. {match} may be a different "
                            f"image, since its path lacks {omitted!r}; if it is the same, correct the paths"
                        )
                    return match
        except OSError as error:
            raise CowaError(f"{entry.location}: {quoted_path} cannot be read: {error.strerror}") from None
        raise CowaError(f"{entry.location}: there is no file {quoted_path}, and no match under {root}")

    def _find_candidate_directories(
        self, root: Path, parts: tuple[str, ...], is_absolute: bool
    ) -> list[tuple[Path, str]]:
        """Return (directory, omitted domain or "") candidates under `root` for the components `parts`."""
        candidates = [] if is_absolute else [(root.joinpath(*parts), "")]
        for index, name in enumerate(parts):
            is_root = normalize_name(name) in {
                normalize_name(path.name) for path in _iter_absolute_paths(root)
            }
            base = find_subdirectory(root, name, self._group_subdirectories) or (root if is_root else None)
            if base:
                suffix = parts[index + 1 :]
                omitted = [
                    self._find_omitted_domain(parts, path) for path in _iter_absolute_paths(base, suffix)
                ]
                candidates.append((base.joinpath(*suffix), omitted[0] if all(omitted) else ""))
        return [(path, omitted) for path, omitted in candidates if os.path.isdir(path)]  # noqa: PTH112

    def _find_omitted_domain(self, parts: Sequence[str], directory: Path) -> str:
        """Return the domain directory in `parts` that `directory` lacks, or an empty string.

        Domains share the names of classes, splits, `images` directories and often files. The common suffix
        of `parts` and `directory` must therefore include another component, which identifies the domain.
        """
        for level, (name, path) in enumerate(zip(parts[::-1], [directory, *directory.parents], strict=False)):
            if normalize_name(name) != normalize_name(path.name):
                return "" if name in (".", "..") else name
            is_class = level == 0 and self._has_class_directories
            if not (is_class or normalize_name(name) == "images" or _is_domain_split(path)):
                break
        return ""

    def _find_file(self, directory: Path, name: str, location: str) -> Path | None:
        if _is_file(directory / name):
            return directory / name
        names = self._group_images(directory).get(normalize_unicode(name), [])
        if len(names) > 1:
            raise CowaError(f"{location}: {name!r} may be {' or '.join(sorted(names))} in {directory}")
        return directory / names[0] if names else None


def _is_file(path: Path) -> bool:
    """Accept a dangling symlink too, so that it is reported or skipped as a corrupt image."""
    return os.path.isfile(path) or (os.path.islink(path) and not os.path.exists(path))  # noqa: PTH110, PTH113, PTH114


def _iter_absolute_paths(directory: Path, suffix: Collection[str] = ()) -> Iterator[Path]:
    """Yield `directory/suffix` with and without the symlinks in `directory` resolved."""
    for to_absolute in (os.path.realpath, os.path.abspath):
        yield Path(to_absolute(directory), *suffix)


def _is_domain_split(directory: Path) -> bool:
    """Detect `photo/train` next to `sketch/train`. A lone `train` can be a domain, as in VisDA."""
    if not parse_split_name(directory.name):
        return False
    siblings = (path for path in list_subdirectories(directory.parent.parent) if path != directory.parent)
    return any(os.path.isdir(path / directory.name) for path in siblings)  # noqa: PTH112


def _group_images_by_name(directory: Path) -> dict[str, list[str]]:
    """Index the image file names by name and by stem, since Kaggle's tables omit the suffix."""
    names: dict[str, list[str]] = {}
    for name in filter(has_image_suffix, os.listdir(directory)):  # noqa: PTH208
        for key in (name, name.rpartition(".")[0]):
            names.setdefault(normalize_unicode(key), []).append(name)
    return names


def _find_directories_named_after(file: Path, root: Path) -> Iterator[Path]:
    """Match names without stop words. `images` matches any `file`, and `train` matches `labels.csv`."""
    expected = ("", _STOP_WORDS.sub("", file.stem.casefold()) or "train")
    return (
        path for path in list_subdirectories(root) if _STOP_WORDS.sub("", path.name.casefold()) in expected
    )
