"""Tests of the TLlib integration: standard datasets, class splits, recipes and imports."""

import runpy
import subprocess
import sys

import pytest
import torch
from support import REPOSITORY, skip_without_tllib, write_domain

from cowa_plugin import CowaError, host
from cowa_plugin.bench.experiment import Experiment
from cowa_plugin.bench.planner import ExperimentPlanner
from cowa_plugin.bench.tasks import DomainPair, TaskBuilder, select_domain_pairs
from cowa_plugin.config import get_field_names
from cowa_plugin.data import standard
from cowa_plugin.data.registry import DATASETS
from cowa_plugin.methods import METHODS
from cowa_plugin.methods.recipes import RECIPES
from cowa_plugin.methods.spec import build_method_specs
from cowa_plugin.methods.supervised import Supervised

OFFICE_HOME_SHARED_CLASSES = """
Alarm_Clock Backpack Batteries Bed Bike Bottle Bucket Calculator Calendar Candles Chair
Clipboards Computer Couch Curtains Desk_Lamp Drill Eraser Exit_Sign Fan File_Cabinet Flipflops Flowers Folder
Fork
"""


def write_dataset(root, dataset_class, class_order=None, write_lists=True):
    """Write the first two domains of `dataset_class` in its standard layout, with one image per class."""
    classes = class_order or dataset_class().get_class_names()
    (root / "image_list").mkdir(parents=True)
    for directory in list(dataset_class.directories.values())[:2]:
        image_directory = f"{directory}/images" if dataset_class is standard.Office31 else directory
        write_domain(root / image_directory, classes)
        lines = [
            f"{image_directory}/{name}/0.png {label}"
            for label, name in enumerate(classes, dataset_class.first_label or 0)
        ]
        if write_lists:
            (root / "image_list" / f"{directory}{dataset_class.list_suffix}.txt").write_text("\n".join(lines))
        if write_lists and dataset_class is standard.DomainNet:
            (root / "image_list" / f"{directory}_test.txt").write_text("\n".join(lines[:7]))
    return dataset_class(root)


def build_first_task(dataset, setting):
    return TaskBuilder(dataset).build_task(DomainPair(*dataset.domains()[:2]), setting)


def get_target_class_names(task):
    return sorted(task.target.domain.labels[index] for index in task.target.indices[task.target.labels >= 0])


@pytest.mark.parametrize(
    ("dataset_class", "class_count"),
    [
        pair
        for pair in zip(standard.STANDARD_DATASETS[:7], (31, 65, 12, 10, 345, None, 7), strict=True)
        if pair[1]
    ],
    ids=lambda value: str(value),
)
def test_dataset_loads_from_standard_layout(tmp_path, dataset_class, class_count):
    skip_without_tllib(dataset_class.needs_tllib)
    dataset = write_dataset(
        tmp_path / "listed", dataset_class, write_lists=dataset_class is not standard.OfficeCaltech
    )
    task = build_first_task(dataset, "uda")
    assert list(task.classes) == dataset.get_class_names()
    assert len(task.classes) == len(task.target.indices) == class_count
    assert len(task.test.indices) == (7 if dataset_class is standard.DomainNet else class_count)
    directory_names = [task.target.domain.images[index].parent.name for index in task.target.indices]
    assert directory_names == [task.classes[label] for label in task.target.labels]

    images = dataset.image_list(dataset.domains()[0])
    assert isinstance(images, host.load("vision.datasets").ImageList)
    assert len(images) == class_count
    assert images[0][0].size == (18, 18)

    dataset_without_lists = write_dataset(tmp_path / "bare", dataset_class, write_lists=False)
    if dataset_class.needs_lists:
        with pytest.raises(CowaError, match=r"clipart_train\.txt is missing"):
            build_first_task(dataset_without_lists, "uda")
    else:
        assert build_first_task(dataset_without_lists, "uda").target.fingerprint == task.target.fingerprint


def test_domainnet_126_has_listed_classes_and_seven_tasks(tmp_path):
    class_names = ["cello", "cell_phone", "television", "The_Eiffel_Tower"]
    dataset = write_dataset(tmp_path, standard.DomainNet126, class_names)
    write_domain(tmp_path / "clipart", ["airplane"])  # The archive contains all 345 DomainNet classes.
    (tmp_path / "image_list/clipart_list.txt").rename(tmp_path / "clipart_list.txt")
    task = build_first_task(dataset, "uda")
    assert list(task.classes) == list(dataset.infer_class_order(["c", "p"])) == class_names
    assert len(task.source.indices) == 4
    assert len(task.test.indices) == 4
    assert " ".join(map("".join, select_domain_pairs(dataset, [], []))) == "rc rp pc cs sp rs pr"


