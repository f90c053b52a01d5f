"""The images of one domain, with their class names."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from PIL import Image

from cowa_plugin import limits
from cowa_plugin.data.names import ClassIndex, normalize_name
from cowa_plugin.errors import CowaError
from cowa_plugin.files import hash_file
from cowa_plugin.fingerprints import compute_hash

NO_LABEL = ""

ImageSource = Path | Image.Image


def check_classes(classes: Sequence[str], location: object) -> None:
    """Raise a `CowaError` that names `location` if there are too few or too many `classes`."""
    limits.check_limit(len(classes), limits.MAX_CLASS_COUNT, location, "classes")
    if len(classes) < 2:
        raise CowaError(f"a classifier needs at least two classes, but {location} has {len(classes)}")


@dataclass(frozen=True, eq=False)
class Domain:
    """The images of one domain and their labels.

    Args:
        images: Image paths or PIL images.
        labels: The class name of each image, or `""` if it is unlabeled.
        folder: The directory whose subdirectory names are `labels`, if they may not be class names.
        numbered: Whether `labels` are integers from an image list, which may be class indices.
    """

    images: tuple[ImageSource, ...]
    labels: tuple[str, ...]
    folder: Path | None = None
    numbered: bool = False

    @classmethod
    def from_samples(cls, samples: Iterable[tuple[Path, str]]) -> Domain:
        """Sort `samples` by class and file name, so that image lists and directories give the same order."""
        ordered = sorted(samples, key=lambda sample: (normalize_name(sample[1]), sample[0].name, sample[0]))
        return cls(tuple(path for path, _ in ordered), tuple(label for _, label in ordered))

    @cached_property
    def hashes(self) -> tuple[str, ...]:
        """The content hash of each image."""
        return tuple(map(hash_image, self.images))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the images' content and order, independent of paths, timestamps and labels."""
        return compute_hash(self.hashes)

    def select_samples(self, indices: Sequence[int], keep_labels: bool = True) -> Domain:
        labels = tuple(self.labels[index] if keep_labels else NO_LABEL for index in indices)
        domain = replace(self, images=tuple(self.images[index] for index in indices), labels=labels)
        vars(domain)["hashes"] = tuple(self.hashes[index] for index in indices)  # Avoid rereading the files.
        return domain

    def replace_labels(self, labels: tuple[str, ...]) -> Domain:
        if labels == self.labels:
            return self
        domain = Domain(self.images, labels)
        vars(domain)["hashes"] = self.hashes
        return domain

    def sort_by_content(self) -> Domain:
        """Return a copy in hash order, so that training does not depend on the directory layout."""
        return self.select_samples(sorted(range(len(self.images)), key=self.hashes.__getitem__))

    def list_classes(self) -> list[str]:
        """Return the sorted distinct labels. Every image must be labeled."""
        if NO_LABEL in self.labels:
            raise CowaError(
                f"{self.images[self.labels.index(NO_LABEL)]} is in no class directory and has no label; "
                "a source must be fully labeled, and a target fully labeled or unlabeled"
            )
        return sorted(set(self.labels), key=lambda name: (normalize_name(name), name))

    def has_labels_in(self, classes: Iterable[str]) -> bool:
        """Return whether any label matches `classes`. If none does, the directory names are not labels."""
        class_index = ClassIndex(list(classes))
        return any(name in class_index for name in set(self.labels) - {NO_LABEL})


def hash_image(image: ImageSource) -> str:
    if isinstance(image, Path):
        try:
            return hash_file(image)
        except OSError as error:  # Decoding reports it later, together with the other corrupt images.
            return compute_hash(error.errno, str(image))
    header = f"{image.mode}{image.size}{image.getpalette()}"
    return hashlib.sha256(header.encode() + image.tobytes()).hexdigest()
