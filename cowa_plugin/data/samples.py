"""A batch source for a user's torch `Dataset`, tensor or array."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from cowa_plugin.data.formats import has_image_suffix
from cowa_plugin.data.inputs import FEATURE_DROPOUT, BatchSource, choose_inference_batch_size
from cowa_plugin.data.views import apply_zoomed_crop
from cowa_plugin.errors import CowaError

MAX_BATCH_SIZE = 256
_INPUT_KEYS = ("pixel_values", "image", "img")  # Hugging Face's conventions, preprocessed inputs first.


@dataclass(frozen=True, eq=False)
class TorchDatasetSource(BatchSource):
    """`array` is the dataset, and its transform produces both the test view and the training view."""

    shape: torch.Size

    @classmethod
    def from_dataset(
        cls, dataset: Any, device: torch.device, indices: np.ndarray | None = None
    ) -> TorchDatasetSource:
        """Wrap the samples of `dataset` at `indices`, by default all."""
        indices = np.arange(len(dataset)) if indices is None else indices
        return cls(dataset, indices, device, to_float_tensor(get_model_input(dataset[0])).shape)

    def _read_batch(self, indices: Tensor) -> Tensor:
        array_indices = self.indices[indices.numpy()]
        if isinstance(self.array, Tensor):
            device_indices = _copy_to_device(torch.from_numpy(array_indices), self.array.device)
            return _copy_to_device(to_float_tensor(self.array[device_indices]), self.device)
        if isinstance(self.array, np.ndarray) and self.array.dtype != object:
            return _copy_to_device(to_float_tensor(self.array[array_indices]), self.device)
        samples = [to_float_tensor(get_model_input(self.array[index])) for index in array_indices.tolist()]
        for sample in samples:
            check_sample_shape(sample, self.shape)
        return _copy_to_device(torch.stack(samples), self.device)

    def get_test_batch_size(self) -> int:
        return min(MAX_BATCH_SIZE, choose_inference_batch_size(self.shape.numel() // 3, self.device))

    def test_view(self, indices: Tensor) -> Tensor:
        return self._read_batch(indices)

    def train_view(self, indices: Tensor) -> Tensor:
        return self._read_batch(indices)

    def second_view(self, view: Tensor) -> Tensor:
        if view.ndim != 4:
            return functional.dropout(view, FEATURE_DROPOUT)
        return apply_zoomed_crop(view, [size * 8 // 7 for size in view.shape[2:]], flip=False)


def _copy_to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy to a GPU asynchronously, through pinned memory. A copy from a GPU must synchronize."""
    if values.is_cpu and device.type == "cuda":
        values = values.pin_memory()
    return values.to(device, non_blocking=values.is_cpu)


def get_model_input(item: Any) -> Any:
    """Return the input in a dataset's `item`: the first element of a tuple, or one column of a row."""
    if isinstance(item, tuple | list) and item and not isinstance(item[0], float):
        item = item[0]
    if not isinstance(item, Mapping):
        return item
    keys = [key for key in _INPUT_KEYS if key in item][:1] or [key for key in item if _is_input(item[key])]
    if len(keys) != 1:
        raise CowaError(
            f"a sample must have exactly one column of images or float arrays, got {len(keys)} among "
            f"{list(item)}; keep only the model's input, for example with select_columns"
        )
    value = item[keys[0]]
    return np.asarray(value) if isinstance(value, list) and _is_input(value) else value


def _is_input(value: object) -> bool:
    """Return whether `value` is an image, its path or a float array, rather than a label or an identifier."""
    match value:
        case str():
            return has_image_suffix(value)
        case Tensor() | np.ndarray():
            return value.ndim > 0 and "float" in str(value.dtype)
        case [first, *_]:
            return isinstance(first, float) or (isinstance(first, list) and _is_input(first))
    return isinstance(value, Image.Image)


def to_float_tensor(sample: Any) -> Tensor:
    if isinstance(sample, np.ndarray | list) and _is_input(sample):
        sample = torch.tensor(sample)
    if isinstance(sample, Tensor) and sample.is_floating_point():
        return sample.detach().float()
    sample_type = getattr(sample, "dtype", type(sample).__name__)
    raise CowaError(
        f"the dataset must yield float tensors, but yields {sample_type}; add the model's transform"
    )


def check_sample_shape(sample: Tensor, shape: torch.Size) -> None:
    if sample.shape != shape:
        raise CowaError(
            f"samples must have one shape, got {tuple(shape)} and {tuple(sample.shape)}; resize them"
        )
