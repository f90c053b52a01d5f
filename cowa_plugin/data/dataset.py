"""The base class of benchmark datasets."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import permutations
from pathlib import Path
from typing import ClassVar

from cowa_plugin.config import Recipe
from cowa_plugin.data.domain import Domain
from cowa_plugin.errors import CowaError


class Dataset(ABC):
    """Named domains of labeled images. A subclass defines `domains` and `read`.

    Args:
        root: The dataset's directory, if it has one.

    Raises:
        CowaError: On access to `self.root`, if `root` is not a directory.
    """

    backbone: ClassVar[str] = "resnet50.tv_in1k"
    flip: ClassVar[bool] = True
    """Whether a horizontal flip preserves the class."""
    metric: ClassVar[str] = "accuracy"
    """The results column that is conventional in the closed-set and partial-set settings."""
    recipe: ClassVar[Recipe] = {}
    """Hyperparameters for a dataset that has no entry in `methods/recipes.py`."""
    needs_tllib: ClassVar[bool] = False

    def __init__(self, root: Path | None = None) -> None:
        self._root = root

    @property
    def root(self) -> Path:
        if self._root is None:
            raise CowaError(f"this dataset requires `root=DIR`; {self.describe_layout()}")
        if not self._root.is_dir():
            raise CowaError(f"`root` {self._root} is not a directory; {self.describe_layout()}")
        return self._root

    def get_default_backbone(self, setting: str) -> str:
        """Return the backbone of the published results in `setting`."""
        return self.backbone

    def describe_layout(self) -> str:
        """Describe the expected contents of `root`, for error messages."""
        return "expected DIR/<domain>/<class>/<image>"

    @abstractmethod
    def domains(self) -> Sequence[str]:
        """List the domains.

        Returns:
            The domain names, as they appear in results.
        """

    def has_domain(self, domain: str) -> bool:
        """Return whether the files of `domain` are present."""
        return True

    def get_domain_aliases(self) -> Mapping[str, str]:
        """Return a mapping from alternative source and target names to domain names."""
        return {}

    def list_domain_pairs(self) -> Sequence[tuple[str, str]]:
        """Return the default (source, target) pairs."""
        return list(permutations(self.domains(), 2))

    @abstractmethod
    def read(self, domain: str) -> Domain:
        """Read the images to train or adapt on.

        Args:
            domain: A name from `domains()`.

        Returns:
            The images and their class names.
        """

    def read_test(self, domain: str) -> Domain | None:
        """Read the test split of `domain`, or return `None` to evaluate on the adaptation images."""
        return None

    def list_source_classes(self, source: Domain) -> Sequence[str]:
        """Return the classes of `source`, in the order of the model's outputs."""
        return source.list_classes()

    def list_all_classes(self, domain: str) -> Sequence[str]:
        """Return the dataset's classes in order, if `domain` may have no images of some."""
        return ()

    def infer_class_order(self, domains: Sequence[str]) -> Sequence[str] | None:
        """Return the class order of a checkpoint trained on one of `domains`, or `None` if ambiguous."""
        return None

    def get_shared_classes(self, setting: str) -> Sequence[str] | None:
        """Return the standard split: the target classes for `pda`, the known classes for `oda`."""
        return None

    def get_open_partial_split(self) -> tuple[Sequence[str], Sequence[str]] | None:
        """Return the standard `opda` split: the shared classes and the source-private classes."""
        return None
