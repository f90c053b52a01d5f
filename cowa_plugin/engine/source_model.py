"""The source model that source-free methods adapt: loaded from the user's files, or trained and cached.

Its fingerprint is available without building the model, so planning and skipping runs is cheap.
"""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file

from cowa_plugin import cache
from cowa_plugin.data.subset import Subset
from cowa_plugin.engine.device import move_to_device
from cowa_plugin.engine.loop import run_training
from cowa_plugin.engine.options import RunOptions
from cowa_plugin.engine.pipelines import ImagePipeline, InputPipeline
from cowa_plugin.engine.weight_fingerprints import compute_backbone_fingerprint
from cowa_plugin.fingerprints import compute_code_fingerprint, compute_hash
from cowa_plugin.methods.spec import MethodSpec
from cowa_plugin.methods.supervised import Supervised, SupervisedConfig
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.backbones import BACKBONES, create_backbone, get_factory_module
from cowa_plugin.models.calibration import fit_temperature
from cowa_plugin.models.classifier import Classifier, create_source_classifier
from cowa_plugin.models.multiscale import create_multiscale_backbone
from cowa_plugin.models.store import save_weights
from cowa_plugin.seeding import use_seed

# On cached features, training on at least `LARGE_SOURCE_SIZE` images converges within this many epochs.
LARGE_SOURCE_EPOCHS = 30
LARGE_SOURCE_SIZE = 2000
MIN_CALIBRATION_COUNT = 10  # Validation images.


class LoadedModel:
    def __init__(self, model: Classifier, options: RunOptions) -> None:
        self._model = model
        self.backbone_name = model.backbone.name
        self.fingerprint = options.compute_model_fingerprint(model)
        self.code_hash = compute_code_fingerprint(get_factory_module(self.backbone_name))
        self.initial_pipeline = options.create_pipeline(model.backbone)

    def get_model(self) -> Classifier:
        return self._model


@dataclass(eq=False)
class BackboneSpec:
    """A named backbone. A pretrained one is built once for all seeds and tasks."""

    name: str
    scratch: bool
    options: RunOptions
    _shared_pipeline: InputPipeline | None = None

    def _create_backbone(self, seed: int) -> Backbone:
        factory = create_multiscale_backbone if self.options.preset.multiscale else create_backbone
        with use_seed(seed, "backbone"):
            return factory(self.name, pretrained=not self.scratch)

    @cached_property
    def fingerprint(self) -> str:
        """A timm name identifies the weights. A registered backbone may change, so its weights are hashed."""
        weights_hash = (
            compute_backbone_fingerprint(self._create_backbone(0)) if self.name in BACKBONES else None
        )
        return compute_hash(
            self.name,
            self.scratch,
            weights_hash,
            self.options.preset.multiscale,
            self.options.compute_fingerprint(),
        )

    def get_pipeline(self, seed: int) -> InputPipeline:
        if not self._shared_pipeline:
            backbone = self._create_backbone(seed)
            # Created first, since it raises an error for a backbone that the preset does not support.
            pipeline = self.options.create_pipeline(backbone)
            if not backbone.pretrained:
                return ImagePipeline(backbone, self.options.flip, self.options.device)
            self._shared_pipeline = pipeline
        return self._shared_pipeline


@dataclass(eq=False)
class TrainedModel:
    backbone: BackboneSpec
    source: Subset
    num_classes: int
    spec: MethodSpec
    seed: int
    label: str
    groups_duplicates: bool = False
    """Whether the validation split keeps near-duplicates on one side."""
    validation_summary: str = ""
    """The accuracy on held-out source images, set by `get_model`."""
    temperature: float = 1.0
    """Calibrates the model on those images. `get_model` sets it, and does not apply it."""

    def __post_init__(self) -> None:
        self.backbone_name = (
            f"{self.backbone.name} (scratch)" if self.backbone.scratch else self.backbone.name
        )
        self.code_hash = compute_code_fingerprint(__name__, get_factory_module(self.backbone.name))
        self.frozen = self.backbone.options.preset.frozen

    @cached_property
    def head_config(self) -> SupervisedConfig:
        """The config of the final training phase, which is the only phase for a pretrained backbone."""
        config = self.spec.config
        if (
            self.frozen
            and "epochs" not in self.spec.overrides
            and len(self.source.indices) >= LARGE_SOURCE_SIZE
        ):
            return replace(config, epochs=min(config.epochs, LARGE_SOURCE_EPOCHS))
        return config

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that determines the model, except `code_hash` and the hardware."""
        configs = [asdict(self.spec.config), asdict(self.head_config)]
        return compute_hash(
            self.backbone.fingerprint, self.source.fingerprint, self.num_classes, configs, self.seed
        )

    @cached_property
    def initial_pipeline(self) -> InputPipeline:
        """The pipeline before source training, used to check images and to estimate the duration."""
        return self.backbone.get_pipeline(self.seed).apply_intensity_range(self.source.domain)

    @cached_property
    def pipeline(self) -> InputPipeline:
        if self.initial_pipeline.is_frozen == self.frozen:
            return self.initial_pipeline
        # Random features are useless, so such a backbone is trained on the source before it is frozen.
        model = self._load_or_train(self.initial_pipeline, self.spec.config)
        return self.backbone.options.create_pipeline(model.backbone)

    def get_model(self) -> Classifier:
        return self.pipeline.restore_full_model(self._load_or_train(self.pipeline, self.head_config))

    def is_cached(self) -> bool:
        return self._get_cache_path(self.frozen).exists()

    def _get_cache_path(self, frozen: bool) -> Path:
        key = compute_hash(self.fingerprint, self.code_hash, frozen, self.groups_duplicates)
        return cache.get_entry_path("source-models", key, ".safetensors")

    def _load_or_train(self, pipeline: InputPipeline, config: SupervisedConfig) -> Classifier:
        def write_model(path: Path) -> None:
            with use_seed(self.seed, "source model"):
                source = pipeline.load_labeled_inputs(self.source, self.num_classes)
                method = Supervised(
                    config, pipeline.build_training_backbone(), source, self.groups_duplicates
                )
            checkpoint_path = path.with_suffix(".checkpoint")
            run_training(method, self.seed, self.label, checkpoint_path)
            metadata = {
                "outcome": method.format_validation_accuracy(),
                "temperature": str(_calibrate(method)),
            }
            save_weights(method.model, path, metadata)
            checkpoint_path.unlink(missing_ok=True)

        def read_model(path: Path) -> Classifier:
            with safe_open(path, "pt") as file:
                self.validation_summary = file.metadata()["outcome"]
                self.temperature = float(file.metadata()["temperature"])
            model = create_source_classifier(pipeline.build_training_backbone(), self.num_classes)
            model.load_state_dict(load_file(path))
            model.backbone.pretrained = True
            return move_to_device(model, pipeline.device).eval()

        return cache.read_or_create(self._get_cache_path(pipeline.is_frozen), write_model, read_model)


def _calibrate(method: Supervised) -> float:
    """Return the temperature for the validation accuracy, with Laplace smoothing."""
    labels = method.validation.labels
    if len(labels) < MIN_CALIBRATION_COUNT or not method.config.epochs:
        return 1.0
    _, logits = method.model.compute_outputs(method.validation.inputs)
    return fit_temperature(logits, (int((logits.argmax(1) == labels).sum()) + 1) / (len(labels) + 2))


SourceModel = LoadedModel | TrainedModel
