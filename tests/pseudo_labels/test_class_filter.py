"""Tests of the class filters for partial-set adaptation."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from support import make_clusters, make_linear_head, predict_pseudo_labels

from cowa_plugin import Adapter
from cowa_plugin.scoring.class_filter import filter_classes_by_size


def filter_classes(features, logits):
    return predict_pseudo_labels(features, logits, filters_classes=True)


def get_true_indices(mask):
    return mask.nonzero()[:, 0].tolist()


@pytest.mark.parametrize("present_count", [1, 3, 10, 20])
def test_class_filter_retains_present_classes(present_count):
    features, logits, _ = make_clusters([25] * present_count, 20)
    assert get_true_indices(filter_classes(features, logits).class_mask) == list(range(present_count))


def test_class_filter_retains_well_separated_minority_class():
    features, logits, _ = make_clusters([60, 60, 60, 2], 10)
    pseudo_labels = filter_classes(features, logits)
    assert get_true_indices(pseudo_labels.class_mask) == [0, 1, 2, 3]
    assert get_true_indices(pseudo_labels.majority_class_mask) == [0, 1, 2]


def test_class_filter_retains_classes_smaller_than_neighbor_count():
    features, logits, _ = make_clusters(range(10, 0, -1), 31)
    features += 0.17  # A global domain shift, which raises the cosine similarity between all classes.
    assert get_true_indices(filter_classes(features, logits).class_mask) == list(range(10))


def test_class_filter_drops_class_predicted_only_on_cluster_boundary():
    features, logits, _ = make_clusters([60, 60, 60], 10)
    logits[:10, 7] = logits[:10, 0] + 0.5
    assert (logits.argmax(1) == 7).sum() == 10
    assert get_true_indices(filter_classes(features, logits).class_mask) == [0, 1, 2]


def test_class_filter_drops_only_missing_classes_when_few_are_missing():
    features, logits, _ = make_clusters([25] * 18, 20)
    assert get_true_indices(filter_classes(features, logits).class_mask) == list(range(18))


def test_partial_set_retains_rare_class_beside_equal_classes():
    features, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    features, labels = torch.tensor(features[order] / 16).float(), labels[order]
    regression = LogisticRegression(max_iter=300).fit(features[:900], labels[:900])
    head = torch.nn.Linear(64, 10)
    head.load_state_dict(
        {"weight": torch.tensor(regression.coef_), "bias": torch.tensor(regression.intercept_)}
    )
    class_sizes = {0: 60, 1: 60, 2: 60, 3: 60, 4: 60, 8: 5}
    indices = [900 + np.flatnonzero(labels[900:] == label)[:size] for label, size in class_sizes.items()]
    adapter = Adapter(setting="pda").fit(head, features[np.concatenate(indices)])
    assert (adapter.after_.labels[-5:] == 8).sum() >= 3


def test_dropped_class_is_not_predicted_when_all_logits_are_very_low():
    features, _, labels = make_clusters([50] * 3, 5)
    head = make_linear_head(5)
    head.weight.data *= 100
    head.bias.data -= 2e4
    adapter = Adapter(setting="pda", epochs=2).fit(head, features)
    assert get_true_indices(adapter.model_.kept) == [0, 1, 2]
    assert torch.equal(adapter.after_.labels, labels)


def test_size_filter_drops_classes_below_threshold():
    features, logits, _ = make_clusters([100, 100, 20], 3)
    assert get_true_indices(filter_classes_by_size(features, logits, threshold=0.1)) == [0, 1, 2]
    assert get_true_indices(filter_classes_by_size(features, logits, threshold=0.7)) == [0, 1]
    assert len(get_true_indices(filter_classes_by_size(features, logits, threshold=50))) == 1


@pytest.mark.parametrize("features", [torch.ones(1, 4), torch.ones(7, 4), torch.zeros(20, 4)])
def test_class_filters_retain_predicted_class_when_features_are_degenerate(features):
    logits = torch.tensor([0.0, 3.0, 0.0]).repeat(len(features), 1)
    assert get_true_indices(filter_classes(features, logits).majority_class_mask) == [1]
    assert get_true_indices(filter_classes_by_size(features, logits, 0.5)) == [1]
