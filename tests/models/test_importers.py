"""Tests that imported third-party models keep their logits and are exported with their original keys."""

import argparse
import copy
import json
import os
import sys
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from originals import (
    IMAGE_SIZE,
    IMAGES,
    CustomClassifier,
    apply_weight_norm,
    build_sequential,
    build_shot_model,
    build_shufflenet,
    build_tiny_resnet,
    calibrate_batch_norm,
    compute_logits,
    save_shot_checkpoints,
)
from safetensors.torch import save_file
from support import CLASSES, read_csv, skip_without_tllib
from torch import nn

from cowa_plugin import CowaError, host, load_model, save_model
from cowa_plugin.export.weights import to_original_weights
from cowa_plugin.models.importers.dispatch import import_model

RESNET = "resnet18.tv_in1k"
TINY_RESNET = "test_resnet"
MOBILENET = "mobilenetv3_small_100.lamb_in1k"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def import_and_check_logits(model_path, original, backbone=None, classes=CLASSES, images=IMAGES, **options):
    """Assert that the imported model and its saved copy have the logits of `original`; return the copy."""
    model, class_names = import_model(model_path, backbone, classes, **options)
    save_model(model, class_names, "saved")
    saved_model = load_model("saved")[0]
    expected = compute_logits(original, images)
    assert expected.std(0).max() > 1e-3, "the logits must depend on the input"
    for candidate in (model, saved_model):
        assert torch.allclose(compute_logits(candidate, images), expected, atol=1e-4)
    return saved_model


def assert_round_trip(original, backbone, **options):
    """Assert that importing and exporting `original` leaves its state dict unchanged."""
    state_dict = calibrate_batch_norm(original).state_dict()
    torch.save(state_dict, "model.pth")
    exported = to_original_weights(import_and_check_logits("model.pth", original, backbone, **options))
    assert exported.keys() == state_dict.keys()
    assert all(torch.equal(exported[key], state_dict[key]) for key in state_dict)
    original.load_state_dict(exported)


def add_prefix_to_keys(prefix, state_dict):
    return {prefix + key: tensor for key, tensor in state_dict.items()}


@pytest.mark.parametrize(("suffix", "name"), [("", ""), ("_2020", ""), ("_2020", "source_C_2020.pt")])
def test_import_reads_three_shot_files(tmp_path, suffix, name):
    original = calibrate_batch_norm(build_shot_model())
    save_shot_checkpoints(original, tmp_path, suffix)
    import_and_check_logits(tmp_path / name, original, TINY_RESNET)


def test_import_reads_two_nrc_files_with_duplicate_layers():
    class FeatureExtractor(nn.Module):
        def __init__(self):
            super().__init__()
            layers = dict(list(build_tiny_resnet().named_children())[:-1])
            for name, layer in layers.items():
                self.add_module(name, layer)
            self.feature_layers = nn.Sequential(*layers.values())
            self.bottle = nn.Linear(96, 16)
            self.bn = nn.BatchNorm1d(16)

        def forward(self, images):
            return self.bn(self.bottle(self.feature_layers(images)))

    original = calibrate_batch_norm(
        build_sequential(F=FeatureExtractor(), C=build_sequential(fc=nn.Linear(16, 4, bias=False)))
    )
    save_shot_checkpoints(original, Path("nrc"))
    assert len(to_original_weights(import_and_check_logits("nrc", original, TINY_RESNET))) == len(
        original.state_dict()
    )


