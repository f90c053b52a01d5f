"""What a model stores about its last training run, so that it can be evaluated without that run's data."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cowa_plugin.scoring.pca import MAX_PCA_SAMPLE_COUNT, subsample_indices
from cowa_plugin.scoring.shift import DomainStatistics

MAX_TEMPERATURE_RATIO = 50  # Between the temperature and the logits' standard deviation, in both directions.


@dataclass(frozen=True, eq=False)
class Calibration:
    """Field names are keys in a saved model's files."""

    temperature: float = 1.0
    """Divides the logits, so that the mean confidence is the accuracy on the last domain."""
    posterior_factor: float = 1.0
    """Scales the accuracy that the pseudo-label model infers, because adapted logits confirm themselves."""
    is_adapted: bool = False
    """Whether the last domain was a target. Otherwise it was the source."""
    statistics: DomainStatistics | None = None
    """Aggregates of the last domain."""
    trained_keys: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    """A truncated content hash of each sample whose label the model was ever trained on."""

    def to_tensors(self) -> dict[str, Tensor]:
        return {"trained_keys": self.trained_keys} | (self.statistics._asdict() if self.statistics else {})


def fit_temperature(logits: Tensor, accuracy: float) -> float:
    """Return the temperature at which the mean confidence of N x K unmasked `logits` is `accuracy`."""
    logits = logits[subsample_indices(len(logits), MAX_PCA_SAMPLE_COUNT)].cpu().double()
    scale = float(logits.std(1, correction=0).mean())
    if not scale > 0:
        return 1.0
    low, high = scale / MAX_TEMPERATURE_RATIO, scale * MAX_TEMPERATURE_RATIO
    while high > 1.001 * low:
        middle = math.sqrt(low * high)
        is_overconfident = (logits / middle).softmax(1).amax(1).mean() > accuracy
        low, high = (middle, high) if is_overconfident else (low, middle)
    return high
