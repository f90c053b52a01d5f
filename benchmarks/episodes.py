"""Simulated adaptation problems, from the features of labeled domains and from Gaussian mixtures."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cowa_plugin.pseudo_labels.network_inputs import build_joint_embeddings
from cowa_plugin.pseudo_labels.queries import INITIAL_QUERY_COUNT, select_representative_samples
from cowa_plugin.scoring.pca import EMBEDDING_DIM, build_embeddings, fit_pca

# Episodes have one of a few shapes, so that they can be batched.
SAMPLE_COUNTS = (4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
CLASS_COUNTS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 31)
EPISODES_PER_TASK = 4


class Samples(NamedTuple):
    features: Tensor
    labels: Tensor
    teacher_features: Tensor | None = None

    def select(self, indices: Tensor) -> Samples:
        return Samples(*(None if values is None else values[indices] for values in self))


Dataset = list[list[Samples]]
"""For each backbone, the samples of each domain."""


class Episode(NamedTuple):
    embeddings: Tensor
    logits: Tensor
    labels: Tensor
    """The true column of each sample: K for an unknown."""
    flags: Tensor


def sample_log_uniform(low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))


def sample_gaussian_domains() -> tuple[Samples, Samples]:
    """Return a source and a target whose classes share nuisance clusters and correlated noise."""
    class_count, feature_dim = (
        random.choice((2, 2, 3, 3, 4, 5, 7, 10, 14, 20, 31, 45)),
        random.choice((16, 32, 64, 128)),
    )
    spectrum = torch.arange(1, feature_dim + 1) ** -random.choice((0.0, random.uniform(0.2, 0.7)))
    mixing = spectrum / spectrum.square().mean().sqrt()
    separation = sample_log_uniform(1.2, 6) / math.sqrt(feature_dim)
    means = separation * torch.randn(class_count, feature_dim) * mixing ** random.random()
    nuisance = random.choice((0, random.uniform(0, 1.5))) * torch.randn(random.randint(2, 12), feature_dim)
    modes = random.choice((0, random.random())) * separation * torch.randn(class_count, 4, feature_dim)
    origin = random.choice((0, 1, 2)) * torch.randn(feature_dim)

    def sample_domain(class_means: Tensor, count: int) -> Samples:
        labels = torch.randint(class_count, (count,))
        features = class_means[labels] + modes[labels, torch.randint(4, (count,))] + origin
        noise = torch.randn(count, feature_dim) * mixing + nuisance[torch.randint(len(nuisance), (count,))]
        return Samples(features + noise, labels)

    severity = random.choice((0, random.random()))
    offset = torch.randn(class_count) @ means / math.sqrt(class_count) * random.uniform(0, 1.2)
    shifted = (1 - severity / 2) * means + severity * (offset + 0.5 * separation * torch.randn_like(means))
    return sample_domain(means, 1000), sample_domain(shifted, 1000)


def _split_domain(domain: Samples, by_subpopulation: bool) -> tuple[Samples, Samples]:
    """Split at random, or split each class along a random direction of its own variation."""
    keys = torch.rand(len(domain.labels)) - 0.4
    if by_subpopulation:
        for label in domain.labels.unique():
            centered = domain.features[domain.labels == label]
            centered = centered - centered.mean(0)
            keys[domain.labels == label] = centered @ (torch.randn(len(centered)) @ centered)
    return domain.select(keys < 0), domain.select(keys >= 0)


def _shift_features(domain: Samples, reference: Samples) -> Samples:
    """Move every sample toward one point of `reference` and toward a sample of its own from it."""
    anchor = reference.features[torch.randint(len(reference.labels), (random.choice((1, 4, 16)),))].mean(0)
    distractors = reference.features[torch.randint(len(reference.labels), (len(domain.labels),))]
    features = domain.features.lerp(distractors, random.uniform(0, 0.4)).lerp(anchor, random.uniform(0, 0.5))
    return domain._replace(features=features, teacher_features=None)


def _relabel_by_attribute(source: Samples, target: Samples) -> tuple[Samples, Samples]:
    """Label both domains by a weak, noisy direction, so that their clusters do not follow the classes."""
    centered = [domain.features - domain.features.mean(0) for domain in (source, target)]
    _, deviations, axes = torch.svd_lowrank(torch.cat(centered), 24)
    class_count, noise_scale = random.choice((2, 2, 3)), random.uniform(0.1, 0.7)
    directions, offsets = axes / deviations @ torch.randn(24, class_count), torch.randn(class_count) / 2

    def relabel_domain(domain: Samples, features: Tensor) -> Samples:
        scores = features @ directions
        noisy_scores = scores / scores.std() + offsets + noise_scale * torch.randn_like(scores)
        return domain._replace(labels=noisy_scores.argmax(1))

    return relabel_domain(source, centered[0]), relabel_domain(target, centered[1])


def sample_real_domains(dataset: Dataset) -> tuple[Samples, Samples]:
    """Return a source and a target with a real, a reduced, a simulated or no domain shift."""
    domains, *other_backbones = random.sample(dataset, len(dataset))
    source_index, target_index = random.sample(range(len(domains)), 2)
    source, target = domains[source_index], domains[target_index]
    # Another backbone can be the teacher only if it has the same images.
    teachers = [
        backbone[target_index]
        for backbone in other_backbones
        if len(backbone) == len(domains) and torch.equal(backbone[target_index].labels, target.labels)
    ]
    if teachers and random.random() < 0.2:
        target = target._replace(teacher_features=teachers[0].features)
    if random.random() < 0.1:
        source, target = _relabel_by_attribute(source, target)
    shift = random.choices(("real", "reduced", "none", "simulated", "subpopulation"), (56, 14, 14, 10, 6))[0]
    if shift == "real":
        return source, target
    if shift == "reduced":
        is_source = torch.rand(len(target.labels)) < sample_log_uniform(0.01, 0.1)
        features = torch.cat([source.features, target.features[is_source]])
        return Samples(features, torch.cat([source.labels, target.labels[is_source]])), target.select(
            ~is_source
        )
    training, held_out = _split_domain(target, shift == "subpopulation")
    return training, _shift_features(
        held_out, random.choice([source, training])
    ) if shift == "simulated" else held_out


def fit_linear_head(source: Samples, class_count: int, features: Tensor) -> Tensor:
    """Return the logits of `features` under a head trained on `source` with a random recipe."""
    mean = source.features.mean(0)
    deviation = source.features.std(0)
    scale = (deviation + deviation.mean()) ** random.choice((0, 0, 1))
    scale = scale * torch.linalg.matrix_norm((source.features - mean) / scale) / math.sqrt(len(source.labels))
    inputs = functional.pad((source.features - mean) / scale, (0, 1), value=0.3)
    smoothing, decay = random.choice((0, 0.1, 0.1)), sample_log_uniform(1e-5, 3e-3)
    targets = functional.one_hot(source.labels, class_count) * (1 - smoothing) + smoothing / class_count
    weight = torch.zeros(inputs.shape[1], class_count)
    velocity, learning_rate = torch.zeros_like(weight), 3 + class_count / 2
    for _ in range(random.choice((30, 60, 120))):
        lookahead = weight + 0.9 * velocity
        errors = (inputs @ lookahead).softmax(1) - targets
        gradient = torch.addmm(lookahead, inputs.T, errors, beta=decay, alpha=1 / len(inputs))
        weight += velocity.mul_(0.9).sub_(gradient, alpha=learning_rate)
    temperature = 1 if smoothing else random.choice((1, sample_log_uniform(0.3, 1.5)))
    return functional.pad((features - mean) / scale, (0, 1), value=0.3) @ weight / temperature


def _sample_class_map(source: Samples, is_open: bool) -> tuple[Tensor, int]:
    """Return each original class's column, and the class count K. Column K is for unknown classes."""
    present = source.labels.unique()
    present = present[torch.randperm(len(present))]
    available = max(2, round(len(present) * random.uniform(0.5, 0.8))) if is_open else len(present)
    counts = [count for count in CLASS_COUNTS if count <= available]
    class_count = counts[-1] if random.random() < 0.55 else random.choice(counts)
    mapped = present[: available if random.random() < 0.25 else class_count]
    class_map = torch.full((int(present.max()) + 1,), class_count)
    class_map[mapped] = torch.arange(len(mapped)) % class_count
    return class_map, class_count


