"""Tests for labels in a table, or in an image list over a flat directory."""

import contextlib
import io
import os
import shutil

import pytest
from support import CLASSES, flatten_domain, get_run_flags, read_csv, read_scores

from cowa_plugin import CowaError, load_model
from cowa_plugin.data.parsers.image_lists import read_image_list
from cowa_plugin.data.parsers.tables import read_table
from cowa_plugin.files import write_csv

TRAIN_ARGUMENTS = ["train", "--backbone", "small-cnn", "--epochs", 1, "--device", "cpu"]
TABLE_FORMATS = {
    "kaggle": ("id,breed", lambda name, label: f"{name.partition('.')[0]},{label}"),
    "hugging face": ("file_name,label", lambda name, label: f"{name},{label}"),
    "roboflow": (
        "filename, " + ", ".join(CLASSES),
        lambda name, label: name + "".join(f", {int(label == class_name)}" for class_name in CLASSES),
    ),
}


def write_table(file, true_labels, table_format="hugging face"):
    header, format_row = TABLE_FORMATS[table_format]
    file.write_text("\n".join([header, *(format_row(*pair) for pair in true_labels.items())]))


def write_list(file, true_labels, prefix="", first_label=0):
    file.write_text(
        "\n".join(
            f"{prefix}{name} {CLASSES.index(class_name) + first_label}"
            for name, class_name in true_labels.items()
        )
    )


def write_and_read_table(tmp_path, text, **options):
    (tmp_path / "t.csv").write_bytes(text.encode())
    return read_table(tmp_path / "t.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        "image_id,label\na b.jpg,ant\nc.jpg,bee",
        "a b.jpg,ant\nc.jpg,bee",
        "\ufeffLabel;File Name;\r\n ant ;a b.jpg;\r\n;;\r\nbee;c.jpg;\r\n;;",
        'sep=,\nSurvey of May\n\n"path","class"\n"a b.jpg","ant"\n"c.jpg","bee"',
        "photo\tspecies\na b.jpg\tant\nc.jpg\tbee",
        ",image,species,split\n0,a b.jpg,ant,train\n1,c.jpg,bee,train",
        "id,image,mask,label,site\n1,a b.jpg,m.png,ant,x\n2,c.jpg,n.png,bee,y",
        "image,class_id,class_name\na b.jpg,7,ant\nc.jpg,2,bee",
        "filename, ant, bee, target\na b.jpg, 1, 0, 0\nc.jpg, 0, 1, 0",
        "path,label,confidence,original_label\na b.jpg,ant,0.9,bee\nc.jpg,bee,0.8,bee",
    ],
)
def test_table_accepts_common_formats(tmp_path, text):
    assert [row[1:] for row in write_and_read_table(tmp_path, text)] == [("a b.jpg", "ant"), ("c.jpg", "bee")]


def test_table_keeps_line_numbers_and_allows_missing_labels(tmp_path):
    expected = [(2, "a.jpg", ""), (4, "b.jpg", "3")]
    assert write_and_read_table(tmp_path, "path,label\na.jpg,\n\nb.jpg,3.0") == expected
    assert write_and_read_table(tmp_path, "path,width,may,june\na.jpg,9,x,y", require_labels=False) == [
        (2, "a.jpg", "")
    ]


