"""Tests that an imported model preprocesses images as its original library does."""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from originals import (
    build_sequential,
    build_tiny_resnet,
    build_transformers_resnet,
    build_transformers_vit,
    calibrate_batch_norm,
    compute_logits,
)
from PIL import Image
from safetensors.torch import save_file
from support import CLASSES, skip_without_tllib
from timm.models._hub import save_for_hf
from torch import nn
from torchvision import models, transforms

from cowa_plugin import CowaError, host, load_model, save_model
from cowa_plugin.data.domain import Domain
from cowa_plugin.data.subset import Subset
from cowa_plugin.engine.pipelines import ImagePipeline
from cowa_plugin.models.importers.dispatch import import_model
from cowa_plugin.models.importers.probing import check_transform

PIL_IMAGES = tuple(
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))
    for height, width in ((50, 71), (93, 40), (64, 64), (45, 48))
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def import_and_check_inputs(model_path, transform, *arguments, **options):
    """Assert that the saved model preprocesses `PIL_IMAGES` as `transform` does; return it and the inputs."""
    save_model(*import_model(model_path, *arguments, **options), "saved")
    model = load_model("saved")[0]
    pipeline = ImagePipeline(model.backbone.create_identity_backbone(), False, torch.device("cpu"))
    pipeline.backbone.preprocessing = model.backbone.preprocessing
    inputs = torch.cat(
        list(pipeline.load_inputs(Subset.from_domain(Domain(PIL_IMAGES, ("",) * 4))).iter_test_batches())
    )
    assert torch.allclose(inputs, torch.stack(list(map(transform, PIL_IMAGES))), atol=1e-5)
    return model, inputs


@pytest.mark.parametrize(
    "args",
    [
        {"img_size": 32, "crop_pct": None, "mean": [0.2, 0.4, 0.6], "std": [0.5], "interpolation": ""},
        {"input_size": [3, 36, 36], "crop_pct": 0.82, "crop_mode": "squash", "interpolation": "bilinear"},
    ],
)
def test_preprocessing_follows_timm_training_arguments(args):
    original = build_tiny_resnet()
    checkpoint = {
        "arch": "test_resnet",
        "args": argparse.Namespace(**args),
        "state_dict": original.state_dict(),
    }
    torch.save(checkpoint, "best.pth.tar")
    transform = timm.data.create_transform(**timm.data.resolve_data_config(args, model=original))
    import_and_check_inputs("best.pth.tar", transform, None, CLASSES)


@pytest.mark.parametrize(
    ("values", "expected_mean"), [([0.2, 0.3, 0.4], (0.2, 0.3, 0.4)), ([0.9] * 5, (0.5,) * 3)]
)
def test_preprocessing_uses_checkpoint_mean_only_when_it_has_three_channels(values, expected_mean):
    torch.save({"model": build_tiny_resnet().state_dict(), "mean": values, "std": values}, "model.pth")
    assert import_model("model.pth", "test_resnet", CLASSES)[0].backbone.preprocessing.mean == expected_mean


def test_preprocessing_follows_timm_directory_config():
    original = timm.create_model("test_vit", num_classes=4, img_size=48, global_pool="avg")
    original.pretrained_cfg |= {"input_size": (3, 48, 48), "mean": (0.1, 0.2, 0.3), "crop_pct": 0.9}
    config = {"label_names": list(CLASSES)}
    options = {"img_size": 48}
    save_for_hf(original, "pretrained", config, options, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=original))
    model, inputs = import_and_check_inputs("pretrained", transform)
    assert torch.allclose(model(inputs), compute_logits(original, inputs), atol=1e-4)
    assert load_model("saved")[1] == list(CLASSES)


