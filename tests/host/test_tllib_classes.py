"""Tests of the datasets that are derived from TLlib's classes."""

import inspect

import pytest
from support import CLASSES, read_results, skip_without_tllib, write_domain

import cowa_plugin
from cowa_plugin import CowaError, host
from cowa_plugin.data.registry import DATASETS, load_dataset_class
from cowa_plugin.data.standard import Office31

RUN_FLAGS = ["--method", "cowa", "shot", "--epochs", 1, "--source-epochs", 1, "--device", "cpu"]


@pytest.fixture
def register_dataset(monkeypatch):
    """Return a function that registers a class as the dataset `mine`, for one test."""
    monkeypatch.setattr(DATASETS, "_items", dict(DATASETS._items))
    return cowa_plugin.register_dataset("mine")


def write_listed_domain(root, directory, list_name, labels, count=3):
    """Write images and their list. `labels` maps each class directory to its label."""
    write_domain(root / directory, labels, count)
    lines = [f"{directory}/{name}/{index}.png {labels[name]}" for name in labels for index in range(count)]
    (root / list_name).parent.mkdir(exist_ok=True)
    (root / list_name).write_text("\n".join(lines))


def create_custom_class():
    datasets = host.load("vision.datasets")

    class Insects(datasets.ImageList):
        download_list = (("image_list", "image_list.zip", "unused"),)
        image_list = {"D": "lists/day.txt", "N": "lists/night.txt"}  # noqa: RUF012
        CLASSES = CLASSES[::-1]

        def __init__(self, root, task, download=True, **options):
            assert not download
            assert not self.download_list
            list_path = f"{root}/{self.image_list[task]}"
            super().__init__(
                root, self.CLASSES, list_path, target_transform=lambda label: label - 1, **options
            )

    return Insects


def test_register_dataset_accepts_host_class(run_cli, register_dataset, tmp_path):
    dataset_class = create_custom_class()
    assert register_dataset(dataset_class) is dataset_class
    labels = {name: label for label, name in enumerate(dataset_class.CLASSES, 1)}
    for domain in ("day", "night"):
        write_listed_domain(tmp_path, domain, f"lists/{domain}.txt", labels)
    domain = load_dataset_class("mine")(tmp_path).read("N")
    assert domain.labels == tuple(image.parent.name for image in domain.images)
    assert run_cli("run", "--dataset", "mine", "--root", ".", "--backbone", "small-cnn", *RUN_FLAGS)[0] == 0
    assert [row["source"] + row["target"] for row in read_results(tmp_path / "runs")] == ["DN"] * 3 + [
        "ND"
    ] * 3


def test_host_class_error_names_missing_list_or_invalid_label(register_dataset, tmp_path):
    register_dataset(create_custom_class())
    write_listed_domain(tmp_path, "day", "lists/day.txt", {"ant": 0})
    dataset = load_dataset_class("mine")(tmp_path)
    with pytest.raises(CowaError, match=r"0\.png has the label -1, outside 0 to 3"):
        dataset.read("D")
    with pytest.raises(CowaError, match=r"nothing is downloaded.*night\.txt"):
        dataset.read("N")


def test_register_dataset_keeps_standard_splits_of_host_class(register_dataset):
    register_dataset(host.load("vision.datasets").Office31)
    assert load_dataset_class("mine") is Office31


def test_load_dataset_class_rejects_unrelated_class(register_dataset):
    register_dataset(CowaError)
    with pytest.raises(CowaError, match="must extend"):
        load_dataset_class("mine")


def test_registry_has_every_multi_domain_tllib_class():
    skip_without_tllib()
    classes = inspect.getmembers(host.load("vision.datasets"), inspect.isclass)
    names = [name for name, member in classes if "task" in inspect.signature(member).parameters]
    assert len(names) == 8
    assert set(names) <= set(DATASETS.list_names())


@pytest.mark.parametrize(
    ("name", "target", "directory"),
    [("ImageNetR", "INR", "imagenet-r"), ("ImageNetSketch", "sketch", "sketch")],
)
def test_tllib_imagenet_dataset_runs_cowa_and_shot(run_cli, tmp_path, name, target, directory):
    skip_without_tllib()
    dataset = load_dataset_class(name)(tmp_path)
    labels = {class_name: label for label, class_name in enumerate(dataset.get_class_names()[:4])}
    write_listed_domain(tmp_path, "train", "image_list/imagenet-train.txt", labels)
    write_listed_domain(tmp_path, directory, f"image_list/{directory}.txt", labels)
    assert run_cli("run", "--dataset", name, "--root", ".", "--backbone", "small-cnn", *RUN_FLAGS)[0] == 0
    rows = [(row["source"], row["target"], row["method"]) for row in read_results(tmp_path / "runs")]
    assert rows == [("IN", target, method) for method in ("cowa", "shot", "source-only")]

    listed_domain = dataset.read(target)
    (tmp_path / f"image_list/{directory}.txt").unlink()
    assert dataset.read(target).labels == listed_domain.labels


def test_tllib_digits_run_cowa_and_shot_and_use_test_lists(run_cli, tmp_path):
    skip_without_tllib()
    labels = {"a": 0, "b": 1, "c": 2}
    for name in ("MNIST", "USPS"):
        for split, count in (("train", 3), ("test", 2)):
            prefix = f"{name.lower()}_{split}"
            write_listed_domain(tmp_path / name, f"{prefix}_image", f"image_list/{prefix}.txt", labels, count)
    write_listed_domain(tmp_path / "SVHNRGB", "svhn_image", "image_list/svhn_balanced.txt", labels)
    assert run_cli("run", "--dataset", "host:digits", "--root", ".", *RUN_FLAGS)[0] == 0
    tasks = [(row["source"], row["target"]) for row in read_results(tmp_path / "runs")]
    assert tasks == sorted([("MNIST", "USPS"), ("USPS", "MNIST"), ("SVHN", "MNIST")] * 3)
    dataset = load_dataset_class("host:digits")(tmp_path)
    assert dataset.read_test("USPS").labels[::2] == ("0 - zero", "1 - one", "2 - two")
    assert dataset.read_test("SVHN") is None
