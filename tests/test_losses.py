"""Tests that compare each loss with a value computed directly from its formula."""

from copy import deepcopy
from math import exp, log

import pytest
import torch
from support import create_planner, interrupt_training
from torch.nn.functional import normalize

from cowa_plugin.host.parts import MarginDisparityLoss
from cowa_plugin.losses import (
    Mix,
    ShotLoss,
    SuppressedCrossEntropyLoss,
    WeightedCrossEntropyLoss,
    WeightMixupLoss,
    compute_class_aware_contrastive_loss,
)
from cowa_plugin.methods.registry import METHODS
from cowa_plugin.seeding import use_seed

LOGITS = torch.tensor([[0.8, 0.2], [0.4, 0.6]]).log()
LABELS = torch.tensor([0, 1])
WEIGHTS = torch.tensor([1.0, 0.5])
LABELS_WITH_UNKNOWN = torch.tensor([0, -1])
MIX = Mix(lambdas=torch.tensor([0.75, 0.5]), partner_indices=torch.tensor([1, 0]))


def compute_binary_entropy(probability):
    """Use SHOT's epsilon."""
    return -sum(value * log(value + 1e-5) for value in (probability, 1 - probability))


def test_weighted_cross_entropy_matches_formula():
    loss = WeightedCrossEntropyLoss("sum")(LOGITS, LABELS, WEIGHTS)
    assert loss.item() == pytest.approx(-log(0.8) - 0.5 * log(0.6))


def test_suppressed_cross_entropy_matches_formula():
    loss = SuppressedCrossEntropyLoss()
    assert loss(LOGITS, LABELS, WEIGHTS).item() == pytest.approx(-(0.8 * log(0.8) + 0.5 * 0.6 * log(0.6)) / 2)
    assert loss(LOGITS, LABELS_WITH_UNKNOWN, WEIGHTS).item() == pytest.approx(-0.8 * log(0.8) / 2)


def test_suppressed_cross_entropy_detaches_suppression_factor():
    logits = LOGITS.clone().requires_grad_()
    SuppressedCrossEntropyLoss("none")(logits, LABELS, WEIGHTS)[0].backward()
    assert logits.grad[0].tolist() == pytest.approx([-0.8 * 0.2, 0.8 * 0.2])


def test_weight_mixup_matches_formula():
    first_loss = -0.875 * (0.75 * log(0.8) + 0.25 * log(0.2))
    second_loss = -0.75 * (0.5 * log(0.6) + 0.5 * log(0.4))
    assert WeightMixupLoss("none")(LOGITS, LABELS, WEIGHTS, MIX).tolist() == pytest.approx(
        [first_loss, second_loss]
    )


def test_weight_mixup_omits_label_term_when_partner_is_unknown():
    losses = WeightMixupLoss("none")(LOGITS, LABELS_WITH_UNKNOWN, torch.tensor([1.0, 0.0]), MIX)
    assert losses.tolist() == pytest.approx([-0.75 * 0.75 * log(0.8), -0.5 * 0.5 * log(0.4)])


@pytest.mark.parametrize(("method_name", "expected_loss"), [("cowa-jmds", -log(1e-6)), ("cowa", 50)])
def test_only_cowa_jmds_bounds_mixup_loss(method_name, expected_loss):
    logits = torch.tensor([[0.0, 50.0]] * 2)
    epsilon = METHODS[method_name].mixup_epsilon
    loss = WeightMixupLoss()(logits, torch.tensor([0, 0]), torch.ones(2), MIX, epsilon)
    assert loss.item() == pytest.approx(expected_loss)


def test_mixup_uses_per_sample_beta_coefficient():
    images = torch.tensor([8.0, 0.0]).view(2, 1, 1, 1).expand(2, 3, 2, 2)
    assert MIX.blend(images).mean((1, 2, 3)).tolist() == [6.0, 4.0]
    with use_seed(0):
        assert Mix.draw(20_000, alpha=16.0).lambdas.var().item() == pytest.approx(1 / (4 * 33), rel=0.05)


def test_shot_loss_matches_formula():
    sample_losses = [
        compute_binary_entropy(0.8) - 0.3 * log(0.8),
        compute_binary_entropy(0.6) - 0.3 * log(0.6),
    ]
    assert ShotLoss()(LOGITS, LABELS).item() == pytest.approx(
        sum(sample_losses) / 2 - compute_binary_entropy(0.6), abs=1e-6
    )
    assert ShotLoss()(LOGITS, LABELS_WITH_UNKNOWN).item() == pytest.approx(
        sample_losses[0] - compute_binary_entropy(0.6), abs=1e-6
    )
    assert ShotLoss(diversity_weight=0)(LOGITS, LABELS).item() == pytest.approx(sum(sample_losses) / 2)


