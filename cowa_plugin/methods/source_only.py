"""The unadapted source model: the baseline for every accuracy gain."""

from dataclasses import dataclass
from typing import ClassVar

from cowa_plugin.config import ValidatedConfig, create_bounded_field
from cowa_plugin.data.inputs import BatchSource
from cowa_plugin.methods import source_free
from cowa_plugin.methods.registry import SOURCE_ONLY, register_method
from cowa_plugin.models.classifier import Prediction
from cowa_plugin.scoring import UNKNOWN
from cowa_plugin.scoring.confidence import jmds


@register_method(SOURCE_ONLY)
class SourceOnly(source_free.SourceFreeMethod):
    """No adaptation. In an open set, an entropy threshold detects the unknown samples."""

    @dataclass(frozen=True)
    class Config(ValidatedConfig):
        epochs: ClassVar[int] = 0
        class_filter: source_free.ClassFilter = "none"
        filter_threshold: float = source_free.Config.filter_threshold
        unknown_detector: source_free.UnknownDetector = "entropy"
        expect_unknowns: float = create_bounded_field(source_free.Config.expect_unknowns, maximum=1)
        mixture_labels: bool = False
        """Predict with the Gaussian mixture's labels, as the second row of the paper's ablation does."""

    def predict(self, inputs: BatchSource) -> Prediction:
        features, logits = (
            self.compute_target_outputs() if inputs is self.inputs else self.model.compute_outputs(inputs)
        )
        labels = self.model.decide(features, logits)
        known_mask = labels != UNKNOWN
        if self.config.mixture_labels and known_mask.any():
            labels[known_mask] = jmds(features[known_mask], logits[known_mask])[0]
        return Prediction.from_logits(labels, logits)
