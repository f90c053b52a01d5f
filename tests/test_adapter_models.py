"""Tests of `cowa_plugin.adapt` on user-defined modules and datasets."""

import copy
import io

import pytest
import torch
from originals import (
    IMAGES,
    apply_weight_norm,
    build_sequential,
    build_shot_model,
    build_transformers_vit,
    calibrate_batch_norm,
    compute_logits,
)
from support import has_equal_weights, make_clusters
from torch import nn
from torch.utils.data import TensorDataset

import cowa_plugin
from cowa_plugin import CowaError, host


def run_short_adaptation(*arguments, **options):
    return cowa_plugin.adapt(*arguments, **{"device": "cpu", "epochs": 3} | options)


def make_biased_model():
    """Return a model that misclassifies many samples of class 1 as class 0."""
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 3))
    with torch.no_grad():
        model[0].weight.copy_(torch.eye(32))
        model[0].bias.zero_()
        model[1].weight.copy_(5 * torch.eye(32)[:3])
        model[1].bias.copy_(torch.tensor([4.5, 0, 0]))
    return model


@pytest.mark.parametrize("preset", [None, "paper"])
def test_adapt_improves_copy_and_preserves_original(preset):
    inputs, _, labels = make_clusters((100, 100, 100), 3)
    model = make_biased_model().train()
    original = copy.deepcopy(model)
    rng_state = torch.get_rng_state()
    with torch.no_grad():
        adapted = run_short_adaptation(model, TensorDataset(inputs, labels), preset=preset, epochs=25)
    source_accuracy, adapted_accuracy = (
        (classifier(inputs).argmax(1) == labels).float().mean() for classifier in (model, adapted)
    )
    assert adapted_accuracy > 0.98 > 0.9 > source_accuracy
    assert has_equal_weights(model, original)
    assert model.training
    assert not adapted.training
    assert model[0].weight.grad is None
    assert torch.equal(rng_state, torch.get_rng_state())
    assert has_equal_weights(
        adapted, run_short_adaptation(model, list(inputs.numpy()), preset=preset, epochs=25)
    ), "the dataset's labels must not affect adaptation"
    torch.save(adapted, io.BytesIO())


def test_adapt_supports_partial_and_open_sets():
    inputs, _, _ = make_clusters((60, 60), 3)
    model = nn.Linear(32, 3, bias=False)
    model.weight.data = 5 * torch.eye(32)[:3]
    assert run_short_adaptation(model, inputs, setting="pda").kept.tolist() == [True, True, False]
    inputs, _, labels = make_clusters((60, 60, 60, 60), 3)
    adapted = run_short_adaptation(model, inputs, setting="oda")
    assert (
        adapted.decide(*adapted.outputs(inputs)) == labels.masked_fill(labels == 3, -1)
    ).float().mean() > 0.95


@pytest.mark.parametrize("preset", [None, "paper"])
def test_adapt_accepts_tllib_classifier_and_saved_model(model_directory, tmp_path, preset):
    tllib_classifier = host.load("alignment.dann").ImageClassifier(host.load("vision.models").resnet18(), 4)
    images = torch.randn(6, 3, 14, 14)
    assert run_short_adaptation(tllib_classifier, images, "shot", preset=preset, epochs=1)(images).shape == (
        6,
        4,
    )
    saved_model, classes = cowa_plugin.load_model(model_directory)
    adapted = run_short_adaptation(saved_model, images, preset=preset)
    cowa_plugin.save_model(adapted, classes, tmp_path)
    assert torch.allclose(cowa_plugin.load_model(tmp_path)[0](images), adapted(images), atol=1e-5)


@pytest.mark.parametrize("preset", [None, "paper"])
def test_adapt_trains_model_that_flattens_with_view(preset):
    class LeNet(nn.Sequential):
        def forward(self, images):
            return self[1](self[0](images).view(len(images), -1))

    images = torch.randn(8, 3, 8, 10)
    model = LeNet(nn.Conv2d(3, 2, 3), nn.Linear(96, 3))
    assert not torch.allclose(
        run_short_adaptation(model, images, "cowa", preset=preset)(images), model(images)
    )


def test_adapt_preserves_probabilities_when_model_ends_in_softmax():
    inputs = make_clusters((9, 9, 9), 3)[0]
    model = make_biased_model().append(nn.Softmax(1))
    assert torch.allclose(
        run_short_adaptation(model, inputs, epochs=0)(inputs).softmax(1), model(inputs), atol=1e-5
    )


def make_weight_norm_model():
    return build_sequential(
        hidden=apply_weight_norm(nn.Linear(32, 8)), fc=apply_weight_norm(nn.Linear(8, 3), dim=None)
    )