def test_domainnet_126_rejects_missing_or_oversized_lists(tmp_path):
    dataset_without_lists = write_dataset(
        tmp_path / "bare", standard.DomainNet126, ["ant", "bee"], write_lists=False
    )
    with pytest.raises(CowaError, match=r"clipart_list\.txt is missing"):
        build_first_task(dataset_without_lists, "uda")
    oversized_dataset = write_dataset(
        tmp_path / "whole", standard.DomainNet126, standard.DomainNet().get_class_names()[:127]
    )
    with pytest.raises(CowaError, match="the lists have 127 classes"):
        build_first_task(oversized_dataset, "uda")


@pytest.mark.parametrize("setting", ["pda", "oda"])
@pytest.mark.parametrize("order_classes", [list, sorted, lambda names: sorted(names, key=str.casefold)])
def test_office_home_shared_classes_are_independent_of_label_order(tmp_path, order_classes, setting):
    dataset = write_dataset(
        tmp_path, standard.OfficeHome, order_classes(standard.OfficeHome().get_class_names())
    )
    assert get_target_class_names(build_first_task(dataset, setting)) == OFFICE_HOME_SHARED_CLASSES.split()


@pytest.mark.parametrize(
    ("dataset_class", "setting", "expected_classes"),
    [
        (
            standard.Office31,
            "pda",
            "back_pack bike calculator headphones keyboard laptop_computer monitor mouse mug projector",
        ),
        (standard.VisDA2017, "pda", "aeroplane bicycle bus car horse knife"),
        (standard.VisDA2017, "oda", "bicycle bus car motorcycle train truck"),
    ],
)
def test_standard_split_has_published_classes(tmp_path, dataset_class, setting, expected_classes):
    assert (
        get_target_class_names(build_first_task(write_dataset(tmp_path, dataset_class), setting))
        == expected_classes.split()
    )


def test_visda_uses_published_backbone_per_setting(tmp_path):
    write_dataset(tmp_path, standard.VisDA2017)

    def list_backbones(**options):
        experiment = Experiment(
            dataset="VisDA2017", root=tmp_path, settings=["uda", "pda", "oda"], out=tmp_path, **options
        )
        return [
            (task.setting, model.backbone.name)
            for model, task, _ in ExperimentPlanner(experiment).iter_run_inputs()
        ]

    assert list_backbones() == [
        ("uda", "resnet101.tv_in1k"),
        ("pda", "resnet50.tv_in1k"),
        ("oda", "resnet50.tv_in1k"),
    ]
    assert list_backbones(backbones=["small-cnn"]) == [
        (setting, "small-cnn") for setting in ("uda", "pda", "oda")
    ]


def test_office31_open_set_has_20_known_and_11_unknown_classes(tmp_path):
    task = build_first_task(write_dataset(tmp_path, standard.Office31), "oda")
    assert len(task.classes) == 20
    assert task.classes[-1] == "pen"
    assert (task.target.labels < 0).sum() == 11


def test_domain_selection_accepts_tllib_dalib_and_directory_names():
    assert select_domain_pairs(standard.VisDA2017(), ["T"], ["validation"]) == [("Synthetic", "Real")]
    assert select_domain_pairs(standard.OfficeHome(), ["Real World"], ["cl"]) == [("Rw", "Cl")]


def test_dataset_error_shows_expected_layout_when_data_is_missing(tmp_path):
    with pytest.raises(CowaError, match=r"nothing is downloaded; expected .*\{amazon,dslr,webcam\}"):
        standard.Office31(tmp_path).read("A")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dataset", RECIPES)
def test_recipe_uses_only_existing_names(dataset):
    assert DATASETS.resolve_name(dataset) == dataset
    for name, hyperparameters in RECIPES[dataset].items():
        assert set(hyperparameters) <= set(
            get_field_names((Supervised if name == "source" else METHODS[name]).Config)
        )


