"""Batch sources: the unlabeled inputs of a method, served as views of samples by index.

Images and cached features have the same interface, so a method runs unchanged on either.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cowa_plugin.data.augment import apply_strong_augmentation
from cowa_plugin.data.views import Preprocessing, apply_random_crop, apply_zoomed_crop

FEATURE_DROPOUT = 0.2
BLOCK_SIZE = 1024


@dataclass(frozen=True, eq=False)
class BatchSource(ABC):
    """The samples `array[indices]`, batched on `device`. Index arguments range over `len(self)`."""

    array: np.ndarray
    indices: np.ndarray
    device: torch.device

    def __len__(self) -> int:
        return len(self.indices)

    def select_samples(self, indices: Tensor) -> Self:
        return replace(self, indices=self.indices[indices.numpy()])

    def _read_batch(self, indices: Tensor) -> Tensor:
        array_indices = self.indices[indices.numpy()]
        if self.device.type == "cpu":
            return torch.from_numpy(self.array[array_indices])
        # A copy from pinned memory does not synchronize with the GPU.
        shape = (len(array_indices), *self.array.shape[1:])
        pinned = torch.empty(shape, dtype=getattr(torch, self.array.dtype.name), pin_memory=True)
        np.take(self.array, array_indices, axis=0, out=pinned.numpy(), mode="clip")
        return pinned.to(self.device, non_blocking=True)

    def iter_blocks(self) -> Iterator[Self]:
        """Yield all samples in order, in blocks that the layers after the backbone process at once."""
        return map(self.select_samples, torch.arange(len(self)).split(BLOCK_SIZE))

    def iter_test_batches(self) -> Iterator[Tensor]:
        """Yield the test view of all samples, in order."""
        return map(self.test_view, torch.arange(len(self)).split(self.get_test_batch_size()))

    @abstractmethod
    def get_test_batch_size(self) -> int:
        """Return the batch size at which inference is fastest."""

    @abstractmethod
    def test_view(self, indices: Tensor) -> Tensor:
        """Apply the deterministic test transform.

        Args:
            indices: Sample indices, on the CPU.

        Returns:
            A batch on `device`.
        """

    @abstractmethod
    def train_view(self, indices: Tensor) -> Tensor:
        """Apply the random training transform.

        Args:
            indices: Sample indices, on the CPU.

        Returns:
            A batch on `device`.
        """

    @abstractmethod
    def second_view(self, view: Tensor) -> Tensor:
        """Apply the training transform a second time.

        Args:
            view: A batch from `train_view`.

        Returns:
            A batch of the same shape.
        """

    def strong_view(self, indices: Tensor) -> Tensor:
        """Apply strong augmentation, or `second_view` if the samples are not raw pixels.

        Args:
            indices: Sample indices, on the CPU.

        Returns:
            A batch on `device`.
        """
        return self.second_view(self.train_view(indices))


def choose_inference_batch_size(pixel_count: int, device: torch.device) -> int:
    """Return the fastest batch size for images of `pixel_count` pixels. On a CPU, it fits the cache."""
    pixels_per_batch = 3 * 2**18 if device.type == "cpu" else 2**23
    return max(1, pixels_per_batch // max(1, pixel_count))


@cache
def _get_mean_and_std(preprocessing: Preprocessing, device: torch.device) -> Tensor:
    return 255 * torch.tensor([preprocessing.mean, preprocessing.std], device=device)


@dataclass(frozen=True, eq=False)
class ImageBatchSource(BatchSource):
    """Decoded images. Views are crops in channels-last memory format."""

    preprocessing: Preprocessing
    flip: bool

    def get_test_batch_size(self) -> int:
        return choose_inference_batch_size(self.preprocessing.crop**2, self.device)

    def test_view(self, indices: Tensor) -> Tensor:
        start = self.preprocessing.get_crop_offset(self.preprocessing.resize)
        center = slice(start, start + self.preprocessing.crop)
        return self._normalize_pixels(self._read_batch(indices)[:, center, center])

    def train_view(self, indices: Tensor) -> Tensor:
        crop = self.preprocessing.training_crop
        return self._normalize_pixels(apply_random_crop(self._read_batch(indices), crop, crop, self.flip))

    def second_view(self, view: Tensor) -> Tensor:
        return apply_zoomed_crop(view, [self.preprocessing.resize] * 2, self.flip)

    def strong_view(self, indices: Tensor) -> Tensor:
        images = self._read_batch(indices).permute(0, 3, 1, 2).contiguous() / 255
        images = apply_strong_augmentation(images, self.preprocessing.training_crop, self.flip)
        return self._normalize_pixels(images.mul_(255).permute(0, 2, 3, 1).contiguous())

    def _normalize_pixels(self, pixels: Tensor) -> Tensor:
        mean, std = _get_mean_and_std(self.preprocessing, self.device)
        return pixels.float().sub_(mean).div_(std).permute(0, 3, 1, 2)


@dataclass(frozen=True, eq=False)
class FeatureBatchSource(BatchSource):
    """A frozen backbone's features of the test view. Dropout replaces the random crop."""

    def get_test_batch_size(self) -> int:
        return BLOCK_SIZE

    def test_view(self, indices: Tensor) -> Tensor:
        return self._read_batch(indices)

    def train_view(self, indices: Tensor) -> Tensor:
        return self.second_view(self._read_batch(indices))

    def second_view(self, view: Tensor) -> Tensor:
        return functional.dropout(view, FEATURE_DROPOUT)


@dataclass(frozen=True, eq=False)
class ActivationBatchSource(FeatureBatchSource):
    """Feature maps of the test view, from a backbone's early stages."""

    def get_test_batch_size(self) -> int:
        return 64  # One feature map can take a megabyte.


@dataclass(frozen=True, eq=False)
class LabeledBatchSource:
    """Source data: the only type that passes ground-truth labels to a method."""

    inputs: BatchSource
    labels: Tensor
    num_classes: int
