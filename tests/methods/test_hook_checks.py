"""Tests of the errors for mistakes in a third-party method."""

from dataclasses import dataclass

import pytest
import torch
from support import get_run_flags, make_clusters, make_linear_head

from cowa_plugin import Adapter, CowaError, register_method
from cowa_plugin.methods import METHODS, SourceDataMethod, SourceFreeMethod, source_free


class Valid(SourceFreeMethod):
    def losses(self, indices):
        logits = self.model(self.inputs.train_view(indices))
        yield torch.nn.functional.cross_entropy(logits, self.labels[indices])


class UndecoratedConfig(source_free.Config):
    epochs: int = 3


@dataclass(frozen=True)
class UnrelatedConfig:
    epochs: int = 3


@pytest.fixture
def register_class(monkeypatch):
    """Return a function that registers a subclass with the given attributes as the method `mine`."""
    monkeypatch.setattr(METHODS, "_items", dict(METHODS._items))
    return lambda base=Valid, **attributes: register_method("mine")(
        type("Mine", (base,), {"__module__": __name__, **attributes})
    )


def fit_method(**options):
    return Adapter("mine", epochs=1).fit(make_linear_head(3), make_clusters([8, 8, 8], 3)[0], **options)


@pytest.mark.parametrize(
    ("hook", "value", "expected_message"),
    [
        ("prepare", lambda self: None, r"the Prediction from super\(\).prepare\(\), got None"),
        ("prepare", lambda self, model: None, r"must accept the arguments \(self\)"),
        ("predict", lambda self, inputs: self.model.predict(inputs).labels, "a Prediction, got a tensor"),
        ("relabel", lambda self, features, logits: logits.argmax(1), "N integer labels and N float weights"),
        ("relabel", lambda self, features, logits: logits.max(1), "N integer labels and N float weights"),
        ("features_to_cluster", lambda self, features: None, "an N x D tensor"),
        ("labelling_steps", lambda self: None, "a list of functions"),
        ("make_optimizers", lambda self: self.sgd((self.parameters(), 1.0)), "a list of optimizers, got SGD"),
        ("losses", lambda self, indices: next(Valid.losses(self, indices)), "use yield"),
        ("losses", lambda self, indices: [self.model(self.inputs.train_view(indices))], "scalar tensors"),
        ("losses", lambda self, indices: [torch.zeros(())], "require a gradient"),
        ("step", lambda self, indices: None, "the total loss"),
        ("settings", "uda", "a tuple of values"),
        ("takes", ("answers",), "a tuple of values"),
        ("Config", UndecoratedConfig, "@dataclass"),
        ("Config", UnrelatedConfig, "must extend cowa_plugin.methods.source_free.Config"),
    ],
)
def test_fit_names_invalid_hook_before_training(register_class, hook, value, expected_message):
    register_class(**{hook: value})
    with pytest.raises(CowaError, match=rf"Mine\.{hook} .*{expected_message}"):
        fit_method(on_epoch_end=lambda history: pytest.fail("an epoch was trained"))


@pytest.mark.parametrize("base", [SourceFreeMethod, SourceDataMethod])
def test_run_rejects_method_without_loss_before_source_training(run_cli, register_class, tmp_path, base):
    register_class(base, loss=Valid.losses)
    assert "Mine must define one of the hooks" in run_cli("run", "--method", "mine")[2]
    assert not (tmp_path / "runs").exists()


def test_fit_accepts_static_hook_and_predict_that_needs_training(register_class):
    def finish_training(self):
        self.final_prediction = self.model.predict(self.inputs)

    register_class(
        relabel=staticmethod(lambda features, logits: logits.softmax(1).max(1)[::-1]),
        finish_training=finish_training,
        predict=lambda self, inputs: self.final_prediction,
    )
    assert fit_method().after_.labels.tolist() == [0] * 8 + [1] * 8 + [2] * 8


def test_failure_line_names_hook_and_backbone(run_cli, register_class, dataset_root):
    register_class(prepare=lambda self: None)
    exit_code, _, stderr = run_cli("run", *get_run_flags(dataset_root), "--method", "mine")
    assert exit_code == 1
    assert "seed 0, small-cnn: with source.epochs=40 epochs=2: Mine.prepare must return" in stderr
