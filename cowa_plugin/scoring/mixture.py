"""The Gaussian mixture for CoWA's pseudo-labels: one component per class, one EM iteration.

Classes are processed in batches. A GPU synchronizes a fixed number of times, for any number of classes.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from cowa_plugin.scoring.pca import PCA_DIM, fit_pca

RIDGE = 1e-6
# The paper's feature dimension. Above it, each component overfits the samples that initialized it.
MAX_FEATURE_DIM = 256
# Fractions of the uniform sample weight. Samples up to the first are ignored in a covariance, and samples up
# to the second are accumulated in float32. Both errors are below the rounding error of the authors' code.
NEGLIGIBLE_WEIGHT, MAX_FLOAT32_WEIGHT = 1e-6, 0.25
# The maximum size of an intermediate tensor, in elements. On a CPU, it must fit in the cache.
CPU_BLOCK_SIZE, GPU_BLOCK_SIZE = 2**19, 2**25
# On a CPU, symmetric and triangular products are computed in bands, which skips most of one triangle.
COVARIANCE_BAND_WIDTH, WHITENING_BAND_WIDTH = 64, 32


def compute_log_posterior(features: Tensor, logits: Tensor) -> Tensor:
    """Return `log p_data` (Eq. 13) as N x K, for a mixture on `features` initialized from `logits`.

    Weights stay in log space until they are normalized, so an empty class needs no special case.
    """
    if features.shape[1] > MAX_FEATURE_DIM:
        features = fit_pca(features, PCA_DIM)(features)
    features = functional.normalize(features.float(), dim=1)
    features -= features.mean(0)
    log_responsibilities = _run_initial_e_step(features, logits.float().log_softmax(1))
    log_counts = log_responsibilities.logsumexp(1, keepdim=True)
    weights = log_responsibilities.softmax(1)
    means = weights @ features
    thresholds = MAX_FLOAT32_WEIGHT / len(features), NEGLIGIBLE_WEIGHT / len(features)
    sample_counts = torch.stack([(weights > threshold).sum(1) for threshold in thresholds], 1).cpu()
    log_densities = log_responsibilities  # Reuses the memory.
    for classes in _split_range(features, 0, len(means), features.shape[1] ** 2):
        cholesky = _compute_cholesky(features, weights[classes], means[classes], sample_counts[classes])
        log_densities[classes] = _compute_log_density(features, means[classes], cholesky)
    return log_densities.add_(log_counts).log_softmax(0).T


def _run_initial_e_step(features: Tensor, log_weights: Tensor) -> Tensor:
    """Return the K x N log responsibilities of centered `features` under the initial mixture.

    Component c starts with the unweighted covariance about its mean, which is S + m_c m_c^T for the
    covariance S of all samples. One factorization therefore covers every class (Sherman-Morrison).
    """
    sample_count, feature_dim = features.shape
    uniform_weights = features.new_full((1, sample_count), 1 / sample_count)
    origin, sample_counts = features.new_zeros(1, feature_dim), torch.full((1, 2), sample_count)
    (cholesky,) = _compute_cholesky(features, uniform_weights, origin, sample_counts)
    means = (log_weights.softmax(0).T @ features).double()
    precision_means = torch.cholesky_solve(means.T, cholesky).T
    mean_norms = (precision_means * means).sum(1, keepdim=True).float()
    products = precision_means.float() @ features.T
    # The squared Mahalanobis distance, minus the term that is constant across classes.
    distances = (products - mean_norms).square_().div_(-1 - mean_norms)
    distances.sub_(products, alpha=2).add_(mean_norms + mean_norms.log1p())
    return distances.div_(-2).add_(log_weights.logsumexp(0)[:, None]).log_softmax(0)


def _split_range(features: Tensor, start: int, stop: int, item_size: int) -> list[slice]:
    """Split a range of items with `item_size` elements each into blocks for the device of `features`."""
    step = max(1, (CPU_BLOCK_SIZE if features.is_cpu else GPU_BLOCK_SIZE) // item_size)
    return [slice(*bounds) for bounds in pairwise([*range(start, stop, step), stop])]


def _get_bands(features: Tensor, band_width: int) -> list[tuple[int, int]]:
    feature_dim = features.shape[1]
    step = band_width if features.is_cpu else feature_dim
    return list(pairwise([*range(0, feature_dim, step), feature_dim]))


def _compute_cholesky(features: Tensor, weights: Tensor, means: Tensor, sample_counts: Tensor) -> Tensor:
    """Return the C x D x D float64 Cholesky factors of the covariances about `means`, for C x N `weights`.

    `sample_counts` is C x 2, on the CPU. It counts the float64 weights and the non-negligible weights.
    """
    feature_dim = features.shape[1]
    covariances = features.new_zeros(len(means), feature_dim, feature_dim, dtype=torch.float64)
    covariances.diagonal(dim1=1, dim2=2).add_(RIDGE)
    for classes in _split_range(features, 0, len(means), features.numel()):
        float64_count, sample_count = sample_counts[classes].amax(0).tolist()
        top_weights, indices = weights[classes].topk(sample_count)
        scales = top_weights.sqrt_()[:, :, None]
        sample_ranges = {torch.float64: (0, float64_count), torch.float32: (float64_count, sample_count)}
        for dtype, bounds in sample_ranges.items():
            for samples in _split_range(features, *bounds, len(indices) * feature_dim):
                block = functional.embedding(indices[:, samples], features)
                block = block.sub_(means[classes, None]).mul_(scales[:, samples]).to(dtype)
                for start, stop in _get_bands(features, COVARIANCE_BAND_WIDTH):
                    covariances[classes, start:stop, :stop] += block[:, :, start:stop].mT @ block[:, :, :stop]
    # It reads only the lower triangle. `RIDGE` makes the error check, a synchronization, unnecessary.
    return torch.linalg.cholesky_ex(covariances).L


def _compute_log_density(features: Tensor, means: Tensor, cholesky: Tensor) -> Tensor:
    """Return Eq. 12 without its constant, as C x N. After the factorization, float32 is sufficient."""
    identity = torch.eye(features.shape[1], device=features.device)
    whitening = torch.linalg.solve_triangular(cholesky.float(), identity, upper=False)
    # In homogeneous coordinates, one matrix product centers and whitens a band for all classes.
    whitening = torch.cat([-(whitening * means[:, None]).sum(2, keepdim=True), whitening], 2)
    points = functional.pad(features, (1, 0), value=1)
    distances = features.new_zeros(len(features), len(means))
    for start, stop in _get_bands(features, WHITENING_BAND_WIDTH):
        band = whitening[:, start:stop, : stop + 1].flatten(0, 1)
        for samples in _split_range(features, 0, len(features), len(band)):
            whitened = (points[samples, : stop + 1] @ band.T).unflatten(1, (len(means), -1))
            distances[samples] += torch.linalg.vector_norm(whitened, dim=2).square_()
    return distances.T.div_(-2).sub_(cholesky.diagonal(dim1=1, dim2=2).log().sum(1, keepdim=True))
