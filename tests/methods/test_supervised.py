"""Tests of source model training."""

import numpy as np
import pytest
import torch
from support import make_clusters

from cowa_plugin.data.inputs import FeatureBatchSource, LabeledBatchSource
from cowa_plugin.methods.supervised import Supervised, SupervisedConfig
from cowa_plugin.models.backbone import Backbone


@pytest.mark.parametrize(
    ("epoch_count", "expected_epochs"),
    [(3, [1, 2, 3]), (15, [2, 3, 5, 6, 8, 9, 11, 12, 14, 15]), (100, list(range(10, 101, 10)))],
)
def test_source_validation_runs_at_ten_evenly_spaced_epochs(epoch_count, expected_epochs):
    features, _, labels = make_clusters((10, 10), 2)
    inputs = FeatureBatchSource(features.numpy(), np.arange(len(features)), torch.device("cpu"))
    backbone = Backbone.from_embedding_dim(features.shape[1])
    method = Supervised(SupervisedConfig(epochs=epoch_count), backbone, LabeledBatchSource(inputs, labels, 2))
    validated_epochs = []
    for method.epoch in range(epoch_count):
        method.best_accuracy.fill_(-1)
        method.end_epoch()
        if method.best_accuracy >= 0:
            validated_epochs.append(method.epoch + 1)
    assert validated_epochs == expected_epochs
