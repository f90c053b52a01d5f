"""TLlib's datasets: their directory layouts and standard class splits."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from cowa_plugin import host
from cowa_plugin.data.dataset import Dataset
from cowa_plugin.data.directories import find_subdirectory, read_directory
from cowa_plugin.data.domain import Domain
from cowa_plugin.data.names import ClassIndex
from cowa_plugin.data.parsers.image_lists import infer_class_directories, parse_image_list, read_standard_list
from cowa_plugin.data.parsers.text import LIST_SUFFIXES
from cowa_plugin.errors import CowaError
from cowa_plugin.host.image_list import create_image_list


def _load_tllib_classes(dataset: str) -> list[str]:
    return list(getattr(host.load("vision.datasets"), dataset).CLASSES)


class StandardDataset(Dataset):
    """Takes its class names from the TLlib dataset of the same name. It never downloads data."""

    directories: ClassVar[Mapping[str, str]]
    """The directory name of each domain."""
    list_suffix: ClassVar[str] = ""
    first_label: ClassVar[int | None] = 0
    needs_lists: ClassVar[bool] = False
    list_directories: ClassVar[Sequence[str]] = ("image_list",)

    def describe_layout(self) -> str:
        root = self._root or "DIR"
        directories = ",".join(self.directories.values())
        list_path = f"{root}/image_list/<domain>{self.list_suffix}.txt"
        return f"expected {root}/{{{directories}}}/[images/]<class>/<image>, " + (
            f"with {list_path} and its test list" if self.needs_lists else f"with or without {list_path}"
        )

    def domains(self) -> Sequence[str]:
        return list(self.directories)

    def get_domain_aliases(self) -> Mapping[str, str]:
        return {directory: domain for domain, directory in self.directories.items()}

    def get_class_names(self) -> list[str]:
        return _load_tllib_classes(type(self).__name__)

    def list_source_classes(self, source: Domain) -> Sequence[str]:
        present = source.list_classes()
        return [name for name in self.get_class_names() if name in present]

    def list_all_classes(self, domain: str) -> Sequence[str]:
        return self.get_class_names() if self._find_list_file(domain, self.list_suffix) else ()

    def infer_class_order(self, domains: Sequence[str]) -> Sequence[str] | None:
        """Use the order of the source's list, else the other lists' common order, else TLlib's."""
        if self.first_label is None:
            return None
        orders = [
            self._read_class_order(domain) if domain in self.directories else None for domain in domains
        ]
        known = {order for order in orders[:1] if order is not None} or set(orders) - {None}
        if not known:
            return self.get_class_names()
        return known.pop() if len(known) == 1 else None

    def _read_class_order(self, domain: str) -> tuple[str, ...] | None:
        """Return `None` if no list defines an order, and `()` if it skips a label and differs from TLlib."""
        names = self.get_class_names()
        file = self._find_list_file(domain, self.list_suffix)
        class_index = ClassIndex(names)
        directories = infer_class_directories(parse_image_list(file), names) if file else None
        if not directories or not any(directory in class_index for directory in directories.values()):
            return None
        first = 0 if 0 in directories else 1
        if sorted(directories) == list(range(first, first + len(directories))):
            return tuple(directories[label] for label in sorted(directories))
        indices = (
            class_index.get_index(directory, file, "class directory") for directory in directories.values()
        )
        offsets = {label - index for label, index in zip(directories, indices, strict=True)}
        return tuple(names) if offsets in ({0}, {1}) else ()

    def has_domain(self, domain: str) -> bool:
        return find_subdirectory(self.root, self.directories[domain]) is not None

    def image_list(self, domain: str, list_suffix: str | None = None, **options: Any) -> Any:
        """Read a domain as a TLlib dataset, without TLlib's download step.

        Args:
            domain: A name from `domains()`.
            list_suffix: The suffix of the list file's name, such as `"_test"`, if not the default.
            **options: Arguments of `ImageList`, such as `transform`.

        Returns:
            A TLlib `ImageList`.

        Raises:
            CowaError: If the images or the list file are missing or invalid.
        """
        data = self.read(domain, list_suffix)
        samples = zip(data.images, data.labels, strict=True)
        return create_image_list(self.root, self.get_class_names(), samples, **options)

    def _find_list_file(self, domain: str, list_suffix: str) -> Path | None:
        name = f"{self.directories[domain]}{list_suffix}"
        directories = [self.root / name for name in self.list_directories]
        candidates = (directory / f"{name}{suffix}" for suffix in LIST_SUFFIXES for directory in directories)
        return next(filter(Path.is_file, candidates), None)

    def read(self, domain: str, list_suffix: str | None = None) -> Domain:
        name = self.directories[domain]
        suffix = self.list_suffix if list_suffix is None else list_suffix
        if file := self._find_list_file(domain, suffix):
            return Domain.from_samples(
                read_standard_list(file, self.root, self.get_class_names(), self.first_label)
            )
        directory = find_subdirectory(self.root, name)
        if directory is None or self.needs_lists:
            missing = self.root / "image_list" / f"{name}{suffix}.txt" if directory else self.root / name
            raise CowaError(f"{missing} is missing, and nothing is downloaded; {self.describe_layout()}")
        return read_directory(directory, self.get_class_names())


