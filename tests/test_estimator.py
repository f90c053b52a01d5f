"""Tests of `Adapter` and `AdaptedClassifier` in scikit-learn's utilities."""

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import get_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_html_repr
from sklearn.utils.validation import check_is_fitted
from support import make_clusters, make_linear_head

from cowa_plugin import AdaptedClassifier, Adapter, CowaError

FEATURES, _, LABELS = (tensor.numpy() for tensor in make_clusters((30, 30, 30), 3))
CLASSES = ["dog", "ant", "cat"]


def test_adapter_follows_estimator_contract():
    adapter = Adapter("cowa", seed=1, epochs=1)
    assert repr(adapter) == "Adapter(epochs=1, method='cowa', seed=1)"
    assert not hasattr(adapter, "model_")
    adapter.fit(make_linear_head(3), FEATURES)
    assert "cowa" in estimator_html_repr(adapter)
    assert adapter.classes_.tolist() == [0, 1, 2]
    assert adapter.score(FEATURES, LABELS) == get_scorer("accuracy")(adapter, FEATURES, LABELS) == 1
    assert CalibratedClassifierCV(FrozenEstimator(adapter)).fit(FEATURES, LABELS).score(FEATURES, LABELS) == 1
    with pytest.raises(CowaError, match=r"got ndarray.*AdaptedClassifier"):
        adapter.fit(FEATURES, LABELS)


def test_adapter_is_not_fitted_after_failed_fit():
    adapter = Adapter("source-only").fit(make_linear_head(3), FEATURES)
    with pytest.raises(CowaError, match="fails on a batch"):
        adapter.fit(make_linear_head(3), FEATURES[:, :5])
    with pytest.raises(NotFittedError):
        check_is_fitted(adapter)


def test_adapted_classifier_adapts_in_pipeline_without_labels():
    classifier = AdaptedClassifier(make_linear_head(3, offset=4.5), Adapter("cowa"))
    pipeline = make_pipeline(FunctionTransformer(np.negative), classifier)
    pipeline.set_params(adaptedclassifier__adapter__epochs=10).fit(-FEATURES)
    assert len(classifier.adapter_.history_) == 10
    assert (
        pipeline.score(-FEATURES, LABELS)
        > 0.98
        > (classifier.adapter_.before_.labels.numpy() == LABELS).mean()
    )
    assert pipeline.transform(-FEATURES).shape == (90, 32)


@pytest.mark.parametrize("ensemble", [True, False])
@pytest.mark.parametrize("class_count", [2, 3])
def test_adapted_classifier_calibrates_with_unsorted_class_names(class_count, ensemble):
    features, names = FEATURES[: 30 * class_count], np.repeat(CLASSES[:class_count], 30)
    adapter = Adapter("cowa", epochs=1)
    classifier = AdaptedClassifier(make_linear_head(class_count), adapter, CLASSES[:class_count])
    calibrated = CalibratedClassifierCV(classifier, cv=2, ensemble=ensemble).fit(features, names)
    assert calibrated.score(features, names) == 1
    probabilities = classifier.fit(features).predict_proba(features)
    assert classifier.classes_[probabilities.argmax(1)].tolist() == names.tolist()


def test_adapted_classifier_names_unknown_samples():
    classifier = AdaptedClassifier(make_linear_head(2), Adapter("cowa", "oda", epochs=1), CLASSES[:2])
    assert classifier.fit(FEATURES).score(FEATURES, np.array([*CLASSES[:2], "unknown"])[LABELS]) > 0.9
