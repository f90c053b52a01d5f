"""Tests of the `last-stage` preset, which requires a ResNet. The other presets are tested on `small-cnn`."""

import pytest
import torch
from support import CLASSES, flatten_domain, get_run_flags, read_csv, read_results, write_domain
from torchvision import models

from cowa_plugin import Adapter, CowaError, load_model
from cowa_plugin.models.backbones import create_backbone
from cowa_plugin.models.classifier import create_source_classifier
from cowa_plugin.models.multiscale import add_scales

PRESET_FLAGS = ("--preset", "last-stage", "--device", "cpu")


def find_changed_layers(old_model, new_model):
    old_state = old_model.state_dict()
    new_state = new_model.state_dict()
    assert list(old_state) == list(new_state)
    return {key.split(".")[0] for key in old_state if not torch.equal(old_state[key], new_state[key])}


def test_last_stage_trains_only_layer4_and_matches_exported_logits():
    torch.manual_seed(0)
    model = models.resnet18(num_classes=4).eval()
    images = torch.randn(24, 3, 64, 64)
    adapter = Adapter("cowa", preset="last-stage", epochs=2, device="cpu").fit(model, images)
    adapted = adapter.export()
    assert find_changed_layers(model, adapted) - {"fc"} == {"layer4"}
    for network, outputs in ((model, adapter.before_), (adapted, adapter.after_)):
        logits = network(images)
        assert (logits - outputs.logits).norm() < 0.05 * logits.norm()  # Tolerance for bfloat16.


def test_last_stage_adapts_checkpoint_and_predict_reproduces_confidences(run_cli, dataset_root, tmp_path):
    torch.manual_seed(0)
    model = models.resnet18(num_classes=len(CLASSES))
    torch.save(model.state_dict(), tmp_path / "best.pth")
    (tmp_path / "names.txt").write_text("\n".join(CLASSES))
    model_flags = ("--model", "best.pth", "--backbone", "resnet18", "--class-names", "names.txt")
    flatten_domain(dataset_root / "night", tmp_path / "unlabeled")
    image_flags = ("--images", "unlabeled")
    flags = ("--input-size", 64, "--method", "cowa", "--epochs", 2, "--out", "out")
    assert run_cli("adapt", *model_flags, *image_flags, *flags, *PRESET_FLAGS)[0] == 0
    assert (
        find_changed_layers(load_model(tmp_path / "out/model")[0].backbone.net.layer3, model.layer3) == set()
    )
    assert run_cli("predict", "--model", "out/model", *image_flags, "--out", "again.csv")[0] == 0
    adapt_rows, predict_rows = (read_csv(tmp_path / name) for name in ("out/predictions.csv", "again.csv"))
    confidences = [[float(row["confidence"]) for row in rows] for rows in (adapt_rows, predict_rows)]
    assert confidences[0] == pytest.approx(confidences[1], abs=0.05)


def test_last_stage_run_preserves_pretrained_early_stages(run_cli, tmp_path):
    for domain in ("day", "night"):
        write_domain(tmp_path / "data" / domain, CLASSES[:2], count=5)
    dataset_flags = ("--dataset", "folder", "--root", "data", "--source", "day", "--target", "night")
    flags = ("--backbone", "resnet18.tv_in1k", "--source-epochs", 1, "--epochs", 1, "--save-models")
    assert run_cli("run", *dataset_flags, *flags, "--method", "shot", *PRESET_FLAGS)[0] == 0
    rows = read_results(tmp_path / "runs")
    assert {(row["preset"], row["frozen"]) for row in rows} == {("last-stage", "False")}
    pretrained_network = create_backbone("resnet18.tv_in1k", pretrained=True).net
    for row in rows:
        saved_model = load_model(tmp_path / "runs/runs" / row["run"] / "model")[0]
        assert find_changed_layers(pretrained_network, saved_model.backbone.net) == {"layer4"}


def test_last_stage_rejects_unsupported_backbone_before_training(run_cli, dataset_root, tmp_path):
    exit_code, _, stderr = run_cli("run", *get_run_flags(dataset_root), "--preset", "last-stage")
    assert exit_code == 1
    assert "needs a ResNet" in stderr
    assert list(tmp_path.rglob("*.safetensors")) == []
    backbone = create_backbone("resnet10t", pretrained=False)
    add_scales(backbone)
    with pytest.raises(CowaError, match="one input scale"):
        Adapter(preset="last-stage").fit(create_source_classifier(backbone, 4), dataset_root / "night")
