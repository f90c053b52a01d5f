"""Open-set detectors. Saved models refer to this module's path, class names and buffer names."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cowa_plugin.scoring.centroids import compute_kmeans_centroids
from cowa_plugin.scoring.confidence import compute_scaled_entropy
from cowa_plugin.scoring.pca import subsample_indices
from cowa_plugin.scoring.two_means import fit_two_means

MAX_PROTOTYPE_COUNT, MAX_CLUSTERED_SAMPLE_COUNT = (
    256,
    8192,
)  # For the known and the unknown samples, separately.
MEAN_CLUSTER_SIZE, MIN_CLUSTER_SIZE = 5, 3  # A prototype is never one image's features.
MIN_CALIBRATION_SAMPLE_COUNT = 16
TOLERANCE = 1e-5  # Keeps duplicate samples on the same side of a threshold despite rounding errors.
FALSE_REJECTION_RATE = 0.02  # The fraction of known samples below the similarity threshold.


class Detector(nn.Module):
    """Flags unknown samples independently of the batch. This base class, for closed sets, flags none."""

    def fit(self, features: Tensor, logits: Tensor, unknown_mask: Tensor) -> None:
        """Set the buffers for `forward`. `unknown_mask` marks the samples excluded from training."""

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        return torch.zeros(len(logits), dtype=torch.bool, device=logits.device)


class EntropyDetector(Detector):
    """CoWA's and SHOT's detector: 2-means on the entropy, refitted each epoch. It always flags samples."""

    threshold: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("threshold", torch.tensor(1.0))

    def fit(self, features: Tensor, logits: Tensor, unknown_mask: Tensor) -> None:
        lower_mean, upper_mean = fit_two_means(compute_scaled_entropy(logits))
        self.threshold = ((lower_mean + upper_mean) / 2).float() + TOLERANCE

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        return compute_scaled_entropy(logits) > self.threshold


class PrototypeDetector(Detector):
    """A nearest-prototype detector. A prototype is the mean direction of a class or cluster of the target.

    A sample is unknown if its nearest prototype is unknown, or has a cosine similarity below `least_cosine`.
    """

    centre: Tensor
    prototypes: Tensor
    is_unknown: Tensor
    least_cosine: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centre", torch.empty(0))
        self.register_buffer("prototypes", torch.empty(0))
        self.register_buffer("is_unknown", torch.empty(0, dtype=torch.bool))
        self.register_buffer("least_cosine", torch.tensor(-2.0))

    def fit(self, features: Tensor, logits: Tensor, unknown_mask: Tensor) -> None:
        self.centre = features.mean(0)
        features = functional.normalize(features - self.centre, dim=1)
        known, labels = features[~unknown_mask], logits[~unknown_mask].argmax(1)
        class_sums, class_sizes = _sum_groups(known, labels)
        clusters = _compute_cluster_prototypes(known)
        known_prototypes = torch.cat(
            [functional.normalize(class_sums[class_sizes >= MIN_CLUSTER_SIZE]), clusters]
        )
        unknown_prototypes = _compute_cluster_prototypes(features[unknown_mask])
        self.prototypes = torch.cat([known_prototypes, unknown_prototypes])
        self.is_unknown = torch.arange(len(self.prototypes), device=features.device) >= len(known_prototypes)
        if len(known) >= MIN_CALIBRATION_SAMPLE_COUNT:
            # A sample's own cluster may consist of its near-duplicates, so it stands in for no new sample.
            indices = subsample_indices(len(known), MAX_CLUSTERED_SAMPLE_COUNT)
            samples = known[indices]
            to_class = functional.cosine_similarity(samples, class_sums[labels[indices]] - samples)
            to_clusters = functional.pad(samples @ clusters.T, (0, 2), value=-1).topk(2).values[:, 1]
            threshold = to_class.maximum(to_clusters).quantile(FALSE_REJECTION_RATE)
            # The target's own known samples stay above the threshold.
            self.least_cosine = threshold.minimum((samples @ self.prototypes.T).amax(1).min()) - TOLERANCE

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        if not len(self.prototypes):
            return super().forward(features, logits)
        features = functional.normalize(features - self.centre, dim=1)
        similarities, prototype_indices = (features @ self.prototypes.T).max(1)
        return self.is_unknown[prototype_indices] | (similarities < self.least_cosine)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Resize the buffers to their saved shapes. Model formats before version 3 lack `least_cosine`."""
        state_dict.setdefault(prefix + "least_cosine", self.least_cosine)
        for name, buffer in self.named_buffers():
            buffer.resize_(state_dict.get(prefix + name, buffer).shape)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _sum_groups(features: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum of `features` and the sample count for each value of `groups`."""
    sizes = groups.bincount()
    sums = features.new_zeros(len(sizes), features.shape[1])
    return sums.index_put_((groups,), features, accumulate=True), sizes


def _compute_cluster_prototypes(features: Tensor) -> Tensor:
    """Return the mean direction of each k-means cluster of at least `MIN_CLUSTER_SIZE` samples."""
    if len(features) < MIN_CLUSTER_SIZE:
        return features[:0]
    features = features[subsample_indices(len(features), MAX_CLUSTERED_SAMPLE_COUNT)]
    cluster_count = min(MAX_PROTOTYPE_COUNT, max(1, len(features) // MEAN_CLUSTER_SIZE))
    centroids = compute_kmeans_centroids(features, cluster_count)
    sums, sizes = _sum_groups(features, (features @ centroids.T).argmax(1))
    return functional.normalize(sums[sizes >= MIN_CLUSTER_SIZE])


DETECTORS: dict[str, type[Detector]] = {
    "none": Detector,
    "entropy": EntropyDetector,
    "prototypes": PrototypeDetector,
}
