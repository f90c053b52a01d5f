"""Tests for the validation split of source training."""

import numpy as np
import pytest
import torch

from cowa_plugin.data.inputs import FeatureBatchSource, ImageBatchSource, LabeledBatchSource
from cowa_plugin.data.validation import split_validation_indices
from cowa_plugin.data.views import Preprocessing
from cowa_plugin.methods.supervised import Supervised, SupervisedConfig
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.seeding import use_seed

CPU = torch.device("cpu")


def make_videos(frame_count, as_images=False):
    """Return 16 videos in two classes. Sample `index` is a frame of video `index // frame_count`."""
    generator = np.random.default_rng(0)
    scenes = generator.integers(10, 245, (16, 16, 16, 3)).repeat(frame_count, 0)
    pixels = (scenes + generator.normal(0, 2, scenes.shape)).astype(np.uint8)
    indices = np.arange(len(pixels))
    if as_images:
        inputs = ImageBatchSource(pixels, indices, CPU, Preprocessing(16, 14), flip=False)
    else:
        inputs = FeatureBatchSource(pixels.reshape(len(pixels), -1).astype(np.float32), indices, CPU)
    return LabeledBatchSource(inputs, torch.tensor(indices // frame_count % 2), 2)


@pytest.mark.parametrize("as_images", [False, True])
def test_split_keeps_frames_of_each_video_together(as_images):
    with use_seed(0):
        validation_indices, training_indices = split_validation_indices(make_videos(8, as_images))
    assert len(validation_indices) == 16
    assert len(training_indices) == 112
    assert not torch.isin(validation_indices // 8, training_indices // 8).any()


def test_split_is_random_tenth_without_duplicates():
    with use_seed(0):
        expected = torch.randperm(16)
    with use_seed(0):
        validation_indices, training_indices = split_validation_indices(make_videos(1))
    assert torch.equal(validation_indices, expected[:1])
    assert torch.equal(training_indices, expected[1:])


def test_source_training_validates_on_unseen_videos():
    method = Supervised(
        SupervisedConfig(), Backbone.from_embedding_dim(768), make_videos(8), groups_duplicates=True
    )
    assert not np.isin(method.validation.inputs.indices // 8, method.inputs.indices // 8).any()
