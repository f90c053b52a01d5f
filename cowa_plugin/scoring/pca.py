"""PCA, which reduces features to a dimension where a class has enough samples for a covariance."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from cowa_plugin.seeding import use_seed

PCA_DIM = 128  # For the Gaussian mixture.
MAX_PCA_SAMPLE_COUNT = 4096  # Sufficient to estimate the components.
EMBEDDING_DIM = 64  # Per model, for `build_embeddings`.
WHITENING_POWER = 0.4  # Each component is divided by its standard deviation to this power.
MODEL_VARIANCE = 0.3  # The total variance of the source model's features. Each teacher's is 1.


def subsample_indices(count: int, max_count: int) -> Tensor:
    """Return at most `max_count` evenly spaced indices in `range(count)`."""
    return torch.linspace(0, count - 1, min(count, max_count), dtype=torch.float64).round().long()


def get_sufficient_sample_count(class_count: int) -> int:
    """Return the size of a random subset that stands in for a larger target."""
    return max(4 * MAX_PCA_SAMPLE_COUNT, 32 * class_count)


def fit_pca(features: Tensor, max_dim: int) -> Callable[[Tensor], Tensor]:
    """Return a projection onto at most `max_dim` principal components of the L2-normalized `features`."""
    samples = functional.normalize(features[subsample_indices(len(features), MAX_PCA_SAMPLE_COUNT)], dim=1)
    mean = samples.mean(0)
    with use_seed("principal axes"):
        components = torch.svd_lowrank(samples - mean, min(max_dim, *samples.shape))[2]
    return lambda batch: (functional.normalize(batch, dim=1) - mean) @ components


def build_embeddings(model_features: Tensor, teacher_features: Sequence[Tensor] = ()) -> Tensor:
    """Partially whiten and concatenate the PCA features of the source model and the teacher models."""
    parts = [normalize_variance(_whiten_features(model_features), MODEL_VARIANCE)]
    parts += [normalize_variance(_whiten_features(features), 1) for features in teacher_features]
    return torch.cat(parts, 1)


def _whiten_features(features: Tensor) -> Tensor:
    return features / (features.std(0, correction=0) + 1e-6) ** WHITENING_POWER


def normalize_variance(features: Tensor, variance: float) -> Tensor:
    """Center `features`, and scale them so that the column variances sum to `variance`."""
    centered = features - features.mean(-2, keepdim=True)
    total_variance = centered.square().sum(-1, keepdim=True).mean(-2, keepdim=True).clamp_min(1e-12)
    return centered * (variance / total_variance).sqrt()