@pytest.mark.parametrize("layout", ["bottleneck", "plain", "adapted"])
def test_import_reads_adacontrast_checkpoint(layout):
    def build_model():
        if layout == "plain":
            return build_sequential(
                encoder=nn.Sequential(*list(build_tiny_resnet().children())[:-1]), fc=nn.Linear(96, 4)
            )
        encoder = nn.Sequential(build_tiny_resnet(16), nn.BatchNorm1d(16))
        return build_sequential(encoder=encoder, fc=apply_weight_norm(nn.Linear(16, 4), dim=0))

    original = calibrate_batch_norm(build_model())
    state_dict = original.state_dict()
    if layout == "adapted":
        momentum_state_dict = add_prefix_to_keys("momentum_model.", build_model().state_dict())
        state_dict = (
            {"mem_feat": torch.ones(16, 9)}
            | momentum_state_dict
            | add_prefix_to_keys("src_model.", state_dict)
        )
    torch.save({"state_dict": add_prefix_to_keys("module.", state_dict), "epoch": 1}, "best.pth.tar")
    exported = to_original_weights(import_and_check_logits("best.pth.tar", original, TINY_RESNET))
    assert exported.keys() == state_dict.keys()
    if layout == "adapted":
        assert torch.equal(exported["momentum_model.fc.bias"], state_dict["src_model.fc.bias"])


@pytest.mark.parametrize(
    ("module", "layout"),
    [
        *((module, layout) for module in ("dann", "mdd", "afn") for layout in ("plain", "dict")),
        ("jan", "parallel"),
        (None, "plain"),
    ],
)
def test_import_reads_host_classifier(module, layout):
    skip_without_tllib(module == "afn")
    if module is None:
        classifier_class = host.load("modules.classifier").Classifier
    elif module == "afn":
        classifier_class = host.load("normalization.afn").ImageClassifier
    else:
        classifier_class = host.load(f"alignment.{module}").ImageClassifier
    original = calibrate_batch_norm(classifier_class(host.load("vision.models").resnet18(), 4))
    state_dict = (nn.DataParallel(original) if layout == "parallel" else original).state_dict()
    torch.save({"state_dict": dict(state_dict), "epoch": 3} if layout == "dict" else state_dict, "best.pth")
    saved_model = import_and_check_logits(
        "best.pth", original.cpu(), "host:resnet18" if module == "jan" else RESNET
    )
    original.load_state_dict(to_original_weights(saved_model))


@pytest.mark.parametrize(
    "build_checkpoint",
    [
        lambda state_dict, distractor: {
            "model_state_dict": state_dict,
            "optimizer": {"state": {0: {"step": torch.ones(1)}}},
        },
        lambda state_dict, distractor: {
            "run": {"net": add_prefix_to_keys("module.core._orig_mod.", state_dict)}
        },
        lambda state_dict, distractor: {
            "state_dict": state_dict,
            "best": np.float64(0.9),
            "curve": np.ones(3),
            "at": Path(),
        },
        lambda state_dict, distractor: {"state_dict": distractor, "state_dict_ema": state_dict},
        lambda state_dict, distractor: {"net": state_dict, "ema": distractor},
        lambda state_dict, distractor: (
            add_prefix_to_keys("student.", state_dict) | add_prefix_to_keys("teacher.", distractor)
        ),
        lambda state_dict, distractor: {"model": state_dict, "decoder": nn.Conv2d(3, 3, 3).state_dict()},
        lambda state_dict, distractor: state_dict | {"epoch": 3},
        lambda state_dict, distractor: {
            "model": state_dict,
            "weight": torch.ones(4),
            "losses": deque([0.5, 0.4]),
        },
        lambda state_dict, distractor: {"model": state_dict, "loss": nn.CrossEntropyLoss(torch.ones(4))},
    ],
)
def test_import_finds_weights_with_any_key_and_prefix(build_checkpoint):
    original = calibrate_batch_norm(build_tiny_resnet())
    torch.save(build_checkpoint(original.state_dict(), build_tiny_resnet().state_dict()), "model.pt")
    import_and_check_logits("model.pt", original, TINY_RESNET)


def test_import_reads_model_saved_as_several_state_dicts(run_cli):
    original = calibrate_batch_norm(build_shot_model())
    torch.save(
        {f"net{name}": submodule.state_dict() for name, submodule in original.named_children()}, "parts.pt"
    )
    import_and_check_logits("parts.pt", original, TINY_RESNET)
    assert run_cli("export", "--model", "saved", "--out", "exported.pt")[0] == 0
    for name, submodule in original.named_children():
        submodule.load_state_dict(torch.load("exported.pt")[f"net{name}"])


