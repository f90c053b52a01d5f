"""Input pipelines: they load data as images, or as the cached features of a frozen backbone."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import ClassVar, Self

import numpy as np
import torch

from cowa_plugin import cache
from cowa_plugin.data.arrays import memory_map_rows
from cowa_plugin.data.decoding import find_corrupt_images, load_decoded_images, raise_if_corrupt
from cowa_plugin.data.domain import Domain
from cowa_plugin.data.embeddings import Embeddings
from cowa_plugin.data.inputs import BatchSource, FeatureBatchSource, ImageBatchSource, LabeledBatchSource
from cowa_plugin.data.intensity import resolve_intensity_range
from cowa_plugin.data.samples import TorchDatasetSource
from cowa_plugin.data.subset import Subset, Target
from cowa_plugin.engine.device import move_to_device, use_device
from cowa_plugin.engine.feature_cache import FeatureCache, FeatureCallback, ignore_features
from cowa_plugin.engine.feature_extractor import FeatureExtractor, check_finite
from cowa_plugin.engine.weight_fingerprints import hash_tensors
from cowa_plugin.fingerprints import compute_code_fingerprint, compute_hash
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.backbones import get_factory_module
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.copying import copy_module
from cowa_plugin.models.dinov2 import is_dinov2
from cowa_plugin.models.inference import optimize_for_inference, uses_int8
from cowa_plugin.progress import create_progress_bar


class InputPipeline(ABC):
    """Loads inputs and builds the model that takes them, so that methods ignore which layers are frozen."""

    is_frozen: ClassVar[bool]
    """Whether the entire backbone is frozen."""
    training_cost: ClassVar[float]
    """The backbone's cost in a training step, relative to full fine-tuning."""

    def __init__(self, backbone: Backbone, device: torch.device) -> None:
        self.backbone = move_to_device(backbone, device)
        self.device = device

    def apply_intensity_range(self, domain: Domain) -> Self:
        """Return a pipeline whose backbone shares these weights, and has the intensity range for `domain`."""
        preprocessing = resolve_intensity_range(self.backbone.preprocessing, domain)
        if preprocessing == self.backbone.preprocessing:
            return self
        pipeline = copy(self)
        pipeline.backbone = copy(self.backbone)
        pipeline.backbone.preprocessing = preprocessing
        vars(pipeline).pop("_cache_key", None)
        return pipeline

    def load_inputs(self, data: Subset | Target | TorchDatasetSource) -> BatchSource:
        """Return `data` as inputs for the model from `build_training_model`."""
        if isinstance(data, TorchDatasetSource):
            return self._load_tensors(data)
        indices = data.indices.numpy()
        domain = data.domain
        if isinstance(domain, Embeddings):
            return self.load_inputs(
                TorchDatasetSource.from_dataset(domain.array, self.device, domain.indices[indices])
            )
        return self.apply_intensity_range(domain)._load_images(domain, indices)

    def load_labeled_inputs(self, source: Subset, num_classes: int) -> LabeledBatchSource:
        return LabeledBatchSource(self.load_inputs(source), source.true_labels.to(self.device), num_classes)

    def build_training_model(self, model: Classifier) -> Classifier:
        """Return a copy of `model` that takes the inputs from `load_inputs`."""
        return model.copy_with_backbone(self.build_training_backbone()).to(self.device)

    @abstractmethod
    def build_training_backbone(self) -> Backbone:
        """Return a copy of the backbone's trainable part, which takes the inputs from `load_inputs`."""

    @abstractmethod
    def restore_full_model(self, model: Classifier) -> Classifier:
        """Return the training model `model` with the frozen layers restored, so that it takes images."""

    @abstractmethod
    def fill_cache(self, domain: Domain) -> None:
        """Cache what `load_inputs` needs, so that a corrupt image raises an error before training."""

    @abstractmethod
    def check_images(self, domains: Iterable[Domain]) -> None:
        """Raise an error for a corrupt image. Worker processes compute the features."""

    @abstractmethod
    def find_corrupt_images(self, domain: Domain) -> dict[int, str]:
        """Return the decoding error of each corrupt image, by index."""

    @abstractmethod
    def _load_tensors(self, samples: TorchDatasetSource) -> BatchSource: ...

    @abstractmethod
    def _load_images(self, domain: Domain, indices: np.ndarray) -> BatchSource: ...

    @torch.no_grad()
    def _compute_memory_mapped_outputs(
        self, backbone: Backbone, inputs: BatchSource, directory: Path | None = None
    ) -> np.ndarray:
        """Run `backbone` on the test views, and memory-map its outputs in a temporary file in `directory`."""
        backbone = optimize_for_inference(backbone, self.device)
        output_shape = (0,)
        with (
            use_device(self.device),
            TemporaryFile(dir=directory) as file,
            create_progress_bar("features", len(inputs), "image") as progress_bar,
        ):
            for block in inputs.iter_blocks():
                for batch in block.iter_test_batches():
                    outputs = check_finite(backbone(batch).cpu().numpy())
                    output_shape = outputs.shape[1:]
                    file.write(outputs.tobytes())
                    progress_bar.update(len(batch))
            return memory_map_rows(file, len(inputs)).reshape(len(inputs), *output_shape)


