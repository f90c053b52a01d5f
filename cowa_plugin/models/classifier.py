"""The classifier (backbone, bottleneck and head) and its predictions."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from cowa_plugin.data.inputs import BatchSource
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.calibration import Calibration
from cowa_plugin.models.copying import copy_module
from cowa_plugin.models.origin import Origin
from cowa_plugin.scoring import UNKNOWN, UNLABELED
from cowa_plugin.scoring.unknowns import Detector

BOTTLENECK_DIM = 256
MASKED_LOGIT = -1e4  # Gives a probability of 0, and keeps losses and entropies finite.


def mask_logits(logits: Tensor, class_mask: Tensor) -> Tensor:
    """Replace the logits outside `class_mask` with `MASKED_LOGIT`, or less if the others are as low."""
    return logits.where(class_mask, (2 * logits.detach().amin(1, keepdim=True)).clamp_max(MASKED_LOGIT))


@dataclass(frozen=True)
class Prediction:
    """A model's outputs for N inputs, on the CPU.

    Args:
        labels: N class indices, with -1 (`UNKNOWN`) for an unknown.
        confidence: N probabilities of those labels. For an unknown, 1 minus the maximum probability.
        logits: N x K logits, if the method provides them.
    """

    labels: Tensor
    confidence: Tensor
    logits: Tensor | None = None

    @classmethod
    def from_logits(cls, labels: Tensor, logits: Tensor) -> Prediction:
        """Return the prediction `labels`, with the confidence computed from `logits`."""
        probabilities = logits.softmax(1)
        label_probabilities = probabilities.gather(1, labels.clamp_min(0)[:, None])[:, 0]
        confidence = torch.where(labels == UNKNOWN, 1 - probabilities.amax(1), label_probabilities)
        return cls(labels.cpu(), confidence.cpu(), logits.cpu())

    def select_samples(self, indices: Tensor) -> Prediction:
        tensors = {name: values[indices] for name, values in vars(self).items() if values is not None}
        return replace(self, **tensors)

    def apply_temperature(self, temperature: float, class_mask: Tensor) -> Prediction:
        """Return the prediction at `temperature`, given this one at temperature 1."""
        if self.logits is None or temperature == 1:
            return self
        return Prediction.from_logits(self.labels, mask_logits(self.logits / temperature, class_mask.cpu()))

    def apply_user_labels(self, user_labels: Tensor) -> Prediction:
        """Return a copy in which `user_labels` override the predicted labels, with confidence 1."""
        is_unlabeled = user_labels == UNLABELED
        labels = self.labels.where(is_unlabeled, user_labels)
        return Prediction(labels, self.confidence.where(is_unlabeled, 1.0), self.logits)


class Classifier(nn.Module):
    """Maps a batch of inputs to N x K logits.

    Args:
        backbone: The feature extractor.
        bottleneck: Maps the backbone's output to N x D features.
        head: Maps those features to logits.
        num_classes: The number of classes, K.

    Attributes:
        kept: The class mask, K booleans. Classes absent from a partial target are never predicted.
        detector: In an open set, detects inputs that belong to no known class.
        origin: For an imported model, the mapping back to its original state dict.
        calibration: The temperature, and statistics of the last training domain.
    """

    kept: Tensor
    calibration = Calibration()

    def __init__(self, backbone: Backbone, bottleneck: nn.Module, head: nn.Module, num_classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.bottleneck = bottleneck
        self.head = head
        self.num_classes = num_classes
        self.detector = Detector()
        self.origin: Origin | None = None
        self.register_buffer("kept", torch.ones(num_classes, dtype=torch.bool))

    def copy_with_backbone(self, backbone: Backbone) -> Classifier:
        """Return a deep copy that uses `backbone`, which is not copied."""
        return copy_module(self, {id(self.backbone): backbone})

    def forward(self, inputs: Tensor) -> Tensor:
        return self.outputs(inputs)[1]

    def outputs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Run a forward pass.

        Args:
            inputs: A batch of N preprocessed images or embeddings.

        Returns:
            The N x D bottleneck features and the N x K logits.
        """
        return self._apply_bottleneck_and_head(self.backbone(inputs))

    def _apply_bottleneck_and_head(self, backbone_features: Tensor) -> tuple[Tensor, Tensor]:
        features = self.bottleneck(backbone_features)
        logits, temperature = self.head(features), self.calibration.temperature
        return features, mask_logits(logits if temperature == 1 else logits / temperature, self.kept)

    def decide(self, features: Tensor, logits: Tensor) -> Tensor:
        """Predict each sample's label, independently of the other samples in the batch.

        Args:
            features: N x D features from `outputs`.
            logits: N x K logits from `outputs`.

        Returns:
            N class indices, with -1 (`UNKNOWN`) where the detector rejects the sample.
        """
        is_unknown = self.detector(features, logits * self.calibration.temperature)
        return logits.argmax(1).masked_fill(is_unknown, UNKNOWN)

    @torch.no_grad()
    def compute_outputs(self, inputs: BatchSource) -> tuple[Tensor, Tensor]:
        """Return the features and logits of the test view of all `inputs`. Sets eval mode."""
        self.eval()
        # Images and cached features reach the head in the same blocks, so their results are bit-identical.
        blocks = (
            torch.cat(list(map(self.backbone, block.iter_test_batches()))) for block in inputs.iter_blocks()
        )
        features, logits = zip(*map(self._apply_bottleneck_and_head, blocks), strict=True)
        return torch.cat(features), torch.cat(logits)

    def predict(self, inputs: BatchSource) -> Prediction:
        features, logits = self.compute_outputs(inputs)
        return Prediction.from_logits(self.decide(features, logits), logits)


def create_source_classifier(backbone: Backbone, num_classes: int) -> Classifier:
    """Build the architecture of SHOT and CoWA: no ReLU, no dropout, and a weight-normalized head."""
    projection = nn.Linear(backbone.out_features, BOTTLENECK_DIM)
    head = nn.Linear(BOTTLENECK_DIM, num_classes)
    # The head keeps PyTorch's default initialization, as in SHOT, where weight normalization overwrites the
    # Xavier initialization.
    nn.init.xavier_normal_(projection.weight)
    for layer in (projection, head):
        nn.init.zeros_(layer.bias)
    bottleneck = nn.Sequential(projection, nn.BatchNorm1d(BOTTLENECK_DIM))
    return Classifier(backbone, bottleneck, weight_norm(head), num_classes)
