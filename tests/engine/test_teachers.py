"""Tests of teacher models (`guide`), and of the comparison methods Co-learn and GLC."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    TEACHER_NAME,
    compute_accuracy,
    flatten_domain,
    get_run_flags,
    make_clusters,
    make_linear_head,
    read_results,
)
from torchvision import datasets, transforms

from cowa_plugin import Adapter, CowaError, load_model
from cowa_plugin.data.decoding import try_decode_image
from cowa_plugin.data.inputs import ImageBatchSource
from cowa_plugin.engine.teachers import _create_teacher_pipeline
from cowa_plugin.methods.glc import predict_one_vs_all_labels
from cowa_plugin.pseudo_labels.zero_shot import compute_zero_shot_weight


def test_zero_shot_weight_requires_margin_and_agreement():
    (_, logits, _), (_, teacher_logits, _) = (
        make_clusters([30] * 5, 5, noise=0.3, seed=seed) for seed in (0, 1)
    )
    cosines = 0.25 + teacher_logits / 100
    assert compute_zero_shot_weight(logits, cosines) > 0.5
    assert compute_zero_shot_weight(logits, 0.25 + teacher_logits / 1000) == 0, (
        "the similarity margins are too small"
    )
    assert compute_zero_shot_weight(logits, cosines.roll(1, dims=1)) == 0, "the class names are permuted"


def test_clip_teacher_improves_weak_model_that_predicts_without_it(run_cli, real_data_root, tmp_path):
    for domain in ("amazon", "webcam"):
        for class_name in ("bike", "keyboard", "mug"):
            directory = tmp_path / domain / class_name
            directory.mkdir(parents=True)
            for image in sorted((real_data_root / "office31" / domain / "images" / class_name).iterdir())[
                :20
            ]:
                shutil.copy(image, directory)
    true_labels = flatten_domain(tmp_path / "webcam", tmp_path / "new")
    run_cli("train", "--images", "amazon", "--backbone", "small-cnn", "--epochs", 30, "--out", "model")
    exit_code, stdout, stderr = run_cli(
        "adapt", "--model", "model", "--images", "new", "--guide", "clip", "--out", "out"
    )
    assert exit_code == 0, stderr
    assert "Logit weights: CLIP zero-shot" in stdout, stderr
    for model in ("model", "out"):
        run_cli("predict", "--model", model, "--images", "new", "--out", f"{model}.csv")
    assert (
        compute_accuracy(tmp_path / "out.csv", true_labels)
        > 90
        > 80
        > compute_accuracy(tmp_path / "model.csv", true_labels)
    )


def test_run_marks_methods_that_used_teacher(run_cli, dataset_root, tmp_path):
    flags = ["run", *get_run_flags(dataset_root), "--method", "shot", "cowa", "cowa+", "co-learn"]
    assert "co-learn needs a teacher model, such as --guide dino" in run_cli(*flags)[2]
    exit_code, stdout, _ = run_cli(*flags, "--guide", TEACHER_NAME)
    marked_methods = [line.split()[1] for line in stdout.splitlines() if "(g) " in line]
    assert exit_code == 0
    assert marked_methods == ["cowa", "cowa+", "co-learn"]
    assert all(float(row["accuracy"]) > 90 for row in read_results(tmp_path / "runs"))


def test_teacher_reads_files_of_torchvision_dataset(model_directory, dataset_root):
    classifier, _ = load_model(model_directory)
    preprocessing = classifier.backbone.preprocessing
    transform_steps = [
        transforms.Resize(preprocessing.crop),
        transforms.ToTensor(),
        transforms.Normalize(preprocessing.mean, preprocessing.std),
    ]
    dataset = datasets.ImageFolder(dataset_root / "night", transforms.Compose(transform_steps))
    assert (
        Adapter(guide=TEACHER_NAME, epochs=1).fit(classifier, dataset).after_.labels.tolist()
        == dataset.targets
    )


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"guide": "dinosaur"}, "dinosaur"),
        ({"guide": TEACHER_NAME}, "needs image files"),
        ({"guide": "clip"}, "pass them as `classes`"),
        ({"guide": "clip", "prompt": "a leaf"}, "must contain {}"),
        ({"prompt": "a {} leaf"}, "only `guide=clip` uses a prompt"),
        ({"guide": TEACHER_NAME, "method": "shot"}, "takes no guide"),
    ],
)
def test_adapter_rejects_invalid_teacher_options(options, expected_message):
    with pytest.raises(CowaError, match=expected_message):
        Adapter(**options).fit(make_linear_head(3), make_clusters([9] * 3, 3)[0])


def test_glc_labels_known_clusters_and_marks_remainder_unknown():
    features, logits, true_labels = make_clusters([30] * 6, 4)
    torch.manual_seed(0)
    labels = predict_one_vs_all_labels(torch.nn.functional.normalize(features), logits.softmax(1), 6, 0.75)
    assert (labels == true_labels.masked_fill(true_labels >= 4, -1)).float().mean() > 0.98


def test_glc_loss_matches_formula():
    method = Adapter("glc", "oda", epochs=1).fit(make_linear_head(4), make_clusters([10] * 6, 4)[0])._method
    indices = torch.tensor([0, 59])
    logits = torch.tensor([[1.0, 0, 2, 0], [0, 3, 1, 0]])
    method.labels[indices] = torch.tensor([2, -1])
    log_probabilities = logits.log_softmax(1)
    bank = method.feature_bank
    neighbor_probabilities = method.prediction_bank[(bank[indices] @ bank.T).topk(5).indices[:, 1:]].mean(1)
    expected = (
        -0.3 * (log_probabilities[0, 2] + log_probabilities[1].mean()) / 2
        - (neighbor_probabilities * log_probabilities).sum() / 2
    )
    assert method.compute_bank_loss(indices, logits).item() == pytest.approx(expected.item(), abs=1e-5)


def test_clip_teacher_uses_open_clip_transform():
    import open_clip

    backbone = _create_teacher_pipeline("clip", torch.device("cpu")).backbone
    config = open_clip.transform.PreprocessCfg(**backbone.net.preprocess_cfg)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (230, 333, 3), np.uint8))
    pixels = try_decode_image(image, backbone.preprocessing)[None]
    inputs = ImageBatchSource(pixels, np.arange(1), torch.device("cpu"), backbone.preprocessing, flip=False)
    expected = open_clip.transform.image_transform_v2(config, is_train=False)(image)
    assert torch.allclose(inputs.test_view(torch.arange(1))[0], expected, atol=1e-5)
