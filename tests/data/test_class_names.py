"""Tests for class-name files and for matching directories and labels to class names."""

import pytest
from support import write_domain
from timm.data import ImageNetInfo

from cowa_plugin import CowaError, load_model, save_model
from cowa_plugin.data.directories import read_directory
from cowa_plugin.data.parsers.class_names import read_class_names
from cowa_plugin.data.subset import Subset


def write_and_read_class_names(tmp_path, text, file_name="names.txt"):
    (tmp_path / file_name).write_bytes(text.encode())
    return read_class_names(tmp_path / file_name)


@pytest.mark.parametrize("file_name", ["names.txt", "names.csv"])
@pytest.mark.parametrize(
    "text",
    [
        "ant\nred fox\ncat",
        "cat: 2\nant: 0\nred fox: 1",
        "2,cat\n0,ant\n1,red fox",
        "\ufeffid;name\r\n3;cat\r\n1;ant\r\n2;red fox\r\n",
        'name,index\ncat,2\nant,0\n"red fox",1',
        "2.0,cat\n0.0,ant\n1.0,red fox",
        "0 ant\n2 cat\n1 red fox",
        "ant 0\ncat\t2\nred fox 1",
        "1. ant\n2. red fox\n3. cat",
        "# Our classes\nnames:\n  0: ant\n  2: cat\n  1: 'red fox'",
        "names:\n- ant\n- red fox\n- cat",
        '["ant", "red fox", "cat"]',
        '{"cat": 2, "ant": 0, "red fox": 1}',
        '{"2": "cat", "0": "ant", "1": "red fox"}',
        '{"2": ["n3", "cat"], "0": ["n1", "ant"], "1": ["n2", "red fox"]}',
        '{"size": 224, "id2label": {"2": "cat", "0": "ant", "1": "red fox"}}',
        "{0: 'ant',\n 2: 'cat',\n 1: 'red fox'}",
        "x/cat/1.jpg 2\nx/ant/1.jpg 0\nx/red fox/1.jpg 1",
        "image,label\nx/cat/1.jpg,2\nx/ant/1.jpg,0\nx/red fox/1.jpg,1",
    ],
)
def test_class_names_are_ordered_by_index(tmp_path, text, file_name):
    assert write_and_read_class_names(tmp_path, text, file_name) == ["ant", "red fox", "cat"]


def test_class_name_table_accepts_extra_columns_only_in_csv(tmp_path):
    with pytest.raises(CowaError, match=":3: 'cat' has no integer index"):
        write_and_read_class_names(tmp_path, "index,name\n1,bee\n,cat\n0,ant", "names.csv")
    assert write_and_read_class_names(tmp_path, "Our classes\n\nid,name\n1,bee\n0,ant", "names.csv") == [
        "ant",
        "bee",
    ]
    text = "index,synset,name\n1,n2,bee\n0,n1,ant"
    assert write_and_read_class_names(tmp_path, text, "names.csv") == ["ant", "bee"]
    with pytest.raises(CowaError, match="more than a name and an index"):
        write_and_read_class_names(tmp_path, text)


@pytest.mark.parametrize(
    "expected",
    [
        ["2", "0", "1"],
        ["grade 1", "grade 0", "grade 2"],
        ["stage 1", "stage 2", "healthy"],
        ["Boeing 737", "Airbus 320"],
        ["1 euro", "2 euro", "1 cent", "2 cent"],
        ["001.Albatross", "002.Auklet"],
        ["A", "A-", "a", "A+"],
    ],
)
def test_class_names_keep_their_digits_and_signs(tmp_path, expected):
    assert write_and_read_class_names(tmp_path, "\n".join(expected)) == expected


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("ant: 0\nbee: 2", "no class has the index 1"),
        ("5 ant\n7 bee", "no class has the index"),
        ("0 ant\n1 bee\n1 cat", ":3: 'cat' and 'bee' share index 1"),
        ("ant: 0\nbee\ncat: 1", ":2: 'bee' has no index"),
        ("ant: 0\nbee", ":2: 'bee' has no index"),
        ('{"ant": "bee"}', "neither a list of class names"),
        ("image,label\na.jpg,ant\nb.jpg,bee", "its labels are not integers"),
        ("x/ant/1.jpg 0\nx/cat/1.jpg 2", "no class has the index 1"),
    ],
)
def test_class_names_are_rejected_when_indices_define_no_order(tmp_path, text, expected_message):
    with pytest.raises(CowaError, match=expected_message):
        write_and_read_class_names(tmp_path, text)


def test_imagenet_class_names_are_read_unchanged(tmp_path):
    full_names = ImageNetInfo().label_descriptions()
    short_names = [name.partition(",")[0] for name in full_names]
    assert short_names.count("crane") == 2
    assert {"Cardigan", "cardigan"} <= set(short_names)
    for expected in (full_names, short_names):
        assert write_and_read_class_names(tmp_path, "\n".join(expected)) == expected
        assert (
            write_and_read_class_names(
                tmp_path, "\n".join(f"{index}, {name}" for index, name in enumerate(expected))
            )
            == expected
        )


@pytest.mark.parametrize(
    ("classes", "directories", "expected_labels"),
    [
        (["A-", "A", "B"], ["a", "a-"], {"a": 1, "a-": 0}),
        (["A", "B"], ["A", "A-"], {"A": 0, "A-": -1}),
        (["Cardigan", "cardigan", "crane", "crane"], ["cardigan"], {"cardigan": 1}),
    ],
)
def test_class_directory_matches_closest_class_name(tmp_path, classes, directories, expected_labels):
    write_domain(tmp_path, directories)
    domain = read_directory(tmp_path)
    assert (
        dict(zip(domain.labels, Subset.from_domain(domain, classes).labels.tolist(), strict=True))
        == expected_labels
    )


def test_duplicate_class_name_fails_only_when_directory_uses_it(run_adapt, model_directory, tmp_path):
    save_model(load_model(model_directory)[0], ["ant", "crane", "cat", "crane"], tmp_path / "duplicate-names")
    write_domain(tmp_path / "new", ["ant", "cat"])
    assert "100.0% → 100.0%" in run_adapt("new", "--model", "duplicate-names", "--method", "source-only")[1]
    write_domain(tmp_path / "new", ["crane"])
    assert "could mean the class 'crane' (output 1) or" in run_adapt("new", "--model", "duplicate-names")[2]


def test_train_keeps_classes_that_differ_only_by_sign(run_cli, tmp_path):
    write_domain(tmp_path / "data", ["A-", "A", "B"])
    assert (
        run_cli("train", "--images", "data", "--backbone", "small-cnn", "--epochs", 1, "--out", "m")[0] == 0
    )
    assert load_model(tmp_path / "m")[1] == ["A", "A-", "B"]
