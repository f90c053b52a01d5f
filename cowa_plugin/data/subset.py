"""Subsets of a domain, with labels as a model's class indices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from cowa_plugin.data.domain import Domain
from cowa_plugin.data.names import ClassIndex
from cowa_plugin.errors import CowaError
from cowa_plugin.fingerprints import compute_hash
from cowa_plugin.scoring import UNKNOWN


@dataclass(frozen=True, eq=False)
class Target:
    """The images to adapt to: `indices` into a `domain` whose labels have been removed."""

    domain: Domain
    indices: Tensor


@dataclass(frozen=True, eq=False)
class Subset:
    """`indices` into `domain`. `labels` has class indices or `UNKNOWN`, and is `None` if it is unlabeled."""

    domain: Domain
    indices: Tensor
    labels: Tensor | None

    @classmethod
    def from_domain(cls, domain: Domain, classes: Sequence[str] = ()) -> Subset:
        """Select all of `domain`. Labels that are not in `classes` become `UNKNOWN`."""
        indices = torch.arange(len(domain.images))
        if not domain.has_labels_in(classes):
            return cls(domain, indices, None)
        class_index = ClassIndex(classes)
        label_by_name = {
            name: class_index.get_index(name, "the labels") if name in class_index else UNKNOWN
            for name in domain.list_classes()
        }
        return cls(domain, indices, torch.tensor([label_by_name[name] for name in domain.labels]))

    def select_samples(self, selection: Tensor) -> Subset:
        """Return the samples at `selection`, which is a Boolean mask or indices into this subset."""
        return Subset(
            self.domain, self.indices[selection], None if self.labels is None else self.labels[selection]
        )

    def drop_labels(self) -> Target:
        domain = self.domain.select_samples(range(len(self.domain.images)), keep_labels=False)
        return Target(domain, self.indices)

    @property
    def images(self) -> list[object]:
        return [self.domain.images[index] for index in self.indices.tolist()]

    @property
    def true_labels(self) -> Tensor:
        """`labels`, for callers that require them. Raises a `CowaError` if there are none."""
        if self.labels is None:
            raise CowaError(f"labels are required, but {self.domain.images[0]} has none")
        return self.labels

    @cached_property
    def fingerprint(self) -> str:
        labels = None if self.labels is None else self.labels.tolist()
        return compute_hash(self.domain.fingerprint, self.indices.tolist(), labels)
