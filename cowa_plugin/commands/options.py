"""The model, target and training options that several commands share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cowa_plugin.commands.images import ImageOptions, LoadedImages
from cowa_plugin.data.embeddings import is_embeddings, read_embeddings
from cowa_plugin.data.parsers.class_names import read_class_names
from cowa_plugin.engine.device import choose_device
from cowa_plugin.engine.options import RunOptions
from cowa_plugin.engine.pipelines import InputPipeline
from cowa_plugin.errors import CowaError
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.importers.dispatch import import_model
from cowa_plugin.presets import choose_default_preset, get_preset
from cowa_plugin.records.adaptation import REJECTED_MODEL_DIRECTORY


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: str
    backbone: str | None = None
    class_names: Path | None = None
    load_options: Mapping[str, Any] = field(default_factory=dict)
    """Overrides for values that a checkpoint may omit, such as `input_size`."""

    def load_classifier(
        self, embedding_dim: int | None = None, inference_only: bool = False
    ) -> tuple[Classifier, list[str]]:
        """Return the model and its class names. `embedding_dim` is `None` if the inputs are images."""
        if Path(self.model, REJECTED_MODEL_DIRECTORY).is_dir():
            raise CowaError(
                f"labels showed that the model in {self.model} is worse than its original; use the original, "
                f"or {Path(self.model, REJECTED_MODEL_DIRECTORY)} to load it regardless"
            )
        classes = read_class_names(self.class_names) if self.class_names else None
        return import_model(
            self.model,
            self.backbone,
            classes,
            only_to_predict=inference_only,
            embedding_dim=embedding_dim,
            **self.load_options,
        )


@dataclass(frozen=True, kw_only=True)
class TargetOptions(ModelOptions, ImageOptions):
    """A model, and its target images or embeddings."""

    def load_model_for_target(self, inference_only: bool = False) -> tuple[Classifier, list[str]]:
        """Return the model and its class names, after checking that it accepts the target's input type."""
        model, classes = self.load_classifier(self._read_embedding_dim(), inference_only)
        self.check_input_type(model)
        return model, classes

    def _read_embedding_dim(self) -> int | None:
        return read_embeddings(self.images).array.shape[1] if is_embeddings(self.images) else None

    def check_input_type(self, model: Classifier) -> None:
        embedding_dim = self._read_embedding_dim()
        expected_dim = model.backbone.options.get("width")
        if expected_dim != embedding_dim:
            expected, actual = (
                f"embeddings of dimension {dim}" if dim else "images" for dim in (expected_dim, embedding_dim)
            )
            raise CowaError(f"{self.model} expects {expected}, but {self.images} contains {actual}")

    def read_target(self, classes: Sequence[str], pipeline: InputPipeline) -> LoadedImages:
        """Read the target images or embeddings."""
        if is_embeddings(self.images):
            return read_embeddings(self.images, classes), {}
        return self.read_target_images(classes, pipeline)


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(ImageOptions):
    out: Path
    backbone: str | None = None
    preset: str | None = None
    epochs: int | None = None
    overrides: Sequence[str] = ()
    seed: int = 0
    flip: bool = False

    def build_run_options(self, backbone_name: str | None) -> RunOptions:
        preset = get_preset(self.preset or choose_default_preset(backbone_name))
        return RunOptions(preset, self.flip, choose_device(self.device))
