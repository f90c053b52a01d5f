"""Tests for the image lists and directory layouts that the commands accept."""

import shutil

import pytest
from PIL import Image
from support import (
    CLASSES,
    compute_accuracy,
    flatten_domain,
    get_run_flags,
    read_csv,
    read_results,
    read_scores,
    write_domain,
)

from cowa_plugin.data import standard


def read_labels_and_confidences(output_directory):
    return [(row["label"], row["confidence"]) for row in read_csv(output_directory / "predictions.csv")]


@pytest.fixture
def target_directory(dataset_root, tmp_path):
    return shutil.copytree(dataset_root / "night", tmp_path / "data" / "Real World")


@pytest.mark.parametrize(
    "line_template",
    [
        "Real World/{name}/{file} {label}\n",
        "  Real World/{name}/{file}\t{label}\r\n\r\n",
        "{root}/Real World/{name}/{file} {label}\n",
        "data/Real World/{name}/{file} {label}\n",
        "/home/user/office/Real_World/{name}/{file} {label}\n",
        "D:\\office\\RealWorld\\{name}\\{file} {label}\n",
        "Real World/{name}/{file} {reversed_label}\n",
        "Real World/{name}/{file}\n",
    ],
)
def test_adapt_gives_same_predictions_for_list_and_directory(
    run_adapt, target_directory, tmp_path, line_template
):
    line_fields = (
        {"name": name, "file": image.name, "label": label, "reversed_label": 4 - label}
        for label, name in enumerate(CLASSES)
        for image in (target_directory / name).iterdir()
    )
    text = (
        "\ufeff"
        + "".join(
            line_template.format(root=target_directory.parent, **fields) for fields in line_fields
        ).rstrip()
    )
    (target_directory.parent / "image_list").mkdir()
    (target_directory.parent / "image_list/night.txt").write_bytes(text.encode())
    exit_code, stdout, _ = run_adapt("data/image_list/night.txt")
    assert exit_code == 0
    assert ("accuracy on" in stdout) == ("{label}" in line_template or "{reversed_label}" in line_template)
    run_adapt(target_directory, "--out", "from-directory")
    assert read_labels_and_confidences(tmp_path / "out") == read_labels_and_confidences(
        tmp_path / "from-directory"
    )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "list.txt:1: the list is empty"),
        ("ant/0.png 0\nant/1.png 1", "list.txt:2: the directory 'ant' has the label 1"),
        ("ant/0.png 0\nant/99.png 0", "list.txt:2: there is no file"),
    ],
)
def test_adapt_reports_line_number_when_list_is_invalid(run_adapt, target_directory, text, expected_message):
    (target_directory / "list.txt").write_text(text)
    assert expected_message in run_adapt(target_directory / "list.txt")[2]


def test_adapt_requires_root_when_list_matches_two_roots(run_adapt, target_directory):
    shutil.copytree(target_directory / "ant", target_directory.parent / "ant")
    (target_directory / "list.txt").write_text("ant/0.png\nant/1.png")
    assert "specify --root" in run_adapt(target_directory / "list.txt")[2]
    assert run_adapt(target_directory / "list.txt", "--root", target_directory)[0] == 0


def test_adapt_reads_nested_images_and_skips_non_image_files(run_adapt, target_directory, tmp_path):
    image_names = ["a.JPG", "b.jpeg", "2024/é.png", "2024/май/猫.webp", "2025/e.bmp", "2025/f g.tif"]
    for name in [
        *image_names,
        ".DS_Store",
        "._a.jpg",
        "Thumbs.db",
        "__MACOSX/a.jpg",
        ".ipynb_checkpoints/a.png",
        "README",
    ]:
        path = tmp_path / "new" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name in image_names:
            Image.open(target_directory / "cat/0.png").save(path)
        else:
            path.write_text("not an image")
    (tmp_path / "new/2024/loop").symlink_to(tmp_path / "new")
    exit_code, stdout, _ = run_adapt("new", "--method", "source-only")
    assert exit_code == 0
    assert "accuracy" not in stdout
    labels_by_path = {row["path"]: row["label"] for row in read_csv(tmp_path / "out/predictions.csv")}
    assert labels_by_path == {f"new/{name}": "cat" for name in image_names}


def test_adapt_matches_class_directories_by_name(run_adapt, target_directory):
    shutil.rmtree(target_directory / "ant")
    (target_directory / "dog").rename(target_directory / "DOG")
    assert "100.0% → 100.0%" in run_adapt(target_directory, "--method", "source-only")[1]


