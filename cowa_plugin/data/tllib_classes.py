"""Datasets whose domains, classes and samples come from a TLlib dataset class."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from cowa_plugin import host
from cowa_plugin.data.dataset import Dataset
from cowa_plugin.data.domain import Domain
from cowa_plugin.errors import CowaError, summarize_exception


class TllibDataset(Dataset):
    """Reads each domain by constructing `tllib_class`, without its download step."""

    tllib_class: ClassVar[Any]

    def describe_layout(self) -> str:
        return f"expected the layout of {self.tllib_class.__name__}"

    def domains(self) -> Sequence[str]:
        # `ImageList.domains` is abstract in TLlib and absent in dalib.
        list_domains = getattr(self.tllib_class, "domains", None)
        if list_domains and list_domains.__qualname__ != "ImageList.domains":
            return list(list_domains())
        return list(self.tllib_class.image_list)

    def get_constructor(self, domain: str) -> tuple[Any, dict[str, str]]:
        """Return the TLlib class of `domain`, and the arguments that select that domain."""
        return self.tllib_class, {"root": str(self.root), "task": domain}

    def has_domain(self, domain: str) -> bool:
        try:
            return bool(self.read(domain))
        except CowaError:
            return False

    def read(self, domain: str, **options: str) -> Domain:
        tllib_class, arguments = self.get_constructor(domain)
        download = {"download": False} if "download" in inspect.signature(tllib_class).parameters else {}
        # With a non-empty `download_list`, TLlib's classes raise a TypeError for `download=False`.
        offline_class = type(tllib_class.__name__, (tllib_class,), {"download_list": []})
        location = f"{tllib_class.__name__}, domain {domain}"
        try:
            dataset = offline_class(**arguments, **download, **options)
        except (OSError, IndexError, ValueError) as error:
            raise CowaError(
                f"{location} cannot be read, and nothing is downloaded: {summarize_exception(error)}"
            ) from error
        samples = []
        for path, label in dataset.samples if hasattr(dataset, "samples") else dataset.data:  # dalib: `data`.
            index = dataset.target_transform(label) if dataset.target_transform else label
            if not 0 <= index < len(dataset.classes):
                raise CowaError(
                    f"{location}: {path} has the label {index}, outside 0 to {len(dataset.classes) - 1}"
                )
            samples.append((Path(path), dataset.classes[index]))
        if not samples:
            raise CowaError(f"{location} has no images")
        return Domain.from_samples(samples)

    def read_test(self, domain: str) -> Domain | None:
        """Read `split="test"` if the class defaults to `split="train"`, as DomainNet and MNIST do."""
        split = inspect.signature(self.get_constructor(domain)[0]).parameters.get("split")
        return self.read(domain, split="test") if split and split.default == "train" else None

    def list_all_classes(self, domain: str) -> Sequence[str]:
        return list(self.get_constructor(domain)[0].CLASSES)

    def infer_class_order(self, domains: Sequence[str]) -> Sequence[str]:
        return self.list_all_classes(domains[-1])


class TllibDigits(TllibDataset):
    """TLlib's Digits: MNIST, USPS and SVHN, evaluated on the test lists."""

    backbone = "host:dtn"
    flip = False
    needs_tllib = True

    def describe_layout(self) -> str:
        return f"expected {self._root or 'DIR'}/{{MNIST,USPS,SVHN}}/, each with TLlib's image_list/"

    def domains(self) -> Sequence[str]:
        module = host.load("vision.datasets.digits")
        classes = inspect.getmembers(module, inspect.isclass)
        return [name for name, member in classes if module.ImageList in member.__bases__]

    def get_domain_aliases(self) -> Mapping[str, str]:
        return {f"{domain}RGB": domain for domain in self.domains()}

    def list_domain_pairs(self) -> Sequence[tuple[str, str]]:
        return [("MNIST", "USPS"), ("USPS", "MNIST"), ("SVHN", "MNIST")]

    def get_constructor(self, domain: str) -> tuple[Any, dict[str, str]]:
        directory = self.root / domain
        if not directory.is_dir() and (self.root / f"{domain}RGB").is_dir():  # TLlib uses the class name.
            directory = self.root / f"{domain}RGB"
        return getattr(host.load("vision.datasets"), domain), {"root": str(directory)}


def create_dataset_class(name: str, tllib_class: Any) -> type[Dataset]:
    """Return a `Dataset` for `tllib_class`, which is registered as `name`."""
    if not (
        hasattr(tllib_class, "CLASSES") and {"root", "task"} <= set(inspect.signature(tllib_class).parameters)
    ):
        raise CowaError(
            f"the dataset {name} must extend cowa_plugin.data.dataset.Dataset, or be a TLlib class with "
            f"CLASSES and the constructor parameters root and task, got {tllib_class!r}"
        )
    attributes = {"tllib_class": tllib_class, "__doc__": tllib_class.__doc__}
    return type(tllib_class.__name__, (TllibDataset,), attributes)
