"""Tests that exported models reproduce the adapted logits in their original library or ONNX Runtime."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from onnxruntime import InferenceSession
from originals import (
    IMAGE_SIZE,
    IMAGES,
    build_shot_model,
    build_shufflenet,
    build_tiny_resnet,
    build_transformers_vit,
    calibrate_batch_norm,
    compute_logits,
    save_shot_checkpoints,
)
from PIL import Image
from processes import run_python
from safetensors import safe_open
from support import CLASSES, read_csv, write_domain
from timm.models._hub import save_for_hf
from torchvision import transforms

from cowa_plugin import host, load_model, save_model
from cowa_plugin.cli import main
from cowa_plugin.engine import device
from cowa_plugin.export import checkpoints
from cowa_plugin.export.onnx import write_onnx
from cowa_plugin.files import create_lock
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.scoring.unknowns import Detector

SUFFIX_BY_LIBRARY = {
    "torchvision": ".pth",
    "timm": "",
    "transformers": "",
    "shot": "",
    "host": ".safetensors",
}
PRESETS = ("fast", "paper")
LOAD_SCRIPT = """
import sys, torch
from originals import IMAGES, load_export, compute_logits

pairs = zip(sys.argv[2::2], sys.argv[3::2])
torch.save([compute_logits(load_export(library, path), IMAGES) for library, path in pairs], sys.argv[1])
assert "cowa_plugin" not in sys.modules
"""


def run_command(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def write_original_model(library, directory):
    """Save a model of `library` under `directory`, and return the flags that load it."""
    model_path = directory / library
    flags = ["--model", model_path, "--class-names", directory / "names.txt", "--input-size", IMAGE_SIZE]
    if library == "timm":
        save_for_hf(calibrate_batch_norm(build_tiny_resnet()), model_path, safe_serialization=True)
    elif library == "transformers":
        for part in build_transformers_vit():
            part.save_pretrained(model_path)
    elif library == "shot":
        save_shot_checkpoints(calibrate_batch_norm(build_shot_model()), model_path)
        flags += ["--backbone", "test_resnet"]
    elif library == "torchvision":
        torch.save(calibrate_batch_norm(build_shufflenet()).state_dict(), model_path)
        flags += ["--backbone", "shufflenet_v2_x0_5"]
    else:
        original = host.load("modules.classifier").Classifier(host.load("vision.models").resnet18(), 4)
        torch.save(calibrate_batch_norm(original).state_dict(), model_path)
        flags += ["--backbone", "resnet18"]
    return flags


@pytest.fixture(scope="module")
def adapted_root(tmp_path_factory):
    """Adapt each library's model to an open set: frozen in `LIBRARY-fast`, fine-tuned in `LIBRARY-paper`."""
    directory = tmp_path_factory.mktemp("adapted")
    write_domain(directory / "images", [*CLASSES, "elk"], count=4)
    (directory / "names.txt").write_text("\n".join(CLASSES))
    torch.manual_seed(0)
    for library in SUFFIX_BY_LIBRARY:
        flags = [
            *write_original_model(library, directory),
            "--images",
            directory / "images",
            "--device",
            "cpu",
        ]
        for preset, detector in zip(PRESETS, ("prototypes", "entropy"), strict=True):
            options = ["--method", "cowa", "--setting", "oda", "--set", f"unknown_detector={detector}"]
            options += ["lr=0.001", "--preset", preset, "--epochs", 1]
            run_command("adapt", *flags, *options, "--out", directory / f"{library}-{preset}")
    return directory


def test_export_loads_in_original_library_or_host_without_this_package(adapted_root, tmp_path):
    arguments = []
    expected = []
    for library, suffix in SUFFIX_BY_LIBRARY.items():
        for preset in PRESETS:
            model, classes = load_model(adapted_root / f"{library}-{preset}/model")
            model.kept[1] = preset != "fast"
            save_model(model, classes, tmp_path / "model")
            output_path = tmp_path / f"{library}-{preset}{suffix}"
            run_command("export", "--model", tmp_path / "model", "--out", output_path)
            arguments += [host.get_host_library() if library == "host" else library, output_path]
            expected.append(compute_logits(model, IMAGES))
    run_python("-c", LOAD_SCRIPT, tmp_path / "logits.pt", *arguments)
    for logits, expected_logits in zip(torch.load(tmp_path / "logits.pt"), expected, strict=True):
        assert (logits - expected_logits).abs().max() < 1e-4
    assert json.loads((tmp_path / "transformers-fast/config.json").read_text())["id2label"]["3"] == "dog"
    with safe_open(tmp_path / "host-fast.safetensors", "pt") as file:
        assert json.loads(file.metadata()["classes"]) == list(CLASSES)