@pytest.mark.parametrize("nested", [False, True])
def test_import_requires_weights_key_when_checkpoint_has_two_models(nested):
    first_state_dict = build_tiny_resnet().state_dict()
    original = calibrate_batch_norm(build_tiny_resnet())
    second_state_dict = original.state_dict()
    torch.save(
        {"a": first_state_dict, "b": second_state_dict}
        if nested
        else add_prefix_to_keys("a.", first_state_dict) | add_prefix_to_keys("b.", second_state_dict),
        "two.pt",
    )
    with pytest.raises(CowaError, match="one of a, b with `weights_key`"):
        import_model("two.pt", TINY_RESNET, CLASSES)
    import_and_check_logits("two.pt", original, TINY_RESNET, weights_key="b")


@pytest.mark.filterwarnings("ignore")
def test_import_reads_lightning_checkpoint():
    import lightning

    class LightningClassifier(lightning.LightningModule):
        def __init__(self, model_name=TINY_RESNET, image_size=IMAGE_SIZE, classes=CLASSES, directory=Path()):
            super().__init__()
            self.save_hyperparameters()
            self.model = build_tiny_resnet()
            self.criterion = nn.CrossEntropyLoss(torch.ones(4))

        def training_step(self, batch):
            return self.criterion(self.model(batch), torch.arange(len(batch)) % 4)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, logger=False, enable_progress_bar=False)
    lightning_module = LightningClassifier()
    trainer.fit(lightning_module, torch.utils.data.DataLoader(IMAGES, 6))
    saved_model = import_and_check_logits(
        next(Path("checkpoints").iterdir()), lightning_module.model, classes=None
    )
    assert saved_model.backbone.preprocessing.crop == IMAGE_SIZE
    assert load_model("saved")[1] == list(CLASSES)
    lightning_module.load_state_dict(to_original_weights(saved_model))


@pytest.mark.parametrize(
    ("name", "head_name", "feature_dim"),
    [
        ("resnet18", "fc", 512),
        ("mobilenet_v3_small", "classifier.3", 1024),
        ("mobilenet_v3_small", "classifier", 576),
        ("efficientnet_b0", "classifier", 1280),  # timm uses this name for a different network.
        ("mnasnet0_5", "classifier.1", 1280),
    ],
)
def test_import_round_trips_torchvision_model_with_replaced_head(name, head_name, feature_dim):
    original = torchvision.models.get_model(name)
    original.set_submodule(head_name, nn.Sequential(nn.Dropout(), nn.Linear(feature_dim, 4)))
    assert_round_trip(original, name)


