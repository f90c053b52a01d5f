"""`evaluate`, the gate, calibration and JSON results, through the commands, on synthetic embeddings."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import CLASSES, read_csv

import cowa_plugin
from cowa_plugin import CowaError

MEANS = np.random.default_rng(0).normal(size=(4, 32)).astype("float32") * 0.5
HEAD = ("--model", "head.npz")


def sample_embeddings(seed, offset=0.0, count=200, prior=None):
    generator = np.random.default_rng(seed)
    labels = generator.choice(4, count, p=prior)
    noise = generator.normal(size=(count, 32))
    return (MEANS[labels] + noise + offset * (MEANS[0] + 0.3)).astype("float32"), labels


def write_target(name, seed, offset=0.0, has_labels=False, **options):
    """Write `name`.npz, whose paths are row indices, and return the true labels."""
    features, labels = sample_embeddings(seed, offset, **options)
    arrays = {"labels": labels} if has_labels else {}
    np.savez(name, features=features, paths=list(map(str, range(len(labels)))), **arrays)
    return labels


def write_labels(labels, indices):
    Path("labels.csv").write_text("path,label\n" + "".join(f"{i},{CLASSES[labels[i]]}\n" for i in indices))


def create_head():
    head = torch.nn.Linear(32, 4)
    head.load_state_dict({"weight": torch.tensor(MEANS), "bias": torch.tensor(-(MEANS**2).sum(1) / 2)})
    return head


@pytest.fixture
def run_json(run_cli):
    """Write head.npz, and return a function that runs a command and returns its JSON result."""
    np.savez("head.npz", coef=MEANS, intercept=-(MEANS**2).sum(1) / 2, classes=CLASSES)

    def run_command(*arguments):
        exit_code, stdout, _ = run_cli(*arguments, "--json", "-")
        result = json.loads(stdout)
        assert result["exit_status"] == exit_code
        return result

    return run_command


def test_evaluate_interval_contains_accuracy_and_sets_gate(run_json):
    labels = write_target("new", 1, 1.0)
    write_labels(labels, range(60))
    predicted_labels = create_head()(torch.tensor(sample_embeddings(1, 1.0)[0])).argmax(1).numpy()
    arguments = "evaluate", *HEAD, "--images", "new.npz", "--labels", "labels.csv", "--min-accuracy"
    result = run_json(*arguments, 30)
    accuracy = result["accuracy"]
    assert accuracy["low"] < 100 * (predicted_labels == labels).mean() < accuracy["high"]
    assert (accuracy["label_count"], accuracy["method"], result["exit_status"]) == (60, "labels", 0)
    recall = result["classes"][1]["recall"]
    assert recall["estimate"] == pytest.approx(100 * (predicted_labels[:60][labels[:60] == 1] == 1).mean())
    assert result["coverage"][0]["coverage"] > result["coverage"][-1]["coverage"]
    assert run_json(*arguments, accuracy["low"] + 0.1)["exit_status"] == 3
    assert "percentage" in run_json(*arguments, 0.9)["errors"][0]


def test_gate_fails_without_random_labels(run_json):
    labels = write_target("new", 1)
    arguments = "evaluate", *HEAD, "--images", "new.npz", "--min-accuracy", 10
    result = run_json(*arguments)
    assert (result["accuracy"]["method"], result["exit_status"]) == ("label-free", 3)
    write_labels(labels, np.flatnonzero(labels == 0))
    result = run_json(*arguments, "--labels", "labels.csv")
    assert (result["accuracy"]["method"], result["exit_status"]) == ("nonrandom-labels", 3)


def test_active_queries_are_not_scored():
    features, labels = sample_embeddings(1, 1.0, 400)
    adapter = cowa_plugin.Adapter().fit(create_head(), features)
    queries = adapter.questions(60)
    for count, expected_counts in ((20, [0]), (60, range(20, 26))):
        user_labels = {index: labels[index] for index in queries[:count]}
        result = cowa_plugin.evaluate(adapter.model_, features, user_labels)
        assert result["accuracy"]["label_count"] in expected_counts


def test_random_user_labels_produce_verdict_and_are_not_scored_again(run_json):
    labels = write_target("new", 1, 1.5)
    write_labels(labels, range(60))
    images = "--images", "new.npz", "--labels", "labels.csv"
    result = run_json("adapt", *HEAD, *images, "--out", "out", "--require-improvement")
    assert (result["accuracy"]["label_count"], result["baseline"]["verdict"]) == (60, "better")
    assert result["exit_status"] == 0
    write_labels(labels, range(130))
    result = run_json(
        "evaluate", "--model", "out", *images, "--baseline", "head.npz", "--require-improvement"
    )
    assert (result["trained_count"], result["accuracy"]["label_count"], result["exit_status"]) == (60, 70, 0)
    result = run_json("evaluate", *HEAD, *images, "--baseline", "out", "--require-improvement")
    assert (result["baseline"]["verdict"], result["trained_count"], result["exit_status"]) == ("worse", 60, 3)


def test_adapt_rejects_model_that_labels_show_to_be_worse(run_json):
    write_target("new", 1, has_labels=True)
    Path("prior.txt").write_text("ant 85\nbee 5\ncat 5\ndog 5\n")
    for _ in range(2):  # The second run reuses the job.
        result = run_json(
            "adapt", *HEAD, "--images", "new.npz", "--class-shares", "prior.txt", "--out", "out"
        )
        assert (result["exit_status"], result["model"]) == (3, None)
    assert not Path("out/model").exists()
    assert (
        "worse" in run_json("predict", "--model", "out", "--images", "new.npz", "--out", "a.csv")["errors"][0]
    )


@pytest.mark.parametrize(
    ("offset", "prior", "expected"),
    [(0, None, "none"), (0, [0.85, 0.05, 0.05, 0.05], "label"), (1, None, "covariate")],
)
def test_evaluate_distinguishes_shifts(offset, prior, expected):
    source, target = sample_embeddings(1, count=400)[0], sample_embeddings(2, offset, prior=prior)[0]
    assert cowa_plugin.evaluate(create_head(), target, source=source)["shift"]["kind"] == expected


def test_confidence_is_calibrated_stable_and_exported():
    features, labels = sample_embeddings(99, 0.7, 1000)
    model, coverages = create_head(), []
    for week in range(4):
        adapter = cowa_plugin.Adapter().fit(model, sample_embeddings(week, 0.7)[0])
        prediction, model = adapter.outputs(features), adapter.model_
        coverages.append((prediction.confidence >= 0.8).float().mean())
        assert abs(prediction.confidence.mean() - (prediction.labels.numpy() == labels).mean()) < 0.12
        if week == 0:
            assert model.calibration.temperature != 1
            exported_logits = adapter.export()(torch.tensor(features))
            torch.testing.assert_close(exported_logits, prediction.logits, atol=1e-3, rtol=1e-3)
    assert max(coverages) == min(coverages)
    assert cowa_plugin.Adapter().fit(model, sample_embeddings(9, 2.0)[0]).history_  # A new shift trains it.


def test_predict_abstains_and_writes_probabilities(run_json):
    labels = write_target("new", 1, has_labels=True)
    flags = "--out", "a.csv", "--min-confidence", 0.9, "--probabilities"
    result = run_json("predict", *HEAD, "--images", "new.npz", *flags)
    rows = read_csv(Path("a.csv"))
    for row in rows:
        assert max(row[f"probability_{name}"] for name in CLASSES) == row["confidence"]
        assert bool(row["label"]) == (float(row["confidence"]) >= 0.9)
    is_correct = [row["label"] == CLASSES[labels[int(row["path"])]] for row in rows if row["label"]]
    assert result["abstained_count"] == 200 - len(is_correct) > 0
    assert result["covered_accuracy"]["estimate"] == pytest.approx(100 * np.mean(is_correct))
    assert result["accuracy"]["label_count"] == 200


def test_earlier_embeddings_train_but_are_not_predicted(run_json):
    features, labels = sample_embeddings(1, count=40)
    np.savez("old", features=features, labels=(labels + 1) % 4)  # Only these labels show the permutation.
    labels = write_target("new", 2)
    result = run_json("adapt", *HEAD, "--images", "new.npz", "--labels", "old.npz", "--out", "out")
    rows = read_csv(Path(result["predictions"]))
    assert (len(rows), result["accuracy"]["label_count"]) == (200, 0)
    assert np.mean([row["label"] == CLASSES[(labels[int(row["path"])] + 1) % 4] for row in rows]) > 0.7


def test_earlier_images_with_same_names_do_not_label_target(run_json, model_directory, dataset_root):
    Path("last-week").symlink_to(dataset_root / "day" / "ant")
    Path("labels.csv").write_text("path,label\nlast-week/0.png,dog\n")
    flags = "--images", dataset_root / "night", "--labels", "labels.csv", "--epochs", 1, "--out", "out"
    result = run_json("adapt", "--model", model_directory, *flags)
    assert (result["image_count"], result["trained_count"], result["accuracy"]["label_count"]) == (24, 0, 24)
    assert json.loads(Path("out/adaptation.json").read_text())["answers"] == 1


def test_trained_model_does_not_score_its_source(run_json, model_directory, dataset_root):
    result = run_json("evaluate", "--model", model_directory, "--images", dataset_root / "day")
    assert (result["trained_count"], result["accuracy"]["label_count"]) == (40, 0)
    assert result["shift"]["kind"] == "none"


def test_json_file_records_error_and_overwrites_only_results(run_cli, run_json):
    arguments = "adapt", *HEAD, "--images", "new.npz", "--out", "out", "--epochs", 1, "--quiet", "--json"
    assert run_cli(*arguments, "out/result.json")[0] == 1
    assert json.loads(Path("out/result.json").read_text())["errors"]
    write_target("new", 1)
    assert run_cli(*arguments, "out/result.json") == (0, "", "")
    assert json.loads(Path("out/result.json").read_text())["exit_status"] == 0
    assert run_cli(*arguments, "out/adaptation.json")[0] == 1
    for command, key in (("cache", "categories"), ("list presets", "presets"), ("report out", "out")):
        assert run_json(*command.split())[key]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [0, 1]}, "20 items"),
        ({"require_improvement": True}, "requires `baseline`"),
        ({"baseline": torch.nn.Linear(32, 3)}, "must have 4 classes"),
        ({"source": np.zeros((2, 32), "float32")}, "16 or more"),
    ],
)
def test_evaluate_rejects_invalid_arguments(options, message):
    with pytest.raises(CowaError, match=message):
        cowa_plugin.evaluate(create_head(), sample_embeddings(1, count=20)[0], **options)
