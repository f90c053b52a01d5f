"""Train one posterior network of the pseudo-labeler on simulated adaptation episodes.

    python benchmarks/train_pseudo_labeler.py FEATURES.npz... --exclude DATASET... --out NETWORK.safetensors

`feature_files.py` makes the feature files, one for each backbone.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from episodes import Dataset, Episode, Samples, sample_episodes
from feature_files import read_feature_file
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional
from tqdm import trange

from cowa_plugin.engine.allocator import keep_freed_memory
from cowa_plugin.pseudo_labels.network import PosteriorNetwork
from cowa_plugin.pseudo_labels.network_inputs import NetworkInputs, build_context

MAX_FEATURE_DIM = 256  # Wider features are projected, which makes the heads quick to fit.
SYNTHETIC_FRACTION = 0.15
SWAPPED_CLASS_FRACTION = 0.06  # Of the batches with user labels.
LEARNING_RATE, WEIGHT_DECAY = 6e-3, 0.02
MAX_BATCH_SIZE, MAX_BATCH_COST = 6, 9000

# The costs of errors, which the decision scores learn. An ordinary error costs 1.
CLASS_BALANCE_POWER = 0.3  # A sample's cost falls with its class size to this power.
REGRESSION_COST = 1.5  # Extra, for changing a correct label of an accurate source model.
FALSE_REJECTION_COST = 1.0  # Extra, in an open set with no unknown samples.
UNKNOWN_BALANCE_POWER = 0.7  # An unknown's cost is the ratio of known to unknown samples to this power.
NEGATIVE_TRANSFER_COST = 2.0  # Of an episode's drop in accuracy, beyond 2 points.
PRESENCE_WEIGHT = 0.5


def read_datasets(paths: Sequence[Path], excluded_names: Collection[str]) -> dict[str, Dataset]:
    datasets = defaultdict(list)
    for path in paths:
        for name, domains in read_feature_file(path).items():
            if name not in excluded_names:
                all_features = torch.cat([features for features, _ in domains.values()])
                axes = torch.linalg.eigh(all_features.T @ all_features).eigenvectors[:, -MAX_FEATURE_DIM:]
                datasets[name].append(
                    [Samples(features @ axes, labels) for features, labels in domains.values()]
                )
    return datasets


def generate_buckets(datasets: Mapping[str, Dataset], episode_count: int) -> list[Episode]:
    """Sample episodes, and stack those of equal shape. Datasets with more domains and classes yield more."""
    weights = [
        len(domains) ** 0.5 * len(domains[0].labels.unique()) ** 0.25 for domains, *_ in datasets.values()
    ]
    buckets = defaultdict(list)
    while sum(map(len, buckets.values())) < episode_count:
        (dataset,) = random.choices(list(datasets.values()), weights)
        for episode in sample_episodes(None if random.random() < SYNTHETIC_FRACTION else dataset):
            buckets[episode.logits.shape].append(episode)
    return [Episode(*map(torch.stack, zip(*episodes, strict=True))) for episodes in buckets.values()]


def sample_batch(buckets: Sequence[Episode]) -> tuple[NetworkInputs, Tensor]:
    """Return a batch with random side information, and its true labels."""
    (bucket,) = random.choices(buckets, [len(bucket.labels) for bucket in buckets])
    episode_count, sample_count, class_count = bucket.logits.shape
    samples = torch.arange(sample_count)
    if random.random() < 0.6:  # Small targets teach more per second.
        max_count = random.choice((96, 128, 192, 256)) if class_count < 15 else 256
        samples = torch.randperm(sample_count)[:max_count] if sample_count > max_count else samples
    episode_cost = len(samples) * (class_count + 1 + len(samples) // 32)
    indices = torch.randperm(episode_count)[: min(MAX_BATCH_SIZE, max(1, MAX_BATCH_COST // episode_cost))]
    embeddings, logits, labels = (values[indices][:, samples] for values in bucket[:3])

    label_count = random.choice((20, 20, random.randint(1, 20), random.randint(20, 80)))
    user_labels = labels[:, : min(label_count, len(samples) // 2) if random.random() < 0.25 else 0]
    is_mistyped = torch.rand(user_labels.shape) < 0.015
    user_labels = torch.randint(class_count, user_labels.shape).where(is_mistyped, user_labels)
    if user_labels.shape[1] >= 10 and random.random() < SWAPPED_CLASS_FRACTION:
        classes = torch.randperm(class_count)[: random.choice((2, 3, class_count))]
        logits[:, :, classes] = logits[:, :, classes.roll(1)]
    class_sizes = functional.one_hot(labels, class_count + 1).sum(1)[:, :-1] + 0.3
    class_prior = functional.normalize(class_sizes * (0.2 * torch.randn_like(class_sizes)).exp(), p=1)
    class_prior *= torch.rand(len(indices), 1) < 0.1
    return NetworkInputs(embeddings.float(), logits, user_labels, class_prior, bucket.flags[indices]), labels


def compute_loss(network: PosteriorNetwork, inputs: NetworkInputs, labels: Tensor) -> Tensor:
    """Return the cross-entropy of the posterior, plus the cost-weighted loss of the decision scores."""
    _, sample_count, class_count = inputs.logits.shape
    label_count, is_open = inputs.user_labels.shape[1], inputs.flags[:, :1]
    targets = functional.one_hot(labels, class_count + 1).float()
    class_sizes = targets.sum(1)
    unknown_count = class_sizes[:, -1:]
    known_count = sample_count - unknown_count
    is_known, is_source_correct = labels < class_count, (inputs.logits.argmax(2) == labels).float()
    is_protected = (1 - is_open) * (20 * (is_source_correct.mean(1, keepdim=True) - 0.55)).sigmoid()

    costs = known_count * functional.normalize(
        is_known / class_sizes.gather(1, labels) ** CLASS_BALANCE_POWER, p=1
    )
    costs *= 1 + REGRESSION_COST * is_protected * is_source_correct * (label_count == 0)
    costs *= 1 + FALSE_REJECTION_COST * is_open * (unknown_count == 0)
    costs += ~is_known * (known_count / unknown_count.clamp_min(1)).clamp(0.5, 10) ** UNKNOWN_BALANCE_POWER

    def compute_cross_entropy(scores: Tensor, weights: Tensor | float) -> Tensor:
        return -(weights * (scores.log_softmax(2) * targets).sum(2))[:, label_count:].mean()

    posterior_scores, decision_scores, presence_scores = network(*build_context(inputs))
    soft_gain = ((3 * decision_scores).softmax(2) * targets).sum(2) - is_source_correct
    accuracy_drop = -soft_gain[:, label_count:].mean(1, keepdim=True)
    return (
        compute_cross_entropy(posterior_scores[-1], 1.0)
        + compute_cross_entropy(posterior_scores[len(posterior_scores) // 2 - 1], 0.2)
        + compute_cross_entropy(decision_scores, costs)
        + NEGATIVE_TRANSFER_COST * (is_protected * (accuracy_drop - 0.02).relu()).mean()
        + functional.binary_cross_entropy_with_logits(
            presence_scores, (class_sizes[:, :-1] > 0).float(), PRESENCE_WEIGHT * (0.2 + inputs.flags[:, 1:2])
        )
    )


def train_network(buckets: Sequence[Episode], step_count: int) -> PosteriorNetwork:
    network = PosteriorNetwork()
    optimizer = torch.optim.AdamW(
        network.parameters(), betas=(0.9, 0.98), weight_decay=WEIGHT_DECAY, fused=True
    )
    for step in trange(step_count, mininterval=30):
        progress = step / step_count
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(0.01 + progress / 0.03, 1, (1 - progress) / 0.7)
        optimizer.zero_grad()
        for _ in range(2):  # A batch has one shape, so a step accumulates two.
            compute_loss(network, *sample_batch(buckets)).backward()
        if torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0).isfinite():
            optimizer.step()
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", nargs="+", type=Path)
    parser.add_argument("--exclude", nargs="*", default=[], help="the datasets to hold out")
    parser.add_argument("--episodes", type=int, default=12000)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    keep_freed_memory()
    random.seed(arguments.seed)
    torch.manual_seed(arguments.seed)
    datasets = read_datasets(arguments.features, arguments.exclude)
    network = train_network(generate_buckets(datasets, arguments.episodes), arguments.steps)
    save_file(network.state_dict(), arguments.out, {"datasets": " ".join(datasets)})


if __name__ == "__main__":
    main()
