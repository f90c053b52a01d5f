"""Read the data that Python users pass to `Adapter`: arrays, datasets, loaders, iterables and directories."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from cowa_plugin import cache, limits
from cowa_plugin.data.arrays import memory_map_rows
from cowa_plugin.data.bit_depth import has_high_bit_depth
from cowa_plugin.data.decoding import convert_to_rgb
from cowa_plugin.data.directories import read_directory
from cowa_plugin.data.domain import NO_LABEL, Domain, ImageSource
from cowa_plugin.data.samples import TorchDatasetSource, check_sample_shape, get_model_input, to_float_tensor
from cowa_plugin.data.subset import Target
from cowa_plugin.errors import CowaError, summarize_exception

Data = torch_data.Dataset[Any] | Iterable[Any] | str | PathLike[str] | Target


@contextmanager
def open_data(
    data: Data, device: torch.device, accepts_images: bool
) -> Iterator[tuple[Target | TorchDatasetSource, Tensor]]:
    """Yield `data` for an input pipeline, and the indices that restore the user's sample order.

    Paths and PIL images require `accepts_images`, and can be read only until the context exits.
    """
    if isinstance(data, Target):
        yield data, torch.arange(len(data.indices))
        return
    dataset = _to_dataset(data)
    is_indexable = _is_indexable(dataset)
    items = (dataset[index] for index in range(len(dataset))) if is_indexable else iter(dataset)
    samples: Iterator[Any] = map(get_model_input, islice(items, limits.MAX_IMAGE_COUNT + 1))
    if (first_sample := next(samples, None)) is None:
        raise CowaError(f"the dataset must be non-empty, got a {type(data).__name__} with no samples")
    samples = chain([first_sample], samples)
    if not isinstance(first_sample, str | PathLike | Image.Image):
        source = TorchDatasetSource.from_dataset(dataset if is_indexable else _store_tensors(samples), device)
        yield source, torch.arange(len(source))
        return
    if not accepts_images:
        raise CowaError(
            "cannot read paths or PIL images, because the model has no image preprocessing; "
            "pass a dataset with its transform, or a model from load_model"
        )
    with TemporaryDirectory(dir=_create_cache_directory()) as directory:
        images = tuple(_store_image(sample, index, directory) for index, sample in enumerate(samples))
        limits.check_limit(len(images), limits.MAX_IMAGE_COUNT, "the dataset", "images")
        domain = Domain(images, (NO_LABEL,) * len(images))
        # In hash order, as in the commands, so that training does not depend on the order of the images.
        indices = sorted(range(len(images)), key=domain.hashes.__getitem__)
        target = Target(domain.select_samples(indices), torch.arange(len(images)))
        yield target, torch.tensor(indices).argsort()


def _to_dataset(data: Any) -> Any:
    """Return the samples of `data`, either indexable by position or iterable."""
    if isinstance(data, str | PathLike):
        if not Path(data).is_dir():
            raise CowaError(f"{data} is not a directory; pass image files as a list of paths")
        return sorted(read_directory(Path(data)).images, key=str)
    if isinstance(data, torch_data.DataLoader):
        return _unwrap_loader(data)
    if isinstance(data, Mapping) or not (_is_indexable(data) or isinstance(data, Iterable)):
        raise CowaError(
            f"the data must be an array, a dataset or an iterable of samples, got {type(data).__name__}; "
            "from a dictionary of splits, select one"
        )
    return data.to_numpy() if hasattr(data, "iloc") else data  # pandas indexes by label, not by position.


def _is_indexable(dataset: object) -> bool:
    is_stream = isinstance(dataset, torch_data.IterableDataset)
    return hasattr(dataset, "__getitem__") and isinstance(dataset, Sized) and not is_stream


def _unwrap_loader(loader: torch_data.DataLoader[Any]) -> Any:
    """Return each sample of `loader` once, regardless of `shuffle`, `drop_last` and `batch_size`."""
    if type(loader).__iter__ is not torch_data.DataLoader.__iter__:
        raise CowaError(
            f"{type(loader).__name__} overrides DataLoader.__iter__, which may change the samples; "
            "pass a dataset that yields the model's inputs"
        )
    if loader.batch_sampler is None:
        raise CowaError("a DataLoader with batch_size=None may yield samples or batches; set batch_size")
    collate = None if loader.collate_fn is torch_data.default_collate else loader.collate_fn
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return (_collate_sample(item, collate) for item in loader.dataset) if collate else loader.dataset
    dataset = _CollatedDataset(loader.dataset, collate) if collate else loader.dataset
    return torch_data.Subset(dataset, _list_sampled_indices(loader))


def _list_sampled_indices(loader: torch_data.DataLoader[Any]) -> Sequence[int]:
    """Return the dataset indices that `loader` draws from, in an order that is the same on every call."""
    batches: Any = loader.batch_sampler
    sampler: Any = batches.sampler if type(batches) is torch_data.BatchSampler else batches
    if type(sampler) is torch_data.RandomSampler:
        return range(len(sampler.data_source))
    if type(sampler) is torch_data.WeightedRandomSampler:
        return sampler.weights.nonzero()[:, 0].tolist()
    if type(sampler) is torch_data.SubsetRandomSampler:
        return list(map(int, sampler.indices))
    passes = (chain.from_iterable(sampler) if sampler is batches else sampler for _ in range(2))
    first_pass, second_pass = (list(map(int, islice(draws, limits.MAX_IMAGE_COUNT + 1))) for draws in passes)
    if first_pass != second_pass or len(first_pass) > limits.MAX_IMAGE_COUNT:
        raise CowaError(
            f"the DataLoader's {type(sampler).__name__} has no fixed, finite order, so results cannot be "
            "matched to samples; pass the dataset, or a DataLoader without that sampler"
        )
    return first_pass


@dataclass(frozen=True)
class _CollatedDataset(torch_data.Dataset[Any]):
    dataset: torch_data.Dataset[Any]
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, index: int) -> Any:
        return _collate_sample(self.dataset[index], self.collate)


def _collate_sample(item: object, collate: Callable[[list[Any]], Any]) -> Any:
    """Collate a batch of one, in which `collate` cannot reorder or mix samples, and return the input."""
    batch = get_model_input(collate([item]))
    if not (isinstance(batch, Tensor | np.ndarray | list | tuple) and len(batch) == 1):
        actual = f"{len(batch)} inputs" if isinstance(batch, Sized) else type(batch).__name__
        raise CowaError(f"collate_fn must return one input for a batch of one sample, got {actual}")
    return batch[0]


def _create_cache_directory() -> Path:
    """Return the parent of temporary files. The system's temporary directory may be in RAM."""
    cache.get_directory().mkdir(parents=True, exist_ok=True)
    return cache.get_directory()


