"""The gap between two domains in feature space: the proxy A-distance and t-SNE."""

import numpy as np
from torch import Tensor

FOLD_COUNT = 5
PERPLEXITY = 30


def compute_a_distance(source: Tensor, target: Tensor) -> float | None:
    """Return the proxy A-distance `2 (1 - 2 error)` between `source` and `target` features.

    `error` is the cross-validated balanced error of a linear domain classifier. The distance ranges from 0,
    for indistinguishable domains, to 2. It is `None` if a domain has fewer than `FOLD_COUNT` samples.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if min(len(source), len(target)) < FOLD_COUNT:
        return None
    features = np.concatenate([source, target])
    is_target = np.repeat([0, 1], [len(source), len(target)])
    classifier = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=1000))
    accuracies = cross_val_score(classifier, features, is_target, cv=FOLD_COUNT, scoring="balanced_accuracy")
    return max(0.0, 2 * (1 - 2 * float(1 - accuracies.mean())))


def compute_tsne(features: Tensor) -> np.ndarray:
    """Return the N x 2 t-SNE embedding of `features` under the cosine metric."""
    from sklearn.manifold import TSNE

    if len(features.unique(dim=0)) < 3 or features.shape[1] < 2:  # The features do not span a plane.
        return np.zeros((len(features), 2))
    perplexity = min(PERPLEXITY, (len(features) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, metric="cosine", random_state=0)
    return tsne.fit_transform(features.numpy()).astype(float)