def _sample_class_sizes(sizes: Tensor, is_partial: bool) -> Tensor:
    """Return the number of samples to draw from each class, which has `sizes` samples."""
    class_count = len(sizes)
    ranks = torch.randperm(class_count)
    first_size = sizes[ranks.argmin()]
    weights = (30, 6, 3, 6, 55) if is_partial else (36, 18, 20, 10, 16)
    distribution = random.choices(("natural", "tail", "dominant", "dirichlet", "partial"), weights)[0]
    if distribution == "tail":
        return first_size / sample_log_uniform(5, 50) ** (ranks / (class_count - 1))
    if distribution == "dominant":
        return torch.where(ranks == 0, first_size, first_size * random.uniform(0.1, 0.6) / (class_count - 1))
    if distribution == "dirichlet":
        proportions = torch.distributions.Dirichlet(
            torch.full((class_count,), sample_log_uniform(0.3, 3))
        ).sample()
        return sizes.max() * proportions / proportions.max()
    if distribution == "partial" or (is_partial and random.random() < 0.7):
        present_count = max(1 + (class_count > 2), round(class_count * random.uniform(0.2, 0.65)))
        rare_size = random.choice((0, 0, 0, random.uniform(0.03, 0.2)))
        return sizes * ((ranks < present_count) + rare_size * (ranks == present_count))
    return sizes