@pytest.mark.parametrize(
    ("layers", "activation"),
    [
        ([nn.Linear(96, 8), nn.GELU(), nn.Dropout(), nn.Linear(8, 4)], "gelu"),
        ([nn.Linear(96, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Linear(96, 4)], "relu"),
        (
            [nn.BatchNorm1d(96), nn.Dropout(), nn.Linear(96, 8), nn.ReLU(), nn.LayerNorm(8), nn.Linear(8, 4)],
            "relu",
        ),
        ([nn.Linear(96, 8), nn.Linear(8, 4)], None),
    ],
)
def test_import_requires_activation_when_head_has_hidden_layer(layers, activation):
    original = build_tiny_resnet()
    original.fc = nn.Sequential(*layers)
    assert_round_trip(original, TINY_RESNET, activation=activation)
    if activation:
        with pytest.raises(CowaError, match=r"between fc\.\d and fc\.\d; set `activation="):
            import_model("model.pth", TINY_RESNET, CLASSES)


def test_import_does_not_assume_tllib_layout_for_backbone_and_head():
    head = nn.Sequential(nn.Linear(96, 8), nn.GELU(), nn.Linear(8, 4))
    original = calibrate_batch_norm(build_sequential(backbone=build_tiny_resnet(0), head=head))
    save_file(original.state_dict(), "model.safetensors")
    with pytest.raises(CowaError, match="set `activation="):
        import_model("model.safetensors", TINY_RESNET, CLASSES)
    import_and_check_logits("model.safetensors", original, TINY_RESNET, activation="gelu")


def test_import_round_trips_wrapper_with_unused_imagenet_head():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = build_tiny_resnet(1000)
            self.top = nn.Linear(96, 4)

        def forward(self, images):
            return self.top(self.net.forward_features(images).mean((2, 3)))

    assert_round_trip(Wrapper(), TINY_RESNET)


def test_import_converts_single_logit_to_two_classes():
    original = calibrate_batch_norm(build_shufflenet(1))
    torch.save(original.state_dict(), "model.pth")
    model, _ = import_model("model.pth", "shufflenet_v2_x0_5", ["intact", "defective"])
    assert torch.allclose(model(IMAGES).softmax(1)[:, 1:], original(IMAGES).sigmoid(), atol=1e-5)
    assert torch.equal(to_original_weights(model)["fc.1.bias"], original.fc[1].bias)


def test_import_applies_timm_training_arguments():
    gray_images = IMAGES[:, :1]
    original = calibrate_batch_norm(build_tiny_resnet(in_chans=1, global_pool="max"), gray_images)
    args = argparse.Namespace(
        model=TINY_RESNET, gp="max", input_size=[1, IMAGE_SIZE, IMAGE_SIZE], mean=[0.1], std=[0.3]
    )
    torch.save({"arch": TINY_RESNET, "args": args, "state_dict": original.state_dict()}, "last.pth.tar")
    saved_model = import_and_check_logits("last.pth.tar", original, images=gray_images)
    assert torch.allclose(saved_model(gray_images.expand(-1, 3, -1, -1)), saved_model(gray_images), atol=1e-4)


def test_import_requires_input_size_when_timm_transformer_is_resized():
    original = timm.create_model("test_vit", num_classes=4, img_size=IMAGE_SIZE)
    save_file(original.state_dict(), "model.safetensors")
    with pytest.raises(CowaError, match=r"pos_embed .*`input_size`"):
        import_model("model.safetensors", "test_vit", CLASSES)
    import_and_check_logits("model.safetensors", original, "test_vit", input_size=IMAGE_SIZE)


@pytest.mark.parametrize("prefix", ["", "hf-hub:timm/"])
def test_import_loads_timm_classifier_by_name(prefix):
    import_and_check_logits(prefix + MOBILENET, timm.create_model(MOBILENET, pretrained=True), classes=None)
    classes = load_model("saved")[1]
    assert classes[1] == "goldfish"
    assert len(set(classes)) == 1000


def test_model_factory_runs_only_when_named_on_command_line(run_cli, dataset_root, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    original = CustomClassifier()
    torch.save({"net": add_prefix_to_keys("model.", original.state_dict())}, "weights.pt")
    Path("user_nets.py").write_text(
        "from originals import CustomClassifier as build\nopen('imported', 'w').close()"
    )
    Path("names.txt").write_text("intact\ndefective")
    flags = ["--images", dataset_root / "night", "--device", "cpu"]
    model_flags = ["--model", "weights.pt", "--backbone", "user_nets:build", "--class-names", "names.txt"]
    for _ in range(2):  # The second iteration regenerates predictions.csv from the saved model.
        options = ["--input-size", IMAGE_SIZE, "--method", "cowa", "--epochs", 1]
        assert run_cli("adapt", *model_flags, *flags, *options, "--out", "out")[0] == 0
        Path("out/predictions.csv").unlink()
    del sys.modules["user_nets"]
    Path("imported").unlink()
    assert (
        "add --backbone user_nets:build" in run_cli("predict", "--model", "out", *flags, "--out", "a.csv")[2]
    )
    assert not Path("imported").exists()
    for output_path in ("exported.pth", "exported.onnx"):
        exit_code, _, stderr = run_cli(
            "export", "--model", "out", "--backbone", "user_nets.py:build", "--out", output_path
        )
        assert exit_code == 0
        assert stderr == ""
    adapted = copy.deepcopy(original)
    build_sequential(model=adapted).load_state_dict(torch.load("exported.pth"))
    gray_images = IMAGES[:, :1]
    logits = load_model("out/model", CustomClassifier)[0](gray_images)
    assert torch.allclose(adapted(gray_images), logits.diff()[:, 0], atol=1e-4)
    assert torch.equal(adapted.conv.weight, original.conv.weight)
    del sys.modules["user_nets"]


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("nowhere:build", "No module named"),
        ("originals:missing_function", "no attribute"),
        ("os:getcwd", "must return a torch.nn.Module, got str"),
    ],
)
def test_import_reports_invalid_model_factory(name, expected_message):
    with pytest.raises(CowaError, match=expected_message):
        import_model(name)


