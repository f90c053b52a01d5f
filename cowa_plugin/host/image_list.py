"""TLlib's `ImageList`, built from samples that this package has parsed."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from cowa_plugin.host.loader import load


def create_image_list(
    root: Path, classes: Sequence[str], samples: Iterable[tuple[object, str]], **options: Any
) -> Any:
    """Wrap (image, class name) pairs. The result has `samples` in TLlib and dalib; -1 is unlabeled."""
    class_to_index = {name: index for index, name in enumerate(classes)}

    class PreparsedImageList(load("vision.datasets").ImageList):  # type: ignore[misc]
        def parse_data_file(self, file_name: str) -> list[tuple[str, int]]:
            self.samples = [(str(image), class_to_index.get(name, -1)) for image, name in samples]
            return self.samples

    dataset = PreparsedImageList(str(root), list(classes), "", **options)
    dataset.class_to_idx = class_to_index  # dalib fills it with the characters of the names.
    return dataset
