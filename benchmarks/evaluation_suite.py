"""Measure `evaluate` and the calibration on the closed-set cases of `build_suite.py`.

    python benchmarks/evaluation_suite.py suite

A dataset is scored only by a posterior network that was not trained on it.
"""

import argparse
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from build_suite import Domain, train_source_model
from evaluate_suite import hold_out_dataset
from torch import Tensor

from cowa_plugin import Adapter, load_model
from cowa_plugin.data.samples import TorchDatasetSource
from cowa_plugin.evaluation import estimates, intervals
from cowa_plugin.evaluation.sampling import select_labeled_sample
from cowa_plugin.evaluator import ModelOutputs
from cowa_plugin.models.calibration import Calibration, fit_temperature
from cowa_plugin.models.classifier import Classifier, Prediction
from cowa_plugin.scoring import UNLABELED
from cowa_plugin.scoring.shift import DomainStatistics, detect_covariate_shift
from cowa_plugin.seeding import use_seed

SCENARIOS = ("shifted", "unshifted", "imported")
LABEL_COUNT, TRIAL_COUNT, WEEK_COUNT, BIN_COUNT = 50, 500, 5, 10
MIN_TARGET_SIZE = 200  # For the measurements that need a population to sample from.

type Measurements = Iterator[tuple[str, float]]


def compute_ece(confidence: Tensor, is_correct: Tensor) -> float:
    bins = (BIN_COUNT * confidence).long()
    return float(100 * bins.bincount(confidence - is_correct.float()).abs().sum() / len(confidence))


def compute_accuracy(model: Classifier, features: Tensor, labels: Tensor) -> float:
    return float(100 * (model(features).argmax(1) == labels).float().mean())


def run_model(model: Classifier, features: Tensor) -> ModelOutputs:
    device = torch.device("cpu")
    return ModelOutputs(model, TorchDatasetSource.from_dataset(features, device), device)


def estimate_atc(source_logits: Tensor, source_labels: Tensor, logits: Tensor) -> float:
    """Return average thresholded confidence (Garg and others, 2022), on the negative entropy."""
    source_scores, scores = (-torch.special.entr(x.softmax(1)).sum(1) for x in (source_logits, logits))
    error_rate = (source_logits.argmax(1) != source_labels).float().mean()
    return float(100 * (scores >= source_scores.quantile(error_rate)).float().mean())


def measure_intervals(name: str, is_correct: Tensor, scores: Tensor) -> Measurements:
    """Sample labels without replacement, and compare the intervals with the accuracy on the whole target."""
    generator, accuracy = np.random.default_rng(0), 100 * float(is_correct.double().mean())
    results, trials = is_correct.numpy(), []
    for _ in range(TRIAL_COUNT):
        indices = generator.choice(len(results), LABEL_COUNT, replace=False)
        interval = intervals.compute_accuracy_interval(results[indices], scores.numpy(), indices)
        wilson = intervals.compute_accuracy_interval(results[indices])
        widths = [value["high"] - value["low"] for value in (interval, wilson)]
        trials.append([100 * (interval["low"] <= accuracy <= interval["high"]), *widths])
    keys = (f"interval, {name}: {key}" for key in ("coverage", "width", "Wilson's width"))
    yield from zip(keys, np.mean(trials, 0), strict=True)


def measure_difference(before: Prediction, after: Prediction, labels: Tensor) -> Measurements:
    results = [(prediction.labels == labels).numpy() for prediction in (after, before)]
    difference, disagrees = 100 * (results[0].mean() - results[1].mean()), before.labels != after.labels
    for _ in range(10):
        indices = torch.randperm(len(labels))[:LABEL_COUNT].numpy()
        arguments = results[0][indices], results[1][indices], disagrees, indices
        interval = intervals.compute_difference_interval(*arguments)
        yield "paired difference: coverage", 100 * (interval["low"] <= difference <= interval["high"])