@pytest.mark.parametrize("build_model", [build_transformers_vit, build_transformers_resnet])
def test_preprocessing_follows_transformers_directory_config(build_model):
    original, processor = build_model()
    original.config.id2label = dict(enumerate(CLASSES))
    for component in (calibrate_batch_norm(original), processor):
        component.save_pretrained("pretrained")
    config_path = Path("pretrained/config.json")
    config = json.loads(config_path.read_text())
    config_path.write_text(
        json.dumps(config | {"auto_map": {"AutoModelForImageClassification": "missing.Model"}})
    )
    model, inputs = import_and_check_inputs(
        "pretrained", lambda image: processor(image, return_tensors="pt").pixel_values[0]
    )
    assert torch.allclose(model(inputs), compute_logits(original, inputs), atol=1e-4)
    assert load_model("saved")[1] == list(CLASSES)


def test_import_rejects_transformers_backbone_without_head():
    build_transformers_vit()[0].vit.save_pretrained("pretrained")
    with pytest.raises(CowaError, match=r"no trained classifier: classifier\.\w+ is missing"):
        import_model("pretrained")


@pytest.mark.parametrize("name", ["resnet18", "shufflenet_v2_x0_5"])
def test_preprocessing_defaults_to_torchvision_transform(name):
    torch.save(models.get_model(name, num_classes=4).state_dict(), "model.pth")
    import_and_check_inputs(
        "model.pth", models.get_model_weights(name).IMAGENET1K_V1.transforms(), name, CLASSES
    )


def build_square_transform(resize, crop, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    steps = [transforms.Resize((resize, resize)), transforms.CenterCrop(crop), transforms.ToTensor()]
    return transforms.Compose([*steps, transforms.Normalize(mean, std)])


@pytest.mark.parametrize("name", ["test_vit", "host:lenet"])
def test_preprocessing_matches_tllib_transform(name):
    is_lenet = name == "host:lenet"
    skip_without_tllib(is_lenet)
    backbone = host.load("vision.models").lenet() if is_lenet else timm.create_model(name, num_classes=0)
    original = build_sequential(
        backbone=backbone, bottleneck=nn.Identity(), head=nn.Linear(500 if is_lenet else 64, 4)
    )
    torch.save(original.state_dict(), "best.pth")
    import_and_check_inputs(
        "best.pth",
        build_square_transform(28, 28, [0.5], [0.5]) if is_lenet else build_square_transform(182, 160),
        name,
        CLASSES,
    )


def test_preprocessing_flags_fill_missing_values_and_are_printed(run_cli, dataset_root):
    torch.save({"hparams": {"img_size": 32}, "model": build_tiny_resnet().state_dict()}, "model.pth")
    Path("names.txt").write_text("\n".join(CLASSES))
    flags = [
        "--images",
        dataset_root / "night/ant",
        "--class-names",
        "names.txt",
        "--resize",
        39,
        "--mean",
        0,
        "--std",
        1,
    ]
    flags += ["--resize-mode", "squash", "--backbone", "test_resnet"]
    expected_summary = "both sides to 39 (bilinear), center crop 32, mean 0 0 0, std 1 1 1; "
    stdout = run_cli("adapt", "--model", "model.pth", *flags, "--epochs", 0, "--out", "out")[1]
    assert f"{expected_summary}size from the checkpoint; resize, " in stdout
    assert "mean, std from the flags; interpolation assumed, as in timm" in stdout
    assert (
        f"{expected_summary}saved with the model"
        in run_cli("predict", "--model", "out", *flags, "--out", "a.csv")[1]
    )
    assert (
        "stores its preprocessing"
        in run_cli("predict", "--model", "out", *flags, "--resize", 40, "--out", "b.csv")[2]
    )
    options = {"resize": 39, "resize_mode": "squash", "mean": [0], "std": [1]}
    import_and_check_inputs(
        "model.pth", build_square_transform(39, 32, [0], [1]), "test_resnet", CLASSES, **options
    )


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"input_size": 0}, "crop size must be between 1 and `resize`"),
        ({"input_size": 64, "resize": 32}, "crop size must be between 1 and `resize`"),
        ({"resize": 0}, "not valid"),
        ({"input_size": 10**6}, "limit"),
        ({"std": [0]}, "above 0"),
        ({"mean": [0.5, 0.5]}, "one or three"),
        ({"interpolation": "bicubik"}, "did you mean bicubic"),
    ],
)
def test_preprocessing_rejects_invalid_values(options, expected_message):
    torch.save(build_tiny_resnet().state_dict(), "model.pth")
    with pytest.raises(CowaError, match=expected_message):
        import_model("model.pth", "test_resnet", CLASSES, **options)