def _sample_target_indices(labels: Tensor, class_count: int, is_open: bool, is_partial: bool) -> Tensor:
    """Return the indices of one target, in a random order."""
    order = torch.randperm(len(labels))
    *classes, unknown = (order[labels[order] == label] for label in range(class_count + 1))
    sizes = _sample_class_sizes(torch.tensor([float(len(indices)) for indices in classes]), is_partial)
    indices = torch.cat(
        [members[: round(size)] for members, size in zip(classes, sizes.tolist(), strict=True)]
    )
    if is_open and random.random() < 0.7:
        unknown_count = round(
            len(indices) * random.choice((random.uniform(0.05, 0.25), random.uniform(0.3, 1.3)))
        )
        indices = torch.cat([indices, unknown[:unknown_count]])
    indices = indices[torch.randperm(len(indices))]
    limit = len(indices) if random.random() < 0.7 else min(len(indices), sample_log_uniform(6, 200))
    return indices[: max((count for count in SAMPLE_COUNTS if count <= limit), default=0)]


def _build_episode(samples: Samples, logits: Tensor, is_open: bool, is_partial: bool) -> Episode:
    """Embed `samples` as an adaptation does. In half of the episodes, the first are the product's queries."""
    feature_sets = [
        features for features in (samples.features, samples.teacher_features) if features is not None
    ]
    model_part, *teacher_parts = (
        fit_pca(features, min(EMBEDDING_DIM, len(features) - 1))(features) for features in feature_sets
    )
    embeddings = build_embeddings(model_part, teacher_parts)
    queries = select_representative_samples(
        build_joint_embeddings(embeddings, logits),
        torch.zeros(len(logits), dtype=torch.bool),
        random.choice((0, INITIAL_QUERY_COUNT)),
    )
    order = list(dict.fromkeys([*queries, *range(len(logits))]))
    embeddings = functional.pad(embeddings, (0, 2 * EMBEDDING_DIM - embeddings.shape[1]))
    flags = torch.tensor([is_open, is_partial, bool(teacher_parts)]).float()
    return Episode(embeddings[order].half(), logits[order], samples.labels[order], flags)


def sample_episodes(dataset: Dataset | None) -> Iterator[Episode]:
    """Train one source model, on `dataset` or on synthetic data, and yield several targets for it."""
    source, target = sample_real_domains(dataset) if dataset else sample_gaussian_domains()
    if len(source.labels.unique()) < 2:
        return
    is_open = random.random() < 0.4
    class_map, class_count = _sample_class_map(source, is_open)
    target = target.select(target.labels < len(class_map))
    source, target = (domain._replace(labels=class_map[domain.labels]) for domain in (source, target))
    keep_rates = torch.rand(class_count + 1) * random.choice((0, 0, 0, 0.9))
    is_kept = (source.labels < class_count) & (torch.rand(len(source.labels)) >= keep_rates[source.labels])
    source = source.select(is_kept.nonzero()[:, 0][torch.randperm(int(is_kept.sum()))[:600]])
    if len(source.labels) < 2 * class_count:
        return
    logits = fit_linear_head(source, class_count, target.features)
    for _ in range(EPISODES_PER_TASK):
        is_partial = class_count > 2 and random.random() < 0.25
        indices = _sample_target_indices(target.labels, class_count, is_open, is_partial)
        if len(indices):
            yield _build_episode(target.select(indices), logits[indices], is_open, is_partial)