def measure_sample_selection(outputs: ModelOutputs, labels: Tensor, queries: list[int]) -> Measurements:
    def count_random_labels(indices: Tensor | list[int]) -> int:
        user_labels = torch.full_like(labels, UNLABELED)
        user_labels[indices] = labels[indices]
        sample = select_labeled_sample(user_labels, labels < 0, outputs.embeddings, outputs.logits)
        return sample.is_random * int((sample.labels != UNLABELED).sum())

    random_indices = torch.randperm(len(labels))[:LABEL_COUNT]
    yield "sample: random labels accepted", 100 * (count_random_labels(random_indices) == LABEL_COUNT)
    yield "sample: active queries accepted", 100 * (count_random_labels(queries) == len(queries))


def measure_source_model(
    model: Classifier,
    statistics: DomainStatistics,
    source: Domain,
    features: Tensor,
    labels: Tensor,
    scenario: str,
) -> Measurements:
    """`source` has labeled samples of the source domain that the model was not trained on."""
    outputs, accuracy = run_model(model, features), compute_accuracy(model, features, labels)
    predictions, posterior = outputs.score_predictions(torch.full_like(labels, UNLABELED))
    confidence = 100 * float(outputs.prediction.confidence.mean())
    yield "error, source model: estimate", abs(100 * float(predictions.probabilities.mean()) - accuracy)
    yield "error, source model: mean confidence", abs(confidence - accuracy)
    atc = estimate_atc(model(source[0]), source[1], outputs.logits)
    yield "error, source model: ATC", abs(atc - accuracy)
    if len(labels) >= MIN_TARGET_SIZE:
        yield from measure_intervals("source model", predictions.labels == labels, predictions.probabilities)

    shift = detect_covariate_shift(statistics, features)
    prior = estimates.estimate_class_prior(posterior, shift)
    true_prior = labels.bincount(minlength=len(prior)) / len(labels)
    kind, distribution = scenario.replace("imported", "unshifted").split()
    yield f"prior error, {kind}", 50 * float((prior - true_prior).abs().sum())
    if shift is None:  # The target has under 16 samples.
        return
    description = estimates.describe_shift(Calibration(statistics=statistics), shift, prior, len(labels))
    if kind == "unshifted" or compute_accuracy(model, *source) - accuracy > 5:
        yield f"covariate shift reported, {kind} {distribution}", 100 * shift.is_detected
    distance = (true_prior - statistics.counts / statistics.counts.sum()).abs().sum() / 2
    size = "over 40" if distance > 0.4 else "under 15" if distance < 0.15 else "15 to 40"
    yield f"label shift reported, {kind}, distance {size}", 100 * (description["kind"] in ("label", "both"))


def measure_adaptation(model: Classifier, features: Tensor, labels: Tensor) -> Measurements:
    adapter = Adapter().fit(model, features)
    confidence, is_correct = adapter.after_.confidence, adapter.after_.labels == labels
    accuracy = 100 * float(is_correct.float().mean())
    yield "error, adapted model: adapt", abs(adapter.evaluate()["accuracy"]["estimate"] - accuracy)
    uncalibrated = (adapter.after_.logits * adapter.model_.calibration.temperature).softmax(1).amax(1)
    yield "error, adapted model: uncalibrated confidence", abs(100 * float(uncalibrated.mean()) - accuracy)
    size = "large" if len(labels) >= MIN_TARGET_SIZE else "small"
    for name in ("ECE, no labels", f"ECE, no labels, {size} targets"):
        yield name, compute_ece(confidence, is_correct)
        yield f"{name}: uncalibrated", compute_ece(uncalibrated, is_correct)
        yield f"{name}: sampling noise", compute_ece(confidence, torch.rand(len(labels)) < confidence)
    if size == "large":
        outputs = run_model(adapter.model_, features)
        scores = outputs.score_predictions(torch.full_like(labels, UNLABELED))[0].probabilities
        yield "error, adapted model: evaluate", abs(100 * float(scores.mean()) - accuracy)
        yield from measure_intervals("adapted model", is_correct, scores)
        yield from measure_difference(adapter.before_, adapter.after_, labels)
        yield from measure_sample_selection(outputs, labels, adapter.questions())


