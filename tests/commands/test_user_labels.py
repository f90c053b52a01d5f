"""Tests for active-learning queries, user-provided labels and the held-out accuracy comparison."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    CLASSES,
    get_run_flags,
    make_clusters,
    make_linear_head,
    read_csv,
    read_results,
)

from cowa_plugin import Adapter, CowaError
from cowa_plugin.data.parsers.user_labels import read_user_labels
from cowa_plugin.evaluation.intervals import compute_difference_interval
from cowa_plugin.pseudo_labels.queries import (
    get_random_order,
    select_holdout_indices,
)

CLASS_SIZES = [150, 100, 40, 4, 3]


def make_swapped_head():
    """Return a confident head with classes 0 and 1 swapped, an error that only labels can reveal."""
    head = make_linear_head(5)
    head.weight.data = head.weight.data[[1, 0, 2, 3, 4]]
    return head


def fit_with_user_labels(query_count, wrong_label_count=0):
    features, _, true_labels = make_clusters(CLASS_SIZES, 5)
    query_indices = Adapter(epochs=0).fit(make_swapped_head(), features).questions(query_count)
    user_labels = {index: true_labels[index].item() for index in query_indices}
    user_labels |= dict.fromkeys(
        [index for index in query_indices if true_labels[index] == 0][:wrong_label_count], 2
    )
    return Adapter().fit(make_swapped_head(), features, labels=user_labels), user_labels, true_labels


def test_first_queries_cover_every_class():
    _, user_labels, true_labels = fit_with_user_labels(20)
    assert set(user_labels.values()) == set(true_labels.tolist())


@pytest.mark.parametrize("wrong_label_count", [0, 2])
def test_fit_learns_from_twenty_user_labels_and_preserves_them(wrong_label_count):
    adapter, user_labels, true_labels = fit_with_user_labels(20, wrong_label_count)
    assert (adapter.predict(make_clusters(CLASS_SIZES, 5, seed=1)[0]) == true_labels.numpy()).mean() > 0.95
    assert adapter.after_.labels[list(user_labels)].tolist() == list(user_labels.values())
    assert adapter.verdict_ is None
    assert set(adapter.questions()) & set(user_labels) == set()


def test_held_out_comparison_uses_random_labels_before_training_on_them():
    adapter, _, _ = fit_with_user_labels(50)
    assert adapter.verdict_["answers"] >= 15
    assert 0 < adapter.verdict_["low"] < 100 * 250 / 297 < adapter.verdict_["high"]

    features, _, true_labels = make_clusters(CLASS_SIZES, 5)
    random_labels = {index: true_labels[index] for index in get_random_order(len(true_labels))[:30].tolist()}
    label_counts = []

    def count_labels(method):
        label_counts.extend([int((method.hints.answers >= 0).sum())] * (method.epoch == 0))
        return {}

    adapter = Adapter().fit(make_swapped_head(), features, labels=random_labels, monitor=count_labels)
    assert (label_counts, adapter.verdict_["answers"]) == ([15, 15, 30], 30)
    assert adapter.verdict_["before"] < 50 < adapter.verdict_["after"]
    assert (adapter.after_.labels == true_labels).float().mean() > 0.9


@pytest.mark.parametrize("probabilities", [(0.3, 0.05), (0.02, 0.02), (0.0, 0.1)])
def test_confidence_interval_covers_true_gain(probabilities):
    gain_probability, loss_probability = probabilities
    draws = torch.rand(200, 300, generator=torch.Generator().manual_seed(0))
    gains, losses = draws < gain_probability, draws > 1 - loss_probability
    intervals = [
        compute_difference_interval(gain[:15], loss[:15], gain | loss, range(15))
        for gain, loss in zip(gains, losses, strict=True)
    ]
    expected = 100 * (gain_probability - loss_probability)
    assert np.mean([interval["low"] <= expected <= interval["high"] for interval in intervals]) >= 0.9


@pytest.mark.parametrize(
    ("labels", "expected_message"),
    [
        ({9: 0}, "sample index 9"),
        ({0: 3}, "3 classes"),
        ({0: -1}, "oda"),
        ({0: "cat"}, "index"),
        (np.ones(9), "map"),
    ],
)
def test_fit_rejects_invalid_labels(labels, expected_message):
    with pytest.raises(CowaError, match=expected_message):
        Adapter().fit(make_linear_head(3), make_clusters([3] * 3, 3)[0], labels=labels)


IMAGE_PATHS = [Path("new/a/1.png"), Path("new/b/1.png"), Path("new/b/2.png")]


def write_and_read_label_tables(tmp_path, *tables, open_set=False):
    files = [tmp_path / f"{index}.csv" for index in range(len(tables))]
    for file, table_text in zip(files, tables, strict=True):
        file.write_text("path,label\n" + table_text)
    return read_user_labels(files, IMAGE_PATHS, CLASSES, open_set)


def test_label_table_accepts_path_and_class_name_variants(tmp_path):
    table_text = f"{IMAGE_PATHS[0].resolve()},Bee\nb\\1.png,unknown\n2,dog\nunlabeled.png,\n"
    assert write_and_read_label_tables(tmp_path, table_text, open_set=True) == {0: 1, 1: -1, 2: 3}
    assert write_and_read_label_tables(tmp_path, "2.png,dog", "new/b/2.png,ant") == {2: 0}


@pytest.mark.parametrize(
    ("table_text", "expected_message"),
    [
        ("2.png,ant\na/1.png,dgo", r"0.csv:3: .*'dgo'"),
        ("old/b/2.png,ant", "0.csv:2: .* matches no target image"),
        ("1.png,ant", "0.csv:2: .* may be"),
        ("2.png,unknown", "0.csv:2: .*oda"),
        ("2.png,ant\nb/2.png,bee", "0.csv:3: .* another class"),
        ("2.png,", "contains no labels"),
    ],
)
def test_label_table_error_reports_invalid_row(tmp_path, table_text, expected_message):
    with pytest.raises(CowaError, match=expected_message):
        write_and_read_label_tables(tmp_path, table_text)


def test_filled_query_table_is_preserved_and_accepted_as_labels(run_adapt, dataset_root, tmp_path):
    run_adapt(dataset_root / "night")
    table_path = tmp_path / "out/questions.csv"
    first_query = read_csv(table_path)[0]
    wrong_label = next(name for name in CLASSES if name not in first_query["path"])
    filled_text = table_path.read_text().replace(
        f"{first_query['path']},,", f"{first_query['path']},{wrong_label},"
    )
    table_path.write_text(filled_text)
    assert run_adapt(dataset_root / "night")[0] == 0
    assert table_path.read_text() == filled_text
    assert "differs in its labels" in run_adapt(dataset_root / "night", "--labels", table_path)[2]
    assert (
        "takes no labels" in run_adapt(dataset_root / "night", "--labels", table_path, "--method", "shot")[2]
    )
    for _ in range(2):  # The second iteration restores the deleted file.
        assert (
            "from 23 held-out labels"
            in run_adapt(dataset_root / "night", "--labels", table_path, "--out", "labeled")[1]
        )
        labels = {row["path"]: row["label"] for row in read_csv(tmp_path / "labeled/predictions.csv")}
        assert labels[first_query["path"]] == wrong_label
        (tmp_path / "labeled/predictions.csv").unlink()


def test_run_marks_user_labels_and_excludes_labeled_images_from_score(
    run_cli, dataset_root, tmp_path, monkeypatch
):
    # Mislabel 8 target images, so that the accuracy depends on which images are scored.
    root = shutil.copytree(dataset_root, tmp_path / "data")
    for name, wrong_name in zip(CLASSES, reversed(CLASSES), strict=True):
        for index in range(2):
            (root / "night" / name / f"{index}.png").rename(
                root / "night" / wrong_name / f"{name}{index}.png"
            )
    labeled_indices = []
    original_fit = Adapter.fit

    def record_labeled_indices(adapter, *arguments, **options):
        labeled_indices.extend(options.get("labels") or ())
        return original_fit(adapter, *arguments, **options)

    monkeypatch.setattr(Adapter, "fit", record_labeled_indices)
    exit_code, stdout, _ = run_cli("run", *get_run_flags(root), "--method", "cowa+", "shot", "--answers", 5)
    assert exit_code == 0
    assert "cowa+ (l)" in stdout
    assert "shot (l)" not in stdout
    assert "(l): given" in stdout
    (result,) = (row for row in read_results(tmp_path / "runs") if "answers=5" in row["changed"])
    assert len(set(labeled_indices)) == 5
    outputs = np.load(tmp_path / "runs/runs" / result["run"] / "outputs.npz")
    is_correct = outputs["labels"] == outputs["truth"]
    expected_accuracy = 100 * np.delete(is_correct, labeled_indices).mean()
    assert abs(expected_accuracy - 100 * is_correct.mean()) > 1, "the exclusion must change the accuracy"
    assert float(result["accuracy"]) == pytest.approx(expected_accuracy, abs=0.01)


@pytest.mark.parametrize(("skipped_positions", "expected_count"), [((0, 5), 18), (range(0, 20, 2), 0)])
def test_holdout_tolerates_few_skipped_queries(skipped_positions, expected_count):
    order = get_random_order(1000)
    is_labeled = torch.zeros(1000, dtype=torch.bool)
    is_labeled[order[:20]] = True
    is_labeled[order[list(skipped_positions)]] = False
    is_labeled[order[300]] = True  # A representative query.
    assert len(select_holdout_indices(is_labeled)) == expected_count
