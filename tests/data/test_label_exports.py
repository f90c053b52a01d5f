"""Tests for the exports of labeling tools, as source labels and as user-provided labels."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from cowa_plugin import CowaError
from cowa_plugin.data.domain import hash_image
from cowa_plugin.data.parsers.class_names import read_class_names
from cowa_plugin.data.parsers.image_lists import read_image_list
from cowa_plugin.data.parsers.label_files import read_labeled_directory
from cowa_plugin.data.parsers.user_labels import read_user_labels

CLASSES = ["ant", "bee"]
LABELS = {"a 1.png": "bee", "b.png": "ant"}
IMAGES = [Path("export/data", name) for name in [*LABELS, "c.png"]]
LOCAL_URL = "/data/local-files/?d=export/data/"


def make_task(url, *choice_lists):
    annotations = [
        {"result": [{"type": "choices", "value": {"choices": choices}}]} for choices in choice_lists
    ]
    return {"id": 1, "data": {"image": url}, "annotations": annotations, "predictions": annotations[:1]}


EXPORTS = {
    "labels.json": json.dumps({"classes": CLASSES, "labels": {"a 1": 1, "b": 0, "c": None}}),
    "text.json": json.dumps({"classes": CLASSES, "labels": {"a 1": "1", "b": 0.0}}),
    "attributes.json": json.dumps({"labels": {"a 1": {"label": "bee", "confidence": 0.9}, "b": ["ant"]}}),
    "annotations.xml": '<?xml version="1.0" encoding="utf-8"?><annotations><version>1.1</version>'
    '<image name="a 1.png"><tag label="bee"/></image><image name="b.png"><tag label="ant"/></image>'
    '<image name="c.png"/></annotations>',
    "project-1-at-2026.json": json.dumps(
        [
            make_task(f"{LOCAL_URL}c.png"),
            make_task(f"{LOCAL_URL}a%201.png", ["bee"], ["bee"]),
            make_task(f"{LOCAL_URL}b.png", ["ant"]),
        ]
    ),
    "minimal.json": json.dumps(
        [
            {"image": f"/data/upload/3/0a1b2c3d-{name}", "id": 7, "choice": label}
            for name, label in LABELS.items()
        ]
    ),
    "metadata.jsonl": "\n".join(
        json.dumps({"file_name": f"data/{name}", "label": label}) for name, label in LABELS.items()
    ),
    "studio.csv": "annotation_id,annotator,species,id,image,lead_time\n"
    f"1,1,bee,1,{LOCAL_URL}a%201.png,1.5\n2,2,bee,1,{LOCAL_URL}a%201.png,2.5\n"
    f'3,1,"{{""choices"": [""ant""]}}",2,{LOCAL_URL}b.png,3.5',
}


@pytest.fixture(autouse=True)
def export_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("export/data").mkdir(parents=True)
    for index, image in enumerate(IMAGES):
        Image.new("L", (4, 4), index).save(image)


def write_export(name, text):
    Path("export", name).write_text(text, encoding="utf-8")
    return Path("export", name)


def get_labels_by_name(domain):
    return sorted((image.name, label) for image, label in zip(domain.images, domain.labels, strict=True))


@pytest.mark.parametrize("name", EXPORTS)
def test_export_gives_source_labels_and_user_labels(name):
    file = write_export(name, EXPORTS[name])
    assert get_labels_by_name(read_image_list(file)) == list(LABELS.items())
    assert read_user_labels([file], IMAGES, CLASSES, False) == {0: 1, 1: 0}


@pytest.mark.parametrize("name", ["labels.json", "annotations.xml"])
def test_export_is_found_in_directory(name, caplog):
    write_export(name, EXPORTS[name])
    assert get_labels_by_name(read_labeled_directory(Path("export"))) == list(LABELS.items())
    assert "1 images have no label" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("a.json", json.dumps([make_task("b.png", ["ant", "bee"])]), "record 1: .* this has ant, bee"),
        ("a.json", json.dumps([make_task("b.png", ["ant"], ["bee"])]), "record 1: .* this has ant, bee"),
        ("a.csv", 'image,choice\nb.png,"{""choices"": [""ant"", ""bee""]}"', r"a\.csv:2: .* has ant, bee"),
        ("a.csv", 'image,label\nb.png,"[{""x"": 3}]"', r"a\.csv:2: .* this is JSON"),
        ("a.json", '{"images": [], "annotations": []}', "not a classification JSON export"),
        ("a.json", '{"classes": ["ant"], "labels": {"b": 3}}', "not a classification JSON export"),
        ("a.json", '{"labels": {"b": "ant", "b": "bee"}}', "'b' has two different values"),
        ("a.txt", '{"labels": ', "not valid JSON"),
        ("a.xml", "<annotation><filename>b.png</filename></annotation>", "not a classification XML export"),
        ("a.yaml", "b.png: 1", "YAML is not read as labels"),
        (
            "a.csv",
            "path,label\n" + "b.png,0\nc.png,1\n" * 3 + "a 1.png,unsure",
            ":8: 'unsure' is a rare word",
        ),
        ("a.csv", "path,label\nb.png,ant\nc.png,Unlabeled", ":3: 'Unlabeled' marks an image without a label"),
    ],
)
def test_invalid_export_is_rejected_with_cause(name, text, expected_message):
    with pytest.raises(CowaError, match=expected_message):
        read_image_list(write_export(name, text))


@pytest.mark.parametrize("unlabeled_name", ["no_label", "_unlabeled"])
def test_unlabeled_directory_is_not_a_class(run_adapt, dataset_root, unlabeled_name):
    directory = shutil.copytree(dataset_root / "night", Path("night"))
    (directory / "dog").rename(directory / unlabeled_name)
    assert read_labeled_directory(directory).list_classes() == ["ant", "bee", "cat"]
    assert run_adapt(directory, "--method", "source-only")[0] == 0
    summary = json.loads(Path("out/adaptation.json").read_text())
    assert summary["count"] == 24
    assert summary["accuracy"] == [100, 100]


def test_class_directories_give_user_labels_by_content():
    for directory, image in zip(["bee", "ant", "no_label"], IMAGES, strict=True):
        Path("sorted", directory).mkdir(parents=True)
        shutil.copy(image, Path("sorted", directory, "renamed.png"))
    arguments = [Path("sorted")], IMAGES, CLASSES, False, list(map(hash_image, IMAGES))
    assert read_user_labels(*arguments) == {0: 1, 1: 0}
    Image.new("L", (4, 4), 99).save("sorted/ant/b.png")
    with pytest.raises(CowaError, match=r"b\.png is not an exact copy"):
        read_user_labels(*arguments)


def test_user_label_path_from_another_machine_must_include_domain():
    images = [Path("webcam/images", name, "0.png") for name in CLASSES]
    file = write_export("a.csv", "path,label\nD:\\office\\webcam\\images\\bee\\0.png,ant")
    assert read_user_labels([file], images, CLASSES, False) == {1: 0}
    file = write_export("a.csv", "path,label\n/office/dslr/images/bee/0.png,ant")
    with pytest.raises(CowaError, match="matches no target image"):
        read_user_labels([file], images, CLASSES, False)


def test_user_labels_resolve_linear_number_of_paths_when_names_repeat(monkeypatch):
    images = [Path(f"cases/{index}/image.png") for index in range(200)]
    file = write_export("a.csv", "path,label\n" + "".join(f"{image},bee\n" for image in images))
    resolved_paths = []
    resolve_path = os.path.realpath
    monkeypatch.setattr(os.path, "realpath", lambda path: resolved_paths.append(path) or resolve_path(path))
    assert read_user_labels([file], images, CLASSES, False) == dict.fromkeys(range(200), 1)
    assert len(resolved_paths) <= 3 * len(images)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("data.yaml", "path: ../data\nnc: 2\nnames: [no, '007']  # Comment", ["no", "007"]),
        ("data.txt", "train: images/a.jpg\nnames:\n  1: bee\n  0: ant", CLASSES),
        ("config.toml", 'size = 224\nclasses = ["ant", "bee"]', CLASSES),
        ("names.txt", "1 star\n2 stars", ["1 star", "2 stars"]),
        ("names.txt", "0 defects\n1 defect\n2 or more", ["0 defects", "1 defect", "2 or more"]),
        ("names.txt", "red\u00a0fox\n10\u202fkg", ["red\u00a0fox", "10\u202fkg"]),
    ],
)
def test_class_names_are_parsed_and_kept_unchanged(name, text, expected):
    assert read_class_names(write_export(name, text)) == expected


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("data.yaml", "train: images\nval: images", "JSON, YAML or TOML"),
        ("data.yaml", "names: [ant, bee", "not valid YAML"),
        ("names.json", "ant\nbee", "not valid JSON"),
        ("names.txt", "<labels>\n<name>ant</name>\n</labels>", "is XML, source code"),
        ("names.txt", "item {\n name: 'ant'\n}", "is XML, source code"),
        ("names.txt", "CLASSES = ['ant',\n 'bee']", "is XML, source code"),
        ("names.txt", "2 bathrooms\n1 bedroom", "may be an index or part of the name"),
    ],
)
def test_class_names_are_never_raw_lines_of_structured_or_ambiguous_file(name, text, expected_message):
    with pytest.raises(CowaError, match=expected_message):
        read_class_names(write_export(name, text))
