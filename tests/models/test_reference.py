"""Tests of `reference`, which compares an imported model with the outputs of the user's own code."""

from pathlib import Path

import pytest
import torch
from originals import build_tiny_resnet, calibrate_batch_norm, compute_logits
from PIL import Image
from support import CLASSES
from torchvision import transforms

from cowa_plugin import CowaError
from cowa_plugin.models.importers.dispatch import import_model

OPTIONS = {"input_size": 32, "resize": 32, "resize_mode": "squash", "interpolation": "bilinear"}
OPTIONS |= {"mean": [0], "std": [1], "reference": "reference.csv"}


@pytest.fixture
def probabilities_by_path(dataset_root, tmp_path, monkeypatch):
    """Write model.pth, and return its probabilities for one image of each class."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    paths = [dataset_root / "day" / name / "0.png" for name in CLASSES]
    transform = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    images = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
    model = calibrate_batch_norm(build_tiny_resnet(), images)
    model.fc.weight.data *= 10
    torch.save(model.state_dict(), "model.pth")
    return dict(zip(paths, compute_logits(model, images).softmax(1), strict=True))


@pytest.mark.parametrize(
    ("header", "format_cells"),
    [
        ("path,label", lambda values: [CLASSES[values.argmax()]]),
        ("path,label,confidence", lambda values: [f"{values.argmax()}", f"{values.max():.2f}"]),
        (f"path,{','.join(CLASSES)}", lambda values: [f"{value:.3f}" for value in values]),
        (
            f"\ufeffPath;{';'.join(CLASSES)}",
            lambda values: [f"{value:.1%}".replace(".", ",") for value in values],
        ),
    ],
)
def test_reference_accepts_only_matching_import(probabilities_by_path, header, format_cells):
    delimiter = ";" if ";" in header else ","
    rows = [
        delimiter.join([str(path), *format_cells(values)]) for path, values in probabilities_by_path.items()
    ]
    Path("reference.csv").write_text("\r\n".join([header, *rows]), encoding="utf-8")
    import_model("model.pth", "test_resnet", CLASSES, **OPTIONS)
    with pytest.raises(CowaError, match=r"reference\.csv:\d: for .*expected .*mean 0\.5 0\.5 0\.5"):
        import_model("model.pth", "test_resnet", CLASSES, **OPTIONS | {"mean": [0.5], "std": [0.2]})


def test_predict_writes_nothing_when_class_order_differs_from_reference(run_cli, probabilities_by_path):
    path, values = next(iter(probabilities_by_path.items()))
    Path("reference.csv").write_text(f"path,label\n{path},{CLASSES[values.argmax()]}")
    flags = [f"--{name.replace('_', '-')}={str(value).strip('[]')}" for name, value in OPTIONS.items()]
    flags += ["--model", "model.pth", "--backbone", "test_resnet", "--class-names", "names.txt"]
    for classes, expected_exit_code in ((CLASSES[::-1], 1), (CLASSES, 0)):
        assert not Path("out.csv").exists()
        Path("names.txt").write_text("\n".join(classes))
        exit_code, stdout, _ = run_cli("predict", *flags, "--images", path, "--out", "out.csv")
        assert exit_code == expected_exit_code
    assert "assumption: the layers after the backbone are linear (fc)" in stdout


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("path,label", "no images"),
        ("path\n{}", "a label or probability"),
        ("path,label\n{},", "a label or probability"),
        ("path,prob_ant\n{},0.5", "got 'prob_ant'"),
        ("path,ant\n{},7.5", "from 0 to 1"),
        ("path,ant\n{},nan", "from 0 to 1"),
        ("path,label\n{},zebra", "unknown class 'zebra'"),
        ("path,label\nmissing.png,ant", "no file 'missing.png'"),
    ],
)
def test_reference_rejects_invalid_file(probabilities_by_path, text, expected_message):
    Path("reference.csv").write_text(text.format(next(iter(probabilities_by_path))))
    with pytest.raises(CowaError, match=expected_message):
        import_model("model.pth", "test_resnet", CLASSES, **OPTIONS)
