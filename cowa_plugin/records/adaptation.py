"""`adaptation.json`: the summary of `cowa adapt`. Field names and keys are part of the file format."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from cowa_plugin.errors import CowaError
from cowa_plugin.files import read_json, write_json
from cowa_plugin.records.evaluation import Evaluation
from cowa_plugin.scoring import AccuracyComparison

FORMAT_VERSION = 3
SUMMARY_FILENAME = "adaptation.json"
REJECTED_MODEL_DIRECTORY = "rejected-model"


class ImagePreview(TypedDict):
    path: str
    label: str
    confidence: float
    thumbnail: str
    """A base64-encoded JPEG, so that the report does not need the image files."""


class LabelChange(TypedDict):
    """`count` images whose predicted label changed from `before` to `after`."""

    before: str
    after: str
    count: int
    images: list[ImagePreview]


class ImageGroup(TypedDict):
    """A cluster of `count` images that matches none of the classes."""

    count: int
    images: list[ImagePreview]


class Query(TypedDict):
    """An active-learning query."""

    row: int
    """The index of the image, in content-hash order."""
    likely: list[int]
    """The most probable class indices."""


@dataclass(frozen=True, kw_only=True)
class Adaptation:
    model: str
    images: str
    method: str
    setting: str
    preset: str
    seed: int
    config: dict[str, Any]
    data: str
    """The fingerprint of the images."""
    count: int
    changed: int
    """The number of predictions that differ from the source model's."""
    per_class: dict[str, list[int]]
    """The number of predictions of each class, before and after adaptation."""
    dropped: list[str]
    unknown: int
    accuracy: list[float] | None
    """Before and after adaptation, on the images in class directories whose labels trained no model."""
    least_confident: list[ImagePreview]
    skipped: dict[str, str]
    seconds: float
    history: list[dict[str, float]]
    provenance: dict[str, str]
    # Format version 1 lacks the following fields.
    changes: list[LabelChange] = field(default_factory=list)
    """Sorted by descending count."""
    notes: list[str] = field(default_factory=list)
    predictions: str = ""
    """The hash of `predictions.csv` as written, used to detect edits by the user."""
    groups: list[ImageGroup] = field(default_factory=list)
    guides: list[str] = field(default_factory=list)
    """The names of the teacher models."""
    answers: int = 0
    """The number of user-provided labels."""
    verdict: AccuracyComparison | None = None
    questions: list[Query] = field(default_factory=list)
    # Format version 2 lacks the following fields.
    evaluation: Evaluation | None = None
    rejected: bool = False
    """Whether labels show that the adapted model is worse than the original."""
    format_version: int = FORMAT_VERSION

    @property
    def model_directory_name(self) -> str:
        return REJECTED_MODEL_DIRECTORY if self.rejected else "model"

    def write(self, directory: Path) -> None:
        write_json(directory / SUMMARY_FILENAME, asdict(self) | {"format_version": FORMAT_VERSION})

    @classmethod
    def read(cls, directory: Path) -> Adaptation:
        path = directory / SUMMARY_FILENAME
        try:
            return cls(**read_json(path, FORMAT_VERSION))
        except TypeError:
            raise CowaError(f"{path} is corrupt; delete it and repeat the command") from None
