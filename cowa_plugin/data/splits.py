"""Distinguish train, validation and test directories from class directories."""

import re
from collections import Counter
from collections.abc import Mapping

_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "crossval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def parse_split_name(name: str) -> str | None:
    """Return `train`, `validation` or `test` for a `name` such as `seg_test` or `TrainingSet2`."""
    words = map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name))
    return next((_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD), None)


def has_split_layout(descendants: Mapping[str, set[str]]) -> bool:
    """Return whether the keys of `descendants`, sibling directories with their subdirectories, are splits.

    They are, under any names, if at least half of them share subdirectories. Subdirectories that are
    splits themselves are ignored, so `cat/train` and `dog/train` keep `cat` and `dog` as classes.
    """
    ignored = ("images", *_SPLIT_BY_WORD)
    children = {
        parent: {name.casefold() for name in names if name != parent and name.casefold() not in ignored}
        for parent, names in descendants.items()
    }
    counts = Counter(name for names in children.values() for name in names)
    shared = {name for name, count in counts.items() if count > 1}
    if len(shared) > 1 and 2 * sum(bool(names & shared) for names in children.values()) >= len(children):
        return True
    # An unlabeled test split often has no subdirectories, so fall back to the directory names.
    splits = [parent for parent in children if parse_split_name(parent)]
    has_nested_classes = 2 * len(splits) >= len(children) and any(len(children[name]) > 1 for name in splits)
    return len(set(map(parse_split_name, splits))) > 1 and (
        len(splits) == len(children) or has_nested_classes
    )
