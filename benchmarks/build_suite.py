"""Train source models on feature files, and draw the targets of the benchmark suite.

    python benchmarks/build_suite.py FEATURES.npz... --out suite

Each dataset gives two tasks: its first and last domain, in both directions.
`evaluate_suite.py` runs the cases.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from feature_files import read_feature_file
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from cowa_plugin import save_model
from cowa_plugin.bench.studies.class_distributions import CLASS_DISTRIBUTIONS, sample_class_indices
from cowa_plugin.data.inputs import FeatureBatchSource, LabeledBatchSource
from cowa_plugin.engine.loop import run_training
from cowa_plugin.methods.supervised import Supervised, SupervisedConfig
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.calibration import Calibration
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.scoring.shift import DomainStatistics

Domain = tuple[Tensor, Tensor]
Case = tuple[str, Classifier, Tensor, Tensor]
"""The scenario, the source model, the target's labels, and the indices of the samples to use."""


def train_source_model(features: Tensor, labels: Tensor, class_count: int) -> Classifier:
    """Train the product's source model on the samples of the first `class_count` classes."""
    indices = (labels < class_count).nonzero()[:, 0]
    inputs = FeatureBatchSource(features.numpy(), indices.numpy(), torch.device("cpu"))
    backbone = Backbone.from_embedding_dim(features.shape[1])
    method = Supervised(
        SupervisedConfig(), backbone, LabeledBatchSource(inputs, labels[indices], class_count)
    )
    run_training(method, seed=0)
    statistics = DomainStatistics.from_features(features[indices], labels[indices], class_count)
    method.model.calibration = Calibration(statistics=statistics)
    return method.model


def train_imported_head(features: Tensor, labels: Tensor) -> Classifier:
    """Fit a logistic regression, which has no source statistics."""
    regression = LogisticRegression(max_iter=300).fit(features, labels)
    weight, bias = regression.coef_, regression.intercept_
    if len(weight) == 1:
        weight, bias = np.pad(weight, ((1, 0), (0, 0))), np.pad(bias, (1, 0))
    head = nn.Linear(*weight.shape[::-1])
    head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return Classifier(Backbone.from_embedding_dim(head.in_features), nn.Sequential(), head, head.out_features)


def iter_shifted_cases(source: Domain, labels: Tensor) -> Iterator[Case]:
    class_count = int(source[1].max()) + 1
    model = train_source_model(*source, class_count)
    for name in CLASS_DISTRIBUTIONS:
        if name != "partial" or class_count >= 4:
            yield f"shifted {name}", model, labels, (indices := sample_class_indices(labels, name))
        if name in ("natural", "tail"):
            yield f"labeled {name}", model, labels, indices
    if class_count < 4:
        return
    indices = sample_class_indices(labels, "natural")
    yield "oda none", model, labels, indices
    known_count = math.ceil(2 * class_count / 3)
    model = train_source_model(*source, known_count)
    labels = labels.masked_fill(labels >= known_count, -1)
    known, unknown = indices[labels[indices] >= 0], indices[labels[indices] < 0]
    unknown = unknown[torch.randperm(len(unknown))]
    yield "oda open", model, labels, indices
    yield "opda open-partial", model, labels, torch.cat([known[labels[known] >= class_count // 3], unknown])
    yield "oda tenth", model, labels, torch.cat([known, unknown[: round(len(known) / 9)]])


def iter_unshifted_cases(features: Tensor, labels: Tensor) -> Iterator[Case]:
    """Train on every second sample of a domain, and adapt to the others."""
    source, held_out = (features[::2], labels[::2]), torch.arange(1, len(labels), 2)
    models = {
        "unshifted": train_source_model(*source, int(labels.max()) + 1),
        "imported": train_imported_head(*source),
    }
    for name in ("natural", "tail", "dominant"):
        indices = held_out[sample_class_indices(labels[held_out], name)]
        for scenario, model in models.items():
            yield f"{scenario} {name}", model, labels, indices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    suite = []
    model_names: dict[Classifier, str] = {}
    for path in arguments.features:
        for dataset, domains in read_feature_file(path).items():
            first, *_, last = domains.values()
            for features, cases in (
                (last[0], iter_shifted_cases(first, last[1])),
                (first[0], iter_shifted_cases(last, first[1])),
                (first[0], iter_unshifted_cases(*first)),
            ):
                for scenario, model, labels, indices in cases:
                    if model not in model_names:
                        model_names[model] = f"model-{len(model_names)}"
                        classes = list(map(str, range(model.num_classes)))
                        save_model(model, classes, arguments.out / model_names[model])
                    suite.append(
                        (path.stem, dataset, scenario, model_names[model], features, labels, indices)
                    )
    torch.save(suite, arguments.out / "cases.pt")


if __name__ == "__main__":
    main()