def measure_labeled_adaptation(model: Classifier, features: Tensor, labels: Tensor) -> Measurements:
    labeled, others = torch.randperm(len(labels)).tensor_split([LABEL_COUNT])
    adapter = Adapter().fit(model, features, labels={int(index): int(labels[index]) for index in labeled})
    is_correct = adapter.after_.labels == labels
    yield "ECE, 50 labels", compute_ece(adapter.after_.confidence[others], is_correct[others])
    yield "adapt with 50 labels: has a verdict", 100 * bool(adapter.verdict_ and adapter.verdict_["low"] > 0)


def measure_weeks(model: Classifier, features: Tensor) -> Measurements:
    """Adapt each week's model to a disjoint batch, and measure the coverage on one more batch."""
    test, *batches = features[torch.randperm(len(features))].tensor_split(WEEK_COUNT + 1)
    coverages = []
    for batch in batches:
        model = Adapter().fit(model, batch).model_
        coverages.append(100 * float((model(test).softmax(1).amax(1) >= 0.8).float().mean()))
    yield "five weeks: range of the coverage at 0.8", max(coverages) - min(coverages)


@cache
@torch.enable_grad()
def split_and_train(features: Tensor, labels: Tensor, step: int) -> tuple[Classifier, Domain]:
    """Return a model of every `step`th sample, calibrated as by `cowa train`, and its held-out fifth."""
    with use_seed("source model"):
        indices = step * torch.randperm(len(labels[::step]))
        held_out, training = indices.tensor_split([len(indices) // 5])
        model = train_source_model(features[training], labels[training], int(labels.max()) + 1).eval()
    logits = model(features[held_out]).detach()
    accuracy = (int((logits.argmax(1) == labels[held_out]).sum()) + 1) / (len(held_out) + 2)
    statistics = DomainStatistics.from_features(features[indices], labels[indices], model.num_classes)
    model.calibration = Calibration(fit_temperature(logits, accuracy), statistics=statistics)
    return model, (features[held_out], labels[held_out])


@torch.no_grad()
def measure_case(suite: Path, cases: list[tuple], index: int) -> list[tuple[str, float]]:
    """Source models are trained again, because ATC and the cost of a shift need held-out source samples."""
    backbone, dataset, scenario, model_name, features, labels, indices = cases[index]
    if scenario.startswith("imported"):  # The statistics are by predicted class, as from `source_images`.
        model, source = load_model(suite / model_name)[0], (features[1::2], labels[1::2])
        predicted_labels = model(features[::2]).argmax(1)
        statistics = DomainStatistics.from_features(features[::2], predicted_labels, model.num_classes)
    else:
        domains = [case[4:6] for case in cases if case[:3] == (backbone, dataset, "shifted natural")]
        is_shifted = scenario.startswith("shifted")
        model, source = split_and_train(*domains[domains[0][0].equal(features) == is_shifted], 2 - is_shifted)
        statistics = model.calibration.statistics
    features, labels = features[indices], labels[indices]
    with hold_out_dataset(dataset), use_seed(index):
        measurements = [*measure_source_model(model, statistics, source, features, labels, scenario)]
        measurements += measure_adaptation(model, features, labels)
        if scenario == "shifted natural" and len(labels) >= MIN_TARGET_SIZE:
            measurements += measure_labeled_adaptation(model, features, labels)
            measurements += measure_weeks(model, features)
    return measurements


def print_summary(measurements: Iterable[tuple[str, float]]) -> None:
    results = defaultdict(list)
    for name, value in measurements:
        results[name].append(value)
    print("measurement: count; mean; minimum, 95th percentile, maximum")
    for name, values in sorted(results.items()):
        quantiles = ", ".join(f"{value:.1f}" for value in np.quantile(values, [0, 0.95, 1]))
        print(f"{name}: {len(values)}; {np.mean(values):.1f}; {quantiles}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", type=Path)
    suite = parser.parse_args().suite
    logging.getLogger("cowa_plugin").setLevel(logging.WARNING)
    cases = [case for case in torch.load(suite / "cases.pt") if case[2].split()[0] in SCENARIOS]
    print_summary(chain.from_iterable(measure_case(suite, cases, index) for index in range(len(cases))))


if __name__ == "__main__":
    main()
