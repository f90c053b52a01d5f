"""Per-image output files: `predictions.csv`, `outputs.npz` and `features.npz`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from cowa_plugin.errors import CowaError
from cowa_plugin.files import write_atomically, write_csv
from cowa_plugin.scoring import UNKNOWN_NAME

PREDICTIONS_FILENAME = "predictions.csv"
OUTPUTS_FILENAME = "outputs.npz"
FEATURES_FILENAME = "features.npz"
FORMAT_VERSION = 1


def get_label_names(labels: Sequence[int], classes: Sequence[str]) -> list[str]:
    return [classes[label] if label >= 0 else UNKNOWN_NAME for label in labels]


def write_predictions(
    path: Path,
    images: Sequence[object],
    classes: Sequence[str],
    after: Any,
    before: Any = None,
    min_confidence: float = 0,
    with_probabilities: bool = False,
) -> None:
    """Write the `Prediction`s from `after` and optionally `before` adaptation as CSV, sorted by path.

    A label is empty if its confidence is below `min_confidence`.
    """
    names = get_label_names(after.labels.tolist(), classes)
    is_covered = (after.confidence >= min_confidence).tolist()
    columns = {
        "path": images,
        "label": [name if keep else "" for name, keep in zip(names, is_covered, strict=True)],
        "confidence": [f"{value:.4f}" for value in after.confidence.tolist()],
    }
    if before:
        columns["original_label"] = get_label_names(before.labels.tolist(), classes)

    def build_row(index: int) -> list[object]:
        probabilities = after.logits[index].softmax(0).tolist() if with_probabilities else []
        return [*(column[index] for column in columns.values()), *(f"{value:.4f}" for value in probabilities)]

    header = [*columns, *(f"probability_{name}" for name in classes if with_probabilities)]
    write_csv(path, header, map(build_row, sorted(range(len(images)), key=lambda index: str(images[index]))))


def read_outputs(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as archive:
            return dict(archive)
    except BadZipFile, EOFError, FileNotFoundError, ValueError:
        raise CowaError(
            f"{path} is missing or corrupt; delete it if it exists, and repeat the run's command"
        ) from None


def format_image_paths(images: Sequence[object]) -> list[str]:
    """Return the path of each of `images`, or an empty string for an in-memory image."""
    return [str(image) if isinstance(image, Path | str) else "" for image in images]


def write_outputs(path: Path, images: Sequence[object], classes: Sequence[str], **arrays: Any) -> None:
    """Write the per-image `arrays` to the .npz file `path`, omitting those that are `None`."""
    numpy_arrays: dict[str, Any] = {
        name: np.asarray(values) for name, values in arrays.items() if values is not None
    }
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(
            file,
            format_version=FORMAT_VERSION,
            paths=format_image_paths(images),
            classes=classes,
            **numpy_arrays,
        )