class Office31(StandardDataset):
    """31 office objects from Amazon, a DSLR and a webcam (Saenko et al., 2010).

    Args:
        root: The directory that contains `amazon`, `dslr` and `webcam`.
    """

    directories: ClassVar = {"A": "amazon", "D": "dslr", "W": "webcam"}

    def get_shared_classes(self, setting: str) -> Sequence[str]:
        return _load_tllib_classes("OfficeCaltech") if setting == "pda" else self.get_class_names()[:20]

    def get_open_partial_split(self) -> tuple[Sequence[str], Sequence[str]]:
        shared = self.get_shared_classes("pda")
        return shared, [name for name in self.get_class_names() if name not in shared][:10]


class OfficeHome(StandardDataset):
    """65 everyday objects in art, clip art, product shots and photos (Venkateswara et al., 2017)."""

    directories: ClassVar = {"Ar": "Art", "Cl": "Clipart", "Pr": "Product", "Rw": "Real_World"}
    first_label = None

    def get_shared_classes(self, setting: str) -> Sequence[str]:
        return sorted(self.get_class_names(), key=str.casefold)[:25]

    def get_open_partial_split(self) -> tuple[Sequence[str], Sequence[str]]:
        names = self.get_shared_classes("pda")
        return names[:10], names[10:15]


class VisDA2017(StandardDataset):
    """12 classes, from rendered models to photos (Peng et al., 2017)."""

    directories: ClassVar = {"Synthetic": "train", "Real": "validation"}
    backbone = "resnet101.tv_in1k"
    metric = "class_accuracy"

    def get_default_backbone(self, setting: str) -> str:
        """TLlib's partial and open examples, and GLC's scripts, use ResNet-50."""
        return self.backbone if setting == "uda" else StandardDataset.backbone

    def get_domain_aliases(self) -> Mapping[str, str]:
        return {**super().get_domain_aliases(), "T": "Synthetic", "V": "Real"}

    def list_domain_pairs(self) -> Sequence[tuple[str, str]]:
        return [("Synthetic", "Real")]

    def get_shared_classes(self, setting: str) -> Sequence[str]:
        return (
            self.get_class_names()[:6]
            if setting == "pda"
            else ["bicycle", "bus", "car", "motorcycle", "train", "truck"]
        )

    def get_open_partial_split(self) -> tuple[Sequence[str], Sequence[str]]:
        return self.get_class_names()[:6], self.get_class_names()[6:9]


class OfficeCaltech(StandardDataset):
    """The 10 classes that Office-31 shares with Caltech-256."""

    directories: ClassVar = {"A": "amazon", "D": "dslr", "W": "webcam", "C": "caltech"}


