"""Normalize and match class and domain names."""

import unicodedata
from collections.abc import Callable, Sequence

from cowa_plugin.errors import CowaError, create_choice_error


def normalize_name(name: str) -> str:
    """Return a comparison key for `name` that ignores case, spaces, `_` and `-`."""
    folded = casefold_name(name)
    # Signs and separators are significant next to digits: -1 is not 1, and 1-10 is not 11-0.
    if any(character.isdigit() for character in folded):
        return folded.replace(" ", "_")
    return "".join(character for character in folded if character not in " _-")


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC form. macOS stores file names decomposed."""
    return unicodedata.normalize("NFC", name)


def casefold_name(name: str) -> str:
    return normalize_unicode(name).casefold()


def normalize_class_name(name: str) -> str:
    """Apply `normalize_name`, but keep a trailing `-`, as in the grade `A-`, and drop a trailing period."""
    name = unicodedata.normalize("NFKC", name).removesuffix(".")
    return normalize_name(name) + ("-" if name.endswith("-") else "")


def is_unlabeled_name(name: str) -> bool:
    """Return whether `name` marks unlabeled images, like CVAT's `no_label` and FiftyOne's `_unlabeled`."""
    return normalize_name(name) in ("nolabel", "unlabeled", "unlabelled")


class ClassIndex:
    """Looks up a name in `classes`. The strictest match has priority, so `a` and `A` can be two classes."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self._lookups: dict[Callable[[str], str], dict[str, list[int]]] = {}
        for normalize in (normalize_unicode, casefold_name, normalize_class_name):
            lookup = self._lookups[normalize] = {}
            for index, name in enumerate(classes):
                lookup.setdefault(normalize(name), []).append(index)

    def _find_matches(self, name: str) -> list[int]:
        for normalize, lookup in self._lookups.items():
            if matches := lookup.get(normalize(name)):
                return matches
        return []

    def __contains__(self, name: str) -> bool:
        return bool(self._find_matches(name))

    def get_index(self, name: str, location: object, category: str = "class") -> int:
        """Return the index of `name`, or raise a `CowaError` at `location` if it is unknown or ambiguous."""
        matches = self._find_matches(name)
        if not matches:
            raise CowaError(f"{location}: {create_choice_error(category, name, self.classes)}")
        if len(matches) > 1:
            options = " or ".join(f"{self.classes[index]!r} (output {index})" for index in matches)
            raise CowaError(f"{location}: {name!r} could mean the class {options}; use distinct class names")
        return matches[0]

    def get_canonical_name(self, name: str, location: object, category: str = "class") -> str:
        return self.classes[self.get_index(name, location, category)]