def test_mdd_loss_has_sign_for_minimization():
    class_zero_logits = torch.tensor([[1.0, 0.0]])
    loss = MarginDisparityLoss(margin=4)(class_zero_logits, LOGITS[:1], class_zero_logits, LOGITS[1:])
    assert loss.item() == pytest.approx(-4 * log(0.8) - log(1 - 0.4), abs=1e-4)


def start_method(dataset_root, output_directory, method_name, overrides=()):
    """Return the method with its first pseudo-labels computed, before any optimizer step."""
    planner = create_planner(dataset_root, output_directory, method_name, overrides=overrides)
    return interrupt_training(0, planner.specs[1], *next(planner.iter_run_inputs()))


@pytest.mark.parametrize(
    ("method_name", "overrides", "term_weights", "alpha"),
    [("cowa", ["lambda_aug=2", "lambda_mixup=3"], (1, 2, 3), 16.0), ("cowa-jmds", [], (0, 0, 1), 0.2)],
)
def test_cowa_loss_matches_equation_11(dataset_root, tmp_path, method_name, overrides, term_weights, alpha):
    method = start_method(dataset_root, tmp_path, method_name, overrides)
    indices = torch.arange(0, 24, 3)
    with use_seed(0):
        total_loss = sum(method.losses(indices))
    with use_seed(0):
        images = method.inputs.train_view(indices)
        second_view = method.inputs.second_view(images) if term_weights[1] else images
        mixup_lambdas, partners = Mix.draw(len(indices), alpha)
    labels = method.labels[indices]
    weights = method.weights[indices]
    batch_indices = torch.arange(len(indices))
    image_lambdas = mixup_lambdas.view(-1, 1, 1, 1)
    mixed_images = image_lambdas * images + (1 - image_lambdas) * images[partners]
    probabilities, second_probabilities, mixed_probabilities = (
        method.model(view).softmax(1) for view in (images, second_view, mixed_images)
    )
    label_probabilities = probabilities[batch_indices, labels]
    second_label_probabilities = second_probabilities[batch_indices, labels]
    mixed_weights = mixup_lambdas * weights + (1 - mixup_lambdas) * weights[partners]
    mixed_log_likelihood = (
        mixup_lambdas * mixed_probabilities[batch_indices, labels].log()
        + (1 - mixup_lambdas) * mixed_probabilities[batch_indices, labels[partners]].log()
    )
    terms = (
        -weights * label_probabilities * label_probabilities.log(),
        -weights * second_label_probabilities * second_label_probabilities.log(),
        -mixed_weights * mixed_log_likelihood,
    )
    expected = sum(weight * term.mean() for weight, term in zip(term_weights, terms, strict=True))
    assert total_loss.item() == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize(("epoch", "expected_weight"), [(0, 0), (1, 0.3)])
def test_shot_delays_pseudo_label_loss(dataset_root, tmp_path, epoch, expected_weight):
    method = start_method(dataset_root, tmp_path, "shot", ["pseudo_delay_epochs=1"])
    indices = torch.arange(0, 24, 3)
    method.epoch = epoch
    with use_seed(0):
        total_loss = sum(method.losses(indices))
    with use_seed(0):
        expected = ShotLoss(expected_weight)(
            method.model(method.inputs.train_view(indices)), method.labels[indices]
        )
    assert total_loss.item() == pytest.approx(expected.item())


def find_neighbors(method, index, neighbor_count):
    ranking = (method.feature_bank @ method.feature_bank[index]).argsort(descending=True).tolist()
    return [candidate for candidate in ranking if candidate != index][:neighbor_count]


@pytest.mark.parametrize(("progress", "neighbor_count", "second_order_count"), [(0.5, 3, 2), (0.6, 5, 4)])
def test_nrc_loss_matches_formula(dataset_root, tmp_path, progress, neighbor_count, second_order_count):
    method = start_method(dataset_root, tmp_path, "nrc")
    indices = [0, 7, 20]
    method.progress = progress
    logits = torch.arange(12.0).view(3, 4).cos()
    bank = method.prediction_bank
    expected = 0
    for index, probabilities in zip(indices, logits.softmax(1), strict=True):
        for neighbor in find_neighbors(method, index, neighbor_count):
            second_order_indices = find_neighbors(method, neighbor, second_order_count)
            expected -= (1 if index in second_order_indices else 0.1) * bank[
                neighbor
            ] @ probabilities + 0.1 * sum(
                bank[second_order_index] @ probabilities for second_order_index in second_order_indices
            )
    mean_probabilities = logits.softmax(1).mean(0)
    expected = expected / 3 + (mean_probabilities * mean_probabilities.log()).sum()
    assert method.compute_bank_loss(torch.tensor(indices), logits).item() == pytest.approx(
        expected.item(), rel=1e-5
    )


