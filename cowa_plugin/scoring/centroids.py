"""Class centroids and k-means, including SHOT's pseudo-labels."""

import torch
from torch import Tensor
from torch.nn import functional

KMEANS_ITERATION_COUNT = 20


def compute_kmeans_centroids(features: Tensor, count: int) -> Tensor:
    """Return the L2-normalized centroids of k-means, computed on the device of `features`."""
    centroids = features[torch.randperm(len(features))[:count]]
    previous_assignments = None
    for _ in range(KMEANS_ITERATION_COUNT):
        assignments = torch.addmm(centroids.square().sum(1), features, centroids.T, alpha=-2).argmin(1)
        if previous_assignments is not None and torch.equal(assignments, previous_assignments):
            break
        previous_assignments = assignments
        memberships = functional.one_hot(assignments, len(centroids)).float().T
        sizes = memberships.sum(1, keepdim=True)
        centroids = centroids.where(sizes == 0, memberships @ features / sizes.clamp_min(1))
    return functional.normalize(centroids, dim=1)


def compute_centroid_similarities(features: Tensor, class_weights: Tensor) -> Tensor:
    """Return the N x K cosine similarities of `features` to the centroids under N x K `class_weights`."""
    features = functional.normalize(features, dim=1)
    return features @ functional.normalize(class_weights.T.to(features.dtype) @ features, dim=1).T


def predict_centroid_labels(features: Tensor, logits: Tensor, threshold: int = 0) -> Tensor:
    """Return each sample's nearest centroid among the classes with more than `threshold` samples."""
    padded_features = functional.pad(features, (0, 1), value=1.0)
    class_weights, labels = logits.softmax(1), logits.argmax(1)
    for _ in range(2):
        class_counts = labels.bincount(minlength=logits.shape[1])
        # If no class exceeds the threshold, every non-empty class is eligible.
        is_eligible = class_counts > (threshold if class_counts.max() > threshold else 0)
        similarities = compute_centroid_similarities(padded_features, class_weights)
        labels = similarities.masked_fill(~is_eligible, -torch.inf).argmax(1)
        class_weights = functional.one_hot(labels, logits.shape[1])
    return labels