def test_user_overrides_take_precedence_over_recipe():
    method_names = ["source", "cowa-jmds", "shot"]
    overrides = ["shot.lr=0.5", "lr=0.2"]
    source, cowa, shot = build_method_specs(method_names, [RECIPES["VisDA2017"]], overrides, epochs=3)
    assert source.config.epochs == 10
    assert source.config.lr == 1e-3
    assert cowa.config.epochs == 3
    assert cowa.config.lr == 0.2
    assert cowa.config.alpha == 2.0
    assert shot.config.lr == 0.5


def test_host_imports_lazily_and_leaves_torch_and_numpy_unpatched():
    script = """
import sys, numpy, torch, torchvision
from cowa_plugin import host, methods
assert "dalib" not in sys.modules and "tllib" not in sys.modules
for name in ("vision.datasets", "vision.models", "alignment.dann"):
    host.load(name)
x = torch.ones(1, requires_grad=True)
host.load("modules.grl").WarmStartGradientReverseLayer(lo=0.5)(x).backward()
assert x.grad.item() == -0.5
assert "float" not in vars(numpy) and "T_co" not in vars(torch.utils.data.dataset)
assert "model_urls" not in vars(torchvision.models.resnet)
assert "torchvision.models.utils" not in sys.modules and "utils" not in vars(torchvision.models)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert process.returncode == 0
    assert process.stderr == ""


def test_example_script_adapts_tllib_classifier(tmp_path):
    write_domain(tmp_path / "webcam" / "images", ["bike", "mug"], count=2)
    classifier = host.load("alignment.dann").ImageClassifier(host.load("vision.models").resnet50(), 31)
    source_state = classifier.state_dict()
    torch.save(source_state, tmp_path / "source.pth")
    example = runpy.run_path(REPOSITORY / "docs" / "examples" / "host_classifier.py")
    example["main"](tmp_path, tmp_path / "source.pth", tmp_path / "adapted.pth", "1")
    adapted_state = torch.load(tmp_path / "adapted.pth", map_location="cpu")
    assert all(weight.isfinite().all() for weight in adapted_state.values())
    assert not torch.allclose(adapted_state["head.bias"], source_state["head.bias"], rtol=0, atol=1e-7)


def test_dataset_keeps_all_classes_when_list_omits_one(tmp_path):
    dataset = write_dataset(tmp_path, standard.DomainNet)
    list_path = tmp_path / "image_list/clipart_train.txt"
    list_path.write_text(
        "\n".join(line for line in list_path.read_text().split("\n") if "/t-shirt/" not in line)
    )
    task = build_first_task(dataset, "uda")
    assert list(task.classes) == list(dataset.infer_class_order(["c", "i"])) == dataset.get_class_names()
    assert len(task.source.indices) == 344
    assert sorted(task.target.labels.tolist()) == list(range(345))


def test_class_order_is_none_when_ambiguous(tmp_path):
    office_home = write_dataset(
        tmp_path / "home", standard.OfficeHome, sorted(standard.OfficeHome().get_class_names())
    )
    assert office_home.infer_class_order(["Ar", "Cl"]) is None
    reversed_classes = standard.Office31().get_class_names()[::-1]
    office31 = write_dataset(tmp_path / "office", standard.Office31, reversed_classes)
    assert list(office31.infer_class_order(["model", "A", "D"])) == reversed_classes
    lines = (f"dslr/images/{name}/0.png {label}" for label, name in enumerate(office31.get_class_names()))
    (tmp_path / "office/image_list/dslr.txt").write_text("\n".join(lines))
    assert list(office31.infer_class_order(["A", "D"])) == reversed_classes
    assert office31.infer_class_order(["model", "A", "D"]) is None


def test_dataset_accepts_csv_instead_of_image_list(tmp_path):
    dataset = write_dataset(tmp_path, standard.Office31, write_lists=False)
    (tmp_path / "image_list/dslr.csv").write_text("path,label\ndslr/images/mug/0.png,Back Pack")
    assert dataset.read("D").labels == ("back_pack",)


def test_documentation_lists_reference_script_per_method():
    table = (
        (REPOSITORY / "docs/tllib.md")
        .read_text()
        .split("## Where the settings come from")[1]
        .split("\n\n")[2]
    )
    documented_methods = {name for row in table.splitlines() for name in row.split("|")[1].split("`")[1::2]}
    builtin_methods = {
        name for name in METHODS.list_names() if METHODS[name].__module__.startswith("cowa_plugin.")
    }
    assert documented_methods == builtin_methods - {"cowa+"}