def test_aad_loss_matches_formula(dataset_root, tmp_path):
    method = start_method(dataset_root, tmp_path, "aad")
    indices = [0, 7, 20]
    method.progress = 0.5
    logits = torch.arange(12.0).view(3, 4).cos()
    probabilities = logits.softmax(1)
    attraction = sum(
        method.prediction_bank[neighbor] @ probabilities[i]
        for i in range(3)
        for neighbor in find_neighbors(method, indices[i], 3)
    )
    dispersion = sum(probabilities[i] @ probabilities[j] for i in range(3) for j in range(3) if i != j)
    loss = method.compute_bank_loss(torch.tensor(indices), logits)
    assert loss.item() == pytest.approx((dispersion / 6 - attraction).item() / 3, rel=1e-5)


def test_class_aware_contrast_matches_formula():
    queries = torch.tensor([[2.0, 0.0], [0.0, 3.0]])
    keys = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
    queue_keys = torch.tensor([[1.0, 0.0], [0.8, 0.6], [0.0, 1.0]])
    queue_labels = torch.tensor([0, 1, 2])
    first_loss = -log(exp(1.2) / (exp(1.2) + exp(1.6) + exp(0)))
    second_loss = -log(exp(2) / (exp(2) + exp(0) + exp(2)))
    loss = compute_class_aware_contrastive_loss(
        queries, keys, LABELS, queue_keys, queue_labels, temperature=0.5
    )
    assert loss.item() == pytest.approx((first_loss + second_loss) / 2)


def test_adacontrast_loss_and_queue_updates_match_formulas(dataset_root, tmp_path):
    overrides = ["queue_size=20", "contrast_weight=2", "diversity_weight=3", "teacher_momentum=0.75"]
    method = start_method(dataset_root, tmp_path, "adacontrast", overrides).train()
    indices = torch.arange(0, 24, 3)
    method.model.head.bias.data += torch.arange(4.0)
    initial_method = deepcopy(method)
    with use_seed(0):
        total_loss = sum(method.losses(indices))
    with use_seed(0):
        weak_view = method.inputs.train_view(indices)
        key_view, query_view = (method.inputs.strong_view(indices) for _ in range(2))
    assert torch.allclose(
        method.teacher.head.bias,
        0.75 * initial_method.teacher.head.bias + 0.25 * initial_method.model.head.bias,
    )

    cosines = torch.cosine_similarity(
        method.model.outputs(weak_view)[0][:, None], initial_method.bank.features, dim=2
    )
    pseudo_labels = initial_method.bank.values[cosines.argsort(descending=True)[:, :10]].mean(1).argmax(1)
    queries, logits = method.model.outputs(query_view)
    keys = normalize(method.teacher.outputs(key_view)[0])
    probabilities = logits.softmax(1)
    expected = 0
    for i, query in enumerate(normalize(queries)):
        positive, negatives = (
            (key_features @ query / 0.07).exp() for key_features in (keys[i], initial_method.keys.features)
        )
        expected += (
            -probabilities[i, pseudo_labels[i]].log()
            - 2
            * (positive / (positive + negatives[initial_method.keys.values != pseudo_labels[i]].sum())).log()
        )
    expected = expected / 8 + 3 * (probabilities.mean(0) * probabilities.mean(0).log()).sum()
    assert total_loss.item() == pytest.approx(expected.item(), rel=1e-3)

    assert torch.allclose(
        method.keys.features, torch.cat([keys, initial_method.keys.features[8:]]), atol=1e-5
    )
    assert torch.equal(method.keys.values[:8], pseudo_labels)
    expected_bank_values = torch.cat([method.teacher(weak_view).softmax(1), initial_method.bank.values[8:]])
    assert torch.allclose(method.bank.values, expected_bank_values, atol=1e-5)


def test_tent_loss_is_mean_entropy(dataset_root, tmp_path):
    method = start_method(dataset_root, tmp_path, "tent").train()
    indices = torch.arange(0, 24, 3)
    probabilities = method.model(method.inputs.test_view(indices)).softmax(1)
    assert sum(method.losses(indices)).item() == pytest.approx(
        -(probabilities * probabilities.log()).sum().item() / 8, rel=1e-4
    )