def test_table_reverses_csv_formula_escaping(tmp_path):
    rows = [("=a.png", "-1"), ("b.png", "=1+1"), ("caf\udce9.png", "'tis"), ("@d.png", "unknown")]
    write_csv(tmp_path / "t.csv", ["path", "label"], [(type(tmp_path)(path), name) for path, name in rows])
    assert (tmp_path / "t.csv").read_text(encoding="utf-8").splitlines()[1] == "./=a.png,'-1"
    assert [row[1:] for row in read_table(tmp_path / "t.csv")] == rows


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("image,species,site\na.jpg,ant,x", "columns species, site could be the label"),
        ("image,label,class\na.jpg,ant,x\nb.jpg,ant,y", "columns label, class could be the label"),
        ("left,right,label\na.jpg,b.jpg,ant", "columns left, right could be the image path"),
        ("weight,label\n3,ant", "no image path column among weight, label"),
        ("image,ant,bee\na.jpg,1,0\nb.jpg,1,1", ":3: an image must have one class, but this has ant, bee"),
        ("image,label\na.jpg,ant, red", ":2: this row has 3 cells"),
        ("image,label\n,ant\nb.jpg,bee", ":2: the cell 'image' is empty"),
        ('image,label\na.jpg,"ant\nb.jpg,bee', ":2: this row is not valid CSV"),
        ("image,ant,bee\na.jpg,1,0\nb.jpg,0,1\nc.jpg,?,0", ":4: .* '[?]' is neither 0 nor 1"),
        ("image,label\na.jpg,1\nb.jpg,NA", ":3: this image has no label"),
        ("image,label", "no rows"),
        ("image,label\na.jpg,ant\nb.jpg,", ":3: this image has no label"),
        ("image,label\na.jpg,ant\na.jpg,bee", ":3: 'a.jpg' has the label 'bee' here and 'ant' at .*:2"),
        ("image,label\na.jpg,ant\nb.jpg,Ant", ":3: labels 'Ant' and 'ant' [(].*:2[)] differ only in case"),
        ("image,label\na.jpg,ant\nc.jpg,bee", ":3: there is no file 'c.jpg'"),
    ],
)
def test_table_error_reports_cause_when_table_is_invalid_or_ambiguous(tmp_path, text, expected_message):
    for name in ("a.jpg", "b.jpg"):
        (tmp_path / name).touch()
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(CowaError, match=expected_message):
        read_image_list(tmp_path / "t.csv")


def test_train_gives_same_weights_for_tables_and_class_directories(run_cli, dataset_root, tmp_path):
    assert run_cli(*TRAIN_ARGUMENTS, "--images", dataset_root / "day", "--out", "directories")[0] == 0
    true_labels = flatten_domain(dataset_root / "day", tmp_path / "data/train_images")
    # Different images with the same file names.
    flatten_domain(dataset_root / "night", tmp_path / "data/test_images")
    table_paths = {"kaggle": "data/train.csv", "hugging face": "data/train_images/metadata.csv"}
    for table_format, images in [*table_paths.items(), ("roboflow", "data/train_images")]:
        write_table(
            tmp_path / table_paths.get(table_format, table_paths["hugging face"]), true_labels, table_format
        )
        assert run_cli(*TRAIN_ARGUMENTS, "--images", images, "--out", table_format)[0] == 0
        assert load_model(tmp_path / table_format)[1] == list(CLASSES)
    write_list(tmp_path / "data/flat.txt", true_labels, "train_images/")
    assert run_cli(*TRAIN_ARGUMENTS, "--images", "data/flat.txt", "--out", "list")[0] == 0
    assert load_model(tmp_path / "list")[1] == list("0123")
    weights = {
        (tmp_path / output_directory / "weights.safetensors").read_bytes()
        for output_directory in ("directories", "list", *TABLE_FORMATS)
    }
    assert len(weights) == 1


def test_train_fails_when_table_in_directory_omits_image(run_cli, dataset_root, tmp_path):
    true_labels = flatten_domain(dataset_root / "day", tmp_path / "data")
    del true_labels["0007.png"]
    write_table(tmp_path / "data/metadata.csv", true_labels)
    assert (
        "has no label for data/0007.png" in run_cli(*TRAIN_ARGUMENTS, "--images", "data", "--out", "model")[2]
    )


def test_adapt_reports_accuracy_from_table_or_flat_list(run_adapt, dataset_root, tmp_path):
    true_labels = flatten_domain(dataset_root / "night", tmp_path / "new")
    write_table(tmp_path / "new/metadata.csv", true_labels)
    write_list(tmp_path / "from0.txt", true_labels, "new/")
    write_list(tmp_path / "from1.txt", true_labels, "new/", first_label=1)
    write_list(tmp_path / "ambiguous.txt", dict.fromkeys(true_labels, "bee"), "new/")
    for index, images in enumerate(["new/metadata.csv", "from0.txt", "from1.txt", "out0/predictions.csv"]):
        assert "100.0% → 100.0%" in run_adapt(images, "--method", "source-only", "--out", f"out{index}")[1]
    exit_code, stdout, _ = run_adapt("ambiguous.txt", "--method", "source-only")
    assert exit_code == 0
    assert "accuracy" not in stdout


