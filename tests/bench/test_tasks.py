"""Tests for the construction and scoring of benchmark tasks."""

import pytest
import torch
from support import write_domain

from cowa_plugin import CowaError
from cowa_plugin.bench.metrics import compute_diagnostics, compute_metrics
from cowa_plugin.bench.tasks import DomainPair, TaskBuilder, select_domain_pairs
from cowa_plugin.data.registry import Digits, DirectoryDataset
from cowa_plugin.models.classifier import Prediction


def sort_labels_by_path(subset):
    return [
        label
        for _, label in sorted(
            zip((str(path).lower() for path in subset.images), subset.labels.tolist(), strict=True)
        )
    ]


def write_and_build_task(root, source, target, setting, shared_classes=()):
    write_domain(root / "source", source)
    write_domain(root / "target", target)
    return TaskBuilder(DirectoryDataset(root)).build_task(
        DomainPair("source", "target"), setting, shared_classes
    )


@pytest.mark.parametrize(
    ("target", "setting", "shared_classes", "expected_classes", "expected_labels"),
    [
        ("abcd", "uda", "", "abcd", [0, 1, 2, 3]),
        ("Bd", "uda", "", "abcd", [1, 3]),
        ("Bd", "pda", "", "abcd", [1, 3]),
        ("abcd", "pda", "Ca", "abcd", [0, 2]),
        ("abcd", "oda", "db", "bd", [-1, 0, -1, 1]),
        ("abz", "oda", "", "abcd", [0, 1, -1]),
    ],
)
def test_task_matches_classes_by_name(
    tmp_path, target, setting, shared_classes, expected_classes, expected_labels
):
    task = write_and_build_task(tmp_path, "abcd", target, setting, list(shared_classes))
    assert task.classes == tuple(expected_classes)
    assert sort_labels_by_path(task.source) == list(range(len(expected_classes)))
    assert sort_labels_by_path(task.target) == expected_labels


@pytest.mark.parametrize(
    ("source", "target", "setting", "shared_classes", "expected_message"),
    [
        ("ab", "abz", "uda", "", "the source has no class z"),
        ("ab", "ab", "pda", "", "--shared-classes"),
        ("ab", "ab", "oda", "", "--shared-classes"),
        ("ab", "ab", "pda", "z", "unknown class of source 'z'"),
        ("abc", "ab", "pda", "c", "target has no image of the classes c"),
        ("ab", "ab", "oda", "a", "needs at least two classes"),
        (["desk lamp", "desk_lamp"], ["desk_lamp"], "uda", "", "differ only in separators"),
    ],
)
def test_task_is_rejected_when_classes_do_not_fit_setting(
    tmp_path, source, target, setting, shared_classes, expected_message
):
    with pytest.raises(CowaError, match=expected_message):
        write_and_build_task(tmp_path, source, target, setting, list(shared_classes))


def test_domain_pairs_default_to_all_ordered_pairs(tmp_path):
    for name in "abc":
        write_domain(tmp_path / name, ["x"])
    assert len(select_domain_pairs(DirectoryDataset(tmp_path), [], [])) == 6
    assert select_domain_pairs(DirectoryDataset(tmp_path), [], ["B"]) == [("a", "b"), ("c", "b")]


def test_combine_sources_merges_images_and_classes_without_duplicates(tmp_path):
    for name, classes in {"a": ["desk lamp", "x"], "b": ["Desk_Lamp", "y"], "c": ["x", "y"]}.items():
        write_domain(tmp_path / name, classes, count=2)
    task_builder = TaskBuilder(DirectoryDataset(tmp_path))
    pairs = task_builder.combine_sources(select_domain_pairs(DirectoryDataset(tmp_path), [], []))
    assert sorted(pairs) == [("a+b", "c"), ("a+c", "b"), ("b+c", "a")]
    assert task_builder.combine_sources(
        select_domain_pairs(DirectoryDataset(tmp_path), ["b", "a"], ["c"])
    ) == [("a+b", "c")]
    task = task_builder.build_task(DomainPair("a+b", "c"), "uda")
    assert task.classes == ("desk lamp", "x", "y")
    assert sort_labels_by_path(task.source) == [0, 0, 1, 1, 0, 0, 2, 2]
    assert not set(task.source.images) & set(task.target.images)
    with pytest.raises(CowaError, match="has only"):
        task_builder.combine_sources(select_domain_pairs(DirectoryDataset(tmp_path), ["a", "b"], []))


def test_digits_tasks_have_expected_class_splits():
    pair = DomainPair("printed", "handwritten")
    partial_task, open_set_task = (
        TaskBuilder(Digits()).build_task(pair, setting) for setting in ("pda", "oda")
    )
    assert len(partial_task.classes) == 10
    assert partial_task.target.labels.unique().tolist() == [0, 1, 2, 3, 4]
    assert open_set_task.classes == tuple("012345")
    assert len(open_set_task.target.indices) == 1797
    assert partial_task.source.domain.fingerprint == open_set_task.source.domain.fingerprint


def test_open_set_metrics_match_expected_values():
    true_labels = torch.tensor([0, 0, 0, 0, 1, -1, -1])
    predicted_labels = torch.tensor([0, 0, -1, -1, 1, -1, 1])
    expected = {"accuracy": 400 / 7, "os_known": 75, "unknown": 50, "hos": 60, "called_unknown": 300 / 7}
    assert compute_metrics(predicted_labels, true_labels, True) == pytest.approx(
        expected | {"os": 200 / 3, "class_accuracy": 200 / 3}
    )
    assert "hos" not in compute_metrics(predicted_labels[:5], true_labels[:5], True)
    assert compute_metrics(true_labels.clamp(min=0), true_labels, True)["hos"] == 0
    details = compute_diagnostics(Prediction(predicted_labels, torch.ones(7)), true_labels, "ab")
    assert details["confusions"] == [("a", "unknown", 2), ("unknown", "b", 1)]
