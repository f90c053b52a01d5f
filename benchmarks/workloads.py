"""The Python API workloads of `speed.py`. Each prints one CSV row (label, seconds) per timed call."""

import csv
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import plain
import torch
from speed import CLASS_COUNT
from torch import Tensor, nn

from cowa_plugin import Adapter, adapt, jmds, load_model, save_model


@contextmanager
def measure_time(label: str) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    csv.writer(sys.stdout).writerow([label, time.perf_counter() - start_time])


def _make_outputs(device: str, sample_count: int, class_count: int) -> tuple[Tensor, Tensor]:
    features, head = _make_clusters(device, sample_count, class_count)
    return features, head(features).detach()


def _make_clusters(device: str, sample_count: int, class_count: int) -> tuple[Tensor, nn.Linear]:
    """Return embeddings and a head whose mean confidence on them is about 0.7, as on a shifted domain."""
    centroids = torch.randn(class_count, 256)
    features = centroids[torch.randint(class_count, (sample_count,))] + 2 * torch.randn(sample_count, 256)
    head = nn.Linear(256, class_count, bias=False)
    head.weight.data = centroids * (np.log(class_count) + 1) / 256
    return features.to(device), head.to(device)


def measure_jmds(device: str, sample_count: int, class_count: int) -> None:
    outputs = _make_outputs(device, sample_count, class_count)
    with measure_time("`jmds()`"):
        jmds(*outputs)[1].cpu()


def measure_plain_jmds(device: str, sample_count: int, class_count: int) -> None:
    outputs = _make_outputs(device, sample_count, class_count)
    with measure_time("Plain JMDS"):
        plain.compute_jmds(*outputs)[1].cpu()


def measure_embedding_adapter(device: str, sample_count: int) -> None:
    features, head = _make_clusters("cpu", sample_count, 100)
    adapter = Adapter(device=device)
    Adapter(device=device, epochs=1).fit(head, features[:256]).unfamiliar_groups()  # Triggers lazy imports.
    with measure_time("`Adapter.fit`"):
        adapter.fit(head, features)
    for name in ("predict", "predict_proba", "outputs"):
        with measure_time(f"`Adapter.{name}`"):
            getattr(adapter, name)(features)
    for name in ("questions", "unfamiliar_groups", "export"):
        with measure_time(f"`Adapter.{name}`"):
            getattr(adapter, name)()


def measure_serialization(directory: str) -> None:
    with measure_time("`load_model()`, with timm's import if it needs it"):
        model, class_names = load_model(directory)
    with measure_time("`save_model()`"):
        save_model(model, class_names, f"{directory}-again")


def measure_frozen_adaptation(device: str, directory: str) -> None:
    model = plain.create_resnet(CLASS_COUNT, device)
    images = plain.IndexedImageDataset(directory)
    with measure_time("`adapt()` on a `Dataset`"):
        adapt(model, images, device=device)


def measure_fine_tuning(device: str, directory: str) -> None:
    model = plain.create_resnet(CLASS_COUNT, device)
    images = plain.IndexedImageDataset(directory)
    with measure_time('`adapt(preset="paper")`, with the default allocator'):
        adapt(model, images, "cowa-jmds", preset="paper", epochs=1, device=device)


def measure_plain_epoch(device: str, directory: str) -> None:
    model = plain.create_resnet(CLASS_COUNT, device)
    with measure_time("Plain"):
        plain.adapt_one_epoch(model, directory)


def measure_plain_prediction(device: str, directory: str) -> None:
    model = plain.create_dinov2(CLASS_COUNT, device)
    with measure_time("Plain prediction at 224 pixels, without its imports"):
        plain.compute_outputs(model, directory)[1].cpu()


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](*(int(argument) if argument.isdigit() else argument for argument in sys.argv[2:]))
