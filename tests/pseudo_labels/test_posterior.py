"""Tests of the posterior network, its weights and its training script."""

import hashlib
import runpy
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from support import REPOSITORY, make_clusters, predict_pseudo_labels

from cowa_plugin import Adapter
from cowa_plugin.engine import allocator
from cowa_plugin.pseudo_labels import network_inputs, posterior
from cowa_plugin.pseudo_labels.network import PosteriorNetwork
from cowa_plugin.scoring import UNLABELED, kernels


def make_network_inputs(embeddings, logits):
    no_labels, no_prior = torch.zeros(1, 0, dtype=torch.long), torch.zeros(1, logits.shape[1])
    inputs = network_inputs.NetworkInputs(
        embeddings[None], logits[None], no_labels, no_prior, torch.eye(1, 3)
    )
    return network_inputs.build_context(inputs)


def test_weight_files_are_named_by_content_and_under_one_megabyte():
    paths = list(posterior.WEIGHTS_DIRECTORY.iterdir())
    assert sorted(path.stem for path in paths) == sorted(posterior.WEIGHT_NAMES)
    assert all(hashlib.sha256(path.read_bytes()).hexdigest().startswith(path.stem) for path in paths)
    assert sum(path.stat().st_size for path in paths) < 1e6


def test_network_is_equivariant_in_samples_and_classes():
    features, logits, _ = make_clusters([20, 10, 15, 15], 3, noise=0.3)
    samples, classes = torch.arange(60).flip(0), [2, 0, 1]
    network = posterior.load_networks(torch.device("cpu"))[0]
    expected = network(*make_network_inputs(features, logits)).decision_scores[0]
    actual = network(*make_network_inputs(features[samples], logits[samples][:, classes])).decision_scores[0]
    torch.testing.assert_close(actual, expected[samples][:, [*classes, 3]], atol=1e-2, rtol=0)


def test_first_operator_is_leave_one_out_kernel_ridge_regression():
    embeddings, targets = torch.randn(2, 30, 4, generator=torch.Generator().manual_seed(0))
    gamma = kernels.RBF_GAMMA / (2 * embeddings.var(0, correction=0).sum().item())
    regression = KernelRidge(network_inputs.RIDGE, kernel="rbf", gamma=gamma)
    expected = [
        regression.fit(np.delete(embeddings.numpy(), index, 0), np.delete(targets.numpy(), index, 0)).predict(
            embeddings[index, None]
        )[0]
        for index in range(30)
    ]
    operators = make_network_inputs(embeddings, targets)[0].graph.operators
    assert (operators[0, :30] @ targets).numpy() == pytest.approx(np.array(expected), abs=2e-3)


@pytest.mark.parametrize("detects_unknowns", [False, True])
def test_posterior_is_normalized_and_respects_user_labels(detects_unknowns):
    features, logits, _ = make_clusters([30] * 5, 4, noise=0.3)
    user_labels = torch.full((150,), UNLABELED)
    user_labels[7] = 2
    result = predict_pseudo_labels(features, logits, user_labels, detects_unknowns=detects_unknowns)
    assert result.posterior.sum(1) == pytest.approx(torch.ones(150), abs=1e-4)
    assert result.posterior[7].tolist() == [0, 0, 1, 0, 0]
    assert result.posterior[:, -1].any() == detects_unknowns


def test_posterior_matches_class_prior():
    features, logits, _ = make_clusters([40, 40, 80], 3, noise=0.6)
    class_prior = torch.tensor([0.2, 0.2, 0.6])
    result = predict_pseudo_labels(features, logits, class_prior=class_prior)
    assert result.posterior[:, :-1].mean(0) == pytest.approx(class_prior, abs=5e-3)


@pytest.mark.parametrize(("class_count", "sample_count"), [(2, 1500), (200, 1600)])
def test_chunked_posterior_improves_source_labels(monkeypatch, class_count, sample_count):
    monkeypatch.setattr(posterior, "MAX_CHUNK_SAMPLE_COUNT", 320)
    generator = torch.Generator().manual_seed(0)
    means, labels = (
        torch.randn(class_count, 48, generator=generator),
        torch.arange(sample_count) % class_count,
    )
    features = means[labels] + 0.5 * torch.randn(sample_count, 48, generator=generator)
    logits = torch.eye(class_count)[labels] * np.log(4 * class_count) + 1.6 * torch.randn(
        sample_count, class_count, generator=generator
    )
    source_accuracy = (logits.argmax(1) == labels).float().mean()
    assert (
        predict_pseudo_labels(features, logits.float()).labels == labels
    ).float().mean() > source_accuracy + 0.02


@pytest.mark.parametrize("detects_unknowns", [False, True])
def test_extrapolated_posterior_matches_full_posterior_and_keeps_rare_class(monkeypatch, detects_unknowns):
    features, logits, labels = make_clusters([300, 200, 3, 200], 3, noise=0.15)
    expected = predict_pseudo_labels(features, logits, detects_unknowns=detects_unknowns)
    monkeypatch.setattr(posterior, "get_sufficient_sample_count", lambda class_count: 250)
    actual = predict_pseudo_labels(features, logits, detects_unknowns=detects_unknowns)
    assert (actual.labels == expected.labels)[labels < 3].float().mean() > 0.97
    assert actual.posterior.mean(0) == pytest.approx(expected.posterior.mean(0), abs=0.1)
    assert actual.posterior[:, -1].any() == detects_unknowns
    assert (actual.posterior[labels == 2, :-1].argmax(1) == 2).all()


def test_imported_head_keeps_accuracy_and_recall_when_target_is_unshifted():
    generator = np.random.default_rng(0)
    means, labels = generator.normal(size=(3, 32)), generator.choice(3, 3400, p=(0.85, 0.1, 0.05))
    features = (means[labels] + 2.5 * generator.normal(size=(3400, 32))).astype("float32")
    regression, head = LogisticRegression().fit(features[:3000], labels[:3000]), torch.nn.Linear(32, 3)
    head.load_state_dict(
        {"weight": torch.tensor(regression.coef_), "bias": torch.tensor(regression.intercept_)}
    )
    adapter, labels = Adapter().fit(head, features[3000:]), labels[3000:]
    before, after = (prediction.labels.numpy() == labels for prediction in (adapter.before_, adapter.after_))
    assert after.mean() >= before.mean() - 0.01
    assert after[labels == 2].mean() >= before[labels == 2].mean() - 0.1


def test_training_script_is_reproducible(tmp_path, monkeypatch):
    arrays = {}
    for seed, domain in enumerate(["toy/day", "toy/night", "held-out/day", "held-out/night"]):
        features, _, labels = make_clusters([30] * 4, 4, noise=0.3, seed=seed)
        arrays |= {f"{domain}/x": features.numpy(), f"{domain}/y": labels.numpy()}
    np.savez(tmp_path / "features.npz", **arrays)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    monkeypatch.setattr(allocator, "keep_freed_memory", lambda: None)  # It would change the test process.
    for name in ("first", "second"):
        arguments = f"features.npz --exclude held-out --episodes 8 --steps 2 --out {name}"
        monkeypatch.setattr(sys, "argv", ["train", *arguments.split()])
        runpy.run_module("train_pseudo_labeler", run_name="__main__")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert b"held-out" not in (tmp_path / "first").read_bytes()
    network = PosteriorNetwork()
    network.load_state_dict(load_file("first"))
    assert network.blocks[-1].coefficient_layer.weight.any(), "the weight is initialized to 0"