class DomainNet(StandardDataset):
    """345 classes in six styles, adapted on the train lists and evaluated on the test lists."""

    directories: ClassVar = {
        name[0]: name for name in ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
    }
    list_suffix = "_train"
    list_directories = ("image_list", ".")  # Its authors publish the lists next to the domain directories.
    needs_lists = True
    backbone = "resnet101.tv_in1k"

    def read_test(self, domain: str) -> Domain:
        return self.read(domain, "_test")


class DomainNet126(StandardDataset):
    """126 of DomainNet's classes in four styles (Saito et al., 2019), with AdaContrast's seven tasks."""

    directories: ClassVar = {name[0]: name for name in ("clipart", "painting", "real", "sketch")}
    list_suffix = "_list"
    list_directories = DomainNet.list_directories
    needs_lists = True

    def describe_layout(self) -> str:
        root = self._root or "DIR"
        directories = ",".join(self.directories.values())
        return (
            f"expected {root}/{{{directories}}}/<class>/<image>, with {root}/[image_list/]<domain>_list.txt"
        )

    def list_domain_pairs(self) -> Sequence[tuple[str, str]]:
        return [(task[0], task[1]) for task in ("rc", "rp", "pc", "cs", "sp", "rs", "pr")]

    def get_class_names(self) -> list[str]:
        return list(self._listed_classes)

    @cached_property
    def _listed_classes(self) -> list[str]:
        """The classes that occur in the list files. TLlib defines only the full set of 345."""
        all_names = _load_tllib_classes("DomainNet")
        indices: set[int] = set()
        class_index = ClassIndex(all_names)
        for file in filter(
            None, (self._find_list_file(domain, self.list_suffix) for domain in self.directories)
        ):
            names = {
                entry.label if isinstance(entry.label, str) else entry.parent_name
                for entry in parse_image_list(file)
            }
            indices |= {class_index.get_index(name, file, "class directory") for name in names}
            if len(indices) > 126:
                raise CowaError(f"{file}: the lists have {len(indices)} classes, but DomainNet126 has 126")
        return [all_names[index] for index in sorted(indices)]


class PACS(StandardDataset):
    """7 classes in paintings, cartoons, photos and sketches."""

    directories: ClassVar = {"A": "art_painting", "C": "cartoon", "P": "photo", "S": "sketch"}
    list_suffix = "_all"
    first_label = 1
    needs_tllib = True


class ImageNetShift(StandardDataset):
    """Takes its domains from the TLlib class's `image_list`. Its class names are WordNet IDs."""

    default_target: ClassVar[str]
    list_directories = ("image_list", ".")  # TLlib reads the lists of ImageNet-R's styles from the root.
    needs_tllib = True

    @cached_property
    def directories(self) -> Mapping[str, str]:  # type: ignore[override]
        list_paths = getattr(host.load("vision.datasets"), type(self).__name__).image_list
        return {domain: Path(path).stem for domain, path in list_paths.items()}

    def describe_layout(self) -> str:
        root, target = self._root or "DIR", self.directories[self.default_target]
        return (
            f"expected {root}/image_list/{{imagenet-train,{target}}}.txt and the images that they list; "
            f"{root}/{target}/<class>/<image> needs no list"
        )

    def has_domain(self, domain: str) -> bool:
        return bool(self._find_list_file(domain, "")) or super().has_domain(domain)

    def list_domain_pairs(self) -> Sequence[tuple[str, str]]:
        return [("IN", self.default_target)]


class ImageNetR(ImageNetShift):
    """200 ImageNet classes, from photos to renditions such as paintings and toys."""

    default_target = "INR"


class ImageNetSketch(ImageNetShift):
    """The 1,000 ImageNet classes, from photos to sketches."""

    default_target = "sketch"

    def get_class_names(self) -> list[str]:
        """TLlib takes English names from ImageNet's `meta.bin`, but two classes are both called crane."""
        from timm.data import ImageNetInfo

        return list(ImageNetInfo("imagenet-1k").label_names())


STANDARD_DATASETS = (
    *(Office31, OfficeHome, VisDA2017, OfficeCaltech, DomainNet, DomainNet126, PACS),
    *(ImageNetR, ImageNetSketch),
)
