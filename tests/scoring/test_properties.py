"""Property tests of the image list parser, scores and metrics, on seeded random inputs."""

import random

import pytest
import torch

from cowa_plugin import CowaError, jmds
from cowa_plugin.bench.metrics import compute_metrics
from cowa_plugin.data.parsers.image_lists import parse_image_list, read_standard_list
from cowa_plugin.scoring.confidence import SCORES
from cowa_plugin.scoring.metrics import compute_risk_curve

SEEDS = range(20)


@pytest.mark.parametrize("seed", SEEDS)
def test_image_list_round_trips_with_any_whitespace_and_line_ending(tmp_path, seed):
    rng = random.Random(seed)

    def generate_file_stem():
        return "a" + "".join(rng.choices("ab 7-_.é猫/\\(#,\u00a0\u2028", k=rng.randrange(12)))

    is_labeled = rng.random() < 0.7
    newline = rng.choice(["\n", "\r\n", "\r"])
    entries = [(f"{generate_file_stem()}.jpg", rng.randrange(999) if is_labeled else None) for _ in range(50)]
    text = rng.choice(["", "\ufeff"])
    for path, label in entries:
        whitespace = [rng.choice([" ", "\t", "   "]) * rng.randrange(min_count, 3) for min_count in (0, 1, 0)]
        text += (
            f"{whitespace[0]}{path}{whitespace[1]}{'' if label is None else label}{whitespace[2]}"
            + newline * rng.randint(1, 2)
        )
    (tmp_path / "list").write_bytes((text.rstrip() if rng.random() < 0.5 else text).encode())
    assert [(entry.path, entry.label) for entry in parse_image_list(tmp_path / "list")] == entries


@pytest.mark.parametrize("seed", SEEDS)
def test_image_list_returns_existing_paths_or_error_with_file_name(tmp_path, seed):
    rng = random.Random(seed)
    (tmp_path / "a").mkdir()
    (tmp_path / "a/x.png").touch()
    fragments = [
        b"a/x.png",
        b"a/x.png 0\n",
        b" ",
        b"\n",
        b"1",
        b"-",
        b"\0",
        b"\xff",
        b"/",
        b"\\",
        b'"',
        b"..",
        b"y" * 300,
    ]
    for _ in range(100):
        (tmp_path / "list").write_bytes(b"".join(rng.choices(fragments, k=rng.randrange(6))))
        try:
            assert all(
                path.is_file() for path, _ in read_standard_list(tmp_path / "list", tmp_path, ["a", "b"])
            )
        except CowaError as error:
            assert str(tmp_path / "list") in str(error)


def make_random_outputs(seed):
    rng = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    sample_count = rng.randint(30, 200)
    feature_dim = rng.randint(3, 40)
    class_count = rng.randint(2, 6)
    centroids = torch.randn(class_count, feature_dim, generator=generator)
    features = centroids[torch.arange(sample_count) % class_count] + torch.randn(
        sample_count, feature_dim, generator=generator
    )
    return features, features @ centroids.T / feature_dim**0.5, generator


@pytest.mark.parametrize("seed", SEEDS)
def test_scores_are_bounded_and_permutation_equivariant(seed):
    features, logits, generator = make_random_outputs(seed)
    permutation = torch.randperm(len(features), generator=generator)
    for score_function in SCORES.values():
        labels, scores = score_function(features, logits)
        permuted_labels, permuted_scores = score_function(features[permutation], logits[permutation])
        assert -1e-6 <= scores.min() <= scores.max() <= 1 + 1e-6
        assert torch.equal(labels[permutation], permuted_labels)
        assert torch.allclose(scores[permutation], permuted_scores, atol=1e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_jmds_is_invariant_to_scale_rotation_and_class_order(seed):
    features, logits, generator = make_random_outputs(seed)
    rotation = torch.linalg.qr(torch.randn(features.shape[1], features.shape[1], generator=generator)).Q
    permutation = torch.randperm(logits.shape[1], generator=generator)
    labels, scores = jmds(features, logits)
    transformed_labels, transformed_scores = jmds(7 * features @ rotation, logits[:, permutation] + 3)
    assert torch.equal(labels, permutation[transformed_labels])
    assert torch.allclose(scores, transformed_scores, atol=1e-3)
    assert (scores <= logits.softmax(1).amax(1) + 1e-6).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_metrics_match_scikit_learn(seed):
    from sklearn.metrics import recall_score

    true_labels, predicted_labels = torch.randint(
        -1, 4, (2, 99), generator=torch.Generator().manual_seed(seed)
    )
    metric_values = compute_metrics(predicted_labels, true_labels, True)
    recalls = 100 * recall_score(true_labels, predicted_labels, average=None)
    assert [metric_values["unknown"], metric_values["os_known"], metric_values["os"]] == pytest.approx(
        [recalls[0], recalls[1:].mean(), recalls.mean()]
    )
    assert (
        min(recalls[0], metric_values["os_known"]) - 1e-9
        <= metric_values["hos"]
        <= (recalls[0] + metric_values["os_known"]) / 2 + 1e-9
    )
    assert 100 * compute_risk_curve(predicted_labels != true_labels, predicted_labels.float())[
        -1
    ] == pytest.approx(100 - metric_values["accuracy"])
