"""Frozen features of labeled domains, for training and evaluating the pseudo-labeler.

    python benchmarks/feature_files.py ROOT --backbone resnet18.tv_in1k --out resnet18.npz

ROOT has the layout `<dataset>/<domain>/<class>/<image>`. A file has the arrays `<dataset>/<domain>/x`
(N x D features) and `<dataset>/<domain>/y` (N class names or indices).
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cowa_plugin.data.directories import list_subdirectories, read_directory
from cowa_plugin.data.subset import Subset
from cowa_plugin.engine.device import choose_device
from cowa_plugin.engine.pipelines import CachedFeaturePipeline
from cowa_plugin.models.backbones import create_backbone


def read_feature_file(path: Path) -> dict[str, dict[str, tuple[Tensor, Tensor]]]:
    """Return the features and class indices of each dataset's domains, in sorted order."""
    arrays = np.load(path)
    prefixes = defaultdict(list)
    for key in sorted(arrays):
        if key.endswith("/x"):
            prefixes[key.split("/")[0]].append(key.removesuffix("/x"))
    datasets: dict[str, dict[str, tuple[Tensor, Tensor]]] = defaultdict(dict)
    for name, domains in prefixes.items():
        classes = np.unique(np.concatenate([arrays[f"{domain}/y"] for domain in domains]))
        for domain in domains:
            labels = torch.tensor(np.searchsorted(classes, arrays[f"{domain}/y"]))
            datasets[name][domain.split("/")[1]] = torch.tensor(arrays[f"{domain}/x"]).float(), labels
    return datasets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("--backbone", required=True)
    parser.add_argument("--max-images", type=int, default=700, help="per domain; default: 700")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    pipeline = CachedFeaturePipeline(create_backbone(arguments.backbone), choose_device(None))
    arrays = {}
    for dataset_directory in list_subdirectories(arguments.root):
        for directory in list_subdirectories(dataset_directory):
            domain = read_directory(directory)
            indices = np.random.default_rng(0).permutation(len(domain.images))[: arguments.max_images]
            domain = domain.select_samples(sorted(indices.tolist()))
            batches = pipeline.load_inputs(Subset.from_domain(domain)).iter_test_batches()
            prefix = f"{dataset_directory.name}/{directory.name}"
            arrays[f"{prefix}/x"] = torch.cat(list(batches)).half().cpu().numpy()
            arrays[f"{prefix}/y"] = np.array(domain.labels)
    np.savez_compressed(arguments.out, allow_pickle=False, **arrays)


if __name__ == "__main__":
    main()