def _store_tensors(samples: Iterable[Any]) -> np.ndarray:
    """Write `samples` to a temporary file, and memory-map it, because training needs random access."""
    shape, sample_count = None, 0
    with TemporaryFile(dir=_create_cache_directory()) as file:
        for tensor in map(to_float_tensor, samples):
            shape = shape or tensor.shape
            check_sample_shape(tensor, shape)
            file.write(tensor.cpu().numpy().tobytes())
            sample_count += 1
        limits.check_limit(sample_count, limits.MAX_IMAGE_COUNT, "the iterable", "samples")
        return memory_map_rows(file, sample_count).reshape(sample_count, *shape or ())


def _store_image(sample: object, index: int, directory: str) -> ImageSource:
    """Return the path of `sample`. A PIL image goes to `directory`, since a dataset may exceed memory."""
    if isinstance(sample, str | PathLike) and Path(sample).is_file():
        return Path(sample)
    if not isinstance(sample, Image.Image):
        actual = sample if isinstance(sample, str | PathLike) else type(sample).__name__
        raise CowaError(f"sample {index} must be a PIL image or the path of an existing file, got {actual}")
    if has_high_bit_depth(sample):  # Its conversion depends on the intensity range of all images.
        return sample
    try:
        image = convert_to_rgb(sample)
        image.load()
    except (OSError, SyntaxError, ValueError) as error:
        raise CowaError(f"sample {index} cannot be decoded: {summarize_exception(error)}") from error
    path = Path(directory, f"{index}.bmp")
    image.save(path)
    return path