def test_run_gives_same_scores_for_tables_and_class_directories(run_cli, dataset_root, tmp_path):
    def measure_accuracies(root):
        flags = [*get_run_flags(root), "--source-epochs", 2, "--method", "source-only"]
        output_directory = tmp_path / f"runs-{root.name}"
        assert run_cli("run", *flags, "--out", output_directory)[0] == 0
        return [row["accuracy"] for row in read_scores(output_directory)]

    for domain in ("day", "night"):
        write_table(
            tmp_path / "inside" / domain / "_classes.csv",
            flatten_domain(dataset_root / domain, tmp_path / "inside" / domain),
            "roboflow",
        )
        true_labels = flatten_domain(dataset_root / domain, tmp_path / "adjacent" / domain / "images")
        write_list(tmp_path / "adjacent" / f"{domain}.txt", true_labels, f"{domain}/images/")
        true_labels = flatten_domain(dataset_root / domain, tmp_path / "pooled/images" / domain)
        write_table(
            tmp_path / "pooled" / f"{domain}.csv",
            {f"{domain}/{name}": true_labels[name] for name in true_labels},
        )
    mixed_root = shutil.copytree(
        tmp_path / "adjacent", tmp_path / "mixed", ignore=shutil.ignore_patterns("day*")
    )
    shutil.copytree(dataset_root / "day", mixed_root / "day")
    expected = measure_accuracies(dataset_root)
    assert float(expected[0]) > 0
    assert [measure_accuracies(tmp_path / name) for name in ("inside", "adjacent", "pooled", "mixed")] == [
        expected
    ] * 4


def test_run_does_not_use_predictions_or_unrelated_tables_as_labels(
    run_cli, model_directory, dataset_root, tmp_path
):
    flatten_domain(dataset_root / "night", tmp_path / "data/night")
    (tmp_path / "data/night/weather.csv").write_text("id,rain\nmonday,3")
    predict_flags = ["--model", model_directory, "--images", "data/night", "--out", "data/night/p.csv"]
    assert run_cli("predict", *predict_flags)[0] == 0
    flags = [
        "--dataset",
        "folder",
        "--root",
        "data",
        "--source-model",
        model_directory,
        "--method",
        "source-only",
    ]
    assert "no labels" in run_cli("run", *flags)[1]


def test_adapt_updates_prediction_paths_when_images_are_moved(run_adapt, dataset_root, tmp_path):
    shutil.copytree(dataset_root / "night", tmp_path / "images")
    run_adapt("images")
    initial_rows = read_csv(tmp_path / "out/predictions.csv")
    (tmp_path / "images").rename(tmp_path / "moved-images")
    assert run_adapt("moved-images")[0] == 0
    assert read_csv(tmp_path / "out/predictions.csv") == [
        row | {"path": f"moved-{row['path']}"} for row in initial_rows
    ]


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="needs a file name that is not UTF-8")
def test_adapt_supports_windows_code_page_and_non_utf8_file_name(
    run_cli, model_directory, dataset_root, tmp_path
):
    target_directory = shutil.copytree(dataset_root / "night", tmp_path / "night")
    (target_directory / "ant/0.png").rename(target_directory / "ant" / os.fsdecode(b"caf\xe9.png"))
    (target_directory / "ant/1.png").rename(target_directory / "ant/猫.png")
    flags = ["--model", model_directory, "--images", "night", "--method", "source-only", "--device", "cpu"]
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as stdout:
        assert run_cli("adapt", *flags, "--out", "out")[0] == 0
    assert "100.0% > 100.0%" in stdout.buffer.getvalue().decode("cp1252")
    assert r"night/ant/caf\udce9.png" in [row["path"] for row in read_csv(tmp_path / "out/predictions.csv")]
    assert (
        run_cli(
            "predict", "--model", model_directory, "--images", "out/predictions.csv", "--out", "repeated.csv"
        )[0]
        == 0
    )
    assert len(read_csv(tmp_path / "repeated.csv")) == 24
