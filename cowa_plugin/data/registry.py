"""The dataset registry, and the two datasets that do not depend on TLlib."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from cowa_plugin import limits
from cowa_plugin.data import digits, standard
from cowa_plugin.data.dataset import Dataset
from cowa_plugin.data.directories import iter_images, list_subdirectories
from cowa_plugin.data.domain import Domain
from cowa_plugin.data.names import normalize_name
from cowa_plugin.data.parsers.image_lists import read_image_list
from cowa_plugin.data.parsers.label_files import find_label_files, list_text_files, read_labeled_directory
from cowa_plugin.data.tllib_classes import TllibDigits, create_dataset_class
from cowa_plugin.errors import CowaError
from cowa_plugin.registry import Registry

DATASETS: Registry[type[Any]] = Registry("dataset", "cowa_plugin.datasets")


def register_dataset(name: str) -> Callable[[type[Any]], type[Any]]:
    """Register a subclass of `Dataset`, or a TLlib dataset class with `CLASSES` and a `task` parameter.

    Args:
        name: The value of the `dataset` option that selects it.

    Returns:
        A class decorator.

    Raises:
        CowaError: From the decorator, if `name` is already registered.
    """
    return partial(DATASETS.add_item, name)


def load_dataset_class(name: str) -> type[Dataset]:
    """Return the dataset `name`, converted to a `Dataset` if it was registered as a TLlib class."""
    registered_class = DATASETS[name]
    if isinstance(registered_class, type):
        if issubclass(registered_class, Dataset):
            return registered_class
        if registered_class.__module__.startswith(("tllib.", "dalib.")):
            for dataset in standard.STANDARD_DATASETS:  # They have the standard class splits.
                if dataset.__name__ == registered_class.__name__:
                    return dataset
    return create_dataset_class(name, registered_class)


@register_dataset("digits")
class Digits(Dataset):
    """Printed digits to handwritten digits. Built in."""

    backbone = "small-cnn"
    flip = False

    def domains(self) -> Sequence[str]:
        if self._root is not None:
            raise CowaError(
                f"digits is built in and takes no `root`, got {self._root}; set `dataset` for your data, "
                "or `dataset=host:digits` for TLlib's"
            )
        return ("printed", "handwritten")

    def list_domain_pairs(self) -> Sequence[tuple[str, str]]:
        return [("printed", "handwritten")]

    def read(self, domain: str) -> Domain:
        return digits.render_printed_digits() if domain == "printed" else digits.load_handwritten_digits()

    def get_shared_classes(self, setting: str) -> Sequence[str]:
        return list("01234" if setting == "pda" else "012345")


@register_dataset("folder")
class DirectoryDataset(Dataset):
    """Each subdirectory of the root is a domain, with class directories or a table of labels."""

    def _list_text_files(self) -> list[Path]:
        return list_text_files(self.root, self.root / "image_list")

    def domains(self) -> Sequence[str]:
        names = [path.name for path in list_subdirectories(self.root) if any(iter_images(path))]
        if set(map(normalize_name, names)) <= {"images"}:  # Only the list files define the domains.
            files = find_label_files(
                islice(iter_images(self.root), limits.MAX_IMAGE_COUNT), self._list_text_files()
            )
            return sorted({file.stem for file in files}) or names
        return names

    def read(self, domain: str) -> Domain:
        files = [
            file for file in self._list_text_files() if normalize_name(file.stem) == normalize_name(domain)
        ]
        if files and not (self.root / domain).is_dir():
            return read_image_list(files[0], [self.root])
        return read_labeled_directory(self.root / domain, files)


for _dataset in standard.STANDARD_DATASETS:
    DATASETS.add_item(_dataset.__name__, _dataset, replaceable=issubclass(_dataset, standard.ImageNetShift))
DATASETS.add_item("host:digits", TllibDigits)