def test_corrupt_images_are_reported_before_training_or_skipped(
    run_cli, run_adapt, target_directory, dataset_root, tmp_path
):
    (target_directory / "ant/0.png").write_bytes(b"")
    (target_directory / "dog/1.png").write_bytes((target_directory / "dog/1.png").read_bytes()[:200])
    exit_code, _, stderr = run_adapt(target_directory)
    assert exit_code == 1
    assert "ant/0.png" in stderr
    assert "dog/1.png" in stderr
    assert "--skip-broken" in stderr
    assert not (tmp_path / "out").exists()
    shutil.copytree(dataset_root / "day", target_directory.parent / "day")
    run_arguments = [
        "run",
        *get_run_flags(target_directory.rename(target_directory.with_name("night")).parent),
        "--skip-broken",
    ]
    for exit_code, stdout, _ in (run_adapt("data/night", "--skip-broken"), run_cli(*run_arguments)):
        assert exit_code == 0
        assert stdout.count("skipped: ") == 2
    assert len(read_labels_and_confidences(tmp_path / "out")) == 22


@pytest.mark.parametrize("preset", ["paper", "fast"])
@pytest.mark.parametrize("setting", ["uda", "pda", "oda"])
@pytest.mark.parametrize(("classes", "copy_count"), [(CLASSES[:1], 1), (CLASSES[:3], 1), (CLASSES[:1], 65)])
def test_adapt_accepts_few_images_single_class_and_duplicates(
    run_adapt, tmp_path, classes, copy_count, setting, preset
):
    write_domain(tmp_path / "new", classes)
    for index in range(1, copy_count):
        shutil.copy(tmp_path / "new/ant/0.png", tmp_path / f"new/ant/{index}.png")
    assert run_adapt("new", "--setting", setting, "--preset", preset)[0] == 0
    confidences = [float(confidence) for _, confidence in read_labels_and_confidences(tmp_path / "out")]
    assert len(confidences) == len(classes) * copy_count
    assert all(0 <= confidence <= 1 for confidence in confidences)


def test_run_needs_only_target_when_source_model_is_provided(
    run_cli, model_directory, target_directory, tmp_path
):
    flags = ["run", "--dataset", "folder", "--root", "data", "--source-model", model_directory, "--epochs", 2]
    for domain_name in ("Real World", "Real_World", "RealWorld"):
        assert run_cli(*flags, "--target", domain_name)[0] == 0
    assert [(row["source"], row["accuracy"]) for row in read_results(tmp_path / "runs")] == [
        ("model", "100.00")
    ] * 3


def test_run_writes_predictions_when_target_is_unlabeled(run_cli, dataset_root, tmp_path):
    shutil.copytree(dataset_root / "day", tmp_path / "data/day")
    true_labels = flatten_domain(dataset_root / "night", tmp_path / "data/night")
    exit_code, stdout, _ = run_cli("run", *get_run_flags("data"), "--method", "cowa")
    row = read_results(tmp_path / "runs")[0]
    assert exit_code == 0
    assert row["accuracy"] == ""
    assert "no labels" in stdout
    assert compute_accuracy(tmp_path / "runs/runs" / row["run"] / "predictions.csv", true_labels) > 90


def test_run_gives_same_scores_for_lists_and_directories(run_cli, tmp_path):
    classes = standard.OfficeCaltech().get_class_names()
    for domain in ("amazon", "dslr"):
        write_domain(tmp_path / "data" / domain / "images", classes)
    flags = ["run", "--dataset", "OfficeCaltech", "--root", "data", "--source", "A", "--target", "D"]
    flags += ["--backbone", "small-cnn", "--source-epochs", 2, "--epochs", 1]
    run_cli(*flags, "--out", "directories")
    (tmp_path / "data/image_list").mkdir()
    lines = [f"/mnt/x/dslr/images/{name}/0.png {label}" for label, name in enumerate(reversed(classes), 1)]
    (tmp_path / "data/image_list/dslr.txt").write_text("\r\n".join(lines))
    run_cli(*flags, "--out", "lists")
    assert read_scores(tmp_path / "lists") == read_scores(tmp_path / "directories")


def test_split_directories_are_not_used_as_classes(run_cli, run_adapt, dataset_root, tmp_path):
    for domain in ("day", "night"):
        for split in ("first", "second"):
            shutil.copytree(dataset_root / domain, tmp_path / "data" / domain / split)
    assert "contains the splits first, second" in run_cli("run", *get_run_flags("data"))[2]
    assert (
        "contains the splits first, second" in run_cli("train", "--images", "data/day", "--out", "model")[2]
    )
    assert "100.0% → 100.0%" in run_adapt("data/night", "--method", "source-only")[1]


def test_adapt_rejects_list_of_another_domain(run_adapt, target_directory):
    (target_directory / "list.txt").write_text(
        "/home/user/office/Clipart/ant/0.png 0\n/home/user/office/Clipart/bee/0.png 1"
    )
    exit_code, _, stderr = run_adapt(target_directory / "list.txt")
    assert exit_code == 1
    assert "list.txt:1: " in stderr
    assert "its path lacks 'Clipart'" in stderr