@pytest.mark.parametrize(
    ("library", "output_path"), [("timm", "a"), ("transformers", "a"), ("timm", "a.safetensors")]
)
def test_export_preserves_classes_and_preprocessing(run_cli, adapted_root, library, output_path):
    flags = [
        "--model",
        adapted_root / library,
        "--class-names",
        adapted_root / "names.txt",
        "--input-size",
        IMAGE_SIZE,
    ]
    flags += ["--resize", 41, "--resize-mode", "shorter", "--mean", 0.25]
    first_stdout = run_cli("export", *flags, "--out", output_path)[1]
    backbone_flags = [] if output_path == "a" else ["--backbone", "test_resnet"]
    second_stdout = run_cli("export", "--model", output_path, *backbone_flags, "--out", "b.pt")[1]
    assert "center crop 32, mean 0.25" in first_stdout
    assert first_stdout.partition(";")[0] == second_stdout.partition(";")[0]


def iter_onnx_labels(path, images):
    """Yield the labels of `images` at batch sizes 1 and 7, using only the ONNX file at `path`."""
    session = InferenceSession(path)
    preprocessing, classes = (
        json.loads(session.get_modelmeta().custom_metadata_map[key]) for key in ("preprocessing", "classes")
    )
    size = (
        preprocessing["resize"]
        if preprocessing["resize_mode"] == "shorter"
        else (preprocessing["resize"],) * 2
    )
    steps = [transforms.Resize(size, transforms.InterpolationMode(preprocessing["interpolation"]))]
    steps += [
        transforms.CenterCrop(preprocessing["crop"]),
        transforms.ToTensor(),
        transforms.Normalize(preprocessing["mean"], preprocessing["std"]),
    ]
    inputs = torch.stack([transforms.Compose(steps)(Image.open(image).convert("RGB")) for image in images])
    for batch_size in (1, 7):
        labels = np.concatenate(
            [session.run(None, {"input": batch.numpy()})[1] for batch in inputs.split(batch_size)]
        )
        yield [[*classes, "unknown"][label] for label in labels]


def assert_onnx_matches_predict(run_cli, model, images):
    exit_code, _, stderr = run_cli("export", "--model", model, "--out", "model.onnx")
    assert exit_code == 0
    assert stderr == ""
    with pytest.MonkeyPatch.context() as patch:  # The export is float32; bfloat16 can flip a near tie.
        patch.setattr(device, "has_bfloat16", lambda _: False)
        run_cli("predict", "--model", model, "--images", images, "--out", "labels.csv")
    rows = read_csv(Path("labels.csv"))
    labels = [row["label"] for row in rows]
    assert list(iter_onnx_labels("model.onnx", [row["path"] for row in rows])) == [labels, labels]
    return labels


@pytest.mark.parametrize(
    "name", ["torchvision-fast", "timm-paper", "transformers-fast", "shot-fast", "host-paper"]
)
def test_onnx_export_matches_predict(run_cli, adapted_root, name):
    labels = assert_onnx_matches_predict(run_cli, adapted_root / name, adapted_root / "images")
    assert "unknown" in labels or name.endswith("fast")


