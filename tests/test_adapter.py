"""Tests of `cowa_plugin.Adapter` and its hyperparameters."""

import json
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from sklearn.base import clone
from support import get_run_flags, has_equal_weights, make_clusters, make_linear_head, read_csv
from torch import nn

import cowa_plugin
from cowa_plugin import CowaError
from cowa_plugin.config import apply_overrides
from cowa_plugin.data.views import Preprocessing
from cowa_plugin.methods import METHODS, source_free
from cowa_plugin.methods.cowa import Cowa, CowaConfig
from cowa_plugin.methods.supervised import Supervised
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.backbones import BACKBONES, create_backbone
from cowa_plugin.models.classifier import create_source_classifier


def make_biased_head():
    """Return a linear head that misclassifies many samples as class 0."""
    return make_linear_head(3, offset=4.5)


def test_adapter_follows_scikit_learn_api_on_embeddings():
    (features, _, true_labels), (test_features, _, _) = (
        make_clusters((100, 100, 100), 3, seed=seed) for seed in (0, 1)
    )
    adapter = clone(cowa_plugin.Adapter("cowa", device="cpu", epochs=1).set_params(epochs=10, seed=3))
    with pytest.raises(CowaError, match="not fitted"):
        adapter.predict(features)
    assert adapter.fit(make_biased_head(), features.double().numpy()) is adapter
    assert len(adapter.history_) == 10
    assert adapter.get_params()["seed"] == 3
    assert torch.equal(adapter.before_.labels, make_biased_head()(features).argmax(1))
    assert (
        (adapter.after_.labels == true_labels).float().mean()
        > 0.98
        > 0.9
        > (adapter.before_.labels == true_labels).float().mean()
    )
    labels = adapter.predict(test_features)
    probabilities = adapter.predict_proba(test_features.numpy())
    assert (labels == true_labels.numpy()).mean() > 0.98
    assert probabilities == pytest.approx(adapter.model_(test_features).softmax(1).detach().numpy(), abs=1e-5)
    assert np.array_equal(pickle.loads(pickle.dumps(adapter)).predict(test_features), labels)


def test_adapter_history_records_loss_terms_by_name():
    (epoch_losses,) = (
        cowa_plugin.Adapter("cowa", epochs=1)
        .fit(make_biased_head(), make_clusters((40, 40, 40), 3)[0])
        .history_
    )
    assert epoch_losses.pop("loss") == pytest.approx(sum(epoch_losses.values()))
    assert list(epoch_losses) == ["view", "second_view", "mixup"]


def test_adapter_matches_cli_when_input_is_image_directory(
    run_adapt, model_directory, dataset_root, tmp_path
):
    run_adapt(dataset_root / "night", "--method", "cowa")
    source_model, classes = cowa_plugin.load_model(model_directory)
    rows = read_csv(tmp_path / "out/predictions.csv")
    adapter = cowa_plugin.Adapter("cowa", device="cpu", epochs=2).fit(source_model, dataset_root / "night")
    assert has_equal_weights(adapter.model_, cowa_plugin.load_model(tmp_path / "out/model")[0])
    assert [classes[label] for label in adapter.predict(dataset_root / "night")] == [
        row["label"] for row in rows
    ]
    with pytest.raises(CowaError, match="pass a dataset"):
        adapter.fit(make_biased_head(), dataset_root / "night")


def test_adapt_preserves_frozen_layers():
    frozen_layers = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)).requires_grad_(False)
    model = nn.Sequential(frozen_layers, nn.Linear(32, 16), nn.Linear(16, 3))
    adapted = cowa_plugin.adapt(model, make_clusters((40, 40, 40), 3)[0], "cowa", preset="paper", epochs=2)
    layers = next(
        module for module in adapted.modules() if isinstance(module, nn.Sequential) and len(module) == 3
    )
    assert has_equal_weights(layers[0], frozen_layers)
    assert not has_equal_weights(layers[1], model[1])


def test_fine_tuning_uses_random_crops_when_model_is_multiscale(run_cli, dataset_root, monkeypatch):
    flags = ["--backbone", "mobilenetv3_small_100.lamb_in1k", "--epochs", 1, "--out", "model"]
    run_cli("train", "--images", dataset_root / "night", *flags)
    views = []

    class ViewRecorder(source_free.SourceFreeMethod):
        def losses(self, indices):
            views.extend(self.inputs.train_view(indices) for _ in range(2))
            yield self.model(views[0]).mean()

    monkeypatch.setitem(METHODS._items, "spy", ViewRecorder)
    flags = ["--method", "spy", "--preset", "paper", "--epochs", 1, "--out", "out"]
    assert run_cli("adapt", "--model", "model", "--images", dataset_root / "night/ant", *flags)[0] == 0
    assert not torch.equal(*views)


def test_train_uses_explicit_epochs_when_equal_to_default(run_cli, dataset_root, monkeypatch, empty_cache):
    epochs = []
    monkeypatch.setattr(Supervised, "start_epoch", lambda method: epochs.append(method.epoch))
    lines = [f"{image} {'abcd'.index(image.parent.name[0])}" for image in (dataset_root / "day").glob("*/*")]
    list_path = empty_cache.with_name("list.txt")
    list_path.write_text("\n".join(lines * 50))

    def create_pixel_backbone(pretrained):
        return Backbone.around(nn.Flatten(), Preprocessing(2, 2), pretrained=True)

    monkeypatch.setitem(BACKBONES._items, "pixels", create_pixel_backbone)
    flags = ["--backbone", "pixels", "--freeze-backbone", "--set", "batch_size=2000"]
    for output_name, overrides, expected_last_epoch in (("a", [], 29), ("b", ["epochs=50"], 49)):
        assert run_cli("train", "--images", list_path, "--out", output_name, *flags, *overrides)[0] == 0
        assert epochs[-1] == expected_last_epoch


@dataclass(frozen=True)
class Config(source_free.Config):
    clip: float | None = None
    widths: tuple[int, ...] = (1,)


def test_config_overrides_parse_optional_numbers_and_tuples():
    config = apply_overrides(Config(), {"clip": "0.5", "widths": "2,3"})
    assert config.clip == 0.5
    assert config.widths == (2, 3)
    assert apply_overrides(config, {"clip": "None"}).clip is None
    for overrides, expected_message in (
        ({"clip": "big"}, "a number or none"),
        ({"clip": "-1"}, "at least 0"),
        ({"epochs": 2.5}, "must be an integer"),
    ):
        with pytest.raises(CowaError, match=expected_message):
            apply_overrides(config, overrides)


def test_method_subclass_inherits_recipe_and_keeps_overridden_defaults(
    run_cli, dataset_root, tmp_path, monkeypatch
):
    class Variant(Cowa):
        @dataclass(frozen=True)
        class Config(CowaConfig):
            lr: float = 0.002

    monkeypatch.setitem(METHODS._items, "variant", Variant)
    run_cli("run", *get_run_flags(dataset_root), "--preset", "fast", "--method", "variant")
    configs = [
        json.loads(path.read_text())["details"]["config"] for path in tmp_path.glob("runs/runs/*/result.json")
    ]
    assert [(config["weight_power"], config["lr"]) for config in configs if "lr" in config] == [(0.5, 0.002)]


def test_source_head_initialization_matches_shot():
    weight_norms = create_source_classifier(create_backbone("small-cnn"), 31).head.weight.norm(dim=1)
    assert weight_norms.mean().item() == pytest.approx(3**-0.5, abs=0.02)


@pytest.mark.parametrize("name", cowa_plugin.__all__)
def test_package_exports_each_public_name(name):
    assert getattr(cowa_plugin, name).__name__ == name
