"""Run `Adapter` with its defaults on the cases of `build_suite.py`, and print the summary.

    python benchmarks/evaluate_suite.py suite --out scores.json

By default, a dataset is scored only by the posterior networks that were not trained on it. With
`--as-shipped`, only the public API is used, so that another version can run on the same cases.
"""

import argparse
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import fmean, harmonic_mean
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import Tensor, nn

from cowa_plugin import Adapter, load_model

USER_LABEL_COUNT = 20
MIN_SOURCE_ACCURACY = 60


def hold_out_dataset(dataset: str) -> AbstractContextManager[object]:
    """Restrict the ensemble to one network that has not seen `dataset`."""
    from cowa_plugin.pseudo_labels import posterior

    for name, network in zip(
        posterior.WEIGHT_NAMES, posterior.load_networks(torch.device("cpu")), strict=True
    ):
        with safe_open(posterior.WEIGHTS_DIRECTORY / f"{name}.safetensors", "pt") as file:
            if dataset not in file.metadata()["datasets"].split():
                return patch.object(posterior, "load_networks", return_value=[network])
    raise ValueError(f"every network was trained on {dataset}")


def compute_scores(predicted_labels: Tensor, labels: Tensor) -> dict[str, float]:
    recalls = {
        label: 100 * (predicted_labels[labels == label] == label).double().mean().item()
        for label in labels.unique().tolist()
    }
    unknown_recall = recalls.pop(-1, 0)
    return {
        "accuracy": 100 * (predicted_labels == labels).double().mean().item(),
        "recall": fmean(recalls.values()),
        "hos": harmonic_mean([fmean(recalls.values()), unknown_recall]),
        "rejected": 100 * (predicted_labels == -1).double().mean().item(),
    }


def run_case(
    scenario: str, model: nn.Module, features: Tensor, labels: Tensor
) -> dict[str, dict[str, float]]:
    """Return the scores before and after adaptation. In an open set, "before" uses the entropy detector."""
    kind = scenario.split()[0]
    setting = kind if kind in ("oda", "opda") else "uda"
    source_only = Adapter("source-only", setting).fit(model, features)
    queries = source_only.questions(min(USER_LABEL_COUNT, len(labels) // 2)) if kind == "labeled" else []
    adapter = Adapter(setting=setting).fit(
        model, features, labels={index: int(labels[index]) for index in queries}
    )
    is_scored = torch.ones_like(labels, dtype=torch.bool)
    is_scored[queries] = False
    return {
        "before": compute_scores(source_only.after_.labels[is_scored], labels[is_scored]),
        "after": compute_scores(adapter.after_.labels[is_scored], labels[is_scored]),
    }


def print_summary(results: Sequence[dict]) -> None:
    def compute_gain(result: dict, metric: str = "accuracy") -> float:
        return result["after"][metric] - result["before"][metric]

    scenarios = sorted({result["scenario"] for result in results})
    groups = [*scenarios, "shifted", "labeled", ("shifted", "unshifted", "imported")]
    print("cases; before, after; recall gain; of accurate sources: cases, gain, drops over 5, worst")
    for prefix in groups:
        group = [result for result in results if result["scenario"].startswith(prefix)]
        metric = "rejected" if prefix == "oda none" else "hos" if prefix[0] == "o" else "accuracy"
        before, after = (fmean(result[stage][metric] for result in group) for stage in ("before", "after"))
        line = f"{prefix} ({metric}): {len(group)}; {before:.1f}, {after:.1f}"
        gains = [
            compute_gain(result) for result in group if result["before"]["accuracy"] >= MIN_SOURCE_ACCURACY
        ]
        if metric == "accuracy" and gains:
            line += f"; {fmean(compute_gain(result, 'recall') for result in group):+.1f}; {len(gains)}, "
            line += f"{fmean(gains):+.1f}, {sum(gain < -5 for gain in gains)}, {min(gains):+.1f}"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--as-shipped", action="store_true", help="hold out no dataset")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    results = []
    for backbone, dataset, scenario, model_name, features, labels, indices in torch.load(
        arguments.suite / "cases.pt"
    ):
        model, _ = load_model(arguments.suite / model_name)
        with nullcontext() if arguments.as_shipped else hold_out_dataset(dataset):
            scores = run_case(scenario, model, features[indices], labels[indices])
        results.append({"backbone": backbone, "dataset": dataset, "scenario": scenario, **scores})
    arguments.out.write_text(json.dumps(results))
    print_summary(results)


if __name__ == "__main__":
    main()
