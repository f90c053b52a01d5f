"""Tests of JMDS, the other confidence scores, centroid labels and nearest-neighbor search."""

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax
from scipy.stats import multivariate_normal
from second_device import DEVICE, SimulatedDeviceMode
from support import make_clusters

from cowa_plugin import CowaError, jmds
from cowa_plugin.scoring import mixture, neighbors
from cowa_plugin.scoring.centroids import predict_centroid_labels
from cowa_plugin.scoring.confidence import SCORES
from cowa_plugin.scoring.metrics import compute_risk_curve


@pytest.mark.parametrize("task", ["amazon_to_webcam", "webcam_to_amazon"])
def test_labels_and_scores_match_reference_implementation(real_data_root, task):
    reference = np.load(real_data_root / "reference" / f"{task}.npz")
    features, logits = (torch.from_numpy(reference[name]).float() for name in ("features", "logits"))
    labels, scores = jmds(features, logits)
    assert (labels.numpy() == reference["gmm_labels"]).mean() >= 0.995
    assert np.abs(scores.numpy() - reference["jmds"]).max() < 1e-3
    assert (predict_centroid_labels(features, logits).numpy() == reference["shot_labels"]).mean() >= 0.995


def compute_reference_jmds(features, logits):
    normalized = features / np.linalg.norm(features, axis=1, keepdims=True)
    responsibilities = probabilities = softmax(logits, axis=1)
    for is_first_iteration in (True, False):
        log_joint = []
        for class_weights in responsibilities.T:
            mean = class_weights @ normalized / class_weights.sum()
            sample_weights = (
                np.full(len(normalized), 1 / len(normalized))
                if is_first_iteration
                else class_weights / class_weights.sum()
            )
            covariance = (sample_weights[:, None] * (normalized - mean)).T @ (
                normalized - mean
            ) + 1e-6 * np.eye(normalized.shape[1])
            log_joint.append(
                np.log(class_weights.sum()) + multivariate_normal(mean, covariance).logpdf(normalized)
            )
        log_posterior = log_softmax(np.array(log_joint).T, axis=1)
        responsibilities = np.exp(log_posterior)
    labels = log_posterior.argmax(1)
    sorted_log_posterior = np.sort(log_posterior, axis=1)
    margin = sorted_log_posterior[:, -1] - sorted_log_posterior[:, -2]
    return labels, margin / margin.max() * probabilities[np.arange(len(normalized)), labels]


@pytest.mark.parametrize("class_sizes", [(60, 50, 40), (5, 4, 3), (80, 2, 30, 9)])
def test_jmds_matches_formula(class_sizes):
    features, logits, _ = make_clusters(class_sizes, len(class_sizes), noise=0.4)
    expected_labels, expected_scores = compute_reference_jmds(
        features.double().numpy(), logits.double().numpy()
    )
    labels, scores = jmds(features.numpy(), logits.numpy())
    assert labels.tolist() == expected_labels.tolist()
    assert scores.numpy() == pytest.approx(expected_scores, abs=1e-4)


@pytest.mark.parametrize("block_size", [500, 3000, 10_000])
def test_jmds_matches_formula_with_partial_blocks_and_bands(monkeypatch, block_size):
    monkeypatch.setattr(mixture, "CPU_BLOCK_SIZE", block_size)
    monkeypatch.setattr(mixture, "COVARIANCE_BAND_WIDTH", 12)
    monkeypatch.setattr(mixture, "WHITENING_BAND_WIDTH", 5)
    test_jmds_matches_formula((80, 2, 30, 9, 20))


def test_mixture_synchronization_count_is_independent_of_class_count(monkeypatch):
    monkeypatch.setattr(mixture, "GPU_BLOCK_SIZE", 5000)
    sync_counts = []
    for class_count in (2, 9):
        features, logits, _ = make_clusters([8] * class_count, class_count, noise=0.4)
        with SimulatedDeviceMode() as mode:
            log_posterior = mixture.compute_log_posterior(features.to(DEVICE), logits.to(DEVICE)).cpu()
        expected = mixture.compute_log_posterior(features, logits)
        torch.testing.assert_close(log_posterior, expected, rtol=1e-3, atol=1e-3)
        sync_counts.append(len(mode.sync_operations))
    assert sync_counts[0] == sync_counts[1]


def make_edge_cases():
    features, logits, _ = make_clusters((6, 6, 6), 3)
    return {
        "fewer samples than dimensions": (features[::4], logits[::4]),
        "a class with no samples": (features, torch.cat([logits, torch.full((18, 1), -1e4)], dim=1)),
        "duplicates": (features.repeat(3, 1), logits.repeat(3, 1)),
        "only duplicates": (features[:1].repeat(9, 1), logits[:1].repeat(9, 1)),
        "a single class": (features, logits[:, :1]),
        "a single sample": (features[:1], logits[:1]),
        "all zeros": (torch.zeros(5, 4), torch.zeros(5, 3)),
        "saturated logits": (features, 1e3 * logits),
    }


@pytest.mark.parametrize("score_name", SCORES)
@pytest.mark.parametrize("edge_case", make_edge_cases())
def test_scores_are_finite_on_edge_cases(score_name, edge_case):
    features, logits = make_edge_cases()[edge_case]
    labels, scores = SCORES[score_name](features, logits)
    assert labels.shape == scores.shape == (len(features),)
    assert ((labels >= 0) & (labels < logits.shape[1])).all()
    assert ((scores >= -1e-6) & (scores <= 1 + 1e-6)).all()


@pytest.mark.parametrize(
    ("features", "logits", "expected_message"),
    [
        (torch.ones(3, 2), torch.ones(4, 2), "same number of rows, got 3 and 4"),
        (torch.ones(3), torch.ones(3, 2), "shape"),
        (torch.ones(0, 2), torch.ones(0, 2), "shape"),
        (torch.ones(3, 2), torch.full((3, 2), torch.nan), "logits must be finite"),
    ],
)
def test_jmds_raises_descriptive_error_when_input_is_invalid(features, logits, expected_message):
    with pytest.raises(CowaError, match=expected_message):
        jmds(features, logits)


def test_centroid_labels_use_only_classes_above_threshold():
    features, logits, labels = make_clusters((20, 20, 5), 3)
    assert predict_centroid_labels(features, logits).tolist() == labels.tolist()
    assert set(predict_centroid_labels(features, logits, threshold=5).tolist()) == {0, 1}
    assert predict_centroid_labels(features, logits, threshold=100).tolist() == labels.tolist()


def test_risk_curve_is_error_rate_in_confidence_order():
    is_error = torch.tensor([True, False, False, True])
    assert compute_risk_curve(is_error, torch.tensor([0.1, 0.9, 0.3, 0.5])).tolist() == pytest.approx(
        [0, 1 / 2, 1 / 3, 1 / 2]
    )
    assert compute_risk_curve(is_error, torch.ones(4)).tolist() == pytest.approx([0.5] * 4)


def test_blocked_neighbor_search_is_exact_and_excludes_query(monkeypatch):
    monkeypatch.setattr(neighbors, "BLOCK_ELEMENT_COUNT", 100)
    bank = torch.nn.functional.normalize(make_clusters((15, 15), 2, noise=1.0)[0], dim=1)
    assert torch.equal(
        neighbors.find_nearest_neighbors(bank, 3, torch.arange(30)),
        (bank @ bank.T).argsort(1, descending=True)[:, 1:4],
    )
    assert neighbors.find_nearest_neighbors(bank[:2], 3, torch.arange(2)).tolist() == [[1], [0]]
