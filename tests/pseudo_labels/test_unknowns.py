"""Tests of unknown-class detection for open-set adaptation."""

import pytest
import torch
from sklearn.cluster import KMeans
from support import make_clusters, make_linear_head, predict_pseudo_labels

from cowa_plugin import Adapter
from cowa_plugin.scoring.two_means import fit_two_means
from cowa_plugin.scoring.unknowns import DETECTORS, EntropyDetector, PrototypeDetector
from cowa_plugin.seeding import use_seed


def fit_detector(detector_class, features, logits, labels):
    detector = detector_class()
    with use_seed("detector"):  # k-means draws its initial centroids.
        detector.fit(features, logits, labels >= logits.shape[1])
    return detector


def adapt_on_clusters(class_sizes, known_class_count, method="cowa+", setting="oda", **fit_options):
    features, _, true_labels = make_clusters(class_sizes, known_class_count)
    adapter = Adapter(method, setting, epochs=2).fit(
        make_linear_head(known_class_count), features, **fit_options
    )
    return adapter, true_labels.masked_fill(true_labels >= known_class_count, -1)


def test_two_means_matches_scikit_learn():
    values = torch.rand(200, generator=torch.Generator().manual_seed(0)) ** 3
    expected_centroids = (
        KMeans(2, n_init=20, tol=0, random_state=0).fit(values[:, None].numpy()).cluster_centers_
    )
    assert [float(mean) for mean in fit_two_means(values)] == pytest.approx(
        sorted(expected_centroids[:, 0]), abs=1e-5
    )


@pytest.mark.parametrize("method", ["cowa", "cowa+"])
@pytest.mark.parametrize(
    ("setting", "class_sizes"),
    [("oda", [40] * 9), ("oda", [80, 40, 20, 20, 10, 40, 40]), ("opda", [0, 0, 40, 40, 40, 40, 40])],
    ids=["open", "imbalanced", "open-partial"],
)
def test_adapter_detects_unknown_classes(method, setting, class_sizes):
    adapter, true_labels = adapt_on_clusters(class_sizes, 5, method, setting)
    assert (adapter.after_.labels == true_labels).float().mean() > 0.95


@pytest.mark.parametrize("class_sizes", [[40] * 5, [160, 10, 10, 10, 10]], ids=["balanced", "dominant"])
def test_default_method_detects_no_unknowns_when_all_classes_are_known(class_sizes):
    adapter, true_labels = adapt_on_clusters(class_sizes, 5)
    assert torch.equal(adapter.after_.labels, true_labels)
    assert (adapt_on_clusters(class_sizes, 5, "shot")[0].after_.labels == -1).any(), (
        "SHOT's entropy threshold must mark some samples as unknown"
    )


def test_expect_unknowns_raises_rejection_rate():
    features, logits, _ = make_clusters([40] * 7, 5, noise=0.35)
    rejected_counts = [
        (
            predict_pseudo_labels(features, logits, detects_unknowns=True, expect_unknowns=level).labels == -1
        ).sum()
        for level in (0, 0.5, 1)
    ]
    assert rejected_counts[0] < rejected_counts[1] < rejected_counts[2]


@pytest.mark.parametrize("copy_count", [2, 10])
def test_detector_accepts_new_samples_when_target_has_near_duplicates(copy_count):
    features, logits, labels = (
        values.repeat_interleave(copy_count, 0) for values in make_clusters([30] * 5, 5)
    )
    features += 0.002 * torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    detector = fit_detector(PrototypeDetector, features, logits, labels)
    assert detector(*make_clusters([40] * 5, 5, seed=1)[:2]).float().mean() < 0.08


def test_detector_stores_no_features_of_single_samples():
    features, logits, labels = make_clusters([40, 40, 40, 1, 20], 4)
    detector = fit_detector(PrototypeDetector, features, logits, labels)
    similarities = torch.nn.functional.normalize(features - detector.centre) @ detector.prototypes.T
    assert detector.is_unknown.any()
    assert similarities.max() < 0.98


def test_adapted_model_rejects_unknown_classes_absent_from_target():
    model = adapt_on_clusters([40] * 5, 5)[0].model_
    features, _, true_labels = make_clusters([40] * 8, 5, seed=1)
    is_rejected = model.decide(*model.outputs(features)) == -1
    assert is_rejected[true_labels >= 5].float().mean() > 0.95
    assert is_rejected[true_labels < 5].float().mean() < 0.08


def test_adapter_uses_open_set_when_model_has_detector():
    features, _, true_labels = make_clusters([40] * 7, 5, seed=1)
    adapter = Adapter(epochs=2).fit(
        adapt_on_clusters([0, 40, 40, 40, 40, 40], 5, setting="opda")[0].model_, features
    )
    assert (adapter.after_.labels == true_labels.masked_fill(true_labels >= 5, -1)).float().mean() > 0.95


@pytest.mark.parametrize("setting", ["oda", "uda"])
def test_unfamiliar_groups_match_unknown_classes(setting):
    groups = adapt_on_clusters([40] * 5 + [50, 30], 5, setting=setting)[0].unfamiliar_groups()
    assert [sorted(indices) for indices in groups[:2]] == [list(range(200, 250)), list(range(250, 280))]


def test_user_labels_reveal_confidently_misclassified_unknowns():
    features, _, true_labels = make_clusters([40] * 6, 5)
    head = make_linear_head(5)
    head.weight.data[0, 5] = 5  # The head gives the unknown class the same logits as class 0.
    assert (
        Adapter(setting="oda", epochs=2).fit(head, features).after_.labels[200:] >= 0
    ).float().mean() > 0.8
    true_labels[true_labels == 5] = -1
    user_labels = {index: true_labels[index] for index in range(0, 240, 12)}
    labels = Adapter(setting="oda", epochs=2).fit(head, features, labels=user_labels).after_.labels
    assert (labels == true_labels).float().mean() > 0.95


@pytest.mark.parametrize("detector_class", [EntropyDetector, PrototypeDetector])
@pytest.mark.parametrize("unknown_sizes", [[40] * 4, [20]])
def test_detector_generalizes_to_new_samples(detector_class, unknown_sizes):
    class_sizes = [40] * 5 + unknown_sizes
    detector = fit_detector(detector_class, *make_clusters(class_sizes, 5))
    features, logits, labels = make_clusters(class_sizes, 5, seed=1)
    assert (detector(features, logits) == (labels >= 5)).float().mean() > 0.94


@pytest.mark.parametrize("detector_class", DETECTORS.values())
def test_restored_detector_gives_same_results_per_sample_and_batched(detector_class):
    features, logits, labels = make_clusters([20] * 7, 4, noise=0.2)
    detector = fit_detector(detector_class, features, logits, labels)
    restored = detector_class()
    restored.load_state_dict(detector.state_dict())
    per_sample_results = [
        restored(sample_features[None], sample_logits[None]).item()
        for sample_features, sample_logits in zip(features, logits, strict=True)
    ]
    assert per_sample_results == detector(features, logits).tolist()


@pytest.mark.parametrize("method", ["cowa", "cowa+", "shot"])
@pytest.mark.parametrize("sample_count", [1, 6, 30])
def test_adapter_detects_no_unknowns_when_samples_are_identical(method, sample_count):
    adapter = Adapter(method, "oda", epochs=1).fit(make_linear_head(3), torch.ones(sample_count, 32))
    assert (adapter.after_.labels >= 0).all()