def test_load_model_ignores_checkpoint_path_in_backbone_options():
    torch.save(build_tiny_resnet().state_dict(), "model.pth")
    save_model(*import_model("model.pth", TINY_RESNET, CLASSES), "saved")
    metadata_path = Path("saved/model.json")
    metadata = json.loads(metadata_path.read_text())
    metadata_path.write_text(json.dumps(metadata | {"backbone_options": {"checkpoint_path": "missing.pth"}}))
    assert load_model("saved")[0].backbone.options == {}


@pytest.mark.parametrize(
    "text", ["dog\ncat\nbee\nant\n", "x/ant/1.jpg 3\nx/bee/1.jpg 2\nx/cat/1.jpg 1\nx/dog/1.jpg 0"]
)
def test_predict_reads_class_names_from_names_file_or_image_list(run_cli, dataset_root, tmp_path, text):
    save_shot_checkpoints(calibrate_batch_norm(build_shot_model()), tmp_path / "shot")
    flags = [
        "predict",
        "--model",
        "shot",
        "--backbone",
        TINY_RESNET,
        "--images",
        dataset_root / "night/ant/0.png",
    ]
    assert "set --class-names" in run_cli(*flags, "--out", "none.csv")[2]
    (tmp_path / "forward.txt").write_text("\n".join(CLASSES))
    (tmp_path / "reversed.txt").write_text(text)
    label_indices = []
    for name in ("forward", "reversed"):
        run_cli(*flags, "--class-names", f"{name}.txt", "--out", f"{name}.csv")
        label_indices.append(CLASSES.index(read_csv(tmp_path / f"{name}.csv")[0]["label"]))
    assert sum(label_indices) == 3


def test_import_reports_wrong_backbone_class_count_or_file(tmp_path):
    save_shot_checkpoints(build_shot_model(), tmp_path)
    with pytest.raises(CowaError, match=r"is not a resnet50\.tv_in1k.*`backbone`"):
        import_model(tmp_path, classes=CLASSES)
    with pytest.raises(CowaError, match="has 4 classes, but 3 are named"):
        import_model(tmp_path, TINY_RESNET, CLASSES[:3])
    (tmp_path / "source_B.pt").write_bytes((tmp_path / "source_B.pt").read_bytes()[:999])
    with pytest.raises(CowaError, match=r"source_B\.pt .*corrupt"):
        import_model(tmp_path, TINY_RESNET, CLASSES)
    (tmp_path / "source_B.pt").unlink()
    with pytest.raises(CowaError, match=r"source_B\.pt is missing"):
        import_model(tmp_path, TINY_RESNET, CLASSES)


@pytest.mark.parametrize("extra_key", ["temperature", "layer4.1.conv1.weight"])
def test_import_rejects_unused_tensor_that_could_change_logits(extra_key):
    torch.save(build_tiny_resnet().state_dict() | {extra_key: torch.ones(1, 1, 3, 3)}, "model.pth")
    with pytest.raises(CowaError, match=f"it also has {extra_key}"):
        import_model("model.pth", TINY_RESNET, CLASSES)


def test_import_does_not_execute_pickled_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for pickled_object in (DirectoryCreator(), nn.Linear(2, 2), np.array([DirectoryCreator()])):
        torch.save({"state_dict": build_tiny_resnet().state_dict(), "other": pickled_object}, "model.pt")
        with pytest.raises(CowaError, match="nothing was run"):
            import_model("model.pt", TINY_RESNET, CLASSES)
    assert not (tmp_path / "ran").exists()