class NearestPointsDetector(Detector):
    """A detector that has its own buffers, and reshapes by `len(features)`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("points", torch.randn(12, 32))
        self.register_buffer("threshold", torch.tensor(0.2))

    def forward(self, features, logits):
        cosines = torch.nn.functional.normalize(features) @ torch.nn.functional.normalize(self.points).T
        class_similarities = cosines.view(len(features), 3, 4).topk(2).values.mean(2)
        return class_similarities.gather(1, logits.argmax(1, keepdim=True))[:, 0] < self.threshold


def test_onnx_export_supports_custom_detector(tmp_path):
    torch.manual_seed(0)
    model = Classifier(
        Backbone.from_embedding_dim(32), torch.nn.Sequential(), torch.nn.Linear(32, 3), 3
    ).eval()
    model.detector = NearestPointsDetector()
    write_onnx(model, CLASSES[:3], tmp_path / "model.onnx")
    inputs = torch.randn(40, 32)
    labels = InferenceSession(tmp_path / "model.onnx").run(["label"], {"input": inputs.numpy()})[0]
    assert labels.tolist() == model.decide(*model.outputs(inputs)).tolist()
    assert set(labels) == {-1, 0, 1, 2}


def test_export_supports_trained_model_and_requires_onnx_when_multiscale(run_cli, dataset_root):
    flags = [
        "--images",
        dataset_root / "night",
        "--backbone",
        "test_vit.r160_in1k",
        "--scratch",
        "--epochs",
        1,
    ]
    run_cli("train", *flags, "--out", "trained")
    assert run_cli("export", "--model", "trained", "--out", "exported")[0] == 0
    model, classes = load_model("trained")
    model.backbone.preprocessing = replace(
        model.backbone.preprocessing, crop=256, scales=((224, 224), (256, 224))
    )
    save_model(model, classes, "scales")
    assert "export it to FILE.onnx" in run_cli("export", "--model", "scales", "--out", "model.pth")[2]
    assert_onnx_matches_predict(run_cli, "scales", dataset_root / "night/ant")


def test_default_model_exports_as_timm_dinov2(run_cli, dataset_root):
    write_domain(Path("images"), CLASSES[:2], count=3)
    run_cli("train", "--images", "images", "--epochs", 1, "--device", "cpu", "--out", "model")
    assert run_cli("export", "--model", "model", "--out", "exported")[0] == 0
    exported = timm.create_model("local-dir:exported", pretrained=True)
    (model, _) = load_model("model")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(exported))
    image = transform(Image.open(next((dataset_root / "night/ant").iterdir())).convert("RGB"))[None]
    assert torch.allclose(exported.eval()(image), model(image), atol=1e-3)


def test_export_requires_overwrite_flag_when_output_exists(run_cli, adapted_root):
    Path("exported").mkdir()
    for user_file, output_path in (
        (Path("model.pth"), "model.pth"),
        (Path("exported/notes.txt"), "exported"),
    ):
        user_file.write_text("user data")
        flags = ["export", "--model", adapted_root / "timm-fast", "--out", output_path]
        assert "add --overwrite" in run_cli(*flags)[2]
        assert user_file.read_text() == "user data"
        assert "never predict unknown" in run_cli(*flags, "--overwrite")[1]
    assert sorted(file.name for file in Path("exported").iterdir()) == [
        "config.json",
        "model.safetensors",
        "notes.txt",
    ]


@pytest.mark.parametrize("output_path", ["model.pth", "exported"])
def test_export_is_deleted_when_logits_differ(run_cli, adapted_root, monkeypatch, output_path):
    get_correct_weights = checkpoints.to_original_weights
    monkeypatch.setattr(
        checkpoints,
        "to_original_weights",
        lambda model: get_correct_weights(model) | {"fc.bias": torch.ones(4)},
    )
    exit_code, _, stderr = run_cli("export", "--model", adapted_root / "timm-fast", "--out", output_path)
    assert exit_code == 1
    assert "logits differ" in stderr
    assert list(Path().iterdir()) == []


@pytest.fixture
def head_path(tmp_path):
    np.savez(tmp_path / "head.npz", weight=np.random.default_rng(0).normal(size=(4, 512)), classes=CLASSES)
    return tmp_path / "head.npz"


def test_onnx_export_is_one_file_above_external_data_threshold(run_cli, head_path, monkeypatch):
    import onnxruntime

    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 1000)
    assert run_cli("export", "--model", head_path, "--out", "exports/head.onnx")[0] == 0
    assert [path.name for path in Path("exports").iterdir()] == ["head.onnx"]
    session = onnxruntime.InferenceSession("exports/head.onnx")
    (logits,) = session.run(["logits"], {"input": np.eye(512, dtype=np.float32)})
    assert np.allclose(logits.T, np.load(head_path)["weight"], atol=1e-5)


def test_export_removes_temporary_files_of_killed_export(run_cli, head_path):
    stale_path = Path("exports/.partial.head.pth/files/export.pth")
    stale_path.parent.mkdir(parents=True)
    stale_path.write_bytes(b"incomplete")
    with create_lock(stale_path.parents[1]):
        assert "another export" in run_cli("export", "--model", head_path, "--out", "exports/head.pth")[2]
    assert run_cli("export", "--model", head_path, "--out", "exports/head.pth")[0] == 0
    assert [path.name for path in Path("exports").iterdir()] == ["head.pth"]