@pytest.mark.parametrize("preset", [None, "paper"])
@pytest.mark.parametrize(
    ("build_model", "inputs"),
    [
        (lambda: calibrate_batch_norm(build_shot_model()), IMAGES),
        (lambda: build_transformers_vit()[0], IMAGES),
        (make_weight_norm_model, IMAGES[:, 0, 0]),
        (lambda: nn.DataParallel(make_biased_model()), IMAGES[:, 0, 0]),
        (lambda: nn.Linear(32, 3, bias=False), IMAGES[:, 0, 0]),
    ],
    ids=["shot", "transformers", "weight_norm", "parallel", "no bias"],
)
def test_export_returns_original_class_with_adapted_weights(build_model, inputs, preset):
    model = build_model()
    adapter = cowa_plugin.Adapter("cowa", preset=preset, device="cpu", epochs=2, lr=1e-3).fit(model, inputs)
    exported = adapter.export()
    expected_logits = compute_logits(adapter.model_, inputs)
    assert type(exported) is type(model)
    assert repr(exported) == repr(model)
    assert not torch.allclose(compute_logits(model, inputs), expected_logits, atol=1e-4)
    model.load_state_dict(exported.state_dict())
    assert torch.allclose(compute_logits(model, inputs), expected_logits, atol=1e-4)


def test_export_preserves_frozen_layers_exactly():
    model = calibrate_batch_norm(build_shot_model())
    for module in (model.F.layer1, model.C):
        module.requires_grad_(False)
    exported = cowa_plugin.Adapter("cowa", preset="paper", epochs=1).fit(model, IMAGES).export()
    assert has_equal_weights(exported.F.layer1, model.F.layer1)
    assert has_equal_weights(exported.C, model.C)
    assert not has_equal_weights(exported.B, model.B)
    assert [parameter.requires_grad for parameter in exported.parameters()] == [
        parameter.requires_grad for parameter in model.parameters()
    ]


def test_export_supports_single_logit_and_rejects_class_mask_without_bias():
    inputs = make_clusters((60, 60), 3)[0]
    adapter = cowa_plugin.Adapter("cowa", epochs=1).fit(nn.Sequential(nn.Linear(32, 1), nn.Sigmoid()), inputs)
    assert compute_logits(adapter.export(), inputs)[:, 0] == pytest.approx(
        adapter.predict_proba(inputs)[:, 1], abs=1e-5
    )
    model = nn.Linear(32, 3, bias=False)
    model.weight.data = 5 * torch.eye(32)[:3]
    with pytest.raises(CowaError, match="has no bias"):
        cowa_plugin.Adapter("cowa", "pda", epochs=1).fit(model, inputs).export()


def test_jmds_ignores_caller_autocast():
    features, logits, _ = make_clusters((40, 40, 40), 3, noise=0.4)
    with torch.autocast("cpu", torch.bfloat16):
        autocast_outputs = cowa_plugin.jmds(features, logits)
    assert all(map(torch.equal, autocast_outputs, cowa_plugin.jmds(features, logits), strict=True))


@pytest.mark.parametrize(
    ("model", "dataset", "options", "expected_message"),
    [
        (make_biased_model(), [], {}, "must be non-empty"),
        (make_biased_model(), ["a.png"], {}, "no image preprocessing"),
        (make_biased_model(), torch.ones(4, 32, dtype=torch.uint8), {}, "yields torch.uint8"),
        (make_biased_model(), [torch.ones(32), torch.ones(31)], {}, "must have one shape"),
        (make_biased_model(), torch.ones(4, 7), {}, "fails on a batch"),
        (make_biased_model(), [torch.ones(32), torch.full((32,), torch.nan)], {}, "NaN"),
        (make_biased_model().append(nn.Tanh()), torch.ones(4, 32), {}, "logits of a Linear layer"),
        (make_biased_model(), torch.ones(4, 32), {"setting": "open"}, "unknown setting"),
        (make_biased_model(), torch.ones(4, 32), {"epoch": 1}, "did you mean epochs"),
    ],
)
def test_adapt_raises_descriptive_error_when_input_is_invalid(model, dataset, options, expected_message):
    with pytest.raises(CowaError, match=expected_message):
        run_short_adaptation(model, dataset, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_adapt_restores_original_device(preset):
    inputs, _, labels = make_clusters((100, 100, 100), 3)
    adapted = run_short_adaptation(
        make_biased_model(), inputs, setting="oda", device="cuda", preset=preset, epochs=10
    )
    assert (adapted(inputs).argmax(1) == labels).float().mean() > 0.9
