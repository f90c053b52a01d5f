"""The options of a run other than its data, model and method."""

from dataclasses import dataclass

import torch

from cowa_plugin.engine.last_stage import LastStagePipeline
from cowa_plugin.engine.pipelines import CachedFeaturePipeline, ImagePipeline, InputPipeline
from cowa_plugin.engine.weight_fingerprints import compute_weights_fingerprint
from cowa_plugin.fingerprints import compute_hash
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.presets import LAST_STAGE, Preset


@dataclass(frozen=True, eq=False)
class RunOptions:
    preset: Preset
    flip: bool
    device: torch.device

    def create_pipeline(self, backbone: Backbone) -> InputPipeline:
        if self.preset.name == LAST_STAGE:
            return LastStagePipeline(backbone, self.flip, self.device)
        if self.preset.frozen:
            return CachedFeaturePipeline(backbone, self.device)
        return ImagePipeline(backbone, self.flip, self.device)

    def compute_fingerprint(self) -> str:
        """Return a hash of the options. It excludes `device`, so that a run can resume on another machine."""
        return compute_hash(LAST_STAGE if self.preset.name == LAST_STAGE else self.preset.frozen, self.flip)

    def compute_model_fingerprint(self, model: Classifier) -> str:
        preprocessing = model.backbone.preprocessing.to_hashed_dict()
        return compute_hash(compute_weights_fingerprint(model), preprocessing, self.compute_fingerprint())
