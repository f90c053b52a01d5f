"""Summarize how adaptation changed the predictions. Ground truth is optional."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from cowa_plugin.commands.previews import encode_preview
from cowa_plugin.data.domain import Domain
from cowa_plugin.data.formats import suppress_size_warnings
from cowa_plugin.data.threads import map_in_threads
from cowa_plugin.data.views import Preprocessing
from cowa_plugin.models.classifier import Prediction
from cowa_plugin.records.adaptation import ImageGroup, ImagePreview, LabelChange
from cowa_plugin.records.predictions import get_label_names
from cowa_plugin.scoring import UNKNOWN, UNLABELED
from cowa_plugin.scoring.metrics import compute_percentage

LOW_CONFIDENCE_COUNT = 40
THUMBNAIL_SIZE = 128
MAX_GALLERY_COUNT = 12
GALLERY_SIZE = 8


def summarize_predictions(
    domain: Domain,
    classes: Sequence[str],
    before: Prediction,
    after: Prediction,
    true_labels: Tensor,
    outlier_clusters: Sequence[Sequence[int]],
    preprocessing: Preprocessing,
) -> dict[str, Any]:
    """Return fields for `Adaptation`. `outlier_clusters` has lists of sample indices, largest first."""
    names_after = get_label_names(after.labels.tolist(), classes)
    counts_before, counts_after = _count_classes(before, classes), _count_classes(after, classes)

    def build_gallery(indices: Sequence[int]) -> list[ImagePreview]:
        return [
            ImagePreview(
                path=str(domain.images[index]),
                label=names_after[index],
                confidence=after.confidence[index].item(),
                thumbnail=thumbnail,
            )
            for index, thumbnail in zip(
                indices, encode_thumbnails(domain, indices, preprocessing), strict=True
            )
        ]

    changes = _group_changed_indices(classes, before, after)
    return {
        "count": len(domain.images),
        "changed": sum(len(indices) for _, indices in changes),
        # Images are sorted by content hash, so a prefix is an unbiased sample.
        "changes": [
            LabelChange(
                before=old_name,
                after=new_name,
                count=len(indices),
                images=build_gallery(indices[:GALLERY_SIZE]) if rank < MAX_GALLERY_COUNT else [],
            )
            for rank, ((old_name, new_name), indices) in enumerate(changes)
        ],
        "per_class": {name: [counts_before[name], counts_after[name]] for name in classes},
        "unknown": int((after.labels == UNKNOWN).sum()),
        "groups": [
            ImageGroup(count=len(indices), images=build_gallery(indices[:GALLERY_SIZE]))
            for indices in outlier_clusters[:MAX_GALLERY_COUNT]
        ],
        "accuracy": _compute_accuracies(true_labels, before, after),
        "least_confident": build_gallery(
            after.confidence.argsort(stable=True)[:LOW_CONFIDENCE_COUNT].tolist()
        ),
    }


def _count_classes(prediction: Prediction, classes: Sequence[str]) -> Counter[str]:
    return Counter(classes[label] for label in prediction.labels.tolist() if label != UNKNOWN)


def _compute_accuracies(true_labels: Tensor, *predictions: Prediction) -> list[float] | None:
    mask = true_labels != UNLABELED
    if not mask.any():
        return None
    return [compute_percentage(prediction.labels[mask] == true_labels[mask]) for prediction in predictions]


def _group_changed_indices(
    classes: Sequence[str], before: Prediction, after: Prediction
) -> list[tuple[tuple[str, str], list[int]]]:
    """Return the sample indices for each (old, new) pair of class names, most frequent pair first."""
    old_names, new_names = (
        get_label_names(prediction.labels.tolist(), classes) for prediction in (before, after)
    )
    indices_by_pair: dict[tuple[str, str], list[int]] = {}
    for index in (before.labels != after.labels).nonzero()[:, 0].tolist():
        indices_by_pair.setdefault((old_names[index], new_names[index]), []).append(index)
    return sorted(indices_by_pair.items(), key=lambda item: (-len(item[1]), item[0]))


def encode_thumbnails(domain: Domain, indices: Sequence[int], preprocessing: Preprocessing) -> list[str]:
    """Return a base64-encoded JPEG for each of `indices`. It is gray if there is no image to decode."""
    placeholder = io.BytesIO()
    Image.new("L", (1, 1), "gray").save(placeholder, "JPEG")

    def encode_thumbnail(index: int) -> str:
        image = domain.images[index]
        content = isinstance(image, Path) and encode_preview(
            image, preprocessing.intensity_range, THUMBNAIL_SIZE
        )
        return base64.b64encode(content or placeholder.getvalue()).decode()

    with suppress_size_warnings(), map_in_threads(encode_thumbnail, indices) as thumbnails:
        return list(thumbnails)
