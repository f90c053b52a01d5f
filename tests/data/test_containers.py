"""Tests of the data formats that `Adapter` accepts."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import has_equal_weights, make_clusters, make_linear_head
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

from cowa_plugin import Adapter, CowaError, limits, load_model

FEATURES, _, LABELS = make_clusters((10, 10, 10), 3, noise=0.3)
DATASET = TensorDataset(FEATURES, LABELS)
COLUMNS = {"id": list(map(str, range(30))), "label": LABELS.tolist(), "vector": FEATURES.tolist()}


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(DATASET)

    def __len__(self):
        return len(DATASET)


class ScalingLoader(DataLoader):
    def __iter__(self):
        return (2 * batch for batch, _ in super().__iter__())


class ShuffledSampler(data.SequentialSampler):
    def __iter__(self):
        return iter(torch.randperm(30).tolist())


def collate_reversed_and_doubled(items):
    inputs, labels = data.default_collate(items[::-1])
    return {"labels": labels, "pixel_values": 2 * inputs}


CONTAINERS = {
    "shuffled loader": lambda: DataLoader(DATASET, 8, shuffle=True, drop_last=True),
    "ordered loader": lambda: DataLoader(DATASET, 8, drop_last=True),
    "weighted loader": lambda: DataLoader(DATASET, 8, sampler=data.WeightedRandomSampler(LABELS + 1, 9)),
    "custom collate": lambda: DataLoader(
        TensorDataset(FEATURES / 2, LABELS), 8, shuffle=True, collate_fn=collate_reversed_and_doubled
    ),
    "iterable dataset": Stream,
    "iterable loader": lambda: DataLoader(Stream(), 8, drop_last=True),
    "generator": lambda: (row.numpy() for row in FEATURES),
    "nested lists": FEATURES.tolist,
    "data frame": lambda: pd.DataFrame(FEATURES.numpy(), index=range(29, -1, -1)),
    "hugging face": lambda: datasets.Dataset.from_dict(COLUMNS),
    "hugging face stream": lambda: datasets.Dataset.from_dict(COLUMNS).to_iterable_dataset(),
    "hugging face loader": lambda: DataLoader(datasets.Dataset.from_dict(COLUMNS).with_format("torch"), 8),
}


def fit_adapter(target):
    return Adapter(device="cpu", epochs=1).fit(make_linear_head(3), target, labels={4: 2})


@pytest.fixture(scope="module")
def adapter():
    return fit_adapter(FEATURES)


@pytest.mark.parametrize("name", CONTAINERS)
def test_container_gives_same_result_as_tensor(adapter, name):
    assert torch.equal(fit_adapter(CONTAINERS[name]()).after_.logits, adapter.after_.logits)
    assert torch.equal(adapter.outputs(CONTAINERS[name]()).logits, adapter.after_.logits)


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": data.SubsetRandomSampler([25, 3, 14])},
        {"sampler": [25, 3, 14], "batch_size": 2, "drop_last": True},
        {"batch_sampler": [[25], [3, 14]]},
    ],
)
def test_loader_yields_only_samples_of_its_sampler(adapter, options):
    assert np.array_equal(
        adapter.transform(DataLoader(DATASET, **options)), adapter.transform(FEATURES[[25, 3, 14]])
    )


@pytest.mark.parametrize(
    ("create_data", "expected_message"),
    [
        (lambda: DataLoader(DATASET, 8, sampler=ShuffledSampler(DATASET)), "ShuffledSampler has no fixed"),
        (lambda: DataLoader(DATASET, batch_size=None), "batch_size=None"),
        (lambda: DataLoader(DATASET, 8, collate_fn=lambda items: torch.ones(0, 32)), "got 0 inputs"),
        (lambda: ScalingLoader(DATASET), "ScalingLoader overrides"),
        (lambda: iter([]), "non-empty"),
        (lambda: iter([torch.ones(32), torch.ones(31)]), r"one shape, got \(32,\) and \(31,\)"),
        (lambda: iter(lambda: torch.ones(32), None), "the iterable has"),
        (lambda: datasets.DatasetDict(train=datasets.Dataset.from_dict(COLUMNS)), "got DatasetDict"),
        (lambda: datasets.Dataset.from_dict(COLUMNS | {"other": COLUMNS["vector"]}), "got 2 among"),
        (lambda: [Image.new("RGB", (8, 8))], "no image preprocessing"),
        (lambda: "missing", "missing is not a directory"),
    ],
)
def test_ambiguous_or_invalid_data_raises(adapter, monkeypatch, create_data, expected_message):
    monkeypatch.setattr(limits, "MAX_IMAGE_COUNT", 100)
    with pytest.raises(CowaError, match=expected_message):
        adapter.predict(create_data())


def test_paths_and_images_match_directory_in_their_own_order(model_directory, dataset_root, empty_cache):
    model, _ = load_model(model_directory)
    expected = Adapter(epochs=1).fit(model, dataset_root / "night", labels={0: 3})
    paths = sorted(map(str, (dataset_root / "night").glob("*/*")), reverse=True)
    adapter = Adapter(epochs=1).fit(model, paths, labels={len(paths) - 1: 3})
    assert has_equal_weights(adapter.model_, expected.model_)
    assert torch.equal(adapter.after_.labels, expected.after_.labels.flip(0))
    table = datasets.Dataset.from_dict({"file_name": paths, "image": paths})
    for images in (
        np.array(paths),
        pd.Series(paths, index=range(len(paths))[::-1]),
        [Image.open(path) for path in paths],
        table.cast_column("image", datasets.Image()),
    ):
        assert torch.allclose(adapter.outputs(images).logits, expected.after_.logits.flip(0), atol=1e-4)
    assert not list(empty_cache.rglob("*.bmp"))
    with pytest.raises(CowaError, match=r"sample 1 must be .* got missing\.png"):
        adapter.predict([paths[0], "missing.png"])


def test_pil_image_is_decoded_like_its_file(model_directory, dataset_root, tmp_path):
    adapter = Adapter("source-only").fit(load_model(model_directory)[0], dataset_root / "night")
    image = Image.open(dataset_root / "night/ant/0.png")
    exif = image.getexif()
    exif[0x0112] = 6  # The orientation tag.
    image.save(tmp_path / "rotated.png", exif=exif)
    Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 257).save(tmp_path / "16-bit.png")
    image.convert("P").save(tmp_path / "palette.png", transparency=0)
    paths = sorted(tmp_path.glob("*.png"))
    assert adapter.transform(map(Image.open, paths)) == pytest.approx(adapter.transform(paths), abs=1e-4)
    paths[2].write_bytes(paths[2].read_bytes()[:300])
    with pytest.raises(CowaError, match="sample 2 cannot be decoded"):
        adapter.predict(map(Image.open, paths))
