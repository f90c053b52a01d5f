"""Tests of the default method, cowa+, on targets with arbitrary class distributions."""

import pytest
import torch
from support import (
    compute_accuracy,
    flatten_domain,
    has_equal_weights,
    make_batch_norm_model,
    make_clusters,
    make_linear_head,
    read_csv,
    write_domain,
)
from torch import nn

from cowa_plugin import Adapter, CowaError
from cowa_plugin.methods import cowa_plus
from cowa_plugin.models.calibration import Calibration
from cowa_plugin.scoring.shift import DomainStatistics


def compute_prediction_accuracy(prediction, true_labels):
    return (prediction.labels == true_labels).float().mean().item()


@pytest.mark.parametrize(
    "make_model", [make_batch_norm_model, make_linear_head], ids=["batch norm", "head only"]
)
@pytest.mark.parametrize(
    "class_sizes", [[50] * 6, [10, 20, 40, 60, 80, 120], [8, 200, 8, 8, 8, 8], [0, 80, 80, 0, 0, 0]], ids=str
)
def test_cowa_plus_corrects_shift_for_any_class_distribution(make_model, class_sizes):
    (features, _, true_labels), (test_features, _, _) = (
        make_clusters(class_sizes, 6, seed=seed) for seed in (0, 1)
    )
    adapter = Adapter().fit(make_model(6, 4.3), features)
    assert (
        compute_prediction_accuracy(adapter.after_, true_labels)
        > 0.95
        > 0.9
        > compute_prediction_accuracy(adapter.before_, true_labels)
    )
    assert compute_prediction_accuracy(adapter.outputs(test_features), true_labels) > 0.95


@pytest.mark.parametrize("make_model", [make_batch_norm_model, make_linear_head])
@pytest.mark.parametrize("labels", [{}, {0: 0, 599: 5}])
def test_epoch_of_large_target_trains_on_subset_with_user_labels(monkeypatch, make_model, labels):
    monkeypatch.setattr(cowa_plus, "get_sufficient_sample_count", lambda class_count: 200)
    monkeypatch.setattr(cowa_plus, "BATCH_SCALING_SAMPLE_COUNT", 100)
    features, _, true_labels = make_clusters([100] * 6, 6)
    subsets = []

    def record_subset(method):
        subsets.append(set(torch.cat(method.sample_batches()).tolist()))
        return {}

    adapter = Adapter().fit(make_model(6, 4.3), features, labels=labels, monitor=record_subset)
    assert {len(subset) for subset in subsets} == {200 + len(labels)}
    assert set.intersection(*subsets) == set(labels)
    assert compute_prediction_accuracy(adapter.after_, true_labels) > 0.95


def test_cowa_plus_avoids_negative_transfer_when_one_class_dominates():
    features, _, true_labels = make_clusters([46, *[1] * 9], 10)
    assert (
        compute_prediction_accuracy(Adapter().fit(make_batch_norm_model(10, 0), features).after_, true_labels)
        == 1
    )
    assert (
        compute_prediction_accuracy(
            Adapter("cowa").fit(make_batch_norm_model(10, 0), features).after_, true_labels
        )
        < 0.95
    )


def test_cowa_plus_preserves_weights_when_target_is_unshifted():
    model = make_batch_norm_model(6)
    features = make_clusters([10, 20, 40, 60, 80, 120], 6)[0]
    source_features, _, source_labels = make_clusters([50] * 6, 6, seed=1)
    model.calibration = Calibration(
        statistics=DomainStatistics.from_features(source_features, source_labels, 6)
    )
    adapter = Adapter().fit(model, features)
    assert has_equal_weights(adapter.model_, model)
    assert "No domain shift" in adapter.notes_[0]


def test_cowa_plus_preserves_accuracy_when_most_classes_are_absent():
    features, _, true_labels = make_clusters([40, 40, 40], 32, noise=0.25)
    adapter = Adapter().fit(make_linear_head(32), features)
    assert compute_prediction_accuracy(adapter.after_, true_labels) >= compute_prediction_accuracy(
        adapter.before_, true_labels
    )