def save_checkpoint(channel_count=3, **entries):
    torch.save({"model": build_tiny_resnet(in_chans=channel_count).state_dict(), **entries}, "model.pth")


@pytest.mark.parametrize(
    ("channel_count", "entries"),
    [
        (3, {"mean": torch.full((1, 3, 1, 1), 0.25), "std": torch.full((3,), 0.75)}),
        (3, {"config": {"data": {"norm_mean": (0.25,) * 3, "norm_std": np.full(3, 0.75)}}}),
        (1, {"mean": [0.25], "std": [0.75]}),
        (1, {"mean": torch.tensor(0.25), "std": 0.75}),
    ],
)
def test_preprocessing_applies_stored_normalization(channel_count, entries):
    save_checkpoint(channel_count, **entries)
    preprocessing = import_model("model.pth", "test_resnet", CLASSES)[0].backbone.preprocessing
    assert preprocessing.mean == (0.25,) * 3
    assert preprocessing.std == (0.75,) * 3


@pytest.mark.parametrize(
    ("entries", "options"),
    [
        ({"input_size": 96, "output_size": 4}, {"input_size": 32}),
        ({"args": {"image_size": 40, "crop_size": 32}}, {"input_size": 32}),
        ({"cfg": {"train": {"img_size": 40}, "test": {"img_size": 32}}}, {"input_size": 32}),
        ({"img_size": (32, 48)}, {"input_size": 32}),
        ({"mean": [123.7, 116.3, 103.5]}, {"mean": [0.5]}),
        ({"std": 0.02}, {"std": [0.5]}),
        ({"scores": {"mean": [0.7, 0.8, 0.9]}}, {"mean": [0.5]}),
        ({"args": {"crop_mode": "border"}}, {"resize_mode": "squash"}),
    ],
)
def test_unusable_stored_value_requires_the_option_that_the_error_names(entries, options):
    save_checkpoint(**entries)
    with pytest.raises(CowaError, match=f"cannot use .* set `{next(iter(options))}`"):
        import_model("model.pth", "test_resnet", CLASSES)
    model = import_model("model.pth", "test_resnet", CLASSES, **options)[0]
    assert "from the flags" in model.backbone.preprocessing.source


def test_backbone_and_head_without_module_versions_keep_timm_preprocessing():
    backbone = timm.create_model("test_vit.r160_in1k", num_classes=0)
    save_file(build_sequential(backbone=backbone, head=nn.Linear(64, 4)).state_dict(), "model.safetensors")
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=backbone))
    import_and_check_inputs("model.safetensors", transform, "test_vit.r160_in1k", CLASSES)


def test_stored_normalization_is_composed_with_googlenet_input_transform():
    original = models.googlenet(num_classes=4, aux_logits=False, init_weights=False, transform_input=True)
    statistics = {"mean": [0.2, 0.3, 0.4], "std": [0.5, 0.6, 0.7]}
    sizes = {"img_size": 32, "resize": (32, 32)}
    torch.save({"model": original.state_dict(), **statistics, **sizes}, "model.pth")
    transform = build_square_transform(32, 32, **statistics)
    import_and_check_inputs(
        "model.pth", lambda image: original._transform_input(transform(image)[None])[0], "googlenet", CLASSES
    )


def build_normalizing_model():
    return nn.Sequential(transforms.Normalize([0.2] * 3, [0.3] * 3), build_tiny_resnet())


