"""Tests for reading domains from directories and image lists."""

import shutil
from contextlib import nullcontext

import pytest
from support import CLASSES, write_domain

from cowa_plugin import CowaError
from cowa_plugin.data.directories import read_directory
from cowa_plugin.data.labels import check_source_labels, resolve_target_labels
from cowa_plugin.data.parsers.image_lists import read_image_list, read_standard_list

VALID_LIST = "Real World/ant/0.png 0\nReal World/cat/0.png 2\n"


@pytest.fixture
def root(tmp_path):
    write_domain(tmp_path / "Real World", CLASSES, count=2)
    return tmp_path


def write_and_read_list(root, text, **options):
    (root / "list.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_standard_list(root / "list.txt", root, CLASSES, **options)


@pytest.mark.parametrize(
    "text",
    [
        VALID_LIST,
        "\ufeff" + VALID_LIST.replace("\n", "\r\n"),
        "\n  " + VALID_LIST.replace("g ", "g\t").replace("\n", " \n\n").rstrip(),
        VALID_LIST.replace("Real World", "{root}/Real World"),
        VALID_LIST.replace("Real World", "./Real World"),
        VALID_LIST.replace("Real World", "/home/user/data/office/Real World"),
        VALID_LIST.replace("/", "\\").replace("Real World", r"D:\data\RealWorld"),
        VALID_LIST.replace("Real World", "Real_World"),
        VALID_LIST.replace(" 0\n", " 3\n").replace(" 2\n", " 1\n"),
    ],
)
def test_image_list_accepts_common_formats(root, text):
    expected = [(root / "Real World" / name / "0.png", name) for name in ("ant", "cat")]
    assert write_and_read_list(root, text.replace("{root}", str(root))) == expected


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("\n", r"list.txt:1: the list is empty"),
        (
            VALID_LIST + "Real World/ant/1.png 1",
            r"list.txt:3: the directory 'ant' has the label 1 here and 0 at .*:1",
        ),
        (VALID_LIST + "\nReal World/ant/9.png 0", r"list.txt:4: there is no file"),
        (VALID_LIST + "Real World/ant/1.png", r"list.txt:3: expected a path and an integer label"),
        (VALID_LIST.encode("utf-16"), "not UTF-8"),
    ],
)
def test_image_list_error_reports_line_number(root, text, expected_message):
    with pytest.raises(CowaError, match=expected_message):
        write_and_read_list(root, text)


def test_image_list_label_selects_class_when_class_directories_are_absent(root):
    shutil.copy(root / "Real World/ant/0.png", root / "a.png")
    assert write_and_read_list(root, "a.png 1") == [(root / "a.png", "bee")]
    assert write_and_read_list(root, "a.png 1", first_label=1) == [(root / "a.png", "ant")]
    with pytest.raises(CowaError, match="the label 4 is outside 0 to 3"):
        write_and_read_list(root, "a.png 4")
    with pytest.raises(CowaError, match="class order of this dataset varies"):
        write_and_read_list(root, "a.png 1", first_label=None)


