"""Tests of the public `load_model` on third-party models."""

import pytest
import timm
import torch
from support import CLASSES

from cowa_plugin import CowaError, load_model, save_model


def test_load_model_imports_checkpoint_and_logs_assumptions(tmp_path, caplog):
    original = timm.create_model("test_resnet", num_classes=4).eval()
    path, names_path = tmp_path / "best.pth", tmp_path / "names.txt"
    torch.save(original.state_dict(), path)
    names_path.write_text("\n".join(CLASSES))
    model, classes = load_model(path, backbone="test_resnet", class_names=str(names_path), input_size=32)
    images = torch.rand(2, 3, 32, 32)
    assert torch.allclose(model(images), original(images), atol=1e-5)
    assert classes == list(CLASSES)
    assert model.backbone.preprocessing.crop == 32
    assert "assumption: preprocessing" in caplog.text

    save_model(model, classes, tmp_path / "adapted/model")
    assert load_model(tmp_path / "adapted")[1] == classes
    for options, expected_message in (
        ({}, "contains no class names"),
        ({"class_names": CLASSES, "input_sise": 32}, "did you mean input_size"),
        ({"class_names": CLASSES, "resize_mode": "stretch"}, "stretch"),
        ({"build": lambda: original}, "`build` requires a saved model"),
    ):
        with pytest.raises(CowaError, match=expected_message):
            load_model(path, backbone="test_resnet", **options)