class ImagePipeline(InputPipeline):
    """Fine-tunes the entire backbone. The inputs are images, with random horizontal flips if `flip`."""

    is_frozen = False
    training_cost = 1.0

    def __init__(self, backbone: Backbone, flip: bool, device: torch.device) -> None:
        super().__init__(backbone, device)
        self.flip = flip

    def build_training_backbone(self) -> Backbone:
        return copy_module(self.backbone)

    def restore_full_model(self, model: Classifier) -> Classifier:
        model.backbone.allows_int8 = False  # It was fine-tuned and evaluated without int8.
        return model

    def fill_cache(self, domain: Domain) -> None:
        if not isinstance(domain, Embeddings):
            load_decoded_images(domain, self.backbone.preprocessing)

    def check_images(self, domains: Iterable[Domain]) -> None:
        for domain in domains:
            self.fill_cache(domain)

    def find_corrupt_images(self, domain: Domain) -> dict[int, str]:
        return find_corrupt_images(domain)

    def _load_tensors(self, samples: TorchDatasetSource) -> BatchSource:
        return samples

    def _load_images(self, domain: Domain, indices: np.ndarray) -> BatchSource:
        preprocessing = self.backbone.preprocessing
        return ImageBatchSource(
            load_decoded_images(domain, preprocessing), indices, self.device, preprocessing, self.flip
        )


class CachedFeaturePipeline(InputPipeline):
    """Freezes the backbone. The inputs are its features, and the training backbone is the identity."""

    is_frozen = True
    training_cost = 0.0

    def build_training_backbone(self) -> Backbone:
        return self.backbone.create_identity_backbone()

    def restore_full_model(self, model: Classifier) -> Classifier:
        return model.copy_with_backbone(self.backbone)

    def fill_cache(self, domain: Domain) -> None:
        if not isinstance(domain, Embeddings):
            raise_if_corrupt(domain, self.apply_intensity_range(domain)._extract_features(domain))

    def check_images(self, domains: Iterable[Domain]) -> None:
        for domain in domains:
            if isinstance(domain, Embeddings):
                continue
            cache_key = self.apply_intensity_range(domain)._cache_key
            if missing_hashes := FeatureCache(cache_key).read_features(domain.hashes):
                indices = [index for index, key in enumerate(domain.hashes) if key in missing_hashes]
                errors = find_corrupt_images(domain.select_samples(indices))
                raise_if_corrupt(domain, {indices[index]: error for index, error in errors.items()})

    def find_corrupt_images(self, domain: Domain) -> dict[int, str]:
        """Also cache the features of the valid images, so that none is decoded twice."""
        return self.apply_intensity_range(domain)._extract_features(domain, skip_broken=True)

    def _load_tensors(self, samples: TorchDatasetSource) -> BatchSource:
        return FeatureBatchSource(
            self._compute_memory_mapped_outputs(self.backbone, samples), np.arange(len(samples)), self.device
        )

    def _load_images(self, domain: Domain, indices: np.ndarray) -> BatchSource:
        domain = domain.select_samples(indices.tolist())
        indices_by_hash: dict[str, list[int]] = {}
        for index, image_hash in enumerate(domain.hashes):
            indices_by_hash.setdefault(image_hash, []).append(index)
        written_indices: list[int] = []
        cache.get_directory().mkdir(parents=True, exist_ok=True)
        # Use the cache directory, because the system's temporary directory may be in RAM.
        with TemporaryFile(dir=cache.get_directory()) as file:

            def write_features(hashes: Sequence[str], features: np.ndarray) -> None:
                duplicate_groups = [indices_by_hash[image_hash] for image_hash in hashes]
                file.write(features.repeat([len(group) for group in duplicate_groups], axis=0).tobytes())
                written_indices.extend(index for group in duplicate_groups for index in group)

            raise_if_corrupt(domain, self._extract_features(domain, write_features))
            return FeatureBatchSource(
                memory_map_rows(file, len(written_indices)), np.argsort(written_indices), self.device
            )

    @cached_property
    def _cache_key(self) -> str:
        """A hash of everything, except the image, that determines the features."""
        backbone = self.backbone
        code_hash = compute_code_fingerprint(FeatureExtractor.__module__, get_factory_module(backbone.name))
        # DINOv2 has two implementations, which differ in `repr` and in the order of their weights.
        architecture = backbone.name if is_dinov2(backbone.name, backbone.options) else repr(backbone)
        state = backbone.state_dict()
        weights_hash = hash_tensors(state[name] for name in sorted(state))
        definition = architecture, weights_hash, backbone.preprocessing.to_dict(), backbone.options
        precision = backbone.use_bfloat16, uses_int8(backbone, self.device)
        return compute_hash(definition, code_hash, precision, self.device.type)

    def _extract_features(
        self, domain: Domain, on_features: FeatureCallback = ignore_features, skip_broken: bool = False
    ) -> dict[int, str]:
        """Pass each unique image's features to `on_features`, and return the decoding errors by index."""
        feature_cache = FeatureCache(self._cache_key)
        missing_hashes = feature_cache.read_features(domain.hashes, on_features)
        if not missing_hashes:
            return {}
        # Another process that needs the same images waits for this lock, then finds them in the cache.
        with cache.create_entry_lock(compute_hash(self._cache_key, domain.fingerprint)):
            missing_hashes = feature_cache.read_features(missing_hashes, on_features)
            if not missing_hashes:
                return {}
            images = {
                image_hash: image
                for image_hash, image in zip(domain.hashes, domain.images, strict=True)
                if image_hash in missing_hashes
            }
            extractor = FeatureExtractor(self.backbone, self.device, images, skip_broken)
            with feature_cache.open_writer() as add_features:
                extractor.extract_features(add_features, on_features)
        errors = extractor.decoding_errors
        return {index: errors[key] for index, key in enumerate(domain.hashes) if key in errors}
