"""Detection of covariate and label shift, from per-class aggregates of a reference domain's features."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cowa_plugin.scoring.pca import subsample_indices

MIN_CLASS_SIZE = 3  # A stored mean is never one image's features.
MIN_SAMPLE_COUNT = 16
SIGNIFICANCE_LEVEL = 0.001
MIN_MEAN_SHIFT = 0.02  # Relative to the within-class variance.
# In total variation distance. The prior's estimate is much less accurate under a covariate shift.
MIN_PRIOR_SHIFT, MIN_PRIOR_SHIFT_UNDER_COVARIATE_SHIFT = 0.1, 0.3


class DomainStatistics(NamedTuple):
    """Aggregates of unit-length backbone features. Field names are keys in a saved model's weights file."""

    counts: Tensor
    """The size of each of the K classes and "unknown", with 0 for a class under `MIN_CLASS_SIZE`."""
    means: Tensor
    """(K + 1) x D class means."""
    variances: Tensor
    """The total variance of each class."""
    effective_dim: Tensor
    """`tr(S)^2 / tr(S^2)` for the within-class covariance `S`: the degrees of freedom of a distance."""

    @classmethod
    def from_features(cls, features: Tensor, labels: Tensor, class_count: int) -> Self | None:
        """Aggregate N x D `features` by their `labels`. Return `None` if they are too few."""
        labels = labels % (class_count + 1)
        counts = labels.bincount(minlength=class_count + 1)
        counts *= counts >= MIN_CLASS_SIZE
        if counts.sum() < MIN_SAMPLE_COUNT:
            return None
        mask = counts[labels] > 0
        features, labels = functional.normalize(features[mask].float()), labels[mask]
        means = features.new_zeros(len(counts), features.shape[1]).index_add_(0, labels, features)
        means /= counts.clamp_min(1)[:, None]
        residuals = features - means[labels]
        variances = labels.bincount(residuals.square().sum(1), len(counts)) / (counts - 1).clamp_min(1)
        samples = residuals[subsample_indices(len(residuals), 1024)].double()
        gram = samples @ samples.T
        mean_square = (gram.square().sum() - gram.diag().square().sum()) / (len(gram) * (len(gram) - 1))
        effective_dim = (gram.diag().mean().square() / mean_square).nan_to_num(1, 1).clamp_min(1)
        return cls(counts, means, variances, effective_dim.float())


class CovariateShift(NamedTuple):
    size: float
    is_detected: bool
    class_prior: Tensor
    """The K + 1 weights of the nearest mixture."""


def detect_covariate_shift(reference: DomainStatistics | None, features: Tensor) -> CovariateShift | None:
    """Test whether the mean of `features` differs from every mixture of the reference's classes.

    The size is the squared distance to the nearest mixture, less its expected sampling error, over the
    within-class variance. A change of the class prior alone leaves it at 0. The result is `None` if there is
    no reference, or too few features.
    """
    if not reference or len(features) < MIN_SAMPLE_COUNT:
        return None
    from scipy.optimize import nnls
    from scipy.stats import chi2

    counts, means, variances = (values[reference.counts > 0].double().numpy() for values in reference[:3])
    differences = means - functional.normalize(features.float()).mean(0).double().numpy()
    # Up to their scale, these weights give the point of the convex hull that is nearest to the target's mean.
    system = np.vstack([differences.T, np.ones(len(means))])
    weights = nnls(system, np.append(np.zeros(means.shape[1]), 1))[0]
    weights /= weights.sum()
    distance = np.square(weights @ differences).sum()
    variance = max(weights @ variances, 1e-6)
    noise = variance / len(features) + weights**2 @ (variances / counts)
    size, dim = float(max(0, distance - noise) / variance), float(reference.effective_dim)
    is_significant = chi2.sf(dim * distance / noise, dim) < SIGNIFICANCE_LEVEL
    class_prior = torch.zeros(len(reference.counts))
    class_prior[reference.counts > 0] = torch.tensor(weights).float()
    return CovariateShift(size, bool(is_significant and size >= MIN_MEAN_SHIFT), class_prior)


def detect_label_shift(
    reference: DomainStatistics, shift: CovariateShift, class_prior: Tensor, sample_count: int
) -> tuple[float, bool]:
    """Return the total variation distance of `class_prior` from the reference's, and the test's result."""
    from scipy.stats import chi2_contingency

    table = torch.stack([reference.counts.double(), sample_count * class_prior.double()])
    size = float(functional.normalize(table, p=1).diff(dim=0).abs().sum() / 2)
    is_significant = chi2_contingency(table[:, table.sum(0) > 0]).pvalue < SIGNIFICANCE_LEVEL
    min_size = MIN_PRIOR_SHIFT_UNDER_COVARIATE_SHIFT if shift.is_detected else MIN_PRIOR_SHIFT
    return size, bool(is_significant and size >= min_size)