@pytest.mark.parametrize("sample_count", [1, 2, 10])
@pytest.mark.parametrize("setting", ["uda", "pda", "oda"])
def test_cowa_plus_skips_training_with_message_when_samples_are_too_few(sample_count, setting):
    features = make_clusters([5] * 4, 4)[0][::2][:sample_count]
    model = make_batch_norm_model(4)
    adapter = Adapter(setting=setting).fit(model, features)
    assert all(map(torch.equal, adapter.model_.parameters(), model.parameters(), strict=True))
    assert adapter.model_.kept.all()
    assert "too few" in adapter.notes_[0]
    assert torch.equal(adapter.after_.labels, adapter.before_.labels)


@pytest.mark.parametrize("class_prior", [None, "even"])
def test_cowa_plus_matches_cowa_when_target_is_balanced(class_prior):
    features = make_clusters([50] * 6, 6)[0]
    adapter = Adapter(class_shares=class_prior, epochs=3).fit(make_batch_norm_model(6, 3), features)
    assert has_equal_weights(
        adapter.model_, Adapter("cowa", epochs=3).fit(make_batch_norm_model(6, 3), features).model_
    )


def test_class_prior_corrects_shift_that_resembles_dominant_class():
    features, _, true_labels = make_clusters([30, 90], 2)
    without_prior, with_prior = (
        Adapter(class_shares=class_prior).fit(make_linear_head(2, 7), features)
        for class_prior in (None, [1, 3])
    )
    assert (
        compute_prediction_accuracy(with_prior.after_, true_labels)
        > 0.95
        > 0.5
        > compute_prediction_accuracy(with_prior.before_, true_labels)
    )
    assert "one class" in without_prior.notes_[0]


@pytest.mark.parametrize("class_prior", ["uneven", [1, 2], [0, 0, 0], [1, -1, 1], [1, float("nan"), 1]])
def test_adapter_rejects_invalid_class_prior(class_prior):
    with pytest.raises(CowaError, match="class_shares"):
        Adapter(class_shares=class_prior).fit(make_linear_head(3), make_clusters([9] * 3, 3)[0])


@pytest.mark.parametrize("method", ["cowa", "cowa+"])
def test_partial_set_retains_rare_class_and_refit_restores_dropped_classes(method):
    features, _, true_labels = make_clusters([190, 10], 5)
    adapter = Adapter(method, "pda").fit(make_batch_norm_model(5, 0), features)
    assert adapter.model_.kept.tolist() == [True] * 2 + [False] * 3
    assert compute_prediction_accuracy(adapter.after_, true_labels) == 1
    features, _, true_labels = make_clusters([50] * 5, 5, seed=1)
    assert compute_prediction_accuracy(Adapter().fit(adapter.model_, features).after_, true_labels) > 0.95


@pytest.mark.parametrize("preset", ["frozen", "paper"])
def test_cowa_plus_resumes_to_identical_weights(tmp_path, preset):
    network = nn.Sequential(make_batch_norm_model(6).bottleneck[0], nn.LeakyReLU(), make_linear_head(6, 4.3))
    features = make_clusters([10, 20, 40, 60, 80, 120], 6)[0]
    adapter = Adapter(preset=preset, epochs=4)

    def raise_interrupt(method):
        if method.epoch == 2:
            raise KeyboardInterrupt
        return {}

    uninterrupted_model = adapter.fit(network, features).model_
    assert adapter.history_[0]["mixup"] > 0
    assert not torch.equal(adapter.export()[2].weight, network[2].weight)
    with pytest.raises(KeyboardInterrupt):
        adapter.fit(network, features, checkpoint=tmp_path / "checkpoint", monitor=raise_interrupt)
    assert has_equal_weights(
        uninterrupted_model, adapter.fit(network, features, checkpoint=tmp_path / "checkpoint").model_
    )


def test_adapt_command_preserves_accuracy_when_one_class_dominates(run_cli, model_directory, tmp_path):
    write_domain(tmp_path / "week", ["cat"], count=46)
    write_domain(tmp_path / "week", ["ant", "bee", "dog"])
    true_labels = flatten_domain(tmp_path / "week", tmp_path / "flat")
    exit_code, stdout, _ = run_cli("adapt", "--model", model_directory, "--images", "flat", "--out", "out")
    assert exit_code == 0
    assert "cowa+" in stdout
    assert compute_accuracy(tmp_path / "out/predictions.csv", true_labels) == 100
    assert {row["original_label"] for row in read_csv(tmp_path / "out/predictions.csv")} == set(
        true_labels.values()
    )
