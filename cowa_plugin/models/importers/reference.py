"""Verify an imported model against the outputs of the user's own code on a few images."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from cowa_plugin.data.decoding import try_decode_image
from cowa_plugin.data.names import ClassIndex
from cowa_plugin.data.parsers.text import (
    Row,
    normalize_column_name,
    parse_integer,
    parse_rows,
    read_bounded_text,
)
from cowa_plugin.errors import CowaError
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.importers.probing import normalize_center_crop

logger = logging.getLogger(__name__)

PROBABILITY_TOLERANCE = 0.02  # Allows for two decimals, half precision, and another resize implementation.
_IGNORED_COLUMNS = ("", "originallabel")


class ReferenceMismatchError(CowaError):
    """The model's output differs from a row of the reference file."""


@torch.no_grad()
def check_reference(model: Classifier, classes: Sequence[str], file: Path) -> None:
    """Raise a `CowaError` unless `model` reproduces every row of the CSV `file`.

    Its columns are `path`, and any of `label`, `confidence` and a probability for each class name.
    """
    if model.backbone.takes_embeddings:
        raise CowaError("`reference` lists images, but the model takes embeddings; omit it")
    (_, header), *rows = parse_rows(read_bounded_text(file), file) or [Row(1, [])]
    class_index = ClassIndex(classes)
    columns = _parse_header(header, class_index, file)
    if not rows:
        raise CowaError(f"{file} has a header and no images")
    for line_number, cells in rows:
        location = f"{file}:{line_number}"
        values = {column: cell for column, cell in zip(columns, cells, strict=False) if cell and column != ""}
        if "path" not in values or len(values) < 2 or len(cells) > len(columns):
            raise CowaError(f"{location}: a row must have a path, a label or probability, and no extra cells")
        path = values.pop("path")
        probabilities = _compute_probabilities(model, _find_image(path, file, location), location)
        if difference := _find_difference(values, probabilities, class_index, location):
            raise ReferenceMismatchError(f"{location}: for {path}, {difference}")
    logger.info("the model reproduces all %d rows of %s", len(rows), file)


def _parse_header(header: Sequence[str], class_index: ClassIndex, file: Path) -> list[str | int]:
    """Return `path`, `label`, `confidence`, a class index, or "" (ignored) for each column."""
    columns: list[str | int] = []
    for name in header:
        key = normalize_column_name(name)
        if key in ("path", "label", "confidence") and key not in columns:
            columns.append(key)
        elif name in class_index:
            columns.append(class_index.get_index(name, file))
        elif key in _IGNORED_COLUMNS:
            columns.append("")
        else:
            raise CowaError(f"{file}: a column must be path, label, confidence or a class name, got {name!r}")
    return columns


def _find_image(text: str, file: Path, location: str) -> Path:
    for directory in (file.parent, Path()):
        for path in (directory / text, directory / text.replace("\\", "/")):
            if path.is_file():
                return path
    raise CowaError(f"{location}: no file {text!r} relative to {file.parent} or to the working directory")


def _compute_probabilities(model: Classifier, path: Path, location: str) -> Tensor:
    pixels = try_decode_image(path, model.backbone.preprocessing)
    if isinstance(pixels, str):
        raise CowaError(f"{location}: cannot decode {path}: {pixels}")
    inputs = normalize_center_crop(pixels, model.backbone.preprocessing)[None]
    return model(inputs.contiguous())[0].softmax(0)


def _find_difference(
    values: Mapping[str | int, str], probabilities: Tensor, class_index: ClassIndex, location: str
) -> str | None:
    """Describe the first of `values`, the cells of one row by column, that `probabilities` contradicts."""
    classes = class_index.classes
    predicted_index = int(probabilities.argmax())
    for column, cell in values.items():
        if column == "label":
            index = int(parse_integer(cell) or -1)
            if cell in class_index or not 0 <= index < len(classes):
                index = class_index.get_index(cell, location)
            if probabilities[index] < (1 - PROBABILITY_TOLERANCE) * probabilities[predicted_index]:
                return f"the model predicts {classes[predicted_index]!r}, expected {classes[index]!r}"
            continue
        index = column if isinstance(column, int) else predicted_index
        actual = probabilities[index].item()
        if abs(actual - _parse_probability(cell, location)) > PROBABILITY_TOLERANCE:
            return f"the probability of {classes[index]!r} is {actual:.4f}, expected {cell}"
    return None


def _parse_probability(cell: str, location: str) -> float:
    try:
        value = float(cell.replace(",", ".").removesuffix("%")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        value = -1
    if not 0 <= value <= 1:
        raise CowaError(f"{location}: a probability must be a number from 0 to 1, got {cell!r}")
    return value
