"""Minimum scores of the methods on Office-31, Amazon to Webcam, with a frozen ResNet-18.

Each minimum is a few points below the measured score, and well above the score of the source model.
"""

import shutil

import pytest
from support import compute_accuracy, flatten_domain, read_results

FROZEN_BACKBONE_FLAGS = ["--backbone", "resnet18.tv_in1k", "--freeze-backbone", "--device", "cpu"]


@pytest.fixture(scope="module")
def office31_root(real_data_root, tmp_path_factory):
    """Copy all of Webcam and every fifth Amazon image, since feature extraction dominates the run time."""
    root = tmp_path_factory.mktemp("office31")
    for domain, stride in (("amazon", 5), ("webcam", 1)):
        for directory in (real_data_root / "office31" / domain / "images").iterdir():
            destination = root / domain / "images" / directory.name
            destination.mkdir(parents=True)
            for image in sorted(directory.iterdir())[::stride]:
                shutil.copy(image, destination)
    return root


@pytest.mark.parametrize(
    ("setting", "column", "min_scores"),
    [
        ("uda", "accuracy", {"source-only": 60, "cowa": 82, "shot": 81, "nrc": 78, "aad": 80}),
        ("pda", "accuracy", {"source-only": 61, "cowa": 84, "shot": 70}),
        ("oda", "hos", {"source-only": 52, "cowa": 69, "shot": 65}),
        ("oda", "os", {"cowa": 67, "shot": 69}),
    ],
)
def test_methods_reach_minimum_scores_on_amazon_to_webcam(
    run_cli, office31_root, tmp_path_factory, setting, column, min_scores
):
    dataset_flags = ["--dataset", "Office31", "--root", office31_root, "--source", "A", "--target", "W"]
    output_directory = tmp_path_factory.getbasetemp() / "amazon to webcam"
    assert (
        run_cli(
            "run",
            *dataset_flags,
            *FROZEN_BACKBONE_FLAGS,
            "--setting",
            setting,
            "--method",
            *min_scores,
            "--out",
            output_directory,
        )[0]
        == 0
    )
    scores = {
        row["method"]: float(row[column])
        for row in read_results(output_directory)
        if row["setting"] == setting
    }
    assert {name: scores[name] for name, min_score in min_scores.items() if scores[name] < min_score} == {}


def test_default_method_improves_accuracy_on_unlabeled_webcam_images(run_cli, office31_root, tmp_path):
    true_labels = flatten_domain(office31_root / "webcam/images", tmp_path / "new")
    run_cli("train", "--images", office31_root / "amazon", *FROZEN_BACKBONE_FLAGS, "--out", "model")
    run_cli("predict", "--model", "model", "--images", "new", "--device", "cpu", "--out", "before.csv")
    run_cli("adapt", "--model", "model", "--images", "new", "--device", "cpu", "--out", "out")
    source_accuracy, adapted_accuracy = (
        compute_accuracy(tmp_path / name, true_labels) for name in ("before.csv", "out/predictions.csv")
    )
    assert adapted_accuracy > source_accuracy + 8 > 68