def build_open_clip_model():
    import open_clip

    encoder = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    encoder.preprocess_cfg = vars(open_clip.transform.PreprocessCfg(size=(32, 32)))
    return nn.Sequential(encoder, nn.Linear(8, 4))


def test_builder_function_that_normalizes_its_input_is_not_normalized_twice():
    preprocessing = import_model(f"{__name__}:build_normalizing_model", None, CLASSES)[
        0
    ].backbone.preprocessing
    assert preprocessing.mean == (0,) * 3
    assert preprocessing.std == (1,) * 3


def test_builder_function_uses_open_clip_transform():
    open_clip = pytest.importorskip("open_clip")
    model = import_model(f"{__name__}:build_open_clip_model", None, CLASSES)[0]
    check_transform(model.backbone.preprocessing, open_clip.image_transform(32, False), "open_clip")
    with pytest.raises(CowaError, match="on a probe image it differs"):
        check_transform(model.backbone.preprocessing, build_square_transform(32, 32), "another transform")


def test_import_accepts_timm_deprecated_name_local_dir_prefix_and_flat_config():
    original = timm.create_model("resnet18.gluon_in1k", num_classes=4)
    Path("flat").mkdir()
    save_file(original.state_dict(), "flat/model.safetensors")
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=original))
    import_and_check_inputs("flat/model.safetensors", transform, "gluon_resnet18_v1b", CLASSES)
    config = {"architecture": "resnet18", "num_classes": 4, "labels": CLASSES, "input_size": [3, 32, 32]}
    Path("flat/config.json").write_text(json.dumps(config))
    library_model = timm.create_model("local-dir:flat", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=library_model))
    import_and_check_inputs("local-dir:flat", transform)
    assert load_model("saved")[1] == list(CLASSES)


def save_transformers_vit(processor_name="ViT", **options):
    """Write a model and its image processor to `pretrained`, and return the processor's transform."""
    import transformers

    build_transformers_vit()[0].save_pretrained("pretrained")
    square = {"height": 32, "width": 32}
    processor_class = getattr(transformers, f"{processor_name}ImageProcessorPil")
    processor = processor_class(**{"size": square, "crop_size": square} | options)
    processor.save_pretrained("pretrained")
    return lambda image: processor(image, return_tensors="pt").pixel_values[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [("PoolFormer", {}), ("Levit", {}), ("EfficientNet", {"rescale_offset": True, "include_top": False})],
)
def test_preprocessing_reproduces_image_processor(name, options):
    import_and_check_inputs("pretrained", save_transformers_vit(name, **options))


def test_import_rejects_image_processor_that_cannot_be_reproduced():
    save_transformers_vit("MobileViT")
    with pytest.raises(CowaError, match=r"MobileViT\w+ is not supported"):
        import_model("pretrained")


def test_import_reads_processor_config_and_requires_options_without_processor():
    transform = save_transformers_vit()
    path = Path("pretrained/preprocessor_config.json")
    nested_config = {"image_processor": json.loads(path.read_text())}
    path.unlink()
    with pytest.raises(CowaError, match=r"no preprocessor_config\.json.*`mean`"):
        import_model("pretrained")
    import_and_check_inputs("pretrained", transform, mean=[0.5], std=[0.5])
    Path("pretrained/processor_config.json").write_text(json.dumps(nested_config))
    import_and_check_inputs("pretrained", transform)


def test_import_reports_failed_processor_download(monkeypatch, tmp_path):
    save_transformers_vit()
    Path("pretrained/preprocessor_config.json").unlink()
    repository = tmp_path / "hub/models--owner--model"
    shutil.copytree("pretrained", repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(CowaError, match=r"preprocessor_config\.json is not cached"):
        import_model("owner/model")


def test_import_rejects_transformers_tensor_that_fits_no_layer():
    model = build_transformers_vit()[0]
    model.projection = nn.Linear(16, 16)
    model.save_pretrained("pretrained")
    with pytest.raises(CowaError, match=r"projection\.bias, which fits no layer"):
        import_model("pretrained")
