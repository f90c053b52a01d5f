"""Tests for `adapt`, `predict` and `export` with a linear head and a file of embeddings."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from support import CLASSES, make_clusters, read_csv
from torch import nn

FEATURES, _, LABELS = (tensor.numpy() for tensor in make_clusters((40, 40, 40), 3))


@pytest.fixture
def head_flags(run_cli):
    """Save a linear head that is biased toward class 0, and return the flags that load it."""
    torch.save({"weight": 5 * torch.eye(32)[:3], "bias": torch.tensor([4.5, 0, 0])}, "head.pth")
    Path("names.txt").write_text("\n".join(CLASSES[:3]))
    return ["--model", "head.pth", "--class-names", "names.txt"]


def read_label_indices(path):
    return np.array([CLASSES.index(row["label"]) for row in read_csv(Path(path))])


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_linear_head_is_adapted_and_exported(run_cli, head_flags, preset):
    np.save("features.npy", FEATURES.astype(np.float16))
    flags = ["--images", "features.npy", "--device", "cpu"]
    run_cli("predict", *head_flags, *flags, "--out", "before.csv")
    for _ in range(2):
        assert (
            run_cli("adapt", *head_flags, *flags, "--method", "cowa", "--preset", preset, "--out", "out")[0]
            == 0
        )
    run_cli("predict", "--model", "out", *flags, "--out", "after.csv")
    assert (
        (read_label_indices("after.csv") == LABELS).mean()
        > 0.97
        > 0.9
        > (read_label_indices("before.csv") == LABELS).mean()
    )
    assert np.array_equal(read_label_indices("after.csv"), read_label_indices("out/predictions.csv"))
    assert run_cli("report", "out")[0] == 0
    assert run_cli("export", "--model", "out", "--out", "exported.pth")[0] == 0
    layer = nn.Linear(32, 3)
    layer.load_state_dict(torch.load("exported.pth"))
    assert np.array_equal(
        layer(torch.tensor(FEATURES).half().float()).argmax(1), read_label_indices("after.csv")
    )


@pytest.mark.parametrize("sample_count", [80, 120], ids=["two classes", "three classes"])
def test_predict_matches_sklearn_head_and_keeps_sample_paths(run_cli, sample_count):
    features = FEATURES[:sample_count]
    class_names = np.array(CLASSES)[LABELS[:sample_count]]
    estimator = LogisticRegression().fit(features, class_names)
    np.savez("head.npz", coef=estimator.coef_, intercept=estimator.intercept_, classes=estimator.classes_)
    paths = [f"shop/{row:03}.jpg" for row in range(sample_count)]
    np.savez("new.npz", features=features, paths=paths, labels=LABELS[:sample_count])
    flags = ["--model", "head.npz", "--images", "new.npz"]
    run_cli("predict", *flags, "--out", "labels.csv")
    rows = read_csv(Path("labels.csv"))
    assert [(row["path"], row["label"]) for row in rows] == list(
        zip(paths, estimator.predict(features), strict=True)
    )
    assert [float(row["confidence"]) for row in rows] == pytest.approx(
        estimator.predict_proba(features).max(1), abs=1e-4
    )
    assert "100.0" in run_cli("adapt", *flags, "--epochs", 1, "--out", "out")[1]


@pytest.mark.parametrize(
    ("arrays", "expected_message"),
    [
        (
            {"features": FEATURES[:, :9]},
            "embeddings of dimension 32, but new.npz contains embeddings of dimension 9",
        ),
        ({"features": FEATURES[0]}, "N x D floats"),
        ({"features": FEATURES * np.nan}, "row 0 has values that are NaN"),
        ({"a": FEATURES, "b": FEATURES}, "expected one array named 'features', got a, b"),
        ({"features": FEATURES, "labels": LABELS[:5]}, "'labels' must have shape (120,), got (5,)"),
        ({"features": FEATURES, "paths": ["a"] * 120}, "'paths' must be unique"),
        ({"features": np.array([print], object)}, "allow_pickle"),
    ],
)
def test_predict_reports_invalid_embedding_file(run_cli, head_flags, arrays, expected_message):
    np.savez("new.npz", **arrays)
    assert (
        expected_message in run_cli("predict", *head_flags, "--images", "new.npz", "--out", "labels.csv")[2]
    )


def test_predict_rejects_input_type_that_model_does_not_take(
    run_cli, head_flags, model_directory, dataset_root
):
    np.save("features.npy", FEATURES)
    assert (
        "contains images"
        in run_cli("predict", *head_flags, "--images", dataset_root / "night", "--out", "a.csv")[2]
    )
    assert (
        "expects images"
        in run_cli("predict", "--model", model_directory, "--images", "features.npy", "--out", "a.csv")[2]
    )
