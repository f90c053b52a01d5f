"""Analyze source and target features after a run: `--analyse` and `--save-features`.

The analysis loads source images, so it receives a copy of the trained model and never the method.
`adapted_model` is `None` for a run that trains nothing.
"""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cowa_plugin.bench.tasks import Task
from cowa_plugin.data.subset import Subset
from cowa_plugin.engine.device import use_device
from cowa_plugin.engine.options import RunOptions
from cowa_plugin.engine.source_model import SourceModel
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.records.analysis import Analysis, TsneEmbedding
from cowa_plugin.records.predictions import FEATURES_FILENAME, format_image_paths, write_outputs
from cowa_plugin.scoring import UNLABELED
from cowa_plugin.scoring.domains import compute_a_distance, compute_tsne
from cowa_plugin.scoring.pca import subsample_indices

MAX_SAMPLES_PER_DOMAIN = 500


def write_analysis(
    directory: Path,
    source_model: SourceModel,
    adapted_model: Classifier | None,
    task: Task,
    options: RunOptions,
) -> None:
    """Write the t-SNE embeddings and A-distances of both models into `directory`."""
    subsets = _subsample_domains(task)
    labels = [
        torch.full_like(subset.indices, UNLABELED) if subset.labels is None else subset.labels
        for subset in subsets
    ]
    before = _embed_with_source_model(source_model, task, options)
    after = _embed_domains(adapted_model, task, options) if adapted_model else before
    source_count = len(subsets[0].indices) if task.source else 0
    Analysis(source_count, torch.cat(labels).tolist(), before, after).write(directory)


def write_features(
    directory: Path,
    source_model: SourceModel,
    adapted_model: Classifier | None,
    task: Task,
    options: RunOptions,
) -> None:
    """Write both models' features of the test and source images into `directory`."""
    subsets_by_prefix = {"": task.test}
    arrays: dict[str, object] = {}
    if task.source:
        subsets_by_prefix["source_"] = task.source
        arrays["source_paths"] = np.array(format_image_paths(task.source.images))
    subsets = list(subsets_by_prefix.values())
    original_features = _extract_features(source_model.get_model(), subsets, options)
    features = _extract_features(adapted_model, subsets, options) if adapted_model else original_features
    for index, prefix in enumerate(subsets_by_prefix):
        arrays[f"{prefix}features"] = features[index]
        arrays[f"{prefix}original_features"] = original_features[index]
        arrays[f"{prefix}truth"] = subsets[index].labels
    write_outputs(directory / FEATURES_FILENAME, task.test.images, task.classes, **arrays)


def _subsample_domains(task: Task) -> list[Subset]:
    # Images are sorted by content hash, so evenly spaced indices are a random sample.
    subsets = filter(None, (task.source, task.test))
    return [
        subset.select_samples(subsample_indices(len(subset.indices), MAX_SAMPLES_PER_DOMAIN))
        for subset in subsets
    ]


@lru_cache(maxsize=1)  # Runs with the same arguments are consecutive.
def _embed_with_source_model(source_model: SourceModel, task: Task, options: RunOptions) -> TsneEmbedding:
    return _embed_domains(source_model.get_model(), task, options)


def _embed_domains(model: Classifier, task: Task, options: RunOptions) -> TsneEmbedding:
    features = _extract_features(model, _subsample_domains(task), options)
    distance = compute_a_distance(features[0], features[1]) if task.source else None
    return TsneEmbedding(distance, compute_tsne(torch.cat(features)).round(2).tolist())


def _extract_features(model: Classifier, subsets: list[Subset], options: RunOptions) -> list[Tensor]:
    """Return the input features of the model's head for each of `subsets`."""
    pipeline = options.create_pipeline(model.backbone)
    network = pipeline.build_training_model(model)
    with use_device(options.device):
        return [network.compute_outputs(pipeline.load_inputs(subset))[0].float().cpu() for subset in subsets]