def test_directory_scan_skips_non_image_files(root):
    domain_directory = root / "Real World"
    expected = read_directory(domain_directory)
    ignored_names = (
        ".DS_Store",
        "README",
        "ant/._0.png",
        "ant/Thumbs.db",
        "__MACOSX/ant/0.png",
        "notes/a.txt",
    )
    for name in (*ignored_names, "bee/.ipynb_checkpoints/0.png"):
        (domain_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (domain_directory / name).write_text("not an image")
    assert read_directory(domain_directory).images == expected.images


def test_directory_scan_ignores_images_subdirectory_and_letter_case(root):
    expected = read_directory(root / "Real World")
    shutil.copytree(root / "Real World", root / "other" / "images")
    (root / "other/images/bee").rename(root / "other/images/Bee")
    (root / "other/images/cat/0.png").rename(root / "other/images/cat/0.PNG")
    actual = read_directory(root / "other", CLASSES)
    assert actual.fingerprint == expected.fingerprint
    assert actual.labels == expected.labels


def test_domain_classes_raise_when_image_is_outside_class_directories(root):
    shutil.copy(root / "Real World/ant/0.png", root / "Real World")
    with pytest.raises(CowaError, match="is in no class directory"):
        read_directory(root / "Real World").list_classes()


def create_empty_files(root, paths):
    for path in paths.split():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


@pytest.mark.parametrize(
    ("directories", "are_splits"),
    [
        ("train/a train/b crossval/a crossval/b full/a full/b", True),
        ("x/a x/b x/c y/a y/B", True),
        ("seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/a seg_pred/seg_pred", True),
        ("fold1/train/a fold1/val/b fold2/train/a fold2/train/b", True),
        ("training_set/a training_set/b test_set", True),
        ("train test", True),
        ("cat/train cat/test dog/train dog/test", False),
        ("cat/images dog/images", False),
        ("cat/tabby cat/siamese dog/pug dog/collie", False),
        ("bullet_train freight_train", False),
        ("train test_tube bus", False),
    ],
)
def test_source_check_detects_split_directories(tmp_path, directories, are_splits):
    create_empty_files(tmp_path, " ".join(f"{directory}/0.png" for directory in directories.split()))
    domain = read_directory(tmp_path)
    with pytest.raises(CowaError, match="contains the splits") if are_splits else nullcontext():
        check_source_labels(domain, "domain")
    assert set(domain.labels) == {directory.partition("/")[0] for directory in directories.split()}


def test_target_is_unlabeled_when_split_has_no_class_directories(tmp_path):
    create_empty_files(tmp_path, "train/ant/0.png train/bee/0.png test/unsorted/0.png")
    assert resolve_target_labels(read_directory(tmp_path), CLASSES, "domain").labels == ("", "", "")


def test_target_directories_are_not_splits_when_they_match_model_classes(tmp_path):
    create_empty_files(tmp_path, "ant/may/0.png ant/june/0.png bee/may/0.png bee/june/0.png")
    assert resolve_target_labels(read_directory(tmp_path), CLASSES, "domain").labels == (
        "ant",
        "ant",
        "bee",
        "bee",
    )


@pytest.mark.parametrize(
    ("path_template", "root", "expected_directory"),
    [
        ("/old/office/webcam/images/{}/0.png", "data", "data/webcam/images"),
        ("/old/office/webcam/images/{}/0.png", "data/webcam", "data/webcam/images"),
        ("/old/office/webcam/images/{}/0.png", "data/webcam/images", "data/webcam/images"),
        ("images\\{}\\0.png", "data/webcam", "data/webcam/images"),
        ("/old/VISDA-C/validation/{}/0.png", "visda", "visda/validation"),
        ("/old/office/dslr/images/{}/0.png", "data/webcam", None),
        ("/old/office/dslr/images/{}/0.png", "data/webcam/images", None),
        ("dslr/{}/0.png", "data/webcam/images", None),
        ("/old/clipart/train/{}/0.png", "pacs/photo", None),
    ],
)
def test_relocated_list_path_resolves_only_in_same_domain(tmp_path, path_template, root, expected_directory):
    for directory in ("data/webcam/images", "visda/validation", "pacs/photo/train", "pacs/sketch/train"):
        create_empty_files(tmp_path, f"{directory}/ant/0.png {directory}/bee/0.png")
    (tmp_path / "list.txt").write_text(f"{path_template.format('ant')} 0\n{path_template.format('bee')} 1")
    if expected_directory:
        images = read_image_list(tmp_path / "list.txt", [tmp_path / root]).images
        assert images == tuple(tmp_path / expected_directory / name / "0.png" for name in ("ant", "bee"))
    else:
        with pytest.raises(CowaError, match=r"list.txt:1: .* may be a different image"):
            read_image_list(tmp_path / "list.txt", [tmp_path / root])


@pytest.mark.parametrize(
    ("text", "expected_labels"),
    [
        ("i/a.png 0\ni/b.png 5", ("0", "5")),
        ("i/a.png 0\ni/b.png 1\nj/a.png 0\nj/b.png 1", ("0", "1", "0", "1")),
        ("i/a.png 0\nj/a.png 0\nk/a.png 1", ("0", "0", "1")),
        ("i/a.png 0\nj/a.png 2", ("i", "j")),
    ],
)
def test_image_list_labels_are_classes_when_directories_are_not(tmp_path, text, expected_labels):
    create_empty_files(tmp_path, "i/a.png i/b.png j/a.png j/b.png k/a.png")
    (tmp_path / "list.txt").write_text(text)
    assert read_image_list(tmp_path / "list.txt").labels == expected_labels
