"""A classifier with scikit-learn's `fit(X)`, for pipelines and meta-estimators."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.validation import check_is_fitted
from torch import nn

from cowa_plugin.adapter import Adapter
from cowa_plugin.data.containers import Data
from cowa_plugin.errors import CowaError
from cowa_plugin.scoring import UNKNOWN


class AdaptedClassifier(ClassifierMixin, BaseEstimator):
    """Binds a source model to an `Adapter`, so that `fit` takes only the target.

    Args:
        model: The source model, as for `Adapter.fit`. It is not modified.
        adapter: The method and its options, which a search sets as `adapter__epochs`. Default: `Adapter()`.
        classes: The K distinct labels, in logit order. The default is 0 to K - 1.

    Attributes:
        adapter_: The fitted copy of `adapter`.
        classes_: The sorted labels, which is the column order of `predict_proba`.

    Example:
        >>> pipeline = make_pipeline(Normalizer(), AdaptedClassifier(head)).fit(embeddings)
    """

    def __init__(
        self, model: nn.Module, adapter: Adapter | None = None, classes: Sequence[Any] | None = None
    ) -> None:
        self.model = model
        self.adapter = adapter
        self.classes = classes

    def fit(self, X: Data, y: object = None) -> Self:  # noqa: N803
        """Adapt a copy of `model` to `X`, in any format that `Adapter.fit` accepts. `y` is ignored."""
        if self.classes is not None and len(set(self.classes)) < len(self.classes):
            raise CowaError(f"classes must be distinct, got {self.classes}")
        names = None if self.classes is None else list(map(str, self.classes))
        self.adapter_ = clone(self.adapter or Adapter()).fit(self.model, X, classes=names)
        self._labels = np.asarray(self.adapter_.classes_ if self.classes is None else self.classes)
        self.classes_ = np.sort(self._labels)
        return self

    def predict(self, X: Data) -> np.ndarray:  # noqa: N803
        """Return N labels. An unknown sample gets -1, or `"unknown"` if `classes` are strings."""
        check_is_fitted(self)
        unknown_label = UNKNOWN if self._labels.dtype.kind in "iuf" else "unknown"
        indices = self.adapter_.predict(X)
        return (np.append(self._labels, unknown_label) if UNKNOWN in indices else self._labels)[indices]

    def predict_proba(self, X: Data) -> np.ndarray:  # noqa: N803
        """Return N x K probabilities, in the order of `classes_`."""
        check_is_fitted(self)
        return self.adapter_.predict_proba(X)[:, self._labels.argsort()]

    def transform(self, X: Data) -> np.ndarray:  # noqa: N803
        """Return the N x D input of the adapted model's head."""
        check_is_fitted(self)
        return self.adapter_.transform(X)
